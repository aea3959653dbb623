"""Why a run ended. Nothing here touches a job."""

from __future__ import annotations

from collections.abc import Callable

from .._kernel import system
from .._kernel.common import format_bytes
from .._values.records import MemoryUsage, Record
from .._values.result import Reason

_TIME_LIMITS: dict[str, Reason] = {"timeout": "timeout", "cpu_timeout": "cpu_timeout"}


class Outcome(Record):
    """What a finished run's job saw."""

    returncode: int
    causes: tuple[str, ...] = ()  # Why jobctl ended the tree, each time that it did.
    oom_events: int | None = 0
    enclosing_limit: int | None = None  # An enclosing job's memory limit, if the tree met that.
    oom_is_fatal: bool = False
    leftover_pids: list[int]
    cpu_seconds: float | None = None
    memory: MemoryUsage | None = None
    unenforced: frozenset[str] = frozenset()


def verdict(outcome: Outcome, exit_reason: Callable[[int], Reason]) -> Reason:
    """A result's ``reason``. ``exit_reason`` says what an exit code means on this kernel."""
    time_limit = _TIME_LIMITS.get(outcome.causes[0]) if outcome.causes else None
    is_fatal = "oom" in outcome.causes or (outcome.oom_is_fatal and outcome.oom_events)
    met_a_limit = outcome.oom_events or outcome.enclosing_limit
    if is_fatal or (met_a_limit and (time_limit or outcome.returncode)):
        return "oom"
    if time_limit:
        return time_limit
    if "killed" in outcome.causes and outcome.returncode:
        return "killed"
    return exit_reason(outcome.returncode)


def explain_oom(limit: int | None, *, is_enclosing: bool = False) -> str:
    size = "" if limit is None else f" of {format_bytes(limit)}"
    whose = "an enclosing job's" if is_enclosing else "the job's"
    return f"exceeded {whose} memory limit{size}. {system.MEMORY_MEASURE}"
