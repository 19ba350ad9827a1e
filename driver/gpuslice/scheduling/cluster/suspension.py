"""Reads from a claim's grants whether its slices run or are suspended, and what their node sees of them."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.api.grant import GrantStatus, grant_status_of
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.api.suspension import Activity, AppliedReason, Cause, Suspension, SuspensionReason
from gpuslice.scheduling.cluster.devices import DeviceId

ANSWER_SECONDS = 300
"""How long a node may take over a suspension, before a workload that waits for the room evicts instead."""
_NOT_ASKED_AGAIN_SECONDS = 2 * ANSWER_SECONDS


@dataclass(frozen=True, slots=True)
class ClaimState:
    """Describes all of a claim's slices, which are suspended and resumed together."""

    suspension: Suspension | None = None
    """Why it is suspended, if it is certain to hold nothing on its GPUs."""
    suspending: Suspension | None = None
    """The suspension that has been decided, and that its node has yet to answer."""
    activity: Activity | None = None
    waiting_since: float | None = None
    """Since when its owner, or a CUDA call, has waited for it to resume. A call does not end a hold."""
    over_quota: bool = False
    """Whether it waits for its queue's quota, and so has no use for its room yet."""
    failed: float = -math.inf
    """When the last suspension that its node refused, or never answered, was decided."""
    owned_since: float = -math.inf
    """When it last resumed without a right to its room. Its age on the GPU counts from then."""
    generation: int = 0

    @property
    def keeps_right(self) -> bool:
        """Returns whether it runs, or else may take its room back."""
        return self.suspension is None or self.suspension.cause.keeps_right

    @property
    def wants_room(self) -> bool:
        return self.waiting_since is not None and not self.over_quota

    @property
    def is_booked(self) -> bool:
        """Returns whether its room counts as taken, for all work but that which may borrow it."""
        return self.keeps_right or self.wants_room

    @property
    def is_lent(self) -> bool:
        """Returns whether it keeps its right to room that others may use meanwhile."""
        return self.suspension is not None and self.keeps_right and not self.wants_room

    @property
    def is_leaving(self) -> bool:
        """Returns whether it is being suspended, and will then have no right to its room."""
        return self.suspending is not None and not self.suspending.cause.keeps_right

    @property
    def host_memory(self) -> int:
        """Returns the bytes of its node's memory that its GPU state takes, or is about to."""
        return self.activity.host_memory if self.activity and (self.suspension or self.suspending) else 0

    def can_suspend(self, now: float) -> bool:
        """Returns whether its node has reported on it, with no obstacle and no recent failure."""
        is_possible = self.activity is not None and not self.activity.obstacle
        return is_possible and now >= self.failed + _NOT_ASKED_AGAIN_SECONDS


RUNNING = ClaimState()


def gpu_results(claim: ResourceClaim) -> list[Result]:
    """Returns the results that hold a part of one of gpuslice's GPUs."""
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    return [each for each in results if each.driver == DRIVER and not each.admin_access]


def gpus_of(claim: ResourceClaim) -> list[DeviceId]:
    return list(dict.fromkeys((each.driver, each.pool, each.device) for each in gpu_results(claim)))


def state_of(claim: ResourceClaim) -> ClaimState:
    """Returns the claim's state, which is `RUNNING` unless every one of its slices has a grant."""
    results = gpu_results(claim) if claim.status.devices else ()
    statuses = [status for each in results if (status := grant_status_of(claim, each))]
    if not statuses or len(statuses) < len(results):
        return RUNNING
    first, activity = statuses[0], _activity(statuses)
    suspension = first.suspended if all(each.suspended for each in statuses) else None
    asked = [first.grant.resume_asked_at] if suspension else []
    if suspension and activity and suspension.cause is not Cause.HELD:
        asked.append(activity.waiting_since)
    state = ClaimState(
        suspension,
        first.grant.suspension if first.pending and not suspension else None,
        activity,
        min((each for each in asked if each is not None), default=None),
        bool(suspension and (delay := first.wake_delay) and delay.reason == SuspensionReason.OVER_QUOTA),
        max(map(_failed, statuses)),
        first.grant.owned_since or -math.inf,
        first.grant.generation,
    )
    return RUNNING if state == ClaimState(generation=state.generation) else state


def _activity(statuses: list[GrantStatus]) -> Activity | None:
    """Returns the activity of the slices together. They are idle only if each is."""
    found = [each.grant.activity for each in statuses if each.grant.activity]
    if len(found) < len(statuses):
        return None
    idle = [each.idle_since for each in found if each.idle_since is not None]
    calls = [each.waiting_since for each in found if each.waiting_since is not None]
    return replace(
        next((each for each in found if each.obstacle), found[0]),
        idle_since=max(idle) if len(idle) == len(found) else None,
        waiting_since=min(calls, default=None),
        host_memory=sum(each.host_memory for each in found),
    )


def _failed(status: GrantStatus) -> float:
    asked, answer = status.grant.suspension, status.answer
    if asked and answer and answer.status != "True" and answer.reason != AppliedReason.NOT_IDLE:
        return asked.since
    return -math.inf
