"""Running the few programs that jobctl needs for itself."""

from __future__ import annotations

import _thread
import os
import subprocess
import sys

assert sys.platform == "linux"

from typing import Any

from ..._runtime.locks import about_to_exec, no_fork

SHELL = "/bin/sh"


def _search_path() -> str:
    return f"{os.defpath}:{os.environ.get('PATH', '')}"


def has_shell_with(*tools: str) -> bool:
    """A distroless image has no shell, and a minimal one may have no ``find``."""
    folders = _search_path().split(":")
    return os.access(SHELL, os.X_OK) and all(
        any(os.access(f"{folder}/{tool}", os.X_OK) for folder in folders) for tool in tools
    )


def run(args: list[str], env: dict[str, str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    """Run a program that shares no stream, directory or terminal with the host."""
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | options
    with no_fork:  # Another thread's fork would hold this one's pipes open.
        about_to_exec.add(_thread.get_ident())  # gevent's Popen runs the fork hooks.
        try:
            return subprocess.run(
                args,
                cwd="/",
                env={"PATH": _search_path(), **env},
                start_new_session=True,  # Or it would die with the owner's process group.
                **options,
            )
        finally:
            about_to_exec.discard(_thread.get_ident())
