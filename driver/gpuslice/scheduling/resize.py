"""Decides whether running slices may be resized, given their class, their GPUs' room and their quota."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.api.config import compute_limit, limits_by_source
from gpuslice.api.grant import Grant, GrantStatus, SliceSize, grant_status_of, larger
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY, PREEMPTIBLE
from gpuslice.api.quantity import format_quantity, whole
from gpuslice.api.resizing import Resize
from gpuslice.api.resource import AllocatedDevices, Allocation, ResourceClaim, Result
from gpuslice.api.share import resized
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.devices import DeviceEntry, DeviceId
from gpuslice.scheduling.cluster.resources import UNIT, format_amount
from gpuslice.scheduling.preemption.plan import Plan, reserving
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.reasons import GrantReason, Status
from gpuslice.scheduling.workload import AdmittedWorkload


@dataclass(frozen=True, slots=True)
class Slice:
    """Describes one of gpuslice's results in an allocated claim."""

    claim: ResourceClaim
    result: Result
    status: GrantStatus

    @property
    def device(self) -> DeviceId:
        return self.result.driver, self.result.pool, self.result.device

    @property
    def class_limit(self) -> int | None:
        """Returns the `computeLimit` of the slice's class."""
        allocation = self.claim.status.allocation or Allocation()
        return limits_by_source(allocation.devices.config, self.result.request).get("FromClass")

    def size_after(self, resize: Resize) -> SliceSize:
        """Returns the size that the resize asks for, with the current value for what it leaves out."""
        now = self.status.in_force
        return SliceSize(
            memory=resize.memory or now.memory,
            compute=resize.compute or now.compute,
            limit=resize.limit or now.limit,
        )

    def grant_for(self, size: SliceSize) -> Grant:
        """Returns a grant of the next generation, if the size is new. No grant may be pending."""
        grant, now = self.status.grant, self.status.in_force
        if size == now:
            return grant
        grant = replace(grant, suspension=self.status.suspended, suspension_before=self.status.suspended)
        return replace(grant, generation=grant.generation + 1, figures=size, before=now)


SliceChange = tuple[Slice, SliceSize]


def slices_of(claim: ResourceClaim) -> list[Slice]:
    """Returns the claim's slices. A slice that has no grant yet gets one of its allocated size."""
    found, devices = [], (claim.status.allocation or Allocation()).devices
    for result in devices.results:
        if result.driver == DRIVER and not result.admin_access:
            held, limit = result.consumed_capacity, compute_limit(devices.config, result.request)
            first = SliceSize(
                memory=whole(held.get(MEMORY, 1)), compute=whole(held.get(COMPUTE, 1)), limit=limit
            )
            status = grant_status_of(claim, result) or GrantStatus(grant=Grant(figures=first, before=first))
            found.append(Slice(claim, result, status))
    return found


def check_resize(
    cache: Cache, changes: Sequence[SliceChange], reserved: Sequence[Plan], *, together: bool = False
) -> Status | None:
    """Returns why these slices of one workload may not change, or None if they may.

    They must not take reserved room, unless the reservation waits for this workload to end. One slice's
    shrinking pays for another's growth only if they succeed or fail `together`.
    """
    with cache.reservations.except_for() as persistent:
        return _check(cache, changes, [*persistent, *reserved], together)


def _check(
    cache: Cache, changes: Sequence[SliceChange], reserved: Sequence[Plan], together: bool
) -> Status | None:
    changes = [(each, size) for each, size in changes if size != each.status.in_force]
    workload = cache.workloads.of_claim(changes[0][0].claim) if changes else None
    for each, size in changes:
        if (entry := cache.cluster.devices.entry(each.device)) is None:
            return Status(GrantReason.NO_ROOM, f"{_name(each)} is in no ResourceSlice just now: see its node")
        if cause := _why_impossible(each, size, entry):
            return Status(GrantReason.REFUSED, f"ResourceClaim {each.claim.key} {cause}")
    if workload is None:
        return None
    nodes = {each.result.pool for each, _ in changes}
    overlapping = [
        plan
        for plan in reserved
        if any(placed.node in nodes for placed in plan.placements)
        and all(each.key != workload.key for each in plan.waits_for)
    ]
    with reserving(cache.cluster, overlapping):
        shortage = _shortage(cache, changes)
    if shortage and overlapping and not _shortage(cache, changes):
        shortage = "the room that it needs is reserved for a pending workload: it grows when there is more"
    if shortage:
        return Status(GrantReason.NO_ROOM, shortage)
    by_queue: defaultdict[AdmittedWorkload, list[SliceChange]] = defaultdict(list)
    for each, size in changes:
        by_queue[cache.workloads.of_claim(each.claim) or workload].append((each, size))
    return next(
        filter(None, (_over_quota(cache, own, part, together) for part, own in by_queue.items())), None
    )


