"""Reserves for a workload the room that will be free soonest, so that those behind it cannot delay it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpuslice.scheduling.actions.fit import WorkloadFit, product_to_blame
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import Attempt, Reservation, ReservationKind, plans_of
from gpuslice.scheduling.preemption.forecast import plan_earliest_start
from gpuslice.scheduling.preemption.plan import Plan, is_same_room, reserving


def reserve(cache: Cache, attempt: Attempt) -> Reservation | None:
    """Returns a backfill reservation, or None if no room for the workload is expected ever to be free."""
    workload, now, plan = attempt.workload, attempt.now, attempt.last_plan
    elastic = cache.eviction_order.elastic_for(workload, workload.least_usage or {}, now)
    making_way = {each.key for each in elastic}

    def end_of(key: str) -> float:
        admitted = cache.workloads.by_key.get(key)
        if admitted is None or key in making_way:
            return now
        if admitted.gone_by is None:
            return attempt.expected_end(admitted.elastic_in or key)
        return now if now < admitted.gone_by else math.inf

    if attempt.may_search:
        with (
            cache.reservations.except_own(workload) as kept,
            _uncharged(cache, attempt.passed_by),
        ):
            plan = _soonest(WorkloadFit(cache, workload, kept), plans_of(attempt.reservations), end_of)
        if plan and (last := attempt.last_plan) and is_same_room(plan, last):
            plan = last  # So that the failures which it caused still stand.
    start = max((end_of(each.key) for each in plan.waits_for), default=now) if plan else math.inf
    return (
        Reservation(workload.key, ReservationKind.BACKFILL, plan, start, workload)
        if start < math.inf
        else None
    )


@contextmanager
def _uncharged(cache: Cache, keys: Iterable[str]) -> Iterator[None]:
    """Counts these running workloads against no queue meanwhile, since they may hold the quota that lacks."""
    admitted = map(cache.workloads.whole, filter(None, map(cache.workloads.by_key.get, keys)))
    charges = [part.charged for each in admitted for part in each.parts]
    for charged in charges:
        cache.usage.add(charged, -1)
    try:
        yield
    finally:
        for charged in charges:
            cache.usage.add(charged)


def _soonest(fit: WorkloadFit, reserved: Sequence[Plan], end_of: Callable[[str], float]) -> Plan | None:
    """Searches only the models that the workload's quota allows just now."""
    cache, excluded = fit.cache, set[str]()
    fit.check_foreign_claims()
    with reserving(cache.cluster, [*fit.kept, *reserved]):
        while cheapest := fit.cheapest(fit.is_allowed, excluded):
            plan = plan_earliest_start(
                cache.cluster, fit.request(cheapest[0]), cache.workloads.on_node, end_of
            )
            if plan is None or fit.is_allowed(usage := fit.usage_of(plan.placements)):
                return plan
            if (product := product_to_blame(usage, fit.is_allowed)) in excluded:
                break
            excluded = {*cheapest[0], product}
    return None
