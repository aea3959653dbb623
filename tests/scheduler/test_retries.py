"""A task that meets its memory limit, and tries again with more."""

import contextlib
import subprocess

import pytest

from jobctl import Job
from jobctl.scheduler import Isolator, Scheduler
from tests.lane import needs
from tests.scheduler.gates import NOTHING, PATIENCE, started, until
from tests.workloads import MI, SLEEP, hog, python

pytestmark = needs("jobs")

SMALL = {"requests": {"memory": "16Mi"}, "limits": {"memory": "32Mi"}}


class Sizes(Isolator):
    def __init__(self):
        self.seen = []

    def isolate(self, job, resources):
        self.seen.append((resources.requests["memory"].value // MI, job.limits.memory.value // MI))
        return contextlib.nullcontext()


@needs("enforcement")
def test_it_gets_twice_as_much_until_it_fits_and_all_of_its_input_each_time(tmp_path):
    (tmp_path / "in").write_text("text")
    args = python("import sys; print(sys.stdin.read(), flush=True); b'x' * (80 << 20)")
    with Scheduler(isolation=["mem", sizes := Sizes()]) as node, open(tmp_path / "in") as source:
        streams = {"stdin": source, "stdout": tmp_path / "log"}
        task = node.submit(
            args, resources=SMALL, retry_memory="1Gi", name="retried", check=True, **streams
        )
    assert sizes.seen == [(16, 32), (32, 64), (64, 128)]
    assert [each.reason for each in (*task.attempts, task.result())] == ["oom", "oom", "exited"]
    assert (tmp_path / "log").read_text() == "text\n" * 3
    assert node.allocated["memory"] == 0


@needs("enforcement")
@pytest.mark.parametrize(
    ("ceiling", "options", "last"),
    [
        ("50Mi", {}, (32, 50)),
        ("32Mi", {}, (16, 32)),
        ("1Gi", {"capacity": {"memory": "48Mi"}}, (32, 48)),
        ("1Gi", {"quotas": {"default": {"memory": "20Mi", "limits.memory": "40Mi"}}}, (20, 40)),
    ],
)
def test_it_stops_at_the_ceiling_the_capacity_and_the_quota(ceiling, options, last):
    with Scheduler(isolation=["mem", sizes := Sizes()], **options) as node:
        task = node.submit(hog(80), resources=SMALL, retry_memory=ceiling)
    assert (task.result().reason, sizes.seen[-1]) == ("oom", last)
    assert len(task.attempts) == len(sizes.seen) - 1 == (last != (16, 32))


@needs("enforcement")
def test_a_function_is_tried_again_too():
    with Scheduler() as node:
        block = {"limits": {"memory": "64Mi"}}
        task = node.call(eval, "len(b'x' * (70 << 20))", resources=block, retry_memory="1Gi")
    assert (task.result().value, task.attempts[0].reason) == (70 * MI, "oom")


@needs("enforcement")
def test_between_tries_it_waits_like_any_other_and_can_be_cancelled(gates):
    node = gates.scheduler(capacity={"memory": "64Mi"})
    gates.submit({"requests": {"memory": "40Mi"}})
    task = node.submit(hog(80), resources=SMALL, retry_memory="1Gi")
    assert "memory: needs 32Mi" in until(lambda: task.pending_reason)
    assert (task.running(), task.job) == (False, None)
    task.kill()
    assert task.cancelled() and [each.reason for each in task.attempts] == ["oom"]


@needs("enforcement")
@pytest.mark.filterwarnings("ignore:a memory limit")
def test_neither_a_failure_nor_a_parents_limit_is_tried_again():
    block = {"limits": {"memory": "200Mi"}}
    with Job(memory="32Mi") as parent, Scheduler() as node:
        failed = node.submit(python("exit(1)"), resources=block, retry_memory="1Gi")
        squeezed = node.submit(hog(80), resources=block, retry_memory="1Gi", parent=parent)
    assert (failed.attempts, squeezed.attempts, squeezed.result().reason) == ([], [], "oom")


@needs("standin")
def test_windows_message_of_the_limit_leads_to_another_try(standin, gates):
    node = gates.scheduler()
    task = started(node.submit(SLEEP, resources=SMALL, retry_memory="1Gi"))
    standin.job().post(standin.JOB_MEMORY_LIMIT)
    until(lambda: task.attempts)
    assert started(task).job.limits.memory == 64 * MI


@needs("standin")
def test_another_try_waits_for_a_reader_to_let_go_of_its_name(standin, gates):
    node = gates.scheduler()
    task = started(node.submit(SLEEP, resources=SMALL, retry_memory="1Gi", name="tried-twice"))
    first = standin.job()
    with Job.open("tried-twice"):
        first.post(standin.JOB_MEMORY_LIMIT)
        until(lambda: task.attempts)
        with pytest.raises(TimeoutError):
            task.exception(0.3)
    assert started(task).job.limits.memory == 64 * MI


@needs("enforcement")
def test_max_pids_and_on_oom_reach_the_job(gates):
    node = gates.scheduler()
    assert started(gates.submit(max_pids=7)).job.limits.max_pids == 7
    parent = python(f"import subprocess; subprocess.call({hog(200)})")
    options = {"resources": {"limits": {"memory": "64Mi"}}, "stderr": subprocess.DEVNULL}
    result = node.submit(parent, on_oom="continue", **options).result(PATIENCE)
    assert (result.reason, bool(result.oom_events)) == ("exited", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"retry_memory": "1Gi"}, "retry_memory: the task has no limits.memory"),
        ({"retry_memory": "8GB"}, "retry_memory: '8GB'"),
        ({"retry_memory": 512}, "retry_memory: .* did you mean '512Mi'"),
        ({"max_pids": 0}, "max_pids must be at least 1"),
        ({"on_oom": "retry"}, "on_oom must be"),
    ],
)
def test_a_mistake_is_refused_by_submit(options, cause):
    with Scheduler() as node, pytest.raises(ValueError, match=cause):
        node.submit(NOTHING, **options)
