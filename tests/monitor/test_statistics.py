import contextlib
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from jobctl import Job, monitor
from tests.lane import has, needs
from tests.workloads import MI, SLEEP, SPIN, python, until

pytestmark = needs("jobs")

KNOWN_MEMORY = """
    import mmap, os

    def pause():
        os.write(1, b"\\n")
        os.read(0, 1)

    def anonymous(mebibytes):
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        pages = mmap.mmap(-1, mebibytes << 20, flags=flags)
        pages[::4096] = b"x" * (mebibytes << 8)
        return pages

    def cached(mebibytes):
        file = os.open("/mnt", os.O_TMPFILE | os.O_RDWR)
        for _ in range(mebibytes * 16):
            os.write(file, bytes(1 << 16))
        return file

    pause()
    swapped = anonymous(12)
    pause()
    resident, unmapped = anonymous(32), cached(24)
    mapped = mmap.mmap(cached(16), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    pause()
"""


@needs("guest")
def test_each_mem_name_has_its_meaning_for_memory_held_in_a_child_group():
    name = f"test-{uuid.uuid4().hex}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with Job(name=name) as job, job.popen(python(KNOWN_MEMORY), **pipes) as process:

        def go_on():
            process.stdin.write(b"\n")
            assert process.stdout.readline() == b"\n"

        def swap_out(at_least):
            with contextlib.suppress(BlockingIOError):  # It freed less than we asked.
                (group / ("memory.force_empty" if has("v1") else "memory.reclaim")).write_text("1G")
            return monitor.statistics(job)["mem_swap_bytes"] >= at_least

        def growth():
            now = monitor.statistics(job)
            return {key: (now[key] - before[key]) / MI for key in now if key.startswith("mem_")}

        process.stdout.readline()
        [group] = Path("/sys/fs/cgroup", "memory" * has("v1")).glob(f"**/jobctl-{name}")
        (group / "child").mkdir()
        (group / "child/cgroup.procs").write_text(str(process.pid))
        until(lambda: swap_out(MI))  # The interpreter's own, which is not to be counted.
        before = monitor.statistics(job)
        go_on()
        until(lambda: swap_out(before["mem_swap_bytes"] + 11 * MI))
        go_on()

        grown = growth()
        total = grown.pop("mem_total_bytes")
        assert 32 + 24 + 16 - 1 < total < 32 + 24 + 16 + 8  # The kernel's own is in it too.
        expected = {
            "mem_rss_bytes": 32,
            "mem_cache_bytes": 24 + 16,
            "mem_mapped_file_bytes": 16,
            "mem_swap_bytes": 12,
            "mem_total_memsw_bytes": total + 12,
        }
        assert grown == pytest.approx(expected, abs=2)
        assert monitor.statistics(job)["processes"] == 1


@needs("guest")
def test_the_soft_limit_is_the_request_where_the_kernel_keeps_it():
    with Job(resources={"requests": {"memory": "48Mi"}, "limits": {"memory": "64Mi"}}) as job:
        figures = monitor.statistics(job)
        is_kept = has("v2") or "requests.memory" not in job.unenforced
    assert figures["mem_limit_bytes"] == 64 * MI
    assert figures.get("mem_soft_limit_bytes") == (48 * MI if is_kept else None)


def test_a_job_without_limits_reports_none():
    with Job() as job:
        earliest, figures, latest = time.time(), monitor.statistics(job), time.time()
    assert earliest <= figures["timestamp"] <= latest
    assert figures["processes"] == figures["cpus_user_time_secs"] == 0
    assert not figures.keys() & {"cpus_limit", "mem_limit_bytes", "mem_soft_limit_bytes"}


@needs("limits")
def test_limits_are_in_cores_and_bytes():
    with Job(cpu="500m", memory="64Mi") as job:
        figures = monitor.statistics(job)
    assert figures["cpus_limit"] == pytest.approx(0.5, rel=0.02)
    assert figures["mem_limit_bytes"] == 64 * MI
    for name, figure in figures.items():
        is_float = name.endswith("_secs") or name in ("timestamp", "cpus_limit")
        assert type(figure) is (float if is_float else int), name


@needs("linux", "enforcement")
def test_cpu_times_and_throttling():
    with Job(cpu="100m") as job:
        process = job.popen(SPIN)
        until(lambda: job.query_accounting().throttled_periods >= 3)
        job.kill()
        process.wait()
        figures, accounting = monitor.statistics(job), job.query_accounting()
    assert figures["cpus_nr_periods"] >= figures["cpus_nr_throttled"] >= 3
    assert 0 < figures["cpus_throttled_time_secs"] <= accounting.throttled_seconds
    times = figures["cpus_user_time_secs"], figures["cpus_system_time_secs"]
    assert times == pytest.approx((accounting.user_seconds, accounting.system_seconds), abs=0.011)
    assert sum(times) > 0.02


def test_on_windows_the_total_is_the_sum_of_working_sets_and_the_unknown_is_left_out(standin):
    standin.set_process_memory(private_bytes=9 * MI, working_set=5 * MI, private_working_set=3 * MI)
    with Job() as job:
        processes = [job.popen(SLEEP) for _ in range(2)]
        standin.job().report(user_seconds=1.5, kernel_seconds=0.25, commit=18 * MI)
        figures = monitor.statistics(job)
    for process in processes:
        process.wait()
    del figures["timestamp"]
    assert figures == {
        "processes": 2,
        "cpus_user_time_secs": 1.5,
        "cpus_system_time_secs": 0.25,
        "mem_total_bytes": 10 * MI,
        "mem_total_memsw_bytes": 18 * MI,
        "mem_rss_bytes": 6 * MI,
    }


def test_only_an_open_job_has_statistics():
    (job := Job()).close()
    with pytest.raises(ValueError, match="closed"):
        monitor.statistics(job)
    with pytest.raises(TypeError, match="expected a Job"):
        monitor.statistics(None)
