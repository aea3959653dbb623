import json
import os
import re
import subprocess

import pytest

from tests.cli.commands import JOBCTL, complaint, exits_with, jobctl, python
from tests.lane import has, needs

pytestmark = needs("jobs")


@needs("limits")
def test_the_command_gives_the_exit_code_and_one_line_sums_it_up():
    limits = ["--cpu", "0.5", "--memory", "256Mi", "--max-pids", "20"]
    result = jobctl("run", *limits, "--", *exits_with(3))
    assert (result.returncode, result.stdout) == (3, "")
    assert re.fullmatch(
        r"jobctl: exited with code 3; wall [\d.]+ s, CPU [\d.]+ s \(user [\d.]+, system [\d.]+\)"
        r"(, peak memory [\d.]+Mi)?; "
        r"mechanism: [\w-]+; limits: cpu 500m, memory 256Mi, max-pids 20"
        r"(; the CPU cap held it back for [\d.]+ s)?\n",
        result.stderr,
    )


def test_every_byte_of_the_three_streams_is_untouched():
    data = bytes(range(256)) * 300
    echo = python(
        "import sys; data = sys.stdin.buffer.read();"
        "sys.stdout.buffer.write(data); sys.stderr.buffer.write(data[::-1])"
    )
    result = jobctl("run", "--quiet", "--", *echo, input=data, text=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, data, data[::-1])


@pytest.mark.parametrize("separator", [["--"], pytest.param([], marks=needs("primary"))])
def test_what_follows_the_program_is_its_own_and_stays_text(separator):
    words = ["--cpu", "--", "--help", "", "a b", "$HOME %PATH%", "; & |", '"', "*", "é"]
    show = python("import json, sys; print(json.dumps(sys.argv[1:]))")
    assert json.loads(jobctl("run", *separator, *show, *words).stdout) == words


@needs("linux")
def test_other_descriptors_are_passed_on_and_none_of_ours():
    listing = "ls /proc/self/fd 7</dev/null"
    plain, through = (
        subprocess.check_output(["sh", "-c", f'"$@" {listing}', "sh", *prefix])
        for prefix in (["env"], [*JOBCTL, "run", "--quiet", "--"])
    )
    assert through == plain
    assert b"7" in through.split()


@needs("linux")
def test_closed_streams_stay_closed():
    check = "for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && exit 1; done; exit 7"
    args = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *JOBCTL, "run", "--", "sh", "-c", check]
    assert subprocess.call(args) == 7


@needs("linux")
def test_a_summary_that_cannot_be_written_does_not_cost_the_exit_code(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "w") as full:
        assert subprocess.call([*JOBCTL, "run", "--", *exits_with(7)], stderr=full) == 7


@needs("linux")
def test_a_report_that_cannot_be_written_is_our_failure():
    result = jobctl("run", "--quiet", "--report", "/dev/full", "--", "true")
    assert "/dev/full: No space left" in complaint(result, 125)


@needs("limits")
def test_the_report_and_the_json_summary_use_the_names_of_the_api(tmp_path):
    report = tmp_path / "report.json"
    result = jobctl("run", "--memory=1Gi", "--json", "--report", report, "--", *exits_with(4))
    found = json.loads(report.read_text())
    assert (result.returncode, result.stdout) == (4, "")
    assert json.loads(result.stderr) == found
    assert found.pop("args")[1:] == exits_with(4)[1:]
    assert found.pop("wall_seconds") > 0
    parts = found.pop("user_seconds") + found.pop("system_seconds")
    assert found.pop("cpu_seconds") == pytest.approx(parts)
    assert found.pop("started_at").endswith("+00:00")
    assert not found.pop("throttled_seconds")
    assert found.pop("peak_memory_bytes") or has("wine")  # Which keeps no such figure.
    assert found.pop("mechanism") in ("job-object", "cgroup-v2", "cgroup-v1")
    assert found == {
        "returncode": 4,
        "reason": "exited",
        "leftover_pids": [],
        "leftovers": {},
        "pid_limit_events": 0,
        "unenforced": [],
        "oom_events": 0,
        "limits": {
            "cpu": None,
            "memory": "1Gi",
            "max_pids": None,
            "affinity": None,
            "priority": None,
        },
    }


