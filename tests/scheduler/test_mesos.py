"""Mesos's --resources, as ``capacity`` takes it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl.scheduler import Scheduler
from jobctl.scheduler._mesos import MAX_LENGTH


def capacity(text):
    found = Scheduler(isolation="", capacity=text).capacity
    return {name: str(amount) for name, amount in found.items()}


def scalar(name, value, **more):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}, **more}


JSON = json.dumps(
    [
        scalar("cpus", 1.5),
        scalar("cpus", 2, role="ads"),
        scalar("mem", 2048),
        {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 9}]}},
        {"name": "bugs", "type": "SET", "set": {"item": ["a", "b"]}},
    ],
    indent="\t",
)
FROM_JSON = {"cpu": "3500m", "memory": "2Gi"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cpus:3.5;mem:2048;ports:[8000-8099]", {"cpu": "3500m", "memory": "2Gi"}),
        ("gpus:2;disk:409600", {"nvidia.com/gpu": "2", "ephemeral-storage": "400Gi"}),
        ("cpus(ads):1;cpus(*):0.5;cpus:1", {"cpu": "2500m"}),
        (" cpus : 2 ;\r\n bugs(a/b):{a, b};ports:[1-9, 20 - 29]; ", {"cpu": "2"}),
        ("cpus:0.0014;mem:0.5", {"cpu": "1m", "memory": "512Ki"}),
        ("cpus:1.9996;mem:1e3", {"cpu": "2", "memory": "1000Mi"}),
        ("example.com/licence:3;cpu:1", {"example.com/licence": "3", "cpu": "1"}),
        ("", {}),
        (JSON, FROM_JSON),
    ],
)
def test_scalars_get_kubernetes_names_and_units_and_the_rest_is_passed_over(text, expected):
    assert capacity(text) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "my resources.json"
    path.write_text(JSON, encoding=encoding, newline="\r\n")
    assert capacity(path.as_uri()) == FROM_JSON


@pytest.mark.parametrize(("size", "cause"), [(0, "is empty"), (MAX_LENGTH + 1, "larger than")])
def test_an_empty_or_huge_file_is_named(tmp_path, size, cause):
    (tmp_path / "r.json").write_text(";" * size)
    with pytest.raises(ValueError, match=rf"r\.json: {cause}"):
        capacity((tmp_path / "r.json").as_uri())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpus=4", "'cpus=4' is not name:value"),
        ("cpus:4,mem:2048", "is not name:value"),
        ("cpus:500m", "write a number like 0.5"),
        ("cpus:0,5", "write a number like 0.5"),
        ("cpus:nan", "write a number"),
        ("cpus:1e999999999", "write a number"),
        ("cpus:-1", "must be from 0"),
        ("mem:2GB", "megabytes with no unit"),
        ("memory:2048", "Did you mean 'mem'"),
        ("CPUS:2", "Did you mean 'cpus'"),
        ("cpus:[1-2]", "cpus must be a number"),
        ("cpus:1;cpu:1", "cpu is given under two names"),
        ("ports:[9-1]", "ranges like"),
        ("ports:[1-2", "ranges like"),
        ("[", "line 1 column 2"),
        ("{}", "must be an array"),
        ("[1]", r"\[0\]: name is missing"),
        ('[{"name": "a", "type": "TEXT"}]', "SCALAR, RANGES or SET"),
        (json.dumps([scalar("cpus", "4")]), "scalar.value is missing, or of the wrong type"),
        (json.dumps([scalar("cpus", True)]), "wrong type"),
        (json.dumps([scalar("cpus", float("nan"))]), "must be from 0"),
        pytest.param("[" * MAX_LENGTH, "nested too deeply|Expecting value", id="deep"),
        pytest.param("a" + " " * (MAX_LENGTH - 2) + "b", "is not name:value", id="spaces"),
        pytest.param("cpus:" + "9" * (MAX_LENGTH - 5), "write a number", id="digits"),
        pytest.param(";" * (MAX_LENGTH + 1), "longer than 65,536", id="too long"),
    ],
)
def test_a_mistake_is_named_in_a_short_message(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        capacity(text)
    assert len(str(caught.value)) < 200


@given(st.lists(st.sampled_from([*"();:[]{},-.e1 ", "cpus", "mem", "٣", "\ud800"])).map("".join))
def test_any_text_is_read_or_is_a_value_error(text):
    try:
        found = Scheduler(isolation="", capacity=text).capacity
    except ValueError as error:
        assert str(error).startswith("capacity: ")
    else:
        assert all(amount >= 0 for amount in found.values())
