"""Lets a workload into the queue only when its namespace's ResourceQuotas have room for all of its pods.

A converted pod is charged from then until it ends. A new leader needs no notes: it charges the pods that have
their GPUs, and the others ask again.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.names import MEMORY
from gpuslice.api.policy import ResourceQuota
from gpuslice.api.quantity import MIB
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.share import resized
from gpuslice.api.times import parse_instant
from gpuslice.controller.informers import Informers, Work
from gpuslice.controller.resource_quotas.amounts import (
    TOTAL_MEMORY,
    claim_amounts,
    converted_amounts,
    converted_claim_keys,
    gpu_limits,
    unconverted_amounts,
)
from gpuslice.controller.resource_quotas.usage import NamespaceUsage, QuotaCharge, Shortfall
from gpuslice.kube.clock import Clock
from gpuslice.kube.workqueue import DelayingQueue
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.reasons import GrantReason, Reason, Status
from gpuslice.scheduling.resize import SliceChange
from gpuslice.scheduling.workload import Member

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Blocked:
    members: Sequence[Member]
    wanted: dict[str, QuotaCharge]
    shortfall: Shortfall
    turn: tuple[int, float]


@dataclass(slots=True)
class _QuotaNamespace:
    usage: NamespaceUsage = field(default_factory=NamespaceUsage)
    blocked: dict[Hashable, _Blocked] = field(default_factory=dict)


class ResourceQuotaTracker:
    """Keeps nothing for a namespace that has no ResourceQuota on GPUs. Only the scheduler's task calls it.

    The informers run ahead of the cache, so a change is only noted, and is counted when the two agree.
    """

    def __init__(
        self,
        informers: Informers,
        cache: Cache,
        work: DelayingQueue[Work],
        wake: Callable[[Pod], None],
        clock: Clock,
    ) -> None:
        self.outdated: dict[str, None] = {}
        """The namespaces whose quotas' statuses may be wrong."""
        self._informers, self._cache, self._work = informers, cache, work
        self._wake, self._clock = wake, clock
        self._namespaces: dict[str, _QuotaNamespace] = {}
        self._blocked_in: dict[Hashable, _QuotaNamespace] = {}
        self._changed: dict[str, Pod | ResourceClaim] = {}  # by uid
        self._terminating: dict[str, Pod] = {}
        self._new: set[str] = set()
        self._freed: set[str] = set()
        self._largest_gpu = 0

    def usage_in(self, namespace: str) -> NamespaceUsage | None:
        return found.usage if (found := self._namespaces.get(namespace)) else None

    # Changes in the cluster.

    def quota_changed(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        quota = new or old
        assert quota
        namespace = quota.metadata.namespace
        if namespace not in self._namespaces:
            if not (new and gpu_limits(new)):
                return
            self._namespaces[namespace] = _QuotaNamespace()
            self._new.add(namespace)
        self.outdated[namespace] = None
        if (old and old.spec) != (new and new.spec):
            self._namespaces[namespace].usage.set_quota(quota.key, new)
            self._freed.add(namespace)
            for blocked in self._namespaces[namespace].blocked.values():
                self._wake_all(blocked.members)
            self._work.add(Work.CALL, self._catch_up)

    def changed(self, item: Pod | ResourceClaim) -> None:
        """Notes that a pod or a claim has come, changed or gone."""
        if item.metadata.namespace in self._namespaces:
            tied: Iterable[Pod | ResourceClaim] = (
                self._informers.users(item)
                if isinstance(item, ResourceClaim)
                else filter(None, map(self._informers.claims.objects.get, item.claim_keys))
            )
            self._changed.update((each.metadata.uid, each) for each in (item, *tied))
            self._work.add(Work.CALL, self._catch_up)

    def gpus_changed(self) -> None:
        """Notes a change in the cluster's GPUs, the largest of which a whole GPU is charged as."""
        kinds = self._cache.cluster.devices.kinds
        largest = max((each.total(MEMORY) // UNIT // MIB for each in kinds if each.is_gpu), default=0)
        if largest != self._largest_gpu:
            self._largest_gpu = largest
            for who, namespace in self._blocked_in.items():
                self._wake_all(namespace.blocked[who].members)

    # Decisions.

    def admit(self, who: Hashable, members: Sequence[Member]) -> Status | None:
        """Charges all these pods, or else returns why not, and wakes them when that may have changed."""
        if not (members and self._namespaces):
            return None
        self._count_changes()
        self.forget(who)
        name = members[0].pod.metadata.namespace
        if (namespace := self._namespaces.get(name)) is None:
            return None
        wanted = self._wanted(members, namespace.usage)
        if (shortfall := namespace.usage.shortfall(wanted)) is None:
            self._charge(name, wanted)
            return None
        namespace.blocked[who] = _Blocked(members, wanted, shortfall, _turn(members))
        self._blocked_in[who] = namespace
        subject = "it needs" if len(members) == 1 else f"the {len(members)} pods of its gang need"
        return Status(Reason.OVER_RESOURCE_QUOTA, _message(shortfall, subject), exact=True)

    def forget(self, who: Hashable) -> None:
        if namespace := self._blocked_in.pop(who, None):
            del namespace.blocked[who]

    def refuse_growth(self, changes: Sequence[SliceChange]) -> Status | None:
        """Returns why these slices of one workload may not have these sizes, if a quota has no room."""
        if not (changes and self._namespaces):
            return None
        self._count_changes()
        if (usage := self.usage_in(changes[0][0].claim.metadata.namespace)) is None:
            return None
        grown = {key: self._claim(key) for key in {each.claim.key for each, _ in changes}}
        for each, size in changes:
            if (claim := grown[each.claim.key]) and (allocation := claim.status.allocation):
                results = tuple(
                    resized(result, size) if result.share_id == each.result.share_id else result
                    for result in allocation.devices.results
                )
                allocation = replace(allocation, devices=replace(allocation.devices, results=results))
                grown[claim.key] = replace(claim, status=replace(claim.status, allocation=allocation))
        wanted = {
            pod.metadata.uid: charge
            for each, _ in changes
            for pod in self._informers.users(each.claim)
            if (charge := self._converted(pod, usage, grown))
        }
        shortfall = usage.shortfall(wanted)
        return shortfall and Status(GrantReason.OVER_QUOTA, _message(shortfall, "the resize needs a further"))

    # Counting.

    def _catch_up(self) -> None:
        try:
            self._count_changes()
        except Exception:  # Every new leader would meet the same object, so it must not end this one.
            log.exception("could not count the use of ResourceQuotas")

    def _count_changes(self) -> None:
        if self._new:
            self._find_objects()
        now = self._clock.now()
        while self._changed:
            uid, item = self._changed.popitem()
            self._terminating.pop(uid, None)
            if usage := self.usage_in(name := item.metadata.namespace):
                charge = self._pod(item, usage, now) if isinstance(item, Pod) else self._of_claim(item, usage)
                if charge or uid in usage.charges:
                    self.outdated[name] = None
                    self._freed.update([name] * usage.set_charge(uid, charge))
        while self._freed:
            self._admit_blocked(self._freed.pop())

    def _find_objects(self) -> None:
        """Takes in the namespaces that have their first quota, in one pass for all of them."""
        new, self._new = self._new, set()
        for pod in self._informers.pods.objects.values():
            if pod.metadata.namespace in new:
                self._changed[pod.metadata.uid] = pod
                if pod.spec.resource_claims:
                    self._wake(pod)  # It may be in the queue already.
        for claim in self._informers.claims.objects.values():
            if claim.metadata.namespace in new:
                self._changed[claim.metadata.uid] = claim

    def _admit_blocked(self, name: str) -> None:
        """Charges the workloads that now fit, by priority and then age, before a newer one takes the room."""
        namespace = self._namespaces[name]
        for who, blocked in sorted(namespace.blocked.items(), key=lambda each: each[1].turn):
            if namespace.usage.still_lacks(blocked.shortfall):
                continue
            shortfall = namespace.usage.shortfall(blocked.wanted)
            if shortfall is None:
                self.forget(who)
                if all(self._informers.latest(each.pod) for each in blocked.members):
                    self._charge(name, blocked.wanted)
            self._wake_all(blocked.members)
        if not namespace.usage.quotas:
            del self._namespaces[name]

    def _charge(self, name: str, wanted: dict[str, QuotaCharge]) -> None:
        for uid, charge in wanted.items():
            self._namespaces[name].usage.set_charge(uid, charge)
            self.outdated[name] = None

    def _wanted(self, members: Sequence[Member], usage: NamespaceUsage) -> dict[str, QuotaCharge]:
        wanted = {}
        for member in members:
            if charge := self._converted(member.pod, usage, {}):
                wanted[member.pod.metadata.uid] = charge
            for claim in member.claims:
                if amounts := claim_amounts(claim)[1]:
                    wanted[claim.metadata.uid] = QuotaCharge(None, amounts)
        return {uid: charge for uid, charge in wanted.items() if uid not in usage.charges}

    def _pod(self, seen: Pod, usage: NamespaceUsage, now: float) -> QuotaCharge | None:
        if (pod := self._informers.latest(seen)) is None:
            return None
        keys, charge = converted_claim_keys(pod), None
        if not keys:
            charge = QuotaCharge(pod, amounts, False) if (amounts := unconverted_amounts(pod)) else None
        elif pod.metadata.uid in usage.charges or any(map(self._cache.workloads.claim, keys)):
            charge = self._converted(pod, usage, {})
        if charge and pod.metadata.deletion_timestamp:
            # Kubernetes too stops counting a pod that outlasts its grace period, as on a dead node.
            if (ends := _grace_ends(pod)) <= now:
                return None
            self._terminating[pod.metadata.uid] = pod
            self._work.add_at(ends, Work.CALL, self._grace_ended)
        return charge

    def _grace_ended(self) -> None:
        now = self._clock.now()
        self._changed |= {uid: pod for uid, pod in self._terminating.items() if _grace_ends(pod) <= now}
        self._catch_up()
        if self._terminating:
            self._work.add_at(min(map(_grace_ends, self._terminating.values())), Work.CALL, self._grace_ended)

    def _of_claim(self, seen: ResourceClaim, usage: NamespaceUsage) -> QuotaCharge | None:
        claim, uid = self._informers.claims.objects.get(seen.key), seen.metadata.uid
        if claim is None or claim.metadata.uid != uid:
            return None
        unconverted, converted = claim_amounts(claim)
        if unconverted:
            return QuotaCharge(None, unconverted, converted=False)
        in_use = self._cache.workloads.claim(claim.key) or (
            uid in usage.charges and self._informers.users(claim)
        )
        return QuotaCharge(None, converted) if converted and in_use else None

    def _converted(
        self, pod: Pod, usage: NamespaceUsage, instead: dict[str, ResourceClaim | None]
    ) -> QuotaCharge | None:
        claims = [
            claim for key in converted_claim_keys(pod) if (claim := instead.get(key) or self._claim(key))
        ]
        # While the cluster has no GPU, a whole one is taken to need all the quota, until its size is known.
        gpu_memory = self._largest_gpu or usage.least_limit(TOTAL_MEMORY) or 1
        return QuotaCharge(pod, converted_amounts(pod, claims, gpu_memory)) if claims else None

    def _claim(self, key: str) -> ResourceClaim | None:
        """Returns the claim with what it is allocated or granted, even if that is still being written."""
        return self._cache.workloads.claim(key) or self._informers.claims.objects.get(key)

    def _wake_all(self, members: Sequence[Member]) -> None:
        for member in members:
            self._wake(member.pod)


def _turn(members: Sequence[Member]) -> tuple[int, float]:
    return -max(each.pod.spec.priority for each in members), min(each.created for each in members)


def _grace_ends(pod: Pod) -> float:
    return parse_instant(pod.metadata.deletion_timestamp or "")


def _message(shortfall: Shortfall, subject: str) -> str:
    key, (name, _, hard), needed = shortfall
    if needed > hard:
        fix = "ask for less, or have the quota raised"
    else:
        fix = "wait for other pods of the namespace to end, or have the quota raised"
    return f"ResourceQuota {key} has no room: {subject} {needed} of {name}, limited to {hard}: {fix}"
