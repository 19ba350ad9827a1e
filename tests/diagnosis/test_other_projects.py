"""`doctor` on a real control plane and controller, beside the objects that other projects keep there."""

import json
from unittest.mock import patch

import pytest

from gpuslice.commands.doctor.checks import CHECKS
from gpuslice.sandbox import chart
from gpuslice.sandbox.hollow import Hollow, hollow_nodes
from tests.cli.running import gpuslice
from tests.controller import manifests
from tests.controller.manifests import Tenant, device_class, labelled, request, template
from tests.diagnosis import other_projects as theirs
from tests.docs.pages import TOP, Page

pytestmark = pytest.mark.cluster

NODE = "hollow-0"
OF_OTHER_PROJECTS = ("gpu-operator", "kueue", "autoscaler", "karpenter", "taints", "trainer", "rank-cpu")
GUIDE = Page(TOP / "docs/guides/kueue.md")
BY_COUNT, BY_MEMORY = (each.text for each in GUIDE.blocks("yaml") if "deviceClassMappings" in each.text)
SMALL = template("small", request(memory="2Gi", compute=10))


@pytest.fixture(scope="module")
def plane(start_plane):
    return start_plane(feature_gates={"DRAExtendedResource": True})


@pytest.fixture(scope="module")
def cluster(plane):
    with chart.local_controller(plane), hollow_nodes(plane, Hollow(gpus="2xL4"), delete=False):
        yield plane


@pytest.fixture
def team(cluster, namespace):
    tenant = Tenant(cluster, namespace)
    tenant.apply(SMALL)
    yield tenant
    tenant.clear_out()


@pytest.fixture(scope="module")
def no_rights(cluster):
    return cluster.kubeconfig_for("default", "default")


@pytest.fixture
def doctor(cluster):
    def run(*checks, kubeconfig=cluster.kubeconfig):
        with patch.dict(CHECKS, {name: CHECKS[name] for name in checks}, clear=True):
            found = gpuslice("doctor", "--json", "--kubeconfig", kubeconfig).json
        assert all(each["mend"] for each in found if each["result"] != "ok")
        return [f"{each['result']}: {each['message']} | {each['mend']}" for each in found]

    return run


def install(cluster, *kinds):
    cluster.apply(*map(theirs.definition, kinds))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def has(findings, *wanted):
    """Each of `wanted` is a result and some words of one finding, and there are no other findings."""
    return len(findings) == len(wanted) and all(
        found.startswith(result) and all(each in found for each in words)
        for found, (result, *words) in zip(findings, wanted, strict=True)
    )


def gang_of_three(team, name, claims, **spec):
    members = (manifests.pod(f"{name}-{index}", claims, **spec) for index in range(3))
    team.apply(*(labelled(each, gang=name, gang_size=3) for each in members))
    for index in range(3):
        team.unschedulable(f"{name}-{index}")


def test_every_check_is_quiet_on_a_cluster_that_has_none_of_them(doctor, team):
    team.apply(manifests.pod("runs", "small"))
    team.running(1)
    assert has(doctor(*OF_OTHER_PROJECTS), *[["ok"]] * len(OF_OTHER_PROJECTS))


def test_a_user_with_no_rights_is_asked_for_none_on_what_is_not_installed(doctor, no_rights):
    assert has(doctor("gpu-operator", "kueue", "karpenter", kubeconfig=no_rights), *[["ok"]] * 3)


def test_kueue_must_map_the_class_and_cover_its_resource(cluster, doctor):
    install(cluster, "ClusterQueue", "Workload")
    assert has(doctor("kueue"), ["ok", "no ClusterQueue"])
    cluster.apply(theirs.cluster_queue("cpu"))
    assert has(doctor("kueue"), ["note", "settings were not read"])
    cluster.create_namespace("kueue-system")
    cluster.apply(*theirs.kueue_manager(), *theirs.kueue_manager(BY_COUNT, namespace="default"))
    unmapped = ["warning", "DeviceClass gpuslice.dev", "ConfigMap kueue-system/kueue-manager-config"]
    assert has(doctor("kueue"), unmapped)
    cluster.apply(*theirs.kueue_manager(BY_COUNT))
    assert has(doctor("kueue"), ["warning", "as nvidia.com/gpu, for which no ClusterQueue has quota"])
    cluster.apply(theirs.cluster_queue("cpu", "nvidia.com/gpu"))
    assert has(doctor("kueue"), ["ok"])
    cluster.apply(*theirs.kueue_manager("resources: [unclosed"))
    assert has(doctor("kueue"), ["unchecked", "kueue-manager-config holds no valid configuration"])


