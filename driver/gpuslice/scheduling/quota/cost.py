"""Works out what a claim is charged, and to which queue.

A slice costs the larger of its parts of a GPU's memory and compute. The receipt in a claim's allocation keeps
it in the queue that admitted it, whatever its pods' labels come to say and whichever workload it is tied to.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from gpuslice.api.grant import grant_status_of
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY
from gpuslice.api.owners import is_replaced
from gpuslice.api.receipt import VERSION, ChargedDevice, Receipt, receipt_in, receipt_of, with_receipt
from gpuslice.api.resource import Allocation, ResourceClaim, Result
from gpuslice.api.share import ALL_COMPUTE, as_resized, held_capacity
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.resources import UNIT, DeviceKind, billionths, consumption
from gpuslice.scheduling.cluster.selectors import MATCHES, SelectorBudget, selector_results
from gpuslice.scheduling.cluster.suspension import state_of
from gpuslice.scheduling.outcomes import InvalidRequest, Placed
from gpuslice.scheduling.placement.requests import DeviceRequest, read_requests
from gpuslice.scheduling.quota.tree import QueueTree
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.workload import Bypass, QueueUsage, Usage, Workload

UNKNOWN_PRODUCT = "?"
"""The product of a device that no ResourceSlice lists just now, and that no receipt describes."""

_MIG_PARTS = 7
_MAX_ESTIMATES = 4096


class Cost(NamedTuple):
    """Says what one request takes of one product."""

    product: str
    gpus: int
    compute: int
    """The GPU time that the request can count on."""


CostEstimate = tuple[Cost, ...]
"""The least that one request would take of each product that could meet it, the cheapest first."""


class CostModel:
    """Prices allocations exactly, and pending claims before it is known which GPUs they get."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._products: dict[DeviceKind, tuple[str, int]] = {}
        self._estimates: dict[bytes, list[CostEstimate]] = {}

    def costs(self, allocations: Iterable[Allocation | None]) -> list[Cost]:
        return [self._cost(result, each) for each in allocations if each for result in _charged(each)]

    def usage(self, allocations: Iterable[Allocation | None]) -> Usage:
        return usage_of(self.costs(allocations))

    def charged_devices(self, allocation: Allocation) -> tuple[ChargedDevice, ...]:
        """Describes the devices of an allocation that has just been decided, for its receipt."""
        found = []
        for pool, device in sorted({(result.pool, result.device) for result in _charged(allocation)}):
            if entry := self._cluster.devices.entry((DRIVER, pool, device)):
                memory = entry.kind.total(MEMORY) // UNIT
                found.append(ChargedDevice(device, *self._product(entry.kind), memory))
        return tuple(found)

    def estimates(self, workload: Workload) -> list[CostEstimate]:
        """Returns an estimate for each unallocated request that only GPUs could meet, whether or not it fits.

        A claim that is invalid has none. Placement will say what is wrong with it.
        """
        claims = [(msgspec.json.encode(each.spec.devices.requests), each) for each in workload.unallocated]
        if len(self._estimates) > _MAX_ESTIMATES:
            self.forget_estimates()
        if new := {requests: claim for requests, claim in claims if requests not in self._estimates}:
            cluster, pod = self._cluster, workload.members[0].pod
            spending = cluster.selector_budgets.for_decision(
                pod, list(new.values()), len(cluster.devices.entries), last=False
            )
            with suppress(InvalidRequest), spending as budget:
                for requests, claim in new.items():
                    found = (
                        self._estimate(r, budget) for r in read_requests([claim], cluster.classes, budget)
                    )
                    self._estimates[requests] = [each for each in found if each]
        return [each for requests, _ in claims for each in self._estimates.get(requests, ())]

    def forget_estimates(self) -> None:
        self._estimates.clear()

    def devices_of(self, products: Collection[str]) -> Mask:
        devices = self._cluster.devices
        named = [kind.is_gpu and self._product(kind)[0] in products for kind in devices.kinds]
        return np.array(named, bool)[devices.kind] & devices.live if named else np.zeros_like(devices.live)

    def products(self) -> set[str]:
        return {self._product(kind)[0] for kind in self._cluster.devices.kinds if kind.is_gpu}

    def total_gpus(self) -> int:
        """Returns how many GPUs the cluster has, free or not."""
        devices = self._cluster.devices
        counts = np.bincount(devices.kind[devices.live], minlength=len(devices.kinds))
        return sum(int(counts[kind.number]) for kind in devices.kinds if kind.is_gpu)

    def in_service(self) -> Usage:
        """Returns what all the devices that have no taint would be charged."""
        devices = self._cluster.devices
        entries = (devices.entries[index] for index in devices.live.nonzero()[0].tolist())
        usable = (each for each in entries if each.kind.is_gpu and not each.device.taints)
        return usage_of(self._share(each.kind, None) for each in usable)

    def _estimate(self, request: DeviceRequest, budget: SelectorBudget) -> CostEstimate:
        devices, least = self._cluster.devices, dict[str, Cost]()
        for option in request:
            matching = devices.live
            for each in option.selectors:
                matching = matching & (selector_results(devices, each.selector, matching, budget) == MATCHES)
            for number in np.bincount(devices.kind[matching]).nonzero()[0].tolist():
                kind = devices.kinds[number]
                if (amounts := consumption(kind, option.capacity)) is None:
                    continue
                if not kind.is_gpu or option.request.admin_access:
                    return ()
                product, gpus, compute = self._share(kind, dict(amounts) or None)
                cost = Cost(product, gpus * option.min_count, compute * option.min_count)
                least[product] = min(cost, least.get(product, cost))
        return tuple(sorted(least.values(), key=lambda cost: (cost.gpus, cost.product)))

    def _cost(self, result: Result, allocation: Allocation) -> Cost:
        held = held_capacity(result)
        amounts = None if held is None else {name: billionths(amount) for name, amount in held.items()}
        if entry := self._cluster.devices.entry((result.driver, result.pool, result.device)):
            return self._share(entry.kind, amounts)
        receipt = receipt_in(allocation)
        for each in receipt.devices if receipt else ():
            if each.device == result.device:
                return _part(each.product, each.nano_gpus, (each.memory * UNIT, ALL_COMPUTE * UNIT), amounts)
        gpus = UNIT if amounts is None else amounts.get(COMPUTE, 0) // ALL_COMPUTE
        return Cost(UNKNOWN_PRODUCT, gpus, gpus)

    def _share(self, kind: DeviceKind, amounts: dict[str, int] | None) -> Cost:
        return _part(*self._product(kind), (kind.total(MEMORY), kind.total(COMPUTE)), amounts)

    def _product(self, kind: DeviceKind) -> tuple[str, int]:
        """Returns the product's name, and how much of a card one device of this kind is."""
        if kind not in self._products:
            devices = self._cluster.devices
            found = (devices.live & (devices.kind == kind.number)).nonzero()[0]
            if not len(found):
                return UNKNOWN_PRODUCT, UNIT
            attributes = devices.entries[int(found[0])].device.attributes
            product, profile = (
                (attributes[name].string or "") if name in attributes else ""
                for name in ("productName", "profile")
            )
            parts = re.match(r"([1-7])[cg]\.", profile)
            self._products[kind] = product, int(parts[1]) * UNIT // _MIG_PARTS if parts else UNIT
        return self._products[kind]


