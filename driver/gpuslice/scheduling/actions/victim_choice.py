"""Chooses the least valuable victims among the candidates: by priority, then work lost, then count.

Within a priority, elastic members go first. A gang goes whole only if it cannot spare enough of its workers.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from gpuslice.api.resource import Allocation
from gpuslice.scheduling.actions.candidates import EvictionCandidates, Grounds
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.suspend import can_be_suspended
from gpuslice.scheduling.cache.elastic import ElasticGang
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.groups import GangRequest
from gpuslice.scheduling.preemption.plan import Plan, reserving
from gpuslice.scheduling.preemption.victims import plan_preemption
from gpuslice.scheduling.quota.usage import of_model
from gpuslice.scheduling.workload import AdmittedWorkload, Usage

_GPUS_OF_A_PLAIN_POD = 0.001  # so that it is cheaper than any pod with a GPU, and its age still counts
_MINUTES_LOST_BY_SUSPENSION = 0.1


@dataclass(frozen=True, slots=True)
class Room:
    """Describes room that a workload has a right to, and who must still be evicted from it."""

    plan: Plan
    usage: Usage
    leaving: list[RunningWorkload]
    victims: list[AdmittedWorkload]
    """The leaving workloads that are not terminating yet, or whose grace period must be cut."""


@dataclass
class VictimChoice:
    """Searches among some of the candidates. Their grounds and priority come before any other cost."""

    fit: WorkloadFit
    candidates: EvictionCandidates
    request: GangRequest
    reserved: Sequence[Plan]
    refused: Collection[str]
    """The keys of the workloads whose eviction has just been refused."""
    _evicts_another: dict[object, bool] = field(default_factory=dict)
    _within_budgets: bool = False
    _up_to: Grounds = Grounds.NO_QUEUE
    _shrinking: list[ElasticGang] = field(default_factory=list)
    """The gangs of which any workers may go, as long as the minimum stays."""

    def best(
        self, grounds: Sequence[Grounds], max_delay: float = math.inf, *, within_budgets: bool = False
    ) -> Room | None:
        """Tries each of these grounds in turn, along with all that come before it.

        The victims can be evicted in `max_delay` seconds and, if so asked, no disruption budget refuses them.
        """
        self._within_budgets, candidates, among = within_budgets, self.candidates, list[AdmittedWorkload]()
        for each, top in sorted(candidates.by_grounds.items()):
            self._up_to = each
            if max_delay < math.inf:
                top = [e for e in top if candidates.delay(e) <= max_delay]
            if within_budgets:
                top = [e for e in top if not self.is_refused([e.running])]
            if each in grounds and (room := self._lowest_priority(among, top)):
                return self._sparing_gangs(room)
            among = among + top if each < grounds[-1] else among
        return None if among or grounds[0] is not Grounds.NO_QUEUE else self._search([], [])

    def is_refused(self, victims: Sequence[RunningWorkload]) -> bool:
        """Returns whether these evictions are expected to be refused."""
        cache, keys = self.fit.cache, [each.key for each in victims]
        if gangs := [gang for key in keys if (gang := cache.workloads.elastic_gangs.get(key))]:
            keys += (each.key for gang in gangs for each in gang.elastic)
            victims = [each.running for each in self.candidates.evicted_with(victims)]
        pods = (pod for each in victims for pod, _ in each.pods)
        return any(key in self.refused for key in keys) or bool(cache.budgets.refusing(pods))

    def _sparing_gangs(self, room: Room) -> Room:
        """Has each gang give up some workers instead of going whole, if it has as many beyond its minimum.

        That happens if the room is needed just where one of its first workers is.
        """
        admitted = self.fit.cache.workloads
        for gang in filter(None, [admitted.elastic_gangs.get(each.key) for each in room.victims]):
            if gang.minimum in room.victims:
                self.candidates.add_members(workers := gang.workers())
                self._shrinking.append(gang)
                rest = [e for e in room.victims if e.gone_by is None and e is not gang.minimum]
                if found := self._search(rest, workers):
                    room = found
                else:
                    self._shrinking.pop()
        self._shrinking.clear()
        return replace(room, victims=admitted.evicted_with(room.victims))

    def _lowest_priority(self, rest: list[AdmittedWorkload], top: list[AdmittedWorkload]) -> Room | None:
        """Leaves out the highest priority among the `top` victims for as long as there is still room."""
        best = None
        while top and (room := self._search(rest, top)):
            best, chosen = room, set(room.victims)
            highest = max((_level(each) for each in top if each in chosen), default=-math.inf)
            if highest == max(map(_level, top)):
                top = [each for each in top if _level(each) < highest]
            else:  # The costs must tell that priority from those below it.
                top = [each for each in top if _level(each) <= highest]
        return best

    def _search(self, rest: list[AdmittedWorkload], top: list[AdmittedWorkload]) -> Room | None:
        candidates, cache = self.candidates, self.fit.cache
        among = list(dict.fromkeys(rest + top))
        if (for_quota := self._for_quota(among)) is None:
            return None
        certain, terminating = [e.running for e in for_quota], [e.running for e in candidates.terminating]
        if not (among or terminating):
            return None
        with reserving(cache.cluster, [*self.fit.kept, *self.reserved]):
            plan = plan_preemption(
                cache.cluster,
                self.request.displacing(),
                [each.running for each in among if each not in for_quota],
                terminating=terminating + certain,
                allowed=lambda more: self._may_evict([*certain, *more]),
                costs=lambda running: self._costs(running, top),
            )
        if plan is None:
            return None
        if in_the_way := self._own_workers_on(plan):
            plan = replace(plan, waits_for=tuple(dict.fromkeys((*plan.waits_for, *in_the_way))))
        leaving = list(dict.fromkeys((*certain, *plan.waits_for)))
        victims = [
            e
            for e in map(candidates.part_of, leaving)
            if (e.gone_by is None and not e.suspending)
            or (candidates.is_borrower(e) and candidates.is_too_slow(e))
        ]
        return Room(plan, self.fit.usage_of(plan.placements), leaving, victims)

    def _own_workers_on(self, plan: Plan) -> list[RunningWorkload]:
        """Returns the gang's own members on the plan's GPUs, since no two of its ranks may share one."""
        own = [self.fit.cache.workloads.by_key[key].running for key in sorted(self.request.displaceable)]
        taken = _devices(e for placed in plan.placements for e in placed.allocations.values()) if own else ()
        return [e for e in own if not _devices(c.status.allocation for c in e.claims).isdisjoint(taken)]

    def _may_evict(self, victims: Sequence[RunningWorkload]) -> bool:
        if self._within_budgets and self.is_refused(victims):
            return False
        if not self._shrinking:
            return self.candidates.may_go_together(victims, self._up_to)
        # These are a part of what was allowed already, so only each gang's minimum is in question.
        chosen = list(map(self.candidates.part_of, victims))
        return all(
            gang.surplus.can_spare([pod for e in chosen if e.elastic_in == gang.whole.key for pod in e.pods])
            for gang in self._shrinking
        )

    def _costs(self, running: Sequence[RunningWorkload], top: list[AdmittedWorkload]) -> list[list[float]]:
        """Returns the delay, the work lost at the highest priority, and all the work lost.

        Within that priority, the work of a queue that would take other GPUs back at once is spared first.
        """
        workloads, level = list(map(self.candidates.part_of, running)), max(map(_level, top))
        highest = {each for each in top if _level(each) == level}
        lost = list(map(self._work_lost, workloads))
        at_top = [work * (each in highest) for each, work in zip(workloads, lost, strict=True)]
        delays = [float(math.ceil(self.candidates.delay(each))) for each in workloads]
        returning = [float(each in highest and self._would_evict_another(each)) for each in workloads]
        rows = [delays, returning, at_top if at_top != lost else [], lost]
        return [row for row in rows if any(row)]

    def _work_lost(self, workload: AdmittedWorkload) -> float:
        """Returns GPU minutes, rounded up so that the count decides between workloads of like age."""
        minutes = max(math.ceil((self.candidates.now - workload.started) / 60), 1)
        cache, now = self.fit.cache, self.candidates.now
        whole = cache.workloads.whole(workload)
        running, gpus = whole.running, whole.running.gpus
        if whole.charged.suspended:
            gpus += sum(whole.charged.suspended.values()) / UNIT
        elif gpus and can_be_suspended(cache, whole, self.fit.workload.queue, now):
            return gpus * _MINUTES_LOST_BY_SUSPENSION
        return max(gpus, _GPUS_OF_A_PLAIN_POD * len(running.pods)) * minutes

    def _would_evict_another(self, victim: AdmittedWorkload) -> bool:
        """Returns whether fair sharing would have a borrower of another queue evicted for its successor."""
        cache, charged = self.fit.cache, victim.charged
        if not (cache.config.fair_sharing and charged.usage and charged.queue):
            return False
        key = charged.queue, frozenset(charged.usage.items())
        if key not in self._evicts_another:
            others = cache.usage.borrowing_more(charged.queue, {})
            self._evicts_another[key] = any(
                cache.usage.is_fairer(charged.queue, {}, [replace(charged, queue=other)]) for other in others
            )
        return self._evicts_another[key]

    def _for_quota(self, among: Sequence[AdmittedWorkload]) -> list[AdmittedWorkload] | None:
        """Returns the few that must go for the workload to be within every limit, or None if none will do."""
        tracker, chosen = self.fit.cache.usage, list[AdmittedWorkload]()
        terminating = [part for each in self.candidates.terminating for part in each.parts]
        for excess in tracker.excesses(self.fit.workload.queue, self.candidates.usage):

            def relief(each: AdmittedWorkload) -> int:
                counted = excess.quota in tracker.tree.own[each.charged.queue].lineage()  # noqa: B023
                return of_model(each.charged.usage, excess.model) if counted else 0  # noqa: B023

            def cost(each: AdmittedWorkload) -> tuple[float, ...]:
                gain = min(relief(each), short)  # noqa: B023
                grounds = self.candidates.grounds(each.key) or 0
                lost, pods = self._work_lost(each), len(each.running.pods)
                return self.candidates.delay(each), grounds, _level(each), lost / gain, pods / gain

            short = excess.used + excess.asked - excess.limit - sum(map(relief, (*terminating, *chosen)))
            left = [each for each in among if each.charged.usage and relief(each) and each not in chosen]
            while short > 0:
                if not left:
                    return None
                left.remove(victim := min(left, key=cost))
                if self._may_evict([each.running for each in (*chosen, victim)]):
                    chosen.append(victim)
                    short -= relief(victim)
        for victim in reversed(chosen.copy()):  # A later, larger victim may have made one needless.
            others = (each.charged for each in (*terminating, *chosen) if each is not victim)
            if tracker.is_within_limits(self.fit.workload.queue, self.candidates.usage, list(others)):
                chosen.remove(victim)
        return chosen


def _devices(allocations: Iterable[Allocation | None]) -> set[tuple[str, str, str]]:
    results = (result for each in allocations if each for result in each.devices.results)
    return {(each.driver, each.pool, each.device) for each in results}


def _level(workload: AdmittedWorkload) -> float:
    """Returns the priority, which for an elastic member lies just below its gang's."""
    return workload.priority - 0.5 if workload.elastic_in else workload.priority
