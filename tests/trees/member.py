"""Grows the tree that a plan describes. All its members hold their memory at one time.

python member.py PLAN SECONDS, and for a part of a tree, python member.py PLAN READY GO
"""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import threading
import time

MI, PAGE = 1 << 20, mmap.PAGESIZE
libc = ctypes.CDLL(None)
private, shared = [], []


def grow(plan):
    if "rewrites" in plan["traits"]:
        for block in private:
            block[::PAGE] = bytes(len(block) // PAGE)
    if "other user" in plan["traits"]:
        os.setuid(65534)
    if "undumpable" in plan["traits"]:
        libc.prctl(4, 0, 0, 0, 0)
    for block in shared:
        block[::PAGE]  # Reading a page maps it.
    private.append(bytearray(b"x") * (plan["private"] * MI))
    if plan["shared"]:
        shared.append(block := mmap.mmap(-1, plan["shared"] * MI))
        block[::PAGE] = bytes(len(block) // PAGE)
    for child in plan["children"]:
        start(child)
    for _ in range(5 * ("vforks" in plan["traits"])):
        subprocess.run(["/bin/true"])
    os.write(ready, b".")


def start(plan):
    command = [sys.executable, "-S", __file__, json.dumps(plan), str(ready), str(go)]
    if plan["how"] == "thread":
        (thread := threading.Thread(target=grow, args=[plan])).start()
        thread.join()
    elif plan["how"] == "exec":
        subprocess.Popen(command, pass_fds=[ready, go])
    elif plan["how"] == "jobctl":
        import jobctl

        daemon = ["sh", "-c", '(setsid "$@" &)', "sh", *command]
        jobs.append(jobctl.Job())
        jobs[-1].popen(daemon, pass_fds=[ready, go])
    elif not os.fork():
        if holding:
            os.close(holding.pop())
        for _ in range(plan["hops"] * (plan["how"] == "daemon")):
            os.setsid()
            if os.fork():
                os._exit(0)
        live(plan)


def live(plan):
    def wait():
        os.read(go, 1)
        time.sleep(600 * ("stays" in plan["traits"]))
        os._exit(0)

    grow(plan)
    if "main thread leaves" in plan["traits"]:
        threading.Thread(target=wait).start()
        libc.syscall({"x86_64": 60, "aarch64": 93}.get(os.uname().machine, 1), 0)  # exit
    wait()


def count(plan):
    return 1 + sum(map(count, plan["children"]))


if __name__ == "__main__":
    whole, jobs, holding = json.loads(sys.argv[1]), [], []
    if sys.argv[3:]:
        ready, go = map(int, sys.argv[2:])
        live(whole)
    (arrivals, ready), (go, *holding) = os.pipe(), os.pipe()
    grow(whole)
    for _ in range(count(whole)):
        os.read(arrivals, 1)
    time.sleep(float(sys.argv[2]))
    os._exit(0)
