"""A process tree, from /proc."""

import os
import sys
import time

from .reading import Reading

assert sys.platform != "win32"

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_REST = 50  # After counting shared pages, wait this many times as long as that took.
_RESCAN_SECONDS = 0.5
_MOST_GUESSES = 32  # With more new pids than this, listing /proc is quicker than trying each.
_OF_A_THREAD = b"-1"  # Its exit signal.
_NOISE_PAGES = 64


def _read(path: str) -> bytes:
    """Empty if the process has gone, or is hidden from us."""
    try:
        file = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(file, 16384)
        finally:
            os.close(file)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _stat(pid: int) -> list[bytes]:
    """The fields after the name, so that proc(5)'s field n is at n - 3."""
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def _reaped_seconds(stat: list[bytes]) -> float:
    """The CPU time of the children that the process has waited for."""
    return (int(stat[13]) + int(stat[14])) * _TICK


def sizes(path: str, *names: bytes) -> list[int]:
    """Bytes, from a file under /proc with lines such as ``VmRSS: 12 kB``. 0 if one is missing."""
    text = _read(path)
    values = (text.partition(b"\n%s:" % name)[2].split(None, 1) for name in names)
    return [int(value[0]) << 10 if value else 0 for value in values]


class _Process:
    def __init__(self, pid: int, stat: list[bytes]) -> None:
        self.pid, self.parent, self.started = pid, int(stat[1]), stat[19]
        self.is_running, self.is_new, self.is_a_copy = True, True, False
        self.has_shared_memory = False
        self.cpu_seconds = self.reaped_seconds = 0.0
        self.size = self.held = self.mapped = self.spike = self.peak = 0
        self.others_share = 0  # The part of `held` that is counted for other processes.

    def update(self) -> bool:
        """False once it has been reaped."""
        stat = _stat(self.pid)
        if not stat or stat[19] != self.started:
            return False
        self.parent = int(stat[1])
        self.is_running = stat[0] != b"Z" or int(stat[17]) > 1
        self.is_a_copy = bool(int(stat[6]) & _FORKED_WITHOUT_EXEC)
        try:
            own = time.clock_gettime(~self.pid << 3 | 2)  # clock_getcpuclockid: finer than ticks.
        except OSError:
            own = (int(stat[11]) + int(stat[12])) * _TICK
        self.reaped_seconds = _reaped_seconds(stat)
        self.cpu_seconds = own + self.reaped_seconds
        names = b"VmSize", b"VmHWM", b"RssAnon", b"RssShmem", b"RssFile", b"VmSwap"
        self.size, peak, anonymous, shared, mapped, swap = sizes(f"{self.pid}/status", *names)
        # A new record for the process shows a spike, however brief.
        spike = peak - max(mapped, self.mapped) - anonymous - shared if 0 < self.peak < peak else 0
        self.held, self.mapped = anonymous + shared + swap, mapped
        self.has_shared_memory = shared > 0
        self.spike, self.peak = max(spike, 0), max(peak, self.peak)
        return True

    def count_shared_pages(self) -> None:
        names = b"Pss", b"Pss_File", b"SwapPss"
        proportional, file, swap = sizes(f"{self.pid}/smaps_rollup", *names)
        own = proportional - file + swap
        if proportional:
            self.others_share = max(self.held - own, 0)
        elif not self.update():  # It has ended. Otherwise the file is hidden from us.
            self.held = 0


def _shrank(process: _Process) -> bool:
    return process.held < process.others_share


