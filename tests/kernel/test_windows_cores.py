"""Cores mean cores, whoever encloses a job. The stand-in keeps the rates, and enforces none."""

import ast
import math
import subprocess

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import jobctl
from tests.lane import needs
from tests.workloads import python

pytestmark = needs("standin")

OWNER = python("""
    import sys, warnings, jobctl
    from tests.bed import standin
    warnings.simplefilter("ignore")
    jobs, kernels, members = [], [], {}

    def note(job):
        if job not in jobs:
            jobs.append(job), kernels.append(standin.job())
        return job

    def start(index):
        members[index] = jobs[index].popen("cmd", stdin=-1, stdout=-3, stderr=-3)

    def share(index):
        last = kernels[index].writes(standin.CPU_RATE)[-1:]
        return last[0].values["CpuRate"] / 10000 if last and last[0].flags else 1

    def holders(index):
        return [i for i, job in enumerate(jobs) if members[index].pid in job.pids()]

    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
""")


class Owner:
    """A process of its own, since none ever leaves the job of `limit_self`."""

    def __init__(self):
        self._process = subprocess.Popen(OWNER, stdin=-1, stdout=-1, text=True)
        self.machine = self.ask("float(jobctl.host_capacity()['cpu'])")

    def ask(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return ast.literal_eval(self._process.stdout.readline())

    def do(self, *expressions):
        self.ask(f"[{', '.join(expressions)}] and None")

    def cores_in_force(self, index):
        """Windows multiplies the rates of all the jobs that hold a process."""
        return self.machine * math.prod(self.ask(f"[*map(share, holders({index}))]"))

    def reading(self, index):
        return self.ask(f"float(jobs[{index}].limits.cpu or 0)")

    def close(self):
        self._process.communicate()


@pytest.fixture
def owner():
    yield (owner := Owner())
    owner.close()


caps = st.sampled_from([None, 0.1, 0.25, 0.7, 1, 2, 3.3, 6])


class Nesting(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.owner = Owner()
        self.wanted, self.started, self.own = [], set(), None

    def index(self, data):
        return data.draw(st.integers(0, len(self.wanted) - 1))

    @rule(cpu=caps)
    def limit_self(self, cpu):
        self.owner.do(f"note(jobctl.limit_self(cpu={cpu}).job)")
        if self.own is None:
            self.own = len(self.wanted)
            self.wanted.append(None)
        self.wanted[self.own] = cpu

    @precondition(lambda self: len(self.wanted) < 6)
    @rule(cpu=caps, is_nested=st.booleans(), is_used=st.booleans(), data=st.data())
    def make(self, cpu, is_nested, is_used, data):
        parent = f"jobs[{self.index(data)}]" if is_nested and self.wanted else None
        self.owner.do(f"note(jobctl.Job(cpu={cpu}, parent={parent}))")
        self.wanted.append(cpu)
        if is_used:
            self._start(len(self.wanted) - 1)

    @precondition(lambda self: self.wanted)
    @rule(data=st.data())
    def start(self, data):
        self._start(self.index(data))

    def _start(self, index):
        self.owner.do(f"start({index})")
        self.started.add(index)

    @precondition(lambda self: self.wanted)
    @rule(cpu=caps, data=st.data())
    def set_cpu_rate(self, cpu, data):
        self.owner.do(f"jobs[{(index := self.index(data))}].set_cpu_rate({cpu})")
        self.wanted[index] = cpu

    @invariant()
    def the_rates_multiply_to_the_cores_that_are_read(self):
        for index in self.started:
            around = [self.wanted[each] for each in self.owner.ask(f"holders({index})")]
            tightest = min(filter(None, around), default=self.owner.machine)
            rounding = len(around) * self.owner.machine / 10000
            in_force = self.owner.cores_in_force(index)
            assert tightest - rounding <= in_force <= tightest + 1e-6
            if self.wanted[index]:
                assert self.owner.reading(index) == pytest.approx(in_force, abs=rounding)

    def teardown(self):
        self.owner.close()


TestNesting = Nesting.TestCase
TestNesting.settings = settings(max_examples=8, stateful_step_count=20)


def test_a_job_keeps_its_cores_once_the_limit_around_it_is_lifted(owner):
    owner.do("note((limit := jobctl.limit_self(cpu=2)).job)", "note(jobctl.Job(cpu=1))", "start(1)")
    assert owner.ask("share(1)") == pytest.approx(0.5, abs=0.001)
    owner.do("limit.__exit__()")
    assert (owner.cores_in_force(1), owner.reading(1)) == (pytest.approx(1, abs=0.002), 1)
    owner.do("jobctl.limit_self(cpu=2)")
    assert (owner.cores_in_force(1), owner.reading(1)) == (pytest.approx(1, abs=0.002), 1)


@pytest.mark.parametrize("use", ["start(0)", "None"])
def test_a_job_from_before_limit_self_goes_on_working_outside_it(owner, use):
    owner.do("note(jobctl.Job(cpu=3))", use, "note(jobctl.limit_self(cpu=1).job)", "start(0)")
    assert owner.ask("holders(0)") == [0]
    assert owner.cores_in_force(0) == pytest.approx(3, abs=0.002)
    breakaway_ok = 0x800
    assert not owner.ask("kernels[1].writes(standin.LIMITS)[-1].flags") & breakaway_ok


@pytest.mark.parametrize("processors", [2, 6, 12, 16, 24, 64])
def test_a_cap_reads_back_as_it_was_written(standin, processors):
    standin.set_processors(processors)
    with jobctl.Job(cpu="1300m") as parent, jobctl.Job(cpu="250m", parent=parent) as child:
        assert (str(parent.limits.cpu), str(child.limits.cpu)) == ("1300m", "250m")
        parent.set_cpu_rate("200m")
        assert child.limits.cpu <= parent.limits.cpu == jobctl.Quantity("200m")


def test_a_process_from_another_job_is_never_given_too_high_a_rate(standin, owner, outsider):
    stranger = outsider()
    with jobctl.Job() as other:
        other.assign(stranger)
        owner.do("note(jobctl.limit_self(cpu=2).job)", "note(jobctl.Job(cpu=1))")
        owner.do(f"jobs[1].assign({stranger.pid})")
        assert owner.machine * owner.ask("share(1)") == pytest.approx(1, abs=0.002)
