"""Defines the two orders in which domains are chosen: for room that is free, and for room yet to be freed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuslice.scheduling.cluster.labels import Indices, Numbers
from gpuslice.scheduling.gang.capacity import free_when_empty
from gpuslice.scheduling.gang.groups import GangInfo
from gpuslice.scheduling.gang.packing import in_rank_order, node_order, pack
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.gang.topology.colocations import Colocation
from gpuslice.scheduling.gang.topology.room import Domain, DomainRoom
from gpuslice.scheduling.outcomes import InvalidRequest


def main_group(gang: GangInfo, colocation: Colocation) -> int:
    """Returns the group that takes most of a colocation's GPUs, by whose room domains are compared."""
    counts = colocation.counts
    return max(counts, key=lambda group: (counts[group] * gang.groups[group].demand.gpu_count, counts[group]))


class TightestFirst:
    """Takes the domain with least to spare, which leaves the large ones to gangs that need them.

    Before that come room for members that are still expected, the members' own preferences as each node's
    `tier` gives them, and nearness to the rest of the gang.
    """

    def __init__(self, gang: GangInfo, room: DomainRoom, tier: Indices) -> None:
        self._gang, self._room, self._tier, self._domains = gang, room, tier, room.domains
        self._near = gang.used_nodes.astype(np.float64)

    def chosen(self, colocation: Colocation, domain: Domain, within: Domain, times: int) -> None:
        self._near[self._domains.a_node[domain.depth][domain.number]] += times * bool(colocation.units)

    def choose(self, batch: Sequence[Colocation], depth: int, room: Numbers) -> list[int]:
        domains, first = self._domains, batch[0]
        group, depths = main_group(self._gang, first), range(depth, 0, -1)
        spare = [self._room.left(each)[group][domains.outer(depth, each)] for each in depths]
        near = [(domains.total(each, self._near) > 0)[domains.outer(depth, each)] for each in depths]
        tier, usable = np.full(len(room), np.inf), self._room.supply[group] > 0
        np.minimum.at(tier, domains.of_node[depth][usable], self._tier[usable])
        tier = np.minimum(tier, len(usable))
        if len(batch) == 1:
            growth = [] if first.is_slice else self._lack_of_room_to_grow(first, depth, spare[0])
            keys = [
                room == 0,
                *self._lack_of_room_for_expected(depth),
                *growth,
                tier,
                *(1.0 - each for each in near),
                *spare,
            ]
            return [int(np.lexsort(keys[::-1])[0])]
        levels = [domains.outer(depth, each) for each in range(1, depth)]
        ordering = node_order([], levels, [near[0]], [tier], spare)
        counts = in_rank_order(pack(room, len(batch), ordering), levels)
        return [number for number, count in counts for _ in range(count)]

    def _lack_of_room_for_expected(self, depth: int) -> list[Numbers]:
        """Says of each domain whether it could never hold the expected members, and whether it cannot now."""
        cluster, request = self._gang.cluster, self._gang.request
        if not request.expected:
            return []
        try:
            rest = read_gang(cluster, replace(request, members=request.expected, expected=()))
        except InvalidRequest:  # They will be told so themselves, if they are still the same.
            return []
        everyone = Colocation(
            "", 0, False, counts=Counter({n: len(g.units) for n, g in enumerate(rest.groups)})
        )
        capacities = free_when_empty(cluster, rest.resources, rest.gang_gpus), rest.free_capacity()
        return [
            (rest.domain_room(each).times(everyone, depth) == 0).astype(np.float64) for each in capacities
        ]

    def _lack_of_room_to_grow(self, colocation: Colocation, depth: int, spare: Numbers) -> list[Numbers]:
        gang, more = self._gang, self._gang.request.more_members
        if gang.groups[group := main_group(gang, colocation)].demand.gpus or not more:
            return [-np.minimum(spare, colocation.counts[group] + more)]
        # A leader without a GPU is starting first, and nothing is known of its workers but their number.
        gpus = gang.cluster.devices.by_node.of(np.arange(len(gang.used_nodes)))
        total, left = (self._domains.total(depth, each) for each in (gpus.total, gpus.left))
        return [-np.minimum(total, more), -left.round(6), -total]


class LeastToFree:
    """Takes the domain that lacks least of what is needed `now`, and then that whose nodes cost least."""

    def __init__(self, gang: GangInfo, now: DomainRoom, then: DomainRoom, price: Numbers | None) -> None:
        self._gang, self._now, self._then, self._price = gang, now, then, price

    def chosen(self, colocation: Colocation, domain: Domain, within: Domain, times: int) -> None:
        self._now.take(colocation, domain, within, times)

    def choose(self, batch: Sequence[Colocation], depth: int, room: Numbers) -> list[int]:
        now, domains, first = self._now, self._now.domains, batch[0]
        group, most = main_group(self._gang, first), np.minimum(room, len(batch)).astype(np.intp)
        numbers = np.repeat(np.arange(len(most)), most)
        places = np.arange(1, len(numbers) + 1) - (most.cumsum() - most)[numbers]
        need = first.counts[group]
        lacking = np.clip(places * need - now.left(depth)[group][numbers], 0, need)
        price = np.zeros(len(room))
        if self._price is not None:
            gain = self._then.supply[group] - now.supply[group]
            price = domains.total(depth, self._price * gain) / np.maximum(domains.total(depth, gain), 1)
        best = np.lexsort((price[numbers], lacking, places > now.times(first, depth)[numbers]))
        chosen: list[int] = numbers[best[: len(batch)]].tolist()
        return chosen
