"""Each example in claims/operators, as real pods that are made in its operator's order and with its labels.

The operators themselves are not installed, so their stand-ins make the pods and Jobs. All run side by side
in one namespace, and share one listing of it, since every kubectl costs a tenth of a second.
"""

import copy
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.tenant import IDLE, Tenant
from e2e.test_examples import namespaces, restrict, running
from gpuslice.sandbox.image import IMAGE
from gpuslice.sandbox.processes import wait_for
from tests.operators import stand_ins as make

KUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}


class Listing:
    """Lists a namespace for many threads, at most once a second. Claims are never older than pods."""

    def __init__(self, tenant):
        self._tenant, self._lock, self._items, self._stale_at = tenant, threading.Lock(), [], 0

    def of(self, kind):
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._items = self._tenant.get("events,pods,resourceclaims")
                self._stale_at = time.monotonic() + 1
            return [each for each in self._items if f"{each['kind'].lower()}s" == kind]


class OneWorkload(Tenant):
    """Sees only the objects whose names begin with its workload's."""

    def __init__(self, tenant, listing, name):
        super().__init__(tenant.cluster, tenant.namespace)
        self._listing, self._prefix = listing, f"{name}-"

    def get(self, kind):
        return [each for each in self._listing.of(kind) if each["metadata"]["name"].startswith(self._prefix)]

    def event(self, pod, reason):
        def messages():
            events = (each for each in self.get("events") if each["involvedObject"]["name"] == pod)
            return [each["message"] for each in events if each["reason"] == reason]

        return wait_for(messages, f"a {reason} event on {pod}")[-1]


def create(tenant, *objects, command=IDLE):
    """Creates them with a command that needs no image of the user's."""
    for each in (objects := copy.deepcopy(objects)):
        each["metadata"].pop("uid", None)
        spec = each["spec"].get("template", each)["spec"]
        spec["terminationGracePeriodSeconds"] = 1
        for key, own in (("initContainers", ["true"]), ("containers", command)):
            spec[key] = [one | {"image": IMAGE, "command": list(own)} for one in spec.get(key, ())]
    tenant.apply(*objects)


def results(tenant):
    """Returns the one device of each pod that has any, by the pod's name."""
    statuses = (claim["status"] for claim in tenant.get("resourceclaims") if claim["status"])
    return {each["reservedFor"][0]["name"]: each["allocation"]["devices"]["results"][0] for each in statuses}


def shares(tenant):
    return [int(each["consumedCapacity"]["compute"]) for _, each in sorted(results(tenant).items())]


def on_gpus_of_their_own(tenant, prefix=""):
    gpus = [
        (each["pool"], each["device"]) for name, each in results(tenant).items() if name.startswith(prefix)
    ]
    return len(set(gpus)) == len(gpus) > 1


def starts_with_the_last(tenant, objects, count):
    *early, last = objects
    create(tenant, *early)
    name = wait_for(lambda: tenant.get("pods"), "the first pods")[0]["metadata"]["name"]
    assert f"of its {count} members" in tenant.event(name, "GangIncomplete")
    assert not results(tenant)
    create(tenant, last)
    running(tenant, count)
    assert on_gpus_of_their_own(tenant)


def admit(tenant, name, marks):
    """Does what Kueue does with a pod that it has gated."""
    wait_for(lambda: name in {pod["metadata"]["name"] for pod in tenant.get("pods")}, f"pod {name}")
    for change in ({"metadata": marks}, {"spec": {"schedulingGates": [KUEUE_GATE | {"$patch": "delete"}]}}):
        tenant.kubectl("patch", "pod", name, "--patch", json.dumps(change))


def statefulset(tenant, made):
    create(tenant, made)
    running(tenant, 2)
    assert on_gpus_of_their_own(tenant)


def kueue_statefulset(tenant, made):
    made["spec"]["template"]["spec"]["schedulingGates"] = [KUEUE_GATE]
    create(tenant, made)
    for name in ("replicas-0", "replicas-1"):  # The second exists only once the first is Ready.
        admit(tenant, name, make.kueue_marks("statefulset-replicas-1a2b3", 2, fast=True))
    running(tenant, 2)


