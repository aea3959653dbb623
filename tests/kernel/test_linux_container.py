"""Without a cgroup, as root in a container, where members can become other users."""

import subprocess
import sys

import pytest

from tests.bed import unprivileged
from tests.bed.cache import ROOT
from tests.lane import needs
from tests.trees.__main__ import CONTAINER
from tests.workloads import python

pytestmark = needs("linux", "enforcement", "not guest")


@pytest.fixture(autouse=True)
def as_root():
    if reason := unprivileged.why_missing(proc=False):
        pytest.skip(reason)


def test_the_watch_agrees_with_a_cgroup_about_random_trees():
    command = [sys.executable, "-m", "tests.trees", "8"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "8 trees, 0 faults\n")


def in_a_container(code, *before):
    enter = [*unprivileged.NAMESPACES, *unprivileged.INIT, *CONTAINER, *before]
    return subprocess.check_output([*enter, *python(code)], text=True).split()


def test_a_daemon_of_another_user_ends_with_its_run():
    code = """
        import jobctl
        line = "(sleep 600 >/dev/null 2>&1 & echo $!)"
        result = jobctl.run(line, shell=True, user=65534, cwd="/", capture_output=True, linger=0)
        print(result.leftover_pids == [int(result.stdout)])
    """
    assert in_a_container(code) == ["True"]


def test_a_member_that_proc_hides_is_followed_and_ended():
    hidden = "import ctypes, os, time; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); os.fork(); "
    hidden += "os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)"
    code = f"""
        import os, subprocess, jobctl
        with jobctl.Job() as job:
            command = job.popen({python(hidden)!r}, stdout=subprocess.PIPE)
            pids = sorted(int(command.stdout.readline()) for _ in range(2))
            print(os.path.exists(f"/proc/{{pids[1]}}/stat"), job.pids() == pids)
        print(command.wait(), command.stdout.read())
    """
    hide = ["sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]
    user = [*unprivileged.NOBODY, *unprivileged.READ_ALL]
    assert in_a_container(code, *hide, *user) == ["False", "True", "-9", "b''"]
