"""Keeps the room that outlasts a cycle: what others were evicted from, and what a lost gang member had."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from gpuslice.api.roles import Role
from gpuslice.scheduling.cache.workloads import AdmittedWorkloads
from gpuslice.scheduling.decision import Reservation, ReservationKind, plans_of
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import Workload, yields_to

REFUSAL_SECONDS = 10.0
"""How long an eviction that was refused is not asked for again."""


class BlockedEviction(NamedTuple):
    since: float
    message: str


class Reservations:
    """Holds reservations by owner, which is a workload's key or a gang, and the evictions that failed."""

    def __init__(self, workloads: AdmittedWorkloads, usage: UsageTracker) -> None:
        self.blocked: dict[str, BlockedEviction] = {}
        """The pending workloads whose victims could not be evicted."""
        self._workloads, self._usage = workloads, usage
        self._by_owner: dict[Hashable, Sequence[Reservation]] = {}
        self._refused: dict[str, float] = {}

    def __contains__(self, owner: Hashable) -> bool:
        return owner in self._by_owner

    def of(self, owner: Hashable) -> Sequence[Reservation]:
        return self._by_owner.get(owner, ())

    def nominated(self) -> list[str]:
        """Returns the keys of the workloads for which others were evicted."""
        return [owner for owner in self._by_owner if isinstance(owner, str)]

    def replace(self, owner: Hashable, reservations: Sequence[Reservation] = ()) -> bool:
        """Makes these all that the owner has, and returns whether any room was released."""
        old = self._by_owner.pop(owner, None)
        if reservations:
            self._by_owner[owner] = reservations
        return old is not None and (not old or any(each not in reservations for each in old))

    def nominate(self, key: str, reservation: Reservation | None) -> None:
        """Sets a workload's room. With None, an earlier leader nominated it, and it finds that room again.

        Any room that it had before is much the same. To release that would make two owners wake each other.
        """
        self._by_owner[key] = [reservation] if reservation else []

    def eviction_failed(self, key: str, unevictable: Collection[str], message: str, now: float) -> None:
        """Records that these admitted workloads could not be evicted, so that others are tried for a time."""
        self._refused = self.refused(now) | dict.fromkeys(unevictable, now)
        if key in self:
            self.blocked[key] = BlockedEviction(self.blocked.get(key, (now,))[0], message)

    def refused(self, now: float) -> dict[str, float]:
        """Returns the admitted workloads whose eviction has just been refused, and when it was."""
        return {key: at for key, at in self._refused.items() if at + REFUSAL_SECONDS > now}

    def contested_by(self, workload: Workload) -> list[Reservation]:
        """Returns the nominations in its queue that yield to it, and other queues' that have yet to evict."""
        return [
            each
            for own in self._by_owner.values()
            for each in own[:1]
            if each.kind is ReservationKind.NOMINATED
            and (other := each.workload)
            and (yields_to(other, workload) if other.queue == workload.queue else each.evict_at < math.inf)
        ]

    def is_being_vacated(self, reservation: Reservation) -> bool:
        """Returns whether a claim of the lost member still holds the room."""
        claims = ((claim, self._workloads.claim(claim.key)) for claim in reservation.replaces)
        return any(now and now.status.allocation == then.status.allocation for then, now in claims)

    def except_own(self, workload: Workload, *owners: Hashable) -> AbstractContextManager[list[Plan]]:
        """Is like `except_for`, with the workload and its gang among the owners.

        But no worker gets a lost head's room, and no elastic member that of any lost member.
        """
        closed = [
            each
            for each in self.of(workload.gang)
            if workload.elastic or (each.role <= Role.HEAD and not workload.is_returning_head)
        ]
        return self.except_for(workload.key, workload.gang, *owners, but=closed)

    @contextmanager
    def except_for(self, *owners: Hashable, but: Sequence[Reservation] = ()) -> Iterator[list[Plan]]:
        """Yields the plans of all other owners, which meanwhile count against their queues."""
        others = [each for owner, own in self._by_owner.items() if owner not in owners for each in own]
        others += but
        counted = [each.charged for each in others if each.charged and not self.is_being_vacated(each)]
        for charged in counted:
            self._usage.reserve(charged)
        try:
            yield plans_of(others)
        finally:
            for charged in counted:
                self._usage.reserve(charged, -1)
