"""Those of ``Popen``'s options that the trampoline carries out, as plain values."""

from __future__ import annotations

import ctypes
import itertools
import operator
import os
import signal
import sys

assert sys.platform != "win32"

from collections.abc import Iterable
from typing import Any

IDENTITY_OPTIONS = ("extra_groups", "group", "user")
PROGRAM_OPTIONS = ("env", "executable", "shell")

Call = tuple[str, tuple[object, ...]]  # A function of `posix`, and its arguments.

_environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")


def identity_calls(options: dict[str, Any]) -> list[Call]:
    """Popen would make these before the join, which the other user may not be allowed."""
    calls: list[Call] = []
    if (groups := options.get("extra_groups")) is not None:
        if isinstance(groups, str):
            raise ValueError("extra_groups must be a list, not a string")
        try:
            calls.append(("setgroups", ([_id(group, "group") for group in groups],)))
        except OverflowError as error:
            raise ValueError(*error.args) from None  # As Popen has it.
    for kind, function in (("group", "setregid"), ("user", "setreuid")):
        if options.get(kind) is not None:
            calls.append((function, (_id(options[kind], kind),) * 2))
    return calls


def _id(value: object, kind: str) -> int:
    if isinstance(value, str):
        import grp
        import pwd

        return pwd.getpwnam(value).pw_uid if kind == "user" else grp.getgrnam(value).gr_gid
    if not isinstance(value, int):
        raise TypeError(f"a {kind} must be a name or a number, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"a {kind}'s number cannot be negative, and this is {value}")
    if value >= 2**32 - 1:
        raise OverflowError(f"{value} is too large for a {kind}'s number")
    return operator.index(value)


def program(args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The name that an error should give, and what to exec. ``None`` leaves it to Popen.

    That is for all that ``os.execve`` would refuse: mostly mistakes, which Popen reports best.
    """
    executable, env = options.get("executable"), options.get("env")
    try:
        argv = list(args) if isinstance(args, list) else [args]
        if options.get("shell"):
            if isinstance(args, os.PathLike):
                return None
            argv[:0] = [executable or "/bin/sh", "-c"]
        name = argv[0] if executable is None else executable
        words, path = [_plain(word) for word in argv], _plain(name)
        variables = _inherited() if env is None else {_plain(k): _plain(v) for k, v in env.items()}
        folders = [b""] if os.path.dirname(path) else map(_plain, os.get_exec_path(env))
        programs = [os.path.join(folder, path) for folder in folders]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    if not words[0] or any(not key or b"=" in key for key in variables):
        return None
    kept = () if options.get("restore_signals", True) else (signal.SIGPIPE, signal.SIGXFSZ)
    ignored = [int(number) for number in kept if signal.getsignal(number) == signal.SIG_IGN]
    sys.audit("subprocess.Popen", name, argv, options.get("cwd"), env)
    return name, {"programs": programs, "argv": words, "env": variables, "ignored": ignored}


def _plain(word: Any) -> bytes:
    if b"\0" in (encoded := bytes(os.fsencode(word))):
        raise ValueError("embedded null byte")
    return encoded


def _inherited() -> dict[bytes, bytes]:
    """C's environment, which is what a child gets. ``os.environ`` misses what ``putenv`` set."""
    slots = (_environ[index] for index in itertools.count()) if _environ else ()
    entries: Iterable[Any] = itertools.takewhile(lambda entry: entry is not None, slots)
    found: dict[bytes, bytes] = {}
    for key, equals, value in (entry.partition(b"=") for entry in entries):
        if key and equals:
            found.setdefault(key, value)
    return found
