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
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, Self, TypeVar

    T = TypeVar("T")

# Ctrl+C does not end a wait for a lock on Windows, nor any wait if another thread receives it.
# So long waits are made of short ones.
WAIT_SLICE = 0.2

exiting = threading.Event()


class Bell:
    """An ``Event`` that resets itself. Ctrl+C can leave a real one's inner lock held for ever."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It is ringing already.
            self._silent.release()

    def wait(self, timeout: float) -> None:
        """May return early."""
        self._silent.acquire(timeout=min(timeout, WAIT_SLICE))


class uninterrupted:
    """Holds Ctrl+C back until a step that must not be left half done is over.

    Taking a lock is such a step: an interrupt can fall between that and the block it guards.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending: list[FrameType | None] = []
        self._is_holding = True
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if is_main_thread() and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *exception: object) -> None:
        handler = self._handler
        if handler and signal.getsignal(signal.SIGINT) is self:  # Or the step has set its own.
            signal.signal(signal.SIGINT, handler)
        self._stop_holding()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # Left in place by a fork.
            self._handler(number, frame)
        elif self._is_holding:
            self._pending[:] = [frame]
        else:
            self._is_holding = True  # If it raises, a second Ctrl+C must spare the clean-up.
            self._handler(number, frame)
            self._is_holding = False

    def allow(self, step: Callable[..., T], *args: object) -> T:
        """Call ``step`` with Ctrl+C let through."""
        try:
            self._stop_holding()
            return step(*args)
        finally:
            self._is_holding = True

    def _stop_holding(self) -> None:
        self._is_holding = False
        if self._pending:
            self(signal.SIGINT, self._pending.pop())


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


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
