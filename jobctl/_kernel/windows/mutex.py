"""A lock that a named job's handles share, in whichever process they are."""

from __future__ import annotations

import contextlib
import sys

assert sys.platform == "win32"

from collections.abc import Iterator

from . import _constants as c
from . import api


class Mutex:
    """A lock that cannot be had must not stop a kill, so this one never raises."""

    def __init__(self, job_name: str | None, purpose: str) -> None:
        self._handle: int | None = None
        if job_name is not None:
            with contextlib.suppress(OSError):  # Another user's, perhaps.
                self._handle = api.CreateMutexW(None, False, f"{job_name}:jobctl-{purpose}")

    def acquire(self, timeout: float) -> bool:
        """False only while someone else has it. One whose holder has died is ours."""
        if self._handle is not None:
            with contextlib.suppress(OSError):
                answer = api.WaitForSingleObject(self._handle, int(timeout * 1000))
                return bool(answer != c.WAIT_TIMEOUT)
        return True

    def release(self) -> None:
        if self._handle is not None:
            api.ReleaseMutex(self._handle)

    @contextlib.contextmanager
    def held(self, timeout: float) -> Iterator[None]:
        is_held = self.acquire(timeout)
        try:
            yield
        finally:
            if is_held:
                self.release()

    def close(self) -> None:
        if self._handle is not None:
            api.CloseHandle(self._handle)
