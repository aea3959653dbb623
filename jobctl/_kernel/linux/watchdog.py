"""Ending jobs when their owner dies, which Linux does not do by itself.

One shell per owner blocks on a pipe that only the owner holds. When the pipe closes, it reads a
table of groups from a memory file that the owner has kept up to date, and ends them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import subprocess
import sys

assert sys.platform == "linux"

from ..forks import after_fork, no_fork
from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .cgroup import Cgroup

# It goes into the background so as not to be our child: os.wait() and tree killers pass it by.
# The inode check keeps it off a new job that has taken a dead one's name.
_SCRIPT = r"""
table=/proc/self/fd/8
strike() {
    echo 0 >"$1/pids.max"
    echo 1 >"$1/cgroup.kill" || while read -r pid; do
        [ "$pid" -gt 0 ] && kill -KILL "$pid"
    done <"$1/cgroup.procs"
    echo max >"$1/cpu.max" || echo -1 >"$1/cpu.cfs_quota_us"
    for inner in "$1"/*/; do
        [ -d "$inner" ] && strike "${inner%/}"
    done
}
watch() {
    read -r _
    while read -r verb inode group; do
        [ "$verb" = end ] && strike "$group"
    done <"$table"
    while read -r verb inode group; do
        case $verb in end) tries=100 ;; tidy) tries=5 ;; *) continue ;; esac
        while [ $((tries -= 1)) -ge 0 ] && [ "$(find "$group" -prune -inum "$inode")" ]; do
            if [ "$verb" = end ]; then
                strike "$group"
                find "$group" -depth -type d -exec rmdir {} +
            else
                rmdir "$group/jobctl.leaf"; rmdir "$group"
            fi && break
            sleep 0.1
        done
    done <"$table"
}
exec 9<&0 8<&1 >/dev/null
watch <&9 &
"""


class _Watchdog:
    def __init__(self) -> None:
        # Not os.memfd_create: Pythons built for old C libraries leave it out.
        table = ctypes.CDLL(None, use_errno=True).memfd_create(b"jobctl-watchdog", 1)
        if table < 0:
            raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
        self._table = files.above_stdio(table)
        self._size = 0
        self._free: dict[int, list[int]] = {}  # Offsets of blanked entries, by their length.
        self._pipe: int | None = None

    def keep_running(self) -> None:
        if self._pipe is not None:
            check = select.poll()
            check.register(self._pipe, 0)
            if not check.poll(0):  # An error would mean that the reader has been killed.
                return
            os.close(self._pipe)
            self._pipe = None
        with contextlib.ExitStack() as always, contextlib.ExitStack() as undo:
            reader, writer = files.named(os.pipe)
            always.callback(os.close, reader)
            writer = files.above_stdio(writer)
            undo.callback(os.close, writer)
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "jobctl-watchdog", str(os.getpid())],
                stdin=reader,
                stdout=self._table,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
                start_new_session=True,  # Or it would die with the owner's process group.
                check=True,
            )
            self._pipe = writer
            undo.pop_all()

    def add(self, text: bytes) -> int:
        free = self._free.setdefault(len(text), [])
        if free:
            offset = free.pop()
        else:
            offset, self._size = self._size, self._size + len(text)
        files.named(os.pwrite, self._table, text, offset)
        return offset

    def blank(self, offset: int, length: int) -> None:
        files.named(os.pwrite, self._table, b"\n".rjust(length), offset)
        self._free[length].append(offset)

    def abandon(self) -> None:
        os.close(self._table)
        if self._pipe is not None:
            os.close(self._pipe)


_watchdog: _Watchdog | None = None


class Order:
    """What is to happen to some groups if this process dies: "end" them, or "tidy" if empty."""

    def __init__(self, verb: str, groups: list[Cgroup]) -> None:
        global _watchdog
        text = os.fsencode("".join(f"{verb} {g.inode} {g.path}\n" for g in reversed(groups)))
        with no_fork:
            self._watchdog = _watchdog = _watchdog or _Watchdog()
            self._watchdog.keep_running()
            self._place = self._watchdog.add(text), len(text)

    def cancel(self) -> None:
        with no_fork:
            if self._watchdog is _watchdog:
                self._watchdog.blank(*self._place)


@after_fork
def _let_go() -> None:
    global _watchdog
    if _watchdog:
        _watchdog.abandon()  # A child that held the pipe would keep its parent's jobs alive.
    _watchdog = None
