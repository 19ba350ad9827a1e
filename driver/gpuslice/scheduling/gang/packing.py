"""Chooses nodes for a number of equivalent members, given how many each node has room for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gpuslice.scheduling.cluster.labels import Indices, Mask, Numbers

NodeCounts = list[tuple[int, int]]  # a node's row, and how many go there


@dataclass(frozen=True, slots=True)
class NodeOrder:
    """Holds the criteria for choosing nodes, weightiest first. The arrays are by row, and lower is better."""

    topologies: Sequence[Indices]
    """The nodes' domains, for each label that the member's affinity to other pods names."""
    levels: Sequence[Indices]
    """The nodes' domains at each topology level, the widest first."""
    near: Sequence[Mask]
    """The sets of nodes that are filled first, in turn, and whose domains come before others."""
    tier: Indices
    """How far a node falls short of the member's preferences. It counts before how tight a domain is."""
    rank: Indices


def node_order(
    topologies: Sequence[Indices],
    levels: Sequence[Indices],
    near: Sequence[Mask],
    preferences: Sequence[Numbers],
    tie_breakers: Sequence[Numbers],
) -> NodeOrder:
    """Ranks nodes by `preferences` and then `tie_breakers`, which are sort keys, the weightiest first."""
    order = np.lexsort([*preferences, *tie_breakers][::-1])
    tier, rank = np.zeros_like(order), np.empty_like(order)
    rank[order] = np.arange(len(order))
    if preferences:
        tier[order[1:]] = np.diff(np.array(preferences)[:, order]).any(axis=0).cumsum()
    return NodeOrder(topologies, levels, near, tier, rank)


def pack(room: Numbers, count: int, ordering: NodeOrder) -> NodeCounts:
    """Chooses the fewest domains, and in those the fewest nodes.

    If there is too little room, it takes all.
    """
    used_nodes = np.logical_or.reduce([np.zeros(len(room), bool), *ordering.near])
    for domains in ordering.topologies:
        room = room * _fewest_domains(room, count, domains, used_nodes, ordering.tier)
    # The best zone need not have the best rack, so the narrowest level at which one domain will do is first.
    enough = (each for each in ordering.levels[:0:-1] if np.bincount(each, room)[1:].max(initial=0) >= count)
    for domains in (*islice(enough, not used_nodes.any()), *ordering.levels):
        room = room * _fewest_domains(room, count, domains, used_nodes, ordering.tier)
    counts: NodeCounts = []
    for among in (*ordering.near, room > 0):
        if count:
            counts += (more := _fewest_nodes(room * among, count, ordering.rank))
            count -= sum(number for _, number in more)
            room = room * ~among
    return counts


def spread(room: Numbers, count: int, ordering: NodeOrder) -> NodeCounts:
    """Puts each member on the node with most room left, which leaves some on every node for other groups."""
    levels = np.arange(int(room.max(initial=0)) + 1)
    above = np.bincount(room.astype(np.intp), minlength=len(levels))[::-1].cumsum().cumsum()[::-1]
    level = max(1, int((above >= count).sum()) - 1)
    given = np.maximum(room - level, 0)
    rows = (room >= level).nonzero()[0]
    given[rows[ordering.rank[rows].argsort()][: count - int(given.sum())]] += 1
    return [(row, int(given[row])) for row in given.nonzero()[0].tolist()]


def in_rank_order(counts: NodeCounts, levels: Sequence[Indices]) -> NodeCounts:
    """Orders the nodes so that consecutive members share a domain of every level as often as they can.

    The fullest come first, so that a run of ranks which fills a node begins at a multiple of its length.
    """
    if len(counts) < 2:
        return counts
    rows, numbers = np.array(counts).T
    keys = [key for each in levels for key in (-np.bincount(each[rows], numbers)[each[rows]], each[rows])]
    return [counts[place] for place in np.lexsort([*keys, -numbers][::-1]).tolist()]


def _fewest_nodes(room: Numbers, count: int, rank: Indices) -> NodeCounts:
    """Fills the nodes with most room, and puts the rest on the best node that holds them."""
    rows = room.nonzero()[0]
    counts: NodeCounts = []
    if len(rows) and room.max() < count:
        rows = rows[np.lexsort((rank[rows], -room[rows]))]
        filled = int(room[rows].cumsum().searchsorted(count))
        counts = [(row, int(room[row])) for row in rows[:filled].tolist()]
        rows, count = rows[filled:], count - sum(number for _, number in counts)
    if len(rows := rows[room[rows] >= count]):
        counts.append((int(rows[rank[rows].argmin()]), count))
    return counts


def _fewest_domains(room: Numbers, count: int, domains: Indices, used_nodes: Mask, tier: Indices) -> Mask:
    """Returns the nodes of the domains of `used_nodes`, and of as few more domains as will do.

    A node without the label is a domain of its own.
    """
    if room.sum() <= count or not domains[room > 0].any():
        return room > 0
    domains = np.where(domains > 0, domains, domains.max() + 1 + np.arange(len(room)))
    sums = np.bincount(domains, room).astype(np.float64, copy=False)
    inside = np.bincount(domains[used_nodes], minlength=len(sums)) > 0
    if (short := count - sums[inside].sum()) > 0:
        others = (~inside & (sums > 0)).nonzero()[0]
        others = others[(-sums[others]).argsort(kind="stable")]
        filled = others[: sums[others].cumsum().searchsorted(short)]
        inside[filled] = True
        short -= sums[filled].sum()
        inside[_last_domain(room, short, domains, sums * (~inside & (sums >= short)), tier)] = True
    return inside[domains]


def _last_domain(room: Numbers, count: float, domains: Indices, sums: Numbers, tier: Indices) -> int:
    """Returns the domain with a sum that needs the fewest nodes, then has the best tier, then is tightest."""
    rows = (room * sums[domains]).nonzero()[0]
    rows = rows[np.lexsort((-room[rows], domains[rows]))]
    before = room[rows].cumsum() - room[rows] - (sums.cumsum() - sums)[domains[rows]]
    nodes = np.bincount(domains[rows], before < count, len(sums))
    best = np.full(len(sums), len(room))
    np.minimum.at(best, domains[rows], tier[rows])
    able = sums.nonzero()[0]
    return int(able[np.lexsort((sums[able], best[able], nodes[able]))[0]])
