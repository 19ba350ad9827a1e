"""Decides the answers to one claim's grants, and holds the claim to what is in force.

Nothing here is stored: the claim says what is to be answered and what is in force, and the prepared claim is
brought into line with that.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuslice.agent.control import Phase
from gpuslice.api.grant import APPLIED, Grant, GrantStatus
from gpuslice.api.meta import Condition
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import AppliedReason
from gpuslice.kube.clock import timestamp
from gpuslice.kube.kinds import CLAIMS
from gpuslice.plugin.claims import config
from gpuslice.plugin.claims.capacity import in_words
from gpuslice.plugin.claims.prepared import PreparedDevice
from gpuslice.plugin.errors import RESIZED, GrantRefused
from gpuslice.plugin.grants.context import Context
from gpuslice.plugin.grants.suspension import Suspender

log = logging.getLogger(__name__)

Entry = tuple[PreparedDevice, GrantStatus]
_Key = tuple[str, int]


def _key(entry: Entry) -> _Key:
    return entry[0].id, entry[1].grant.generation


def changes_suspension(grant: Grant) -> bool:
    """Says whether a grant is about suspension, and not a resize, of a slice that runs or is suspended."""
    return grant.suspension != grant.suspension_before or grant.figures == grant.before


class Answers:
    def __init__(self, context: Context, suspender: Suspender) -> None:
        self._context, self._suspender = context, suspender
        # By device and generation, while it is pending. An answer whose write failed may yet land, so it
        # is never decided twice.
        self._answers: dict[_Key, Condition] = {}
        self._first_seen: dict[_Key, tuple[float, Phase]] = {}
        self._troubled_since: dict[_Key, float] = {}

    def to(self, entry: Entry) -> Condition | None:
        """Returns the answer that is decided for a pending grant."""
        return self._answers.get(_key(entry))

    def pending_for(self, entry: Entry) -> float:
        return time.monotonic() - self._first_seen[_key(entry)][0]

    async def sync(self, claim: ResourceClaim, entries: Sequence[Entry]) -> bool:
        """Works on the pending grants. Returns whether the node has all that the claim says."""
        pending = [entry for entry in entries if entry[1].pending]
        keys = {_key(entry) for entry in pending}
        self._answers = {key: each for key, each in self._answers.items() if key in keys}
        self._troubled_since = {key: each for key, each in self._troubled_since.items() if key in keys}
        now = time.monotonic(), self._suspender.prepared.phase
        self._first_seen = {key: self._first_seen.get(key, now) for key in keys}

        undecided = [entry for entry in pending if not self.to(entry)]
        together = [entry for entry in undecided if changes_suspension(entry[1].grant)]
        for entry in undecided:
            if entry not in together:
                await self._decide_resize(claim, entry)
        if together:
            await self._decide_suspension(claim, together)

        decided = [
            (entry[0], entry[1].with_condition(answer) if (answer := self.to(entry)) else entry[1])
            for entry in entries
        ]
        settled = [
            not status.pending and await self._restore(claim, device, status) for device, status in decided
        ]
        if any(status.pending for _, status in decided):
            return False
        return await self._resume_unless_suspended([status for _, status in decided]) and all(settled)

    async def _decide_resize(self, claim: ResourceClaim, entry: Entry) -> None:
        device, size = entry[0], entry[1].grant.figures
        try:
            config.require_under_class_limit(claim, device, size)
            if await self._context.state.resize(device.id, size):
                message = f"it has {in_words(size.memory, size.compute)} of {device.name}"
                self._answer([entry], "True", RESIZED, message)
        except GrantRefused as refusal:
            if self._refuse([entry], refusal):
                log.warning("refused to resize claim %s: %s", claim.key, refusal)
                self._context.node.events.warn(CLAIMS, claim, NodeEvent.RESIZE_REFUSED, str(refusal))

    async def _decide_suspension(self, claim: ResourceClaim, entries: Sequence[Entry]) -> None:
        """Gives all the grants one answer, since a claim is suspended and resumed whole."""
        grant, suspender = entries[0][1].grant, self._suspender
        tally = self._context.suspends if grant.suspension else self._context.resumes
        try:
            done = await (
                suspender.suspend(grant, grant.suspension.cause) if grant.suspension else suspender.resume()
            )
        except GrantRefused as refusal:
            if self._refuse(entries, refusal):
                log.info(
                    "refused to %s claim %s: %s",
                    "suspend" if grant.suspension else "resume",
                    claim.key,
                    refusal,
                )
                tally.results.labels(refusal.reason).inc()
            return
        if not done:
            if not grant.suspension:  # But a suspension that keeps being undone is not tried for ever.
                self._troubled_since.pop(_key(entries[0]), None)
            return
        reason = AppliedReason.SUSPENDED if grant.suspension else AppliedReason.RESUMED
        message = "its GPU state is in its pod's memory" if grant.suspension else "it is back on its GPU"
        self._answer(entries, "True", reason, message)
        # Neither a change of cause, nor a grant that confirms the node's own resume, is a new event.
        if (self._first_seen[_key(entries[0])][1] is Phase.SUSPENDED) != bool(grant.suspension):
            tally.results.labels(reason).inc()
            tally.durations.observe(self.pending_for(entries[0]))

    def _refuse(self, entries: Sequence[Entry], refusal: GrantRefused) -> bool:
        """Answers with a refusal and returns True, unless what is in the way may yet pass."""
        now = time.monotonic()
        since = self._troubled_since.setdefault(_key(entries[0]), now)
        if refusal.retryable and now - since < self._context.patience:
            return False
        self._answer(entries, "False", refusal.reason, str(refusal))
        return True

    def _answer(self, entries: Sequence[Entry], applied: str, reason: str, message: str) -> None:
        self._suspender.delay = ""
        for entry in entries:
            self._answers[_key(entry)] = Condition(
                type=APPLIED,
                status=applied,
                reason=reason,
                message=message,
                last_transition_time=timestamp(),
                observed_generation=entry[1].grant.generation,
            )

    async def _restore(self, claim: ResourceClaim, device: PreparedDevice, status: GrantStatus) -> bool:
        """Gives back room beyond the size in force, which a refused grant or a crash may have left."""
        now, size = self._suspender.prepared.device(device.id), status.in_force
        if not status.grant.generation or now is None or now.kind != "slice":
            return True
        try:
            if now != config.resized(now, size, self._context.node.offers):
                config.require_under_class_limit(claim, now, size)
                await self._context.state.resize(now.id, size)
        except GrantRefused:
            return False
        return True

    async def _resume_unless_suspended(self, statuses: Sequence[GrantStatus]) -> bool:
        """Resumes a claim that no grant suspends, as when the agent finished after the node had refused.

        The reverse is not put right: a claim that the node has resumed by itself waits for a new grant.
        """
        if self._suspender.prepared.phase is Phase.RUNNING or any(e.suspension_in_force for e in statuses):
            self._suspender.delay = ""
            return True
        with suppress(GrantRefused):
            return await self._suspender.resume()
        return False
