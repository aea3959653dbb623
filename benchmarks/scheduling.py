"""Whether a long queue or many quotas slow the scheduler, and how soon a freed slot is refilled.

    python -m benchmarks.scheduling

It runs over 20,000 real commands, each in a job of its own, and takes a few minutes.
"""

import contextlib
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import jobctl
from jobctl.scheduler import Isolator, Scheduler

ECHO = ["cmd", "/c", "echo."] if sys.platform == "win32" else ["echo"]
MEMORY: dict[str, Callable[[int], int]] = {
    "equal": lambda i: 2**20,
    "distinct": lambda i: 2**20 + i,
}


class Stopwatch(Isolator):
    """Holds the first task back until all are queued, and notes when each slot is freed."""

    def __init__(self) -> None:
        self.all_queued = threading.Event()
        self.prepared: list[float] = []
        self.freed: list[float] = []

    @contextlib.contextmanager
    def isolate(self, job: jobctl.Job, resources: jobctl.Resources) -> Iterator[None]:
        self.all_queued.wait()
        self.prepared.append(time.perf_counter())
        yield
        self.freed.append(time.perf_counter())


def measure(sizes: tuple[int, ...] = (1_000, 10_000)) -> dict[str, dict[str, float]]:
    """For each kind of queue and each size, figures in milliseconds per task."""
    figures = {
        f"{size:,} {kind}": _drain(size, memory)
        for kind, memory in MEMORY.items()
        for size in sizes
    }
    wall, cpu = time.perf_counter(), time.process_time()
    for i in range(sizes[0]):
        jobctl.run(ECHO, resources=_block(MEMORY["equal"](i)), stdout=subprocess.PIPE)
    return figures | {"jobctl.run in a loop": _per_task(wall, cpu, sizes[0])}


def _drain(size: int, memory: Callable[[int], int]) -> dict[str, float]:
    """One slot, so that each start has one end to be measured from."""
    stopwatch, spoke = Stopwatch(), list[float]()

    def note(*_: object) -> None:
        spoke.append(time.perf_counter())

    wall, cpu = time.perf_counter(), time.process_time()
    with Scheduler(isolation=["cpu", "mem", stopwatch], capacity={"cpu": 1}) as node:
        tasks = [
            node.submit(ECHO, resources=_block(memory(i)), on_output=note) for i in range(size)
        ]
        stopwatch.all_queued.set()
    figures = _per_task(wall, cpu, size)
    assert all(task.result().returncode == 0 for task in tasks)

    for name, moments in (("refilled", stopwatch.prepared), ("first output", spoke)):
        pairs = zip(stopwatch.freed[:-1], moments[1:], strict=True)
        gaps = [1000 * (start - end) for end, start in pairs]
        figures[name] = statistics.median(gaps)
        figures[f"{name} p99"] = statistics.quantiles(gaps, n=100)[-1]
    return figures


def per_namespace(count: int) -> float:
    """Milliseconds of CPU to submit and cancel a task, with one in each of so many quotas."""
    quotas = {f"team-{i}": {"pods": 1} for i in range(count)}
    with Scheduler(capacity={"cpu": 1}, quotas=quotas) as node:
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        cpu = time.process_time()
        tasks = [node.submit(sleep, resources=_block(1), namespace=name) for name in quotas]
        for task in reversed(tasks):
            task.kill()
        return 1000 * (time.process_time() - cpu) / count


def _block(memory: int) -> dict[str, dict[str, int]]:
    return {"requests": {"cpu": 1, "memory": memory}}


def _per_task(wall: float, cpu: float, count: int) -> dict[str, float]:
    return {
        "wall": 1000 * (time.perf_counter() - wall) / count,
        "cpu": 1000 * (time.process_time() - cpu) / count,
    }


if __name__ == "__main__":
    print("| Queue | Wall | Our CPU | Refilled | p99 | First output | p99 |")
    print("|---|---|---|---|---|---|---|")
    for queue, row in measure().items():
        print(f"| {queue} |", *(f"{ms:.1f} |" for ms in row.values()))
    for count in 300, 3_000:
        print(f"{count:,} namespaces: {per_namespace(count):.2f} ms of CPU to submit and cancel")
