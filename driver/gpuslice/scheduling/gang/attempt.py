"""Makes one attempt at placing a gang, a group at a time."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from gpuslice.scheduling.cluster.devices import DeviceShare
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.cluster.resources import consumption
from gpuslice.scheduling.cluster.transaction import Transaction
from gpuslice.scheduling.gang.devices import DevicePicker, PickedDevices, search_too_costly
from gpuslice.scheduling.gang.groups import GangInfo, MemberInfo, Unit, UnitGroup
from gpuslice.scheduling.gang.packing import NodeCounts, NodeOrder, in_rank_order, node_order, pack, spread
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.placement.allocation import allocate
from gpuslice.scheduling.placement.assignment import Candidate
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.placement.requests import DeviceRequest

_MAX_MISSES = 512  # nodes that seemed to have the devices for a group, and did not


@dataclass(frozen=True, slots=True, eq=False)
class MemberPlacement:
    """Holds the node and devices of one member.

    `device_requests` and `given` refer to the claims of `template`, its counterpart in its group's own
    template.
    """

    member: MemberInfo
    row: int
    template: MemberInfo
    device_requests: Sequence[DeviceRequest]
    given: PickedDevices

    def apply(self, transaction: Transaction) -> None:
        """Puts the member and its devices in the cache, for the length of the transaction.

        GPUs that consume no counters are left out: no other member may have them in any case.
        """
        info = self.member.pod_info
        placed = msgspec.structs.replace(info.placed, row=self.row)
        transaction.swap_pod(self.member.pod.metadata.uid, msgspec.structs.replace(info, placed=placed))
        if others := [each for each in self.given if each[1].counters or not each[1].kind.is_gpu]:
            transaction.set_shares({self.claim_uid: picked_shares(others)})

    @property
    def claim_uid(self) -> str:
        return f"devices of {self.member.pod.metadata.uid}"

    def to_placed(self, node: str) -> Placed:
        claims = zip(self.template.claims, self.member.claims, strict=True)
        own = {first.metadata.uid: claim for first, claim in claims}
        candidates = {
            option: Candidate(replace(option, claim=own[option.claim.metadata.uid]), 0, (), ())
            for alternatives in self.device_requests
            for option in alternatives
        }
        requests = [
            tuple(candidates[option].option for option in alternatives)
            for alternatives in self.device_requests
        ]
        return allocate(
            self.member.claims, requests, [(candidates[option], e) for option, e in self.given], node
        )


def picked_shares(given: PickedDevices) -> tuple[DeviceShare, ...]:
    return tuple(
        (entry.id, consumption(entry.kind, option.capacity) if entry.kind.shared else None)
        for option, entry in given
        if not option.request.admin_access
    )


class PlacementAttempt:
    """Places members within a transaction, and remembers their placements after it has ended."""

    def __init__(
        self, gang: GangInfo, transaction: Transaction, hints: PlacementHints, within: Mask | None
    ) -> None:
        self.gang, self._transaction, self._within = gang, transaction, within
        self.placed: list[MemberPlacement] = []
        self.gang_gpus, self.used_nodes = gang.gang_gpus.copy(), gang.used_nodes.copy()
        self.hints = replace(hints, gang_gpus=self.gang_gpus)
        self.unplaced: tuple[UnitGroup, list[Unit]] | None = None
        """The first group that did not fit, and those of its units that have no place."""

    def placements(self) -> tuple[Placed, ...]:
        """Returns the placements of a gang that fitted whole, in the order of its members."""
        nodes, members = self.gang.cluster.nodes, self.gang.request.members
        placed = {
            placement.member.index: placement.to_placed(nodes.name(placement.row))
            for placement in self.placed
        }
        if any(group.allocates_for_others for group in self.gang.groups):
            left = {uid: each for own in placed.values() for uid, each in own.allocations.items()}
            for index, member in enumerate(members):
                own = {uid: left.pop(uid) for claim in member.claims if (uid := claim.metadata.uid) in left}
                placed[index] = msgspec.structs.replace(placed[index], allocations=own)
        return tuple(placed[index] for index in range(len(members)))

    def excluded(self) -> Mask:
        return self.gang_gpus if self.hints.excluded is None else self.gang_gpus | self.hints.excluded

    def allowed_nodes(self, group: UnitGroup) -> Mask:
        """Returns the nodes that the group may use, given the claims that it inherits."""
        nodes = self.gang.cluster.nodes
        rows = group.rows if self._within is None else group.rows & self._within
        for placement in self.placed if group.inherited_claims else ():
            if uids := [
                c.metadata.uid for c in placement.member.claims if c.metadata.uid in group.inherited_claims
            ]:
                allocations = placement.to_placed(nodes.name(placement.row)).allocations
                for selector in filter(None, (allocations[uid].node_selector for uid in uids)):
                    rows = rows & nodes.matching(selector)
        return rows

    def place_group(
        self, group: UnitGroup, near: Sequence[Mask], cost_to_later: Numbers | None, *, spread_out: bool
    ) -> None:
        """Places as many of the group's units as fit, or raises `InvalidRequest`.

        It prefers the nodes where `cost_to_later` is least, then the gang's own nodes, then those `near`.
        """
        waiting, rows = deque(group.units), self.allowed_nodes(group)
        capacity = self.gang.free_capacity(self.excluded())
        room = group.room(capacity, apart=True) * rows
        if crowded := room.sum() < len(waiting) and group.demand.min_gpu_count < group.demand.gpu_count:
            room = group.room(capacity) * rows
        near = [self.used_nodes, *near]
        if cost_to_later is not None and room.any():
            near = [
                each & (cost_to_later == cost_to_later[room > 0].min()) for each in (self.used_nodes, rows)
            ]
        close, undecided = room * np.logical_or.reduce(near), False
        # Scoring the whole cluster is most of the cost, and needless if the nodes at hand will do.
        near_is_enough = close.sum() >= len(waiting) and not (spread_out or group.inter_pod or group.pinned)
        for scope in (close, room - close) if near_is_enough else (room,):
            if not (waiting and scope.any()):
                continue
            picker = DevicePicker(self.gang, group, scope > 0, self.hints, crowded=bool(crowded))
            scope *= picker.rows
            if group.pinned:
                waiting = deque(each for each in waiting if not self._pin(group, picker, each, scope))
            elif scope.any():
                self._fill(group, picker, waiting, scope, self._node_order(group, picker, near), spread_out)
            undecided |= picker.undecided
        if waiting and undecided:
            raise search_too_costly(group)
        if waiting and not self.unplaced:
            self.unplaced = group, list(waiting)

    def _pin(self, group: UnitGroup, picker: DevicePicker, unit: Unit, room: Numbers) -> bool:
        assert unit.row is not None
        if room[unit.row] < 1 or not self._take(group, picker, unit, unit.row):
            return False
        room[unit.row] -= 1
        return True

    def _fill(
        self,
        group: UnitGroup,
        picker: DevicePicker,
        waiting: deque[Unit],
        room: Numbers,
        ordering: NodeOrder,
        spread_out: bool,
    ) -> None:
        """Places waiting units, choosing nodes again whenever one takes fewer than was estimated."""
        if group.inter_pod and len(waiting) > 1 and self._excludes_from_node(waiting[0], waiting[1], room):
            room = np.minimum(room, 1)
        misses = 0
        while waiting:
            feasible = room * self._fit(waiting[0].members[0]) if group.inter_pod else room
            counts: NodeCounts = (spread if spread_out else pack)(feasible, len(waiting), ordering)
            if not counts:
                return
            if group.is_ranked or ordering.levels:
                # The ranks that follow a leader of another group fill up its node, or leave it a place.
                counts = in_rank_order(counts, ordering.levels)[:: -1 if group.follows_leader else 1]
            before = len(waiting)
            for row, count in counts:
                while count and self._take(group, picker, waiting[0], row):
                    waiting.popleft()
                    room[row], count = room[row] - 1, count - 1
                if count and group.inter_pod and len(waiting) < before:
                    break  # The node may be open again when others have been placed.
                if count:
                    room[row], misses = 0, misses + (len(waiting) == before)
            if waiting and misses > _MAX_MISSES:
                raise search_too_costly(group)

    def _node_order(self, group: UnitGroup, picker: DevicePicker, near: Sequence[Mask]) -> NodeOrder:
        cluster, pod = self.gang.cluster, group.pod
        devices, rows = cluster.devices, np.arange(len(cluster.nodes))
        keys = [term.topology_key for term in pod.spec.affinity.pod_affinity.required]
        left = np.minimum(devices.memory_left[self.gang_gpus], devices.compute_left[self.gang_gpus])
        taken = np.bincount(devices.row[self.gang_gpus] + 1, left, len(rows) + 1)[1:]
        tier, not_preferred, cost = picker.scores()
        return node_order(
            [cluster.nodes.domains(key) for key in keys if key],
            self.gang.topology.levels,
            near,
            [tier, not_preferred],
            [(devices.by_node.of(rows).left - taken).round(9), cost],
        )

    def _fit(self, member: MemberInfo) -> Mask:
        return self.gang.cluster.nodes.fit(member.pod).mask

    def _excludes_from_node(self, one: Unit, other: Unit, room: Numbers) -> bool:
        """Returns whether anti-affinity keeps the other unit off the first one's node."""
        row, member = int((room * self._fit(one.members[0])).argmax()), one.members[0]
        with Transaction(self.gang.cluster) as transaction:
            MemberPlacement(member, row, member, (), []).apply(transaction)
            rejections = self.gang.cluster.nodes.fit(other.members[0].pod).rejections
        return any(each.rows[row] and each.reason is NodeReason.ANTI_AFFINITY for each in rejections)

    def _take(self, group: UnitGroup, picker: DevicePicker, unit: Unit, row: int) -> bool:
        """Places all of the unit on the node, or none of it."""
        placed: list[MemberPlacement] = []
        for position, member in enumerate(unit.members):
            given = picker.pick(row, position) if not group.inter_pod or self._fit(member)[row] else None
            if given is None:
                self._transaction.rollback(
                    (each.member.pod.metadata.uid for each in placed), (each.claim_uid for each in placed)
                )
                self._mark(placed, False)
                return False
            placed.append(
                MemberPlacement(
                    member, row, group.template.members[position], group.device_requests[position], given
                )
            )
            placed[-1].apply(self._transaction)
            self._mark(placed[-1:], True)
        self.placed += placed
        self.used_nodes[row] = True
        return True

    def _mark(self, placed: Iterable[MemberPlacement], taken: bool) -> None:
        for option, entry in (each for placement in placed for each in placement.given):
            if entry.kind.is_gpu and not option.request.admin_access:
                self.gang_gpus[entry.index] = taken