def test_what_the_command_leaves_behind_is_killed_and_counted():
    sleeper = python("import time; time.sleep(600)")
    leave = python(f"import subprocess; print(subprocess.Popen({sleeper!r}).pid)")
    result = jobctl("run", "--", *leave)  # It returns, so nobody holds the pipes any more.
    assert result.returncode == 0
    assert re.search(r"leftover processes killed: [1-9]", result.stderr)


def test_a_timeout_exits_with_124():
    result = jobctl("run", "--timeout", "0.2", "--", *python("import time; time.sleep(600)"))
    assert "timeout: hit the time limit of 0.2 s" in complaint(result, 124)


@needs("not wine")
def test_a_cpu_timeout_exits_with_124():
    result = jobctl("run", "--cpu-timeout", "0.1", "--", *python("while True: pass"))
    assert "cpu_timeout: hit the CPU time limit of 0.1 s" in complaint(result, 124)


@needs("limits", "not wine")
def test_running_out_of_memory_exits_with_137():
    result = jobctl("run", "--memory", "64Mi", "--", *python("b'x' * 2**28"))
    assert result.returncode == 137
    assert "jobctl: oom: hit the memory limit of 64Mi" in result.stderr


@needs("linux")
@pytest.mark.parametrize(
    ("name", "code", "said"),
    [("SEGV", 139, "crashed with signal 11"), ("KILL", 137, "killed with signal 9")],
)
def test_death_by_a_signal_exits_as_a_shell_reports_it(name, code, said):
    result = jobctl("run", "--", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert said in complaint(result, code)


@needs("windows")
def test_a_crash_code_is_passed_on_whole():
    result = jobctl("run", "--", *python("import os; os._exit(0xC0000005 - 2**32)"))
    assert "crashed with code 0xc0000005" in complaint(result, 0xC0000005)


def test_a_missing_program_exits_with_127():
    assert "cannot run 'no-such-program'" in complaint(jobctl("run", "no-such-program"), 127)


@needs("linux")
@pytest.mark.parametrize("name", ["folder", "text", "junk", "text/inside", "loop"])
def test_a_program_that_cannot_be_run_exits_with_126(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "text").write_text("#!/bin/sh\n")
    (tmp_path / "junk").write_bytes(b"\0\1\2")
    (tmp_path / "junk").chmod(0o755)
    (tmp_path / "loop").symlink_to("loop")
    assert "cannot run" in complaint(jobctl("run", "--", tmp_path / name), 126)


@needs("windows")
def test_a_batch_file_is_found_on_the_path_but_gets_no_argument_that_would_run(tmp_path):
    (tmp_path / "greet.cmd").write_text("@echo hello %1\n")
    env = os.environ | {"PATH": f"{tmp_path};{os.environ['PATH']}"}
    assert jobctl("run", "greet", "world", env=env).stdout == "hello world\n"
    assert "would act on the '&'" in complaint(jobctl("run", "greet", "a&ver", env=env), 126)


@needs("primary")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--memory", "20MB"], "'20Mi'"),
        (["--memory", "512"], "did you mean '512Mi'"),
        (["--cpu", "50%"], "'50%'"),
        (["--cpu", "0"], "not above zero"),
        (["--mem", "1Gi"], "--mem"),
        (["--max-pids", "1.5"], "whole number"),
        (["--timeout", "nan"], "is not a time"),
        (["--cpu-timeout", "0m"], "a time above zero"),
        (["--name", "../up"], "not a job name"),
        (["--report", "missing/report.json"], "cannot write to 'missing/report.json'"),
        (["--report", "."], "cannot write to '.'"),
        (["--container", "web"], "--container needs -f"),
        (["--plot", "missing/plot.svg"], "cannot write to 'missing/plot.svg'"),
        (["--quiet", "--json"], "not allowed with"),
    ],
)
def test_a_mistake_gets_one_line_and_125_and_nothing_runs(tmp_path, options, cause):
    result = jobctl("run", *options, "--", *python("print('ran')"), cwd=tmp_path)
    assert cause in complaint(result, 125)


@needs("primary")
@pytest.mark.parametrize("rest", [[], ["--"], ["--", ""]])
def test_a_command_is_required(rest):
    assert "give a command" in complaint(jobctl("run", *rest), 125)


@needs("primary", "limits")
def test_a_warning_is_one_line():
    warning, summary = jobctl("run", "--cpu", "9999", "--", *exits_with(0)).stderr.splitlines()
    assert warning.startswith("jobctl: warning: a CPU limit of 9999 cores")
    assert summary.startswith("jobctl: exited with code 0")
