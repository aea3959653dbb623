"""Runs CPython's own tests of `subprocess`, with each Popen going through a job.

    python tests/run.py native --exec python -m tests.cpython

With --fork, every command is started by Popen's own fork, as it is under an old C library. It needs
a Python that was installed with its `test` package.
"""

import subprocess
import sys
import threading
import unittest

import jobctl
from jobctl._kernel.unix import posix_spawn

plain_init = subprocess.Popen.__init__
inside = threading.local()


def route_through(job):
    def init(self, args, *positional, **options):
        if positional or getattr(inside, "job", False) or type(self) is not subprocess.Popen:
            return plain_init(self, args, *positional, **options)
        inside.job = True
        try:
            started = job.popen(args, **options)
        finally:
            inside.job = False
        self.__dict__, started.__dict__ = started.__dict__, {}
        return None

    subprocess.Popen.__init__ = init


if __name__ == "__main__":
    if "--fork" in sys.argv:
        sys.argv.remove("--fork")
        posix_spawn.is_possible = lambda _: False
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with jobctl.Job() as job:
        route_through(job)
        unittest.main("test.test_subprocess")
