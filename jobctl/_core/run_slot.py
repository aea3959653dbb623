"""What a job notes about its one run, and the verdict that follows from that."""

import contextlib
from collections.abc import Callable

from .._kernel import system
from .._kernel.common import format_bytes
from .._kernel.protocol import Group
from .._values.records import Record
from .._values.result import Reason
from .graceful_stop import Grace
from .peak import RunPeak

_TIME_LIMITS: dict[str, Reason] = {"timeout": "timeout", "cpu_timeout": "cpu_timeout"}


class Outcome(Record):
    """What a finished run's job saw."""

    causes: tuple[str, ...] = ()  # Why jobctl ended the tree, each time that it did.
    oom_events: int | None = 0
    enclosing_limit: int | None = None  # An enclosing job's memory limit, if the tree met that.
    oom_is_fatal: bool = False
    leftover_pids: tuple[int, ...] = ()
    survivors: tuple[int, ...] = ()
    cpu_seconds: float | None = None
    peak_bytes: int | None = None
    memory_limit: int | None = None  # Read only if the tree met it.
    unenforced: frozenset[str] = frozenset()


class RunSlot:
    """A job has room for one run at a time. ``JobState`` fills this in, under its lock."""

    def __init__(self, read_cpu: Callable[[], float]) -> None:
        self.causes: list[str] = []
        self.is_stopping = self.was_seen_empty = False
        self.grace: Grace | None = None
        self.enclosing_limit: int | None = None
        self.peak_bytes: int | None = None
        self.memory_limit: int | None = None
        self.survivors: list[int] = []
        self.leftovers: list[int] = []
        self.stops: list[int] = []  # The last that other handles noted, in each enclosing job.
        self.release: Callable[[], None] = lambda: None
        self._read_cpu = read_cpu
        self.cpu_used: float | None = None

    def begin(self, group: Group, oom_events: int, oom_is_fatal: bool, *, is_new: bool) -> None:
        """Note the figures that earlier runs have left."""
        self.ooms_before, self.oom_is_fatal = oom_events, oom_is_fatal
        self._cpu_before = 0.0 if is_new else self._read_cpu()
        self._enclosing_ooms_before = group.enclosing_ooms()[0]
        self.peak = RunPeak(group, is_new=is_new)

    def cpu_seconds(self) -> float | None:
        with contextlib.suppress(ValueError, OSError):  # Closed, or removed from outside.
            self.cpu_used = self._read_cpu() - self._cpu_before
        return self.cpu_used

    def measure(self, group: Group, oom_events: int) -> None:
        self.cpu_seconds()
        with contextlib.suppress(OSError):  # Nothing that only informs may cost the result.
            if oom_events > self.ooms_before:
                self.memory_limit = group.controls.memory()
            count, limit = group.enclosing_ooms()
            if count > self._enclosing_ooms_before:
                self.enclosing_limit = limit
            self.peak_bytes = self.peak.total(self.memory_limit)


def verdict(outcome: Outcome, returncode: int, exit_reason: Callable[[int], Reason]) -> Reason:
    """A result's ``reason``. ``exit_reason`` says what an exit code means on this kernel."""
    time_limit = _TIME_LIMITS.get(outcome.causes[0]) if outcome.causes else None
    is_fatal = "oom" in outcome.causes or (outcome.oom_is_fatal and outcome.oom_events)
    met_a_limit = outcome.oom_events or outcome.enclosing_limit
    if is_fatal or (met_a_limit and (time_limit or returncode)):
        return "oom"
    if time_limit:
        return time_limit
    if "killed" in outcome.causes:
        return "killed"
    return exit_reason(returncode)


def explain_oom(limit: int | None, *, is_enclosing: bool = False) -> str:
    size = "" if limit is None else f" of {format_bytes(limit)}"
    whose = "an enclosing job's" if is_enclosing else "the job's"
    return f"exceeded {whose} memory limit{size}. {system.MEMORY_MEASURE}"
