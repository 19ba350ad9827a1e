"""Converted requests, on a real control plane whose cards have two sizes."""

import pytest
import yaml

from gpuslice.sandbox.chart import local_controller
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from tests.check.samples import as_yaml
from tests.controller.manifests import Tenant
from tests.convert.builders import limited, old_pod, workload

pytestmark = pytest.mark.cluster

QUARTER = old_pod(
    {"name": "main", "image": "none"},
    annotations={"gpu-fraction": "0.25"},
    schedulerName="kai-scheduler",
    restartPolicy="Never",
)


@pytest.fixture(scope="module")
def controller(plane):
    with hollow_nodes(plane, Hollow(gpus="1xA100,1xL4")), local_controller(plane):
        yield


@pytest.fixture
def tenant(controller, plane, namespace):
    yield (tenant := Tenant(plane, namespace))
    tenant.clear_out()


def test_the_command_asks_the_cluster_and_four_quarters_fill_each_card(gpuslice, tenant):
    job = workload("Job", QUARTER, "batch/v1", parallelism=8)
    ran = gpuslice("convert", "-", f"--kubeconfig={tenant.plane.kubeconfig}", stdin=as_yaml(job))
    assert (ran.status, "the cluster's GPUs: NVIDIA A100" in ran.err) == (0, True)
    tenant.apply(*yaml.safe_load_all(ran.out))
    tenant.all_bound(8)
    assert list(tenant.slices_per_gpu().values()) == [4, 4]
    assert len({each["consumedCapacity"]["memory"] for each in tenant.results()}) == 2


def test_a_namespace_takes_kais_annotations_and_volcanos_resources(tenant):
    tenant.plane.kubectl("label", "namespace", tenant.namespace, "gpuslice.dev/convert=true")
    kai = QUARTER | {"metadata": {"name": "kai", "annotations": {"gpu-memory": "1000"}}}
    volcano = old_pod(limited(**{"volcano.sh/vgpu-memory": 2000}), schedulerName="volcano")
    for _ in range(2):  # The second time puts back what was converted.
        tenant.kubectl("apply", "-f-", stdin=as_yaml(kai, volcano))
    tenant.all_bound(2)
    assert {each["consumedCapacity"]["memory"] for each in tenant.results()} == {"1000Mi", "2000Mi"}
