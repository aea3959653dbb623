"""A job's lifetime: its lock, its reports, who owns it, and how it ends."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import sys
import threading
import warnings
import weakref

from .._kernel import Meter
from .._kernel.forks import after_fork, no_fork
from .dispatcher import dispatcher
from .guards import exiting, stop_if_exiting, uninterrupted, warn_unenforced
from .limiter import Limiter
from .tracker import Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from subprocess import Popen
    from typing import Any, TypeVar

    from .._kernel.protocol import Group
    from .tracker import Listener

    T = TypeVar("T")

KILL_SECONDS = 10  # How long kill() and close() wait for the tree to go.
_BRIEF_SECONDS = 0.02  # How long one job may hold up the thread that serves them all.

_open: weakref.WeakSet[Handle] = weakref.WeakSet()
_holding_caller: set[Handle] = set()  # Strong references: these last until they are closed.


class Handle(Meter):
    """The part of ``Job`` that its public methods stand on."""

    _name: str | None = None

    def __init__(self) -> None:
        self._closed = True  # Until it is attached. A class default would slow the hot path.

    def _attach(self, group: Group, *, owns: bool, kill_on_oom: bool, best_effort: bool) -> None:
        self._group = group
        self._lock = threading.RLock()
        self._owns = self._is_maker = owns
        self._limiter = Limiter(group.controls, best_effort)
        self._tracker = Tracker(group, kill_on_oom=kill_on_oom, used=not owns)
        self._kills = 0
        self._before_close: Callable[[], None] | None = None  # Set while a run is under way.
        self._connect_meter(group.meter_source)
        self._closed = False
        with no_fork:
            _open.add(self)
        if owns:
            dispatcher().add(group.key, self._attend)

    def _check_open(self) -> None:
        if self._closed:
            stop_if_exiting()
            raise ValueError("the job is closed")

    def _read(self, query: Callable[[], T]) -> T:
        with uninterrupted(), self._lock:  # Ctrl+C could strand a descriptor or handle.
            self._check_open()
            return query()

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        with uninterrupted():
            if not self._closed:
                dispatcher().flush()  # Not under the lock, for which the thread may be waiting.
            with self._lock:
                if not self._closed:
                    self._tracker.settle(KILL_SECONDS)
                yield

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """For a step that changes the job: alone, whole, and after all that happened before it."""
        with self._settled():
            self._check_open()
            yield

    def _attend(self) -> bool:
        if not self._lock.acquire(timeout=_BRIEF_SECONDS):
            return False
        try:
            return self._closed or self._tracker.settle(_BRIEF_SECONDS)
        finally:
            self._lock.release()

    def _note_member(self) -> None:
        self._tracker.note_member()
        if self._tracker.listeners:
            dispatcher().watch(self._group.key)

    def _spawn(self, args: object, options: dict[str, Any]) -> Popen[Any]:
        process = self._group.spawn(args, options)
        vars(process)["_jobctl_job"] = self  # Or the job would be collected under it.
        self._note_member()
        return process

    def _warn_of_escape(self, process: Popen[Any]) -> None:
        if risk := self._group.escape_risk(process):
            warn_unenforced(risk)

    def _listen(self, listener: Listener) -> None:
        with self._changing():
            dispatcher().add(self._group.key, self._attend)
            self._tracker.add(listener)
            dispatcher().watch(self._group.key)

    def _unlisten(self, listener: Listener) -> None:
        with uninterrupted(), self._lock:
            with contextlib.suppress(ValueError):
                self._tracker.listeners.remove(listener)
            if not self._tracker.listeners:
                dispatcher().unwatch(self._group.key)

    def _others(self) -> list[int]:
        """The members, less the caller. Needs the lock."""
        return [pid for pid in self._group.pids() if pid != os.getpid()]

    def _detach(self) -> None:
        if self._owns:
            self._group.detach()
        self._owns = self._tracker.kill_on_oom = False

    def _hold_caller(self) -> None:
        if self._is_maker:
            _holding_caller.add(self)
            self._tracker.kill_on_oom = False
            self._group.controls.set_oom_kill(False)
            self._detach()

    def _raise_for(self, survivors: list[int]) -> None:
        if survivors:
            raise TimeoutError(
                errno.ETIMEDOUT,
                f"these processes were still in the job {KILL_SECONDS} seconds after it was "
                f"killed: {', '.join(map(str, survivors))}",
            )

    def close(self) -> None:
        """End the tree, if this object owns it, and return once it is gone. May be repeated."""
        if not hasattr(self, "_lock"):
            return
        with uninterrupted():
            if not self._closed:
                with contextlib.suppress(OSError):  # A last count is not worth a job left open.
                    dispatcher().flush()
            with self._lock:
                if not self._closed:
                    self._close()

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._tracker.settle(0)
        self._kills += self._owns
        survivors: list[int] | None = None
        try:
            if self._before_close:
                self._before_close()
            if self in _holding_caller:
                self._lift_limits()
        finally:
            self._closed = True  # Before the handle goes: the meter looks at it without the lock.
            self._connect_meter(None)
            dispatcher().remove(self._group.key)
            _holding_caller.discard(self)
            try:
                survivors = self._group.close(KILL_SECONDS)
            finally:
                self._tracker.close(emptied=self._owns and survivors == [])
        self._raise_for(survivors)

    def _lift_limits(self) -> None:
        controls = self._group.controls
        with contextlib.ExitStack() as each:
            for setter in (controls.set_cpu, controls.set_memory, controls.set_max_pids):
                each.callback(setter, None)

    def __del__(self) -> None:
        # So late, a lock may be held by a thread that will never run again. The kernel's handle
        # or the watchdog ends the tree.
        if getattr(self, "_closed", True) or sys.is_finalizing():
            return
        description, owned = repr(self), self._owns
        self.close()
        if owned:
            warnings.warn(f"unclosed {description}", ResourceWarning, stacklevel=2, source=self)


@atexit.register
def _close_all() -> None:
    exiting.set()
    with no_fork:
        handles = list(_open)
    with contextlib.ExitStack() as each:
        for handle in handles:
            # A job around the caller keeps its limits, for the sake of children that outlive it.
            if handle not in _holding_caller:
                each.callback(handle.close)


@after_fork
def _disown_all() -> None:
    _holding_caller.clear()
    for handle in list(_open):
        handle._lock = threading.RLock()  # Its holder did not come along.
        handle._owns = handle._is_maker = handle._tracker.kill_on_oom = False
        handle._tracker.listeners = []
        handle._before_close = None
        if not handle._closed:
            handle._group.disown()