def leaderworkerset(tenant, made):
    """The second group is as under Kueue with `startupPolicy: LeaderReady`, and has no label of ours."""
    leader, worker = make.lws_group(made, 0)
    del made["spec"]["leaderWorkerTemplate"]["workerTemplate"]["metadata"]
    late = [make.marked(pod, schedulingGates=[KUEUE_GATE]) for pod in make.lws_group(made, 1)]
    create(tenant, leader)
    assert "lacks 1 of its 2 members" in tenant.event("serve-0", "GangIncomplete")
    create(tenant, worker)
    for pod in late:
        create(tenant, pod)
        admit(tenant, pod["metadata"]["name"], make.kueue_marks("leaderworkerset-serve-1-1a2b3", 2))
        wait_for(lambda pod=pod: pod["metadata"]["name"] in tenant.running(), "the second group")
    running(tenant, 4)
    assert on_gpus_of_their_own(tenant, "serve-0") and on_gpus_of_their_own(tenant, "serve-1")


def jobset(tenant, made):
    starts_with_the_last(tenant, make.jobset_jobs(made), 4)
    assert shares(tenant) == [5, 10, 15, 20]


def trainjob(tenant, runtime, made):
    initializer, nodes = make.jobset_jobs(make.trainer_jobset(runtime, made))
    create(tenant, initializer, command=["true"])
    wait_for(
        lambda: any(pod["status"]["phase"] == "Succeeded" for pod in tenant.get("pods")), "the initializer"
    )
    create(tenant, nodes)
    running(tenant, 2)
    assert on_gpus_of_their_own(tenant)


def raycluster(tenant, made):
    create(tenant, make.ray_head(made), *make.ray_replica(made, 0))
    assert "A RayCluster needs 3 pods" in tenant.event("ray-gpu-worker-0", "GangIncomplete")
    assert not results(tenant)
    for index in (1, 2):  # The last is one that the autoscaler adds.
        create(tenant, *make.ray_replica(made, index))
        running(tenant, index + 2)


def rayjob(tenant, made):
    cluster = make.ray_cluster(made)
    first, (third, fourth) = (make.ray_replica(cluster, index) for index in range(2))
    create(tenant, make.ray_head(cluster), *first, third)
    assert "lacks 1 of its 2 members" in tenant.event(third["metadata"]["name"], "GangIncomplete")
    assert third["metadata"]["name"] not in running(tenant, 3)
    create(tenant, fourth)
    running(tenant, 5)
    assert all(on_gpus_of_their_own(tenant, f"sweep-x7k2p-gpu-worker-{index}") for index in range(2))


def pytorchjob(tenant, made):
    starts_with_the_last(tenant, make.kubeflow_pods(made), 3)
    assert shares(tenant) == [15, 10, 5]


def pytorchjob_no_master(tenant, made):
    starts_with_the_last(tenant, make.kubeflow_pods(made), 2)
    assert shares(tenant) == [5, 15]


def tfjob(tenant, made):
    starts_with_the_last(tenant, make.kubeflow_pods(made), 3)


def mpijob(tenant, made):
    create(tenant, *make.mpi_objects(made))
    running(tenant, 3)
    assert on_gpus_of_their_own(tenant)


# The sandbox's Kubernetes cannot serve a PodGroup, so tests/operators has that one.
EXAMPLES = sorted({path.stem for path in make.EXAMPLES.iterdir()} - {"podgroup"})


@pytest.fixture(scope="module")
def outcomes(cluster):
    examples = {name: make.example(name) for name in EXAMPLES}
    with namespaces(cluster, ["operators"]) as tenants:
        tenant, listing = tenants["operators"], Listing(tenants["operators"])
        restrict(tenant)
        tenant.apply(*(template for template, *_ in examples.values()))

        def play(name, objects):
            own = OneWorkload(tenant, listing, objects[-1]["metadata"]["name"])
            globals()[name.replace("-", "_")](own, *objects)

        with ThreadPoolExecutor(len(examples)) as pool:
            yield {name: pool.submit(play, name, objects) for name, (_, *objects) in examples.items()}
        tenant.kubectl("delete", "statefulsets", "--all", "--wait=false")


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_operators_example_starts_as_its_comment_says(outcomes, example):
    outcomes[example].result()
