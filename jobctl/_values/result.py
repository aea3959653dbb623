"""What running a command returns."""

from __future__ import annotations

from subprocess import CompletedProcess, TimeoutExpired

from .errors import LimitExceededError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    _Base = CompletedProcess[Any]
else:
    _Base = CompletedProcess


class RunResult(_Base):
    """A ``CompletedProcess`` that also says why the command ended and what its tree used."""

    reason: str
    wall_seconds: float
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    leftover_pids: list[int]
    truncated: bool
    unenforced: frozenset[str]

    _timeout: float
    _explanation: str

    def check_returncode(self) -> None:
        """Raise ``TimeoutExpired``, ``LimitExceededError`` or ``CalledProcessError`` on failure."""
        if self.reason == "timeout":
            raise TimeoutExpired(self.args, self._timeout, self.stdout, self.stderr)
        if self.reason in ("oom", "cpu_timeout"):
            raise LimitExceededError(
                self.returncode, self.args, self.stdout, self.stderr, self._explanation
            )
        super().check_returncode()

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if not name.startswith("_") and (value or name == "returncode")
        )
        return f"RunResult({shown})"
