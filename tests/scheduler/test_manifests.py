"""Manifests as users write them."""

# ruff: noqa: E501

import json
import pickle
import re
from pathlib import Path

import pytest
import yaml

from jobctl import Quantity, Resources
from jobctl.scheduler import Container, Manifest, Pod, Scheduler, load_manifest

TEAM = Path(__file__).parent.parent / "data" / "team.yaml"
TEXT = TEAM.read_text()
DOCUMENTS = [document for document in yaml.safe_load_all(TEXT) if document]


@pytest.fixture
def load(tmp_path):
    def load(*documents):
        path = tmp_path / "file.yaml"
        if isinstance(documents[0], (str, bytes)):
            path.write_bytes(
                documents[0].encode() if isinstance(documents[0], str) else documents[0]
            )
        else:
            path.write_text(json.dumps({"kind": "List", "items": documents}))
        return load_manifest(path)

    return load


def thing(kind, spec, name="p", **metadata):
    return {"kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def container(**fields):
    return {"name": "c", "command": ["run"], **fields}


def pod(spec=(), **fields):
    return thing("Pod", {"containers": [container(**fields)], **dict(spec)})


def templated(kind, fields=(), **spec):
    return thing(kind, {"template": pod(**dict(fields)), **spec})


def limit_range(kind="Container", name="r", **sections):
    return thing("LimitRange", {"limits": [{"type": kind, **sections}]}, name)


def env(**variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


def test_the_teams_file_is_read_as_kubernetes_would():
    defaults = Resources(
        requests={"cpu": "100m", "memory": "64Mi"}, limits={"cpu": "500m", "memory": "128Mi"}
    )

    def printing(name, what, env=(), resources=defaults):
        args = ["python3", "-c", f"print({what})"]
        return Container(name=name, args=args, env=dict(env), cwd=None, resources=resources)

    work = printing(
        "work",
        "'hello world', '$(GREETING)'",
        {"WHO": "world", "GREETING": "hello world"},
        Resources(
            requests={"cpu": "500m", "memory": 129_000_000}, limits={"cpu": 1, "memory": "256Mi"}
        ),
    )
    prepare, send = printing("prepare", "'ready'"), printing("send", "'sent'")
    manifest = load_manifest(TEAM)
    assert manifest == Manifest(
        pods=[
            Pod(
                name="index",
                namespace="nightly",
                replicas=4,
                init_containers=[prepare],
                containers=[work],
            ),
            Pod(
                name="report",
                namespace="nightly",
                replicas=1,
                init_containers=[],
                containers=[send],
            ),
        ],
        quotas={"nightly": {"requests.cpu": 1, "limits.memory": Quantity("1Gi"), "pods": 3}},
    )
    assert pickle.loads(pickle.dumps(manifest)) == manifest
    Scheduler(isolation="", quotas=manifest.quotas)


AS_LIST = json.dumps({"apiVersion": "v1", "kind": "List", "items": DOCUMENTS}, indent="\t")
SAVED = {
    "Notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "empty documents": TEXT.replace("---\n", "---\n# Nothing.\n\n---\n"),
    "backwards": yaml.safe_dump_all([*DOCUMENTS[2:], *DOCUMENTS[:2]]),
    "old versions": TEXT.replace("batch/v1", "batch/v1beta1"),
    "JSON": AS_LIST,
    "JSON from PowerShell": AS_LIST.replace("\n", "\r\n").encode("utf-16"),
    "JSON from Notepad": AS_LIST.encode("utf-8-sig"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_result_however_it_was_saved(load, way):
    assert load(SAVED[way]) == load_manifest(TEAM)


def test_anchors_and_merge_keys_are_followed(load):
    [found] = load("""
        kind: Pod
        metadata: {generateName: p-}
        spec:
          containers:
          - &base {name: a, command: [run, 2024-01-02, 12:30], resources: {limits: {cpu: 1}}}
          - {<<: *base, name: b, workingDir: /srv}
    """).pods
    assert (found.name, found.namespace) == ("p", "default")
    assert [(c.name, c.args, c.cwd, c.resources.limits["cpu"]) for c in found.containers] == [
        ("a", ["run", "2024-01-02", "12:30"], None, 1),
        ("b", ["run", "2024-01-02", "12:30"], "/srv", 1),
    ]


@pytest.mark.parametrize(
    ("document", "replicas"),
    [
        (pod(), 1),
        (templated("Deployment"), 1),
        (templated("Deployment", replicas=0), 0),
        (templated("StatefulSet", replicas=3), 3),
        (templated("ReplicaSet", replicas=2), 2),
        (templated("ReplicationController", replicas=2), 2),
        (templated("DaemonSet"), 1),
        (templated("Job"), 1),
        (templated("Job", completions=5, parallelism=2), 5),
        (templated("Job", parallelism=3), 3),
        (templated("Job", completions=5, parallelism=0), 0),
        (templated("Job", suspend=True), 0),
        (thing("CronJob", {"suspend": True, "jobTemplate": templated("Job", completions=2)}), 0),
        (thing("CronJob", {"jobTemplate": templated("Job", completions=2)}), 2),
        ({"kind": "PodList", "items": [pod() | {"kind": None}]}, 1),
    ],
)
def test_every_kind_of_workload_is_read_with_its_replicas(load, document, replicas):
    [found] = load(document).pods
    assert (found.replicas, found.containers[0].args) == (replicas, ["run"])


def test_other_kinds_and_fields_are_passed_over(load):
    others = [thing(kind, {}) for kind in ("Node", "PodTemplate", "ResourceClaim", "ConfigMap")]
    custom = thing("Deployments", {}) | {"apiVersion": "example.com/v1"}
    fields = {"resourceClaims": [], "ephemeralContainers": [], "restartPolicy": "Never"}
    assert load(*others, custom, pod(fields, image="x", resizePolicy=[])) == load(pod())


def test_a_repeated_key_matters_only_where_it_is_read(load):
    text = "kind: Pod\nmetadata: {name: p}\nspec: {containers: [{name: c, command: [run], %s}]}"
    assert load(text % "image: a, image: b, image: c") == load(pod())
    for twice in ("name: d", "resources: {limits: {cpu: 1, cpu: 2}}"):
        with pytest.raises(ValueError, match=r"line 3, .* duplicate key"):
            load(text % twice)


def test_a_container_with_no_command_has_no_args(load):
    assert load(pod(command=None, args=["--port", 80])).pods[0].containers[0].args == []


@pytest.mark.parametrize(
    ("documents", "named"),
    [
        ([pod(resources={"claims": [{"name": "x"}]})], "resources.claims"),
        ([pod({"initContainers": [container(name="i", restartPolicy="Always")]})], "sidecar"),
        ([pod(), thing("ResourceQuota", {"scopes": ["BestEffort"]})], "a scoped quota"),
        (
            [
                pod(
                    {
                        "resources": {"limits": {"cpu": 1}},
                        "containers": [container(), {"name": "d"}],
                    }
                )
            ],
            "cannot share limits.cpu",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(load, documents, named):
    [found] = load(*documents).pods
    [cause] = [*found.init_containers, *found.containers][0].unresolved
    assert named in cause


def test_a_pods_only_container_gets_the_pod_level_resources(load):
    [found] = load(pod({"resources": CPU})).pods[0].containers
    assert (found.resources, found.unresolved) == (Resources(**CPU), [])


def test_each_pod_of_an_indexed_job_has_its_index(load):
    fields = {"args": ["$(JOB_COMPLETION_INDEX)", "$(OUT)"], "env": env(OUT="x")}
    pods = load(templated("Job", fields, completions=2, completionMode="Indexed")).pods
    assert [(p.name, p.replicas, p.containers[0].args) for p in pods] == [
        ("p-0", 1, ["run", "0", "x"]),
        ("p-1", 1, ["run", "1", "x"]),
    ]
    assert pods[1].containers[0].env == {"JOB_COMPLETION_INDEX": "1", "OUT": "x"}


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)-$(A)", "a-a"),
        ("$$(A) $$$(A) $$$$(A)", "$(A) $a $$(A)"),
        ("$A ${A} $ $(a) $() $(PATH)", "$A ${A} $ $(a) $() $(PATH)"),
        ("$(A) $(A $$", "a $(A $"),
        ("$($(A))", "$($(A))"),
        ("$(EARLY)", "$(LATE)"),
        ("[$(EMPTY)]", "[]"),
        ("--format={{.Names}}", "--format={{.Names}}"),
        pytest.param("$(" * 500_000, "$(" * 500_000, id="never closed"),
    ],
)
def test_references_are_expanded_by_kubernetes_rules(load, text, expanded):
    variables = env(A="a", EARLY="$(LATE)", LATE="late", EMPTY=None)
    assert load(pod(args=[text], env=variables)).pods[0].containers[0].args[1] == expanded


@pytest.mark.parametrize(
    ("sections", "own", "request_", "limit"),
    [
        ({"max": 4}, {}, 4, 4),
        ({"max": 4, "default": 2, "min": 1}, {}, 2, 2),
        ({"min": 1}, {}, 1, None),
        ({"default": 2, "defaultRequest": 1}, {"limits": 3}, 3, 3),
        ({"default": 2, "maxLimitRequestRatio": 4}, {"requests": 0.5}, 0.5, 2),
        ({"defaultRequest": 1}, {"requests": 0}, 0, None),
    ],
)
def test_a_limit_range_fills_in_what_a_container_lacks(load, sections, own, request_, limit):
    sections, own = ({key: {"cpu": n} for key, n in d.items()} for d in (sections, own))
    elsewhere = thing("Pod", pod()["spec"], namespace="other")
    here, there = load(pod(resources=own), elsewhere, limit_range(**sections)).pods
    expected = Resources(requests={"cpu": request_}, limits={"cpu": limit})
    assert (here.containers[0].resources, there.containers[0].resources) == (expected, Resources())


def test_the_tightest_of_a_namespaces_quotas_holds(load):
    cluster_only = {"services": 1, "gold.storageclass.storage.k8s.io/requests.storage": "1Gi"}
    assert load(
        thing("ResourceQuota", {"hard": {"cpu": 2, "hugepages-2Mi": 0, **cluster_only}}, "a"),
        thing("ResourceQuota", {"hard": {"requests.cpu": 3, "requests.a.io/b": 1}}, "b"),
    ).quotas == {"default": {"requests.cpu": 2, "requests.hugepages-2Mi": 0, "requests.a.io/b": 1}}


C = "Pod default/p: spec.containers[0]"
CPU = {"requests": {"cpu": 1}, "limits": {"cpu": 3}}
DOUBLING = env(V0="x" * 100, **{f"V{i + 1}": f"$(V{i})$(V{i})" for i in range(40)})
# fmt: off
BAD = [
    ([pod(command="run it")], f"{C}.command: must be a list, not 'run it'"),
    ([pod(args=["-p", 80])], f"{C}.args[1]: must be text, not 80. Put it in quotes"),
    ([pod(args=["a\0"])], f"{C}.args[0]: 'a\\x00' holds a character"),
    ([pod(args=["{{ .Values.x }}"])], "helm template"),
    ([pod(args=["{{ quote $.Values.x }}"])], "helm template"),
    ([pod(args=['{{- include "a" . }}'])], "helm template"),
    ([pod(env=[{"name": "A", "resources": CPU}])], f"{C}.env[0]: unknown field 'resources'"),
    ([pod() | {"resources": CPU}], "Pod default/p: resources: is indented too little"),
    ([thing("ResourceQuota", None) | {"hard": {"cpu": 1}}], "hard: is indented too little"),
    ([thing("ResourceQuota", {"hard": None, "cpu": 1})], "spec: unknown field 'cpu'"),
    ([thing("LimitRange", {"limit": []})], "Did you mean 'limits'"),
    ([limit_range(default=None, cpu=1)], "spec.limits[0]: unknown field 'cpu'"),
    ([templated("Job", suspend="true")], "spec.suspend: must be true or false"),
    ([pod(name="x-{{ x }}")], "helm template"),
    ([pod(name="\x1b[2J")], f"{C}.name: '\\x1b[2J' is not a name"),
    ([pod(env=env(DEBUG=True))], f"{C}.env[0].value: must be text"),
    ([pod(env={"A": "b"})], f"{C}.env: must be a list, not a mapping"),
    ([pod(env=env(**{"A=B": ""}))], f"{C}.env[0].name: must be a variable's name"),
    ([pod(env=[{"name": "A", "valueFrom": {"x": 1}}])], f"{C}.env[0].valueFrom: unknown field 'x'"),
    ([pod(env=[{"name": "A", "vaule": "b"}])], "Did you mean 'value'"),
    ([pod(envFrom=[{}])], f"{C}.envFrom[0]: must have exactly one of"),
    ([pod(env=DOUBLING)], "expand to over 16,777,216 characters"),
    ([pod(resource=CPU)], f"{C}: unknown field 'resource'. Did you mean 'resources'"),
    ([pod(resources=None, limits={"cpu": 1})], f"{C}.limits: belongs under"),
    ([pod(resources={"limits": {"memory": "1GB"}})], f"{C}.resources: limits.memory: '1GB'"),
    ([pod(resources=[1])], f"{C}.resources: resources must be a mapping"),
    ([pod({"containers": []})], "spec.containers: is missing"),
    ([pod({"initContainers": [container()]})], f"{C}.name: two containers are named 'c'"),
    ([pod(), pod()], "items[1]: Pod default/p is defined twice"),
    ([pod() | {"metadata": None}], "document 1: items[0].metadata.name: is missing"),
    ([pod() | {"kind": "pod"}], "Did you mean 'Pod'"),
    ([thing("ResourceQouta", {})], "items[0].kind: unknown kind 'ResourceQouta'. Did you mean"),
    ([thing("Configmap", {})], "Did you mean 'ConfigMap'"),
    ([thing("Resource Quota", {})], "items[0].kind: 'Resource Quota' is not a name"),
    ([{"hub": {}}], "items[0]: has no 'kind'"),
    ([templated("Job", completions="3")], "Job default/p: spec.completions: must be a whole number"),
    ([templated("Job", completionMode="indexed")], "must be Indexed or NonIndexed"),
    ([templated("Deployment", replicas=-1)], "spec.replicas: must be from 0"),
    ([templated("Deployment", replica=2)], "Did you mean 'replicas'"),
    ([templated("Deployment", replicas=10**9)], "more than 100,000 containers"),
    ([thing("ResourceQuota", {"hard": {"limit.cpu": 1}})], "spec.hard: unknown quota 'limit.cpu'"),
    ([limit_range(max={"cpus": 1})], "LimitRange default/r: spec.limits[0].max: unknown resource"),
    ([limit_range(defaults={"cpu": 1})], "Did you mean 'default'"),
    ([limit_range("container")], "type: must be Container, Pod or"),
    ([limit_range(max={f"a.io/{i}": 1 for i in range(17)})], "16 resources at most"),
    ([pod(resources={"requests": {"cpu": 2}}), limit_range(default={"cpu": 1})], f"{C}.resources: with the LimitRange's defaults, requests.cpu (2) is more"),
    ([pod(resources=CPU), limit_range(min={"cpu": 2})], "needs requests.cpu of at least 2, and it is 1"),
    ([pod(resources=CPU), limit_range(max={"cpu": 9}), limit_range(name="s", max={"cpu": 2})], "needs limits.cpu of at most 2, and it is 3"),
    ([pod(resources=CPU), limit_range(maxLimitRequestRatio={"cpu": 2.5})], "at most 2.5 times the request"),
    ([pod({"containers": [container(name=n, resources=CPU) for n in "ab"]}), limit_range("Pod", max={"cpu": 5})], "Pod default/p: spec: the LimitRange needs limits.cpu of at most 5, and it is 6"),
    ([pod({"containers": [container(name="a", resources=CPU), container(resources={"requests": {"cpu": 9}})]}), limit_range("Pod", max={"cpu": 5})], "needs requests.cpu of at most 5, and it is 10"),
    ([pod({"containers": [container(name="a", resources=CPU), container(resources={"requests": {"cpu": 9}})]}), limit_range("Pod", min={"cpu": 5})], "needs limits.cpu of at least 5, and it is 3"),
    ([thing("CronJob", {"suspended": True, "jobTemplate": templated("Job")})], "Did you mean 'suspend'"),
]
# fmt: on


@pytest.mark.parametrize(("documents", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_with_the_place_and_the_cause(load, tmp_path, documents, cause):
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        load(*documents)
    assert str(caught.value).startswith(f"{tmp_path / 'file.yaml'}: ")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
UNREADABLE = {
    "is empty": "# Nothing.\n---\n",
    "Markdown fence": "```yaml\nkind: Pod\n```",
    "no-break space": "kind:\xa0Pod\nspec: {}",
    "line 2, column 1.*indented with a tab": "kind: Pod\n\tspec: {}",
    "line 2, column 1: duplicate key 'kind'": "kind: Pod\nkind: Job",
    "duplicate key 'kind'": '{"kind": "Pod", "kind": "Job"}',
    "Docker Compose": "services: {web: {image: a}}",
    "helm template": "kind: Pod\nmetadata:\n  name: {{ .Release.Name }}\n",
    "not text": b"kind: caf\xe9",
    "that Kubernetes does not have": "!!python/object/apply:os.getpid []",
    "not a valid value for its tag": "a: !!python/name:os.getpid x",
    "larger than 32 MiB": "#" * (32 * 2**20 + 1),
    "aliases ... add more than": LAUGHS,
    "add more than 250,000 values": f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 1000}]",
    "does not name an earlier, complete value": "&a [*a]",
    "(64 deep|nesting depth)": "a: " + "[" * 100_000,
    "more than 64 deep": "[" * 65 + "]" * 65,
    "document 1: must be a mapping": "just words",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_file_that_cannot_be_read_safely_is_refused(load, cause):
    with pytest.raises(ValueError, match=f"file.yaml: .*{cause}"):
        load(UNREADABLE[cause])


def test_json_needs_no_extra_and_yaml_asks_for_it(load, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert len(load(AS_LIST).pods) == 2
    with pytest.raises(ValueError, match="'yaml' extra"):
        load(TEXT)
