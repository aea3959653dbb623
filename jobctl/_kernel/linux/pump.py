"""A command's pipes and its exit, all in one poll."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import sys

assert sys.platform == "linux"

from ..common import close_pipes, output_pipes
from . import files, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from subprocess import Popen
    from typing import Any

    from ..protocol import Chunk

_CHUNK = 1 << 16
_BLIND_SECONDS = 0.01  # How often to look for the exit when there is no pidfd to tell us.


class Pump:
    def __init__(self, process: Popen[Any], data: bytes) -> None:
        self._process = process
        self._input = memoryview(data)
        self._names = output_pipes(process)
        self._poll = select.poll()  # Not select(), which fails on descriptors past 1023.
        for fd in self._names:
            self._poll.register(fd, select.POLLIN)
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
            self._poll.register(process.stdin, select.POLLOUT)
        self._exit_fd = None
        with contextlib.suppress(ProcessLookupError):  # With SIGCHLD ignored, it is reaped at once.
            self._exit_fd = procfs.pidfd(process.pid)
        if self._exit_fd is not None:
            self._poll.register(self._exit_fd, select.POLLIN)

    def wait(self, timeout: float) -> Iterator[Chunk]:
        if self._exit_fd is None:
            timeout = min(timeout, _BLIND_SECONDS)
        for fd, _ in self._poll.poll(timeout * 1000):
            if fd in self._names:
                if chunk := files.named(os.read, fd, _CHUNK):
                    yield self._names[fd], chunk
                else:
                    self._poll.unregister(fd)
            elif fd != self._exit_fd:
                self._feed(fd)

    def _feed(self, fd: int) -> None:
        try:
            self._input = self._input[files.named(os.write, fd, self._input) :]
        except BrokenPipeError:  # The command need not read it all.
            self._input = self._input[:0]
        if not self._input and self._process.stdin:
            self._poll.unregister(fd)
            self._process.stdin.close()

    def drain(self) -> Iterator[Chunk]:
        for fd, name in self._names.items():
            os.set_blocking(fd, False)
            with contextlib.suppress(BlockingIOError):
                if chunk := files.named(os.read, fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)):
                    yield name, chunk

    def close(self) -> None:
        close_pipes(self._process)
        if self._exit_fd is not None:
            os.close(self._exit_fd)
