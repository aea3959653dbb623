"""Keeping a forked child apart from its parent's jobs. On Windows none of this ever fires."""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable

# Held while process-wide state is half made, so that no child inherits it that way.
no_fork = threading.RLock()

# Threads that are making a fork that only leads to exec, which needs no clean-up.
about_to_exec: set[int] = set()

_hooks: list[Callable[[], None]] = []


def after_fork(hook: Callable[[], None]) -> Callable[[], None]:
    """Have ``hook`` called in each forked child.

    Without the GIL, a dict or set that threads share outside ``no_fork`` can arrive with its own
    lock held for ever. So a hook replaces such a one, and never changes or copies it.
    """
    _hooks.append(hook)
    return hook


def is_forking() -> bool:
    """For a caller that is not in a step, only a fork holds this lock. A finalizer can run then."""
    return bool(no_fork._is_owned())  # type: ignore[attr-defined]


def in_child() -> None:
    if _thread.get_ident() not in about_to_exec:
        about_to_exec.clear()
        for hook in _hooks:
            hook()


if sys.platform != "win32":
    import os

    # Bound once, so that they can be recognised. They are C, where no signal handler runs.
    HOOKS = acquire, release = no_fork.acquire, no_fork.release
    os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)
    os.register_at_fork(after_in_child=in_child)
