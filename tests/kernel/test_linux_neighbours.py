"""A process that is in no job is never worse off, and joining one changes no more than it must."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest

import jobctl
from tests.bed import cgroups
from tests.lane import has, needs
from tests.workloads import MI, PATIENCE, SLEEP, holder, python, script, until

pytestmark = needs("linux", "kernel", "enforcement")

MEMORY = "memory.max" if has("v2") else "memory.limit_in_bytes"
LIMITS = {MEMORY, "memory.high", "cpu.max", "cpu.cfs_quota_us", "pids.max"}


def dd(mebibytes):
    return ["dd", "if=/dev/zero", "of=/dev/null", f"bs={mebibytes}M", "count=1", "status=none"]


class Container:
    """Groups that someone other than jobctl has made, and resizes."""

    def __init__(self):
        self.groups = [cgroups.MOUNT.joinpath(*top, "box") for top in self._hierarchies()]
        for group in self.groups:
            group.mkdir()

    @staticmethod
    def _hierarchies():
        return [[]] if has("v2") else [["cpu,cpuacct"], ["memory"], ["pids"], ["freezer"]]

    def set(self, name, value):
        for group in self.groups:
            if (group / name).exists():
                (group / name).write_text(str(value))

    def resize(self, mebibytes):
        self.set("memory.memsw.limit_in_bytes", -1)
        self.set(MEMORY, mebibytes * MI)
        self.set("memory.memsw.limit_in_bytes", mebibytes * MI)
        self.set("memory.swap.max", 0)

    def around(self, command):
        joins = "".join(f"echo $$ >{group}/cgroup.procs && " for group in self.groups)
        return ["sh", "-c", f'{joins}exec "$@"', "sh", *command]

    def remove(self):
        for top in self.groups:
            for group in cgroups.beneath(top):
                with contextlib.suppress(OSError):
                    group.rmdir()
        return not any(top.exists() for top in self.groups)


@pytest.fixture
def container():
    container = Container()
    yield container
    until(container.remove)


def score_of(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def what_binds(pid):
    """Each limit on a process, in its own groups or above them, and all else that is its own."""
    limits = []
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = cgroups.MOUNT / controllers / path.lstrip("/")
        for file in (each / name for each in (group, *group.parents) for name in LIMITS):
            if file.exists() and not (text := file.read_text()).startswith("max"):
                limits.append((file.name, text))
    own = os.sched_getaffinity(pid), os.getpriority(os.PRIO_PROCESS, pid), score_of(pid)
    return sorted(limits), own, Path(f"/proc/{pid}/limits").read_text()


# It fills a container while its parent is stopped. Linux 6.1 sometimes kills a second process, if
# one touches a new page just as the first is dying, and v1 wakes a job's owner at that moment.
HOG = ["sh", "-c", 'kill -STOP $PPID; "$@"; code=$?; kill -CONT $PPID; exit $code', "sh", *dd(120)]

MANY_JOBS = f"""
    import subprocess, sys, jobctl
    with jobctl.Job(cpu=1, memory="30Mi", max_pids=9, affinity=[0], priority="low") as parent:
        assert jobctl.run({dd(40)}, parent=parent).reason == "oom"
        parent.assign(subprocess.Popen({SLEEP}))
        parent.suspend()

    # A hog fills the container. The small job lives, as a plain child would.
    with jobctl.Job(memory="20Mi") as job:
        small = job.popen({SLEEP})
        assert subprocess.call({HOG}) == 137
        assert (job.oom_events, small.poll()) == (0, None)

    with jobctl.limit_self(memory="90Mi") as own:
        left = own.popen({SLEEP}, stdout=-3, stderr=-3)
        own.close()
    print(left.pid, flush=True)
    job = jobctl.Job()
    job.popen({SLEEP})
    input()
