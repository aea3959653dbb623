"""How much memory a job needed between two looks at it.

The kernel's peak misses no spike, but on Linux it counts file cache. A look leaves the cache
out, but misses what has come and gone. Between them they give the need.
"""

from .. import MemoryUsage
from ._samples import MI

_NOISE = 4 * MI  # Linux counts in batches, and a look reads its files one after another.

_LEAST_PAUSE = 0.005
_LOOKS_PER_SECOND = 15  # In the long run. A quiet job saves them up for a burst.
_MOST_SAVED_LOOKS = 100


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
        self.pause = _LEAST_PAUSE  # A command is probably about to start.
        self._saved_looks: float = _MOST_SAVED_LOOKS

    def note(self, before: MemoryUsage, now: MemoryUsage, seconds: float) -> None:
        moved = abs(cache_of(now) - cache_of(before))
        tolerable = max(_NOISE / 2, (now.required_bytes or 0) / 20)
        wanted = seconds * 2
        if moved:
            wanted = min(wanted, seconds * tolerable / moved)
        earned = seconds * _LOOKS_PER_SECOND
        self._saved_looks = min(max(self._saved_looks + earned - 1, 0), _MOST_SAVED_LOOKS)
        affordable = (1 - self._saved_looks) / _LOOKS_PER_SECOND
        self.pause = max(wanted, affordable, _LEAST_PAUSE)
