"""Keeping a forked child apart from its parent's jobs. On Windows none of this ever fires."""

from __future__ import annotations

import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Held while process-wide state is half made, so that no child inherits it that way.
no_fork = threading.RLock()

# A thread sets `.execs` around a fork that only leads to exec, which needs no clean-up.
this_thread = threading.local()

_hooks: list[Callable[[], None]] = []


def after_fork(hook: Callable[[], None]) -> Callable[[], None]:
    """Have ``hook`` called in each forked child."""
    _hooks.append(hook)
    return hook


def _in_child() -> None:
    no_fork.release()
    if not getattr(this_thread, "execs", False):
        for hook in _hooks:
            hook()


if sys.platform != "win32":
    import os

    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_in_child
    )
