"""Keeps a GPUUsage in each namespace that has a queue or holds GPUs, for users who may read nothing else.

A namespace whose use has been read again is written within the round. One whose queues have changed is
written within seconds, but at a lower rate, since one busy queue may concern every namespace.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple, NoReturn

from msgspec import structs

from gpuslice.accounting.charges import Charges
from gpuslice.accounting.pages import Page, by_namespace
from gpuslice.accounting.steps import Steps
from gpuslice.api.core import Namespace
from gpuslice.api.meta import Object
from gpuslice.api.usage import NAME, HeldSlice, NamespaceUsage, Price, QueueSummary, Usage
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.controller.usage.store import packed_together, put
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import Kind
from gpuslice.kube.usage_kinds import USAGES
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.quota.in_force import policies_of
from gpuslice.scheduling.quota.standing import Standings
from gpuslice.scheduling.quota.tree import UNQUEUED, in_gpus

log = logging.getLogger(__name__)

MAX_SLICES = 2000
WRITES_PER_SECOND, QUEUE_WRITES_PER_SECOND = 50, 5
_AT_ONCE = 10
_MAX_QUEUES = 200
_RECENT_BYTES = 200_000
_RETRY_SECONDS = 10

_USAGE_NAMES = Kind(USAGES.api_version, USAGES.name, USAGES.plural, Object)


class _Standing(NamedTuple):
    queues: tuple[QueueSummary, ...]
    gpus: float


_NOTHING = _Standing((QueueSummary(),), 0)


class UsagePublisher:
    def __init__(
        self,
        client: Client,
        namespaces: Mapping[str, Namespace],
        cache: Cache,
        pending: Queue,
        charges: Charges,
        prices: tuple[Price, ...],
    ) -> None:
        self._client, self._namespaces, self._usage = client, namespaces, cache.usage
        self._cache = cache
        self._pending, self._charges, self._prices = pending, charges, prices
        self._slices: Mapping[str, Sequence[HeldSlice]] = {}
        self._pages: Mapping[str, Sequence[Page]] | None = None
        self._sums = Counter[str]()
        self._has_read = asyncio.Event()
        self._outdated: dict[str, None] = {}
        self._written: dict[str, _Standing | None] = {}  # What was written longest ago comes first.
        self._refused: dict[str, float] = {}

    def renew(self, present: Mapping[str, Mapping[int, Usage]], pages: Sequence[Page] | None) -> Steps[None]:
        """Takes a round's readings. Without `pages`, the history in each GPUUsage stays as it is."""
        slices, recent = defaultdict[str, list[HeldSlice]](list), defaultdict[str, list[Page]](list)
        for slice_id, charge in self._charges.slices.copy().items():
            use = present.get(charge.shown.node, {}).get(slice_id)
            slices[charge.held.series.namespace].append(
                structs.replace(charge.shown, use=use) if use else charge.shown
            )
            yield
        sums = Counter[str]()
        for page in pages or ():
            for namespace, own in (yield from by_namespace(page)).items():
                recent[namespace].append(own)
                sums[namespace] += sum(
                    e.held + e.saved + e.measured + e.waited + e.evictions for e in own.figures
                )
                yield
        # Once a namespace is quiet, its pages do not change until they have been copied to its records.
        changed = (name for name in {*sums, *self._sums} if sums[name] != self._sums[name])
        self._outdated |= dict.fromkeys((*self._slices, *slices, *changed))
        self._slices, self._pages, self._sums = slices, None if pages is None else recent, sums
        self._has_read.set()

    async def run(self) -> NoReturn:
        await self._has_read.wait()
        await self._find_existing()
        while True:
            try:
                await self._write_for_a_second()
            except Exception:  # The scheduler must not end with it.
                log.exception("could not publish usage")
                await asyncio.sleep(_RETRY_SECONDS)

    async def _find_existing(self) -> None:
        while True:
            try:
                found = await self._client.list(_USAGE_NAMES)
                self._written = dict.fromkeys(each.metadata.namespace for each in found.items)
                return
            except ApiError as error:
                log.warning("listing GPUUsages: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write_for_a_second(self) -> None:
        began, standings = time.monotonic(), await in_turns(self._standings())
        self._written = {name: each for name, each in self._written.items() if name in standings}
        self._outdated = {name: None for name in self._outdated if name in standings}
        self._refused = {name: at for name, at in self._refused.items() if began - at < _RETRY_SECONDS}
        new = (name for name, each in standings.items() if name not in self._written and each != _NOTHING)
        changed = (name for name, each in self._written.items() if each != standings[name])
        quick = islice((e for e in (*new, *changed) if e not in self._refused), QUEUE_WRITES_PER_SECOND)
        due = [name for name in dict.fromkeys((*quick, *self._outdated)) if name not in self._refused]
        for first in range(0, min(len(due), WRITES_PER_SECOND), _AT_ONCE):
            async with asyncio.TaskGroup() as tasks:
                for name in due[first : first + _AT_ONCE]:
                    tasks.create_task(self._write(name, standings[name]))
        await asyncio.sleep(max(0, began + 1 - time.monotonic()))

    def _standings(self) -> Steps[dict[str, _Standing]]:
        tree, waiting, unqueued = self._usage.tree, Counter[str](), Counter[str]()
        for workload in (pending := self._pending.pending()):
            if workload.queue == UNQUEUED:
                unqueued[workload.namespace] += 1
            elif own := tree.own.get(workload.queue):
                waiting.update({quota.name for quota in own.lineage()})
            yield
        suspended = Counter[str]()
        for claim in list(self._cache.slices.suspended.values()):
            if (holder := self._cache.workloads.of_claim(claim)) and (
                own := tree.own.get(holder.charged.queue)
            ):
                suspended.update({quota.name for quota in own.lineage()})
            yield
        summaries: dict[str, QueueSummary] = {}
        order = Standings(self._usage, {each.queue for each in pending})
        standings = {}
        for name, namespace in list(self._namespaces.items()):
            if namespace.metadata.deletion_timestamp:
                continue
            gpus = in_gpus(self._charges.gpus.get(name, 0))
            allowed = self._usage.tree.queues_for(name, namespace.metadata.labels)[:_MAX_QUEUES]
            summaries |= {
                each: self._summary(each, waiting[each], suspended[each], order)
                for each in allowed
                if each not in summaries
            }
            queues = tuple(map(summaries.__getitem__, allowed))
            standings[name] = _Standing(
                queues or (QueueSummary(used=gpus, borrowed=gpus, waiting=unqueued[name]),), gpus
            )
            yield
        return standings

    def _summary(self, name: str, waiting: int, suspended: int, order: Standings) -> QueueSummary:
        tree = self._usage.tree
        quota, spec = tree.whole[name], tree.specs[name]
        used = self._usage.used[quota]
        return QueueSummary(
            name=name,
            parent=quota.parent.name if quota.parent else "",
            guarantee=in_gpus(quota.guarantee),
            limit=spec.limit,
            weight=spec.weight,
            models=spec.models,
            used=in_gpus(sum(used.values())),
            borrowed=in_gpus(quota.borrowed(used)),
            waiting=waiting,
            problem=tree.problems.get(name, ""),
            standing=order.of(quota),
            budget=order.budget_of(quota),
            max_run_time=limit.text if (limit := tree.max_run_times.get(name)) else "",
            policies=policies_of(tree, name),
            suspended=suspended,
        )

    async def _write(self, namespace: str, standing: _Standing) -> None:
        self._outdated.pop(namespace, None)
        slices, pages = self._slices.get(namespace, ()), self._pages
        usage = NamespaceUsage(
            updated=timestamp(),
            queues=standing.queues,
            gpus=standing.gpus,
            slices=tuple(slices[:MAX_SLICES]),
            omitted_slices=max(0, len(slices) - MAX_SLICES),
            recent=tuple(await packed_together((pages or {}).get(namespace, ()), _RECENT_BYTES)),
            prices=self._prices,
        )
        # A merge patch must name every field, or the old value of an empty one would stay.
        status = {each.encode_name: getattr(usage, each.name) for each in structs.fields(usage)}
        if pages is None:
            del status["recent"]
        try:
            await put(self._client, USAGES, NAME, {"status": status}, namespace)
        except ApiError as error:
            log.info("writing the GPUUsage of namespace %s: %s", namespace, error)
            self._outdated[namespace], self._refused[namespace] = None, time.monotonic()
        else:
            self._written.pop(namespace, None)
            self._written[namespace] = standing
