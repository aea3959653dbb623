"""`run -f`, and the block that the documentation uses throughout."""

import json
import textwrap

import pytest
import yaml

from jobctl import Quantity
from tests.cli.commands import DATA, WAITER, complaint, exits_with, jobctl, ready, started
from tests.lane import needs

BLOCK = DATA / "block.yaml"
TEXT = BLOCK.read_text()
LIMITS = {"cpu": "500m", "memory": "20Mi", "max_pids": None, "affinity": None, "priority": None}


def summary(*args, **options):
    result = jobctl("run", "--json", *args, **options)
    assert result.stderr.startswith("{"), result.stderr
    return json.loads(result.stderr) | {"exit": result.returncode}


@needs("guest")
def test_spinning_processes_get_half_a_core():
    spin = "spin() { while :; do :; done; }; spin & spin & wait"
    for _ in range(3):  # A busy host can stall the whole guest.
        found = summary("-f", BLOCK, "--timeout", "4", "--", "sh", "-c", spin)
        cores = found["cpu_seconds"] / found["wall_seconds"]
        if cores > 0.475:
            break
    assert 0.4 < cores < 0.525


@needs("guest")
def test_a_tree_that_passes_20mi_ends_as_oom_although_swap_is_on():
    with open("/proc/swaps") as swaps:
        assert len(swaps.readlines()) > 1
    # Each holds 12Mi, blocked on a pipe that nobody reads.
    hold = "dd if=/dev/zero bs=12M count=1 | sleep 600"
    found = summary("-f", BLOCK, "--", "sh", "-c", f"{hold} & {hold}")
    assert (found["reason"], found["exit"], found["limits"]) == ("oom", 137, LIMITS)


@needs("wine", "standin")
def test_the_block_reaches_kernel32_and_a_memory_message_ends_the_tree(standin):
    standin.set_processors(4)
    with started("run", "-f", BLOCK, "--name", "block", "--", *WAITER) as process:
        ready(process)
        job = standin.job("block")
        rate, limits = job.writes(standin.CPU_RATE)[-1], job.writes(standin.LIMITS)[-1]
        assert (rate.flags, rate.values["CpuRate"]) == (0x5, 1250)
        assert limits.flags & 0x2200 == 0x2200  # KILL_ON_JOB_CLOSE and JOB_MEMORY.
        assert limits.values["JobMemoryLimit"] == 20 * 2**20
        job.post(standin.JOB_MEMORY_LIMIT)
        assert process.wait() == 137
        assert "oom: hit the memory limit of 20Mi (Windows counts commit" in process.stderr.read()


@needs("wine", "not standin")
def test_where_the_block_is_refused_the_command_runs_only_with_best_effort():
    refusal = complaint(jobctl("run", "-f", BLOCK, "--", "cmd", "/c", "echo ran"), 125)
    assert "cannot cap CPU" in refusal
    assert "pass --best-effort" in refusal

    result = jobctl("run", "-f", BLOCK, "--best-effort", "--", "cmd", "/c", "echo ran")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "not enforced: limits.cpu, limits.memory" in result.stderr


@needs("primary", "limits")
@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.encode(), id="plain"),
        pytest.param(TEXT.partition("\n")[2].encode(), id="no outer key"),
        pytest.param(textwrap.indent(TEXT, " " * 8).encode(), id="pasted from a Pod"),
        pytest.param(f"# Mine.\n---\n\n{TEXT}\n---\n".encode(), id="comment and separators"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(json.dumps(yaml.safe_load(TEXT), indent="\t").encode(), id="JSON"),
    ],
)
def test_a_block_gives_the_same_limits_however_it_was_saved(tmp_path, data):
    (tmp_path / "block").write_bytes(data)
    assert summary("-f", tmp_path / "block", "--", *exits_with(0))["limits"] == LIMITS


@needs("primary", "limits", "linux")
def test_a_block_can_come_from_a_pipe():
    assert summary("-f", "/dev/stdin", "--", "true", input=TEXT)["limits"] == LIMITS


