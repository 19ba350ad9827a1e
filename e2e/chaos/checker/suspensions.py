"""That a suspended slice has left its GPU, that protected work borrows nothing, and who may be evicted.

- `Displaced`: a slice with a right wanted to resume, and the victim had been given lent room on its GPU, or
  came later to its queue.
- `SuspendedTooLong`: the victim did not own its room, and its call had waited for `reclaim.evictAfter`.
- `EvictedIdle`: its queue says so, and the GPU's record shows no kernel of its for `idle.after`.

A gang goes whole, so for the first two it is enough that the rule holds for one member.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from e2e.chaos.checker.claims import Claim, Claims, runs
from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.nodes import Nodes
from e2e.chaos.checker.pods import Life
from e2e.chaos.checker.shares import Amount, Gpu, Quota, rest_of, total
from e2e.chaos.checker.troubles import RECOVERY, Troubles

_GIVES_WAY = ("TakingTurns", "Displaced", "Reclaimed")
_NODE_MAY_RESUME = ("Idle", "Requested", "TakingTurns")
_WHOLE_SECONDS = 1
"""By so much may a time be early, since the node reports some in whole seconds."""


@dataclass
class Absence:
    """One time that a claim was suspended."""

    claim: Claim
    began: float
    ended: float = math.inf
    causes: list[str] = field(default_factory=list)
    call_since: float = math.inf
    claimed_room: float = math.inf
    """When it first wanted to resume, and had the right to."""


class Suspensions:
    def __init__(
        self,
        findings: Findings,
        capacity: dict[Gpu, Amount],
        quotas: Mapping[str, Quota],
        policies: Mapping[str, dict],
        claims: Claims,
        nodes: Nodes,
        troubles: Troubles,
        epoch: float,
    ) -> None:
        self._findings, self._capacity, self._quotas, self._policies = findings, capacity, quotas, policies
        self._claims, self._nodes, self._troubles, self._epoch = claims, nodes, troubles, epoch
        self._absences: dict[str, list[Absence]] = defaultdict(list)
        self._entered: dict[str, float] = {}
        """By claim UID: when it got its room, or got room again after it had lost its right."""
        self._borrowed: set[tuple[str, Gpu]] = set()
        self._asked: set[str] = set()
        self.causes: Counter[str] = Counter()
        """A slice whose cause changes while it is suspended counts under each."""
        self.count = self.wakes = self.wakes_by_node = 0

    def see(self, uid: str, at: float) -> None:
        """For when `Claims` has taken an event of this claim."""
        claim, absences = self._claims.allocated.get(uid), self._absences[uid]
        absence = absences[-1] if absences and absences[-1].ended == math.inf else None
        if absence and (claim is None or runs(claim)):
            absence.ended = at
            self.wakes += claim is not None
            self.wakes_by_node += bool(claim and claim.rest.asked)
        if claim is None:
            self._entered.pop(uid, None)
            return
        if uid not in self._entered or (absence and runs(claim) and not absence.claim.rest.keeps_right):
            self._enter(claim, at)
        if claim.rest.asked:
            self._asked.add(uid)
        if claim.rest.asked in _GIVES_WAY and self._claims.is_protected(claim):
            message = f"it had to give way, as {claim.rest.asked}"
            self._findings.add(Kind.PROTECTED_BORROWER, claim.name, message, at)
        if not runs(claim):
            if absence is None:
                absences.append(absence := Absence(claim, at))
                self.count += 1
            self._note(absence, claim, at)

    def was_asked(self, pod: str) -> bool:
        """Whether its node was ever told to suspend it."""
        return self._claims.claim_of.get(pod) in self._asked

    def check_freed(
        self,
        before: Iterable[dict],
        held: Mapping[str, int],
        recorded: Collection[str],
        after: Iterable[dict],
        at: float,
    ) -> None:
        """`held` is each pod's GPU memory, at a moment between two listings of the claims.

        A watch may lag, so only those show that a claim was called suspended at that moment. `recorded` are
        the UIDs that the nodes' checkpoints called suspended just after it.
        """
        earlier = {each["metadata"]["uid"]: rest_of(each) for each in before}
        for claim in after:
            uid, rest = claim["metadata"]["uid"], rest_of(claim)
            if not (
                rest.cause and (old := earlier.get(uid)) and old.cause and old.generation == rest.generation
            ):
                continue
            causes = self._absences[uid][-1].causes if self._absences[uid] else ()
            may_resume = any(each in _NODE_MAY_RESUME for each in (*causes, rest.cause))
            if may_resume and uid not in recorded and self._troubles.between(at, at):
                continue  # Its node has heard nothing, has resumed it, and cannot say so yet.
            for pod in (each["name"] for each in claim["status"].get("reservedFor", ())):
                if held.get(pod):
                    message = f"its claim says {rest.cause}, and it holds {held[pod] >> 20}Mi"
                    self._findings.add(Kind.NOT_FREED, pod, message, at)

    def allows(self, reason: str, victim: Life, lives: Mapping[str, Life]) -> bool:
        """Whether the eviction kept its rule, at some time in which it may have been decided."""
        assert victim.doomed
        last, policy = victim.doomed, self._policies.get(victim.namespace, {})
        first = last - RECOVERY
        members = [
            each for each in lives.values() if each is victim or (victim.gang and each.gang == victim.gang)
        ]
        if reason == "EvictedIdle":
            idle = policy.get("idle", {})
            breaks = (self._nodes.longest_break(each, first, last) for each in members)
            return idle.get("action") == "evict" and min(breaks) >= _seconds(idle["after"]) - _WHOLE_SECONDS
        uids = [self._claims.claim_of.get(each.name, "") for each in members if not each.protected]
        if reason == "SuspendedTooLong":
            longest = _seconds(policy.get("reclaim", {}).get("evictAfter", "3600s"))
            return any(
                each.ended >= first
                and each.call_since + longest <= last + _WHOLE_SECONDS
                and not self._owns(each.claim)
                for uid in uids
                for each in self._absences[uid]
            )
        return reason == "Displaced" and any(
            each.claimed_room <= last
            and each.ended >= first
            and self._is_in_way(uid, victim, each.claim, lives)
            for absences in self._absences.values()
            for each in absences
            for uid in uids
        )

    def _note(self, absence: Absence, claim: Claim, at: float) -> None:
        absence.claim, rest = claim, claim.rest
        if rest.cause not in absence.causes:
            absence.causes.append(rest.cause)
            self.causes[rest.cause] += 1
        if rest.call_since is not None:
            absence.call_since = min(absence.call_since, rest.call_since - self._epoch)
        if rest.wanted and rest.keeps_right:
            absence.claimed_room = min(absence.claimed_room, at)

    def _enter(self, claim: Claim, at: float) -> None:
        self._entered[claim.uid] = at
        for gpu in (share.gpu for share in claim.shares):
            promised = self._claims.held_on(gpu, counts=lambda each: each.rest.keeps_right)
            if total(promised.values()).exceeds(self._capacity[gpu]):
                self._borrowed.add((claim.uid, gpu))
                if self._claims.is_protected(claim):
                    self._check_owns(claim, gpu, at)

    def _check_owns(self, claim: Claim, gpu: Gpu, at: float) -> None:
        """It must fit beside the GPU's owners. It may take the right of a slice in a queue that borrows."""
        owned, names = Amount(0, 0), [claim.name]
        for other in sorted(self._claims.allocated.values(), key=lambda each: self._entered[each.uid]):
            quota, more = self._quotas.get(other.namespace), total((owned, other.on(gpu)))
            has_right = runs(other) or (other.rest.keeps_right and quota and quota.guarantee)
            if other is not claim and has_right and more != owned and not more.exceeds(self._capacity[gpu]):
                owned, names = more, [*names, other.name]
        if total((owned, claim.on(gpu))).exceeds(self._capacity[gpu]):
            message = f"it was given {claim.on(gpu)} of {gpu}, where others own {owned}"
            self._findings.add(Kind.PROTECTED_BORROWER, claim.name, message, at, names)

    def _owns(self, claim: Claim) -> bool:
        return claim.rest.keeps_right and not any((claim.uid, e.gpu) in self._borrowed for e in claim.shares)

    def _is_in_way(self, uid: str, victim: Life, waking: Claim, lives: Mapping[str, Life]) -> bool:
        came_later = any(lives[pod].placed < victim.placed for pod in waking.pods if pod in lives)
        return uid != waking.uid and (
            any((uid, each.gpu) in self._borrowed for each in waking.shares)
            or (victim.namespace == waking.namespace and came_later)
        )


def _seconds(duration: str) -> float:
    return float(duration.removesuffix("s"))
