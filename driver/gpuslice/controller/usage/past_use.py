"""Sums each queue's past from the accounting's figures, and hands it to the scheduler.

It is stored in the accounting's checkpoint. So it counts each moment once, as `gpuslice usage` does, whatever
becomes of the leader or the API server.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NoReturn

from gpuslice.accounting.pages import Rows
from gpuslice.accounting.steps import Steps
from gpuslice.controller.informers import Inbox
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.quota.past import Past

log = logging.getLogger(__name__)


class PastUseKeeper:
    def __init__(self, cache: Cache, queue: Queue) -> None:
        self.past = Past()
        self._cache, self._queue = cache, queue
        self._changed = asyncio.Event()

    def restore(self, past: Past) -> None:
        self.past = past
        self._changed.set()

    def add(self, until: int, figures: Iterable[Rows]) -> Steps[None]:
        """Takes all that the ledger has counted since the last call, up to this millisecond."""
        span, held = until - round(self.past.through * 1000), defaultdict[str, Counter[str]](Counter)
        for series, each in (row for rows in figures for row in rows.items()):
            if each.held:
                held[series.queue][series.model] += each.held
            yield
        average = {
            queue: {model: amount * UNIT // span for model, amount in models.items()}
            for queue, models in held.items()
        }
        waiting, cache = {each.queue for each in self._queue.pending()}, self._cache
        self.restore(
            self.past.advanced(until / 1000, cache.usage.tree, average, waiting, cache.config.half_life)
        )

    async def run(self, inbox: Inbox) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await inbox.call(lambda: self._cache.set_past(self.past))
            except Exception:  # The scheduler must not end with it.
                log.exception("could not take in past use")
