"""Moves running pods for a workload that would then fit, and gives each successor the place kept for it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gpuslice.scheduling.actions.candidates import Grounds, find_candidates
from gpuslice.scheduling.actions.fit import Placements, WorkloadFit
from gpuslice.scheduling.actions.move_plan import (
    MAX_MOVES,
    MovePlan,
    MoveSearch,
    Reclaim,
    terminating,
    uncounted_evictions,
    with_room_elsewhere,
)
from gpuslice.scheduling.actions.preempt import told_if_elastic
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.movable import Movable
from gpuslice.scheduling.cache.moves import REST_SECONDS, gpus_of, plan_of, replica_of
from gpuslice.scheduling.cache.reservations import REFUSAL_SECONDS
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.transaction import RunningWorkload, lending
from gpuslice.scheduling.decision import Admit, Attempt, Preempt, Reservation, Wait, plans_of
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.preemption.plan import Plan, reserving
from gpuslice.scheduling.quota.cost import with_receipts
from gpuslice.scheduling.reasons import ROOM_FREED, ClusterEvent, Code, Reason, Status
from gpuslice.scheduling.workload import AdmittedWorkload

_LACKS_ROOM = (Code.NO_ROOM, Code.RESERVED)
_READY_SECONDS = 30.0  # between two looks at a replica that is not ready


def consolidate(
    fit: WorkloadFit,
    otherwise: Preempt | Wait,
    reserved: Sequence[Plan],
    others: Iterable[Reservation],
    now: float,
) -> Preempt | Wait:
    """Decides whether pods are moved for a workload, in place of what would `otherwise` be decided.

    A move ends a pod that has done nothing wrong. So it takes the place of an eviction only if it moves no
    more pods than that would evict, and none that is better protected than those.

    The workload keeps clear of the `reserved` room, and successors of the `others` as well.
    """
    cache, workload = fit.cache, fit.workload
    if not (cache.config.consolidation and cache.movable.by_key and workload.may_preempt) or workload.elastic:
        return otherwise
    victims = otherwise.victims if isinstance(otherwise, Preempt) else ()
    if not (victims or otherwise.status.code in _LACKS_ROOM):
        return otherwise
    has_enough = _has_enough_in_total(fit)
    usage = fit.least_usage()
    is_guaranteed = not victims and bool(usage) and cache.usage.may_reclaim(workload.queue, usage)
    is_owed = is_guaranteed and bool(cache.usage.borrowing_queues(workload.queue, usage))
    if not (has_enough or is_owed) or otherwise.status.reason is Reason.EVICTED_IN_VAIN:
        return otherwise
    rest = max(cache.moves.rests_until(workload.key), cache.moves.rests_until(replica_of(workload.pods[0])))
    if (turn := rest if rest > now else cache.movable.turn(now)) > now:
        return _retried(otherwise, turn)

    borrowable = [each for each in plans_of(list(others)) if each not in reserved]
    search, found, more_at = MoveSearch(fit, reserved, borrowable, now), None, math.inf
    # A guarantee counts for more than a Deployment's last replica, which a budget can protect.
    for search.keeps_one in (True, False) if is_guaranteed else (True,):
        if found is None and has_enough:
            found, later = _in_free_room(cache, search, victims, now)
            more_at = min(more_at, later)
        if found is None and is_owed:
            found, later = _with_reclaim(fit, search, now)
            more_at = min(more_at, later)
    cache.movable.searched(now, search.seconds)
    if not (found and found.moved):  # Room that others are leaving anyway goes by the order of the queue.
        return _retried(otherwise, more_at)
    if vain := cache.evictions.in_vain(workload, now):
        return _retried(otherwise, vain.until)
    return moving(cache, found, otherwise.status, now)


def _in_free_room(
    cache: Cache, search: MoveSearch, victims: Sequence[AdmittedWorkload], now: float
) -> tuple[MovePlan | None, float]:
    """Plans moves that evict no one else, and says when more pods may be moved."""
    candidates, more_at = _ready_to_move(cache, with_room_elsewhere(cache), search.keeps_one, now)
    if victims:
        candidates = [each for each in candidates if _is_as_dispensable(each.admitted, victims)]
    at_most = sum(len(each.pods) for each in victims) or MAX_MOVES
    return search.plan(candidates, terminating(cache, now), at_most) if candidates else None, more_at


def _with_reclaim(fit: WorkloadFit, search: MoveSearch, now: float) -> tuple[MovePlan | None, float]:
    """Plans moves into borrowers' room, for a guarantee that neither moves nor reclaim could meet alone."""
    cache, workload = fit.cache, fit.workload
    rights = find_candidates(cache, workload, fit.least_usage(), (), now)
    borrowers = (
        each for on in (Grounds.NO_QUEUE, Grounds.BORROWED) for each in rights.by_grounds.get(on, ())
    )
    refused = cache.reservations.refused(now)
    reclaimable = [each.running for each in borrowers if not rights.delay(each) and each.key not in refused]
    taken = set(reclaimable)
    staying = (each for each in cache.movable.by_key.values() if each.admitted.running not in taken)
    candidates, more_at = _ready_to_move(cache, staying, search.keeps_one, now)
    more_at = min([more_at, *rights.too_young.values(), *(at + REFUSAL_SECONDS for at in refused.values())])

    def may_go(chosen: Sequence[RunningWorkload]) -> bool:
        pods = (pod for each in rights.evicted_with(chosen) for pod in each.pods)
        return rights.may_go_together(chosen) and not cache.budgets.refusing(pods)

    if not (candidates and reclaimable):
        return None, more_at
    found, sparing = None, [each for each in reclaimable if each.key not in cache.workloads.elastic_gangs]
    for among in (sparing, reclaimable) if 0 < len(sparing) < len(reclaimable) else (reclaimable,):
        found = found or search.plan(candidates, terminating(cache, now), reclaim=Reclaim(among, may_go))
    is_right = found and found.room.charged and found.room.charged.usage == rights.usage
    return found if is_right else None, more_at


