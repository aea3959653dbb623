"""A sample's fields are what a plain decoding of the kernel's bytes gives, however large."""

import ctypes
import os
import pickle
import struct
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jobctl
from tests.lane import has, needs

if has("linux"):
    from jobctl._kernel.cgroups import accounting, v1, v2


def numbers(count, bits):
    largest = 2**bits - 1
    return st.tuples(
        *[st.integers(0, largest) | st.sampled_from([largest, 2**53 % largest])] * count
    )


def check(sample, user_ns, system_ns, **others):
    expected = dict.fromkeys(sample.to_dict()) | others
    expected |= {"user_ns": user_ns, "user_seconds": user_ns / 1e9}
    expected |= {"system_ns": system_ns, "system_seconds": system_ns / 1e9}
    expected["cpu_seconds"] = (user_ns + system_ns) / 1e9
    for name, value in expected.items():
        if isinstance(value, float):  # Past 2**53 its last bit depends on the order of rounding.
            expected[name] = pytest.approx(value, rel=1e-15, abs=0)
    assert sample.to_dict() == expected
    assert pickle.loads(pickle.dumps(sample)).to_dict() == expected


def read_files(kind, folder, texts):
    """Run the real meter on ordinary files."""
    (folder / "cpu.stat").unlink(missing_ok=True)  # An earlier test's.
    for name, text in texts.items():
        (folder / name).write_text(text)
    group = types.SimpleNamespace(file=lambda name: f"{folder}/{name}", has=texts.__contains__)
    group.path = str(folder)
    tree = types.SimpleNamespace(home=group, groups={"cpuacct": group}, controller=lambda _: group)
    source = accounting.Counters(lambda: kind.memory_counters(tree), kind.time_units)
    source.open(kind.cpu_counters(tree))
    source.wants_memory = True
    source.repair(lambda: None)
    reader = accounting.Meter()
    reader._closed = False
    reader._connect_meter(source)
    try:
        return reader.query_accounting(jobctl.Accounting(memory=True))
    finally:
        source.close()


@needs("linux")
@given(numbers(9, 64), st.sampled_from(["", "nice_usec 5\ncore_sched.force_idle_usec 0\n"]))
def test_on_cgroup_v2(tmp_path_factory, values, newer_lines):
    user, system, periods, held, time, current, peak, swap, cached = values
    current, swap = current // 2, swap // 2  # Their sum is in 64 bits too.
    texts = {
        "cpu.stat": f"usage_usec 1\nuser_usec {user}\nsystem_usec {system}\n{newer_lines}"
        f"nr_periods {periods}\nnr_throttled {held}\nthrottled_usec {time}\nnr_bursts 0\n",
        "memory.current": f"{current}\n",
        "memory.peak": f"{peak}\n",
        "memory.swap.current": f"{swap}\n",
        "memory.stat": f"anon 1\nfile 2\nswapcached {cached}\n" + "more 0\n" * 300,
    }
    charged = current + max(swap - cached, 0)
    check(
        read_files(v2.V2Controls, tmp_path_factory.getbasetemp(), texts),
        user * 1000,
        system * 1000,
        periods=periods,
        throttled_periods=held,
        throttled_seconds=time * 1000 / 1e9,
        charged_bytes=charged,
        peak_bytes=max(peak, charged),
    )


@needs("linux")
@given(numbers(4, 64))
def test_on_cgroup_v1_with_no_cpu_controller(tmp_path_factory, values):
    total, ticks, charged, peak = values
    texts = {
        "cpuacct.stat": f"user 3\nsystem {ticks}\n",
        "cpuacct.usage": f"{total}\n",
        "memory.usage_in_bytes": f"{charged}\n",
        "memory.max_usage_in_bytes": f"{peak}\n",
    }
    system = min(ticks * 10**9 // os.sysconf("SC_CLK_TCK"), total)
    sample = read_files(v1.V1Controls, tmp_path_factory.getbasetemp(), texts)
    check(sample, total - system, system, charged_bytes=charged, peak_bytes=peak)


@needs("windows")
@given(numbers(4, 63), numbers(4, 32), numbers(2, 64))
def test_on_windows(times, counts, memory):
    from jobctl._kernel.windows import structs

    raw = struct.pack("<4q4I", *times, *counts)
    info = structs.JOBOBJECT_BASIC_ACCOUNTING_INFORMATION.from_buffer_copy(raw)
    usage = structs.JOBOBJECT_MEMORY_USAGE_INFORMATION.from_buffer_copy(struct.pack("<2Q", *memory))
    answers = [bytes(usage), raw]

    def query(handle, kind, buffer, size, _):
        return ctypes.memmove(buffer, answers[0], len(answers.pop(0)))

    with jobctl.Job() as job, mock.patch("jobctl._kernel.windows.accounting._query", query):
        sample = job.query_accounting(jobctl.Accounting(memory=True))
    peak = usage.PeakJobMemoryUsed
    check(
        sample,
        info.TotalUserTime * 100,
        info.TotalKernelTime * 100,
        active_processes=info.ActiveProcesses,
        total_processes=info.TotalProcesses,
        page_faults=info.TotalPageFaultCount,
        charged_bytes=usage.JobMemory,
        peak_bytes=peak if peak or not info.TotalProcesses else None,
    )
