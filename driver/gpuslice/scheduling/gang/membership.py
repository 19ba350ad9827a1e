"""Counts a gang's members, and says which of them are to be placed together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpuslice.api.core import Pod
from gpuslice.api.meta import Object
from gpuslice.api.owners import deployment_of, is_rolling_out, revision_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.roles import index_of, role_of
from gpuslice.scheduling.workload import Member

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ScheduledMember:
    """Describes a member that has its node and all its devices."""

    pod: Pod
    node: str
    claims: tuple[ResourceClaim, ...]
    """The claims that the controller allocates, with their allocations."""


@dataclass(frozen=True, slots=True)
class GangStatus:
    """Says how far a gang is from being whole."""

    size: int
    scheduled: Sequence[Pod]
    """The members that have their nodes, and are not terminating."""
    succeeded: int
    ready: Sequence[Member]
    """The members that could be placed, in the order in which they are."""
    min_size: int
    """How many members it needs to keep running."""
    runs_without: bool
    """Whether it runs and can do without the members that it lacks, so that they need not start together."""

    @property
    def lacking(self) -> int:
        """Returns how many members must still be placed for the gang to be whole."""
        return max(0, self.size - len(self.scheduled) - self.succeeded)

    @property
    def needed(self) -> int:
        """Returns how many members must start together. Once it runs, only those up to `min_size` must."""
        if self.runs_without:
            return 0
        has_started = any(pod.spec.node_name and pod.spec.resource_claims for pod in self.scheduled)
        return max(min(self.lacking, 1), self.lacking - (self.size - self.min_size) * has_started)

    @property
    def missing(self) -> int:
        """Returns how many members must still become ready before any is placed."""
        return max(0, self.needed - len(self.ready))

    @property
    def together(self) -> bool:
        """Returns whether the next members are placed all together or not at all."""
        return bool(self.needed)

    def batches(self) -> list[Sequence[Member]]:
        """Returns the members that it needs as one batch, or none. If it needs none, each goes alone."""
        if self.together:
            return [] if self.missing else [self._one_revision()[: self.needed]]
        return [[each] for each in self.ready]

    def _one_revision(self) -> Sequence[Member]:
        """Returns the members of a Deployment's newest revision that has enough of them, or else all."""
        pods = [each.pod for each in self.ready]
        if len(set(map(deployment_of, pods))) > 1 or not is_rolling_out(pods) or _is_reached(self.ready[0]):
            return self.ready
        revisions: defaultdict[str, list[Member]] = defaultdict(list)
        for each in self.ready:
            revisions[revision_of(each.pod)].append(each)
        enough = (members for members in revisions.values() if len(members) >= self.needed)
        return max(enough, key=lambda members: members[0].created, default=self.ready)


def gang_status(
    size: int,
    scheduled: Sequence[Pod],
    ready: Collection[Member],
    succeeded: Collection[Object],
    min_size: int | None = None,
    *,
    is_one_run: bool = False,
) -> GangStatus:
    """Counts the members. One that has succeeded counts, unless it is of an earlier run of the same name.

    `is_one_run` says that the gang's identity rules that out.
    """
    owners = {pod.metadata.owner for pod in (*scheduled, *(each.pod for each in ready))} - {None}
    since = min((pod.metadata.creation_timestamp or "" for pod in scheduled), default=None)

    def counts(pod: Object) -> bool:
        if is_one_run or pod.metadata.owner in owners or (scheduled and pod.metadata.owner is None):
            return True
        return since is not None and (pod.metadata.creation_timestamp or "") >= since

    def order(each: Member) -> tuple[object, ...]:
        """Puts first the members that an earlier decision reached, then those that all others need."""
        pod, name = each.pod, each.pod.metadata.name
        place = role_of(pod), index_of(pod), each.created, len(name), name
        return not _is_reached(each), bool(each.claims), *place

    done, bound = sum(map(counts, succeeded)), sum(bool(pod.spec.node_name) for pod in scheduled)
    min_size = min(size, min_size or size)
    # In a rollout, the Deployment's own maxUnavailable says how many it can do without.
    runs_without = bound > 0 and (
        bound + done >= min_size or is_rolling_out([*scheduled, *(each.pod for each in ready)])
    )
    return GangStatus(size, scheduled, done, sorted(ready, key=order), min_size, runs_without)


def agree(stated: Iterable[tuple[Pod, T]]) -> bool:
    """Returns whether the members all state one value, except that a Deployment's revisions may differ."""
    choices: defaultdict[object, set[T]] = defaultdict(set)
    for pod, value in stated:
        choices[deployment_of(pod) or (value,)].add(value)
    return not choices or bool(set.intersection(*choices.values()))


def _is_reached(member: Member) -> bool:
    return any(claim.status.allocation for claim in member.claims)
