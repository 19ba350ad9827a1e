"""Adds closed pages to the stored hours and days, copies those to their namespaces, and removes old ones.

The cluster's records are the history, and outlast namespaces and queues. A namespace's are only a copy for
its users: nothing is ever read back from them.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuslice.accounting.pages import LENGTH, Page, Period, Unreadable, add_rows, by_namespace, unpack
from gpuslice.accounting.records import DETAILED_UNTIL, EXPIRES, location_of
from gpuslice.accounting.retention import DETAILED_FOR, NAMED, NAMED_LATER, floor
from gpuslice.api.core import Namespace
from gpuslice.api.times import parse_instant
from gpuslice.controller.usage.pacing import in_turns, packed
from gpuslice.controller.usage.store import put
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound, Unavailable
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS, RECORDS

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.02
_RETRY_SECONDS = (2, 15)


class Archive:
    def __init__(self, client: Client, namespaces: Mapping[str, Namespace]) -> None:
        self._client, self._namespaces = client, namespaces

    async def add(self, closed: Sequence[Page]) -> None:
        """Stores pages that were closed together. If it raises or is cut short, it can be repeated."""
        stored = []
        for period, length in LENGTH.items():
            for start in sorted({floor(page.start, length) for page in closed}):
                additions = [page for page in closed if floor(page.start, length) == start]
                try:
                    stored.append(await self._add(period, start, additions))
                except Unreadable as error:
                    name = location_of(period, start, in_namespace=False).record
                    log.error("ClusterGPUUsageRecord %s is left alone, and lacks new usage: %s", name, error)
        for page in stored:
            await self._copy(page)

    async def tidy(self, now: int) -> None:
        """Thins the days that have grown old, and deletes the records that have expired."""
        for kind in (CLUSTER_RECORDS, RECORDS):
            for record in (await self._client.list(kind, labels=f"{EXPIRES}<{now // 1000}")).items:
                with suppress(NotFound):
                    await self._client.delete(kind, record.metadata.name, record.metadata.namespace)
                await asyncio.sleep(_PAUSE_SECONDS)
        aged = await self._client.list(CLUSTER_RECORDS, labels=f"{DETAILED_UNTIL}<{now // 1000}")
        for text in (text for record in aged.items for text in record.data.values()):
            with suppress(Unreadable):
                page = await asyncio.to_thread(unpack, text, Page)
                thinned = await self.write(page, NAMED_LATER)
                if thinned.series != page.series:
                    await self._copy(thinned)

    async def _add(self, period: Period, start: int, additions: Sequence[Page]) -> Page:
        where, page = (
            location_of(period, start, in_namespace=False),
            Page(period=period, start=start, through=0),
        )
        with suppress(NotFound):
            record = await self._client.get(CLUSTER_RECORDS, where.record)
            page = await asyncio.to_thread(unpack, record.data.get(where.key, ""), Page)
        if page.through >= additions[0].through:
            return page
        rows = page.rows()
        for addition in additions:
            await in_turns(add_rows(rows, addition.rows()))
        page = Page(period=period, start=start, through=additions[0].through).with_rows(rows)
        detailed_until = str((start + LENGTH[period] + DETAILED_FOR) // 1000) if period == "day" else None
        return await self.write(page, NAMED[period], detailed_until)

    async def write(self, page: Page, named: int, detailed_until: str | None = None) -> Page:
        """Puts a page in the cluster's records, and returns it as it was stored."""
        where = location_of(page.period, page.start, in_namespace=False)
        page, text = await packed(page, named, where.max_bytes)
        body = {
            "metadata": {"labels": where.labels | {DETAILED_UNTIL: detailed_until}},
            "data": {where.key: text},
        }
        await put(self._client, CLUSTER_RECORDS, where.record, body)
        return page

    async def _copy(self, page: Page) -> None:
        """Gives each namespace its rows. One that refuses them delays the others only briefly."""
        where = location_of(page.period, page.start, in_namespace=True)
        for name, own in (await in_turns(by_namespace(page))).items():
            if not self._existed(name, page.start + LENGTH[page.period]):
                continue
            _, text = await packed(own, len(own.series), where.max_bytes)
            body = {"metadata": {"labels": where.labels}, "data": {where.key: text}}
            for pause in (*_RETRY_SECONDS, None):
                try:
                    await put(self._client, RECORDS, where.record, body, name)
                except ApiError as error:
                    if pause and (isinstance(error, Unavailable) or not error.status):
                        await asyncio.sleep(pause)
                        continue
                    log.warning("namespace %s lacks its copy of the usage of %s: %s", name, where.key, error)
                break
            await asyncio.sleep(_PAUSE_SECONDS)

    def _existed(self, name: str, by: int) -> bool:
        """Says whether the namespace is there, and is not a later one of the same name."""
        namespace = self._namespaces.get(name)
        if namespace is None or namespace.metadata.deletion_timestamp:
            return False
        return parse_instant(namespace.metadata.creation_timestamp or "") * 1000 < by
