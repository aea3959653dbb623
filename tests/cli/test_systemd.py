"""An ordinary user, logged in under systemd, to whom no cgroup has been delegated."""

import json
import shlex
import sys

from tests.cli.commands import DATA, JOBCTL, complaint
from tests.lane import needs

pytestmark = needs("systemd")

SCOPE = "systemd-run --user --scope -p Delegate=yes"
OOM = ["dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"]


def test_run_works_in_a_login_with_its_arguments_and_streams_untouched(login):
    script = 'cat; echo "$1 ${JOBCTL_RESTARTED-}$PWD"; exit 3'
    limits = ["--cpu", "500m", "--memory", "256Mi"]
    result = login(
        [*JOBCTL, "run", *limits, "--", "sh", "-c", script, "sh", "$HOME %h"], input="in "
    )
    assert (result.returncode, result.stdout) == (3, "in $HOME %h /home/tester\n"), result.stderr
    assert result.stderr.startswith("jobctl: exited with code 3")
    assert result.stderr.endswith("limits: cpu 500m, memory 256Mi\n")


def test_a_block_from_a_pipe_is_enforced_in_a_login(login):
    # The pipe has to be the user's own, for /dev/stdin to open it.
    piped = ["sh", "-c", 'cat "$0" | "$@"', DATA / "block.yaml"]
    result = login([*piped, *JOBCTL, "run", "-f", "/dev/stdin", "--", *OOM])
    assert "oom: hit the memory limit of 20Mi" in complaint(result, 137)


def test_without_a_user_manager_run_says_what_it_tried(login):
    unreachable = ["env", "-u", "XDG_RUNTIME_DIR", "-u", "DBUS_SESSION_BUS_ADDRESS"]
    said = complaint(login([*unreachable, *JOBCTL, "run", "--", "echo", "ran"]), 125)
    assert SCOPE in said
    assert "That failed: Failed to connect" in said


def test_the_library_raises_with_a_hint_that_works(login):
    program = (
        "import jobctl\n"
        f"try: print(jobctl.run({OOM}, cpu='500m', memory='20Mi').reason)\n"
        "except jobctl.UnsupportedError as error: print(error)"
    )
    both = ["sh", "-c", f'"$@" && {SCOPE} "$@"', "sh", sys.executable, "-c", program]
    refusal, reason = login(both).stdout.splitlines()
    assert f"`{SCOPE} COMMAND`" in refusal
    assert reason == "oom"


def test_doctor_answers_for_what_run_can_do_in_a_login(login):
    result = login([*JOBCTL, "doctor"])
    assert result.returncode == 0
    assert "cpu_limit     yes\nmemory_limit  yes\n" in result.stdout
    assert SCOPE in result.stdout


def test_limit_caps_what_the_users_manager_started_and_explains_the_rest(login):
    limit = shlex.join([*JOBCTL, "limit", "--memory", "64Mi", "--json"])
    script = f"""
        app=$(systemd-run --user --scope --quiet sh -c 'sleep 600 >&- 2>&- & echo $!')
        {limit} $app $$
        cat /sys/fs/cgroup$(cut -d: -f3 /proc/$app/cgroup)/../memory.max
        kill $app
    """
    result = login(["sh", "-c", script])
    rows, in_effect = result.stdout.splitlines()
    assert [row["limits"]["memory"] for row in json.loads(rows)] == ["64Mi"]
    assert int(in_effect) == 64 * 2**20
    assert "Permission denied" in result.stderr
    assert "sudo" in result.stderr
