"""``Popen``, with some work done in the child before the command's first instruction.

``preexec_fn`` needs a real fork. That runs every library's fork handlers, some of which deadlock
beside a busy thread, and it takes longer the more memory the owner has. So most owners let Popen
``vfork`` a bare interpreter, the trampoline, which does the work and then execs the command.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import contextlib
import os
import subprocess
import sys

assert sys.platform != "win32"

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..._runtime import locks, steps
from ..._values.records import Record
from ..common import close_pipes
from ..protocol import Guard
from . import descriptors, files, owner, plans, trampoline
from .descriptors import Descriptor

_NEEDED_TO_START = ("LD_LIBRARY_PATH",)


class Work(Record):
    """What is to be done to a new process before it becomes the command."""

    writes: Sequence[tuple[str, bytes]] = ()  # It writes to these files,
    calls: Sequence[plans.Call] = ()  # and then makes these calls.
    mark: Callable[[int], None] | None = None  # Called first, with its pid, there or in the owner.
    adopt: Callable[[subprocess.Popen[Any]], None] | None = None  # Called once it has started.


def spawn(
    args: Any, options: dict[str, Any], guard: Guard, work: Callable[[], Work]
) -> subprocess.Popen[Any]:
    command = args if isinstance(args, str | bytes | os.PathLike) else list(args)
    for may_use_interpreter in (True, False):
        launch = _Launch(command, options, may_use_interpreter)
        try:
            guard(lambda: launch.prepare(work()))  # noqa: B023
            launch.start()
            if guard(launch.finish, starts=True):
                break
        except BaseException:
            steps.shielded(launch.discard)
            raise
    launch.process.args = args
    return launch.process


class _Launch:
    process: subprocess.Popen[Any]

    def __init__(self, args: Any, options: dict[str, Any], may_use_interpreter: bool) -> None:
        self._args, self._options = args, options
        self._may_use_interpreter = may_use_interpreter
        self._ours = self._theirs = Descriptor()
        self._interpreter: str | None = None
        self._name: Any = None

    def prepare(self, work: Work) -> None:
        self._work = work
        calls = [*work.calls, *plans.identity_calls(self._options)]
        self._plan: dict[str, Any] = {"writes": list(work.writes), "calls": calls}
        self._is_plain = not (work.writes or work.calls or work.mark)
        if self._is_plain:
            return
        self._options = _without(self._options, plans.IDENTITY_OPTIONS)
        with locks.no_fork:
            self._ours, self._theirs = descriptors.pair(*(e.detach() for e in _socket.socketpair()))
        os.set_blocking(self._ours.number, False)
        os.set_blocking(self._theirs.number, True)

        needs_fork = self._options.get("preexec_fn") is not None or not self._may_use_interpreter
        interpreter = None if needs_fork or owner.can_fork() else owner.interpreter()
        if interpreter and (program := plans.program(self._args, self._options)):
            self._interpreter, self._name = interpreter, program[0]
            self._plan |= program[1]
            self._args = trampoline.command(interpreter, self._theirs.number)
            self._options = _without(self._options, plans.PROGRAM_OPTIONS)
            # Not the owner's environment, whose LD_PRELOAD could speak on the command's stderr.
            self._options["env"] = {k: v for k in _NEEDED_TO_START if (v := os.environ.get(k))}
            passed = self._options.get("pass_fds") or ()
            if not (passed or self._options.get("close_fds", True)):
                passed, self._options["close_fds"] = _inheritable(), True
            self._options["pass_fds"] = (*passed, self._theirs.number)

    def start(self) -> None:
        """Not in a guard's brief thread: a child may ask to be signalled when its thread ends."""
        step = steps.current_step()
        forks_here = self._options.get("preexec_fn") or not (self._interpreter or self._is_plain)
        if forks_here and step and step.has_waiting_caller:
            # Fork handlers take locks, which the caller may hold, and see its thread's state.
            steps.in_caller(self._popen)
        elif forks_here or not step:
            self._popen()
        else:
            with locks.no_fork:  # Another thread's fork would hold open a pipe that Popen waits on.
                self._popen()

    def _popen(self) -> None:
        """Signals wait until the child is noted. In the child they wait until it is the command."""
        step, thread = steps.current_step(), _thread.get_ident()
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        callers_mask = step.callers_mask if step else None
        self._plan["mask"] = list(mask if callers_mask is None else callers_mask)
        # Green threads share one mask, and take turns inside Popen.
        may_mask = callers_mask is not None or not steps.are_green()
        options = self._options
        if not (self._interpreter or self._is_plain):
            options = {**options, "preexec_fn": self._in_fork}
        try:
            if self._is_plain:  # No code of ours runs in the child, which gets this thread's mask.
                _signal.pthread_sigmask(_signal.SIG_SETMASK, self._plan["mask"])
            elif may_mask:
                steps.block_all()
            locks.about_to_exec.add(thread)
            self.process = subprocess.Popen(self._args, **options)
        finally:
            try:
                if may_mask:
                    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
            finally:
                locks.about_to_exec.discard(thread)

    def _in_fork(self) -> None:
        if self._work.mark:
            self._work.mark(os.getpid())
        trampoline.enter(self._theirs.number, self._plan)
        if callers_hook := self._options.get("preexec_fn"):
            callers_hook()

    def finish(self) -> subprocess.Popen[Any] | None:
        """Wait for the exec. ``None`` means that the interpreter was no use, and to try again."""
        has_started = self._is_plain or self._await_exec()
        if has_started and self._work.adopt:
            self._work.adopt(self.process)
        return self.process if has_started else None

    def _await_exec(self) -> bool:
        self._theirs.close()
        if self._interpreter:
            with contextlib.suppress(ConnectionError, ProcessLookupError):
                if self._work.mark and self.process.pid:
                    self._work.mark(self.process.pid)
                self._send(trampoline.message(self._plan))
        answer = self._receive()
        self._ours.close()
        if failure := answer.removeprefix(trampoline.READY):
            stage, code = failure.split()
            raise self._error(stage, int(code))
        if answer or not self._interpreter or not self.process.pid or self.process.wait() < 0:
            return True  # It runs, or a test has mocked it, or someone has killed it.
        self.discard()
        return False

    def _send(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest:
            if descriptors.poll({self._ours.fileno(): descriptors.WRITE}, 1):
                rest = rest[files.named(os.write, self._ours.fileno(), rest) :]
        channel = _socket.socket(fileno=self._ours.fileno())
        try:
            channel.shutdown(_socket.SHUT_WR)
        finally:
            channel.detach()

    def _receive(self) -> bytes:
        answer = b""
        # After a fork, Popen has waited for the exec, so all that there is has been written.
        while True:
            if descriptors.poll(
                {self._ours.fileno(): descriptors.READ}, 1 if self._interpreter else 0
            ):
                try:
                    chunk = files.named(os.read, self._ours.fileno(), 64)
                except ConnectionResetError:  # It went without reading its message.
                    chunk = b""
                if not chunk:
                    return answer
                answer += chunk
            elif not self._interpreter:
                return answer

    def _error(self, stage: bytes, code: int) -> OSError:
        if stage == b"join":
            reason = f"cannot put the command in its job: {os.strerror(code)}"
            return OSError(code, reason, self._plan["writes"][-1][0])
        return OSError(code, os.strerror(code), *([self._name] if stage == b"exec" else []))

    def discard(self) -> None:
        self._ours.close()
        self._theirs.close()
        if hasattr(self, "process"):
            self.process.kill()
            self.process.wait()
            close_pipes(self.process)


def _without(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _inheritable() -> list[int]:
    """What ``close_fds=False`` would pass on. Popen takes either that or ``pass_fds``."""
    found = []
    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    for number in map(int, files.with_room(lambda: os.listdir(folder))):
        with contextlib.suppress(OSError):  # The listing's own, which is closed by now.
            if number > 2 and os.get_inheritable(number):
                found.append(number)
    return found
