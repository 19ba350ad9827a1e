"""That each eviction was rightful, and that each one which made room bought a start.

Tenants are not told each other's pod names, so only the controller's log says whom an eviction was for. All
the rest is judged from the API. The evictions for one workload fall into rounds: a new one begins when all
earlier victims have left. A round bought a start if it was the last, and the workload was bound within the
deadline of its last victim's leaving. If not, it was in vain, unless before that deadline or the next round

- the workload was deleted,
- there was trouble, or
- a workload with a stronger right took its turn: a higher priority, or an owner ahead of a borrower.

Nothing excuses an eviction for a workload whose volume cannot be bound.

An eviction for a suspension's sake names no workload, and `Suspensions` judges it by its own rule.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum

from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.pods import Life, was_spare
from e2e.chaos.checker.shares import Quota
from e2e.chaos.checker.suspensions import Suspensions
from e2e.chaos.checker.troubles import Troubles

_NOTICE = re.compile(r"evicting pod ([^/\s]+)/(\S+) \((\w+)\) for (?:pod|gang) [^/\s]+/([-.\w]+)")
_SUSPENSION_NOTICE = re.compile(r"evicting pod ([^/\s]+)/(\S+) \((\w+)\) for the suspension of slices")
_FAILED_GPU, _BROKEN_GANG = "EvictedFromFailedGPU", ("GangLostMember", "GangTimedOut")
_ONE_ROUND = 1
"""Seconds. A victim that had not started leaves at once, perhaps before the next has been evicted."""


class Result(StrEnum):
    BOUGHT_A_START = "bought a start"
    WITHDRAWN = "for a workload that was then deleted"
    TROUBLE = "met a fault"
    OVERTAKEN = "gave way to a stronger right"
    IN_VAIN = "in vain"


class Evictions:
    def __init__(
        self,
        findings: Findings,
        quotas: Mapping[str, Quota],
        troubles: Troubles,
        suspensions: Suspensions,
        deadline: float,
    ) -> None:
        self._suspensions = suspensions
        self._suspension_notices: dict[str, list[str]] = defaultdict(list)
        self._findings, self._quotas, self._troubles, self._deadline = findings, quotas, troubles, deadline
        self._notices: dict[str, dict[str, str]] = defaultdict(dict)
        """By victim and by the pod or gang that it was evicted for, the reason."""
        self._events: dict[str, str] = {}
        self.reasons: Counter[str] = Counter()
        self.results: Counter[Result] = Counter()

    def read_log(self, text: str) -> None:
        for namespace, victim, reason, workload in _NOTICE.findall(text):
            if namespace in self._quotas:
                self._notices[victim][workload] = reason
        for _, victim, reason in _SUSPENSION_NOTICE.findall(text):
            self._suspension_notices[victim].append(reason)

    def read_events(self, events: Iterable[dict]) -> None:
        for each in events:
            pod = each["involvedObject"]
            if pod.get("namespace") in self._quotas and each["reason"] in (_FAILED_GPU, *_BROKEN_GANG):
                self._events[pod["name"]] = each["reason"]

    def finish(self, lives: Mapping[str, Life]) -> None:
        victims = sorted((life for life in lives.values() if life.evicted and life.bound), key=_doomed)
        victims_of = defaultdict(list)
        for victim in victims:
            reasons = self._suspension_notices.get(victim.name, ())
            if allowed := [each for each in reasons if self._suspensions.allows(each, victim, lives)]:
                self.reasons[allowed[-1]] += 1
                continue
            if reasons and victim.name not in self._notices:
                kind = Kind.PROTECTED_BORROWER if victim.protected else Kind.KILLED
                message = f"it was evicted as {reasons[-1]}, against the rule for that"
                self._findings.add(kind, victim.name, message, _doomed(victim))
                continue
            if notices := self._notices.get(victim.name):
                self.reasons[[*notices.values()][-1]] += 1
                for workload in notices:
                    victims_of[workload].append(victim)
            elif reason := self._events.get(victim.name):
                self.reasons[reason] += 1
            self._check_right(victim, lives)

        outcomes = defaultdict(list)
        for workload, evicted in victims_of.items():
            rounds = _rounds(evicted)
            for this, later in zip(rounds, (*rounds[1:], None), strict=True):
                members = _members(workload, lives, _doomed(this[0]))
                result, why = self._judge(this, members, later and _doomed(later[0]), lives)
                for victim in this:
                    outcomes[victim.name].append((result, f"it was evicted for {workload}, {why}", workload))
        for name, found in outcomes.items():
            # The log may also name a workload for which the eviction was planned and then refused.
            result, message, workload = min(found, key=lambda each: [*Result].index(each[0]))
            self.results[result] += 1
            if result is Result.IN_VAIN:
                at = _left(lives[name]) + self._deadline
                self._findings.add(Kind.IN_VAIN, name, message, at, (name, workload))

    def _judge(
        self, victims: list[Life], members: list[Life], again: float | None, lives: Mapping[str, Life]
    ) -> tuple[Result, str]:
        if not members or any(each.lacks_volume for each in members):
            return Result.IN_VAIN, "which could never be bound"
        first, last = _doomed(victims[0]), again or max(map(_left, victims)) + self._deadline
        if not again and all(each.placed <= last for each in members):
            return Result.BOUGHT_A_START, ""
        if any(each.doomed and each.doomed <= last for each in members):
            return Result.WITHDRAWN, ""
        if self._troubles.between(first, last):
            return Result.TROUBLE, ""
        for other in lives.values():
            served = min(other.placed, other.doomed or math.inf)
            meanwhile = other.created <= last and first <= served <= last + self._deadline
            if meanwhile and self._outranks(other, members[0]):
                return Result.OVERTAKEN, ""
        if again:
            return Result.IN_VAIN, "which did not take the room, and had others evicted"
        return Result.IN_VAIN, f"which was not bound within {self._deadline:g} s of its leaving"

    def _outranks(self, one: Life, other: Life) -> bool:
        is_owner = not self._borrows(one) and self._borrows(other)
        return one.has_claim and not one.lacks_volume and (one.priority > other.priority or is_owner)

    def _borrows(self, life: Life) -> bool:
        """In this run, a queue that is guaranteed anything has a limit that lets it borrow nothing."""
        return not self._quotas[life.namespace].guarantee

    def _check_right(self, victim: Life, lives: Mapping[str, Life]) -> None:
        at, notices = _doomed(victim), self._notices.get(victim.name, {})
        if not (victim.has_claim or victim.gang):
            self._findings.add(Kind.BYSTANDER, victim.name, "it was removed, though it uses no GPU", at)
        elif not victim.started or (not notices and self._was_of_no_use(victim)):
            return
        elif not notices and self._borrows(victim):
            self.results[Result.IN_VAIN] += 1
            self._findings.add(Kind.IN_VAIN, victim.name, "it was evicted, and for no workload", at)
        elif "GangShrunk" in notices.values() and was_spare(victim, lives):
            return
        elif not any(self._yields(victim, why, _members(name, lives, at)) for name, why in notices.items()):
            message = f"it was removed, though nothing had a right to its room: {notices or 'no reason'}"
            self._findings.add(Kind.KILLED, victim.name, message, at, (victim.name, *notices))

    def _was_of_no_use(self, victim: Life) -> bool:
        """A failed GPU is trouble, in which the event about it may be lost."""
        if victim.gang and self._events.get(victim.name) in _BROKEN_GANG:
            return True
        return bool(victim.owner) and self._troubles.between(_doomed(victim), _doomed(victim))

    def _yields(self, victim: Life, reason: str, members: list[Life]) -> bool:
        match reason:
            case "Reclaimed" | "FairSharing":
                return self._borrows(victim) and all(each.namespace != victim.namespace for each in members)
            case "Preempted":
                return any(e.namespace == victim.namespace and e.priority > victim.priority for e in members)
            case "BackfillOverrun":
                return any(each.created < victim.placed for each in members)
        return reason == "Moved" and victim.owner == "ReplicaSet"


def _members(workload: str, lives: Mapping[str, Life], at: float) -> list[Life]:
    """A gang that a Job makes again has the same name, so its members are the latest."""
    if workload in lives:
        return [lives[workload]]
    found = [life for life in lives.values() if life.gang == workload and life.created <= at]
    return found and found[-found[0].gang_size :]


def _rounds(victims: list[Life]) -> list[list[Life]]:
    rounds = [victims[:1]]
    for victim in victims[1:]:
        emptied = max(each.ended or each.gone or math.inf for each in rounds[-1])
        if _doomed(victim) > max(_doomed(rounds[-1][-1]) + _ONE_ROUND, emptied):
            rounds.append([])
        rounds[-1].append(victim)
    return rounds


def _doomed(victim: Life) -> float:
    assert victim.doomed
    return victim.doomed


def _left(victim: Life) -> float:
    return victim.ended or victim.gone or _doomed(victim)
