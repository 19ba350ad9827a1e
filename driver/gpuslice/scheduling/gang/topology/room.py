"""Counts, for every domain at once, how many colocations of one sort it has room for.

Like the count of members on a node, it is never too low. If the members are equivalent, it is as exact as
that count.
"""

from typing import NamedTuple

import numpy as np

from gpuslice.scheduling.cluster.domains import Domains
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.gang.topology.colocations import Colocation

_ROUNDING = 1e-9


class Domain(NamedTuple):
    depth: int
    number: int


WHOLE_CLUSTER = Domain(0, 1)


class DomainRoom:
    """Tracks what each domain has left, by measure. The first measures are the room for each group."""

    def __init__(self, domains: Domains, supply: Numbers, needs: Numbers) -> None:
        """`supply` is by measure and node. `needs` is what one unit takes, by group and measure."""
        self.domains, self.supply, self._needs = domains, supply, needs
        self._left: dict[int, Numbers] = {}

    def left(self, depth: int) -> Numbers:
        """Returns what is left, by measure and domain."""
        if depth not in self._left:
            self._left[depth] = np.array([self.domains.total(depth, each) for each in self.supply])
        return self._left[depth]

    def times(self, colocation: Colocation, depth: int) -> Numbers:
        """Returns how many such colocations fit in each domain at this depth, with all that they require."""
        need = self._need(colocation)
        most: Numbers = np.floor((self.left(depth)[need > 0] / need[need > 0, None]).min(axis=0) + _ROUNDING)
        most[0] = 0
        for batch in colocation.parts:
            inner_depth = max(depth, batch[0].depth) if batch[0].required else depth
            inner = self.times(batch[0], inner_depth)
            outer = self.domains.outer(inner_depth, depth)
            most = np.minimum(most, np.bincount(outer, inner, len(most)) // len(batch))
        return most * self.open_to(colocation, depth) if colocation.required else most

    def open_to(self, colocation: Colocation, depth: int) -> Mask:
        """Returns the domains at this depth that its members' labels and nodes allow it.

        If those that run are in several, as after nodes were relabelled, it joins most of them.
        """
        own_depth, of_node = min(depth, colocation.depth), self.domains.of_node
        own = self.domains.outer(depth, own_depth)
        allowed: Mask = own > 0
        if (members := np.bincount(of_node[own_depth][colocation.running], minlength=2)[1:]).any():
            allowed &= own == members.argmax() + 1
        for number in set(of_node[depth][colocation.pinned].tolist()):
            allowed &= np.arange(len(allowed)) == number
        return allowed

    def take(self, colocation: Colocation, domain: Domain, within: Domain, times: int = 1) -> bool:
        """Subtracts a colocation from a domain and from those around it, and returns whether they held it.

        It stops short of `within`, which has been charged for it already. `times` of -1 gives it back.
        """
        need, row, held = self._need(colocation), self.domains.a_node[domain.depth][domain.number], True
        for depth in range(within.depth + 1, domain.depth + 1):
            left = self.left(depth)[:, self.domains.of_node[depth][row]]
            left -= times * need
            held &= bool((left >= -_ROUNDING * need).all())
        return held

    def _need(self, colocation: Colocation) -> Numbers:
        need: Numbers = np.array(list(colocation.counts.values())) @ self._needs[list(colocation.counts)]
        return need
