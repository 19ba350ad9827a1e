"""Tells cheaply that a workload still cannot start, when there are too many to try each one in full."""

from dataclasses import replace

import numpy as np

from gpuslice.scheduling.actions.candidates import has_lower_priority, may_evict_devices
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.outcomes import InvalidRequest
from gpuslice.scheduling.workload import Workload

# What is kept for one hash takes about a byte for each device and node.
_MAX_BYTES = 64 << 20


def lacks_room(cache: Cache, workload: Workload) -> bool:
    """Returns True only if too little is free for the workload, whoever it might have evicted."""
    tied = workload.scheduled or any(each.foreign_claims for each in workload.members)
    if tied or workload.hash == workload.key or may_evict_devices(cache, workload):
        return False
    cluster, known = cache.cluster, cache.quick_checks
    gang = known.get(workload.hash)
    if gang is None or len(gang.used_nodes) != len(
        cluster.nodes
    ):  # A pod may name a node that is not yet known.
        try:
            gang = read_gang(cluster, WorkloadFit(cache, workload, ()).request())
        except InvalidRequest:
            return False
        if len(known) * (len(cluster.devices.live) + len(cluster.nodes) + 8192) < _MAX_BYTES:
            known[workload.hash] = gang
    free = gang.free_capacity()
    if has_lower_priority(cache, workload):  # It could preempt for CPU and memory.
        free = replace(free, resources=dict.fromkeys(free.resources, np.full(len(cluster.nodes), np.inf)))
    return not gang.might_fit(free)
