import pickle
import re

import pytest

from jobctl import Quantity, QuantityError, Resources

BLOCK = {"requests": {"cpu": "250m", "memory": "10Mi"}, "limits": {"cpu": "500m", "memory": "20Mi"}}
GPU = "nvidia.com/gpu"


def test_a_block_reads_the_same_with_or_without_its_outer_key():
    resources = Resources.from_mapping({"resources": BLOCK})
    assert resources == Resources.from_mapping(BLOCK) == Resources(**BLOCK)
    assert resources.limits == {"cpu": Quantity("500m"), "memory": 20 * 2**20}
    assert resources.to_dict() == BLOCK


@pytest.mark.parametrize(
    "block",
    [None, {}, {"resources": None}, {"limits": None}, {"limits": {"cpu": None}}, {"claims": []}],
)
def test_null_means_unset(block):
    assert Resources.from_mapping(block).to_dict() == {}


def test_a_limit_is_copied_to_a_missing_request_and_never_the_reverse():
    resources = Resources(
        requests={"cpu": 0, "ephemeral-storage": "1G"}, limits={"cpu": 1, "memory": "1Gi"}
    )
    assert resources.to_dict() == {
        "requests": {"cpu": "0", "ephemeral-storage": "1G", "memory": "1Gi"},
        "limits": {"cpu": "1", "memory": "1Gi"},
    }


def test_amounts_are_rounded_up_to_a_thousandth_before_they_are_compared():
    resources = Resources(requests={"cpu": "0.9m"}, limits={"cpu": "0.1m"})
    assert resources.requests == resources.limits == {"cpu": Quantity("1m")}


def test_fractional_bytes_only_draw_a_warning():
    with pytest.warns(UserWarning, match="requests.memory: 100m is not a whole") as caught:
        assert Resources(requests={"memory": "100m"}).requests["memory"] == Quantity("100m")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("block", "qos"),
    [
        ({}, "BestEffort"),
        ({"limits": {"cpu": 0, "memory": 0, GPU: 1}}, "BestEffort"),
        ({"limits": {"cpu": 1, "memory": "1Gi"}}, "Guaranteed"),
        ({"limits": {"cpu": 1}}, "Burstable"),
        ({"requests": {"cpu": 1, "memory": "1Gi"}}, "Burstable"),
        ({"requests": {"cpu": 0}, "limits": {"cpu": 1, "memory": "1Gi"}}, "Burstable"),
        (BLOCK, "Burstable"),
    ],
)
def test_qos_counts_cpu_and_memory_above_zero(block, qos):
    assert Resources.from_mapping(block).qos == qos


@pytest.mark.parametrize(
    "limits",
    [{GPU: "1000m"}, {"hugepages-2Mi": "4Mi", "cpu": 1}, {"kubernetes.io/battery": "500m"}],
)
def test_other_resources_may_have_a_limit_alone(limits):
    assert Resources(limits=limits).requests.keys() == limits.keys()


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"limit": {}}, "unknown key 'limit' in resources. Did you mean 'limits'?"),
        ({"limits": {"Memory": "1Gi"}}, "Did you mean 'memory'?"),
        ({"limits": {"cpus": 1}}, "Did you mean 'cpu'?"),
        ({"limits": {"mem": None}}, "Did you mean 'memory'?"),
        ({"limits": {"gpu": 1}}, f"Did you mean '{GPU}'?"),
        ({"limits": {7: 1}}, "unknown resource 7 in limits. Use one of 'cpu'"),
        ({"cpu": 1}, "'cpu' belongs under 'requests' or 'limits'"),
        ({"resources": None, "limits": {}}, "'limits' beside 'resources'"),
        ({"claims": [{"name": "gpu"}]}, "claims need a Kubernetes cluster"),
        ({"limits": {"cpu": "-1n"}}, "limits.cpu cannot be negative"),
        ({"requests": {"cpu": 2}, "limits": {"cpu": 1}}, "requests.cpu (2) is more than limits"),
        ({"requests": {"cpu": 1}, "limits": {"cpu": 0}}, "more than limits.cpu (0)"),
        ({"limits": {GPU: 0.5}}, "must be a whole number"),
        ({"requests": {GPU: 1}}, "needs an equal limit"),
        ({"requests": {GPU: 1}, "limits": {GPU: 2}}, "needs an equal limit"),
        ({"limits": {f"requests.{GPU}": 1}}, "is not a name like"),
        ({"limits": {"a/b: c\n": 1}}, "is not a name like"),
        ({"limits": {"hugepages-big": 1}}, "unknown resource"),
        ({"limits": {"hugepages-2Mi": "3Mi", "cpu": 1}}, "multiple of the page size"),
        ({"limits": {"hugepages-2Mi": "2Mi"}}, "cpu or memory"),
        ({"requests": {"hugepages-2Mi": "2Mi", "cpu": 1}}, "needs an equal limit"),
    ],
)
def test_what_kubernetes_refuses_is_a_value_error_that_names_the_cause(block, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Resources.from_mapping(block)


def test_a_bad_amount_is_reported_with_its_field():
    with pytest.raises(QuantityError, match=r"limits\.memory: '20MB' is not a quantity"):
        Resources(limits={"memory": "20MB"})


@pytest.mark.parametrize("block", ["cpu=1", {"limits": ["cpu"]}, {"limits": {"cpu": True}}])
def test_the_wrong_shape_is_a_type_error(block):
    with pytest.raises(TypeError, match=r"not (str|list|bool)"):
        Resources.from_mapping(block)


def test_resources_are_frozen():
    limits = {"cpu": 1}
    resources = Resources(limits=limits)
    limits["cpu"] = 2
    with pytest.raises(TypeError):
        resources.limits["cpu"] = Quantity(2)
    with pytest.raises(AttributeError):
        resources.limits = {}
    assert resources.limits == {"cpu": 1}


def test_equal_resources_hash_alike_whatever_their_order_and_notation():
    one = Resources(limits={"cpu": 0.5, "memory": "1Ki"})
    other = Resources(limits={"memory": 1024, "cpu": "500m"})
    assert len({one, other, Resources()}) == 2


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_resources_survive_pickle_and_repr(protocol):
    resources = Resources(**BLOCK)
    assert pickle.loads(pickle.dumps(resources, protocol)) == eval(repr(resources)) == resources


def test_yaml_is_ready_to_paste():
    assert Resources().to_yaml() == "resources: {}\n"
    assert Resources(requests={"memory": "1Gi", "cpu": 1}).to_yaml() == (
        'resources:\n  requests:\n    cpu: "1"\n    memory: 1Gi\n'
    )
