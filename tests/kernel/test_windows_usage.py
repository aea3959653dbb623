"""Decoding the figures that the stand-in is told to report."""

import pytest

import jobctl
from tests.lane import needs
from tests.workloads import MI, SLEEP, exits, python


@needs("standin")
def test_accounting_has_each_field_in_its_place_and_unit(standin, job):
    standin.job().report(user_seconds=1.5, kernel_seconds=0.25, page_faults=77)
    sample = job.query_accounting()
    assert (sample.user_ns, sample.system_ns) == (1_500_000_000, 250_000_000)
    assert (sample.user_seconds, sample.system_seconds, sample.cpu_seconds) == (1.5, 0.25, 1.75)
    assert sample.page_faults == 77


@needs("standin")
def test_io_has_each_field_in_its_place(standin, job):
    figures = {"read_bytes": 2**40, "write_bytes": 2, "read_operations": 3, "write_operations": 4}
    standin.job().report(**figures)
    assert job.query_io() == jobctl.IoUsage(**figures)


@needs("standin")
@pytest.mark.parametrize("ex2", [True, False])
def test_memory_is_commit_and_working_sets_are_summed(standin, ex2):
    standin.set_process_memory(
        private_bytes=100 * MI, working_set=7 * MI, private_working_set=5 * MI, ex2=ex2
    )
    with jobctl.Job(memory="1Gi") as job:
        job.popen(SLEEP), job.popen(SLEEP)
        standin.job().report(commit=300 * MI)
        standin.job().report(commit=200 * MI)
        assert job.query_memory() == jobctl.MemoryUsage(
            charged_bytes=200 * MI,
            required_bytes=200 * MI,
            total_memsw_bytes=200 * MI,
            peak_bytes=300 * MI,
            limit_bytes=1024 * MI,
            total_bytes=14 * MI,
            rss_bytes=10 * MI if ex2 else None,
        )
        figures = {(each.private_bytes, each.resident_bytes) for each in job.processes()}
        assert figures == {(100 * MI, 7 * MI)}


@needs("standin")
def test_cpu_timeout_ends_a_run_when_the_jobs_time_is_spent(standin, job):
    standin.job().report(user_seconds=50)  # From before the run, so it does not count.
    command = python("print(flush=True); import time; time.sleep(600)")

    def spend(stream, chunk):
        standin.job().report(user_seconds=50.25, kernel_seconds=0.5)

    result = job.run(command, cpu_timeout=0.7, on_output=spend)
    assert (result.reason, result.cpu_seconds) == ("cpu_timeout", 0.75)


@needs("wine", "not standin")
def test_figures_that_the_kernel_does_not_keep_are_none(job):
    job.run(exits())
    assert job.query_io() == jobctl.IoUsage()
    assert job.query_memory().peak_bytes is None


@needs("windows")
def test_a_list_of_members_longer_than_the_first_buffer_is_whole(job, monkeypatch):
    monkeypatch.setattr("jobctl._kernel.windows.kernel32._FIRST_SLOTS", 1)
    started = [job.popen(SLEEP).pid for _ in range(5)]
    assert set(started) <= set(job.pids())
