"""``%%jobctl``, for IPython and Jupyter."""

import argparse
import ast
import contextlib
import contextvars
import errno
import functools
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn, cast

from .. import Quantity, UnsupportedError, limit_self
from .._core import arguments
from .._kernel.common import descendants
from .._runtime.steps import Bell, shielded, start_thread
from .._values.quantity import Amount
from ._block_recorder import memory_now
from ._recorder import record
from ._recording import Recording
from ._samples import MI

_QUIET_SECONDS, _UPDATE_SECONDS = 1, 0.4


def load_ipython_extension(shell: Any) -> None:
    """Add the ``%%jobctl`` cell magic to ``shell``, an IPython shell. Returns nothing.

    IPython calls this for::

        %load_ext jobctl.monitor
    """

    def jobctl(line: str, cell: str) -> object:
        """Run the cell, and show its time, CPU time and peak memory, children included.

        Usage: %%jobctl [--memory SIZE] [--cpu CORES] [--plot]

        --memory makes an allocation raise MemoryError if the kernel would then hold more.
        --cpu caps the kernel at so many cores for this cell, or says why it cannot.
        --plot also draws CPU and memory over time.
        """
        __tracebackhide__ = True  # IPython then leaves this frame out of the cell's errors.
        return _run(shell, line, cell)

    shell.register_magic_function(jobctl, "cell")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from IPython.core.error import UsageError

        raise UsageError(f"{message}. Usage: %%jobctl [--memory SIZE] [--cpu CORES] [--plot]")


def _run(shell: Any, line: str, cell: str) -> object:
    __tracebackhide__ = True
    parser = _Parser(add_help=False)
    parser.add_argument("--memory")
    parser.add_argument("--cpu", type=Quantity)
    parser.add_argument("--plot", action="store_true")
    try:
        options = parser.parse_args(shlex.split(line, comments=True))
        arguments.nanocores(options.cpu)
        memory = arguments.memory_bytes(options.memory)
    except ValueError as error:
        parser.error(str(error).rstrip("."))
    if shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)):
        parser.error("the cell uses `await`. Put its code in `with jobctl.monitor.record():`")
    statements, last = _compile(shell, cell)
    held = memory_now()
    if memory and held and held >= memory:
        parser.error(f"--memory is for the whole kernel, which already holds {held / MI:.0f}Mi")
    figures = _Line(held)
    try:
        with record(interval=0.02 if options.plot else 0.1) as recording:
            figures.begin(recording, is_live=hasattr(shell, "kernel"))
            with contextlib.ExitStack() as limits:
                if options.cpu is not None:
                    _enforce(limits, "--cpu", _in_own_job("cpu", options.cpu))
                if memory:
                    _enforce(limits, "--memory", _refusing_memory(memory, held or 0))
                exec(statements, shell.user_global_ns, shell.user_ns)
                return eval(last, shell.user_global_ns, shell.user_ns)
    finally:
        figures.end(plot=options.plot)


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """The statements, and the last expression, whose value is the cell's.

    A nested ``run_cell`` would swallow an error, and "Run All" would go on past it.
    """
    source = f"\n{shell.transform_cell(cell)}"  # The magic's own line is the first.
    # From IPython 9 on, the shell's count is already the next cell's.
    count = getattr(shell.displayhook.exec_result, "execution_count", None)
    name = shell.compile.cache(source, count or shell.execution_count)  # For tracebacks' lines.
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last: Any = "None"
    if tree.body and isinstance(final := tree.body[-1], ast.Expr):
        rest = source.encode().splitlines()[(final.end_lineno or 1) - 1][final.end_col_offset :]
        if not rest.lstrip().startswith(b";"):  # That hides the value.
            last = ast.Expression(tree.body.pop().value)
    return shell.compile(tree, name, "exec"), shell.compile(last, name, "eval")


