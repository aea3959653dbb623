"""A tree ends with its owner, with or without a shell."""

import shutil
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from tests.kernel.test_linux_groups import HEADLESS, directories
from tests.lane import needs
from tests.workloads import PYTHON, SLEEP, Tracked, python, script, until

pytestmark = needs("linux", "jobs")

OWNER = """
    import sys, time, jobctl
    from jobctl._kernel.unix import programs
    programs.SHELL = sys.argv[1]
    job = jobctl.Job(best_effort=True)
    print(job.popen(sys.argv[2:]).pid, flush=True)
    time.sleep(600)
"""


@needs("kernel")
@pytest.mark.parametrize("shell", ["/bin/sh", "/no/shell"])
def test_the_owners_death_ends_even_a_member_whose_main_thread_has_exited(outsider, shell):
    owner = outsider(python(OWNER, shell, *python(HEADLESS)), stdout=PIPE)
    member = psutil.Process(int(owner.stdout.readline()))
    until(lambda: member.status() == psutil.STATUS_ZOMBIE)
    owner.kill()

    def threads():
        try:
            return member.num_threads()
        except psutil.NoSuchProcess:
            return 0

    until(lambda: threads() <= 1)


@needs("posix", "watched")
def test_with_no_shell_a_watched_tree_still_ends_with_its_owner(outsider):
    owner = outsider(python(OWNER, "/no/shell", *SLEEP), stdout=PIPE)
    member = Tracked(owner.stdout.readline())
    owner.kill()
    member.await_end()


def tools(folder, *names):
    for name in names:
        (folder / name).symlink_to(shutil.which(name))
    return f"import os; os.defpath = os.environ['PATH'] = {str(folder)!r}"


WITHOUT_MEMFD = """
def hide(event, args):
    if event == "ctypes.dlsym" and args[1] in ("memfd_create", "mmap64"):
        raise AttributeError(args[1])
sys.addaudithook(hide)
"""


@needs("kernel")
def test_a_frozen_application_needs_neither_find_nor_memfd_create(outsider, tmp_path, name):
    code = f"""
import sys, time
{tools(tmp_path, "grep", "ls", "mv", "rm", "rmdir", "sleep")}
{WITHOUT_MEMFD}
sys.frozen = True
import jobctl
outer = jobctl.Job(name={name!r})
inner = jobctl.Job(parent=outer)
print(inner.popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""
    owner = outsider(python(code), stdout=PIPE)
    member = Tracked(owner.stdout.readline())
    assert f"jobctl-{owner.pid}-" in Path(f"/proc/{owner.pid}/maps").read_text()
    assert "memfd:" not in Path(f"/proc/{owner.pid}/maps").read_text()
    (directories(name)[0] / ".a members own").mkdir()
    owner.kill()
    member.await_end()
    until(lambda: not directories(name))


@needs("kernel", "not guest")
def test_a_python_that_stands_in_for_the_shell_gets_the_path_to_its_library(tmp_path):
    stand_in = tmp_path / "python"
    stand_in.write_text(f'#!/bin/sh\n[ "$LD_LIBRARY_PATH" = /here ] && exec {PYTHON} "$@"\n')
    stand_in.chmod(0o755)
    code = f"""
        import os, sys, jobctl
        from jobctl._kernel.unix import programs
        programs.SHELL, sys._base_executable = "/no/shell", {str(stand_in)!r}
        for os.environ["LD_LIBRARY_PATH"] in "/elsewhere", "/here":
            try:
                print(jobctl.run(["true"], cpu=1).reason)
            except jobctl.UnsupportedError as error:
                print(error)
    """
    refusal, reason = script(code).splitlines()
    assert "Install /bin/sh" in refusal
    assert reason == "exited"


@needs("kernel", "not guest")
def test_a_frozen_application_with_no_shell_is_told_what_to_install():
    code = """
        import sys, jobctl
        from jobctl._kernel.unix import programs
        programs.SHELL, sys.frozen = "/no/shell", True
        try:
            jobctl.Job()
        except jobctl.UnsupportedError as error:
            print(error)
    """
    assert "Install /bin/sh" in script(code)
