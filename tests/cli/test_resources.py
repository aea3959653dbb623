import json

from jobctl import Quantity
from jobctl.scheduler import Scheduler
from tests.cli.commands import complaint, jobctl
from tests.lane import needs


def test_resources_lists_what_each_isolator_offers():
    capacity = Scheduler().capacity
    assert [line.split() for line in jobctl("resources").stdout.splitlines()] == [
        ["RESOURCE", "CAPACITY", "ISOLATOR"],
        ["cpu", str(capacity["cpu"]), "cpu"],
        ["memory", str(capacity["memory"]), "mem"],
    ]


def test_an_isolator_that_offers_nothing_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")  # In case this machine has a GPU.
    result = jobctl("resources", "--isolation", "cpu,gpu/nvidia", "--json")
    assert result.returncode == 0
    assert {name: Quantity(amount) for name, amount in json.loads(result.stdout).items()} == {
        "cpu": Scheduler().capacity["cpu"]
    }
    assert result.stderr.startswith("jobctl: gpu/nvidia offers nothing: ")


@needs("primary")
def test_an_unknown_isolator_gets_the_list():
    assert "cpu, mem, gpu/nvidia" in complaint(jobctl("resources", "--isolation", "gpu"), 1)
