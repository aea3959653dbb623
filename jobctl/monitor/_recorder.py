"""``record``, and the thread that keeps its time."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator

from .. import Job
from ._recording import Recording
from ._sampler import Sampler
from ._statistics import check_job, is_gone

_LEAST_INTERVAL = 0.001
_LONGEST_INTERVAL = 86_400


@contextlib.contextmanager
def record(job: Job, interval: float = 0.1) -> Iterator[Recording]:
    """Sample a job every ``interval`` seconds, and once more on leaving the block.

    If the job closes first, the recording ends there and keeps what it has.
    """
    check_job(job)
    recorder = _Recorder(job, _checked(interval))
    thread = threading.Thread(target=recorder.run, name="jobctl recorder", daemon=True)
    try:
        thread.start()
        yield recorder.recording
    finally:
        recorder.stop()
        if thread.is_alive():
            thread.join()
        recorder.finish()


def _checked(interval: float) -> float:
    if isinstance(interval, bool) or not hasattr(interval, "__float__"):
        raise TypeError(f"interval must be a number of seconds, not {interval!r}")
    if not _LEAST_INTERVAL <= float(interval) <= _LONGEST_INTERVAL:
        raise ValueError(
            f"interval must be from {_LEAST_INTERVAL} to {_LONGEST_INTERVAL} seconds, "
            f"not {interval!r}"
        )
    return float(interval)


class _Recorder:
    def __init__(self, job: Job, interval: float) -> None:
        self._job, self._interval = job, interval
        self._sampler = Sampler(job, interval)
        # Held until it is time to stop. Waiting for a bare lock costs less than for an Event.
        self._going = threading.Lock()
        self._going.acquire()
        self.recording = Recording()
        self.recording._name = job.name

    def run(self) -> None:
        sampler, due = self._sampler, self._interval
        while not self._is_stopped_within(min(due, sampler.next_look) - sampler.now()):
            try:
                if sampler.now() < due:
                    sampler.look()
                else:
                    self.recording._add(sampler.sample())
            except (ValueError, OSError) as error:
                if is_gone(self._job, error):
                    self._cut_short()
                    break
                if self._is_stopped_within(self._interval):  # Descriptors may be short for now.
                    break
            # On the same grid however late this was, and with no rush to catch up.
            if (late := sampler.last_sample - due) >= 0:
                due += (math.floor(late / self._interval) + 1) * self._interval

    def _is_stopped_within(self, seconds: float) -> bool:
        return self._going.acquire(timeout=max(seconds, 0))

    def stop(self) -> None:
        self._going.release()

    def finish(self) -> None:
        if self.recording._was_cut_short:
            return
        try:
            self.recording._add(self._sampler.sample(is_last=True))
        except (ValueError, OSError) as error:
            if not is_gone(self._job, error):
                raise
            self._cut_short()

    def _cut_short(self) -> None:
        self.recording._was_cut_short = True
        if sample := self._sampler.remainder():
            self.recording._add(sample)
