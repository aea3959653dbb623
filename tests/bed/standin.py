"""The controls of the stand-in (standin.c). Tests get this module from the `standin` fixture.

    with jobctl.Job(cpu="500m", memory="20Mi"):
        job = standin.job()                     # The newest job, or standin.job("name").
        job.writes(standin.CPU_RATE)[-1]        # Write(15, flags=5, values={"CpuRate": 2500})
        job.report(user_seconds=1.5, commit=10 << 20)
        job.post(standin.JOB_MEMORY_LIMIT)

Jobs and settings are shared by every process of the lane. Faults and the instant mode belong to
the process that asks for them. A child whose environment lacks PYTHONPATH has no stand-in.
"""

import ctypes
import itertools
import os
from ctypes import byref, c_char_p, c_int32, c_uint64, c_void_p
from dataclasses import dataclass, field

# Information classes.
PORT, LIMITS, NOTIFICATION_LIMITS, GROUP_AFFINITY, CPU_RATE, FREEZE = 7, 9, 12, 14, 15, 18
# Port messages.
ACTIVE_PROCESS_LIMIT, ACTIVE_PROCESS_ZERO, NEW_PROCESS, EXIT_PROCESS = 3, 4, 6, 7
ABNORMAL_EXIT_PROCESS, PROCESS_MEMORY_LIMIT, JOB_MEMORY_LIMIT, NOTIFICATION_LIMIT = 8, 9, 10, 11

FIGURES = (
    *("user_seconds", "kernel_seconds", "page_faults", "commit", "peak"),
    *("read_operations", "write_operations", "read_bytes", "write_bytes"),
)
SETTINGS = (
    *("processors", "enclosing_rate", "refuse_rates", "dropped_messages", "no_ex2"),
    *("private_bytes", "working_set", "private_working_set"),
    *("freezing", "strict_affinity", "refuse_priority", "no_console"),
    *("slow_teardown", "charge_on_assign"),
)
FREEZING = ("works", "unknown", "refused", "dropped")
AUDIENCES = ("its job", "its job and those around it", "every job of the process")

_dll = ctypes.CDLL(os.environ["JOBCTL_STANDIN"])
_dll.next_write.restype = _dll.hook_name.restype = _dll.failed_call.restype = c_char_p

CALLS = tuple(
    name.decode() for name in itertools.takewhile(bool, map(_dll.hook_name, itertools.count()))
)


@dataclass(frozen=True)
class Write:
    """One SetInformationJobObject, decoded by Windows' own structures."""

    info_class: int
    flags: int = 0
    values: dict[str, int] = field(default_factory=dict)  # By Microsoft's names for the fields.
    error: int = 0  # What it was refused with.


@dataclass(frozen=True)
class Job:
    """A job as the kernel sees it. This holds no handle, and still works once the job is gone."""

    id: int

    def writes(self, info_class: int | None = None) -> list[Write]:
        """What was written to the job, oldest first."""
        cursor, writes = c_int32(), []
        while line := _dll.next_write(self.id, byref(cursor)):
            pairs = (word.split("=") for word in line.decode().split())
            values = {name: int(value) for name, value in pairs}
            head = {name: values.pop(name, 0) for name in ("info_class", "flags", "error")}
            writes.append(Write(**head, values=values))
        return [write for write in writes if info_class in (None, write.info_class)]

    def report(self, **figures: float) -> None:
        """Set some of the job's FIGURES, which start at 0. The peak follows the commit upwards."""
        for name, value in figures.items():
            amount = round(value * 10**7) if name.endswith("_seconds") else value
            _dll.set_figure(self.id, FIGURES.index(name), c_uint64(amount))

    def post(self, message: int, pid: int = 0) -> None:
        """Send a message to the job's port under its key, in whichever process that is."""
        if not _dll.post(self.id, message, pid):
            raise LookupError("the job has no port, or its port is closed")

    @property
    def parent(self) -> "Job | None":
        """The job that this one's first member had been assigned to just before."""
        return Job(found) if (found := _dll.parent_of(self.id)) else None

    def refuse_commit(self, pid: int, *, within: "Job", audience: str) -> None:
        """Say that a process, whose innermost job is `within`, has met this job's memory limit.

        Which of AUDIENCES Windows tells is unconfirmed.
        """
        reach = AUDIENCES.index(audience)
        job: Job | None = within if reach == 2 else self
        while job:
            job.post(JOB_MEMORY_LIMIT, pid)
            job = job.parent if reach else None


