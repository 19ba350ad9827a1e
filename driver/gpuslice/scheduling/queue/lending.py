"""Decides which workloads may use a reservation until it is due, and remembers who has overstayed one."""

import heapq
import math
from collections.abc import Mapping

from gpuslice.scheduling.decision import Reservation
from gpuslice.scheduling.prediction.run_times import RunTimes
from gpuslice.scheduling.queue.pending import Batches, QueueEntry
from gpuslice.scheduling.queue.turns import allowance, is_evictable
from gpuslice.scheduling.workload import Workload, yields_to

ANYONE = "*"
"""Stands among the namespaces' margins for the one that applies to all work that could not be evicted."""

_PENALTY = 8
_NO_MARGINS: Mapping[str, float] = {}
_MAY_NEVER_START_SECONDS = 7 * 86_400


class OverrunPenalties:
    """Makes a tenant that overran in a workload's reservation need a wider margin to use it again.

    The tenant is not barred outright, since that workload may be waiting for pods that never end, on nodes
    that would then lie idle.
    """

    def __init__(self, batches: Batches, run_times: RunTimes) -> None:
        self.margins: dict[str, dict[str, float]] = {}
        """By pending workload and namespace, the factor by which a backfilled workload must be shorter.

        A namespace of another queue is listed as soon as it is backfilled.
        """
        self._batches, self._run_times = batches, run_times
        self._due: list[tuple[float, str, str, float]] = []  # A heap of: when, backfilled, owner, margin.
        self._compact_at = 0

    def backfilled(self, workload: Workload, reservation: Reservation) -> None:
        if len(self._due) > self._compact_at:
            self._due = sorted(
                e for e in self._due if e[2] in self._batches.entries and self._run_times.get(e[1])
            )
            self._compact_at = 2 * len(self._due) + 64
        owner = owner_of(reservation)
        if workload.queue != owner.queue:
            self.margins.setdefault(owner.key, {}).setdefault(workload.features.namespace, 1)
        margin = self.margin(workload, owner)
        heapq.heappush(self._due, (reservation.expected_start, workload.key, owner.key, margin))

    def penalise_overruns(self, now: float) -> None:
        while self._due and self._due[0][0] < now:
            _, key, owner, margin = heapq.heappop(self._due)
            if (run := self._run_times.get(key)) and owner in self._batches.entries:
                margins = self.margins.setdefault(owner, {})
                for name in (run.workload.features.namespace, ANYONE):
                    margins[name] = max(margins.get(name, 1), _PENALTY * margin)

    def margin(self, workload: Workload, owner: Workload) -> float:
        margins, features = self.margins.get(owner.key, _NO_MARGINS), workload.features
        return margins.get(features.namespace if features.restartable else ANYONE, 1)


class Lending:
    """Says, for one cycle, whether a workload is sure enough to give reserved room back in time."""

    def __init__(self, now: float, penalties: OverrunPenalties, run_times: RunTimes) -> None:
        self._now, self._penalties, self._run_times = now, penalties, run_times
        self._may_preempt: dict[Reservation, bool] = {}
        self._is_firm: dict[Reservation, bool] = {}

    def allows(self, entry: QueueEntry, reservation: Reservation) -> bool:
        """Trusts a prediction only if the workload could be evicted, or the room might be idle for ever.

        An elastic member needs none, and may use just the room of a workload that can evict it at any time.
        """
        if (workload := entry.workload).elastic:
            owner = owner_of(reservation)
            return (
                owner.queue == workload.queue and yields_to(workload, owner) and self._preempts(reservation)
            )
        seconds, gap = entry.batch.estimate.mean, reservation.expected_start - self._now
        if seconds > gap:
            return False
        owner, deadline = owner_of(reservation), workload.features.deadline or math.inf
        if gap == math.inf:
            return True
        if not self._could_be_evicted(workload, reservation) and self._waits_for_jobs(reservation):
            return deadline <= min(gap, allowance(owner, self._now))  # The gap too is a prediction.
        return min(deadline, seconds * self._penalties.margin(workload, owner)) <= gap

    def _could_be_evicted(self, workload: Workload, reservation: Reservation) -> bool:
        return self._preempts(reservation) and is_evictable(workload, owner_of(reservation))

    def _preempts(self, reservation: Reservation) -> bool:
        if reservation not in self._may_preempt:  # It reads every member of a gang.
            self._may_preempt[reservation] = owner_of(reservation).may_preempt
        return self._may_preempt[reservation]

    def _waits_for_jobs(self, reservation: Reservation) -> bool:
        """Returns whether all that it waits for is batch work, which ends, unlike a notebook."""
        if reservation not in self._is_firm:
            owner, plan, run_times = owner_of(reservation), reservation.plan, self._run_times
            runs = (run_times.get(e.key) for e in plan.waits_for) if plan else run_times.in_queue(owner.queue)
            self._is_firm[reservation] = not may_never_start(owner, self._now) and all(
                run.workload.features.restartable for run in runs if run
            )
        return self._is_firm[reservation]


def may_never_start(workload: Workload, now: float) -> bool:
    """Returns whether it has waited so long that even a job which it waits for may be one that never ends."""
    return now - workload.created > _MAY_NEVER_START_SECONDS


def owner_of(reservation: Reservation) -> Workload:
    assert reservation.workload is not None
    return reservation.workload
