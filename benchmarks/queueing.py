"""``Scheduler`` against GNU parallel, on commands that do nothing, with a slot for each core.

python -m benchmarks.queueing [COMMANDS]

Each is timed as a whole program, with its own start, and jobctl's source is compiled first, as
installing it would. It needs `parallel`.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jobctl
from benchmarks.timing import row

SECONDS = 60
OURS = """
import sys
from jobctl.scheduler import Scheduler
with Scheduler(capacity={"cpu": sys.argv[1]}) as node:
    tasks = [node.submit(["true"], resources={"requests": {"cpu": 1}}) for _ in sys.stdin]
assert all(task.result().returncode == 0 for task in tasks)
"""


def timed(command: list[str], count: int) -> tuple[float, float]:
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, input=b"x\n" * count, check=True)
    return time.perf_counter() - wall, sum(os.times()[2:4]) - cpu


def main(count: int) -> None:
    compileall.compile_dir(Path(jobctl.__file__).parent, quiet=2)
    slots = str(len(os.sched_getaffinity(0)))
    commands = [sys.executable, "-c", OURS, slots], ["parallel", "-j", slots, "-N0", "true"]
    rounds, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        rounds.append([timed(command, count) for command in commands])
    # The two are close enough for the best round alone to mislead.
    figures = ("wall time", 0, min), ("median wall time", 0, statistics.median), ("CPU", 1, min)
    for title, index, pick in figures:
        ours, theirs = (pick([each[side][index] for each in rounds]) for side in (0, 1))
        row(f"`Scheduler`, {count} x `true`, {title}", "GNU parallel", ours, theirs)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
