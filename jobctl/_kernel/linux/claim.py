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
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            self.inode = os.fstat(self._fd).st_ino
        except BaseException:
            self.release()
            raise

    def is_detached(self) -> bool:
        return bool(os.fstat(self._fd).st_mode & stat.S_ISVTX)

    def mark_detached(self) -> None:
        os.fchmod(self._fd, stat.S_IMODE(os.fstat(self._fd).st_mode) | stat.S_ISVTX)

    def release(self) -> None:
        with no_fork:
            if self._registry.pop(self._fd, None) is not None:
                try:
                    fcntl.flock(self._fd, fcntl.LOCK_UN)  # A child about to exec has a copy.
                finally:
                    os.close(self._fd)


@after_fork
def _let_go() -> None:
    global _held
    while _held:
        os.close(_held.popitem()[0])
    _held = {}
