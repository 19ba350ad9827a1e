"""Finds whom a workload may evict, on what grounds, and from when."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from itertools import takewhile

from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.quota.tree import UNQUEUED
from gpuslice.scheduling.workload import AdmittedWorkload, Usage, Workload, yields_to

_ROUNDING = 2  # seconds, since a deletion's time is whole, and is read from another machine's clock


class Grounds(IntEnum):
    """Lists the grounds for an eviction. Later ones are used only if earlier ones cannot make the room."""

    NO_QUEUE = auto()
    """The victim is in no queue, and the workload is within its guarantee."""
    BORROWED = auto()
    """The victim lies beyond its queue's guarantee, and the workload is within its own."""
    ELASTIC = auto()
    """The victim is beyond its gang's minimum, and in the workload's own queue."""
    OVERRUN = auto()
    """The victim was backfilled ahead of the workload, and has not ended in time."""
    FAIR_SHARE = auto()
    """Both borrow, and even without the victim, its queue borrows no less for its weight."""
    LOWER_PRIORITY = auto()
    BORROWED_BESIDE_LOWER = auto()
    """The victim is borrowed, and only lower priorities or elastic members fill the workload's guarantee."""
    SUSPENDED = auto()
    """The victim would be borrowed if it ran. Its GPUs are free already, so its CPU or memory is needed."""
    SAME_AS_BORROWED = auto()
    """The victim is covered only for its age. Borrowed work of its priority is covered in its place."""


@dataclass(slots=True)
class EvictionCandidates:
    """Lists the workloads that may be evicted for one, each list with the most dispensable first."""

    cache: Cache
    workload: Workload
    usage: Usage
    now: float
    terminating: list[AdmittedWorkload] = field(default_factory=list)
    """The workloads that are on their way out, and go in time or could have been evicted."""
    by_grounds: dict[Grounds, list[AdmittedWorkload]] = field(default_factory=dict)
    too_young: dict[str, float] = field(default_factory=dict)
    """By key, when each borrower that has not had its minimum run time will have had it."""
    owed_beside_lower: set[str] = field(default_factory=set)
    entitled: bool = False
    """Whether the workload has a right to room that anyone leaves."""
    _found: dict[str, tuple[Grounds, AdmittedWorkload]] = field(default_factory=dict)

    def add(self, grounds: Grounds, workloads: Iterable[AdmittedWorkload]) -> None:
        if fresh := {each.running.key: (grounds, each) for each in workloads if each.key not in self._found}:
            self._found |= fresh
            self.by_grounds.setdefault(grounds, []).extend(each for _, each in fresh.values())

    def add_members(self, members: Iterable[AdmittedWorkload]) -> None:
        """Lets members of a gang go on the grounds on which all of it could. They are in no list."""
        for each in members:
            if each.key not in self._found:
                minimum = self.cache.workloads.by_key[each.elastic_in]
                self._found[each.key] = self.grounds(minimum.key) or Grounds.LOWER_PRIORITY, each
                if minimum.key in self.too_young:
                    self.too_young[each.key] = self.too_young[minimum.key]

    def grounds(self, key: str) -> Grounds | None:
        return self._found[key][0] if key in self._found else None

    def delay(self, victim: AdmittedWorkload) -> float:
        """Returns the seconds until a candidate has had its minimum run time."""
        return self.too_young.get(victim.running.key, self.now) - self.now

    def justify(self, victims: Sequence[AdmittedWorkload]) -> bool:
        """Returns whether victims that were chosen for another usage may go, and suffice, for this one."""
        self.add_members(each for each in victims if each.elastic_in in self._found)
        running = [each.running for each in victims if each.gone_by is None]
        gone = [part.charged for each in {*victims, *self.terminating} for part in each.parts]
        return (
            all(each.key in self._found or not each.gpus for each in running)
            and self.may_go_together(running)
            and self.cache.usage.is_within_limits(self.workload.queue, self.usage, gone)
        )

    def part_of(self, running: RunningWorkload) -> AdmittedWorkload:
        """Returns the admitted workload, as seen by the queue for whose usage it may be evicted."""
        found = self._found.get(running.key)
        return found[1] if found else self.cache.workloads.by_key[running.key]

    def evicted_with(self, victims: Iterable[RunningWorkload]) -> list[AdmittedWorkload]:
        return self.cache.workloads.evicted_with(list(map(self.part_of, victims)))

    def may_go_together(
        self, victims: Sequence[RunningWorkload], up_to: Grounds = Grounds.FAIR_SHARE
    ) -> bool:
        tracker, queue = self.cache.usage, self.workload.queue
        parts = sorted((each for each in self.evicted_with(victims) if each.charged.usage), key=_gpus)
        if not tracker.all_borrowed(queue, (each.charged for each in parts)):
            return False
        shared = [each.charged for each in parts if self.grounds(each.key) is Grounds.FAIR_SHARE]
        if up_to >= Grounds.BORROWED_BESIDE_LOWER:
            shared = [each for each in shared if each.queue not in self.owed_beside_lower]
        return not shared or tracker.is_fairer(queue, self.usage, shared)

    def is_borrower(self, victim: AdmittedWorkload) -> bool:
        """Returns whether the victim has GPUs in another queue. Only then is its grace period ever cut."""
        return bool(victim.charged.in_full) and victim.charged.queue != self.workload.queue

    def is_too_slow(self, terminating: AdmittedWorkload) -> bool:
        return is_too_slow(self.cache, terminating, self.now)


