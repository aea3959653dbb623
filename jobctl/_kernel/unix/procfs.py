"""What ``/proc`` says of single processes, and the settings that Linux keeps for each thread."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator

assert sys.platform == "linux"

from ..._values.records import ProcessUsage
from ..common import no_such_process
from . import files

GONE = (FileNotFoundError, ProcessLookupError)

# An old kernel, or another user's process, gives only the later ones, which count whole pages.
_MEMORY_SOURCES = (
    ("smaps_rollup", ("Pss_Anon:", "Pss_Shmem:", "Pss_File:", "SwapPss:")),
    ("status", ("RssAnon:", "RssShmem:", "RssFile:", "VmSwap:")),
    ("status", ("VmRSS:", "RssShmem:", "RssFile:", "VmSwap:")),
)


def is_ours() -> bool:
    """Whether ``/proc`` is there, and gives the pids that this process's signals would go to."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def fields(path: str) -> dict[str, str]:
    """The first word after each ``Name:``."""
    lines = (line.partition(":") for line in files.read(path).split("\n"))
    return {name: rest.split()[0] for name, _, rest in lines if rest.strip()}


def stat(pid: int) -> list[str]:
    """The fields after the command's name, which may hold anything, brackets included."""
    return files.read(f"/proc/{pid}/stat", is_list=False).rpartition(")")[2].split()


def check_alive(pid: int) -> None:
    """The kernel accepts a zombie without moving it, and takes a thread's id for its process."""
    try:
        status = fields(f"/proc/{pid}/status")
    except GONE:
        raise no_such_process(pid) from None
    if int(status["Tgid"]) != pid or (status["State"] in "ZX" and int(status["Threads"]) <= 1):
        raise no_such_process(pid)


def parents() -> dict[int, int]:
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(*GONE, PermissionError):
            found[int(name)] = int(stat(int(name))[1])
    return found


def stopped(pids: list[int]) -> list[int]:
    found = []
    for pid in pids:
        with contextlib.suppress(*GONE, PermissionError):
            if stat(pid)[0] == "T":
                found.append(pid)
    return found


def roots(members: list[int]) -> list[int]:
    """Those whose parents are not among them."""
    found = []
    for pid in members:
        with contextlib.suppress(*GONE, PermissionError):
            if int(stat(pid)[1]) not in members:
                found.append(pid)
    return found


def usage(pid: int) -> ProcessUsage | None:
    try:
        status, times = fields(f"/proc/{pid}/status"), stat(pid)
    except GONE:
        return None
    except PermissionError:
        return ProcessUsage(pid=pid)
    cpu_seconds = (int(times[11]) + int(times[12])) / os.sysconf("SC_CLK_TCK")
    if "VmRSS" not in status:  # It is exiting, and has let go of its memory.
        return ProcessUsage(pid=pid, cpu_seconds=cpu_seconds)
    return ProcessUsage(
        pid=pid,
        private_bytes=_kibibytes(status, "RssAnon", "VmSwap"),
        resident_bytes=_kibibytes(status, "VmRSS"),
        cpu_seconds=cpu_seconds,
    )


def _kibibytes(status: dict[str, str], *names: str) -> int | None:
    return sum(int(status[name]) << 10 for name in names) if status.keys() >= {*names} else None


def memory_share(pid: int) -> tuple[int, int, int, int]:
    """Anonymous, shared, file and swapped bytes. A page is divided among those that map it."""
    for name, keys in _MEMORY_SOURCES:
        with contextlib.suppress(*GONE, PermissionError):
            words = files.read(f"/proc/{pid}/{name}", is_list=False).split()
            if keys[0] in words:
                a, b, c, d = (
                    int(words[words.index(k) + 1]) << 10 if k in words else 0 for k in keys
                )
                return a, b, c, d
    return 0, 0, 0, 0


Members = Callable[[], Iterable[int]]

NICENESS = {"idle": 19, "low": 10, "normal": 0}
_MOST_PASSES = 8


def narrow(outer: frozenset[int] | None, own: frozenset[int] | None) -> frozenset[int] | None:
    """A job's processors within those around it. With none in common, the outer ones win."""
    return (outer & own or outer) if outer and own else outer or own


def set_affinity(members: Members, processors: frozenset[int]) -> None:
    for thread in _threads(members):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.sched_setaffinity(thread, processors)


def change_niceness(members: Members, old: int | None, new: int | None) -> None:
    """A thread that has made itself nicer stays so. None gets keener than the owner."""
    old, new = (max(os.nice(0), -20 if value is None else value) for value in (old, new))
    for thread in _threads(members):
        with contextlib.suppress(ProcessLookupError):
            if (now := os.getpriority(os.PRIO_PROCESS, thread)) < new or now == old != new:
                os.setpriority(os.PRIO_PROCESS, thread, new)


def _threads(members: Members) -> Iterator[int]:
    """Each once, including those that are born meanwhile to one that has not been reached."""
    seen: set[int] = set()
    for _ in range(_MOST_PASSES):
        new: set[int] = set()
        for pid in members():
            with contextlib.suppress(*GONE):
                new.update(map(int, os.listdir(f"/proc/{pid}/task")))
        if not (new := new - seen):
            return
        seen |= new
        yield from new
