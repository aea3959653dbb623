"""Functions as tasks."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc

import pytest

from jobctl import CallResult, LimitExceededError
from jobctl.scheduler import Isolator, Scheduler, Task
from tests.core import functions
from tests.lane import LACKING, needs
from tests.scheduler.gates import PATIENCE, until

pytestmark = needs("jobs")


def test_a_task_gives_the_functions_value_or_its_exception():
    with Scheduler() as node:
        good, bad = node.call(functions.divide, 6, 3), node.call(functions.divide, 1, 0)
        checked = node.call(functions.divide, 1, 0, check=True)
    assert isinstance(good, Task) and isinstance(good.result(), CallResult)
    assert (good.result().value, good.result().unenforced) == (2, LACKING)
    assert bad.result().reason == "exited"
    assert isinstance(bad.result().exception, ZeroDivisionError)
    assert isinstance(checked.exception(), ZeroDivisionError)


def test_mistakes_are_named():
    with Scheduler() as node:
        with pytest.raises(TypeError, match=r"use submit\(\)"):
            node.call(["true"])
        with pytest.raises(TypeError, match=r"call\(\) got .* 'memory'. Write resources="):
            node.call(print, memory="1Gi")
        with pytest.raises(TypeError, match="'shell'"):
            node.call(print, shell=True)
        with pytest.raises(pickle.PicklingError, match="argument 2, a lock"):
            node.call(print, 1, threading.Lock())


def test_a_task_gets_its_arguments_as_they_were_when_it_was_submitted():
    settings, tasks = {}, []
    with Scheduler(capacity={"cpu": 1}) as node:
        for rate in range(3):
            settings["rate"] = rate
            tasks.append(node.call(dict, settings, resources={"requests": {"cpu": 1}}))
    assert [task.result().value["rate"] for task in tasks] == [0, 1, 2]


@needs("primary", "not guest")
def test_waiting_tasks_share_one_copy_of_a_large_array():
    import numpy

    data = numpy.asfortranarray(numpy.arange(2**20).reshape(512, -1))  # 8Mi.
    whole = {"requests": {"cpu": 1}}
    with Scheduler(capacity={"cpu": 1}) as node:
        first = node.submit([sys.executable, "-c", "import time; time.sleep(600)"], resources=whole)
        tracemalloc.start()
        tasks = [node.call(numpy.take, data, place, resources=whole) for place in range(10)]
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        for task in (*tasks[:-1], first):
            task.kill()
    assert data.nbytes < held < 2 * data.nbytes
    assert tasks[-1].result().value == 9


@needs("enforcement")
def test_running_out_of_memory_is_blamed_on_the_tasks_own_limit():
    with Scheduler() as node:
        task = node.call(functions.overeat, resources={"limits": {"memory": "100Mi"}})
    result = task.result()
    assert result.reason == "oom" and result.oom_events >= 1
    with pytest.raises(LimitExceededError, match="the job's memory limit of 100Mi"):
        result.check_returncode()


@needs("limits")
def test_the_function_gets_the_isolators_variables_and_threads_for_its_cap(monkeypatch):
    class Seat(Isolator):
        def isolate(self, job, resources):
            return contextlib.nullcontext({"SEAT": "7"})

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    block = {"limits": {"cpu": 1}, "requests": {"ephemeral-storage": 1}}
    code = "[__import__('os').getenv(name) for name in ('SEAT', 'OMP_NUM_THREADS')]"
    with Scheduler(isolation=["cpu", Seat()]) as node:
        task = node.call(eval, code, resources=block, best_effort=True)
    assert task.result().value == ["7", "1"]
    assert "requests.ephemeral-storage" in task.result().unenforced


@needs("linux")
def test_the_function_has_the_tasks_placement():
    processor = max(os.sched_getaffinity(0))
    code = "import os; print(*os.sched_getaffinity(0), os.nice(0), os.sched_getscheduler(0))"
    placed = {"affinity": [processor], "priority": "low", "capture_output": True}
    with Scheduler() as node:
        called = node.call(exec, code, **placed)
        submitted = node.submit([sys.executable, "-c", code], **placed)
    assert called.result().stdout == submitted.result().stdout


@pytest.mark.parametrize("has_started", [False, True])
def test_a_killed_call_has_no_value(has_started):
    spoke = threading.Event()
    with Scheduler() as node:
        task = node.call(functions.announce_and_sleep, on_output=lambda *_: spoke.set())
        assert spoke.wait(PATIENCE) if has_started else until(lambda: task.job)
        task.kill()
    assert task.result().reason == "killed"
    assert isinstance(task.result().exception, subprocess.CalledProcessError)


TIDY = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("tidied")))
print("ready")
time.sleep(600)
"""


@needs("linux")
@pytest.mark.parametrize("reason", ["killed", "timeout"])
def test_the_function_gets_its_grace(reason):
    heard = bytearray()
    with Scheduler() as node:
        task = node.call(
            exec,
            TIDY,
            {},
            grace=600,
            timeout=1 if reason == "timeout" else None,
            on_output=lambda _, chunk: heard.extend(chunk),
        )
        if reason == "killed":
            until(lambda: b"ready\n" in heard)
            task.kill()
    assert task.result().reason == reason
    assert heard in (b"ready\ntidied\n", b"")  # On a busy machine, the timeout may come first.
