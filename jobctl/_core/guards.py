"""Living among other people's code: warnings, and the interpreter's exit."""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType

from .._runtime.steps import in_caller
from .._values.errors import UnenforcedLimitWarning

exiting = threading.Event()


def stop_if_exiting() -> None:
    """Jobs close at exit under daemon threads' feet. Those should end, and without a traceback."""
    if exiting.is_set():
        in_caller(_stop_if_daemon)


def _stop_if_daemon() -> None:
    if threading.current_thread().daemon:
        raise SystemExit


def warn_unenforced(message: str) -> None:
    """Warn at the caller's first line outside jobctl."""

    def warn() -> None:
        frame: FrameType | None = sys._getframe()
        level = 1
        while frame and frame.f_globals.get("__name__", "").startswith("jobctl._"):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, UnenforcedLimitWarning, stacklevel=level)

    in_caller(warn)
