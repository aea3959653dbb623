"""The kernel's small text files and descriptors. Every error names its file or its call."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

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
    fd = os.open(path, os.O_RDONLY)
    try:
        data = chunk = os.read(fd, _CHUNK)
        while chunk and (is_list or len(chunk) == _CHUNK):
            data += (chunk := os.read(fd, _CHUNK))
        return os.fsdecode(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, writing {value!r}", path) from None
    finally:
        os.close(fd)


def number(text: str) -> int | None:
    return None if text in ("", "max\n") else int(text)


def counters(text: str) -> dict[str, int]:
    """Lines of a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def above_stdio(fd: int) -> int:
    """In a daemon that has closed 0, 1 or 2, Popen would overwrite a descriptor found there."""
    if fd > 2:
        return fd
    try:
        return above_stdio(named(os.dup, fd))
    finally:
        os.close(fd)


def eventfd() -> int:
    return named(os.eventfd, 0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)


def take(eventfd: int) -> int:
    """Read and reset a non-blocking eventfd."""
    try:
        return os.eventfd_read(eventfd)
    except BlockingIOError:
        return 0
