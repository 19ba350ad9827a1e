"""The example of an elastic gang, against a real control plane and Job controller."""

from pathlib import Path

import pytest
import yaml

from gpuslice.commands.drain.evictions import with_peers
from tests.controller.manifests import gpu_queue, pod, request, template
from tests.controller.test_jobs import as_admin, failures
from tests.controller.test_queues import install

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]

EXAMPLE = Path(__file__).parents[2] / "claims" / "elastic-job.yaml"
WHOLE = template("whole", request())


@pytest.fixture(scope="module")
def values():
    return {"controller.reclaim": {"minRunTime": "0s"}}


def running(tenant, *indices):
    """Waits until just these workers run, and returns their names."""

    def found():
        pods = (each["metadata"] for each in tenant.get("pods") if each["status"]["phase"] == "Running")
        live = (each for each in pods if "deletionTimestamp" not in each and "labels" in each)
        names = {
            int(each["labels"]["batch.kubernetes.io/job-completion-index"]): each["name"] for each in live
        }
        return names.keys() == set(indices) and [names]

    return tenant.until(found, f"workers {indices} to run")[0]


def test_a_job_shrinks_for_an_owner_and_for_its_own_queue_and_grows_back(
    tenant, new_tenant, add_hollow_nodes
):
    add_hollow_nodes(gpus="4xL4")
    owner = new_tenant("owner")
    install(tenant, gpu_queue("red", tenant), gpu_queue("blue", owner, guarantee=4))
    tenant.apply(WHOLE, *yaml.safe_load_all(EXAMPLE.read_text()))
    first = running(tenant, 0, 1, 2, 3)

    async def lost_to_drains(client, pods):
        pods = sorted(pods, key=lambda each: each.metadata.name)
        return [len(await with_peers(client, due[0], due)) for due in (pods[:1], pods[1:], pods[1:3])]

    assert as_admin(tenant, lost_to_drains) == [4, 4, 1]

    owner.apply(WHOLE, pod("urgent", "whole"))
    owner.bound("urgent")
    assert "GPUQueue blue is guaranteed them. Its gang" in tenant.event(first[3], "GangShrunk")
    tenant.apply(pod("notebook", "whole"))
    tenant.bound("notebook")
    assert "to make room for pod" in tenant.event(first[2], "GangShrunk")
    assert running(tenant, 0, 1) == {0: first[0], 1: first[1]}

    def successors():
        return [each["metadata"]["name"] for each in tenant.get("pods") if not each["spec"].get("nodeName")]

    tenant.told(tenant.until(successors, "a successor")[0], "beyond the minimum of gang")

    owner.kubectl("delete", "pod", "urgent")
    tenant.kubectl("delete", "pod", "notebook")
    again = running(tenant, 0, 1, 2, 3)
    assert ([again[0], again[1]], failures(tenant)) == ([first[0], first[1]], {})

    owner.apply(template("three", request(count=3)), pod("large", "three"))
    owner.bound("large")
    assert all(tenant.event(name, "Reclaimed") for name in again.values())
    assert failures(tenant) == {}
    tenant.plane.kubectl("delete", "gpuqueues", "--all")
