"""One handle to one Job Object, from its making to its end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time
import weakref

assert sys.platform == "win32"

from subprocess import Popen
from typing import Any, Final

from ..._runtime.steps import shielded
from ..._values.errors import UnsupportedError
from ..._values.records import IoUsage, MemoryUsage, ProcessUsage
from ..common import attempts, name_is_taken, new_key, no_such_job
from ..protocol import Guard, NewGroup, Report
from . import assign, graceful_stop, kernel32, processes, usage
from . import constants as c
from .events import Reporter
from .limits import Controls
from .quirks import launchers, programs
from .shared_state import Mutex, Notes
from .suspension import Suspension

KILLED_EXIT_CODE = 137  # What a shell reports for SIGKILL, and what Hadoop expects.
_FOLLOW_SECONDS = 1
RIGHTS = (
    c.JOB_OBJECT_ASSIGN_PROCESS
    | c.JOB_OBJECT_SET_ATTRIBUTES
    | c.JOB_OBJECT_QUERY
    | c.JOB_OBJECT_TERMINATE
)

_PACKAGED = (
    "the command is a packaged app, such as one from the Microsoft Store or Python's install "
    "manager, and Windows may start its children outside the job. Run a program that is not "
    "packaged, such as an installed python.exe by its full path."
)
_SILENT_BREAKAWAY = (
    "the command looks like a launcher, such as a virtual environment's python.exe. "
    "With allow_breakaway, Windows may start its program's children outside the job "
    "without their asking. Run the program itself."
)
_ENDS_WITH_LAUNCHER = (
    "the detached job will still end when this program does. This process joined a job, as with "
    "limit_self, while a launcher such as a virtual environment's python.exe was running it, and "
    "what it has started since ends with that launcher. Start the command before limit_self."
)


def create_group(wanted: NewGroup) -> JobObject:
    name = wanted.name
    ctypes.set_last_error(0)
    try:
        handle = kernel32.CreateJobObjectW(None, name)
    except OSError as error:
        if error.winerror != c.ERROR_INVALID_HANDLE:  # Some other kind of object has the name.
            raise
        raise _with_code(name_is_taken(name), error.winerror) from None
    if ctypes.get_last_error() == c.ERROR_ALREADY_EXISTS:  # And the handle is to that other job.
        kernel32.CloseHandle(handle)
        raise _with_code(name_is_taken(name), c.ERROR_ALREADY_EXISTS)
    return JobObject(handle, name, wanted)


def open_group(name: str) -> JobObject:
    try:
        handle = kernel32.OpenJobObjectW(RIGHTS, False, name)
    except OSError as error:
        if error.winerror not in (c.ERROR_FILE_NOT_FOUND, c.ERROR_INVALID_HANDLE):
            raise
        raise _with_code(no_such_job(name), error.winerror) from None
    return JobObject(handle, name)


def _with_code(error: OSError, code: int) -> OSError:
    error.winerror = code
    return error


class JobObject:
    mechanism: Final = "job-object"
    lacks: frozenset[str] = frozenset()

    def __init__(self, handle: int, name: str | None, wanted: NewGroup | None = None) -> None:
        """``wanted`` is given for a job that has just been made."""
        parent = wanted.parent if wanted else None
        assert parent is None or isinstance(parent, JobObject)
        self.handle = self.meter_source = handle
        self.has_reports = wanted is not None  # A job has one port, and it is its maker's.
        self.has_grace = bool(wanted and wanted.has_grace)
        self._name = name
        self._parent: JobObject | None = parent
        self._children: list[JobObject] = []
        self._allows_breakaway = False
        self._is_detached = self._ends_with_launcher = False
        self._risks: weakref.WeakKeyDictionary[Popen[Any], str] = weakref.WeakKeyDictionary()
        self._console_hosts, self._packaged_apps = programs.ConsoleHosts(), programs.PackagedApps()
        self._victims: dict[int, int] = {}  # A handle to each that was killed and is not yet gone.
        with contextlib.ExitStack() as undo:
            undo.callback(kernel32.CloseHandle, handle)
            self._mutex = Mutex(name, "change")
            undo.callback(self._mutex.close)
            self._notes = Notes(name, is_new=wanted is not None)
            undo.callback(self._notes.close)
            self._suspension = Suspension(handle, self._notes)
            self.controls: Controls = Controls(
                handle, self._notes, parent.controls if parent else None, is_new=wanted is not None
            )
            self.key = new_key()
            self._reporter: Reporter = Reporter(
                handle, self.key, self.controls, parent._reporter if parent else None
            )
            if wanted:
                self.controls.set_ownership(True)
                if wanted.allow_breakaway:
                    self._allow_breakaway(wanted.best_effort)
                self._follow_parent()
                self._reporter.attach()
            undo.pop_all()
        if parent:
            parent._children.append(self)

    def _allow_breakaway(self, best_effort: bool) -> None:
        try:
            self.controls.allow_breakaway()
        except UnsupportedError as error:
            if not best_effort:
                raise error._advise("To run without it, pass best_effort=True.") from None
            self.lacks |= {"allow_breakaway"}
        else:
            self._allows_breakaway = True

    def lineage(self) -> list[JobObject]:
        """The jobs around this one, outermost first, and then itself."""
        return [*self._parent.lineage(), self] if self._parent else [self]

    def _subtree(self) -> list[JobObject]:
        return [self, *(group for child in self._children for group in child._subtree())]

    def _follow_parent(self) -> None:
        if self._parent:
            self.controls.follow_parent()
            self._notes.parent_is_suspended = self._parent.is_suspended()

    def query_memory(self) -> MemoryUsage:
        # Shielded, since it opens each member.
        return shielded(lambda: usage.query_memory(self.handle, self.controls.possible_peak))

    def query_io(self) -> IoUsage:
        return usage.query_io(self.handle)

    def processes(self) -> list[ProcessUsage]:
        return shielded(lambda: usage.query_processes(self.handle))

    def pids(self) -> list[int]:
        """A job that has only console hosts left counts as empty."""
        pids = kernel32.pids(self.handle)
        others = [pid for pid in pids if pid != os.getpid()]
        return sorted({*pids} - {*others}) if self._console_hosts.are_all_of(others) else pids

    def spawn(self, args: Any, options: dict[str, Any], guard: Guard) -> Popen[Any]:
        return guard(lambda: assign.spawn(self, args, options, self._inspect), starts=True)

    def _inspect(self, process: Popen[Any]) -> None:
        """Note what cannot be promised for a new command."""
        self._ends_with_launcher |= launchers.holds_our_children
        if programs.is_packaged(process.pid):
            self._risks[process] = _PACKAGED
            self.doubt_containment()
        elif self._allows_breakaway and processes.is_launcher(process.pid):
            self._risks[process] = _SILENT_BREAKAWAY
            self.doubt_containment()
        elif self._is_detached and launchers.holds_our_children:
            self._risks[process] = _ENDS_WITH_LAUNCHER
            self.lacks |= {"detach"}

    def doubt_containment(self) -> None:
        for group in self.lineage():
            group.lacks |= {"containment"}

    def exclusive(self, timeout: float) -> contextlib.AbstractContextManager[None]:
        return self._mutex.held(timeout)

    def repair(self) -> None:
        """A host cannot close handles that it does not know of."""

    def begin_run(self) -> bool:
        self._running = Mutex(self._name, "run")
        if not (is_free := self._running.acquire(0)):
            self._running.close()
        return is_free

    def end_run(self) -> None:
        self._running.release()
        self._running.close()

    def escape_risk(self, process: Popen[Any]) -> str | None:
        return self._risks.get(process)

    def assign(self, pid: int, children: bool) -> list[OSError]:
        return assign.assign(self, pid, children)

    def kill(self, timeout: float) -> list[int]:
        deadline = time.monotonic() + timeout
        for _ in attempts(timeout):
            pids = kernel32.pids(self.handle)
            if others := [pid for pid in pids if pid != os.getpid()]:
                self._terminate(others, whole_job=others == pids)
            if survivors := self._await_victims(deadline):
                return survivors
            if not others:
                break
        self._resume_subtree()
        return [pid for pid in self.pids() if pid != os.getpid()]

    def _terminate(self, pids: list[int], *, whole_job: bool) -> None:
        # A process leaves the list before its files are closed. Only its handle tells when, so
        # that is kept even if this kill runs out of time.
        for pid in set(pids) - self._victims.keys():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                opened = processes.open_process(pid, c.SYNCHRONIZE | c.PROCESS_TERMINATE)
                with contextlib.ExitStack() as undo:
                    undo.callback(kernel32.CloseHandle, opened)
                    if processes.is_in_job(opened, self.handle):
                        self._victims[pid] = opened
                        undo.pop_all()
        if whole_job:
            kernel32.TerminateJobObject(self.handle, KILLED_EXIT_CODE)
        else:
            for process in self._victims.values():
                with contextlib.suppress(PermissionError):  # It is exiting already.
                    kernel32.TerminateProcess(process, KILLED_EXIT_CODE)
        with contextlib.suppress(OSError):  # In case a frozen process cannot finish exiting.
            self._resume_subtree()

    def _await_victims(self, deadline: float) -> list[int]:
        """Returns those that are still there."""
        for pid, process in list(self._victims.items()):
            if processes.has_exited(process, deadline - time.monotonic()):
                kernel32.CloseHandle(self._victims.pop(pid))
        return sorted(self._victims)

    def _forget_victims(self) -> None:
        while self._victims:
            kernel32.CloseHandle(self._victims.popitem()[1])

    def roots(self) -> list[int]:
        return processes.roots(self.pids())

    def ask_to_leave(self, pids: list[int]) -> list[int]:
        return graceful_stop.ask_to_leave(self.handle, pids)

    def send_signal(self, pids: list[int], number: int) -> None:
        graceful_stop.send_signal(self.handle, pids, number)

    def suspend(self) -> None:
        self._suspension.begin()
        for group in self._subtree()[1:]:
            group._notes.parent_is_suspended = True

    def resume(self) -> None:
        self._suspension.end()
        for group in self._subtree()[1:]:
            group._follow_parent()

    def _resume_subtree(self) -> None:
        for group in self._subtree():
            if group is not self:
                group._follow_parent()
            group._suspension.end()

    def is_suspended(self) -> bool:
        if self._suspension.is_on():
            return True
        return (
            self._parent.is_suspended() if self._parent else bool(self._notes.parent_is_suspended)
        )

    def enclosing_ooms(self) -> tuple[int, int | None]:
        return self._reporter.enclosing_ooms

    def reports(self, *, promptly: bool) -> list[Report]:
        if self._is_shared_nest():
            self._follow_parent()
        reports = self._reporter.take()
        # A shell or a script may start a packaged app as well.
        started = [pid for kind, pid in reports if kind == "started" and pid]
        if "containment" not in self.lacks and self._packaged_apps.are_among(started):
            self.doubt_containment()
        return reports

    def next_check(self) -> float | None:
        return _FOLLOW_SECONDS if self._is_shared_nest() else None

    def _is_shared_nest(self) -> bool:
        """Whether other handles can reach a nested job or its parents. No message tells of them."""
        return self._parent is not None and any(group._name for group in self.lineage())

    def wake_on_exit(self, pid: int) -> bool:
        return True  # The port hears of every exit.

    def detach(self) -> str | None:
        pids = kernel32.pids(self.handle)
        is_for_good = os.getpid() not in pids  # A job that takes in the caller is detached too.
        self.controls.set_ownership(False)
        self._is_detached = is_for_good
        self.keep_name_in([pid for pid in pids if pid != os.getpid()])
        if is_for_good and self._ends_with_launcher:
            self.lacks |= {"detach"}
            return _ENDS_WITH_LAUNCHER
        return None

    def keep_name_in(self, pids: list[int]) -> None:
        """Leave a handle in each member of a detached job, since a name goes with the last one."""
        if self._name is None or self.controls.ends_with_last_handle():
            return
        for _, process in processes.members(self.handle, pids, c.PROCESS_DUP_HANDLE):
            if process is not None:
                processes.leave_handle(process, self.handle, c.JOB_OBJECT_QUERY)
                self._notes.keep_in(process)

    def disown(self) -> None:
        raise NotImplementedError("Windows does not fork")

    def close(self, timeout: float) -> list[int]:
        self._reporter.close()
        self._mutex.close()
        if self._parent:
            self._parent._children.remove(self)
        with kernel32.closing(self.handle), contextlib.ExitStack() as stack:
            stack.callback(self._notes.close)
            stack.callback(self._forget_victims)
            if not self.controls.owns:
                return []
            if processes.is_in_job(kernel32.CURRENT_PROCESS, self.handle):
                self.controls.set_ownership(False)  # Or closing the handle would end us too.
            # Kill-on-close makes its victims exit with 0, which would read as success.
            return self.kill(timeout)
