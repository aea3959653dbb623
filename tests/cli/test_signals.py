"""Interrupting `run`, and running it at a terminal."""

import contextlib
import os
import signal
import subprocess

import pytest

import jobctl as library
from tests.cli.commands import JOBCTL, python, ready, running, started
from tests.lane import needs

pytestmark = needs("jobs")

ENDING = ["SIGINT", "SIGTERM", "SIGHUP"]
# Starts a grandchild in a session of its own that ignores them all, and holds the pipes.
STUBBORN = "setsid sh -c 'trap \"\" INT TERM HUP; echo ready; exec sleep 600' &"


def default_signals():
    """The tests may have been started in the background, or by nohup."""
    for name in ENDING:
        signal.signal(signal.Signals[name], signal.SIG_DFL)


def run(*args):
    return started("run", *args, start_new_session=True, preexec_fn=default_signals)


@contextlib.contextmanager
def at_a_terminal(args):
    """Yields the process and the user's end of its terminal."""
    users_end, programs_end = os.openpty()

    def log_in():
        default_signals()
        os.login_tty(programs_end)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"))
    with (
        open(users_end, "r+b", buffering=0) as terminal,
        open(programs_end, "rb", buffering=0),
        running(args, preexec_fn=log_in, **streams) as process,
    ):
        yield process, terminal


def read_until(terminal, text):
    while text.encode() not in (line := terminal.readline()):
        assert b"Traceback" not in line
    return line.decode()


@needs("linux")
@pytest.mark.parametrize("name", ENDING)
def test_a_signal_ends_the_tree_and_then_jobctl_dies_of_it(name):
    number, job = signal.Signals[name], f"signalled-{os.getpid()}"
    command = python(
        "import signal, subprocess; signal.signal(signal.SIGINT, signal.SIG_DFL);"
        f"subprocess.call({STUBBORN!r}, shell=True); input()"
    )
    with run("--name", job, "--", *command) as process:
        ready(process)
        process.send_signal(number)
        assert process.wait() == -number
        assert job not in library.list_jobs()
        assert process.stdout.read() == ""
        assert f"jobctl: killed with signal {number}" in process.stderr.read()


@needs("linux")
def test_a_command_that_handles_the_signal_tidies_up_and_gives_the_exit_code():
    script = "trap 'sleep 0.2; echo tidied; exit 3' TERM; echo ready; while :; do sleep 0.1; done"
    with run("--", "sh", "-c", script) as process:
        ready(process)
        process.terminate()
        assert process.wait() == 3
        assert process.stdout.read() == "tidied\n"


@needs("linux", "primary")
def test_a_command_that_ignores_the_signal_is_killed_in_the_end():
    with run("--", "sh", "-c", "trap '' TERM; echo ready; read line") as process:
        ready(process)
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        assert "killed with signal 9" in process.stderr.read()


@needs("linux")
def test_under_nohup_a_hangup_ends_nothing():
    args = ["nohup", *JOBCTL, "run", "--", "sh", "-c", "echo ready; read line; exit 3"]
    with running(args, start_new_session=True) as process:
        ready(process)
        os.killpg(process.pid, signal.SIGHUP)
        process.communicate("\n")
        assert process.returncode == 3


@needs("linux")
def test_the_tree_ends_when_jobctl_is_killed_outright():
    with run("--", "sh", "-c", f"{STUBBORN} wait") as process:
        ready(process)
        process.kill()
        assert process.stdout.read() == ""


@needs("linux")
def test_the_command_has_the_terminal():
    script = "[ -t 0 -a -t 1 -a -t 2 ] && read word </dev/tty && echo got $word"
    with at_a_terminal([*JOBCTL, "run", "--", "sh", "-c", script]) as (process, terminal):
        terminal.write(b"this\n")
        assert read_until(terminal, "got") == "got this\r\n"
        assert process.wait() == 0


@needs("linux")
def test_ctrl_c_stops_a_shell_loop():
    loop = 'for i in 1 2; do "$@"; done; exit 0'
    command = [*JOBCTL, "run", "--", *python("print('ready'); input()")]
    with at_a_terminal(["bash", "-c", loop, "bash", *command]) as (process, terminal):
        read_until(terminal, "ready")
        terminal.write(b"\x03")
        assert process.wait() == -signal.SIGINT


@needs("linux")
def test_ctrl_c_reaches_the_command_once_and_a_second_one_kills_it():
    count = python(
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('ready')\n"
        "signal.sigwait([2]); print('again:', signal.sigtimedwait([2], 0.3))\n"
        "signal.sigwait([2]); signal.sigtimedwait([], 3)"
    )
    with at_a_terminal([*JOBCTL, "run", "--", *count]) as (process, terminal):
        read_until(terminal, "ready")
        terminal.write(b"\x03")
        assert "again: None" in read_until(terminal, "again")
        terminal.write(b"\x03")
        assert process.wait() == -signal.SIGINT


@needs("linux")
def test_closing_the_terminal_ends_the_tree():
    command = [*JOBCTL, "run", "--", "sh", "-c", f"{STUBBORN} wait"]
    with at_a_terminal(command) as (process, terminal):
        read_until(terminal, "ready")
        terminal.close()
        assert process.wait() == -signal.SIGHUP


@needs("windows")
def test_ctrl_c_at_a_windows_console_ends_the_tree():
    # The command shrugs it off, so only jobctl can end the tree.
    press = python(
        "import ctypes, signal, time; signal.signal(signal.SIGINT, lambda *_: None)\n"
        "for pause in (0.2, 60):\n"
        "    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0); time.sleep(pause)"
    )
    with started("run", "--", *press, creationflags=subprocess.CREATE_NO_WINDOW) as process:
        _, said = process.communicate()
    assert process.returncode == 0xC000013A, said
    assert said.startswith("jobctl: killed with code 137")


@needs("linux")
def test_the_exit_code_is_kept_although_the_parent_ignored_sigchld():
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    command = [*JOBCTL, "run", "--quiet", "--", "sh", "-c", "exit 3"]
    assert subprocess.run(command, preexec_fn=ignore).returncode == 3
