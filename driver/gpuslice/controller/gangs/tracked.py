"""Defines the record of one gang, and says what its members show of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import pod_option
from gpuslice.api.names import GANG_SCOPE
from gpuslice.api.pod_options import (
    GangApi,
    GangId,
    PodOptions,
    read_pod_options,
    replica_gang,
    workload_gang,
)
from gpuslice.api.ranks import read_ranks
from gpuslice.controller.failures.lost_members import Losses
from gpuslice.scheduling.gang.membership import GangStatus, ScheduledMember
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
    ranks: dict[str, int] = field(default_factory=dict)
    replicas: dict[str, GangId] = field(default_factory=dict)
    """For each member whose Job or multi-host replica may turn out to be a gang by itself, that gang."""
    annotated_at: dict[str, float] = field(default_factory=dict)
    scheduled: dict[str, ScheduledMember] = field(default_factory=dict)
    queued: set[str | GangId] = field(default_factory=set)
    changed_at: float = 0
    joined_at: float = 0
    """When the latest member came."""
    was_whole: bool = False
    unreported_since: float | None = None
    partial_since: float | None = None
    timed_out_at: float = 0

    @property
    def has_gpus(self) -> bool:
        return any(each.claims for each in self.scheduled.values())

    def absent(self, count: GangStatus) -> int:
        """Returns how many members do not exist yet."""
        return max(0, count.size - count.succeeded - len(self.members))

    def add(self, pod: Pod) -> None:
        key, options = pod.key, stated_options(pod)
        self.members[key] = pod
        if options.gang_size:
            self.sizes[key] = options.gang_size
        if options.gang_min_size:
            self.min_sizes[key] = options.gang_min_size
        with suppress(BadInput):
            if ranks := read_ranks(pod):
                self.ranks[key] = ranks.rank
        is_open = self.id == workload_gang(pod) and not pod_option(pod, GANG_SCOPE)
        if is_open and (replica := replica_gang(pod)):
            self.replicas[key] = replica

    def remove(self, key: str) -> Pod:
        for stated in (self.sizes, self.min_sizes, self.ranks, self.replicas):
            stated.pop(key, None)
        return self.members.pop(key)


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
