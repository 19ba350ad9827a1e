"""What a placement policy is, and the three plain ones.

A policy prices each GPU that a request could have, then each node, given the cheapest GPUs on it. It only
orders the search: it can neither make a fit nor lose one.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpuslice.scheduling.cluster import Cluster
from gpuslice.scheduling.sieve import Indices, Numbers


@dataclass(frozen=True, slots=True)
class Takings:
    """Devices, each with the parts of its memory and its compute that a share would take."""

    devices: Indices
    memory: Numbers
    compute: Numbers


@dataclass(frozen=True, slots=True)
class Trial:
    """A pod tried on many nodes at once. The arrays run along `rows`."""

    rows: Indices
    cpu: int
    memory: int
    gpu_cost: Numbers
    """The sum of the prices of the GPUs that it would get there."""
    gpu_taken: Numbers
    """By how many GPUs' worth it would lessen what is left."""
    gpus_opened: Numbers
    """How many of them are idle now."""


class Policy(Protocol):
    """Lower is better. Ties go to the first node, and the first device."""

    packs: bool
    """Whether, between devices of one price, to fill an NVLink group or PCIe root before starting another."""

    def device_costs(self, cluster: Cluster, takings: Takings) -> Numbers: ...

    def node_costs(self, cluster: Cluster, trial: Trial) -> Numbers: ...


class FirstFit:
    packs = False

    def device_costs(self, cluster: Cluster, takings: Takings) -> Numbers:
        return np.zeros(len(takings.devices))

    def node_costs(self, cluster: Cluster, trial: Trial) -> Numbers:
        return np.zeros(len(trial.rows))


class BestFit:
    """The GPU that would have least left, on the node that would have least left."""

    packs = True

    def device_costs(self, cluster: Cluster, takings: Takings) -> Numbers:
        return _left_after(cluster, takings) + smaller_first(cluster, takings)

    def node_costs(self, cluster: Cluster, trial: Trial) -> Numbers:
        return trial.gpu_cost + 1e-5 * _node_left(cluster, trial)


class Spread:
    """The GPU that has most left, on the node that has the largest part of its GPUs and CPU left."""

    packs = False

    def device_costs(self, cluster: Cluster, takings: Takings) -> Numbers:
        devices = cluster.devices
        return 2 - devices.memory_left[takings.devices] - devices.compute_left[takings.devices]

    def node_costs(self, cluster: Cluster, trial: Trial) -> Numbers:
        gpus = cluster.devices.by_node.of(trial.rows)
        gpu_part = gpus.left / np.maximum(gpus.total, 1)
        cpu_part = cluster.nodes.free("cpu")[trial.rows] / np.maximum(
            cluster.nodes.total("cpu")[trial.rows], 1
        )
        return trial.gpu_cost - 1e-3 * (gpu_part + 0.1 * cpu_part)


def smaller_first(cluster: Cluster, takings: Takings) -> Numbers:
    """A tie-break: the smallest MIG instance that will do, and a large GPU only when a small one will not."""
    sizes = np.log1p([float(kind.total("memory")) for kind in cluster.devices.kinds])
    return 1e-7 * sizes[cluster.devices.kind[takings.devices]]


def _node_left(cluster: Cluster, trial: Trial) -> Numbers:
    """How much each node has left, in GPUs, counting 16 cores as one."""
    return cluster.devices.by_node.of(trial.rows).left + cluster.nodes.free("cpu")[trial.rows] / 16_000


def _left_after(cluster: Cluster, takings: Takings) -> Numbers:
    devices = cluster.devices
    memory = devices.memory_left[takings.devices] - takings.memory
    return np.minimum(memory, devices.compute_left[takings.devices] - takings.compute)
