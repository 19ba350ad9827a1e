"""Keeps a lost gang member's room for its successor, and ends the gang if none comes and it needs one.

A gang is ended only for a loss that a leader has seen. A pod that is simply absent may have succeeded and
been removed, and to guess wrongly would destroy healthy work.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.names import GANG_MIN_SIZE
from gpuslice.api.operators import operator_of
from gpuslice.api.pod_options import GangId
from gpuslice.api.roles import Role, place_of, role_of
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
from gpuslice.scheduling.workload import Member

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

    def returning_heads(self, ready: Iterable[Member], now: float) -> list[Pod]:
        """Returns the successors that have come in time for members that no worker can stand in for."""
        lost = (place_of(each.member.pod) for each in self.members.values() if now < each.until)
        places = {place for place in lost if place[0] is not Role.WORKER}
        return [each.pod for each in ready if place_of(each.pod) in places] if places else []


@dataclass(frozen=True)
class LossReviewer:
    """Acts on a gang's losses each time that the gang is reviewed, and sets the time of the next review."""

    informers: Informers
    cache: Cache
    health: NodeHealth
    evictor: Evictor
    events: Recorder
    work: DelayingQueue[Work]

    def forget(self, losses: Losses, count: GangStatus | None, now: float) -> None:
        """Keeps as many of the last losses as the gang lacks members, and those that no worker makes up for.

        With no `count`, it keeps none.
        """
        if not (count and losses.members):
            losses.members = {}
            return
        found = {uid: self._updated(losses, each, now) for uid, each in losses.members.items()}
        kept = [uid for uid, each in found.items() if now < each.until or self._counts(losses, each)]
        uids = {*(kept[-count.lacking :] if count.lacking else ()), *self._vacant(losses, found, count, now)}
        losses.members = {uid: each for uid, each in found.items() if uid in uids}

    def keep_rooms(self, losses: Losses, now: float) -> None:
        """Reserves for the losses that may yet be replaced.

        Nothing is reserved for a member that the gang runs without, since others could evict its successor.
        """
        awaited = [each for each in losses.members.values() if not self._waited(losses, each.until, now)]
        rooms = {each.member.pod.metadata.uid: each.reservation for each in awaited if each.reservation}
        lost = [each.member.pod for each in awaited if each.reservation]
        needed = self.cache.workloads.needed_of(losses.gang, lost[::-1])
        self.cache.reserve(losses.gang, [rooms[pod.metadata.uid] for pod in reversed(needed)])

    def end_if_broken(
        self, losses: Losses, count: GangStatus, members: Collection[Pod], now: float, *, needs_head: bool
    ) -> None:
        """Evicts the members that are left, once the gang has lacked its minimum or head for the timeout."""
        times = sorted(each.until for each in losses.members.values() if self._counts(losses, each))
        spare, config = count.size - count.min_size, self.cache.config
        if min(len(times), count.size - len(members)) > spare:
            due = times[spare]
            cause = f"{losses.gang} has only {len(members)} of the {count.min_size} members that it needs"
        elif needs_head and not count.lacking and (head := self._missing_head(losses, count)):
            due, cause = head.until, f"{losses.gang} has lost its head, pod {head.member.pod.metadata.name}"
        else:
            losses.warned = False
            return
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

    def _vacant(
        self, losses: Losses, found: dict[str, LostMember], count: GangStatus, now: float
    ) -> list[str]:
        """Returns the last loss in each place that only a successor can fill, and that none has filled."""
        places = {place_of(each.member.pod): uid for uid, each in found.items()}
        places = {place: uid for place, uid in places.items() if place[0] is not Role.WORKER}
        if losses.is_finishing or not places:
            return []
        filled = set(map(place_of, count.scheduled))
        return [
            uid
            for place, uid in places.items()
            if place not in filled and (place[0] is Role.HEAD or now < found[uid].until)
        ]

    def _missing_head(self, losses: Losses, count: GangStatus) -> LostMember | None:
        """Returns a lost head that has a successor which is waiting, or that should have one."""
        for lost in losses.members.values():
            if role_of(pod := lost.member.pod) is Role.HEAD:
                is_waiting = place_of(pod) in (place_of(each.pod) for each in count.ready)
                if is_waiting or self._counts(losses, lost):
                    return lost
        return None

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
