"""Sorts a gang's members into groups of equivalent ones, so that the cluster is filtered once for each."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import msgspec
import numpy as np

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.topology import has_topology, position_of
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.nodes import pod_info
from gpuslice.scheduling.cluster.selectors import SelectorBudget
from gpuslice.scheduling.cluster.volumes import volume_claims
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS, UnitDemand
from gpuslice.scheduling.gang.groups import GangInfo, GangMember, GangRequest, MemberInfo, Unit, UnitGroup
from gpuslice.scheduling.gang.topology.colocations import GangTopology, Participant, UnitId, read_colocations
from gpuslice.scheduling.outcomes import InvalidReason, InvalidRequest
from gpuslice.scheduling.placement.allocation import check_limit
from gpuslice.scheduling.placement.device_filters import DeviceFilter, filtering_steps
from gpuslice.scheduling.placement.place import node_restrictions
from gpuslice.scheduling.placement.requests import read_requests

MAX_GROUPS = 256  # each costs a pass over the whole cluster
_FREE_FILTER_RUNS = 4  # for each group, beyond the selector budget that all groups share


def read_gang(cluster: Cluster, request: GangRequest) -> GangInfo:
    """Sorts a request's members into groups, or raises `InvalidRequest`."""
    if len(request.members) > MAX_MEMBERS:
        raise InvalidRequest(
            InvalidReason.BAD_GANG,
            f"its gang has {len(request.members):,} members, but one can have {MAX_MEMBERS:,}: split it",
        )
    gang_gpus, used_nodes = np.zeros(len(cluster.devices.live), bool), np.zeros(len(cluster.nodes), bool)
    claims = [claim for each in request.scheduled for claim in each.claims]
    if len(request.members) > 1:
        claims += [claim for each in request.members for claim in each.claims]
    for allocation in filter(None, (claim.status.allocation for claim in claims)):
        for result in allocation.devices.results:
            entry = cluster.devices.entry((result.driver, result.pool, result.device))
            if entry and entry.kind.is_gpu and not result.admin_access:
                gang_gpus[entry.index] = True
    rows = (cluster.nodes.find(node) for each in request.scheduled for _, node in each.pods)
    used_nodes[[row for row in rows if row is not None]] = True
    groups = _GroupBuilder(cluster, request).groups()
    _mark_followers(groups)
    return GangInfo(cluster, request, groups, gang_gpus, used_nodes, _topology(cluster, request, groups))


def _topology(cluster: Cluster, request: GangRequest, groups: Sequence[UnitGroup]) -> GangTopology:
    domains = cluster.nodes.nested_domains(request.topology)
    running = [each for workload in request.scheduled for each in workload.pods]
    pods = (*(each.pod for each in request.members), *(pod for pod, _ in running))
    if not (request.required_level or any(map(has_topology, pods))):
        return GangTopology(domains)
    everyone = [
        Participant(each.pod, bool(each.original.claims), UnitId(index, number), unit.row)
        for index, group in enumerate(groups)
        for number, unit in enumerate(group.units)
        for each in unit.members
    ]
    everyone += [
        Participant(pod, bool(pod.spec.resource_claims), None, cluster.nodes.find(node))
        for pod, node in running
    ]
    return read_colocations(domains, everyone, request.required_level)


def _position(unit: Unit) -> tuple[int, int] | None:
    return position_of(unit.members[0].pod)


def _mark_followers(groups: Sequence[UnitGroup]) -> None:
    with_gpus = sorted((group for group in groups if group.demand.gpus), key=lambda group: len(group.units))
    if len(with_gpus) == 2 and len(with_gpus[0].units) == 1:
        leader, first = (_position(group.units[0]) or (0, 0) for group in with_gpus)
        with_gpus[1].follows_leader = leader <= first


def _unallocated(member: GangMember) -> dict[str, ResourceClaim]:
    return {each.metadata.uid: each for each in member.claims if each.status.allocation is None}


def _encode(*things: object) -> bytes:
    return msgspec.json.encode(things, order="deterministic")


