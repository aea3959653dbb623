"""Turning what the kernel reports about one job into counts, events and the OOM kill."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .._kernel.protocol import Group

    # Called with an event's kind and pid, or with "closed" last of all. It must not block.
    Listener = Callable[[str, int | None], None]


class Tracker:
    """Every method is called with the job's lock held."""

    def __init__(self, group: Group, *, kill_on_oom: bool, used: bool) -> None:
        self._group = group
        self.kill_on_oom = kill_on_oom
        self.oom_events = 0
        self.oom_kills = 0
        self.listeners: list[Listener] = []
        self._doomed = False
        self._used = used
        self._occupied = False  # Whether the listeners are owed an "empty".

    def settle(self, patience: float) -> bool:
        """Act on all that has happened. False means that this should be called again soon."""
        # Members before reports, so that what emptied the job is announced before "empty" is.
        members = self._group.pids() if self.listeners else []
        for kind, pid in self._group.reports():
            if kind == "memory_limit":
                self.oom_events += 1
                self.oom_kills += self.kill_on_oom
                self._doomed |= self.kill_on_oom
            self._announce(kind, pid)
        if self._doomed and self.kill_on_oom and (members := self._group.kill(patience)):
            return False
        self._doomed = False
        if not members:
            self._announce_empty()
            return True
        self.note_member()
        return self._group.wake_on_exit(members[0])

    def note_member(self) -> None:
        self._used = self._occupied = True

    def add(self, listener: Listener) -> None:
        """Call just after ``settle``, so that older news goes to the older listeners alone."""
        if self._group.pids():
            self.note_member()
        elif self._used and not self._occupied:
            listener("empty", None)
        self.listeners.append(listener)

    def close(self, *, emptied: bool) -> None:
        if emptied:
            self._announce_empty()
        self._announce("closed", None)
        self.listeners = []

    def _announce_empty(self) -> None:
        if self._occupied:
            self._occupied = False
            self._announce("empty", None)

    def _announce(self, kind: str, pid: int | None) -> None:
        for listener in tuple(self.listeners):
            listener(kind, pid)
