"""Who starts, who waits and why."""

import pickle

import pytest

from jobctl import Quantity, QuantityError, UnenforcedLimitWarning, UnsupportedError
from jobctl.scheduler import Scheduler, UnschedulableError
from jobctl.scheduler._admission import LOOKAHEAD, MAX_PASSES
from tests.lane import LACKING, needs
from tests.scheduler.gates import NOTHING, PATIENCE, cpu

pytestmark = needs("jobs")


def memory(amount):
    return {"requests": {"memory": amount}}


def test_a_task_waits_until_its_requests_are_free_and_says_for_what(gates):
    node = gates.scheduler(capacity="cpus:2;mem:1024")
    first = gates.submit({"requests": {"cpu": "1500m", "memory": "768Mi"}})
    second = gates.submit({"requests": {"cpu": 1, "memory": "512Mi"}})
    assert (first.running(), first.pending_reason) == (True, None)
    assert (second.running(), second.job) == (False, None)
    assert second.pending_reason == (
        "cpu: needs 1, with 1500m of 2 in use; memory: needs 512Mi, with 768Mi of 1Gi in use"
    )
    assert "waiting for cpu" in repr(second)
    assert node.allocated == {"cpu": 1.5, "memory": 768 * 2**20}
    assert node.tasks() == [first, second]

    gates.finish(first)
    assert (second.running(), second.pending_reason, node.tasks()) == (True, None, [second])
    gates.finish(second)
    assert (node.allocated, node.tasks()) == ({"cpu": 0, "memory": 0}, [])


def test_ten_tenths_fill_one_core_exactly(gates):
    gates.scheduler(capacity={"cpu": 1})
    assert [gates.submit(cpu(0.1)).running() for _ in range(11)] == [True] * 10 + [False]


@needs("limits")
def test_requests_are_counted_and_limits_are_not(gates):
    gates.scheduler(capacity="mem:256")
    block = {"requests": {"memory": "128Mi"}, "limits": {"memory": "1Gi"}}
    assert [gates.submit(block).running() for _ in range(3)] == [True, True, False]


def test_a_small_task_passes_a_large_one_but_not_for_ever(gates):
    gates.scheduler(capacity={"cpu": 2})
    holder, large = gates.submit(cpu(1)), gates.submit(cpu(2))
    for _ in range(MAX_PASSES):
        gates.node.submit(NOTHING, resources=cpu(1)).result(PATIENCE)
    small = gates.submit(cpu(1))
    assert small.pending_reason == "its turn: older tasks come first"
    assert gates.submit(memory("1Mi")).running(), "it needs nothing that is being kept"

    gates.finish(holder)
    assert (large.running(), small.running()) == (True, False)


@needs("primary")
def test_cancelling_a_large_task_frees_what_was_kept_for_it(gates):
    gates.scheduler(capacity={"cpu": 2})
    gates.submit(cpu(1))
    large = gates.submit(cpu(2))
    smalls = [gates.submit(cpu("1m")) for _ in range(MAX_PASSES + 1)]
    assert not smalls[-1].running()
    large.cancel()
    assert smalls[-1].running()


def test_a_quota_holds_back_its_own_namespace_only(gates):
    gates.scheduler(capacity={"cpu": 4}, quotas={"a": {"cpu": 1}})
    first = gates.submit(cpu(1), namespace="a")
    held = [gates.submit(cpu(f"{i}m"), namespace="a") for i in range(1, 2 * LOOKAHEAD)]
    assert held[0].pending_reason == (
        "requests.cpu in the quota of 'a': needs 1m, with 1 of 1 in use"
    )
    assert gates.submit(cpu(3), namespace="b").running()
    for task in held[1:]:
        task.cancel()
    gates.finish(first)
    assert held[0].running()


