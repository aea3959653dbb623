"""Killing process groups when their owner dies, with nothing but a shell and a pipe.

Each line on the pipe lists all that is to be killed. When the pipe closes, the last one counts.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import subprocess
import sys

assert sys.platform != "win32"

from ..._runtime.locks import about_to_exec, after_fork, no_fork
from ..unix import descriptors
from ..unix.descriptors import Descriptor

# It goes into the background so as not to be our child. A line that death cut short is ignored.
_SCRIPT = """
watch() {
    while read -r line; do targets=$line; done
    for target in $targets; do kill -s KILL -- "$target"; done
}
exec 9<&0
watch <&9 &
"""

_targets: set[int] = set()
_pipe = Descriptor()
after_fork(_targets.clear)


def start() -> None:
    """Start the shell, unless it is running."""
    global _pipe
    with no_fork:
        if _pipe.is_open() and not descriptors.poll({_pipe.number: descriptors.READ}, 0):
            return
        reader, writer = descriptors.pipe()
        about_to_exec.add(_thread.get_ident())  # gevent's Popen runs the fork hooks.
        try:
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "jobctl-watchdog", str(os.getpid())],
                stdin=reader.number,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,  # Or it would die with the owner's process group.
                check=True,
            )
        finally:
            about_to_exec.discard(_thread.get_ident())
            reader.close()
        _pipe = writer
        _tell()


def add(*targets: int) -> None:
    """A target is a pid, or a process group's id with a minus sign."""
    with no_fork:
        _targets.update(targets)
        _tell()


def remove(*targets: int) -> None:
    with no_fork:
        if not _targets.isdisjoint(targets):
            _targets.difference_update(targets)
            _tell()


def _tell() -> None:
    line = memoryview(f"{' '.join(map(str, _targets))}\n".encode())
    with contextlib.suppress(OSError):  # It has been killed. The next command starts another.
        while line:
            line = line[os.write(_pipe.fileno(), line) :]
