"""The one thread that attends to every job of the process."""

from __future__ import annotations

import threading
import time
import weakref

from .._kernel import system
from .._kernel.forks import after_fork, no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_RETRY_SECONDS = 0.005

# A kernel may lose a message, or have none to send, so watched jobs are also looked at in rounds.
# Rounds get rarer as jobs get more, which keeps their cost the same.
_ROUND_SECONDS = 0.1
_ROUND_SECONDS_PER_JOB = 0.005


class Dispatcher:
    def __init__(self) -> None:
        self._port = system().port()
        self._lock = threading.RLock()  # Re-entrant, since collecting a job can call remove().
        self._attendants: dict[int, weakref.WeakMethod[Callable[[], bool]]] = {}
        self._watched: set[int] = set()
        self._due: set[int] = set()
        self._thread: threading.Thread | None = None

    def add(self, key: int, attend: Callable[[], bool]) -> None:
        """Call the method ``attend`` on news for ``key``, and again while it returns false."""
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="jobctl", daemon=True)
                thread.start()
                self._thread = thread
            self._attendants[key] = weakref.WeakMethod(attend)

    def remove(self, key: int) -> None:
        with self._lock:
            self._attendants.pop(key, None)
            self._watched.discard(key)

    def watch(self, key: int) -> None:
        """Attend to ``key`` now, and in each round from now on."""
        with self._lock:
            self._watched.add(key)
            self._due.add(key)
        self._port.wake()

    def unwatch(self, key: int) -> None:
        with self._lock:
            self._watched.discard(key)

    def flush(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._port.flush()

    def _serve(self) -> None:
        unfinished: set[int] = set()
        next_round = 0.0
        while True:
            timeout = max(next_round - time.monotonic(), 0) if self._watched else None
            try:
                due = self._port.wait(_RETRY_SECONDS if unfinished else timeout) | unfinished
            except OSError:  # There is no caller to tell, and every job depends on this thread.
                time.sleep(_RETRY_SECONDS)
                continue
            with self._lock:
                due |= self._due
                self._due.clear()
                if (now := time.monotonic()) >= next_round:
                    due |= self._watched
                    next_round = now + max(_ROUND_SECONDS, _ROUND_SECONDS_PER_JOB * len(due))
            unfinished = {key for key in due if not self._attend(key)}

    def _attend(self, key: int) -> bool:
        reference = self._attendants.get(key)
        attend = reference() if reference else None
        try:
            return attend is None or attend()
        except OSError:  # Out of descriptors, perhaps. The job's own caller will meet it too.
            return False


_dispatcher: Dispatcher | None = None


def dispatcher() -> Dispatcher:
    global _dispatcher
    with no_fork:
        _dispatcher = _dispatcher or Dispatcher()
        return _dispatcher


@after_fork
def _forget_dispatcher() -> None:
    global _dispatcher
    _dispatcher = None  # Its thread did not come along.
