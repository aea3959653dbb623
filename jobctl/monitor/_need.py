"""How much memory a job needed between two looks at it.

The kernel's peak misses no spike, but on Linux it counts file cache. A look leaves the cache
out, but misses what has come and gone. Between them they give the need.
"""

import math

from .. import MemoryUsage
from ._samples import MI

_NOISE = 4 * MI  # Linux counts in batches, and a look reads its files one after another.

_LEAST_PAUSE = 0.01
_SPARE_LOOKS_PER_SECOND = 2  # Besides the samples. A quiet job saves them up for a burst.
_MOST_SPARE_LOOKS = 100


def cache_of(usage: MemoryUsage) -> int:
    """What the kernel would drop rather than kill. On Windows, nothing."""
    return (usage.charged_bytes or 0) - (usage.required_bytes or 0)


def need_between(before: MemoryUsage, now: MemoryUsage) -> int | None:
    held, peak, limit = now.required_bytes, now.peak_bytes, now.limit_bytes
    if held is None or peak is None:
        return held
    old_cache, cache = cache_of(before), cache_of(now)
    if limit and peak > limit - _NOISE and _NOISE < cache < old_cache - _NOISE:
        # The peak cannot pass the limit, so a spike shows as the cache that it pushed out.
        # If none at all is left, a deleted file is far more likely than so near a miss.
        return max(held, limit - cache)
    if peak <= (before.peak_bytes or 0):
        return held
    at_least = peak - max(old_cache, cache)
    if at_least <= max(before.required_bytes or 0, held) + _NOISE:
        return max(held, at_least)
    # There was a spike. If it came before the cache grew, it was larger by that much.
    return peak - old_cache


class Pace:
    """When to look again. Cache that moves between two looks blurs the need by as much."""

    def __init__(self) -> None:
        self._pause = _LEAST_PAUSE  # A command is probably about to start.
        self._looked = 0.0
        self._spare_looks: float = _MOST_SPARE_LOOKS

    @property
    def next_look(self) -> float:
        return self._looked + self._pause if self._spare_looks >= 1 else math.inf

    def spend(self) -> None:
        self._spare_looks -= 1

    def note(self, before: MemoryUsage, now: MemoryUsage, seconds: float) -> None:
        elapsed, self._looked = seconds - self._looked, seconds
        earned = elapsed * _SPARE_LOOKS_PER_SECOND
        self._spare_looks = min(self._spare_looks + earned, _MOST_SPARE_LOOKS)
        moved = max(abs(cache_of(now) - cache_of(before)), 1)
        tolerable = max(_NOISE / 2, (now.required_bytes or 0) / 20)
        self._pause = max(elapsed * min(tolerable / moved, 2), _LEAST_PAUSE)
