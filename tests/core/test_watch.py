"""With no cgroup on Linux: never a wrong kill, and never a lost member."""

import errno
import mmap
import multiprocessing
import os
import subprocess
import textwrap
import time
from concurrent.futures.process import BrokenProcessPool

import pytest

import jobctl
from tests.core.test_posix import DAEMON
from tests.lane import needs
from tests.workloads import MI, Tracked, hog, holder, python, script

pytestmark = [needs("watched"), pytest.mark.filterwarnings("ignore::jobctl.UnenforcedLimitWarning")]

HIDE = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"  # As if it were another user's.
FITS = {
    "a child waits between vfork and exec": """
        os.mkfifo(pipe := sys.argv[1])
        subprocess.Popen(["sh", "-c", 'sleep 0.3; : >"$0"', pipe])
        opening = [(os.POSIX_SPAWN_OPEN, 0, pipe, os.O_RDONLY, 0)]
        os.posix_spawnp("true", ["true"], os.environ, file_actions=opening)
    """,
    "it starts many commands": "for _ in range(100): subprocess.run(['true'])",
    "forks share it": "os.fork(); os.fork(); time.sleep(0.3)",
    "forks that cannot be read share it": f"{HIDE}; os.fork(); os.fork(); time.sleep(0.3)",
    "only the parent cannot be read": f"if os.fork(): {HIDE}\ntime.sleep(0.3)",
    "forks come and go": """
        for _ in range(30):
            if not os.fork():
                time.sleep(0.02), os._exit(0)
            time.sleep(0.005)
    """,
    "it maps a large file for a moment": """
        with open(sys.argv[1], "w+b") as file:
            file.write(bytes(4 << 20)), file.flush()
            for _ in range(5):
                maps = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(50)]
                [each[::4096] for each in maps]
                del maps
    """,
}


def holding(mebibytes, code, *args):
    prelude = f"import mmap, os, subprocess, sys, time; held = b'x' * ({mebibytes} << 20)\n"
    return python(prelude + textwrap.dedent(code), *args)


@pytest.mark.parametrize("case", FITS)
def test_memory_that_is_held_once_is_counted_once(case, tmp_path):
    result = jobctl.run(holding(60, FITS[case], tmp_path / "file"), memory="80Mi")
    assert (result.reason, result.returncode) == ("exited", 0)
    assert 60 * MI < result.peak_memory_bytes < 80 * MI


PASSES = {
    "forks grow": "os.fork(); os.fork(); more = b'x' * (30 << 20)",
    "forks that cannot be read grow": f"{HIDE}; os.fork(); os.fork(); more = b'x' * (30 << 20)",
    "forks copy": "more = bytearray(30 << 20); os.fork(); os.fork(); more[::4096] = bytes(7680)",
    "it is shared memory": "more = mmap.mmap(-1, 99 << 20); more[::4096] = bytes(99 << 8)",
    "the main thread has left": """
        import ctypes, threading
        def work():
            time.sleep(0.1); more = b"x" * (99 << 20); time.sleep(600)
        threading.Thread(target=work).start()
        ctypes.CDLL(None).pthread_exit(0)
    """,
    "it had been idle": "time.sleep(0.5); more = b'x' * (99 << 20)",
}


@pytest.mark.parametrize("case", PASSES)
def test_a_tree_that_holds_too_much_is_ended(case):
    code = f"{textwrap.dedent(PASSES[case])}\ntime.sleep(600)"
    assert jobctl.run(holding(0, code), memory="70Mi", timeout=30).reason == "oom"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # About forking with threads.
def test_a_worker_is_charged_for_its_own_memory_and_not_for_its_owners():
    held = b"x" * (120 * MI)
    forking = multiprocessing.get_context("fork")
    with jobctl.Job(memory="60Mi") as job, job.executor(2, mp_context=forking) as pool:
        list(pool.map(time.sleep, [0.1, 0.1]))
        del held  # The workers alone have it now.
        assert job.query_memory().required_bytes < 40 * MI
        with pytest.raises(BrokenProcessPool):
            pool.submit(exec, "import time; held = b'x' * (99 << 20); time.sleep(30)", {}).result()
        assert job.oom_events == 1


def test_a_command_that_is_slow_to_start_is_not_charged_for_its_owner():
    def dawdle():
        exec(HIDE)
        time.sleep(0.2)

    held = b"x" * (60 * MI)
    result = jobctl.run(["true"], memory="30Mi", preexec_fn=dawdle)
    assert (result.reason, len(held)) == ("exited", 60 * MI)


def test_a_brief_command_has_a_peak_of_its_own_and_one_that_is_too_high_is_oom():
    code = """
        import jobctl, warnings
        warnings.simplefilter("ignore")
        dd = "dd if=/dev/zero of=/dev/null bs=64M count=1 status=none".split()
        print(*{jobctl.run(dd, memory="60Mi").reason for _ in range(5)})
        held = b"x" * (99 << 20)
        print(*{0 < jobctl.run(["true"]).peak_memory_bytes < 4 << 20 for _ in range(5)})
    """
    assert script(code).split() == ["oom", "True"]


