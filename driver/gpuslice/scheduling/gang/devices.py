"""Picks the devices for a group's members on one node, by the same search as for a single pod."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gpuslice.scheduling.cluster.devices import DeviceEntry
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.gang.groups import GangInfo, UnitGroup
from gpuslice.scheduling.outcomes import InvalidReason, InvalidRequest
from gpuslice.scheduling.placement.assignment import Candidate
from gpuslice.scheduling.placement.device_filters import DeviceFilter, PlacementHints
from gpuslice.scheduling.placement.place import policy_for, raise_where_kubernetes_would
from gpuslice.scheduling.placement.preferences import TOPOLOGY, select_devices
from gpuslice.scheduling.placement.requests import RequestOption
from gpuslice.scheduling.placement.scoring import NodeRanking
from gpuslice.scheduling.placement.search import SearchBudget, SearchBudgetExceeded, search

PickedDevices = list[tuple[RequestOption, DeviceEntry]]


class DevicePicker:
    """Filters devices once for a group, and searches equivalent nodes once, which makes a large gang cheap.

    As members are placed, the caller must mark their GPUs in `hints.gang_gpus` and allocate their other
    devices.
    """

    def __init__(
        self, gang: GangInfo, group: UnitGroup, rows: Mask, hints: PlacementHints, *, crowded: bool
    ) -> None:
        """Filters and ranks the nodes in `rows`, or raises `InvalidRequest`.

        With `crowded`, a member's slices go on as few GPUs as they can.
        """
        assert hints.gang_gpus is not None
        cluster = gang.cluster
        requests = [alternatives for own in group.device_requests for alternatives in own]
        self._devices, self._crowded = cluster.devices, crowded
        self._preferred, self._gang_gpus = hints.preferred, hints.gang_gpus
        self._ends = np.cumsum([0, *map(len, group.device_requests)]).tolist()
        self._budget, self._preference_budget = SearchBudget(), SearchBudget()
        self._candidates: dict[int, list[list[Candidate]]] = {}
        self._signatures: dict[int, int | None] = {}
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Hashable, list[tuple[RequestOption, int]] | None] = {}
        self.undecided = False
        """Whether a node was passed over only because the search ran out of steps."""

        device_filter = DeviceFilter(cluster, rows, gang.request.drivers, hints=hints)
        filtered = [[device_filter.apply(option) for option in alternatives] for alternatives in requests]
        raise_where_kubernetes_would(device_filter, filtered)
        self.rows = device_filter.feasible_nodes(filtered)
        if self.rows.any():
            self._ranking = NodeRanking(
                device_filter, filtered, self.rows, group.pod, policy_for(requests, gang.request.policy)
            )
        options = [each for alternatives in filtered for each in alternatives]
        self._wanted = [each.wanted for each in options]
        self._all_local = all((self._devices.row[each.devices] >= 0).all() for each in options)
        self._attributes = [
            constraint.attribute for each in options for constraint in each.option.constraints
        ]
        self._attributes += TOPOLOGY.values()

    def scores(self) -> Numbers:
        return self._ranking.scores()

    def pick(self, row: int, position: int) -> PickedDevices | None:
        """Returns devices on this node for the member at this position in a unit, if there are any."""
        if self._ends[position] == self._ends[position + 1]:
            return []
        entries = self._devices.on_node.get(row, [])
        if row not in self._signatures:
            self._signatures[row] = self._signature(entries)
        if self._signatures[row] is None:
            return self._search(row, position)
        key = (
            self._signatures[row],
            position,
            *(self._gang_gpus[each.index] or each.taken for each in entries),
        )
        if key not in self._known:
            given = self._search(row, position)
            self._known[key] = None if given is None else [(o, entries.index(entry)) for o, entry in given]
        known = self._known[key]
        return None if known is None else [(option, entries[place]) for option, place in known]

    def count(self, row: int, at_most: int) -> int:
        """Returns for how many units in turn this node has GPUs, and takes none of them."""
        members, picked, taken = len(self._ends) - 1, 0, list[int]()
        while picked < at_most * members and (given := self.pick(row, picked % members)) is not None:
            taken += [e.index for option, e in given if e.kind.is_gpu and not option.request.admin_access]
            self._gang_gpus[taken] = True
            picked += 1
        self._gang_gpus[taken] = False
        return picked // members

    def _signature(self, entries: Sequence[DeviceEntry]) -> int | None:
        """Returns a number that is equal for nodes that the search cannot tell apart.

        It is None if a pick does more than take a device.
        """
        if not self._all_local:
            return None
        preferred, values = self._preferred, dict[object, int]()
        values[None] = 0
        signature = []
        for each in entries:
            wanted = [mask[each.index] for mask in self._wanted]
            if any(wanted) and (each.counters or (each.kind.shared and not each.kind.is_gpu)):
                return None
            groups = [values.setdefault(each.attribute(name), len(values)) for name in self._attributes]
            preference = 0 if preferred is None else preferred[each.index]
            signature.append((each.kind, each.in_use, preference, *each.free.values(), *wanted, *groups))
        return self._numbers.setdefault(tuple(signature), len(self._numbers))

    def _search(self, row: int, position: int) -> PickedDevices | None:
        if row not in self._candidates:
            self._candidates[row] = self._ranking.candidates(row)
        requests = self._candidates[row][self._ends[position] : self._ends[position + 1]]
        entries = dict.fromkeys(
            entry for alternatives in requests for candidate in alternatives for entry in candidate.devices
        )
        gone = {each for each in entries if each.taken or self._gang_gpus[each.index]}
        try:
            if self._crowded:
                gpus = [each for each in entries if each.kind.is_gpu and each not in gone]
                for kept in range(1, len(gpus)):
                    if search(_without(requests, gone | {*gpus[kept:]}), self._devices, self._budget):
                        gone.update(gpus[kept:])
                        break
            found = select_devices(
                _without(requests, gone), self._devices, self._budget, self._preference_budget
            )
        except SearchBudgetExceeded:
            self.undecided = True
            return None
        return [(candidate.option, entry) for candidate, entry in found.picks] if found else None


def _without(requests: list[list[Candidate]], gone: set[DeviceEntry]) -> list[list[Candidate]]:
    """Returns the requests without the devices that are `gone`.

    An option for all devices cannot do without any, and admin access is excluded from none.
    """

    def less(candidate: Candidate) -> Candidate | None:
        if candidate.admin or gone.isdisjoint(candidate.devices):
            return candidate
        kept = tuple(entry for entry in candidate.devices if entry not in gone)
        return replace(candidate, devices=kept) if candidate.option.count and kept else None

    return [list(filter(None, map(less, alternatives))) for alternatives in requests]


def search_too_costly(group: UnitGroup) -> InvalidRequest:
    return InvalidRequest(
        InvalidReason.TOO_HARD,
        f"pod {group.pod.key}: there are too many ways to combine its requests "
        "with its gang's to tell if one fits: use fewer requests or constraints, or narrower selectors",
    )
