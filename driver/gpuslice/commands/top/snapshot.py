"""Describes one node as `top` shows it, from the API's objects and the plugin's report. No I/O.

These structs are also the command's JSON, which is public. A figure that is not known is None.
"""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpuslice.api import health
from gpuslice.api.errors import BadInput
from gpuslice.api.grant import GrantStatus, grant_status_of
from gpuslice.api.names import DRIVER, MEMORY
from gpuslice.api.quantity import whole
from gpuslice.api.resource import Allocation, Attribute, ResourceClaim, ResourceSlice, Result
from gpuslice.api.share import ALL_COMPUTE, Share, share_of
from gpuslice.api.usage import NodeUsage, SliceUsage, Usage
from gpuslice.commands.diagnosis.own_usage import charged_device
from gpuslice.commands.diagnosis.suspension import (
    SuspensionState,
    is_in_lent_room,
    is_suspended,
    obstacle_of,
    suspension_state,
)

HEALTHY, UNKNOWN = "healthy", "unknown"
# In place of a size that we may not read.
_ANY_SIZE = 1 << 62

Plugin = Literal["ready", "down", "unknown"]


class _Shown(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Amount(_Shown, frozen=True, kw_only=True):
    """Bytes of memory, or percent of one GPU's time. A GPU's `limit` is its whole capacity."""

    guaranteed: int | None = None
    limit: int | None = None
    used: float | None = None


class Slice(_Shown, frozen=True, kw_only=True):
    namespace: str
    claim: str
    request: str
    pods: tuple[str, ...]
    memory: Amount
    compute: Amount
    idle_seconds: float | None
    """None for a suspended slice, which wastes nothing."""
    suspension: SuspensionState | None = None
    obstacle: str = ""
    """Why it cannot be suspended, if its node has been asked."""
    in_lent_room: bool = False

    @property
    def is_suspended(self) -> bool:
        return is_suspended(self.suspension)


class Suspended(_Shown, frozen=True, kw_only=True):
    """Sums suspended slices, which count in no guarantee."""

    slices: int = 0
    memory: int = 0
    gpus: float = 0
    """What they would be charged if they ran, and so what suspension saves now."""


class Gpu(_Shown, frozen=True, kw_only=True):
    name: str
    uuid: str = ""
    product: str = ""
    state: str = HEALTHY
    reason: str = ""
    message: str = ""
    memory: Amount = Amount()
    compute: Amount = Amount()
    slices: tuple[Slice, ...] = ()
    other_slices: int = 0
    """The number of slices that count in the totals but are not listed, as those of other namespaces do."""
    suspended: Suspended = Suspended()
    """Those that are not listed count too."""


class Node(_Shown, frozen=True, kw_only=True):
    name: str
    plugin: Plugin
    agent: Plugin
    gpus: tuple[Gpu, ...]


def in_natural_order(name: str) -> list[str]:
    """Returns a sort key that puts node-9 before node-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split("([0-9]+)", name)]


def held_results(claim: ResourceClaim) -> list[Result]:
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    return [each for each in results if each.driver == DRIVER and not each.admin_access]


def snapshot_of(
    name: str,
    offered: Iterable[ResourceSlice],
    claims: Iterable[ResourceClaim],
    use: NodeUsage | None,
    *,
    plugin: Plugin,
    namespace: str = "",
    all_claims: bool = True,
    only: Container[str] | None = None,
    published: Iterable[SliceUsage] = (),
) -> Node:
    """Returns the node, with the slices of `namespace` or of all.

    Without `all_claims`, no GPU's guarantee is known. `only` has the keys of the claims to list, and leaves
    out the GPUs without one. `published` is the use that the controller last saw, for when there is no `use`.
    """
    gpus = {gpu.name: gpu for each in offered for gpu in _offered(each)}
    measured = use.slices if use else published
    usage_by_key = {(u.claim_uid, u.request, u.device, u.share_id): u.use for u in measured}
    slices: dict[str, list[Slice]] = {}
    for claim in sorted(claims, key=lambda claim: claim.key):
        for result in (each for each in held_results(claim) if each.pool == name):
            gpu = gpus.get(result.device) or gpus.setdefault(result.device, _not_offered(claim, result))
            used = usage_by_key.get(
                (claim.metadata.uid, result.request, result.device, result.share_id), Usage()
            )
            slices.setdefault(gpu.name, []).append(_slice(claim, result, gpu.memory.limit, used))

    def filled(gpu: Gpu) -> Gpu:
        held, used = slices.get(gpu.name, []), use.gpus.get(gpu.name, Usage()) if use else Usage()
        listed = tuple(
            each
            for each in held
            if namespace in ("", each.namespace)
            and (only is None or f"{each.namespace}/{each.claim}" in only)
        )
        running = [each for each in held if not each.is_suspended]
        memory = sum(each.memory.guaranteed or 0 for each in running) if all_claims else None
        compute = sum(each.compute.guaranteed or 0 for each in running) if all_claims else None
        return replace(
            gpu,
            memory=replace(gpu.memory, guaranteed=memory, used=used.memory),
            compute=Amount(guaranteed=compute, limit=ALL_COMPUTE, used=used.compute),
            slices=listed,
            other_slices=len(held) - len(listed),
            suspended=suspended_among(held, gpu.memory.limit),
        )

    shown = (filled(gpus[each]) for each in sorted(gpus, key=in_natural_order))
    return Node(
        name=name,
        plugin=plugin,
        agent="unknown" if use is None else "ready" if use.agent_answers else "down",
        gpus=tuple(gpu for gpu in shown if only is None or gpu.slices),
    )


def suspended_among(slices: Iterable[Slice], size: int | None) -> Suspended:
    """Sums those of the slices that are suspended, on a GPU with `size` bytes."""
    found = [each for each in slices if each.is_suspended]
    parts = (
        max((each.memory.guaranteed or 0) / (size or _ANY_SIZE), (each.compute.guaranteed or 0) / ALL_COMPUTE)
        for each in found
    )
    memory = sum(each.memory.guaranteed or 0 for each in found)
    return Suspended(slices=len(found), memory=memory, gpus=round(sum(parts), 3))


def _offered(resource_slice: ResourceSlice) -> Iterator[Gpu]:
    """Yields the GPUs of a ResourceSlice.

    A GPU that is out of service is yielded last with its state, whether or not it was yielded as a device.
    """
    for device in resource_slice.spec.devices:
        uuid, product, profile = (
            device.attributes.get(key, Attribute()).string or "" for key in ("uuid", "productName", "profile")
        )
        size = whole(device.capacity[MEMORY].value) if MEMORY in device.capacity else None
        product = f"{product} MIG {profile}" if profile else product
        yield Gpu(name=device.name, uuid=uuid, product=product, memory=Amount(limit=size))
    for outage in health.outages(resource_slice):
        gpu = Gpu(name=outage.gpu, uuid=outage.uuid, product=outage.product_name)
        gpu = replace(gpu, state=outage.state, reason=outage.reason, message=outage.message)
        for name, size in outage.devices.items():
            yield replace(gpu, name=name, memory=Amount(limit=size))


def _not_offered(claim: ResourceClaim, result: Result) -> Gpu:
    """Returns a GPU that is in no ResourceSlice that the user can see, as its claim describes it."""
    charged = charged_device(claim, result)
    product, size = (charged.product, charged.memory or None) if charged else ("", None)
    return Gpu(name=result.device, product=product, state=UNKNOWN, memory=Amount(limit=size))


def _slice(claim: ResourceClaim, result: Result, size: int | None, use: Usage) -> Slice:
    grant_status = grant_status_of(claim, result)
    share, suspension = (
        _in_force(claim, result, grant_status, size or _ANY_SIZE),
        suspension_state(grant_status),
    )
    if is_suspended(suspension):  # The last reading may be from before.
        use = Usage(memory=0, compute=0)
    memory = None if share.memory == _ANY_SIZE else share.memory
    return Slice(
        namespace=claim.metadata.namespace,
        claim=claim.metadata.name,
        request=result.request,
        pods=tuple(each.name for each in claim.status.reserved_for if each.resource == "pods"),
        memory=Amount(guaranteed=memory, limit=memory, used=use.memory),
        compute=Amount(guaranteed=share.compute, limit=share.limit or ALL_COMPUTE, used=use.compute),
        idle_seconds=use.idle_seconds,
        suspension=suspension,
        obstacle=obstacle_of(grant_status),
        in_lent_room=is_in_lent_room(grant_status),
    )


def _in_force(claim: ResourceClaim, result: Result, grant_status: GrantStatus | None, size: int) -> Share:
    try:
        share = share_of(claim.status.allocation or Allocation(), result, size)
    except BadInput:  # The node refuses its configuration, but it holds its room all the same.
        share = share_of(Allocation(), result, size)
    if grant_status is None or not grant_status.grant.generation:
        return share
    granted, is_whole = grant_status.in_force, grant_status.in_force.memory >= size
    compute = ALL_COMPUTE if is_whole else granted.compute
    return Share(memory=granted.memory, compute=compute, limit=granted.limit, whole=is_whole)
