"""Chooses a domain for each of a gang's colocations, and goes on to other choices if that one fails.

Each choice comes as a gang whose groups may use only the nodes of their domains, and which names no level. So
placement, preemption and reservation need know nothing more of topology.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.gang.groups import GangInfo, UnitGroup
from gpuslice.scheduling.gang.topology.colocations import Colocation, GangTopology
from gpuslice.scheduling.gang.topology.room import WHOLE_CLUSTER, Domain, DomainRoom

# A caller tries each choice by some passes over all the devices for each group, and a step for each member.
_MAX_DEVICES_PASSED, _DEVICES_PER_MEMBER, _DEVICES_PER_PASS = 4_000_000, 200, 4_000
_MIN_CHOICES = 8
_MAX_DEAD_ENDS, _COLOCATIONS_PER_DEAD_END = 1024, 8

_Batch = Sequence[Colocation]


class DomainOrder(Protocol):
    """Says which of the domains with room are best."""

    def choose(self, batch: _Batch, depth: int, room: Numbers) -> list[int]:
        """Returns a domain at this depth for each colocation. `room` says how many each holds."""

    def chosen(self, colocation: Colocation, domain: Domain, within: Domain, times: int) -> None:
        """Notes a choice or, with `times` of -1, that it is undone."""


class DomainSearch:
    """Yields the gang narrowed to one choice of domains after another, the best first.

    With `preferences`, a preferred level is tried, and then each wider one. Without, they are ignored. The
    choices end early in a large cluster, once trying them has cost about a second.
    """

    def __init__(self, gang: GangInfo, room: DomainRoom, order: DomainOrder, *, preferences: bool) -> None:
        self._gang, self._room, self._order, self._preferences = gang, room, order, preferences
        self._domains = room.domains
        self._blamed: Mask | None = None
        self._dead_ends = 0

    @property
    def is_spent(self) -> bool:
        """Returns whether it has met so many dead ends that it gives up."""
        return self._dead_ends > _MAX_DEAD_ENDS

    def blame(self, rows: Mask) -> None:
        """Says that the last choice failed on these nodes, so that the next one differs there."""
        self._blamed = rows

    def __iter__(self) -> Iterator[GangInfo]:
        root, spent, count = self._gang.topology.root, 0, 0
        todo: list[tuple[_Batch, Domain]] = [(batch, WHOLE_CLUSTER) for batch in root.parts]
        # One for each batch at the front of `todo`, with the length that `todo` had before its choice.
        frames: list[tuple[Iterator[list[Domain]], int]] = []
        chosen, advances = {root: WHOLE_CLUSTER}, True
        while not self.is_spent:
            if advances and len(frames) < len(todo):
                frames.append((self._choices(*todo[len(frames)]), len(todo)))
            elif advances:
                if count >= _MIN_CHOICES and spent > _MAX_DEVICES_PASSED:
                    return
                narrowed = self._narrowed(chosen)
                spent, count = spent + _cost_of_trying(narrowed), count + 1
                yield narrowed
            if not frames:
                return
            choices, length = frames[-1]
            del todo[length:]
            found = next(choices, None)
            if advances := found is not None:
                for each, domain in zip(todo[len(frames) - 1][0], found or (), strict=True):
                    chosen[each] = domain
                    todo += [(batch, domain) for batch in each.parts]
            else:
                frames.pop()

    def _choices(self, batch: _Batch, within: Domain) -> Iterator[list[Domain]]:
        """Yields domains for the batch, which are taken from the room until the next choice is asked for."""
        first = batch[0]
        depths = range(first.depth, within.depth, -1)
        for depth in depths[:1] if first.required else depths if self._preferences else ():
            room = self._room.times(first, depth) * self._room.open_to(first, depth)
            room *= self._domains.outer(depth, within.depth) == within.number
            # Every other choice puts fewer in some domain that this one uses, so each of those is a branch.
            branches: list[tuple[Numbers, dict[int, int]]] = [(room, {})]
            seen = set[tuple[int, ...]]()
            while branches and not self.is_spent:
                room, limits = branches.pop()
                (room := room.copy())[list(limits)] = list(limits.values())
                if room.sum() < len(batch):
                    continue
                numbers = self._order.choose(batch, depth, room)
                domains = [Domain(depth, number) for number in numbers]
                if self._take(batch, domains, within, 1) and tuple(sorted(numbers)) not in seen:
                    seen.add(tuple(sorted(numbers)))
                    yield domains
                self._take(batch, domains, within, -1)
                if not (further := self._branches(depth, Counter(numbers))):
                    return
                branches += [(room, limits) for limits in further]
        if not (first.required and depths):
            yield [within] * len(batch)

    def _take(self, batch: _Batch, domains: Sequence[Domain], within: Domain, times: int) -> bool:
        held = True
        for each, domain in zip(batch, domains, strict=True):
            held &= self._room.take(each, domain, within, times)
            self._order.chosen(each, domain, within, times)
        return held

    def _branches(self, depth: int, given: Counter[int]) -> list[dict[int, int]]:
        """Returns the lower limits on domains that are worth trying, or none if the fault lies elsewhere."""
        if self._blamed is not None:
            at_fault = given.keys() & self._domains.of_node[depth][self._blamed].tolist()
            if not (at_fault or self._gang.inter_pod):
                return []
            self._blamed = None
            if at_fault:
                return [{number: given[number] - 1 for number in at_fault}]
        self._dead_ends += 1 + given.total() // _COLOCATIONS_PER_DEAD_END
        return [{number: count - 1} for number, count in given.items()]

    def _narrowed(self, chosen: dict[Colocation, Domain]) -> GangInfo:
        """Splits each group by domain, but for units that are given a node each, which stay one group."""
        gang, domains = self._gang, self._domains
        split: defaultdict[tuple[int, Domain | None], list[tuple[int, int]]] = defaultdict(list)
        for colocation, domain in chosen.items():
            for index, number in colocation.units:
                key = None if domain.depth == domains.node_depth else domain
                split[index, key].append((number, int(domains.a_node[domain.depth][domain.number])))
        groups: list[UnitGroup] = []
        for (index, within), places in sorted(split.items(), key=lambda each: (each[0][0], min(each[1]))):
            group = gang.groups[index]
            if within:
                units = [group.units[number] for number, _ in sorted(places)]
                rows = domains.of_node[within.depth] == within.number
            else:
                units = [replace(group.units[number], row=row) for number, row in sorted(places)]
                rows = np.bincount([row for _, row in places], minlength=len(group.rows)) > 0
            groups.append(replace(group, units=units, rows=group.rows & rows))
        return replace(gang, groups=groups, topology=GangTopology(domains))


def _cost_of_trying(gang: GangInfo) -> int:
    passes = len(gang.groups) * (len(gang.gang_gpus) + _DEVICES_PER_PASS)
    return passes + _DEVICES_PER_MEMBER * len(gang.request.members)
