"""Starting a command: it is created stopped, assigned to its job, and let go.

The thread that asked for the command has to create it, since a child can ask to be killed when its
parent thread ends. But that thread then sleeps until the child's ``exec``. So two threads take
part. The caller creates the child, which waits at a gate. A step learns its pid, has it admitted to
the job, and opens the gate. Neither holds a lock while it waits, so a timeout can end any start.

``posix_spawn`` creates the child if it can. Otherwise ``Popen``'s own fork does. That is slow from
a large process, and runs every library's fork handlers, some of which deadlock beside a thread.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

assert sys.platform != "win32"

from ..._runtime.steps import this_step
from ..common import close_pipes, job_is_suspended
from ..protocol import Start
from . import posix_spawn, procfs
from .forking import ForkGate

_CHECK_SECONDS = 0.05

# As it is now. A wrapper that the host adds later would expect to run in the host's own thread.
_initialise_popen = subprocess.Popen.__init__


def spawn(
    args: Any,
    options: dict[str, Any],
    start: Start,
    *,
    join: Callable[[int], object],
    is_suspended: Callable[[], bool],
    kill: Callable[[int], object] = lambda pid: os.kill(pid, signal.SIGKILL),
) -> subprocess.Popen[Any]:
    """Call in a step. ``join`` adds a pid to the job, and ``kill`` ends one, even a frozen one."""
    step = this_step()
    if step.is_inline:
        raise RuntimeError("cannot start a command: that takes a thread, and none can be had")

    def end(pid: int) -> None:
        with contextlib.suppress(OSError):  # It has gone. Or this is tried again in a moment.
            kill(pid)

    def attend(gate: ForkGate | posix_spawn.FifoGate) -> None:
        """Have the caller create the child, and see it through to its ``exec`` or its end."""
        step.ask(gate.create_child)
        try:
            while step.is_asking() and not gate.wait_for_child(_CHECK_SECONDS):
                if gate.pid and not start.may_go_on():
                    end(gate.pid)
            if step.is_asking():
                with contextlib.suppress(ProcessLookupError):  # Its exit code will say so.
                    start.admit(gate.pid, lambda: join(gate.pid))
                gate.open()
            while not step.wait_for_answer(_CHECK_SECONDS):
                if not start.may_go_on():
                    end(gate.pid)
                elif is_suspended() and not procfs.has_called_exec(gate.pid):
                    raise job_is_suspended()  # Just as if it had come a moment later.
        except BaseException:
            while step.is_asking():
                end(gate.pid) if gate.pid else gate.turn_away()
                step.wait_for_answer(_CHECK_SECONDS)
            raise
        if step.abandoned:
            raise InterruptedError("the caller has stopped waiting")

    def by_posix_spawn(process: Any) -> None:
        # Popen checks the options and makes the pipes. Only its last step is replaced.
        process._execute_child = functools.partial(posix_spawn.execute_child, attend, process)
        try:
            _initialise_popen(process, command, **options)
        finally:
            del process._execute_child

    def by_fork(process: Any) -> None:
        with contextlib.closing(ForkGate(process, command, options)) as gate:
            attend(gate)

    command = args if isinstance(args, str | bytes | os.PathLike) else list(args)
    if posix_spawn.is_possible(options):
        with contextlib.suppress(posix_spawn.Impossible):
            return _make_popen(by_posix_spawn, args)
    return _make_popen(by_fork, args)


def _make_popen(initialise: Callable[[Any], None], args: Any) -> subprocess.Popen[Any]:
    """In two steps, so that a failure inside ``__init__`` still leaves us the process to end."""
    process: subprocess.Popen[Any] = subprocess.Popen.__new__(subprocess.Popen)
    try:
        initialise(process)
    except BaseException:
        if getattr(process, "pid", None):
            process.kill()
            process.wait()
            close_pipes(process)
        raise
    process.args = args
    return process
