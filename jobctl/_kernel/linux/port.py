"""The one epoll that serves every job of this process."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import sys

assert sys.platform == "linux"

from ..forks import after_fork, no_fork
from . import files


class Port:
    def __init__(self) -> None:
        self._keys: dict[int, int] = {}
        self._numbers = itertools.count(1)
        with contextlib.ExitStack() as undo:
            self._epoll = undo.enter_context(files.named(select.epoll))
            self._bell = files.eventfd()
            undo.callback(os.close, self._bell)
            self._epoll.register(self._bell, select.EPOLLIN | select.EPOLLET)
            undo.pop_all()

    def new_key(self) -> int:
        with no_fork:
            return next(self._numbers)

    def watch(self, fd: int, key: int, event: int = select.EPOLLIN) -> None:
        self._keys[fd] = key
        # On the edge: the group's own reader clears the condition, and that may be later.
        files.named(self._epoll.register, fd, event | select.EPOLLET)

    def unwatch(self, fd: int) -> None:
        # Closing would not do it while a forked child holds a copy.
        if self._keys.pop(fd, None) is not None:
            with contextlib.suppress(FileNotFoundError):
                self._epoll.unregister(fd)

    def wait(self, timeout: float | None) -> set[int]:
        return {key for fd, _ in self._epoll.poll(timeout) if (key := self._keys.get(fd))}

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def flush(self) -> None:
        """Nothing is ever in transit: reports are read from the kernel's own counters."""

    def abandon(self) -> None:
        """A forked child shares the epoll with its parent, and must not change it."""
        self._keys.clear()
        self._epoll.close()
        os.close(self._bell)


_port: Port | None = None


def port() -> Port:
    global _port
    with no_fork:
        _port = _port or Port()
        return _port


@after_fork
def _forget_port() -> None:
    global _port
    if _port:
        _port.abandon()
    _port = None
