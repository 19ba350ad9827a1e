"""Attempts a gang's placement in one choice of domains after another, in the room that is free."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from gpuslice.scheduling.cluster.labels import Indices, Mask, Numbers
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.gang.attempt import PlacementAttempt
from gpuslice.scheduling.gang.devices import DevicePicker
from gpuslice.scheduling.gang.groups import GangInfo, Unit, UnitGroup
from gpuslice.scheduling.gang.packing import node_order
from gpuslice.scheduling.gang.topology.orders import TightestFirst, main_group
from gpuslice.scheduling.gang.topology.search import DomainSearch
from gpuslice.scheduling.placement.device_filters import PlacementHints

_CHOICES_BY_ESTIMATE = 4
_PREFERRED_CHOICES = 32
# The gang's other members cannot lift these, as they could an affinity.
_REPELLED = (NodeReason.PORT_TAKEN, NodeReason.ANTI_AFFINITY, NodeReason.UNWELCOME)


def attempt_in_domains(
    gang: GangInfo,
    hints: PlacementHints,
    within: Mask | None,
    attempt: Callable[[GangInfo], PlacementAttempt],
    *,
    preferences: bool,
) -> PlacementAttempt | None:
    """Returns the first attempt that places every member, if there is one. Raises `InvalidRequest`.

    If the estimate of the room proves too high, each node's devices are searched before more domains are
    tried. Otherwise hundreds that only seem to have room could hide the one that has.
    """
    excluded = gang.gang_gpus if hints.excluded is None else gang.gang_gpus | hints.excluded
    capacity, hints = gang.free_capacity(excluded), replace(hints, gang_gpus=gang.gang_gpus.copy())
    rooms = [
        group.room(capacity) * _not_repelled(gang, group) * (True if within is None else within)
        for group in gang.groups
    ]
    if not (preferences or gang.domain_room(capacity, rooms).times(gang.topology.root, 0).any()):
        return None
    main = main_group(gang, gang.topology.root)
    tier = _tiers(gang, gang.groups[main], rooms[main], hints)
    for limit in (_CHOICES_BY_ESTIMATE, _PREFERRED_CHOICES if preferences else None):
        room, failures = gang.domain_room(capacity, rooms), 0
        search = DomainSearch(gang, room, TightestFirst(gang, room, tier), preferences=preferences)
        for narrowed in islice(search, limit):
            if not (found := attempt(narrowed)).unplaced:
                return found
            search.blame(_at_fault(*found.unplaced))
            failures += 1
        if failures < _CHOICES_BY_ESTIMATE or limit != _CHOICES_BY_ESTIMATE:
            break
        rooms = [_searched_room(gang, *each, hints) for each in zip(gang.groups, rooms, strict=True)]
    return None


def _not_repelled(gang: GangInfo, group: UnitGroup) -> Mask:
    """Returns the nodes from which other pods do not keep the group's first pod, or else not its last."""
    if not group.inter_pod:
        return group.rows
    rows = np.zeros_like(group.rows)
    for pod in (group.pod, group.units[-1].members[0].pod):
        rejected = [each.rows for each in gang.cluster.nodes.fit(pod).rejections if each.reason in _REPELLED]
        rows |= ~np.logical_or.reduce([~group.rows, *rejected])
    return rows


def _tiers(gang: GangInfo, group: UnitGroup, room: Numbers, hints: PlacementHints) -> Indices:
    """Ranks the nodes by how far they fall short of the group's own preferences."""
    picker = DevicePicker(gang, group, room > 0, hints, crowded=False)
    if not picker.rows.any():
        return np.zeros(len(room), np.intp)
    tier, not_preferred, _ = picker.scores()
    return node_order([], [], [], [(~picker.rows).astype(np.float64), tier, not_preferred], []).tier


def _searched_room(gang: GangInfo, group: UnitGroup, room: Numbers, hints: PlacementHints) -> Numbers:
    """Lowers the estimate to the units for which each node has devices that meet their constraints."""
    if not any(option.constraints for own in group.device_requests for each in own for option in each):
        return room
    crowded = group.demand.min_gpu_count < group.demand.gpu_count
    picker = DevicePicker(gang, group, room > 0, hints, crowded=crowded)
    found = room * picker.rows
    for row in found.nonzero()[0].tolist():
        found[row] = picker.count(row, min(int(found[row]), len(group.units)))
    return room if picker.undecided else found


def _at_fault(group: UnitGroup, unplaced: list[Unit]) -> Mask:
    if not group.pinned:
        return group.rows
    return np.bincount([each.row or 0 for each in unplaced], minlength=len(group.rows)) > 0
