"""Lists the domains in which to make or await room for a gang that names a topology level."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from gpuslice.scheduling.cluster.labels import Indices, Mask, Numbers
from gpuslice.scheduling.gang.capacity import FreeCapacity
from gpuslice.scheduling.gang.groups import GangInfo
from gpuslice.scheduling.gang.topology.orders import LeastToFree
from gpuslice.scheduling.gang.topology.search import DomainSearch

_PREFERRED_CHOICES = 4


def required_domains(
    gang: GangInfo, now: FreeCapacity, then: FreeCapacity, price: Numbers | None = None
) -> Iterable[GangInfo]:
    """Returns the gang narrowed to each choice of domains that might hold it `then`, or else as it is.

    Those that lack least `now` come first, and then those whose nodes have the lowest `price`.
    """
    return _search(gang, now, then, price, preferences=False) if gang.topology.requires else [gang]


def preferred_domains(
    gang: GangInfo, now: FreeCapacity, then: FreeCapacity, price: Numbers
) -> Iterator[GangInfo]:
    """Yields the first few choices that follow the gang's preferences too, if it has any."""
    if gang.topology.prefers:
        yield from islice(_search(gang, now, then, price, preferences=True), _PREFERRED_CHOICES)


def _search(
    gang: GangInfo, now: FreeCapacity, then: FreeCapacity, price: Numbers | None, *, preferences: bool
) -> DomainSearch:
    room = gang.domain_room(then)
    order = LeastToFree(gang, gang.domain_room(now), room, price)
    return DomainSearch(gang, room, order, preferences=preferences)


def node_prices(presence: tuple[Indices, Indices], costs: Numbers, nodes: int) -> Numbers:
    """Ranks the nodes by what it costs to clear them. `costs` are by workload, the weightiest row first."""
    rows, numbers = presence
    sums = [np.bincount(rows, each[numbers], nodes).round(9) for each in costs]
    return np.lexsort(sums[::-1]).argsort().astype(np.float64)


def nodes_to_clear(gang: GangInfo, now: FreeCapacity) -> Mask:
    """Returns the nodes on which an eviction could help, which for a narrowed gang are few.

    A launcher that may go anywhere adds none, if it has room away from the others.
    """
    rows = np.full(len(gang.used_nodes), gang.inter_pod)
    for group in gang.groups:
        rows |= group.rows & bool(group.demand.gpus)
    rest = [group for group in gang.groups if not group.demand.gpus]
    units, away = sum(len(group.units) for group in rest), ~rows
    for group in rest:
        rows |= group.rows & (np.count_nonzero(group.room(now)[away]) < units)
    return rows
