"""Plans the fewest moves that make room for a workload, with a place for the successor of each moved pod."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuslice.api.core import Pod
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.movable import Movable
from gpuslice.scheduling.cache.moves import owner_for
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.transaction import RunningWorkload, Transaction
from gpuslice.scheduling.decision import Reservation, ReservationKind, plans_of
from gpuslice.scheduling.gang.groups import GangInfo
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.outcomes import InvalidRequest
from gpuslice.scheduling.preemption.plan import Plan, reserving
from gpuslice.scheduling.preemption.victims import plan_preemption
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.workload import QueueUsage, Usage

# How long after a moved pod should have gone its successor is waited for. A Job backs off first.
_SUCCESSOR_SECONDS = 120.0
MAX_MOVES = 64
_MAX_SHAPES, _MAX_DEVICES_CHECKED = 256, 2_000_000  # Each shape costs a pass over all the devices.

# A decision reads no clock, so a search estimates the seconds that it takes, and stops at the limit.
_MAX_SECONDS = 0.1
_PER_PLACEMENT, _PER_CANDIDATE, _PER_DEVICE = 1e-3, 5e-6, 1e-7


@dataclass(frozen=True, slots=True)
class MovePlan:
    """Holds a workload's room, the pods that must move out of it, and a place for each in the same order."""

    room: Reservation
    moved: Sequence[Movable]
    places: Sequence[Reservation]
    reclaimed: Sequence[RunningWorkload] = ()
    """The borrowers that are evicted as well, with no place."""


class Reclaim(NamedTuple):
    """Lists the borrowers whose room a plan may use, and says which of them may be evicted together."""

    borrowers: Sequence[RunningWorkload] = ()
    allows: Callable[[Sequence[RunningWorkload]], bool] = lambda _: True


_NO_RECLAIM = Reclaim()


def with_room_elsewhere(cache: Cache) -> Iterator[Movable]:
    """Yields the movable pods that might fit in room that is free now. On a full cluster these are few."""
    movable = cache.movable
    for shape, alike in movable.by_shape.items():
        if shape not in movable.rooms:
            movable.rooms[shape] = _room_for(cache, next(iter(alike.values())))
        anywhere, on_own_node = movable.rooms[shape]
        if anywhere:
            yield from alike.values()
        elif on_own_node.any():
            rows = ((each, cache.cluster.nodes.find(each.node)) for each in alike.values())
            yield from (each for each, row in rows if row is not None and on_own_node[row])


def _room_for(cache: Cache, movable: Movable) -> tuple[bool, Mask]:
    """Returns whether any node might have room for the pod's successor, and which have the devices."""
    nodes, known = len(cache.cluster.nodes), cache.movable.demands
    gang = known.get(movable.shape)
    if movable.shape not in known or (gang and len(gang.used_nodes) != nodes):
        if movable.shape not in known and len(known) >= _most_shapes(cache):
            return True, np.zeros(0, bool)
        gang = known[movable.shape] = _demand_of(cache, movable)
    if gang is None:
        return False, np.zeros(0, bool)
    free, (group,) = gang.free_capacity(), gang.groups
    has_devices = group.room(free.devices_only()) > 0
    return bool((has_devices & (group.demand.room_besides_devices(free) > 0)).any()), has_devices


