"""The watch among idle jobs and other processes: python -m benchmarks.crowding [CROWD [RUNS]]"""

import contextlib
import subprocess
import sys
import time
import warnings
from statistics import median

import psutil

import jobctl
from benchmarks.overshoot import ALLOCATOR

SLEEP = ["sleep", "3600"]
OWNER = """
import sys, time, jobctl
jobs = [jobctl.Job() for _ in range(int(sys.argv[1]))]
print(*(job.popen(["sleep", "3600"]).pid for job in jobs), flush=True)
time.sleep(3600)
"""


def overshoots(runs: int) -> list[int]:
    """In Mi. The allocator sleeps first, so that it has to be noticed among the idle."""
    found = []
    for run in range(runs):
        code = f"import time; time.sleep({0.3 + run / runs / 5})\n{ALLOCATOR}"
        options = {"memory": "100Mi", "best_effort": True, "stdout": subprocess.PIPE}
        result = jobctl.run([sys.executable, "-S", "-c", code], **options)
        assert result.reason == "oom"
        found.append(max(result.peak_memory_bytes >> 20, 4 * len(result.stdout)) - 100)
    return found


def cores_to_watch(seconds: float) -> float:
    began = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - began) / seconds


def cores_to_walk(pids: list[int]) -> float:
    """What it would take psutil to read the same processes ten times a second."""
    processes = [psutil.Process(pid) for pid in pids]
    began = time.process_time()
    psutil.Process().children(recursive=True)
    for process in processes:
        with process.oneshot():
            process.cpu_times(), process.memory_info()
    return 10 * (time.process_time() - began)


def seconds_to_end(count: int) -> float:
    command = [sys.executable, "-c", OWNER, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        assert len(owner.stdout.readline().split()) == count
        began = time.perf_counter()
        owner.kill()
        owner.stdout.read()  # Every command holds this pipe.
        return time.perf_counter() - began


def main(crowd: int = 1000, runs: int = 20) -> None:
    warnings.simplefilter("ignore", jobctl.UnenforcedLimitWarning)
    alone = overshoots(runs)
    with contextlib.ExitStack() as stack:
        pids = []
        for _ in range(crowd):
            other = stack.enter_context(subprocess.Popen(SLEEP))
            stack.callback(other.kill)
            job = jobctl.Job(memory="100Mi", best_effort=True)
            pids.append(stack.enter_context(job.popen(SLEEP)).pid)
            stack.callback(job.close)
        crowded = overshoots(runs)
        ours, theirs = cores_to_watch(runs / 4), cores_to_walk(pids)
        ending = seconds_to_end(min(crowd, 100))
    print(f"| | With {crowd:,} idle jobs and {crowd:,} other processes | Against | Ratio |")
    print("|---|---|---|---|")
    for name, pick in ("Median", median), ("Largest", max):
        many, one = pick(crowded), pick(alone)
        print(f"| {name} overshoot of 100Mi | {many:g}Mi | alone: {one:g}Mi |", end=" ")
        print(f"{many / one:.2g} |" if one else "|")
    print(f"| Cores spent watching | {ours:.3f} | psutil: {theirs:.3f} | {ours / theirs:.2g} |")
    print(f"| {min(crowd, 100)} jobs end after their owner | {ending:.2f} s | | |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
