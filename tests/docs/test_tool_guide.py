"""The tool author's recipes, in the cases that they are for."""

import re
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.docs.pages import ROOT, blocks
from tests.lane import needs
from tests.workloads import SLEEP, until

GRADER, FIXTURE = blocks("guide-tools.md")[:2]


@needs("enforcement", "linux")
@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("raise KeyError('the end')", "KeyError: 'the end'\n\n[exit code 1]"),
        ("import os; os.write(1, b'\\xff')", "\ufffd"),
        ("import sys; print(len(sys.stdin.read()))", "0\n"),
        ("import os; os.system(\"trap 'kill 0' EXIT\")", "[killed]"),
        ("while True: print('y' * 99_999)", "[wrote too much]"),
        ("print('so far'); b'x' * 2**30", "so far\n\n[needs more memory]"),
    ],
)
def test_the_grader_survives_and_says_what_happened(source, ending):
    check = f"assert grade({source!r}).endswith({ending!r}); print(sys.stdin.read())"
    program = [sys.executable, "-c", GRADER.partition("if __name__")[0] + check]
    options = {"capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(program, input="mine", **options)
    assert done.stdout == "mine\n", done.stderr


SUITE = f"""
import multiprocessing, subprocess, sys, pytest

@pytest.fixture(scope="module")
def server():
    code = "import subprocess; input(); c = subprocess.Popen({SLEEP!r}); print(flush=True); input(); c.kill()"
    process = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
    yield process
    process.communicate(b"\\n")

def test_child():
    open("child", "w").write(str(subprocess.Popen({SLEEP!r}).pid))

def test_tidy():
    subprocess.run([sys.executable, "-c", ""])

def test_daemon():
    subprocess.run(["sh", "-c", "setsid sleep 601 & echo $! >daemon"])

def test_server(server):
    server.stdin.write(b"\\n"), server.stdin.flush(), server.stdout.readline()

def test_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(abs, [1])
"""  # noqa: E501


@needs("listing", "linux")
def test_the_fixture_blames_just_the_tests_that_leak_and_names_and_ends_what_they_left(tmp_path):
    (tmp_path / "conftest.py").write_text(FIXTURE)
    (tmp_path / "test_planted.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"^ERROR \S+::(\w+)", said, re.M) == ["test_child", "test_daemon"], said
    assert set(re.findall(r"leaked: \['(.*?)'\]", said)) == {"sleep 600", "sleep 601"}
    for name in "child", "daemon":
        until(lambda name=name: not psutil.pid_exists(int((tmp_path / name).read_text())))


@needs("jobs")
def test_a_vendored_copy_works_with_no_other_on_the_path(tmp_path):
    shutil.copytree(ROOT / "jobctl", tmp_path / "mytool/_vendor/jobctl")
    program = """if 1:
        import os, pickle, sys
        from mytool._vendor import jobctl
        from mytool._vendor.jobctl import monitor, scheduler
        with monitor.record(), jobctl.WorkerPool(1) as pool:
            result = jobctl.run([sys.executable, "-c", ""], timeout=60)
            values = jobctl.call(abs, -1).value, pool.submit(abs, -2).result()
        print(pickle.loads(pickle.dumps(result)).reason, *values, "jobctl" in sys.modules)
    """
    done = subprocess.run(
        [sys.executable, "-ES", "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("exited 1 2 False\n", "")
