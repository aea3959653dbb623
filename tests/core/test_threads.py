"""Racing queries, setters, kill and close."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jobctl
from tests.lane import SLOW, has, needs
from tests.workloads import MI, PATIENCE, SLEEP, SPIN, exits, until

pytestmark = needs("jobs")


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5 * SLOW**2)
    yield
    sys.setswitchinterval(interval)


def repeat_until_closed(action):
    with pytest.raises(ValueError, match="the job is closed"):
        while True:
            action()
            time.sleep(0.001)


@pytest.mark.parametrize("delay", [0, 0.05, 0.3])
def test_every_method_at_once_gives_an_answer_or_says_closed(job, delay):
    sample, started = jobctl.Accounting(), []
    actions = [
        lambda: job.query_accounting(into=sample).cpu_seconds,
        lambda: (job.query_memory(), job.query_io(), job.processes(), job.limits, job.oom_events),
        lambda: started.append(job.popen(SLEEP)),
        lambda: job.wait(0.01),
        lambda: jobctl.Watcher(job).close(),
        job.kill,
        job.kill,
    ]
    if has("limits"):
        actions += [
            lambda: (job.set_cpu_rate(1), job.set_cpu_rate(None)),
            lambda: (job.set_memory_limit("2Gi"), job.set_memory_limit("1Gi")),
            lambda: (job.set_pid_limit(500), job.set_pid_limit(None)),
        ]
    with ThreadPoolExecutor(len(actions) + 2) as pool:
        futures = [pool.submit(repeat_until_closed, action) for action in actions]
        time.sleep(delay * SLOW)
        futures += [pool.submit(job.close) for _ in range(2)]
        for future in futures:
            future.result(PATIENCE)
    assert all(process.wait(PATIENCE) for process in started)


@needs("limits")
def test_setters_of_different_limits_never_undo_each_other(job):
    def set_memory():
        for size in range(100 * MI, (100 + 100 // SLOW) * MI, MI):
            job.set_memory_limit(size)
            assert job.limits.memory == size

    with ThreadPoolExecutor() as pool:
        future = pool.submit(set_memory)
        for count in range(100, 100 + 100 // SLOW):
            job.set_pid_limit(count)
            assert job.limits.max_pids == count
        future.result()


@needs("enforcement")
def test_a_query_that_races_with_close_never_gives_another_jobs_figures(job, name):
    """The job that takes over the closed one's handle is busy, and the closed one never was."""
    with jobctl.Job(name=name) as busy:
        busy.popen(SPIN)
        until(lambda: busy.query_accounting().cpu_seconds)
        busy.kill()
        current, done = job, threading.Event()

        def poll():
            sample, answers = jobctl.Accounting(), set()
            while not done.is_set():
                try:
                    answers.add(current.query_accounting(into=sample).cpu_seconds)
                except ValueError:
                    answers.add("closed")
            return answers

        with ThreadPoolExecutor() as pool:
            future = pool.submit(poll)
            try:
                for _ in range(100 // SLOW):
                    with jobctl.Job() as current:
                        pass
                    jobctl.Job.open(name).close()
            finally:
                done.set()
        assert future.result() == {0, "closed"}


def test_many_threads_run_commands_at_once():
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda code: jobctl.run(exits(code), capture_output=True), range(24))
        assert [result.returncode for result in results] == list(range(24))
