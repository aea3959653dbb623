"""What ``submit`` was given, checked at once and safe from later changes to it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .._core import arguments
from .._core.options import CallOptions, Command, RunEither


def run_options(method: str, options: Mapping[str, Any]) -> dict[str, Any]:
    known = (CallOptions if method == "call" else RunEither).__annotations__
    for name in options.keys() - known.keys():
        hint = f". Write resources={{'limits': {{{name!r}: ...}}}}." * (name in ("cpu", "memory"))
        raise TypeError(f"{method}() got an unexpected keyword argument {name!r}{hint}")
    options = dict(options)
    if options.get("env") is not None:
        options["env"] = dict(options["env"])
    return options


def command(args: Command) -> Command:
    if not (args := args if isinstance(args, (str, bytes, os.PathLike)) else list(args)):
        raise ValueError("args is empty: give a command to run")
    return args


def controls(
    grace: float, affinity: Iterable[int] | None, priority: str | None, allow_breakaway: bool
) -> dict[str, Any]:
    """Keywords for ``Job``, which would check them only long after ``submit``."""
    return {
        "grace": arguments.grace(grace),
        "affinity": arguments.affinity(affinity),
        "priority": arguments.priority(priority),
        "allow_breakaway": allow_breakaway,
    }