def find_candidates(
    cache: Cache, workload: Workload, usage: Usage, overrunning: Collection[str], now: float
) -> EvictionCandidates:
    tracker, order, own_queue = cache.usage, cache.eviction_order, workload.queue
    found = EvictionCandidates(cache, workload, usage, now)
    if not workload.may_preempt:
        _add_borrowers(found, Grounds.ELASTIC, own_queue, order.elastic_for(workload, usage, now))
        found.entitled = bool(found.by_grounds)
        found.terminating = [e for e in cache.workloads.terminating.values() if (e.gone_by or 0) > now]
        return found
    owed = tracker.borrowing_queues(own_queue, usage)
    owed.sort(key=tracker.fair_share_rank, reverse=True)
    for queue in owed:
        _add_borrowers(
            found, Grounds.BORROWED if queue else Grounds.NO_QUEUE, queue, order.of(queue).borrowed
        )
    if elastic := order.elastic_for(workload, usage, now):
        # Only a higher priority shrinks a gang that has just started, since that could preempt all of it.
        found.add(Grounds.ELASTIC, (each for each in elastic if each.priority < workload.priority))
        _add_borrowers(found, Grounds.ELASTIC, own_queue, elastic)
    for queue in {each.charged.queue for each in map(cache.workloads.by_key.get, overrunning) if each}:
        among = order.of(queue).every if queue == own_queue else order.of(queue).borrowed
        passed = (each for each in among if (each.elastic_in or each.key) in overrunning)
        found.add(
            Grounds.OVERRUN, (e for e in passed if queue != own_queue or e.priority <= workload.priority)
        )
    for queue in _over_their_share(cache, own_queue, usage):
        borrowed = order.of(queue).borrowed
        among = [each for each in borrowed if each.elastic] if workload.elastic else borrowed
        _add_borrowers(found, Grounds.FAIR_SHARE, queue, among)
    may_preempt = has_lower_priority(cache, workload) and not workload.elastic
    if may_preempt:
        _add_lower_priority(found)
    if lower := order.usage_below(workload):
        for queue in tracker.borrowing_queues(own_queue, usage, without=lower):
            borrowed, grounds = order.of(queue).borrowed, Grounds.BORROWED_BESIDE_LOWER
            again = [each for each in borrowed if found.grounds(each.key) is Grounds.FAIR_SHARE]
            _add_borrowers(found, grounds, queue, borrowed)
            found.by_grounds.setdefault(grounds, []).extend(again)  # Now whatever the shares.
            found.owed_beside_lower.add(queue)
    found.add(
        Grounds.SUSPENDED, (e for e in cache.rights.reclaimable(own_queue, usage) if not e.charged.usage)
    )
    for queue in owed:
        if borrowed := order.of(queue).borrowed:
            highest = max(each.priority for each in borrowed)
            equal = [each for each in order.of(queue).covered if each.priority <= highest]
            _add_borrowers(found, Grounds.SAME_AS_BORROWED, queue, equal)

    guaranteed = bool(usage) and tracker.covers(own_queue, usage)
    found.entitled = guaranteed or bool(owed or found.by_grounds) or may_preempt
    found.terminating = [
        each
        for each in cache.workloads.terminating.values()
        if (each.gone_by or 0) > now and (not found.is_too_slow(each) or _could_have_evicted(found, each))
    ]
    found.terminating += [  # Only their GPUs come free.
        replace(each, running=replace(each.running, pods=()))
        for each in cache.workloads.suspending.values()
        if each.gone_by is None
    ]
    return found


