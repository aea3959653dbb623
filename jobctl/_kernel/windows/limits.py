"""A job's limits: compute the whole wanted state, write it, read it back."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t

assert sys.platform == "win32"

from ..._values.errors import UnsupportedError
from ..common import format_bytes, memory_is_held, unsupported
from . import constants as c
from . import kernel32, processes, rates, system, usage
from . import structs as s
from .quirks import launchers
from .shared_state import Notes

_PAGE = 4096
_CAP = c.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | c.JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP
_WEIGHT = c.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | c.JOB_OBJECT_CPU_RATE_CONTROL_WEIGHT_BASED
_DROPPED = "Windows accepted the setting but did not keep it. It needs Windows 10 or later."

_Extended = s.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
_Rate = s.JOBOBJECT_CPU_RATE_CONTROL_INFORMATION


class Controls:
    def __init__(self, job: int, notes: Notes, parent: Controls | None, *, is_new: bool) -> None:
        self._job, self._notes, self._parent = job, notes, parent
        self.owns = False
        self.parent_is_fixed = not is_new  # Its first member fixes which job it nests in.
        self._may_lie_past_launcher = False
        if parent:
            self._guessed_parent_nanocores = parent._allowance()
            notes.is_nested = True
        elif processes.is_in_job(kernel32.CURRENT_PROCESS, job):
            self._guessed_parent_nanocores = (
                system.machine_cpu()
            )  # The job around it cannot be seen from here.
        else:
            if notes.is_shared and not notes.parent_nanocores:  # Other handles rely on the note.
                launchers.look_past()
            self._may_lie_past_launcher = is_new and launchers.is_innermost()
            self._guessed_parent_nanocores = system.enclosing_cpu()
        if is_new:
            notes.parent_nanocores = self._guessed_parent_nanocores

    @property
    def _parent_nanocores(self) -> int:
        """The nanocores that the job's rate is a share of."""
        return self._notes.parent_nanocores or self._guessed_parent_nanocores

    def _allowance(self) -> int:
        self.follow_parent()
        return rates.allowance(system.capped_rate(self._job), self._parent_nanocores)

    def follow_parent(self) -> None:
        """Rescale the rate to the same number of cores, since a cap around it may have changed."""
        if self._parent:
            self._rescale(self._parent._allowance())

    def prepare_for(self, process: int) -> None:
        """The first process decides this job's parent. Rescale the rate to the same cores."""
        if self._parent:
            self.follow_parent()
        elif not self.parent_is_fixed:
            # Windows does not say which job a process is in, so any is taken for ours.
            is_in_a_job = processes.is_in_job(process, None)
            self._may_lie_past_launcher &= is_in_a_job
            self._rescale(system.enclosing_cpu() if is_in_a_job else system.machine_cpu())

    def _look_past_launcher(self) -> None:
        """This can take a process, so it is put off until a cap needs it."""
        if self._parent:
            self._parent._look_past_launcher()
        elif self._may_lie_past_launcher and launchers.is_innermost():
            launchers.look_past()
            self._rescale(system.enclosing_cpu())

    def check_parent_is_reachable(self) -> None:
        """A first member that skipped the parent would take the job out of it for good."""
        if self._parent or not self._notes.is_nested:
            return
        accounting = kernel32.query(self._job, s.JOBOBJECT_BASIC_ACCOUNTING_INFORMATION)
        if not accounting.TotalProcesses:
            raise unsupported(
                "add a process",
                "Windows nests a job in its parent when it gets its first member. "
                "Start that one through the Job that made it.",
            )

    def _rescale(self, whole: int) -> None:
        if whole != self._parent_nanocores:
            if rate := system.capped_rate(self._job):
                rate = rates.rescaled(
                    rate, self._notes.wanted_nanocores, self._parent_nanocores, whole
                )
                self._set_rate("cap CPU", _CAP, rate)
            self._notes.parent_nanocores = whole

    def cpu(self) -> int | None:
        rate = system.capped_rate(self._job)
        return None if rate is None else rates.nanocores(rate, self._parent_nanocores)

    def set_cpu(self, nanocores: int | None) -> None:
        if nanocores is not None:
            self._look_past_launcher()
        self.follow_parent()
        if nanocores is not None:
            self._set_rate("cap CPU", _CAP, rates.cpu_rate(nanocores, self._parent_nanocores))
        elif system.capped_rate(self._job) is not None:  # Clearing what was never set is an error.
            self._set_rate("lift the CPU cap", 0, 0)
        self._notes.wanted_nanocores = nanocores or 0

    def enclosing_limits(self) -> tuple[int | None, int | None]:
        if self._parent is None:
            return None, None
        cpu, memory = self._parent.enclosing_limits()
        return _least(cpu, self._parent.cpu()), _least(memory, self._parent.memory())

    def set_cpu_weight(self, nanocores: int) -> None:
        if system.capped_rate(self._job) is not None:
            raise unsupported("weigh CPU", "Windows gives a job a cap or a weight, not both.")
        self._set_rate("weigh CPU", _WEIGHT, rates.cpu_weight(nanocores))

    def _set_rate(self, action: str, flags: int, value: int) -> None:
        before = kernel32.query_if_known(self._job, _Rate)
        if before is None:
            raise unsupported(
                action, "this system has no CPU rate control. It needs Windows 10 or later."
            )
        try:
            kernel32.write(self._job, _Rate(flags, value))
        except OSError as error:
            if error.winerror != c.ERROR_NOT_SUPPORTED:
                raise
            raise UnsupportedError(
                None,
                f"cannot {action}: Windows refused rate control (error {error.winerror}). "
                "Fair Share CPU Scheduling is probably on. Turn it off in Group Policy.",
                None,
                error.winerror,
            ) from error
        after = None
        try:
            after = kernel32.query(self._job, _Rate)
            if after.ControlFlags != flags or (flags and after.CpuRate != value):
                raise unsupported(action, _DROPPED)
        except OSError:
            if after is None or bytes(after) != bytes(before):
                kernel32.write(self._job, before)
            raise

    def memory(self) -> int | None:
        return _memory(kernel32.query(self._job, _Extended))

    def set_memory(self, size: int | None) -> None:
        before = kernel32.query(self._job, _Extended)
        if size is not None:
            size -= size % _PAGE
            # Windows would accept it and fail the next allocation, which ends the tree.
            lowering = size < (_memory(before) or size + 1)
            if lowering and size < (usage.commit(self._job) or 0):
                raise memory_is_held(size)
        wanted = _with_flag(before, c.JOB_OBJECT_LIMIT_JOB_MEMORY, size is not None)
        wanted.JobMemoryLimit = size or 0
        peak = self.possible_peak(before.PeakJobMemoryUsed)
        self._replace("cap memory", before, wanted)
        self._notes.earlier_peak_bytes = peak
        self._notes.earlier_raw_peak_bytes = before.PeakJobMemoryUsed

    def possible_peak(self, raw_bytes: int) -> int:
        """Windows may count a refused commit in its peak, so cut that to the limit at the time."""
        earlier = self._notes.earlier_peak_bytes
        if raw_bytes == self._notes.earlier_raw_peak_bytes:
            return earlier
        return max(earlier, _least(raw_bytes, self.memory(), self.enclosing_limits()[1]) or 0)

    def check_memory_fits(self, pid: int, process: int) -> None:
        """Windows may charge all that a process holds when it joins, which would end the tree."""
        if (limit := self.memory()) is None:
            return
        held = usage.commit_of(process) or 0
        if held + (usage.commit(self._job) or 0) > limit:
            raise OSError(
                errno.EBUSY,
                f"cannot assign process {pid}: it holds {format_bytes(held)}, and the job's "
                f"memory limit of {format_bytes(limit)} has no room for that",
            )

    def watch_memory(self, size: int) -> bool:
        return False

    def max_pids(self) -> int | None:
        return _max_pids(kernel32.query(self._job, _Extended))

    def set_max_pids(self, count: int | None) -> None:
        before = kernel32.query(self._job, _Extended)
        wanted = _with_flag(before, c.JOB_OBJECT_LIMIT_ACTIVE_PROCESS, count is not None)
        wanted.BasicLimitInformation.ActiveProcessLimit = count or 0
        self._replace("cap processes", before, wanted)

    def affinity(self) -> frozenset[int] | None:
        return processors_in(_mask(kernel32.query(self._job, _Extended))) or None

    def usable_processors(self) -> frozenset[int]:
        if self._parent:
            return self._parent.affinity() or self._parent.usable_processors()
        return callers_processors(self._job)

    def set_affinity(self, processors: frozenset[int] | None) -> None:
        if processors and self._parent:  # Windows does not document a mask that only overlaps.
            usable = self.usable_processors()
            processors = processors & usable or usable
        before = kernel32.query(self._job, _Extended)
        wanted = _with_flag(before, c.JOB_OBJECT_LIMIT_AFFINITY, bool(processors))
        wanted.BasicLimitInformation.Affinity = mask_of(processors) if processors else 0
        self._replace("set affinity", before, wanted)
        if _mask(before) and not processors and kernel32.GetActiveProcessorGroupCount() == 1:
            mask = mask_of(self.usable_processors())
            give_members(self._job, kernel32.SetProcessAffinityMask, mask)

    def priority(self) -> str | None:
        names = {number: name for name, number in PRIORITY_CLASSES.items()}
        return names.get(_priority_class(kernel32.query(self._job, _Extended)))

    def set_priority(self, priority: str | None) -> None:
        before = kernel32.query(self._job, _Extended)
        wanted = _with_flag(before, c.JOB_OBJECT_LIMIT_PRIORITY_CLASS, priority is not None)
        number = PRIORITY_CLASSES[priority] if priority else 0
        wanted.BasicLimitInformation.PriorityClass = number
        try:
            self._replace("set priority", before, wanted)
        except OSError as error:
            if error.winerror != c.ERROR_PRIVILEGE_NOT_HELD:
                raise
            raise UnsupportedError(
                None,
                f"cannot set priority: Windows refused it (error {error.winerror}). It wants "
                'the "Increase scheduling priority" privilege to be enabled.',
                None,
                error.winerror,
            ) from error
        if _priority_class(before) and priority is None:
            number = inherited_priority_class(self._job)
            give_members(self._job, kernel32.SetPriorityClass, number)

    def allow_breakaway(self) -> None:
        before = kernel32.query(self._job, _Extended)
        wanted = _with_flag(before, c.JOB_OBJECT_LIMIT_BREAKAWAY_OK, True)
        self._replace("allow breakaway", before, wanted)

    def set_soft_memory(self, size: int) -> None:
        size = max(size - size % _PAGE, _PAGE)
        info = kernel32.query_if_known(self._job, s.JOBOBJECT_NOTIFICATION_LIMIT_INFORMATION)
        if info is not None:
            info.LimitFlags |= c.JOB_OBJECT_LIMIT_JOB_MEMORY
            info.JobMemoryLimit = size
            kernel32.write(self._job, info)
        if usage.soft_limit(self._job) != size:
            raise unsupported("set a soft memory limit", _DROPPED)

    def set_oom_kill(self, whole_tree: bool) -> None:
        """Windows kills nothing at the limit: the owner does, when the port tells it."""

    def ends_with_last_handle(self) -> bool:
        flags = kernel32.query(self._job, _Extended).BasicLimitInformation.LimitFlags
        return self.owns or bool(flags & c.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)

    def set_ownership(self, owns: bool) -> None:
        # A crash dialog would keep an unattended tree alive for ever.
        flags = c.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | c.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
        self._write(_with_flag(kernel32.query(self._job, _Extended), flags, owns), owns)
        self.owns = owns

    def _replace(self, action: str, before: _Extended, wanted: _Extended) -> None:
        self._write(wanted, self.owns)
        try:
            after = kernel32.query(self._job, _Extended)
            if _settings(after) != _settings(wanted):
                raise unsupported(action, _DROPPED)
        except OSError:
            self._write(before, self.owns)
            raise

    def _write(self, info: _Extended, owns: bool) -> None:
        basic = info.BasicLimitInformation
        if owns:  # Each write replaces every flag, and this one must never be lost.
            basic.LimitFlags |= c.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        if basic.LimitFlags & c.JOB_OBJECT_LIMIT_JOB_TIME:  # Writing it back would renew it.
            basic.LimitFlags &= ~c.JOB_OBJECT_LIMIT_JOB_TIME
            basic.LimitFlags |= c.JOB_OBJECT_LIMIT_PRESERVE_JOB_TIME
        try:
            kernel32.write(self._job, info)
        except OSError as error:
            has_mask = basic.LimitFlags & c.JOB_OBJECT_LIMIT_AFFINITY
            is_invalid = error.winerror == c.ERROR_INVALID_PARAMETER
            if not (has_mask and is_invalid and self._write_with_group_affinity(info)):
                raise

    def _write_with_group_affinity(self, info: _Extended) -> bool:
        """Once another program has set affinity by group, Windows may refuse the plain flag."""
        now = kernel32.query(self._job, _Extended)
        if not now.BasicLimitInformation.LimitFlags & c.JOB_OBJECT_LIMIT_AFFINITY:
            return False
        is_same = _mask(info) == _mask(now)
        groups = kernel32.group_affinity(self._job) if is_same else [s.GROUP_AFFINITY(_mask(info))]
        kernel32.write(self._job, _with_flag(info, c.JOB_OBJECT_LIMIT_AFFINITY, False))
        kernel32.write_group_affinity(self._job, groups)  # The first write may have lifted it.
        return True