def _most_shapes(cache: Cache) -> int:
    return min(_MAX_SHAPES, _MAX_DEVICES_CHECKED // max(len(cache.cluster.devices.live), 1))


def _demand_of(cache: Cache, movable: Movable) -> GangInfo | None:
    with suppress(InvalidRequest):  # Its class may have gone since it started.
        return read_gang(cache.cluster, _successor_fit(cache, movable).request())
    return None


def _successor_fit(cache: Cache, movable: Movable) -> WorkloadFit:
    successor = movable.successor()
    return WorkloadFit(cache, cache.describe(successor.pod.metadata.uid, [successor]), ())


class MoveSearch:
    """Searches for moves for one workload, and changes nothing.

    The workload keeps clear of the `reserved` room. Successors are not expected to end, so they also keep
    clear of the `borrowable` room, which the workload may use since it would give it back in time.
    """

    def __init__(
        self, fit: WorkloadFit, reserved: Sequence[Plan], borrowable: Sequence[Plan], now: float
    ) -> None:
        movable, devices = fit.cache.movable, len(fit.cache.cluster.devices.live)
        shapes = max(min(len(movable.by_shape), _most_shapes(fit.cache)) - len(movable.rooms), 0)
        self.seconds = _PER_CANDIDATE * len(movable.by_key) + _PER_DEVICE / 4 * devices * shapes
        """An estimate of the time that the search has taken, beginning with the listing of its candidates."""
        self.keeps_one = True
        """Whether each Deployment must keep a ready replica."""
        self._stop_at = self.seconds + _MAX_SECONDS
        self._fit, self._cache, self._now = fit, fit.cache, now
        self._reserved, self._borrowable = [*fit.kept, *reserved], borrowable
        self._placement = _PER_PLACEMENT + _PER_DEVICE * devices

    def plan(
        self,
        candidates: Sequence[Movable],
        leaving: Sequence[RunningWorkload],
        at_most: int = MAX_MOVES,
        reclaim: Reclaim = _NO_RECLAIM,
    ) -> MovePlan | None:
        """Plans the fewest moves, then those of the lowest priority, then those of the fewest GPUs.

        The `leaving` workloads go anyway, so a plan may have no moves at all. Each try takes the fewest pods
        that would make room, and if some of them have no place together, the next try avoids that set.
        """
        fit, cache = self._fit, self._cache
        if (cheapest := fit.cheapest(fit.is_allowed)) is None:
            return None
        request, left = fit.request(*cheapest), {each.admitted.running: each for each in candidates}
        hopeless: list[frozenset[RunningWorkload]] = []
        uncounted, borrowers = uncounted_evictions(cache), set(reclaim.borrowers)

        def allowed(chosen: Sequence[RunningWorkload]) -> bool:
            moved = [left[each] for each in chosen if each in left]
            if len(moved) > at_most or any(each.issubset(chosen) for each in hopeless):
                return False
            reclaimed = [each for each in chosen if each in borrowers]
            return (
                reclaim.allows(reclaimed)
                and cache.movable.refusal(moved, uncounted, keeps_one=self.keeps_one) is None
            )

        def costs(among: Sequence[RunningWorkload]) -> list[Sequence[float]]:
            priorities = [cache.workloads.by_key[each.key].priority for each in among]
            ranks = np.unique(priorities, return_inverse=True)[1]
            return [[float(each in left) for each in among], ranks.tolist()]

        with reserving(cache.cluster, self._reserved):
            while self.seconds < self._stop_at:
                self.seconds += 3 * self._placement + _PER_CANDIDATE * len(
                    among := [*left, *reclaim.borrowers]
                )
                room = plan_preemption(
                    cache.cluster, request, among, terminating=leaving, allowed=allowed, costs=costs
                )
                if room is None or not fit.is_allowed(usage := fit.usage_of(room.placements)):
                    return None
                moved = [left[each] for each in room.waits_for if each in left]
                charged = QueueUsage(fit.workload.queue, usage, fit.workload.preemptible)
                moved, places = self._places(room, charged, moved, reclaim)
                if len(places) == len(moved):
                    own = Reservation(
                        fit.workload.key,
                        ReservationKind.NOMINATED,
                        room,
                        workload=fit.workload,
                        charged=charged,
                    )
                    awaited = (each for plan in plans_of([own, *places]) for each in plan.waits_for)
                    return MovePlan(own, moved, places, [e for e in dict.fromkeys(awaited) if e in borrowers])
                if places:
                    hopeless.append(frozenset(each.admitted.running for each in moved[: len(places) + 1]))
                else:
                    del left[moved[0].admitted.running]
        return None

    def _places(
        self, room: Plan, charged: QueueUsage, moved: Sequence[Movable], reclaim: Reclaim
    ) -> tuple[list[Movable], list[Reservation]]:
        """Returns the pods in the order tried, and the places found before the first pod that has none."""
        cache, order = self._cache, sorted(moved, key=lambda each: -each.admitted.running.gpus)
        places: list[Reservation] = []
        with reserving(cache.cluster, self._borrowable if moved else ()), Transaction(cache.cluster) as gone:
            gone.remove(room.waits_for)
            with reserving(cache.cluster, [replace(room, waits_for=())]), counting(cache, charged):
                for again in (True, False):
                    places = find_places(cache, order, room.waits_for, self._now, reclaim=reclaim)
                    self.seconds += (self._placement + _PER_CANDIDATE * len(reclaim.borrowers)) * (
                        len(places) + 1
                    )
                    if len(places) in (0, len(order)) or not again:
                        break
                    order.insert(0, order.pop(len(places)))  # It may have fewer places than a larger one.
        return order, places


def find_places(
    cache: Cache,
    moved: Sequence[Movable],
    vacating: Collection[RunningWorkload],
    now: float,
    excluded: Callable[[Movable], Mask | None] = lambda _: None,
    reclaim: Reclaim = _NO_RECLAIM,
) -> list[Reservation]:
    """Returns a place for each pod's successor in turn, as far as they have one, on no `excluded` device.

    The `vacating` workloads, which include these, must have been removed in a transaction.
    """
    places, gone, admitted = [], dict.fromkeys(vacating), cache.workloads
    with ExitStack() as stack:
        for each in moved:
            stack.enter_context(counting(cache, each.admitted.charged, -1))
            if (found := _place(cache, each, excluded(each), reclaim, gone)) is None:
                break
            plan, charged = found
            gone |= dict.fromkeys(plan.waits_for)
            stack.enter_context(Transaction(cache.cluster)).remove(plan.waits_for)
            stack.enter_context(reserving(cache.cluster, [replace(plan, waits_for=())]))
            stack.enter_context(counting(cache, charged))
            node = plan.placements[0].node
            awaited = [e for e in gone if e is each.admitted.running or any(at == node for _, at in e.pods)]
            grace = cache.config.max_grace_period
            gone_by = max(admitted.gone_by_if_evicted(admitted.by_key[e.key], now, grace) for e in awaited)
            owner, plan = owner_for(plan.request.members[0].pod), replace(plan, waits_for=tuple(awaited))
            places.append(
                Reservation(owner, ReservationKind.MOVED, plan, gone_by + _SUCCESSOR_SECONDS, charged=charged)
            )
    return places


def _place(
    cache: Cache, movable: Movable, excluded: Mask | None, reclaim: Reclaim, gone: Collection[RunningWorkload]
) -> tuple[Plan, QueueUsage] | None:
    """Returns a successor's place, with any more borrowers that must go, and what it is charged."""
    fit, before = _successor_fit(cache, movable), movable.admitted.charged
    quota = cache.usage.tree.own[before.queue]
    used = cache.usage.used[quota]

    def passes(usage: Usage) -> bool:
        """On another model, the same slice may cost more or lie outside the guarantee."""
        borrows_more = quota.borrowed(plus(used, usage)) > quota.borrowed(plus(used, before.usage))
        return fit.is_allowed(usage) and not (borrows_more and quota.guarantee)

    if (cheapest := fit.cheapest(passes)) is None:
        return None
    request = fit.request(*cheapest)
    if excluded is not None:
        barred = excluded if request.hints.excluded is None else excluded | request.hints.excluded
        request = replace(request, hints=replace(request.hints, excluded=barred))
    found = place_gang(cache.cluster, request)
    plan = Plan(request, found, ()) if isinstance(found, tuple) else None
    if plan is None and reclaim.borrowers:
        chosen, left = ([e for e in reclaim.borrowers if (e in gone) is went] for went in (True, False))
        plan = plan_preemption(
            cache.cluster,
            request,
            left,
            terminating=(),
            allowed=lambda more: reclaim.allows([*chosen, *more]),
        )
    if plan is None or not passes(usage := fit.usage_of(plan.placements)):
        return None
    return plan, QueueUsage(before.queue, usage, before.preemptible)


def terminating(cache: Cache, now: float) -> list[RunningWorkload]:
    """Returns the workloads that are on their way out, and still expected to go."""
    return [each.running for each in cache.workloads.terminating.values() if (each.gone_by or 0) > now]


def uncounted_evictions(cache: Cache) -> list[Pod]:
    """Returns the pods whose eviction has been decided, but which no disruption budget shows yet."""
    pods = (pod for each in cache.workloads.terminating.values() for pod in each.pods)
    return [pod for pod in pods if not pod.metadata.deletion_timestamp]


@contextmanager
def counting(cache: Cache, charged: QueueUsage, times: int = 1) -> Iterator[None]:
    """Counts this against its queue within the block or, with `times` of -1, leaves it out."""
    cache.usage.add(charged, times)
    try:
        yield
    finally:
        cache.usage.add(charged, -times)
