"""Holding many live jobs and polling them at 10 Hz. The cost of each should not grow."""

import resource
import time
import tracemalloc
from contextlib import ExitStack

import psutil

import jobctl
from benchmarks.timing import duration

POLL_SECONDS = 5


def measure(count: int) -> None:
    process, sample = psutil.Process(), jobctl.Accounting()
    with ExitStack() as stack:
        descriptors, start = process.num_fds(), time.perf_counter()
        jobs = [stack.enter_context(jobctl.Job(cpu=1, memory="64Mi")) for _ in range(count)]
        # Kept, since every Popen polls all the running ones that have been dropped.
        sleepers = [job.popen(["sleep", "600"]) for job in jobs]
        starting = time.perf_counter() - start
        stack.enter_context(jobctl.Watcher(*jobs))
        time.sleep(1)
        descriptors = process.num_fds() - descriptors

        start = time.process_time()  # Of every thread, so the watcher's work counts.
        for _ in range(10 * POLL_SECONDS):
            for job in jobs:
                job.query_accounting(into=sample)
            time.sleep(0.1)
        polling = (time.process_time() - start) / (10 * POLL_SECONDS)
        start = time.perf_counter()
    closing = time.perf_counter() - start
    assert all(sleeper.wait() for sleeper in sleepers)
    times = " | ".join(duration(seconds / count) for seconds in (starting, polling, closing))
    print(f"| {count:,} | {times} | {python_bytes(count):,} | {descriptors / count:.0f} |")


def python_bytes(count: int) -> int:
    """Apart from the timing, which tracing would slow."""
    tracemalloc.start()
    with ExitStack() as stack:
        jobs = [stack.enter_context(jobctl.Job(cpu=1, memory="64Mi")) for _ in range(count)]
        stack.enter_context(jobctl.Watcher(*jobs))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return held // count


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    jobctl.run(["true"])
    print("| Jobs | Make and start | Poll | Close | Python bytes | Descriptors |")
    print("|---|---|---|---|---|---|")
    for count in 100, 1000:
        measure(count)
