"""A run's two time limits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from .._kernel import system

_CPU_RESOLUTION = 0.01


class Deadlines:
    def __init__(self, timeout: float, cpu_timeout: float, cpu_used: Callable[[], float]) -> None:
        self.end = time.monotonic() + timeout
        self._cpu_timeout, self._cpu_used = cpu_timeout, cpu_used
        self._next_cpu_check = 0 if cpu_timeout < math.inf else math.inf

    def met(self) -> str | None:
        """The limit that has run out, if one has."""
        now = time.monotonic()
        if now >= self._next_cpu_check:
            # Neither kernel can limit a tree's user and system time together. So check again at
            # the first moment by which the rest could have been spent.
            if (left := self._cpu_timeout - self._cpu_used()) <= 0:
                return "cpu_timeout"
            self._next_cpu_check = now + max(left / system.processor_count(), _CPU_RESOLUTION)
        return "timeout" if now >= self.end else None

    def pause(self) -> float:
        """How long until it is worth asking again."""
        return max(min(self.end, self._next_cpu_check) - time.monotonic(), 0)
