"""Any mix of submitting, finishing, cancelling and killing keeps the books right."""

import contextlib
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from jobctl import Quantity
from jobctl.scheduler import Isolator, UnschedulableError
from jobctl.scheduler._admission import LOOKAHEAD, MAX_PASSES, Admission, Demand, Pool
from tests.lane import needs
from tests.scheduler.gates import PATIENCE, Gates

SEAT = "example.com/seat"
CAPACITY = {"cpu": 4, "memory": 8, SEAT: 2}
QUOTAS = {"a": {"requests.cpu": 3, "pods": 2}, "b": {"requests.memory": 5, f"requests.{SEAT}": 1}}


class Seats(Isolator):
    """It has two real things to hand out, so a third task at once would raise."""

    enforces = (SEAT,)

    def __init__(self):
        self.free, self.lock = ["left", "right"], threading.Lock()

    def resources(self):
        return {SEAT: 2}

    @contextlib.contextmanager
    def isolate(self, job, resources):
        with self.lock:
            taken = [self.free.pop() for _ in range(resources.limits[SEAT].value)]
        yield {}
        with self.lock:
            self.free += taken


def fits(wishes):
    """The model: whether these (namespace, requests) could all run together."""
    for name, most in CAPACITY.items():
        if sum(requests[name] for _, requests in wishes) > most:
            return False
    for namespace, quota in QUOTAS.items():
        own = [requests | {"pods": 1} for where, requests in wishes if where == namespace]
        for name, most in quota.items():
            if sum(each[name.removeprefix("requests.")] for each in own) > most:
                return False
    return True


class Machine(RuleBasedStateMachine):
    """Real jobs and real processes."""

    def __init__(self):
        super().__init__()
        self.gates, self.seats, self.wishes = Gates(), Seats(), {}
        self.node = self.gates.scheduler(
            isolation=["cpu", "mem", self.seats], capacity=CAPACITY, quotas=QUOTAS
        )

    def running(self):
        return [task for task in self.wishes if task.running()]

    def pending(self):
        return [task for task in self.wishes if not task.running() and not task.done()]

    @rule(
        wishes=st.lists(
            st.tuples(
                st.sampled_from(["a", "b", "c"]),
                st.fixed_dictionaries({n: st.integers(0, most) for n, most in CAPACITY.items()}),
            ),
            min_size=1,
            max_size=3,
        )
    )
    def submit(self, wishes):
        for namespace, requests in wishes:
            block = {"requests": requests, "limits": {SEAT: requests[SEAT]}}
            if fits([(namespace, requests)]):
                self.wishes[self.gates.submit(block, namespace=namespace)] = namespace, requests
            else:
                with pytest.raises(UnschedulableError):
                    self.gates.submit(block, namespace=namespace)

    @precondition(running)
    @rule(pick=st.integers(0, 9))
    def finish(self, pick):
        running = self.running()
        result = self.gates.finish(running[pick % len(running)])
        assert (result.reason, result.returncode) == ("exited", 0)

    @precondition(lambda self: self.wishes)
    @rule(pick=st.integers(0, 99), kill=st.booleans())
    def cancel_or_kill(self, pick, kill):
        task = list(self.wishes)[-1 - pick % len(self.wishes)]
        was_running, was_pending = task.running(), task in self.pending()
        if kill:
            task.kill()
            assert not was_running or task.result(PATIENCE).reason == "killed"
        else:
            assert task.cancel() == (was_pending or task.cancelled())
            assert task.running() == was_running
        assert task.cancelled() or not was_pending

    @invariant()
    def nothing_is_exceeded_and_the_books_agree(self):
        wishes = [self.wishes[task] for task in self.running()]
        assert fits(wishes)
        assert self.node.allocated == {n: sum(each[n] for _, each in wishes) for n in CAPACITY}
        assert self.node.tasks() == [task for task in self.wishes if not task.done()]

    @invariant()
    def none_waits_without_a_cause(self):
        wishes = [self.wishes[task] for task in self.running()]
        for place, task in enumerate(self.pending()):
            if fits([*wishes, self.wishes[task]]):
                assert place > 0 and task.pending_reason.startswith("its turn")
            else:
                assert "in use" in task.pending_reason

    def teardown(self):
        with self.gates:
            while running := self.running():
                self.gates.finish(running[0])
                self.nothing_is_exceeded_and_the_books_agree()
            assert not self.pending()
            assert not any(self.node.allocated.values())
            assert sorted(self.seats.free) == ["left", "right"]


@needs("primary", "jobs")
class TestScheduler(Machine.TestCase):
    settings = settings(max_examples=12, stateful_step_count=25)


@given(
    large=st.integers(2, 8),
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    under_quota=st.booleans(),
    seed=st.randoms(use_true_random=True),
)
def test_an_endless_stream_of_small_tasks_starves_nobody(large, sizes, under_quota, seed):
    node, quota = Pool("cpu", Quantity("8m")), Pool("quota", Quantity("8m"))
    admission, tickets, running = Admission(), [], []

    def submit(size, in_quota):
        demand = Demand(((quota, size),) if in_quota else (), ((node, size),))
        tickets.append(admission.enqueue(len(tickets), demand, "q" if in_quota else None))
        running.extend(admission.admit())
        return len(tickets) - 1

    submit(7, under_quota)
    waiter = submit(large, under_quota)
    # Its passes, and a nodeful to end before its quota has room, and another before the node has.
    for _ in range(MAX_PASSES + 8 + 8):
        if waiter in running:
            return
        for size in sizes:
            submit(size, seed.random() < 0.5)
        admission.release(tickets[running.pop(0)])
        running.extend(admission.admit())
    assert waiter in running


@pytest.mark.parametrize("queued", [1_000, 10_000])
def test_the_work_of_a_decision_does_not_grow_with_the_queue(queued):
    looks = 0

    class Counted(Pool):
        __slots__ = ()

        def __getattribute__(self, name):
            nonlocal looks
            looks += name == "free"
            return super().__getattribute__(name)

    pool, admission = Counted("cpu", Quantity(20)), Admission()
    for i in range(queued):
        admission.enqueue(i, Demand((), ((pool, 20_000 - i),)), None)
    assert list(admission.admit()) == [0]
    assert looks <= LOOKAHEAD + 2


def test_the_work_of_a_decision_does_not_grow_with_the_number_of_quotas():
    looks = 0

    class Counted(Pool):
        __slots__ = ()

        def __getattribute__(self, name):
            nonlocal looks
            looks += name == "free"
            return super().__getattribute__(name)

    node, admission, tickets = Counted("cpu", Quantity("1m")), Admission(), []
    for i in range(1000):
        demand = Demand(((Counted("pods", Quantity("1m")), 1),), ((node, 1),))
        tickets.append(admission.enqueue(i, demand, f"team-{i}"))
    for i, ticket in enumerate(tickets):
        assert list(admission.admit()) == [i]
        admission.release(ticket)
    assert looks < 20 * len(tickets)
