"""A job's figures under the names that Mesos gives them, and Mesos's endpoint for them."""

from __future__ import annotations

import errno
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .. import Job


def statistics(job: Job) -> dict[str, float]:
    """The ``statistics`` object of Mesos's endpoint. Unknown figures are left out."""
    check_job(job)
    timestamp = time.time()
    cpu, memory, cap = job.query_accounting(), job.query_memory(), job.limits.cpu
    figures = {
        "timestamp": timestamp,
        "processes": len(job.pids()),
        "cpus_user_time_secs": cpu.user_seconds,
        "cpus_system_time_secs": cpu.system_seconds,
        "cpus_limit": None if cap is None else float(cap),
        "cpus_nr_periods": cpu.periods,
        "cpus_nr_throttled": cpu.throttled_periods,
        "cpus_throttled_time_secs": cpu.throttled_seconds,
        "mem_limit_bytes": memory.limit_bytes,
        "mem_soft_limit_bytes": memory.soft_limit_bytes,
        "mem_total_bytes": memory.total_bytes,
        "mem_total_memsw_bytes": memory.total_memsw_bytes,
        "mem_rss_bytes": memory.rss_bytes,
        "mem_cache_bytes": memory.cache_bytes,
        "mem_mapped_file_bytes": memory.mapped_file_bytes,
        "mem_swap_bytes": memory.swap_bytes,
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


def check_job(job: object) -> None:
    if not isinstance(job, Job):
        hint = " To find one by its name, use Job.open(name)." if isinstance(job, str) else ""
        raise TypeError(f"expected a Job, not {type(job).__name__}.{hint}")


def is_gone(job: Job, error: Exception) -> bool:
    """Whether a query failed because the job was closed, by us or by its owner."""
    return job.closed or (isinstance(error, OSError) and error.errno == errno.ENODEV)


_PATH = "/monitor/statistics"

_Measure = Callable[[Job], Mapping[str, object]]


def statistics_app(jobs: Callable[[], Iterable[Job]]) -> WSGIApplication:
    """A WSGI app for ``GET /monitor/statistics``. Each request calls ``jobs`` for the current ones.

    A job that closes during a request is left out.
    """
    if not callable(jobs):
        raise TypeError(
            f"jobs must be a callable, such as `lambda: [job]`, not {type(jobs).__name__}"
        )
    return make_app(jobs, statistics)


def make_app(jobs: Callable[[], Iterable[Job]], measure: _Measure) -> WSGIApplication:
    def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        method, headers = environ["REQUEST_METHOD"], {"Content-Type": "text/plain; charset=utf-8"}
        if environ.get("PATH_INFO") != _PATH:
            status, text = "404 Not Found", f"The only path is {_PATH}."
        elif method != "GET":
            status, text = "405 Method Not Allowed", "The only method is GET."
            headers["Allow"] = "GET"
        else:
            # A copy, since the caller's collection may change while the kernel is being asked.
            status, text = "200 OK", json.dumps(list(_executors(list(jobs()), measure)))
            headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        body = f"{text}\n".encode()
        start_response(status, [*headers.items(), ("Content-Length", str(len(body)))])
        return [] if method == "HEAD" else [body]

    return app


def _executors(jobs: list[Job], measure: _Measure) -> Iterator[dict[str, object]]:
    for job in jobs:
        try:
            figures = measure(job)
        except (ValueError, OSError) as error:
            if is_gone(job, error):
                continue
            raise
        name = job.name or f"unnamed-{id(job):x}"  # Collectors key their series by it.
        yield {
            "executor_id": name,
            "executor_name": name,
            "framework_id": "jobctl",
            "source": name,
            "statistics": dict(figures),
        }
