"""Says what an admitted workload is made of, what ties those parts together, and which changes matter."""

from collections.abc import Hashable, Iterator
from enum import Enum, auto

from gpuslice.api.core import Pod
from gpuslice.api.pod_options import gang_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.suspension import state_of
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.quota.cost import charged_allocation, is_rebalancing


class Stage(Enum):
    """Keeps a gang's members apart, since those that leave are no part of a run that goes on."""

    STAYING = auto()
    TO_BE_EVICTED = auto()
    DELETED = auto()


def ties_of(pod: Pod, *, is_evicting: bool) -> Iterator[Hashable]:
    yield from pod.claim_keys
    if gang := gang_of(pod):
        living = Stage.TO_BE_EVICTED if is_evicting else Stage.STAYING
        yield gang, Stage.DELETED if pod.metadata.deletion_timestamp else living


def facts_of(pod: Pod, node: str) -> tuple[object, ...]:
    return node, pod.metadata.deletion_timestamp, pod.status.resource_claim_statuses


def sizes_of(claim: ResourceClaim) -> tuple[object, ...]:
    return charged_allocation(claim), is_rebalancing(claim), state_of(claim).suspension is None


def parts_of(running: RunningWorkload) -> list[str]:
    return [*(pod.metadata.uid for pod, _ in running.pods), *(claim.key for claim in running.claims)]


def nodes_of(running: RunningWorkload) -> set[str]:
    allocations = filter(None, (claim.status.allocation for claim in running.claims))
    return {node for _, node in running.pods} | set(filter(None, (each.node_name for each in allocations)))
