"""On cgroup v2, members are in their job's own group until another job nests in it."""

import os
import stat
from pathlib import Path
from subprocess import PIPE

import pytest

import jobctl
from tests.bed import cgroups
from tests.lane import needs
from tests.workloads import MI, PATIENCE, SLEEP, python, script

pytestmark = needs("linux", "kernel", "v2")

# As Node, Go and Java do.
SHOW = ["sh", "-c", "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat memory.max cpu.max"]


def seen_in(job):
    with job.popen(SHOW, stdout=PIPE, text=True) as process:
        return process.stdout.read().split()[:2]


def group_of(pid):
    return cgroups.MOUNT / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def nest_in(home):
    """What a member does to its job's group when it makes a job."""
    (home / "jobctl.leaf").mkdir()
    for pid in (home / "cgroup.procs").read_text().split():
        (home / "jobctl.leaf/cgroup.procs").write_text(pid)
    (home / "cgroup.subtree_control").write_text("+cpu +memory +pids")


def test_a_member_finds_the_limits_in_its_own_group_before_and_after_a_job_nests(outsider):
    nesting = """
        import jobctl, time
        jobctl.Job().close()
        print(flush=True)
        time.sleep(600)
    """
    with jobctl.Job(cpu="1500m", memory="64Mi") as job:
        assert seen_in(job) == [str(64 * MI), "150000"]
        member = job.popen(python(nesting), stdout=PIPE)
        member.stdout.readline()
        assert group_of(member.pid).name == "jobctl.leaf"
        assert seen_in(job) == [str(64 * MI), "150000"]

        job.set_memory_limit("80Mi")
        job.set_cpu_rate(None)
        assert seen_in(job) == [str(80 * MI), "max"]

        # The leaf meets its copy of the limit first, and that is still this job's OOM.
        job.popen(["dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"])
        assert member.wait(PATIENCE) == -9
        assert job.oom_events > 0


def test_a_copied_limit_does_not_keep_the_owners_children_out_of_its_jobs():
    code = """
        import jobctl, subprocess
        jobctl.limit_self(memory="200Mi")
        with jobctl.Job() as job:
            job.assign(child := subprocess.Popen(["sleep", "600"]))
            print(job.pids() == [child.pid])
    """
    assert script(code) == "True"


@pytest.mark.parametrize("way", ["popen", "assign"])
def test_a_process_joins_although_a_job_nests_at_the_last_moment(job, outsider, monkeypatch, way):
    from jobctl._kernel.cgroups import v2

    first, real = job.popen(SLEEP), v2.member_dir
    home = group_of(first.pid)

    def overtaken(group):
        if (answer := real(group)) == str(home):
            nest_in(home)
        return answer

    monkeypatch.setattr(v2, "member_dir", overtaken)
    if way == "popen":
        second = job.popen(iter(SLEEP))
    else:
        job.assign(second := outsider())
    assert job.pids() == sorted([first.pid, second.pid])


def test_members_are_listed_although_a_job_nests_in_mid_listing(job, monkeypatch):
    member, real = job.popen(SLEEP), os.open
    home = group_of(member.pid)

    def overtaken(path, *args, **options):
        if path == f"{home}/cgroup.procs" and not (home / "jobctl.leaf").exists():
            nest_in(home)
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", overtaken)
    assert job.pids() == [member.pid]


@needs("disposable")
def test_a_detached_job_as_release_0_1_0_left_it_is_kept_opened_and_joined(name, outsider):
    with jobctl.Job() as job:
        home = group_of(job.popen(SLEEP).pid).with_name(f"jobctl-{name}")
    (home / "jobctl.leaf").mkdir(parents=True)
    (home / "memory.max").write_text(str(64 * MI))
    home.chmod(home.stat().st_mode | stat.S_ISVTX)
    old = outsider()
    (home / "jobctl.leaf/cgroup.procs").write_text(str(old.pid))

    jobctl.Job().close()  # This clears stale jobs away.
    with jobctl.Job.open(name) as job:
        job.assign(assigned := outsider())
        started = job.popen(SLEEP)
        assert job.pids() == sorted([old.pid, assigned.pid, started.pid])
        assert job.limits.memory == 64 * MI
        job.set_memory_limit("128Mi")
        job.kill()
    assert not home.exists()


@needs("guest")
def test_beside_real_time_processes_all_but_the_cpu_controller_works():
    code = """
        import errno, os, jobctl
        outer = jobctl.limit_self().job
        write = os.write
        def refuse_cpu(fd, data):
            if b"+cpu" in data:
                raise OSError(errno.EINVAL, "Invalid argument")
            return write(fd, data)
        os.write = refuse_cpu
        found = jobctl.capabilities()
        print(found["memory_limit"].available, found["cpu_limit"].reason)
    """
    said = script(code)
    assert said.startswith("True ") and "real-time" in said
