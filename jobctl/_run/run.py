"""One run of one command in a job, from the start to the result.

A run is one step. Its caller only waits, and calls ``on_output``.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable
from subprocess import PIPE, Popen
from types import CoroutineType
from typing import Any

from .._core import arguments
from .._core.options import Command
from .._core.run_slot import Outcome, RunSlot, explain_oom, verdict
from .._core.state import JobState, survivors_error
from .._kernel import system
from .._kernel.protocol import Chunk, Pump
from .._runtime.reporting import stop_if_exiting, warn_unenforced
from .._runtime.steps import this_step
from .._values.result import RunResult
from .output import Stream, codec_of, encode_input

_CPU_RESOLUTION = 0.01


class Deadlines:
    def __init__(self, timeout: float, cpu_timeout: float, cpu_used: Callable[[], float]) -> None:
        self.end = time.monotonic() + timeout
        self._cpu_timeout, self._cpu_used = cpu_timeout, cpu_used
        self._next_cpu_check = 0 if cpu_timeout < math.inf else math.inf

    def met(self) -> str | None:
        """The limit that has run out, if one has."""
        now = time.monotonic()
        if now >= self._next_cpu_check:
            # Neither kernel can limit a tree's user and system time together. So check again at
            # the first moment by which the rest could have been spent.
            if (left := self._cpu_timeout - self._cpu_used()) <= 0:
                return "cpu_timeout"
            self._next_cpu_check = now + max(left / system.processor_count(), _CPU_RESOLUTION)
        return "timeout" if now >= self.end else None

    def pause(self) -> float:
        """How long until it is worth asking again."""
        return max(min(self.end, self._next_cpu_check) - time.monotonic(), 0)


class Linger:
    """How long members may outlast the command. One that is at work on its output gets longer."""

    def __init__(self, seconds: float, cpu_used: Callable[[], float]) -> None:
        self._seconds, self._cpu_used = seconds, cpu_used
        self._began = self._last_work = time.monotonic()
        self._cpu: float | None = None

    def note_work(self) -> None:
        self._last_work = time.monotonic()

    def goes_on(self, holds_output: bool) -> bool:
        if holds_output:
            cpu = self._cpu_used()
            if self._cpu is None or cpu - self._cpu >= _LEAST_WORK_SECONDS:
                self._cpu = cpu
                self.note_work()
        latest = self._began + max(self._seconds, _MOST_WORK_SECONDS)
        return time.monotonic() < min(self._last_work + self._seconds, latest)


_LEFTOVER_SECONDS = 0.5  # For members that leave by themselves once the command has.
_MOST_WORK_SECONDS = 10
_LEAST_WORK_SECONDS = 0.004  # Of CPU: more than an idle daemon's timers, less than any cap gives.
_MOST_LAST_READS = 32
_UNATTENDED_SECONDS = 0.005
_LONGEST_PAUSE = 1  # For when nothing wakes the run: the host has closed its descriptors, say.


class Run:
    def __init__(
        self,
        args: Command,
        *,
        input: object = None,
        capture_output: bool = False,
        timeout: float | None = None,
        check: bool = False,
        cpu_timeout: float | None = None,
        max_output: int | None = None,
        on_output: Callable[[str, Any], object] | None = None,
        **options: Any,
    ) -> None:
        self._args, self._check = args, check
        self._timeout = arguments.seconds("timeout", timeout)
        self._cpu_timeout = arguments.seconds("cpu_timeout", cpu_timeout)
        if on_output is not None and not callable(on_output):
            raise TypeError(f"on_output must be callable, not {on_output!r}")
        self._on_output = on_output
        codec, self._input = codec_of(options), b""
        if input is not None:
            if options.get("stdin") is not None:
                raise ValueError("stdin and input arguments may not both be used.")
            self._input, options["stdin"] = encode_input(input, codec), PIPE
        most = float("inf")
        if max_output is not None:
            most = arguments.whole_number("max_output", max_output, 0)
        self._streams: dict[str, Stream] = {}
        self._kept: dict[str, Stream] = {}
        for name in ("stdout", "stderr"):
            if capture_output and options.get(name) is not None:
                raise ValueError("stdout and stderr arguments may not be used with capture_output.")
            if options.get(name) is None and (capture_output or max_output is not None):
                options[name] = PIPE
            if options.get(name) == PIPE:
                self._streams[name] = self._kept[name] = Stream(codec, most)
            elif options.get(name) is None and on_output:
                self._streams[name], options[name] = Stream(codec, 0), PIPE  # Only passed on.
        self._options = options
        self._unenforced: set[str] = set()
        self._interruptions = 0
        self._linger: Linger | None = None
        self._lost_a_writer = False
        self._undelivered: deque[Callable[[], object]] = deque()

    def execute(self, job: JobState, read_cpu: Callable[[], float]) -> RunResult:
        """Call in a step."""
        self._job, self._slot, self._step = job, RunSlot(read_cpu), this_step()
        self._step.on_abandon = self._interrupt
        if self._cpu_timeout < math.inf and not job.can_time_cpu:
            self._cpu_timeout, self._unenforced = math.inf, {"cpu_timeout"}
            warn_unenforced("cpu_timeout is not enforced: here CPU time is known only afterwards.")
        # Pipes close after the tree has ended: on Windows its threads need that.
        with contextlib.closing(system.pump(self._options, self._input)) as pump:
            started = time.monotonic()
            process, warnings = self._start(pump.options)
            try:
                pump.attach(process)
                for message in warnings:
                    warn_unenforced(message)
                wall_seconds = self._supervise(process, pump) - started
            finally:
                try:
                    outcome = job.end_run(self._slot)
                finally:
                    process.kill()  # In case someone has moved it out of the job.
                if process.pid not in outcome.survivors:
                    process.wait()
            self._receive(pump.drain())
        stop_if_exiting()
        return self._conclude(process, outcome, wall_seconds)

    def _start(self, options: dict[str, Any]) -> tuple[Popen[Any], list[str]]:
        job, slot = self._job, self._slot

        def may_go_on() -> bool:
            if cause := self._cause_to_stop():
                job.stop_run(slot, cause, at_once=True)  # It has not run, so needs no grace.
            return not cause

        slot.is_stopping |= self._step.abandoned
        try:
            job.begin_run(slot)
            self._deadlines = Deadlines(
                self._timeout, self._cpu_timeout, lambda: slot.cpu_seconds() or 0
            )
            started = job.spawn(self._args, options, may_go_on)
        except BaseException:
            job.free_slot(slot)
            raise
        if slot.causes:  # It was stopped while it was starting, perhaps before it had joined.
            job.stop_run(slot, slot.causes[0], at_once=True)
        return started

    def _cause_to_stop(self) -> str | None:
        return "killed" if self._step.abandoned else self._deadlines.met()

    def _interrupt(self) -> None:
        """From another step. A second Ctrl+C cuts the grace short."""
        self._interruptions += 1
        self._job.stop_run(self._slot, "killed", at_once=self._interruptions > 1)

    def _supervise(self, process: Popen[Any], pump: Pump) -> float:
        """Pass output on until it is time to kill what is left. Returns when the command ended."""
        job, slot = self._job, self._slot
        if process.poll() is None:  # Many commands are over before a thread could be of use.
            self._relay(pump, min(self._deadlines.pause(), _UNATTENDED_SECONDS))
        while process.poll() is None and not slot.is_stopping:
            with contextlib.suppress(OSError, RuntimeError):  # No descriptor or thread, for now.
                job.stay_informed()
            if cause := self._cause_to_stop():
                job.stop_run(slot, cause)
            else:
                pause = min(self._deadlines.pause(), job.follow_peak(slot), _LONGEST_PAUSE)
                self._relay(pump, pause)
        ended = time.monotonic()
        linger = self._linger = Linger(_LEFTOVER_SECONDS, lambda: slot.cpu_seconds() or 0)

        def may_linger() -> bool:
            if self._step.is_asking():  # A slow on_output is what keeps the writer waiting.
                linger.note_work()
            return not self._deadlines.met() and linger.goes_on(pump.is_awaiting_output())

        self._await_members(pump, may_linger)
        if not (slot.was_seen_empty or slot.causes):
            has_a_writer = self._has_a_writer(pump)
            self._lost_a_writer = job.dismiss_leftovers(slot) and has_a_writer
            self._await_members(pump, lambda: False)
        return time.monotonic() if slot.is_stopping else ended

    def _await_members(self, pump: Pump, may_linger: Callable[[], bool]) -> None:
        pause = 0.001
        while self._job.is_worth_waiting(self._slot, may_linger):
            self._relay(pump, min(pause, self._job.follow_peak(self._slot)))
            pause = min(2 * pause, 0.02)

    def _has_a_writer(self, pump: Pump) -> bool:
        """The end of a stream shows only once all that is before it has been read."""
        for _ in range(_MOST_LAST_READS):
            if pump.is_awaiting_output():
                self._receive(pump.wait(0))
        return pump.is_awaiting_output()

    def _relay(self, pump: Pump, timeout: float) -> None:
        # A slow on_output slows the command, instead of filling our memory.
        if not self._deliver(timeout):
            self._receive(pump.wait(timeout))

    def _receive(self, chunks: list[Chunk]) -> None:
        for name, chunk in chunks:
            if self._linger:
                self._linger.note_work()
            self._streams[name].keep(chunk)
            self._pass_on(name, chunk)

    def _pass_on(self, name: str, chunk: bytes, *, final: bool = False) -> None:
        if self._on_output and (piece := self._streams[name].decode(chunk, final=final)):
            self._undelivered.append(functools.partial(self._on_output, name, piece))

    def _deliver(self, timeout: float) -> bool:
        """Take ``on_output`` a step further. False if it has had all that there is."""
        if self._step.is_asking():
            self._step.wait_for_answer(timeout)
        elif self._undelivered and not self._step.abandoned:
            self._step.ask(self._undelivered.popleft())
        else:
            return False
        return True

    def _conclude(self, process: Popen[Any], outcome: Outcome, wall_seconds: float) -> RunResult:
        returncode = system.KILLED if process.returncode is None else process.returncode
        reason = verdict(outcome, returncode, system.exit_reason)
        complete = reason == "exited" and not self._lost_a_writer
        for name in self._streams if complete else ():
            self._pass_on(name, b"", final=True)
        while self._deliver(_LONGEST_PAUSE):
            pass
        output = {name: stream.value(complete=complete) for name, stream in self._kept.items()}
        result = RunResult(
            process.args,
            returncode,
            output.get("stdout"),
            output.get("stderr"),
            reason=reason,
            wall_seconds=wall_seconds,
            cpu_seconds=outcome.cpu_seconds,
            peak_memory_bytes=outcome.peak_bytes,
            leftover_pids=[pid for pid in outcome.leftover_pids if pid != process.pid],
            truncated=self._lost_a_writer or any(each.truncated for each in self._kept.values()),
            unenforced=outcome.unenforced | self._unenforced,
            oom_events=outcome.oom_events,
        )
        result._timeout = self._timeout
        if reason == "oom" and outcome.enclosing_limit and not outcome.oom_events:
            result._explanation = explain_oom(outcome.enclosing_limit, is_enclosing=True)
        elif reason == "oom":
            result._explanation = explain_oom(outcome.memory_limit)
        elif reason == "cpu_timeout":
            result._explanation = f"used up its {self._cpu_timeout:g} seconds of CPU time."
        if outcome.survivors:
            error = survivors_error(outcome.survivors)
            vars(error)["result"] = result
            raise error
        # When a command has been cut short, how it ended matters more than what it left unsaid.
        for stream in self._streams.values():
            if complete and stream.error:
                vars(stream.error)["result"] = result
                raise stream.error
        if self._check:
            result.check_returncode()
        return result


def without_awaiting(on_output: Any) -> Any:
    """``on_output``, for a caller that is not a coroutine."""

    def call(name: str, piece: object) -> None:
        if isinstance(answer := on_output(name, piece), CoroutineType):
            answer.close()
            raise TypeError("run() cannot await an async on_output. Use run_async().")

    return call if callable(on_output) else on_output
