"""A slice under containerd 1.7. The suite in e2e/ runs under containerd 2."""

import pytest

from e2e.tenant import GIB, Tenant, workload
from gpuslice.sandbox import containerd, lifecycle
from tests.cluster import skip_if_unavailable

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def test_a_pod_is_held_to_its_slice(tmp_path):
    shape = lifecycle.Shape(
        nodes=1, gpus="L4", containerd=containerd.OLDER, settings=("controller.replicas=1",)
    )
    with skip_if_unavailable(), lifecycle.running(tmp_path, shape) as state:
        (node,) = state.cluster.get("nodes")
        assert node["status"]["nodeInfo"]["containerRuntimeVersion"].startswith("containerd://1.7.")
        with Tenant(state.cluster, "tenant") as tenant:
            tenant.start("greedy", workload("allocate", "3Gi", "3Gi", "--hold=inf"), memory="5Gi")
            device, granted, refused, _ = tenant.output("greedy", until="holding")
    assert (device["total"], granted["event"], refused["event"]) == (5 * GIB, "allocated", "refused")
