"""Makes room for a workload that has a right to it, by reclaiming borrowed GPUs or by preemption.

If the victims cannot be evicted yet, the room is reserved all the same. Otherwise new borrowers could keep
taking the parts that are free, each with a minimum run time of its own.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import le

from gpuslice.api.times import format_instant
from gpuslice.scheduling.actions.candidates import EvictionCandidates, Grounds, find_candidates
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.victim_choice import Room, VictimChoice
from gpuslice.scheduling.cache.evictions import VainEviction
from gpuslice.scheduling.cache.reservations import REFUSAL_SECONDS
from gpuslice.scheduling.decision import Attempt, Preempt, Reservation, ReservationKind, Wait
from gpuslice.scheduling.gang.groups import GangRequest
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.quota.tree import UNQUEUED
from gpuslice.scheduling.reasons import ROOM_FREED, ClusterEvent, Reason, Status
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage, Usage

_USUAL_GROUNDS = [each for each in Grounds if each is not Grounds.SAME_AS_BORROWED]
_LEAVING = "room is reserved for it, and it starts when the pods that are leaving that room have gone."
_TOO_YOUNG = "room is reserved for it, and the borrowers there are evicted after their minimum run time."
_GANG_TOO_YOUNG = "room is reserved for it, and the gang there is shrunk after its minimum run time."


def preempt(
    fit: WorkloadFit, status: Status, reserved: Sequence[Plan], attempt: Attempt, *, entitled: bool = False
) -> Preempt | Wait:
    """Decides whether others are evicted for a workload that cannot start now, for the reason `status`.

    If it is `entitled`, it has a right to the room that others are leaving, even with no one to evict.
    """
    cache, workload, reservations, now = fit.cache, fit.workload, fit.cache.reservations, attempt.now
    wanted = {claim.metadata.uid for claim in workload.unallocated}
    if any(not wanted.isdisjoint(each.allocations) for plan in fit.kept for each in plan.placements):
        return Wait(
            _making_room(status, min(cache.workloads.next_timeout(now), now + cache.config.exit_timeout))
        )  # For another pod that names the same claim.
    if any(map(reservations.is_being_vacated, reservations.of(workload.gang))):
        return Wait(status)

    entitled |= workload.key in reservations
    search = _RoomFinder(fit, attempt, reserved, entitled)
    if (found := search.room()) is None:
        if now < workload.may_shrink_from and workload.queue in cache.workloads.elastic_members:
            status = replace(status, retry_at=min(status.retry_at, workload.may_shrink_from))
        return Wait(_retried_on_borrowing(fit, status), loses_nomination=True)
    room, candidates = found
    if not (room.victims or entitled):  # Room that others are leaving anyway goes by the order of the queue.
        status = replace(status, retry_at=cache.workloads.next_timeout(now))
        return Wait(_retried_on_borrowing(fit, status), loses_nomination=True)
    if room.victims and (vain := cache.evictions.in_vain(workload, now)):
        return Wait(_evicted_in_vain(status, vain), loses_nomination=True)
    return search.decide(room, candidates, status)


class _RoomFinder:
    """Finds the room that can be had now or, failing that, soon."""

    def __init__(self, fit: WorkloadFit, attempt: Attempt, reserved: Sequence[Plan], entitled: bool) -> None:
        self._fit, self._attempt, self._reserved, self._entitled = fit, attempt, reserved, entitled
        self._now, reservations, key = attempt.now, fit.cache.reservations, fit.workload.key
        self._blocked, self._refused = reservations.blocked.get(key), reservations.refused(self._now)
        since, allowed = self._blocked.since if self._blocked else self._now, fit.cache.config.budget_deadline
        self._deadline = math.inf if allowed is None else since + allowed
        self._held_until = min((each.evict_at for each in reservations.of(key)), default=math.inf)

    def room(self) -> tuple[Room, EvictionCandidates] | None:
        """Gives a gang one GPU model, unless that would do more harm or take longer."""
        if (found := self._room_without(())) is None:
            return None
        for excluded in self._fit.one_model_instead(found[0].usage):
            if (alike := self._room_without(excluded)) and all(
                map(le, self._harm(*alike), self._harm(*found))
            ):
                return alike
        return found

    def _harm(self, room: Room, candidates: EvictionCandidates) -> tuple[float, ...]:
        pods = [pod for each in room.victims for pod in each.pods]
        return (
            len(pods),
            max((candidates.grounds(each.key) or 0 for each in room.victims), default=0),
            max((each.priority for each in room.victims), default=-math.inf),
            max(map(candidates.delay, room.victims), default=0),
            any(e.key in self._refused for e in room.victims) or bool(self._fit.cache.budgets.refusing(pods)),
            not self._fit.is_guaranteed(room.usage),
        )

    def _room_without(self, products: Collection[str]) -> tuple[Room, EvictionCandidates] | None:
        fit, tried = self._fit, list[object]()
        for passes in (
            (fit.is_guaranteed, fit.could_be_allowed) if self._now >= fit.workload.may_shrink_from else ()
        ):
            excluded = set(products)
            while (cheapest := fit.cheapest(passes, excluded)) and cheapest not in tried:
                tried.append(cheapest)
                excluded, usage = set(cheapest[0]), cheapest[1]
                candidates = self._candidates(usage)
                if not (candidates.entitled or self._entitled):
                    break
                if (room := self._choose(candidates, fit.request(excluded))) is None:
                    break
                if room.usage == usage:
                    return room, candidates
                # It has landed on dearer GPUs than were counted on.
                if passes(room.usage) and (dearer := self._candidates(room.usage)).justify(room.victims):
                    return room, dearer
                excluded.add(max(room.usage, key=lambda each: room.usage[each] - usage.get(each, 0)))
        return None

    def decide(self, room: Room, candidates: EvictionCandidates, status: Status) -> Preempt | Wait:
        """Evicts the victims if none of them has to wait, or else only reserves their room."""
        cache, workload, now = self._fit.cache, self._fit.workload, self._now
        evict_at = retry_at = now + max(map(candidates.delay, room.victims), default=0)
        reason, message = Reason.MAKING_ROOM, _TOO_YOUNG if evict_at > now else _LEAVING
        if evict_at > now and not any(map(candidates.is_borrower, room.victims)):
            message = _GANG_TOO_YOUNG
        refused_at = [self._refused[each.key] for each in room.victims if each.key in self._refused]
        if refused_at and self._blocked and not max(refused_at) < self._deadline <= now:
            reason, message = Reason.EVICTION_BLOCKED, self._blocked.message
            evict_at, retry_at = max(evict_at, self._deadline), max(refused_at) + REFUSAL_SECONDS
            if not now < self._deadline < math.inf:  # No one knows when this ends, so no room is kept.
                status = replace(status, reason=reason, message=message, retry_at=retry_at)
                return Wait(_retried_on_borrowing(self._fit, status), loses_nomination=True)
        is_held, borrowed = evict_at > now, any(map(candidates.is_borrower, room.victims))
        grace = cache.config.max_grace_period if borrowed else None
        ends = (
            cache.workloads.gone_by_if_evicted(candidates.part_of(e), evict_at, grace) for e in room.leaving
        )
        gone_by = max(ends, default=now + cache.config.exit_timeout)
        status = replace(
            _making_room(
                status,
                min(retry_at, evict_at) if is_held else min(gone_by, cache.workloads.next_timeout(now)),
            ),
            reason=reason,
            message=message,
            expected_start=max(gone_by - cache.config.exit_timeout, now),
        )
        victims = [] if is_held else room.victims
        charged = QueueUsage(workload.queue, room.usage, workload.preemptible)
        return Preempt(
            status,
            victims,
            Reservation(
                workload.key,
                ReservationKind.NOMINATED,
                room.plan,
                workload=workload,
                charged=charged,
                evict_at=evict_at if is_held else math.inf,
            ),
            {each.key: told_if_elastic(each, _cause(candidates, each)) for each in victims},
            despite_budgets=self._deadline <= now,
            max_grace_period=grace,
            deadline=None if self._deadline == math.inf else self._deadline,
        )

    def _candidates(self, usage: Usage) -> EvictionCandidates:
        return find_candidates(
            self._fit.cache, self._fit.workload, usage, self._attempt.overrunning, self._now
        )

    def _choose(self, candidates: EvictionCandidates, request: GangRequest) -> Room | None:
        """Turns to work within a guarantee only if no wait for borrowed work would make the room."""
        choice = VictimChoice(self._fit, candidates, request, self._reserved, self._refused)
        for grounds in (_USUAL_GROUNDS, [Grounds.SAME_AS_BORROWED]):
            if not (room := choice.best(grounds)):
                continue
            is_refused = choice.is_refused([each.running for each in room.victims])
            if not (is_refused or any(map(candidates.delay, room.victims))):
                return room
            # To wait longer than was planned before would let a stream of new borrowers put it off for ever.
            planned, bound = (max(at - self._now, 0) for at in (self._held_until, self._deadline))
            delays = sorted({0, min(planned, bound), bound}) if candidates.too_young else [0]
            searches = [(True, delay) for delay in delays]
            searches += [
                (False, delay) for delay in (0, planned) if candidates.too_young and delay < math.inf
            ]
            found = (choice.best(grounds, delay, within_budgets=within) for within, delay in searches)
            return next(filter(None, found), room)
        return None


def told_if_elastic(victim: AdmittedWorkload, cause: Status) -> Status:
    """Returns the cause of an eviction, under a reason of its own if the victim's gang runs on."""
    if not victim.elastic:
        return cause
    return Status(Reason.GANG_SHRUNK, f"{cause.message}. Its gang has its minimum without it, and runs on")


