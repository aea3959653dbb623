"""Starting, asking and ending the process that samples this one."""

import contextlib
import marshal
import os
import subprocess
import sys
from typing import Any

from .._runtime.interpreter import bare_command
from ._probe import serve
from ._probe.rows import Row


class SamplingProcess:
    """``start`` and ``take`` raise ``OSError`` if it cannot start, or has ended."""

    def __init__(self, interval: float) -> None:
        if (command := bare_command(serve.__name__, os.getpid(), interval)) is None:
            raise OSError("this program has no Python to run it with")
        self._pid: int | None = None
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl+C is for the host.
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )

    def start(self) -> None:
        """Returns once the first reading has been taken."""
        self._pid = self._receive()
        if sys.platform != "win32":
            self._process.wait()  # It has forked, and its child does the work.
        self.take()

    def take(self, *, is_last: bool = False) -> list[Row]:
        assert self._process.stdin
        self._process.stdin.write(serve.LAST if is_last else serve.MORE)
        self._process.stdin.flush()
        rows: list[Row] = self._receive()
        return rows

    def _receive(self) -> Any:
        assert self._process.stdout
        size = int.from_bytes(self._process.stdout.read(4))
        try:
            return marshal.loads(self._process.stdout.read(size))
        except (EOFError, ValueError):
            raise OSError("it has ended") from None

    def close(self) -> None:
        """Returns once it has ended."""
        with contextlib.suppress(OSError, ValueError), self._process:
            self._process.communicate(serve.LAST)
        if self._pid and sys.platform != "win32":
            with contextlib.suppress(ChildProcessError):  # It is ours only if we adopt orphans.
                os.waitpid(self._pid, 0)
