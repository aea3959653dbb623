"""Turning a job's counters into samples."""

from __future__ import annotations

import time
from typing import NamedTuple

from .. import Job
from ._need import Pace, cache_of, need_between
from ._samples import Sample, highest

_PERIOD_SECONDS = 0.1  # Linux's, for `throttled_periods`.
_NEAR_THE_CAP = 0.9


class _Clocks(NamedTuple):
    seconds: float
    cpu_seconds: float
    throttled_periods: int | None


class Sampler:
    """For one thread at a time. A query that fails loses nothing: the next one covers for it."""

    def __init__(self, job: Job, interval: float) -> None:
        self._job, self._interval = job, interval
        # Not monotonic(), which moves in steps of 16 ms on Windows before Python 3.13.
        self._started = time.perf_counter()
        self._first = self._earlier = self._last = self._read_clocks()
        self._oom_events = job.oom_events or 0
        self._first_memory = self._memory = job.query_memory()
        self._looked = 0.0
        self._need: int | None = None
        self._has_seen_a_process = False
        self._pace = Pace()
        self._limits = job.limits

    def now(self) -> float:
        return time.perf_counter() - self._started

    @property
    def sampled(self) -> float:
        return self._last.seconds

    @property
    def next_look(self) -> float:
        return self._looked + self._pace.pause

    def look(self) -> None:
        """Read memory alone, towards the next sample."""
        before, memory, now = self._memory, self._job.query_memory(), self.now()
        self._need = highest((self._need, need_between(before, memory)))
        self._pace.note(before, memory, now - self._looked)
        self._memory, self._looked = memory, now

    def sample(self, *, is_last: bool = False) -> tuple[Sample, float]:
        """The time since the last sample, and for how many seconds of it the CPU cap bound."""
        self.look()
        processes = len(self._job.pids())
        self._limits = self._job.limits
        self._has_seen_a_process |= processes > 0
        clocks = self._read_clocks()
        if is_last and self._missed_the_whole_run(clocks):
            self._need = (self._memory.peak_bytes or 0) - cache_of(self._first_memory)

        # CPU time moves in ticks, so the rate over a sliver of an interval could be anything.
        is_sliver = clocks.seconds - self._last.seconds < self._interval / 2
        since = self._earlier if is_sliver else self._last
        cores = max(clocks.cpu_seconds - since.cpu_seconds, 0) / (clocks.seconds - since.seconds)
        sample = self._finish(clocks.seconds, cores, processes)
        throttled_seconds = _throttled_seconds(self._last, clocks, sample)
        self._earlier, self._last = self._last, clocks
        return sample, throttled_seconds

    def remainder(self) -> Sample | None:
        """What is known of the time since the last sample, once the job has gone."""
        sample = self._finish(self.now(), 0.0, 0)
        return sample if sample.memory_bytes is not None or sample.oom_events else None

    def _finish(self, seconds: float, cores: float, processes: int) -> Sample:
        oom_events, cpu, memory = self._job.oom_events or 0, self._limits.cpu, self._limits.memory
        sample = Sample(
            seconds,
            cores,
            self._need,
            processes,
            cpu_limit=None if cpu is None else float(cpu),
            memory_limit=None if memory is None else memory.value,
            oom_events=oom_events - self._oom_events,
        )
        self._need, self._oom_events = None, oom_events
        return sample

    def _read_clocks(self) -> _Clocks:
        cpu = self._job.query_accounting()
        return _Clocks(self.now(), cpu.cpu_seconds, cpu.throttled_periods)

    def _missed_the_whole_run(self, clocks: _Clocks) -> bool:
        """Whether all that we know of a run's memory is that it stayed under an earlier peak."""
        peak = self._memory.peak_bytes
        has_run = clocks.cpu_seconds > self._first.cpu_seconds
        is_old_peak = peak is not None and peak == self._first_memory.peak_bytes
        return has_run and is_old_peak and not self._has_seen_a_process


def _throttled_seconds(before: _Clocks, now: _Clocks, sample: Sample) -> float:
    if now.throttled_periods is not None:
        return (now.throttled_periods - (before.throttled_periods or 0)) * _PERIOD_SECONDS
    # Windows keeps no count, so running at the cap has to stand for being held back by it.
    is_at_cap = sample.cpu_limit and sample.cpu_cores >= _NEAR_THE_CAP * sample.cpu_limit
    return now.seconds - before.seconds if is_at_cap else 0
