"""Holds the pending workloads, and hands them out in order, to the controller or to the queue simulator.

A cycle is `begin_cycle`, and then `pop`, `attempt` and `record` until `pop` returns None. Workloads may be
added, removed, started and ended after any `record`. Times are seconds on one clock, which the caller reads.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from gpuslice.scheduling.config import SMALL_JOB_GPUS
from gpuslice.scheduling.decision import (
    Admit,
    Attempt,
    CacheChanges,
    Decision,
    Preempt,
    Reservation,
    Reserve,
    plans_of,
)
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.prediction.run_times import RunTimes
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.queue.backfill import BackfillCycle, Lane
from gpuslice.scheduling.queue.estimates import Position, estimate_positions
from gpuslice.scheduling.queue.lending import OverrunPenalties
from gpuslice.scheduling.queue.ordering import ordering_policy
from gpuslice.scheduling.queue.pending import Batches, QueueEntry
from gpuslice.scheduling.queue.places import KeptPlaces
from gpuslice.scheduling.queue.turns import Turns, passes_for_good
from gpuslice.scheduling.queue.unschedulable import Unschedulable
from gpuslice.scheduling.reasons import ClusterEvent, Reason, Status
from gpuslice.scheduling.workload import Bypass, Workload, equivalence_hash

# The room found for a reservation is reused for this many times as long as the attempt took.
_REUSED_FOR = 20
# A change sends the cycle back to the front, but not for ever, or the back of a long queue is never reached.
_RESTART_WITHIN = 200


class _RoomSearch(NamedTuple):
    plan: Plan | None
    left_whole: list[Plan]
    stale_at: float


class Queue:
    """Orders workloads by their GPUQueue's fair share, then by priority, and then by the ordering policy."""

    def __init__(self, ordering: str, predictor: Predictor, *, small: float = SMALL_JOB_GPUS) -> None:
        self.due = False
        """Whether something has happened that is worth a cycle."""
        self.has_completed_a_cycle = False
        self.unschedulable = Unschedulable()
        self._policy, self._predictor = ordering_policy(ordering, small), predictor
        self._batches, self._run_times = Batches(predictor), RunTimes(predictor)
        self.penalties = OverrunPenalties(self._batches, self._run_times)
        self.turns = Turns(self._run_times, self.penalties.margins)
        self.places = KeptPlaces(self._run_times)
        self._workloads: dict[str, Workload] = {}
        self._hashes: Counter[Hashable] = Counter()
        self._bypassing: dict[str, None] = {}
        self._unpriced: dict[str, None] = {}
        self._inventory_changed = False
        self._outdated: set[str] = set()
        self._searches: dict[str, _RoomSearch] = {}

        self._began, self._search_again_at = 0.0, math.inf
        self._first: deque[str] = deque()
        self._to_ask: list[tuple[str, frozenset[str]]] = []
        self._passed_by = frozenset[str]()  # If the workload just popped is only asked about.
        self._is_in_order = False
        self._extra_lanes: list[Lane] = []
        self._cycle = self._new_cycle()
        self._entry: QueueEntry | None = None
        self._last_reservations: list[Reservation] = []  # Of the last cycle that came to its end.
        self._failures = 0  # Since then.

    def __len__(self) -> int:
        return len(self._workloads)

    def get(self, key: str) -> Workload | None:
        return self._workloads.get(key)

    def pending(self) -> list[Workload]:
        return list(self._workloads.values())

    def add(self, workload: Workload) -> None:
        """Adds a workload, replacing any with the same key. That keeps its place among those of its age."""
        workload = self.places.apply(workload, is_new=not self._forget(workload.key))
        if not workload.elastic:
            self._protect_from(workload)
        self._workloads[workload.key] = workload
        self._hashes[workload.hash] += 1
        if workload.bypass:
            self._bypassing[workload.key] = None
        if workload.members and workload.least_usage is None and workload.bypass is not Bypass.NEEDS_NO_GPU:
            self._unpriced[workload.key] = None
        self._enqueue(workload)

    def remove(self, key: str) -> None:
        """Forgets a pending workload."""
        if key in self._searches:  # Others may now evict for the room that it had reserved.
            self.unschedulable.requeue(ClusterEvent.DEVICE_FREED)
        if self._dequeue(key, started=False):
            self.due = bool(self._workloads)

    def running(self, workload: Workload, started: float) -> None:
        """Notes that a workload runs, on `workload.hardware`. Saying so again is harmless."""
        run = self._run_times.get(workload.key)
        if run and run.since == started and _runs_alike(run.workload, workload):
            return
        if (known := self._batches.entries.get(workload.key) or run) and known.workload is not workload:
            workload = replace(workload, created=known.workload.created)
        self._stop(workload.key)
        self._run_times.add(workload, started)
        self._policy.runs(workload)
        self._dequeue(workload.key, started=True)

    def ended(self, key: str, now: float, completed: bool) -> None:
        """Learns from a workload's end. If it has not `completed`, its run time is only a lower bound."""
        self.penalties.penalise_overruns(now)
        if run := self._run_times.get(key):
            self._predictor.learn(run.workload, now - run.since, completed)
        self._dequeue(key, started=False)
        self._stop(key)

    def follow(self, changes: CacheChanges, now: float) -> None:
        """Takes in what has changed in the cache. A bug that a workload provokes joins `changes.errors`."""
        for key, workload, started, completed in changes.runs:
            try:
                if workload:
                    self.running(workload, started)
                else:
                    self.ended(key, now, completed)
            except Exception as error:
                changes.errors.append((f"workload {key}", error))
        self._outdated |= changes.run_limits
        if events := changes.events:
            self._inventory_changed |= ClusterEvent.INVENTORY_CHANGED in events
            self.due |= self.unschedulable.requeue(events)
            # What is freed may change the order of queues or a reservation, even if no failure turns on it.
            self.due |= ClusterEvent.DEVICE_FREED in events and bool(self._workloads)

    def take_unpriced(self) -> list[Workload]:
        """Returns the workloads that no GPU suited when they came, if the inventory has changed since."""
        changed, self._inventory_changed = self._inventory_changed, False
        return [self._workloads[key] for key in self._unpriced] if changed else []

    def take_outdated(self) -> list[Workload]:
        """Returns the workloads whose queue's `maxRunTime` has changed."""
        queues, self._outdated = self._outdated, set()
        return [each for each in self._workloads.values() if each.queue in queues] if queues else []

    # One cycle.

    def begin_cycle(self, now: float, nominated: Iterable[str] = ()) -> None:
        """Starts again from the front. The `nominated` go first too, or else their room might lie idle."""
        self.due, self._began, self._search_again_at = False, now, math.inf
        self._first, self._is_in_order = deque([*self._bypassing, *nominated]), False
        self._to_ask = self.turns.to_ask(now)
        self.places.expire(now)

    def pop(self, next_queue: Callable[[Collection[str]], str] = min) -> Workload | None:
        """Returns the next workload to decide on. `next_queue` picks the GPUQueue whose turn it is."""
        self._entry, self._passed_by = None, frozenset()
        while self._first:
            if workload := self._workloads.get(self._first.popleft()):
                return workload
        while self._to_ask:
            key, passed_by = self._to_ask.pop()
            if workload := self._workloads.get(key):
                self._passed_by = passed_by
                return workload
        if not self._is_in_order:
            self._catch_up(self._began)
            self._cycle, self._is_in_order = self._new_cycle(), True
        if entry := self._cycle.pop(next_queue):
            self._entry = entry
            return entry.workload
        self._last_reservations, self._failures = self._still_pending(self._cycle.rooms), 0
        self._extra_lanes = self._cycle.next_extra_lanes()
        self._follow_turns()
        self.has_completed_a_cycle = True
        self.due |= self.unschedulable.end_cycle()
        return None

    def attempt(self, workload: Workload, now: float, *, throttled: bool = False) -> Attempt:
        """Prepares the decision on the workload just popped. If `throttled`, its last outcome stands."""
        attempt = Attempt(workload, now, self._run_times.end_of)
        self.unschedulable.prepare(attempt, throttled=throttled or bool(self._passed_by))
        if self._passed_by:
            self.turns.ask(attempt, self._passed_by, throttled=throttled)
            return attempt
        if not throttled:
            self.turns.prepare(attempt)
        if others := [
            r for r in self._last_reservations if r.workload and r.workload.queue != workload.queue
        ]:
            attempt.preferred_free = self._still_pending(others)
        if self._entry:
            attempt.reservations = self._still_pending(self._cycle.to_leave_whole(self._entry))
            attempt.may_reserve_on = self._cycle.may_reserve_on(self._entry)
            last = self._searches.get(workload.key)
            if throttled or (
                last and now < last.stale_at and last.left_whole == plans_of(attempt.reservations)
            ):
                attempt.may_search = False
            attempt.last_plan = last.plan if last else None
        return attempt

    def record(self, attempt: Attempt, decision: Decision, now: float) -> None:
        """Dequeues a workload that is admitted, or else remembers why it waits and what it has reserved."""
        workload, entry = attempt.workload, self._entry
        if attempt.passed_by:
            self.turns.answer(attempt, isinstance(decision, Reserve))
            return
        if isinstance(decision, Admit):
            self._dequeue(workload.key, started=False)  # If it has GPUs, `running` has done so already.
            if entry:
                self._cycle.admitted(entry)
            return
        if isinstance(decision, Preempt):
            self.places.keep(decision, now)
        self._failures += 1
        status, reservation = decision.status, decision.reservation if isinstance(decision, Reserve) else None
        if self._workloads.get(workload.key) is workload:
            if status is not attempt.known:
                self._split_hash(workload, status)
            self.unschedulable.record(attempt, self._workloads[workload.key].hash, status, now)
            if status.code in attempt.may_reserve_on:
                self._record_search(attempt, reservation, now)
        if entry:
            self._cycle.failed(entry, status.code, attempt.reservations, reservation)

    def should_restart(self) -> bool:
        """Returns whether the cycle is to begin again, because something has changed since it began."""
        return self.due and self._failures < _RESTART_WITHIN

    def next_cycle(self, now: float) -> float:
        """Returns when a cycle could go otherwise though nothing has changed, which may be never."""
        if not self._workloads:
            return math.inf
        revision = math.inf
        if self._batches.entries and (self._cycle.rooms or (self._cycle.quotas and not self._policy.strict)):
            revision = max(self._run_times.next_revision(), now)
        check = max(self.turns.next_check(), now)
        return min(revision, check, self._search_again_at, self.unschedulable.next_retry(self._began))

    # What the cycles have found.

    def reservations(self) -> list[Reservation]:
        """Returns the backfill reservations of pending workloads, also while a cycle is making them again."""
        latest = {each.owner: each for each in (*self._last_reservations, *self._cycle.rooms)}
        return self._still_pending(latest.values())

    def blocker(self, key: str) -> Workload | None:
        """Returns the workload for whose sake the last cycle did not start, or even try, this one."""
        entry = self._batches.entries.get(key)
        found = self._cycle.blocker(entry) if entry else None
        return (
            found.workload if found and found.owner != key and found.owner in self._batches.entries else None
        )

    def positions(self, now: float, gpus: float) -> dict[str, Position]:
        """Returns each workload's position in a cluster of so many GPUs. An inadmissible one has none."""
        if not self._workloads:
            return {}
        self._catch_up(now)
        failures = {key: status for key in self._hashes if (status := self.last_failure(key, now))}
        entries = self._batches.entries.values()
        return estimate_positions(
            now, gpus, entries, self._run_times, self._policy, self.reservations(), failures
        )

    def last_failure(self, key: Hashable, now: float) -> Status | None:
        """Returns the anonymous status of a hash if it stands, or if there is no time to find a newer one."""
        failures = self.unschedulable
        return failures.last(key) if failures.overloaded else failures.standing(key, now)

    def newest_overdue(self) -> set[str]:
        """Returns the key of the newest overdue workload of each queue. All older ones are overdue too."""
        overdue = (e.workload for e in self._batches.entries.values() if self._policy.is_overdue(e.workload))
        return set({each.queue: each.key for each in sorted(overdue, key=lambda each: each.created)}.values())

    def mark_overdue(self, workload: Workload) -> None:
        if entry := self._batches.entries.get(workload.key):
            self._policy.mark_overdue(entry.workload)

    def _still_pending(self, reservations: Iterable[Reservation]) -> list[Reservation]:
        found = (
            (each, each.workload, each.workload and self.get(each.workload.key)) for each in reservations
        )
        return [each for each, then, now in found if then and now and now.queue == then.queue]

    def _new_cycle(self) -> BackfillCycle:
        urgent = self.turns.past_deadline(self._began)
        for workload in urgent:
            self.mark_overdue(workload)
        keys = {each.key for each in urgent}
        return BackfillCycle(
            self._began, self._batches, self._policy, self.penalties, self._run_times, keys, self._extra_lanes
        )

    def _protect_from(self, later: Workload) -> None:
        """Stops work that could not be evicted from going ahead of a job that is first and has reserved."""
        for first in (each.workload for each in self._last_reservations):
            if (
                first
                and first.key in self.turns
                and first.features.restartable
                and first.queue == later.queue
                and passes_for_good(later, first)
            ):
                self.mark_overdue(first)

    def _follow_turns(self) -> None:
        """Goes on following a workload for which others are being evicted, though it reserves no longer."""
        failures, first = self.unschedulable, self._cycle.first_in_line(self.unschedulable.is_hopeless)
        due = (self._workloads[each.key] for each in self.turns.past_deadline(self._began))
        first += [each for each in due if failures.is_making_room(each.hash)]
        self.turns.follow(first, self._began)

    def _catch_up(self, now: float) -> None:
        self.penalties.penalise_overruns(now)
        self._run_times.revise(now)
        self._batches.refresh()

    def _split_hash(self, workload: Workload, status: Status) -> None:
        """Tells equal workloads apart, if this failure does not hold for them all."""
        if status.reason is Reason.MAKING_ROOM:  # The others must have room made for them too.
            self._rehash(workload, workload.key)
        elif status.depends_on_labels:
            for each in [e for e in self._workloads.values() if e.hash == workload.hash != e.key]:
                self._rehash(each, equivalence_hash(each, with_labels=True))

    def _rehash(self, workload: Workload, key: Hashable) -> None:
        if key != workload.hash:
            self._count_out(workload.hash)
            self._hashes[key] += 1
            workload = self._workloads[workload.key] = replace(workload, hash=key)
            self._enqueue(workload)

    def _record_search(self, attempt: Attempt, reservation: Reservation | None, now: float) -> None:
        key = attempt.workload.key
        if attempt.may_search:
            plan, stale_at = (
                reservation.plan if reservation else None,
                now + (now - attempt.now) * _REUSED_FOR,
            )
            self._searches[key] = _RoomSearch(plan, plans_of(attempt.reservations), stale_at)
        elif (last := self._searches.get(key)) and last.stale_at > attempt.now:
            self._search_again_at = min(self._search_again_at, last.stale_at)

    def _enqueue(self, workload: Workload) -> None:
        self._stop(workload.key)
        if old := self._batches.pop(workload.key):
            self._policy.dequeued(old.workload, started=False)
        # A replacement goes first, but is also tried in order, which is where room is reserved for it.
        if workload.bypass is not Bypass.NEEDS_NO_GPU:
            self._batches.add(workload, old.arrival[1] if old else None)
            self._policy.enqueued(workload)
        self.due = True

    def _dequeue(self, key: str, *, started: bool) -> bool:
        if entry := self._batches.pop(key):
            self._policy.dequeued(entry.workload, started)
            self.penalties.margins.pop(key, None)
        self.turns.forget(key)
        self.places.taken.pop(key, None)
        return self._forget(key)

    def _forget(self, key: str) -> bool:
        if (workload := self._workloads.pop(key, None)) is None:
            return False
        for table in (self._bypassing, self._unpriced, self._searches):
            table.pop(key, None)
        self._count_out(workload.hash)
        return True

    def _count_out(self, key: Hashable) -> None:
        self._hashes[key] -= 1
        if not self._hashes[key]:
            del self._hashes[key]
            self.unschedulable.forget(key)

    def _stop(self, key: str) -> None:
        if run := self._run_times.pop(key):
            self._policy.stopped(run.workload)


def _runs_alike(one: Workload, other: Workload) -> bool:
    return all(
        getattr(one, name) == getattr(other, name) for name in ("features", "hardware", "gpus", "queue")
    )
