"""Checks what the cluster autoscaler and Karpenter will make of gpuslice's nodes and pods."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping

from gpuslice.api.meta import Metadata, Object, Requirement, Struct, Taint
from gpuslice.api.names import DRIVER, ENABLED
from gpuslice.api.pod_options import gang_of
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import Device, ExactRequest, ResourceClaim, ResourceSlice
from gpuslice.commands.diagnosis.objects import NODES, Node, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.doctor.custom_resources import list_if_served
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.gpu_nodes import about_nodes, has_device_plugin, nodes_with_gpus, our_slices
from gpuslice.commands.doctor.requests import GpuRequests, unschedulable_pods
from gpuslice.kube.kinds import CONFIG_MAPS, Kind

_PAGE = "docs/concepts/autoscaling.md"
# The autoscaler keeps this ConfigMap by default, also where the platform hides its pod.
_STATUS = "cluster-autoscaler-status"
# Each provider's label for a node that should have GPUs, and whether the platform itself sets it.
_ACCELERATOR_LABELS = {
    "cloud.google.com/gke-accelerator": True,
    "kubernetes.azure.com/accelerator": True,
    "k8s.amazonaws.com/accelerator": False,
    "cluster-api/accelerator": False,
}
_NVIDIA_DRA_LABELS = ("cloud.google.com/gke-gpu-dra-driver", "cloud.google.com/gke-nvidia-gpu-dra-driver")
# The defaults of --ok-total-unready-count, --max-total-unready-percentage and the scale-down thresholds.
_UNREADY_NODES, _UNREADY_SHARE, _SCALE_DOWN_BELOW = 3, 0.45, 0.5

_NODE_POOL = "karpenter.sh/nodepool"
_GPU_REQUIREMENT = re.compile(r"/(?:instance|sku)-gpu-")


class _NodeClaimSpec(Struct, frozen=True, kw_only=True):
    requirements: tuple[Requirement, ...] = ()
    taints: tuple[Taint, ...] = ()


class _NodeClaimTemplate(Struct, frozen=True, kw_only=True):
    metadata: Metadata = Metadata()
    spec: _NodeClaimSpec = _NodeClaimSpec()


class _NodePoolSpec(Struct, frozen=True, kw_only=True):
    template: _NodeClaimTemplate = _NodeClaimTemplate()
    replicas: int | None = None


class NodePool(Object, frozen=True, kw_only=True):
    spec: _NodePoolSpec = _NodePoolSpec()

    @property
    def is_for_gpus(self) -> bool:
        spec = self.spec.template.spec
        return any(each.key == "nvidia.com/gpu" for each in spec.taints) or any(
            _GPU_REQUIREMENT.search(each.key) and each.operator in ("In", "Exists", "Gt", "Gte")
            for each in spec.requirements
        )


_NODE_POOLS = Kind("karpenter.sh/v1", "NodePool", "nodepools", NodePool)


async def autoscaler(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    if not await reader.list_all(CONFIG_MAPS, fields=f"metadata.name={_STATUS}"):
        yield Finding(Result.OK, "no cluster autoscaler reports its status here")
        return
    nodes, slices = (await nodes_with_gpus(reader)).values(), await our_slices(reader)
    requests = await GpuRequests.read(reader)
    findings = [
        *assess_labels(nodes, len(await reader.list_all(NODES))),
        *assess_gangs(await unschedulable_pods(reader), requests, slices),
        *assess_thin_nodes(slices, requests.claims.values()),
    ]
    for finding in findings or [Finding(Result.OK, "nothing is known to mislead the cluster autoscaler")]:
        yield finding


def assess_labels(nodes: Iterable[Node], cluster_size: int) -> Iterator[Finding]:
    unready, misdescribed = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for node in nodes:
        labels = node.metadata.labels
        if label := next((each for each in _NVIDIA_DRA_LABELS if labels.get(each) == "true"), ""):
            misdescribed[label].append(node.key)
        elif not has_device_plugin(node):
            for label in _ACCELERATOR_LABELS.keys() & labels.keys():
                unready[label].append(node.key)
    for label, names in sorted(unready.items()):
        cause = (
            f"the cluster autoscaler takes a node with the label {label} and no nvidia.com/gpu for unready, "
            "so it adds no such node for a claim, and may remove one that is in use"
        )
        if len(names) > max(_UNREADY_NODES, _UNREADY_SHARE * cluster_size):
            cause += f". With {len(names)} of {cluster_size} nodes unready, by default it stops altogether"
        fix = (
            "The platform sets that label, so turn autoscaling off for the pool"
            if _ACCELERATOR_LABELS[label]
            else "Take the label off those nodes and their pool's definition"
        )
        yield about_nodes(Result.WARNING, cause, f"{fix}: see {_PAGE}.", names)
    for label, names in sorted(misdescribed.items()):
        cause = f"the label {label} makes the cluster autoscaler expect the devices of NVIDIA's DRA driver"
        fix = f"Take the label off the pool, and turn autoscaling off for it: see {_PAGE}."
        yield about_nodes(Result.WARNING, cause, fix, names)


def assess_gangs(
    unschedulable: Iterable[Pod], requests: GpuRequests, slices: Iterable[ResourceSlice]
) -> Iterator[Finding]:
    """Warns of gangs whose members the autoscaler would put on one GPU, which the controller never does."""
    largest = defaultdict[str, float](float)
    for device in (device for each in slices for device in each.spec.devices):
        for name, capacity in device.capacity.items():
            largest[name] = max(largest[name], float(parse_quantity(capacity.value)))

    def fits_twice(request: ExactRequest) -> bool:
        asked = {name.rpartition("/")[2]: amount for name, amount in request.capacity.requests.items()}
        return "memory" in asked and all(2 * parse_quantity(asked[name]) <= largest[name] for name in asked)

    small = defaultdict[str, int](int)
    for pod in unschedulable:
        options = (option for each in requests.of_pod(pod) for _, option in each.alternatives)
        gang, is_spread = gang_of(pod), pod.spec.affinity.pod_anti_affinity.required
        if gang and not is_spread and any(map(fits_twice, options)):
            small[f"{gang.namespace}/{gang.name}"] += 1
    if gangs := [name for name, members in small.items() if members > 1]:
        yield Finding(
            Result.WARNING,
            f"gang {join_names(gangs)} waits for a GPU for each member, but the cluster autoscaler expects "
            "their small slices to share one, and may add no node",
            "Give the members a required pod anti-affinity by kubernetes.io/hostname, or whole GPUs.",
        )


def assess_thin_nodes(slices: Iterable[ResourceSlice], claims: Iterable[ResourceClaim]) -> Iterator[Finding]:
    """Notes the nodes that the autoscaler keeps only because it counts a GPU with any slice as full."""
    devices = defaultdict[str, dict[str, Device]](dict)
    for each in slices:
        devices[each.spec.node_name].update({device.name: device for device in each.spec.devices})
    taken = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for allocation in (each.status.allocation for each in claims if each.status.allocation):
        for result in allocation.devices.results:
            device = devices.get(result.pool, {}).get(result.device)
            if device and result.driver == DRIVER and not result.admin_access:
                taken[result.pool][result.device] += _share(result.consumed_capacity, device)
    if thin := [
        node
        for node, shares in taken.items()
        if sum(shares.values()) < _SCALE_DOWN_BELOW * len(devices[node]) <= len(shares)
    ]:
        cause = (
            "under half of the GPUs' capacity is claimed, but the cluster autoscaler counts a GPU with any "
            "slice as full, and so does not try to remove the node"
        )
        fix = "If other nodes have room, drain this one. The placement policy `spread` makes this common."
        yield about_nodes(Result.NOTE, cause, fix, thin)


def _share(consumed: Mapping[str, str | int | float], device: Device) -> float:
    """Returns the largest share that is taken of any of the device's capacities."""
    whole = {name: parse_quantity(each.value) for name, each in device.capacity.items()}
    shares = (parse_quantity(amount) / whole[name] for name, amount in consumed.items() if whole.get(name))
    return float(max(shares, default=1))


