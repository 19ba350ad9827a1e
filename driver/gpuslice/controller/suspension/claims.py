"""Reads and writes the grants of watched claims, and tells their pods what the node has made of them."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import Histogram

from gpuslice.api.grant import SUSPENSION_GRANTED, Grant
from gpuslice.api.meta import Condition
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import AppliedReason, Cause, SuspensionReason
from gpuslice.backoff import Backoff
from gpuslice.controller.informers import Work
from gpuslice.controller.resize.grants import Amendment, GrantWriter
from gpuslice.kube.clock import Clock, timestamp
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.reasons import Reason
from gpuslice.scheduling.suspension.draft import Draft, Statement
from gpuslice.scheduling.suspension.requests import cannot_suspend

log = logging.getLogger(__name__)

_AFTER_A_FAILED_WRITE = Backoff(initial=0.25, maximum=8.0)
_AFTER_A_REFUSED_SUSPENSION = Backoff(initial=60.0, maximum=3600.0)
_AFTER_A_REFUSED_RESUME = Backoff(initial=1.0, maximum=30.0)
_WAIT_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)


@dataclass(slots=True)
class ClaimNotes:
    """Holds what only spares a claim repeated events and attempts, and so need not outlast a leader."""

    uid: str
    generation: int
    """The latest whose outcome its pods have been told."""
    borrows: bool = False
    watch_until: float = 0
    """For how long it is watched because a wake needs its quota."""
    failed_writes: int = 0
    write_at: float = 0
    refusals: int = 0
    suspend_at: float = 0
    """When it may next be suspended for being idle."""
    waited_since: float | None = None
    repeat_at: float = 0
    """When to say again why it waits."""
    told: dict[str, object] = field(default_factory=dict)
    """The subject of the latest event with each reason."""


class WatchedClaims:
    """Gives out drafts of the claims that can be written now, and writes them."""

    def __init__(self, grants: GrantWriter, clock: Clock) -> None:
        self.notes: dict[str, ClaimNotes] = {}
        self.idle_actions: Counter[str] = Counter()
        self.waits = Histogram(
            "gpuslice_wake_wait_duration_seconds",
            "The time from a suspended slice's first waiting CUDA call to its running again.",
            buckets=_WAIT_BUCKETS,
            registry=None,
        )
        self._grants, self._clock, self._work = grants, clock, grants.inbox.work
        self._being_written: set[str] = set()

    def read(self, key: str) -> Draft | None:
        """Returns None if the claim has no GPUs, or must not be written now. It is then reviewed later."""
        claim = self._grants.informers.claims.objects.get(key)
        if claim and self._grants.cache.is_assumed(claim):
            self._being_written.add(key)
            return None
        draft, notes = claim and Draft.of(claim), self.notes.get(key)
        if notes and not (claim and draft and claim.metadata.uid == notes.uid):
            self.forget(key)
        if not (claim and draft):
            return None
        answered = draft.grant.generation - draft.status.pending
        notes = self.notes.setdefault(key, ClaimNotes(claim.metadata.uid, answered))
        if notes.generation != answered and not draft.status.pending:
            notes.generation = answered
            self._report(draft, notes)
        if notes.write_at > self._clock.now():
            self._work.add_at(notes.write_at, Work.SUSPENSION, key)
            return None
        return draft

    def watch(self, key: str, until: float) -> None:
        """Has a claim that nothing watches reported on for a while."""
        if (draft := self.read(key)) and draft.grant.watch_idle is None:
            self.notes[key].watch_until = until
            self._work.add(Work.SUSPENSION, key)

    def forget(self, key: str) -> None:
        self.notes.pop(key, None)
        self._work.forget(Work.SUSPENSION, key)

    def write(self, draft: Draft) -> None:
        """Counts the draft in the cache, and writes it in the background. It must have just been read."""
        if not draft.is_change:
            return
        if draft.is_new_generation:
            log.info("ResourceClaim %s: %s", draft.claim.key, draft.statement and draft.statement.message)
            activity = draft.activity
            self.notes[draft.claim.key].waited_since = activity.waiting_since if activity else None
        pairs = zip(draft.slices, draft.grants, strict=True)
        self._grants.start([Amendment(each, new, _condition(draft.statement, new)) for each, new in pairs])

    def write_finished(self, claim: ResourceClaim, *, failed: bool) -> None:
        """Delays the next write after a failure, but for the first: the node may just have written too."""
        if claim.key in self._being_written:
            self._being_written.remove(claim.key)
            self._work.add(Work.SUSPENSION, claim.key)
        if notes := self.notes.get(claim.key):
            notes.failed_writes = notes.failed_writes + 1 if failed else 0
            if notes.failed_writes > 1:
                notes.write_at = self._clock.now() + _AFTER_A_FAILED_WRITE.delay(notes.failed_writes - 1)

    def tell(self, claim: ResourceClaim, reason: Reason, message: str, *, about: object = None) -> None:
        """Gives the claim's pods an event, unless the last with this reason was `about` the same."""
        told, events = self.notes[claim.key].told, self._grants.events
        if about is None or told.get(reason) != about:
            told[reason] = about
            is_normal = reason in (Reason.SUSPENDED, Reason.RESUMED) or about is Cause.TURN
            record = events.inform if is_normal else events.warn
            for pod in self._grants.informers.users(claim):
                record(PODS, pod, reason, message)

    def _report(self, draft: Draft, notes: ClaimNotes) -> None:
        grant, answer, claim, now = draft.grant, draft.status.answer, draft.claim, self._clock.now()
        if answer is None or grant.suspension == grant.suspension_before:
            return
        latest = grant.suspension or grant.suspension_before
        turn, name = (
            Cause.TURN if latest and latest.cause is Cause.TURN else None,
            f"ResourceClaim {claim.key}",
        )
        if answer.status != "True" and not (grant.suspension and grant.suspension_before):
            if grant.suspension is None:
                notes.refusals += 1
                notes.write_at = now + _AFTER_A_REFUSED_RESUME.delay(notes.refusals)
                message = f"{name} has not resumed, and will be tried again: {answer.message}"
                self.tell(claim, Reason.RESUME_WAITS, message, about=answer.reason)
            elif answer.reason != AppliedReason.NOT_IDLE:
                notes.refusals += 1
                notes.suspend_at = now + _AFTER_A_REFUSED_SUSPENSION.delay(notes.refusals)
                message = f"{name} runs on: {cannot_suspend(answer.reason, answer.message)}"
                self.tell(claim, Reason.SUSPEND_REFUSED, message, about=answer.reason)
            return
        notes.refusals, notes.suspend_at = 0, 0
        notes.told.pop(Reason.SUSPEND_REFUSED, None)
        if grant.suspension:
            said = draft.said
            message = said.message if said.reason == SuspensionReason.GRANTED else "suspended"
            self.tell(claim, Reason.SUSPENDED, f"{name}: {message}", about=turn)
            return
        if notes.waited_since is not None:
            self.waits.observe(max(now - notes.waited_since, 0))
        self.tell(claim, Reason.RESUMED, f"{name} has resumed, with its GPU state as it was", about=turn)


def _condition(statement: Statement | None, grant: Grant) -> Condition | None:
    return statement and Condition(
        type=SUSPENSION_GRANTED,
        status="True" if statement.reason == SuspensionReason.GRANTED else "False",
        reason=statement.reason,
        message=statement.message,
        last_transition_time=timestamp(),
        observed_generation=grant.generation,
    )
