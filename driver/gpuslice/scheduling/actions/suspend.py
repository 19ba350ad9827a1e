"""Spares a decision's victims their eviction, if it is enough for them to give up their GPUs.

The pods of a suspended victim stay, and its state takes more of their node's memory. Should its node refuse,
it cannot be suspended at the next attempt, which therefore evicts it. So that needs no state of its own.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpuslice.api.names import DRIVER
from gpuslice.api.resource import Allocation, ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.nodes import pod_info, with_more_memory
from gpuslice.scheduling.cluster.suspension import gpu_results
from gpuslice.scheduling.cluster.transaction import Transaction, uids_of
from gpuslice.scheduling.decision import Preempt, Reservation, Suspend, Wait, plans_of
from gpuslice.scheduling.preemption.plan import Plan, reserving, restrict_to_nodes
from gpuslice.scheduling.reasons import Reason
from gpuslice.scheduling.workload import AdmittedWorkload

BEING_SUSPENDED = "room is reserved for it, and it starts when the slices there have been suspended."


def suspend_instead(fit: WorkloadFit, decision: Preempt | Wait, now: float) -> Preempt | Wait:
    """Returns the decision with as many of its victims suspended as can be, and the others evicted."""
    if isinstance(decision, Wait):
        return decision
    cache, plans = fit.cache, plans_of([decision.reservation, *decision.places])
    staying = list[AdmittedWorkload]()
    for victim in decision.victims:
        may_stay = decision.reasons[victim.key].reason is not Reason.MOVED and (
            can_be_suspended(cache, victim, fit.workload.queue, now)
        )
        if may_stay and _needs_only_gpus(fit, plans, [*staying, victim]):
            staying.append(victim)
    if staying:
        decision = _sparing(cache, decision, staying, now)
    awaited = [claim for plan in plans for each in plan.waits_for for claim in each.claims]
    if (deadline := cache.slices.deadline(awaited)) < decision.status.retry_at:
        return replace(decision, status=replace(decision.status, retry_at=deadline))
    return decision


def can_be_suspended(cache: Cache, victim: AdmittedWorkload, for_queue: str, now: float) -> bool:
    """Returns whether the victim is suspended already, or is a borrower that its queue would have suspended.

    An elastic member is not, since its gang would wait for it.
    """
    charged = victim.charged
    if not charged.usage:
        return bool(charged.suspended) and victim.gone_by is None
    if not cache.usage.tree.reclaim_of(charged.queue).suspends or charged.queue == for_queue:
        return False
    states = (cache.slices.state(claim.key) for claim in _gpu_claims(victim))
    is_possible = all(each.suspension or each.can_suspend(now) for each in states)
    return is_possible and victim.gone_by is None and not victim.elastic


def _sparing(cache: Cache, decision: Preempt, staying: Sequence[AdmittedWorkload], now: float) -> Preempt:
    suspensions = [
        Suspend(
            claim, Cause.RECLAIMED, decision.reasons[victim.key].message.replace("evicted", "suspended", 1)
        )
        for victim in staying
        for claim in _gpu_claims(victim)
        if (state := cache.slices.state(claim.key)).keeps_right and not state.is_leaving
    ]
    victims, status = [each for each in decision.victims if each not in staying], decision.status
    if not victims:
        status = replace(status, message=BEING_SUSPENDED, expected_start=now)
    pods = set(uids_of(each.running for each in staying)[0])
    return replace(
        decision,
        status=status,
        victims=victims,
        reservation=_without_pods(decision.reservation, pods),
        places=[_without_pods(each, pods) for each in decision.places],
        suspensions=suspensions,
    )


def _without_pods(reservation: Reservation, uids: Collection[str]) -> Reservation:
    if (plan := reservation.plan) is None:
        return reservation
    waits_for = (
        replace(each, pods=()) if any(pod.metadata.uid in uids for pod, _ in each.pods) else each
        for each in plan.waits_for
    )
    return replace(reservation, plan=replace(plan, waits_for=tuple(waits_for)))


def _needs_only_gpus(fit: WorkloadFit, plans: Sequence[Plan], staying: Sequence[AdmittedWorkload]) -> bool:
    """Returns whether the plans hold if the last of these victims keeps its pods, as the others do."""
    cache, nodes, last = fit.cache, fit.cache.cluster.nodes, staying[-1]
    names = {node for _, node in last.running.pods}
    plans = [restrict_to_nodes(plan, names) for plan in plans]
    given = [each for plan in plans for placed in plan.placements for each in placed.allocations.values()]
    if _has_other_devices(given) and _has_other_devices([c.status.allocation for c in last.running.claims]):
        return False
    near = [each for each in staying if any(node in names for _, node in each.running.pods)]
    claims = {claim.key: claim for each in near for claim in _gpu_claims(each)}
    if not cache.slices.has_host_memory_for(claims.values()):
        return False
    with Transaction(cache.cluster) as trial:
        stay = set(uids_of(each.running for each in near)[0])
        trial.clear((uid for plan in plans for uid in uids_of(plan.waits_for)[0] if uid not in stay), ())
        for pod in (pod for each in near for pod in each.pods):
            own = [claims.pop(key) for key in pod.claim_keys if key in claims]
            more = sum(map(cache.slices.host_memory_needed, own))
            if info := nodes.pod(pod.metadata.uid):
                trial.swap_pod(pod.metadata.uid, with_more_memory(info, more))
        others = [restrict_to_nodes(plan, names) for plan in fit.kept]
        with reserving(cache.cluster, others), Transaction(cache.cluster) as started:
            for plan in plans:
                for member, placed in zip(plan.request.members, plan.placements, strict=True):
                    if (row := nodes.find(placed.node)) is None or not nodes.fit(member.pod).mask[row]:
                        return False
                    started.swap_pod(member.pod.metadata.uid, pod_info(member.pod, row))
    return True


def _gpu_claims(workload: AdmittedWorkload) -> list[ResourceClaim]:
    return [claim for claim in workload.running.claims if gpu_results(claim)]


def _has_other_devices(allocations: Sequence[Allocation | None]) -> bool:
    return any(result.driver != DRIVER for each in allocations if each for result in each.devices.results)