def test_kueues_workloads_are_named_if_refused_miscounted_or_about_to_time_out(cluster, doctor, team):
    install(cluster, "ClusterQueue", "Workload")
    cluster.create_namespace("kueue-system")
    cluster.apply(*theirs.kueue_manager(BY_MEMORY), theirs.cluster_queue("gpuslice.dev/gpu-memory"))
    sliced, annotated = manifests.pod("p", "small"), manifests.pod("p")
    annotated["metadata"]["annotations"] = {"gpuslice.dev/memory": "2Gi"}
    cluster.apply(manifests.nic_class())
    team.apply(
        template("nic", request(device_class="nic")),
        theirs.workload("sliced", sliced, QuotaReserved=("False", "Pending", "insufficient quota")),
        theirs.workload("ended", annotated, Finished=("True", "Succeeded", "")),
        theirs.refused("not-ours", manifests.pod("p", "nic"), "DeviceClass nic is not mapped"),
    )
    assert has(doctor("kueue"), ["ok"])

    cluster.apply(*theirs.kueue_manager(BY_COUNT), theirs.cluster_queue("nvidia.com/gpu"))
    waits = labelled(manifests.pod("waits", "huge"), annotations={"kueue.x-k8s.io/workload": "admitted"})
    team.apply(
        manifests.claim("shared", request()),
        template("huge", request(memory="500Gi")),
        waits,
        theirs.workload("annotated", annotated),
        template("nvidias", request(device_class="gpu.nvidia.com")),
        theirs.refused(
            "unchanged", manifests.pod("p", "nvidias"), "DeviceClass gpu.nvidia.com is not mapped"
        ),
        theirs.refused("direct", manifests.pod("p", claims=["shared"]), "does not support resource claims"),
    )
    team.until(lambda: "gpuslice.dev/waiting" in str(team.get("pod", "waits")), "the pod to be told to wait")
    where = f"Workload {team.namespace}"
    assert has(
        doctor("kueue"),
        ["warning", f"{where}/unchanged: DeviceClass gpu.nvidia.com", "Map the class"],
        ["warning", f"{where}/direct: does not support resource claims", "Name a ResourceClaimTemplate"],
        ["note", f"a whole device for each slice of {where}/sliced |"],
        ["warning", f"{where}/annotated asks for a slice by annotation"],
        ["warning", f"{where}/admitted", "After 30m"],
    )


def test_the_autoscalers_traps_are_named_only_where_it_runs(cluster, doctor, team):
    cluster.kubectl("label", "node", NODE, "k8s.amazonaws.com/accelerator=nvidia-l4")
    team.apply(template("whole", request()))
    gang_of_three(team, "stackable", "small")
    gang_of_three(team, "large", "whole")
    apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    gang_of_three(team, "spread", "small", affinity=affinity)
    assert has(doctor("autoscaler"), ["ok"])

    cluster.apply(theirs.autoscaler_status())
    assert has(
        doctor("autoscaler"),
        ["warning", f"on {NODE}: ", "k8s.amazonaws.com/accelerator", "Take the label off"],
        ["warning", f"gang {team.namespace}/stackable waits", "anti-affinity"],
    )
    cluster.kubectl("label", "node", NODE, "k8s.amazonaws.com/accelerator-")
    team.clear_out()
    assert has(doctor("autoscaler"), ["ok"])

    team.apply(manifests.pod("thin", "small"))
    team.bound("thin")
    assert has(doctor("autoscaler"), ["note", f"on {NODE}: under half"])
    team.apply(manifests.pod("full", "whole"))
    team.bound("full")
    assert has(doctor("autoscaler"), ["ok"])


def test_a_node_pool_that_karpenter_would_have_to_grow_is_named(cluster, doctor, team):
    install(cluster, "NodePool")
    tainted = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
    no_gpus = [{"key": "karpenter.k8s.aws/instance-gpu-count", "operator": "DoesNotExist"}]
    cluster.kubectl("label", "node", NODE, "karpenter.sh/nodepool=gpus")
    cluster.apply(
        theirs.node_pool("cpus", requirements=no_gpus),
        theirs.node_pool("empty", taints=tainted),
        theirs.node_pool("not-ours", {"gpuslice.dev/enabled": "false"}, tainted),
        theirs.node_pool("gpus", replicas=1),
    )
    assert has(doctor("karpenter"), ["ok"])
    cluster.apply(theirs.node_pool("gpus"), theirs.node_pool("labelled", {"gpuslice.dev/enabled": "true"}))
    assert has(doctor("karpenter"), ["warning", "NodePool gpus, labelled for a pod"])
    gang_of_three(team, "waits", "small")
    assert has(doctor("karpenter"), ["warning", "NodePool empty, gpus, labelled for", "3 such pods"])


