"""Collects the ledger's events. The scheduler's task only notes each change, and they are read later."""

import asyncio
import copy
import dataclasses
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from gpuslice.accounting.charges import Batch, Change, Charges, series_of, waited
from gpuslice.accounting.events import Event, Evicted
from gpuslice.accounting.steps import Steps
from gpuslice.api.core import Pod
from gpuslice.api.resource import ResourceClaim
from gpuslice.controller.pods import PendingPods
from gpuslice.controller.status.evictions import EvictionCounts
from gpuslice.controller.status.pods import PodStatusWriter
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import CacheChanges
from gpuslice.scheduling.workload import AdmittedWorkload

log = logging.getLogger(__name__)


class UsageFeed:
    def __init__(self, cache: Cache, pods: PendingPods, statuses: PodStatusWriter, clock: Clock) -> None:
        self.charges = Charges(cache.costs)
        self.events: list[Event] = []
        """What has happened since the ledger's last checkpoint."""
        self.listing = True
        """Whether the changes are still those of a new leader's first list."""
        self._cache, self._pods, self._statuses, self._clock = cache, pods, statuses, clock
        self._changes: deque[Batch] = deque()
        self._unwritten: dict[str, ResourceClaim] = {}  # By uid.
        self._reading = asyncio.Lock()
        self._not_before = 0

    def now(self) -> int:
        return max(int(self._clock.now() * 1000), self._not_before)

    def continue_from(self, instant: int) -> None:
        """Keeps `now` from lying before what an earlier leader, whose clock may be ahead, has counted."""
        self._not_before = instant

    def follow(self, changes: CacheChanges) -> None:
        is_assumed, workloads = self._cache.is_assumed, self._cache.workloads
        if changes.charges:
            claims = (claim for _, new in changes.charges if new for claim in new.running.claims)
            unwritten = {claim.metadata.uid: claim for claim in claims if is_assumed(claim)}
            self._unwritten |= unwritten
            kept = [(old, new and _as_it_is(new)) for old, new in changes.charges]
            self._changes.append(Batch(kept, self.now(), self.listing, unwritten.keys()))
        # The cache changes nothing when a write turns out as it had assumed.
        if written := {uid for uid, claim in self._unwritten.items() if not is_assumed(claim)}:
            again: dict[str, Change] = {}
            for claim in map(self._unwritten.pop, sorted(written)):
                if workloads.claim(claim.key) and (found := workloads.of_claim(claim)):
                    found = workloads.by_key[found.elastic_in or found.key]
                    again[found.key] = workloads.whole(found), _as_it_is(workloads.whole(found))
            batch = Batch(list(again.values()), self.now(), False, set(self._unwritten), written)
            self._changes.append(batch)

    async def catch_up(self) -> None:
        """Returns once `events` and `charges` show every change that was noted before the call."""
        async with self._reading:
            await in_turns(self._read(len(self._changes)))
        while self.charges.errors:
            claim, error = self.charges.errors.pop()
            log.error("the GPU time of claim %s is not recorded", claim, exc_info=error)

    def still_waiting(self, until: int) -> Steps[list[Event]]:
        """Tells of the pods that wait for GPUs. One that has another's scheduling gate does not."""
        waits: list[Event] = []
        for key, state in self._pods.states.copy().items():
            if state.pod.spec.resource_claims and (state.member or self._statuses.reason_of(key)):
                queue = state.member.queue if state.member else self._cache.queue_charged(state.pod, ())
                waits.append(waited(state.pod, queue, until))
            yield
        return waits

    def _read(self, count: int) -> Steps[None]:
        for _ in range(count):
            events = yield from self.charges.follow(self._changes.popleft())
            self.events += events


def _as_it_is(workload: AdmittedWorkload) -> AdmittedWorkload:
    """Returns a copy to read later, since the cache replaces a workload's lone claim in place."""
    return dataclasses.replace(workload, running=copy.copy(workload.running))


class RecordedEvictions(EvictionCounts):
    """Counts evictions, and records each in the history of usage."""

    def __init__(self, cache: Cache, feed: UsageFeed) -> None:
        super().__init__(cache)
        self._feed = feed

    @contextmanager
    def evicting(self, pod: Pod, reason: str) -> Iterator[None]:
        admitted = self._cache.workloads.of_pod(pod)
        model = min(admitted.charged.in_full, default="") if admitted else ""
        series = series_of(pod, self._cache.queue_charged(pod, ()), model)
        with super().evicting(pod, reason):
            yield
        self._feed.events.append(Evicted(self._feed.now(), series))
