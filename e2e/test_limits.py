"""What a container can and cannot do with its slice, as the mock GPU recorded it."""

from pytest import approx

from e2e.tenant import GIB, IDLE, held_to, model, workload
from gpuslice.sandbox import manifests


def test_memory_beyond_the_slice_is_refused_while_the_neighbours_go_on(tenant, nodes):
    tenant.start("neighbour", workload("busy", "--memory=2Gi"), memory="5Gi", compute=25)
    tenant.start("greedy", workload("allocate", "3Gi", "3Gi", "--hold=inf"), memory="5Gi", compute=25)
    tenant.output("neighbour", until="busy")
    device, granted, refused, _ = tenant.output("greedy", until="holding")
    assert (device["total"], granted["event"]) == (5 * GIB, "allocated")
    assert refused["error"] == "CUDA_ERROR_OUT_OF_MEMORY"

    node, gpu = tenant.gpu_of("greedy")
    uses = nodes.uses(node, 1)[gpu]
    assert 3 * GIB < uses["greedy"].memory <= 5 * GIB
    assert uses["neighbour"].memory > 2 * GIB
    assert uses["neighbour"].time > 50


def test_two_namespaces_on_one_gpu_get_their_25_and_75(new_tenant, nodes):
    tenants = {"small": new_tenant(), "large": new_tenant()}
    for name, compute in (("small", 25), ("large", 75)):
        tenants[name].start(name, workload("busy"), memory="5Gi", compute=compute)
    for name, tenant in tenants.items():
        tenant.output(name, until="progress")

    node, gpu = tenants["small"].gpu_of("small")
    times = {name: use.time for name, use in nodes.uses(node, 5)[gpu].items()}
    busy = sum(times.values())
    assert busy > 70
    assert {name: 100 * time / busy for name, time in times.items()} == approx(
        {"small": 25, "large": 75}, abs=5
    )

    tenants["large"].kubectl("delete", "pod", "large")
    assert nodes.uses(node, 2)[gpu]["small"].time > 60
    assert tenants["small"].allocate("small", "3Gi", "3Gi") == ["allocated", "refused"]


def test_a_whole_gpu_runs_without_the_shim(tenant):
    tenant.start("whole", workload("allocate", "20Gi", "--hold=inf"), selector=model("L4"))
    tenant.start("slice", workload("info", "--hold=inf"), memory="1Gi")
    assert tenant.output("whole", until="holding")[1]["event"] == "allocated"
    tenant.output("slice", until="holding")

    assert "libgpuslice" not in tenant.kubectl("exec", "whole", "--", "cat", "/proc/1/maps")
    assert "libgpuslice" in tenant.kubectl("exec", "slice", "--", "cat", "/proc/1/maps")


def test_two_claims_in_one_container_each_keep_their_own_limit(tenant):
    tenant.apply(
        manifests.template("big", "6Gi", 10, selector=model("A100")),
        manifests.template("little", "2Gi", 10, selector=model("L4")),
        manifests.pod("both", ["big", "little"], IDLE),
    )
    tenant.wait_until_ready("both")
    devices = sorted(tenant.execute("both", *workload("info")), key=lambda device: device["total"])
    assert [(device["total"], "L4" in device["name"]) for device in devices] == [
        (2 * GIB, True),
        (6 * GIB, False),
    ]
    answers = [tenant.allocate("both", "4Gi", f"--device={device['ordinal']}") for device in devices]
    assert answers == [["refused"], ["allocated"]]


def test_limits_hold_for_a_restricted_pod_with_an_empty_environment(tenant, nodes):
    tenant.kubectl("label", "namespace", tenant.namespace, "pod-security.kubernetes.io/enforce=restricted")
    bare = ["sh", "-c", 'program=$(command -v "$0"); exec env -i "$program" "$@"']
    pod = manifests.pod("bare", ["slice"], [*bare, *workload("busy")])
    pod["spec"]["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 4242,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    tenant.apply(manifests.template("slice", "4Gi", 10, config={"computeLimit": 40}), pod)
    tenant.wait_until_ready("bare")
    tenant.output("bare", until="progress")
    assert tenant.kubectl("exec", "bare", "--", "cat", "/proc/1/environ") == ""

    assert tenant.allocate("bare", "2Gi", "2Gi", prefix=bare) == ["allocated", "refused"]
    node, gpu = tenant.gpu_of("bare")
    assert nodes.uses(node, 3)[gpu]["bare"].time == held_to(40)
