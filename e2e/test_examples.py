"""Every file in claims/ and deviceclasses/ does what its comment says, under `restricted` Pod Security.

A test is named for its file. The examples of one class of tests run at once, each in a namespace of its own.
Those in claims/operators are in test_operators.py.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import msgspec
import pytest
import yaml

from e2e import test_resize
from e2e.tenant import GIB, IDLE, Tenant, held_to, model, workload
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox import manifests
from gpuslice.sandbox.hollow import as_discovered
from gpuslice.sandbox.image import IMAGE
from gpuslice.sandbox.processes import wait_for

ROOT = Path(__file__).parent.parent
HOLD = workload("info", "--hold=inf")


def test_every_example_has_a_test():
    examples = [*ROOT.glob("claims/*.yaml"), *ROOT.glob("deviceclasses/*")]
    assert examples
    scopes = [globals(), *map(vars, (test_resize, TestSlices, TestWholeGpus, TestClasses))]
    tests = {name for scope in scopes for name, each in scope.items() if callable(each)}
    assert [path.name for path in examples if f"test_{path.stem.replace('-', '_')}" not in tests] == []


def test_no_example_draws_a_warning_from_pod_security_or_from_us(tenant):
    restrict(tenant)
    folders = ("--filename", ROOT / "claims", "--filename", ROOT / "deviceclasses")
    assert tenant.kubectl("create", "--dry-run=server", "--warnings-as-errors", *folders)


def restrict(tenant):
    labels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    tenant.kubectl("label", "--overwrite", "namespace", tenant.namespace, *labels)


def read(example):
    return list(yaml.safe_load_all((ROOT / "claims" / f"{example}.yaml").read_text()))


def containers_in(objects):
    specs = (each["spec"].get("template", each)["spec"] for each in objects)
    return [container for spec in specs for container in spec.get("containers", ())]


def apply(tenant, example):
    """As it stands, but for the mock workload in the place of an image that cannot be pulled."""
    objects = read(example)
    for container in containers_in(objects):
        if container["image"] != IMAGE:
            container |= {"image": IMAGE, "command": HOLD}
    restrict(tenant)
    tenant.apply(*objects)


def running(tenant, count):
    return wait_for(lambda: len(pods := sorted(tenant.running())) == count and pods, "the example's pods")


def seen_by(tenant, pod):
    return [each for each in tenant.output(pod, until="holding") if each["event"] == "device"]


@contextmanager
def namespaces(cluster, examples):
    tenants = {name: Tenant(cluster, f"e2e-{name}-{uuid4().hex[:4]}") for name in examples}
    with ThreadPoolExecutor(len(tenants)) as pool:
        list(pool.map(Tenant.__enter__, tenants.values()))
        try:
            yield tenants
        finally:
            list(pool.map(Tenant.__exit__, tenants.values()))


@contextmanager
def started(cluster, *examples):
    """Each has its GPUs before the next asks, so the choosy ones go first."""
    with namespaces(cluster, examples) as tenants:
        for name, tenant in tenants.items():
            apply(tenant, name)
            wait_for(tenant.placements, f"{name} to be allocated")
        yield tenants


@pytest.fixture
def example(request, together):
    """The tenant of the example that the test is named for."""
    return together[request.node.name.removeprefix("test_").replace("_", "-")]


def test_two_lines(tenant):
    apply(tenant, "two-lines")
    (pod,) = running(tenant, 1)
    assert [each["total"] for each in seen_by(tenant, pod)] == [10 * GIB]
    assert tenant.allocate(pod, "8Gi", "4Gi") == ["allocated", "refused"]


class TestSlices:
    @pytest.fixture(scope="class")
    @staticmethod
    def together(cluster):
        names = ("gang-job", "model-by-cel", "whole-gpu", "vllm", "shared-claim", "deployment", "quarter-gpu")
        with started(cluster, *names) as tenants:
            yield tenants

    def test_model_by_cel(self, example):
        (device,) = seen_by(example, *running(example, 1))
        assert "A100" in device["name"]

    def test_whole_gpu(self, example, together):
        (pod,) = running(example, 1)
        (device,) = seen_by(example, pod)
        assert device["total"] > 20 * GIB
        others = (each.placements().values() for each in together.values() if each is not example)
        assert [example.gpu_of(pod)] not in [gpus for placed in others for gpus in placed]

    def test_vllm(self, example):
        (pod,) = running(example, 1)
        (device,) = seen_by(example, pod)
        utilization = float(re.search(r"--gpu-memory-utilization=([0-9.]+)", str(read("vllm")))[1])
        taken = int(device["total"] * utilization)
        assert device["total"] == 12 * GIB >= taken + GIB
        assert example.allocate(pod, str(taken), "2Gi") == ["allocated", "refused"]

    def test_shared_claim(self, example):
        first, second = running(example, 2)
        for pod in (first, second):
            example.output(pod, until="allocated")
        assert len(example.get("resourceclaims")) == 1
        assert example.gpu_of(first) == example.gpu_of(second)
        assert example.allocate(first, "3Gi") == ["refused"]

        example.kubectl("delete", "pod", second)
        assert example.allocate(first, "3Gi", "3Gi") == ["allocated", "refused"]

    def test_deployment(self, example):
        pods = running(example, 3)
        assert [each["total"] for pod in pods for each in seen_by(example, pod)] == [2 * GIB] * 3
        example.kubectl("scale", "deployment", "replicas", "--replicas=1")
        wait_for(lambda: len(example.get("resourceclaims")) == 1, "two slices to be given back")

    def test_quarter_gpu(self, example, nodes):
        (pod,) = running(example, 1)
        assert example.output(pod, until="progress")[0]["total"] == 10 * GIB
        node, gpu = example.gpu_of(pod)
        assert nodes.uses(node, 3)[gpu][pod].time == held_to(60)

    def test_gang_job(self, example):
        pods = running(example, 3)
        assert len({seen_by(example, pod)[0]["uuid"] for pod in pods}) == 3
        assert len({seen_by(example, pod)[0]["name"] for pod in pods}) == 1, "one model comes before one node"

        for pod in pods:
            eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
            path = f"/api/v1/namespaces/{example.namespace}/pods/{pod}/eviction"
            example.cluster.kubectl("create", "--raw", path, "--filename=-", stdin=eviction)
        wait_for(lambda: len(example.running() - set(pods)) == 3, "the gang to start again")
        status = example.get("job", "train")["status"]
        assert (status.get("failed", 0), status.get("succeeded", 0)) == (0, 0)


def test_topology(tenant):
    apply(tenant, "topology")
    assert len({tenant.get("pod", pod)["spec"]["nodeName"] for pod in running(tenant, 2)}) == 1


def test_elastic_job(tenant):
    apply(tenant, "elastic-job")
    assert len({seen_by(tenant, pod)[0]["uuid"] for pod in running(tenant, 4)}) == 4


class TestWholeGpus:
    """The first three take all four A100s."""

    @pytest.fixture(scope="class")
    @staticmethod
    def together(cluster):
        with started(cluster, "nvlink-pair", "at-least-40gi", "a100-or-two-l4s", "memory-only") as tenants:
            yield tenants

    def test_nvlink_pair(self, example, tenant):
        apply(tenant, "nvlink-pair")
        devices = seen_by(example, *running(example, 1))
        assert ["A100" in each["name"] for each in devices] == [True, True]
        assert tenant.event("nvlink-pair", "NoFit")  # Though one node has both its L4s free.

    def test_at_least_40gi(self, example, tenant):
        apply(tenant, "at-least-40gi")
        (device,) = seen_by(example, *running(example, 1))
        assert device["total"] >= 40 * GIB
        assert "selector" in tenant.event("at-least-40gi", "NoFit")

    def test_a100_or_two_l4s(self, example, tenant):
        apply(tenant, "a100-or-two-l4s")
        (device,) = seen_by(example, *running(example, 1))
        assert "A100" in device["name"]
        devices = seen_by(tenant, *running(tenant, 1))
        assert [each["name"] for each in devices] == ["NVIDIA L4"] * 2
        assert devices[0]["uuid"] != devices[1]["uuid"]

    def test_memory_only(self, example):
        (pod,) = running(example, 1)
        assert [each["total"] for each in seen_by(example, pod)] == [4 * GIB]
        assert example.execute(pod, *workload("busy", "--seconds=2"))[-1]["percent"] > 50


def test_torchrun(tenant):
    apply(tenant, "torchrun")
    pods = running(tenant, 2)
    (container,) = containers_in(read("torchrun"))
    flags = dict(each.split("=") for each in container["command"] if "=" in each)
    seen = [{each["uuid"] for each in seen_by(tenant, pod)} for pod in pods]
    assert list(map(len, seen)) == [int(flags["--nproc-per-node"])] * int(flags["--nnodes"])
    assert len(set.union(*seen)) == 8
    first = tenant.get("pod", pods[0])["spec"]
    assert flags["--master-addr"] == f"{first['hostname']}.{first['subdomain']}"
    assert (
        len(tenant.get("pods", f"--selector={selector_of(tenant.get('service', first['subdomain']))}")) == 2
    )


def selector_of(service):
    return ",".join(map("=".join, service["spec"]["selector"].items()))


@pytest.fixture
def queues(cluster):
    path = ROOT / "claims" / "team-queues.yaml"
    cluster.kubectl("apply", "--filename", path)
    wait_for(lambda: all("status" in each for each in cluster.get("gpuqueues")), "the queues' status")
    yield lambda tenant, team: cluster.kubectl("label", "namespace", tenant.namespace, f"team={team}")
    cluster.kubectl("delete", "--filename", path)


def test_team_queues(cluster, queues, new_tenant):
    research, serving, names = new_tenant(), new_tenant(), ["a", "b", "c", "d"]
    queues(research, "research")
    queues(serving, "serving")
    l4 = manifests.template("l4", selector=model("L4"))
    research.apply(l4, *(manifests.pod(name, ["l4"], IDLE) for name in names))
    research.wait_until_ready(*names)
    wait_for(lambda: cluster.get("gpuqueue", "research")["status"]["borrowed"] == 2, "the loan to show")

    serving.start("model", selector=model("L4"))
    (evicted,) = set(names) - research.running()
    assert "GPUQueue serving" in research.event(evicted, "Reclaimed")


def test_notebook(queues, tenant, new_tenant):
    apply(tenant, "notebook")
    assert "guarantee" in tenant.event("notebook", "OverQuota")
    queues(tenant, "research")
    (device,) = seen_by(tenant, *running(tenant, 1))

    colleague = new_tenant()
    queues(colleague, "research")
    its_gpu = f'device.attributes["gpuslice.dev"].uuid.endsWith("{device["uuid"]}")'
    urgent = manifests.pod("urgent", ["its-gpu"], IDLE)
    urgent["spec"]["priorityClassName"] = "system-cluster-critical"
    colleague.apply(manifests.template("its-gpu", selector=its_gpu), urgent)
    assert colleague.event("urgent", "NoFit")
    assert "deletionTimestamp" not in tenant.get("pod", "notebook")["metadata"]


class TestClasses:
    @pytest.fixture(scope="class")
    @staticmethod
    def together(cluster):
        """Each class has a pod for either model, and one of the two may not fit."""
        folder, choosy = ROOT / "deviceclasses", ("any-gpu", "large-memory", "fp8", "ampere")
        cluster.kubectl("create", "--filename", folder)
        try:
            with namespaces(cluster, [path.stem for path in folder.iterdir()]) as tenants:
                spread = manifests.template("slice", "1Gi", 10, device_class="spread")
                tenants["spread"].apply(spread, *(manifests.pod(name, ["slice"], IDLE) for name in "abc"))
                wait_for(lambda: len(tenants["spread"].placements()) == 3, "the spread slices")
                limit = {"computeLimit": 90}
                tenants["capped"].submit(
                    "pod", workload("busy"), memory="1Gi", device_class="capped", config=limit
                )
                for name, card in ((name, card) for name in choosy for card in ("A100", "L4")):
                    tenants[name].submit(card.lower(), memory="1Gi", device_class=name, selector=model(card))
                yield tenants
        finally:
            cluster.kubectl("delete", "--filename", folder)

    def test_any_gpu(self, example):
        assert running(example, 2) == ["a100", "l4"]

    def test_large_memory(self, example):
        assert "selector" in example.event("l4", "NoFit")
        assert running(example, 1) == ["a100"]

    def test_ampere(self, example):
        assert "selector" in example.event("l4", "NoFit")
        assert running(example, 1) == ["a100"]

    def test_fp8(self, example):
        assert "selector" in example.event("a100", "NoFit")
        assert running(example, 1) == ["l4"]

    def test_spread(self, example):
        assert len({example.gpu_of(pod) for pod in running(example, 3)}) == 3

    def test_capped(self, example, nodes):
        example.wait_until_ready("pod")
        example.output("pod", until="progress")
        node, gpu = example.gpu_of("pod")
        assert nodes.uses(node, 3)[gpu]["pod"].time == held_to(30)

    def test_mig(self, example, cluster):
        """The cluster's cards are not cut up, so a node on paper offers one that is. Its pods never start."""
        profile = 'device.attributes["gpuslice.dev"].profile == "3g.40gb"'
        asks = {"smallest": {"memory": "12Gi"}, "chosen": {"selector": profile}}
        with paper_node(cluster, "A100:3g.40gb+2g.20gb+1g.10gb,A100") as profiles:
            for name, ask in asks.items():
                pod = manifests.pod(name, [name], IDLE)
                pod["spec"] |= {"tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
                example.apply(manifests.template(name, device_class="mig", **ask), pod)
                wait_for(lambda name=name: name in example.placements(), f"{name} to be allocated")
            given = {name: profiles.get(example.gpu_of(name)[1]) for name in asks}
            example.kubectl("delete", "pods", "--all", "--force")
        assert given == {"smallest": "2g.20gb", "chosen": "3g.40gb"}


@contextmanager
def paper_node(cluster, gpus):
    """With the slice that the plugin would publish. Gives its MIG profiles, by device name."""
    name = "e2e-paper"
    offered = resource_slice(name, as_discovered(gpus, name))
    room = {"cpu": "1", "memory": "1Gi", "pods": "20"}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"capacity": room}}
    typed = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"} | msgspec.to_builtins(offered)
    objects = f"{json.dumps(node)}\n{json.dumps(typed)}"
    cluster.kubectl("create", "--filename=-", stdin=objects)
    try:
        instances = (each for each in offered.spec.devices if "profile" in each.attributes)
        yield {each.name: each.attributes["profile"].string for each in instances}
    finally:
        cluster.kubectl("delete", "--filename=-", stdin=objects)
        cluster.kubectl(
            "delete", "pods", "--all-namespaces", f"--field-selector=spec.nodeName={name}", "--force"
        )
