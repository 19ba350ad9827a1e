"""Decides on one workload: admit it, preempt or move pods for it, reserve room for it, or let it wait."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from gpuslice.scheduling.actions.admit import Placer
from gpuslice.scheduling.actions.consolidate import take_place
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.lend import bears_on, decide_with_lending, may_lend, open_to
from gpuslice.scheduling.actions.precedence import (
    may_pass,
)
from gpuslice.scheduling.actions.quick_check import lacks_room
from gpuslice.scheduling.actions.reserve import reserve
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.transaction import lending
from gpuslice.scheduling.decision import (
    Admit,
    Attempt,
    Decision,
    Preempt,
    Reserve,
    Wait,
    plans_of,
)
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import Code, Reason, Status
from gpuslice.scheduling.workload import Bypass, Workload


def schedule(cache: Cache, attempt: Attempt) -> Decision:
    """Returns the decision on the attempt's workload, and changes nothing. The cache must be refreshed."""
    binding = [each for each in attempt.reservations if not may_pass(cache, attempt.workload, each)]
    placer = Placer(cache, attempt, binding)
    if status := _remembered_failure(cache, attempt, plans_of(binding)):
        decision: Admit | Preempt | Wait = Wait(status)
    elif attempt.workload.bypass is Bypass.MOVED:
        decision = take_place(cache, attempt)
    elif bears_on(cache, attempt.workload):
        decision = decide_with_lending(placer)
    else:
        decision = placer.keep_together() or placer.fit_or_preempt()
    may_reserve = isinstance(decision, Wait) and decision.status.code in attempt.may_reserve_on
    if isinstance(decision, Wait) and may_reserve:
        with lending(cache.cluster, open_to(cache, attempt.workload) if attempt.may_search else ()):
            if reservation := reserve(cache, attempt):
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
            opened = open_to(cache, workload)
            with cache.reservations.except_own(workload) as kept, lending(cache.cluster, opened):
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
    workload = attempt.workload
    return (
        attempt.doubtful
        if attempt.doubtful and lacks_room(cache, workload) and not may_lend(cache, workload)
        else None
    )
