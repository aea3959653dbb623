"""One handle to one job's cgroups, from their making to their end."""

from __future__ import annotations

import contextlib
import os
import sys

assert sys.platform == "linux"

from . import files, hierarchy, joining, procfs, registry, watchdog
from .alarms import Alarms
from .cgroup import if_present

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen
    from typing import Any

    from ..._values.records import IoUsage, MemoryUsage, ProcessUsage
    from ..protocol import Report
    from .claim import Claim
    from .tree import Tree


def create_group(name: str | None) -> Group:
    return Group(*registry.create(name), owns=True)


def open_group(name: str) -> Group:
    return Group(*registry.find(name), owns=False)


class Group:
    has_reports = True

    def __init__(self, tree: Tree, claim: Claim, *, owns: bool) -> None:
        self.controls = self._tree = tree
        self._claim = claim
        self._owns = self._is_maker = owns
        self._order: watchdog.Order | None = None
        self._origins: set[str] = set()  # Where the caller was, if it has assigned itself.
        self._alarms: Alarms | None = None
        self.meter_source: list[int] = []
        try:
            if owns:
                self._order = watchdog.Order("end", tree.directories)
            self._alarms = Alarms(tree)
            self.key = self._alarms.key
            self._alarms.arm(is_new=owns)
            for path in tree.accounting_files():
                self.meter_source.append(os.open(path, os.O_RDONLY))
        except BaseException:
            self.close(1)
            raise

    def query_memory(self) -> MemoryUsage:
        return self._tree.query_memory()

    def query_io(self) -> IoUsage:
        return self._tree.query_io()

    def processes(self) -> list[ProcessUsage]:
        return list(filter(None, map(procfs.usage, self.pids())))

    def pids(self) -> list[int]:
        return self._tree.pids()

    def spawn(self, args: Any, options: dict[str, Any]) -> Popen[Any]:
        return joining.spawn(self._tree, args, options)

    def escape_risk(self, process: Popen[Any]) -> str | None:
        return None

    def assign(self, pid: int, children: bool) -> list[OSError]:
        if pid != os.getpid() or not self._is_maker or self._origins:
            return joining.assign(self._tree, pid, children)
        own = hierarchy.groups_of("self")
        refusals = joining.assign(self._tree, pid, children)
        self._origins = {path for name, path in own.items() if name in self._tree.groups}
        self._give_order("tidy")
        return refusals

    def kill(self, patience: float) -> list[int]:
        survivors = self._tree.kill(patience)
        if self._alarms:
            self._alarms.forget_refused_forks()  # Killing forbids forks for a moment.
        return survivors

    def reports(self) -> list[Report]:
        return self._alarms.reports() if self._alarms else []

    def wake_on_exit(self, pid: int) -> bool:
        return self._alarms is None or self._alarms.wake_on_exit(pid)

    def detach(self) -> None:
        self._claim.mark_detached()
        self._owns = False
        if not self._origins:
            self._give_order(None)

    def _give_order(self, verb: str | None) -> None:
        old, self._order = (
            self._order,
            watchdog.Order(verb, self._tree.directories) if verb else None,
        )
        if old:
            old.cancel()

    def disown(self) -> None:
        self._owns = self._is_maker = False
        self._order, self._origins = None, set()
        self._release_alarms()  # Reading them would take reports away from the parent.

    def _release_alarms(self) -> None:
        alarms, self._alarms = self._alarms, None
        if alarms:
            alarms.close()

    def close(self, patience: float) -> list[int]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._claim.release)
            # Descriptors first: if they have run out, the rest needs one of these.
            while self.meter_source:
                os.close(self.meter_source.pop())
            try:
                return self._end(patience)
            except OSError:
                self._end(patience)  # Whatever failed, leave as little as can be.
                raise

    def _end(self, patience: float) -> list[int]:
        self._release_alarms()
        if self._origins:
            self._move_out()
        if self._owns:
            if survivors := self._tree.destroy(patience):
                return survivors  # The watchdog's order stands, and the next job will try too.
        else:
            self._claim.release()
            self._clear_if_unused()
        if not (self._origins and self._tree.home.exists()):
            self._give_order(None)
        return []

    def _move_out(self) -> None:
        """Take the caller and its companions back to where it came from."""
        with if_present():
            room = next(iter(self._tree.rooms().values()))
            for pid in files.read(f"{room}/cgroup.procs").split():
                for origin in self._origins:
                    joining.move_back(int(pid), origin)

    def _clear_if_unused(self) -> None:
        """The last handle to an empty job takes it away, as on Windows."""
        if self._tree.home.exists() and not self.pids():
            with contextlib.suppress(PermissionError):
                registry.clear_if_stale({n: group.path for n, group in self._tree.groups.items()})
