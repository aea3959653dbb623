"""A tree ends with its owner, however that ends, and with no one else."""

import gc
import os
import signal
import subprocess
from subprocess import PIPE

import pytest

import jobctl
from tests.lane import SLOW, needs
from tests.workloads import (
    KILLED,
    PARENT,
    PATIENCE,
    SLEEP,
    Tracked,
    exits,
    python,
    script,
    start_family,
    until,
)

pytestmark = needs("jobs")

OWN_A_FAMILY = f"""
import os, subprocess, sys, threading, time, jobctl
job = jobctl.Job()
child = job.popen({PARENT!r}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
print(child.pid, int(child.stdout.readline()), flush=True)
"""


@pytest.fixture
def owner(outsider):
    """Starts a process that owns a family and then runs `code`. Returns both."""

    def start(code, **options):
        command = python(OWN_A_FAMILY + code)
        process = outsider(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options)
        pids = process.stdout.readline().split()
        assert pids, (process.communicate()[1], process.returncode)
        return process, list(map(Tracked, pids))

    return start


def all_die(family):
    assert len(family) == 2
    return until(lambda: all(member.is_gone() for member in family), 2 * SLOW)


def test_child_and_grandchild_die_when_the_owner_is_killed(owner):
    process, family = owner("input()")
    process.kill()
    assert all_die(family)


@needs("linux")
def test_they_die_when_the_owners_whole_process_group_is_killed(owner):
    code = "job.popen(['sleep', '600'], start_new_session=True); print(*job.pids(), flush=True)"
    process, _ = owner(f"{code}; input()", start_new_session=True)
    loner = Tracked(process.stdout.readline().split()[-1])
    os.killpg(process.pid, signal.SIGKILL)
    until(loner.is_gone)


@needs("linux")
def test_they_die_when_the_owner_becomes_another_program(owner):
    process, family = owner("input(); os.execvp('sleep', ['sleep', '600'])")
    os.write(process.stdin.fileno(), b"\n")
    assert all_die(family)


def test_exit_with_open_jobs_daemon_threads_and_an_unread_watcher_is_quiet(owner):
    code = f"""
watcher = jobctl.Watcher(job)
def poll():
    sample = jobctl.Accounting()
    while True:
        job.query_accounting(into=sample), job.query_memory()
def churn():
    while True:
        jobctl.run({exits()!r})
def run():
    jobctl.run({SLEEP!r}, capture_output=True, check=True)
for work in poll, churn, run, job.wait, jobctl.Watcher().get:
    threading.Thread(target=work, daemon=True).start()
input()
time.sleep(0.2)
"""
    process, family = owner(code)
    assert process.communicate(b"\n", timeout=PATIENCE) == (b"", b"")
    assert process.returncode == 0
    assert all(member.is_gone() for member in family)


def test_a_job_that_is_dropped_warns_and_ends_its_tree(outsider):
    process, job = outsider(), jobctl.Job()
    job.assign(process)
    with pytest.warns(ResourceWarning, match="unclosed <jobctl.Job") as caught:
        del job
        gc.collect()
        until(lambda: caught.list)  # The last reference may have been another thread's.
    assert process.wait(PATIENCE) == KILLED


def test_a_process_keeps_its_job_alive():
    process, grandchild = start_family(jobctl.Job())
    gc.collect()
    assert process.poll() is None
    process.kill()
    process.wait()
    with pytest.warns(ResourceWarning) as caught:
        del process
        gc.collect()
        until(lambda: any("jobctl.Job" in str(warning.message) for warning in caught))
    grandchild.await_end()


@needs("disposable")
def test_a_detached_tree_outlives_its_job_and_its_owner(owner):
    process, family = owner("job.detach(); job.close(); input()")
    process.communicate(b"\n")
    try:
        jobctl.Job().close()  # Which clears stale jobs away.
        assert [member.is_gone() for member in family] == [False, False]
    finally:
        for member in reversed(family):
            member.kill()
    jobctl.Job().close()


@needs("linux")
def test_a_forked_child_does_not_keep_its_parents_jobs_alive(owner):
    process, family = owner("if not os.fork(): print(os.getpid(), flush=True)\ntime.sleep(600)")
    fork = Tracked(process.stdout.readline())
    process.kill()
    try:
        assert all_die(family)
    finally:
        fork.kill()


@needs("linux", "kernel")
def test_a_child_forked_beside_busy_threads_makes_jobs_and_ends_none_of_its_parents():
    code = """
        import os, sys, threading, warnings, jobctl
        warnings.simplefilter("ignore", DeprecationWarning)
        job = jobctl.Job()
        sleeper = job.popen(["sleep", "600"])
        done = threading.Event()

        def churn():
            while not done.is_set():
                with jobctl.Job(memory="64Mi") as mine, jobctl.Watcher(mine, job):
                    job.set_memory_limit("1Gi")

        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads:
            thread.start()
        for _ in range(int(sys.argv[1])):
            if not (pid := os.fork()):
                assert job.pids() == [sleeper.pid]
                job.close()
                sys.exit(jobctl.run(["sh", "-c", "exit 7"], memory="64Mi").returncode)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        done.set()
        print(job.pids() == [sleeper.pid])
    """
    assert script(code, 30 // SLOW) == "True"


@needs("linux")
def test_the_owner_has_no_child_that_it_did_not_start():
    code = """
        import os, jobctl
        with jobctl.Job():
            try:
                os.wait()
            except ChildProcessError:
                print("none")
    """
    assert script(code, timeout=PATIENCE, stdin=subprocess.DEVNULL) == "none"
