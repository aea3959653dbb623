"""A signal handler that raises, at each step of jobctl that an operation passes through."""

import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback

import pytest

import jobctl
from tests.lane import SLOW, has, needs
from tests.workloads import (
    PARENT,
    SLEEP,
    Tracked,
    child_pids,
    is_running,
    open_handles,
    script,
    until,
)

pytestmark = needs("jobs")

# Python drops an exception that is raised in one.
FINALIZERS = ("__del__", "Close", "_internal_poll", "_handle_exitstatus")
# Ours, and those whose locks we lean on.
SOURCES = (
    os.path.dirname(jobctl.__file__),
    # A fork is left to Popen, which loses its own pipe if it is interrupted just after making it.
    *[subprocess.__file__] * (has("linux") or has("windows")),
    threading.__file__,
    queue.__file__,
)


SIGNALS = (signal.SIGINT, signal.SIGTERM)  # Both are given a handler that raises.


def interrupted(action, at):
    """Whether `action` lasted until its `at`th step, where two signals come.

    The steps are where CPython runs signal handlers: entering Python, and returning from C.
    """
    steps, calls, pid = itertools.count(1), itertools.count(), os.getpid()

    def counts(frame):
        names = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
        return os.getpid() == pid and names.isdisjoint(FINALIZERS)

    def first(frame, event, argument):
        is_step = event in ("call", "c_return") and frame.f_code.co_filename.startswith(SOURCES)
        if is_step and counts(frame) and next(steps) == at:
            sys.settrace(second)  # A hook that raises is removed, so this needs the other one.
            signal.raise_signal(SIGNALS[at % 2])

    def second(frame, event, argument):
        if counts(frame) and next(calls) == at % 5:
            signal.raise_signal(SIGNALS[at // 2 % 2])

    try:
        sys.setprofile(first)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        sys.setprofile(None)
    assert next(steps) <= at, "the interrupt was lost"
    return False


def moments():
    """Each of the first steps, and then ever fewer. A slow lane takes a sample."""
    at = 1
    while True:
        yield at
        at += 1 + at * (SLOW + 1) // 100


@pytest.fixture(autouse=True)
def the_handlers_are_left_alone():
    previous = [signal.signal(number, signal.default_int_handler) for number in SIGNALS]
    yield
    assert set(map(signal.signal, SIGNALS, previous)) == {signal.default_int_handler}


@pytest.fixture
def nothing_is_left():
    jobctl.run(SLEEP, timeout=0, capture_output=True)
    children, handles = child_pids(), open_handles()
    yield
    until(lambda: open_handles() <= handles)
    assert [pid for pid in child_pids() - children if is_running(pid)] == []


def in_another_thread(action):
    """A lock that the interrupt left held would not stop the thread that holds it."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(10 * SLOW)
    assert not thread.is_alive()


def watch(job):
    with jobctl.Watcher(job) as watcher:
        watcher.get(0.001)


OPERATIONS = {
    "popen": lambda job: job.popen(SLEEP),
    "run": lambda job: job.run(SLEEP, timeout=0, capture_output=True),
    "query": lambda job: (job.query_accounting(), job.query_memory(), job.pids(), job.oom_events),
    "wait": lambda job: (job.popen(SLEEP), job.wait(0.001)),
    "watch": watch,
    "kill": lambda job: (job.popen(SLEEP), job.kill(), job.limits),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_after_a_signal_at_any_point_the_job_works_and_can_be_closed(nothing_is_left, operation):
    for at in moments():
        job = jobctl.Job()
        reached = interrupted(lambda job=job: OPERATIONS[operation](job), at)
        if operation == "run":
            assert job.pids() == [], at
            assert job.run(SLEEP, timeout=0).reason == "timeout"
        in_another_thread(job.close)
        assert job.closed
        if not reached:
            break
    assert at > 10


def test_a_signal_at_any_point_of_close_leaves_a_job_that_closes(nothing_is_left):
    for at in moments():
        job = jobctl.Job()
        member = job.popen(SLEEP)
        reached = interrupted(job.close, at)
        in_another_thread(job.close)
        assert member.wait(10 * SLOW)
        if not reached:
            break
    assert at > 10


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_signal_at_any_point_of_making_a_job_leaves_none(nothing_is_left, name):
    made = []
    for at in moments():
        if not interrupted(lambda: made.append(jobctl.Job(name=name)), at):
            break
    made.pop().close()
    assert at > 10


def test_ctrl_c_during_a_run_ends_the_tree():
    family = []

    def press(stream, chunk):
        family.append(Tracked(chunk))
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

    with pytest.raises(KeyboardInterrupt):
        jobctl.run(PARENT, on_output=press)
    assert family.pop().is_gone()


def test_a_handler_can_close_the_job_that_its_thread_is_running(job):
    signal.signal(signal.SIGTERM, lambda *_: job.close())
    try:
        result = job.run(PARENT, on_output=lambda *_: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    assert result.reason == "killed"


def test_no_call_sets_a_handler(monkeypatch):
    for name in ("signal.signal", "_signal.signal"):
        monkeypatch.setattr(name, lambda *args: pytest.fail(f"a handler was set: {args}"))
    with jobctl.Job() as job:
        for operation in ("run", "query", "wait", "watch", "kill"):
            OPERATIONS[operation](job)
        assert job.pids() == []
    monkeypatch.undo()


@needs("linux")
def test_what_c_has_set_survives_and_jobctls_threads_take_no_signal():
    code = """
        import ctypes, faulthandler, os, signal, time, jobctl
        def mask(thread):
            lines = open(f"/proc/self/task/{thread}/status")
            return next(int(line.split()[1], 16) for line in lines if line.startswith("SigBlk"))
        def state():
            action = ctypes.create_string_buffer(256)
            ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
            return action[:16], action[136:140], mask(os.getpid())
        def look(*_):
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            masks.extend(map(mask, others))
        faulthandler.register(signal.SIGINT)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        before, masks = state(), []
        with jobctl.Job() as job:
            job.popen(["true"]).wait()
            job.run(["sh", "-c", "sleep 0.2; echo"], on_output=look)
        assert state() == before
        wanted = sum(1 << number - 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM))
        print([found & wanted == wanted for found in masks])
    """
    assert script(code) == "[True, True]"