def _with_flag(info: _Extended, flag: int, on: bool) -> _Extended:
    copy = _Extended.from_buffer_copy(info)
    basic = copy.BasicLimitInformation
    basic.LimitFlags = basic.LimitFlags | flag if on else basic.LimitFlags & ~flag
    return copy


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def _settings(info: _Extended) -> tuple[int | None, ...]:
    """All that must read back."""
    breakaway = info.BasicLimitInformation.LimitFlags & c.JOB_OBJECT_LIMIT_BREAKAWAY_OK
    return _memory(info), _max_pids(info), _mask(info), _priority_class(info), breakaway


def _mask(info: _Extended) -> int:
    basic = info.BasicLimitInformation
    return int(basic.Affinity) if basic.LimitFlags & c.JOB_OBJECT_LIMIT_AFFINITY else 0


def _priority_class(info: _Extended) -> int:
    basic = info.BasicLimitInformation
    return int(basic.PriorityClass) if basic.LimitFlags & c.JOB_OBJECT_LIMIT_PRIORITY_CLASS else 0


def _memory(info: _Extended) -> int | None:
    is_set = info.BasicLimitInformation.LimitFlags & c.JOB_OBJECT_LIMIT_JOB_MEMORY
    return int(info.JobMemoryLimit) if is_set else None


