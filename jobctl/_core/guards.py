"""Living among other people's code: Ctrl+C, warnings, and the interpreter's exit."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import warnings

from .._values.errors import UnenforcedLimitWarning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

# On Windows, Ctrl+C does not interrupt a wait for a lock. So long waits are made of short ones.
WAIT_SLICE = 0.2

exiting = threading.Event()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl+C back until a step that must not be left half done is over."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    pid = os.getpid()
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding and os.getpid() == pid:
            frames.append(frame)
        else:  # Left in place by a fork, or by an exception from some other signal.
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        holding = False
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames.pop())


def stop_if_exiting() -> None:
    """Jobs close at exit under daemon threads' feet. Those should end, and without a traceback."""
    if exiting.is_set() and threading.current_thread().daemon:
        raise SystemExit


def warn_unenforced(message: str) -> None:
    """Warn at the first line outside jobctl."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("jobctl._"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnenforcedLimitWarning, stacklevel=level)
