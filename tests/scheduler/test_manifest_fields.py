"""What becomes of each field that Kubernetes' API lists for a pod and for a container.

A field is read if it changes the pods that `batch` would run, passed over if it changes nothing,
and refused if it is named in `unresolved`, which makes `batch` refuse the container.
"""

import json

import pytest

from jobctl.scheduler._manifest.blocks import choose_block
from jobctl.scheduler._manifest.documents import read_file
from jobctl.scheduler._manifest.objects import Objects
from jobctl.scheduler._manifest.workloads import read_workloads

POD_READ = {
    "activeDeadlineSeconds": 5,
    "containers": [{"name": "other"}],
    "initContainers": [{"name": "first"}],
    "resources": {"limits": {"memory": "1Gi"}},
    "terminationGracePeriodSeconds": 5,
}
# Read only when a variable asks for them.
POD_READ_ON_REQUEST = {
    "nodeName": "spec.nodeName",
    "serviceAccount": "spec.serviceAccountName",
    "serviceAccountName": "spec.serviceAccountName",
}
POD_PASSED_OVER = """
    affinity automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks
    ephemeralContainers evictionResponders hostAliases hostIPC hostNetwork hostPID hostUsers
    hostname hostnameOverride imagePullSecrets nodeSelector os overhead preemptionPolicy priority
    priorityClassName readinessGates resourceClaims restartPolicy runtimeClassName schedulerName
    schedulingGates schedulingGroup securityContext setHostnameAsFQDN shareProcessNamespace
    subdomain tolerations topologySpreadConstraints volumes
""".split()  # noqa: SIM905
CONTAINER_READ = {
    "args": ["x"],
    "command": ["other"],
    "env": [{"name": "A", "value": "a"}],
    "envFrom": [{"configMapRef": {"name": "settings"}}],
    "name": "other",
    "resources": {"limits": {"cpu": 2}},
    "workingDir": "/srv",
}
CONTAINER_PASSED_OVER = """
    image imagePullPolicy lifecycle livenessProbe ports readinessProbe resizePolicy restartPolicy
    restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath
    terminationMessagePolicy tty volumeDevices volumeMounts
""".split()  # noqa: SIM905
REFUSED = {
    "a sidecar": {"initContainers": [{"name": "c", "restartPolicy": "Always"}]},
    "claims": {"initContainers": [{"name": "c", "resources": {"claims": [{"name": "gpu"}]}}]},
}
ANY_VALUES = ["text", 7, True, [{"name": "x"}], {"resources": {"limits": {"cpu": 9}}}]


@pytest.fixture
def outcome(tmp_path):
    """What `batch` would run and, on request, what `run -f` would enforce."""

    def outcome(pod=(), container=(), *, block=False):
        main = {"name": "main", "command": ["run"], "resources": {"limits": {"cpu": 1}}}
        spec = {"containers": [main | dict(container)], **dict(pod)}
        items = [
            {"kind": "Pod", "metadata": {"name": "p"}, "spec": spec},
            {"kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"A": "a"}},
        ]
        (tmp_path / "pod.json").write_text(json.dumps({"kind": "List", "items": items}))
        file = read_file(tmp_path / "pod.json")
        [found] = read_workloads(Objects([file]))
        return found.pods, found.deadline_seconds, found.grace_seconds, block and choose_block(file)

    return outcome


def test_every_field_of_the_api_is_listed_here():
    client = pytest.importorskip("kubernetes.client")
    pod_fields = {*POD_READ, *POD_READ_ON_REQUEST, *POD_PASSED_OVER}
    assert set(client.V1PodSpec.attribute_map.values()) <= pod_fields
    container_fields = {*CONTAINER_READ, *CONTAINER_PASSED_OVER}
    assert set(client.V1Container.attribute_map.values()) <= container_fields


@pytest.mark.parametrize(
    ("level", "name", "value"),
    [
        *(("pod", *field) for field in POD_READ.items()),
        *(("container", *field) for field in CONTAINER_READ.items()),
    ],
)
def test_a_field_that_is_read_changes_what_runs(outcome, level, name, value):
    found = outcome(**{level: {name: value}})
    assert found != outcome()
    assert not found[0][0].containers[0].unresolved


@pytest.mark.parametrize(("name", "path"), POD_READ_ON_REQUEST.items())
def test_a_field_that_a_variable_asks_for_is_read(outcome, name, path):
    assert outcome({name: 7}) == outcome()
    env = [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}}]
    [pod], *_ = outcome({name: "x"}, {"env": env})
    assert pod.containers[0].env == {"A": "x"}


@pytest.mark.parametrize(
    ("level", "name"),
    [*(("pod", n) for n in POD_PASSED_OVER), *(("container", n) for n in CONTAINER_PASSED_OVER)],
)
def test_a_field_that_is_passed_over_changes_nothing_whatever_it_holds(outcome, level, name):
    expected = outcome(block=True)
    for value in ANY_VALUES:
        assert outcome(**{level: {name: value}}, block=True) == expected


@pytest.mark.parametrize("cause", REFUSED)
def test_a_field_that_needs_a_cluster_is_named(outcome, cause):
    [pod], *_ = outcome(REFUSED[cause])
    assert cause in pod.init_containers[0].unresolved[0]
