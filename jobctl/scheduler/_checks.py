"""What a scheduler is given, checked at once: amounts, commands and options."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .. import Quantity, QuantityError, Resources
from .._core import arguments
from .._core.job import open_parent
from .._core.options import CallOptions, Command, RunEither
from .._values.quantity import Amount


def printable(text: str) -> str:
    """With each character that is not printable spelt out, as ``repr`` would spell it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextlib.contextmanager
def blamed(place: str) -> Iterator[None]:
    """Put the place in front of a complaint about a value."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = next(k for k in (QuantityError, ValueError, TypeError) if isinstance(error, k))
        raise kind(printable(f"{place}: {error}")) from None


def as_resources(block: Resources | Mapping[str, Any] | None) -> Resources:
    return block if isinstance(block, Resources) else Resources.from_mapping(block)


def checked_amounts(amounts: Mapping[str, Amount]) -> dict[str, Quantity]:
    """Hold names and amounts to the rules for a container's, so that a task could ask for them."""
    try:
        # A container's huge pages must come with cpu or memory.
        return dict(Resources(requests={"cpu": 0}, limits=amounts).limits)
    except (TypeError, ValueError) as error:
        message = str(error).removeprefix("limits.").replace(" in limits", "", 1)
        raise type(error)(message) from None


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


def job_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """``Job``'s keywords among a method's arguments. It would check them long after ``submit``."""
    return {
        **{name: given[name] for name in ("name", "best_effort", "allow_breakaway")},
        "on_oom": arguments.on_oom(given["on_oom"]),
        "parent": open_parent(given.get("parent")),
        "max_pids": arguments.pid_count(given["max_pids"]),
        "grace": arguments.grace(given["grace"]),
        "affinity": arguments.affinity(given["affinity"]),
        "priority": arguments.priority(given["priority"]),
    }
