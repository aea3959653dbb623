"""What no source settles about Windows. Each test holds either way, and prints which way it met."""

import statistics
import time
from subprocess import PIPE

import pytest

import jobctl
from jobctl import Accounting
from tests.lane import needs
from tests.workloads import MI, SPIN, python

pytestmark = needs("windows", "enforcement")

REFUSED_TWICE = python("""
    for _ in range(2):
        try:
            bytes(1 << 30)
        except MemoryError:
            print("refused")
""")


@pytest.fixture
def met(capsys):
    def say(question, answer):
        with capsys.disabled():
            print(f"\nThis Windows: {question}: {answer}")

    return say


def test_a_job_can_be_used_straight_after_an_oom():
    with jobctl.Job(memory="128Mi") as job:
        command = python("import time\ntry: bytes(1 << 30)\nfinally: time.sleep(600)")
        assert [job.run(command).reason for _ in range(5)] == ["oom"] * 5


def test_memory_held_before_an_assign(met, outsider):
    process = outsider(python("held = bytes(200 << 20); input('\\n')"), stdin=PIPE, stdout=PIPE)
    process.stdout.readline()
    with jobctl.Job(memory="1Gi") as job:
        job.assign(process)
        met("memory held before an assign is charged", job.query_memory().charged_bytes > 200 * MI)
        assert (job.oom_events, process.poll()) == (0, None)


def test_refused_commits(met):
    with jobctl.Job(memory="128Mi", on_oom="continue") as job:
        result = job.run(REFUSED_TWICE, stdout=PIPE)
        raw_peak = job.query_accounting(Accounting(memory=True)).peak_bytes
        met("the peak after a refused 1Gi", raw_peak)
        met("messages for two refusals in one process", job.oom_events)
    assert result.stdout.split() == [b"refused"] * 2
    assert result.peak_memory_bytes <= 128 * MI


def test_how_smooth_a_cpu_cap_is(met):
    with jobctl.Job(cpu="250m") as job:
        job.popen(SPIN)
        used = []
        for _ in range(30):
            before = job.query_accounting().cpu_seconds
            time.sleep(0.1)
            used.append(job.query_accounting().cpu_seconds - before)
    met("CPU ms in each 100 ms at 250m", [round(1000 * seconds) for seconds in used])
    assert statistics.mean(used) > 0


def test_whether_shared_memory_counts(met):
    command = python("import mmap; mmap.mmap(-1, 256 << 20)")
    result = jobctl.run(command, memory="128Mi", capture_output=True)
    met("a shared section counts against the limit", result.returncode != 0)
    assert result.reason in ("exited", "oom")


def test_how_soon_a_job_that_has_spent_its_allowance_is_killed(met):
    with jobctl.Job(cpu="10m") as job:
        job.popen(SPIN)
        time.sleep(2)
        start = time.monotonic()
        job.kill()
        met("seconds that a kill takes at 10m", round(time.monotonic() - start, 3))
        assert job.pids() == []
