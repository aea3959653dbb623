"""Our answer to the completion port's messages, which the stand-in posts or loses."""

import asyncio
import subprocess
import threading
from collections import Counter

import pytest

import jobctl
from tests.lane import needs
from tests.workloads import KILLED, PARENT, PATIENCE, READ, SLEEP, Tracked, exits, python

pytestmark = needs("standin")


def unread(watcher, timeout=0):
    return list(iter(lambda: watcher.get(timeout), None))


def test_a_memory_limit_message_ends_the_tree_as_an_oom(standin):
    family = []

    def meet_the_limit(stream, chunk):
        if not family:
            family.append(Tracked(chunk))
            standin.job().post(standin.JOB_MEMORY_LIMIT, family[0].pid)

    result = jobctl.run(PARENT, cpu="500m", memory="20Mi", on_output=meet_the_limit)
    assert (result.reason, result.returncode) == ("oom", KILLED)
    assert family[0].is_gone()
    with pytest.raises(jobctl.LimitExceededError, match=r"20Mi\. Windows counts committed"):
        result.check_returncode()


def test_the_kill_needs_no_call_from_the_owner(standin):
    with jobctl.Job(memory="20Mi") as job:
        process = job.popen(SLEEP)
        standin.job().post(standin.JOB_MEMORY_LIMIT, process.pid)
        assert process.wait(PATIENCE) == KILLED


@pytest.mark.parametrize("spare", ["continue", "detach"])
def test_a_spared_tree_has_its_reports_counted_and_lives_on(standin, spare):
    with jobctl.Job(memory="20Mi", on_oom="kill" if spare == "detach" else spare) as job:
        process = job.popen(SLEEP)
        if spare == "detach":
            job.detach()
        for count in range(1, 20):
            standin.job().post(standin.JOB_MEMORY_LIMIT, process.pid)
            assert job.oom_events == count
        assert process.poll() is None
        job.kill()


@pytest.mark.parametrize(("code", "reason"), [(0, "exited"), (1, "oom")])
def test_after_a_refused_commit_the_exit_code_decides(standin, code, reason):
    command = python(f"import os; print(flush=True); os.read(0, 1); raise SystemExit({code})")
    with subprocess.Popen(READ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gate:

        def refuse(stream, chunk):
            standin.job().post(standin.JOB_MEMORY_LIMIT)
            gate.stdin.close()

        options = {"stdin": gate.stdout, "on_output": refuse}
        assert jobctl.run(command, memory="1Gi", on_oom="continue", **options).reason == reason


def test_messages_that_are_not_about_our_limits_are_ignored(standin, job):
    process = job.popen(SLEEP)
    for message in standin.JOB_MEMORY_LIMIT, standin.PROCESS_MEMORY_LIMIT, 5, 12, 999:
        standin.job().post(message, process.pid)
    assert (job.oom_events, process.poll()) == (0, None)


def test_a_message_from_before_a_run_does_not_end_it(standin):
    with jobctl.Job(memory="1Gi") as job:
        standin.job().post(standin.JOB_MEMORY_LIMIT)
        assert job.run(exits(1)).reason == "exited"


def test_limit_messages_become_events(standin):
    with jobctl.Job(memory="1Gi", max_pids=5) as job, jobctl.Watcher(job) as watcher:
        standin.job().post(standin.ACTIVE_PROCESS_LIMIT)
        standin.job().post(standin.JOB_MEMORY_LIMIT, 44)
        standin.job().post(standin.ABNORMAL_EXIT_PROCESS, 44)
        events = [watcher.get(PATIENCE) for _ in range(3)]
    heard = [(event.kind, event.pid) for event in events]
    assert heard == [("pid_limit", None), ("memory_limit", 44), ("exited", 44)]


def test_a_false_no_processes_message_is_checked(standin, job):
    job.popen(SLEEP)
    with jobctl.Watcher(job) as watcher:
        standin.job().post(standin.ACTIVE_PROCESS_ZERO)
        assert "empty" not in [event.kind for event in unread(watcher, 0.3)]


@pytest.mark.parametrize("wait", [jobctl.Job.wait, lambda job: asyncio.run(job.wait_async())])
def test_with_every_message_lost_waiters_still_wake_and_empty_comes_once(standin, job, wait):
    standin.drop(standin.ACTIVE_PROCESS_ZERO, standin.EXIT_PROCESS, standin.NEW_PROCESS)
    process = job.popen(READ, stdin=subprocess.PIPE)
    with jobctl.Watcher(job) as watcher:
        threading.Timer(0.2, process.stdin.close).start()
        assert wait(job)
        assert watcher.get(PATIENCE).kind == "empty"
        assert unread(watcher, 0.3) == []


def test_an_unread_watcher_drops_only_its_oldest_starts_and_exits(standin):
    with jobctl.Job(memory="1Gi") as job, jobctl.Watcher(job) as watcher:
        kernel = standin.job()
        kernel.post(standin.JOB_MEMORY_LIMIT)
        for pid in range(1, 10_051):
            kernel.post(standin.NEW_PROCESS, pid)
        assert job.oom_events == 1
        events = unread(watcher)
    assert Counter(event.kind for event in events) == {"memory_limit": 1, "started": 10_000}
    assert [event.pid for event in events[:2]] == [None, 51]


def test_the_thread_outlives_a_failing_port(standin):
    with jobctl.Job(memory="1Gi") as job:
        standin.fail("GetQueuedCompletionStatus", 1450, times=3, any_thread=True)
        for count in 1, 2:
            standin.job().post(standin.JOB_MEMORY_LIMIT)
            assert job.oom_events == count
        assert standin.failed_call()
