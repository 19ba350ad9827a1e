"""Follows operators that make a gang's pods in stages, or that make several gangs in one workload."""

from collections import Counter
from collections.abc import Container, Sequence

from gpuslice.api.core import Pod
from gpuslice.api.names import RELEASED
from gpuslice.api.operators import Start, operator_of
from gpuslice.api.pod_options import GangId
from gpuslice.api.roles import Role, role_of
from gpuslice.controller.gangs.tracked import TrackedGang
from gpuslice.scheduling.gang.membership import GangStatus
from gpuslice.scheduling.workload import Member


def first_stage(gang: TrackedGang, count: GangStatus) -> tuple[Sequence[Member], Start]:
    """Returns the members that must start before the operator makes the rest, and how sure that is."""
    absent = gang.absent(count)
    if not (absent and count.missing and count.ready):
        return (), Start.WITH_THE_REST
    starts = {key: operator_of(pod).start(pod) for key, pod in gang.members.items()}
    if awaited := [each for each in count.ready if starts[each.pod.key] is Start.FIRST]:
        return awaited, Start.FIRST
    most_late = operator_of(count.ready[0].pod).most_late or absent
    are_all_ready = len(count.ready) + len(gang.scheduled) == len(gang.members)
    if are_all_ready and absent <= most_late and Start.WITH_THE_REST not in starts.values():
        return count.ready, Start.FIRST_IF_ALONE
    return (), Start.WITH_THE_REST


def is_between_stages(gang: TrackedGang) -> bool:
    """Returns whether only members that may start first have started, and it has never been whole."""
    starts = (operator_of(each.pod).start(each.pod) for each in gang.scheduled.values())
    return bool(gang.scheduled) and not gang.was_whole and Start.WITH_THE_REST not in starts


def has_earlier_group(gang: TrackedGang, ready: Sequence[Member]) -> bool:
    """Returns whether a new leader has come while the last one's workers are yet to be deleted.

    Those belong to a StatefulSet that has the leader's name.
    """
    for pod in (each.pod for each in ready if gang.scheduled):
        operator = operator_of(pod)
        if operator.is_replaced_whole and operator.start(pod) is not Start.WITH_THE_REST:
            created = pod.metadata.creation_timestamp or ""
            older = (
                each for each in gang.members.values() if (each.metadata.creation_timestamp or "") < created
            )
            if any(each.metadata.owner and each.metadata.owner.name == pod.metadata.name for each in older):
                return True
    return False


def in_gangs_of_their_own(gang: TrackedGang, known: Container[GangId]) -> list[Pod]:
    """Returns the members whose Job or multi-host replica has, by itself, as many pods as their size.

    The size then counts that replica and not the workload, unless a head outside it states it too.
    """
    counts = Counter(  # A pod that is being evicted may have its successor already.
        replica
        for key, replica in gang.replicas.items()
        if RELEASED not in gang.members[key].metadata.annotations
    )
    filled = {
        key
        for key, replica in gang.replicas.items()
        if (size := gang.sizes.get(key)) and counts[replica] >= size
    }
    left_over = {
        gang.sizes.get(key)
        for key, pod in (gang.members.items() if filled else ())
        if key not in gang.replicas or (key not in filled and _leads_others(gang, pod, known))
    }
    return [
        gang.members[key]
        for key, replica in gang.replicas.items()
        if replica in known or (key in filled and gang.sizes[key] not in left_over)
    ]


def _leads_others(gang: TrackedGang, pod: Pod, known: Container[GangId]) -> bool:
    return role_of(pod) <= Role.HEAD and gang.replicas[pod.key] not in known
