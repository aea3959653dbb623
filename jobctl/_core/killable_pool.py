"""A ``multiprocessing.Pool`` that can still be terminated once its workers have been killed.

The standard one ends in an orderly way, through its queues. A worker that is killed may hold a
queue's lock for ever, or leave half a message in it, and ``terminate()`` also runs at exit.
"""

import contextlib
import functools
import multiprocessing.pool
import pickle
import threading
from collections.abc import Callable
from typing import Any

from .job import Job

_Standard: Any = multiprocessing.pool.Pool  # Its hooks are private, and so have no stubs.
_LOCK_SECONDS = 1  # A lock that is held for longer counts as a dead worker's.


class Pool(multiprocessing.pool.Pool):
    _ctx: Any
    _outqueue: Any

    @staticmethod
    def Process(ctx: Any, *args: Any, **kwds: Any) -> Any:
        worker = ctx.Process(*args, **kwds)
        worker._is_replacement = threading.current_thread().daemon
        return worker

    def _setup_queues(self) -> None:
        _Standard._setup_queues(self)
        self._quick_get = functools.partial(_receive, self._outqueue._reader)

    @property
    def _terminate_pool(self) -> Callable[..., None]:
        # It becomes a finalizer, and so must not refer to the pool.
        return functools.partial(self._terminate_in, self._ctx._job)

    @classmethod
    def _terminate_in(cls, job: Job, backlog: Any, tasks: Any, results: Any, *rest: Any) -> None:
        if job.closed or _is_stuck(results._wlock):
            _cut_off(backlog, tasks, results, *rest)
        else:
            backlog.put(None)  # The last word of the thread that replaces workers, if it failed.
            super()._terminate_pool(backlog, tasks, results, *rest)  # type: ignore[misc]

    @staticmethod
    def _help_stuff_finish(tasks: Any, *args: Any) -> None:
        if _is_stuck(tasks._rlock):
            tasks._reader.close()  # Or a thread could stay blocked on the other end.
        else:
            _Standard._help_stuff_finish(tasks, *args)


def _is_stuck(lock: Any) -> bool:
    if lock is None:  # Windows writes without one.
        return False
    if is_free := lock.acquire(timeout=_LOCK_SECONDS):
        lock.release()
    return not is_free


def _receive(reader: Any) -> Any:
    while True:
        # How half a message shows on Windows, whose pipe then goes on with the next.
        with contextlib.suppress(AssertionError):
            message = reader.recv_bytes()
            break
    return pickle.loads(message)


def _cut_off(
    backlog: Any,
    tasks: Any,
    results: Any,
    workers: list[Any],
    notifier: Any,
    replacer: Any,
    feeder: Any,
    collector: Any,
    _cache: object,
) -> None:
    """End a pool without its queues: kill the workers, and close the pipes under its threads."""
    results.put = lambda last_word: None  # The feeder's would wait for the lock.
    replacer._state = feeder._state = collector._state = "TERMINATE"
    notifier.put(None)
    backlog.put(None)
    if replacer is not threading.current_thread():
        replacer.join()
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    tasks._reader.close()
    results._writer.close()
