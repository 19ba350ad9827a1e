"""Explains why a gang that would fit in the cluster does not fit within the domains that it requires."""

from dataclasses import replace

import numpy as np

from gpuslice.api.owners import is_rolling_out
from gpuslice.scheduling.gang.capacity import FreeCapacity, free_when_empty
from gpuslice.scheduling.gang.groups import GangInfo
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.gang.topology.colocations import Colocation
from gpuslice.scheduling.gang.topology.orders import TightestFirst
from gpuslice.scheduling.gang.topology.room import DomainRoom
from gpuslice.scheduling.gang.topology.search import DomainSearch
from gpuslice.scheduling.outcomes import Invalid, InvalidReason, NoFit, NoFitReason, Rejection
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.placement.diagnosis import truncate_message

_GROUPS_FILTERED = 8
_NO_SURGE = (
    " Its Deployment's old replicas may be waiting for this one: set maxSurge: 0 and maxUnavailable: 1 in "
    "its rollingUpdate."
)


def never_in_domains(gang: GangInfo) -> Invalid | None:
    """Returns an error if the cluster would hold the gang when empty, but not within its domains."""
    empty = _when_empty(gang)
    if gang.might_fit(empty) and _has_a_choice(gang, empty):
        return None
    if (excluded := gang.request.hints.excluded) is not None and excluded.any():  # That may end.
        return never_in_domains(read_gang(gang.cluster, replace(gang.request, hints=PlacementHints())))
    if any(each.claims and each.key in gang.request.displaceable for each in gang.request.scheduled):
        return never_in_domains(read_gang(gang.cluster, gang.request.displacing()))
    if not gang.might_fit_anywhere(empty):
        return None
    fix = "require a wider level, or only prefer this one, or ask for less"
    message = f"{_shortfall(gang, empty, 'would have')}, even if nothing else ran: {fix}.{_on_rollout(gang)}"
    return Invalid(reason=InvalidReason.NO_DOMAIN, message=truncate_message(message))


def not_now_in_domains(gang: GangInfo) -> NoFit:
    """Returns the failure. It has the members' node filters too, which say what else could end it."""
    reasons = {NoFitReason.TOPOLOGY.value: Rejection(reason=NoFitReason.TOPOLOGY)}
    for group in gang.groups[:_GROUPS_FILTERED]:
        for each in gang.cluster.nodes.fit(group.pod).rejections:
            nodes = int(np.count_nonzero(each.rows))
            reasons.setdefault(each.reason.name, Rejection(reason=each.reason.name, nodes=nodes))
    message = f"{_shortfall(gang, gang.free_capacity(), 'has')}.{_on_rollout(gang)}"
    return NoFit(reasons=tuple(reasons.values()), message=truncate_message(message))


def _has_a_choice(gang: GangInfo, capacity: FreeCapacity) -> bool:
    """Returns False only if parts of the gang that each have room cannot all have it at once."""
    if all(
        len(each.parts) < 2 for each in (gang.topology.root, *(b[0] for b in gang.topology.root.batches()))
    ):
        return True
    room = gang.domain_room(capacity)
    search = DomainSearch(
        gang, room, TightestFirst(gang, room, np.zeros(len(gang.used_nodes), np.intp)), preferences=False
    )
    return any(search) or search.is_spent


def _when_empty(gang: GangInfo) -> FreeCapacity:
    return free_when_empty(gang.cluster, gang.resources, gang.gang_gpus)


def _on_rollout(gang: GangInfo) -> str:
    running = (pod for each in gang.request.scheduled for pod, _ in each.pods)
    return _NO_SURGE if is_rolling_out([gang.groups[0].pod, *running]) else ""


def _shortfall(gang: GangInfo, capacity: FreeCapacity, has: str) -> str:
    """Describes the innermost requirement that cannot be met by itself, or else the outermost."""
    room, domains = gang.domain_room(capacity), gang.topology.domains
    required = [batch for batch in gang.topology.root.batches() if batch[0].required]
    unmet = (batch for batch in required if room.times(batch[0], batch[0].depth).sum() < len(batch))
    first, *others = next(unmet, None) or required[-1]
    label, of_node = domains.labels[first.depth], domains.of_node[first.depth]
    subject = f"{'each' if others else 'a'} slice of {first.subject}" if first.is_slice else first.subject
    allowed, fitting = room.open_to(first, first.depth), int(room.times(first, first.depth).sum())
    rule = f"{subject} must be within one {label}"
    if not any(of_node[gang.groups[group].rows].any() for group in first.counts):
        labels = domains.labels[1 : first.depth + 1]
        return (
            f"{rule}, and no node that it may use has the label{'s' * (len(labels) > 1)} {', '.join(labels)}"
        )
    if first.pinned and not allowed.any():
        return f"{rule}, and no one of those has all the nodes to which its members are tied"
    if of_node[first.running].any():
        where = _name(gang, first.depth, int(allowed.argmax()))
        return (
            f"{subject} must stay within {where}, where its other members are, and that {has} too little room"
        )
    if fitting > len(others):
        return f"{rule}, and none {has} room that suits it while the rest of its gang's needs are met"
    if others:
        return f"{rule}, and the cluster {has} room for {fitting} of these {len(others) + 1}"
    return f"{rule}, and {_best_domain(gang, room, first, has)}"


def _best_domain(gang: GangInfo, room: DomainRoom, colocation: Colocation, has: str) -> str:
    sizes = {group: len(gang.groups[group].units[0].members) for group in colocation.counts}
    members = sum(sizes[group] * count for group, count in colocation.counts.items())
    left = room.left(colocation.depth)[:, room.open_to(colocation, colocation.depth)]
    each = (sizes[group] * np.minimum(left[group], count) for group, count in colocation.counts.items())
    if (most := int(np.max(sum(each), initial=0))) < members:
        return f"none {has} room for more than {most} of its {members} members"
    return f"none {has} room for its {members} members together"


def _name(gang: GangInfo, depth: int, number: int) -> str:
    domains, nodes = gang.topology.domains, gang.cluster.nodes
    row = int(domains.a_node[depth][number])
    if depth == domains.node_depth:
        return f"node {nodes.name(row)}"
    return ",".join(f"{label}={nodes.labels(row)[label]}" for label in domains.labels[1 : depth + 1])
