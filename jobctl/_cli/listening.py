"""``batch --listen``: serving ``/monitor/statistics`` from a thread."""

import argparse
import contextlib
import socket
import socketserver
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from .. import Job
from ..monitor import statistics
from ..monitor._endpoint import make_app
from ..scheduler import Isolator

_LOOPBACK = "127.0.0.1"
_SHUTDOWN_POLL_SECONDS = 0.05


class _Handler(WSGIRequestHandler):
    timeout = 10  # For a client that connects and says nothing.

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would share a port that is in use.

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # A client that hangs up is no news. The app's own errors are still shown.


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
        server = _Server(host, port)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {shown}:{port}: {error.strerror}") from None
    server.set_app(make_app(jobs, lambda job: _measure(job, jobs, isolators)))
    with server:
        args = (_SHUTDOWN_POLL_SECONDS,)
        threading.Thread(target=server.serve_forever, args=args, daemon=True).start()
        try:
            yield f"http://{shown}:{server.server_port}/monitor/statistics"
        finally:
            server.shutdown()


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
