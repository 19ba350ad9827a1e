"""Each node's GPUs in sum, kept up to date for the policies."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class NodeGpus(NamedTuple):
    """Arrays over the rows of nodes."""

    total: NDArray[np.float64]
    left: NDArray[np.float64]
    """In GPUs, each counting for the scarcer of its memory and its compute."""
    idle: NDArray[np.float64]
    kind: NDArray[np.intp]
    """That of the GPU with most left, which stands for the node if it has several kinds."""


class NodeGpuSums:
    def __init__(self) -> None:
        self._sums = np.zeros((4, 0))

    def set(self, row: int, gpus: Iterable[tuple[float, int]]) -> None:
        """From what is left of each of the node's GPUs, and its kind."""
        gpus = list(gpus)
        left = [each for each, _ in gpus]
        self._make_room(row + 1)
        self._sums[:, row] = len(left), sum(left), left.count(1), max(gpus, default=(0, 0))[1]

    def of(self, rows: NDArray[np.intp]) -> NodeGpus:
        self._make_room(int(rows.max(initial=0)) + 1)
        total, left, idle, kind = self._sums.take(rows, axis=1)
        return NodeGpus(total, left, idle, kind.astype(np.intp))

    def _make_room(self, size: int) -> None:
        if size > self._sums.shape[1]:
            self._sums = np.pad(self._sums, ((0, 0), (0, size)))
