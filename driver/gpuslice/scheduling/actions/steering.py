"""Steers a workload to or from GPUs, for the sake of other queues' guarantees and of its own replicas.

Work that can be neither moved nor reclaimed must stay together when the guarantees leave no GPU to spare, and
off the models that are guaranteed to others. `confinements` says where it should go, and borrowers are
reclaimed there even if there is room elsewhere. `preferences` only orders the GPUs that have room.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuslice.api.queue import is_model
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.devices import DeviceId, shares_of
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.decision import Preempt, Reservation
from gpuslice.scheduling.quota.tree import Quota
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.reasons import ROOM_FREED, Reason, Status
from gpuslice.scheduling.workload import Usage, Workload

CONFINED = "It cannot be moved once it runs, so it is kept off GPUs that other queues' guarantees need whole."

# Each preference outweighs all those below it.
_AWAY_FROM_REPLICAS, _BESIDE_ITS_QUEUE, _LEAVES_GPUS_WHOLE, _BESIDE_ITS_SORT = 8.0, 4.0, 2.0, 1.0
_ROUNDING = 1e-4  # of a GPU


class _Slices(NamedTuple):
    devices: int
    usage: int
    whole: bool
    """Whether each is a whole device."""

    @property
    def size(self) -> float:
        """Returns a little less than the part of a GPU that the average slice takes."""
        return self.usage / self.devices / UNIT - _ROUNDING


class _Scarcity(NamedTuple):
    """Holds the GPUs of which the guarantees leave too few for a workload's slices to go just anywhere."""

    scarce: Mask
    promised: Mask
    """The GPUs of models that other queues' guarantees need all the rest of."""


def confinements(cache: Cache, workload: Workload) -> Iterator[Mask]:
    """Yields ever fewer GPUs to keep a workload off, or none if it may go anywhere.

    The caller uses the first that leaves room, or room to reclaim, and failing that places it freely. So the
    rule never keeps a queue from its own guarantee.
    """
    usage, unmovable = workload.least_usage or {}, cache.unmovable
    slices = _slices(cache, workload, usage)
    if not (slices and unmovable.is_unmovable(workload.pods, preemptible=workload.preemptible)):
        return
    if not (scarcity := _scarcity(cache, workload, slices)):
        return
    if not (quota := _covering_quota(cache, workload, usage)):
        return
    reserved, reserved_for_others = _reserved(cache, workload, quota)
    suitable = _of_products(cache, workload)
    if slices.whole:
        if (suitable & scarcity.promised).any() and (suitable & ~scarcity.promised).any():
            yield scarcity.promised & ~reserved
        return
    queues = unmovable.queues_under(quota) if quota.name != workload.queue else {workload.queue}
    own = unmovable.gpus_of(queues) | reserved
    rest = quota.guarantee - sum(unmovable.held_by(queue)[1] for queue in queues)
    room, devices = unmovable.room_without_borrowers(), cache.cluster.devices
    # A further GPU must be able to take the queue's later slices too, or they would need yet another.
    roomy = (room >= max(min(rest / UNIT, 1) - _ROUNDING, slices.size)) & ~reserved_for_others
    further = [unmovable.tied_up() & roomy & ~scarcity.promised, roomy & ~scarcity.promised, roomy]
    if not (cache.replicas.gpus_under_all(workload) and _may_have_another(cache, workload, quota)):
        further.insert(0, np.zeros_like(own))
    elif (roomy & ~own).any():
        del further[0]

    has_room = (room >= slices.size) | (np.minimum(devices.memory_left, devices.compute_left) > 0)
    possible = (has_room | reserved) & suitable
    tried = np.zeros_like(own)
    for more in further:
        allowed = (own | more | ~scarcity.scarce) & possible
        if (allowed == possible).all():
            return
        if (allowed & ~tried).any():
            tried = allowed
            yield scarcity.scarce & ~allowed


