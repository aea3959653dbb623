"""One command under a scheduler: its future, and its life from admission to result."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar, cast

from .. import CallResult, Job, RunResult
from .._core.options import Command
from .._kernel import system
from .._run.call import call
from .._run.pickling import PickledCall
from .._runtime.futures import SafeFuture, inherited_error
from .._runtime.steps import shielded
from ._descriptors import is_shortage
from ._isolator import Isolator
from ._node import Plan

_T = TypeVar("_T")


class Owner(Protocol):
    """What a task needs of its scheduler."""

    def pending_reason(self, task: "Task") -> str | None: ...

    def cancel(self, task: "Task") -> None: ...


class Task(SafeFuture[RunResult]):
    """What ``Scheduler.submit`` returns. It is pending until it is admitted."""

    def __init__(
        self,
        owner: Owner,
        plan: Plan,
        args: Command,
        options: dict[str, Any],
        for_job: dict[str, Any],
    ) -> None:
        super().__init__()
        self._owner, self._plan = owner, plan
        self._args, self._options = args, options
        self._for_job = for_job
        self._name: str | None = for_job["name"]
        self._has_grace = bool(for_job["grace"])
        self._job: Job | None = None
        self._is_killed = self._has_spoken = False
        self._signal_mask: Iterable[int] | None = (
            None  # The submitter's, which the command inherits.
        )

    def __repr__(self) -> str:
        name = f"at {id(self):#x}" if self._name is None else repr(self._name)
        if reason := self.pending_reason:
            state = f"waiting for {reason}"
        else:
            state = "cancelled" if self.cancelled() else "done" if self.done() else "running"
        return f"<jobctl.scheduler.Task {name}, {state}>"

    @property
    def pending_reason(self) -> str | None:
        """What it is waiting for, in words, or ``None`` once it is not."""
        return None if self.done() else shielded(lambda: self._owner.pending_reason(self))

    @property
    def job(self) -> Job | None:
        """Its job: ``None`` until just after it is admitted, and closed once it is done."""
        return self._job

    def cancel(self) -> bool:
        """Take it out of the queue. ``False`` if it has already been admitted."""
        if not self.done():
            shielded(lambda: self._owner.cancel(self))
        return self.cancelled()

    def kill(self) -> None:
        """End its tree after its grace, with the result ``"killed"``. If pending, cancel it."""
        if self.cancel():
            return
        if self._is_inherited:
            raise inherited_error()
        if not self.done():
            shielded(self._end_tree)

    def _end_tree(self) -> None:
        """Call in a step. Abandoning that cuts the grace short."""
        self._is_killed = True  # Set before we look for the job, as _run_command looks after.
        if job := self._job:
            try:
                # Killing an empty job would miss a command that is just about to start.
                if not job.pids():
                    job._state.close()
                elif self._has_grace:
                    job._state.terminate(job._state.grace)
                else:
                    job._state.kill()
            except ValueError:
                if not job.closed:  # Or it has ended by itself.
                    raise
            except OSError as error:
                if not is_shortage(error):
                    raise
                job._state.close()

    def _has_started(self) -> bool:
        with contextlib.suppress(ValueError, OSError):
            return bool((job := self._job) and job.pids())
        return False

    def _execute(self, isolators: Iterable[Isolator]) -> RunResult | None:
        """Run the command. By the end its tree is gone, and each isolator has been left.

        ``None`` means that it has not started, for want of descriptors, and can be tried again.
        """
        options = dict(self._options)
        check = options.pop("check", False)
        results: list[RunResult] = []
        try:
            if not self._is_killed:
                self._run_command(isolators, options, results)
        except OSError as error:
            # Once a command has started, such an error can only be a callback's or an isolator's.
            if results or self._has_spoken or not is_shortage(error):
                raise
            self._job = None
            return None
        result = results[0] if results else self._never_started()
        result.unenforced |= self._plan.unenforced
        if check:
            result.check_returncode()
        return result

    def _run_command(
        self, isolators: Iterable[Isolator], options: dict[str, Any], results: list[RunResult]
    ) -> None:
        if callable(on_output := options.get("on_output")):

            def note_output(stream: str, chunk: Any) -> object:
                self._has_spoken = True
                return on_output(stream, chunk)

            options["on_output"] = note_output
        job = Job(resources=self._plan.for_job, **self._for_job)
        with job, self._allowing_for_kill(job), contextlib.ExitStack() as stack:
            self._job = job
            variables: dict[str, str] = {}
            for isolator in isolators:
                isolation = isolator.isolate(job, self._plan.for_isolators)
                given = isolation.__enter__()
                # Shown no exception, none can swallow it or skip its own clean-up.
                stack.callback(isolation.__exit__, None, None, None)
                variables.update(given or {})
            if variables:
                options["env"] = overlay(options.get("env"), variables)
            if not self._is_killed:
                results.append(self._run_in(job, options))

    def _run_in(self, job: Job, options: dict[str, Any]) -> RunResult:
        return job.run(self._args, **options)

    def _drop_inputs(self) -> None:
        """A task that is kept need not keep its input or its parent."""
        self._options = self._for_job = {}

    @contextlib.contextmanager
    def _allowing_for_kill(self, job: Job) -> Iterator[None]:
        try:
            yield
        except ValueError:
            if not (self._is_killed and job.closed):
                raise

    def _never_started(self) -> RunResult:
        return RunResult(self._args, system.KILLED, reason="killed", cpu_seconds=0.0)


class CallTask(Task, Generic[_T]):
    """What ``Scheduler.call`` returns: a ``Task`` whose result is a ``CallResult``."""

    def __init__(
        self,
        owner: Owner,
        plan: Plan,
        function: Callable[..., _T],
        args: tuple[Any, ...],
        options: dict[str, Any],
        for_job: dict[str, Any],
    ) -> None:
        # Now, since a loop that submits tasks goes on to change what they refer to.
        pickled = PickledCall(function, args)
        super().__init__(owner, plan, pickled.__qualname__, options, for_job)
        self._pickled: Any = pickled

    def result(self, timeout: float | None = None) -> "CallResult[_T]":
        """Wait for the ``CallResult``, as ``Future.result`` does."""
        return cast("CallResult[_T]", super().result(timeout))

    def _run_in(self, job: Job, options: dict[str, Any]) -> RunResult:
        def run(command: list[str], given: dict[str, Any]) -> RunResult:
            return job.run(command, **given)

        for_job = {**self._for_job, "resources": self._plan.for_job}
        return call(self._pickled, (), options, run, for_job)

    def _never_started(self) -> RunResult:
        error = subprocess.CalledProcessError(system.KILLED, self._args)
        return CallResult._of(super()._never_started(), None, error)

    def _drop_inputs(self) -> None:
        super()._drop_inputs()
        self._pickled = None


def overlay(env: Mapping[str, str] | None, variables: Mapping[str, str]) -> dict[str, str]:
    """``env``, or else this process's environment, with ``variables`` set."""
    pairs = [*(os.environ if env is None else env).items(), *variables.items()]
    if sys.platform == "win32":  # Path and PATH are one variable there.
        return {name.upper(): value for name, value in pairs}
    return dict(pairs)
