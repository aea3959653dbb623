"""Affinity and niceness, which Linux keeps for each thread. Its children inherit them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator

assert sys.platform == "linux"

from .procfs import GONE

Members = Callable[[], Iterable[int]]

NICENESS = {"idle": 19, "low": 10, "normal": 0}
_MOST_PASSES = 8


def narrow(outer: frozenset[int] | None, own: frozenset[int] | None) -> frozenset[int] | None:
    """A job's processors within those around it. With none in common, the outer ones win."""
    return (outer & own or outer) if outer and own else outer or own


def set_affinity(members: Members, processors: frozenset[int]) -> None:
    for thread in _threads(members):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.sched_setaffinity(thread, processors)


@contextlib.contextmanager
def keeping_own_affinity() -> Iterator[None]:
    """Around a move of this process. Linux 6.1 resets its affinity if it gets another cpuset."""
    before = {}
    for thread in _threads(lambda: [os.getpid()]):
        with contextlib.suppress(ProcessLookupError):
            before[thread] = os.sched_getaffinity(thread)
    yield
    for thread in _threads(lambda: [os.getpid()]):
        with contextlib.suppress(KeyError, ProcessLookupError):
            if os.sched_getaffinity(thread) != before[thread]:
                os.sched_setaffinity(thread, before[thread])


def change_niceness(members: Members, old: int | None, new: int | None) -> None:
    """A thread that has made itself nicer stays so. None gets keener than the owner."""
    old, new = (max(os.nice(0), -20 if value is None else value) for value in (old, new))
    for thread in _threads(members):
        with contextlib.suppress(ProcessLookupError):
            if (now := os.getpriority(os.PRIO_PROCESS, thread)) < new or now == old != new:
                os.setpriority(os.PRIO_PROCESS, thread, new)


def _threads(members: Members) -> Iterator[int]:
    """Each once, including those that are born meanwhile to one that has not been reached."""
    seen: set[int] = set()
    for _ in range(_MOST_PASSES):
        new: set[int] = set()
        for pid in members():
            with contextlib.suppress(*GONE):
                new.update(map(int, os.listdir(f"/proc/{pid}/task")))
        if not (new := new - seen):
            return
        seen |= new
        yield from new
