"""The stand-in is strict where tests rely on it to be. pywin32 is the caller, not jobctl."""

import ctypes
import struct
import subprocess
import sys

import pytest

from tests.lane import has

if not has("standin"):
    pytest.skip("needs standin", allow_module_level=True)

import win32file
import win32job

KILL_ON_JOB_CLOSE, JOB_MEMORY = 0x2000, 0x200
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def write(job, info_class, data):
    """The error, or 0."""
    handle = ctypes.c_void_p(int(job))
    ok = kernel32.SetInformationJobObject(handle, info_class, data, len(data))
    return 0 if ok else ctypes.get_last_error()


def limit_memory(job, limit):
    info = win32job.QueryInformationJobObject(job, 9)
    info["BasicLimitInformation"]["LimitFlags"] = JOB_MEMORY | KILL_ON_JOB_CLOSE
    win32job.SetInformationJobObject(job, 9, info | {"JobMemoryLimit": limit})


def python(code, **options):
    args = [sys.executable, "-c", f"import sys, win32job as j; {code}"]
    return subprocess.Popen(args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    ("flags", "rate", "error"),
    [(5, 2500, 0), (3, 9, 0), (5, 0, 87), (5, 10001, 87), (3, 10, 87), (7, 5, 87), (0, 0, 87)],
)
def test_illegal_rates_are_refused(standin, flags, rate, error):
    job = win32job.CreateJobObject(None, "")
    assert write(job, 15, struct.pack("II", flags, rate)) == error
    assert [(w.flags, *w.values.values(), w.error) for w in standin.job().writes()] == [
        (flags, rate, error)
    ]


@pytest.mark.parametrize(("info_class", "size"), [(9, 143), (12, 56), (15, 4)])
def test_a_wrong_size_is_refused(info_class, size):
    assert write(win32job.CreateJobObject(None, ""), info_class, bytes(size)) == 24


def test_a_reused_handle_value_inherits_nothing():
    first = win32job.CreateJobObject(None, "")
    limit_memory(first, 20 << 20)
    value = int(first)
    first.Close()
    second = win32job.CreateJobObject(None, "")
    assert int(second) == value
    assert win32job.QueryInformationJobObject(second, 9)["JobMemoryLimit"] == 0


def test_a_member_sees_its_job_by_name_and_as_null_and_dies_with_it():
    job = win32job.CreateJobObject(None, "standin-shared")
    limit_memory(job, 20_000_000)
    code = (
        "input(); jobs = j.OpenJobObject(4, False, 'standin-shared'), None;"
        "print([j.QueryInformationJobObject(job, 9)['JobMemoryLimit'] for job in jobs], end='');"
        "del jobs; print(flush=True); input()"
    )
    with python(code, text=True, bufsize=1) as child:
        win32job.AssignProcessToJobObject(job, int(child._handle))
        child.stdin.write("\n")
        assert child.stdout.readline() == "[19996672, 19996672]\n"
        job.Close()
        child.wait(30)


def test_dropped_messages_never_arrive(standin):
    job = win32job.CreateJobObject(None, "")
    port = win32file.CreateIoCompletionPort(-1, None, 0, 1)
    assert write(job, standin.PORT, struct.pack("PP", 77, int(port))) == 0
    standin.drop(standin.ACTIVE_PROCESS_ZERO)
    standin.job().post(standin.ACTIVE_PROCESS_ZERO)
    standin.job().post(standin.JOB_MEMORY_LIMIT)
    assert win32file.GetQueuedCompletionStatus(port, 0)[1:3] == (standin.JOB_MEMORY_LIMIT, 77)


def test_a_fault_hits_the_nth_call_once(standin):
    job = win32job.CreateJobObject(None, "")
    standin.fail(None, 1450, after=1)
    assert [write(job, 15, struct.pack("II", 5, 1)) for _ in range(3)] == [0, 1450, 0]
    assert standin.failed_call() == "SetInformationJobObject"


def test_a_native_call_fails_with_the_given_error(standin):
    ntdll = ctypes.WinDLL("ntdll")
    standin.fail("NtResumeProcess", 1450)
    assert ntdll.RtlNtStatusToDosError(ntdll.NtResumeProcess(None)) == 1450


def test_a_leaked_handle_is_counted(standin):
    before = standin.handle_count()
    job = win32job.CreateJobObject(None, "")
    assert standin.handle_count() == before + 1
    job.Close()
    assert standin.handle_count() == before
