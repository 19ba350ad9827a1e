"""Works out a gang's size from its members and its PodGroup, or says what is wrong with them."""

from collections.abc import Sequence

from gpuslice.api.core import Pod
from gpuslice.api.names import FIRST_RANK, GANG_SIZE, QUEUE
from gpuslice.api.pod_options import GangApi
from gpuslice.controller.gangs.tracked import TrackedGang
from gpuslice.controller.informers import Informers
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS
from gpuslice.scheduling.gang.elastic import Minimum, minimum_of
from gpuslice.scheduling.gang.membership import agree
from gpuslice.scheduling.outcomes import InvalidReason
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.workload import Member


def size_of(gang: TrackedGang, ready: Sequence[Member], informers: Informers) -> int | Status:
    if problem := _disagreement(gang, ready) or _shared_rank(gang):
        return problem
    size = min(gang.sizes.values(), default=1)  # A rollout may be changing it.
    if not gang.sizes and gang.id.dialect in informers.pod_groups:
        if (group := informers.pod_group(gang.id)) is None:
            return Status(
                Reason.MISSING_POD_GROUP,
                f"{gang.id} has no PodGroup of {gang.id.dialect.value} to give its size: create it, "
                f"or add {GANG_SIZE} to its pods",
            )
        size = group.spec.size
        if gang.id.dialect is GangApi.KUBERNETES:
            size -= informers.pods_without_claims[group.key]
    if size > MAX_MEMBERS:
        message = f"{gang.id} has size {size}, and the most is {MAX_MEMBERS}: split it"
        return Status(InvalidReason.BAD_GANG, message)
    return max(size, 1)


def stated_minimum(
    gang: TrackedGang, size: int | Status, returning: Sequence[Pod], informers: Informers
) -> Minimum | None:
    """Returns None if the size is only a default, since a gang must not be shrunk on a guess.

    The `returning` heads count as if they ran, so that workers can make way for them.
    """
    if isinstance(size, Status) or not (gang.members and (gang.sizes or informers.pod_group(gang.id))):
        return None
    largest = max([size, *gang.sizes.values()])  # A rollout may be raising it.
    minimum = minimum_of(largest, min(gang.min_sizes.values(), default=None))
    return minimum.less(returning)


def _disagreement(gang: TrackedGang, ready: Sequence[Member]) -> Status | None:
    queues = {each.pod.key: each.queue for each in ready if each.options.queue}
    for key, stated in ((QUEUE, queues), (GANG_SIZE, gang.sizes)):
        values = set(stated.values())
        if len(values) > 1 and not agree((gang.members[pod], value) for pod, value in stated.items()):
            listed = " and ".join(sorted(map(str, values))[:2])
            message = f"{gang.id}: its pods have {key} {listed}: give them all the same"
            return Status(InvalidReason.BAD_GANG, message)
    return None


def _shared_rank(gang: TrackedGang) -> Status | None:
    """Refuses to start a gang with two pods of one rank. Later, a successor may come before its pod goes."""
    seen: dict[int, str] = {}
    for key, rank in () if gang.scheduled else sorted(gang.ranks.items()):
        if (other := seen.setdefault(rank, key)) != key:
            return Status(
                InvalidReason.BAD_GANG,
                f"{gang.id}: pods {other} and {key} are both rank {rank}: set {FIRST_RANK} on each pod "
                "template, to the number of ranks that come before its pods",
            )
    return None