def usage_of(costs: Iterable[Cost]) -> Usage:
    usage: dict[str, int] = {}
    for cost in costs:
        usage[cost.product] = usage.get(cost.product, 0) + cost.gpus
    return usage


def least_usage(estimates: Sequence[CostEstimate], excluded: Collection[str] = ()) -> Usage | None:
    """Returns the usage on the cheapest products, or None if only excluded ones can meet some request."""
    cheapest = [next((cost for cost in each if cost.product not in excluded), None) for each in estimates]
    return None if None in cheapest else usage_of(filter(None, cheapest))


def _charged(allocation: Allocation) -> list[Result]:
    return [each for each in allocation.devices.results if each.driver == DRIVER and not each.admin_access]


def _part(product: str, whole: int, totals: tuple[int, int], amounts: dict[str, int] | None) -> Cost:
    """Returns the cost of these amounts on a device whose memory and compute are the `totals`."""
    if amounts is None:
        return Cost(product, whole, whole)
    memory = amounts.get(MEMORY, 0) * whole // (totals[0] or 1)
    compute = amounts.get(COMPUTE, 0) * whole // (totals[1] or 1)
    gpus = max(memory, compute)
    # With no neighbours, or no guarantee to speak of, its part of the card is the best guide to its time.
    return Cost(product, gpus, gpus if memory == whole or compute <= UNIT // ALL_COMPUTE else compute)


def with_receipts(
    costs: CostModel,
    tree: QueueTree,
    workload: Workload,
    placements: Sequence[Placed],
    continues: Receipt | None = None,
) -> list[Placed]:
    """Adds a receipt to each allocation. A replacement names the earlier decision that it `continues`."""
    receipt = Receipt(
        version=VERSION,
        queue=workload.requested_queue,
        preemptible=workload.preemptible,
        shim=tree.watches(workload.queue),
    )
    allocations = {uid: each for placed in placements for uid, each in placed.allocations.items()}
    changed = msgspec.structs.replace
    if all(is_replaced(pod) and not pod.spec.node_name for pod in workload.pods):
        receipt = changed(receipt, any_node=True, moved=workload.bypass is Bypass.MOVED)
    if continues:
        receipt = changed(receipt, decision_id=continues.decision_id, nano_gpus=continues.nano_gpus)
    elif len(allocations) > 1:
        total = sum(costs.usage(allocations.values()).values())
        receipt = changed(receipt, decision_id=min(allocations), nano_gpus=total)
    signed = {
        uid: with_receipt(each, changed(receipt, devices=costs.charged_devices(each)))
        for uid, each in allocations.items()
    }
    return [changed(each, allocations={uid: signed[uid] for uid in each.allocations}) for each in placements]


def usage_by_queue(
    costs: CostModel, claims: Sequence[ResourceClaim], default: QueueUsage, before: Sequence[QueueUsage]
) -> Sequence[QueueUsage]:
    """Returns at least one entry, with `queue` not yet set. `default` is for claims that have no receipt."""
    groups: defaultdict[str, list[tuple[ResourceClaim, bool]]] = defaultdict(list)
    for claim in claims:
        if receipt := receipt_of(claim):
            groups[receipt.queue].append((claim, receipt.preemptible))
        elif costs.costs([claim.status.allocation]):
            groups[default.requested_queue].append((claim, default.preemptible))
    found = []
    for requested in sorted(groups, key=lambda name: (not before or name != before[0].requested_queue, name)):
        own = [claim for claim, _ in groups[requested]]
        uids = tuple(sorted(claim.metadata.uid for claim in own))
        usage, in_transit = costs.usage(map(charged_allocation, own)), None
        if old := next((each for each in before if each.claims == uids), None):
            if UNKNOWN_PRODUCT in usage:  # Its ResourceSlice is away, as when kubelet restarts.
                usage = old.in_full
            elif sum(usage.values()) < sum(old.in_full.values()) and any(map(is_rebalancing, own)):
                usage, in_transit = old.in_full, plus(old.in_full, usage, -1)
        preemptible = any(each for _, each in groups[requested])
        charged = QueueUsage("", usage, preemptible, False, requested, uids, in_transit)
        found.append(less_suspended(costs, charged, own))
    return [each for each in found if each.in_full] or [default]


def less_suspended(costs: CostModel, charged: QueueUsage, claims: Sequence[ResourceClaim]) -> QueueUsage:
    """Moves the part of a charge that is for those of its claims which are suspended out of its usage."""
    if not (suspended := [each for each in claims if state_of(each).suspension]):
        return charged
    if len(suspended) == len(claims):
        return replace(charged, usage={}, suspended=charged.usage, in_transit=None)
    less = costs.usage(map(charged_allocation, suspended))
    less = {product: amount for product, amount in less.items() if product in charged.usage}
    usage = {product: amount for product, amount in plus(charged.usage, less, -1).items() if amount > 0}
    return replace(charged, usage=usage, suspended=less)


def fail_safe_usage(
    claims: Sequence[ResourceClaim], default: QueueUsage, before: Sequence[QueueUsage]
) -> Sequence[QueueUsage]:
    """Charges claims that cannot be priced what they were charged before, or else a GPU for each slice."""
    slices = {
        claim.metadata.uid: count
        for claim in claims
        if (allocation := claim.status.allocation)
        and (count := sum(each.driver == DRIVER for each in allocation.devices.results))
    }
    if not slices:
        return [default]
    if slices.keys() == {uid for each in before for uid in each.claims}:
        return before
    if receipt := next(filter(None, map(receipt_of, claims)), None):
        default = replace(default, requested_queue=receipt.queue, preemptible=receipt.preemptible)
    usage = {UNKNOWN_PRODUCT: UNIT * sum(slices.values())}
    return [replace(default, usage=usage, claims=tuple(sorted(slices)))]


def charged_allocation(claim: ResourceClaim) -> Allocation | None:
    """Returns the claim's allocation, with the sizes that count against its queue."""
    return as_resized(claim, attrgetter("billed")).status.allocation


def is_rebalancing(claim: ResourceClaim) -> bool:
    allocation = claim.status.allocation
    results = allocation.devices.results if allocation and claim.status.devices else ()
    return any((status := grant_status_of(claim, each)) and status.grant.provisional for each in results)
