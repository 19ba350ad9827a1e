"""Notes when claims change while this replica stands by, for the leader and for its own next term."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import msgspec

from gpuslice.accounting.sightings import Sighting, Sightings, sightings_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.backoff import Backoff
from gpuslice.kube.client import Client
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import CLAIMS
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.quota.cost import CostModel

PATH = "/sightings"
MAX_SIGHTINGS = 20_000
_KEPT_FOR, _TOLD_FOR = 3_600_000, 120_000
# Claims are released as soon as an API server is back, and one watch that is quick to return costs it little.
_BACKOFF = Backoff(initial=0.2, maximum=0.5)
_OVERLAP_SECONDS = 2


class Witness:
    def __init__(self, now: Callable[[], float]) -> None:
        self.seen = deque[Sighting](maxlen=MAX_SIGHTINGS)
        self._now, self._costs = now, CostModel(Cluster())
        self._leads, self._stands_by = asyncio.Event(), asyncio.Event()

    async def run(self, client: Client) -> NoReturn:
        while True:
            await self._watch(client)
            await self._stands_by.wait()

    async def rest(self, once: asyncio.Event) -> None:
        """Stops watching from when the leader's own list is there until it is cancelled, to save memory."""
        await once.wait()
        await asyncio.sleep(_OVERLAP_SECONDS)
        try:
            self._stands_by.clear()
            self._leads.set()
            await asyncio.sleep(_KEPT_FOR / 1000)
            self.seen.clear()
            await asyncio.Future()
        finally:
            self._leads.clear()
            self._stands_by.set()

    def see(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        now = int(self._now() * 1000)
        self.seen += sightings_of(old, new, now, self._costs)
        while self.seen and self.seen[0].at < now - _KEPT_FOR:
            self.seen.popleft()

    def report(self) -> bytes:
        now = int(self._now() * 1000)
        return msgspec.json.encode(Sightings(now, [each for each in self.seen if each.at > now - _TOLD_FOR]))

    async def _watch(self, client: Client) -> None:
        def changed(old: ResourceClaim | None, new: ResourceClaim | None) -> None:
            if informer.synced.is_set():  # The first list does not say when anything began.
                self.see(old, new)

        informer = Informer(client, CLAIMS, changed, backoff=_BACKOFF)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(informer.run())
            await self._leads.wait()
            watching.cancel()
        informer.objects.clear()
