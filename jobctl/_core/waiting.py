"""Waiting for a job to empty."""

from __future__ import annotations

import os
import time

from .guards import Bell, uninterrupted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .handle import Handle


class Waiter:
    """Rings ``bell`` when the job may have emptied. The waiting itself is up to the caller."""

    def __init__(self, job: Handle, timeout: float, bell: Callable[[], None]) -> None:
        self._job = job
        self._deadline = time.monotonic() + timeout
        self._bell = bell
        self._emptied = False
        self._listening = False
        self._holds_caller = False

    def __enter__(self) -> Waiter:
        self._job._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._listening:
            self._job._unlisten(self._hear)

    def _hear(self, kind: str, pid: int | None) -> None:
        self._emptied |= kind == "empty"
        if kind in ("empty", "closed"):
            self._bell()

    def is_empty(self) -> bool:
        job = self._job
        with uninterrupted(), job._lock:
            if self._emptied:  # Even if it has since been filled again, or closed.
                return True
            job._check_open()
            members = job._group.pids()
        self._holds_caller = os.getpid() in members
        others = len(members) - self._holds_caller
        if others and not self._listening and self.pause() > 0:
            self._listening = True
            job._listen(self._hear)
            return self.is_empty()
        return not others

    def pause(self) -> float:
        """How long to wait for the bell before looking again. 0 once the time is up."""
        # With the caller inside, the job itself never empties, and no bell rings.
        longest = 0.02 if self._holds_caller else float("inf")
        return max(min(self._deadline - time.monotonic(), longest), 0)


def wait(job: Handle, timeout: float) -> bool:
    bell = Bell()
    with Waiter(job, timeout, bell.ring) as waiter:
        while not waiter.is_empty():
            if not (pause := waiter.pause()):
                return False
            bell.wait(pause)
    return True
