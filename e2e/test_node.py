"""What a node keeps, and what it gives back."""

from e2e.tenant import held_to, model, workload
from gpuslice.sandbox import manifests
from gpuslice.sandbox.processes import wait_for


def claim_uid(tenant):
    (claim,) = tenant.get("resourceclaims")
    return claim["metadata"]["uid"]


def test_deleting_a_pod_frees_its_slice_and_its_files(tenant, nodes):
    tenant.start("first", workload("allocate", "70Gi", "--hold=inf"), memory="75Gi", compute=90)
    tenant.output("first", until="allocated")
    (node, gpu), uid = tenant.gpu_of("first"), claim_uid(tenant)
    assert {path.split("/")[2] for path in nodes.traces(node, uid)} == {"cdi", "plugin"}

    tenant.kubectl("delete", "pod", "first")
    wait_for(lambda: not tenant.get("resourceclaims"), "its claim to go")
    assert nodes.traces(node, uid) == []
    assert nodes.uses(node, 0.01)[gpu] == {}

    same_gpu = f'device.attributes["gpuslice.dev"].index == {gpu.removeprefix("gpu-")} && {model("A100")}'
    second = manifests.pod("second", ["again"], workload("allocate", "70Gi", "--hold=inf"))
    second["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    tenant.apply(manifests.template("again", "75Gi", 90, selector=same_gpu), second)
    tenant.wait_until_ready("second")
    tenant.output("second", until="allocated")


def test_a_running_pod_keeps_its_work_and_its_limits_when_the_agent_is_killed(tenant, nodes):
    tenant.start(
        "steady", workload("busy", "--memory=2Gi"), memory="4Gi", compute=10, config={"computeLimit": 40}
    )
    tenant.output("steady", until="progress")
    node, gpu = tenant.gpu_of("steady")

    nodes.kill(node, "agent")
    # The 2Gi from before the restart still count.
    assert tenant.allocate("steady", "2Gi", "512Mi") == ["refused", "allocated"]
    assert nodes.uses(node, 3)[gpu]["steady"].time == held_to(40)
    reports = [each["percent"] for each in tenant.output("steady", "progress") if each["event"] == "progress"]
    assert max(reports) < 60
    assert tenant.running() == {"steady"}


def test_a_killed_plugin_leaves_pods_running_and_remembers_their_claims(tenant, nodes):
    tenant.start("steady", workload("busy"), memory="4Gi", compute=10)
    tenant.output("steady", until="busy")
    (node, gpu), uid = tenant.gpu_of("steady"), claim_uid(tenant)

    nodes.kill(node, "plugin")
    newcomer = manifests.pod("newcomer", ["steady"], workload("info", "--hold=inf"))
    newcomer["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    tenant.apply(newcomer)
    tenant.wait_until_ready("newcomer")
    assert nodes.uses(node, 1)[gpu]["steady"].time > 50
    assert tenant.allocate("steady", "5Gi") == ["refused"]

    tenant.kubectl("delete", "pod", "steady")
    assert nodes.traces(node, uid) == []
