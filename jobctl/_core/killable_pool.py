"""A ``multiprocessing.Pool`` that can still be terminated once its workers have been killed.

The standard one ends through its queues, at exit too. But a killed worker may hold a queue's lock
for ever, or leave half a message in it. Closing the pipes is no way out: other processes may have
copies of them. So this one takes no lock, and moves bare bytes until its threads have ended.
"""

import contextlib
import functools
import multiprocessing.pool
import pickle
import threading
from multiprocessing.queues import SimpleQueue
from typing import Any

from .._kernel.workers import check_between_reads, discard


class Pool(multiprocessing.pool.Pool):
    _ctx: Any

    @staticmethod
    def Process(ctx: Any, *args: Any, **kwds: Any) -> Any:
        worker = ctx.Process(*args, **kwds)
        worker._is_replacement = threading.current_thread().daemon
        return worker

    def _setup_queues(self) -> None:
        self._inqueue = self._ctx.SimpleQueue()
        self._outqueue = _Results(ctx=self._ctx)
        self._quick_put = self._inqueue._writer.send
        self._quick_get = functools.partial(_receive, self._outqueue._reader)
        check_between_reads(self._outqueue._reader, _stop_if_told)

    @staticmethod
    def _terminate_pool(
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
        replacer._state = feeder._state = collector._state = multiprocessing.pool.TERMINATE
        notifier.put(None)
        backlog.put(None)  # The replacer's last word, in case it has gone.
        if _must_wait_for(replacer):
            replacer.join()
        for worker in workers:
            if worker.exitcode is None:  # Or its pid may be another's by now.
                worker.terminate()
        for worker in workers:
            worker.join()
        while _must_wait_for(feeder):
            if tasks._reader.poll(0.001):
                discard(tasks._reader)
        while _must_wait_for(collector):
            if not results._reader.poll():
                results._writer.send_bytes(b"wake up")
            collector.join(0.001)


class _Results(SimpleQueue):  # type: ignore[type-arg]
    _reader: Any
    _writer: Any

    def put(self, obj: object) -> None:
        if obj is not None:
            super().put(obj)
        elif not _is_told_to_stop():
            # The feeder's last word after close(). Every result is in, so nobody else writes.
            self._writer.send(None)


def _receive(reader: Any) -> Any:
    message = None
    while message is None:
        _stop_if_told()  # A callback may have said so, on this very thread.
        # CPython's reader of named pipes asserts that a message is whole. Skip one that is not.
        with contextlib.suppress(AssertionError):
            message = reader.recv_bytes()
    _stop_if_told()  # The message may end in what woke us.
    return pickle.loads(message)


def _stop_if_told() -> None:
    if _is_told_to_stop():
        raise EOFError


def _is_told_to_stop() -> bool:
    return getattr(threading.current_thread(), "_state", None) == multiprocessing.pool.TERMINATE


def _must_wait_for(thread: threading.Thread) -> bool:
    return thread.is_alive() and thread is not threading.current_thread()