def _max_pids(info: _Extended) -> int | None:
    basic = info.BasicLimitInformation
    is_set = basic.LimitFlags & c.JOB_OBJECT_LIMIT_ACTIVE_PROCESS
    return int(basic.ActiveProcessLimit) if is_set else None


PRIORITY_CLASSES = {
    "idle": c.IDLE_PRIORITY_CLASS,
    "low": c.BELOW_NORMAL_PRIORITY_CLASS,
    "normal": c.NORMAL_PRIORITY_CLASS,
}


def processors_in(mask: int) -> frozenset[int]:
    return frozenset(number for number in range(mask.bit_length()) if mask >> number & 1)


def mask_of(processors: frozenset[int]) -> int:
    if kernel32.GetActiveProcessorGroupCount() > 1:
        raise unsupported(
            "set affinity",
            "this machine has several processor groups, as any with more than 64 processors "
            "does, and a job's mask covers only one. Use a CPU cap instead.",
        )
    return sum(1 << number for number in processors)


def callers_processors(job: int) -> frozenset[int]:
    if kernel32.GetActiveProcessorGroupCount() > 1:
        return frozenset(range(kernel32.GetActiveProcessorCount(c.ALL_PROCESSOR_GROUPS)))
    allowed, present = c_size_t(), c_size_t()
    kernel32.GetProcessAffinityMask(kernel32.CURRENT_PROCESS, byref(allowed), byref(present))
    # A member's own mask is the job's, which it must be able to widen again.
    is_inside = processes.is_in_job(kernel32.CURRENT_PROCESS, job)
    return processors_in(present.value if is_inside else allowed.value)


def inherited_priority_class(job: int) -> int:
    """What a child of the caller would start with. Only the two low classes are passed on."""
    own = int(kernel32.GetPriorityClass(kernel32.CURRENT_PROCESS))
    is_low = own in (c.IDLE_PRIORITY_CLASS, c.BELOW_NORMAL_PRIORITY_CLASS)
    is_inside = processes.is_in_job(kernel32.CURRENT_PROCESS, job)
    return own if is_low and not is_inside else c.NORMAL_PRIORITY_CLASS


def give_members(job: int, setter: Callable[[int, int], object], value: int) -> None:
    """Windows does not promise that members lose a mask or a class when their job does."""
    for _, process in processes.members(job, kernel32.pids(job), c.PROCESS_SET_INFORMATION):
        if process is not None:
            with contextlib.suppress(OSError):  # It is exiting, or another job still binds it.
                setter(process, value)
