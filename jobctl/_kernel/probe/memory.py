"""How much memory a tree needs, as a figure that cannot be too high.

Adding up its processes' sizes would count some pages many times:

- Until its ``exec``, a child of ``vfork`` shows all of its parent's memory.
- Forks share pages. The kernel will divide those among them, but slowly, and only for a reader who
  may trace them. Failing that, all that is surely a fork's own is what it has grown by.
- A fork of an outsider, such as a pool's worker, maps pages that are no part of the tree's need.
- Shared memory may be the owner's.
- Processes are read one by one, so a page that passes from one to another shows in both.
"""

from __future__ import annotations

import os
import sys
import time

assert sys.platform != "win32"

from .walker import PAGE, Process, Stat, Tree, Walker

_REST = 50  # After having pages divided, wait this many times as long as that took.
_FEW_FAULTS = 64  # More than a child of vfork makes, and fewer than a fork that does anything.
_FEW_BYTES = 1 << 20  # Of shared memory, which is not worth a look at whose it is.
_STATUS = "RssAnon", "VmSwap", "RssShmem", "RssFile", "VmHWM"
_ROLLUP = "Pss_Anon", "SwapPss", "Pss_Shmem", "Private_Dirty"


def sizes(text: str, names: tuple[str, ...]) -> list[int]:
    """Bytes, from lines such as ``VmRSS: 12 kB``. 0 for one that is missing."""
    values = (text.partition(f"\n{name}:")[2].split(None, 1) for name in names)
    return [int(value[0]) << 10 if value else 0 for value in values]


def _anonymous_in(smaps: str) -> int:
    """For gVisor, whose status has only a total, with the mapped files in it."""
    total, is_anonymous = 0, False
    for words in map(str.split, smaps.splitlines()):
        if not words[0].endswith(":"):
            is_anonymous = words[4] == "0"  # The inode.
        elif words[0] == "Rss:" and is_anonymous:
            total += int(words[1]) << 10
    return total


def _shared_maps(maps: str) -> list[tuple[int, str, str, str]]:
    """The size, rights, inode and path of each."""
    found = []
    for line in filter(None, maps.split("\n")):
        span, rights, _, _, inode, *path = line.split(None, 5)
        if rights.endswith("s"):
            start, end = span.split("-")
            found.append((int(end, 16) - int(start, 16), rights, inode, "".join(path)))
    return found