def _cause(candidates: EvictionCandidates, victim: AdmittedWorkload) -> Status:
    """Returns what a victim is told. It names no workload of another namespace."""
    workload, grounds, tracker = candidates.workload, candidates.grounds(victim.key), candidates.cache.usage
    if grounds is Grounds.FAIR_SHARE and tracker.is_over_budget(workload.queue, victim.charged.queue):
        message = (
            f"evicted: its GPUs were borrowed beyond a spent budget, and GPUQueue {workload.queue} waits"
        )
        return Status(Reason.FAIR_SHARING, message)
    if grounds is Grounds.OVERRUN:
        message = "evicted: it was backfilled into room that is reserved for another, and did not end in time"
        return Status(Reason.BACKFILL_OVERRUN, message)
    if grounds is Grounds.FAIR_SHARE:
        message = (
            f"evicted: its GPUs were borrowed, and GPUQueue {workload.queue} borrows less for its weight"
        )
        return Status(Reason.FAIR_SHARING, message)
    if victim.charged.in_full and victim.charged.queue != workload.queue:
        message = f"evicted: its GPUs were borrowed, and GPUQueue {workload.queue} is guaranteed them"
        if grounds is Grounds.SAME_AS_BORROWED:
            message = (
                f"evicted: its queue is borrowing, and GPUQueue {workload.queue} is guaranteed these GPUs"
            )
        return Status(Reason.RECLAIMED, message)
    other = workload if victim.namespace == workload.namespace else "a workload of another namespace"
    why = "" if grounds is Grounds.ELASTIC else ", which has a higher priority"
    return Status(Reason.PREEMPTED, f"evicted to make room for {other}{why}")


