"""What ``run`` says about a command that has ended."""

import signal
import sys

from .. import Limits, RunResult
from . import console

_FIELDS = (
    "args",
    "returncode",
    "reason",
    "wall_seconds",
    "cpu_seconds",
    "peak_memory_bytes",
    "leftover_pids",
    "unenforced",
)


def as_dict(result: RunResult, limits: Limits) -> dict[str, object]:
    return {**{name: getattr(result, name) for name in _FIELDS}, "limits": limits}


def as_line(
    result: RunResult, limits: Limits, timeout: float | None, cpu_timeout: float | None
) -> str:
    usage = [f"wall {result.wall_seconds:.2f} s"]
    if result.cpu_seconds is not None:
        usage.append(f"CPU {result.cpu_seconds:.2f} s")
    if result.peak_memory_bytes is not None:
        usage.append(f"peak memory {result.peak_memory_bytes / 2**20:.1f}Mi")

    parts = [_outcome(result, limits, timeout, cpu_timeout), ", ".join(usage)]
    if in_effect := console.describe_limits(limits):
        parts.append(f"limits: {in_effect}")
    if result.unenforced:
        parts.append(f"not enforced: {', '.join(sorted(result.unenforced))}")
    if result.leftover_pids:
        parts.append(f"leftover processes killed: {len(result.leftover_pids)}")
    return "; ".join(parts)


def _outcome(
    result: RunResult, limits: Limits, timeout: float | None, cpu_timeout: float | None
) -> str:
    if result.reason == "oom":
        # A refused commit never shows in the peak, which would otherwise seem to contradict us.
        counted = " (Windows counts commit, touched or not)" if sys.platform == "win32" else ""
        return f"oom: hit the memory limit of {limits.memory}{counted}"
    if result.reason == "timeout":
        return f"timeout: hit the time limit of {timeout:g} s"
    if result.reason == "cpu_timeout":
        return f"cpu_timeout: hit the CPU time limit of {cpu_timeout:g} s"
    code = result.returncode
    if code < 0:
        return f"{result.reason} with signal {-code} ({signal.strsignal(-code)})"
    return f"{result.reason} with code {hex(code) if code >= 2**31 else code}"
