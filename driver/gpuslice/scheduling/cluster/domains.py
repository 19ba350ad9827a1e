"""Numbers the domains of each topology level, such as the zones, the blocks and the racks."""

from collections.abc import Sequence

import numpy as np

from gpuslice.api.topology import HOSTNAME
from gpuslice.scheduling.cluster.labels import Indices, Mask, Numbers
from gpuslice.scheduling.cluster.node_table import NodeTable


class Domains:
    """Holds each node's domain at each depth. It is valid until a node changes.

    Depth 0 is the whole cluster, the listed labels follow, and the last depth is the node itself. A domain is
    known by its label and all those above it, so two blocks may each have a rack of one name. A node that
    lacks one of these labels is in no domain there, and has the number 0.
    """

    def __init__(self, table: NodeTable, labels: Sequence[str]) -> None:
        self.labels = ("", *(label for label in labels if label != HOSTNAME), HOSTNAME)
        self.of_node: list[Indices] = [np.ones(len(table), np.intp)]
        for label in self.labels[1:-1]:
            outer, column = self.of_node[-1], table.labels.column(label)
            pairs = np.where((outer > 0) & (column.codes > 0), outer * column.distinct + column.codes, 0)
            self.of_node.append(np.unique(np.append(pairs, 0), return_inverse=True)[1][:-1])
        self.of_node.append(np.arange(1, len(table) + 1))
        self.a_node: list[Indices] = []
        """The row of one node in each domain, by depth."""
        for numbers in self.of_node:
            self.a_node.append(np.zeros(numbers.max(initial=0) + 1, np.intp))
            self.a_node[-1][numbers] = np.arange(len(numbers))

    @property
    def node_depth(self) -> int:
        return len(self.labels) - 1

    @property
    def levels(self) -> list[Indices]:
        """Returns the nodes' domains for the listed labels, the widest first."""
        return self.of_node[1:-1]

    def outer(self, depth: int, outer_depth: int) -> Indices:
        """Returns, for each domain at `depth`, the one at `outer_depth` that it lies in."""
        return self.of_node[outer_depth][self.a_node[depth]]

    def total(self, depth: int, by_node: Numbers | Mask) -> Numbers:
        """Sums a number for each node into one for each domain."""
        return np.bincount(self.of_node[depth], by_node, len(self.a_node[depth])).astype(np.float64)
