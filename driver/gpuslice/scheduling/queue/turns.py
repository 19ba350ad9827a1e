"""Bounds the wait of the workload that is first in its queue, however wrong the predictions were.

Its turn has come once only later workloads keep it waiting, since under `fifo` those would not have started.
They get a further part of the time that it has waited by then, and after that they may be evicted for it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpuslice.scheduling.decision import Attempt
from gpuslice.scheduling.prediction.run_times import RunTimes
from gpuslice.scheduling.workload import Workload

_ALLOWANCE = 0.4  # The bound is a half. The rest is for late checks, and for grace periods.
_ALLOWANCE_OF_THE_LARGEST = 0.05
_MIN_ALLOWANCE_SECONDS = 60.0
# A check costs a search of the cluster, so one is made whenever the wait has grown by this part.
_CHECK_EVERY = 0.03
_MIN_CHECK_SECONDS = 10.0


def allowance(workload: Workload, now: float, share: float = 0) -> float:
    """Returns how much longer later workloads may delay one whose turn comes now.

    That is less if it would have a large `share` of its queue's GPUs, since those lie idle meanwhile,
    and since it has had to bear the allowances of all the workloads before it.
    """
    part = _ALLOWANCE - min(2 * share, 1) * (_ALLOWANCE - _ALLOWANCE_OF_THE_LARGEST)
    return max(part * (now - workload.created), _MIN_ALLOWANCE_SECONDS)


def is_evictable(later: Workload, first: Workload) -> bool:
    """Returns whether a workload that passes the first could be evicted for it, if that preempts at all."""
    return later.features.restartable and later.priority <= first.priority


def passes_for_good(later: Workload, first: Workload) -> bool:
    """Returns whether a workload came after the first, and could not be evicted for it if it went ahead."""
    return first.created < later.created and not (is_evictable(later, first) and first.may_preempt)


@dataclass(slots=True)
class _Turn:
    workload: Workload
    check_at: float = math.inf
    is_to_check: bool = False


@dataclass(frozen=True, slots=True)
class _Passers(Collection[str]):
    """Holds the keys of the running workloads that came after the first, and could be evicted for it.

    Another queue's workloads count only if the reservation was lent to their namespace. The rest had their
    room by their queue's share. Nothing is listed until it is asked for, since most attempts never ask.
    """

    first: Workload
    run_times: RunTimes
    borrowers: Collection[str]

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str) or (run := self.run_times.get(key)) is None:
            return False
        later, first = run.workload, self.first
        return (
            later.created > first.created
            and is_evictable(later, first)
            and (later.queue == first.queue or later.features.namespace in self.borrowers)
        )

    def __iter__(self) -> Iterator[str]:
        runs = self.run_times if self.borrowers else self.run_times.in_queue(self.first.queue)
        return (run.workload.key for run in runs if run.workload.key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Turns:
    """Follows the workloads that are first in their queues, and knows who may be evicted for each."""

    def __init__(self, run_times: RunTimes, borrowers: Mapping[str, Mapping[str, float]]) -> None:
        """`borrowers` holds, by pending workload, the namespaces that its reservation has been lent to."""
        self.deadlines: dict[str, float] = {}
        """By pending workload whose turn has come, the time from which others may be evicted for it."""
        self._run_times, self._borrowers = run_times, borrowers
        self._turns: dict[str, _Turn] = {}

    def follow(self, first: Iterable[Workload], now: float) -> None:
        """Replaces the workloads that are followed. One that has not been passed costs no check."""
        old, self._turns = self._turns, {}
        for workload in first:
            turn = self._turns[workload.key] = old.get(workload.key) or _Turn(workload)
            turn.workload = workload
            if turn.check_at == math.inf and (
                self._run_times.newest_in(workload.queue) > workload.created
                or workload.key in self._borrowers
            ):
                turn.check_at = self.deadlines.get(workload.key, _next_check(workload, now))

    def __contains__(self, key: str) -> bool:
        return key in self._turns

    def restore(self, workload: Workload, deadline: float) -> None:
        """Takes over the deadline that an earlier leader gave a workload."""
        self.deadlines[workload.key] = deadline
        self._turns[workload.key] = _Turn(workload, deadline)

    def forget(self, key: str) -> None:
        self._turns.pop(key, None)
        self.deadlines.pop(key, None)

    def next_check(self) -> float:
        return min((turn.check_at for turn in self._turns.values()), default=math.inf)

    def to_ask(self, now: float) -> list[tuple[str, frozenset[str]]]:
        """Returns the workloads of which to ask whether their turn has come, each with who has passed it."""
        questions = []
        for key, turn in self._turns.items():
            if turn.check_at <= now:
                turn.check_at, turn.is_to_check = _next_check(turn.workload, now), True
            if turn.is_to_check and key not in self.deadlines:
                if passed_by := frozenset(self._passed_by(turn.workload)):
                    questions.append((key, passed_by))
                else:
                    turn.is_to_check = False
        return questions

    def ask(self, attempt: Attempt, passed_by: frozenset[str], *, throttled: bool) -> None:
        """Makes an attempt that is known to fail reserve room if, and only if, the turn has come."""
        assert attempt.known is not None
        attempt.passed_by, attempt.may_reserve_on = passed_by, () if throttled else (attempt.known.code,)
        attempt.expected_end = lambda key: attempt.now if key in passed_by else math.inf

    def answer(self, attempt: Attempt, has_come: bool) -> None:
        """Records the outcome of `ask`."""
        if turn := self._turns.get(key := attempt.workload.key):
            turn.is_to_check = False
            if has_come:
                held = sum(run.workload.gpus for run in self._run_times.in_queue(turn.workload.queue))
                share = turn.workload.gpus / (turn.workload.gpus + held or 1)
                deadline = attempt.now + allowance(turn.workload, attempt.now, share)
                turn.check_at = self.deadlines[key] = deadline

    def prepare(self, attempt: Attempt) -> None:
        """Tells an attempt whom it may evict or, before the deadline, that those will have gone by then."""
        workload, end_of = attempt.workload, attempt.expected_end
        if (deadline := self.deadline(workload.key)) == math.inf:
            return
        if attempt.now < deadline:
            passed_by = self._passed_by(workload)
            attempt.expected_end = lambda key: min(end_of(key), deadline) if key in passed_by else end_of(key)
            return
        turn, attempt.doubtful = self._turns[workload.key], None
        if turn.is_to_check:  # No event tells of the deadline, so the last failure would stand.
            turn.is_to_check, attempt.known = False, None
        attempt.overrunning = self._passed_by(workload)

    def deadline(self, key: str) -> float:
        """Returns the time from which others may be evicted for the workload, if it is still first."""
        return self.deadlines.get(key, math.inf) if key in self._turns else math.inf

    def past_deadline(self, now: float) -> list[Workload]:
        return [turn.workload for key, turn in self._turns.items() if self.deadline(key) <= now]

    def _passed_by(self, workload: Workload) -> Collection[str]:
        borrowers = self._borrowers.get(workload.key, ())
        return _Passers(workload, self._run_times, borrowers) if workload.may_preempt else ()


def _next_check(workload: Workload, now: float) -> float:
    return now + max(_CHECK_EVERY * (now - workload.created), _MIN_CHECK_SECONDS)
