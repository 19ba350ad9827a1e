"""Tries placement as the controller does, which uses suspended slices' room only when there is no other."""

from collections.abc import Sequence

from gpuslice.api.core import Pod
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.transaction import lending
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.placement.place import place

IN_LENT_ROOM = "in room that suspended slices lend, unless the pod is not preemptible"


def place_in_lent_room(cluster: Cluster, pod: Pod | None, claims: Sequence[ResourceClaim]) -> Placed | None:
    if not cluster.suspended:
        return None
    with lending(cluster):
        outcome = place(cluster, pod, claims)
    return outcome if isinstance(outcome, Placed) else None
