"""multiprocessing and ``ProcessPoolExecutor``, with their workers in a job."""

import contextlib
import functools
import math
import multiprocessing
import multiprocessing.pool
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import BaseContext, DefaultContext
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from .._kernel import system
from .job import Job
from .running import explain_oom

T = TypeVar("T")


class Worker(BaseProcess):
    """Each context has a subclass of its own, which knows the job."""

    _job: Job
    _start_method: str

    def _Popen(self, process: BaseProcess) -> Any:
        self._job._check_open()
        return system().start_worker(self._start_method, process, self._assign)

    def _assign(self, process: int, *, children: bool) -> None:
        try:
            self._job.assign(process, children=children)
        except ProcessLookupError:
            pass  # It died at birth, which multiprocessing will notice.
        except BaseException:
            with contextlib.suppress(OSError):
                os.kill(process, signal.SIGTERM)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # The child can import neither the context's own subclass nor its job.
        cls = Worker if "_job" in vars(type(self)) else type(self)
        return object.__new__, (cls,), {**vars(self), "_start_method": self._start_method}

    def _after_fork(self) -> None:
        if self._start_method != "spawn":  # As in the standard classes.
            super()._after_fork()  # type: ignore[misc]


class Pool(multiprocessing.pool.Pool):
    """One that can still be terminated, as it is at exit, once the job has killed its workers."""

    @staticmethod
    def Process(ctx: Any, *args: Any, **kwds: Any) -> Any:
        if ctx._job.closed and threading.current_thread().daemon:
            raise SystemExit  # The thread that replaces workers has nothing more to do.
        return ctx.Process(*args, **kwds)

    @property
    def _terminate_pool(self) -> Callable[..., None]:
        # It becomes a finalizer, and so must not refer to the pool.
        return functools.partial(self._terminate_in, self._ctx._job)  # type: ignore[attr-defined]

    @classmethod
    def _terminate_in(cls, job: Job, backlog: Any, tasks: Any, results: Any, *rest: Any) -> None:
        backlog.put(None)  # That thread's last word, in case it has gone.
        if job.closed and not any(worker.is_alive() for worker in rest[0]):
            # One may have died in mid-message, so no orderly end is possible. Let the threads go.
            tasks._reader.close()
            results._writer.close()
        else:
            super()._terminate_pool(backlog, tasks, results, *rest)  # type: ignore[misc]

    @staticmethod
    def _help_stuff_finish(tasks: Any, *args: Any) -> None:
        # An idle worker holds this lock, and a killed one holds it for ever.
        if tasks._rlock.acquire(timeout=1):
            tasks._rlock.release()
            multiprocessing.pool.Pool._help_stuff_finish(tasks, *args)  # type: ignore[attr-defined]
        else:
            tasks._reader.close()  # Or a thread could stay blocked on the other end.


class Context(BaseContext):
    def __init__(self, job: Job, method: str) -> None:
        self._job, self._name = job, method
        self.Process = type("Process", (Worker,), {"_job": job, "_start_method": method})

    def Pool(self, *args: Any, **options: Any) -> Pool:
        self._job._check_open()
        return Pool(*args, context=self, **options)  # type: ignore[misc]

    def get_context(self, method: str | None = None) -> Any:
        # The standard one would hand back a context without the job.
        return self if method in (None, self._name) else context(self._job, method)


def context(job: Job, method: str | None) -> DefaultContext:
    # Asking multiprocessing for its default would fix that for the whole program.
    default = multiprocessing.get_start_method(allow_none=True)
    method = method or default or multiprocessing.get_all_start_methods()[0]
    multiprocessing.get_context(method)  # Refuses one that this system lacks.
    return cast(DefaultContext, Context(job, method))


class _Blame:
    """Adds the memory limit to a ``BrokenProcessPool``, if the job meets it from now on."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ooms_before = job.oom_events or 0

    def explain(self, error: BaseException | None) -> None:
        job = self._job
        if isinstance(error, BrokenProcessPool) and (job.oom_events or 0) > self._ooms_before:
            limit = None
            with contextlib.suppress(ValueError, OSError):
                limit = job.query_memory().limit_bytes
            error.args = (f"The pool's workers {explain_oom(limit)}",)


class _Future(Future[T]):
    """Explains when it is read: the pool's own thread may fail it before ``submit`` returns."""

    _blame: _Blame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._blame.explain(error)
        return error

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        except BrokenProcessPool as error:
            self._blame.explain(error)
            raise


class Executor(ProcessPoolExecutor):
    def __init__(
        self,
        job: Job,
        max_workers: int | None,
        like: BaseContext | None,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
        max_tasks_per_child: int | None,
    ) -> None:
        if max_workers is None:
            cores = min(float(job.limits.cpu or math.inf), system().capacity()[0] / 1e9)
            max_workers = min(math.ceil(cores), system().MAX_WORKERS)
        method: str | None
        if like is not None:
            method = like.get_start_method()
        else:  # As in the standard library: replacing workers is not safe with "fork".
            method = None if max_tasks_per_child is None else "spawn"
        self._blame = _Blame(job)
        super().__init__(
            max_workers,
            context(job, method),
            initializer,
            initargs,
            max_tasks_per_child=max_tasks_per_child,
        )

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            future = super().submit(fn, *args, **kwargs)
        except BrokenProcessPool as error:
            self._blame.explain(error)
            raise
        vars(future)["_blame"] = self._blame
        future.__class__ = _Future
        return future
