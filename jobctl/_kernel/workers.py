"""A hook into multiprocessing's "spawn" start method, which both kernels have."""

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
