"""Decides on a workload in a cluster that has suspended slices, or in a queue whose slices take turns.

Firm room comes first, and with it the room of suspended slices that the workload could have evicted, whose
right it takes. Lent room comes after that, and only for work that can give it back. Work that would lose
much by doing so, which is a gang's minimum and work within its guarantee, evicts whom it may before that.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from gpuslice.api.names import PREEMPTIBLE
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.actions.admit import Opened, Placer
from gpuslice.scheduling.actions.candidates import has_lower_priority, may_evict_devices
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.peers import PeerRoom
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.cluster.transaction import Transaction, lending
from gpuslice.scheduling.decision import Admit, Preempt, Reservation, ReservationKind, Suspend, Wait
from gpuslice.scheduling.outcomes import NoFitReason
from gpuslice.scheduling.preemption.plan import Plan, footprint_of, reserving
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.reasons import ROOM_FREED, Code, Reason, Status
from gpuslice.scheduling.workload import QueueUsage, Usage, Workload

_GPUS_TRIED_FIRST = 64  # with lent room, since opening it on each takes time
_LACK_OF_GPUS = {NoFitReason.NO_ROOM.value, NoFitReason.IN_USE.value}
_ONLY_LENT = (
    f'the only room for it belongs to suspended slices, and with {PREEMPTIBLE}: "false" it could not give '
    "that back: wait for room that is free for good, or remove that label"
)


def bears_on(cache: Cache, workload: Workload) -> bool:
    """Returns whether suspended slices, or ones that take turns, could make any difference to a workload."""
    has_any = bool(cache.slices.suspended) or cache.usage.tree.oversubscription(workload.queue) > 1
    return has_any and workload.least_usage is not None


def may_lend(cache: Cache, workload: Workload) -> bool:
    """Returns False only if a workload that can evict no one has no use for suspended slices either."""
    if not bears_on(cache, workload):
        return False
    takes_turns = cache.usage.tree.oversubscription(workload.queue) > 1
    return takes_turns or bool(cache.slices.waiting or cache.rights.gpus_with_lent_room(workload))


def open_to(cache: Cache, workload: Workload) -> list[ResourceClaim]:
    """Returns all the suspended claims whose room the workload could start in."""
    if not bears_on(cache, workload):
        return []
    return [*_owed_to(cache, workload), *(cache.rights.lendable() if workload.preemptible else ())]


def decide_with_lending(placer: Placer) -> Admit | Preempt | Wait:
    cache, workload = placer.cache, placer.attempt.workload
    find_owed = functools.cache(lambda: _owed_to(cache, workload))
    confined = placer.keep_together(find_owed)
    if isinstance(firm := confined or placer.fit(), Admit):
        return _taking_rights(placer, firm, find_owed()) if confined else firm
    if isinstance(firm, Status) and firm.code is Code.INADMISSIBLE:
        return Wait(firm, loses_nomination=True)

    # A queue uses the room of its own suspended slices before it takes more than its guarantee in all.
    peers = _peers(placer)
    is_due = peers is not None and _is_due(cache, workload)
    if peers and not is_due and (beside_peers := peers.admit()):
        return beside_peers
    owed = find_owed()
    firmer = confined or (placer.fit_or_preempt(owed) if _needs_firm_room(cache, workload) else None)
    if isinstance(firmer, Admit | Preempt):
        return _taking_rights(placer, firmer, owed)
    if firmer and (exchanged := _in_place_of_borrowed(placer, owed)):
        return exchanged
    if firmer and not workload.preemptible:
        return _told_if_lent(placer, firmer, owed)
    if peers and is_due and (beside_peers := peers.admit()):
        return beside_peers

    gpus = cache.rights.gpus_with_lent_room(workload)
    some = gpus[: _GPUS_TRIED_FIRST * len(workload.members)]
    if some and isinstance(lent := placer.fit([*owed, *cache.rights.lendable(some)]), Admit):
        return _taking_rights(placer, lent, owed)
    if peers and (turn := peers.take_turn()):
        return turn
    opened = cache.rights.lendable(None if _may_have_others_leave(cache, workload) else gpus)
    last = firmer if firmer and not opened else placer.fit_or_preempt([*owed, *opened], may_move=not firmer)
    if not isinstance(last, Wait):
        return _taking_rights(placer, last, owed)
    status = _also_retried_as(last.status, firmer.status) if firmer else last.status
    return replace(last, status=peers.explain(status, lacks_gpu=_lacks_gpu(status)) if peers else status)


def _needs_firm_room(cache: Cache, workload: Workload) -> bool:
    if not workload.preemptible or (workload.gang is not None and not workload.elastic):
        return True
    return cache.usage.may_reclaim(workload.queue, _guaranteed_usage(cache, workload))


def _in_place_of_borrowed(placer: Placer, owed: Opened) -> Admit | Preempt | None:
    """Takes rights that a guarantee covers, if the queue's borrowed ones are not where they are needed.

    Those are then covered instead, as with running work.
    """
    cache, workload = placer.cache, placer.attempt.workload
    covered = cache.rights.covered_for_their_age(workload.queue, _guaranteed_usage(cache, workload))
    if not (covered and workload.may_preempt):
        return None
    if isinstance(found := placer.fit_or_preempt([*owed, *covered], may_move=False), Wait):
        return None
    if isinstance(decision := _taking_rights(placer, found, owed, covered), Admit):
        return decision
    holders = filter(None, (cache.workloads.of_claim(each.claim) for each in decision.suspensions))
    charges = (QueueUsage(e.charged.queue, e.charged.in_full) for e in {*holders, *decision.victims})
    return decision if cache.rights.may_go_together(workload.queue, (e for e in charges if e.usage)) else None


def _told_if_lent(placer: Placer, wait: Wait, owed: Opened) -> Wait:
    rights = placer.cache.rights
    gpus = rights.gpus_with_lent_room(placer.attempt.workload) if _lacks_gpu(wait.status) else []
    if gpus and isinstance(placer.fit([*owed, *rights.lendable(gpus)]), Admit):
        return replace(wait, status=replace(wait.status, reason=Reason.ONLY_LENT_ROOM, message=_ONLY_LENT))
    return wait


def _peers(placer: Placer) -> PeerRoom | None:
    workload = placer.attempt.workload
    rule = placer.cache.usage.tree.idle.get(workload.queue)
    can_take_turns = workload.preemptible and workload.gang is None and len(workload.members) == 1
    return PeerRoom(placer, rule) if rule and rule.oversubscription > 1 and can_take_turns else None


def _is_due(cache: Cache, workload: Workload) -> bool:
    """Returns whether the guarantee would cover the workload even if all its queue's slices ran."""
    usage = workload.least_usage or {}
    for each in cache.workloads.suspended.get(workload.queue, ()):
        usage = plus(usage, each.charged.suspended or {}) if each.charged.preemptible else usage
    return cache.usage.covers(workload.queue, usage)


