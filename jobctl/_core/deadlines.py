"""A run's two time limits."""

from __future__ import annotations

import contextlib
import math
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
        self,
        end: float,
        cpu_timeout: float,
        cpu_used: Callable[[], float],
        is_running: Callable[[], bool],
    ) -> None:
        self._end, self._cpu_timeout = end, cpu_timeout
        self._cpu_used, self._is_running = cpu_used, is_running
        self._cores = system().processor_count()
        self._next_cpu_check = 0 if cpu_timeout < math.inf else math.inf
        self._lock = threading.Lock()
        self.any_is_set = min(end, cpu_timeout) < math.inf
        self.met: str | None = None

    def pause(self) -> float:
        """How long until it is worth asking again, or 0 once the time is up."""
        with self._lock:
            now = time.monotonic()
            if now >= self._next_cpu_check:
                # Neither kernel can limit a tree's user and system time together. So look again
                # at the first moment by which the rest could have been spent.
                if (left := self._cpu_timeout - self._cpu_used()) <= 0:
                    return self._expire("cpu_timeout")
                self._next_cpu_check = now + max(left / self._cores, _CPU_RESOLUTION)
            if now >= self._end:
                return self._expire("timeout")
            return min(self._end - now, self._next_cpu_check - now, _LONGEST_PAUSE)

    def _expire(self, reason: str) -> float:
        if self._is_running():  # Or the command was in time, and only its leftovers are late.
            self.met = self.met or reason
        return 0

    @contextlib.contextmanager
    def kept_by_a_thread(self, strike: Callable[[], None]) -> Iterator[None]:
        """For when this thread may be too busy to ask."""
        needed = threading.Lock()
        needed.acquire()

        def keep() -> None:
            while pause := self.pause():
                if needed.acquire(timeout=pause):
                    return
            strike()

        thread = threading.Thread(target=keep, name="jobctl-deadlines", daemon=True)
        thread.start()
        try:
            yield
        finally:
            needed.release()
            thread.join()
