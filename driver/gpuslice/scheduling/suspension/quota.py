"""Works out what must leave a waking slice's queue before its limit lets the slice resume."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.quota.usage import Excess, of_model, plus
from gpuslice.scheduling.suspension.idle import takes_turns
from gpuslice.scheduling.suspension.room import Waking
from gpuslice.scheduling.suspension.victims import Clearing, Lack, Loss, VictimFinder, WakeVictim
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage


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
    usage, going = cache.slices.usage_of(waking.claim.key), _claims_of(cache, clearing, queue)
    if clearing.ready_at > now:
        for key in going:
            usage = plus(usage, cache.slices.usage_of(key), -1)
        usage, going = {product: amount for product, amount in usage.items() if amount > 0}, set()
    return QuotaHold(waking.since, QueueUsage(queue, usage), frozenset(going))


def make_quota(
    finder: VictimFinder, waking: Waking, room: Clearing, ahead: Sequence[QuotaHold]
) -> tuple[Clearing | None, str]:
    """Returns how the claim gets its quota once its `room` is cleared, if it can, and the limit reached."""
    cache, queue = finder.cache, waking.workload.charged.queue
    if not (excesses := _excesses(cache, waking, ahead)):
        return Clearing(is_free=True), ""
    if waking.role is Role.NO_RIGHT or waking.workload.gone_by is not None:
        return None, str(excesses[0])

    def frees(claim: ResourceClaim) -> Lack:
        usage = cache.slices.usage_of(claim.key)
        return Lack({number: of_model(usage, each.model) for number, each in enumerate(excesses)})

    going = _claims_of(cache, room, queue).union(*(each.going for each in ahead))
    lack = Lack({number: each.used + each.asked - each.limit for number, each in enumerate(excesses)})
    staying, is_left_any = list[tuple[AdmittedWorkload, ResourceClaim]](), False
    for workload in cache.workloads.by_queue.get(queue, ()):
        for claim in workload.running.claims:
            if claim.metadata.uid not in workload.charged.claims or claim.key in cache.slices.suspended:
                continue
            if claim.key in going or finder.is_leaving(workload, claim):
                lack, is_left_any = lack - frees(claim), is_left_any or claim.key not in going
            elif workload.gone_by is None and workload.charged.preemptible:
                staying.append((workload, claim))

    def candidates(finder: VictimFinder) -> Iterator[WakeVictim | None]:
        return (_as_victim(finder, waking, *each) for each in staying)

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
    activity, suspension = finder.cache.slices.state(claim.key).activity, waking.state.suspension
    running_since = max(workload.started, activity.running_since if activity else 0)
    if suspension and workload.started > waking.workload.started and running_since >= suspension.since:
        return finder.at_once(workload, claim, Cause.DISPLACED, sparing=waking.claim)
    return None


def _claims_of(cache: Cache, clearing: Clearing, queue: str) -> set[str]:
    """Returns the keys of the victims' claims that the queue is charged for."""
    return {
        claim.key
        for victim in clearing.victims
        for claim in victim.claims
        if (own := cache.workloads.of_claim(claim))
        and own.charged.queue == queue
        and claim.key not in cache.slices.suspended
    }