def _owed_to(cache: Cache, workload: Workload, usage: Usage | None = None) -> list[ResourceClaim]:
    """Returns the booked claims whose room the workload may have for good, the most dispensable first."""
    if not cache.slices.suspended:
        return []
    found = []
    if workload.key in cache.reservations:
        found = cache.rights.making_way_for(cache.reservations.of(workload.key) or None)
    with cache.reservations.except_own(workload):
        usage = usage or _guaranteed_usage(cache, workload)
        return found + cache.rights.outranked_by(workload, usage, fair_sharing=cache.config.fair_sharing)


def _guaranteed_usage(cache: Cache, workload: Workload) -> Usage:
    """Returns the workload's charge on the models that its queue is guaranteed, or else on the cheapest."""
    if cache.usage.tree.own[workload.queue].by_model:
        fit = WorkloadFit(cache, workload, ())
        if found := fit.cheapest(fit.is_guaranteed):
            return found[1]
    return workload.least_usage or {}


def _may_have_others_leave(cache: Cache, workload: Workload) -> bool:
    is_leaving = (
        cache.workloads.terminating or cache.workloads.suspending or workload.key in cache.reservations
    )
    return bool(is_leaving) or has_lower_priority(cache, workload) or may_evict_devices(cache, workload)


def _lacks_gpu(status: Status) -> bool:
    is_about_room = status.reason is Reason.NO_FIT and status.code is Code.NO_ROOM
    return is_about_room and any(each.reason in _LACK_OF_GPUS for each in status.rejections)