def _evicted_in_vain(status: Status, vain: VainEviction) -> Status:
    cause = "another pod took that room" if vain.room_was_taken else "its scheduler would not bind it there"
    message = (
        f"others were evicted from {vain.node} for it, but {cause}. It takes room that comes free, and "
        f"evicts no one else until {format_instant(vain.until)}, unless the pod or that node changes."
    )
    retry_on = status.retry_on | ROOM_FREED
    return replace(
        status, reason=Reason.EVICTED_IN_VAIN, message=message, retry_on=retry_on, retry_at=vain.until
    )


def _retried_on_borrowing(fit: WorkloadFit, status: Status) -> Status:
    """Adds that a queue which begins to borrow, or borrows more, may give the workload someone to evict."""
    cache, queue = fit.cache, fit.workload.queue
    if (cache.config.fair_sharing and queue != UNQUEUED) or cache.usage.may_reclaim(queue, fit.least_usage()):
        return replace(status, retry_on=status.retry_on | ClusterEvent.QUOTA_BORROWED)
    return status


def _making_room(status: Status, retry_at: float) -> Status:
    return Status(
        Reason.MAKING_ROOM,
        _LEAVING,
        retry_on=ROOM_FREED | ClusterEvent.BUDGET_LOOSENED,
        retry_at=retry_at,
        could_ever_start=status.could_ever_start,
    )