def moving(cache: Cache, plan: MovePlan, status: Status, now: float) -> Preempt:
    """Returns the decision that carries out a plan. No disruption budget is overridden for it."""
    victims, reasons = [each.admitted for each in plan.moved], {}
    for victim, place in zip(victims, plan.places, strict=True):
        where = plan_of(place).placements[0].node
        message = f"evicted so that its GPU can be put to better use. Its successor has a place on {where}"
        reasons[victim.key] = Status(Reason.MOVED, message)
    for each in cache.workloads.evicted_with([cache.workloads.by_key[e.key] for e in plan.reclaimed]):
        victims.append(each)
        message = "evicted: its GPUs were borrowed, and are needed to meet another queue's guarantee"
        reasons[each.key] = told_if_elastic(each, Status(Reason.RECLAIMED, message))
    grace = cache.config.max_grace_period
    ends = (cache.workloads.gone_by_if_evicted(each, now, grace) for each in victims)
    waiting = Status(
        Reason.MAKING_ROOM,
        "room is reserved for it, and it starts when the pods that are being moved have gone.",
        retry_on=ROOM_FREED,
        retry_at=min(ends, default=now + cache.config.exit_timeout),
        could_ever_start=status.could_ever_start,
    )
    return Preempt(waiting, victims, plan.room, reasons, max_grace_period=grace, places=plan.places)


