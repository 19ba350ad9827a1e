"""Reads the pages of a time span: the cluster's if the user may, and otherwise their own namespace's copy."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus

from gpuslice.accounting.pages import DAY, LENGTH, Page, Period, Unreadable, unpack
from gpuslice.accounting.records import CURRENT, Checkpoint, selector_for
from gpuslice.accounting.retention import KEPT, finest, floor
from gpuslice.api import usage
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.times import format_instant, parse_duration, parse_instant
from gpuslice.api.usage import Price
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS, RECORDS, USAGES

_FRESH = 60_000
_BEHIND = 120_000


@dataclass
class History:
    """Holds pages that together count each moment from `since` to `until` once."""

    since: int
    until: int
    pages: list[Page] = field(default_factory=list)
    """The cluster's pages have every namespace's rows, whichever was asked for."""
    prices: tuple[Price, ...] = ()
    notes: list[str] = field(default_factory=list)


def instant_of(flag: str, text: str, now: int) -> int:
    """Reads a duration back from now, or a time, into milliseconds. An error names `flag`."""
    if text == "now":
        return now
    try:
        if text[-1:].islower() and text[-1] != "z":
            return now - int(parse_duration(text) * 1000)
        when = datetime.fromisoformat(text.upper())
        return int((when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp() * 1000)
    except (BadInput, ValueError):
        raise BadInput(
            f"{flag}: {text[:80]!r} is neither a duration nor a time: write one such as 12h, 7d, 2026-03-01 "
            "or 2026-03-01T09:00+01:00"
        ) from None


def span_of(since: int, until: int, now: int) -> tuple[int, int]:
    """Moves each end back to the start of its hour, or of its day if its hours are no longer kept.

    So two spans that meet count nothing twice. One that reaches the present ends with today.
    """
    if since >= min(until, now):
        raise BadInput("--since must be in the past, and before --until")
    since = max(since, floor(now - KEPT["day"], DAY))
    start = floor(since, finest(since, now))
    if until >= now - _FRESH:
        return start, floor(now + _FRESH, DAY) + DAY
    if until < start:
        raise BadInput(f"usage is kept for {KEPT['day'] // DAY} days: give a later --until")
    return start, max(floor(until, finest(until, now)), start + finest(start, now))


async def read(
    client: Client, namespace: str, since: int, until: int, now: int, *, hourly: bool = False
) -> History:
    """Returns the history of a namespace or, if that is empty, of all. Times are in milliseconds.

    With `hourly`, even whole days come as pages of an hour, which must still be kept.
    """
    history, pages = await fetch(client, namespace, since, until, now, hourly=hourly)
    history.pages += pages
    return history


async def fetch(
    client: Client, namespace: str, since: int, until: int, now: int, *, hourly: bool = False
) -> tuple[History, Iterator[Page]]:
    """Is like `read`, but unpacks one page at a time, for speed. The notes are complete after the last."""
    history = History(*span_of(since, until, now))
    # The latest pages are read first: whatever has left them by then is in a record.
    try:
        recent, source = await _cluster_recent(client, history, now), ""
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        recent, source = await _namespace_recent(client, history, namespace, now), namespace
    parts = list(_parts_of(history.since, history.until, hourly))
    kind = RECORDS if source else CLUSTER_RECORDS
    listings = await asyncio.gather(*(client.list(kind, source, labels=selector_for(*e)) for e in parts))

    def pages() -> Iterator[Page]:
        for (period, start, end), listing in zip(parts, listings, strict=True):
            texts = (
                (f"{kind.name} {e.metadata.name}", text) for e in listing.items for text in e.data.values()
            )
            stored: dict[int, int] = {}  # What each page has been added to until, by its start.
            for page in _readable(texts, history):
                if start <= page.start < end and page.start not in stored:
                    stored[page.start] = page.through
                    yield page
            for page in (each for each in recent if start <= each.start < end):
                if stored.get(floor(page.start, LENGTH[period]), -1) < page.through:
                    yield page

    history.until = min(history.until, now)
    return history, pages()


def _parts_of(since: int, until: int, hourly: bool) -> Iterator[tuple[Period, int, int]]:
    """Yields the whole days of a span, and the hours before and after them."""
    first, last = floor(since + DAY - 1, DAY), floor(until, DAY)
    parts: list[tuple[Period, int, int]] = [("hour", since, until)]
    if first < last and not hourly:
        parts = [("hour", since, first), ("day", first, last), ("hour", last, until)]
    return (each for each in parts if each[1] < each[2])


async def _cluster_recent(client: Client, history: History, now: int) -> list[Page]:
    try:
        data = (await client.get(CLUSTER_RECORDS, CURRENT)).data
        checkpoint = unpack(data.get("checkpoint", ""), Checkpoint)
    except NotFound:
        try:
            await client.list(CLUSTER_RECORDS, fields=f"metadata.name={CURRENT}")
        except NotFound:
            raise GpusliceError(
                "this cluster records no usage: install or upgrade gpuslice's chart, with its controller"
            ) from None
        history.notes.append("the controller has not recorded anything yet: if this lasts, see its log")
        return []
    except Unreadable as error:
        history.notes.append(f"the last hour is missing: ClusterGPUUsageRecord {CURRENT}: {error}")
        return []
    history.prices = checkpoint.prices
    _note_if_behind(history, checkpoint.through, now)
    texts = f"{data.get('closed', '')} {data.get('open', '')}".split()
    return list(_readable(((f"ClusterGPUUsageRecord {CURRENT}", text) for text in texts), history))


async def _namespace_recent(client: Client, history: History, namespace: str, now: int) -> list[Page]:
    if not namespace:
        raise GpusliceError(
            "you may not read the whole cluster's usage: give -n and a namespace of your own, "
            "or ask an admin to add you to the chart's `viewers`"
        )
    try:
        status = (await client.get(USAGES, usage.NAME, namespace)).status
    except NotFound:
        return []
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise GpusliceError(
            f"you may not read the usage of namespace {namespace}: give -n and a namespace in which you "
            "have the role view or edit"
        ) from None
    history.prices = status.prices
    if status.gpus and status.updated:
        _note_if_behind(history, int(parse_instant(status.updated) * 1000), now)
    return list(_readable(((f"GPUUsage {usage.NAME}", text) for text in status.recent), history))


def _note_if_behind(history: History, through: int, now: int) -> None:
    if through < min(now - _BEHIND, history.until):
        history.notes.append(
            f"the figures stop at {format_instant(through / 1000)}, until the controller catches up: "
            "run `gpuslice doctor`"
        )


def _readable(texts: Iterable[tuple[str, str]], history: History) -> Iterator[Page]:
    for name, text in texts:
        try:
            yield unpack(text, Page)
        except Unreadable as error:
            history.notes.append(f"the figures lack a page of {name}: {error}")
