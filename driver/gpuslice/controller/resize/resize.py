"""Answers the annotation `gpuslice.dev/resize`: with a grant, with why it must wait, or with a refusal."""

import logging
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.grant import GRANTED, current_request
from gpuslice.api.meta import Condition
from gpuslice.api.names import RESIZE
from gpuslice.api.resizing import read_resize
from gpuslice.api.resource import ResourceClaim
from gpuslice.controller.informers import Work
from gpuslice.controller.resize.grants import Amendment, GrantWriter, granted_condition
from gpuslice.kube.clock import Clock
from gpuslice.kube.kinds import CLAIMS, PODS
from gpuslice.scheduling.reasons import GrantReason, Reason, Status
from gpuslice.scheduling.resize import Slice, SliceChange, slices_of

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_PAUSE_FOR = 10  # times as long as the reviews of the claims that still wait took
# Many times what a rebalancing takes to keep a provisional grant or put it back.
_ABANDONED_SECONDS = 120.0
_WAITS = (GrantReason.NO_ROOM, GrantReason.OVER_QUOTA)
_WITHDRAWN = Status(GrantReason.REFUSED, "the request was withdrawn")


class Resizer:
    """Answers each annotation once, so that it neither undoes a rebalancing nor repeats a refusal."""

    def __init__(self, grants: GrantWriter, clock: Clock) -> None:
        self.answers: Counter[str] = Counter()
        self.waiting: dict[str, None] = {}
        """The keys of the claims that are reviewed again when room may have been freed."""
        self._grants, self._clock = grants, clock
        self._informers, self._work = grants.informers, grants.inbox.work
        self._retry_waiting_at = 0.0
        self._retry_at: dict[str, float] = {}
        self._provisional: dict[str, tuple[list[int], float]] = {}  # Generations, and since when they stand.

    def claim_changed(self, claim: ResourceClaim, *, failed: bool = False) -> None:
        """Has an allocated claim reviewed: at once, or in a while if a write to it has just `failed`."""
        if failed:
            self._retry_at[claim.key] = self._clock.now() + _RETRY_SECONDS
        self._work.add(Work.RESIZE, claim.key)

    def room_changed(self) -> None:
        """Has the waiting claims reviewed again, but seldom enough that they never crowd out scheduling."""
        self._work.add_at(self._retry_waiting_at, Work.RETRY_RESIZES)

    def retry_waiting(self) -> None:
        if self._clock.now() < self._retry_waiting_at:
            self.room_changed()
            return
        waiting, self.waiting = self.waiting, {}
        for key in waiting:
            self._work.add(Work.RESIZE, key)

    def review(self, key: str) -> None:
        if not self._grants.queue.has_completed_a_cycle:  # Until then, no reservation is known.
            self.waiting[key] = None
            return
        if self._retry_at.get(key, 0) > self._clock.now():
            self._work.add_at(self._retry_at[key], Work.RESIZE, key)
            return
        self._retry_at.pop(key, None)
        self.waiting.pop(key, None)
        claim, before = self._informers.claims.objects.get(key), self._provisional.pop(key, None)
        if claim and not self._grants.cache.is_assumed(claim):
            started = self._clock.now()
            try:
                self._review(claim, before)
            except Exception:  # A bug that one claim provokes must not stop all the others.
                log.exception("could not decide on the resizing of ResourceClaim %s", key)
            if key in self.waiting:
                spent = self._clock.now() - started
                self._retry_waiting_at = max(self._retry_waiting_at, started) + _PAUSE_FOR * spent

    def _review(self, claim: ResourceClaim, before: tuple[list[int], float] | None) -> None:
        slices, seen = slices_of(claim), self._grants.annotations_of(claim, RESIZE)
        if not slices or any(each.status.pending for each in slices):
            return
        if any(each.status.grant.provisional for each in slices):
            self._end_if_abandoned(claim, slices, before)
            return
        if any(each.status.grant.joint for each in slices):
            self._grants.start(_concluded(slices))
            return
        last, said = slices[0].status.grant, slices[0].status.condition(GRANTED) or Condition()
        (asked, fresh), same = current_request(seen, last.seen, last.asked), seen == last.seen
        if not fresh and said.reason not in _WAITS:
            if not same:  # So that the same words, written again, are a new request.
                self._grants.start(
                    [Amendment(each, replace(each.status.grant, seen=seen)) for each in slices]
                )
            return
        changes, refusal = self._judge(slices, asked)
        if refusal and refusal.reason in _WAITS:
            self.waiting[claim.key] = None
            if same and said.reason == refusal.reason:
                return
        said = (
            granted_condition(refusal.message, refusal.reason)
            if refusal
            else granted_condition(f"{asked} is granted")
        )
        grants = [(each, each.status.grant) for each in slices]
        if refusal is None:
            moving = {each.result.share_id for each, figures in changes if figures != each.status.in_force}
            joint = moving if len(moving) > 1 else set()
            grants = [
                (each, replace(each.grant_for(figures), joint=each.result.share_id in joint))
                for each, figures in changes
            ]
        self._grants.start(
            [Amendment(each, replace(grant, asked=asked, seen=seen), said) for each, grant in grants]
        )
        if asked:
            self.answers[
                "granted" if refusal is None else "waiting" if refusal.reason in _WAITS else "refused"
            ] += 1
        if refusal and asked:
            reason = Reason.RESIZE_WAITS if refusal.reason in _WAITS else Reason.RESIZE_REFUSED
            self._grants.events.warn(CLAIMS, claim, reason, refusal.message)
            for pod in self._informers.users(claim):
                self._grants.events.warn(PODS, pod, reason, refusal.message)

    def _end_if_abandoned(
        self, claim: ResourceClaim, slices: Sequence[Slice], before: tuple[list[int], float] | None
    ) -> None:
        """Ends a provisional grant whose pod is no longer a rank, or its old room would stay uncharged."""
        generations, now = [each.status.grant.generation for each in slices], self._clock.now()
        since = before[1] if before and before[0] == generations else now
        if now - since < _ABANDONED_SECONDS:
            self._provisional[claim.key] = generations, since
            self._work.add_at(since + _ABANDONED_SECONDS, Work.RESIZE, claim.key)
        else:
            self._grants.start(
                [Amendment(each, replace(each.status.grant, provisional=False)) for each in slices]
            )

    def _judge(self, slices: Sequence[Slice], asked: str) -> tuple[list[SliceChange], Status | None]:
        if not asked:
            return [], _WITHDRAWN
        try:
            resize = read_resize(asked)
        except BadInput as error:
            return [], Status(GrantReason.REFUSED, f"ResourceClaim {slices[0].claim.key}: {error}")
        changes = [(each, each.size_after(resize)) for each in slices]
        return changes, self._grants.check(changes)


def _concluded(slices: Sequence[Slice]) -> list[Amendment]:
    """Concludes a claim whose node has answered for all slices. If it refused one, all are put back."""
    answers = (each.status.answer for each in slices if each.status.grant.joint)
    refusal = next((answer for answer in answers if answer and answer.status != "True"), None)
    said = refusal and granted_condition(
        f"no slice changes, since one cannot: {refusal.message}", GrantReason.REFUSED
    )
    amendments = []
    for each in slices:
        grant = each.status.grant
        settled = each.grant_for(grant.before) if refusal and grant.joint else grant
        amendments.append(Amendment(each, replace(settled, joint=False), said))
    return amendments