def _why_impossible(each: Slice, new: SliceSize, entry: DeviceEntry) -> str | None:
    total, class_limit = entry.kind.total(MEMORY) // UNIT, each.class_limit
    if not each.result.share_id:
        return f"holds {_name(each)} whole, and it cannot be shared: claim another device instead"
    first = slices_of(replace(each.claim, status=replace(each.claim.status, devices=())))
    allocated = next(other.status.in_force for other in first if other.result == each.result)
    if allocated.memory >= total and allocated.limit is None:
        return (
            "has a whole GPU, which runs without the shim and so cannot be resized: start the pod again with "
            "less memory, or with a computeLimit"
        )
    if new.memory > total:
        return f"cannot have memory {format_quantity(new.memory)}: its GPU has {format_quantity(total)}"
    if class_limit is not None and max(new.compute, new.limit or 0) > class_limit:
        return f"cannot go above its class's computeLimit of {class_limit}: ask for that at most"
    if new.limit is not None and new.compute > new.limit:
        return f"cannot have compute {new.compute} under a limit of {new.limit}: change both together"
    return None


def _shortage(cache: Cache, changes: Sequence[SliceChange]) -> str | None:
    """Returns what the GPUs lack. What one change gives up is not free until the node has applied it."""
    wanted: Counter[tuple[DeviceId, str]] = Counter()
    for each, new in changes:
        old, entry = each.status.charged, cache.cluster.devices.entry(each.device)
        assert entry is not None
        for name, more in ((MEMORY, new.memory - old.memory), (COMPUTE, new.compute - old.compute)):
            wanted[each.device, name] += max(more, 0) * UNIT
            free = 0 if entry.taken else max(entry.free.get(name, 0), 0)
            if more > 0 and wanted[each.device, name] > free:
                return (
                    f"ResourceClaim {each.claim.key} needs {format_amount(wanted[each.device, name])} more "
                    f"{name}, and {_name(each)} has {format_amount(free)} free: ask for less, or wait for "
                    "others to end"
                )
    return None


def _over_quota(
    cache: Cache, changes: Sequence[SliceChange], workload: AdmittedWorkload, together: bool
) -> Status | None:
    old, new = (
        cache.costs.usage([Allocation(devices=AllocatedDevices(results=tuple(results)))])
        for results in (
            [resized(each.result, each.status.billed) for each, _ in changes],
            [
                resized(each.result, new if together else larger(new, each.status.billed))
                for each, new in changes
            ],
        )
    )
    net = plus(plus(new, old, -1), workload.charged.in_transit or {}, -1)
    usage, queue = cache.usage, workload.charged.queue
    for excess in usage.excesses(queue, net):
        if excess.asked > 0:
            what = "budget" if excess.renewed else "limit"
            return Status(
                GrantReason.OVER_QUOTA, f"{excess}: wait for its workloads to end, or have the {what} raised"
            )
    more = {product: amount for product, amount in net.items() if amount > 0}
    if not workload.charged.preemptible and not usage.covers_protected(queue, more):
        message = f'with {PREEMPTIBLE}: "false" it grows only within its queue\'s guarantee: have that raised'
        return Status(GrantReason.OVER_QUOTA, message)
    return None


def _name(each: Slice) -> str:
    return f"{each.result.device} of {each.result.pool}"
