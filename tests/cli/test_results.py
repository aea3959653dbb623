"""What `jobctl run` leaves behind it is true: its report, and the terminal."""

import json
import os

import pytest

import jobctl as library
from tests.cli.commands import JOBCTL, WAITER, exits_with, jobctl, python, ready, started
from tests.cli.terminals import at_a_terminal, read_through
from tests.lane import SLOW, needs

pytestmark = needs("jobs")


@pytest.mark.parametrize("mistake", [["--", "no-such-program"], ["-f", "no-such-file", "--", "x"]])
def test_an_earlier_runs_files_do_not_speak_for_one_that_never_started(tmp_path, mistake):
    files = ["--report", tmp_path / "report.json", "--plot", tmp_path / "plot.svg"]
    assert jobctl("run", *files, "--", *exits_with(0)).returncode == 0
    assert jobctl("run", *files, *mistake).returncode in (125, 127)
    assert [file.read_text() for file in files[1::2]] == ["", ""]


@needs("limits")
def test_a_report_has_the_limits_as_they_were_at_the_end():
    name = f"resized-{os.getpid()}"
    with started("run", "--json", "--name", name, "--memory", "100Mi", "--", *WAITER) as process:
        ready(process)
        with library.Job.open(name) as job:
            job.set_memory_limit("200Mi")
        assert json.loads(process.communicate()[1])["limits"]["memory"] == "200Mi"


def after(command, *options, then=""):
    """The terminal's local modes before and after `jobctl run`, and what it showed."""
    import termios

    line = f'echo begins; read _; "$@" {then}; echo ended; read _'
    args = ["sh", "-c", line, "sh", *JOBCTL, "run", *options, "--", *command]
    with at_a_terminal(args) as (_, terminal):
        read_through(terminal, "begins")
        before = termios.tcgetattr(terminal)[3]
        terminal.write(b"\n")
        shown = read_through(terminal, "ended")
        return before, termios.tcgetattr(terminal)[3], shown


@needs("linux")
@pytest.mark.parametrize("end", ["time.sleep(600)", "os.abort()"])
def test_the_terminal_works_after_a_full_screen_program_is_cut_short(end):
    command = python(f"import os, time, tty; tty.setraw(0); print('raw', flush=True); {end}")
    before, now, shown = after(command, "--timeout", 2 * SLOW)
    assert now == before
    assert "\x1b[?25h" in shown.partition("raw")[2]


@needs("linux")
def test_it_echoes_after_a_password_prompt_in_a_pipeline():
    before, now, shown = after(["sh", "-c", "stty -echo; kill -9 $$"], then="| cat")
    assert now == before and "\x1b" not in shown


@needs("linux")
def test_modes_that_a_command_meant_to_leave_are_left():
    before, now, _ = after(["stty", "-echo"])
    assert now != before


@needs("jobs", "linux")
@pytest.mark.parametrize("exists", [False, True])
def test_a_report_that_does_not_fit_leaves_no_part_of_itself(tmp_path, exists):
    import resource

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    report = tmp_path / "report.json"
    if exists:
        report.touch()
    result = jobctl("run", "--report", report, "--", "true", "x" * 30_000, preexec_fn=limit_files)
    assert (result.returncode, str(report) in result.stderr) == (125, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == [""] * exists


@pytest.mark.parametrize("flag", [["--report", "r.json"], ["--report=r.json"]])
def test_a_mistake_in_the_options_empties_the_report_and_no_file_of_the_commands(tmp_path, flag):
    for name in "r.json", "its.json":
        (tmp_path / name).write_text("{}")
    command = ["--", "tool", "--report", "its.json"]
    assert jobctl("run", "--memory", "banana", *flag, *command, cwd=tmp_path).returncode == 125
    assert [(tmp_path / name).read_text() for name in ("r.json", "its.json")] == ["", "{}"]
