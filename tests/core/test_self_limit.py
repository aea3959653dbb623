"""Assigning oneself, and limit_self. Each runs in a process of its own."""

import errno
import subprocess
import textwrap

from tests.lane import SLOW, needs
from tests.workloads import SLEEP, WINDOWS, exits, python, script

pytestmark = needs("jobs")


def program(code):
    return f"import gc, os, subprocess, jobctl\nSLEEP = {SLEEP!r}\n{textwrap.dedent(code)}"


@needs("listing")
def test_the_caller_is_spared_by_kill_wait_run_and_close():
    code = f"""
        earlier = subprocess.Popen(SLEEP)
        with jobctl.Job() as job:
            job.assign(os.getpid())
            later = subprocess.Popen(SLEEP)
            assert job.pids() == sorted([os.getpid(), later.pid])
            assert not job.wait(0.05)
            job.kill()
            assert job.wait(0) and later.wait() and job.pids() == [os.getpid()]
            assert job.run({exits(3)!r}).returncode == 3
            last = subprocess.Popen(SLEEP)
        print(earlier.poll(), last.poll())
        earlier.kill(), last.kill(), earlier.wait(), last.wait()
    """
    assert script(program(code)) == "None None"


@needs("limits")
def test_a_job_around_the_caller_lasts_until_it_is_closed_and_that_lifts_its_limits():
    code = """
        whole = jobctl.host_capacity()["memory"]
        jobctl.Job(memory="300Mi", name=f"self-{os.getpid()}").assign(os.getpid())
        gc.collect()
        with jobctl.Job.open(f"self-{os.getpid()}") as opened:
            print(opened.limits.memory)
        [job] = [each for each in gc.get_objects() if type(each) is jobctl.Job and not each.closed]
        job.close()
        print(jobctl.host_capacity()["memory"] == whole)
    """
    assert script(program(code)).split() == ["300Mi", "True"]


@needs("limits")
def test_the_latest_call_applies_and_nothing_stacks():
    code = f"""
        jobs = set()
        for _ in range({200 // SLOW}):
            for memory, size in ("512Mi", 2**29), ("1Gi", 2**30), (None, None):
                job = jobctl.limit_self(memory=memory).job
                jobs.add(job)
                assert job.limits == jobctl.Limits(memory=size)
                assert size in (None, jobctl.host_capacity()["memory"])
        print(len(jobs), job.pids() == [os.getpid()])
    """
    assert script(program(code)) == "1 True"


@needs("limits")
def test_leaving_a_with_restores_the_limits_from_before():
    code = """
        before = jobctl.limit_self(cpu=1, memory="1Gi").job.limits
        with jobctl.limit_self(memory="512Mi") as job:
            print(job.limits.cpu, job.limits.memory)
        print(job.limits == before)
    """
    assert script(program(code)).split() == ["None", "512Mi", "True"]


@needs("limits")
def test_a_call_that_fails_changes_nothing():
    code = """
        job = jobctl.limit_self(cpu=1, memory="1Gi").job
        before = job.limits
        try:
            jobctl.limit_self(cpu="500m", memory=512)
        except ValueError:
            print(job.limits == before)
    """
    assert script(program(code)) == "True"


@needs("enforcement")
def test_a_limit_below_what_the_caller_holds_is_refused_and_it_lives_on():
    code = """
        job = jobctl.limit_self(cpu=1, memory="1Gi").job
        before, held = job.limits, b"x" * (40 << 20)
        try:
            jobctl.limit_self(cpu="900m", memory="16Mi")
        except OSError:
            print(job.limits == before)
    """
    assert script(program(code)) == "True"


@needs("enforcement")
def test_so_is_a_first_limit_although_the_memory_was_taken_outside_the_job():
    code = """
        held = b"x" * (40 << 20)
        try:
            jobctl.limit_self(memory="32Mi")
        except OSError as error:
            print(error.errno, jobctl.limit_self(memory="200Mi").job.limits.memory)
    """
    assert script(program(code)) == f"{errno.EBUSY} 200Mi"


@needs("enforcement")
def test_a_child_that_passes_the_limit_does_not_take_the_caller_with_it():
    child = python("held = b'x' * (400 << 20)")
    code = f"""
        job = jobctl.limit_self(memory="100Mi").job
        print(subprocess.run({child!r}, capture_output=True).returncode != 0, job.oom_events > 0)
    """
    assert script(program(code)) == "True True"


@needs("enforcement")
def test_the_caller_itself_meets_memory_error_on_windows_and_is_killed_on_linux():
    code = program("jobctl.limit_self(memory='100Mi'); held = b'x' * (400 << 20)")
    done = subprocess.run(python(code), capture_output=True)
    assert b"MemoryError" in done.stderr if WINDOWS else done.returncode == -9


@needs("limits")
def test_jobs_made_after_limit_self_nest_inside_it():
    code = f"""
        outer = jobctl.limit_self(cpu=1, memory="1Gi").job
        with jobctl.Job(cpu="500m", memory="64Mi") as inner:
            print(inner.popen(SLEEP).pid in outer.pids(), round(float(inner.limits.cpu), 1))
            outer.close()
            print(len(inner.pids()), jobctl.run({exits(4)!r}).returncode)
    """
    assert script(program(code)).split() == ["True", "0.5", "1", "4"]