class _GroupBuilder:
    def __init__(self, cluster: Cluster, request: GangRequest) -> None:
        self._cluster, self._request = cluster, request
        self._budget = SelectorBudget(len(cluster.devices.entries))
        self._masks: dict[bytes, tuple[Mask, int | None]] = {}
        self._spans_nodes: dict[bytes, bool] = {}

    def groups(self) -> list[UnitGroup]:
        all_members, nodes = self._request.members, self._cluster.nodes
        pods = [each.pod for each in all_members]
        has_anti_affinity = any(pod.spec.affinity.pod_anti_affinity.required for pod in pods)
        compete = has_anti_affinity or nodes.contend_for_volumes(pods)
        alike: defaultdict[Hashable, list[Unit]] = defaultdict(list)
        properties: dict[Hashable, tuple[Mask, bool, tuple[str, ...]]] = {}
        for members, inherited_claims in self._units():
            rows, row = self._rows([member.original for member in members])
            inter_pod = compete or any(nodes.has_inter_pod_constraints(member.pod) for member in members)
            key = (
                *map(_equivalence_key, members),
                rows.tobytes() if row is None else None,
                inter_pod,
                inherited_claims,
            )
            alike[key].append(Unit(members, row))
            properties.setdefault(key, (rows, inter_pod, inherited_claims))
            if len(alike) > MAX_GROUPS:
                raise InvalidRequest(
                    InvalidReason.BAD_GANG,
                    f"its gang has over {MAX_GROUPS} types of member, going by their claims, requests and "
                    "the nodes they may use: make more of them alike, or split it",
                )
        inherited = {uid for _, _, inherited_claims in properties.values() for uid in inherited_claims}
        return [self._group(units, *properties[key], inherited) for key, units in alike.items()]

    def _units(self) -> Iterator[tuple[tuple[MemberInfo, ...], tuple[str, ...]]]:
        """Yields each unit's members and inherited claims, in the order of the units' first members."""
        all_members = self._request.members
        unallocated = list(map(_unallocated, all_members))
        users: defaultdict[str, list[int]] = defaultdict(list)
        for index, claims in enumerate(unallocated):
            for uid in claims:
                users[uid].append(index)
        binding = {
            uid: each
            for uid, each in users.items()
            if each[1:] and not self._may_span_nodes(unallocated[each[0]][uid])
        }
        seen, opened = set[int](), set[str]()
        for first in range(len(all_members)):
            if first in seen:
                continue
            together = [first]
            seen.add(first)
            for index in together:  # It grows as it goes.
                fresh = {other for uid in unallocated[index] for other in binding.pop(uid, ())} - seen
                together += fresh
                seen |= fresh
            inherited_claims = tuple(
                sorted({uid for index in together for uid in unallocated[index] if uid in opened})
            )
            members = []
            for index in sorted(together):
                own = tuple(claim for uid, claim in unallocated[index].items() if uid not in opened)
                opened.update(unallocated[index])
                members.append(
                    MemberInfo(index, all_members[index], own, pod_info(all_members[index].pod, -1))
                )
            yield tuple(members), inherited_claims

    def _may_span_nodes(self, claim: ResourceClaim) -> bool:
        """Returns whether the claim might get only devices that many nodes can reach."""
        cluster = self._cluster
        if not cluster.devices.attached:
            return False
        if (key := _encode(claim.spec)) not in self._spans_nodes:
            device_filter = DeviceFilter(cluster, cluster.known_nodes(), self._request.drivers, self._budget)
            requests = read_requests([claim], cluster.classes, self._budget)
            self._spans_nodes[key] = all(
                any(
                    (cluster.devices.row[device_filter.apply(option).devices] < 0).any()
                    for option in alternatives
                )
                for alternatives in requests
            )
        return self._spans_nodes[key]

    def _rows(self, members: Iterable[GangMember]) -> tuple[Mask, int | None]:
        """Returns the nodes that could ever take these members together, and the row if there is just one."""
        found = []
        for each in members:
            spec, allocations = each.pod.spec, (claim.status.allocation for claim in each.claims)
            key = _encode(
                (spec.node_name, spec.node_selector, spec.affinity.node_affinity.required, spec.tolerations),
                (volume_claims(each.pod), sorted(each.excluded_nodes)),
                [allocation.node_selector for allocation in allocations if allocation],
            )
            if key not in self._masks:
                rows = self._cluster.nodes.eligible(each.pod)
                for _, _, passing in node_restrictions(self._cluster, each.claims, each.excluded_nodes):
                    rows = rows & passing
                self._masks[key] = rows, _only(rows)
            found.append(self._masks[key])
        if len(found) == 1:
            return found[0]
        rows = np.logical_and.reduce([mask for mask, _ in found])
        return rows, _only(rows)

    def _group(
        self,
        units: list[Unit],
        rows: Mask,
        inter_pod: bool,
        inherited_claims: tuple[str, ...],
        inherited: set[str],
    ) -> UnitGroup:
        uids = (claim.metadata.uid for each in units for member in each.members for claim in member.claims)
        allocates_for_others = not inherited.isdisjoint(uids)
        if is_ranked := not allocates_for_others and all(map(_position, units)):
            units = sorted(units, key=lambda each: _position(each) or ())
        cluster, members = self._cluster, units[0].members
        if pins := [each.row for each in units if each.row is not None]:
            rows = np.bincount(pins, minlength=len(rows)) > 0
        requests: Counter[str] = Counter()
        for member in members:
            requests.update({} if member.pod.spec.node_name else member.pod_info.requests)
        claims = [claim for member in members for claim in member.claims]
        pod, devices = members[0].pod, len(cluster.devices.entries)
        with cluster.selector_budgets.for_decision(pod, claims, devices, last=True) as budget:
            device_requests = [read_requests(member.claims, cluster.classes, budget) for member in members]
            for option in (
                option for own in device_requests for alternatives in own for option in alternatives
            ):
                check_limit(option)
            device_filter = DeviceFilter(cluster, rows, self._request.drivers, budget, self._request.hints)
            filtered = [
                [device_filter.apply(option) for option in alternatives]
                for own in device_requests
                for alternatives in own
            ]
        spent = budget.limit - budget.left
        self._budget.spend(max(0, spent - _FREE_FILTER_RUNS * filtering_steps(cluster.devices)))
        one_per_node = any(member.pod_info.placed.ports for member in members) or all(
            cluster.nodes.repels_on_node(pod, each.members[0].pod) for each in units
        )
        return UnitGroup(
            units,
            units[0],
            device_requests,
            UnitDemand(device_filter, filtered, requests),
            rows,
            inter_pod,
            inherited_claims,
            allocates_for_others,
            is_ranked=is_ranked,
            one_per_node=one_per_node,
        )


def _only(rows: Mask) -> int | None:
    return int(rows.argmax()) if np.count_nonzero(rows) == 1 else None


def _equivalence_key(member: MemberInfo) -> bytes:
    spec, affinity = member.pod.spec, member.pod.spec.affinity
    return _encode(
        (member.pod_info.requests, member.pod_info.placed.ports, bool(spec.node_name)),
        (affinity.node_affinity.preferred, affinity.pod_affinity, affinity.pod_anti_affinity),
        spec.topology_spread_constraints,
        [(claim.spec, claim.unknown_fields) for claim in member.claims],
    )
