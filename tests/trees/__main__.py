"""Runs random trees under a cgroup and then under the watch, and compares the two. It needs root.

python -m tests.trees COUNT [--seed FIRST] [--spinners N] [--seconds MOST]
"""

import argparse
import contextlib
import glob
import json
import random
import subprocess
import sys
import time
import warnings
from pathlib import Path
from subprocess import PIPE

import jobctl
from tests.bed.unprivileged import INIT, NAMESPACES

MI = 1 << 20
MEMBER = str(Path(__file__).with_name("member.py"))
# Root as it is in Docker: with no cgroups, and no right to look into other users' processes.
LINE = 'umount -R /sys/fs/cgroup && exec setpriv --bounding-set=-sys_resource,-sys_ptrace "$@"'
CONTAINER = ["unshare", "--mount", "sh", "-c", LINE, "sh"]
TRAITS = ("rewrites", "other user", "undumpable", "vforks", "stays", "main thread leaves")


def plan_of(chance, depth=0, how="exec", is_root=True):
    traits = [trait for trait in TRAITS if chance.random() < 0.15]
    if how == "thread" or not depth:  # These are for a whole process, and need root to come first.
        traits = [trait for trait in traits if trait in ("vforks", "undumpable")]
    is_root &= "other user" not in traits  # Another user may not be able to read Python.
    ways = ["fork", "fork", "daemon", "thread", *["exec", "exec", "jobctl"] * is_root]
    count = chance.randint(not depth, max(3 - depth, 0))
    return {
        "how": how,
        "traits": traits,
        "hops": chance.choice([1, 1, 2, 10]),
        "private": chance.choice([0, 1, 4, 12]),
        "shared": chance.choice([0, 0, 0, 6]),
        "children": [
            plan_of(chance, depth + 1, chance.choice(ways), is_root) for _ in range(count)
        ],
    }


def run(seed, seconds, mechanism, **limits):
    plan = json.dumps(plan_of(random.Random(seed)))
    with jobctl.Job(**limits) as job:
        assert job.mechanism.startswith(mechanism)
        command = [sys.executable, "-S", MEMBER, plan, str(seconds)]
        result = job.run(command, stderr=PIPE, timeout=60, linger=0)
        return result, job.query_memory().peak_bytes, survivors()


def survivors():
    found = []
    for folder in map(Path, glob.glob("/proc/[0-9]*/task/*")):  # Path.glob fails if one exits.
        with contextlib.suppress(OSError):
            if MEMBER in (folder / "cmdline").read_text():
                found.append(folder.name)
    return found


def weigh(options):
    """Under a cgroup. It is given a seed at a time, and answers with that tree's figures."""
    for line in sys.stdin:
        result, peak, _ = run(int(line), 0.05, "cgroup")
        result.check_returncode()
        print(result.peak_memory_bytes, peak, flush=True)


def watch(options):
    warnings.simplefilter("ignore", jobctl.UnenforcedLimitWarning)
    began, trees, faults = time.monotonic(), 0, 0
    with jobctl.Job() as neighbours:
        bystanders = [subprocess.Popen(["sleep", "9999"]), neighbours.popen(["sleep", "9999"])]
        for seed in range(options.seed, options.seed + options.count):
            print(seed, flush=True)
            held, peak = map(int, input().split())
            for limit, seconds, reason in (peak / 0.9, 0.15, "exited"), (held / 2, 1, "oom"):
                newcomer = subprocess.Popen(["sh", "-c", "sleep 0.03; sleep 0.03 && sleep 0.03"])
                result, _, left = run(seed, seconds, "posix", memory=int(limit), best_effort=True)
                harmed = newcomer.wait() or any(each.poll() is not None for each in bystanders)
                has_failed = result.reason == "exited" and result.returncode
                if result.reason != reason or has_failed or left or harmed:
                    faults += 1
                    print(
                        f"seed {seed}: {result.reason} at {result.peak_memory_bytes / MI:.1f}Mi "
                        f"under {limit / MI:.1f}Mi, survivors {left}, bystanders harmed: {harmed}",
                        file=sys.stderr,
                    )
            trees += 1
            if time.monotonic() - began > options.seconds:
                break
    bystanders[0].kill()
    print(f"{trees} trees, {faults} faults", file=sys.stderr)
    return bool(faults)


def compare(options):
    again = [sys.executable, "-m", "tests.trees", *sys.argv[1:], "--part"]
    for _ in range(options.spinners):  # They end with the namespace, as all else does.
        subprocess.Popen(["sh", "-c", "while :; do :; done"])
    with subprocess.Popen([*again, "weigh"], stdin=PIPE, stdout=PIPE) as weigher:
        pipes = {"stdin": weigher.stdout, "stdout": weigher.stdin}
        return subprocess.call([*CONTAINER, *again, "watch"], **pipes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spinners", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.part:  # The watch kills what it finds, so a mistake should meet only these.
        inside = [sys.executable, "-m", "tests.trees", *sys.argv[1:], "--part", "compare"]
        sys.exit(subprocess.call([*NAMESPACES, *INIT, *inside]))
    sys.exit({"compare": compare, "weigh": weigh, "watch": watch}[options.part](options))
