"""Loading isolators, what they offer, and what happens when one fails."""

import contextlib
import errno
import os

import pytest

import jobctl
from jobctl import Quantity
from jobctl.scheduler import Isolator, Scheduler, UnschedulableError
from tests.lane import needs
from tests.scheduler.gates import NOTHING, PATIENCE, cpu, echo


class Logged(Isolator):
    def __init__(self, name, log, fail=None):
        self.name, self.log, self.fail = name, log, fail

    @contextlib.contextmanager
    def isolate(self, job, resources):
        is_victim = bool(resources.requests.get("memory"))
        if is_victim and self.fail == "enter":
            raise LookupError(self.name)
        self.log.append(f"+{self.name}")
        yield 7 if is_victim and self.fail == "yield" else {"WHO": self.name}
        assert job.pids() == []
        self.log.append(f"-{self.name}")
        if is_victim and self.fail == "leave":
            raise LookupError(self.name)


def test_the_default_offers_the_hosts_cpu_and_memory():
    capacity, host = Scheduler().capacity, jobctl.host_capacity()
    assert list(capacity) == ["cpu", "memory"]
    assert capacity["cpu"] == host["cpu"]
    assert host["memory"].value // 2 - 2**20 < capacity["memory"] < host["memory"]


@pytest.mark.parametrize(
    ("host", "offered"),
    [("16Gi", "15Gi"), ("2Gi", "1Gi"), ("2047Mi", "1023Mi"), ("512Mi", "256Mi"), ("3G", "1837Mi")],
)
def test_memory_is_offered_less_the_reserve_of_mesos(monkeypatch, host, offered):
    found = {"memory": Quantity(host)}
    monkeypatch.setattr("jobctl.scheduler._isolator.host_capacity", lambda: found)
    assert str(Scheduler(isolation="mem").capacity["memory"]) == offered


@pytest.mark.parametrize(
    ("isolation", "offered"),
    [
        ("windows/cpu, windows/mem", ["cpu", "memory"]),
        ("cgroups/mem,cgroups/cpu,cpu,", ["memory", "cpu"]),
        (["mem", Isolator()], ["memory"]),
        ("", []),
    ],
)
def test_isolators_are_chosen_by_any_of_their_names(isolation, offered):
    assert list(Scheduler(isolation=isolation).capacity) == offered


def isolator(**members):
    return type("Mine", (Isolator,), members)()


@pytest.mark.parametrize(
    ("isolation", "kind", "cause"),
    [
        ("cpu,memory", ValueError, "unknown isolator 'memory'. Those installed are: cpu, mem, gpu"),
        ([Isolator], TypeError, "names and Isolator instances"),
        (Isolator(), TypeError, "a str or a list"),
        (["cpu", isolator(enforces=["cpu"])], ValueError, "cpu and Mine both enforce cpu"),
        (["cpu", isolator(resources=lambda _: {"cpu": 1})], ValueError, "both offer cpu"),
        ([isolator(enforces="a.io/b")], TypeError, "Mine.enforces must be a collection"),
        ([isolator(resources=lambda _: {"seats": 1})], ValueError, "'Mine': unknown resource"),
    ],
)
def test_a_bad_isolation_names_its_cause(isolation, kind, cause):
    with pytest.raises(kind, match=cause):
        Scheduler(isolation=isolation)


def test_an_isolator_can_offer_nothing_and_say_why():
    def resources(_):
        raise jobctl.UnsupportedError(errno.ENODEV, "the dongle is unplugged")

    mine = isolator(enforces=["a.io/b"], resources=resources)
    with pytest.warns(RuntimeWarning, match="Mine offers nothing: the dongle"):
        node = Scheduler(isolation=[mine])
    with pytest.raises(UnschedulableError, match="the dongle"):
        node.submit(NOTHING, resources={"limits": {"a.io/b": 1}}, best_effort=True)


@needs("jobs")
def test_variables_are_added_to_the_environment_and_win(monkeypatch):
    monkeypatch.setenv("KEPT", "inherited")
    options = {"capture_output": True, "text": True}
    with Scheduler(isolation=[Logged("mine", [])]) as node:
        tasks = [
            node.submit(echo("KEPT"), **options),
            node.submit(echo("WHO"), env=os.environ | {"WHO": "caller"}, **options),
            node.submit(echo("KEPT"), env=os.environ | {"KEPT": "given"}, **options),
        ]
    assert [task.result().stdout.strip() for task in tasks] == ["inherited", "mine", "given"]
    assert "WHO" not in os.environ


@needs("jobs")
@pytest.mark.parametrize(
    ("fail", "kind", "steps"),
    [
        ("enter", LookupError, "+a -a"),
        ("yield", TypeError, "+a +b -b -a"),
        ("leave", LookupError, "+a +b +c -c -b -a"),
    ],
)
def test_an_isolator_that_raises_fails_its_own_task_only(fail, kind, steps):
    log = []
    isolation = ["cpu", "mem", Logged("a", log), Logged("b", log, fail), Logged("c", log)]
    with Scheduler(isolation=isolation, capacity={"cpu": 1}) as node:
        victim = node.submit(NOTHING, resources={"requests": {"cpu": 1, "memory": "1Mi"}})
        other = node.submit(NOTHING, resources=cpu(1))
    assert isinstance(victim.exception(), kind)
    assert victim.job.closed
    assert other.result().returncode == 0
    assert " ".join(log) == f"{steps} +a +b +c -c -b -a"
    assert not any(node.allocated.values())


@needs("primary", "jobs")
def test_another_package_adds_a_resource_through_its_entry_point(licences, monkeypatch, gates):
    monkeypatch.syspath_prepend(licences)
    node = gates.scheduler(isolation="cpu,mem,licences,licences")
    assert node.capacity["example.com/licence"] == 1
    block = {"limits": {"example.com/licence": 1}}
    holder = gates.submit(block)
    task = node.submit(echo("LICENCE_KEY"), resources=block, capture_output=True, text=True)
    assert task.pending_reason == "example.com/licence: needs 1, with 1 of 1 in use"
    gates.finish(holder)
    assert task.result(PATIENCE).stdout.strip() == "the-only-key"


@needs("primary")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken", "cannot load the isolator 'broken' from jobctl_licences:Missing: Attribute"),
        ("stranger", "from builtins:dict is not an Isolator"),
        ("licence", "installed are: cpu, mem, gpu/nvidia, broken, licences"),
    ],
)
def test_a_bad_entry_point_is_named(licences, monkeypatch, name, cause):
    monkeypatch.syspath_prepend(licences)
    with pytest.raises(ValueError, match=cause):
        Scheduler(isolation=name)
