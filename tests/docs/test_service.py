"""The service of docs/guide-schedulers.md."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from urllib.request import urlopen

import pytest

import jobctl
from tests.cli.test_systemd import UNITS, systemctl, unit  # noqa: F401
from tests.docs.pages import code
from tests.lane import SLOW, has, needs
from tests.workloads import KILLED, MI, PATIENCE, PYTHON, Tracked, either, until


def gated(gate, shell, then):
    """It says hello, and goes on once the file is there."""
    return either(
        f"echo hello; until [ -e '{gate}' ]; do sleep 0.1; done; {shell}",
        "import os, sys, time; print('hello', flush=True)\n"
        f"while not os.path.exists({str(gate)!r}): time.sleep(0.1)\n{then}",
    )


@pytest.fixture
def service(tmp_path):
    """Its program, folder and port."""
    (program := tmp_path / "scheduler.py").write_text(code("guide-schedulers.md"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    yield str(program), str(tmp_path), str(port)
    for folder in tmp_path.glob("runs/*"):
        with contextlib.suppress(FileNotFoundError):
            jobctl.DetachedRun(folder).kill()


def check_that_it_recovers(root, port, start, on_oom=lambda name: None):
    """``start`` starts the service, and returns its pid."""
    down, back, prefix = root / "down", root / "back", os.urandom(4).hex()
    limit = {"memory": "64Mi"} if has("limits") else {}
    hog = gated(down, "dd if=/dev/zero of=/dev/null bs=200M count=1", "b'x' * (200 << 20); input()")
    if has("standin"):
        hog = gated(root / "never", "", "")
    tasks = {
        "1-ends": {
            "args": gated(down, "echo oops >&2; exit 3", "sys.stderr.write('oops'); sys.exit(3)")
        },
        "2-survives": {"args": gated(back, "", ""), **limit},
        "3-oom": {"args": hog if limit else gated(down, "", ""), **limit},
        "4-times-out": {"args": gated(root / "never", "", ""), "timeout": 2 + SLOW},
        "5-waits": {"args": gated(down, "", "")},
        "6-missing": {"args": ["no-such-program"]},
    }
    (root / "queue").mkdir()
    for name, task in tasks.items():
        (root / "queue" / f"{prefix}{name}.json").write_text(json.dumps(task))
    runs = {name: root / "runs" / f"{prefix}{name}" for name in tasks}
    first_four = list(runs.values())[:4]

    service = Tracked(start())
    until(lambda: all((run / "stdout").exists() for run in first_four), 4 * PATIENCE)
    os.kill(service.pid, 9)
    service.await_end()
    down.touch()
    until(lambda: (runs["3-oom"] / "stdout").read_text())
    on_oom(f"task-{prefix}3-oom")
    for name in "1-ends", "3-oom", "4-times-out":
        until((runs[name] / "result.json").exists)
    assert not runs["5-waits"].exists() and not os.listdir(root / "done")

    start()
    until(lambda: len(os.listdir(root / "queue")) == 1, 4 * PATIENCE)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        assert f'container_processes{{name="task-{prefix}2-survives"}}' in response.read().decode()
    back.touch()
    until(lambda: not os.listdir(root / "queue"))

    done = {
        name: json.loads((root / "done" / f"{prefix}{name}.json").read_text()) for name in tasks
    }
    assert list(done.pop("6-missing")) == ["error"]
    assert {name: (each["reason"], each["returncode"]) for name, each in done.items()} == {
        "1-ends": ("exited", 3),
        "2-survives": ("exited", 0),
        "3-oom": ("oom", done["3-oom"]["returncode"] or "a failure") if limit else ("exited", 0),
        "4-times-out": ("timeout", KILLED),
        "5-waits": ("exited", 0),
    }
    assert [(runs[name] / "stdout").read_text() for name in done] == ["hello\n"] * 5
    assert (runs["1-ends"] / "stderr").read_text().strip() == "oops"
    assert done["2-survives"]["wall_seconds"] > done["4-times-out"]["wall_seconds"] >= 2 + SLOW
    if has("enforcement"):
        assert all(each["cpu_seconds"] > 0 for each in done.values())
        assert has("windows") or 32 * MI < done["3-oom"]["peak_memory_bytes"] < 80 * MI


def check_as_a_child(service, root, outsider, **options):
    def start():
        return outsider([PYTHON, *service], stderr=subprocess.DEVNULL).pid

    check_that_it_recovers(root, service[2], start, **options)


@needs("kernel", "not wine", "not systemd")
def test_every_result_is_recovered_after_a_kill(service, tmp_path, outsider):
    check_as_a_child(service, tmp_path, outsider)


@needs("wine")
def test_every_result_is_recovered_on_wine(service, tmp_path, outsider, request):
    def report_the_limit(name):
        if has("standin"):
            standin.job(name).post(standin.JOB_MEMORY_LIMIT)

    standin = has("standin") and request.getfixturevalue("standin")
    check_as_a_child(service, tmp_path, outsider, on_oom=report_the_limit)


@needs("systemd")
def test_every_result_is_recovered_under_the_guides_unit(service, tmp_path, unit):  # noqa: F811
    text = code("guide-schedulers.md", "ini").replace("/usr/bin/python3", f"{sys.executable} -S")
    text = text.replace("/opt/scheduler.py /var/lib/tasks 9180", " ".join(service))
    # It stays down until the test restarts it.
    more = f"Environment=PYTHONPATH={os.environ['PYTHONPATH']}\nRestartSec=1h\n"
    (UNITS / unit).write_text(text + more)

    def start():
        systemctl("restart", unit)
        return systemctl("show", "-P", "MainPID", unit)

    check_that_it_recovers(tmp_path, service[2], start)
    done = [json.loads(file.read_text()) for file in tmp_path.glob("done/*")]
    assert not any(each.get("unenforced") for each in done)
