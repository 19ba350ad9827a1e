"""Sums up what each queue has had: a decayed average of what it borrowed, and its GPU hours for a budget.

It is fed in rounds, with the figures that the accounting records, so no event costs anything here. A queue
is known by its name, and is forgotten only once nothing of it counts, whether or not it still exists.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from gpuslice.api.queue import PastUse, Period
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.tree import QueueTree, Quota
from gpuslice.scheduling.workload import Usage

_PATIENCE = 1 / 7
"""The part of a half-life for which a queue is passed over, for each other queue of its weight."""
_NEGLIGIBLE = 1e-9  # GPUs
_ROUNDING = 0.005  # GPUs. The accounting's milliseconds must not make a queue at its guarantee a borrower.


class Past(msgspec.Struct, frozen=True):
    """Holds every queue's past, up to a time in seconds since 1970."""

    through: float = 0
    queues: Mapping[str, PastUse] = {}

    def of(self, queue: str) -> PastUse:
        return self.queues.get(queue, _NONE)

    def advanced(
        self,
        until: float,
        tree: QueueTree,
        held: Mapping[str, Usage],
        waiting: Collection[str],
        half_life: float,
    ) -> "Past":
        """Adds the time up to `until`, in which each queue's own workloads `held` so much on average."""
        if (seconds := until - self.through) <= 0:
            return self
        used = _summed(tree, held)
        borrowed = {quota: quota.borrowed(usage) / UNIT for quota, usage in used.items()}
        waited = _passed_over(tree, waiting, borrowed) if half_life else {}
        kept = 0.5 ** (seconds / half_life) if half_life else 0

        def decayed(before: float, quota: Quota | None) -> float:
            now = borrowed.get(quota, 0) if quota and half_life else 0
            return after if (after := kept * before + (1 - kept) * now) > _NEGLIGIBLE else 0

        def summed(before: float, gpus: float, start: float) -> float:
            return before + gpus * seconds if start <= self.through else gpus * (until - start)

        week, month = period_of("week", until)[0], period_of("month", until)[0]
        queues = {}
        for name in dict.fromkeys((*self.queues, *held, *waited, *(quota.name for quota in used))):
            old, own = self.of(name), tree.own.get(name)
            whole = tree.whole.get(name, own)
            gpus = sum((used.get(whole, {}) if whole else held.get(name, {})).values()) / UNIT
            new = PastUse(
                decayed(old.borrowed, whole),
                decayed(old.own_borrowed, own),
                summed(old.week, gpus, week),
                summed(old.month, gpus, month),
                old.passed_over + waited[name] * seconds / (_PATIENCE * half_life) if name in waited else 0,
            )
            if new != _NONE:
                queues[name] = new
        return Past(until, queues)

    def apply_to(self, tree: QueueTree) -> None:
        """Tells each quota its past."""
        for name, own in tree.own.items():
            whole, past = tree.whole.get(name, own), self.of(name)
            own.past, whole.past = round(past.own_borrowed * UNIT), round(past.borrowed * UNIT)
            own.is_passed_over = whole.is_passed_over = False
            budget, whole.spent_until = whole.budget, None
            if budget and self.through and past.spent(budget.period) >= budget.gpu_hours:
                whole.spent_until = period_of(budget.period, self.through)[1]
        for name, past in self.queues.items():
            if past.passed_over >= 1 and name in tree.own:
                for quota in tree.own[name].lineage():
                    quota.is_passed_over = True


_NONE = PastUse()


def period_of(period: Period, instant: float) -> tuple[float, float]:
    """Returns the start and the end of the week, from Monday, or of the month. Both go by UTC."""
    day = datetime.fromtimestamp(instant, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "week":
        start = day - timedelta(day.weekday())
        return start.timestamp(), (start + timedelta(7)).timestamp()
    start = day.replace(day=1)
    return start.timestamp(), (start + timedelta(31)).replace(day=1).timestamp()


def _summed(tree: QueueTree, held: Mapping[str, Usage]) -> Mapping[Quota, Usage]:
    used = defaultdict[Quota, Counter[str]](Counter)
    for name, usage in held.items():
        for quota in tree.own[name].lineage() if name in tree.own else ():
            used[quota].update(usage)
    return used


def _passed_over(
    tree: QueueTree, waiting: Collection[str], borrowed: Mapping[Quota, float]
) -> dict[str, float]:
    """Returns the queues that wait and borrow nothing, each with the rate at which its time counts.

    The rate is its weight over that of its rivals, so that taking turns by weight is not being passed over.
    """
    waits = [tree.own[name] for name in waiting if name in tree.own]
    rivals = {quota for own in waits for quota in own.lineage()}.union(
        q for q in borrowed if borrowed[q] >= _ROUNDING
    )
    weights = Counter[Quota | None]()
    for quota in rivals:
        weights[quota.parent] += quota.weight
    rates = {}
    for own in (each for each in waits if borrowed.get(each, 0) < _ROUNDING):
        share = 1.0
        for quota in own.lineage():
            share *= quota.weight / weights[quota.parent]
        rates[own.name] = share / (1 - share) if share < 0.5 else 1
    return rates
