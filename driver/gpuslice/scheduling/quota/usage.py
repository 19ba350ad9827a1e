"""Tracks what each queue uses, and so who is over a limit, who goes first, and who must give back.

Reclaim converges because of one rule. Room passes only from a queue that is above its guarantee, as are its
parents up to where the two lineages meet, to one that stays within its own, or within that of its whole side.
Fair sharing converges because of another. Where the lineages meet, the side that gains ends up borrowing no
more for its weight than the side that loses, so each eviction lowers the greater of the two shares.

Idle GPUs go by a score, which is what a queue borrows now plus its past average, for its weight. An eviction
must be fair by that too. So the past can only prevent one, and none undoes what the score has just decided.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from gpuslice.api.errors import BadInput
from gpuslice.api.queue import is_model
from gpuslice.api.times import format_instant
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.past import Past
from gpuslice.scheduling.quota.tree import UNQUEUED, QueueTree, Quota, in_gpus
from gpuslice.scheduling.workload import QueueUsage, Usage

_Share = tuple[bool, Fraction, Fraction, str]
_NOTABLE = UNIT // 100


@dataclass(frozen=True, slots=True)
class Excess:
    """Describes one limit that a workload would break. A spent budget makes a limit of the guarantee."""

    quota: Quota
    model: str
    used: int
    asked: int
    limit: int
    renewed: float | None = None
    """If the cause is a budget, when that is renewed."""

    def __str__(self) -> str:
        if self.renewed is not None and (budget := self.quota.budget):
            return (
                f"GPUQueue {self.quota.name} has spent its budget of {budget.gpu_hours:.10g} GPU hours "
                f"for this {budget.period}, so until {format_instant(self.renewed)} it starts work only "
                f"within its guarantee of {in_gpus(self.quota.guarantee):g} GPUs. "
                f"It uses {in_gpus(self.used):g}, and this needs {in_gpus(self.asked):g}"
            )
        return (
            f"GPUQueue {self.quota.name} uses {in_gpus(self.used):g} of its limit of "
            f"{in_gpus(self.limit):g} {self.model + ' ' if self.model else ''}GPUs, "
            f"and this needs {in_gpus(self.asked):g}"
        )


class UsageTracker:
    """Knows each namespace's queues, and sums what workloads are charged for each queue and all above it."""

    def __init__(self) -> None:
        self._labels: dict[str, Mapping[str, str]] = {}
        self._allowed: dict[str, tuple[str, ...] | None] = {}  # None while there are no GPUQueues.
        self._unchecked: dict[str, None] = {}
        self._totals: dict[tuple[str, bool, bool], Usage] = {}
        self._protected_suspended: dict[str, Usage] = {}
        self.past = Past()
        self.set_tree(QueueTree())

    def set_tree(self, tree: QueueTree) -> None:
        """Replaces the quotas, at a cost that grows with the number of queues and not of workloads.

        `check_namespace` must follow, until it has nothing more to check.
        """
        self.tree = tree
        self.past.apply_to(tree)
        self._unchecked = dict.fromkeys(self._allowed)
        self.used: defaultdict[Quota, Usage] = defaultdict(dict)
        self._staying: defaultdict[Quota, Usage] = defaultdict(dict)
        self._protected: defaultdict[Quota, Usage] = defaultdict(dict)
        self._reserved: dict[Quota, Usage] = {}
        self._shares: dict[Quota, _Share] = {}
        self._borrowing: set[str] = set()
        for (queue, preemptible, terminating), usage in self._totals.items():
            self._add_to_lineage(QueueUsage(queue, usage, preemptible, terminating), 1)
        for queue, usage in self._protected_suspended.items():
            self._add_to_lineage(QueueUsage(queue, usage, False), 1, is_used=False)

    def set_past(self, past: Past) -> bool:
        """Returns whether the past has changed by enough for pending workloads to be tried again."""

        def marks() -> list[tuple[int, bool, float | None]]:
            quotas = (*self.tree.own.values(), *self.tree.whole.values()) if self.tree.specs else ()
            return [(each.past // _NOTABLE, each.is_passed_over, each.spent_until) for each in quotas]

        before, self.past = marks(), past
        past.apply_to(self.tree)
        self._shares.clear()
        return marks() != before

    def set_namespace(self, name: str, labels: Mapping[str, str] | None) -> None:
        """Notes a namespace's labels or, with None, that it has gone."""
        if labels is None:
            for table in (self._labels, self._allowed, self._unchecked):
                table.pop(name, None)
        elif labels != self._labels.get(name):
            self._labels[name] = labels
            if name in self._allowed:
                self._unchecked[name] = None

    def follows(self, namespace: str) -> bool:
        """Returns whether `check_namespace` would tell of a change to this namespace's queues."""
        return namespace in self._allowed

    def check_namespace(self) -> list[str] | None:
        """Checks one namespace after a change, and lists it if its queues differ. None if all are checked."""
        if not self._unchecked:
            return None
        name, _ = self._unchecked.popitem()
        before = self._allowed.pop(name)
        return [] if self._queues_for(name) == before else [name]

    def queue_of(self, namespace: str, requested: str) -> str:
        """Returns a pod's queue. Raises `BadInput` if its namespace may not use the one that it requests."""
        allowed = self._queues_for(namespace)
        return UNQUEUED if allowed is None else self.tree.choose(namespace, allowed, requested)

    def queue_or_default(self, namespace: str, requested: str) -> str:
        """Returns the queue of a workload that has started, whose labels or queue may since have changed."""
        try:
            return self.queue_of(namespace, requested)
        except BadInput:
            return self.queue_of(namespace, "")

    def add(self, charged: QueueUsage, times: int = 1) -> None:
        """Counts a workload or, with `times` of -1, stops counting it. Its queue need not exist.

        Protected work keeps its part of the guarantee while it is suspended, since nobody can take its room.
        """
        if charged.usage:
            key = charged.queue, charged.preemptible, charged.terminating
            if any((total := plus(self._totals.pop(key, {}), charged.usage, times)).values()):
                self._totals[key] = total
            self._add_to_lineage(charged, times)
        if charged.suspended and not (charged.preemptible or charged.terminating):
            total = plus(self._protected_suspended.pop(charged.queue, {}), charged.suspended, times)
            if any(total.values()):
                self._protected_suspended[charged.queue] = total
            self._add_to_lineage(QueueUsage(charged.queue, charged.suspended, False), times, is_used=False)

    def reserve(self, charged: QueueUsage, times: int = 1) -> None:
        """Counts, like `add`, a workload that has yet to start. No other is evicted for what that borrows."""
        self.add(charged, times)
        for quota in own.lineage() if (own := self.tree.own.get(charged.queue)) else ():
            if any((total := plus(self._reserved.pop(quota, {}), charged.usage, times)).values()):
                self._reserved[quota] = total

    def excesses(self, queue: str, usage: Usage) -> Iterator[Excess]:
        """Yields the limits that this usage would break. A limit that it adds nothing to does not count."""
        for quota in self.tree.own[queue].lineage():
            for model, limit in quota.limits.items():
                used = of_model(self.used[quota], model)
                if (asked := of_model(usage, model)) and used + asked > limit:
                    yield Excess(quota, model, used, asked, limit)
        yield from self._beyond_budgets(queue, usage)

    def covers(self, queue: str, usage: Usage, *, without: Usage | None = None) -> bool:
        """Returns whether the guarantee holds this usage beside all the queue's other, but for `without`."""
        own = self.tree.own[queue]
        return _covers(own, plus(self._staying[own], without, -1) if without else self._staying[own], usage)

    def covers_protected(self, queue: str, usage: Usage, leaving: Usage | None = None) -> bool:
        """Returns whether the guarantee holds this usage beside the protected work that is not `leaving`."""
        own = self.tree.own[queue]
        return not self.tree.specs or _covers(own, plus(self._protected[own], leaving or {}, -1), usage)

    def may_reclaim(self, queue: str, usage: Usage) -> bool:
        """Returns whether the queue's own guarantee covers this usage, or that of a queue above it."""
        return any(_covers(each, self._staying[each], usage) for each in self.tree.own[queue].lineage())

    def could_ever_have(self, queue: str, usage: Usage, supply: Usage) -> bool:
        """Returns whether the limits on each model leave the queue this many GPUs of the `supply`."""
        limits = [each for quota in self.tree.own[queue].lineage() for each in quota.limits.items()]
        most = (
            min([amount, *(limit for model, limit in limits if is_model(model, product))])
            for product, amount in supply.items()
        )
        return not limits or sum(most) >= sum(usage.values())

    def borrows(self, queue: str) -> bool:
        return queue in self._borrowing

    def borrowed_with(self, queue: str, more: Usage) -> int:
        """Returns how much the queue's own running work would borrow with this on top."""
        own = self.tree.own[queue]
        return own.borrowed(plus(self._running(own), more))

    def excess_beside(self, queue: str, usage: Usage, others: Collection[QueueUsage]) -> Excess | None:
        """Returns a limit that this usage would break if these others were charged too."""
        for quota in self.tree.own[queue].lineage():
            under = [each for each in others if quota in self.tree.own[each.queue].lineage()]
            for model, limit in quota.limits.items():
                used = of_model(self.used[quota], model)
                more = sum(of_model(each.usage, model) for each in under)
                if (asked := of_model(usage, model)) and used + more + asked > limit:
                    return Excess(quota, model, used, asked, limit)
        return None

    def is_below_guarantee(self, quota: Quota) -> bool:
        return not self._share(quota)[0]

    def is_over_budget(self, queue: str, other: str) -> bool:
        """Returns whether `other` borrows beyond a spent budget, and so gives way to `queue` at any share."""
        theirs = self._apart(queue, other)[1]
        return any(each.spent_until is not None for each in theirs) and all(
            each.borrowed(self._running(each)) for each in theirs
        )

    def has_had_less(self, queue: str, other: str) -> bool:
        """Returns whether the queue's past lets it use room that `other` has reserved in order to borrow it.

        Or else a large workload would keep GPUs idle, only to lose them to the queue whose turn it is.
        """
        if queue == other:
            return False
        ours, theirs = (each[-1] for each in self._apart(queue, other))
        return not theirs.is_passed_over and ours.past * theirs.weight < theirs.past * ours.weight

    def next_queue(self, queues: Collection[str]) -> str:
        """Returns the queue that is furthest below its fair share. A deleted queue comes first."""
        if len(queues) == 1:
            return next(iter(queues))
        deleted = next((queue for queue in queues if queue not in self.tree.own), None)
        return min(queues, key=self.fair_share_rank) if deleted is None else deleted

    def fair_share_rank(self, queue: str) -> list[_Share]:
        """Returns a sort key that is least for the queue which goes first, and gives back last.

        From the top of the tree down, queues below their guarantee come first, and then those with the
        least score.
        """
        return [self._share(quota) for quota in self.tree.own[queue].lineage()][::-1]

    def borrowing_queues(self, queue: str, usage: Usage, *, without: Usage | None = None) -> list[str]:
        """Returns the queues from which a workload may reclaim, leaving `without` out of its queue's use."""
        covering = {
            each
            for each in (self.tree.own[queue].lineage() if usage and self._borrowing else ())
            if _covers(each, plus(self._staying[each], without or {}, -1), usage)
        }
        found = []
        for other in sorted(self._borrowing - {queue}) if covering else ():
            ours, theirs = self._apart(queue, other)
            if covering & {ours[0], ours[-1]} and all(each.borrowed(self._running(each)) for each in theirs):
                found.append(other)
        return found

    def borrowing_more(self, queue: str, usage: Usage) -> list[str]:
        """Returns the queues that borrow more for their weight than this one would, or beyond a budget."""
        found, shares = [], dict[Quota, Fraction]()
        for other in sorted(self._borrowing - {queue}):
            ours, theirs = self._apart(queue, other)
            if ours[-1] not in shares:
                shares[ours[-1]] = _weighted(ours[-1], plus(self._staying[ours[-1]], usage))
            if _weighted(theirs[-1], self._staying[theirs[-1]]) > shares[ours[-1]] or (
                any(each.spent_until for each in theirs) and self.is_over_budget(queue, other)
            ):
                found.append(other)
        return found

    def is_fairer(self, queue: str, usage: Usage, victims: Iterable[QueueUsage]) -> bool:
        """Returns whether this queue would then borrow no more for its weight than any victim's would.

        That must hold with the past and without it.
        """
        left: dict[tuple[Quota, Quota], Usage] = {}
        for victim in (each for each in victims if not self.is_over_budget(queue, each.queue)):
            ours, theirs = (each[-1] for each in self._apart(queue, victim.queue))
            left[ours, theirs] = plus(left.get((ours, theirs), self._running(theirs)), victim.usage, -1)
        for (ours, theirs), rest in left.items():
            now, then = (_weighted(ours, plus(self._staying[ours], more)) for more in ({}, usage))
            left_to_them = _weighted(theirs, rest)
            # By the score it counts half of what it asks for, so that a trace of a past decides nothing.
            if then > left_to_them or (now + then) / 2 + _past(ours) > left_to_them + _past(theirs):
                return False
        return True

    def is_within_limits(self, queue: str, usage: Usage, gone: Collection[QueueUsage]) -> bool:
        """Returns whether this usage would break no limit once these workloads have gone."""
        for excess in self.excesses(queue, usage):
            under = (each for each in gone if excess.quota in self.tree.own[each.queue].lineage())
            if (
                excess.used + excess.asked - sum(of_model(e.usage, excess.model) for e in under)
                > excess.limit
            ):
                return False
        return True

    def all_borrowed(self, queue: str, victims: Iterable[QueueUsage]) -> bool:
        """Returns whether each victim in turn gives back something that is borrowed, as `queue` sees it."""
        left: dict[Quota, Usage] = {}
        for victim in victims:
            for quota in self._apart(queue, victim.queue)[1]:
                before = left.get(quota, self._running(quota))
                left[quota] = plus(before, victim.usage, -1)
                if victim.queue != queue and quota.borrowed(left[quota]) == quota.borrowed(before):
                    return False
        return True

    def _beyond_budgets(self, queue: str, usage: Usage) -> Iterator[Excess]:
        """No budget holds back what a guarantee below it covers."""
        lineage = list(self.tree.own[queue].lineage())
        for index, quota in enumerate(lineage):
            if quota.spent_until is None or any(_covers(e, self._staying[e], usage) for e in lineage[:index]):
                continue
            if (beyond := quota.borrowed(plus(self.used[quota], usage))) > quota.borrowed(self.used[quota]):
                used, asked = sum(self.used[quota].values()), sum(usage.values())
                limit = 0 if quota.borrowed(usage) else used + asked - beyond
                yield Excess(quota, "", used, asked, limit, quota.spent_until)

    def _queues_for(self, namespace: str) -> tuple[str, ...] | None:
        if namespace not in self._allowed:
            labels = self._labels.get(namespace, {})
            self._allowed[namespace] = self.tree.queues_for(namespace, labels) if self.tree.specs else None
        return self._allowed[namespace]

    def _add_to_lineage(self, charged: QueueUsage, times: int, *, is_used: bool = True) -> None:
        if (own := self.tree.own.get(charged.queue)) is None:
            return
        for quota in own.lineage():
            if is_used:
                self.used[quota] = plus(self.used[quota], charged.usage, times)
            if not charged.terminating:
                self._staying[quota] = plus(self._staying[quota], charged.usage, times)
                self._shares.pop(quota, None)
        (self._borrowing.add if own.borrowed(self._staying[own]) else self._borrowing.discard)(charged.queue)
        if not (charged.preemptible or charged.terminating):
            self._protected[own] = plus(self._protected[own], charged.usage, times)

    def _running(self, quota: Quota) -> Usage:
        reserved = self._reserved.get(quota)
        return plus(self._staying[quota], reserved, -1) if reserved else self._staying[quota]

    def _share(self, quota: Quota) -> _Share:
        if quota not in self._shares:
            borrowed = quota.borrowed(usage := self._staying[quota])
            covered = sum(usage.values()) - borrowed
            score = Fraction(borrowed + quota.past, quota.weight)
            if quota.is_passed_over and not borrowed:
                score = -1 / (1 + score)  # Before all others, and in the same order among its like.
            if covered < quota.guarantee and not borrowed:
                self._shares[quota] = False, Fraction(covered, quota.guarantee), score, quota.name
            else:
                self._shares[quota] = True, score, score, quota.name
        return self._shares[quota]

    def _apart(self, one: str, other: str) -> tuple[list[Quota], list[Quota]]:
        """Returns each queue's lineage, up to where the two meet."""
        ours, theirs = (list(self.tree.own[queue].lineage()) for queue in (one, other))
        return [each for each in ours if each not in theirs], [each for each in theirs if each not in ours]


def of_model(usage: Usage, model: str) -> int:
    return sum(amount for product, amount in usage.items() if is_model(model, product))


def plus(usage: Usage, more: Usage, times: int = 1) -> dict[str, int]:
    total = dict(usage)
    for product, amount in more.items():
        total[product] = total.get(product, 0) + amount * times
    return total


def _weighted(quota: Quota, usage: Usage) -> Fraction:
    return Fraction(quota.borrowed(usage), quota.weight)


def _past(quota: Quota) -> Fraction:
    return Fraction(quota.past, quota.weight)


def _covers(quota: Quota, usage: Usage, more: Usage) -> bool:
    return quota.borrowed(plus(usage, more)) == quota.borrowed(usage)
