"""Defines the record of one gang, and says what its members show of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.pod_options import GangApi, GangId, PodOptions, read_pod_options
from gpuslice.controller.failures.lost_members import Losses
from gpuslice.scheduling.gang.membership import (
    ScheduledMember,
)
from gpuslice.scheduling.workload import Member


@dataclass(slots=True)
class TrackedGang:
    """Holds what the leader knows of one gang, for as long as it has a member."""

    id: GangId
    since: float
    losses: Losses
    members: dict[str, Pod] = field(default_factory=dict)
    """By key, all members that are not being deleted."""
    sizes: dict[str, int] = field(default_factory=dict)
    min_sizes: dict[str, int] = field(default_factory=dict)
    scheduled: dict[str, ScheduledMember] = field(default_factory=dict)
    queued: set[str | GangId] = field(default_factory=set)
    changed_at: float = 0
    unreported_since: float | None = None
    partial_since: float | None = None
    timed_out_at: float = 0

    @property
    def has_gpus(self) -> bool:
        return any(each.claims for each in self.scheduled.values())


def is_not_ours(gang: TrackedGang, ready: Sequence[Member]) -> bool:
    """Returns whether it is another scheduler's group, in which no GPU is to be seen."""
    if gang.id.dialect is GangApi.GPUSLICE or gang.has_gpus or any(each.claims for each in ready):
        return False
    known = {each.pod.key for each in ready}.union(gang.scheduled)
    return not any(pod.spec.resource_claims for key, pod in gang.members.items() if key not in known)


def stated_options(pod: Pod) -> PodOptions:
    try:
        return read_pod_options(pod)
    except BadInput:  # A pending pod is told so itself.
        return PodOptions()
