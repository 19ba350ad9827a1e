"""Decoded objects share their equal parts, and nothing else about them changes."""

import json
import tracemalloc

import msgspec
import pytest

from gpuslice.api import interning
from gpuslice.api.core import Pod
from gpuslice.api.decode import convert, decode
from gpuslice.api.resource import ResourceClaim, ResourceSlice
from tests.scheduling.builders import ask, claim, gpus, resource_slice


def decoded(plain, kind):
    return decode(json.dumps(plain).encode(), kind)


def replica(name, **metadata):
    containers = [{"name": "main", "resources": {"requests": {"cpu": "4"}}}]
    return {
        "metadata": {"name": name, "labels": {"app": "train"}, **metadata},
        "spec": {"containers": containers, "tolerations": [{"key": "gpu"}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }


def test_replicas_share_their_containers_and_labels():
    one, other = decoded(replica("one"), Pod), decoded(replica("other"), Pod)
    assert one.spec.containers is other.spec.containers
    assert one.metadata.labels is other.metadata.labels
    assert (one, other) == (convert(replica("one"), Pod), convert(replica("other"), Pod))


def test_claims_share_their_spec():
    one, other = (decode(msgspec.json.encode(claim(ask(memory="8Gi"))), ResourceClaim) for _ in range(2))
    assert one.spec is other.spec


def test_gpus_share_their_capacity_and_equal_attributes():
    published = resource_slice(gpus(2))
    again = decode(msgspec.json.encode(published), ResourceSlice)
    one, other = again.spec.devices
    assert one.capacity is other.capacity
    assert one.attributes["productName"] is other.attributes["productName"]
    assert again == published


def test_parts_of_different_types_with_the_same_json_stay_apart():
    plain = {"spec": {"containers": [{"name": "x"}], "resourceClaims": [{"name": "x"}]}}
    assert decoded(plain, Pod) == convert(plain, Pod)


@pytest.mark.parametrize("value", [1, 1.0, True, "1"])
def test_parameters_that_python_finds_equal_keep_their_types(value):
    def parameter(given):
        config = [{"opaque": {"driver": "other", "parameters": {"n": given}}}]
        typed = decoded({"spec": {"devices": {"config": config}}}, ResourceClaim)
        return typed.spec.devices.config[0].opaque.parameters["n"]

    assert parameter(1) == 1
    assert type(parameter(value)) is type(value)


@pytest.mark.parametrize(("size", "count"), [(4000, 8000), (200_000, 200)])
def test_objects_that_all_differ_leave_a_bounded_table_behind(size, count):
    tracemalloc.start()
    try:
        for number in range(count):
            decoded(replica("pod", annotations={"note": f"{number:{size}}"}), Pod)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 << 20


def test_a_limited_table_keeps_little_of_objects_that_have_gone():
    interning.limit_table(64 << 10)
    tracemalloc.start()
    try:
        for number in range(1000):
            decoded(replica("pod", annotations={"note": f"{number:1000}"}), Pod)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        interning.limit_table(interning._MAX_TABLE_BYTES)
    assert peak < 256 << 10
