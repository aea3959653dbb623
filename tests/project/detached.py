"""What a detached job leaves with the kernel: saved as JSON, and rebuilt without jobctl.

To store it, in each of the lanes guest-v1, guest-v2 and standin, with a checkout of the release:
python tests/run.py LANE --exec python -m tests.project.detached > detached-MECHANISM.json
"""

import contextlib
import ctypes
import json
import mmap
import os
import subprocess
from pathlib import Path

import jobctl
from tests.workloads import SLEEP, WINDOWS, until

OPTIONS = {"cpu": "500m", "memory": "256Mi", "max_pids": 50, "affinity": [0], "priority": "low"}
MOUNT = Path("/sys/fs/cgroup")
# In an order in which the kernel accepts them.
FILES = (
    *("cpu.max", "cpu.weight", "memory.swap.max", "memory.max", "memory.oom.group", "pids.max"),
    *("cpu.cfs_quota_us", "cpu.shares", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"),
)
CLASS_SIZES = {9: 144, 15: 8}  # The extended limits, and the CPU rate.


def directories(name):
    """By hierarchy. v2's only one is called ""."""
    is_unified = (MOUNT / "cgroup.controllers").exists()
    found = MOUNT.rglob(f"jobctl-{name}")
    return {"" if is_unified else path.relative_to(MOUNT).parts[0]: path for path in found}


def save_cgroups(name):
    return {
        hierarchy: {
            "mode": path.stat().st_mode & 0o7777,
            "attributes": {key: os.getxattr(path, key).decode() for key in os.listxattr(path)},
            "files": {file: (path / file).read_text() for file in FILES if (path / file).exists()},
        }
        for hierarchy, path in directories(name).items()
    }


@contextlib.contextmanager
def rebuilt_cgroups(saved, name, pid):
    with jobctl.Job(name=f"{name}-beside"):
        bases = {key: path.parent for key, path in directories(f"{name}-beside").items()}
    for hierarchy, group in saved.items():
        (path := bases[hierarchy] / f"jobctl-{name}").mkdir()
        path.chmod(group["mode"])
        for key, value in group["attributes"].items():
            os.setxattr(path, key, value.encode())
        for file, text in {**group["files"], "cgroup.procs": str(pid)}.items():
            (path / file).write_text(text)
    yield


def kernel32(function, *args):
    result = getattr(ctypes.WinDLL("kernel32"), function)(*args)
    assert result, function
    return result


def save_job_object(name):
    job, classes = kernel32("OpenJobObjectW", 4, False, name), {}
    for number, size in CLASS_SIZES.items():
        info = ctypes.create_string_buffer(size)
        kernel32("QueryInformationJobObject", job, number, info, size, None)
        classes[number] = info.raw.hex()
    kernel32("CloseHandle", job)
    with mmap.mmap(-1, 4096, f"{name}:jobctl-notes") as notes:
        return {"classes": classes, "notes": notes[:].rstrip(b"\0").hex()}


@contextlib.contextmanager
def rebuilt_job_object(saved, name, pid):
    job = kernel32("CreateJobObjectW", None, name)
    process = kernel32("OpenProcess", 0x101, False, pid)
    for number, text in saved["classes"].items():
        info = bytes.fromhex(text)
        kernel32("SetInformationJobObject", job, int(number), info, len(info))
    kernel32("AssignProcessToJobObject", job, process)
    with mmap.mmap(-1, 4096, f"{name}:jobctl-notes") as notes:
        notes.write(bytes.fromhex(saved["notes"]))
        yield
    for handle in process, job:
        kernel32("CloseHandle", handle)


rebuilt = rebuilt_job_object if WINDOWS else rebuilt_cgroups

if __name__ == "__main__":
    with jobctl.Job(name="stored", **OPTIONS) as job:
        member = job.popen(SLEEP, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        job.detach()
    print(json.dumps((save_job_object if WINDOWS else save_cgroups)("stored"), indent=1))
    member.kill()
    until(lambda: member.poll() is not None)
