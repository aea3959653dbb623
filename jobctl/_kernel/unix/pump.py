"""A command's pipes and its exit, all in one poll."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from subprocess import PIPE

assert sys.platform != "win32"

from subprocess import Popen
from typing import Any

from ..protocol import Chunk
from . import descriptors
from .descriptors import Descriptor
from .files import named

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20  # Unless `pipesize` or a privileged command asks for more.
_BLIND_SECONDS = 0.01  # How often to check for the exit when there is no pidfd to tell us.


class Pump:
    """Makes the pipes itself: Popen's file objects would close their numbers whoever had them."""

    def __init__(self, options: dict[str, Any], data: bytes) -> None:
        self.options = dict(options)
        self._input = memoryview(data)
        self._ours: dict[str, Descriptor] = {}
        self._theirs: list[Descriptor] = []
        self._exit = Descriptor()
        size = options.get("pipesize") or 0
        self._capacity = max(size, _LARGEST_PIPE) if isinstance(size, int) else 0
        for name in ("stdin", "stdout", "stderr"):
            if options.get(name) == PIPE:
                ours, theirs = descriptors.pipe()[:: -1 if name == "stdin" else 1]
                os.set_blocking(ours.number, False)
                if sys.platform == "linux" and self._capacity and size > 0:
                    fcntl.fcntl(ours.number, fcntl.F_SETPIPE_SZ, size)
                self._ours[name], self.options[name] = ours, theirs.number
                self._theirs.append(theirs)

    def attach(self, process: Popen[Any]) -> None:
        while self._theirs:
            self._theirs.pop().close()
        with contextlib.suppress(OSError):  # With SIGCHLD ignored, it is reaped at once.
            self._exit = descriptors.pidfd(process.pid)

    def wait(self, timeout: float) -> list[Chunk]:
        if self._exit.is_open():
            return self._transfer({self._exit.number: descriptors.READ}, timeout)
        return self._transfer({}, min(timeout, _BLIND_SECONDS))

    def is_awaiting_output(self) -> bool:
        return any(pipe.is_open() for name, pipe in self._ours.items() if name != "stdin")

    def drain(self) -> list[Chunk]:
        self._ours.pop("stdin", Descriptor()).close()
        chunks = []
        for name, pipe in self._ours.items():  # One by one: eventlet names only one at a time.
            if pipe.is_open() and descriptors.poll({pipe.number: descriptors.READ}, 0):
                chunks.append((name, named(os.read, pipe.number, self._capacity)))
        return [chunk for chunk in chunks if chunk[1]]

    def _transfer(self, events: dict[int, int], timeout: float) -> list[Chunk]:
        names = {pipe.number: name for name, pipe in self._ours.items() if pipe.is_open()}
        for number, name in names.items():
            events[number] = descriptors.WRITE if name == "stdin" else descriptors.READ
        chunks = []
        for number in descriptors.poll(events, timeout):
            if number == self._exit.number:
                self._exit.close()  # It would stay readable, and other members may go on.
            if number not in names or not (pipe := self._ours[names[number]]).is_open():
                continue
            if names[number] == "stdin":
                self._feed(pipe)
            elif chunk := named(os.read, number, _CHUNK):
                chunks.append((names[number], chunk))
            else:
                pipe.close()
        return chunks

    def _feed(self, pipe: Descriptor) -> None:
        try:
            self._input = self._input[named(os.write, pipe.number, self._input) :]
        except BrokenPipeError:  # The command need not read it all.
            self._input = self._input[:0]
        if not self._input:
            pipe.close()

    def close(self) -> None:
        for descriptor in (*self._ours.values(), *self._theirs, self._exit):
            descriptor.close()