def job(name: str | None = None) -> Job:
    """The job with this name, or the one that any process of the lane created last."""
    if not (found := _dll.find_job(name)):
        raise LookupError(f"no job {name!r}")
    return Job(found)


def set_processors(count: int) -> None:
    """What GetActiveProcessorCount gives, in groups of 64."""
    _set(processors=count)


def set_enclosing_rate(rate: int) -> None:
    """Put processes that are in no job of the test's into one with this hard cap, of 10000."""
    _set(enclosing_rate=rate)


def refuse_rates() -> None:
    """Refuse rate control with error 50, as Fair Share CPU Scheduling does."""
    _set(refuse_rates=True)


def set_freezing(mode: str) -> None:
    """One of FREEZING: the class works, is unknown, or has its writes refused or ignored."""
    _set(freezing=FREEZING.index(mode))


def refuse_mask_after_group_affinity() -> None:
    """Once class 14 has been written, refuse a class 9 write with the affinity flag, as 87."""
    _set(strict_affinity=True)


def refuse_priority() -> None:
    """Want a privilege for any priority class, as Microsoft's page says that Windows does."""
    _set(refuse_priority=True)


def remove_console() -> None:
    """Leave processes with no console. By default they all share one, which has Ctrl+Break."""
    _set(no_console=True)


def set_slow_teardown(on: bool) -> None:
    """While on, a terminated job lists nobody and refuses assigns, but its members live on.

    The test ends them, which stands for the end of their teardown.
    """
    _set(slow_teardown=on)


def charge_on_assign() -> None:
    """Charge a job the `private_bytes` of each process that joins, and post if that is too much."""
    _set(charge_on_assign=True)


def events_sent(event: int, group: int) -> int:
    """How many console events of this kind have been aimed at a process group."""
    return _dll.events_sent(event, group)


def drop(*messages: int) -> None:
    """Lose every port message with one of these ids."""
    _set(dropped_messages=sum(1 << message for message in set(messages)))


def set_process_memory(
    *, private_bytes: int = 0, working_set: int = 0, private_working_set: int = 0, ex2: bool = True
) -> None:
    """What every process reports, in place of its true figures. Older Windows has no `ex2`."""
    _set(private_bytes=private_bytes, working_set=working_set)
    _set(private_working_set=private_working_set, no_ex2=not ex2)


def fail(
    call: str | None, error: int, *, after: int = 0, times: int = 1, any_thread: bool = False
) -> None:
    """Make one of CALLS fail, once `after` calls of it have passed.

    The thread that reads the completion port is spared, unless `any_thread` is true.
    With None, all of them count, except CloseHandle and GetQueuedCompletionStatus. The calls that
    Python's own `_winapi` makes are never hooked. A new fault replaces the last.
    """
    if call not in (None, *CALLS):
        raise ValueError(f"{call} is not hooked: add it to HOOKS in standin.c")
    _dll.set_fault((call or "").encode(), error, after, times, any_thread)


def failed_call() -> str | None:
    """The call that the last fault hit, or None while it has not."""
    return (name := _dll.failed_call()) and name.decode()


def handle_count(pid: int | None = None) -> int:
    """How many handles a process has open: by default, this one."""
    if (count := _dll.handle_count(pid or os.getpid())) < 0:
        raise OSError("could not list the handles")
    return count


def instant(on: bool = True) -> None:
    """Make the basic accounting query give a long build's figures at once, to time its callers."""
    _dll.set_instant(on)


def query_loop(count: int, handle: int = 0) -> None:
    """Make that query `count` times from C."""
    _dll.query_loop(c_void_p(handle), c_uint64(count))


def reset() -> None:
    _set(**dict.fromkeys(SETTINGS, 0))
    fail(None, 0, times=0)
    instant(False)
    _dll.forget_events()


def _set(**settings: int) -> None:
    for name, value in settings.items():
        _dll.set_setting(SETTINGS.index(name), c_uint64(value))
