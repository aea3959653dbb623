"""Moving this process to a scope that systemd delegates to it.

It never leaves a limit behind, nor a service, whose stop would no longer reach its jobs.
"""

from __future__ import annotations

import contextlib
import os
import sys

assert sys.platform == "linux"

from collections.abc import Iterator

from ..._runtime.steps import signal_mask, this_step
from ..common import attempts, descendants
from ..unix import descriptors, files, procfs, programs
from . import diagnosis, hierarchy, systemd
from .directory import LEAF, Cgroup

# The files that hold a limit, on either version, and systemd's name for each.
_LIMITS = {
    "memory.max": "MemoryMax",
    "memory.high": "MemoryHigh",
    "memory.swap.max": "MemorySwapMax",
    "memory.limit_in_bytes": "MemoryMax",
    "cpu.max": "CPUQuota",
    "cpu.cfs_quota_us": "CPUQuota",
    "cpuset.cpus": "AllowedCPUs",
    "cpuset.mems": "AllowedMemoryNodes",
    "io.max": "IOWriteBandwidthMax",
    "pids.max": "TasksMax",
}

# It is told the new scope's directory, and lasts as long as that does.
_KEEPER = 'exec 9<&0; { read -r scope && while [ -d "$scope" ]; do sleep 2; done; } <&9 &'

_scope_after: dict[str, str] = {}  # For each directory that we have left: the new scope's name.


def move_to_own_scope(path: str) -> None:
    """Leave the cgroup at ``path``, or raise ``UnsupportedError`` with the reason to stay."""
    _check_may_leave(path)
    origin = hierarchy.groups_of("self").get(hierarchy.UNIFIED, "")
    name = f"{systemd.SCOPE_PREFIX}{os.getpid()}-{os.urandom(4).hex()}.scope"
    parent = destination(path, os.geteuid())
    try:
        tasks_max = _tasks_max_to_carry(parent)
        with _keeping_the_session(path):
            _start_scope(name, parent, tasks_max)
    except (ConnectionError, FileNotFoundError) as error:
        detail = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        reason = f"systemd gave this process no delegated scope ({detail})"
        raise diagnosis.refusal(reason, diagnosis.for_a_failed_move()) from None
    _scope_after[origin] = name


def _check_may_leave(path: str) -> None:
    if os.geteuid() and not hierarchy.is_unified():
        raise diagnosis.refusal("systemd gives users no controller of cgroup v1", diagnosis.FOR_V1)
    if path.endswith(".service"):
        reason = f"systemd has not delegated {path} to this user"
        raise diagnosis.refusal(reason, diagnosis.for_a_service(path))
    if not systemd.shares_our_pids():
        reason = f"{path} is not delegated, and systemd cannot move a process of this pid namespace"
        raise diagnosis.refusal(reason, f"Start the namespace with `{diagnosis.scope_command()}`.")
    if os.geteuid() and not os.path.exists(f"{systemd.runtime_dir()}/systemd"):
        reason = f"{path} is not delegated, and this user has no systemd manager to ask"
        raise diagnosis.refusal(reason, diagnosis.for_no_user_manager())


def destination(path: str, uid: int) -> str:
    """The nearest group to ``path`` in which this user's manager can make a scope."""
    top = f"/user.slice/user-{uid}.slice/user@{uid}.service" if uid else ""
    if hierarchy.is_within(path, top):
        for name in path.removeprefix(top).split("/")[1:]:
            if not name.endswith(".slice"):
                break
            top += f"/{name}"
    return top or "/"


def is_limit(file: str, text: str) -> bool:
    value = text.partition(" ")[0].strip()
    if file == "memory.limit_in_bytes" and value:
        return int(value) < 2**62
    return value not in ("", "max", "-1")


def _limits_left_behind(parent: str) -> Iterator[tuple[str, str, str]]:
    """Each limit on this process that does not bind ``parent``: its group, file and value."""
    for controller, path in hierarchy.paths_of("self").items():
        while not hierarchy.is_within(parent, path):
            if directory := hierarchy.directory(controller, path):
                for file, text in zip(_LIMITS, Cgroup(directory).read_all(*_LIMITS), strict=True):
                    if is_limit(file, text):
                        yield path, file, text.strip()
            path = os.path.dirname(path)


def _tasks_max_to_carry(parent: str) -> int:
    """Raises for any limit but the one that systemd puts on every unit's tasks."""
    tasks_max = systemd.INFINITY
    for path, file, value in _limits_left_behind(parent):
        if file != "pids.max" or int(value) < systemd.default_tasks_max():
            raise diagnosis.refusal(
                f"{path} is not delegated, and leaving it would shed its {file} of {value}",
                "Put that limit on a delegated scope: "
                f"`{diagnosis.scope_command(f'-p {_LIMITS[file]}=...')}`.",
            )
        tasks_max = min(tasks_max, int(value))
    return tasks_max


def _start_scope(name: str, parent: str, tasks_max: int) -> None:
    properties: list[tuple[object, ...]] = [
        ("Description", "s", "jobctl's jobs and their owner"),
        ("PIDs", "au", 1, os.getpid()),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("TasksMax", "t", tasks_max),
    ]
    if parent.endswith(".slice"):
        properties.append(("Slice", "s", os.path.basename(parent).removeprefix("_")))
    words = [word for each in properties for word in each]
    systemd.call("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", len(properties), *words, 0)

    def has_moved() -> bool:
        paths = hierarchy.paths_of("self")
        used = [systemd.own_path(), *(paths[each] for each in hierarchy.groups_of("self"))]
        return all(name in path for path in used)

    # The call returns before the move, and says nothing if that fails.
    if not any(has_moved() for _ in attempts(1)):
        systemd.wait_for_start(name)
        if name not in systemd.own_path():
            raise ConnectionError(0, f"{name} started without it")


@contextlib.contextmanager
def _keeping_the_session(path: str) -> Iterator[None]:
    """Leave a shell behind. Soon after a user's last session empties, logind stops their scopes."""
    if not (os.path.basename(path).startswith("session-") and programs.has_shell_with("sleep")):
        yield
        return
    reader, writer = descriptors.pipe()
    with contextlib.closing(reader), contextlib.closing(writer):
        with signal_mask(this_step().callers_mask):  # Or the shell would hold up a shutdown.
            programs.run([programs.SHELL, "-c", _KEEPER, "jobctl-session"], {}, stdin=reader.number)
        yield
        own = hierarchy.groups_of("self")
        scope = next(iter(own.values())).removesuffix(f"/{LEAF}")
        files.named(os.write, writer.fileno(), os.fsencode(f"{scope}\n"))


def bring_along(pid: int, origin: str) -> None:
    """Fetch a descendant that is older than the move. A user may not take it out of a session."""
    if not os.geteuid() or origin not in _scope_after:
        return
    if pid in descendants(os.getpid(), procfs.parents()):
        with contextlib.suppress(ConnectionError):  # Moving it will fail too, and say why.
            systemd.call("AttachProcessesToUnit", "ssau", _scope_after[origin], f"/{LEAF}", 1, pid)
