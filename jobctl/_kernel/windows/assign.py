"""Getting processes into a job: new ones before their first instruction, and running ones."""

from __future__ import annotations

import os
import subprocess
import sys
import threading

assert sys.platform == "win32"

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..common import attempts, close_pipes, job_is_full, no_such_process
from . import constants as c
from . import graceful_stop, kernel32, processes
from .limits import Controls
from .quirks import launchers, programs


class Group(Protocol):
    handle: int
    controls: Controls
    has_grace: bool

    def lineage(self) -> Sequence[Group]: ...
    def keep_name_in(self, pids: list[int]) -> None: ...
    def doubt_containment(self) -> None: ...


_RIGHTS = c.PROCESS_SET_QUOTA | c.PROCESS_TERMINATE | c.SYNCHRONIZE
_LEAVING_SECONDS = 1  # For processes that have ended, but still hold a place in the job.
_error_mode_lock = threading.RLock()


def spawn(
    group: Group,
    args: Any,
    options: dict[str, Any],
    inspect: Callable[[subprocess.Popen[Any]], None],
) -> subprocess.Popen[Any]:
    """``inspect`` gets the command once it has joined, and before it can exit."""
    flags = options.get("creationflags", 0)
    if group.has_grace:  # Ctrl+Break can be aimed only at a process group.
        flags |= c.CREATE_NEW_PROCESS_GROUP
    # Made in two steps, so that a failure inside __init__ still leaves us the process to end.
    process: subprocess.Popen[Any] = subprocess.Popen.__new__(subprocess.Popen)
    try:
        # The child inherits this mode. Without it, one that cannot load shows a dialog box.
        with _error_mode_lock:
            mode = kernel32.SetErrorMode(kernel32.GetErrorMode() | c.SEM_FAILCRITICALERRORS)
            try:
                suspended = {**options, "creationflags": flags | c.CREATE_SUSPENDED}
                subprocess.Popen.__init__(process, args, **suspended)
            finally:
                kernel32.SetErrorMode(mode)
        handle = int(process._handle)  # type: ignore[attr-defined]
        _join(group, process.pid, handle, is_new=True)
        inspect(process)
        if flags & c.CREATE_NEW_PROCESS_GROUP:
            graceful_stop.mark_leader(process.pid, handle)
        if not flags & c.CREATE_SUSPENDED:
            kernel32.NtResumeProcess(handle)  # Popen has closed the thread's handle.
    except BaseException:
        if hasattr(process, "_handle"):
            process.kill()
            process.wait()
            close_pipes(process)
        raise
    return process


def assign(group: Group, pid: int, children: bool) -> list[OSError]:
    refusals: list[OSError] = []
    tried: set[int] = set()

    def take(pids: list[int]) -> bool:
        new = [child for child in pids if child not in tried]
        tried.update(new)
        moved = False
        for child in new:
            try:
                with kernel32.closing(_open(child)) as handle:
                    moved |= _join(group, child, handle)
            except ProcessLookupError:
                pass
            except OSError as error:
                refusals.append(error)
        return moved

    with kernel32.closing(_open(pid)) as process:
        # A launcher keeps its interpreter in a job of its own, and ours can nest in that one only
        # if it has held nothing from outside. No other descendant may go first: our members end
        # with any job that we nest in, and a shell must not end with the python that it runs.
        if children:
            take(processes.launched_by(pid))
        _join(group, pid, process)
        while children and take(processes.descendants_of(pid)):  # Until none is born meanwhile.
            pass
    return refusals


def _open(pid: int) -> int:
    process = processes.open_process(pid, _RIGHTS)
    try:
        # Windows ignores an id's two lowest bits, and ctypes cuts off the high ones.
        if kernel32.GetProcessId(process) != pid or processes.has_exited(process):
            raise no_such_process(pid)
    except BaseException:
        kernel32.CloseHandle(process)
        raise
    return process


def _join(group: Group, pid: int, process: int, *, is_new: bool = False) -> bool:
    """Returns whether the process was outside until now."""
    if processes.is_in_job(process, group.handle):
        return False
    # Windows nests jobs in the order in which a process joins them: outermost first.
    *enclosing, _ = group.lineage()
    missing = [*(job for job in enclosing if not processes.is_in_job(process, job.handle)), group]
    for job in missing:
        job.controls.check_parent_is_reachable()
        _check_pid_limit(job)
        if not is_new:
            job.controls.check_memory_fits(pid, process)
    nests_in_launcher = pid == os.getpid() and launchers.is_innermost()
    if nests_in_launcher:
        launchers.look_past()  # Afterwards no child of ours can.
    for job in missing:
        _enter(job, pid, process)
        launchers.holds_our_children |= nests_in_launcher
    if not is_new and programs.is_packaged(pid):
        group.doubt_containment()
    return True


def _check_pid_limit(group: Group) -> None:
    """Windows would refuse a process too many, and kill it as well."""
    if (limit := group.controls.max_pids()) is None:
        return
    for _ in attempts(_LEAVING_SECONDS):
        if len(pids := kernel32.pids(group.handle)) < limit:
            return
        # The console host of a command that has just exited will soon follow it.
        if sum(not programs.is_console_host(pid) for pid in pids) >= limit:
            break
    raise job_is_full(limit)


def _enter(group: Group, pid: int, process: int) -> None:
    group.controls.prepare_for(process)
    # "Access denied" is the answer for a process that is exiting, and for a conflict. It may also
    # be that of a job that was killed, which looks empty until its last victim is torn down.
    for _ in attempts(_LEAVING_SECONDS):
        if _try_to_enter(group, pid, process):
            group.controls.parent_is_fixed = True
            if pid != os.getpid():
                group.keep_name_in([pid])
            return
        if processes.has_exited(process, 0.05):
            raise no_such_process(pid)
        if kernel32.pids(group.handle):
            break
    raise PermissionError(
        None,
        f"cannot assign process {pid}: nesting conflict. It is in another job, and this one "
        "has held a process from outside that. Give it a job of its own",
        None,
        c.ERROR_ACCESS_DENIED,
    )


def _try_to_enter(group: Group, pid: int, process: int) -> bool:
    try:
        kernel32.AssignProcessToJobObject(group.handle, process)
    except OSError as error:
        if error.winerror == c.ERROR_ACCESS_DENIED:
            return False
        if error.winerror == c.ERROR_NOT_ENOUGH_QUOTA and (limit := group.controls.max_pids()):
            raise job_is_full(limit) from None  # A member took the last place meanwhile.
        raise kernel32.error(f"AssignProcessToJobObject({pid})", error.winerror) from None
    return True
