"""Running the command line as its users do."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from jobctl import list_jobs
from tests.lane import SLOW, has

JOBCTL = [sys.executable, "-m", "jobctl"]
DATA = Path(__file__).parent.parent / "data"


def python(code):
    return [sys.executable, "-S", "-c", code]


def exits_with(code):
    return ["cmd", "/c", f"exit {code}"] if has("windows") else ["sh", "-c", f"exit {code}"]


# Prints a line once it is running, and ends when its input does.
if has("windows"):
    WAITER = python("import sys; print('ready', flush=True); sys.stdin.read()")
else:
    WAITER = ["sh", "-c", "echo ready; exec cat"]


def jobctl(*args, **options):
    options = {"capture_output": True, "text": True} | options
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([*JOBCTL, *map(str, args)], **options)


@contextlib.contextmanager
def running(args, **options):
    """A process with text pipes, which is killed on the way out."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, args)), **pipes | {"text": True} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def started(*args, **options):
    return running([*JOBCTL, *args], **options)


def ready(process):
    line = process.stdout.readline()
    assert line == "ready\n", line or process.stderr.read()


def until(condition):
    deadline = time.monotonic() + 20 * SLOW
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_gone(name):
    """Wine keeps a job's name for as long as it remembers one of its members."""
    return has("wine") or name not in list_jobs()


def complaint(result, code):
    """The one line that a failed command printed."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr
