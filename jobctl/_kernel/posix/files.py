"""The kernel's small text files. Every error names its file or its call."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from collections.abc import Callable
from typing import TypeVar

from .reserve import with_file

T = TypeVar("T")

_CHUNK = 1 << 14


def named(call: Callable[..., T], *args: object) -> T:
    """Make a system call that has no path by which its error could be placed."""
    try:
        return call(*args)
    except OSError as error:
        raise OSError(error.errno, f"{call.__name__}: {error.strerror}") from None


def read(path: str, *, is_list: bool = True) -> str:
    """The kernel gives a list a page at a time, but anything else whole, which saves a call."""

    def read_all(fd: int) -> str:
        try:
            data = chunk = os.pread(fd, _CHUNK, 0)
            while chunk and (is_list or len(chunk) == _CHUNK):
                data += (chunk := os.pread(fd, _CHUNK, len(data)))
        except OSError as error:
            raise _about(error, path) from None
        return os.fsdecode(data)

    return with_file(path, os.O_RDONLY, read_all)


def write(path: str, value: object) -> None:
    def write_all(fd: int) -> None:
        try:
            os.write(fd, str(value).encode())
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}, writing {value!r}", path) from None

    with_file(path, os.O_WRONLY, write_all)


def _about(error: OSError, path: str) -> OSError:
    """Reads run in the caller's thread, where an OSError with no errno is a signal handler's."""
    return error if error.errno is None else OSError(error.errno, error.strerror, path)


def number(text: str) -> int | None:
    return None if text in ("", "max\n") else int(text)


def counters(text: str) -> dict[str, int]:
    """Lines of a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
