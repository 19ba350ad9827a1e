"""Where pods go, and when."""

from collections import Counter

import pytest

from e2e.tenant import IDLE, model, workload
from gpuslice.api.names import GATE
from gpuslice.sandbox import manifests
from gpuslice.sandbox.cluster import CommandFailed
from gpuslice.sandbox.processes import wait_for


def test_four_pods_share_one_gpu_and_the_others_stay_empty(tenant, nodes):
    names = ["a", "b", "c", "d"]
    pods = [manifests.pod(name, ["quarter"], workload("allocate", "1Gi", "--hold=inf")) for name in names]
    tenant.apply(manifests.template("quarter", "5Gi", 25), *pods)
    tenant.wait_until_ready(*names)
    for name in names:
        tenant.output(name, until="holding")

    users = {
        (node, gpu): sorted(uses) for node in nodes.names for gpu, uses in nodes.uses(node, 0.01).items()
    }
    assert len(users) == 8
    assert {gpu: names for gpu, names in users.items() if names} == {tenant.gpu_of("a"): names}


def test_17_halves_at_once_give_two_on_each_gpu_and_one_waits_its_turn(cluster, tenant):
    names = {f"half-{number}" for number in range(17)}
    tenant.apply(manifests.template("half", "10Gi", 50), *(manifests.pod(n, ["half"], IDLE) for n in names))
    wait_for(lambda: len(tenant.running()) >= 16, "16 pods to run", pause=0.5)
    (waiting,) = names - tenant.running()
    assert "8 with too little" in tenant.event(waiting, "NoFit")
    placed = tenant.placements()
    assert Counter(gpu for (gpu,) in placed.values()) == dict.fromkeys(manifests.gpus(cluster), 2)

    leaving = min(placed)
    tenant.kubectl("delete", "pod", leaving, "--wait=false")
    tenant.wait_until_ready(waiting)
    assert [tenant.gpu_of(waiting)] == placed[leaving]


def test_a_cel_selector_picks_the_model(tenant):
    for name in ("a100", "l4"):
        tenant.submit(name, workload("info", "--hold=inf"), memory="1Gi", selector=model(name.upper()))
    tenant.wait_until_ready("a100", "l4")
    for name in ("a100", "l4"):
        assert name.upper() in tenant.output(name, until="holding")[0]["name"]


def test_a_pod_that_drops_its_gate_cannot_get_round_the_controller(tenant):
    """Someone else's gate keeps the controller off, so that both can be dropped in one write."""
    pod = manifests.pod("rogue", ["slice"], IDLE)
    pod["spec"]["schedulingGates"] = [{"name": "example.com/hold"}]
    # kube-scheduler would allocate this. The controller will not, since the limit is out of range.
    tenant.apply(manifests.template("slice", "1Gi", 10, config={"computeLimit": 500}), pod)
    assert {"name": GATE} in tenant.get("pod", "rogue")["spec"]["schedulingGates"]
    tenant.kubectl("patch", "pod", "rogue", "--type=merge", '--patch={"spec": {"schedulingGates": null}}')

    wait_for(lambda: "gpuslice-fence" in tenant.kubectl("events", "--for=pod/rogue"), "the fence")
    assert tenant.placements() == {}
    assert "nodeName" not in tenant.get("pod", "rogue")["spec"]

    (claim,) = tenant.get("resourceclaims")
    result = '{"request": "gpu", "driver": "gpuslice.dev", "pool": "any", "device": "gpu-0"}'
    patch = f'--patch={{"status": {{"allocation": {{"devices": {{"results": [{result}]}}}}}}}}'
    with pytest.raises(CommandFailed, match="only the gpuslice controller"):
        tenant.kubectl(
            "patch", "resourceclaim", claim["metadata"]["name"], "--subresource=status", "--type=merge", patch
        )


def test_a_good_pod_that_drops_its_gate_is_still_placed_by_the_controller(tenant):
    pod = manifests.pod("early", ["slice"], IDLE)
    pod["spec"]["schedulingGates"] = [{"name": "example.com/hold"}]
    tenant.apply(manifests.template("slice", "1Gi", 10), pod)
    tenant.kubectl("patch", "pod", "early", "--type=merge", '--patch={"spec": {"schedulingGates": null}}')
    tenant.wait_until_ready("early")

    (claim,) = tenant.get("resourceclaims", "--show-managed-fields")
    writers = claim["metadata"]["managedFields"]
    (allocator,) = (
        each["manager"] for each in writers if "f:allocation" in each["fieldsV1"].get("f:status", ())
    )
    assert allocator.startswith("gpuslice")


def test_a_bad_selector_or_config_gets_an_event_and_disturbs_no_other_pod(tenant):
    tenant.submit("typo", memory="1Gi", selector='device.attributes["gpuslice.dev"].prodctName == "L4"')
    tenant.submit("limit", memory="1Gi", config={"computeLimit": 500})
    tenant.start("good", memory="1Gi")

    assert "prodctName" in tenant.event("typo", "InvalidSelector")
    assert "computeLimit" in tenant.event("limit", "InvalidSliceConfig")
    assert tenant.running() == tenant.placements().keys() == {"good"}
    assert tenant.get("events", "--field-selector=involvedObject.name=good,type=Warning") == []
