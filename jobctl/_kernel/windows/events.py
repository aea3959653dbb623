"""Turning one job's port messages into reports.

When jobs are nested, Windows may send a memory message only to the job whose limit it is, or to
every job that the process is in. So the copies of a message count once, and the limit is taken to
be the one with the least room left: a commit that exceeded any of them exceeded that one.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Protocol

assert sys.platform == "win32"

from ..protocol import Report
from . import constants as c
from . import kernel32, processes, usage
from .port import Message, port

_COPY_SECONDS = 2  # Copies are posted together, but the port's reader may be held up between two.
_REMEMBERED = 1024


class Refusals:
    """The refused commits that one nest of jobs has heard of."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float, set[int]]] = deque(maxlen=_REMEMBERED)

    def is_copy(self, key: int, pid: int, arrived: float) -> bool:
        """Whether another job has had this message. If so, the job ``key`` now has too."""
        for known_pid, known_at, keys in self._recent:
            if known_pid == pid and key not in keys and abs(arrived - known_at) < _COPY_SECONDS:
                keys.add(key)
                return True
        return False

    def add(self, key: int, pid: int, arrived: float) -> None:
        self._recent.append((pid, arrived, {key}))


def tightest(spare_bytes: Sequence[int | None]) -> int | None:
    """The index of the job to blame. Each figure is a limit less its commit, outermost first.

    Of two equals it is the inner one, whose end harms no other job.
    """
    limited = [(spare, -index) for index, spare in enumerate(spare_bytes) if spare is not None]
    return -min(limited)[1] if limited else None


class Job(Protocol):
    """What is needed of a ``JobObject``."""

    handle: int
    key: int

    @property
    def events(self) -> Events: ...
    @property
    def children(self) -> Iterable[Job]: ...
    def lineage(self) -> Sequence[Job]: ...
    def memory(self) -> int | None: ...
    def max_pids(self) -> int | None: ...


class Events:
    """Nested jobs share a lock, so one may change another's fields."""

    def __init__(self, job: Job, parent: Events | None) -> None:
        self._job = job
        self._refusals: Refusals = parent._refusals if parent else Refusals()
        self._inbox: deque[Message] = deque()
        self._ready: list[Report] = []
        self._is_attached = False
        self.refused_forks = 0
        self.enclosing_ooms: tuple[int, int | None] = (0, None)

    def attach(self) -> None:
        self._inbox, self._is_attached = port().attach(self._job.handle, self._job.key), True

    def close(self) -> None:
        port().forget(self._job.key)

    def take(self) -> list[Report]:
        if count := len(self._inbox):
            self._read(count)
        ready, self._ready = self._ready, []
        return ready

    def _read(self, count: int) -> None:
        kinds = {
            c.JOB_OBJECT_MSG_NEW_PROCESS: "started",
            c.JOB_OBJECT_MSG_EXIT_PROCESS: "exited",
            c.JOB_OBJECT_MSG_ABNORMAL_EXIT_PROCESS: "exited",
        }
        # Nested jobs report under our key too. A limit that we do not have must be one of theirs.
        if self._job.max_pids() is not None:
            kinds[c.JOB_OBJECT_MSG_ACTIVE_PROCESS_LIMIT] = "pid_limit"
        for _ in range(count):
            message, pid, arrived = self._inbox[0]  # It stays there if a query fails.
            if message == c.JOB_OBJECT_MSG_JOB_MEMORY_LIMIT:
                if not self._refusals.is_copy(self._job.key, pid, arrived):
                    self._blame(pid)
                    self._refusals.add(self._job.key, pid, arrived)
            elif message in kinds:
                self._ready.append((kinds[message], pid or None))
                self.refused_forks += message == c.JOB_OBJECT_MSG_ACTIVE_PROCESS_LIMIT
            self._inbox.popleft()

    def _blame(self, pid: int) -> None:
        jobs = self._innermost(pid).lineage()
        limits = [job.memory() for job in jobs]
        spare_bytes = limits
        if sum(limit is not None for limit in limits) > 1:
            spare_bytes = [
                limit and limit - (usage.commit(job.handle) or 0)
                for job, limit in zip(jobs, limits, strict=True)
            ]
        if (index := tightest(spare_bytes)) is None:
            return
        for job in jobs[index + 1 :]:
            job.events.enclosing_ooms = (job.events.enclosing_ooms[0] + 1, limits[index])
        if (blamed := jobs[index].events)._is_attached:
            blamed._ready.append(("memory_limit", pid or None))
            if blamed is not self:
                with contextlib.suppress(OSError):  # Its next message will do instead.
                    port().wake_for(blamed._job.key)

    def _innermost(self, pid: int) -> Job:
        for child in self._job.children:
            if child.events._holds(pid):
                return child.events._innermost(pid)
        return self._job

    def _holds(self, pid: int) -> bool:
        # A process that was refused memory has often exited by now.
        refusal = (c.JOB_OBJECT_MSG_JOB_MEMORY_LIMIT, pid)
        if any(message[:2] == refusal for message in self._inbox.copy()):
            return True
        try:
            with kernel32.closing(processes.open_process(pid, 0)) as process:
                return processes.is_in_job(process, self._job.handle)
        except (ProcessLookupError, PermissionError):
            return False
