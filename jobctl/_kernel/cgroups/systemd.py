"""Finding this process's systemd unit, and talking to the manager.

A path here is a cgroup's as /proc/PID/cgroup gives it, not a directory.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import subprocess
import sys

assert sys.platform == "linux"

from ..unix import files, programs
from . import hierarchy
from .directory import LEAF

SCOPE_PREFIX = "run-jobctl-"  # Not "jobctl-", which would make a scope look like a job.
INFINITY = 2**64 - 1
_MANAGER = (
    "org.freedesktop.systemd1",
    "/org/freedesktop/systemd1",
    "org.freedesktop.systemd1.Manager",
)
# What a unit can forbid with a BPF program or a firewall rule. No file of its cgroup shows these.
_FENCES = (
    *("IPAddressDeny", "IPAddressAllow", "IPIngressFilterPath", "IPEgressFilterPath", "NFTSet"),
    *("SocketBindDeny", "SocketBindAllow", "RestrictNetworkInterfaces", "BindNetworkInterface"),
    *("DevicePolicy", "DeviceAllow", "BPFProgram"),
)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def own_path() -> str:
    name = hierarchy.UNIFIED if hierarchy.is_unified() else "name=systemd"
    return hierarchy.paths_of("self").get(name, "/").removesuffix(f"/{LEAF}") or "/"


def unit_around(path: str) -> str | None:
    """The path of the innermost scope or service that holds this one."""
    while path != "/":
        parent, name = os.path.split(path)
        is_managed = parent == "/" or parent.endswith(".slice") or _is_user_manager(parent)
        if is_managed and name.endswith((".scope", ".service")):
            return path
        path = parent
    return None


def _is_user_manager(path: str) -> bool:
    return os.path.basename(path).startswith("user@")


def is_users(unit: str) -> bool:
    """Whether a user's manager runs the unit, and not the system's."""
    return "/user@" in os.path.dirname(unit)


def is_ours(unit: str) -> bool:
    """Whether it is a scope that jobctl asked for."""
    return os.path.basename(unit).startswith(SCOPE_PREFIX)


def is_delegated(unit: str) -> bool:
    if is_ours(unit):
        return True
    if directory := hierarchy.directory(hierarchy.UNIFIED, unit):
        with contextlib.suppress(OSError):
            if os.getxattr(directory, "user.delegate") == b"1":
                return True
    return setting(unit, "Delegate") == "yes"  # Only a recent system manager sets the attribute.


@functools.cache
def setting(unit: str, name: str) -> str:
    """Empty if the manager does not answer."""
    with contextlib.suppress(FileNotFoundError, ConnectionError):
        return settings(unit, name).get(name, "")
    return ""


def settings(unit: str, *names: str) -> dict[str, str]:
    """Those that this version of systemd has."""
    name = os.path.basename(unit).removeprefix("_")
    answer = _ask("systemctl", is_users(unit), "show", "-p", ",".join(names), "--", name)
    return dict(line.split("=", 1) for line in answer.split("\n") if "=" in line)


def seconds(span: str) -> float:
    """A time as ``settings`` gives it, such as "1min 30s". "infinity" is 0."""
    parts = re.findall(r"([\d.]+)(us|ms|s|min|h|d)\b", span)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def fence_between(path: str, destination: str) -> tuple[str, str] | None:
    """A unit, and a setting of it, that a process would get out from under by moving."""
    unit = unit_around(path) or "/"
    while not hierarchy.is_within(destination, unit):
        if not is_users(unit):  # A user's manager has no right to put one up.
            for name, value in settings(unit, *_FENCES).items():
                if value not in ("", "auto", "~"):  # The last forbids an empty list.
                    return unit, name
        unit = os.path.dirname(unit)
    return None


def shares_our_pids() -> bool:
    """From another pid namespace, our pid would name a stranger's process to systemd."""
    try:
        return ":/init.scope\n" in files.read("/proc/1/cgroup")
    except (FileNotFoundError, PermissionError):  # /proc hides other users' processes.
        return True


def runtime_dir() -> str:
    return f"/run/user/{os.geteuid()}"


def call(method: str, signature: str, *arguments: object) -> None:
    """Call this user's manager, which for root is the system's."""
    _ask("busctl", os.geteuid() != 0, "call", *_MANAGER, method, signature, *map(str, arguments))


def default_tasks_max() -> int:
    answer = _ask("busctl", os.geteuid() != 0, "get-property", *_MANAGER, "DefaultTasksMax")
    return int(answer.split()[-1])


def wait_for_start(name: str) -> None:
    _ask("systemctl", os.geteuid() != 0, "start", "--", name)


def _ask(program: str, is_user: bool, *arguments: str) -> str:
    """Raises ``ConnectionError`` with the program's own complaint."""
    # Not the caller's variables: after `su` or `dbus-launch` they lead to some other bus.
    done = programs.run(
        [program, "--user" if is_user else "--system", *arguments],
        {"XDG_RUNTIME_DIR": runtime_dir()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    answer, complaint = (os.fsdecode(text).strip() for text in (done.stdout, done.stderr))
    if done.returncode or (complaint and not answer):  # With SIGCHLD ignored, the code is 0.
        raise ConnectionError(errno.ECOMM, " ".join(complaint.split()).rstrip("."))
    return answer
