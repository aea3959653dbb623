"""Telling a job that someone holds from one that a dead owner left behind.

Each handle keeps a shared lock on the job's home directory, as a Windows handle keeps its job.
A detached job has the sticky bit. So an unlocked job is stale, unless it is detached and in use.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys

assert sys.platform == "linux"

from ..forks import after_fork, no_fork
from . import files

_held: dict[int, str] = {}


def held_here() -> set[str]:
    with no_fork:
        return set(_held.copy().values())


class Claim:
    """``exclusive`` succeeds only on a job that no one holds, and raises ``BlockingIOError``."""

    def __init__(self, path: str, *, exclusive: bool = False) -> None:
        with no_fork:
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            self._registry = _held
            _held[self._fd] = path
        try:
            mode = fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH
            files.named(fcntl.flock, self._fd, mode)
            self.inode = self._stat().st_ino
        except BaseException:
            self.release()
            raise

    def _stat(self) -> os.stat_result:
        return files.named(os.fstat, self._fd)

    def is_detached(self) -> bool:
        return bool(self._stat().st_mode & stat.S_ISVTX)

    def mark_detached(self) -> None:
        files.named(os.fchmod, self._fd, stat.S_IMODE(self._stat().st_mode) | stat.S_ISVTX)

    def release(self) -> None:
        with no_fork:
            if self._registry.pop(self._fd, None) is not None:
                try:  # Closing is not enough while a child that is about to exec has a copy.
                    files.named(fcntl.flock, self._fd, fcntl.LOCK_UN)
                finally:
                    os.close(self._fd)


@after_fork
def _let_go() -> None:
    global _held
    while _held:
        os.close(_held.popitem()[0])
    _held = {}
