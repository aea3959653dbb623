"""How near a result's peak and `recommend()` come to the smallest memory limit that works.

    python -m benchmarks.advice [WORKLOAD ...]

It needs a kernel that enforces limits, a C compiler, tar and numpy, and takes a few minutes.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jobctl
from jobctl import monitor

MI = 1 << 20
TRIES = 3  # A limit works if so many runs in a row succeed under it.
SLOWDOWN = 1.5  # A run that takes this many times as long is not at its usual speed.

NUMPY = """
import numpy
matrix = numpy.random.default_rng(0).random((1500, 1500))
numpy.linalg.svd(matrix @ matrix.T)
"""
POOL = """
import concurrent.futures, random

def median(seed):
    generator = random.Random(seed)
    return sorted(generator.random() for _ in range(1_000_000))[500_000]

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(4) as pool:
        list(pool.map(median, range(12)))
"""
SPIKE = """
import time
time.sleep(0.5)
spike = b"x" * (48 << 20)
del spike
time.sleep(0.5)
"""


class Row(NamedTuple):
    """In Mi. `peak` is the result's."""

    peak: int
    advised: int
    smallest: int
    succeeds: bool

    @property
    def is_close(self) -> bool:
        is_true = abs(self.peak - self.smallest) <= max(0.15 * self.smallest, 8)
        return is_true and self.advised <= max(1.5 * self.smallest, self.smallest + 16)


def measure(names: Sequence[str] = ()) -> dict[str, Row]:
    """A row for each of the named workloads, or for all."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        commands = dict(_workloads())
        if unknown := set(names) - set(commands):
            raise ValueError(f"no workload {min(unknown)!r}; there are: {', '.join(commands)}")
        return {name: _measure(commands[name]) for name in names or commands}


def _workloads() -> Iterator[tuple[str, list[str]]]:
    functions = (
        f"double f{n}(double *v, int k) {{ double s = {n}; "
        f"for (int i = 0; i < k; i++) s += v[i] * v[(i + {n}) % k]; return s; }}\n"
        for n in range(1000)
    )
    Path("source.c").write_text("".join(functions))
    yield "compile", ["cc", "-O2", "-g", "-c", "source.c", "-o", "output"]
    library = sysconfig.get_path("stdlib")
    yield "archive", ["tar", "-cf", "output", "--exclude=site-packages", "-C", library, "."]
    for name, code in {"numpy": NUMPY, "pool": POOL, "spike": SPIKE}.items():
        Path(f"run_{name}.py").write_text(code)
        yield name, [sys.executable, f"run_{name}.py"]


def _measure(command: list[str]) -> Row:
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"this workload needs {command[0]}")
    with jobctl.Job() as job, monitor.record(job) as recording:
        first = _run(job, command)
    with jobctl.Job() as job:
        plain = _run(job, command)
    plain.check_returncode()
    advice = recording.recommend()
    timeout = SLOWDOWN * max(first.wall_seconds, plain.wall_seconds) + 0.5

    def works(resources: jobctl.Resources) -> bool:
        for _ in range(TRIES):
            with jobctl.Job(resources=resources) as job:
                if _run(job, command, timeout).returncode:
                    return False
        return True

    advised = advice.limits["memory"].value // MI
    succeeds = works(advice)
    fails, passes = (0, advised) if succeeds else (advised, 4 * advised)
    while passes - fails > 1:
        middle = (fails + passes) // 2
        if works(jobctl.Resources(limits={"memory": middle * MI})):
            passes = middle
        else:
            fails = middle
    return Row(round(plain.peak_memory_bytes / MI), advised, passes, succeeds)


def _run(job: jobctl.Job, command: list[str], timeout: float | None = None) -> jobctl.RunResult:
    with contextlib.suppress(FileNotFoundError):
        os.remove("output")  # So that each run pays for the cache of what it writes.
    return job.run(command, timeout=timeout, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    rows = measure(sys.argv[1:])
    print("| Workload | Smallest that works | The result's peak | Advised limit | Under that |")
    print("|---|---|---|---|---|")
    for name, row in rows.items():
        outcome = "succeeds" if row.succeeds else "FAILS"
        print(f"| {name} | {row.smallest}Mi | {row.peak}Mi | {row.advised}Mi | {outcome} |")
    sys.exit(not all(row.succeeds and row.is_close for row in rows.values()))