def _allocated(rise: int, faults: int) -> int:
    """How much of a rise in resident size, which nobody saw, was not just a mapped file.

    New memory takes a fault for each page, while a file's pages come sixteen or more to a fault.
    So do huge pages, which are then left out.
    """
    faulted = faults * PAGE
    return max(min(rise, faulted - max(rise - faulted, 0) // 8), 0)


class _Holding:
    """One process's memory. ``private`` is anonymous memory, whether resident or swapped."""

    def __init__(self, process: Process) -> None:
        self.process, self.folder = process, str(process.pid)
        self.is_fork = self.is_borrowed = False
        self.private = self.swap = self.shared = self.file = self.record = self.faults = 0
        self.inherited: int | None = None  # A fork can have no more than this from its parent.
        # When pages were last divided: what went to others, and its own parts.
        self.others: int | None = None
        self.shared_part = self.copied = 0

    @property
    def grown(self) -> int:
        return max(self.private - (self.inherited or 0), 0)

    @property
    def part(self) -> int:
        if self.is_borrowed:
            return max(self.grown, min(self.copied, self.private))
        return self.grown if self.others is None else max(self.private - self.others, 0)


class Scales:
    """Weighs one tree. ``root`` is a member whose memory is all its own, even if it is a fork."""

    def __init__(self, walker: Walker, tree: Tree, root: int) -> None:
        self._read, self._tree, self.root = walker.read, tree, root
        self._known: dict[Process, _Holding] = {}
        self._programs: set[object] = set()
        self._next_division = 0.0
        self.parts: dict[int, int] = {}  # By pid.
        self.required = self.shared = self.swap = self.file = 0
        self.spike = 0  # How much more one process may have held since the last weighing.
        self.proven_peak = 0  # The most that one process has surely held since then.
        self.forget()

    def forget(self) -> None:
        """Begin again the highest figures that any weighing has seen."""
        self._most_faults = self._most_private = self._most_file = self._record = 0

    def weigh(self, *, afresh: bool = False, limit: int = sys.maxsize) -> int:
        """Call just after the tree's update.

        Pages are divided only seldom, unless that is asked for, or could show ``limit`` passed.
        """
        holdings = self._holdings()
        afresh |= sum(each.private + each.shared for each in holdings) > limit
        is_shared = any(e.is_fork for e in holdings) or sum(e.shared > 0 for e in holdings) > 1
        if is_shared and (afresh or time.monotonic() >= self._next_division):
            self._divide(holdings)
        before = self.required
        if self._add_up(holdings) > min(before, limit) and len(holdings) > 1:
            # What each holds both times, they all held at one moment in between.
            for each in holdings:
                private, _, shared, _, _ = self._status(each)
                each.private, each.shared = min(each.private, private), min(each.shared, shared)
            self._add_up(holdings)
        return self.required

    def _add_up(self, holdings: list[_Holding]) -> int:
        self.parts = {each.process.pid: each.part + each.shared for each in holdings}
        private = max(
            sum(each.part for each in holdings),
            sum(each.grown for each in holdings),
            max((each.private for each in holdings if not each.is_borrowed), default=0),
        )
        shared = max(
            sum(min(each.shared_part, each.shared) for each in holdings),
            max((each.shared for each in holdings), default=0),
        )
        self.swap = min(sum(each.swap for each in holdings), private)
        self.file = max((each.file for each in holdings), default=0)  # Mostly the same files.
        self.shared, self.required = shared, private + shared
        return self.required

    def _holdings(self) -> list[_Holding]:
        """Those of the members that have memory of their own, newly read."""
        members, found = self._tree.members, []
        before, self._known, self._programs = self._known, {}, set()
        self.spike = self.proven_peak = faults = 0
        for process in members.values():
            if process.stat.is_alive and not process.is_doomed:
                each = self._known[process] = before.get(process) or _Holding(process)
                is_fork, is_lent = self._classify(each)
                if self._update(each, is_fork) and not is_lent:
                    found.append(each)
        for each in found:
            faults += each.faults + each.process.stat.childrens_faults
            self._most_private = max(self._most_private, 0 if each.is_fork else each.private)
            self._most_file = max(self._most_file, each.file)
            self._record = max(self._record, each.record)
        self._most_faults = max(self._most_faults, faults)
        return found

    def _classify(self, each: _Holding) -> tuple[bool, bool]:
        """Whether it is a fork, and whether it may have only been lent its memory, by vfork."""
        process, members = each.process, self._tree.members
        stat, inside = process.stat, members.get(process.stat.parent)
        if process.pid == self.root or (stat.has_called_exec and not stat.is_sparse):
            each.is_borrowed = False
            return False, False
        parent = inside.stat if inside else Stat(self._read(f"{stat.parent}/stat"))
        program, parents = self._program(process.pid, stat), self._program(stat.parent, parent)
        is_alike = program == parents if program and parents else bool(inside)
        is_fork = not stat.is_sparse or is_alike or program in self._programs
        self._programs.add(program)
        if inside:
            is_borrowed = inside in self._known and self._known[inside].is_borrowed
        elif self.root in members:
            is_borrowed = False
        else:
            owners = self._program(self.root, Stat(self._read(f"{self.root}/stat")))
            is_borrowed = process.was_added or is_alike or bool(program and program == owners)
        each.is_borrowed = is_fork and (is_borrowed or each.is_borrowed)
        is_fresh = stat.faults < _FEW_FAULTS and not parent.is_sparse
        return is_fork, is_fork and is_alike and (is_fresh or stat.sizes == parent.sizes)

    def _program(self, pid: int, stat: Stat) -> object:
        """The same for all the forks that come of one ``exec``. Empty where it is hidden."""
        return stat.stack or self._read(f"{pid}/auxv")

    def _status(self, each: _Holding) -> list[int]:
        text = self._read(f"{each.folder}/status")
        anonymous, swap, shared, file, record = sizes(text, _STATUS)
        if "RssAnon" not in text and "VmRSS" in text:
            anonymous = _anonymous_in(self._read(f"{each.folder}/smaps"))
        # It took a fault for each shared page that it made. Others' come many to a fault.
        made = min(shared, each.process.stat.faults * PAGE)
        if made and self.root not in self._tree.members:
            made = max(min(made, self._own_part(each, shared)), 0) if made > _FEW_BYTES else 0
        return [anonymous + swap, swap, made, file + shared - made, record]

    def _own_part(self, each: _Holding, shared: int) -> int:
        """Of its shared memory: not what it maps only to read, nor what the owner has too."""
        if not each.process.stat.stack:  # Then its maps are hidden as well.
            return shared - sizes(self._read(f"{self.root}/status"), ("RssShmem",))[0]
        owners = {inode for _, _, inode, _ in _shared_maps(self._read(f"{self.root}/maps"))}
        try:
            for number in os.listdir(folder := f"/proc/{self.root}/fd"):
                if os.path.lexists(link := f"{folder}/{number}"):  # The listing's own has gone.
                    owners.add(os.readlink(link))
        except OSError:  # Its files are changing. The next weighing will tell.
            return 0
        rows = _shared_maps(self._read(f"{each.folder}/maps"))
        own = sum(size for size, rights, *names in rows if "w" in rights and not owners & {*names})
        return min(own, shared - (sum(row[0] for row in rows) - own))

    def _update(self, each: _Holding, is_fork: bool) -> bool:
        """False if it shows no memory, as one does that is exiting."""
        process, each.folder = each.process, str(each.process.pid)
        if process.stat.state == "Z":  # Its first thread has exited, but the others show it.
            try:
                each.folder += f"/task/{os.listdir(f'/proc/{process.pid}/task')[-1]}"
            except (OSError, IndexError):
                each.folder = str(process.pid)
        private, each.swap, shared, file, record = self._status(each)
        if not private:
            each.record = 0
            return False
        if each.is_fork and not is_fork:  # It has called exec.
            each.private = each.shared = each.file = each.record = 0
            each.inherited = each.others = None
        if is_fork:
            most = self._most_inherited(process) if each.inherited is None else each.inherited
            each.inherited = min(private, most)
        # A new record shows a spike, however brief. An old one may be from before it joined.
        faults = process.stat.faults
        if record > each.record and (each.record or not (is_fork or process.joined)):
            most = record - max(file, each.file) - max(shared, each.shared)
            self.spike = max(self.spike, most - private)
            if most > private:  # The spike may have come since its faults were read.
                faults = max(faults, Stat(self._read(f"{process.pid}/stat")).faults)
            rise = record - (each.private + each.shared + each.file)
            proven = min(each.private + _allocated(rise, faults - each.faults), most)
            self.proven_peak = max(self.proven_peak, 0 if is_fork else proven)
        each.private, each.shared, each.file, each.is_fork = private, shared, file, is_fork
        each.record, each.faults = record, faults
        return True

    def _most_inherited(self, fork: Process) -> int:
        """It may have grown before it was seen, but had no more than its parent has ever had."""
        parent = self._tree.members.get(fork.stat.parent)
        each = self._known.get(parent) if parent and parent.stat.name == fork.stat.name else None
        return each.record + each.swap if each and each.record else sys.maxsize

    def _divide(self, holdings: list[_Holding]) -> None:
        began = time.thread_time()
        for each in holdings:
            rollup = self._read(f"{each.folder}/smaps_rollup")
            anonymous, swap, each.shared_part, alone = sizes(rollup, _ROLLUP)
            each.others = max(each.private - anonymous - swap, 0)
            # A page is also left to it alone when the outsider lets go, but that takes no fault.
            each.copied = min(alone - each.shared - each.file, each.faults * PAGE)
        self._next_division = time.monotonic() + _REST * (time.thread_time() - began)

    def last_peak(self, record: int, faults: int) -> tuple[int, int]:
        """What one process held unseen, surely and probably, from ``wait4``'s figures."""
        if record <= self._record:
            return 0, 0
        rise, most = record - self._record, record - self._most_file
        more = _allocated(rise, faults - self._most_faults), _allocated(rise, faults)
        return min(self._most_private + more[0], most), min(self._most_private + more[1], most)

    def touched(self, faults: int) -> int:
        """The same for a command that has had no time to free memory, and to fault again."""
        return self._most_private + max(faults - self._most_faults, 0) * PAGE
