"""Names the pods that keep a pending pod from GPUs of which enough is free in total.

The controller's own messages cannot, since they must not show one tenant another's pods. This reads with the
user's rights, and goes by devices alone.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from gpuslice.api.core import Node, NodeStatus, Pod
from gpuslice.api.meta import Metadata
from gpuslice.api.pod_options import gang_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.kube.kinds import CLAIMS, CLASSES, NODES, PODS, SLICES
from gpuslice.scheduling.cache.movable import obstacle
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS
from gpuslice.scheduling.gang.groups import GangInfo, GangMember, GangRequest
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.outcomes import InvalidRequest
from gpuslice.scheduling.preemption.victims import plan_preemption

_NAMED = 8


def waiting_together(pod: Pod, among: Iterable[Pod]) -> list[Pod]:
    """Returns the pod, and the other members of its gang that have no node."""
    gang = gang_of(pod)
    others = (each for each in among if each.key != pod.key and gang_of(each) == gang) if gang else ()
    return [pod, *(each for each in others if not (each.spec.node_name or each.metadata.deletion_timestamp))]


async def pods_in_the_way(reader: ClusterReader, pod: Pod, if_movable: Callable[[Pod], str]) -> list[str]:
    """Returns a note on each of the fewest pods whose moving would make room, or none if no move would.

    `if_movable` says why a pod that is movable in itself has not moved. Raises `Forbidden` if the user may
    not list the cluster's claims and devices.
    """
    claims, cluster = await reader.list_all(CLAIMS), Cluster()
    for device_class in (await reader.list_all(CLASSES)).values():
        cluster.set_class(device_class)
    nodes = await if_allowed(reader.list_all(NODES))
    for resource_slice in (await reader.list_all(SLICES)).values():
        cluster.set_slice(resource_slice)
        if nodes is None and (name := resource_slice.spec.node_name):
            cluster.nodes.set_node(_any_node(name))
    for node in (nodes or {}).values():
        cluster.nodes.set_node(node)
    for claim in claims.values():
        cluster.set_claim(claim)

    neighbours = await if_allowed(reader.list_all(PODS, pod.metadata.namespace)) if gang_of(pod) else None
    members = tuple(
        GangMember(each if nodes else Pod(metadata=each.metadata), own)
        for each in waiting_together(pod, (neighbours or {}).values())
        if (own := tuple(claims[key] for key in sorted(each.claim_keys) if key in claims))
    )
    found = _claims_in_the_way(cluster, members, [each for each in claims.values() if each.status.allocation])
    notes = [await _about(reader, claim, if_movable) for claim in found[:_NAMED]]
    return notes + [f"{len(found) - _NAMED} more pods are in its way"] * (len(found) > _NAMED)


def _any_node(name: str) -> Node:
    return Node(metadata=Metadata(name=name), status=NodeStatus(allocatable={"pods": MAX_MEMBERS}))


def _claims_in_the_way(
    cluster: Cluster, members: tuple[GangMember, ...], allocated: Sequence[ResourceClaim]
) -> list[ResourceClaim]:
    request = GangRequest(members, SchedulerConfig().placement, None)
    with suppress(InvalidRequest):
        if members and _is_free_in_total(read_gang(cluster, request)):
            holders = [RunningWorkload(c.key, (), (c,), 0) for c in allocated if _fits_elsewhere(cluster, c)]
            plan = plan_preemption(
                cluster,
                request,
                holders,
                terminating=(),
                allowed=lambda _: True,
                costs=lambda among: [[1.0] * len(among)],
            )
            return sorted((each.claims[0] for each in plan.waits_for), key=lambda c: c.key) if plan else []
    return []


def _is_free_in_total(gang: GangInfo) -> bool:
    """Returns whether the pieces that are free, on the GPUs that would do, add up to what is asked."""
    capacity = gang.free_capacity()
    for group in gang.groups:
        if demand := group.demand.gpus:
            pieces = ((capacity.free + 1e-3) / demand.takes[:, capacity.kinds]).min(axis=0)
            if np.maximum(pieces, 0)[demand.devices].sum() + 1e-6 < demand.count * len(group.units):
                return False
    return True


def _fits_elsewhere(cluster: Cluster, claim: ResourceClaim) -> bool:
    """Returns whether another device has room for each of the claim's shares."""
    devices = cluster.devices
    for device, amounts in devices.claim_shares(claim.metadata.uid):
        if (own := devices.entry(device)) is None:
            return False
        room = devices.live & ~devices.taken
        room[own.index] = False
        for name, number in amounts or ():
            room &= devices.free.get(name, 0) >= number
        if not (room if amounts else room & (devices.kind == own.kind.number)).any():
            return False
    return True


async def _about(reader: ClusterReader, claim: ResourceClaim, if_movable: Callable[[Pod], str]) -> str:
    allocation, namespace = claim.status.allocation, claim.metadata.namespace
    assert allocation is not None
    gpus = ", ".join(
        sorted({f"{allocation.node_name or r.pool}/{r.device}" for r in allocation.devices.results})
    )
    name = next((each.name for each in claim.status.reserved_for if each.resource == "pods"), None)
    if name is None:
        return f"claim {claim.key} is in its way, on {gpus}"
    note = f"pod {namespace}/{name} is in its way, on {gpus}"
    if (pod := await if_allowed(reader.get(PODS, name, namespace))) is None:
        return note
    return f"{note}, and stays because {obstacle(pod, [claim], SchedulerConfig()) or if_movable(pod)}"
