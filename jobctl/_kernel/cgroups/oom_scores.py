"""Whom the kernel kills first when memory runs out: ``oom_score_adj``.

A score counts in every shortage, the container's and the machine's too, and a few hundred outweigh
any difference in size. So a member keeps the score that it would have had in no job, unless one of
jobctl's own limits needs another. Nothing here raises: the process is in its job either way.
"""

from __future__ import annotations

import contextlib
import os
import sys

assert sys.platform == "linux"

from collections.abc import Iterable

from ..unix import files

_FIRST, _NEVER = 1000, -1000


def make_killable(pids: Iterable[int]) -> None:
    """Supervisors pass their immunity on. With it, a member would spin at its limit for ever."""
    _change(pids, to=0, only_from=_NEVER)


def put_before_the_caller(pids: Iterable[int]) -> None:
    """For a limit that both share. The caller is often the larger, and is there to report."""
    _change(pids, to=_FIRST)


def put_beside_the_caller(pids: Iterable[int]) -> None:
    """Undo that, now that they share no limit."""
    with contextlib.suppress(OSError):
        own = int(files.read("/proc/self/oom_score_adj"))
        _change(pids, to=0 if own == _NEVER else own, only_from=_FIRST)


def _change(pids: Iterable[int], *, to: int, only_from: int | None = None) -> None:
    for pid in set(pids) - {os.getpid()}:
        path = f"/proc/{pid}/oom_score_adj"
        with contextlib.suppress(OSError):  # It has gone, or is another user's.
            if only_from is None or int(files.read(path, is_list=False)) == only_from:
                files.write(path, to)