def test_the_gpu_operators_validator_toolkit_and_dra_mode_are_named(cluster, doctor):
    def policy(enabled, version):
        spec = {"devicePlugin": {"enabled": enabled}, "toolkit": {"enabled": True, "version": version}}
        return theirs.custom("ClusterPolicy", "cluster-policy", **spec)

    install(cluster, "ClusterPolicy", "GPUCluster")
    cluster.kubectl("label", "node", NODE, "nvidia.com/gpu.deploy.operator-validator=true")
    cluster.apply(policy(False, "v1.20.9-ubi9"), theirs.custom("GPUCluster", "gpu-cluster"))
    assert has(doctor("gpu-operator"), ["ok"])

    published = manifests.nic_slice(NODE)
    published["spec"]["driver"] = "gpu.nvidia.com"
    cluster.apply(policy(True, "v1.99.0"), published)
    assert has(
        doctor("gpu-operator"),
        ["warning", f"on {NODE}: ClusterPolicy cluster-policy", "devicePlugin.enabled=false"],
        ["note", "toolkit v1.99.0"],
        ["failed", f"on {NODE}: GPUCluster gpu-cluster"],
    )
    cluster.kubectl("delete", "resourceslice", published["metadata"]["name"])


def test_a_user_who_may_not_read_what_is_installed_gets_no_pass(cluster, doctor, no_rights):
    install(cluster, *theirs.KINDS)
    found = doctor(*OF_OTHER_PROJECTS, kubeconfig=no_rights)
    assert has(found, *[["unchecked", "you may not list"]] * len(OF_OTHER_PROJECTS))


def test_a_pod_that_tolerates_no_gpu_nodes_taint_is_named(cluster, doctor, team):
    cluster.kubectl("taint", "node", NODE, "nvidia.com/gpu=present:NoSchedule")
    try:
        tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
        team.apply(template("huge", request(memory="500Gi")))
        team.apply(manifests.pod("tolerant", "huge", tolerations=tolerations), manifests.pod("no-gpu"))
        assert has(doctor("taints"), ["ok"])
        team.apply(manifests.pod("plain", "small"))
        assert has(doctor("taints"), ["warning", f"pod {team.namespace}/plain does", "of nvidia.com/gpu,"])
    finally:
        cluster.kubectl("taint", "node", NODE, "nvidia.com/gpu-")


def test_a_trainjob_with_a_process_for_each_cpu_is_named(doctor, team):
    def node_of(job, processes, *templates):
        pod = labelled(manifests.pod(job, *templates), {"jobset.sigs.k8s.io/jobset-name": job})
        pod["spec"]["containers"][0]["env"] = [{"name": "PET_NPROC_PER_NODE", "value": processes}]
        return pod

    team.apply(node_of("set", "1", "small"), node_of("auto", "auto", "small"), node_of("on-cpus", "8"))
    assert has(doctor("trainer"), ["ok"])
    team.apply(node_of("miscounted", "8", "small"))
    assert has(doctor("trainer"), ["warning", f"TrainJob {team.namespace}/miscounted", "numProcPerNode to 1"])


def test_the_api_server_is_asked_whether_a_ranks_cpu_can_change(doctor, team):
    options = {"gpuslice.dev/rank-weights": "1", "gpuslice.dev/total-cpu": "2"}
    team.apply(manifests.job("mpi", labelled(manifests.pod("p", "small", cpu=2), annotations=options), 1))
    team.running(1)
    (pod,) = team.get("pods")
    assert has(doctor("rank-cpu"), ["note", pod["metadata"]["name"], "only cpu and memory resources"])
    assert team.get("pods")[0]["spec"] == pod["spec"]
    change = json.dumps({"metadata": {"annotations": {"gpuslice.dev/rebalance": "auto"}}})
    team.kubectl("patch", "pod", pod["metadata"]["name"], "--patch", change)
    assert has(doctor("rank-cpu"), ["warning"])


def test_a_class_of_ours_with_an_extended_resource_is_named(cluster, doctor):
    other = device_class("other", 'device.driver == "example.com"', extendedResourceName="example.com/gpu")
    cluster.apply(other)
    assert has(doctor("classes"), ["ok"])
    ours = device_class("ours", 'device.driver == "gpuslice.dev"', extendedResourceName="nvidia.com/gpu")
    cluster.apply(ours)
    assert has(doctor("classes"), ["ok"], ["warning", "DeviceClass ours has the extendedResourceName nvidia"])
    cluster.kubectl("delete", "deviceclass", "ours", "other")


def test_a_missing_policy_for_slice_annotations_is_named(cluster, doctor):
    cluster.kubectl("delete", "validatingadmissionpolicybinding", "gpuslice-slices")
    assert has(doctor("fence"), ["warning", "gpuslice-slices has no binding", "helm upgrade"], ["ok"])
