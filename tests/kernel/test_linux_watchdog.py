"""A tree ends with its owner, with or without a shell."""

from subprocess import PIPE

import psutil
import pytest

from tests.kernel.test_linux_groups import HEADLESS
from tests.lane import needs
from tests.workloads import SLEEP, Tracked, python, script, until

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
