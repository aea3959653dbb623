"""What the core asks of a kernel.

CPU is in billionths of a core, memory in bytes and time in seconds. The core makes one change at
a time to a group, in a shielded step, and none after ``close``. A query may come from any thread at
any moment: if ``close`` overtakes it, its answer or its ``OSError`` is thrown away.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from subprocess import Popen
from typing import Any, Protocol, TypeVar

from .._values.records import IoUsage, Mechanism, MemoryUsage, ProcessUsage
from .._values.result import Reason

Report = tuple[str, int | None]  # An event's kind and pid.
Chunk = tuple[str, bytes]  # "stdout" or "stderr", and some of its bytes.

T = TypeVar("T")


class Guard(Protocol):
    """Makes a call as a change to the job: shielded, under its locks, and only while it is open.

    ``starts`` marks the one that leaves a new member in the job, and returns its ``Popen``.
    """

    def __call__(self, change: Callable[[], T], *, starts: bool = False) -> T: ...


class Controls(Protocol):
    """A group's limits. A setter reads its value back, and leaves the old one if it fails.

    After a parent's CPU cap or affinity has changed, each job below it is given its own again,
    outermost first.
    """

    def cpu(self) -> int | None: ...
    def memory(self) -> int | None: ...
    def max_pids(self) -> int | None: ...
    def set_cpu(self, nanocores: int | None) -> None: ...
    def set_memory(self, size: int | None) -> None: ...
    def set_max_pids(self, count: int | None) -> None: ...

    def watch_memory(self, size: int) -> bool:
        """For a limit that ``set_memory`` refused: whether it will be watched for instead."""

    def set_cpu_weight(self, nanocores: int) -> None: ...
    def set_soft_memory(self, size: int) -> None: ...

    def affinity(self) -> frozenset[int] | None: ...
    def priority(self) -> str | None: ...
    def set_affinity(self, processors: frozenset[int] | None) -> None: ...
    def set_priority(self, priority: str | None) -> None: ...

    def usable_processors(self) -> frozenset[int]:
        """Those that ``set_affinity`` may be given: the owner's, within the parent's."""

    def enclosing_limits(self) -> tuple[int | None, int | None]:
        """The tightest CPU and memory limits of the jobctl jobs around this one."""

    def set_oom_kill(self, whole_tree: bool) -> None:
        """Have the kernel itself end the whole tree at the memory limit, if it can."""


class Group(Protocol):
    """A handle to one Job Object, or to one job's cgroups, or a watch on some processes."""

    @property
    def mechanism(self) -> Mechanism: ...

    @property
    def lacks(self) -> frozenset[str]:
        """What it cannot do, such as "containment", "name", "detach" or "cpu_timeout"."""

    @property
    def controls(self) -> Controls: ...

    @property
    def key(self) -> int:
        """What the port calls this group."""

    @property
    def has_reports(self) -> bool: ...

    @property
    def meter_source(self) -> Any:
        """What this kernel's ``Meter`` reads from."""

    def query_memory(self) -> MemoryUsage: ...
    def query_io(self) -> IoUsage: ...
    def processes(self) -> list[ProcessUsage]: ...
    def pids(self) -> list[int]: ...

    def spawn(self, args: Any, options: dict[str, Any], guard: Guard) -> Popen[Any]:
        """Called in the thread that the command should inherit from, with no lock held."""

    def exclusive(self, timeout: float) -> AbstractContextManager[object]:
        """Keep other handles' changes out, in any process. After ``timeout``, go on without."""

    def repair(self) -> None:
        """Open again whatever a fork or the host has closed."""

    def begin_run(self) -> bool:
        """False if another handle has a run. Until ``end_run``, no job may take a member away."""

    def end_run(self) -> None:
        """Called in the thread that began the run, even after ``close``."""

    def escape_risk(self, process: Popen[Any]) -> str | None:
        """Why the kernel may not keep this command's children in the group, if it may not."""

    def assign(self, pid: int, children: bool) -> list[OSError]:
        """Add a process. Returns why each descendant that stayed outside did so."""

    def kill(self, timeout: float) -> list[int]:
        """End every member but the caller. Returns those still there after ``timeout``.

        It works on a suspended group, and leaves that group and those below it resumed.
        """

    def roots(self) -> list[int]:
        """The members whose parents are not members."""

    def ask_to_leave(self, pids: list[int]) -> list[int]:
        """Ask members to tidy up and exit. Returns them, and any others that this has reached."""

    def send_signal(self, pids: list[int], number: int) -> None:
        """A signal that this kernel does not have is a ``ValueError``, even with no pids."""

    def suspend(self) -> None:
        """Return once no member runs. It may be repeated, and so may ``resume``."""

    def resume(self) -> None: ...

    def is_suspended(self) -> bool:
        """By its own ``suspend``, or by that of a group around it."""

    def enclosing_ooms(self) -> tuple[int, int | None]:
        """How often a member has met the memory limit of an enclosing job, and that limit."""

    def reports(self, *, promptly: bool) -> list[Report]:
        """What the kernel has said since the last call.

        Without ``promptly``, a later OOM need not wake the dispatcher if the kernel does all the
        killing itself. The next call still reports it.
        """

    def next_check(self) -> float | None:
        """In how long ``reports`` should be called, for a group that no kernel watches."""

    def wake_on_exit(self, pid: int) -> bool:
        """Have the port name this group when a member exits. False if it already has."""

    def detach(self) -> str | None:
        """Let the members outlive this handle and this process. Returns why they may not."""

    def disown(self) -> None:
        """In a forked child: let go of all that belongs to the parent."""

    def close(self, timeout: float) -> list[int]:
        """Release the handle, ending the members if it owns them. Returns the survivors."""


