"""Suspends and resumes one claim: as its grants say or, if a call waits and nobody answers, by itself.

Nothing here needs the API server. Each step goes by the phase in the checkpoint, so a new plugin carries on
from wherever the last one stopped.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from gpuslice.agent import control
from gpuslice.agent.control import AgentRefused, AgentUnavailable, Phase
from gpuslice.api.grant import Grant, GrantStatus
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import AppliedReason, Cause, SuspensionReason
from gpuslice.kube.waiting import at_most
from gpuslice.plugin.claims import capacity
from gpuslice.plugin.claims.prepared import PreparedClaim, claim_names, phase_of
from gpuslice.plugin.errors import NO_ROOM, NODE_TROUBLE, GrantRefused
from gpuslice.plugin.grants import activity
from gpuslice.plugin.grants.activity import Reading
from gpuslice.plugin.grants.context import UNATTENDED, Context

log = logging.getLogger(__name__)

# A controller that keeps a slice out of free room says so again well within so many times `wake_after`.
_WAITING_FOR_ROOM_FACTOR = 6
_NEEDS_THE_CONTROLLER = {Cause.HELD, *(each for each in Cause if not each.keeps_right)}


def reading_of(status: control.Status) -> Reading:
    return Reading(time.time(), {use.slice.id: use.activity for use in status.slices})


class Suspender:
    """Moves one claim between its phases, and calls `on_change` when there may be news of it."""

    def __init__(self, context: Context, prepared: PreparedClaim, on_change: Callable[[], None]) -> None:
        self.reading = Reading()
        self.statuses: Sequence[GrantStatus] = ()
        """The claim's grants, as they were last seen."""
        self.delay = ""
        """What keeps the claim from resuming, in words for its owner."""
        self._context, self._prepared, self._on_change = context, prepared, on_change
        self._news = asyncio.Event()
        self._asked_in: int | None = None  # The generation for which the agent was last asked to suspend.
        self._could_resume_since: float | None = None
        self._delays: list[Condition] = []  # What the controller had said by then.

    @property
    def prepared(self) -> PreparedClaim:
        """Returns the claim as it is recorded, or as it last was if it has just been unprepared."""
        self._prepared = self._context.state.claims.get(self._prepared.uid, self._prepared)
        return self._prepared

    def notice(self, reading: Reading) -> None:
        self.reading = reading
        self._news.set()

    async def look(self) -> None:
        """Asks the agent afresh, and records the claim's phase. Raises the agent's errors."""
        before, watched = self.prepared.phase, tuple(sorted(self._context.watched))
        self.reading = reading_of(await self._context.state.follow(self.prepared.uid, watched))
        if self.prepared.phase is not before:
            self._on_change()

    async def run(self) -> NoReturn:
        """Keeps the checkpoint's phase true, and resumes the claim for a call that nobody answers."""
        while True:
            self._news.clear()
            with suppress(AgentUnavailable, AgentRefused, GrantRefused):  # The next reading brings us back.
                seen = self.reading.of(self.prepared)
                if seen and phase_of(each.phase for each in seen) is not self.prepared.phase:
                    await self.look()
                await self._resume_if_unattended()
            waits = self._could_resume_since is not None
            await at_most(self._context.wake_after / 10 if waits else None, self._news)

    async def suspend(self, grant: Grant, cause: Cause) -> bool:
        """Takes the next step towards a suspension, and returns whether it is done. Raises `GrantRefused`."""
        state, uid = self._context.state, self.prepared.uid
        try:
            if not self.prepared.suspended:
                await self.look()
            if self.prepared.phase is Phase.RUNNING:
                self._require_suspendable(grant, cause)
                await state.suspend(uid, cause, _must_be_idle_for(grant, cause))
                self._asked_in = grant.generation
            elif self.prepared.suspended:
                await state.suspend(uid, cause)
        except (AgentUnavailable, AgentRefused) as error:
            message = f"{error}: check the gpuslice-node pod on {self._context.node.name}"
            raise GrantRefused(NODE_TROUBLE, message, retryable=True) from error
        return self.prepared.suspended

    async def resume(self) -> bool:
        """Takes the next step towards running, and returns whether the claim runs.

        It raises `GrantRefused` only if the room is held by pods that are not ending, which the controller
        must deal with. All other trouble is waited out, since the claim's state is safe meanwhile.
        """
        self.delay = ""
        try:
            if self.prepared.suspended:
                await self._context.state.resume(self.prepared.uid)
            if self.prepared.phase is not Phase.RUNNING:
                await self.look()
        except (AgentUnavailable, AgentRefused) as error:
            self.delay = f"{error}: check the gpuslice-node pod on {self._context.node.name}"
            return False
        except GrantRefused as refusal:
            self.delay = str(refusal)
            if refusal.reason == NO_ROOM and not self._fits_beside(self._lasting_claims()):
                raise
        return self.prepared.phase is Phase.RUNNING

    def _require_suspendable(self, grant: Grant, cause: Cause) -> None:
        """Raises `GrantRefused` if the agent is not to be asked, or has been and left the claim running."""
        prepared, asked = self.prepared, self._asked_in == grant.generation
        obstacle, message = activity.obstacle(prepared, self.reading)
        if obstacle and not any(each.pending for each in self.reading.of(prepared)):
            raise GrantRefused(obstacle, message)
        idle_for = min((each.idle_for for each in self.reading.of(prepared)), default=0)
        if idle_for < _must_be_idle_for(grant, cause):
            raise GrantRefused(AppliedReason.NOT_IDLE, "it has made a CUDA call since it was found idle")
        if self._context.stopping:
            raise GrantRefused(NODE_TROUBLE, "the node's plugin is stopping", retryable=True)
        self._context.node.require_healthy(device.uuid for device in prepared.devices)
        if asked:
            self._asked_in = None
            raise GrantRefused(NODE_TROUBLE, message or "the agent left it running", retryable=True)

    async def _resume_if_unattended(self) -> None:
        prepared, now = self.prepared, time.monotonic()
        delays = [each for status in self.statuses if (each := status.wake_delay)]
        if delays != self._delays:
            self._delays, self._could_resume_since = delays, None
        said = {each.reason for each in delays}
        if not (
            prepared.suspended
            and activity.waiting_since(prepared, self.reading) is not None
            and prepared.cause not in _NEEDS_THE_CONTROLLER
            and said <= {SuspensionReason.WAITING_FOR_ROOM}
            and self._fits_beside(list(self._context.state.claims.values()))
        ):
            self._could_resume_since = None
            return
        since = self._could_resume_since = self._could_resume_since or now
        factor = _WAITING_FOR_ROOM_FACTOR if said else 1
        if now - since >= self._context.wake_after * factor:
            await self._context.state.resume(prepared.uid)
            log.warning("resuming claim %s, for whose call the controller has done nothing", prepared.key)
            self._context.resumes.results.labels(UNATTENDED).inc()
            self._on_change()

    def _fits_beside(self, claims: Sequence[PreparedClaim]) -> bool:
        try:
            capacity.require_room_to_resume(self.prepared, claims, self._context.node.offers)
        except GrantRefused:
            return False
        return True

    def _lasting_claims(self) -> list[PreparedClaim]:
        """Returns the claims that are not about to give up their room."""
        used = {
            f"{pod.metadata.namespace}/{name}"
            for pod in self._context.pods.values()
            if not pod.finished and not pod.metadata.deletion_timestamp
            for name in claim_names(pod)
        }
        claims = self._context.state.claims.values()
        return [each for each in claims if each.key in used and each.phase is not Phase.SUSPENDING]


def _must_be_idle_for(grant: Grant, cause: Cause) -> float:
    """Returns the seconds in which a claim that is suspended for idleness must have made no call."""
    if cause is not Cause.IDLE:
        return 0
    seen = grant.activity and grant.activity.idle_since
    return max(grant.watch_idle or 0, time.time() - seen - 2 * activity.JITTER_SECONDS if seen else 0)
