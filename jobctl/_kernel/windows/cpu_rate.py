"""``set_cpu_rate``: a job's cap on CPU, or its weight.

Windows takes a rate, which is a share of the enclosing job's. So this keeps track of how many cores
a full rate is worth, and writes the rate again when that changes.
"""

from __future__ import annotations

import sys
from ctypes import byref, sizeof
from typing import Self

assert sys.platform == "win32"

from ..._values.errors import UnsupportedError
from ..common import Nested, unsupported
from . import constants as c
from . import kernel32, processes, rates, system
from . import structs as s
from .quirks import launchers
from .shared_state import Notes

_CAP = c.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | c.JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP
_WEIGHT = c.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | c.JOB_OBJECT_CPU_RATE_CONTROL_WEIGHT_BASED
DROPPED = "Windows accepted the setting but did not keep it. It needs Windows 10 or later."

_Rate = s.JOBOBJECT_CPU_RATE_CONTROL_INFORMATION


class CpuRate(Nested):
    def __init__(self, job: int, notes: Notes, parent: Self | None, *, is_new: bool) -> None:
        super().__init__(parent)
        self.handle, self._notes = job, notes
        self.parent_is_fixed = not is_new  # Its first member fixes which job it nests in.
        self._may_lie_past_launcher = False
        if parent:
            self._guessed_parent_nanocores = parent._allowance()
            notes.is_nested = True
        elif processes.is_in_job(kernel32.CURRENT_PROCESS, job):
            # The job around it cannot be seen from here.
            self._guessed_parent_nanocores = system.machine_cpu()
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
        return rates.allowance(system.capped_rate(self.handle), self._parent_nanocores)

    def follow_parent(self) -> None:
        """Rescale the rate to the same number of cores, since a cap around it may have changed."""
        if self.parent:
            self._rescale(self.parent._allowance())

    def prepare_for(self, process: int) -> None:
        """The first process decides this job's parent. Rescale the rate to the same cores."""
        if self.parent:
            self.follow_parent()
        elif not self.parent_is_fixed:
            # Windows does not say which job a process is in, so any is taken for ours.
            is_in_a_job = processes.is_in_job(process, None)
            self._may_lie_past_launcher &= is_in_a_job
            self._rescale(system.enclosing_cpu() if is_in_a_job else system.machine_cpu())

    def _look_past_launcher(self) -> None:
        """This can take a process, so it is put off until a cap needs it."""
        if self.parent:
            self.parent._look_past_launcher()
        elif self._may_lie_past_launcher and launchers.is_innermost():
            launchers.look_past()
            self._rescale(system.enclosing_cpu())

    def check_parent_is_reachable(self) -> None:
        """A first member that skipped the parent would take the job out of it for good."""
        if self.parent or not self._notes.is_nested:
            return
        accounting = kernel32.query(self.handle, s.JOBOBJECT_BASIC_ACCOUNTING_INFORMATION)
        if not accounting.TotalProcesses:
            raise unsupported(
                "add a process",
                "Windows nests a job in its parent when it gets its first member. "
                "Start that one through the Job that made it.",
            )

    def _rescale(self, whole: int) -> None:
        if whole != self._parent_nanocores:
            if rate := system.capped_rate(self.handle):
                rate = rates.rescaled(
                    rate, self._notes.wanted_nanocores, self._parent_nanocores, whole
                )
                self._set_rate("cap CPU", _CAP, rate)
            self._notes.parent_nanocores = whole

    def cpu(self) -> int | None:
        rate = system.capped_rate(self.handle)
        return None if rate is None else rates.nanocores(rate, self._parent_nanocores)

    def set_cpu_rate(self, nanocores: int | None) -> None:
        if nanocores is not None:
            self._look_past_launcher()
        self.follow_parent()
        if nanocores is not None:
            self._set_rate("cap CPU", _CAP, rates.cpu_rate(nanocores, self._parent_nanocores))
        elif (
            system.capped_rate(self.handle) is not None
        ):  # Clearing what was never set is an error.
            self._set_rate("lift the CPU cap", 0, 0)
        self._notes.wanted_nanocores = nanocores or 0

    def set_cpu_weight(self, nanocores: int) -> None:
        if system.capped_rate(self.handle) is not None:
            raise unsupported("weigh CPU", "Windows gives a job a cap or a weight, not both.")
        self._set_rate("weigh CPU", _WEIGHT, rates.cpu_weight(nanocores))

    def _set_rate(self, action: str, flags: int, value: int) -> None:
        before = kernel32.query_if_known(self.handle, _Rate)
        if before is None:
            raise unsupported(
                action, "this system has no CPU rate control. It needs Windows 10 or later."
            )
        try:
            self._write_rate(_Rate(flags, value))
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
            after = kernel32.query(self.handle, _Rate)
            if after.ControlFlags != flags or (flags and after.CpuRate != value):
                raise unsupported(action, DROPPED)
        except OSError:
            if after is None or bytes(after) != bytes(before):
                self._write_rate(before)
            raise

    def _write_rate(self, info: _Rate) -> None:
        kernel32.SetInformationJobObject(
            self.handle, c.JobObjectCpuRateControlInformation, byref(info), sizeof(info)
        )
