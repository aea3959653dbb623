"""What running a command or a function returns."""

from collections.abc import Iterable
from subprocess import CompletedProcess, TimeoutExpired
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from .errors import LimitExceededError
from .records import plain

if TYPE_CHECKING:  # typing's own TypeVar takes a default only from Python 3.13.
    import typing_extensions

    Output = typing_extensions.TypeVar("Output", default=Any)
    Value = typing_extensions.TypeVar("Value", covariant=True, default=Any)
else:
    Output, Value = TypeVar("Output"), TypeVar("Value", covariant=True)

Reason = Literal["exited", "crashed", "killed", "timeout", "cpu_timeout", "oom"]

_FIELDS = (
    *("args", "returncode", "reason", "wall_seconds", "cpu_seconds", "peak_memory_bytes"),
    *("oom_events", "leftover_pids", "truncated", "unenforced", "stdout", "stderr"),
)
_LIMITS = {"oom": "exceeded its memory limit.", "cpu_timeout": "used up its CPU time."}


class RunResult(CompletedProcess[Output]):
    """A ``CompletedProcess`` that also says why the command ended and what its tree used.

    Attributes:
        reason: "exited", "crashed", "killed", "timeout", "cpu_timeout" or "oom".
        wall_seconds, cpu_seconds: The time that this run took, and that its whole tree used.
        peak_memory_bytes: The job's peak, which includes its earlier runs.
        oom_events: How often the job met its own memory limit in this run.
        leftover_pids: What had to be killed after the command exited by itself.
        truncated: Whether ``max_output`` cut anything.
        unenforced: What was asked for and was not in effect, such as ``"limits.cpu"``.
    """

    reason: Reason
    wall_seconds: float
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    leftover_pids: list[int]
    truncated: bool
    unenforced: frozenset[str]
    oom_events: int | None = None  # A result that an earlier release pickled has no count.

    # What an error says, for a result that was not made by a run.
    _timeout: float | None = None
    _explanation: str | None = None

    def __init__(
        self,
        args: Any,
        returncode: int,
        stdout: Any = None,
        stderr: Any = None,
        *,
        reason: Reason = "exited",
        wall_seconds: float = 0.0,
        cpu_seconds: float | None = None,
        peak_memory_bytes: int | None = None,
        leftover_pids: Iterable[int] = (),
        truncated: bool = False,
        unenforced: Iterable[str] = frozenset(),
        oom_events: int | None = 0,
    ) -> None:
        super().__init__(args, returncode, stdout, stderr)
        self.reason = reason
        self.wall_seconds = wall_seconds
        self.cpu_seconds = cpu_seconds
        self.peak_memory_bytes = peak_memory_bytes
        self.leftover_pids = list(leftover_pids)
        self.truncated = truncated
        self.unenforced = frozenset(unenforced)
        self.oom_events = oom_events

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values: a row for pandas."""
        return {name: plain(getattr(self, name)) for name in _FIELDS}

    def check_returncode(self) -> None:
        """Raise ``TimeoutExpired``, ``LimitExceededError`` or ``CalledProcessError`` on failure."""
        output: tuple[Any, Any] = self.stdout, self.stderr
        if self.reason == "timeout":
            timeout = self.wall_seconds if self._timeout is None else self._timeout
            raise TimeoutExpired(self.args, timeout, *output)
        if limit := _LIMITS.get(self.reason):
            raise LimitExceededError(
                self.returncode, self.args, *output, self._explanation or limit
            )
        super().check_returncode()

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if not name.startswith("_") and (value or name == "returncode")
        )
        return f"{type(self).__name__}({shown})"

    def _repr_html_(self) -> str:
        """For Jupyter."""
        from html import escape

        rows = "".join(
            f"<tr><th>{name}</th><td>{escape(_brief(name, value))}</td></tr>"
            for name, value in self.to_dict().items()
            if name in ("returncode", "value") or (value is not None and bool(value))
        )
        return f"<table>{rows}</table>"


def _brief(name: str, value: object) -> str:
    if name.endswith("_seconds"):
        return f"{value:.2f}"
    if name.endswith("_bytes") and isinstance(value, int):
        return f"{value / 2**20:.1f}Mi"
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= 500 else f"{text[:500]}..."


class CallResult(RunResult, Generic[Value]):
    """A ``RunResult`` of a function. ``args`` is the function's name."""

    exception: BaseException | None = None
    """Why there is no value: what the function raised, or the error for how its process ended."""

    _value: Any = None

    @classmethod
    def _of(cls, ended: RunResult, value: object, error: BaseException | None) -> "CallResult[Any]":
        result = cls.__new__(cls)
        vars(result).update(vars(ended), _value=value, exception=error)
        return result

    @property
    def value(self) -> Value:
        """What the function returned. If it did not return, this raises ``exception``."""
        if self.exception is not None:
            self.check_returncode()
        return self._value  # type: ignore[no-any-return]

    def check_returncode(self) -> None:
        """Raise ``exception``, if there is one."""
        if self.exception is not None:
            raise self.exception.with_traceback(None)
        super().check_returncode()

    def __repr__(self) -> str:
        value = "" if self.exception is not None else f", value={_brief('', repr(self._value))}"
        return f"{super().__repr__()[:-1]}{value})"

    def to_dict(self) -> dict[str, Any]:
        """A row for pandas. ``value`` is as it was returned, and ``exception`` is text."""
        error = self.exception
        text = None if error is None else f"{type(error).__name__}: {error}"
        return {**super().to_dict(), "value": self._value, "exception": text}
