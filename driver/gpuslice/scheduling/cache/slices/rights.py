"""Says which suspended slices' room a pending workload may borrow, and which it has a better claim to.

Suspended slices cost their queue nothing, so they must not keep another queue from its guarantee. Whatever a
workload could have evicted had it been running, it may take the room of while it is suspended.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cache.eviction_order import EvictionOrder
from gpuslice.scheduling.cache.reservations import Reservations
from gpuslice.scheduling.cache.slices.gpu import Capacities, Gpu, fits, sum_of
from gpuslice.scheduling.cache.slices.ledger import SliceLedger
from gpuslice.scheduling.cache.workloads import AdmittedWorkloads
from gpuslice.scheduling.cluster.devices import DeviceId, Devices
from gpuslice.scheduling.cluster.resources import Amounts, DeviceKind, billionths, consumption
from gpuslice.scheduling.decision import Reservation, plans_of
from gpuslice.scheduling.preemption.plan import footprint_of
from gpuslice.scheduling.quota.usage import UsageTracker, plus
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage, Usage, Workload, yields_to


class _Uncovered(NamedTuple):
    """Lists the suspended workloads that a queue would borrow if all ran, the most dispensable first."""

    workloads: Sequence[AdmittedWorkload]
    suspended: Usage
    """What all its suspended work would add to its charge."""
    rights: Usage
    """The part of that which keeps its right."""
    covered: Sequence[AdmittedWorkload]
    """The workloads covered only for their age, since a borrowed right has no lower a priority."""


class RoomRights:
    """Works out its answers when they are needed, and keeps them until the queue or the GPU changes."""

    def __init__(
        self,
        slices: SliceLedger,
        devices: Devices,
        workloads: AdmittedWorkloads,
        usage: UsageTracker,
        order: EvictionOrder,
    ) -> None:
        self._slices, self._devices, self._workloads = slices, devices, workloads
        self._usage, self._order = usage, order
        self._uncovered: dict[str, _Uncovered] = {}
        self._spare: dict[DeviceId, tuple[DeviceKind, Amounts]] = {}

    def workload_changed(self, workload: AdmittedWorkload) -> None:
        for part in workload.parts if self._uncovered else ():
            self._uncovered.pop(part.charged.queue, None)
        if len(self._spare) > 2 * len(self._slices.suspended_on):
            self._spare = {gpu: room for gpu, room in self._spare.items() if gpu in self._slices.suspended_on}

    def quotas_changed(self) -> None:
        self._uncovered.clear()

    def lendable(self, gpus: Iterable[DeviceId] | None = None) -> list[ResourceClaim]:
        """Returns the claims, on these GPUs or on any, that keep their room and do not want it back yet."""
        slices = self._slices
        keys = slices.suspended if gpus is None else {k: None for g in gpus for k in slices.suspended_on[g]}
        return [slices.suspended[key] for key in keys if slices.state(key).is_lent]

    def gpus_with_lent_room(self, workload: Workload) -> list[DeviceId]:
        """Returns the GPUs with a suspended slice that have room just now for any one of its requests."""
        slices = self._slices
        while slices.unread_gpus:
            self._spare.pop(device := slices.unread_gpus.pop(), None)
            if entry := self._devices.entry(device):
                spare = unwanted(slices.gpu(device))
                if min(spare.values(), default=0) > 0:
                    self._spare[device] = entry.kind, tuple(spare.items())
        sizes = sizes_of(workload)

        @cache
        def suits(kind: DeviceKind, spare: Amounts) -> bool:
            return any(fits(size, dict(spare)) for size in sizes(kind))

        return [gpu for gpu, room in self._spare.items() if suits(*room) and gpu in slices.suspended_on]

    def reclaimable(self, queue: str, usage: Usage) -> list[AdmittedWorkload]:
        """Returns the other queues' suspended workloads that this usage could reclaim if they ran."""
        return [each for other in self._owing(queue, usage) for each in other.workloads]

    def covered_for_their_age(self, queue: str, usage: Usage) -> list[ResourceClaim]:
        """Returns the claims that may lose their right in place of borrowed ones, if `may_go_together`."""
        found = (each for other in self._owing(queue, usage) for each in other.covered)
        return self._booked(claim.key for each in found for claim in each.running.claims)

    def may_go_together(self, queue: str, charges: Iterable[QueueUsage]) -> bool:
        """Returns whether each of these in turn gives back something borrowed, if all rights were in use."""
        with self._as_if_running(queue, rights_only=True):
            return self._usage.all_borrowed(queue, sorted(charges, key=lambda each: sum(each.usage.values())))

    def outranked_by(self, workload: Workload, usage: Usage, *, fair_sharing: bool) -> list[ResourceClaim]:
        """Returns the booked claims whose room the workload may have for good, the most dispensable first."""
        slices, queue = self._slices, workload.queue
        if not workload.may_preempt:
            return []
        found = self.reclaimable(queue, usage)
        priorities = self._workloads.gpu_priorities.get(queue, ())
        if min(priorities, default=workload.priority) < workload.priority or self._workloads.elastic_members:
            own = self._workloads.suspended.get(queue, ())
            lower = (each for each in own if each.charged.preemptible and yields_to(each, workload))
            found += sorted(lower, key=lambda each: (each.priority, -each.started))
        keys = [claim.key for each in found for claim in each.running.claims]
        if fair_sharing and queue and usage and slices.waiting:
            keys += self._waiting_beyond_their_share(queue, usage)
        return self._booked(keys)

    def making_way_for(self, kept: Sequence[Reservation] | None) -> list[ResourceClaim]:
        """Returns the claims without a right that wait for room which is kept for someone else.

        They were suspended for that workload. None stands for a nomination of an earlier leader's.
        """
        slices, gpus = self._slices, {gpu for plan in plans_of(kept or ()) for gpu in footprint_of(plan)}
        keys = (key for key in slices.waiting if not slices.state(key).keeps_right)
        return [slices.suspended[k] for k in keys if kept is None or not gpus.isdisjoint(slices.gpus_of(k))]

    def waiting_ahead_of(self, workload: Workload, reservations: Reservations) -> list[QueueUsage]:
        """Returns the charges of the suspended claims that are to have their quota before this workload."""
        slices, tree = self._slices, self._usage.tree
        if not slices.waiting or workload.key in reservations:
            return []
        if not any(quota.limits for quota in tree.own[workload.queue].lineage()):
            return []
        is_covered, found = self._usage.covers(workload.queue, workload.least_usage or {}), []
        for key in slices.waiting:
            other = self._workloads.of_claim(slices.suspended[key])
            if other is None or other.gone_by is not None or not other.charged.suspended:
                continue  # It is terminating, or is stuck on a dead node.
            if other.charged.queue != workload.queue:
                is_ahead = not is_covered
            else:
                is_ahead = not (yields_to(other, workload) or self.has_waited_longer(workload, key))
            found += [QueueUsage(other.charged.queue, slices.usage_of(key))] * is_ahead
        return found

    def has_waited_longer(self, workload: Workload, claim: str) -> bool:
        """Returns whether a pending peer goes before a waiting one, since it came a whole turn earlier.

        Someone is usually waiting for a wake. But without this, busy peers would keep a new one out for ever.
        """
        state, rule = self._slices.state(claim), self._usage.tree.idle.get(workload.queue)
        if not (rule and rule.oversubscription > 1 and workload.preemptible and state.waiting_since):
            return False
        return workload.created + rule.turn < state.waiting_since

    def _booked(self, keys: Iterable[str]) -> list[ResourceClaim]:
        slices = self._slices
        return [slices.suspended[k] for k in keys if k in slices.suspended and slices.state(k).is_booked]

    def _owing(self, queue: str, usage: Usage) -> list[_Uncovered]:
        if not (usage and self._workloads.suspended and self._usage.may_reclaim(queue, usage)):
            return []
        with self._as_if_running(queue):
            owing = sorted(self._usage.borrowing_queues(queue, usage), key=self._usage.fair_share_rank)
        return [self._uncovered_in(other) for other in reversed(owing)]

    def _waiting_beyond_their_share(self, queue: str, usage: Usage) -> list[str]:
        slices, found = self._slices, list[str]()
        waiting = {key for key in slices.waiting if not slices.state(key).keeps_right}
        with self._as_if_running(queue):
            for other in self._usage.borrowing_more(queue, usage) if waiting else ():
                for each in self._uncovered_in(other).workloads:
                    keys = [claim.key for claim in each.running.claims if claim.key in waiting]
                    if keys and self._usage.is_fairer(
                        queue, usage, [QueueUsage(other, each.charged.in_full)]
                    ):
                        found += keys
        return found

    @contextmanager
    def _as_if_running(self, but: str, *, rights_only: bool = False) -> Iterator[None]:
        """Charges all queues but one for their suspended work meanwhile."""
        found = {queue: self._uncovered_in(queue) for queue in self._workloads.suspended if queue != but}
        charges = [QueueUsage(q, each.rights if rights_only else each.suspended) for q, each in found.items()]
        for charged in charges:
            self._usage.add(charged)
        try:
            yield
        finally:
            for charged in charges:
                self._usage.add(charged, -1)

    def _uncovered_in(self, queue: str) -> _Uncovered:
        """Fills the guarantee with what runs, and then with the rights of the highest priority and age."""
        if queue not in self._workloads.suspended:
            return _Uncovered((), {}, {}, ())
        if queue not in self._uncovered:
            self._uncovered[queue] = self._rank(queue)
        return self._uncovered[queue]

    def _rank(self, queue: str) -> _Uncovered:
        ranked = self._order.of(queue)
        evictable = [each for each in (*ranked.elastic, *ranked.every) if each.charged.suspended][::-1]
        evictable.sort(key=self._keeps_right, reverse=True)
        borrowed, covered = list[AdmittedWorkload](), list[AdmittedWorkload]()
        rights = more = dict[str, int]()
        beyond, highest = self._usage.borrowed_with(queue, more), -math.inf
        for each in evictable:
            if each.charged.preemptible:  # The guarantee counts protected work already.
                more = plus(more, each.charged.suspended or {})
            before, beyond = beyond, self._usage.borrowed_with(queue, more)
            is_borrowed = beyond > before or not each.charged.preemptible
            (borrowed if is_borrowed else covered).append(each)
            if self._keeps_right(each):
                rights, highest = more, max(highest, each.priority if is_borrowed else highest)
        return _Uncovered(borrowed[::-1], more, rights, [e for e in covered[::-1] if e.priority <= highest])

    def _keeps_right(self, workload: AdmittedWorkload) -> bool:
        return all(self._slices.state(claim.key).keeps_right for claim in workload.running.claims)


def unwanted(gpu: Gpu) -> Capacities:
    """Returns what is free of a GPU once the slices that wait for it have resumed."""
    return plus(gpu.free, sum_of(each.amounts for each in gpu.slices if each.state.wants_room), -1)


def sizes_of(workload: Workload) -> Callable[[DeviceKind], list[Capacities]]:
    """Returns a function that lists what each of the workload's requests would take of a kind of GPU."""
    requests = (request for claim in workload.unallocated for request in claim.spec.devices.requests)
    asked = {
        tuple((name, billionths(parse_quantity(amount))) for name, amount in option.capacity.requests.items())
        for request in requests
        for _, option in request.alternatives
    }

    @cache
    def on(kind: DeviceKind) -> list[Capacities]:
        taken = (consumption(kind, each) for each in sorted(asked))
        whole = {each.name: each.total for each in kind.capacities}
        return [dict(each) or whole for each in taken if each is not None]

    return on
