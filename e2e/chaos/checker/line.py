"""Tells waiting in line from being stuck, and from being denied a guarantee.

The run asks for more than the cluster has, so a pod may wait long. That time is excused only while, by the
checker's own sums, no GPU, no memory or no quota is free for it; and only until too many later pods have
passed it. A suspended slice leaves its room and quota free until it wants to resume, but not to protected
work.

A workload is owed its guarantee while all of these hold: its pods exist and can be bound; its queue's
guarantee covers what the queue uses, and all that waits there at its priority or above; and it would fit if
the queues that are guaranteed nothing were emptied. It must be bound before it has been owed for the
deadline. Time of trouble does not count, and the count starts again whenever it ceases to be owed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import cache

from e2e.chaos.checker.claims import Claim, Claims, runs
from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.pods import Life
from e2e.chaos.checker.shares import Amount, Gpu, Quota, Share, total
from e2e.chaos.checker.troubles import Troubles


class Line:
    def __init__(
        self,
        findings: Findings,
        capacity: dict[Gpu, Amount],
        quotas: Mapping[str, Quota],
        claims: Claims,
        troubles: Troubles,
        deadline: float,
    ) -> None:
        self._findings, self._capacity, self._quotas = findings, capacity, quotas
        self._claims, self._troubles, self._deadline = claims, troubles, deadline
        self._counted_to = 0.0
        self._owed_for: dict[str, float] = {}
        self.longest_owed = 0.0

    def pass_time(self, lives: Iterable[Life], now: float) -> None:
        """The cluster has been as it is since the last call."""
        if now < self._counted_to + 0.5:
            return
        present = [life for life in lives if not (life.gone or life.ended)]
        moment = _Moment(self._capacity, self._quotas, self._claims, present)
        jobs, owed_for = defaultdict(list), {}
        for life in present:
            if not (life.started or life.over):
                jobs[life.gang or life.name].append(life)
        for name, members in jobs.items():
            since = max(self._counted_to, *(life.created for life in members))
            if not moment.fits(members):
                for life in members:
                    life.without_room += max(0, now - max(self._counted_to, life.created))
            if moment.is_owed(members):
                calm = 0 if self._troubles.between(since, now) else max(0, now - since)
                owed = owed_for[name] = self._owed_for.get(name, 0) + calm
                self.longest_owed = max(self.longest_owed, owed)
                if owed > self._deadline:
                    message = f"it was within its queue's guarantee for {owed:.0f} s, and was not bound"
                    self._findings.add(Kind.GUARANTEE_UNMET, name, message, now, (e.name for e in members))
        self._counted_to, self._owed_for = now, owed_for


class _Moment:
    """Answers questions about one state of the cluster, and does each sum once."""

    def __init__(
        self, capacity: dict[Gpu, Amount], quotas: Mapping[str, Quota], claims: Claims, present: list[Life]
    ) -> None:
        self._capacity, self._quotas, self._claims, self._present = capacity, quotas, claims, present
        self._borrowers = frozenset(namespace for namespace, quota in quotas.items() if not quota.guarantee)
        self._used = cache(lambda namespace: claims.used_by(namespace, self._keeps_quota)[0])
        self._held = cache(lambda gpu, without, keeps: total(claims.held_on(gpu, without, keeps).values()))
        self._demand, self._charges = cache(self._sum_demand), cache(self._find_charges)

    def is_owed(self, members: list[Life]) -> bool:
        first = members[0]
        if first.namespace in self._borrowers or len(members) < first.gang_size:
            return False
        return (
            any(life.has_claim and not life.bound for life in members)
            and self._demand(first.namespace, first.priority) <= self._quotas[first.namespace].guarantee
            and self.fits(members, without=self._borrowers)
        )

    def fits(self, members: list[Life], without: frozenset[str] = frozenset()) -> bool:
        """Members that claim a GPU ask for the same, each on a GPU of its own. No gang is heavy."""
        if any(life.lacks_volume for life in members):
            return False
        first, asked = members[0], self._claims.asked
        nodes = {gpu.node for gpu in self._capacity if first.node in ("", gpu.node)}
        if first.heavy and not first.node:
            nodes -= {
                e.node for e in self._present if e.heavy and not (e.has_claim and e.namespace in without)
            }
        lacking = [asked[each.claim] for each in members if each.claim in asked]
        if not lacking:
            return bool(nodes)
        keeps = _has_right if first.protected else _needs_room
        charges = [charge for gpu, charge in self._charges(lacking[0], without, keeps) if gpu.node in nodes]
        quota = self._quotas[first.namespace].limit - self._used(first.namespace)
        return len(charges) >= len(lacking) and sum(charges[: len(lacking)]) <= quota

    def _keeps_quota(self, claim: Claim) -> bool:
        return _needs_room(claim) or self._claims.is_protected(claim)

    def _sum_demand(self, namespace: str, priority: int) -> Fraction:
        """What the queue uses, and the most that its waiting claims of that priority or above could cost."""
        asked = self._claims.asked
        waiting = {
            life.claim
            for life in self._present
            if life.namespace == namespace and life.priority >= priority
            if life.claim in asked and not (life.over or life.lacks_volume)
        }
        dearest = (each[-1][1] for claim in waiting if (each := self._charges(asked[claim], None, runs)))
        return self._used(namespace) + sum(dearest)

    def _find_charges(
        self, asked: Amount, without: frozenset[str] | None, keeps: Callable[[Claim], bool]
    ) -> list[tuple[Gpu, Fraction]]:
        """What it would cost on each GPU that has room, cheapest first. With None, every GPU is empty."""
        found = []
        for gpu, capacity in self._capacity.items():
            wanted = Amount(asked.memory or capacity.memory, asked.compute or 1)
            held = Amount(0, 0) if without is None else self._held(gpu, without, keeps)
            if not total((wanted, held)).exceeds(capacity):
                found.append((gpu, Share(gpu, wanted, wanted).charge(capacity)))
        return sorted(found, key=lambda each: each[1])


def _needs_room(claim: Claim) -> bool:
    return runs(claim) or claim.rest.wanted


def _has_right(claim: Claim) -> bool:
    return _needs_room(claim) or claim.rest.keeps_right
