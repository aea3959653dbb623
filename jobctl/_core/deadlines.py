"""A run's two time limits."""

from __future__ import annotations

import contextlib
import threading
import time

from .._kernel import system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_LONGEST_PAUSE = 3600
_CPU_RESOLUTION = 0.01


class Deadlines:
    def __init__(
        self, started: float, timeout: float, cpu_timeout: float, cpu_used: Callable[[], float]
    ) -> None:
        self._cores = system().processor_count()
        self._cpu_timeout, self._cpu_used = cpu_timeout, cpu_used
        self._end = started + timeout
        self._next_cpu_check = started + cpu_timeout / self._cores
        self.any_is_set = min(timeout, cpu_timeout) < float("inf")
        self.met: str | None = None

    def pause(self) -> float:
        """How long until it is worth asking again, or 0 once a limit has been met."""
        now = time.monotonic()
        if now >= self._next_cpu_check:
            # Neither kernel can limit a tree's user and system time together. So look again at
            # the first moment by which the rest could have been spent.
            if (left := self._cpu_timeout - self._cpu_used()) <= 0:
                self.met = self.met or "cpu_timeout"
            self._next_cpu_check = now + max(left / self._cores, _CPU_RESOLUTION)
        if now >= self._end:
            self.met = self.met or "timeout"
        return 0 if self.met else min(self._end - now, self._next_cpu_check - now, _LONGEST_PAUSE)

    @contextlib.contextmanager
    def kept_by_a_thread(
        self, is_running: Callable[[], bool], strike: Callable[[], None]
    ) -> Iterator[None]:
        """For when this thread may be too busy to ask."""
        needed = threading.Lock()
        needed.acquire()

        def keep() -> None:
            while is_running():
                if not (pause := self.pause()):
                    strike()
                if not pause or needed.acquire(timeout=pause):
                    return

        thread = threading.Thread(target=keep, name="jobctl-deadlines", daemon=True)
        thread.start()
        try:
            yield
        finally:
            needed.release()
            thread.join()
