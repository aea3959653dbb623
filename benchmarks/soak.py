"""Thousands of cycles of create, run and close. Exits with 1 if anything has leaked."""

import sys
import threading
import time

import jobctl
from benchmarks.timing import where
from tests.bed import cgroups
from tests.workloads import DESERTER, SLEEP, WINDOWS, child_pids, exits, open_handles

CYCLES = 1000 if WINDOWS else 10_000


def cycle(number: int) -> None:
    with jobctl.Job(cpu=1, memory="256Mi", name=f"soak-{number}") as job, jobctl.Watcher(job):
        if number % 10 == 0:
            assert job.run(DESERTER, capture_output=True).leftover_pids
        elif number % 10 == 1:
            assert job.run(SLEEP, timeout=0).reason == "timeout"
        else:
            assert job.run(exits(3), capture_output=True, input=b"").returncode == 3


def census() -> dict[str, int]:
    time.sleep(1)  # Threads that have been told to end.
    groups = [] if WINDOWS else [group for top in cgroups.own() for group in cgroups.beneath(top)]
    return {
        "handles" if WINDOWS else "descriptors": open_handles(),
        "threads": threading.active_count(),
        "groups": len(groups) + sum(name.startswith("soak-") for name in jobctl.list_jobs()),
        "children": len(child_pids()),
    }


if __name__ == "__main__":
    for number in range(10):
        cycle(number)
    before = census()
    for number in range(CYCLES):
        cycle(number)
    after = census()
    figures = ", ".join(f"{name} {before[name]} to {after[name]}" for name in before)
    print(f"{where()}, {CYCLES:,} cycles: {figures}")
    sys.exit(any(after[name] > before[name] for name in before))
