"""Interrupting `run`, and running it at a terminal."""

import os
import signal
import subprocess

import pytest

import jobctl as library
from tests.cli.commands import JOBCTL, python, ready, running, started
from tests.cli.terminals import at_a_terminal, default_signals, read_until
from tests.lane import needs

pytestmark = needs("jobs")

ENDING = ["SIGINT", "SIGTERM", "SIGHUP"]
# Starts a grandchild in a session of its own that ignores them all, and holds the pipes.
STUBBORN = "setsid sh -c 'trap \"\" INT TERM HUP; echo ready; exec sleep 600' &"


def run(*args):
    return started("run", *args, start_new_session=True, preexec_fn=default_signals)


@needs("linux")
@pytest.mark.parametrize("name", ENDING)
def test_a_signal_ends_the_tree_and_then_jobctl_dies_of_it(name):
    number, job = signal.Signals[name], f"signalled-{os.getpid()}"
    command = python(
        "import signal, subprocess; signal.signal(signal.SIGINT, signal.SIG_DFL);"
        f"subprocess.call({STUBBORN!r}, shell=True); input()"
    )
    with run("--name", job, "--grace", 0.5, "--", *command) as process:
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
        assert "jobctl: killed with code 3" in process.stderr.read()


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
    # Short sleeps, since Python misses a signal that comes just before it blocks.
    waiting = python("import time; print('ready')\nwhile True: time.sleep(0.05)")
    command = [*JOBCTL, "run", "--", *waiting]
    with at_a_terminal(["bash", "-c", loop, "bash", *command]) as (process, terminal):
        read_until(terminal, "ready")
        terminal.write(b"\x03")
        assert process.wait() == -signal.SIGINT


@needs("linux")
def test_closing_the_terminal_ends_the_tree():
    command = [*JOBCTL, "run", "--", "sh", "-c", f"{STUBBORN} wait"]
    with at_a_terminal(command) as (process, terminal):
        read_until(terminal, "ready")
        terminal.close()
        assert process.wait() == -signal.SIGHUP


def at_a_console(command):
    with started("run", "--", *command, creationflags=subprocess.CREATE_NO_WINDOW) as process:
        _, said = process.communicate()
    return process.returncode, said


@needs("windows")
def test_ctrl_c_at_a_windows_console_is_the_commands_business():
    press = python(
        "import ctypes, signal, time; had = []\n"
        "signal.signal(signal.SIGINT, lambda *_: had.append(1))\n"
        "for count in (1, 2):\n"
        "    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)\n"
        "    while len(had) < count: time.sleep(0.05)\n"
        "    time.sleep(0.5)\n"
        "raise SystemExit(3)"
    )
    code, said = at_a_console(press)
    assert code == 3, said


@needs("windows")
def test_with_a_grace_ctrl_c_at_a_windows_console_ends_the_tree():
    # The command shrugs it off, so only jobctl can end the tree.
    command = python(
        "import signal, time\n"
        "for each in (signal.SIGINT, signal.SIGBREAK): signal.signal(each, lambda *_: None)\n"
        "print(flush=True); time.sleep(60)"
    )
    # Wine sends the event only to the sender's process group, so the key is pressed in jobctl's.
    args = [*JOBCTL, "run", "--grace", "0.5", "--", *command]
    user = python(
        "import ctypes, signal, subprocess; signal.signal(signal.SIGINT, lambda *_: None)\n"
        f"process = subprocess.Popen({args!r}, stdout=-1, stderr=2); process.stdout.readline()\n"
        "ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0); print(process.wait())"
    )
    with running(user, creationflags=subprocess.CREATE_NO_WINDOW) as process:
        code, said = process.communicate()
    assert int(code) == 0xC000013A, said
    assert said.startswith("jobctl: killed with code 137")


@needs("linux")
def test_the_exit_code_is_kept_although_the_parent_ignored_sigchld():
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    command = [*JOBCTL, "run", "--quiet", "--", "sh", "-c", "exit 3"]
    assert subprocess.run(command, preexec_fn=ignore).returncode == 3
