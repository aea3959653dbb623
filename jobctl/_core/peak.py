"""The most memory that one run needed."""

import contextlib
import math
import time

from .._kernel.protocol import Group
from .._values.records import MemoryUsage
from .need import NOISE, Need, cache_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_BLIND_PAUSE = 0.002


class RunPeak:
    """The kernel's peak is the job's, over its whole life, and on Linux it counts file cache.

    So the run takes looks, from which ``Need`` tells cache from need. Under an earlier run's peak
    the kernel's shows nothing, and each process's own has to stand in for it.
    """

    def __init__(self, group: Group, *, is_new: bool) -> None:
        self._group, self._need = group, Need()
        self._first = self._last = MemoryUsage() if is_new else group.query_memory()
        self._most_of_one = 0
        self._looked, self._pause = time.monotonic(), 0.0
        group.begin_peak()

    @property
    def _is_blind(self) -> bool:
        """Whether a spike could pass without the kernel's peak moving."""
        return (
            self._last.peak_bytes == self._first.peak_bytes and (self._last.peak_bytes or 0) > NOISE
        )

    @property
    def _least_pause(self) -> float:
        if self._is_blind:
            return _BLIND_PAUSE
        # A look opens files, which takes memory. Linux kills an owner that asks for some in the
        # moment when it has killed a member for their shared limit, and not yet freed its pages.
        return _LONGEST_PAUSE if self._group.shares_callers_limit() else _FIRST_PAUSE

    def follow(self) -> float:
        """Take a look if one is due. Returns the seconds until the next."""
        if self._group.follows_peak:
            return math.inf
        elapsed = time.monotonic() - self._looked
        if (left := max(self._pause, self._least_pause) - elapsed) > 0:
            return left
        before = self._last
        with contextlib.suppress(OSError):
            self._look()
        self._looked += elapsed
        # Soon while memory moves, since cache that grows can bury a spike's peak.
        held, earlier = self._last.required_bytes or 0, before.required_bytes or 0
        moved = max(abs(cache_of(self._last) - cache_of(before)), held - earlier, 1)
        self._pause = min(elapsed * min(max(NOISE / 2, held / 20) / moved, 1.5), _LONGEST_PAUSE)
        return max(self._pause, self._least_pause)

    def _look(self) -> None:
        before, self._last = self._last, self._group.query_memory()
        self._need.note(before, self._last)
        if self._is_blind or self._last.peak_bytes is None:
            self._most_of_one = max(self._most_of_one, self._group.largest_process())

    def total(self, limit_met: int | None) -> int | None:
        """Once the tree has gone. ``limit_met`` is the job's memory limit, if the run met that."""
        peak = self._group.peak_bytes()
        if self._group.follows_peak or (peak is not None and peak <= NOISE):  # Most commands'.
            return peak
        self._look()
        self._need.settle()
        if (most := self._need.take()) is None or peak is None:
            return max(most or 0, self._most_of_one) or None
        return min(max(most, self._most_of_one, limit_met or 0), peak) or None
