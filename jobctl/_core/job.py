"""``Job``: a process tree with limits."""

from __future__ import annotations

import os

from .._kernel import system
from .._values.resources import Resources
from . import arguments, waiting
from .guards import stop_if_exiting, uninterrupted, warn_unenforced
from .handle import KILL_SECONDS, Handle
from .limiter import limits_of
from .running import Run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.context import BaseContext, DefaultContext
    from subprocess import Popen
    from typing import Any, Literal, NoReturn, Protocol, Self

    from .._values.quantity import Amount
    from .._values.records import IoUsage, Limits, MemoryUsage, ProcessUsage
    from .._values.result import RunResult

    Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
    Command = Word | Sequence[Word]

    class HasPid(Protocol):
        @property
        def pid(self) -> int | None: ...


class Job(Handle):
    """A process tree that the kernel caps and measures, and that ends with this object.

    ``cpu`` is in cores and ``memory`` in bytes, as numbers or Kubernetes quantities; or give
    ``resources``, a ``Resources`` or a ``resources:`` block. ``on_oom="kill"`` ends the whole tree
    at the memory limit. A limit that the kernel cannot enforce raises ``UnsupportedError``, or
    with ``best_effort=True`` warns and is listed in ``unenforced``.
    """

    def __init__(
        self,
        *,
        cpu: Amount | None = None,
        memory: Amount | None = None,
        resources: Resources | Mapping[str, Any] | None = None,
        max_pids: int | None = None,
        name: str | None = None,
        on_oom: Literal["kill", "continue"] = "kill",
        best_effort: bool = False,
    ) -> None:
        super().__init__()
        kernel = system()
        if resources is None:
            nanocores, size = arguments.nanocores(cpu), arguments.memory_bytes(memory)
        elif cpu is not None or memory is not None:
            raise TypeError("pass either resources, or cpu and memory, but not both")
        else:
            if not isinstance(resources, Resources):
                resources = Resources.from_mapping(resources)
            nanocores, size = limits_of(resources)
        max_pids = arguments.pid_count(max_pids)
        self._name = None if name is None else arguments.job_name(name)
        if on_oom not in ("kill", "continue"):
            raise ValueError(f"on_oom must be 'kill' or 'continue', not {on_oom!r}")
        stop_if_exiting()

        try:
            with uninterrupted():
                group = kernel.create_group(name)
                self._attach(
                    group, owns=True, kill_on_oom=on_oom == "kill", best_effort=best_effort
                )
                group.controls.set_oom_kill(on_oom == "kill")
                if nanocores:
                    self._limiter.set_cpu(nanocores)
                if size:
                    self._limiter.set_memory(size)
                if max_pids:
                    self._limiter.set_max_pids(max_pids)
                if resources is not None:
                    self._limiter.apply_the_rest(resources)
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, name: str) -> Self:
        """Someone else's job, by name. Closing it ends nothing. Raises ``FileNotFoundError``."""
        job = cls.__new__(cls)
        Handle.__init__(job)
        job._name = arguments.job_name(name)
        with uninterrupted():
            job._attach(system().open_group(name), owns=False, kill_on_oom=False, best_effort=False)
        return job

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f"at {id(self):#x}" if self._name is None else repr(self._name)
        state = "closed" if self._closed else "owned" if self._owns else "not owned"
        return f"<jobctl.Job {name}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Job cannot be pickled or copied. Name it, and use Job.open(name).")

    @property
    def name(self) -> str | None:
        """The name that ``Job.open`` knows it by, if it was given one."""
        return self._name

    @property
    def closed(self) -> bool:
        """Whether ``close`` has been called."""
        return self._closed

    @property
    def unenforced(self) -> frozenset[str]:
        """What was asked for and is not in effect, such as ``"limits.cpu"``."""
        return self._limiter.unenforced

    @property
    def oom_events(self) -> int | None:
        """How often the kernel has reported the memory limit, or ``None`` if we cannot hear it."""
        with self._settled():
            return self._tracker.oom_events if self._group.has_reports else None

    @property
    def limits(self) -> Limits:
        """The limits in effect, as read from the kernel."""
        return self._read(self._limiter.read)

    def set_cpu_rate(self, cpu: Amount | None) -> None:
        """Cap the tree at this many cores. ``None`` lifts the cap."""
        nanocores = arguments.nanocores(cpu)
        with self._changing():
            self._limiter.set_cpu(nanocores)

    def set_memory_limit(self, memory: Amount | None) -> None:
        """Cap the tree's memory, or lift the cap. Less than it holds is ``OSError(EBUSY)``."""
        size = arguments.memory_bytes(memory)
        with self._changing():
            self._limiter.set_memory(size)

    def set_pid_limit(self, count: int | None) -> None:
        """Cap the tree's processes on Windows, or its threads on Linux. ``None`` lifts the cap."""
        count = arguments.pid_count(count)
        with self._changing():
            self._limiter.set_max_pids(count)

    def query_memory(self) -> MemoryUsage:
        """The tree's memory now, and its peak."""
        return self._read(self._group.query_memory)

    def query_io(self) -> IoUsage:
        """The tree's reads and writes so far."""
        return self._read(self._group.query_io)

    def pids(self) -> list[int]:
        """The live members, those of nested jobs included."""
        return self._read(self._group.pids)

    def processes(self) -> list[ProcessUsage]:
        """What each live member uses."""
        return self._read(self._group.processes)

    def assign(self, process: int | HasPid, *, children: bool = True) -> None:
        """Move a running process into the job, with the descendants that it already has.

        Assigning oneself detaches the job, and makes closing it lift the limits instead.
        """
        self._check_open()
        pid = arguments.live_pid(process)
        is_caller = pid == os.getpid()
        with self._changing():
            refusals = self._group.assign(pid, children and not is_caller)
            self._note_member()
            if is_caller:
                self._hold_caller()
        for error in refusals:
            warn_unenforced(f"a descendant of process {pid} is outside the job: {error.strerror}")

    def popen(self, args: Command, **options: Any) -> Popen[Any]:
        """``subprocess.Popen``, with the command in the job before its first instruction."""
        with self._changing():
            process = self._spawn(args, options)
        self._warn_of_escape(process)
        return process

    def run(
        self,
        args: Command,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        timeout: float | None = None,
        check: bool = False,
        cpu_timeout: float | None = None,
        max_output: int | None = None,
        on_output: Callable[[str, Any], object] | None = None,
        **options: Any,
    ) -> RunResult:
        """``subprocess.run`` in this job, which must be empty and is empty again afterwards.

        A timeout is a result, not an error. ``cpu_timeout`` is seconds of the whole tree's CPU,
        ``max_output`` the bytes kept of each stream, and ``on_output(stream_name, chunk)`` is
        called as output arrives.
        """
        return Run(
            self,
            args,
            input=input,
            capture_output=capture_output,
            timeout=timeout,
            check=check,
            cpu_timeout=cpu_timeout,
            max_output=max_output,
            on_output=on_output,
            **options,
        ).execute()

    async def run_async(self, args: Command, **options: Any) -> RunResult:
        """``run``, on any asyncio loop. Cancelling it ends the tree."""
        from . import aio

        return await aio.execute(Run(self, args, **options))

    def mp_context(self, method: str | None = None) -> DefaultContext:
        """A multiprocessing context whose workers are in the job before they run any user code."""
        from . import pools

        self._check_open()
        return pools.context(self, method)

    def executor(
        self,
        max_workers: int | None = None,
        *,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        max_tasks_per_child: int | None = None,
    ) -> ProcessPoolExecutor:
        """A ``ProcessPoolExecutor`` in the job, sized by its CPU cap.

        Only the start method is taken from ``mp_context``.
        """
        from . import pools

        self._check_open()
        return pools.Executor(
            self, max_workers, mp_context, initializer, initargs, max_tasks_per_child
        )

    def kill(self) -> None:
        """End every member but the caller, and wait for that. The job can be used again."""
        with self._changing():
            self._kills += 1
            survivors = self._group.kill(KILL_SECONDS)
            self._tracker.settle(0)
        self._raise_for(survivors)

    def wait(self, timeout: float | None = None) -> bool:
        """``True`` once the job holds no one but the caller, or ``False`` at the timeout."""
        return waiting.wait(self, arguments.seconds("timeout", timeout))

    async def wait_async(self, timeout: float | None = None) -> bool:
        """``wait``, on any asyncio loop. Cancelling it leaves the tree alone."""
        from . import aio

        return await aio.wait(self, arguments.seconds("timeout", timeout))

    def detach(self) -> None:
        """Give up ownership: the tree outlives this object and this process, still capped."""
        with self._changing():
            self._detach()
