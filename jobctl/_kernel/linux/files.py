"""Reading and writing the kernel's small text files. Every error names its file."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"


def read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(fd, 1 << 14), b"")))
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


def counters(text: str) -> dict[str, int]:
    """Lines of a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def above_stdio(fd: int) -> int:
    """In a daemon that has closed 0, 1 or 2, Popen would overwrite a descriptor found there."""
    if fd > 2:
        return fd
    try:
        return above_stdio(os.dup(fd))
    finally:
        os.close(fd)


def take(eventfd: int) -> int:
    """Read and reset a non-blocking eventfd."""
    try:
        return os.eventfd_read(eventfd)
    except BlockingIOError:
        return 0
