"""Runs the accounting on the leader, beside the scheduler, which never waits for it.

Each round asks the plugins, advances the ledger, saves a checkpoint, and passes the figures on. When an hour
ends its pages are closed. They stay in the checkpoint until the archive has them, so none is ever lost.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from prometheus_client import Metric

from gpuslice.accounting.events import Event
from gpuslice.accounting.ledger import LATE_HOURS, Ledger
from gpuslice.accounting.pages import HOUR, Page, Rows, Unreadable, add_rows
from gpuslice.accounting.records import CURRENT
from gpuslice.accounting.retention import NAMED_LATER
from gpuslice.accounting.sightings import Sighting, corrected
from gpuslice.accounting.takeover import released_unseen, resumed
from gpuslice.accounting.thinning import with_fewer_workloads
from gpuslice.api import usage
from gpuslice.api.usage import Price
from gpuslice.controller.informers import Informers
from gpuslice.controller.usage.archive import Archive
from gpuslice.controller.usage.counters import UsageCounters
from gpuslice.controller.usage.feed import UsageFeed
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.controller.usage.past_use import PastUseKeeper
from gpuslice.controller.usage.poller import Poller, Readings
from gpuslice.controller.usage.publisher import UsagePublisher
from gpuslice.controller.usage.store import MAX_JOURNAL_EVENTS, LedgerStore
from gpuslice.kube import lease
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound, Unavailable
from gpuslice.kube.waiting import at_most
from gpuslice.metrics.families import gauge
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.workload import Usage

log = logging.getLogger(__name__)

MAX_OPEN_ROWS = 50_000
_JOURNAL_SECONDS = 1
_PAST_SECONDS = 5
_LAST_WRITE_SECONDS = 1
_RETRY_SECONDS = 30


@dataclass(frozen=True)
class UsageConfig:
    interval: float = 30
    prices: tuple[Price, ...] = ()
    plugin_port: int = usage.PORT


class Accountant:
    def __init__(
        self,
        client: Client,
        namespace: str,
        informers: Informers,
        cache: Cache,
        queue: Queue,
        feed: UsageFeed,
        config: UsageConfig,
        seen: Collection[Sighting] = (),
    ) -> None:
        """Takes in `seen` what this replica saw before it led."""
        self.counters = UsageCounters()
        self._cache, self._feed, self._config, self._seen = cache, feed, config, seen
        namespaces = informers.namespaces.objects
        self._store, self._archive = LedgerStore(client), Archive(client, namespaces)
        self._poller = Poller(informers.pods.objects, namespace, config.plugin_port, feed.now)
        self.publisher = UsagePublisher(client, namespaces, cache, queue, feed.charges, config.prices)
        self.past_use = PastUseKeeper(cache, queue)
        self._ledger: Ledger | None = None
        self._open: dict[int, Rows] = {}  # By the start of the hour.
        self._closed: Sequence[Page] = ()
        self.saved_through = 0
        self._to_archive = asyncio.Event()
        self._archiving = asyncio.Lock()

    async def load_past(self) -> None:
        """Gives the cache the last leader's figures before the first cycle, so that no budget lapses."""
        try:
            async with asyncio.timeout(_PAST_SECONDS):
                self._cache.set_past(await self._store.load_past())
        except (ApiError, TimeoutError, Unreadable) as error:
            log.warning("past use and budgets do not count until the record of usage is read: %r", error)

    async def run(self) -> NoReturn:
        """Call it once the cache shows the whole cluster."""
        self._feed.listing, clock = False, asyncio.get_running_loop().time
        async with asyncio.TaskGroup() as tasks:
            for work in (self.publisher.run, self._keep_journal, self._keep_archive):
                tasks.create_task(work())
            while True:
                began = clock()
                try:
                    await self.round()
                except Exception:  # The scheduler must not end with it.
                    log.exception("could not record usage")
                await asyncio.sleep(max(0, began + self._config.interval - clock()))

    async def round(self) -> None:
        feed = self._feed
        ledger = self._ledger = self._ledger or await self._take_over()
        readings = await self._poller.poll()
        now = feed.now()
        waits = await in_turns(feed.still_waiting(now))
        await feed.catch_up()
        pages = None
        if ledger:
            until = await self._correct(ledger, now)
            await self._advance(ledger, until, [*waits, *feed.events], readings)
            # Unsaved events stay in the journal, which the next leader would need.
            unsaved = 0 if await self._save(ledger) else MAX_JOURNAL_EVENTS
            counted = deque((each for each in feed.events if each.at < until), maxlen=unsaved)
            feed.events = [*counted, *(each for each in feed.events if each.at >= until)]
            pages = [*self._closed, *self._open_pages(ledger)]
        await in_turns(self.publisher.renew(readings.present, pages))
        await in_turns(self.counters.render(now, self._health()))

    async def archive(self) -> None:
        """Moves the closed pages to the archive, if a checkpoint has them as closed."""
        async with self._archiving:
            if self._closed and self._closed[0].through <= self.saved_through:
                await self._archive.add(self._closed)
                self._closed = ()

    async def save_journal(self) -> None:
        now = self._feed.now()
        await self._feed.catch_up()
        await self._store.save_journal(now, self._feed.events)

    async def _correct(self, ledger: Ledger, now: int) -> int:
        """Dates the events by what the replicas saw, and returns the time up to which none is missing."""
        feed, until, queue_of = self._feed, now, self._cache.usage.queue_or_default
        answers = await self._poller.ask_replicas()
        await feed.catch_up()
        for seen in (list(self._seen), *answers):
            if seen is None:  # It may be we who are cut off. If that lasts for longer, we no longer lead.
                until = min(until, now - lease.SECONDS * 1000)
            else:
                until = min(until, await in_turns(corrected(ledger, feed.events, seen, now, queue_of)))
        return max(until, ledger.through)

    async def _take_over(self) -> Ledger | None:
        """Goes on from the last leader's checkpoint. Until that can be read, nothing is written over it."""
        feed, began = self._feed, self._feed.now()
        try:
            saved = await self._store.load(began)
        except (ApiError, Unreadable) as error:
            fix = (
                f": delete ClusterGPUUsageRecord {CURRENT} to go on" if isinstance(error, Unreadable) else ""
            )
            level = logging.WARNING if isinstance(error, NotFound | Unavailable) else logging.ERROR
            log.log(level, "usage is not recorded until its checkpoint can be read (%s)%s", error, fix)
            feed.events = [each.held for each in feed.charges.slices.values()]
            return None
        seen = max(saved.ledger.through, saved.journal.at)
        feed.continue_from(seen)
        await feed.catch_up()
        since, feed.events = feed.events, []
        sighted = {each.slice_id: each for each in self._seen}
        events, missing = await in_turns(resumed(saved.ledger, saved.journal, since, sighted))
        readings = await self._poller.poll({each.terms.node for each in missing})
        events += released_unseen(missing, readings.totals, sighted, seen, max(seen, began))
        feed.events[:0] = events
        self._open = {page.start: page.rows() for page in saved.open}
        self._closed, self.saved_through = saved.closed, saved.ledger.through
        self.past_use.restore(saved.past)
        return saved.ledger

    async def _advance(self, ledger: Ledger, until: int, events: Sequence[Event], readings: Readings) -> None:
        while ledger.through < until:
            steps = ledger.advance(ledger.next_stop(until), events, readings.totals, self._borrowed)
            counted = await in_turns(steps)
            await in_turns(self.past_use.add(ledger.through, counted.values()))
            for hour, rows in counted.items():
                await in_turns(add_rows(self._open.setdefault(hour, {}), rows))
                await in_turns(self.counters.add(rows, until))
                if len(self._open[hour]) > MAX_OPEN_ROWS:
                    steps_to_thin = with_fewer_workloads(self._open[hour], MAX_OPEN_ROWS // 4)
                    self._open[hour] = await in_turns(steps_to_thin)
            if ledger.through % HOUR == 0:
                await self._end_hour(ledger, catching_up=until - ledger.through >= HOUR)

    async def _end_hour(self, ledger: Ledger, *, catching_up: bool) -> None:
        if not self._closed:
            self._closed, self._open = self._open_pages(ledger), {}
        elif (old := ledger.through - LATE_HOURS * HOUR) in self._open:  # The archive is refusing them.
            self._open[old] = await in_turns(with_fewer_workloads(self._open[old], NAMED_LATER))
        if catching_up and self._closed and await self._save(ledger):
            with suppress(ApiError):
                await self.archive()

    async def _save(self, ledger: Ledger) -> bool:
        try:
            await self._store.save(
                ledger, self._open_pages(ledger), self._closed, self._config.prices, self.past_use.past
            )
        except ApiError as error:
            log.warning("saving usage: %s", error)
            return False
        self.saved_through = ledger.through
        if self._closed:
            self._to_archive.set()
        return True

    def _open_pages(self, ledger: Ledger) -> list[Page]:
        return [
            Page(period="hour", start=hour, through=ledger.through).with_rows(rows)
            for hour, rows in sorted(self._open.items())
        ]

    def _borrowed(self, queue: str, used: Usage) -> int:
        quota = self._cache.usage.tree.own.get(queue)
        return quota.borrowed(used) if quota else sum(used.values())

    def _health(self) -> list[Metric]:
        saved = self.saved_through / 1000
        return [
            gauge(
                "gpuslice_usage_saved_timestamp_seconds",
                "The time up to which usage is stored.",
                [({}, saved)],
            ),
            gauge(
                "gpuslice_usage_silent_plugins",
                "Plugins that did not say what is in use.",
                [({}, self._poller.unanswered)],
            ),
        ]

    async def _keep_journal(self) -> NoReturn:
        written: Event | None = None
        try:
            while True:
                await asyncio.sleep(_JOURNAL_SECONDS)
                try:
                    await self._feed.catch_up()
                    if self._ledger and self._feed.events and (last := self._feed.events[-1]) is not written:
                        await self.save_journal()
                        written = last
                except ApiError:
                    pass  # The next checkpoint says what is wrong.
                except Exception:  # The scheduler must not end with it.
                    log.exception("could not record a change in usage")
        finally:
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_LAST_WRITE_SECONDS):
                    if self._ledger:
                        await self.save_journal()

    async def _keep_archive(self) -> NoReturn:
        while True:
            try:
                await self.archive()
                self._to_archive.clear()
                await self._archive.tidy(self._feed.now())
            except Exception as error:  # The scheduler must not end with it.
                log.warning("archiving usage: %s", error, exc_info=not isinstance(error, ApiError))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await at_most(HOUR / 1000, self._to_archive)