class NewGroup(Protocol):
    """What has to be known when a group is made."""

    @property
    def name(self) -> str | None: ...
    @property
    def parent(self) -> Group | None:
        """It stays open for as long as the new group, and shares its lock."""

    @property
    def best_effort(self) -> bool: ...
    @property
    def has_grace(self) -> bool: ...
    @property
    def allow_breakaway(self) -> bool: ...


class Port(Protocol):
    """Where one thread waits for the events of every group in the process."""

    def open(self) -> None: ...
    def close(self) -> None: ...

    def wait(self, timeout: float) -> set[int]:
        """The keys of the groups that have events."""

    def wake(self) -> None: ...

    def flush(self, is_served: Callable[[], bool]) -> None:
        """Return once ``Group.reports`` would include all that the kernel has sent."""


class Pump(Protocol):
    """Feeds a command its input and collects its output."""

    options: dict[str, Any]  # To start the command with.

    def attach(self, process: Popen[Any]) -> None: ...

    def wait(self, timeout: float) -> list[Chunk]:
        """Block until there is output, the command has exited, or at most ``timeout``."""

    def drain(self) -> list[Chunk]:
        """What the dead tree left in the pipes, even if an outsider holds them open."""

    def close(self) -> None: ...


class Assign(Protocol):
    def __call__(self, process: int, *, children: bool) -> None: ...


class System(Protocol):
    """A kernel's ``backend`` module."""

    MAX_MEMORY: int
    MAX_WORKERS: int
    NAME_PREFIXES: tuple[str, ...]
    MEMORY_MEASURE: str  # What the memory limit counts, as a sentence for messages.
    NO_IO_REASON: str

    def create_group(self, wanted: NewGroup) -> Group: ...
    def open_group(self, name: str) -> Group: ...
    def list_names(self) -> list[str]: ...
    def port(self) -> Port: ...
    def processor_count(self) -> int: ...
    def capacity(self) -> tuple[int, int]: ...
    def exit_reason(self, returncode: int) -> Reason: ...
    def pump(self, options: dict[str, Any], data: bytes) -> Pump: ...

    def start_for_asyncio(
        self, start: Callable[[dict[str, Any]], Popen[Any]], options: dict[str, Any]
    ) -> Popen[Any]:
        """``start(options)``, with pipes of the kind that asyncio's loops can connect to."""

    def start_worker(self, method: str, process: Any, assign: Assign) -> Any:
        """multiprocessing's ``Popen`` for a worker that is assigned before it runs user code."""