def only_reclaims(cache: Cache, workload: Workload, reservation: Reservation) -> bool:
    """Returns whether a reservation waits only for terminating work, and what other queues have borrowed.

    Nothing else is evicted to keep slices together.
    """
    for running in reservation.plan.waits_for if reservation.plan else ():
        if (admitted := cache.workloads.by_key.get(running.key)) is None:  # It is part of a gang's minimum.
            return False
        if admitted.gone_by is None and not admitted.suspending:
            queue = admitted.charged.queue
            if queue == workload.queue or admitted not in cache.eviction_order.of(queue).borrowed:
                return False
    return True


def still_held(cache: Cache, workload: Workload, now: float) -> Preempt | None:
    """Keeps a workload's reserved room until its planned eviction, though that is no longer allowed.

    Borrowers come to be covered when their queue's older work ends, and often end soon after it, as in a
    sweep. The workload waits for that no longer than it would have anyway.
    """
    for each in cache.reservations.of(workload.key):
        if now < each.evict_at < math.inf:
            message = f"room is reserved for it, in case the pods there end soon. {CONFINED}"
            status = Status(
                Reason.MAKING_ROOM,
                message,
                retry_on=ROOM_FREED,
                retry_at=each.evict_at,
                expected_start=each.evict_at,
            )
            return Preempt(status, (), each, {})
    return None


def preferences(cache: Cache, workload: Workload, usage: Usage | None) -> Numbers | None:
    """Returns a weight for each GPU, the highest first, or None if they are all alike.

    The expected `usage` steers the workload to or from borrowed work.
    """
    found: list[tuple[float, Mask]] = []
    if shared := cache.replicas.gpus_under_all(workload):
        found.append((_AWAY_FROM_REPLICAS, ~_mask(cache, shared)))
    if usage and cache.usage.tree.has_guarantees:
        each, borrowing = (
            sum(usage.values()) / UNIT / len(workload.members),
            not cache.usage.covers(workload.queue, usage),
        )
        if (alike := cache.borrowers.preferred(each, borrowing=borrowing)) is not None:
            found.append((_BESIDE_ITS_SORT, alike))
        slices = _slices(cache, workload, usage)
        if slices and not slices.whole and _scarcity(cache, workload, slices):
            found += _leaving_gpus_whole(cache, workload, slices, borrowing)
    return np.sum([weight * mask for weight, mask in found], axis=0) if found else None


def _leaving_gpus_whole(
    cache: Cache, workload: Workload, slices: _Slices, borrowing: bool
) -> Iterator[tuple[float, Mask]]:
    """Yields preferences that leave unmovable slices the room beside them, and keep future ones together.

    A borrowed slice comes to be covered when its queue's older work ends. So it too joins its queue's others,
    or else goes where the next can join it.
    """
    unmovable, devices, queue = cache.unmovable, cache.cluster.devices, workload.queue
    is_unmovable = unmovable.is_unmovable(workload.pods, preemptible=workload.preemptible)
    if is_unmovable and any(quota.guarantee for quota in cache.usage.tree.own[queue].lineage()):
        yield _BESIDE_ITS_QUEUE, unmovable.gpus_of([queue], covered=[not borrowing])
        if borrowing:
            left = np.minimum(devices.memory_left, devices.compute_left)
            yield _LEAVES_GPUS_WHOLE, ~unmovable.tied_up() & (left >= min(2 * slices.size, 1))
            return
    yield _LEAVES_GPUS_WHOLE, ~unmovable.tied_up() | unmovable.gpus_of([queue], covered=[True])


def _slices(cache: Cache, workload: Workload, usage: Usage) -> _Slices | None:
    """Returns what the workload asks for, if another queue is guaranteed whole GPUs."""
    if not (usage and cache.unmovable.others_have_whole_gpus(workload.queue)):
        return None
    requests = (request for claim in workload.unallocated for request in claim.spec.devices.requests)
    options = [option for request in requests for _, option in request.alternatives[:1]]
    devices, total = sum(each.count or 1 for each in options), sum(usage.values())
    is_shared = any(each.capacity.requests for each in options) and total < devices * UNIT
    return _Slices(devices, total, not is_shared) if devices else None


