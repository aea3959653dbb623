"""Sending signals to members."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

assert sys.platform != "win32"

from . import files


def check_signal(number: int) -> None:
    if not 0 <= number < signal.NSIG:
        raise ValueError(f"there is no signal {number}")


def send_signal(pids: list[int], number: int) -> None:
    """One that has gone, or has become another user's, is passed over."""
    check_signal(number)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            files.named(os.kill, pid, number)
