"""Keeps a lost gang member's room for its successor, and ends the gang if none comes and it needs one.

A gang is ended only for a loss that a leader has seen. A pod that is simply absent may have succeeded and
been removed, and to guess wrongly would destroy healthy work.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.names import GANG_MIN_SIZE
from gpuslice.api.operators import operator_of
from gpuslice.api.pod_options import GangId
from gpuslice.api.stuck_pods import is_dead
from gpuslice.api.times import format_instant, parse_instant
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.informers import Informers, Work
from gpuslice.controller.node_health import NodeHealth
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.kube.workqueue import DelayingQueue
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import Reservation
from gpuslice.scheduling.gang.membership import GangStatus, ScheduledMember
from gpuslice.scheduling.reasons import Reason, Status

_RETRY_SECONDS = 10.0


class LostMember(NamedTuple):
    member: ScheduledMember
    reservation: Reservation | None
    until: float
    """When its successor is no longer expected."""


@dataclass(slots=True)
class Losses:
    """Holds what one gang has lost."""

    gang: GangId
    members: dict[str, LostMember] = field(default_factory=dict)
    """By the uid of the pod, the latest last."""
    is_finishing: bool = False
    """Whether a member of this run has succeeded, which shows that the rest can work without it."""
    warned: bool = False
    next_try: float = -math.inf


@dataclass(frozen=True)
class LossReviewer:
    """Acts on a gang's losses each time that the gang is reviewed, and sets the time of the next review."""

    informers: Informers
    cache: Cache
    health: NodeHealth
    evictor: Evictor
    events: Recorder
    work: DelayingQueue[Work]

    def keep_rooms(self, losses: Losses, lacking: int, now: float) -> None:
        """Forgets all but the last `lacking` losses, and reserves for those that may yet be replaced.

        Nothing is reserved for a member that the gang runs without, since others could evict its successor.
        """
        found = [(uid, self._updated(losses, each, now)) for uid, each in losses.members.items()]
        kept = [(uid, each) for uid, each in found if now < each.until or self._counts(losses, each)]
        losses.members = dict(kept[-lacking:] if lacking else ())
        awaited = [each for each in losses.members.values() if not self._waited(losses, each.until, now)]
        rooms = {each.member.pod.metadata.uid: each.reservation for each in awaited if each.reservation}
        lost = [each.member.pod for each in awaited if each.reservation]
        needed = self.cache.workloads.needed_of(losses.gang, lost[::-1])
        self.cache.reserve(losses.gang, [rooms[pod.metadata.uid] for pod in reversed(needed)])

    def end_if_broken(self, losses: Losses, count: GangStatus, members: Collection[Pod], now: float) -> None:
        """Evicts the members that are left, once the gang has been too small to work for the timeout."""
        times = sorted(each.until for each in losses.members.values() if self._counts(losses, each))
        spare, config = count.size - count.min_size, self.cache.config
        if min(len(times), count.size - len(members)) <= spare:
            losses.warned = False
            return
        due = times[spare]
        cause = f"{losses.gang} has only {len(members)} of the {count.min_size} members that it needs"
        if not losses.warned and self._waited(losses, due - config.gang_timeout / 2, now):
            losses.warned = True
            message = (
                f"it will be evicted at {format_instant(due)}: {cause}. Replace the others or, if it can run "
                f"without them, label its pods {GANG_MIN_SIZE}={len(members)}"
            )
            for pod in members:
                self.events.warn(PODS, pod, Reason.EVICTION_PENDING, message)
        if self._waited(losses, max(due, losses.next_try), now):
            losses.next_try = now + _RETRY_SECONDS
            self._waited(losses, losses.next_try, now)
            overdue = config.budget_deadline is not None and now >= due + config.budget_deadline
            status = Status(Reason.GANG_BROKEN, f"evicted: {cause}, after {config.gang_timeout:g} s")
            self.evictor.evict(list(members), status, despite_budgets=overdue)

    def _updated(self, losses: Losses, lost: LostMember, now: float) -> LostMember:
        """Keeps only quota where the hardware is dead, and waits on while the member is shutting down."""
        member, reservation, until = lost
        if is_dead(self.informers.nodes.objects.get(member.node)):
            if reservation and (reservation.plan or reservation.replaces):  # Its claims will not be freed.
                reservation = replace(reservation, plan=None, replaces=())
            return LostMember(member, reservation, until)
        if reservation and reservation.plan and any(map(self.health.failed_gpu, member.claims)):
            reservation = replace(reservation, plan=None)
        latest = self.informers.latest(member.pod)
        if latest and (due := latest.metadata.deletion_timestamp) and now < parse_instant(due):
            timeout = self.cache.config.gang_timeout  # Some owners make the successor only once it has gone.
            until = now + timeout
            self._waited(losses, now + min(_RETRY_SECONDS, timeout / 4), now)
        return LostMember(member, reservation, until)

    def _counts(self, losses: Losses, lost: LostMember) -> bool:
        """Returns whether the lack of a successor breaks the gang, and is not just its owner scaling down."""
        pod = lost.member.pod
        kind = pod.metadata.owner.kind if pod.metadata.owner else ""
        if losses.is_finishing or operator_of(pod).scales_down:
            return False
        # A StatefulSet cannot replace a pod that is stuck terminating.
        return kind != "StatefulSet" or self.informers.latest(pod) is not None

    def _waited(self, losses: Losses, until: float, now: float) -> bool:
        if now < until:
            self.work.add_at(until, Work.GANG, losses.gang)
        return now >= until
