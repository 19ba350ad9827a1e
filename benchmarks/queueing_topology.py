"""The CPU time of one decision on a large gang, with and without topology levels.

Half of the GPUs are taken at random, each by a pod of its own, so that no domain is empty.
"""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from benchmarks.report import Report
from gpuslice.api.core import Node, Pod
from gpuslice.api.decode import convert
from gpuslice.api.names import DRIVER, GANG, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from gpuslice.api.resource import AllocatedDevices, Allocation, ClaimStatus, ResourceClaim, Result, only_node
from gpuslice.api.topology import HOSTNAME, SLICE_REQUIRED
from gpuslice.commands.simulate.pack_objects import empty_cluster
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox.hollow import as_discovered
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.groups import GangMember, GangRequest
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.placement.policies import DEFAULT_POLICY
from gpuslice.scheduling.preemption.forecast import plan_earliest_start
from gpuslice.scheduling.preemption.victims import plan_preemption

NODES, MEMBERS, RUNS = 5000, 512, 3
NODES_IN = {"zone": 2500, "block": 250, "rack": 10}
LEVELS = tuple(NODES_IN)


def sliced(level: str, size: int) -> dict[str, str]:
    return {REQUIRED_TOPOLOGY: "zone", SLICE_REQUIRED: level, "kueue.x-k8s.io/podset-slice-size": str(size)}


def member(name: str, annotations: dict[str, str], gpus: int = 1, index: int = 0) -> GangMember:
    labels = {GANG: "large", "batch.kubernetes.io/job-completion-index": str(index)}
    metadata = {"name": name, "uid": name, "labels": labels, "annotations": annotations}
    spec = {"containers": [{"resources": {"requests": {"cpu": "4", "memory": "4Gi"}}}]}
    requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": gpus}}]
    claim = {"metadata": {"name": name, "uid": name}, "spec": {"devices": {"requests": requests}}}
    return GangMember(convert({"metadata": metadata, "spec": spec}, Pod), (convert(claim, ResourceClaim),))


def gang(annotations: dict[str, str], gpus: int = 1, levels: tuple[str, ...] = LEVELS) -> GangRequest:
    members = tuple(member(f"rank-{n}", annotations, gpus, n) for n in range(MEMBERS))
    return GangRequest(members, DEFAULT_POLICY, None, levels)


class HalfFull:
    def __init__(self) -> None:
        self.cluster, chance = empty_cluster(), random.Random(0)
        self.on_node: defaultdict[str, list[RunningWorkload]] = defaultdict(list)
        status = {"allocatable": {"cpu": "96", "memory": "768Gi", "pods": "110"}}
        for number in range(NODES):
            name, labels = f"node-{number}", {key: str(number // size) for key, size in NODES_IN.items()}
            self.cluster.nodes.set_node(
                convert({"metadata": {"name": name, "labels": labels}, "status": status}, Node)
            )
            self.cluster.set_slice(resource_slice(name, as_discovered("8xA100", name)))
        for entry in chance.sample(list(self.cluster.devices.entries.values()), NODES * 4):
            (driver, node, device), holder = entry.id, member(f"holder-{entry.index}", {})
            results = (Result(request="gpu", driver=driver, pool=node, device=device),)
            allocation = Allocation(devices=AllocatedDevices(results=results), node_selector=only_node(node))
            claim = replace(holder.claims[0], status=ClaimStatus(allocation=allocation))
            self.cluster.nodes.set_pod(holder.pod, node)
            self.cluster.set_claim(claim)
            self.on_node[node].append(RunningWorkload(holder.pod.key, ((holder.pod, node),), (claim,), 1))
        self.running = [each for there in self.on_node.values() for each in there]
        self.ends = {each.key: chance.randrange(10_000) for each in self.running}

    def place(self, request: GangRequest) -> object:
        return place_gang(self.cluster, request)

    def preempt(self, request: GangRequest) -> object:
        return plan_preemption(self.cluster, request, self.running, terminating=(), allowed=lambda _: True)

    def reserve(self, request: GangRequest) -> object:
        return plan_earliest_start(self.cluster, request, self.on_node, self.ends.__getitem__)


def cpu_seconds(decide: Callable[[], object]) -> float:
    """Returns the least of a few runs, since other work on the machine can only add to it."""
    found = []
    for _ in range(RUNS):
        started = time.process_time()
        assert decide()
        found.append(time.process_time() - started)
    return min(found)


def measure(report: Report) -> None:
    half = HalfFull()
    gc.collect()
    gc.freeze()  # As the controller does.
    crowded = gang({REQUIRED_TOPOLOGY: "block"}, gpus=2)
    for name, decide, request in (
        ("placed, with no levels", half.place, gang({}, levels=())),
        ("placed, with three levels", half.place, gang({})),
        ("placed in a required block", half.place, gang({REQUIRED_TOPOLOGY: "block"})),
        ("placed, preferring a rack", half.place, gang({PREFERRED_TOPOLOGY: "rack"})),
        ("placed in slices of 32 to a rack", half.place, gang(sliced("rack", 32))),
        ("placed in slices of 4 to a node", half.place, gang(sliced(HOSTNAME, 4))),
        ("told that no block has room", half.place, crowded),
        ("given victims in one block", half.preempt, crowded),
        ("given a reservation in one block", half.reserve, crowded),
    ):
        seconds = cpu_seconds(partial(decide, request))
        report.add(
            f"A gang of {MEMBERS} on {NODES:,} nodes {name}", f"{seconds:.2f} s", "", "1 s", seconds < 1
        )
    gc.unfreeze()
