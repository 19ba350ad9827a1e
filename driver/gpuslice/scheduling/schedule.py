"""Decides on one workload: admit it, preempt or move pods for it, reserve room for it, or let it wait."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from gpuslice.scheduling.actions.consolidate import consolidate, take_place
from gpuslice.scheduling.actions.fit import Placements, WorkloadFit
from gpuslice.scheduling.actions.precedence import (
    binding_on_reclaim,
    may_pass,
    outranked_nominations,
    outranks,
)
from gpuslice.scheduling.actions.preempt import preempt
from gpuslice.scheduling.actions.quick_check import lacks_room
from gpuslice.scheduling.actions.reserve import reserve
from gpuslice.scheduling.actions.steering import CONFINED, confinements, only_reclaims, still_held
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.decision import (
    Admit,
    Attempt,
    Decision,
    Preempt,
    Reservation,
    Reserve,
    Wait,
    plans_of,
)
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.quota.cost import with_receipts
from gpuslice.scheduling.reasons import ClusterEvent, Code, Reason, Status
from gpuslice.scheduling.workload import Bypass, Workload


def schedule(cache: Cache, attempt: Attempt) -> Decision:
    """Returns the decision on the attempt's workload, and changes nothing. The cache must be refreshed."""
    binding = [each for each in attempt.reservations if not may_pass(cache, attempt.workload, each)]
    if status := _remembered_failure(cache, attempt, plans_of(binding)):
        decision: Admit | Preempt | Wait = Wait(status)
    elif attempt.workload.bypass is Bypass.MOVED:
        decision = take_place(cache, attempt)
    else:
        decision = _keep_together(cache, attempt, binding) or _fit_or_preempt(cache, attempt, binding)
    may_reserve = isinstance(decision, Wait) and decision.status.code in attempt.may_reserve_on
    if isinstance(decision, Wait) and may_reserve and (reservation := reserve(cache, attempt)):
        return Reserve(decision.status, reservation, decision.loses_nomination)
    return decision


def explain(
    cache: Cache, queue: Queue, workload: Workload, now: float, trials: dict[Hashable, Status | None] | None
) -> Status | None:
    """Returns why a workload waits, or None if it has no reason to.

    One that no cycle has tried is tried now, and not started. `trials` keeps those outcomes by hash. Without
    it, no trial is made.
    """
    status = queue.last_failure(workload.hash, now)
    if status is None and trials is not None:
        if workload.hash not in trials:
            with cache.reservations.except_own(workload) as kept:
                outcome = WorkloadFit(cache, workload, kept).place()
            trials[workload.hash] = outcome.anonymous(workload) if isinstance(outcome, Status) else None
        if (status := trials[workload.hash]) is None and queue.blocker(workload.key):
            message = "there is room for it, but a workload that is ahead of it goes first."
            return _with_role(Status(Reason.BEHIND_OTHERS, message, Code.RESERVED), workload)
    return status and _with_role(status.about(workload), workload)


def _with_role(status: Status, workload: Workload) -> Status:
    if not workload.elastic:
        return status
    role = f"It is beyond the minimum of {workload.gang}, which runs without it, so other workloads go first."
    return replace(status, message=f"{status.message.rstrip('.')}. {role}")


def _remembered_failure(cache: Cache, attempt: Attempt, reserved: Sequence[Plan]) -> Status | None:
    if attempt.known and attempt.known.blocked_by in (None, reserved):
        return attempt.known
    return attempt.doubtful if attempt.doubtful and lacks_room(cache, attempt.workload) else None


def _keep_together(cache: Cache, attempt: Attempt, binding: Sequence[Reservation]) -> Admit | Preempt | None:
    """Places unmovable slices where they leave most GPUs whole, if there is room there or room to reclaim."""
    for barred in confinements(cache, attempt.workload):
        decision = _fit_or_preempt(cache, replace(attempt, could_ever_start=True), binding, barred)
        if isinstance(decision, Admit):
            return decision
        if isinstance(decision, Preempt) and only_reclaims(cache, attempt.workload, decision.reservation):
            status = replace(decision.status, message=f"{decision.status.message.rstrip('.')}. {CONFINED}")
            return replace(decision, status=status)
        if held := still_held(cache, attempt.workload, attempt.now):
            return held
    return None


def _fit_or_preempt(
    cache: Cache, attempt: Attempt, binding: Sequence[Reservation], barred: Mask | None = None
) -> Admit | Preempt | Wait:
    workload, reserved = attempt.workload, plans_of(binding)
    if outranked := outranked_nominations(cache, workload):  # It takes their room only if it needs to.
        with cache.reservations.except_own(workload) as kept:
            fit = WorkloadFit(cache, workload, kept, barred)
            if not isinstance(outcome := _place(fit, attempt, reserved), Status):
                return _admit(fit, attempt, binding, outcome)
    with cache.reservations.except_own(workload, *outranked) as kept:
        fit = WorkloadFit(cache, workload, kept, barred)
        if not isinstance(outcome := _place(fit, attempt, reserved), Status):
            return _admit(fit, attempt, binding, outcome)
        if outcome.code is Code.INADMISSIBLE:
            return Wait(outcome, loses_nomination=True)
        possible = attempt.could_ever_start
        if possible is None or ClusterEvent.POD_ADDED in outcome.retry_on:
            possible = fit.could_ever_start()
        status = replace(outcome, could_ever_start=possible)
        if not possible:
            return Wait(replace(status, code=Code.INADMISSIBLE, blocked_by=None), loses_nomination=True)
        spared = plans_of(binding_on_reclaim(cache, workload, binding))
        decision = preempt(fit, status, spared, attempt, entitled=bool(outranked) or barred is not None)
        if barred is not None:  # Nothing is moved only to keep slices together.
            return decision
        return consolidate(fit, decision, reserved, _reserved_for_others(cache, attempt), attempt.now)


def _reserved_for_others(cache: Cache, attempt: Attempt) -> Iterator[Reservation]:
    for each in attempt.all_reservations():
        if each.owner != attempt.workload.key and not outranks(cache, attempt.workload, each):
            yield each


def _place(fit: WorkloadFit, attempt: Attempt, reserved: Sequence[Plan]) -> Placements | Status:
    return _claim_being_freed(fit, attempt.now) or fit.place(reserved)


def _admit(fit: WorkloadFit, attempt: Attempt, binding: Sequence[Reservation], found: Placements) -> Admit:
    cache, workload, owners = fit.cache, fit.workload, {each.owner for each in binding}
    if preferred_free := [each for each in attempt.preferred_free if each.owner not in owners]:
        found = fit.outside([*fit.kept, *plans_of([*binding, *preferred_free])], found) or found
    continues = (
        cache.replacements.earlier_decision(workload) if workload.bypass is Bypass.REPLACEMENT else None
    )
    return Admit(with_receipts(cache.costs, cache.usage.tree, workload, found, continues))


def _claim_being_freed(fit: WorkloadFit, now: float) -> Status | None:
    """Stops a successor from joining its evicted pod's claim, which would then never be freed."""
    admitted = fit.cache.workloads
    for holder in filter(None, map(admitted.of_claim, fit.workload.claims)):
        if holder.gone_by and holder.gone_by > now:
            awaited = any(each.key == holder.key for plan in fit.kept for each in plan.waits_for)
            if awaited or any(map(admitted.is_evicting, holder.pods)):
                message = "its claim is being freed for another workload, and it is queued once that is done."
                return Status(Reason.BEHIND_OTHERS, message, retry_at=holder.gone_by)
    return None
