"""Saves the ledger in the API server, and reads it back for the next leader.

The accounts may need several records, so two sets take turns, and the checkpoint names the one that counts.
A leader that dies halfway thus leaves the last checkpoint whole.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuslice.accounting.checkpoint import Accounts, Journal
from gpuslice.accounting.events import Event
from gpuslice.accounting.ledger import Account, Ledger
from gpuslice.accounting.pages import Page, Series, Unreadable, pack, unpack
from gpuslice.accounting.records import CURRENT, HOLDS, JOURNAL, MAX_BYTES, Checkpoint
from gpuslice.accounting.retention import NAMED
from gpuslice.accounting.steps import Steps
from gpuslice.api.meta import Object
from gpuslice.api.usage import Price
from gpuslice.controller.usage.pacing import in_turns, packed
from gpuslice.kube.client import Body, Client
from gpuslice.kube.errors import NotFound
from gpuslice.kube.kinds import Kind
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS
from gpuslice.scheduling.quota.past import Past

log = logging.getLogger(__name__)

MAX_JOURNAL_EVENTS = 10_000
_ACCOUNTS_IN_A_RECORD = 5000
_OPEN_BYTES, _CLOSED_BYTES = 700_000, 500_000

_Part = dict[Series, dict[int, Account]]


class Saved(NamedTuple):
    ledger: Ledger
    open: list[Page]
    closed: list[Page]
    journal: Journal
    past: Past


async def put(client: Client, kind: Kind[Object], name: str, body: Body, namespace: str = "") -> None:
    """Merges `body` into an object, which is created if need be. Repeating it does no harm."""
    body = {**body, "metadata": {**body.get("metadata", {}), "name": name}}
    try:
        path = kind.path(namespace, name)
        await client.request("PATCH", path, body, content_type="application/merge-patch+json")
    except NotFound:
        labels = {key: value for key, value in body["metadata"].get("labels", {}).items() if value}
        typed = {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": {"name": name, "labels": labels},
        }
        await client.request("POST", kind.path(namespace), {**body, **typed})


class LedgerStore:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._in_force: Sequence[str] | None = ()  # None after a write whose outcome is unknown.
        self._existing: set[str] = set()
        self._closed: tuple[Sequence[Page], str] = (), ""
        self._current: Mapping[str, str] | None = None  # What `load_past` has read, for `load`.

    async def load_past(self) -> Past:
        """Reads only the checkpoint, since the first cycle waits for it. It raises as `load` does."""
        current = await self._read_current()
        past = _past_of(unpack(current.get("checkpoint", ""), Checkpoint)) if current else Past()
        self._current = current
        return past

    async def load(self, now: int) -> Saved:
        """Raises `Unreadable` if the checkpoint is, since it may be a later release's, to be left alone."""
        current, self._current = self._current or await self._read_current(), None
        others = await self._client.list(
            CLUSTER_RECORDS, labels=f"{HOLDS}=state", fields=f"metadata.name!={CURRENT}"
        )
        records = {each.key: each.data for each in others.items}
        self._existing = records.keys() - {CURRENT, JOURNAL}
        checkpoint = unpack(current.get("checkpoint", ""), Checkpoint) if current else Checkpoint(through=now)
        pages = [
            [await asyncio.to_thread(unpack, each, Page) for each in current.get(key, "").split()]
            for key in ("open", "closed")
        ]
        self._in_force = checkpoint.accounts
        ledger, journal = Ledger(checkpoint.through), Journal(at=checkpoint.through, events=[])
        for name in [*checkpoint.accounts, JOURNAL] if current else ():
            try:
                if name == JOURNAL:
                    journal = unpack(records[name]["journal"], Journal) if name in records else journal
                else:
                    await self._restore(ledger, records.get(name, {}))
            except (Unreadable, KeyError) as error:
                log.warning("going on without ClusterGPUUsageRecord %s: %s", name, error)
        return Saved(ledger, pages[0], pages[1], journal, _past_of(checkpoint))

    async def save(
        self,
        ledger: Ledger,
        open_pages: Sequence[Page],
        closed: Sequence[Page],
        prices: tuple[Price, ...],
        past: Past | None = None,
    ) -> None:
        if self._in_force is None:
            self._in_force = await self._read_in_force()
        side, other = ("b", "a") if any(e.startswith("accounts-a") for e in self._in_force) else ("a", "b")
        names: list[str] = []
        for part in await in_turns(_in_parts(ledger)):
            for text in await _packed_accounts(part, ledger.through):
                names.append(f"accounts-{side}-{len(names)}")
                self._existing.add(names[-1])
                await self._put(names[-1], {"accounts": text})
        if self._closed[0] is not closed:
            self._closed = closed, await _packed_pages(closed, _CLOSED_BYTES)
        data = {
            "checkpoint": pack(
                Checkpoint(
                    through=ledger.through, accounts=names, prices=prices, queues=past.queues if past else {}
                )
            ),
            "open": await _packed_pages(open_pages, _OPEN_BYTES),
            "closed": self._closed[1],
        }
        self._in_force = None
        await self._put(CURRENT, data)
        self._in_force = names
        for name in self._existing - {*names, *(f"accounts-{other}-{n}" for n in range(len(names)))}:
            with suppress(NotFound):
                await self._client.delete(CLUSTER_RECORDS, name)
            self._existing.remove(name)

    async def save_journal(self, at: int, events: Sequence[Event]) -> None:
        """Keeps the latest events that fit. Of the others, a new leader finds the slices that remain."""
        latest = list(events[-MAX_JOURNAL_EVENTS:])
        while len(text := await asyncio.to_thread(pack, Journal(at=at, events=latest))) > MAX_BYTES:
            latest = latest[len(latest) // 2 :]
        await self._put(JOURNAL, {"journal": text})

    async def _put(self, name: str, data: Mapping[str, str]) -> None:
        await put(
            self._client, CLUSTER_RECORDS, name, {"metadata": {"labels": {HOLDS: "state"}}, "data": data}
        )

    async def _read_current(self) -> Mapping[str, str]:
        try:
            return (await self._client.get(CLUSTER_RECORDS, CURRENT)).data
        except NotFound:
            return {}

    async def _read_in_force(self) -> Sequence[str]:
        try:
            return unpack((await self._read_current()).get("checkpoint", ""), Checkpoint).accounts
        except Unreadable:
            return ()

    async def _restore(self, ledger: Ledger, data: Mapping[str, str]) -> None:
        part = await asyncio.to_thread(unpack, data["accounts"], Accounts)
        if part.through != ledger.through:
            raise Unreadable("it belongs to another checkpoint")
        for series, accounts in part.by_series:
            ledger.accounts.update((slice_id, (series, each)) for slice_id, each in accounts.items())


def _past_of(checkpoint: Checkpoint) -> Past:
    return Past(checkpoint.through / 1000, checkpoint.queues)


def _in_parts(ledger: Ledger) -> Steps[list[_Part]]:
    """Returns the accounts by their series, so that a series is stored only once in a part."""
    grouped = defaultdict[Series, dict[int, Account]](dict)
    for slice_id, (series, account) in ledger.accounts.items():
        grouped[series][slice_id] = account
        yield
    parts, room = list[_Part](), 0
    for series, accounts in grouped.items():
        for slice_id, account in accounts.items():
            if not room:
                parts.append({})
                room = _ACCOUNTS_IN_A_RECORD
            parts[-1].setdefault(series, {})[slice_id] = account
            room -= 1
            yield
    return parts


async def _packed_accounts(part: _Part, through: int) -> list[str]:
    by_series = list(part.items())
    text = await asyncio.to_thread(pack, Accounts(through=through, by_series=by_series))
    if len(text) <= MAX_BYTES or len(part) == 1:
        return [text]
    halves = dict(by_series[::2]), dict(by_series[1::2])
    return [text for half in halves for text in await _packed_accounts(half, through)]


async def _packed_pages(pages: Sequence[Page], max_bytes: int) -> str:
    return " ".join(await packed_together(pages, max_bytes))


async def packed_together(pages: Sequence[Page], max_bytes: int) -> list[str]:
    """Returns the texts of pages that share this much room, by their numbers of rows."""
    weights = [len(page.series) + 10 for page in pages]
    return [
        (await packed(page, NAMED["day"], max_bytes * weight // sum(weights)))[1]
        for page, weight in zip(pages, weights, strict=True)
    ]