def test_a_peak_from_before_the_limit_or_the_joining_kills_nothing(job):
    command = hog(99, "del held; print(flush=True); input()")
    with job.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with jobctl.Job(memory="50Mi") as other:
            other.assign(process)
            assert other.query_memory().required_bytes < 50 * MI
            process.communicate(b"\n")
            assert (process.returncode, other.oom_events) == (0, 0)


def test_a_process_that_is_assigned_leaves_its_job_unless_it_would_shed_a_limit(job, outsider):
    process = outsider()
    with jobctl.Job() as first:
        first.assign(process)
        job.assign(process)
        assert (first.pids(), job.pids()) == ([], [process.pid])
    job.set_memory_limit("99Mi")
    with jobctl.Job() as third, pytest.raises(PermissionError, match="nesting conflict"):
        third.assign(process)
    assert process.poll() is None


def test_a_job_is_not_empty_while_a_chain_of_forks_goes_on(job):
    chain = "f() { [ $1 -gt 0 ] || exec sleep 600; f $(($1 - 1)) & }; f 100"
    for _ in range(10):
        command = job.popen(chain, shell=True)
        assert all(job.pids() for _ in range(100))
        job.kill()
        command.wait()
        assert job.wait(0)


def test_a_job_in_the_middle_finds_a_daemon_that_was_started_far_below_it(job):
    own = "import sys, time, jobctl; job = jobctl.Job(); job.popen(sys.argv[1:]); time.sleep(600)"
    middle = """
        import subprocess, sys, jobctl
        with jobctl.Job() as job:
            command = job.popen(sys.argv[1:], stdout=subprocess.PIPE)
            print(int(command.stdout.readline()) in job.pids())
    """
    result = job.run([*python(middle), *python(own) * 2, *DAEMON], capture_output=True)
    assert result.stdout == b"True\n"


def test_limit_self_binds_the_jobs_that_are_made_under_it():
    code = f"""
        import jobctl, warnings
        warnings.simplefilter("ignore")
        with jobctl.limit_self(memory="60Mi", best_effort=True):
            print(jobctl.run({holder(99)!r}, capture_output=True, timeout=30).reason)
    """
    assert script(code) == "oom"


def test_where_one_mark_is_refused_another_is_used(outsider):
    own = "import sys, time, jobctl; job = jobctl.Job(); job.popen(sys.argv[1:]); time.sleep(600)"
    command = ["prlimit", "--locks=1024", *python(own), *DAEMON]
    owner = outsider(command, stdout=subprocess.PIPE)
    daemon = Tracked(owner.stdout.readline())
    owner.kill()
    daemon.await_end()


BURN = "import time\nwhile time.process_time() < 0.2: pass\ntime.sleep(0.25)"


@pytest.mark.parametrize(
    "line",
    [
        pytest.param('"$@"; "$@"', id="waited for"),
        pytest.param('sh -c \'"$@"; "$@"; :\' sh "$@"; :', id="waited for in turn"),
        pytest.param('("$@" &); "$@"', id="an orphan"),
        pytest.param('"$@" & exec "$@"', id="never waited for"),
    ],
)
def test_cpu_time_is_counted_once_whoever_goes_first(line):
    with jobctl.Job() as outer:
        result = jobctl.run(["sh", "-c", line, "sh", *python(BURN)], parent=outer, linger=30)
        assert 0.39 < result.cpu_seconds < 0.55
        assert outer.query_accounting().cpu_seconds == pytest.approx(result.cpu_seconds, abs=0.01)


@pytest.mark.parametrize("rights", ["mmap.PROT_READ", "mmap.PROT_READ | mmap.PROT_WRITE"])
def test_shared_memory_that_the_owner_made_is_not_the_commands(rights):
    code = f"""
        for _ in range(9): b"x" * (33 << 20)  # Page faults enough to have made it all.
        pages = mmap.mmap(int(sys.argv[1]), 0, prot={rights})
        pages[::4096], time.sleep(0.5)
    """
    with open(os.memfd_create("data"), "wb") as file:
        file.write(bytes(120 * MI))
        command = holding(0, code, file.fileno())
        result = jobctl.run(command, memory="70Mi", pass_fds=[file.fileno()])
    assert (result.reason, result.returncode) == ("exited", 0)


def test_the_owners_shared_memory_does_not_excuse_the_commands():
    command = holding(0, f"{PASSES['it is shared memory']}; time.sleep(600)")
    with mmap.mmap(-1, 120 * MI) as pages:
        pages[::4096] = bytes(120 << 8)
        assert jobctl.run(command, memory="70Mi", timeout=30).reason == "oom"


def test_a_process_that_does_not_fit_is_refused_and_costs_no_member(outsider):
    large = outsider(holder(99), stdout=subprocess.PIPE)
    large.stdout.readline()
    with jobctl.Job(memory="50Mi") as job:
        member = job.popen(["sleep", "600"])
        with pytest.raises(OSError) as caught:
            job.assign(large)
        assert (caught.value.errno, job.pids(), large.poll()) == (errno.EBUSY, [member.pid], None)
    member.wait()


def test_the_peak_of_a_brief_child_is_known_from_the_command_that_waited_for_it():
    code = """
        import jobctl
        line = "sleep 0.5; dd if=/dev/zero of=/dev/null bs=60M count=1 status=none; sleep 0.3"
        print(jobctl.run(line, shell=True).peak_memory_bytes >> 20)
    """
    assert 55 <= int(script(code)) <= 66
