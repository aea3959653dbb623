"""A task that calls a function."""

import contextlib
import subprocess
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from .. import CallResult, Job, LimitExceededError, RunResult, call
from .._run.pickling import PickledCall
from ._node import Plan
from ._task import Owner, Task

_T = TypeVar("_T")

# The task's job holds the limits and the placement, which bind the job that `call` nests in it.
_NOT_INHERITED = ("grace", "best_effort", "allow_breakaway")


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
        for_job = {name: self._for_job[name] for name in _NOT_INHERITED if name in self._for_job}
        result: CallResult[_T] = call(self._pickled, parent=job, **for_job, **options)
        result.unenforced |= job.unenforced
        if ooms := job.oom_events:
            result.oom_events = ooms
            if result.reason == "oom":
                result.exception = _out_of_memory(result, job)
        return result

    def _mark_killed(self, result: RunResult) -> None:
        super()._mark_killed(result)
        assert isinstance(result, CallResult)
        result.exception = subprocess.CalledProcessError(
            result.returncode, result.args, result.stdout, result.stderr
        )

    def _never_started(self) -> RunResult:
        ended = super()._never_started()
        result: CallResult[_T] = CallResult(ended.args, ended.returncode, cpu_seconds=0.0)
        self._mark_killed(result)
        return result

    def _drop_inputs(self) -> None:
        super()._drop_inputs()
        self._pickled = None


def _out_of_memory(result: RunResult, job: Job) -> LimitExceededError:
    """``call`` blames an enclosing job, but to the user the limit is the task's own."""
    size = ""
    with contextlib.suppress(ValueError, OSError):  # A kill may have closed the job.
        size = f" of {limit}" if (limit := job.limits.memory) else ""
    explanation = f"exceeded the task's memory limit{size}."
    return LimitExceededError(
        result.returncode, result.args, result.stdout, result.stderr, explanation
    )