@needs("primary", "limits")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "resources"),
        ("limit: {cpu: 1}", "'limits'"),
        ("limits: {memory: 20MB}", "'20Mi'"),
        ("limits: {memory: 512}", "did you mean '512Mi'"),
        ("limits:\n  cpu: 1\n  cpu: 2", "line 3, column 3: duplicate key 'cpu'"),
        ("limits: {cpu: 1", "line 2"),
        ("limits:\n  cpu: {{ .Values.cpu }}", "helm template"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    path = tmp_path / "bad.yaml"
    if text is not None:
        path.write_text(f"{text}\n")
    said = complaint(jobctl("run", "-f", path, "--", *WAITER), 125)
    assert cause in said.replace(str(path), "")
    assert str(path) in said


@needs("primary", "limits")
@pytest.mark.parametrize(
    ("file", "container", "cpu", "memory"),
    [
        ("team.yaml", "work", "1", 256 * 2**20),
        ("team.yaml", "report/send", "500m", 128 * 2**20),  # The LimitRange's defaults.
        ("values.yaml", "proxy", None, pytest.approx(10**9, abs=2**16)),
    ],
)
def test_a_container_is_taken_from_a_manifest_or_helm_values(file, container, cpu, memory):
    limits = summary("-f", DATA / file, "--container", container, "--", *exits_with(0))["limits"]
    assert limits["cpu"] == cpu
    assert Quantity(limits["memory"]).value == memory


@needs("primary")
def test_a_good_file_is_not_blamed_for_a_bad_option():
    said = complaint(jobctl("run", "-f", BLOCK, "--name", "../up", "--", *WAITER), 125)
    assert "not a job name" in said and BLOCK.name not in said


@needs("primary")
def test_a_file_with_several_blocks_lists_them():
    said = complaint(jobctl("run", "-f", DATA / "values.yaml", "--", *WAITER), 125)
    assert "--container: hub, proxy, worker.pool" in said


@needs("primary", "limits")
def test_other_limits_are_named_and_the_command_runs():
    text = "limits: {cpu: 500m, memory: 20Mi, ephemeral-storage: 1Gi, nvidia.com/gpu: 1}"
    result = jobctl("run", "--quiet", "-f", "-", "--", *exits_with(0), input=text)
    assert "without limits.ephemeral-storage, limits.nvidia.com/gpu" in complaint(result, 0)
    found = summary("-f", "-", "--", *exits_with(0), input=text)
    assert found["limits"] == LIMITS
    assert {"limits.ephemeral-storage", "limits.nvidia.com/gpu"} <= set(found["unenforced"])


@needs("primary", "limits")
@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("limits: {cpu: 2, memory: 20Mi}\nrequests: {cpu: 1}", "--cpu=500m"),
        ("limits: {cpu: 500m, memory: 1GB}", "--memory=20Mi"),
        ("limits: {cpu: 500m}", "--memory=20Mi"),
    ],
)
def test_a_flag_overrides_the_file(text, flag):
    assert summary("-f", "-", flag, "--", *exits_with(0), input=text)["limits"] == LIMITS


@needs("primary", "limits")
def test_the_only_container_with_resources_is_taken_and_named():
    text = "kind: Pod\nspec: {containers: [{name: a}, {name: b, resources: {limits: {cpu: 1}}}]}"
    result = jobctl("run", "-f", "-", "--", *exits_with(0), input=text)
    assert "using --container b\n" in result.stderr
    assert "limits: cpu 1" in result.stderr


@needs("jobs")
def test_a_file_that_sets_nothing_draws_a_warning(tmp_path):
    (tmp_path / "empty.json").write_text("{}")
    result = jobctl("run", "--quiet", "-f", tmp_path / "empty.json", "--", *exits_with(0))
    assert "empty.json sets no limit and no request" in complaint(result, 0)
