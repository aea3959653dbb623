"""Keeping what ``wait4`` says of a command, for jobs that no kernel counts."""

from __future__ import annotations

import os
import subprocess
import sys
import weakref

assert sys.platform != "win32"

from collections.abc import Callable
from resource import struct_rusage
from typing import Any


def report_usage(process: Any, report: Callable[[int, struct_rusage], None]) -> None:
    """Have ``report(pid, usage)`` called when the command is waited for.

    ``Popen`` reaps in two private methods, and these take their place on this one object.
    """
    if type(process).__module__ != subprocess.__name__:  # gevent's is reaped by its own loop.
        return
    pid, reference = process.pid, weakref.ref(process)  # A dropped Popen must still be collected.

    def try_wait(flags: int) -> tuple[int, int]:
        try:
            reaped, status, usage = os.wait4(pid, flags)
        except ChildProcessError:  # The host has reaped it, or ignores SIGCHLD.
            return pid, 0
        if reaped:
            report(pid, usage)
        return reaped, status

    def _internal_poll(_deadstate: object = None, is_late: Any = sys.is_finalizing) -> int | None:
        if _deadstate is not None and is_late():  # wait4 imports a module, and no longer can.
            return None
        if (process := reference()) is None:
            try_wait(os.WNOHANG)
            return 0
        if process.returncode is None and process._waitpid_lock.acquire(False):
            try:
                if process.returncode is None and (answer := try_wait(os.WNOHANG))[0]:
                    process.returncode = os.waitstatus_to_exitcode(answer[1])
            finally:
                process._waitpid_lock.release()
        return process.returncode  # type: ignore[no-any-return]

    vars(process).update(_try_wait=try_wait, _internal_poll=_internal_poll)
