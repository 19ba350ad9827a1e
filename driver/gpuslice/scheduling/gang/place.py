"""Places all the members of a gang in one decision, or none. The cache is not changed.

If the members differ, the hardest go first, and then other orders are tried. That is bin packing, so a fit
that needs just one combination may be missed. For equivalent members none is.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from gpuslice.api.resource import Allocation, ClaimStatus
from gpuslice.api.topology import has_topology
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.cluster.transaction import Transaction
from gpuslice.scheduling.gang.attempt import MemberPlacement, PlacementAttempt
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS, FreeCapacity
from gpuslice.scheduling.gang.groups import GangInfo, GangMember, GangRequest, UnitGroup
from gpuslice.scheduling.gang.packing import node_order, pack
from gpuslice.scheduling.gang.reading import MAX_GROUPS, read_gang
from gpuslice.scheduling.gang.topology.failure import never_in_domains, not_now_in_domains
from gpuslice.scheduling.gang.topology.within import attempt_in_domains
from gpuslice.scheduling.outcomes import (
    Invalid,
    InvalidRequest,
    NoFit,
    NoFitReason,
    Placed,
    PlacementWarning,
    Rejection,
    WarningReason,
)
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.placement.diagnosis import truncate_message
from gpuslice.scheduling.placement.place import place

_MAX_ORDERS = 4
_LOOKAHEAD_GROUPS = 8  # of those still to come, when a retry looks for nodes that they can do without


def place_gang(cluster: Cluster, request: GangRequest) -> tuple[Placed, ...] | NoFit | Invalid:
    """Returns a `Placed` for each member, in order, or why the gang cannot be placed.

    A shared claim is allocated in the `Placed` of its first member. Members get different GPUs, from each
    other and from those already `scheduled`, since NCCL cannot put two ranks on one. They go within the
    domains that they require or prefer, there in the fewest domains of each level, and on the fewest nodes.
    """
    first, is_alone = request.members[0], len(request.members) == 1 and not request.scheduled
    try:
        asks = not is_alone or request.required_level or has_topology(first.pod)
        gang = read_gang(cluster, request) if asks else None
        if gang is None or (is_alone and not gang.topology.root.parts):
            outcome = _place_member(cluster, request, first, request.hints)
            return (outcome,) if isinstance(outcome, Placed) else outcome
        with Transaction(cluster) as transaction:
            transaction.clear(gang.movable, ())
            return _place_all(gang, transaction)
    except InvalidRequest as error:
        return Invalid(reason=error.reason, message=str(error))


def _place_all(gang: GangInfo, transaction: Transaction) -> tuple[Placed, ...] | NoFit | Invalid:
    hints, topology = gang.request.hints, gang.topology
    anywhere = partial(_best_anywhere, hints=hints, within=None)
    might_fit = bool(topology.root.parts) and gang.might_fit(gang.free_capacity())
    for preferences, is_asked in ((True, topology.prefers), (False, topology.requires)):
        if not (is_asked and might_fit):
            continue
        if found := attempt_in_domains(gang, hints, None, anywhere, preferences=preferences):
            return _with_warning(found.placements(), topology.ignored)
    if topology.requires:
        if error := never_in_domains(gang):
            return error
        if not might_fit and gang.might_fit_anywhere(gang.free_capacity()):
            return not_now_in_domains(gang)
    if (attempt := anywhere(gang)).unplaced:
        return _explain_failure(attempt, transaction)
    if topology.requires:
        return not_now_in_domains(gang)
    return _with_warning(attempt.placements(), topology.ignored)


def _with_warning(placements: tuple[Placed, ...], message: str) -> tuple[Placed, ...]:
    if not message:
        return placements
    first, warning = placements[0], PlacementWarning(reason=WarningReason.TOPOLOGY_IGNORED, message=message)
    return msgspec.structs.replace(first, warnings=(*first.warnings, warning)), *placements[1:]


def _place_member(
    cluster: Cluster, request: GangRequest, member: GangMember, hints: PlacementHints
) -> Placed | NoFit | Invalid:
    pod, claims, excluded_nodes = member.pod, member.claims, member.excluded_nodes
    return place(
        cluster,
        pod,
        claims,
        policy=request.policy,
        drivers=request.drivers,
        excluded_nodes=excluded_nodes,
        hints=hints,
    )


def _explain_failure(attempt: PlacementAttempt, transaction: Transaction) -> NoFit | Invalid:
    """Asks `place` why the first unplaced member does not fit, with the others in their places."""
    assert attempt.unplaced
    cluster, request, (group, units) = transaction.cluster, attempt.gang.request, attempt.unplaced
    allocations: dict[str, Allocation] = {}
    for placement in attempt.placed:
        placement.apply(transaction)
        if any(claim.metadata.uid in group.inherited_claims for claim in placement.member.claims):
            allocations |= placement.to_placed(cluster.nodes.name(placement.row)).allocations

    # Left for when each member of a unit fits alone, but no node has room for them together.
    reasons = (Rejection(reason=NodeReason.INSUFFICIENT.name), Rejection(reason=NoFitReason.DEVICES))
    outcome = NoFit(reasons=reasons, message="no node has room for all the members that must be beside it.")
    for member in units[0].members:
        claims = tuple(
            msgspec.structs.replace(claim, status=ClaimStatus(allocation=allocations[claim.metadata.uid]))
            if claim.metadata.uid in allocations
            else claim
            for claim in member.original.claims
        )
        alone = _place_member(
            cluster, request, GangMember(member.pod, claims, member.original.excluded_nodes), attempt.hints
        )
        if isinstance(alone, Invalid):
            return alone
        if isinstance(alone, NoFit):
            outcome = alone
            break
        allocations |= alone.allocations
        if (row := cluster.nodes.find(alone.node)) is not None:
            MemberPlacement(member, row, member, (), []).apply(transaction)
    count = f"{len(attempt.placed)} of {len(request.members)} members of its gang fit"
    message = f"{count}. Pod {member.pod.key} does not: {outcome.message}"
    return NoFit(reasons=outcome.reasons, message=truncate_message(message))


def best_attempt(
    gang: GangInfo, hints: PlacementHints | None = None, within: Mask | None = None
) -> PlacementAttempt:
    """Returns the first attempt that places every member, or else the one that placed most.

    It keeps to the levels that the gang requires, and ignores those that it only prefers. The pods of
    `gang.movable` must have been cleared from the cache. Raises `InvalidRequest`.
    """
    hints = hints or gang.request.hints
    anywhere = partial(_best_anywhere, hints=hints, within=within)
    if not gang.topology.requires:
        return anywhere(gang)
    found = attempt_in_domains(gang, hints, within, anywhere, preferences=False)
    return found or _attempt(gang, gang.groups[:1], hints, np.zeros_like(gang.used_nodes))


def _best_anywhere(gang: GangInfo, hints: PlacementHints, within: Mask | None) -> PlacementAttempt:
    if len(gang.groups) < 2:
        return _attempt(gang, gang.groups, hints, within)
    capacity = gang.free_capacity(None if hints.excluded is None else gang.gang_gpus | hints.excluded)
    rooms = {group: group.room(capacity) * (True if within is None else within) for group in gang.groups}
    hardest = _in_dependency_order(sorted(gang.groups, key=lambda group: _hardest_first(group, rooms[group])))
    best = last = _attempt(gang, hardest, hints, within, _target_nodes(gang, capacity, rooms, hints))
    if not best.unplaced or len(hardest) > MAX_GROUPS // 2 or not gang.might_fit_anywhere(capacity):
        return best

    tried, order = list[list[UnitGroup]](), hardest
    while last.unplaced and len(tried) < min(_MAX_ORDERS, MAX_GROUPS // len(order) - 1):
        others = [group for group in order if group is not last.unplaced[0]]
        orders = (
            _in_dependency_order([last.unplaced[0], *others]),
            _in_dependency_order([*others, last.unplaced[0]]),
        )
        if not (order := next((each for each in orders if each not in tried), [])):
            break
        tried.append(order)
        last = _attempt(gang, order, hints, within, look_ahead=True)
        best = max(best, last, key=lambda each: len(each.placed))
    if best.unplaced:
        last = _attempt(gang, hardest, hints, within, spread_out=True)
    return max(best, last, key=lambda each: len(each.placed))


def _attempt(
    gang: GangInfo,
    order: Sequence[UnitGroup],
    hints: PlacementHints,
    within: Mask | None,
    target_nodes: Mask | None = None,
    *,
    look_ahead: bool = False,
    spread_out: bool = False,
) -> PlacementAttempt:
    with Transaction(gang.cluster) as transaction:
        attempt = PlacementAttempt(gang, transaction, hints, within)
        for position, group in enumerate(order, 1):
            near = [] if target_nodes is None or not group.demand.gpus else [target_nodes]
            later = order[position : position + _LOOKAHEAD_GROUPS]
            attempt.place_group(
                group,
                near,
                _cost_to_later(attempt, group, later) if look_ahead and later else None,
                spread_out=spread_out,
            )
            if attempt.unplaced and (group.allocates_for_others or len(order) > _LOOKAHEAD_GROUPS):
                break  # Otherwise the rest are placed too, to say how many fit.
        return attempt


def _hardest_first(group: UnitGroup, room: Numbers) -> tuple[bool, float, int]:
    """Returns a sort key that puts first the group with least room.

    Members without GPUs come last, so that they take only the CPU that the others leave.
    """
    return not group.demand.gpus, float(room.sum()), -len(group.units)


def _in_dependency_order(order: list[UnitGroup]) -> list[UnitGroup]:
    """Moves a group before those that inherit its claims, and one with no choice of node before the rest."""

    def phase(group: UnitGroup) -> tuple[int, int]:
        first = group.units[0].members[0]
        if group.allocates_for_others:
            return 1, first.index
        if first.pod.spec.node_name and not group.inherited_claims:
            return 0, 0
        return 2 if group.pinned else 3, 0

    return sorted(order, key=phase)


def _target_nodes(
    gang: GangInfo, capacity: FreeCapacity, rooms: dict[UnitGroup, Numbers], hints: PlacementHints
) -> Mask | None:
    """Returns the fewest nodes that seem to have the GPUs for all groups, which no one group would choose."""
    groups = [group for group in gang.groups if group.demand.gpus]
    if len(groups) < 2:
        return None
    cluster, count = gang.cluster, sum(len(each.units) * each.demand.gpu_count for each in groups)
    usable = gang.usable_gpus(capacity)
    room = np.minimum(usable, sum(np.minimum(rooms[g], len(g.units)) * g.demand.gpu_count for g in groups))
    for name, free in capacity.resources.items():
        if asked := sum(len(each.units) * each.demand.requests.get(name, 0) for each in groups):
            room = np.minimum(room, np.floor(np.maximum(free, 0) * count / asked))
    if room.sum() < count:
        return None
    used_nodes = gang.used_nodes.copy()
    used_nodes[[each.row for group in gang.groups for each in group.units if each.row is not None]] = True
    preferences = [-cluster.nodes.preference(groups[0].pod).astype(float)]
    if hints.preferred is not None:
        preferences.append(-np.sign(capacity.total((hints.preferred == hints.preferred.max()) * 1.0)))
    target_nodes = np.zeros(len(room), bool)
    ordering = node_order([], gang.topology.levels, [used_nodes], preferences, [usable])
    target_nodes[[row for row, _ in pack(room, count, ordering)]] = True
    return target_nodes


def _cost_to_later(attempt: PlacementAttempt, group: UnitGroup, later: Sequence[UnitGroup]) -> Numbers:
    """Returns, by node, the fraction of their room that later groups would lose to one unit of this one.

    Worst are nodes near which a group with an affinity to this one would have too little room.
    """
    nodes, pod = attempt.gang.cluster.nodes, group.pod
    capacity, cost = attempt.gang.free_capacity(attempt.excluded()), np.zeros(len(group.rows))
    left = {name: free - group.demand.requests.get(name, 0) for name, free in capacity.resources.items()}
    for other in later:
        room = other.room(capacity)
        after = other.room(replace(capacity, resources=left))
        if group.demand.gpus and other.demand.gpus:
            spare = capacity.total(other.demand.gpus.shares(capacity, apart=True)) - group.demand.gpu_count
            after = np.minimum(after, np.maximum(spare, 0) // other.demand.gpu_count)
        cost += (room - after) * len(other.units) / max(room.sum(), 1)
        for term in (
            other.pod.spec.affinity.pod_affinity.required if nodes.has_affinity_to(other.pod, pod) else ()
        ):
            domains = nodes.domains(term.topology_key)
            scheduled = (np.bincount(domains, room)[domains] - room + after) * (domains > 0)
            cost += (scheduled < len(other.units)) * MAX_MEMBERS
    return cost
