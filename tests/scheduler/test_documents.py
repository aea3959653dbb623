"""Files are read as kubectl reads them."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jobctl.scheduler._manifest.blocks import choose_block
from jobctl.scheduler._manifest.documents import read_file
from jobctl.scheduler._manifest.yaml_parser import parse_yaml
from tests.lane import needs

POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "app"},
    "spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": "96Mi"}}}]},
}
ROLE = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "r"}}


@pytest.fixture
def memory_in(tmp_path):
    def read(text, container=None, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return str(choose_block(read_file(tmp_path / "file"), container).resources.limits["memory"])

    return read


WORDS = st.sampled_from(["", "a", "no", "010", "1e3", "~", "=", "<<", "12:30", "2024-01-02", "é\n"])
VALUES = st.recursive(
    WORDS | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(st.lists(VALUES, max_size=3), st.booleans())
def test_what_yaml_writes_is_read_back(values, is_flow):
    documents = [[value, value] for value in values]  # The second becomes an alias.
    text = yaml.safe_dump_all(documents, default_flow_style=is_flow)
    assert parse_yaml(text.encode()) == documents


def test_an_alias_means_the_latest_anchor_of_its_name():
    text = b"[&x [1], *x, &x 2, *x, &x [&x 3, *x], *x]"
    assert parse_yaml(text) == [[[1], [1], 2, 2, [3, 3], 3]]


def test_a_mappings_own_keys_win_over_merged_ones_and_then_the_first_merged():
    text = b"- &a {x: 1, y: 1}\n- &b {y: 2, z: 2}\n- {x: 0, <<: [*a, *b]}\n- {'<<': =}"
    assert parse_yaml(text)[0][2:] == [{"x": 0, "y": 1, "z": 2}, {"<<": "="}]


@pytest.mark.parametrize("between", ["", "\r\n", "\n---\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_objects_may_follow_one_another(memory_in, between, encoding):
    text = between.join(json.dumps(each, indent=1) for each in (ROLE, POD))
    assert memory_in(text, encoding=encoding) == "96Mi"


@needs("primary")
def test_a_chart_with_its_crds_is_not_too_large(memory_in):
    fields = "".join(f"    f{n}: {{text: {'word ' * 10}, enum: [=]}}\n" for n in range(70_000))
    crd = "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nspec:\n  schema:\n"
    assert len(fields) > 5_000_000
    assert memory_in(f"{crd}{fields}---\n{yaml.safe_dump(POD)}") == "96Mi"


def test_a_tekton_steps_compute_resources_are_a_block(memory_in):
    text = """
    apiVersion: tekton.dev/v1
    kind: Task
    metadata: {name: build}
    spec:
      resources: {inputs: [{name: source}]}
      steps:
        - {name: fetch, computeResources: {limits: {memory: 64Mi}}}
        - {name: compile, computeResources: {limits: {memory: 2Gi}}}
    """
    assert memory_in(text, "compile") == "2Gi"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("replicaCount: 1\nimage: {tag: latest}", "no resources: block"),
        ("replicaCount: 1\nmemory: {enabled: true}", "no resources: block"),
        ("limts: {memory: 1Gi}", "'limts'"),
        ("limits: {memory: 1Gi}\nextra: 1", "'extra'"),
    ],
)
def test_values_with_no_block_are_told_from_a_block_with_a_slip(memory_in, text, said):
    with pytest.raises(ValueError, match=said):
        memory_in(text)
