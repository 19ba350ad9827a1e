"""Describes each queue's place in the order and its budget, in terms that name no other queue."""

from collections.abc import Collection

from gpuslice.api.queue import BudgetStatus, Standing, TurnReason
from gpuslice.api.times import format_instant
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.past import period_of
from gpuslice.scheduling.quota.tree import Quota
from gpuslice.scheduling.quota.usage import UsageTracker

MAX_TURN = 20
"""Later turns are not numbered, or else one queue's start would change the status of all that wait."""


class Standings:
    """Works the order out once, given the queues whose own workloads wait."""

    def __init__(self, usage: UsageTracker, waiting: Collection[str]) -> None:
        self._usage, own = usage, usage.tree.own
        self._turns: dict[str, tuple[int | None, TurnReason]] = {}
        held_back = {name: self._held_back(own[name]) for name in waiting if name in own}
        in_line = sorted((name for name, why in held_back.items() if not why), key=usage.fair_share_rank)
        for turn, name in enumerate(in_line, 1):  # A parent has the turn of the first queue below it.
            for quota in own[name].lineage():
                self._turns.setdefault(
                    quota.name, (turn if turn <= MAX_TURN else None, self._why(name, turn))
                )
        for name, why in held_back.items():
            for quota in own[name].lineage() if why else ():
                self._turns.setdefault(quota.name, (None, why or TurnReason.AT_LIMIT))

    def of(self, quota: Quota) -> Standing:
        turn, reason = self._turns.get(quota.name, (None, TurnReason.NOTHING_WAITS))
        borrowed = quota.borrowed(self._usage.used.get(quota, {}))
        return Standing(
            past_borrowed=round(quota.past / UNIT, 2),
            score=round((borrowed + quota.past) / UNIT / quota.weight, 2),
            turn=turn,
            reason=reason,
        )

    def budget_of(self, quota: Quota) -> BudgetStatus | None:
        past = self._usage.past
        if (budget := quota.budget) is None or not past.through:
            return None
        return BudgetStatus(
            gpu_hours=budget.gpu_hours,
            period=budget.period,
            spent_gpu_hours=round(past.of(quota.name).spent(budget.period), 2),
            renews=format_instant(period_of(budget.period, past.through)[1]),
            exhausted=quota.spent_until is not None,
        )

    def _held_back(self, own: Quota) -> TurnReason | None:
        usage = self._usage
        for quota in own.lineage():
            if sum(usage.used.get(quota, {}).values()) >= quota.limits.get("", float("inf")):
                return TurnReason.AT_LIMIT
        for quota in own.lineage():
            if usage.is_below_guarantee(quota):
                break
            if quota.spent_until is not None:
                return TurnReason.OVER_BUDGET
        return None

    def _why(self, name: str, turn: int) -> TurnReason:
        own = self._usage.tree.own[name]
        if any(map(self._usage.is_below_guarantee, own.lineage())):
            return TurnReason.BELOW_GUARANTEE
        if own.is_passed_over and not self._usage.borrows(name):
            return TurnReason.PASSED_OVER
        return TurnReason.LEAST_USE if turn == 1 else TurnReason.BEHIND
