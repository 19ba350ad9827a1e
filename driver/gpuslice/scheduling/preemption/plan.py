"""Defines a plan for room that is not free yet, and keeps that room from other workloads."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from gpuslice.api.names import COMPUTE, MEMORY
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.devices import DeviceId, DeviceShare, shares_of
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.nodes import pod_info
from gpuslice.scheduling.cluster.resources import billionths
from gpuslice.scheduling.cluster.transaction import RunningWorkload, Transaction, uids_of
from gpuslice.scheduling.gang.groups import GangRequest
from gpuslice.scheduling.outcomes import Placed

_Needed = defaultdict[tuple[Hashable, str], int]  # by a node's row and a resource, or a device and a capacity
_serial = itertools.count()  # two plans, or one reserved twice, may name the same pod


Footprint = dict[DeviceId, Counter[str] | None]
"""What a plan takes of each capacity of each device. None is the whole device."""


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """Says where each member goes once the workloads in `waits_for` have left."""

    request: GangRequest
    placements: tuple[Placed, ...]
    waits_for: tuple[RunningWorkload, ...]
    footprint: Footprint = field(default_factory=dict, init=False, repr=False)
    """Caches what the plan takes. It is empty until `footprint_of` first needs it."""


@contextmanager
def reserving(cluster: Cluster, plans: Sequence[Plan]) -> Iterator[None]:
    """Makes any placement within its block leave these plans the room that they count on.

    A plan's members are put in the cache in full, and as much as they need of what the awaited workloads take
    is subtracted from those. So free room is withheld only for the rest, and an awaited workload that is
    removed in a transaction, or named by another plan, gives up only what this plan has no use for.

    It goes by what the cache holds now, so a plan may be stale. What a plan's own pods and claims take counts
    towards it. Partitions that overlap an awaited workload's consume their shared counters twice, which errs
    on the safe side.
    """
    with Transaction(cluster) as transaction:
        for plan in plans:
            pods, claims = uids_of(plan.waits_for)
            _reserve_nodes(
                transaction, plan, [*(each.pod.metadata.uid for each in plan.request.members), *pods]
            )
            _reserve_devices(
                transaction, plan, [*(uid for each in plan.placements for uid in each.allocations), *claims]
            )
        yield


def _reserve_nodes(transaction: Transaction, plan: Plan, releasing: Iterable[str]) -> None:
    nodes, needed = transaction.cluster.nodes, _Needed(int)
    for member, placed in zip(plan.request.members, plan.placements, strict=True):
        if (row := nodes.find(placed.node)) is not None:
            info = pod_info(member.pod, row)
            transaction.swap_pod(
                _placeholder_uid(member.pod.metadata.uid),
                msgspec.structs.replace(info, placed=msgspec.structs.replace(info.placed, reserved=True)),
            )
            for resource, amount in info.requests.items():
                needed[row, resource] += amount
    for uid in releasing:
        if old := nodes.pod(uid):
            left = dict(_subtract(old.requests.items(), old.placed.row, needed))
            if left != old.requests:
                transaction.swap_pod(uid, msgspec.structs.replace(old, requests=left))


def _reserve_devices(transaction: Transaction, plan: Plan, releasing: Iterable[str]) -> None:
    changes: dict[str, tuple[DeviceShare, ...]] = {}
    needed, whole = _Needed(int), set[DeviceId]()
    for uid, allocation in (each for placed in plan.placements for each in placed.allocations.items()):
        changes[_placeholder_uid(uid)] = held = tuple(shares_of(allocation.devices.results))
        for device, amounts in held:
            if amounts is None:
                whole.add(device)
            for name, number in amounts or ():
                needed[device, name] += number
    for uid in dict.fromkeys(releasing):
        old = transaction.cluster.devices.claim_shares(uid)
        left = tuple(
            (device, amounts and tuple(_subtract(amounts, device, needed)))
            for device, amounts in old
            if device not in whole
        )
        if left != old:
            changes[uid] = left
    transaction.set_shares(changes)


def _subtract(
    amounts: Iterable[tuple[str, int]], where: Hashable, needed: _Needed
) -> Iterator[tuple[str, int]]:
    """Yields what is left of the amounts when they have met what they can of the need."""
    for name, number in amounts:
        given = min(number, needed[where, name])
        needed[where, name] -= given
        yield name, number - given


def _placeholder_uid(uid: str) -> str:
    return f"reserved {next(_serial)} {uid}"


def fully_reserved_gpus(
    cluster: Cluster, plans: Sequence[Plan], claims: Sequence[ResourceClaim]
) -> Mask | None:
    """Returns the GPUs on which a plan leaves too little for any request of these claims.

    That holds whoever else leaves, so a small workload can keep clear of a vast plan without reserving all of
    it.
    """
    requests = (request for claim in claims for request in claim.spec.devices.requests)
    options = [option for request in requests for _, option in request.alternatives]
    if not options or any(each.admin_access or each.allocation_mode == "All" for each in options):
        return None
    least = {
        name: max(1, billionths(min(parse_quantity(each.capacity.requests.get(name, 0)) for each in options)))
        for name in (MEMORY, COMPUTE)
    }
    devices = cluster.devices
    full = np.zeros_like(devices.live)
    most = [{name: kind.total(name) - least[name] for name in least} for kind in devices.kinds]
    for plan in plans:
        for device, taken in footprint_of(plan).items():
            if (entry := devices.entry(device)) and entry.kind.is_gpu:
                room = most[entry.kind.number]
                full[entry.index] |= taken is None or any(taken[name] > room[name] for name in room)
    return full


def restrict_to_nodes(plan: Plan, nodes: Collection[str]) -> Plan:
    """Returns the part of a plan on these nodes: its members, and what it waits for there."""
    kept = [index for index, placed in enumerate(plan.placements) if placed.node in nodes]
    waits_for = []
    for each in plan.waits_for if kept else ():
        pods = tuple(pod for pod in each.pods if pod[1] in nodes)
        claims = tuple(
            claim
            for claim in each.claims
            if claim.status.allocation
            and ((node := claim.status.allocation.node_name) is None or node in nodes)
        )
        if pods or claims:
            waits_for.append(RunningWorkload(each.key, pods, claims, each.gpus))
    request = replace(plan.request, members=tuple(plan.request.members[index] for index in kept))
    return Plan(request, tuple(plan.placements[index] for index in kept), tuple(waits_for))


def is_same_room(plan: Plan, other: Plan) -> bool:
    """Returns whether two plans for the same pods take the same, and wait for the same workloads."""
    nodes, other_nodes = ([placed.node for placed in each.placements] for each in (plan, other))
    return (nodes, plan.waits_for, footprint_of(plan)) == (other_nodes, other.waits_for, footprint_of(other))


def footprint_of(plan: Plan) -> Footprint:
    if not plan.footprint:
        for allocation in (each for placed in plan.placements for each in placed.allocations.values()):
            for device, amounts in shares_of(allocation.devices.results):
                before = plan.footprint.get(device, Counter())
                whole = before is None or amounts is None
                plan.footprint[device] = None if whole else Counter(before) + Counter(dict(amounts or ()))
    return plan.footprint
