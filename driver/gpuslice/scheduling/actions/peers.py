"""Finds a new pod a place among its queue's slices on an oversubscribed GPU, where they take turns.

It goes where no one has to be suspended, or else where only idle slices do. Among such GPUs it takes the
least oversubscribed, so that as few slices as possible wait for each other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuslice.api.names import MEMORY
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.actions.admit import Placer
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.suspend import BEING_SUSPENDED
from gpuslice.scheduling.cache.slices.gpu import (
    Capacities,
    Gpu,
    Role,
    SliceOnGpu,
    Tenancy,
    fits,
    is_idle,
    roles_of,
    sum_of,
)
from gpuslice.scheduling.cache.slices.rights import sizes_of
from gpuslice.scheduling.cluster.devices import DeviceEntry
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.suspension import ANSWER_SECONDS, gpus_of
from gpuslice.scheduling.cluster.transaction import RunningWorkload, lending
from gpuslice.scheduling.decision import Admit, Preempt, Reservation, ReservationKind, Suspend, plans_of
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.preemption.plan import Plan, footprint_of, reserving
from gpuslice.scheduling.quota.policies import IdleRule
from gpuslice.scheduling.reasons import ROOM_FREED, ClusterEvent, Reason, Status
from gpuslice.scheduling.workload import QueueUsage

_COMPARED = 32  # places on which no busy peer would give way
_GAVE_WAY = "suspended for a new pod of its queue, with which it takes turns on its GPU"


@dataclass(frozen=True, slots=True)
class _PeerPlace:
    """Describes how a pod would come to have room on one GPU."""

    entry: DeviceEntry
    opened: Sequence[ResourceClaim]
    """The suspended claims whose room it may use."""
    leaving: Sequence[SliceOnGpu]
    """The slices that must be suspended first, of which some may be suspending already."""
    load: float

    @property
    def victims(self) -> list[SliceOnGpu]:
        return [each for each in self.leaving if not each.state.suspending]


class PeerRoom:
    """Answers for one attempt of a preemptible pod that is in no gang, and changes nothing."""

    def __init__(self, placer: Placer, rule: IdleRule) -> None:
        self._placer, self._rule, self._cache = placer, rule, placer.cache
        self._workload, self._now = placer.attempt.workload, placer.attempt.now
        self._is_within_ratio = self._is_beyond_ratio = False
        self._next_turn = math.inf

    def admit(self) -> Admit | None:
        """Admits the pod in the room of suspended peers."""
        if not (best := self._best(at_once=True)):
            return None
        _, chosen = best
        found = self._placer.fit([claim for each in chosen for claim in each.opened], self._all_but(chosen))
        return found if isinstance(found, Admit) else None

    def take_turn(self) -> Preempt | None:
        """Has peers suspended for the pod, or waits for those that are being suspended."""
        cache, workload = self._cache, self._workload
        if not (best := self._best(at_once=False)):
            return None
        plan, chosen = best
        leaving = {each.claim.key: each for place in chosen for each in place.leaving}.values()
        waits_for = tuple(RunningWorkload(each.workload.key, (), (each.claim,), 0) for each in leaving)
        victims = [each.claim for each in leaving if not each.state.suspending]
        if not cache.slices.has_host_memory_for(victims):
            return None
        usage = cache.costs.usage(each for placed in plan.placements for each in placed.allocations.values())
        room = Reservation(
            workload.key,
            ReservationKind.NOMINATED,
            replace(plan, waits_for=waits_for),
            workload=workload,
            charged=QueueUsage(workload.queue, usage),
        )
        deadline = min(cache.slices.deadline(each.claim for each in leaving), self._now + ANSWER_SECONDS)
        status = Status(
            Reason.MAKING_ROOM,
            BEING_SUSPENDED,
            retry_on=ROOM_FREED,
            retry_at=deadline,
            expected_start=self._now,
        )
        return Preempt(status, (), room, {}, suspensions=[Suspend(c, Cause.TURN, _GAVE_WAY) for c in victims])

    def explain(self, status: Status, *, lacks_gpu: bool) -> Status:
        """Adds what could give the pod its turn and, if it `lacks_gpu`, says why it has none yet."""
        retry_on, rule = status.retry_on | ClusterEvent.ACTIVITY_CHANGED, self._rule
        status = replace(status, retry_on=retry_on, retry_at=min(status.retry_at, self._next_turn))
        if lacks_gpu and self._is_within_ratio:
            message = (
                "no GPU has room for it, so it takes turns with its queue's other slices. It starts when one "
                f"of them falls idle or has run for {rule.turn:g} s, and can be suspended."
            )
            return replace(status, reason=Reason.WAITING_FOR_TURN, message=message)
        if lacks_gpu and self._is_beyond_ratio:
            message = (
                f"no GPU has room for it, and its queue's slices have all that GPUQueue {rule.queue} allows "
                f"with idle.oversubscription {rule.oversubscription:g}: wait for one to end, ask for less "
                "memory, or have that ratio raised"
            )
            return replace(status, reason=Reason.OVERSUBSCRIBED, message=message)
        return status

    @cached_property
    def _gpus(self) -> list[tuple[DeviceEntry, Gpu, Capacities]]:
        """Returns the queue's GPUs, each with what the pod would take there, the likeliest first."""
        cache, workload = self._cache, self._workload
        admitted, sizes = cache.workloads.by_queue.get(workload.queue, ()), sizes_of(workload)
        devices = {gpu for each in admitted for claim in each.running.claims for gpu in gpus_of(claim)}
        suitable = cache.costs.devices_of({c.product for e in cache.costs.estimates(workload) for c in e})
        found = [
            (entry, cache.slices.gpu(entry.id), max(sizes(entry.kind), key=_memory))
            for entry in filter(None, map(cache.cluster.devices.entry, sorted(devices)))
            if suitable[entry.index] and sizes(entry.kind)
        ]
        return sorted(found, key=lambda each: (not _suspending_on(each[1]), self._load(each[1])))

    def _load(self, gpu: Gpu) -> float:
        own = (each.amounts for each in gpu.slices if each.queue == self._workload.queue)
        return sum(map(_memory, own)) / _memory(gpu.total)

    def _best(self, *, at_once: bool) -> tuple[Plan, list[_PeerPlace]] | None:
        """Returns a plan and its places. It looks at all the GPUs only if the first good ones will not do."""
        gpus = (each for each in self._gpus if not at_once or fits(each[2], each[1].free))
        suspending = {each.claim.key: each for _, gpu, _ in self._gpus for each in _suspending_on(gpu)}
        found = (place for each in gpus for place in self._on(*each, list(suspending.values())))
        places = list[_PeerPlace]()
        for enough in (_COMPARED, math.inf):
            tried, good = len(places), 0
            with self._cache.reservations.except_own(self._workload):
                for place in (each for each in found if at_once != bool(each.leaving)):
                    places.append(place)
                    if (good := good + all(map(is_idle, place.victims))) >= enough:
                        break
            if len(places) > tried and (plan := self._plan(sorted(places, key=self._rank))):
                return plan, [each for each in places if each.entry.id in footprint_of(plan)]
        return None

    def _rank(self, place: _PeerPlace) -> tuple[object, ...]:
        victims = place.victims
        since = max((each.yields_at(self._rule.turn) for each in victims), default=0)
        return not all(map(is_idle, victims)), bool(victims), place.load, since

    def _on(
        self, entry: DeviceEntry, gpu: Gpu, size: Capacities, suspending: Sequence[SliceOnGpu]
    ) -> Iterator[_PeerPlace]:
        """Yields the place on this GPU, if the ratio allows the pod there and enough slices can give way."""
        cache, workload, queue = self._cache, self._workload, self._workload.queue
        peers = [each for each in gpu.slices if each.queue == queue and each.takes_turns]
        nominated = cache.slices.nominated_on(gpu.id, but=workload.key)
        if not (peers and self._may_join(gpu, size, nominated)):
            return
        waiting = [each for each in gpu.slices if each.state.wants_room]
        passed = [each for each in waiting if each in peers and self._goes_before(each, gpu)]
        ahead = [each.amounts for each in waiting if each not in passed]
        needed = sum_of([size, nominated, *ahead])

        def is_enough(leaving: Sequence[SliceOnGpu], *, at_once: bool = False) -> bool:
            gone = {each.claim.key: each.queue for each in (*leaving, *(() if at_once else suspending))}
            charges = [QueueUsage(own, cache.slices.usage_of(key)) for key, own in gone.items()]
            has_room = fits(needed, sum_of([gpu.free, *(each.amounts for each in leaving)]))
            return has_room and cache.usage.is_within_limits(queue, workload.least_usage or {}, charges)

        leaving = [] if is_enough((), at_once=True) else _suspending_on(gpu)
        # While others wait here, whoever gives way does so for them.
        yielding = [] if ahead else self._yielding(gpu)
        while not is_enough(leaving, at_once=not leaving):
            if not yielding:
                return
            leaving.append(yielding.pop(0))
        for each in [each for each in reversed(leaving[:-1]) if not each.state.suspending]:
            leaving = fewer if is_enough(fewer := [e for e in leaving if e is not each]) else leaving
        lent = [each.claim for each in gpu.slices if each.state.is_lent or each in passed]
        yield _PeerPlace(entry, lent, leaving, self._load(gpu) + _memory(nominated) / _memory(gpu.total))

    def _goes_before(self, waiting: SliceOnGpu, gpu: Gpu) -> bool:
        """Returns whether the pod has room kept here, as when that peer was suspended for it, or is older."""
        reservations, workload = self._cache.reservations, self._workload
        plans = plans_of(reservations.of(workload.key))  # An earlier leader's nomination has none.
        is_kept = workload.key in reservations and all(gpu.id in footprint_of(plan) for plan in plans)
        return is_kept or self._cache.rights.has_waited_longer(workload, waiting.claim.key)

    def _may_join(self, gpu: Gpu, size: Capacities, nominated: Capacities) -> bool:
        queue, ratio = self._workload.queue, self._rule.oversubscription
        newcomers = [Tenancy(each, queue, ratio) for each in (*self._in_pieces(nominated, size), size)]
        *_, role = roles_of(gpu.total, [*(each.tenancy for each in gpu.slices), *newcomers])
        self._is_within_ratio |= role is not Role.BORROWER
        self._is_beyond_ratio |= role is Role.BORROWER
        return role is not Role.BORROWER

    @staticmethod
    def _in_pieces(nominated: Capacities, size: Capacities) -> list[Capacities]:
        """Divides what is kept for other pods into slices no larger than this one's, which can be peers."""
        count = math.ceil(_memory(nominated) / max(_memory(size), 1))
        return [{name: number // count for name, number in nominated.items()} for _ in range(count)]

    def _yielding(self, gpu: Gpu) -> list[SliceOnGpu]:
        """Returns the peers that give way to the pod now. A busy one does only if the pod could preempt."""
        workload, slices, turn = self._workload, self._cache.slices, self._rule.turn
        later = (each.yields_at(turn) for each in gpu.peers(workload.queue, self._now))
        self._next_turn = min([self._next_turn, *(at for at in later if at > self._now)])
        return [
            each
            for each in gpu.next_to_yield(workload.queue, self._now, turn)
            if is_idle(each) or (workload.may_preempt and each.workload.priority <= workload.priority)
            if slices.has_host_memory_for([each.claim])
        ]

    def _plan(self, places: Sequence[_PeerPlace]) -> Plan | None:
        """Places the pod as if all these places had been made, on the best that suits it."""
        cache, weights = self._cache, np.zeros(len(self._cache.cluster.devices.live))
        weights[[each.entry.index for each in places]] = np.arange(len(places), 0, -1)
        opened = [claim for each in places for claim in (*each.opened, *(e.claim for e in each.leaving))]
        with cache.reservations.except_own(self._workload) as kept, lending(cache.cluster, opened):
            fit = WorkloadFit(cache, self._workload, kept)
            fit.check_foreign_claims()
            request = replace(fit.request(), hints=PlacementHints(self._all_but(places), weights))
            with reserving(cache.cluster, [*fit.kept, *plans_of(self._placer.binding)]):
                found = place_gang(cache.cluster, request)
            is_allowed = isinstance(found, tuple) and fit.could_be_allowed(fit.usage_of(found))
        return Plan(request, found, ()) if is_allowed and isinstance(found, tuple) else None

    def _all_but(self, places: Sequence[_PeerPlace]) -> Mask:
        """Returns every other GPU. Other drivers' devices stay open."""
        excluded = self._cache.costs.devices_of(self._cache.costs.products())
        excluded[[each.entry.index for each in places]] = False
        return excluded


def _memory(amounts: Capacities) -> int:
    return amounts.get(MEMORY, 0)


def _suspending_on(gpu: Gpu) -> list[SliceOnGpu]:
    return [each for each in gpu.slices if each.state.suspending]
