"""The "posix" mechanism on Linux: the tree is found in ``/proc``, and its memory is watched."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import time

assert sys.platform == "linux"

from subprocess import Popen
from typing import Any

from ..._values.records import MemoryUsage, ProcessUsage
from ..common import attempts, descendants, memory_is_held, unsupported
from ..protocol import Group, Report, Settings, Start
from ..unix import procfs, signals, spawning, threads, watchdog
from . import census
from .census import Census
from .job import FollowedJob, NoControls, others, report_usage

_LEAST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1
_FASTEST_GROWTH = 2 << 30  # Bytes a second, by which the next check is timed.
_REST = 20  # Far from its limit, a tree is checked for at most a twentieth of the time.


class ThreadControls(NoControls):
    """Affinity and priority are set on each thread, and inherited from there."""

    _job: WatchedJob

    def __init__(self, why: str, job: WatchedJob) -> None:
        super().__init__(why, job)
        self._owners_processors = frozenset(os.sched_getaffinity(0))
        self._affinity: frozenset[int] | None = None
        self._priority: str | None = None

    def affinity(self) -> frozenset[int] | None:
        return self._affinity

    def priority(self) -> str | None:
        return self._priority

    def usable_processors(self) -> frozenset[int]:
        outer = self._job.parent and self._job.parent.controls.processors()
        return outer or self._owners_processors

    def processors(self) -> frozenset[int] | None:
        """What members get, if this job or one around it has an affinity."""
        return functools.reduce(threads.narrow, (j.controls._affinity for j in self._job.lineage()))

    def niceness(self) -> int | None:
        priorities = filter(None, (job.controls._priority for job in self._job.lineage()))
        return max(map(threads.NICENESS.__getitem__, priorities), default=None)

    def set_affinity(self, processors: frozenset[int] | None) -> None:
        self._affinity = processors
        threads.set_affinity(self._job.pids, self.processors() or self._owners_processors)

    def set_priority(self, priority: str | None) -> None:
        jobs, before = self._job.subtree(), self._priority
        old = [job.controls.niceness() for job in jobs]
        self._priority = priority
        try:
            for job, niceness in zip(jobs, old, strict=True):
                threads.change_niceness(job.own_pids, niceness, job.controls.niceness())
        except PermissionError:
            self._priority = before
            reason = "with no cgroup, only root can raise that of a running process."
            raise unsupported("set priority", reason) from None

    def apply_to(self, pid: int) -> None:
        if processors := self.processors():
            threads.set_affinity(lambda: [pid], processors)
        with contextlib.suppress(PermissionError):
            if niceness := self.niceness():
                threads.change_niceness(lambda: [pid], None, niceness)

    def watch_memory(self, size: int) -> bool:
        if size < (self.watched_memory or size + 1) and self._required() > size:
            raise memory_is_held(size)
        self.watched_memory = size
        return True

    def _required(self) -> int:
        return self._job.query_memory().required_bytes or 0


class WatchedJob(FollowedJob):
    controls: ThreadControls

    def __init__(self, why: str, settings: Settings, parent: Group | None) -> None:
        self._mark = census.new_mark()
        self._census = Census(self._mark)
        self._peak = 0
        self._is_over = self._has_been_used = False
        self._pause = _LEAST_PAUSE
        self._joined = 0.0
        # The last time that memory was measured in full.
        self._required = self._resident = 0
        self._next_measure = 0.0
        super().__init__(settings, parent)
        self.controls = ThreadControls(why, self)
        for outer in self.lineage()[:-1]:
            outer._census.marks.add(self._mark)
        try:
            self._order = watchdog.Order.for_mark(self._mark)
        except BaseException:
            self._owns = False
            self.close(0)
            raise

    def spawn(self, args: Any, options: dict[str, Any], start: Start) -> Popen[Any]:
        def join(pid: int) -> None:
            with self._lock:
                joined.add(pid)
                for each in self.lineage():
                    each._census.starting.add(pid)
                    each._census.commands.add(pid)
                census.put_mark(pid, self._mark)
                self._add(pid, is_new=True)

        joined: set[int] = set()
        try:
            process = spawning.spawn(
                args, options, start, join=join, is_suspended=self.is_suspended
            )
            report_usage(process, self._note_exit)
            with self._lock:
                for each in self.lineage():
                    each._census.user.expect(process.pid)
                    each._census.system.expect(process.pid)
            return process
        finally:
            with self._lock:
                for each in self.lineage():
                    each._census.starting -= joined

    def assign(self, pid: int, children: bool) -> list[OSError]:
        procfs.check_alive(pid)
        os.kill(pid, 0)  # One that is not ours to end is refused now.
        with self._lock:
            for each in self.lineage():
                each._update()  # Its children so far are judged before it is a member.
            if pid == os.getpid():
                census.mark_caller(self._mark)
                self._holds_caller = True
            else:
                census.put_mark(pid, self._mark)
            self._add(pid, is_new=False)
            for child in descendants(pid, procfs.parents()) if children else ():
                census.put_mark(child, self._mark)
                self._add(child, is_new=False)
        return []

    def _add(self, pid: int, *, is_new: bool) -> None:
        self.controls.apply_to(pid)
        for each in self.lineage():
            each._census.add(pid, is_new=is_new)
            each._joined, each._pause, each._has_been_used = time.monotonic(), _LEAST_PAUSE, True

    def _update(self) -> list[int]:
        self._census.update([self._exits.popleft() for _ in range(len(self._exits))])
        return self._census.live()

    def pids(self) -> list[int]:
        return self._locked(self._update)

    def own_pids(self) -> set[int]:
        """The members that are in no job nested in this one."""
        return set(self.pids()).difference(*(child.pids() for child in self.children))

    def processes(self) -> list[ProcessUsage]:
        return list(filter(None, map(procfs.usage, self.pids())))

    def _cpu_seconds(self) -> tuple[float, float]:
        self._update()
        return self._census.user.total, self._census.system.total

    def query_memory(self) -> MemoryUsage:
        def measure() -> MemoryUsage:
            self._update()
            return self._measure()

        return self._locked(measure)

    def _measure(self) -> MemoryUsage:
        started = time.monotonic()
        shares = [procfs.memory_share(pid) for pid in self._census.holders()]
        anonymous, shared, file, swap = (sum(share[part] for share in shares) for part in range(4))
        self._required, self._resident = anonymous + shared + swap, self._census.resident_bytes()
        charged = self._required + file
        self._peak = max(self._peak, charged, self._largest_process)
        self._next_measure = started + _REST * (time.monotonic() - started)
        return MemoryUsage(
            charged_bytes=charged,
            peak_bytes=self._peak or (None if self._has_been_used else 0),
            required_bytes=self._required,
            limit_bytes=self.controls.watched_memory,
            total_bytes=charged - swap,
            total_memsw_bytes=charged,
            rss_bytes=anonymous,
            mapped_file_bytes=file + shared,
            swap_bytes=swap,
        )

    def reports(self, *, promptly: bool) -> list[Report]:
        with self._lock:
            started = time.monotonic()
            self._update()
            cost, limit = time.monotonic() - started, self.controls.watched_memory or sys.maxsize
            # Measuring walks page tables. In between, resident sizes show most growth for free.
            guess = self._required + self._census.resident_bytes() - self._resident
            if guess > limit or self._is_over or started >= self._next_measure:
                self._measure()
                guess = self._required
            at_ease = max(min((started - self._joined) / 4, _LONGEST_PAUSE), _REST * cost)
            self._pause = max(min(at_ease, (limit - guess) / _FASTEST_GROWTH), _LEAST_PAUSE, cost)
            was_over, self._is_over = self._is_over, guess > limit
            if self._is_over and not self.controls.oom_ends_tree and self._kill_largest():
                self._is_over = False
                return [("memory_limit", None)]
            return [("memory_limit", None)] if self._is_over and not was_over else []

    def _kill_largest(self) -> bool:
        """As the kernel would. Never the caller, whom a mere watch should not cost its work."""
        sizes = {pid: process.resident_bytes for pid, process in self._census.holders().items()}
        if victim := max(others(list(sizes)), key=sizes.__getitem__, default=None):
            for inner in self.subtree()[1:]:
                if victim in inner._update():
                    inner._enclosing_ooms = inner._enclosing_ooms[0] + 1, self.controls.memory()
            self.send_signal([victim], signal.SIGKILL)
            for _ in attempts(1):
                if victim not in self._update():
                    break
        return victim is not None

    def next_check(self) -> float | None:
        return self._pause if self._census.live() else None

    def send_signal(self, pids: list[int], number: int) -> None:
        signals.send_signal(others(pids), number)

    def _running(self) -> list[int]:
        with self._lock:
            # In D, one may be waiting for a stopped child's exec.
            return [pid for pid in self._update() if self._census.members[pid].state not in "TtZD"]

    def _kill(self, timeout: float) -> list[int]:
        with self._lock:
            was_empty = False
            for _ in attempts(timeout):
                # Twice, since a member that forks and exits can slip past one reading of /proc.
                if not (pids := others(self._update())) and was_empty:
                    self._is_over = False
                    break
                was_empty = not pids
                self.send_signal(pids, signal.SIGKILL)
                if any(job.controls.niceness() for job in self.subtree()):
                    signals.release_memory(pids)
            return pids

    def _dismiss_watchdog(self) -> None:
        self._order.cancel()

    def close(self, timeout: float) -> list[int]:
        if self._holds_caller:
            census.mark_caller(None)
        for outer in self.lineage()[:-1]:
            outer._census.marks.discard(self._mark)
        return super().close(timeout)
