"""Finding a marked tree in ``/proc``, and adding up its CPU time.

The mark is a random value of RLIMIT_LOCKS, a limit that Linux has ignored since 2.4.25. Unlike a
variable in the environment it survives ``env -i``, and unlike a subreaper it changes nothing for
the owner. The soft limit names a process's innermost job, and the hard one its outermost.
"""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from collections import Counter
from collections.abc import Sequence

assert sys.platform == "linux"

from ..unix import files, procfs
from ..unix.procfs import Stat

# A process's parent, its own seconds, and those of the children that it has waited for.
Reading = tuple[int, float, float]


class Ledger:
    """A tree's CPU time, from readings of its live processes alone.

    When a process is waited for, its time moves to its parent's figure for children. When it is
    not, or its parent is outside the tree, its time would vanish. The ledger keeps what would.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self._kept = 0.0
        self._last: dict[int, Reading] = {}
        self._commands: dict[int, float] = {}  # What has been kept for each, until wait4 tells.

    def expect(self, pid: int) -> None:
        """``update`` will be given this process's exact total, once it has gone."""
        self._commands[pid] = 0

    def leave_out(self, reading: Reading) -> None:
        """What a process had used before it joined."""
        self._kept -= reading[1] + reading[2]

    def update(self, now: dict[int, Reading], exact: dict[int, float]) -> None:
        last, gone = self._last, self._last.keys() - now.keys()
        owed: dict[int, float] = Counter()  # type: ignore[assignment]
        for pid in gone:
            heir = pid
            while last[heir][0] in gone:
                heir = last[heir][0]
            parent = last[heir][0]
            owed[parent if parent in now and parent in last else heir] += sum(last[pid][1:])
        for heir, seconds in owed.items():
            inherited = now[heir][2] - last[heir][2] if heir in now else 0
            self._kept += max(seconds - inherited, 0)
            if heir in self._commands and heir in gone:
                self._commands[heir] = seconds
        for pid, seconds in exact.items():
            self._kept += max(seconds - self._commands.pop(pid, 0), 0)
        self._last = now
        self.total = max(
            self.total, self._kept + sum(own + waited for _, own, waited in now.values())
        )


_LOCKS = 10
_LEAST, _MOST = sys.maxsize // 8, sys.maxsize // 2  # Far above what anyone would set.


def new_mark() -> int:
    """A soft limit cannot be above the hard one, which may be an enclosing job's mark."""
    hard = resource.getrlimit(_LOCKS)[1]
    most = hard if _LEAST < hard < _MOST else _MOST
    return _LEAST + int.from_bytes(os.urandom(8)) % (most - _LEAST)


def put_mark(pid: int, mark: int) -> None:
    """One that cannot be marked is still found for as long as its ancestors are."""
    with contextlib.suppress(OSError, ValueError):
        hard = resource.prlimit(pid, _LOCKS)[1]
        resource.prlimit(pid, _LOCKS, (mark, mark if hard == resource.RLIM_INFINITY else hard))


def mark_caller(mark: int | None) -> None:
    """The hard limit is left alone, since it could never be raised again."""
    with contextlib.suppress(OSError, ValueError):
        hard = resource.getrlimit(_LOCKS)[1]
        resource.setrlimit(_LOCKS, (hard if mark is None else mark, hard))


def has_mark(pid: int, marks: set[int]) -> bool:
    try:
        return not marks.isdisjoint(resource.prlimit(pid, _LOCKS))
    except OSError:
        return False


_NEWEST_PIDS = 1024


def _read(pid: int) -> Stat | None:
    with contextlib.suppress(*procfs.GONE, PermissionError):
        return Stat(pid)
    return None


def _user(process: Stat) -> Reading:
    return process.parent, *process.user_seconds


def _system(process: Stat) -> Reading:
    return process.parent, *process.system_seconds


def _everyone() -> dict[str, int]:
    """Each pid, with an inode that differs for a later process of the same pid."""
    with os.scandir("/proc") as entries:
        return {entry.name: entry.inode() for entry in entries if entry.name.isdigit()}


def _newest() -> dict[str, int]:
    """The same for the latest pids. A listing would take a descriptor, and this takes a spare."""
    last, found = int(files.read("/proc/loadavg").split()[-1]), {}
    for pid in range(max(last - _NEWEST_PIDS, 0) + 1, last + 1):
        with contextlib.suppress(*procfs.GONE, PermissionError):
            inode = os.stat(f"/proc/{pid}").st_ino
            if not Stat(pid).is_a_thread:
                found[str(pid)] = inode
    return found


class Census:
    """A member has the mark, or was first seen as the child of a member. It stays one for life."""

    def __init__(self, mark: int) -> None:
        self.members: dict[int, Stat] = {}
        self.user, self.system = Ledger(), Ledger()
        self.marks = {mark}  # With those of the jobs inside it.
        # A start returns a moment before the command has memory of its own, so both are needed.
        self.starting: set[int] = set()
        self.commands: set[int] = set()
        self._judged = _everyone()

    def add(self, pid: int, *, is_new: bool) -> None:
        if pid in self.members or not (process := _read(pid)):
            return
        self.members[pid] = process
        if not is_new:
            self.user.leave_out(_user(process))
            self.system.leave_out(_system(process))
        self._count(())

    def update(self, exits: Sequence[tuple[int, float, float]]) -> None:
        try:
            everyone = _everyone()
        except OSError as error:
            if error.errno not in files.SHORTAGE:
                raise
            everyone = self._judged | _newest()
        before, now = self.members, {}
        for pid, known in before.items():
            if (process := _read(pid)) and process.birth == known.birth:
                now[pid] = process
        # A parent may have waited for its child just after it was read.
        for parent in {before[pid].parent for pid in before.keys() - now.keys()} & now.keys():
            now[parent] = _read(parent) or now[parent]
        new = [int(name) for name, _ in everyone.items() - self._judged.items()]
        candidates = {pid: p for pid in new if pid not in before and (p := _read(pid))}
        # Parents first: by birth, and within one tick by pid.
        for pid, process in sorted(candidates.items(), key=lambda p: (p[1].birth, p[0])):
            is_child = process.parent in now and process.parent != os.getpid()
            if is_child or has_mark(pid, self.marks):
                now[pid] = process
        self.members, self._judged = now, everyone
        self._count(exits)

    def _count(self, exits: Sequence[tuple[int, float, float]]) -> None:
        user = {pid: _user(process) for pid, process in self.members.items()}
        system = {pid: _system(process) for pid, process in self.members.items()}
        self.user.update(user, {pid: seconds for pid, seconds, _ in exits})
        self.system.update(system, {pid: seconds for pid, _, seconds in exits})

    def live(self) -> list[int]:
        return sorted(pid for pid, process in self.members.items() if process.is_alive)

    def holders(self) -> dict[int, Stat]:
        """The live members, less commands that still show their owner's memory as their own."""
        self.commands &= self.members.keys() | self.starting
        borrowers = self.starting | {
            pid for pid in self.commands - self.starting if not self.members[pid].has_called_exec
        }
        return {pid: p for pid, p in self.members.items() if p.is_alive and pid not in borrowers}

    def resident_bytes(self) -> int:
        return sum(process.resident_bytes for process in self.holders().values())
