"""Ends the pods that have had their queue's `maxRunTime`, and warns each beforehand.

An eviction would not do for batch work: its owner would not count that, and would run it again for ever. So
such a pod is given an `activeDeadlineSeconds` that has passed. Kubelet then fails it, and its log stays. A
service's pods are evicted, so that its disruption budget spaces them out.

The warning is a condition of the pod, which its owner cannot edit and a new leader can read.
"""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from gpuslice.api.core import Pod
from gpuslice.api.names import MAX_RUN_TIME_NEAR
from gpuslice.api.times import format_instant
from gpuslice.controller.evictor.evictor import Evictor
from gpuslice.controller.informers import Inbox, Informers
from gpuslice.controller.status.evictions import EvictionCounts
from gpuslice.kube.client import Client
from gpuslice.kube.clock import Clock
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.run_limits import NearItsEnd, near_their_end
from gpuslice.scheduling.prediction.features import is_service
from gpuslice.scheduling.reasons import Reason, Status

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2
_RETRY_SECONDS = 10
_BETWEEN_YIELDS = 200


@dataclass
class RunLimits:
    """Works from what the cluster shows, and costs nothing while no queue has a `maxRunTime`."""

    client: Client
    informers: Informers
    inbox: Inbox
    cache: Cache
    evictor: Evictor
    events: Recorder
    counts: EvictionCounts
    clock: Clock
    _near: dict[str, Pod] = field(default_factory=dict)  # By uid, as is the next.
    _next_try: dict[str, float] = field(default_factory=dict)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            try:
                await self.check()
            except Exception:  # The next leader would meet the same objects, so this one goes on.
                log.exception("could not check for pods that have had their maxRunTime")

    async def check(self) -> None:
        near: dict[str, Pod] = {}
        for number, groups in enumerate(self._by_workload()):
            for group in groups:
                near |= {pod.metadata.uid: pod for pod in group.pods}
                try:
                    await self._warn_or_end(group)
                except ApiError as error:
                    log.warning("pod %s is near its maxRunTime: %s", group.pods[0].key, error)
            if not number % _BETWEEN_YIELDS:
                await asyncio.sleep(0)
        spared = [self._latest(pod) for uid, pod in self._near.items() if uid not in near]
        self._near, self._next_try = near, {uid: at for uid, at in self._next_try.items() if uid in near}
        for pod in filter(None, spared):  # If the limit is lowered again, it is warned again.
            with suppress(ApiError):
                await self._set_condition(pod, "False", "its queue's maxRunTime has been raised")

    def _by_workload(self) -> Iterator[Sequence[NearItsEnd]]:
        tree, admitted = self.cache.usage.tree, self.cache.workloads
        for queue, limit in tree.max_run_times.items():
            for each in [each for each in admitted.by_queue.get(queue, ()) if not each.elastic]:
                if tree is self.cache.usage.tree and each.charged.in_full:
                    yield near_their_end(admitted.whole(each), limit, self.clock.now(), self._latest)

    async def _warn_or_end(self, group: NearItsEnd) -> None:
        now, first = self.clock.now(), group.pods[0].metadata.uid
        if now < self._next_try.get(first, 0):
            return
        self._next_try[first] = now + _RETRY_SECONDS  # Unless all goes well.
        if now < group.end:
            for pod in group.unwarned:
                await self._set_condition(pod, "True", group.cause)
                message = f"it will be ended at {format_instant(group.end)}: {group.cause}"
                self.events.warn(PODS, pod, Reason.MAX_RUN_TIME_NEAR, message)
            del self._next_try[first]
            return
        config, status = self.cache.config, Status(Reason.MAX_RUN_TIME, f"ended: {group.cause}")
        is_overdue = config.budget_deadline is not None and now >= group.end + config.budget_deadline
        if all(map(is_service, group.pods)):
            self.evictor.evict(group.pods, status, despite_budgets=is_overdue)
            return
        await self._fail(group.pods, status, is_overdue)

    async def _fail(self, pods: Sequence[Pod], status: Status, is_overdue: bool) -> None:
        """Counts them all as terminating first, so that no room is kept for a gang's successors."""
        await self.inbox.call(partial(self._mark, pods, self.clock.now()))
        for pod in (each for each in pods if each.spec.active_deadline_seconds != 1):
            meta = pod.metadata
            change = {"metadata": {"uid": meta.uid}, "spec": {"activeDeadlineSeconds": 1}}
            try:
                with self.counts.evicting(pod, status.reason):
                    self.informers.pods.observe(
                        await self.client.patch(PODS, meta.name, change, meta.namespace)
                    )
            except (NotFound, Conflict):
                continue
            except Unavailable:
                raise
            except ApiError as error:
                log.warning("pod %s is evicted, since it cannot be given a deadline: %s", pod.key, error)
                self.evictor.evict([pod], status, despite_budgets=is_overdue)
            else:
                self.events.warn(PODS, pod, status.reason, status.message)

    def _mark(self, pods: Sequence[Pod], now: float) -> None:
        for pod in pods:
            if not self.cache.workloads.is_evicting(pod):
                self.cache.workloads.mark_evicting(pod, now)

    async def _set_condition(self, pod: Pod, status: str, message: str) -> None:
        meta, since = pod.metadata, format_instant(self.clock.now())
        condition = {"type": MAX_RUN_TIME_NEAR, "status": status, "message": message}
        change = {
            "metadata": {"uid": meta.uid},
            "status": {"conditions": [condition | {"lastTransitionTime": since}]},
        }
        self.informers.pods.observe(
            await self.client.patch(
                PODS, meta.name, change, meta.namespace, subresource="status", style="strategic-merge"
            )
        )

    def _latest(self, pod: Pod) -> Pod | None:
        """Returns the pod as it is now, unless it is terminating or has gone."""
        now = self.informers.pods.objects.get(pod.key)
        return (
            now
            if now and now.metadata.uid == pod.metadata.uid and not now.metadata.deletion_timestamp
            else None
        )
