"""One run of one command in a job, from the spawn to the verdict."""

from __future__ import annotations

import contextlib
import io
import os
import time
from subprocess import PIPE
from types import CoroutineType

from .._kernel import system
from .._kernel.common import close_pipes, format_bytes
from .._values.result import RunResult
from . import arguments
from .deadlines import Deadlines
from .guards import WAIT_SLICE, is_main_thread, stop_if_exiting, uninterrupted
from .handle import KILL_SECONDS
from .output import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from subprocess import Popen
    from typing import Any

    from .._kernel.protocol import Chunk, Pump
    from .._values.records import MemoryUsage
    from .job import Command, Job


class Run:
    def __init__(
        self,
        job: Job,
        args: Command,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        timeout: float | None = None,
        check: bool = False,
        cpu_timeout: float | None = None,
        max_output: int | None = None,
        on_output: Callable[[str, Any], object] | None = None,
        **options: Any,
    ) -> None:
        self._job, self._args, self._input, self._check = job, args, input, check
        self._timeout = arguments.seconds("timeout", timeout)
        self._cpu_timeout = arguments.seconds("cpu_timeout", cpu_timeout)
        if on_output is not None and not callable(on_output):
            raise TypeError(f"on_output must be callable, not {on_output!r}")
        self.on_output = on_output
        if input is not None:
            if options.get("stdin") is not None:
                raise ValueError("stdin and input arguments may not both be used.")
            _check_input(input, options)
            options["stdin"] = PIPE
        most = float("inf")
        if max_output is not None:
            most = arguments.whole_number("max_output", max_output, 0)
        self._keep: dict[str, float] = {}
        for name in ("stdout", "stderr"):
            if capture_output and options.get(name) is not None:
                raise ValueError("stdout and stderr arguments may not be used with capture_output.")
            if options.get(name) is None and (capture_output or max_output is not None):
                options[name] = PIPE
            if options.get(name) == PIPE:
                self._keep[name] = most
            elif options.get(name) is None and on_output:
                options[name] = PIPE  # To be passed on, and not kept.
        self._options = options
        self._streams: dict[str, Stream] = {}
        self._cancelled = self._is_current = self._has_ended = False
        self._cpu_used: float | None = None
        self._memory: MemoryUsage | None = None

    def cancel(self) -> None:
        """From another thread: signal the tree, or stop the command from starting."""
        with uninterrupted(), self._job._lock:
            self._cancelled = True
            if self._is_current and not self._job._closed:
                self._job._kills += 1
                self._job._group.kill(0)

    def execute(self) -> RunResult:
        job = self._job
        with uninterrupted() as ctrl_c, contextlib.ExitStack() as stack:
            process = self._start(stack)
            try:
                pump = system().pump(process, _encode(self._input, process))
            except BaseException:
                close_pipes(process)
                raise
            # Pipes close after the tree has ended: on Windows its threads need that.
            stack.callback(pump.close)
            stack.callback(self._end_tree, process)
            reason = self._supervise(process, pump, ctrl_c)
            wall_seconds = time.monotonic() - self._started
            oom = (job.oom_events or 0) > self._ooms_before
            with job._lock:
                killed = job._kills > self._kills_before
                oom_killed = job._tracker.oom_kills > self._oom_kills_before
                ended_for_it = reason or killed or oom_killed or job._closed
                leftovers = [] if ended_for_it else job._others()
                self._end_tree(process)
                self._measure()
            ctrl_c.allow(self._deliver, pump.drain())
        stop_if_exiting()

        if oom and (reason or process.returncode):
            reason = "oom"
        elif not reason:
            natural = system().exit_reason(process.returncode)
            reason = "killed" if killed and process.returncode else natural
        result = self._result(process, reason)
        result.wall_seconds = wall_seconds
        result.leftover_pids = [pid for pid in leftovers if pid != process.pid]
        if self._check:
            result.check_returncode()
        return result

    def _start(self, stack: contextlib.ExitStack) -> Popen[Any]:
        job = self._job
        with job._changing():
            if self._cancelled:
                raise InterruptedError("the run was cancelled before it began")
            if (others := job._others()) or job._before_close:
                holds = f"holds {', '.join(map(str, others))}" if others else "is running one"
                raise RuntimeError(
                    f"run() needs an empty job, and this one {holds}. Use popen() to add a "
                    "command to a job that is in use, or give each run a job of its own."
                )
            self._ooms_before = job._tracker.oom_events
            self._oom_kills_before = job._tracker.oom_kills
            self._kills_before = job._kills
            self._cpu_before = job.query_accounting().cpu_seconds
            job._before_close, self._is_current = self._end_early, True
            stack.callback(self._release_job)
            self._started = time.monotonic()
            process = job._spawn(self._args, self._options)
            stack.callback(self._end_tree, process)
        job._warn_of_escape(process)
        for name in ("stdout", "stderr"):
            if pipe := getattr(process, name):
                self._streams[name] = Stream(pipe, self._keep.get(name, 0))
        return process

    def _release_job(self) -> None:
        with self._job._lock:
            self._job._before_close, self._is_current = None, False

    def _supervise(self, process: Popen[Any], pump: Pump, ctrl_c: uninterrupted) -> str | None:
        """Pass output on until the command exits. Returns the time limit it met instead, if any."""

        def is_running() -> bool:
            return process.poll() is None

        end = self._started + self._timeout
        deadlines = Deadlines(end, self._cpu_timeout, lambda: self._measure_cpu() or 0, is_running)
        longest = WAIT_SLICE if is_main_thread() else float("inf")
        with contextlib.ExitStack() as stack:
            if self.on_output and deadlines.any_is_set:  # It can take as long as it likes.
                stack.enter_context(deadlines.kept_by_a_thread(self._strike))
            while is_running() and (pause := deadlines.pause()):
                ctrl_c.allow(self._deliver, pump.wait(min(pause, longest)))
        return deadlines.met

    def _strike(self) -> None:
        with self._job._lock, contextlib.suppress(OSError):  # The run's own kill will report it.
            if not self._job._closed:
                self._job._group.kill(KILL_SECONDS)

    def _deliver(self, chunks: Iterator[Chunk]) -> None:
        for name, chunk in chunks:
            stream = self._streams[name]
            stream.keep(chunk)
            if not (self.on_output and (piece := stream.decode(chunk))):
                continue
            if isinstance(answer := self.on_output(name, piece), CoroutineType):
                answer.close()
                raise TypeError("run() cannot await an async on_output. Use run_async().")

    def _end_early(self) -> None:
        """The job is being closed under us, and its figures would go with it."""
        with contextlib.suppress(OSError):
            self._job._kills += 1
            self._job._group.kill(KILL_SECONDS)
        self._measure()

    def _end_tree(self, process: Popen[Any]) -> None:
        job = self._job
        with job._lock:
            if self._has_ended:
                return
            try:
                if not job._closed:
                    job._raise_for(job._group.kill(KILL_SECONDS))
            finally:
                process.kill()  # In case someone has moved it out of the job.
            process.wait()
            self._has_ended = True

    def _measure_cpu(self) -> float | None:
        with contextlib.suppress(ValueError, OSError):  # Closed, or removed from outside.
            self._cpu_used = self._job.query_accounting().cpu_seconds - self._cpu_before
        return self._cpu_used

    def _measure(self) -> None:
        self._measure_cpu()
        with contextlib.suppress(ValueError, OSError):
            self._memory = self._job.query_memory()

    def _result(self, process: Popen[Any], reason: str) -> RunResult:
        complete = reason == "exited"
        for name, stream in self._streams.items():
            if self.on_output and complete and (rest := stream.decode(b"", final=True)):
                self.on_output(name, rest)
        kept = {name: self._streams[name] for name in self._keep}
        output = {name: stream.value(complete=complete) for name, stream in kept.items()}
        result = RunResult(process.args, process.returncode, **output)
        result.reason = reason
        result.cpu_seconds = self._cpu_used
        result.peak_memory_bytes = self._memory.peak_bytes if self._memory else None
        result.truncated = any(stream.truncated for stream in kept.values())
        result.unenforced = self._job.unenforced
        result._timeout = self._timeout
        if reason == "oom":
            result._explanation = explain_oom(self._memory.limit_bytes if self._memory else None)
        elif reason == "cpu_timeout":
            result._explanation = f"used up its {self._cpu_timeout:g} seconds of CPU time."
        return result


def explain_oom(limit: int | None) -> str:
    size = "" if limit is None else f" of {format_bytes(limit)}"
    return f"exceeded the job's memory limit{size}. {system().MEMORY_MEASURE}"


def _check_input(data: object, options: dict[str, Any]) -> None:
    is_text = any(options.get(key) for key in ("text", "universal_newlines", "encoding", "errors"))
    if is_text and not isinstance(data, str):
        raise TypeError(f"input must be a str in text mode, not {type(data).__name__}")
    if not is_text:
        try:
            memoryview(data)  # type: ignore[arg-type]
        except TypeError:
            hint = " To send a str, pass text=True." if isinstance(data, str) else ""
            raise TypeError(f"input must be bytes, not {type(data).__name__}.{hint}") from None


def _encode(data: str | bytes | None, process: Popen[Any]) -> bytes:
    pipe = process.stdin
    if isinstance(data, str) and isinstance(pipe, io.TextIOWrapper):
        return data.replace("\n", os.linesep).encode(pipe.encoding, pipe.errors or "strict")
    return b"" if data is None else bytes(memoryview(data))  # type: ignore[arg-type]