def _covering_quota(cache: Cache, workload: Workload, usage: Usage) -> Quota | None:
    """Returns the lowest quota whose guarantee covers the workload, if any does."""
    tracker = cache.usage
    own = tracker.tree.own[workload.queue]
    if not workload.preemptible or cache.eviction_order.would_cover(workload, usage):
        return own
    above = own.parent.lineage() if own.parent else ()
    return next((each for each in above if not each.borrowed(plus(tracker.used[each], usage))), None)


def _scarcity(cache: Cache, workload: Workload, slices: _Slices) -> _Scarcity | None:
    """Returns None if every guarantee stays possible even when each slice ties up a GPU of its own."""
    unmovable, devices, queue = cache.unmovable, cache.cluster.devices, workload.queue
    in_service = [kind.is_gpu and kind.shared and not kind.taints for kind in devices.kinds]
    # A whole GPU is charged all that it ties up, so it matters only which model it is.
    models = [model for model in unmovable.guaranteed if model or not slices.whole]
    if not (models and any(in_service)):
        return None
    gpus = np.array(in_service)[devices.kind] & devices.live
    scarce, promised, more = np.zeros_like(gpus), np.zeros_like(gpus), slices.devices * UNIT
    for model in models:
        among = gpus
        if model:
            among = gpus & cache.costs.devices_of([p for p in cache.costs.products() if is_model(model, p)])
        others = unmovable.needed_by_others(queue, model)
        spare = UNIT * int(np.count_nonzero(among)) - others
        if others and unmovable.needed_by(queue, model, more, slices.usage) > spare:
            scarce |= among
            if model and unmovable.held_by(queue, model)[0] + more > spare:
                promised |= among
    return _Scarcity(scarce, promised) if (promised if slices.whole else scarce).any() else None


def _may_have_another(cache: Cache, workload: Workload, quota: Quota) -> bool:
    """Returns whether the guarantee has a whole GPU left, beside those that the queue has some of."""
    gpus, slices = cache.unmovable.held_by(workload.queue)
    other_work = max(sum(cache.usage.used[cache.usage.tree.own[workload.queue]].values()) - slices, 0)
    return gpus + UNIT * math.ceil(other_work / UNIT) + UNIT <= quota.guarantee


def _reserved(cache: Cache, workload: Workload, quota: Quota) -> tuple[Mask, Mask]:
    """Returns the GPUs that are reserved for it or for unmovable work under its quota, and for other work.

    Borrowers may have been evicted from the first already, so to go elsewhere would have been in vain.
    """
    reservations, quotas = cache.reservations, cache.usage.tree.own
    ours, others = list[DeviceId](), list[DeviceId]()
    for owner in {*reservations.nominated(), workload.gang}:
        for each in reservations.of(owner):
            if not (each.plan and each.charged and each.charged.queue in quotas):
                continue
            pods = (member.pod for member in each.plan.request.members)
            is_ours = owner in (workload.key, workload.gang) or (
                quota in quotas[each.charged.queue].lineage()
                and cache.unmovable.is_unmovable(pods, preemptible=each.charged.preemptible)
            )
            allocations = (a for placed in each.plan.placements for a in placed.allocations.values())
            gpus = (device for a in allocations for device, _ in shares_of(a.devices.results))
            (ours if is_ours else others).extend(gpus)
    return _mask(cache, ours), _mask(cache, others)


def _of_products(cache: Cache, workload: Workload) -> Mask:
    return cache.costs.devices_of({cost.product for each in cache.costs.estimates(workload) for cost in each})


def _mask(cache: Cache, gpus: list[DeviceId]) -> Mask:
    devices = cache.cluster.devices
    mask = np.zeros_like(devices.live)
    mask[[entry.index for entry in map(devices.entry, gpus) if entry]] = True
    return mask