"""


@needs("guest")
def test_after_many_jobs_outsiders_are_as_they_were_and_a_raised_limit_holds(container, outsider):
    container.resize(100)
    container.set("cpu.max", "190000 100000")
    container.set("pids.max", 500)
    waiter = ["sh", "-c", 'echo; read -r _; exec "$@"', "sh", *dd(130)]
    bystander = outsider(container.around(waiter), stdin=PIPE, stdout=PIPE)
    bystander.stdout.readline()
    before = what_binds(bystander.pid)

    owner = outsider(container.around(python(MANY_JOBS)), stdin=PIPE, stdout=PIPE)
    former_member = int(owner.stdout.readline())
    try:
        assert what_binds(bystander.pid) == what_binds(owner.pid) == before
        owner.kill()
        owner.wait()
        assert what_binds(bystander.pid) == what_binds(former_member) == before
    finally:
        os.kill(former_member, 9)
    container.resize(300)
    bystander.communicate(b"\n", timeout=PATIENCE)
    assert bystander.returncode == 0


@needs("guest", "v1")
def test_an_owner_that_hears_of_its_containers_oom_takes_no_page_for_a_pipe(container):
    code = f"""
        import subprocess, threading, jobctl
        from jobctl._core.state import JobState
        from jobctl._kernel.unix.descriptors import Descriptor

        def attend(state, real=JobState._attend):
            try:
                return real(state)
            finally:
                heard.set()

        heard, JobState._attend, writes = threading.Event(), attend, []
        with jobctl.Job(memory="20Mi"):
            Descriptor.nudge = lambda pipe, real=Descriptor.nudge: writes.append(real(pipe))
            print(subprocess.call({HOG}), heard.wait({PATIENCE}), writes)
    """
    container.resize(100)
    assert subprocess.check_output(container.around(python(code))) == b"137 True []\n"


def test_a_member_keeps_its_oom_score_however_it_joined(outsider):
    with jobctl.Job(cpu=1, memory="64Mi") as job:
        job.assign(assigned := outsider())
        assert score_of(job.popen(SLEEP).pid) == score_of(assigned.pid) == score_of("self")


@needs("guest")
def test_only_a_memory_limit_takes_away_immunity_and_nothing_takes_a_mere_advantage(outsider):
    immune, favoured = outsider(), outsider()
    Path(f"/proc/{immune.pid}/oom_score_adj").write_text("-1000")
    Path(f"/proc/{favoured.pid}/oom_score_adj").write_text("-997")  # As in a guaranteed pod.
    with jobctl.Job(cpu=1) as job:
        job.assign(immune), job.assign(favoured)
        assert (score_of(immune.pid), score_of(favoured.pid)) == (-1000, -997)
        job.set_memory_limit("64Mi")
        assert (score_of(immune.pid), score_of(favoured.pid)) == (0, -997)


@needs("guest")
def test_the_command_of_an_immune_owner_dies_at_its_limit():
    own = Path("/proc/self/oom_score_adj")
    before = own.read_text()
    own.write_text("-1000")
    try:
        assert jobctl.run(dd(60), memory="20Mi", timeout=PATIENCE).returncode == -9
    finally:
        own.write_text(before)


def test_a_job_goes_before_its_owner_for_just_as_long_as_they_share_a_limit():
    code = f"""
        import subprocess, jobctl
        score = lambda pid: int(open(f"/proc/{{pid}}/oom_score_adj").read())
        def show():
            print(*(score(each.pid) != score("self") for each in (member, plain)))
        jobctl.limit_self(cpu=1)
        with jobctl.Job() as job:
            member, plain = job.popen({SLEEP}), subprocess.Popen({SLEEP})
            show()
            with jobctl.limit_self(memory="200Mi"):
                show()
            show()
        plain.kill(), plain.wait()
    """
    if score_of("self") == 1000:
        pytest.skip("no score is higher")
    assert script(code).splitlines() == ["False False", "True False", "False False"]


def test_memory_that_a_process_held_before_it_joined_has_to_fit(outsider):
    large = outsider(holder(40), stdout=PIPE)
    large.stdout.readline()
    with jobctl.Job(memory="32Mi") as job, jobctl.Job(parent=job) as inner:
        for refusing in job, inner:
            with pytest.raises(OSError, match="memory limit of 32Mi") as caught:
                refusing.assign(large)
            assert (caught.value.errno, job.pids()) == (errno.EBUSY, [])
        job.set_memory_limit("100Mi")
        inner.assign(large)
        with pytest.raises(OSError, match="holds more than that"):
            job.set_memory_limit("32Mi")
        assert (job.limits.memory, large.poll()) == (100 * MI, None)


def test_what_a_fork_shares_with_its_parent_does_not_have_to(outsider):
    code = """
        import os
        held = b"x" * (40 << 20)
        if not os.fork():
            print(os.getpid(), flush=True)
        os.read(0, 1)
    """
    fork = int(outsider(python(code), stdin=PIPE, stdout=PIPE).stdout.readline())
    with jobctl.Job(memory="32Mi") as job:
        job.assign(fork)
        assert job.pids() == [fork]


def test_a_cap_can_be_lowered_just_after_a_child_with_a_higher_one_has_closed():
    for _ in range(3):
        with jobctl.Job(cpu=1) as tenant:
            with jobctl.Job(parent=tenant, cpu="800m") as child:
                zombie = child.popen(SLEEP)  # Until it is waited for, the kernel keeps its group.
            tenant.set_cpu_rate("200m")
            assert tenant.limits.cpu == jobctl.Quantity("200m")
            zombie.wait()


NO_CGROUP = """
    import jobctl
    print(jobctl.run(["true"], best_effort=True).unenforced, len(jobctl.host_capacity()))
    print(jobctl.list_jobs(), jobctl.capabilities()["cpu_limit"].reason)
"""


@needs("guest")
@pytest.mark.parametrize("depth", ["all of them", "those above our own"])
def test_cgroups_that_a_sandbox_has_covered_count_as_not_mounted(container, depth):
    covered = [cgroups.MOUNT] if depth == "all of them" else container.groups
    steps = [f"mkdir {top}/own && echo $$ >{top}/own/cgroup.procs" for top in container.groups]
    steps += [f"mount -t tmpfs -o ro none {folder}" for folder in covered]
    command = ["unshare", "-m", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]
    worked, refusal = subprocess.check_output(
        [*command, *python(NO_CGROUP)], text=True
    ).splitlines()
    assert worked == "frozenset({'containment'}) 2"
    assert refusal.startswith("[] ") and "mounted" in refusal


@needs("guest", "v2")
def test_a_group_that_may_have_no_subgroup_is_like_none(container):
    container.set("cgroup.max.descendants", 0)
    said = subprocess.check_output(container.around(python(NO_CGROUP)), text=True)
    assert said.startswith("frozenset({'containment'})") and "cgroup.max.descendants" in said
