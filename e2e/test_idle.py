"""Idle pods are suspended, lend their room and get it back, on real nodes and under a real kubelet."""

from contextlib import ExitStack

import pytest

from e2e.tenant import model, workload
from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.sandbox import chart, manifests, measure
from gpuslice.sandbox.processes import wait_for


@pytest.fixture
def queued(cluster, new_tenant):
    """Makes a tenant that has a GPUQueue with this spec to itself."""

    def make(**spec):
        name = (tenant := new_tenant()).namespace
        queue = {"metadata": {"name": name}, "spec": {"namespaces": [name], **spec}}
        cluster.apply({"apiVersion": CONFIG_API_VERSION, "kind": "GPUQueue"} | queue)
        stack.callback(cluster.kubectl, "delete", "gpuqueue", name)
        return tenant

    with ExitStack() as stack:
        yield make


def notebook(tenant, name, node, *options, gpu=0, limit=None):
    """Submits a pod with most of one A100, so that no second one fits beside it."""
    selector = f'device.attributes["gpuslice.dev"].index == {gpu} && {model("A100")}'
    pod = manifests.pod(name, [name], workload("notebook", "512Mi", *options))
    pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    if limit:
        pod["spec"]["containers"][0]["resources"]["limits"] = {"memory": limit}
    tenant.apply(manifests.template(name, "60Gi", 50, selector=selector), pod)


def grant(tenant, pod):
    claim = next(each for each in tenant.get("resourceclaims") if each["metadata"]["name"].startswith(pod))
    return next(iter(claim["status"].get("devices", ())), {}).get("data", {})


def suspended_for(tenant, pod):
    found = grant(tenant, pod)
    return found.get("activity", {}).get("suspended") and found.get("suspension", {}).get("cause")


def is_untouched(tenant, pod):
    (status,) = tenant.get("pod", pod)["status"]["containerStatuses"]
    return status["ready"] and not status["restartCount"]


def test_an_idle_pod_lends_its_room_and_its_next_call_takes_it_back_across_restarts(cluster, queued, nodes):
    owner = queued(guarantee=2, idle={"after": "3s", "action": "suspend"})
    guest, node = queued(), nodes.names[0]
    notebook(owner, "open", node)
    notebook(owner, "tight", node, gpu=1, limit="200Mi")
    owner.wait_until_ready("open", "tight")
    for pod in ("open", "tight"):
        owner.output(pod, until="ready")
    wait_for(lambda: suspended_for(owner, "open") == "Idle", "the idle pod to be suspended")
    assert "suspend" in owner.event("open", "GpuIdle") and owner.event("open", "SliceSuspended")
    assert is_untouched(owner, "open")

    notebook(guest, "guest", node, "--every=0.3")
    guest.wait_until_ready("guest")
    guest.output("guest", until="burst")
    assert guest.gpu_of("guest") == owner.gpu_of("open")

    ours = ("--namespace", chart.NAMESPACE, "--wait=false")
    cluster.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=controller", *ours)
    cluster.kubectl("delete", "pod", measure.node_pod(cluster, node), "--namespace", chart.NAMESPACE)
    assert suspended_for(owner, "open") == "Idle", "a restart resumes nothing"

    # The call waits for the new plugin, agent and controller, and then for the borrower to be suspended.
    before = owner.bursts("open")
    owner.kubectl("exec", "open", "--", "sh", "-c", "kill -USR1 1")
    owner.wait_for_burst("open", after=before)
    assert guest.event("guest", "SliceSuspended") and guest.event("guest", "SliceResumed")
    guest.wait_for_burst("guest", after=guest.bursts("guest"))
    assert is_untouched(owner, "open") and is_untouched(guest, "guest")

    seen = grant(owner, "tight")
    assert seen["activity"]["obstacle"] == "PodMemoryLimit" and not seen["activity"].get("suspended")
    assert is_untouched(owner, "tight")
    chart.wait_until_serving(cluster, nodes.names)


def test_kubelet_ends_a_pod_at_its_queues_maximum_run_time(queued):
    tenant = queued(maxRunTime="2s")
    tenant.submit("long", memory="1Gi")
    assert tenant.event("long", "MaxRunTimeExceeded")
    wait_for(lambda: tenant.get("pod", "long")["status"]["phase"] == "Failed", "kubelet to end it")
    assert tenant.get("pod", "long")["status"]["reason"] == "DeadlineExceeded"
