"""Hooks into the parts of multiprocessing that both kernels have."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

_CHUNK = 1 << 16  # What a pipe holds. A larger read would only allocate more.


def spawn_worker(launcher: type[Any], process: BaseProcess, assign: Callable[[int], None]) -> Any:
    """Launch a worker, calling ``assign`` while it still waits for its pickle."""

    class Launcher(launcher):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            # Noting the pid is the one step between starting the child and writing to it.
            if name == "pid":
                assign(value)

    return Launcher(process)


def discard(pipe: Any) -> None:
    """Drop some of what a readable connection holds, even from the middle of a message."""
    if sys.platform == "win32":
        pipe.recv_bytes()  # Here the pipe itself knows where a message ends.
    else:
        os.read(pipe.fileno(), _CHUNK)


def check_between_reads(pipe: Any, check: Callable[[], None]) -> None:
    """Let ``check`` raise in the middle of a connection's message, whose rest may never come."""

    def read(fd: int, size: int) -> bytes:
        check()
        return os.read(fd, min(size, _CHUNK))

    if sys.platform != "win32":  # There, the next message ends the read.
        pipe._recv = functools.partial(type(pipe)._recv, weakref.proxy(pipe), read=read)
