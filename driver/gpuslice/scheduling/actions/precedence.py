"""Says whose reserved room a workload may take, because of its guarantee, its priority or its past."""

from collections.abc import Hashable, Sequence

from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import Reservation
from gpuslice.scheduling.workload import Workload


def outranks(cache: Cache, workload: Workload, reservation: Reservation) -> bool:
    """Returns whether the workload is within its guarantee, and the room is another queue's borrower's."""
    other, usage = reservation.workload, workload.least_usage or {}
    if other is None or not cache.usage.tree.has_guarantees or other.queue == workload.queue:
        return False
    return not _is_covered(cache, other) and cache.eviction_order.would_cover(workload, usage)


def may_pass(cache: Cache, workload: Workload, reservation: Reservation) -> bool:
    """Returns whether a backfill reservation gives way to the workload, for its guarantee or its past."""
    other = reservation.workload
    return outranks(cache, workload, reservation) or (
        other is not None
        and not workload.elastic
        and cache.usage.has_had_less(workload.queue, other.queue)
        and not (_is_covered(cache, other) or cache.usage.may_reclaim(other.queue, other.least_usage or {}))
    )


def outranked_nominations(cache: Cache, workload: Workload) -> list[Hashable]:
    """Returns the nominated workloads whose room this one may take.

    Those are its queue's lower priorities and elastic members, unless they have reclaimed what this one could
    only borrow, and other queues' borrowers that have evicted no one yet.
    """

    def gives_way(reservation: Reservation) -> bool:
        other, waits_for = reservation.workload, reservation.plan.waits_for if reservation.plan else ()
        if other is None or other.queue != workload.queue:
            return outranks(cache, workload, reservation)
        victims = filter(None, (cache.workloads.by_key.get(each.key) for each in waits_for))
        reclaims = any(each.charged.usage and each.charged.queue != other.queue for each in victims)
        is_owed = reclaims and _is_covered(cache, other)
        return not is_owed or cache.eviction_order.would_cover(workload, workload.least_usage or {})

    return [each.owner for each in cache.reservations.contested_by(workload) if gives_way(each)]


def binding_on_reclaim(cache: Cache, workload: Workload, binding: Sequence[Reservation]) -> list[Reservation]:
    """Leaves out the room for which its own queue only waits to borrow, if the workload is guaranteed.

    Or else the guarantee would lie unused for as long as the borrowers there care to run.
    """
    if not (binding and cache.usage.tree.has_guarantees and _is_covered(cache, workload)):
        return list(binding)
    return [
        each
        for each in binding
        if not (each.workload and each.workload.queue == workload.queue) or _is_covered(cache, each.workload)
    ]


def _is_covered(cache: Cache, workload: Workload) -> bool:
    return cache.eviction_order.covers(workload, workload.least_usage or {})
