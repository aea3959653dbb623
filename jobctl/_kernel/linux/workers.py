"""Starting multiprocessing's workers so that each waits until it has been assigned."""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from multiprocessing import (
    context,
    forkserver,
    popen_fork,
    popen_forkserver,
    popen_spawn_posix,
    reduction,
    spawn,
    util,
)
from multiprocessing.process import BaseProcess
from typing import Any

assert sys.platform == "linux"

from ..workers import spawn_worker


def start(method: str, process: BaseProcess, assign: Callable[[int], None]) -> Any:
    if method == "fork":
        return _fork(process, assign)
    if method == "forkserver":
        return _ServerLauncher(process, assign)
    return spawn_worker(_SpawnLauncher, process, assign)


class _SpawnLauncher(popen_spawn_posix.Popen):
    def _launch(self, process: BaseProcess) -> None:
        # If it was killed at birth, its exit code will say so.
        with contextlib.suppress(BrokenPipeError):
            super()._launch(process)  # type: ignore[misc]


class _Gated:
    """Stands for a process in the forked child, and holds it until the parent says go."""

    def __init__(self, process: Any, reader: int, writer: int) -> None:
        self._process, self._reader, self._writer = process, reader, writer

    def _bootstrap(self, **options: Any) -> Any:
        os.close(self._writer)
        if not os.read(self._reader, 1):
            return 1
        os.close(self._reader)
        return self._process._bootstrap(**options)


def _fork(process: BaseProcess, assign: Callable[[int], None]) -> Any:
    reader, writer = os.pipe()
    try:
        launcher = popen_fork.Popen(_Gated(process, reader, writer))  # type: ignore[arg-type]
        try:
            assign(launcher.pid)
            os.write(writer, b"!")
        except BaseException:
            launcher.kill()
            launcher.wait()
            launcher.close()
            raise
    finally:
        _close(reader, writer)
    return launcher


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


class _ServerLauncher(popen_forkserver.Popen):
    """The standard one sends the pickle and then asks for the pid. We need the other order."""

    _fds: list[int]

    def __init__(self, process: BaseProcess, assign: Callable[[int], None]) -> None:
        self._assign = assign
        super().__init__(process)

    def _launch(self, process: BaseProcess) -> None:
        pickles = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            for part in (spawn.get_preparation_data(process.name), process):
                reduction.dump(part, pickles)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, to_child = forkserver.connect_to_new_process(self._fds)
        # The child takes this pipe's closing for our death, so it stays open with the worker.
        self.finalizer = util.Finalize(self, _close, (to_child, self.sentinel))
        try:
            self.pid = forkserver.read_signed(self.sentinel)
            self._assign(self.pid)
            # If it was killed at birth, the sentinel will say so.
            with contextlib.suppress(BrokenPipeError), open(to_child, "wb", closefd=False) as pipe:
                pipe.write(pickles.getvalue())
        except BaseException:
            self.finalizer()  # The child reads an empty pickle, and exits.
            raise
