"""Whether this process can fork cheaply and safely, and which interpreter it has if not."""

from __future__ import annotations

import functools
import gc
import os
import sys

assert sys.platform != "win32"

from collections.abc import Callable

from ..._runtime import locks, steps
from . import files

_SMALL_BYTES = 128 << 20  # Forking this much takes about as long as starting an interpreter.
_OUR_OWN = {"jobctl", "_thread", "asyncio", "concurrent", "logging", "random", "threading"}


def can_fork() -> bool:
    """A small process with no thread and no fork handler but Python's own and jobctl's."""
    ours = steps.thread_count()
    try:
        fields = files.read("/proc/self/stat", is_list=False).rpartition(")")[2].split()
    except OSError:
        return False
    if int(fields[17]) > ours + 1 or int(fields[21]) * os.sysconf("SC_PAGE_SIZE") > _SMALL_BYTES:
        return False
    lists = _fork_handlers()
    return len(lists) == 3 and all(_package(hook) in _OUR_OWN for hooks in lists for hook in hooks)


@functools.cache
def _fork_handlers() -> list[list[Callable[[], object]]]:
    """The interpreter's three lists. It does not show them, but each holds a hook of ours."""
    return [holder for holder in gc.get_referrers(*locks.HOOKS) if isinstance(holder, list)]


def _package(hook: Callable[[], object]) -> str:
    module = getattr(hook, "__module__", None) or type(getattr(hook, "__self__", hook)).__module__
    return module.partition(".")[0]


def interpreter() -> str | None:
    """A frozen application has none. In an embedded Python, ``sys.executable`` is the host."""
    if getattr(sys, "frozen", False):
        return None
    installed = f"{sys.base_exec_prefix}/bin/python3.{sys.version_info.minor}"
    for path in (getattr(sys, "_base_executable", None) or "", installed):
        is_python = os.path.isabs(path) and os.path.basename(path).startswith("python")
        if is_python and os.access(path, os.X_OK, effective_ids=True):
            return path
    return None
