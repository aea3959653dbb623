"""Steps that no signal handler can cut short."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of every number, slowly.
import _thread
import contextlib
import contextvars
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .locks import after_fork, is_forking

# A fault is this thread's own, and blocking it would bypass faulthandler.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_ALL = _signal.valid_signals() - {getattr(_signal, name, None) for name in _FAULTS}


def block_all() -> set[int]:
    """Returns the mask from before."""
    if not hasattr(_signal, "pthread_sigmask"):
        return set()
    return set(_signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL))


T = TypeVar("T")

# Ctrl+C does not end a wait for a lock on Windows, nor any wait if another thread receives it.
# So long waits are made of short ones.
_WAIT_SLICE = 0.2

# By thread id. Under gevent and eventlet that is a greenlet's id, which a thread-local may not be.
_steps: dict[int, Step] = {}


class Bell:
    """An ``Event`` that resets itself. Ctrl+C can leave a real one's inner lock held for ever."""

    def __init__(self) -> None:
        self._silent = _thread.allocate_lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just rung it.
                self._silent.release()

    def wait(self, timeout: float = _WAIT_SLICE) -> None:
        """May return early."""
        self._silent.acquire(timeout=min(timeout, _WAIT_SLICE))


class Step:
    """A function on a thread of its own, which takes no signal.

    ``notify`` tells the caller that the step is done, or that it has a ``request``: something that
    must run in the caller's thread, such as a user's callback.
    """

    def __init__(self, function: Callable[[], Any], notify: Callable[[], None] | None = None):
        self.done = False
        self.request: Callable[[], Any] | None = None
        self.has_waiting_caller = notify is None  # As opposed to a loop, which must not block.
        self.abandoned = False  # The caller has an exception to raise, and wants no answer.
        self.on_abandon: Callable[[], None] | None = None
        self.callers_mask: Iterable[int] | None = None
        self._function = [function]
        self._context = contextvars.copy_context()
        self._changed, self._answered = Bell(), Bell()
        self._notify = notify or self._changed.ring
        self._started: list[int] = []
        self._callers_thread = self._thread = _thread.get_native_id()
        self._is_inline = False
        self._value: Any = None
        self._error: list[BaseException] = []

    def start(self) -> None:
        # One call both starts the thread and notes that it has, so no handler can come between.
        self._started.extend(map(_thread.start_new_thread, (self._main,), ((),)))

    def run(self) -> Any:
        """Start, serve requests, and return the result. An exception waits for the step's end."""
        try:
            self._start_or_run()
            while not self.done:
                if self.request:
                    self.request()
                    self.answer()
                else:
                    self._changed.wait()
            self.join()
            return self.result()
        except BaseException:
            self.abandoned = True
            later: list[BaseException] = []
            while self._started and not self.done:  # Not a call, at which a handler could raise.
                try:
                    self.abandon()
                    self.join()
                except BaseException as error:
                    later[:] = [error]
            del self._error[:]
            if later:
                raise later.pop()  # noqa: B904
            raise

    def _start_or_run(self) -> None:
        if not (sys.is_finalizing() or is_forking()):
            try:
                return self.start()
            except RuntimeError as error:
                # With no thread to be had, a job must still close. A handler's own error has
                # the handler's frame in its traceback.
                if self._started or _depth(error) > 2:
                    raise
        self._is_inline = True
        return self._main()

    def _main(self) -> None:
        self._thread = _thread.get_native_id()
        if self._thread != self._callers_thread:  # A green thread shares the host's mask.
            self.callers_mask = block_all()
        _steps[_thread.get_ident()] = self
        try:
            self._value = self._context.run(self._function.pop())
        except BaseException as error:
            self._error[:] = [] if self.abandoned else [error]
        self.on_abandon = None
        _steps.pop(_thread.get_ident(), None)
        self.done = True
        self._notify()

    def join(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while not self.done and (left := deadline - time.monotonic()) > 0:
            self._changed.wait(left)
        # A thread outlives its function for a moment, in which os.fork() would warn of it.
        deadline = time.monotonic() + _WAIT_SLICE
        while self.done and self.is_a_thread() and time.monotonic() < deadline:
            time.sleep(0)

    def is_running(self) -> bool:
        return bool(self._started) and not self.done

    def is_a_thread(self) -> bool:
        """Whether Linux counts this step among the process's threads."""
        is_separate = sys.platform == "linux" and self._thread != self._callers_thread
        return is_separate and os.access(f"/proc/self/task/{self._thread}", os.F_OK)

    def result(self) -> Any:
        if self._error:
            raise self._error.pop()  # Not kept: its traceback holds this step, and so the job.
        value, self._value = self._value, None
        return value

    def abandon(self) -> None:
        self.abandoned = True
        self.answer()
        if stop := self.on_abandon:
            with contextlib.suppress(RuntimeError):  # The step will notice by itself, but later.
                Step(stop).start()

    def ask(self, request: Callable[[], Any]) -> None:
        """From the step: have the caller run ``request``. One at a time."""
        if self._is_inline:
            request()
        else:
            self.request = request
            self._notify()

    def answer(self) -> None:
        self.request = None
        self._answered.ring()

    def is_asking(self) -> bool:
        return self.request is not None and not self.abandoned

    def wait_for_answer(self, timeout: float = _WAIT_SLICE) -> None:
        self._answered.wait(timeout)


def _depth(error: BaseException) -> int:
    depth, entry = 0, error.__traceback__
    while entry:
        depth, entry = depth + 1, entry.tb_next
    return depth


def current_step() -> Step | None:
    return _steps.get(_thread.get_ident())


def are_green() -> bool:
    """Whether gevent or eventlet has taken over threads or subprocesses."""
    modules = (_thread.start_new_thread.__module__, subprocess.Popen.__module__)
    return any(module.startswith(("gevent", "eventlet")) for module in modules if module)


def thread_count() -> int:
    """How many of this process's threads are jobctl's."""
    return sum(step.is_a_thread() for step in _steps.copy().values())


def shielded(function: Callable[[], T]) -> T:
    """Call ``function`` where no signal handler runs."""
    return function() if current_step() else Step(function).run()


def in_caller(function: Callable[[], object]) -> None:
    """Call ``function`` in the thread that is waiting for this step. Hold no lock."""
    if (step := current_step()) is None:
        function()
        return
    step.ask(function)
    while step.is_asking():
        step.wait_for_answer()
    if step.abandoned:
        raise InterruptedError("the caller has stopped waiting")


@after_fork
def _end_inherited_steps() -> None:
    """Their threads did not come along, and a callback that forked may return to wait for one."""
    global _steps
    inherited, _steps = _steps, {}
    for step in inherited.values():
        step._error[:] = [RuntimeError("this call began before a fork, and goes on in the parent")]
        step.done = True
