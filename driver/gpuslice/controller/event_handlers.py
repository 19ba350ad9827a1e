"""Applies events to the cache, and brings the queue up to date, before each decision.

Only the scheduler's task runs this, so the cache has one writer. It yields every few milliseconds, so that no
amount of work holds up the webhook or the Lease.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from gpuslice.api.core import Namespace, Pod
from gpuslice.api.meta import Object, pod_option
from gpuslice.api.names import QUEUE, RANK_WEIGHTS, RESIZE, SUSPEND
from gpuslice.api.pod_options import GangApi, GangId
from gpuslice.api.policy import ResourceQuota
from gpuslice.api.queue import GPUQueue
from gpuslice.api.resource import DeviceClass, DeviceTaintRule, ResourceClaim, ResourceSlice
from gpuslice.controller import gc
from gpuslice.controller.binder import Binder, WriteFinished
from gpuslice.controller.evictor import EvictionFailed
from gpuslice.controller.gangs import GangTracker
from gpuslice.controller.informers import SUCCEEDED_PODS, Inbox, Informers, ObjectChanged, Work
from gpuslice.controller.node_health import NodeHealth
from gpuslice.controller.pod_sync import PodSyncer
from gpuslice.controller.pods import PendingPods
from gpuslice.controller.resize.rebalance import Rebalancer
from gpuslice.controller.resize.resize import Resizer
from gpuslice.controller.status.nominations import Nominator
from gpuslice.controller.suspension.suspender import Suspender
from gpuslice.controller.throttle import Guard
from gpuslice.kube import kinds
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.pools import apply_taint_rules
from gpuslice.scheduling.decision import CacheChanges
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import ClusterEvent

log = logging.getLogger(__name__)

_YIELD_EVERY = 0.002
# A webhook's request takes several turns of the event loop, and each would wait for one long decision.
_MAX_TURNS = 8
_AT_ONCE = 20  # events, or changes to admitted workloads, between two looks at the clock

Handler = Callable[[Any, Any], None]


@dataclass(eq=False)
class EventHandlers:
    """Takes everything from the inbox, and hands it to the part that it concerns."""

    inbox: Inbox
    informers: Informers
    cache: Cache
    queue: Queue
    pods: PendingPods
    health: NodeHealth
    guard: Guard
    binder: Binder
    nominator: Nominator
    resizer: Resizer
    rebalancer: Rebalancer
    suspender: Suspender
    syncer: PodSyncer
    gangs: GangTracker
    garbage: gc.GarbageCollector
    clock: Clock
    on_changes: Callable[[CacheChanges], None] = lambda changes: None

    def __post_init__(self) -> None:
        self.last_yield = 0.0
        self._work, gangs = self.inbox.work, self.gangs
        # These changes may each touch everything, so all of one sort are worked in together.
        self._queues_changed = self._classes_changed = False
        self._retainted: set[tuple[str | None, str | None]] = set()  # Drivers and pools. None is any.
        cache, nodes, volumes = self.cache, self.cache.cluster.nodes, self.cache.cluster.nodes.volumes
        self._handlers: dict[kinds.Kind[Any], Handler] = {
            kinds.PODS: self._on_pod,
            kinds.CLAIMS: self._on_claim,
            kinds.CLASSES: self._on_class,
            kinds.SLICES: self._on_slice,
            kinds.NAMESPACES: self._on_namespace,
            kinds.QUEUES: self._on_queue,
            kinds.NODES: self._inventory(nodes.set_node, nodes.remove_node),
            kinds.VOLUMES: self._inventory(volumes.set_volume, volumes.remove_volume),
            kinds.VOLUME_CLAIMS: self._inventory(volumes.set_claim, volumes.remove_claim),
            kinds.STORAGE_CLASSES: self._inventory(volumes.set_class, volumes.remove_class),
            kinds.CSI_DRIVERS: self._inventory(volumes.set_driver, volumes.remove_driver),
            kinds.CSI_NODES: self._inventory(nodes.set_csi_node, nodes.remove_csi_node),
            kinds.CSI_CAPACITIES: self._inventory(volumes.set_capacity, volumes.remove_capacity),
            kinds.BUDGETS: lambda old, new: cache.set_budget(new) if new else cache.remove_budget(old),
            kinds.RESOURCE_QUOTAS: self._on_resource_quota,
            SUCCEEDED_PODS: gangs.pod_succeeded,
            **dict.fromkeys(kinds.TAINT_RULES, self._on_taint_rule),
            **{kind: self._pod_groups(api) for api, each in kinds.POD_GROUPS.items() for kind in each},
        }

    async def sync(self) -> None:
        """Returns when the cache and the queue are true to all that is known, until the next `await`.

        The informers run ahead of the cache. Work is done, and decisions are made, only while no event is
        left, which is when the two agree.
        """
        while True:
            await self._yield_if_due()
            if self.inbox.events:
                self._apply_events()
            elif self._refresh():
                if (item := self._work.pop(self.clock.now())) is None:
                    return
                self._do(*item)

    async def apply_events(self) -> None:
        """Applies the events to the cache, and does none of the work that they call for."""
        while self.inbox.events:
            self._apply_events()
            await self._yield_if_due()

    def publish(self) -> None:
        """Passes on what has changed in the cache."""
        changes = self.cache.take_changes()
        self.queue.follow(changes, self.clock.now())
        self.nominator.follow(changes.events)
        self.suspender.follow(changes)
        self.on_changes(changes)
        for name, error in changes.errors:
            log.error("could not account for %s", name, exc_info=error)
        if changes.namespaces:
            self._wake_pods(lambda pod: pod.metadata.namespace in changes.namespaces)
        if self.resizer.waiting and changes.events & (
            ClusterEvent.DEVICE_FREED | ClusterEvent.INVENTORY_CHANGED
        ):
            self.resizer.room_changed()

    async def _yield_if_due(self) -> None:
        busy = self.clock.now() - self.last_yield
        if busy > _YIELD_EVERY or self.binder.slots.locked():
            for _ in range(min(int(busy / _YIELD_EVERY), _MAX_TURNS) - 1):
                await asyncio.sleep(0)
            async with self.binder.slots:  # Decide only when the decision can be written at once.
                await asyncio.sleep(0)
            self.last_yield = self.clock.now()

    def _apply_events(self) -> None:
        events = self.inbox.events
        for event in [events.popleft() for _ in range(min(len(events), _AT_ONCE))]:
            try:
                self._apply(event)
            except Exception:  # Every new leader would meet the same object, so it must not end this one.
                subject = event.new or event.old if isinstance(event, ObjectChanged) else None
                log.exception("could not take in %s", subject.key if subject else type(event).__name__)

    def _apply(self, event: object) -> None:
        match event:
            case ObjectChanged(kind, old, new) if kind in self._handlers:
                self._handlers[kind](old, new)
            case WriteFinished():
                self.binder.finish(event)
                for claim in event.claims:
                    self.suspender.claims.write_finished(claim, failed=event.error is not None)
                    self.suspender.claim_changed(self.informers.claims.objects.get(claim.key, claim))
                for claim in filter(None, (self.informers.claims.objects.get(c.key) for c in event.claims)):
                    self._check_grants(claim, failed=event.error is not None)
                    self.pods.resource_quotas.changed(claim)
            case EvictionFailed(key, staying, causes):
                self.cache.eviction_failed(key, staying, causes, self.clock.now())

    def _refresh(self) -> bool:
        """Works some of the applied events into the admitted workloads, and returns whether that was all."""
        if self._retainted or self._queues_changed or self._classes_changed or self.health.changed:
            self._apply_wide_changes()
            return False
        done = self.cache.refresh(self.clock.now(), max_steps=_AT_ONCE)
        self.publish()
        return done

    def _do(self, work: Work, key: Any) -> None:
        match work:
            case Work.POD:
                self._sync_pod(key)
            case Work.GANG_MEMBER:
                self.gangs.count_member(key)
            case Work.GANG:
                self.gangs.review(key)
            case Work.CALL:
                key()
            case Work.WAKE | Work.RETRY_WAKES | Work.SUSPENSION | Work.IDLE:
                self.suspender.do(work, key)
            case Work.RESIZE:
                self.resizer.review(key)
            case Work.RETRY_RESIZES:
                self.resizer.retry_waiting()
            case Work.COLLECT_GARBAGE:
                self._work.add_at(self.clock.now() + gc.INTERVAL_SECONDS, work)
                self.garbage.collect()
            case Work.CYCLE:
                self.queue.due = True
            case Work.REPORT:
                pass  # Its timer only wakes the scheduler.

    def _sync_pod(self, key: str) -> None:
        if (state := self.pods.take(key)) is None:
            return
        if until := self.guard.throttled_until([state.pod]):
            self.pods.wake(state.pod, until)
            self.pods.set_member(state, None)
        else:
            with self.guard.deciding([state.pod], "triage"):
                self.syncer.sync_pod(state)
        self.pods.recount_gang(state.pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        versions = [each for each in (old, new) if each]
        if versions[0].metadata.namespace == self.health.namespace:
            self.health.pod_changed(old, new)
        if new is not None:
            self.cache.set_pod(new, existed=old is not None)
        elif old is not None:
            # A watch that leaves out finished pods does not say why one has gone. A deletion shows first.
            disrupted = any(each.type == "DisruptionTarget" for each in old.status.conditions)
            self.cache.remove_pod(old, completed=not (disrupted or old.metadata.deletion_timestamp))
        self.pods.pod_changed(old, new)
        self.pods.resource_quotas.changed(versions[0])
        self.nominator.pod_changed(old, new)
        for pod in versions:
            self.pods.recount_gang(pod)
            if group := pod.spec.scheduling_group.pod_group_name:
                self._work.add(Work.GANG, GangId(pod.metadata.namespace, group, GangApi.KUBERNETES))
            for key in pod.claim_keys if RESIZE in pod.metadata.annotations else ():
                self._work.add(Work.RESIZE, key)
            is_asked = SUSPEND in pod.metadata.annotations
            for key in pod.claim_keys if is_asked or pod.metadata.deletion_timestamp else ():
                if is_asked or key in self.cache.slices.suspended:
                    self._work.add(Work.SUSPENSION, key)
        if any(pod_option(pod, RANK_WEIGHTS) for pod in versions):
            self.rebalancer.pod_changed(old, new)

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = new or old
        assert claim is not None
        self.pods.resource_quotas.changed(claim)
        if self.cache.is_assumed(claim):
            return  # It is read again when its write has finished.
        self.suspender.claim_changed(claim)
        before, after = old and old.status.allocation, new and new.status.allocation
        resized = False
        if after:
            resized = self.cache.set_claim(claim) and before == after
            self._check_grants(claim)
            if resized or (before and before != after):
                self.cache.notify(ClusterEvent.DEVICE_FREED)
        elif before:
            self.cache.remove_claim(claim)
        if resized or not (old and new and before == after and _is_deleted(old) == _is_deleted(new)):
            self.pods.wake_users(claim)

    def _check_grants(self, claim: ResourceClaim, *, failed: bool = False) -> None:
        users = self.informers.users(claim)
        if claim.status.devices or any(RESIZE in each.metadata.annotations for each in (claim, *users)):
            self.resizer.claim_changed(claim, failed=failed)
        if claim.status.devices:
            self.rebalancer.claim_changed(users)

    def _on_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        cluster, either = self.cache.cluster, new or old
        if either and (cluster.set_class(new) if new else cluster.remove_class(either.key)):
            selectors = filter(
                None, (rule.spec.device_selector for rule in self.informers.taint_rules.values())
            )
            self._retainted.update((s.driver, s.pool) for s in selectors if s.device_class_name == either.key)
            self._classes_changed = True

    def _on_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        self._inventory(self._set_slice, self.cache.cluster.remove_slice)(old, new)
        self.health.slice_changed(old, new)
        self.pods.resource_quotas.gpus_changed()

    def _set_slice(self, resource_slice: ResourceSlice) -> bool:
        cluster, rules = self.cache.cluster, self.informers.taint_rules.values()
        return cluster.set_slice(apply_taint_rules(resource_slice, rules, cluster.classes))

    def _on_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        if (old and old.spec) != (new and new.spec):
            selectors = (rule.spec.device_selector for rule in (old, new) if rule)
            self._retainted.update((each.driver, each.pool) for each in selectors if each)

    def _on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        nodes, either = self.cache.cluster.nodes, new or old
        assert either is not None
        self.cache.usage.set_namespace(either.key, new.metadata.labels if new else None)
        self._inventory(nodes.set_namespace, nodes.remove_namespace)(old, new)

    def _on_queue(self, old: GPUQueue | None, new: GPUQueue | None) -> None:
        self._queues_changed |= (old and old.spec) != (new and new.spec)

    def _on_resource_quota(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        either = new or old
        assert either is not None
        self.gangs.resource_quota_changed(either.metadata.namespace)
        self.pods.resource_quotas.quota_changed(old, new)
        if self.resizer.waiting:
            self.resizer.room_changed()

    def _pod_groups(self, api: GangApi) -> Handler:
        def changed(old: Any, new: Any) -> None:
            group: Object = new or old
            if not (old and new and old.spec == new.spec):
                self.gangs.pod_group_changed(GangId(group.metadata.namespace, group.metadata.name, api))

        return changed

    def _inventory(self, put: Callable[[Any], bool], remove: Callable[[str], bool]) -> Handler:
        def changed(old: Any, new: Any) -> None:
            if put(new) if new is not None else remove(old.key):
                self.cache.notify(ClusterEvent.INVENTORY_CHANGED)

        return changed

    def _apply_wide_changes(self) -> None:
        pools, self._retainted = self._retainted, set()
        for each in self.informers.slices.objects.values() if pools else ():
            if not pools.isdisjoint(product((each.spec.driver, None), (each.spec.pool.name, None))):
                self.inbox.post(ObjectChanged(kinds.SLICES, each, each))
        if self._classes_changed:  # Any pod's claims may have become ours, or someone else's.
            self._wake_pods(lambda pod: True)
        if self._queues_changed:
            self.cache.set_queues(self.informers.queues.objects.values())
            self._wake_pods(lambda pod: bool(pod_option(pod, QUEUE)) and not self.pods.states[pod.key].member)
        if nodes := self.health.changed:
            self._wake_pods(lambda pod: not nodes.isdisjoint(self._allocated_on(pod)))
            nodes.clear()
        self._queues_changed = self._classes_changed = False
        self.cache.notify(ClusterEvent.INVENTORY_CHANGED)

    def _allocated_on(self, pod: Pod) -> list[str | None]:
        claims = filter(None, map(self.informers.claims.objects.get, pod.claim_keys))
        return [claim.status.allocation.node_name for claim in claims if claim.status.allocation]

    def _wake_pods(self, wanted: Callable[[Pod], bool]) -> None:
        for state in self.pods.states.values():
            if wanted(state.pod):
                self.pods.wake(state.pod)


def _is_deleted(claim: ResourceClaim) -> bool:
    return claim.metadata.deletion_timestamp is not None
