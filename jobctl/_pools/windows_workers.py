"""Starting multiprocessing's workers on Windows so that each waits until it has been assigned."""

import contextlib
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from multiprocessing import context, reduction
from multiprocessing.process import BaseProcess
from typing import Any

assert sys.platform == "win32"

import _winapi

_CHECK_SECONDS = 0.05
_EXIT_SECONDS = 1  # A dying process refuses handles a moment before it has an exit code.


def spawn_worker(base: type[Any], process: BaseProcess, assign: Callable[[int], None]) -> Any:
    """Launch a worker, calling ``assign`` while it still waits for its pickle."""
    launch = _Launch(base, process.name)
    try:
        launch.create()
        assign(launch.launcher.pid)
        launch.send(_pickle(process, launch.launcher))
    except BaseException:
        launch.abandon()
        raise
    return launch.launcher


def _pickle(process: BaseProcess, launcher: Any) -> bytes:
    context.set_spawning_popen(launcher)
    try:
        return bytes(reduction.ForkingPickler.dumps(process))
    except PermissionError:
        if launcher.wait(_EXIT_SECONDS) is None:
            raise
        return b""  # It was killed at birth, as its exit code will say.
    finally:
        context.set_spawning_popen(None)


class _Launch:
    """Runs multiprocessing's launcher in two steps, on a thread, where no signal handler raises.

    Interrupted, the launcher forgets its worker, which may then read the next worker's pickle.
    To the launcher, this object stands for the process.
    """

    def __init__(self, base: type[Any], name: str) -> None:
        self._name = name
        self.launcher: Any = object.__new__(base)
        self._thread = threading.Thread(target=self._run, args=(base,), name="jobctl-launch")
        self._progress: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._pickles: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._pickle: bytes | None = None
        self._is_over = False

    def create(self) -> None:
        self._thread.start()
        if error := self._progress.get():
            raise error

    def send(self, pickled: bytes) -> None:
        self._pickles.put(pickled)
        if error := self._next_progress():
            raise error

    def abandon(self) -> None:
        self._pickles.put(None)
        self._end_worker()
        while self._thread.ident is not None and not self._is_over:
            self._next_progress()

    def _next_progress(self) -> BaseException | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._progress.get(timeout=_CHECK_SECONDS)
            # We hold the pipe's other end too, so a write to a dead worker blocks until we read.
            if hasattr(self.launcher, "finalizer") and self.launcher.poll() is not None:
                with contextlib.suppress(OSError):  # The writer has closed.
                    while True:
                        _winapi.ReadFile(self.launcher.finalizer._args[1], 1 << 16)

    def _run(self, base: type[Any]) -> None:
        def set_attribute(launcher: Any, name: str, value: object) -> None:
            vars(launcher)[name] = value
            if name == "finalizer":  # The last step between starting the worker and writing to it.
                object.__setattr__(launcher, "__class__", base)
                self._pause()

        error = None
        try:
            self.launcher.__class__ = type("Popen", (base,), {"__setattr__": set_attribute})
            base.__init__(self.launcher, self)
        except BaseException as raised:
            error = raised
        self._is_over = True
        self._progress.put(error)

    def _pause(self) -> None:
        self._progress.put(None)
        self._pickle = self._pickles.get()
        if self._pickle is None:
            self._end_worker()  # Before its pipe closes, of which it would complain.
            raise InterruptedError

    def __reduce__(self) -> tuple[Any, ...]:
        pickled, self._pickle = self._pickle, None
        return pickle.loads, (pickled,)

    def _end_worker(self) -> None:
        if hasattr(self.launcher, "sentinel"):
            self.launcher.kill()
            self.launcher.wait()
