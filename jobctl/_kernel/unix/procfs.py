"""What ``/proc`` says of single processes."""

from __future__ import annotations

import contextlib
import os
import sys

assert sys.platform != "win32"

from ..._values.records import ProcessUsage
from ..common import no_such_process
from . import files

GONE = (FileNotFoundError, ProcessLookupError)

_TICK, _PAGE = 1 / os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40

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


class Stat:
    """The fields of ``/proc/PID/stat`` that jobctl uses. proc(5) counts the state as the third."""

    __slots__ = ("_fields", "parent", "state")

    def __init__(self, pid: int | str) -> None:
        # The command's name comes before these. It may hold anything, brackets included.
        self._fields = files.read(f"/proc/{pid}/stat", is_list=False).rpartition(")")[2].split()
        self.state, self.parent = self._fields[0], self._field(4)

    def _field(self, number: int) -> int:
        return int(self._fields[number - 3])

    @property
    def has_called_exec(self) -> bool:
        return not self._field(9) & _FORKED_WITHOUT_EXEC

    @property
    def user_seconds(self) -> tuple[float, float]:
        """Its own, and those of the children that it has waited for."""
        return self._field(14) * _TICK, self._field(16) * _TICK

    @property
    def system_seconds(self) -> tuple[float, float]:
        return self._field(15) * _TICK, self._field(17) * _TICK

    @property
    def is_alive(self) -> bool:
        """A process whose first thread has exited looks like a zombie, but has other threads."""
        return self.state not in "ZX" or self._field(20) > 1

    @property
    def birth(self) -> int:
        return self._field(22)

    @property
    def resident_bytes(self) -> int:
        return self._field(24) * _PAGE

    def blocks(self, signal: int) -> bool:
        return bool(self._field(32) >> signal - 1 & 1)

    @property
    def is_a_thread(self) -> bool:
        return self._field(38) == -1  # It has no signal to send at its exit.


def has_called_exec(pid: int) -> bool:
    """False if that cannot be told."""
    with contextlib.suppress(OSError):
        return is_ours() and Stat(pid).has_called_exec
    return False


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
            found[int(name)] = Stat(name).parent
    return found


def stopped(pids: list[int]) -> list[int]:
    found = []
    for pid in pids:
        with contextlib.suppress(*GONE, PermissionError):
            if Stat(pid).state == "T":
                found.append(pid)
    return found


def roots(members: list[int]) -> list[int]:
    """Those whose parents are not among them."""
    found = []
    for pid in members:
        with contextlib.suppress(*GONE, PermissionError):
            if Stat(pid).parent not in members:
                found.append(pid)
    return found


def usage(pid: int) -> ProcessUsage | None:
    try:
        status, stat = fields(f"/proc/{pid}/status"), Stat(pid)
    except GONE:
        return None
    except PermissionError:
        return ProcessUsage(pid=pid)
    cpu_seconds = stat.user_seconds[0] + stat.system_seconds[0]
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
