"""Hooks into the parts of multiprocessing that both kernels have."""

import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any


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
        os.read(pipe.fileno(), 1 << 16)
