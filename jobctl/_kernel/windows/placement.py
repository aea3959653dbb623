"""Affinity masks and priority classes, and handing them back to members when a limit is lifted."""

from __future__ import annotations

import contextlib
import sys
from ctypes import byref, c_size_t

assert sys.platform == "win32"

from collections.abc import Callable

from ..common import unsupported
from . import _constants as c
from . import api, information, processes

PRIORITY_CLASSES = {
    "idle": c.IDLE_PRIORITY_CLASS,
    "low": c.BELOW_NORMAL_PRIORITY_CLASS,
    "normal": c.NORMAL_PRIORITY_CLASS,
}


def processors_in(mask: int) -> frozenset[int]:
    return frozenset(number for number in range(mask.bit_length()) if mask >> number & 1)


def mask_of(processors: frozenset[int]) -> int:
    if api.GetActiveProcessorGroupCount() > 1:
        raise unsupported(
            "set affinity",
            "this machine has several processor groups, as any with more than 64 processors "
            "does, and a job's mask covers only one. Use a CPU cap instead.",
        )
    return sum(1 << number for number in processors)


def callers_processors(job: int) -> frozenset[int]:
    if api.GetActiveProcessorGroupCount() > 1:
        return frozenset(range(api.GetActiveProcessorCount(c.ALL_PROCESSOR_GROUPS)))
    allowed, present = c_size_t(), c_size_t()
    api.GetProcessAffinityMask(api.CURRENT_PROCESS, byref(allowed), byref(present))
    # A member's own mask is the job's, which it must be able to widen again.
    is_inside = processes.is_in_job(api.CURRENT_PROCESS, job)
    return processors_in(present.value if is_inside else allowed.value)


def inherited_priority_class(job: int) -> int:
    """What a child of the caller would start with. Only the two low classes are passed on."""
    own = int(api.GetPriorityClass(api.CURRENT_PROCESS))
    is_low = own in (c.IDLE_PRIORITY_CLASS, c.BELOW_NORMAL_PRIORITY_CLASS)
    is_inside = processes.is_in_job(api.CURRENT_PROCESS, job)
    return own if is_low and not is_inside else c.NORMAL_PRIORITY_CLASS


def give_members(job: int, setter: Callable[[int, int], object], value: int) -> None:
    """Windows does not promise that members lose a mask or a class when their job does."""
    for _, process in processes.members(job, information.pids(job), c.PROCESS_SET_INFORMATION):
        if process is not None:
            with contextlib.suppress(OSError):  # It is exiting, or another job still binds it.
                setter(process, value)
