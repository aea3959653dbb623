"""Being interrupted the way a shell expects: the tree ends first, and then we do."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .. import Job

GRACE_SECONDS = 5
_CONTROL_C_EXIT = 0xC000013A

if sys.platform == "win32":
    _ENDING = (signal.SIGINT, signal.SIGBREAK)
else:
    _ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signalled(SystemExit):
    """Unwinds the program, which should then ``die_of`` the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def unwind_on_signals() -> None:
    """Make every signal leave each ``with Job()``, as Ctrl+C already does."""

    def unwind(number: int, _: object) -> None:
        raise Signalled(number)

    for number in _ENDING:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, unwind)


def keep_exit_codes() -> None:
    """If our parent left SIGCHLD ignored, every command would seem to exit with 0."""
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def die_of(number: int) -> int:
    """A shell stops its loop for a command that died of Ctrl+C, but not for one that exited 130."""
    if sys.platform == "win32":
        return _CONTROL_C_EXIT
    signal.signal(number, signal.SIG_DFL)
    if sys.stdout:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
    signal.raise_signal(number)
    return 128 + number  # A container's first process is immune.


@contextlib.contextmanager
def relayed_to(job: Job) -> Iterator[list[int]]:
    """Pass a signal on, and kill the job if it is still running after a time to tidy up.

    Yields the list of the signals received.
    """
    received: list[int] = []
    inbox: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # Safe in a signal handler.

    def receive(number: int, _: object) -> None:
        received.append(number)
        inbox.put(number)

    relay = threading.Thread(target=_relay, args=(job, inbox.get), daemon=True)
    with contextlib.ExitStack() as stack:
        relay.start()
        stack.callback(relay.join)
        stack.callback(inbox.put, None)
        for number in _ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands.
                stack.callback(signal.signal, number, signal.signal(number, receive))
        yield received


def _relay(job: Job, next_signal: Callable[..., int | None]) -> None:
    if (number := next_signal()) is None:
        return
    if not _came_from_keyboard(number):
        with contextlib.suppress(OSError):
            for pid in job.pids():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)

    # Only Ctrl+C cuts the time short: `timeout` and a closing terminal signal twice anyway.
    deadline = time.monotonic() + GRACE_SECONDS
    with contextlib.suppress(queue.Empty):
        while (number := next_signal(timeout=max(deadline - time.monotonic(), 0))) != signal.SIGINT:
            if number is None:
                return
    with contextlib.suppress(OSError):  # The run reports any survivors.
        job.kill()


def _came_from_keyboard(number: int) -> bool:
    """Then the command has had it too, and a second one would interrupt its tidying up."""
    if sys.platform != "win32":
        try:
            with open("/dev/tty", "rb", buffering=0) as terminal:
                return number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        except OSError:
            return False
    return True
