"""Chooses who gives way to a slice that wakes: the least harmful first, and the fewest that do."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from itertools import groupby
from typing import Self

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.actions.candidates import is_too_slow
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.reservations import REFUSAL_SECONDS
from gpuslice.scheduling.quota.policies import IdleRule
from gpuslice.scheduling.suspension.idle import idle_since, takes_turns, watch_idle
from gpuslice.scheduling.workload import AdmittedWorkload

Lack = Counter[Hashable]
"""Amounts of room or of quota, by whatever they are amounts of."""

_FIRST_REPORT_SECONDS = 10


class Loss(IntEnum):
    """Lists the ways of making room. A later one is used only if the earlier ones cannot make enough."""

    IDLE_PEER = auto()
    SUSPENDED_BORROWER = auto()
    EVICTED_BORROWER = auto()
    BUSY_PEER = auto()
    GUARDED_BORROWER = auto()
    """A disruption budget delays its eviction."""
    EVICTED_PEER = auto()


_PEERS = (Loss.IDLE_PEER, Loss.BUSY_PEER)


@dataclass(frozen=True, slots=True, eq=False)
class WakeVictim:
    """Describes a claim to suspend for a `cause` or, with none, a workload to evict."""

    workload: AdmittedWorkload
    claims: tuple[ResourceClaim, ...]
    cause: Cause | None
    loss: Loss
    order: tuple[float, ...]
    """Among those of equal loss, the least goes first."""
    ready_at: float = 0


@dataclass(frozen=True, slots=True)
class Clearing:
    """Says how a wake gets its room or its quota: at once, or when some have left and the victims too."""

    is_free: bool = False
    victims: Sequence[WakeVictim] = ()
    ready_at: float = 0
    """When all the victims may go."""
    is_in_turn: bool = False
    """Whether only peers give way."""

    @classmethod
    def of(cls, victims: Sequence[WakeVictim]) -> Self:
        is_in_turn = bool(victims) and all(each.loss in _PEERS for each in victims)
        return cls(False, victims, max((each.ready_at for each in victims), default=0), is_in_turn)

    @classmethod
    def together(cls, one: Self, other: Self) -> Self:
        return cls(
            one.is_free and other.is_free,
            [*one.victims, *other.victims],
            max(one.ready_at, other.ready_at),
            one.is_in_turn or other.is_in_turn,
        )


def is_ending(cache: Cache, workload: AdmittedWorkload, now: float) -> bool:
    """Returns whether a workload is terminating. With too long a grace period, it counts as running."""
    return workload.gone_by is not None and not is_too_slow(cache, workload, now)


@dataclass(frozen=True, slots=True)
class VictimFinder:
    """Says how each running claim could give way to the wake of a `waker` that has waited `since` then."""

    cache: Cache
    waker: AdmittedWorkload
    since: float
    now: float
    without_host_memory: frozenset[str] = frozenset()

    def is_leaving(self, workload: AdmittedWorkload, claim: ResourceClaim) -> bool:
        """Returns whether the claim is expected to give up its room with no more being done."""
        if workload.gone_by is not None and is_ending(self.cache, workload, self.now):
            return workload.gone_by > self.now
        state = self.cache.slices.state(claim.key)
        is_asked = state.suspending is not None or claim.key in self.cache.slices.asked
        return is_asked and state.can_suspend(self.now)

    def can_suspend(self, claim: ResourceClaim) -> bool:
        slices = self.cache.slices
        return (
            slices.state(claim.key).can_suspend(self.now)
            and claim.key not in self.without_host_memory
            and slices.has_host_memory_for([claim])
        )

    def in_turn(self, workload: AdmittedWorkload, claim: ResourceClaim, rule: IdleRule) -> WakeVictim | None:
        """Returns a peer, which goes once it is idle or has had its turn, and so always gets to run."""
        activity = self.cache.slices.state(claim.key).activity
        if activity is None or not self.can_suspend(claim):
            return None
        if (since := idle_since(activity)) is not None:
            ready_at = activity.running_since + min(watch_idle(rule), rule.turn)
            return WakeVictim(workload, (claim,), Cause.TURN, Loss.IDLE_PEER, (since,), ready_at)
        began = self.now if activity.suspended else activity.running_since
        return WakeVictim(workload, (claim,), Cause.TURN, Loss.BUSY_PEER, (began,), began + rule.turn)

    def at_once(
        self, workload: AdmittedWorkload, claim: ResourceClaim, cause: Cause, *, sparing: ResourceClaim
    ) -> WakeVictim | None:
        """Returns a borrower: suspended if it can be, or else evicted unless `sparing` would go too.

        One that is terminating may be saving its work, and only has its grace period cut.
        """
        cache, activity = self.cache, self.cache.slices.state(claim.key).activity
        if workload.gone_by is None and self.can_suspend(claim):
            order = idle_since(activity) or self.now, workload.priority, -workload.started
            return WakeVictim(workload, (claim,), cause, Loss.SUSPENDED_BORROWER, order)
        whole, rule = cache.workloads.whole(workload), cache.usage.tree.idle.get(workload.charged.queue)
        if any(each.key == sparing.key for each in whole.running.claims):
            return None
        loss, ready_at = Loss.EVICTED_BORROWER, 0.0
        if activity is None and any(pod.status.phase == "Running" for pod in workload.pods):
            ready_at = self.since + _FIRST_REPORT_SECONDS  # Its node may be about to say that it can be.
        if refused_at := cache.reservations.refused(self.now).get(whole.key):
            ready_at = refused_at + REFUSAL_SECONDS
        if refused_at or cache.budgets.refusing(whole.pods):
            loss = Loss.GUARDED_BORROWER
        if activity and rule and takes_turns(rule):
            loss = Loss.EVICTED_PEER
        order = len(whole.pods), workload.priority, -workload.started
        return WakeVictim(whole, whole.running.claims, None, loss, order, ready_at)

    def fewest(
        self,
        lack: Lack,
        candidates: Callable[["VictimFinder"], Iterable[WakeVictim | None]],
        frees: Callable[[ResourceClaim], Lack],
    ) -> list[WakeVictim] | None:
        """Returns victims that make up for the lack, none of which could be spared, or None if all cannot."""
        gains, counted = dict[WakeVictim, Lack](), set[str]()
        found = sorted(
            self._allowed(filter(None, candidates(self))), key=lambda each: (each.loss, each.order)
        )
        for each in found:  # A claim that can be suspended is no reason to evict its workload.
            own = [claim for claim in each.claims if claim.key not in counted]
            counted.update(claim.key for claim in own)
            if gain := sum(map(frees, own), Lack()) & lack:
                gains[each] = gain
        if (victims := _cover(lack, gains)) is None:
            return None
        suspended = [each.claims[0] for each in victims if each.cause]
        for count in range(2, len(suspended) + 1):
            if not self.cache.slices.has_host_memory_for(suspended[:count]):
                without = self.without_host_memory | {suspended[count - 1].key}
                return replace(self, without_host_memory=without).fewest(lack, candidates, frees)
        evicted = {claim.key for each in victims if not each.cause for claim in each.claims}
        return [each for each in victims if not each.cause or each.claims[0].key not in evicted]

    def _allowed(self, victims: Iterable[WakeVictim]) -> Iterable[WakeVictim]:
        """Evicts no one for a terminating pod. Since it may have work to save, it waits for no turn."""
        if self.waker.gone_by is None:
            return victims
        is_urgent = is_ending(self.cache, self.waker, self.now)
        return (replace(each, ready_at=0) if is_urgent else each for each in victims if each.cause)


def _cover(lack: Lack, gains: dict[WakeVictim, Lack]) -> list[WakeVictim] | None:
    """Takes from each kind of loss, the worst first, only what all the lesser kinds could not give."""
    if lack - (lesser := sum(gains.values(), Lack())):
        return None
    chosen, left = list[WakeVictim](), lack
    for loss, group in reversed([(k, list(g)) for k, g in groupby(gains, key=lambda each: each.loss)]):
        lesser -= sum(map(gains.__getitem__, group), Lack())
        while needed := left - lesser:
            useful = [each for each in group if each not in chosen and gains[each] & needed]
            if loss not in _PEERS:  # Peers keep their order, whatever their size.
                useful.sort(key=lambda each: _cost_of(each, gains[each], needed))
            chosen.append(useful[0])
            left = left - gains[useful[0]]
    for each in list(chosen):
        if not lack - sum((gains[other] for other in chosen if other is not each), Lack()):
            chosen.remove(each)
    return chosen


def _cost_of(victim: WakeVictim, gain: Lack, needed: Lack) -> float:
    """Returns the pods that are disturbed for each part of the need that is met."""
    met = sum(min(gain[key], amount) / amount for key, amount in needed.items())
    return (1 if victim.cause else len(victim.workload.pods)) / met
