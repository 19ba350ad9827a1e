"""Keeps a claim's grants in step with its queue's policies, its owner's requests and its node's reports."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gpuslice.api.names import SUSPEND
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause, SuspensionReason
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.informers import Work
from gpuslice.controller.node_health import NodeHealth
from gpuslice.controller.resize.grants import GrantWriter
from gpuslice.controller.suspension.claims import WatchedClaims
from gpuslice.controller.suspension.evictions import SliceEvictions
from gpuslice.controller.suspension.idle import IdleReviewer
from gpuslice.controller.suspension.waker import Waker
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.decision import CacheChanges, Preempt
from gpuslice.scheduling.reasons import ClusterEvent, Reason
from gpuslice.scheduling.suspension.draft import Draft
from gpuslice.scheduling.suspension.idle import watch_idle
from gpuslice.scheduling.suspension.requests import answer_request
from gpuslice.scheduling.workload import AdmittedWorkload

log = logging.getLogger(__name__)

_HELD = f"it is held by {SUSPEND}: run gpuslice resume"


class Suspender:
    """Takes all that concerns suspension from the scheduler's task. A claim with no policy costs nothing."""

    def __init__(self, grants: GrantWriter, evictor: Evictor, health: NodeHealth, clock: Clock) -> None:
        self._grants, self._cache, self._work, self._clock = grants, grants.cache, grants.inbox.work, clock
        self.claims = claims = WatchedClaims(grants, clock)
        evictions = SliceEvictions(grants.cache, evictor, clock)
        self._waker = Waker(grants, claims, evictions, clock)
        self._idle = IdleReviewer(grants, claims, evictions, health, clock)

    def claim_changed(self, claim: ResourceClaim) -> None:
        """Has a claim reviewed that has changed or gone, if it is watched or asked to be suspended."""
        annotated = (SUSPEND in e.metadata.annotations for e in (claim, *self._grants.informers.users(claim)))
        if claim.status.devices or claim.key in self.claims.notes or any(annotated):
            self._work.add(Work.SUSPENSION, claim.key)

    def follow(self, changes: CacheChanges) -> None:
        """Has the claims and the GPUs reviewed that these changes of the cache bear on."""
        cache, tree = self._cache, self._cache.usage.tree
        for queue in changes.policies:
            self._enqueue(cache.workloads.by_queue.get(queue, ()))
        for old, new in changes.charges:
            if old and not new:
                self._work.forget(Work.IDLE, old.key)
            if new and any(tree.watches(p.charged.queue) for e in (old, new) if e for p in e.parts):
                self._workload_changed(old, new)
        for device in changes.gpus:
            self._work.add(Work.WAKE, device)
            for each in cache.slices.gpu(device).slices:
                notes = self.claims.notes.get(each.claim.key)
                if (each.role is Role.BORROWER) != bool(notes and notes.borrows):
                    self._work.add(Work.SUSPENSION, each.claim.key)
        if changes.events & (ClusterEvent.DEVICE_FREED | ClusterEvent.INVENTORY_CHANGED):
            self._waker.room_changed()

    def suspend_victims(self, decision: Preempt) -> None:
        """Has the claims suspended that a pending workload needs. If one is not, its next attempt evicts."""
        for each in decision.suspensions:
            self._work.add(Work.SUSPENSION, each.claim.key)

    def resume_borrowers(self) -> None:
        """Resumes slices that have no right to their room, now that pending workloads have had their turn."""
        for device in self._waker.take_deferred():
            with _surviving(device):
                self._waker.review(device, after_cycle=True)
            self._cache.refresh(self._clock.now())

    def do(self, work: Work, key: Any) -> None:
        with _surviving(key):
            match work:
                case Work.WAKE:
                    self._waker.review(key)
                case Work.RETRY_WAKES:
                    self._waker.retry()
                case Work.IDLE:
                    self._idle.review(key)
                case _:
                    self._review(key)

    def _workload_changed(self, old: AdmittedWorkload | None, new: AdmittedWorkload) -> None:
        """Reviews only what has joined a workload that stays in its queues, since a gang may be vast."""
        stays = old and [e.charged.queue for e in old.parts] == [e.charged.queue for e in new.parts]
        for claim in new.running.claims:
            if not (stays and claim.key in self.claims.notes):
                self._work.add(Work.SUSPENSION, claim.key)
        if new.running.claims:
            self._idle.enqueue(new.running.claims[0])

    def _enqueue(self, workloads: Iterable[AdmittedWorkload]) -> None:
        for claim in (claim for each in workloads for claim in each.running.claims):
            self._work.add(Work.SUSPENSION, claim.key)

    def _review(self, key: str) -> None:
        slices = self._cache.slices
        if key not in slices.waiting:
            self._waker.forget(key)
        if slices.waiting:  # This may be one of them, or a slice that one of them waits for.
            self._waker.room_changed()
            for device in slices.gpus_of(key):
                self._work.add(Work.WAKE, device)
        if (draft := self.claims.read(key)) is None:
            return
        seen = self._grants.annotations_of(draft.claim, SUSPEND)
        if draft.is_settled:
            draft = self._decide(draft, seen)
        notes = self.claims.notes[key]
        notes.borrows = bool(slices.suspended) and self._borrows(key)
        if is_in_the_way := notes.watch_until > self._clock.now():
            self._work.add_at(notes.watch_until, Work.SUSPENSION, key)
        watch = self._watch_idle(draft, is_needed=notes.borrows or is_in_the_way or any(seen))
        draft = draft.having(watch_idle=watch, borrows=notes.borrows)
        self.claims.write(draft)
        if draft.grant.watch_idle is None and not draft.is_change:
            self.claims.forget(key)
        elif draft.grant.warning or (draft.activity and draft.activity.idle_since is not None):
            self._idle.enqueue(draft.claim)

    def _decide(self, draft: Draft, seen: tuple[str, str]) -> Draft:
        claim, now = draft.claim, self._clock.now()
        if draft.was_resumed_by_node:
            message = f"ResourceClaim {claim.key} was resumed by its node, with its GPU state as it was"
            self.claims.tell(claim, Reason.RESUMED, message)
            return draft.resumed("its node has resumed it", now)
        asked = self._cache.slices.asked.get(claim.key)
        if asked and (draft.suspension is None or draft.suspension.cause is not asked.cause):
            return draft.suspended(asked.cause, asked.message, now)
        draft = answer_request(self._cache, draft, seen, now)
        if draft.statement or draft.suspension is None or claim.key in self._cache.slices.waiting:
            return draft
        users = self._grants.informers.users(claim)
        if (
            draft.suspension.cause is Cause.HELD
            and users
            and all(e.metadata.deletion_timestamp for e in users)
        ):
            return draft.suspended(
                Cause.REQUESTED, "no longer held, since its pod may have work to save", now
            )
        said, has_call = draft.status.wake_delay, draft.activity and draft.activity.waiting_since is not None
        if has_call and draft.suspension.cause is Cause.HELD:
            if said and said.reason == SuspensionReason.HELD:
                return draft
            self.claims.tell(
                claim, Reason.RESUME_WAITS, f"a CUDA call of ResourceClaim {claim.key} waits: {_HELD}"
            )
            return draft.saying(SuspensionReason.HELD, _HELD)
        return draft.saying(SuspensionReason.GRANTED, "suspended, and no CUDA call waits") if said else draft

    def _watch_idle(self, draft: Draft, *, is_needed: bool) -> float | None:
        """Returns the grant's `watch_idle`. A suspended slice stays watched, so its wake is seen."""
        cache, tree = self._cache, self._cache.usage.tree
        workload = cache.workloads.of_claim(draft.claim)
        queue = workload.charged.queue if workload else ""
        is_watched = (
            tree.watches(queue)
            or is_needed
            or draft.suspension
            or draft.was_resumed_by_node
            or (draft.grant.watch_idle is not None and not draft.is_settled)
        )
        return watch_idle(tree.idle.get(queue)) if is_watched else None

    def _borrows(self, key: str) -> bool:
        slices = self._cache.slices
        on_gpus = (each for device in slices.gpus_of(key) for each in slices.gpu(device).slices)
        return any(each.claim.key == key and each.role is Role.BORROWER for each in on_gpus)


@contextmanager
def _surviving(subject: object) -> Iterator[None]:
    """Logs a bug that one claim provokes, which must not stop all the others."""
    try:
        yield
    except Exception:
        log.exception("could not decide on suspending or resuming %s", subject)
