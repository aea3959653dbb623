"""What one accounting query costs, against pywin32 and against C."""

import ctypes
import os
import subprocess
import sys
import sysconfig
import tempfile

import jobctl
from benchmarks.timing import best_times, c_loop, row, statement

PREAD_LOOP = """
#include <unistd.h>
void loop(const int *fds, int files, int count) {
    char buffer[256];
    while (count--)
        for (int i = 0; i < files; i++) pread(fds[i], buffer, sizeof buffer, 0);
}
"""
QUERY = "job.query_accounting(into=sample)"
# Both sides end with the same answer in the same units.
AGAINST_PYWIN32 = [
    (
        "A query and `cpu_seconds`",
        f"{QUERY}.cpu_seconds",
        "i = query(handle, 1); (i['TotalUserTime'] + i['TotalKernelTime']) / 1e7",
    ),
    (
        "A query and three fields in seconds",
        f"{QUERY}; sample.user_seconds, sample.system_seconds, sample.active_processes",
        "i = query(handle, 1); i['TotalUserTime'] / 1e7, i['TotalKernelTime'] / 1e7,"
        " i['ActiveProcesses']",
    ),
    (
        "A query and three integer fields",
        f"{QUERY}; sample.user_ns, sample.system_ns, sample.active_processes",
        "i = query(handle, 1); i['TotalUserTime'] * 100, i['TotalKernelTime'] * 100,"
        " i['ActiveProcesses']",
    ),
    ("The bare query", QUERY, "query(handle, 1)"),
]


def on_linux(job: jobctl.Job) -> None:
    with tempfile.TemporaryDirectory() as folder:
        compile_c = ["gcc", "-O2", "-shared", "-w", "-xc", "-", f"-o{folder}/loop.so"]
        subprocess.run(compile_c, input=PREAD_LOOP, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/loop.so")
    numbers = [each.number for each in job._counters.descriptors]  # The files that jobctl reads.
    fds = (ctypes.c_int * len(numbers))(*numbers)
    job.popen(["sleep", "600"])
    names = {"job": job, "sample": jobctl.Accounting(), "both": jobctl.Accounting(memory=True)}
    bare, floor, read, both, whole = best_times(
        statement(QUERY, **names),
        c_loop(lambda count: library.loop(fds, len(fds), count)),
        statement(f"{QUERY}.cpu_seconds", **names),
        statement("job.query_accounting(into=both).charged_bytes", **names),
        statement("job.query_memory().charged_bytes", **names),
    )
    row("The bare query", "the same `pread`s from C", bare, floor)
    row("A query and `cpu_seconds`", "the bare query", read, bare)
    row("A query with memory, and `charged_bytes`", "the bare query", both, bare)
    row("A query with memory, and `charged_bytes`", "`query_memory`", both, whole)


def on_windows(job: jobctl.Job) -> None:
    """Both call the same export, which the stand-in makes answer at once with real values."""
    os.add_dll_directory(os.path.join(sysconfig.get_path("purelib"), "pywin32_system32"))
    for folder in "win32", "win32/lib":
        sys.path.append(os.path.join(sysconfig.get_path("purelib"), folder))
    import win32job

    from tests.bed import standin

    handle = win32job.CreateJobObject(None, "")
    standin.instant()
    names = {"job": job, "sample": jobctl.Accounting(), "handle": handle}
    names["query"] = win32job.QueryInformationJobObject
    assert job.query_accounting().user_ns == 5_001_234_567_800
    for work, ours, theirs in AGAINST_PYWIN32:
        times = best_times(statement(ours, **names), statement(theirs, **names), rounds=100)
        row(work, "pywin32", *times)
    standin.instant(False)


if __name__ == "__main__":
    with jobctl.Job() as job:
        (on_windows if sys.platform == "win32" else on_linux)(job)
