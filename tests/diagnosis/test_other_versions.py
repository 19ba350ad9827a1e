"""The doctor's findings on versions and platforms of other projects, which need no cluster."""

import pytest

from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.commands.diagnosis.objects import Container
from gpuslice.commands.doctor.autoscalers import assess_labels
from gpuslice.commands.doctor.gpu_operator import ClusterPolicy, assess_policy
from gpuslice.commands.doctor.kueue import assess_mappings
from gpuslice.commands.doctor.kueue_setup import parse_setup
from tests.diagnosis.objects import node

GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
MAPPED = "resources: {deviceClassMappings: [{name: gpu, deviceClassNames: [a]}]"


def setup(text="", image="kueue:v0.19.2", *args):
    return parse_setup("ConfigMap c", text, Container(image=image, args=args))


@pytest.mark.parametrize(
    ("given", "counts_claims", "timeout"),
    [
        (("", "kueue:v0.17.3"), False, ""),
        (("", "mirror.example.com:5000/v9.9/kueue:v0.18.0@sha256:1.2"), True, ""),
        (("", "kueue:v0.19.0"), True, "30m"),
        (("", "10.0.0.1/kueue@sha256:abc"), True, "30m"),
        (("", "kueue:v0.16.0", "--feature-gates=A=false,DynamicResourceAllocation=true"), True, ""),
        (("waitForPodsReady: {timeout: 5m}", "kueue:v0.17.0"), False, "5m"),
        (("waitForPodsReady: {enable: false, timeout: 5m}", "kueue:v0.14.0"), False, ""),
        (("featureGates: {DisableWaitForPodsReady: true, KueueDRAIntegration: false}",), False, ""),
        (("\ufeff# all defaults\r\nresources:\r\nwaitForPodsReady:\r\n",), True, "30m"),
    ],
)
def test_kueues_defaults_follow_its_version_and_feature_gates(given, counts_claims, timeout):
    found = setup(*given)
    assert (found.counts_claims, found.pods_ready_timeout) == (counts_claims, timeout)


@pytest.mark.parametrize("text", ["a: [", "- a list", "resources: {deviceClassMappings: 3}", "[" * 5000])
def test_a_configuration_that_cannot_be_read_is_named(text):
    with pytest.raises(BadInput, match=r"^ConfigMap c holds no valid configuration \(.{1,200}\)$"):
        setup(text)


@pytest.mark.parametrize(
    ("given", "classes", "results"),
    [
        (("", "kueue:v0.17.0"), "a", []),
        ((MAPPED + "}",), "ab", ["note", "warning"]),
        ((MAPPED + ", quotaCheckStrategy: IgnoreUndeclared}",), "a", []),
    ],
)
def test_a_mapping_is_asked_for_only_where_kueue_needs_one(given, classes, results):
    assert [each.result for each in assess_mappings(setup(*given), classes, ["cpu"])] == results


@pytest.mark.parametrize(("unready", "size", "stops"), [(3, 3, False), (4, 8, True), (4, 9, False)])
def test_enough_unready_nodes_are_said_to_stop_the_autoscaler(unready, size, stops):
    (found,) = assess_labels([node(str(index), labels=GKE) for index in range(unready)], size)
    assert ("stops altogether" in found.message) == stops
    assert "turn autoscaling off" in found.fix and len(found.nodes) == unready


def test_a_node_that_still_has_the_device_plugin_misleads_neither_autoscaler_nor_validator():
    labels = GKE | {"nvidia.com/gpu.deploy.operator-validator": "true"}
    old, moved = (node(name, labels=labels, **{"nvidia.com/gpu": name}) for name in "20")
    assert [each.nodes for each in assess_labels([old, moved], 2)] == [("0",)]
    policy = convert({"spec": {"toolkit": {"version": "sha256:9.9"}}}, ClusterPolicy)
    assert [each.nodes for each in assess_policy(policy, [old, moved, node("elsewhere")])] == [("0",)]


def test_gkes_label_for_nvidias_dra_driver_is_no_way_round():
    (found,) = assess_labels([node(labels=GKE | {"cloud.google.com/gke-nvidia-gpu-dra-driver": "true"})], 1)
    assert "expect the devices of NVIDIA's DRA driver" in found.message
