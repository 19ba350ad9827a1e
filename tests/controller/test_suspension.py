"""Suspension on a real API server with hollow nodes, where the test answers for the node."""

import time

import pytest

from gpuslice.api.names import SUSPEND
from gpuslice.sandbox.chart import NAMESPACE
from tests.controller.manifests import gpu_queue
from tests.controller.test_resizing import entry, rewrite, start

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]


def report(node, tenant, name, generation=0, **activity):
    """Writes the activity, and the answer to the `generation`, once the controller has written that."""

    def change(found):
        found["data"]["activity"] = {"generation": generation, **activity}
        applied = {"type": "Applied", "status": "True", "reason": "Test", "message": ""}
        applied |= {"observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z"}
        others = [each for each in found.get("conditions") or [] if each["type"] != "Applied"]
        found["conditions"] = [*others, applied] if generation else others
        return "watchIdle" in found["data"] and found["data"].get("generation", 0) == generation

    rewrite(node, tenant, name, change)


def test_an_idle_slice_is_suspended_and_lent_and_its_borrower_is_evicted_when_it_wakes(
    plane, tenant, add_hollow_nodes
):
    add_hollow_nodes(gpus="1xL4")
    node = plane.kubeconfig_for(NAMESPACE, "gpuslice-node")
    plane.apply(gpu_queue("lab", tenant, idle={"after": "2s", "action": "suspend"}))
    tenant.until(lambda: "status" in plane.get("gpuqueue", "lab"), "the queue")
    start(tenant, "owner", compute=80)
    tenant.bound("owner")
    report(node, tenant, "owner", idleSince=int(time.time()) - 60)
    assert "It will be suspended at" in tenant.event("owner", "GpuIdle")
    report(node, tenant, "owner", 1, suspended=True)
    assert "idle for 2s" in tenant.event("owner", "SliceSuspended")

    start(tenant, "borrower", compute=80)
    tenant.bound("borrower")
    report(node, tenant, "borrower", obstacle="ManagedMemory")
    report(node, tenant, "owner", 1, suspended=True, waitingSince=time.time())
    tenant.event("borrower", "Displaced")
    report(node, tenant, "owner", 2, runningSince=int(time.time()))
    assert list(tenant.nodes()) == ["owner"]
    tenant.event("owner", "SliceResumed")

    tenant.kubectl("annotate", "pod", "owner", f"{SUSPEND}=hold")
    tenant.until(
        lambda: entry(tenant, "owner")["data"].get("suspension", {}).get("cause") == "Held", "the hold"
    )
    plane.kubectl("delete", "gpuqueue", "lab")