def _also_retried_as(status: Status, other: Status) -> Status:
    retry_on, retry_at = status.retry_on | other.retry_on, min(status.retry_at, other.retry_at)
    return replace(status, retry_on=retry_on, retry_at=retry_at)


def _taking_rights(
    placer: Placer, decision: Admit | Preempt, owed: Opened, also: Opened = ()
) -> Admit | Preempt:
    """Takes their right from those of the `owed` claims whose room the decision uses.

    That is written to their grants, so that no later leader gives them the room back. An admission then
    follows at the next attempt.
    """
    cache, workload, now = placer.cache, placer.attempt.workload, placer.attempt.now
    if not (owed or also):
        return decision
    if isinstance(decision, Preempt):
        plan = decision.reservation.plan
    else:
        plan = Plan(WorkloadFit(cache, workload, ()).request(), tuple(decision.placements), ())
    if plan is None:
        return decision
    usage = cache.costs.usage(each for placed in plan.placements for each in placed.allocations.values())
    if workload.preemptible and usage != workload.least_usage:
        owed = _owed_to(cache, workload, usage)  # It may have landed on a model that it is not guaranteed.
        also = also if owed else ()
    if not (taken := _in_the_way(cache, workload, plan, [*owed, *also])):
        return decision
    suspensions = [Suspend(claim, Cause.RECLAIMED, _told(cache, workload, claim)) for claim in taken]
    if isinstance(decision, Preempt):
        return replace(decision, suspensions=[*decision.suspensions, *suspensions])
    charged = QueueUsage(workload.queue, usage, workload.preemptible)
    room = Reservation(workload.key, ReservationKind.NOMINATED, plan, workload=workload, charged=charged)
    message = "room is reserved for it, which suspended slices are giving up."
    status = Status(Reason.MAKING_ROOM, message, retry_on=ROOM_FREED, retry_at=now, expected_start=now)
    return Preempt(status, (), room, {}, suspensions=suspensions)


def _in_the_way(cache: Cache, workload: Workload, plan: Plan, owed: Opened) -> list[ResourceClaim]:
    """Returns the fewest claims with a right that must lose it, for the plan's GPUs to be firm."""
    slices, gpus = cache.slices, footprint_of(plan)
    here = [claim for claim in owed if not gpus.keys().isdisjoint(slices.gpus_of(claim.key))]
    if not (rights := [claim for claim in here if slices.state(claim.key).keeps_right]):
        return []

    def are_overbooked(devices: Sequence[DeviceId]) -> bool:
        entries = filter(None, (cache.cluster.devices.entry(each) for each in devices if each in gpus))
        return any(min(entry.free.values(), default=-1) < 0 for entry in entries)

    taken = []
    with (
        cache.reservations.except_own(workload) as kept,
        reserving(cache.cluster, [*kept, plan]),
        lending(cache.cluster, [claim for claim in here if claim not in rights]),
        Transaction(cache.cluster) as trial,
    ):
        trial.clear((), [claim.metadata.uid for claim in rights])
        for claim in reversed(rights):  # The best right is the first to be left alone.
            trial.rollback((), [claim.metadata.uid])
            if are_overbooked(slices.gpus_of(claim.key)):
                trial.clear((), [claim.metadata.uid])
                taken.append(claim)
    return taken


def _told(cache: Cache, workload: Workload, claim: ResourceClaim) -> str:
    if (holder := cache.workloads.of_claim(claim)) and holder.charged.queue == workload.queue:
        return "it has lost its room to a workload of its queue that has a higher priority"
    return f"it has lost its room, which was borrowed: GPUQueue {workload.queue} is guaranteed it"
