"""Works out what must give way before the limits on a waking slice's queue let the slice resume."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.quota.usage import Excess, of_model, plus
from gpuslice.scheduling.suspension.idle import takes_turns
from gpuslice.scheduling.suspension.room import Waking
from gpuslice.scheduling.suspension.victims import Clearing, Lack, Loss, VictimFinder, WakeVictim, is_ending
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage, Usage

_Running = tuple[AdmittedWorkload, ResourceClaim]


class QuotaHold(NamedTuple):
    """Keeps quota for a wake that has been decided on, from those that have waited less long."""

    since: float
    charged: QueueUsage
    going: frozenset[str]
    """The keys of the claims that are to give way to it."""


def quota_hold(cache: Cache, waking: Waking, clearing: Clearing, now: float) -> QuotaHold | None:
    """Returns what to keep for a wake in a queue with a limit, less what later victims will free."""
    queue = waking.workload.charged.queue
    if not any(each.limits for each in cache.usage.tree.own[queue].lineage()):
        return None
    usage, going = cache.slices.usage_of(waking.claim.key), _queues_of(cache, clearing)
    if clearing.ready_at > now:
        for key in (key for key, own in going.items() if own == queue):
            usage = plus(usage, cache.slices.usage_of(key), -1)
        usage, going = {product: amount for product, amount in usage.items() if amount > 0}, {}
    return QuotaHold(waking.since, QueueUsage(queue, usage), frozenset(going))


def make_quota(
    finder: VictimFinder, waking: Waking, room: Clearing, ahead: Sequence[QuotaHold]
) -> tuple[Clearing | None, str]:
    """Returns how the claim gets its quota once its `room` is cleared, if it can, and the limit reached."""
    cache, queue = finder.cache, waking.workload.charged.queue
    if not (excesses := _excesses(cache, waking, ahead)):
        return Clearing(is_free=True), ""
    if waking.role is Role.NO_RIGHT:
        return None, str(excesses[0])
    under = {
        name: numbers
        for name, own in cache.usage.tree.own.items()
        if (numbers := [number for number, each in enumerate(excesses) if each.quota in own.lineage()])
    }

    def frees(claim: ResourceClaim) -> Lack:
        usage, holder = cache.slices.usage_of(claim.key), cache.workloads.of_claim(claim)
        numbers = under.get(holder.charged.queue, ()) if holder else ()
        return Lack({number: of_model(usage, excesses[number].model) for number in numbers})

    going = set(_queues_of(cache, room)).union(*(each.going for each in ahead))
    lack = Lack({number: each.used + each.asked - each.limit for number, each in enumerate(excesses)})
    staying, is_left_any = {name: list[_Running]() for name in under}, False
    for workload in (each for name in under for each in cache.workloads.by_queue.get(name, ())):
        for claim in workload.running.claims:
            if claim.metadata.uid not in workload.charged.claims or claim.key in cache.slices.suspended:
                continue
            if claim.key in going or finder.is_leaving(workload, claim):
                lack, is_left_any = lack - frees(claim), is_left_any or claim.key not in going
            elif workload.charged.preemptible and not is_ending(cache, workload, finder.now):
                staying[workload.charged.queue].append((workload, claim))
    own = staying.pop(queue)
    borrowed = list(_borrowed(cache, waking, staying)) if lack else []

    def candidates(finder: VictimFinder) -> Iterator[WakeVictim | None]:
        yield from (_as_victim(finder, waking, *each) for each in own)
        yield from (finder.at_once(*each, Cause.DISPLACED, sparing=waking.claim) for each in borrowed)

    victims = finder.fewest(lack, candidates, frees) if lack else []
    if victims is None:
        return None, str(excesses[0])
    # Where those that leave its room also pay for its quota, the limit is not what it waits for.
    return Clearing.of(victims), str(excesses[0]) if victims or is_left_any or room.is_free else ""


def _excesses(cache: Cache, waking: Waking, ahead: Sequence[QuotaHold]) -> list[Excess]:
    """Leaves out a spent budget for a slice with a right, since that would not have stopped it running."""
    tracker, usage = cache.usage, cache.slices.usage_of(waking.claim.key)
    for each in ahead:
        tracker.add(each.charged)
    try:
        found = list(tracker.excesses(waking.workload.charged.queue, usage))
    finally:
        for each in ahead:
            tracker.add(each.charged, -1)
    return [each for each in found if each.renewed is None or waking.role is Role.NO_RIGHT]


def _as_victim(
    finder: VictimFinder, waking: Waking, workload: AdmittedWorkload, claim: ResourceClaim
) -> WakeVictim | None:
    """Returns how a slice of the same queue could give way: as an idle one, in turn, or as a younger one."""
    rule = finder.cache.usage.tree.idle.get(workload.charged.queue)
    peer = finder.in_turn(workload, claim, rule) if rule and rule.action == "suspend" else None
    if rule and peer and (peer.loss is Loss.IDLE_PEER or takes_turns(rule)):
        return peer
    if _came_meanwhile(finder.cache, waking, workload, claim):
        return finder.at_once(workload, claim, Cause.DISPLACED, sparing=waking.claim)
    return None


def _borrowed(cache: Cache, waking: Waking, others: Mapping[str, Sequence[_Running]]) -> Iterator[_Running]:
    """Yields what other queues under the same limit owe the waking slice, which is never their guarantee.

    That is what they have started meanwhile or, if a guarantee covers the slice, anything that they borrow.
    """
    tracker, queue = cache.usage, waking.workload.charged.queue
    owing = tracker.borrowing_queues(queue, cache.slices.usage_of(waking.claim.key)) if others else []
    for other, running in others.items():
        less: Usage = {}
        for workload, claim in sorted(running, key=lambda each: (each[0].priority, -each[0].started)):
            if not tracker.borrowed_with(other, less):
                break
            usage = cache.slices.usage_of(claim.key)
            is_owed = other in owing or _came_meanwhile(cache, waking, workload, claim)
            if is_owed and tracker.all_borrowed(queue, [QueueUsage(other, usage)]):
                less = plus(less, usage, -1)
                yield workload, claim


def _came_meanwhile(cache: Cache, waking: Waking, workload: AdmittedWorkload, claim: ResourceClaim) -> bool:
    """Returns whether a younger slice has started, or resumed, since the waking one was suspended."""
    activity, suspension = cache.slices.state(claim.key).activity, waking.state.suspension
    running_since = max(workload.started, activity.running_since if activity else 0)
    return bool(
        suspension and workload.started > waking.workload.started and running_since >= suspension.since
    )


def _queues_of(cache: Cache, clearing: Clearing) -> dict[str, str]:
    """Returns the queue that is charged for each of the victims' claims that runs, by the claim's key."""
    return {
        claim.key: own.charged.queue
        for victim in clearing.victims
        for claim in victim.claims
        if (own := cache.workloads.of_claim(claim)) and claim.key not in cache.slices.suspended
    }
