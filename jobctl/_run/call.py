"""Running one function in a fresh interpreter, in a job of its own.

The call and its answer travel in a temporary file with no name. So neither side ever waits for the
other, and the command's own streams stay free.
"""

import codecs
import contextlib
import errno
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from .._core.calling import RemoteTraceback
from .._runtime.interpreter import find_python, source_to_run
from .._values.errors import UnsupportedError
from .._values.quantity import Quantity
from .._values.resources import Resources
from .._values.result import CallResult, RunResult
from . import callee
from .pickling import PickledCall, dump_call, load_answer, name_of

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS"),
)


def call(
    function: Callable[..., Any] | PickledCall,
    args: Sequence[object],
    options: dict[str, Any],
    run: Callable[[list[str], dict[str, Any]], RunResult],
    for_job: Mapping[str, Any],
) -> CallResult[Any]:
    """``run`` runs a command with those options, in a job that is made with ``for_job``."""
    if not (callable(function) or isinstance(function, PickledCall)):
        raise TypeError(f"call() needs a function, not {function!r}. For a command, use run().")
    for name in options.keys() & {"shell", "executable"}:
        raise TypeError(f"call() takes no {name}: it starts this program's own Python")
    if (python := find_python(with_packages=True)) is None:
        raise UnsupportedError(errno.ENOTSUP, "cannot call a function: this program has no Python")
    check = options.pop("check", False)
    options["env"] = _environment(options.get("env"), for_job)
    _show_output(options)
    with _scratch_file() as (fd, reopen):
        with reopen() as file:
            file.write(b"?")
            pickle.dump(list(_import_path()), file)
            classes = dump_call(function, args, file)
        handle, options = _pass_on(fd, options)
        source = source_to_run(callee.__name__, handle)
        # -P, since a module in the working directory must not stand in for pickle.
        flags = ["-P", "-u", *["-O"] * sys.flags.optimize]
        ended = run([python, *flags, "-c", source], options)
        ended.args = name_of(function)
        result: CallResult[Any] = CallResult._of(ended, *_read_answer(ended, reopen, classes))
    if check:
        result.check_returncode()
    return result


def _import_path() -> Iterator[str]:
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # The working directory has been deleted.
            yield os.path.abspath(entry)


@contextlib.contextmanager
def _scratch_file() -> Iterator[tuple[int, Callable[[], IO[bytes]]]]:
    """Not a file object, which would close its number even after the host had taken that over."""

    def is_ours() -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(fd), identity)
        return False

    def reopen() -> IO[bytes]:
        if not is_ours():
            raise OSError(errno.EBADF, "this program has closed the file that held the result")
        os.lseek(fd, 0, os.SEEK_SET)
        return open(fd, "r+b", closefd=False)

    with contextlib.ExitStack() as low, tempfile.TemporaryFile() as file:
        while (fd := os.dup(file.fileno())) <= 2:  # The child's own streams would replace it.
            low.callback(os.close, fd)
    identity = os.fstat(fd)
    try:
        yield fd, reopen
    finally:
        if is_ours():
            os.close(fd)


def _read_answer(
    ended: RunResult, reopen: Callable[[], IO[bytes]], classes: list[type]
) -> tuple[object, BaseException | None]:
    text = ""
    try:
        with reopen() as file:
            mark = file.read(1)
            was_stopped = ended.reason not in ("exited", "crashed")
            if was_stopped or mark not in (callee.RETURNED, callee.RAISED):
                return None, _why_no_answer(ended)
            text = pickle.load(file)
            outcome = load_answer(file, classes)
    except Exception as error:
        what = "exception" if text else "result"
        mark, outcome = (
            callee.RAISED,
            pickle.UnpicklingError(f"the function's {what} cannot be unpickled: {error!r}"),
        )
    if mark == callee.RETURNED:
        return outcome, None
    if isinstance(outcome, SystemExit | KeyboardInterrupt):  # Raised here, it would end the caller.
        outcome = subprocess.SubprocessError(f"{ended.args} raised {outcome!r}")
    if text:
        outcome.__cause__ = RemoteTraceback(text)
    return None, outcome


def _why_no_answer(ended: RunResult) -> BaseException:
    try:
        ended.check_returncode()
    except subprocess.SubprocessError as error:
        return error.with_traceback(None)
    return subprocess.SubprocessError(f"{ended.args} ended its process without returning")


def _environment(given: Any, for_job: Mapping[str, Any]) -> dict[Any, Any]:
    defaults = {"PYTHONIOENCODING": "utf-8"} if _is_redirected() else {}
    if cores := _cpu_cap(for_job):
        defaults |= dict.fromkeys(
            _THREAD_VARIABLES, str(min(math.ceil(cores), os.cpu_count() or 1))
        )
    return {**defaults, **(os.environ if given is None else given)}


def _cpu_cap(options: Mapping[str, Any]) -> float | None:
    """The tightest of the caps that the function will be under, as they were asked for."""
    caps = [options.get("cpu")]
    if (resources := options.get("resources")) is not None:
        block = resources if isinstance(resources, Resources) else Resources.from_mapping(resources)
        caps.append(block.limits.get("cpu"))
    with contextlib.suppress(AttributeError, ValueError):  # A bad parent is for Job to refuse.
        caps.append(options["parent"].limits.cpu if "parent" in options else None)
    return min((float(Quantity(cap)) for cap in caps if cap), default=None)


def _is_redirected() -> bool:
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


class _TextForStream(codecs.BufferedIncrementalDecoder):
    """Undoes a child's line ends, which a text stream adds again. A progress bar's CR stays."""

    def __init__(self) -> None:
        super().__init__("replace")

    def _buffer_decode(self, input: Any, errors: str, final: bool) -> tuple[str, int]:
        whole = input.removesuffix(os.linesep[:-1].encode())  # It may be half of a line end.
        text, used = codecs.utf_8_decode(whole, errors, final)
        return text.replace(os.linesep, "\n"), used


def _show_output(options: dict[str, Any]) -> None:
    """In a notebook, ``sys.stdout`` is the cell, and the real one is the server's terminal."""
    is_taken = any(options.get(name) for name in ("capture_output", "on_output"))
    if is_taken or options.get("max_output") is not None or not _is_redirected():
        return
    names = (name for name in ("stdout", "stderr") if options.get(name) is None)
    streams = {name: (getattr(sys, name), _TextForStream()) for name in names}

    def show(name: str, piece: str | bytes) -> None:
        stream, text = streams.get(name, (None, None))
        if stream and text:
            stream.write(piece if isinstance(piece, str) else text.decode(piece))

    options["on_output"] = show


def _pass_on(fd: int, options: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The descriptor or handle that the child will have, and the options to start it with."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(fd)
        os.set_handle_inheritable(handle, True)
        startup = (options.get("startupinfo") or subprocess.STARTUPINFO()).copy()
        listed = (startup.lpAttributeList or {}).get("handle_list", ())
        startup.lpAttributeList = {"handle_list": [*listed, handle]}
        return handle, {**options, "startupinfo": startup}
    return fd, {**options, "pass_fds": (*options.get("pass_fds", ()), fd)}
