"""The command line where no cgroup can be had."""

import json
import os

import pytest

from tests.cli.commands import complaint, exits_with, jobctl, python
from tests.lane import has, needs

pytestmark = needs("posix")


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.setitem(os.environ, "JOBCTL_TEST_STRICT", "1")


def test_a_timeout_needs_no_flag():
    assert jobctl("run", "--timeout", "0.1", "--", "sleep", "600").returncode == 124


def test_a_limit_is_refused_and_the_error_names_the_flag():
    assert "--best-effort" in complaint(jobctl("run", "--cpu", "1", "--", *exits_with(0)), 125)


def test_with_best_effort_it_runs_and_says_what_was_not_enforced():
    limits = ["--cpu", "250m", "--memory", "200Mi"]
    result = jobctl("run", "--best-effort", *limits, "--", *python("print('hello')"))
    assert (result.returncode, result.stdout) == (0, "hello\n")
    assert result.stderr.endswith("not enforced: containment, limits.cpu, limits.memory\n")


@needs("watched")
def test_a_run_is_recorded_and_advised():
    command = python("import time; held = b'x' * (80 << 20); time.sleep(1)")
    result = jobctl("run", "--best-effort", "--recommend", "--json", "--", *command)
    report = json.loads(result.stderr)
    assert 80 < int(report["recommendation"]["limits"]["memory"].removesuffix("Mi")) < 200


def test_doctor_names_the_mechanism_and_still_fails():
    result = jobctl("doctor")
    assert result.returncode == 1
    assert result.stdout.split()[:2] == ["mechanism", "posix:"]


def test_batch_runs_a_manifest_and_watches_its_limits(tmp_path):
    def container(name, code):
        return {"name": name, "command": python(code), "resources": {"limits": {"memory": "50Mi"}}}

    greedy = container("greedy", "import time; held = b'x' * (99 << 20); time.sleep(3)")
    spec = {"containers": [container("modest", "pass"), greedy]}
    file = tmp_path / "pod.json"
    file.write_text(
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
    )
    assert "--best-effort" in complaint(jobctl("batch", "-f", file), 1)
    rows = json.loads(jobctl("batch", "-f", file, "--best-effort", "--json").stdout)
    assert [row["reason"] for row in rows] == ["exited", "oom" if has("watched") else "exited"]
