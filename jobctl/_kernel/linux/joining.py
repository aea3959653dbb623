"""Getting processes into a job: new ones before their first instruction, and running ones."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import sys

assert sys.platform == "linux"

from .. import forks
from ..common import descendants, job_is_full, no_such_process
from . import files, hierarchy, procfs
from .cgroup import if_present

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .tree import Tree


def spawn(tree: Tree, args: Any, options: dict[str, Any]) -> subprocess.Popen[Any]:
    _check_room(tree)
    callers_hook = options.get("preexec_fn")
    doors: list[int] = []

    def join() -> None:
        # Between fork and exec, where another thread's locks are stuck: system calls only.
        try:
            for door in doors:
                os.write(door, b"0")
        except OSError as error:
            os.eventfd_write(complaint, error.errno or errno.EIO)  # Popen would lose the errno.
            raise
        if callers_hook:
            callers_hook()

    with contextlib.ExitStack() as stack:
        complaint = files.above_stdio(files.eventfd())
        stack.callback(os.close, complaint)
        for path in tree.doors():
            doors.append(files.above_stdio(os.open(path, os.O_WRONLY)))
            stack.callback(os.close, doors[-1])
        forks.this_thread.execs = True
        stack.callback(setattr, forks.this_thread, "execs", False)
        try:
            return subprocess.Popen(args, **{**options, "preexec_fn": join})
        except subprocess.SubprocessError:
            if not (code := files.take(complaint)):
                raise
            reason = f"cannot put the command in its job: {os.strerror(code)}"
            raise OSError(code, reason, tree.home.path) from None


def _check_room(tree: Tree) -> None:
    """The kernel applies pids.max to forks, but not to processes that are moved in."""
    limit = tree.max_pids()
    if limit is not None and tree.thread_count() >= limit:
        raise job_is_full(limit)


def assign(tree: Tree, pid: int, children: bool) -> list[OSError]:
    # The parent first: whatever it starts from then on is born inside.
    _move(tree, pid)
    refusals: list[OSError] = []
    tried = {pid}
    moved = children
    while moved:
        moved = False
        for child in descendants(pid, procfs.parents()):
            if child not in tried:
                tried.add(child)
                try:
                    moved |= _move(tree, child)
                except ProcessLookupError:
                    pass
                except OSError as error:
                    refusals.append(error)
    return refusals


def _move(tree: Tree, pid: int) -> bool:
    """Returns whether the process was outside until now."""
    procfs.check_alive(pid)
    try:
        origins = hierarchy.groups_of(pid)
    except procfs.GONE:
        raise no_such_process(pid) from None
    moves = {
        room: origins.get(name)
        for name, room in tree.rooms().items()
        if not hierarchy.is_within(origins.get(name, ""), tree.groups[name].path)
    }
    if not moves:
        return False
    _check_nesting(tree, pid, origins)
    _check_room(tree)
    with contextlib.ExitStack() as undo:
        for room, origin in moves.items():
            try:
                files.write(f"{room}/cgroup.procs", pid)
            except ProcessLookupError:
                raise no_such_process(pid) from None
            except OSError as error:
                reason = f"cannot move process {pid} out of {origin}: {error.strerror}"
                raise OSError(error.errno, reason, error.filename) from None
            if origin:
                undo.callback(move_back, pid, origin)
        procfs.check_alive(pid)
        undo.pop_all()
    return True


def move_back(pid: int, origin: str) -> None:
    with if_present(), contextlib.suppress(ProcessLookupError, PermissionError):
        files.write(f"{origin}/cgroup.procs", pid)


def _check_nesting(tree: Tree, pid: int, origins: dict[str, str]) -> None:
    """Joining one group means leaving another, which must not shed a limit."""
    for controller, label in (("cpu", "CPU"), ("memory", "memory")):
        if (target := tree.groups.get(controller) or tree.groups.get(hierarchy.UNIFIED)) is None:
            continue
        for path in tree.limits_on(origins, controller):
            if not hierarchy.is_within(target.path, path):
                raise PermissionError(
                    errno.EPERM,
                    f"cannot assign process {pid}: nesting conflict. Joining this job would take "
                    f"it out from under the {label} limit of {path}",
                )
