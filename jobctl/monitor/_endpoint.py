"""Mesos's ``GET /monitor/statistics``, as a WSGI application."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .. import Job
from ._statistics import is_gone, statistics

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
