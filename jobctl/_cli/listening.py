"""``batch --listen``: serving ``/monitor/statistics`` from a thread."""

import argparse
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

from .. import Job
from .._runtime.steps import shielded, signal_mask, start_thread, this_step
from ..monitor import statistics
from ..monitor._statistics import make_app
from ..scheduler import Isolator
from .server import Server

_LOOPBACK = "127.0.0.1"


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    is_port = port.isdecimal() and len(port) <= 5 and int(port) < 2**16
    if not is_port or (":" in host and not is_bracketed):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 5051, 0.0.0.0:5051 or [::1]:5051")
    return (host[1:-1] if is_bracketed else host) or _LOOPBACK, int(port)


@contextlib.contextmanager
def serve(
    where: tuple[str, int], jobs: Callable[[], Iterable[Job]], isolators: Iterable[Isolator]
) -> Iterator[str]:
    """Yields the URL."""
    host, port = where
    shown = f"[{host}]" if ":" in host else host
    try:
        server = Server(host, port)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {shown}:{port}: {error.strerror}") from None
    mask = shielded(lambda: this_step().callers_mask)

    def measure(job: Job) -> dict[str, float]:
        with signal_mask(mask):  # An isolator may start a process to get its figures.
            return _measure(job, jobs, isolators)

    server.set_app(make_app(jobs, measure))
    threads: list[threading.Thread] = []
    with server:
        try:
            shielded(
                lambda: threads.append(start_thread("jobctl-listen", server.serve_until_stopped))
            )
            yield f"http://{shown}:{server.server_port}/monitor/statistics"
        finally:
            server.is_stopping = True
            for thread in threads:
                shielded(thread.join)


def _measure(
    job: Job, jobs: Callable[[], Iterable[Job]], isolators: Iterable[Isolator]
) -> dict[str, float]:
    figures = statistics(job)
    for isolator in isolators:
        try:
            figures |= isolator.statistics(job)
        except Exception as error:  # The other figures are still good.
            if job in jobs():  # Or it has just let the task go.
                warnings.warn(f"no statistics from {isolator.name}: {error!r}", stacklevel=1)
    return figures
