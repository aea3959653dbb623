"""Tasks that run until a test lets them end."""

import contextlib
import os
import sys
import time

from jobctl.scheduler import Scheduler
from tests.lane import SLOW, has

PATIENCE = 20 * SLOW


def python(code):
    return [sys.executable, "-S", "-c", code]


NOTHING = ["cmd", "/c", "exit 0"] if has("windows") else ["true"]
READER = ["cmd", "/c", "set /p line= & exit 0"] if has("windows") else ["cat"]


def echo(variable):
    if has("windows"):
        return ["cmd", "/c", f"echo %{variable}%"]
    return ["sh", "-c", f'echo "${{{variable}-unset}}"']


def cpu(amount):
    return {"requests": {"cpu": amount}}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return value


def started(task):
    until(lambda: task.job and task.job.pids())
    return task


class Gates(contextlib.ExitStack):
    """Each task reads a pipe of its own. On the way out, those that are left are killed."""

    def __init__(self):
        super().__init__()
        self._pipes = {}

    def scheduler(self, **options):
        self.node = Scheduler(**options)
        self.callback(self.node.__exit__, RuntimeError, None, None)
        return self.node

    def submit(self, resources=None, args=READER, **options):
        read, write = os.pipe()
        pipe = self.enter_context(open(write, "wb"))  # noqa: SIM115
        try:
            task = self.node.submit(args, resources=resources, stdin=read, **options)
        except BaseException:
            os.close(read)
            raise
        task.add_done_callback(lambda _: os.close(read))
        self._pipes[task] = pipe
        return task

    def finish(self, task):
        self._pipes[task].close()
        return task.result(PATIENCE)
