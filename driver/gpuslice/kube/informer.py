"""Keeps a local copy of some objects current, by a list and a watch."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing
from typing import Generic, NoReturn, TypeVar

from gpuslice.api.meta import Object
from gpuslice.backoff import Backoff
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Expired, NotFound
from gpuslice.kube.kinds import Kind

T = TypeVar("T", bound=Object)

log = logging.getLogger(__name__)

_BACKOFF = Backoff(initial=0.2, maximum=5.0)
_END_OF_TIME = 1 << 63


class Informer(Generic[T]):
    """Holds `objects` by `namespace/name`. They never go back in time, and outlast outages.

    `on_change(old, new)` is called after each change: `old` is None for a new object, and `new` for one
    that has gone. An object replaced by another of the same name is a removal and then an addition.
    An `optional` kind is a custom resource that may be installed or removed at any time.
    """

    def __init__(
        self,
        client: Client,
        kind: Kind[T],
        on_change: Callable[[T | None, T | None], None] = lambda old, new: None,
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
        optional: bool = False,
        backoff: Backoff = _BACKOFF,
    ) -> None:
        self.objects: dict[str, T] = {}
        self.synced = asyncio.Event()
        self.served = False
        self._optional = optional
        self._backoff = backoff
        self._client = client
        self._kind = kind
        self._on_change = on_change
        self._namespace = namespace
        self._selectors = {"fields": fields, "labels": labels}
        self._version = 0  # Every change up to this one has been seen.

    async def run(self) -> NoReturn:
        failures, must_list, clock = 0, True, asyncio.get_running_loop().time
        while True:
            try:
                if must_list:
                    await self._list()
                    must_list = False
                opened = clock()
                await self._watch()
                failures = 0
                if clock() - opened > self._backoff.initial:  # It ran its course, so nothing is wrong.
                    continue
            except Expired:
                must_list, failures = True, failures + 1
            except ApiError as error:
                if self._optional and isinstance(error, NotFound):
                    self._withdraw()
                    must_list = True
                else:
                    log.warning("watching %s: %s", self._kind.plural, error)
                # A server restored from a backup says that our version lies in its future.
                must_list |= "Too large resource version" in str(error)
                failures += 1
            await asyncio.sleep(self._backoff.delay(failures + 1) * random.uniform(0.5, 1))

    def observe(self, item: T) -> None:
        """Takes in the reply to a write or a get, so that the caller need not wait for the watch."""
        if _version(item) > self._version:
            self.update(item.key, item, _version(item))

    def update(self, key: str, new: T | None, version: int) -> None:
        """Records what `key` was at `version`, unless something later is known."""
        old = self.objects.get(key)
        if old is not None and (
            _version(old) > version or (new is not None and _version(old) == _version(new))
        ):
            return
        if old is not None and (new is None or new.metadata.uid != old.metadata.uid):
            del self.objects[key]
            self._tell(key, old, None)
            old = None
        if new is not None:
            self.objects[key] = new
            self._tell(key, old, new)

    def _tell(self, key: str, old: T | None, new: T | None) -> None:
        try:
            self._on_change(old, new)
        except Exception:  # Every restart would meet the same object, so it must not end the watch.
            log.exception("could not take in %s %s", self._kind.name, key)

    def _withdraw(self) -> None:
        self.served = False
        for key in list(self.objects):
            self.update(key, None, _END_OF_TIME)
        self.synced.set()

    async def _list(self) -> None:
        items, version = await self._client.list(self._kind, self._namespace, **self._selectors)
        # If the server's history was rewound, what we hold is not later than the list but simply wrong.
        as_of = int(version) if int(version) >= self._version else _END_OF_TIME
        self._version = int(version)
        for key in self.objects.keys() - {item.key for item in items}:
            self.update(key, None, as_of)
        for count, item in enumerate(items, 1):
            self.update(item.key, item, as_of)
            if count % 500 == 0:
                await asyncio.sleep(0)  # A long list must not hold up the lease or the webhook.
        self.served = True
        self.synced.set()

    async def _watch(self) -> None:
        changes = self._client.watch(self._kind, str(self._version), self._namespace, **self._selectors)
        async with aclosing(changes):
            async for change in changes:
                self._version = int(change.version)
                if change.object is not None:
                    new = None if change.type == "DELETED" else change.object
                    self.update(change.object.key, new, self._version)


def _version(item: Object) -> int:
    # Versions of one kind are ordered numbers: always so with etcd, and promised from Kubernetes 1.35.
    return int(item.metadata.resource_version)
