"""Looking at a child without reaping it, which is its ``Popen``'s to do, and reaping orphans."""

import contextlib
import os
import sys
import time
from typing import Any

assert sys.platform != "win32"


def can_peek() -> bool:
    return hasattr(os, "waitid")  # macOS has it from Python 3.13.


def peek(pid: int | None, events: int) -> Any:
    """``None`` stands for any child. Raises ``ChildProcessError`` if there is no way to tell."""
    if not (waitid := getattr(os, "waitid", None)):
        raise ChildProcessError
    return waitid(os.P_PID if pid else os.P_ALL, pid or 0, events | os.WNOHANG | os.WNOWAIT)


def is_reaped(pid: int) -> bool:
    """Then its pid may be another process's."""
    try:
        peek(pid, os.WEXITED)
    except ChildProcessError:
        return can_peek()
    return False


def stop_signal(pid: int) -> int | None:
    """The signal that is keeping this child stopped."""
    with contextlib.suppress(ChildProcessError):
        if (found := peek(pid, os.WSTOPPED)) and found.si_code == os.CLD_STOPPED:
            return int(found.si_status)
    return None


def reap_orphans(command: int) -> None:
    """The duty of a container's first process."""
    deadline = time.monotonic() + 0.1
    with contextlib.suppress(ChildProcessError):
        while found := peek(None, os.WEXITED):
            if found.si_pid != command:
                os.waitpid(found.si_pid, os.WNOHANG)
            elif time.monotonic() < deadline:
                time.sleep(0.002)  # It hides the others until the run has reaped it.
            else:
                return
