"""How much of a node's free GPUs the usual pods could not use: for want of CPU, memory or idle GPUs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice.scheduling.mix import Build, Seen

Table = NDArray[np.float32]  # single precision halves the time, and this is only a score

_SMALL_WEIGHED, _LARGE_WEIGHED = 24, 12
_SMALL_WEIGHT = 2.0  # of a GPU stranded for pods that need one at most, against one that is used
_LARGE_WEIGHT = 0.05  # the same for pods that need several, while there is room for them everywhere
_PART_OF_A_POD = 0.7  # CPU or memory for less than one pod counts for this much of its size


class Spare(NamedTuple):
    """What some nodes have free."""

    cpu: NDArray[np.int64]
    memory: NDArray[np.int64]
    gpus: NDArray[np.float64]
    idle: NDArray[np.float64]
    kind: NDArray[np.intp]


class Stranding:
    """Its tables have a row for each of the commonest builds: first the small, then those of several GPUs."""

    def __init__(self, builds: Mapping[Build, Seen], kinds: int, cluster: Spare) -> None:
        by_demand = sorted(builds.items(), key=lambda item: -item[1].weight * item[1].means[2])
        small = [item for item in by_demand if item[0].gpus == 1]
        large = [item for item in by_demand if item[0].gpus > 1]
        kept = small[:_SMALL_WEIGHED] + large[:_LARGE_WEIGHED]
        self._small, self._large = (
            slice(len(small[:_SMALL_WEIGHED])),
            slice(len(small[:_SMALL_WEIGHED]), None),
        )

        means = np.array([seen.means[:2] for _, seen in kept], np.float32).reshape(-1, 2)
        self._per_cpu, self._per_memory = (1 / (means + 1e-3)).T[:, :, None]
        self._whole = np.array([build.gpus for build, _ in kept], np.float32)[self._large, None]
        self._sizes = np.zeros((len(kept), max(kinds, 1)), np.float32)  # by kind; 0 where it is not allowed
        for row, (build, seen) in enumerate(kept):
            self._sizes[row, build.kinds] = seen.means[2:]

        demand = np.array([seen.weight * seen.means[2] for _, seen in small + large])
        demand /= demand.sum()
        of_small, of_large = demand[: len(small)], demand[len(small) :][:_LARGE_WEIGHED]
        # The small builds that are kept stand for the rest too.
        of_small = of_small[self._small] * of_small.sum() / (of_small[self._small].sum() or 1)
        # The fewer places that a large pod has left, the more it costs to spoil one.
        usable = self._usable(cluster)
        room = (usable[self._large] * (self._sizes[self._large] > 0).take(cluster.kind, axis=1)).sum(axis=1)
        pressure = (cluster.gpus.sum() / (room + self._whole[:, 0] / 2)) ** 2
        weights = np.concatenate((_SMALL_WEIGHT * of_small, _LARGE_WEIGHT * of_large * pressure))
        self._weights = (weights[:, None] * (self._sizes > 0)).astype(np.float32)
        self._last_seen = Spare._make(column.copy() for column in cluster)
        self._last_stranded = self._weigh(cluster, usable)

    def added(self, rows: NDArray[np.intp], before: Spare, after: Spare) -> NDArray[np.float64]:
        """On the nodes at these rows. Few change between two decisions, so `before` is mostly known."""
        changed = np.logical_or.reduce(
            [old[rows] != new for old, new in zip(self._last_seen, before, strict=True)]
        ).nonzero()[0]
        both = Spare._make(
            np.concatenate((new, old[changed])) for old, new in zip(before, after, strict=True)
        )
        stranded = self._weigh(both, self._usable(both))
        for old, new in zip((*self._last_seen, self._last_stranded), (*both, stranded), strict=True):
            old[rows[changed]] = new[len(rows) :]
        return stranded[: len(rows)] - self._last_stranded[rows]

    def _weigh(self, spare: Spare, usable: Table) -> NDArray[np.float64]:
        stranded = np.subtract(spare.gpus.astype(np.float32), usable, out=usable)
        stranded *= self._weights.take(spare.kind, axis=1)
        return np.asarray(stranded.sum(axis=0), np.float64)

    def _usable(self, spare: Spare) -> Table:
        """By build and node: the GPUs that pods of that build alone would take up."""
        pods: Table = self._per_cpu * np.maximum(spare.cpu, 1).astype(np.float32)
        np.minimum(pods, self._per_memory * np.maximum(spare.memory, 1).astype(np.float32), out=pods)
        small, large = pods[self._small], pods[self._large]
        np.multiply(small, np.float32(_PART_OF_A_POD), out=small, where=small < 0.9999)
        small *= self._sizes[self._small].take(spare.kind, axis=1)
        np.minimum(small, spare.gpus.astype(np.float32), out=small)
        np.minimum(large + np.float32(1e-4), spare.idle.astype(np.float32) / self._whole, out=large)
        np.floor(large, out=large)
        large *= self._whole
        return pods
