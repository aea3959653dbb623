"""Recording this process and its children, with no job."""

import contextlib
import os
import threading
import time

from .._runtime.steps import Bell
from ._probe.rows import Row, Rows
from ._recording import Recording
from ._samples import Sample
from ._sampling_process import SamplingProcess

_LEAST_WAIT = 0.1  # Each time that this thread wakes, it takes the GIL from the recorded code.


class BlockRecorder:
    """A thread cannot sample while the code holds the GIL, so this one only collects the rows."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.going = threading.Lock()  # Held until it is time to stop.
        self.going.acquire()
        self._ready = Bell()
        self.last_error: Exception | None = None
        self.warning: str | None = None
        self.recording = Recording()
        self.recording._is_of_a_job = False
        self._began: float | None = None
        self._seconds = self._cpu_seconds = 0.0
        self._before = 0.0, 0.0  # The last row's seconds and CPU seconds.

    def run(self) -> None:
        try:
            try:
                self._collect()
            except OSError as error:
                self.warning = f"with no sampling process, a peak may have been missed: {error}"
                self._sample_here()
        except Exception as error:
            self.last_error = error
        finally:
            self._begin()

    def wait_until_ready(self) -> None:
        while self._began is None:
            self._ready.wait()

    def _begin(self) -> None:
        if self._began is None:
            self._began = time.perf_counter()
            self._ready.ring()

    def _collect(self) -> None:
        with contextlib.closing(SamplingProcess(self._interval)) as process:
            process.start()
            self._begin()
            while not self._is_stopped_within(max(self._interval, _LEAST_WAIT)):
                self._add(process.take())
            self._add(process.take(is_last=True))

    def _sample_here(self) -> None:
        rows = Rows(os.getpid(), self._interval)
        if self._began is not None:
            self._seconds = max(self._seconds, time.perf_counter() - self._began)
        self._begin()
        while not self._is_stopped_within(rows.read()):
            self._add(rows.take())
        rows.read(is_last=True)
        self._add(rows.take())

    def _is_stopped_within(self, seconds: float) -> bool:
        if is_stopped := self.going.acquire(timeout=max(seconds, 0)):
            self.going.release()  # It may be asked again.
        return is_stopped

    def _add(self, rows: list[Row]) -> None:
        for seconds, used, memory, mapped, processes in rows:
            self._seconds += seconds
            self._cpu_seconds += used
            # CPU time moves in ticks, so the rate over a sliver of an interval could be anything.
            more_seconds, more_used = self._before if seconds < self._interval / 2 else (0, 0)
            self._before = seconds, used
            cores = (used + more_used) / (seconds + more_seconds)
            sample = Sample(self._seconds, cores, memory, processes)
            self.recording._add(sample._replace(mapped_bytes=mapped, cpu_seconds=self._cpu_seconds))
