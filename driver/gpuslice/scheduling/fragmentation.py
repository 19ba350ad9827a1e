"""The default policy: a pod goes where it takes away least that the pods to come could have used.

That is the worth of the gap it fills, less that of the gap it leaves (`gaps`); plus any GPUs that it
leaves stranded on the node (`stranding`); plus a little for breaking into an untouched node, which a
larger job than any seen so far might need, or an autoscaler remove. With nothing learnt, it is best fit.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from gpuslice.scheduling.cluster import Cluster
from gpuslice.scheduling.gaps import GapWorth, gap_worth
from gpuslice.scheduling.node_gpus import NodeGpus
from gpuslice.scheduling.pod_requests import CPU, MEMORY
from gpuslice.scheduling.scoring import Takings, Trial, smaller_first
from gpuslice.scheduling.sieve import Indices, Numbers
from gpuslice.scheduling.stranding import Spare, Stranding

# In GPUs. The first two only settle near ties.
_TIGHT_GPU = 0.01
_TIGHT_NODE = 1e-4
_ANY_UNTOUCHED_NODE = 0.002  # for each of its GPUs
_LAST_UNTOUCHED_NODE = 0.15  # the same, shared among the untouched nodes of its model and size

_UNTOUCHED_CPU = 0.9  # DaemonSets take some of every node
_MOST_ARRIVALS_UNPRICED = 128
_GPUS_PER_UNPRICED_ARRIVAL = 200  # a large cluster is dearer to price, and each pod changes it less


@dataclass(frozen=True, slots=True)
class _Prices:
    gaps: GapWorth
    stranding: Stranding
    shape: tuple[int, int]
    """The numbers of kinds and of nodes."""
    good_until: int
    """An arrival's number."""


class Fragmentation:
    packs = True

    def __init__(self) -> None:
        self._prices: WeakKeyDictionary[Cluster, _Prices] = WeakKeyDictionary()

    def device_costs(self, cluster: Cluster, takings: Takings) -> Numbers:
        books, gaps = cluster.devices, self._current(cluster).gaps
        kinds = books.kind[takings.devices]
        memory, compute = books.memory_left[takings.devices], books.compute_left[takings.devices]
        after = np.maximum(memory - takings.memory, 0), np.maximum(compute - takings.compute, 0)
        lost = gaps.of(kinds, memory, compute) - gaps.of(kinds, *after)
        costs: Numbers = lost * _part_of_a_card(cluster)[kinds] + _TIGHT_GPU * np.minimum(*after)
        return costs + smaller_first(cluster, takings)

    def node_costs(self, cluster: Cluster, trial: Trial) -> Numbers:
        stranding, gpus = self._current(cluster).stranding, cluster.devices.by_node.of(trial.rows)
        before = _spare(cluster, trial.rows, gpus)
        after = Spare(
            cpu=before.cpu - trial.cpu,
            memory=before.memory - trial.memory,
            gpus=before.gpus - trial.gpu_taken,
            idle=before.idle - trial.gpus_opened,
            kind=before.kind,
        )
        # Rounded to what single precision can vouch for, so that true ties are settled by the other terms.
        stranded = stranding.added(trial.rows, before, after).round(5)
        breaking_in = _breaking_in(gpus, cluster.nodes.total(CPU)[trial.rows], before, after)
        costs: Numbers = trial.gpu_cost + stranded + breaking_in + _TIGHT_NODE * gpus.left
        return costs

    def _current(self, cluster: Cluster) -> _Prices:
        """Worked out afresh once enough pods have arrived to have changed the mix or the cluster."""
        mix, books, prices = cluster.mix, cluster.devices, self._prices.get(cluster)
        shape = len(books.kinds), len(cluster.nodes)
        if prices is None or prices.shape != shape or mix.arrivals >= prices.good_until:
            rows = np.arange(len(cluster.nodes))
            gaps = gap_worth(mix.sizes.seen, books)
            stranding = Stranding(
                mix.builds.seen, len(books.kinds), _spare(cluster, rows, books.by_node.of(rows))
            )
            lasts = min(_MOST_ARRIVALS_UNPRICED, mix.arrivals // 8)
            lasts = max(lasts, len(books.entries) // _GPUS_PER_UNPRICED_ARRIVAL)
            lasts = min(lasts, int(gaps.arrivals_left) // 8)
            prices = self._prices[cluster] = _Prices(gaps, stranding, shape, mix.arrivals + 1 + lasts)
        return prices


def _spare(cluster: Cluster, rows: Indices, gpus: NodeGpus) -> Spare:
    return Spare(
        cluster.nodes.free(CPU)[rows], cluster.nodes.free(MEMORY)[rows], gpus.left, gpus.idle, gpus.kind
    )


def _breaking_in(gpus: NodeGpus, all_cpu: Indices, before: Spare, after: Spare) -> Numbers:
    def untouched(spare: Spare) -> Numbers:
        return np.asarray((spare.idle == gpus.total) & (spare.cpu >= _UNTOUCHED_CPU * all_cpu), np.float64)

    was = untouched(before) * (gpus.total > 1)
    sort = gpus.kind * int(gpus.total.max() + 1) + gpus.total.astype(np.intp)
    alike = np.maximum(np.bincount(sort, was)[sort], 1)
    costs: Numbers = was * (1 - untouched(after)) * gpus.total
    return costs * (_ANY_UNTOUCHED_NODE + _LAST_UNTOUCHED_NODE / alike)


def _part_of_a_card(cluster: Cluster) -> Numbers:
    """By kind. A MIG instance is taken whole, but counts for its memory's part of the largest GPU's."""
    kinds = cluster.devices.kinds
    largest = max((kind.total("memory") for kind in kinds if kind.is_gpu), default=0)
    return np.array([1 if kind.shared or not largest else kind.total("memory") / largest for kind in kinds])
