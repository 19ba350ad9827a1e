"""`gpuslice check` warns of topology annotations with which a workload would never start."""

import json

import pytest

from tests.agreement.oracle import manifest
from tests.check.samples import claim, device_class, gpu_slice

REQUIRED, SIZE = "gpuslice.dev/required-topology", "gpuslice.dev/gang-size"
TEMPLATE = manifest("ResourceClaimTemplate", "gpu", spec={"spec": claim()["spec"]})
WORLD = [
    device_class(),
    TEMPLATE,
    gpu_slice(),
    json.loads(json.dumps(gpu_slice()).replace("node-a", "node-b")),
]
NODES = [
    {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"example.com/rack": name}},
        "status": {"allocatable": {"pods": "99"}},
    }
    for name in ("node-a", "node-b")
]


def workload(*annotations, kind="Job"):
    spec = {
        "containers": [{"name": "main"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}],
    }
    parts = [{"template": {"metadata": {"annotations": each}, "spec": spec}} for each in annotations]
    return {"apiVersion": "x/v1", "kind": kind, "metadata": {"name": "train"}, "spec": {"parts": parts}}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (workload({REQUIRED: "example.com/rack", SIZE: "3"}), "room for more than 2 of its 3 members"),
        (workload({REQUIRED: "example.com/rak", SIZE: "2"}), "did you mean example.com/rack?"),
        (workload({REQUIRED: "example.com/rack"}), "its pods are no gang: add gpuslice.dev/gang-size"),
        (workload({"kueue.x-k8s.io/podset-slice-size": "2"}), "add what is missing"),
        (
            workload({REQUIRED: "example.com/rack"}, {REQUIRED: "kubernetes.io/hostname"}, kind="JobSet"),
            "give them all the same",
        ),
    ],
)
def test_a_mistake_gets_one_warning(check, given, words):
    (line,) = [each for each in check([*WORLD, *NODES, given]).err.splitlines() if "warning" in each]
    assert "train (0.yaml:" in line and words in line


def test_a_slice_by_annotation_counts_as_a_gpu(check):
    job = workload({REQUIRED: "example.com/rack", SIZE: "3", "gpuslice.dev/memory": "1Gi"})
    del job["spec"]["parts"][0]["template"]["spec"]["resourceClaims"]
    assert "more than 2 of its 3 members" in check([*WORLD, *NODES, job]).err


def test_a_gang_that_fits_gets_none_nor_does_any_label_if_no_node_is_known(check):
    assert "warning" not in check([*WORLD, *NODES, workload({REQUIRED: "example.com/rack", SIZE: "2"})]).err
    assert "warning" not in check([*WORLD, workload({REQUIRED: "row", SIZE: "9"})]).err