@needs("limits")
@pytest.mark.parametrize(
    "hard",
    [
        {"pods": 2},
        {"count/pods": "2"},
        {"requests.cpu": "200m"},
        {"limits.cpu": 1},
        {"memory": "191Mi"},
        {"limits.memory": "512Mi", "configmaps": 0, "count/jobs.batch": 0, "pods": None},
        {"cpu": "200m", "requests.cpu": 9},
    ],
    ids=lambda hard: next(iter(hard)),
)
def test_each_kind_of_quota_is_counted(gates, hard):
    gates.scheduler(quotas={"default": hard})
    block = {
        "requests": {"cpu": "100m", "memory": "64Mi"},
        "limits": {"cpu": "500m", "memory": "256Mi"},
    }
    assert [gates.submit(block).running() for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("namespace", "block", "cause"),
    [
        ("default", cpu(3), "cpu: needs 3, and there is 2 in all"),
        ("default", {"limits": {"memory": "2Gi"}}, "memory: needs 2Gi, and there is 1Gi in all"),
        ("default", {"requests": {"ephemeral-storage": "1Gi"}}, "no isolator offers it"),
        ("small", cpu(2), "requests.cpu in the quota of 'small': needs 2, and there is 1"),
        ("small", None, "under the quota of 'small', a task must specify requests.cpu"),
        ("capped", memory("1Mi"), "must specify limits.memory"),
        ("closed", None, "pods in the quota of 'closed': needs 1, and there is 0"),
    ],
)
def test_a_task_that_can_never_fit_is_refused_at_once(namespace, block, cause):
    quotas = {"small": {"cpu": 1}, "capped": {"limits.memory": "1Gi"}, "closed": {"pods": 0}}
    with Scheduler(capacity="cpus:2;mem:1024", quotas=quotas) as node:
        with pytest.raises(UnschedulableError, match=cause) as caught:
            node.submit(NOTHING, resources=block, namespace=namespace)
        assert node.tasks() == []
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_quota_on_storage_does_not_make_tasks_state_it(gates):
    gates.scheduler(capacity="disk:100", quotas={"default": {"ephemeral-storage": "10Mi"}})
    block = {"requests": {"ephemeral-storage": "6Mi"}}
    assert [gates.submit(b).running() for b in (None, block, block)] == [True, True, False]


def test_a_limit_that_no_isolator_enforces_is_refused_or_listed():
    block = {"limits": {"memory": "64Mi", "nvidia.com/gpu": 1}}
    with Scheduler(isolation="cpu") as node:
        with pytest.raises(UnsupportedError, match=r"limits\.memory.*best_effort=True"):
            node.submit(NOTHING, resources=block)
        with pytest.warns(UnenforcedLimitWarning) as caught:
            task = node.submit(NOTHING, resources=block, best_effort=True)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert task.result().unenforced - LACKING == {"limits.memory", "limits.nvidia.com/gpu"}


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"capacity": {"cpus": 2}}, ValueError, "capacity: unknown resource 'cpus'. Did you mean"),
        ({"capacity": {"cpu": -1}}, ValueError, "capacity: cpu cannot be negative"),
        ({"capacity": {"memory": "2GB"}}, QuantityError, "capacity: memory: '2GB'"),
        ({"capacity": "mem:2Gi"}, ValueError, "capacity: 'mem:2Gi': write megabytes"),
        ({"capacity": 4}, TypeError, "capacity must be a mapping"),
        ({"quotas": {"pods": 3}}, TypeError, "the quota of 'pods' must be a mapping"),
        ({"quotas": {"a": {"request.cpu": 1}}}, ValueError, "unknown quota 'request.cpu'"),
        ({"quotas": {"a": {"limits.x.io/y": 1}}}, ValueError, "Use 'requests.x.io/y'"),
        ({"quotas": {"a": {"pods": 1.5}}}, ValueError, "'a': pods must be a whole number"),
        ({"quotas": {"a": {"cpu": "-1"}}}, ValueError, "cpu cannot be negative"),
        ({"quotas": {"a": {"memory": "1GB"}}}, QuantityError, "'a': memory: '1GB'"),
    ],
)
def test_a_bad_capacity_or_quota_names_its_cause(options, kind, cause):
    with pytest.raises(kind, match=cause):
        Scheduler(**options)


def test_a_capacity_overrides_only_what_it_names():
    found = Scheduler().capacity
    assert Scheduler(capacity="cpus:0;ports:[1-9]").capacity == {**found, "cpu": 0}
    assert Scheduler(capacity={"memory": "1Gi"}).capacity == {**found, "memory": Quantity("1Gi")}
