"""How long a job waited for a processor, which is CPU that it wanted and did not get."""

import contextlib
import os
import sys

from .. import Job

_LEAST_CORES = 0.005
_MOST_THREADS = 64


class Waiting:
    """Linux counts each thread's time on a processor and in the queue for one.

    Those of threads that have exited are lost. So the live ones, or some of them, give a
    proportion, which is taken to hold for the whole job.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._before: dict[str, tuple[int, int]] = {}
        self._proportion = 0.0

    def cores(self, used: float) -> float:
        """The cores that it waited for since the last call, given those that it used."""
        if sys.platform != "linux" or used < _LEAST_CORES:
            return 0
        now: dict[str, tuple[int, int]] = {}
        with contextlib.suppress(OSError, ValueError):  # The job has been closed.
            for pid in reversed(self._job.pids()):  # The newest do the work, as a rule.
                now |= _times(pid, _MOST_THREADS - len(now))
        ran = waited = 0
        for thread, (running, waiting) in now.items():
            ran_before, waited_before = self._before.get(thread, (0, 0))
            ran, waited = ran + running - ran_before, waited + waiting - waited_before
        self._before = now
        if ran > 0:
            self._proportion = max(waited / ran, 0)
        return used * self._proportion


def _times(pid: int, most: int) -> dict[str, tuple[int, int]]:
    times = {}
    with contextlib.suppress(OSError):  # It has exited, or this kernel does not count.
        for thread in os.listdir(f"/proc/{pid}/task")[:most] if most else ():
            with open(f"/proc/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
                running, waiting, _ = map(int, file.read().split())
            times[thread] = running, waiting
    return times
