"""Finds the cheapest workloads whose eviction makes room for a gang."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice
from operator import itemgetter

import numpy as np

from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Indices, Numbers
from gpuslice.scheduling.cluster.transaction import RunningWorkload, Transaction
from gpuslice.scheduling.gang.attempt import PlacementAttempt
from gpuslice.scheduling.gang.groups import GangInfo, GangRequest
from gpuslice.scheduling.gang.place import best_attempt
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.outcomes import InvalidRequest
from gpuslice.scheduling.preemption.domains import (
    node_prices,
    nodes_to_clear,
    preferred_domains,
    required_domains,
)
from gpuslice.scheduling.preemption.forecast import Forecast
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.preemption.reprieve import candidate_lists, other_workloads, reprieve
from gpuslice.scheduling.preemption.victim_sets import GPUS, PODS, VictimSearch

# The victims' indices among the candidates, and the placement that they make room for.
_Found = tuple[list[int], PlacementAttempt]
_Victims = tuple[list[RunningWorkload], PlacementAttempt]
_Allowed = Callable[[Sequence[RunningWorkload]], bool]

Costs = Callable[[Sequence[RunningWorkload]], Sequence[Sequence[float]]]
"""Returns rows with a number for each workload. Sets of victims are compared by their sums, row by row."""

_FEW = 7  # candidates, for every set of them to be tried
_MAX_ROUNDS = _GROUPS_COUNTED = 8
_NODES_TRIED_ALONE = 8
_DOMAINS_COMPARED, _MEMBERS_COMPARED = 8, 512  # Each choice of domains costs a placement of all members.
_MAX_ROTATIONS = 16
_MAX_CHECKS = 256  # to `allowed`, in filling one set
_MAX_RETRIED_MEMBERS = 2048  # members placed, in seeing whether another placement would spare a victim


def plan_preemption(
    cluster: Cluster,
    request: GangRequest,
    candidates: Sequence[RunningWorkload],
    *,
    terminating: Sequence[RunningWorkload],
    allowed: Callable[[Sequence[RunningWorkload]], bool],
    costs: Costs = lambda _: (),
) -> Plan | None:
    """Plans room by the least `costs`, then the fewest pods, the fewest GPUs, and the earliest `candidates`.

    The `terminating` workloads leave at no cost. `allowed` says whether candidates may be evicted together,
    and must allow any part of what it allows. The plan waits for the victims, of which none can be spared,
    and for the terminating workloads that it relies on.
    """
    with suppress(InvalidRequest), Transaction(cluster) as transaction:
        gang = read_gang(cluster, request)
        transaction.clear(gang.movable, ())
        terminating = other_workloads(request, dict.fromkeys(terminating))
        for gone in ([], terminating) if terminating else ([],):
            transaction.remove(gone)
            if gang.might_fit(gang.free_capacity()) and not (attempt := best_attempt(gang)).unplaced:
                return Plan(request, attempt.placements(), tuple(reprieve(attempt, transaction, gone)))
        if not _might_free_devices(gang, candidates):
            return None
        free = set(terminating)
        candidates = other_workloads(
            request, (each for each in dict.fromkeys(candidates) if each not in free)
        )
        search = _in_cheapest_domains if gang.topology.root.parts else _anywhere
        for among in candidate_lists(gang, candidates) if candidates else ():
            with Transaction(cluster) as evicted:
                if found := search(gang, evicted, among, allowed, costs):
                    chosen, attempt = found
                    return Plan(
                        request, attempt.placements(), (*chosen, *reprieve(attempt, transaction, terminating))
                    )
    return None


def _anywhere(
    gang: GangInfo, evicted: Transaction, among: Sequence[RunningWorkload], allowed: _Allowed, costs: Costs
) -> _Victims | None:
    return _Preemption(gang, evicted, among, allowed, costs).victims()


def _in_cheapest_domains(
    gang: GangInfo, evicted: Transaction, among: Sequence[RunningWorkload], allowed: _Allowed, costs: Costs
) -> _Victims | None:
    """Searches the likeliest domains one by one. A level that is only preferred must cost nothing more."""
    table, forecast = _cost_table(among, costs), Forecast(gang, among)
    now, then = forecast.now, forecast.free_capacity(np.ones(len(among), bool))
    price = node_prices(forecast.presence, table, len(gang.used_nodes))
    number_of = {each: number for number, each in enumerate(among)}

    def own_costs(some: Sequence[RunningWorkload]) -> list[list[float]]:
        rows: list[list[float]] = table[:PODS, [number_of[each] for each in some]].tolist()
        return rows

    def victims_in(choices: Iterable[GangInfo]) -> Iterator[tuple[list[float], _Victims]]:
        for narrowed in choices:
            there = [among[number] for number in forecast.on(nodes_to_clear(narrowed, now)).tolist()]
            with Transaction(gang.cluster) as trial:
                found = _anywhere(narrowed, trial, there, allowed, own_costs) if there else None
            if found:
                yield table[:, [number_of[each] for each in found[0]]].sum(axis=1).round(9).tolist(), found

    most = min(_DOMAINS_COMPARED, max(_MEMBERS_COMPARED // len(gang.request.members), 1))
    compared = islice(victims_in(required_domains(gang, now, then, price)), most)
    least, best = min(compared, key=itemgetter(0), default=([], None))
    if best:
        closer = victims_in(islice(preferred_domains(gang, now, then, price), most))
        best = next((found for cost, found in closer if cost[:-1] <= least[:-1]), best)
        evicted.remove(best[0])
    return best


def _cost_table(candidates: Sequence[RunningWorkload], costs: Costs) -> Numbers:
    pods, gpus = [len(each.pods) for each in candidates], [each.gpus for each in candidates]
    return np.array([*costs(candidates), pods, gpus, range(1, len(candidates) + 1)], np.float64)


def _might_free_devices(gang: GangInfo, candidates: Sequence[RunningWorkload]) -> bool:
    """Returns False only if evicting every candidate would still leave the gang short of devices.

    A pod without a claim frees no device, and a cluster may have thousands, so this looks at none of them.
    """
    with_claims = [each for each in candidates if each.claims]
    if len(with_claims) == len(candidates):
        return True  # There is nothing to save: the search begins with a stricter test.
    everyone = np.ones(len(with_claims), bool)
    return gang.might_fit(Forecast(gang, with_claims).free_capacity(everyone).devices_only())


class _Preemption:
    """Runs one search for victims, in a transaction of its own. Raises `InvalidRequest`."""

    def __init__(
        self,
        gang: GangInfo,
        transaction: Transaction,
        candidates: Sequence[RunningWorkload],
        allowed: Callable[[Sequence[RunningWorkload]], bool],
        costs: Costs,
    ) -> None:
        self._gang, self._transaction = gang, transaction
        self._candidates, self._allowed = candidates, allowed
        self._forecast = Forecast(gang, candidates)
        self._costs = _cost_table(candidates, costs)
        self._removed: set[int] = set()
        self._forecast_missed = False
        """Whether the forecast has seen room where there was none."""

    def victims(self) -> _Victims | None:
        """Returns the victims and the placement they make room for. The transaction keeps them removed."""
        if not self._might_fit(range(len(self._candidates))):
            return None
        if len(self._gang.groups) > _MAX_ROUNDS:
            found = self._by_nodes()
        elif len(self._candidates) <= _FEW:
            found = self._by_every_set()
        else:
            found = self._by_forecast()
            if self._forecast_missed or (not found and len(self._gang.groups) > 1):
                found = min(filter(None, (found, self._by_nodes())), key=self._cost, default=None)
        if not found:
            return None
        chosen, attempt = found
        self._remove_only(chosen)
        return self._workloads(sorted(chosen)), attempt

    def _by_every_set(self) -> _Found | None:
        numbers = range(len(self._candidates))
        sets = [list(each) for size in range(len(numbers) + 1) for each in combinations(numbers, size)]
        if not self._gang.inter_pod and len(numbers) > 1 and self._attempt_without(numbers).unplaced:
            return None
        for chosen in sorted(sets, key=lambda each: self._cost((each,))):
            if (
                self._might_fit(chosen)
                and self._may_evict(chosen)
                and not (attempt := self._attempt_without(chosen)).unplaced
            ):
                return chosen, attempt
        return None

    def _by_forecast(self) -> _Found | None:
        """Places the groups that fit, makes room for the first that does not, and so on."""
        chosen: list[int] = []
        for _ in range(_MAX_ROUNDS):
            attempt = self._attempt_without(chosen)
            if not attempt.unplaced:
                return self._minimized(chosen, attempt)
            self._forecast_missed |= bool(chosen) and len(self._gang.groups) == 1
            if (more := self._more(chosen, attempt)) is None:
                return None
            chosen += more.tolist()
        self._forecast_missed = True
        return None

    def _more(self, chosen: list[int], attempt: PlacementAttempt) -> Indices | None:
        assert attempt.unplaced
        group, units = attempt.unplaced
        forecast = self._forecast
        if chosen or attempt.placed:
            with Transaction(self._gang.cluster) as applied:
                for placement in attempt.placed:
                    placement.apply(applied)
                forecast = Forecast(self._gang, self._candidates, attempt.gang_gpus)
        limit = group.limit(units) * attempt.allowed_nodes(group)
        apparent = np.minimum(group.demand.room(forecast.now), limit) > 0
        self._forecast_missed |= bool(apparent.any())
        search, costs = VictimSearch(forecast, group.demand, limit * ~apparent, self._costs), self._costs

        def allowed(more: Indices) -> bool:
            return self._may_evict([*chosen, *more.tolist()])

        ways = [costs]
        if len(units) > 1 and (spans := search.spans()).max() > 1:
            ways.append(costs / spans)  # A victim on many nodes may make room on all of them.
        found = []
        for way in ways:
            more = search.choose(len(units), way, None)
            if more is not None and not allowed(more):
                more = search.choose(len(units), way, allowed)
                if more is None and len(units) > 1:  # What may be taken is counted in GPUs.
                    more = search.choose(len(units), way[[GPUS, PODS, -1]], allowed)
            found += [] if more is None else [more]
        return min(found, key=lambda more: self._cost((more.tolist(),)), default=None)

    def _by_nodes(self) -> _Found | None:
        """Clears the likeliest nodes, first alone and then ever more, for what the forecast cannot see."""
        forecast, groups = self._forecast, self._gang.groups
        everyone = forecast.free_capacity(np.ones(len(self._candidates), bool))
        potential = np.sum([np.minimum(group.room(everyone), len(group.units)) for group in groups], axis=0)
        apparent = np.sum([group.room(forecast.now) > 0 for group in groups], axis=0)
        rows, numbers = forecast.presence
        pods = np.bincount(rows, self._costs[PODS, numbers], len(potential))
        order = np.lexsort((pods, -apparent, -potential))
        order = order[np.isin(order, rows)]

        def try_clearing(cleared: Indices) -> _Found | None:
            mask = np.zeros(len(potential), bool)
            mask[cleared] = True
            there = forecast.on(mask).tolist()
            for each in self._allowed_sets(there) if self._might_fit(there) else ():
                if self._might_fit(each) and not (attempt := self._attempt_without(each)).unplaced:
                    return self._minimized(each, attempt)
            return None

        alone = (
            try_clearing(order[place : place + 1]) for place in range(min(len(order), _NODES_TRIED_ALONE))
        )
        best, count = min(filter(None, alone), key=self._cost, default=None), 1
        while not best and count < max(len(order), 2):
            best = try_clearing(order[: (count := count * 4)])
        return best

    def _allowed_sets(self, numbers: list[int]) -> Iterator[list[int]]:
        """Yields all these victims if that is allowed, or else large allowed sets, filled in a few orders."""
        if self._may_evict(numbers):
            yield numbers
            return
        rotations = range(len(numbers)) if len(numbers) <= _MAX_ROTATIONS else (0, len(numbers) // 2)
        for first in rotations:
            kept, batches = list[int](), [numbers[first:] + numbers[:first]]
            for _ in range(_MAX_CHECKS):
                if not batches:
                    break
                if self._may_evict(kept + (batch := batches.pop())):
                    kept += batch
                elif half := len(batch) // 2:
                    batches += batch[half:], batch[:half]
            yield kept

    def _minimized(self, chosen: list[int], attempt: PlacementAttempt) -> _Found:
        """Drops the victims that this placement does not need, and those that another would spare."""
        retries = max(
            1, _MAX_RETRIED_MEMBERS // (len(self._gang.request.members) + 16 * len(self._gang.groups))
        )
        chosen = self._needed(chosen, attempt)
        for number in self._possibly_spare(chosen)[:retries]:
            fewer = [each for each in chosen if each != number]
            if (
                number in chosen
                and self._might_fit(fewer)
                and not (other := self._attempt_without(fewer)).unplaced
            ):
                chosen, attempt = self._needed(fewer, other), other
        return chosen, attempt

    def _needed(self, chosen: list[int], attempt: PlacementAttempt) -> list[int]:
        """Returns the victims that the placement needs, the costliest first."""
        self._remove_only(chosen)
        chosen = sorted(chosen, key=lambda number: self._costs[:, number].tolist(), reverse=True)
        needed = set(reprieve(attempt, self._transaction, self._workloads(chosen)))
        chosen = [number for number in chosen if self._candidates[number] in needed]
        self._removed = set(chosen)
        return chosen

    def _possibly_spare(self, chosen: list[int]) -> list[int]:
        """Returns the victims without which each group, taken alone, might still have room."""
        gone = np.zeros(len(self._candidates), bool)
        gone[chosen] = True
        capacity, (rows, numbers) = self._forecast.free_capacity(gone), self._forecast.presence
        groups = self._gang.groups[:_GROUPS_COUNTED]
        rooms = [group.room(capacity) for group in groups]
        spare = np.array([[room.sum() - len(group.units)] for group, room in zip(groups, rooms, strict=True)])
        spare = spare.repeat(len(gone), axis=1)
        for row in np.unique(rows[gone[numbers]]).tolist():
            node = self._forecast.node(row)
            away = gone[node.workloads]
            without_each = node.free_capacity((away & ~np.eye(len(away), dtype=bool))[away])
            for own, group, room in zip(spare, groups, rooms, strict=True):
                own[node.workloads[away]] -= np.maximum(room[row] - group.demand.room(without_each), 0)
        possibly_spare = spare.min(axis=0) >= 0
        return [number for number in chosen if possibly_spare[number]]

    def _attempt_without(self, chosen: Sequence[int]) -> PlacementAttempt:
        self._remove_only(chosen)
        return best_attempt(self._gang)

    def _remove_only(self, chosen: Sequence[int]) -> None:
        before, self._removed = self._removed, set(chosen)
        self._transaction.restore(self._workloads(sorted(before - self._removed)))
        self._transaction.remove(self._workloads(sorted(self._removed - before)))

    def _might_fit(self, chosen: Sequence[int]) -> bool:
        gone = np.zeros(len(self._candidates), bool)
        gone[list(chosen)] = True
        return self._gang.might_fit(self._forecast.free_capacity(gone))

    def _may_evict(self, chosen: Sequence[int]) -> bool:
        return not chosen or self._allowed(self._workloads(chosen))

    def _workloads(self, numbers: Sequence[int]) -> list[RunningWorkload]:
        return [self._candidates[number] for number in numbers]

    def _cost(self, found: _Found | tuple[list[int]]) -> list[float]:
        cost: list[float] = self._costs[:, found[0]].sum(axis=1).round(9).tolist()
        return cost