async def karpenter(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    if not (pools := await list_if_served(reader, _NODE_POOLS)):
        yield Finding(Result.OK, "there is no NodePool of Karpenter")
        return
    requests, ours = await GpuRequests.read(reader), await nodes_with_gpus(reader)
    waiting = [pod for pod in await unschedulable_pods(reader) if requests.of_pod(pod)]
    yield assess_node_pools(pools, (await reader.list_all(NODES)).values(), ours, len(waiting))


def assess_node_pools(
    pools: Iterable[NodePool], nodes: Iterable[Node], ours: Collection[str], waiting: int
) -> Finding:
    """Warns of the pools that Karpenter should grow for claims.

    A pool with no nodes does not show whose its GPUs would be, so it counts only while pods wait for room.
    """
    members = defaultdict[str, set[str]](set)
    for node in nodes:
        members[node.metadata.labels.get(_NODE_POOL, "")].add(node.key)

    def is_ours(pool: NodePool) -> bool:
        if members[pool.key]:
            return any(name in ours for name in members[pool.key])
        enabled = pool.spec.template.metadata.labels.get(ENABLED)
        return enabled == "true" or (enabled is None and waiting > 0 and pool.is_for_gpus)

    if not (names := [pool.key for pool in pools if pool.spec.replicas is None and is_ours(pool)]):
        return Finding(Result.OK, "no NodePool of Karpenter has to grow for gpuslice's claims")
    return Finding(
        Result.WARNING,
        f"Karpenter adds no node to NodePool {join_names(names)} for a pod with a claim, but removes its "
        f"empty nodes" + f" ({pluralize(waiting, 'such pod')} waiting)" * bool(waiting),
        f"Put those nodes in a pool of a fixed size, such as a NodePool with spec.replicas: see {_PAGE}.",
        tuple(sorted(node for name in names for node in members[name])),
    )