class ProcessTree:
    def __init__(self, root: int) -> None:
        self._root = root
        if not (stat := _stat(root)):
            raise FileNotFoundError("cannot record this process: /proc is not mounted")
        self._members = {root: _Process(root, stat)}  # Parents come before their children.
        self._listed: set[str] = set()
        self._newest_pid = self._pages = 0
        self._next_scan = self._next_count = 0.0
        self._counted: set[int] = set()
        self._orphans_seconds = 0.0

    def is_still(self) -> bool:
        """Whether memory is as at the last call that said no. Far cheaper than a reading."""
        count = len(self._members)
        self._find_children()
        rows = [_read(f"{pid}/statm").split() for pid in self._members]
        pages = sum(int(row[1]) for row in rows if row)
        if len(rows) == count and all(rows) and pages and abs(pages - self._pages) < _NOISE_PAGES:
            return True
        self._pages = pages
        return False

    def read(self) -> Reading:
        """Raises ``ProcessLookupError`` once the root has ended."""
        self._find_children()
        before = self._members
        reaped_before = {pid: each.reaped_seconds for pid, each in before.items()}
        members = self._members = {pid: each for pid, each in before.items() if each.update()}
        self._keep_lost_time(before, reaped_before)
        if self._root not in members or not members[self._root].is_running:
            raise ProcessLookupError
        cpu_seconds = self._orphans_seconds + sum(each.cpu_seconds for each in members.values())
        holders = [each for each in members.values() if each.held and not self._borrows(each)]
        spike = max((each.spike for each in holders), default=0)
        self._share_out(holders)
        return Reading(
            cpu_seconds,
            sum(max(each.held - each.others_share, 0) for each in holders) + spike,
            sum(each.is_running for each in members.values()),
            max(each.mapped for each in members.values()),  # They mostly map the same files.
        )

    def _keep_lost_time(self, before: dict[int, _Process], reaped_before: dict[int, float]) -> None:
        """An ended process's time passes to its parent, but only if that parent waits for it."""
        heirs: dict[int, int] = {}  # For each that has gone, its nearest ancestor that has not.
        owed: dict[int, float] = {}
        for pid, each in before.items():
            if pid not in self._members:
                heir = heirs[pid] = heirs.get(each.parent, each.parent)
                owed[heir] = owed.get(heir, 0) + each.cpu_seconds
        for heir, seconds in owed.items():
            if heir not in self._members:
                self._orphans_seconds += seconds
            elif stat := _stat(heir):  # Again, since it may have been read before it waited.
                lost = seconds - (_reaped_seconds(stat) - reaped_before[heir])
                self._orphans_seconds += lost if lost > 2 * _TICK else 0  # Or it is rounding.

    def _borrows(self, child: _Process) -> bool:
        """Between vfork and exec, a child shows its parent's memory as its own."""
        parent = self._members.get(child.parent)
        if not (parent and child.is_a_copy):
            return False
        # The parent's other threads may change that memory between the two readings.
        is_new, child.is_new = child.is_new, False
        return is_new or (child.size, child.held) == (parent.size, parent.held)

    def _share_out(self, holders: list[_Process]) -> None:
        """Count once the pages that members share. It is slow, so it is done seldom."""
        pids, started = {each.pid for each in holders}, time.perf_counter()
        has_forks = any(each.is_a_copy for each in holders[1:])
        if not has_forks and sum(each.has_shared_memory for each in holders) < 2:
            for each in holders:
                each.others_share = 0
            pids = set()
        elif pids != self._counted or started > self._next_count or any(map(_shrank, holders)):
            for each in holders:
                each.count_shared_pages()
            self._next_count = started + _REST * (time.perf_counter() - started)
        self._counted = pids

    def _find_children(self) -> None:
        before, self._newest_pid = self._newest_pid, int(_read("loadavg").split(b" ")[-1] or 0)
        now = time.perf_counter()
        # Now and then in full, since a container may fake the newest pid.
        if now < self._next_scan and 0 <= self._newest_pid - before < _MOST_GUESSES:
            pids = list(range(before + 1, self._newest_pid + 1))
        else:
            listed, self._listed = self._listed, set(os.listdir("/proc"))
            pids = [int(name) for name in self._listed - listed if name.isdigit()]
            self._next_scan = now + _RESCAN_SECONDS
        stats = ((pid, _stat(pid)) for pid in pids if pid not in self._members)
        found = [_Process(pid, stat) for pid, stat in stats if stat and stat[35] != _OF_A_THREAD]
        for each in sorted(found, key=lambda each: (int(each.started), each.pid)):
            if each.parent in self._members and each.pid != os.getpid():
                self._members[each.pid] = each
