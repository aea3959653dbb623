"""What ``submit`` was asked to run, checked at once and safe from later changes to it."""

import functools
import inspect
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .. import Job

_Word: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Args: TypeAlias = _Word | Sequence[_Word]


def snapshot(args: Args, options: Mapping[str, Any]) -> tuple[Args, dict[str, Any]]:
    for name in options.keys() - _run_options():
        hint = f". Write resources={{'limits': {{{name!r}: ...}}}}." * (name in ("cpu", "memory"))
        raise TypeError(f"submit() got an unexpected keyword argument {name!r}{hint}")
    options = dict(options)
    if options.get("env") is not None:
        options["env"] = dict(options["env"])
    if not (args := args if isinstance(args, (str, bytes, os.PathLike)) else list(args)):
        raise ValueError("args is empty: give a command to run")
    return args, options


def overlay(env: Mapping[str, str] | None, variables: Mapping[str, str]) -> dict[str, str]:
    """``env``, or else this process's environment, with ``variables`` set."""
    pairs = [*(os.environ if env is None else env).items(), *variables.items()]
    if sys.platform == "win32":  # Path and PATH are one variable there.
        return {name.upper(): value for name, value in pairs}
    return dict(pairs)


@functools.cache
def _run_options() -> frozenset[str]:
    names = {name for f in (Job.run, subprocess.Popen) for name in inspect.signature(f).parameters}
    return frozenset(names - {"self", "args", "options"})
