"""What the workers of test_pools.py run. It imports little, so that they start quickly."""

import os
import sys
import time


def is_in_a_job():
    if sys.platform == "linux":
        with open("/proc/self/cgroup") as file:
            return f"/jobctl-{os.environ['JOB_NAME']}" in file.read()
    import jobctl

    with jobctl.Job.open(os.environ["JOB_NAME"]) as job:
        return os.getpid() in job.pids()


def whereabouts():
    return os.getpid(), is_in_a_job()


def overeat():
    try:
        return len(b"x" * (400 << 20))
    except MemoryError:  # On Windows the kill follows the refusal.
        time.sleep(600)


def die_while_answering(written):
    """Leave the pool's results as a kill can: locked, after the start of a message."""
    results = sys._getframe(1).f_locals["outqueue"]
    results._wlock.acquire()
    os.write(results._writer.fileno(), written)
    os._exit(1)
