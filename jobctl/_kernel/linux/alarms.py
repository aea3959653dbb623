"""Hearing that a job has met its own memory or pid limit, or that a member has exited."""

from __future__ import annotations

import contextlib
import os
import select
import sys

assert sys.platform == "linux"

from . import files, hierarchy, procfs
from .cgroup import Cgroup, if_present
from .port import port

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol import Report
    from .tree import Tree


class Alarms:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._port = port()
        self.key = self._port.new_key()
        self._fds: list[int] = []
        self._exit_fd: int | None = None
        self._memory: Cgroup | None = None
        self._ooms = self._ooms_reported = self._refused_forks = 0

    def arm(self, *, is_new: bool) -> None:
        self._memory = memory = self._tree.controller("memory")
        if not is_new:
            self.forget_refused_forks()
        if memory is None:
            return
        if hierarchy.is_unified():
            self._fds.append(os.open(memory.file("memory.events"), os.O_RDONLY))
            self._port.watch(self._fds[0], self.key, select.EPOLLPRI)
            return
        # v1 tells a group of its ancestors' OOMs too. The parent hears those, and not ours.
        for directory in (memory.path, os.path.dirname(memory.path)):
            self._fds.append(files.eventfd())
            control = os.open(f"{directory}/memory.oom_control", os.O_RDONLY)
            try:
                with contextlib.suppress(*(() if is_new else (PermissionError,))):
                    files.write(f"{directory}/cgroup.event_control", f"{self._fds[-1]} {control}")
            finally:
                os.close(control)
        self._port.watch(self._fds[0], self.key)
        if not is_new and self._tree.memory() is not None:
            self._ooms = memory.counters("memory.oom_control").get("oom_kill", 0)

    def _count_ooms(self, memory: Cgroup) -> int:
        if hierarchy.is_unified():
            # "oom" counts this group's limit alone, but also rises when the kernel then finds room.
            if files.counters(files.named(os.pread, self._fds[0], 4096, 0).decode())["oom_kill"]:
                events = memory.counters("memory.events.local") or memory.counters("memory.events")
                self._ooms = events.get("oom", self._ooms)
        else:
            # In this order. The parent is told first, so an outer OOM is never seen here alone.
            heard, outer = (files.take(fd) for fd in self._fds)
            if heard != outer and memory.exists():  # Removing the group rings the bell as well.
                self._ooms += heard - outer
        return self._ooms

    def _count_refused_forks(self) -> int:
        group = self._tree.controller("pids")
        if group is None or not group.number("pids.max"):
            return self._refused_forks
        # Before Linux 6.11 a refusal is counted in the group that forked, not the one that is full.
        return max(
            inner.counters("pids.events").get("max", 0) for inner in group.subtree() or [group]
        )

    def forget_refused_forks(self) -> None:
        with if_present():
            self._refused_forks = self._count_refused_forks()

    def reports(self) -> list[Report]:
        found: list[Report] = []
        with if_present():
            refused = self._count_refused_forks()
            ooms = self._count_ooms(self._memory) if self._memory else 0
            found += [("memory_limit", None)] * (ooms - self._ooms_reported)
            if refused > self._refused_forks:  # One report, or a fork bomb would flood us.
                found.append(("pid_limit", None))
            self._ooms_reported, self._refused_forks = max(ooms, self._ooms_reported), refused
        return found

    def wake_on_exit(self, pid: int) -> bool:
        # v1 cannot report an empty group. But it is not empty until this member, any member, goes.
        self._release_exit_fd()
        try:
            self._exit_fd = procfs.pidfd(pid)
        except ProcessLookupError:
            return False
        if self._exit_fd is not None:
            self._port.watch(self._exit_fd, self.key)
        return True

    def _release_exit_fd(self) -> None:
        fd, self._exit_fd = self._exit_fd, None
        if fd is not None:
            self._release(fd)

    def _release(self, fd: int) -> None:
        self._port.unwatch(fd)
        os.close(fd)

    def close(self) -> None:
        self._memory = None
        self._release_exit_fd()
        while self._fds:
            self._release(self._fds.pop())
