"""Every change to some kinds, in the order in which they were stored, though the API server restarts.

Kubernetes promises neither that, nor that versions are numbers. A sandbox has one etcd, whose revisions
they are, so changes to different kinds can be put in order, and any recent revision can be listed.
"""

import asyncio
import heapq
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from e2e.chaos.api import Api, Refused, Unreachable, path

Objects = dict[str, dict]
"""By UID."""


@dataclass(frozen=True, order=True)
class Event:
    revision: int
    at: float
    resource: str = field(compare=False)
    deleted: bool = field(compare=False)
    object: dict = field(compare=False)


class Watch:
    """`heard` gets each event as it comes. `ordered` gets it once no earlier one can come."""

    def __init__(
        self,
        api: Api,
        resources: Iterable[str],
        heard: Callable[[Event], None],
        ordered: Callable[[Event], None],
    ) -> None:
        self._api, self._heard, self._ordered = api, heard, ordered
        self._objects: dict[str, Objects] = {resource: {} for resource in resources}
        self._reached = dict.fromkeys(self._objects, 0)
        self._held: list[Event] = []
        self.seen = self.recovered = 0

    async def start(self) -> None:
        for resource in self._objects:
            revision, objects = await self._list(resource)
            for each in sorted(objects.values(), key=_revision):
                self._take(resource, _revision(each), False, each)
            self._reach(resource, revision)

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, self._objects))

    def flush(self, older_than: float) -> bool:
        """For when all is still, and no later event will show that none is missing. True if none is left."""
        while self._held and self._held[0].at < older_than:
            self._ordered(heapq.heappop(self._held))
        return not self._held

    async def _follow(self, resource: str) -> NoReturn:
        while True:
            query = {"watch": "true", "allowWatchBookmarks": "true"}
            with suppress(Unreachable):
                try:
                    query["resourceVersion"] = str(self._reached[resource])
                    async for line in self._api.lines(path(resource), query):
                        self._read(resource, json.loads(line))
                except Refused as error:
                    if error.status == 410:
                        await self._bridge(resource)
            await asyncio.sleep(0.2)

    def _read(self, resource: str, notice: dict) -> None:
        if notice["type"] == "ERROR":
            raise Refused(notice["object"]["code"], notice["object"]["message"])
        revision = _revision(notice["object"])
        if notice["type"] != "BOOKMARK":
            self._take(resource, revision, notice["type"] == "DELETED", notice["object"])
        self._reach(resource, revision)

    async def _bridge(self, resource: str) -> None:
        """A new API server cannot replay what happened before it started."""

        async def as_of(revision: int) -> Objects:
            return (await self._list(resource, revision))[1]

        then = self._reached[resource], dict(self._objects[resource])
        now = await self._list(resource)
        at = time.monotonic()  # They had all happened by now, however long it takes to put them in order.
        for revision, deleted, changed in await changes_between(then, now, as_of):
            self._take(resource, revision, deleted, changed, at)
            self.recovered += 1
        self._reach(resource, now[0])

    async def _list(self, resource: str, revision: int = 0) -> tuple[int, Objects]:
        exactly = {"resourceVersion": str(revision), "resourceVersionMatch": "Exact"} if revision else {}
        found = await self._api.insist("GET", path(resource), query=exactly)
        return _revision(found), {each["metadata"]["uid"]: each for each in found["items"]}

    def _take(self, resource: str, revision: int, deleted: bool, changed: dict, at: float = 0) -> None:
        if deleted:
            self._objects[resource].pop(changed["metadata"]["uid"], None)
        else:
            self._objects[resource][changed["metadata"]["uid"]] = changed
        event = Event(revision, at or time.monotonic(), resource, deleted, changed)
        self.seen += 1
        heapq.heappush(self._held, event)
        self._heard(event)

    def _reach(self, resource: str, revision: int) -> None:
        self._reached[resource] = max(self._reached[resource], revision)
        while self._held and self._held[0].revision <= min(self._reached.values()):
            self._ordered(heapq.heappop(self._held))


async def changes_between(
    early: tuple[int, Objects], late: tuple[int, Objects], as_of: Callable[[int], Awaitable[Objects]]
) -> list[tuple[int, bool, dict]]:
    """Each change after `early` and up to `late`, as (revision, deleted, object), found by halving.

    It would miss an object that came and went while no other of its kind changed.
    """
    (first, before), (last, after) = early, late
    changed = [each for each in after.values() if _revision(each) > first]
    gone = [each for uid, each in before.items() if uid not in after]
    if last - first <= 1 or not (changed or gone):
        return [(last, False, each) for each in changed] + [(last, True, each) for each in gone]
    middle = (first + last) // 2, await as_of((first + last) // 2)
    return await changes_between(early, middle, as_of) + await changes_between(middle, late, as_of)


def _revision(stored: dict) -> int:
    return int(stored["metadata"]["resourceVersion"])