def take_place(cache: Cache, attempt: Attempt) -> Admit | Wait:
    """Decides on a successor, which goes elsewhere only if its place is lost, and evicts nobody."""
    workload, now = attempt.workload, attempt.now
    places = cache.moves.places_for(workload)
    for place in places:
        opened = cache.rights.making_way_for([place])
        with cache.reservations.except_for(workload.key, place.owner) as kept, lending(cache.cluster, opened):
            if found := _in_place(WorkloadFit(cache, workload, kept), place):
                return Admit(with_receipts(cache.costs, cache.usage.tree, workload, found))
    awaited = {each.key for place in places for each in plan_of(place).waits_for}
    if awaited := awaited.intersection(each.key for each in terminating(cache, now)):
        message = "it replaces a pod that was moved, and starts when that and others moved with it have gone."
        retry_at = cache.workloads.next_timeout(now, awaited)
        return Wait(Status(Reason.MAKING_ROOM, message, retry_on=ROOM_FREED, retry_at=retry_at))
    with cache.reservations.except_for(workload.key, places[0].owner) as kept:
        outcome = WorkloadFit(cache, workload, kept).place()
    if isinstance(outcome, Status):
        return Wait(replace(outcome, code=Code.INADMISSIBLE, retry_at=places[0].expected_start))
    return Admit(with_receipts(cache.costs, cache.usage.tree, workload, outcome))


def all_but(cache: Cache, node: str, gpus: Iterable[str]) -> Mask:
    """Returns every device but those with these names on this node."""
    devices, row, names = cache.cluster.devices, cache.cluster.nodes.find(node), set(gpus)
    excluded = np.ones_like(devices.live)
    entries = () if row is None else devices.on_node.get(row, ())
    excluded[[entry.index for entry in entries if entry.id[2] in names]] = False
    return excluded


def _in_place(fit: WorkloadFit, place: Reservation) -> Placements | None:
    cache, planned, request = fit.cache, plan_of(place).placements[0], fit.request()
    hints = replace(request.hints, excluded=all_but(cache, planned.node, gpus_of(planned)))
    with reserving(cache.cluster, fit.kept):
        found = place_gang(cache.cluster, replace(request, hints=hints))
    return found if isinstance(found, tuple) and fit.is_allowed(fit.usage_of(found)) else None


def _has_enough_in_total(fit: WorkloadFit) -> bool:
    """Returns False if the workload needs more than all that is free, which no move can change."""
    devices = fit.cache.cluster.devices
    return bool(max(devices.memory_left.sum(), devices.compute_left.sum()) + 1e-6 >= fit.workload.gpus)


def _ready_to_move(
    cache: Cache, among: Iterable[Movable], keeps_one: bool, now: float
) -> tuple[list[Movable], float]:
    """Returns the pods that may be moved now, the newest first, and when there may be more."""
    found, more_at, uncounted = [], math.inf, uncounted_evictions(cache)
    min_run_times: dict[str, float] = {}
    for each in among:
        admitted, queue = each.admitted, each.admitted.charged.queue
        if queue not in min_run_times:
            min_run_times[queue] = cache.usage.tree.own[queue].min_run_time_or(cache.config.min_run_time)
        left_alone = max(min_run_times[queue], REST_SECONDS * each.was_moved)
        if (until := max(admitted.started + left_alone, cache.moves.rests_until(admitted.key))) > now:
            more_at = min(more_at, until)
        elif each.pod.status.phase == "Running" and not cache.movable.refusal(
            [each], uncounted, keeps_one=keeps_one
        ):
            found.append(each)
        elif more_at > now + _READY_SECONDS and cache.movable.is_starting(each):
            more_at = now + _READY_SECONDS
    return sorted(found, key=lambda each: -each.admitted.started), more_at


def _is_as_dispensable(moved: AdmittedWorkload, victims: Sequence[AdmittedWorkload]) -> bool:
    queue = moved.charged.queue
    same = [each for each in victims if each.charged.queue == queue]
    return moved.charged.preemptible and any(moved.priority <= each.priority for each in same)


def _retried(decision: Preempt | Wait, at: float) -> Preempt | Wait:
    """Has a workload that waits tried again whenever a move may have become possible."""
    if isinstance(decision, Preempt):
        return decision
    status = decision.status
    events = status.retry_on | ROOM_FREED | ClusterEvent.BUDGET_LOOSENED
    return replace(decision, status=replace(status, retry_on=events, retry_at=min(status.retry_at, at)))
