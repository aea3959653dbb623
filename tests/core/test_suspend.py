"""Pausing a tree."""

import subprocess
import time

import pytest

import jobctl
from tests.lane import SLOW, needs
from tests.workloads import KILLED, PATIENCE, SLEEP, SPIN, Tracked, exits, python, script, until

pytestmark = needs("jobs")

TICK = "import os, sys, time\nwhile True: open(sys.argv[1], 'ab', 0).write(b'.'); time.sleep(0.005)"


class Ticker:
    """A grandchild that shows in a file whether it is running."""

    def __init__(self, job, file):
        self._file = file
        parent = "import subprocess, sys; subprocess.call(sys.argv[1:])"
        self.process = job.popen(python(parent, *python(TICK, file)))
        until(file.exists)

    def is_still(self):
        time.sleep(0.05)
        before = self._file.stat().st_size
        time.sleep(0.3)
        return self._file.stat().st_size == before

    def await_tick(self):
        before = self._file.stat().st_size
        until(lambda: self._file.stat().st_size > before)


def test_a_tree_stands_still_until_it_is_resumed_and_both_may_be_repeated(job, tmp_path):
    ticker = Ticker(job, tmp_path / "ticks")
    job.resume()
    for _ in range(2):
        job.suspend()
        job.suspend()
        assert (job.suspended, ticker.is_still()) == (True, True)
        job.resume()
        assert not job.suspended
        ticker.await_tick()


@needs("listing", "not wine")
def test_a_suspended_tree_uses_no_cpu(job):
    job.popen(SPIN)
    until(lambda: job.query_accounting().cpu_seconds)
    job.suspend()
    time.sleep(0.05)
    used = job.query_accounting().cpu_seconds
    time.sleep(0.3)
    assert job.query_accounting().cpu_seconds == used


def test_nothing_can_be_started_in_it(job, outsider):
    job.suspend()
    for start in (job.popen, job.run, lambda _: job.assign(outsider())):
        with pytest.raises(RuntimeError, match="suspended"):
            start(SLEEP)
    job.resume()
    assert job.run(exits(3)).returncode == 3


@pytest.mark.parametrize("end", ["kill", "close"])
def test_it_can_be_ended(job, end):
    process = job.popen(SLEEP)
    job.suspend()
    getattr(job, end)()
    assert process.wait(PATIENCE) == KILLED
    assert job.closed or job.run(exits(3)).returncode == 3


def test_a_wall_timeout_goes_on(job):
    command = python("import time; print(flush=True); time.sleep(600)")
    assert (
        job.run(command, timeout=2 * SLOW, on_output=lambda *_: job.suspend()).reason == "timeout"
    )


def test_it_dies_with_its_owner(outsider):
    code = f"""
        import jobctl
        job = jobctl.Job()
        member = job.popen({SLEEP!r})
        job.suspend()
        input(f"{{member.pid}}\\n")
    """
    owner = outsider(python(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    member = Tracked(owner.stdout.readline())
    owner.kill()
    member.await_end()


def test_a_job_that_holds_the_caller_is_refused():
    code = """
        import os, jobctl
        with jobctl.Job() as job:
            job.assign(os.getpid())
            try:
                job.suspend()
            except RuntimeError as error:
                print(error, job.suspended)
    """
    assert script(code).endswith("never resume it False")


@needs("kernel")
def test_one_handle_can_suspend_it_and_another_resume_it(name, tmp_path):
    with jobctl.Job(name=name) as job:
        ticker = Ticker(job, tmp_path / "ticks")
        with jobctl.Job.open(name) as other:
            other.suspend()
        assert (job.suspended, ticker.is_still()) == (True, True)
        with jobctl.Job.open(name) as other:
            other.resume()
        ticker.await_tick()


def test_a_parent_holds_its_children_and_leaves_their_own_state(job, tmp_path):
    with jobctl.Job(parent=job) as paused, jobctl.Job(parent=job) as busy:
        still, ticking = Ticker(paused, tmp_path / "a"), Ticker(busy, tmp_path / "b")
        paused.suspend()
        ticking.await_tick()
        job.suspend()
        assert (busy.suspended, ticking.is_still()) == (True, True)
        job.resume()
        ticking.await_tick()
        assert (paused.suspended, still.is_still()) == (True, True)
        job.suspend()
        busy.close()
        assert (ticking.process.wait(PATIENCE), job.suspended) == (KILLED, True)