def _enforce(stack: contextlib.ExitStack, flag: str, limit: Any) -> None:
    """The cell runs in any case."""
    try:
        stack.enter_context(limit)
    except UnsupportedError as error:
        print(f"{flag} is not enforced: {error._cause or error}", file=sys.stderr)


@contextlib.contextmanager
def _in_own_job(name: str, amount: Amount) -> Iterator[None]:
    """Change one limit of ``limit_self``'s job. It would replace both."""
    with limit_self(**cast(Any, {name: amount})) as job:
        pass
    change = job.set_cpu_rate if name == "cpu" else job.set_memory_limit
    before = getattr(job.limits, name)
    try:
        change(amount)
        yield
    finally:
        if not job.closed:
            change(before)


@contextlib.contextmanager
def _refusing_memory(size: int, held: int) -> Iterator[None]:
    """A Job Object refuses an allocation. A cgroup kills instead, so Linux has an rlimit."""
    if sys.platform == "win32":
        with _in_own_job("memory", size):
            yield
    elif sys.platform == "linux":
        import resource

        from .._kernel.unix import procfs

        # It counts what has been reserved and never touched, such as threads' stacks, of which a
        # kernel has hundreds of megabytes. So it is set to allow for the growth alone.
        reserved = int(procfs.fields("/proc/self/status")["VmData"].split()[0]) << 10
        before = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = reserved + size - held
        during = (
            wanted if before[0] == resource.RLIM_INFINITY else min(wanted, before[0]),
            before[1],
        )
        try:
            resource.setrlimit(resource.RLIMIT_DATA, during)
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
            for pid in descendants(os.getpid(), procfs.parents()):  # A pool's outlast the cell.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if resource.prlimit(pid, resource.RLIMIT_DATA) == during:
                        resource.prlimit(pid, resource.RLIMIT_DATA, before)
    else:
        raise UnsupportedError(errno.ENOTSUP, "this system cannot refuse an allocation.")


class _Line:
    """The cell's figures. In a notebook they show after a second, and are then kept up to date."""

    def __init__(self, held: int | None) -> None:
        self._held = held
        self._recording: Recording | None = None
        self._display: Any = None
        self._threads: list[threading.Thread] = []
        self._is_over, self._bell = False, Bell()

    def begin(self, recording: Recording, *, is_live: bool) -> None:
        self._recording, context = recording, contextvars.copy_context()  # It names the cell.
        if is_live:
            update = functools.partial(context.run, self._keep_updating)
            shielded(lambda: self._threads.append(start_thread("jobctl figures", update)))

    def _keep_updating(self) -> None:
        from IPython.display import display

        due = time.monotonic() + _QUIET_SECONDS
        while not self._is_over:
            if time.monotonic() >= due:
                due = time.monotonic() + _UPDATE_SECONDS
                with contextlib.suppress(MemoryError):  # The cell is at its limit.
                    text = {"text/plain": self._text()}
                    show: Any = self._display.update if self._display else display
                    options = {} if self._display else {"display_id": True}
                    self._display = show(text, raw=True, **options) or self._display
            self._bell.wait()

    def _text(self) -> str:
        assert self._recording
        peak = self._recording.peak_memory_bytes
        memory = "unknown" if peak is None else f"{peak / MI:.0f}Mi"
        if peak is not None and self._held is not None:
            memory += f" (+{max(peak - self._held, 0) / MI:.0f}Mi)"
        wall, cpu = self._recording.wall_seconds, self._recording.cpu_seconds or 0
        return f"wall {wall:.2f} s, CPU {cpu:.2f} s, peak memory {memory}"

    def end(self, *, plot: bool) -> None:
        from IPython.display import display

        self._is_over = True
        self._bell.ring()
        for thread in self._threads:
            thread.join()
        if self._display:
            self._display.update({"text/plain": self._text()}, raw=True)
        elif self._recording:
            print(self._text())
        if plot and self._recording:
            display(self._recording)  # type: ignore[no-untyped-call]
