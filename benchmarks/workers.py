"""A WorkerPool, against pebble and ProcessPoolExecutor. `--tiny` only shows that it runs.

Each time is for a whole pool, from its start to its end. Only jobctl's workers have limits. The
peers fork, and so inherit the imports and the array that jobctl's workers have to load.
"""

import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pebble

import jobctl
from benchmarks.timing import duration, row, where

IS_TINY = "--tiny" in sys.argv
ROUNDS, CALLS, FITS, ROWS = (1, 20, 2, 500) if IS_TINY else (3, 2000, 60, 250_000)
QUEUES = (10, 100) if IS_TINY else (1000, 100_000)
WORKERS, TIMEOUT = len(os.sched_getaffinity(0)), 600
FORK = multiprocessing.get_context("fork")

Function = Callable[[Any], object]


def pool() -> jobctl.WorkerPool:
    return jobctl.WorkerPool(WORKERS, cpu=1, memory="1Gi", timeout=TIMEOUT, best_effort=True)


def submitted(function: Function, items: Sequence[Any]) -> list[object]:
    with pool() as workers:
        return [each.result() for each in [workers.submit(function, item) for item in items]]


def swept(function: Function, items: Sequence[Any]) -> list[object]:
    with pool() as workers:
        return [result.value for result in workers.sweep(function, items)]


def with_pebble(function: Function, items: Sequence[Any]) -> list[object]:
    with pebble.ProcessPool(WORKERS, context=FORK) as workers:
        futures = [workers.schedule(function, [item], timeout=TIMEOUT) for item in items]
        return [each.result() for each in futures]


def with_executor(function: Function, items: Sequence[Any]) -> list[object]:
    with ProcessPoolExecutor(WORKERS, FORK) as workers:
        return list(workers.map(function, items))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(
    work: str, ways: list[Any], function: Function, items: Sequence[Any], rounds: int
) -> None:
    runs = [functools.partial(way, function, items) for way in (*ways, with_pebble, with_executor)]
    times = [[seconds(run) for run in runs] for _ in range(rounds)]
    *ours, pebbles, executors = map(min, zip(*times, strict=True))
    for way, best in zip(ways, ours, strict=True):
        name = f"{work}, by `{'submit' if way is submitted else 'sweep'}`"
        row(name, "pebble", best, pebbles)
        row(name, "`ProcessPoolExecutor`", best, executors)


def cost_of_a_call(queued: int) -> float:
    """In warm workers. A sweep queues all of its calls at once."""
    with pool() as workers:
        list(workers.map(time.sleep, [0.2] * WORKERS))
        return (
            seconds(lambda: [result.value for result in workers.sweep(abs, range(queued))]) / queued
        )


def ridge(alpha: float) -> float:
    return float(Ridge(alpha).fit(X, y).score(X, y))


def logistic(strength: float) -> float:
    labels = y > y.mean()
    return float(LogisticRegression(C=1 / strength).fit(X, labels).score(X, labels))


if __name__ == "__main__":
    compare(f"{CALLS:,} trivial calls", [submitted, swept], abs, range(CALLS), 3 * ROUNDS)
    few, many = (min(cost_of_a_call(size) for _ in range(ROUNDS)) for size in QUEUES)
    against = f"of {QUEUES[0]:,}: {duration(few)} | {many / few:.2f}x as long"
    print(f"| One call of {QUEUES[1]:,} queued | {where()} | {duration(many)} | {against} |")
    # Only now, since they would slow the peers' forks above.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As jobctl has it under a cap of one core.
    import numpy as np
    from sklearn.linear_model import LogisticRegression, Ridge

    X = np.random.default_rng(0).random((ROWS, 100))
    y = np.sin(X).sum(axis=1)
    for fit, rounds in (ridge, ROUNDS), (logistic, 1):
        work = f"{FITS} {fit.__name__} fits on {X.nbytes / 1e6:.3g} MB"
        compare(work, [swept], fit, range(1, FITS + 1), rounds)
