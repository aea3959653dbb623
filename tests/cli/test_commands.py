"""`jobctl run` in the place of time, timeout and nice."""

import json
import re
import subprocess
import sys

import pytest

from jobctl._cli.arguments import grace, seconds
from tests.cli.commands import jobctl
from tests.lane import SLOW, needs
from tests.workloads import DESERTER, SLEEP, SPIN, WINDOWS, either, exits

pytestmark = needs("jobs")


def test_durations_are_those_of_timeout():
    texts = ["90", "0.5", "90s", "5m", "1.5h", "1d"]
    assert list(map(seconds, texts)) == [90, 0.5, 90, 300, 5400, 86400]
    assert grace("0s") == 0


@pytest.mark.parametrize("text", ["5ms", "m", "", "1h30m", "-1s", "infd", "nans"])
def test_another_duration_is_refused_with_examples(text):
    done = jobctl("run", f"--timeout={text}", "--", *exits())
    assert (done.returncode, "such as 90, 90s, 5m" in done.stderr) == (125, True)


@needs("listing")
def test_an_idle_command_is_ended_and_named_and_its_output_is_passed_on():
    command = either(
        "echo hi; exec sleep 600", "import time; print('hi', flush=True); time.sleep(600)"
    )
    done = jobctl("run", "--idle-timeout", f"{SLOW}s", "--", *command)
    assert (done.returncode, done.stdout) == (124, "hi\n")
    assert f"idle_timeout: wrote nothing for {SLOW} s" in done.stderr
    assert done.stderr.endswith(f"still running: {'python.exe' if WINDOWS else 'sleep'}\n")


@needs("listing")
def test_the_summary_has_both_cpu_times_and_names_the_leftovers():
    said = jobctl("run", "--", *DESERTER).stderr
    assert re.search(r"CPU [\d.]+ s \(user [\d.]+, system [\d.]+\)", said)
    assert f"leftover processes killed: 1 ({'python.exe' if WINDOWS else 'sleep'})" in said
    done = jobctl("run", "--json", "--", *DESERTER)
    assert list(json.loads(done.stderr)["leftovers"]) == [done.stdout.strip()]


@needs("enforcement", "linux")
def test_the_summary_says_what_held_the_command_back_and_only_then():
    capped = ["run", "--cpu", "50m", "--max-pids", "1", "--timeout", "1", "--"]
    assert "the CPU cap held it back for" in jobctl(*capped, *SPIN).stderr
    assert "forks refused by max-pids: " in jobctl(*capped, "sh", "-c", "true & true").stderr
    said = jobctl("run", "--cpu", "1", "--max-pids", "9", "--timeout", "0.3", "--", *SLEEP).stderr
    assert ("held it back" in said, "refused" in said) == (False, False)


@needs("linux")
def test_a_script_with_no_first_line_goes_to_the_shell_and_a_foreign_binary_does_not(tmp_path):
    for name, contents in {"-a b": b'echo "got $1"\n', "binary": b"MZ\0\0\necho no"}.items():
        (tmp_path / name).write_bytes(contents)
        (tmp_path / name).chmod(0o755)
    assert jobctl("run", "--", "./-a b", "x;y", cwd=tmp_path).stdout == "got x;y\n"
    assert jobctl("run", "--", tmp_path / "binary").returncode == 126


def test_a_quoted_pipeline_gets_a_hint():
    done = jobctl("run", "--", "ls | wc -l")
    hint = 'cmd /c "..."' if WINDOWS else "sh -c 'ls | wc -l'"
    assert done.stderr.endswith(f"A command line needs a shell: -- {hint}\n")
    assert "shell" not in jobctl("run", "--", "no-such-program", "a b").stderr


@needs("linux")
def test_output_that_could_not_be_passed_on_is_a_failure():
    line = 'exec "$0" -m jobctl run --idle-timeout 1m -- echo lost >/dev/full'
    done = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, text=True)
    assert (done.returncode, "could not be passed on" in done.stderr) == (125, True)
