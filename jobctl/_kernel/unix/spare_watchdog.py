"""The watchdog's script again, for a system that has Python but no shell or no tools for one.

``watch`` runs in a bare interpreter that was sent its code, so it uses no global of this module.
"""

from __future__ import annotations

import marshal
import sys

assert sys.platform == "linux"


def watch() -> None:
    import os
    import sys
    import time

    def read(path: str) -> str:
        try:
            with open(path, "rb") as file:
                return os.fsdecode(file.read())
        except OSError:
            return ""

    def attempt(call: object, *args: object) -> None:
        try:  # noqa: SIM105  # Importing contextlib would add to its memory.
            call(*args)  # type: ignore[operator]
        except OSError:
            pass

    def write(path: str, value: bytes) -> None:
        file = os.open(path, os.O_WRONLY)
        attempt(os.write, file, value)
        os.close(file)

    def enter(group: str, inode: str) -> bool:
        try:
            os.chdir(group)
            return os.stat(".").st_ino == int(inode)
        except OSError:
            return False

    def kill_all() -> None:
        for folder, _, _ in os.walk("."):
            attempt(write, f"{folder}/pids.max", b"0")
            attempt(write, f"{folder}/cgroup.kill", b"1")
            for pid in filter(None, map(int, read(f"{folder}/cgroup.procs").split())):
                attempt(os.kill, pid, 9)
            attempt(write, f"{folder}/freezer.state", b"THAWED")
            attempt(write, f"{folder}/cpu.max", b"max")
            attempt(write, f"{folder}/cpu.cfs_quota_us", b"-1")

    def has_mark(pid: str, mark: str) -> bool:
        limits = read(f"/proc/{pid}/limits").partition("Max file locks")[2]
        return mark in limits.split()[:2] and "jobctl-watchdog" not in read(f"/proc/{pid}/cmdline")

    def kill_marked(mark: str) -> None:
        for _ in range(10):
            marked = [pid for pid in os.listdir("/proc") if pid.isdigit() and has_mark(pid, mark)]
            if not marked:
                break
            for pid in marked:
                attempt(os.kill, int(pid), 9)
            time.sleep(0.05)

    def remove(verb: str, inode: str, group: str) -> None:
        for _ in range(100 if verb == "end" else 5):
            if not enter(group, inode):
                break
            if verb == "end":
                kill_all()
            inner = [folder for folder, _, _ in os.walk(".", topdown=False)][:-1]
            for folder in inner if verb == "end" else ["jobctl.leaf"]:
                attempt(os.rmdir, folder)
            if enter(group, inode):
                attempt(os.rmdir, group)
            if enter(group, inode):
                time.sleep(0.1)

    if os.fork():
        return
    os.read(0, 1)
    while os.environ["TABLE_NAME"] in read(f"/proc/{sys.argv[-1]}/maps"):
        time.sleep(0.2)
    lines = read("/proc/self/fd/1").split("\n")
    orders = [line.strip().split(" ", 2) for line in lines if line.strip()]
    for verb, *words in orders:
        if verb == "marked":
            kill_marked(*words)
        elif verb == "end" and enter(words[1], words[0]):
            kill_all()
    for verb, *words in orders:
        if verb != "marked":
            remove(verb, *words)


def command(interpreter: str) -> tuple[list[str], dict[str, str]]:
    """The arguments, and the variables that carry the code."""
    source = "import marshal, os; exec(marshal.loads(bytes.fromhex(os.environ['CODE'])))"
    return [interpreter, "-I", "-S", "-c", source], {"CODE": marshal.dumps(watch.__code__).hex()}
