"""Deciding whose memory limit a message is about, when jobs are nested.

Windows may tell only the job whose limit it is, or every job that the process is in. So the copies
of a message count once, and the limit is taken to be the one with the least room left: a commit
that exceeded any of them exceeded that one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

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
