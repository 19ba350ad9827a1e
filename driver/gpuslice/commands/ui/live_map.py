"""Keeps the watch of `top` current for the map, and asks the plugins only while somebody looks at it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from gpuslice.api.errors import GpusliceError
from gpuslice.api.receipt import receipt_of
from gpuslice.api.usage import NamespaceUsage
from gpuslice.commands.diagnosis.own_usage import queue_among, read_usages
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.top.cluster_watch import ClusterWatch
from gpuslice.commands.top.snapshot import Slice
from gpuslice.commands.ui.map_view import Filter, Map, map_of
from gpuslice.kube.client import Client
from gpuslice.kube.kinds import QUEUES

_ROUND_SECONDS = 2
_QUEUES_SECONDS = 10
# After this long with nobody looking, a look counts as a first one.
_STALE_SECONDS = 30
# A first look waits this long for use to be measured, and then shows what there is.
_FIRST_ROUND_SECONDS = 1


class LiveMap:
    def __init__(self, client: Client, own_namespace: str, namespace: Callable[[], Awaitable[str]]) -> None:
        self._client, self._own_namespace, self._namespace = client, own_namespace, namespace
        self._watch: ClusterWatch | None = None
        self._opening = asyncio.Lock()
        self._wanted, self._measured = asyncio.Event(), asyncio.Event()
        self._in_view: set[str] = set()
        self._usages: dict[str, NamespaceUsage] = {}
        self._parents: dict[str, str] = {}
        self._queues_due = self._viewed_at = 0.0

    async def run(self) -> NoReturn:
        await self._wanted.wait()
        assert self._watch is not None
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.follow())
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                in_view, self._in_view = self._in_view, set()
                with suppress(GpusliceError, msgspec.DecodeError):  # `view` meets the same, and reports it.
                    # The first round asks every plugin, so that the totals are whole.
                    await self._watch.measure(in_view if self._measured.is_set() else None)
                self._measured.set()
                await asyncio.sleep(_ROUND_SECONDS)

    async def view(self, wanted: Filter) -> Map:
        watch = await self._opened()
        await self._read_queues(watch.namespace)
        if time.monotonic() > self._viewed_at + _STALE_SECONDS:
            self._measured.clear()
        self._viewed_at = time.monotonic()
        self._wanted.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._measured.wait(), _FIRST_ROUND_SECONDS)

        def queue_of(node: str, held: Slice) -> str:
            receipt = receipt_of(watch.claim(node, f"{held.namespace}/{held.claim}"))
            usage, asked = self._usages.get(held.namespace), receipt.queue if receipt else ""
            queue = usage and (queue_among(usage, asked) or queue_among(usage, ""))
            return queue.name if queue else asked

        notes = list(watch.missing()) if self._measured.is_set() else []
        found = map_of(watch.nodes(), wanted, queue_of, self._parents, notes)
        self._in_view.update(node.name for node in found.nodes)
        return found

    async def _opened(self) -> ClusterWatch:
        async with self._opening:
            if self._watch is None:
                watch = ClusterWatch(self._client, self._own_namespace, await self._namespace())
                await watch.open()
                self._watch = watch
        return self._watch

    async def _read_queues(self, namespace: str) -> None:
        if time.monotonic() < self._queues_due:
            return
        reader = ClusterReader(self._client)
        self._usages = await if_allowed(read_usages(reader, namespace)) or {}
        queues = await if_allowed(reader.list_all(QUEUES)) or {}
        self._parents = {q.name: q.parent for each in self._usages.values() for q in each.queues if q.name}
        self._parents |= {name: queue.spec.parent for name, queue in queues.items()}
        self._queues_due = time.monotonic() + _QUEUES_SECONDS