def has_lower_priority(cache: Cache, workload: Workload) -> bool:
    """Returns whether anything in the cluster has a lower priority than this workload."""
    return min(cache.workloads.priorities, default=workload.priority) < workload.priority


def may_evict_devices(cache: Cache, workload: Workload) -> bool:
    """Returns False only if no eviction for this workload could free a device, without listing candidates."""
    priorities, own_queue = cache.workloads.gpu_priorities, workload.queue
    if own_queue in cache.workloads.elastic_members:
        return True
    if any(p < workload.priority for queue in (own_queue, UNQUEUED) for p in priorities.get(queue, ())):
        return True
    estimates = cache.costs.estimates(workload) if cache.usage.tree.specs else ()
    usages = ({cost.product: cost.gpus} for each in estimates[:1] for cost in each)
    return any(
        cache.usage.may_reclaim(own_queue, usage) or _over_their_share(cache, own_queue, usage)
        for usage in usages
    )


def _over_their_share(cache: Cache, queue: str, usage: Usage) -> list[str]:
    if not (cache.config.fair_sharing and usage and queue != UNQUEUED):
        return []
    return sorted(cache.usage.borrowing_more(queue, usage), key=cache.usage.fair_share_rank, reverse=True)


def _add_borrowers(
    found: EvictionCandidates, grounds: Grounds, queue: str, borrowers: Sequence[AdmittedWorkload]
) -> None:
    min_run_time = found.cache.usage.tree.own[queue].min_run_time_or(found.cache.config.min_run_time)
    state = found.cache.slices.state if found.cache.usage.tree.reclaim_of(queue).suspends else None
    for each in borrowers:
        started = each.started
        if state:  # One that has had its room back begins again, so that it does not only copy its state.
            started = max([started, *(state(claim.key).owned_since for claim in each.running.claims)])
        if started + min_run_time > found.now and found.grounds(each.key) is None:
            found.too_young[each.key] = started + min_run_time
    found.add(grounds, borrowers)


def _add_lower_priority(found: EvictionCandidates) -> None:
    workload, admitted = found.workload, found.cache.workloads
    own = {each.key for each in map(admitted.of_pod, (*workload.pods, *workload.scheduled)) if each}
    for queue in dict.fromkeys(
        (UNQUEUED, workload.queue)
    ):  # Pods of no queue may hold the CPU that it needs.
        lower = takewhile(
            lambda e: e.priority < workload.priority, found.cache.eviction_order.of(queue).every
        )
        others = [each for each in lower if not (each.is_daemon or each.running.key in own)]
        if queue == workload.queue:
            found.add(Grounds.LOWER_PRIORITY, [each for each in others if each.charged.in_full])
        # There may be thousands with no GPU, and no other grounds apply to them, so they are only listed.
        has_gpus = admitted.elastic_gangs if queue != workload.queue else ()  # Though its minimum has none.
        if plain := [each for each in others if not (each.charged.in_full or each.running.key in has_gpus)]:
            found.by_grounds.setdefault(Grounds.LOWER_PRIORITY, []).extend(plain)


def _could_have_evicted(found: EvictionCandidates, terminating: AdmittedWorkload) -> bool:
    """Returns whether the workload could have evicted this one, had it not been terminating already."""
    workload, tracker, theirs = found.workload, found.cache.usage, terminating.charged
    if not found.is_borrower(terminating):
        is_ours = theirs.queue in (workload.queue, UNQUEUED)
        return is_ours and theirs.preemptible and yields_to(terminating, workload)
    quota = tracker.tree.own[theirs.queue]
    return tracker.may_reclaim(workload.queue, found.usage) and quota.borrowed(tracker.used[quota]) > 0


def _gpus(workload: AdmittedWorkload) -> int:
    return sum(workload.charged.usage.values())


def is_too_slow(cache: Cache, terminating: AdmittedWorkload, now: float) -> bool:
    """Returns whether a terminating workload's grace period would outlast the longest that is allowed."""
    config = cache.config
    if config.max_grace_period is None or terminating.gone_by is None:
        return False
    return terminating.gone_by - config.exit_timeout > now + config.max_grace_period + _ROUNDING
