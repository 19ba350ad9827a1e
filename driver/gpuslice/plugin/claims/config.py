"""Works out what a claim gets on this node, from its allocation and any grant. No I/O."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.agent.control import Phase
from gpuslice.api.config import limits_by_source
from gpuslice.api.errors import BadInput
from gpuslice.api.grant import GrantStatus, SliceSize, grant_status_of
from gpuslice.api.receipt import receipt_in
from gpuslice.api.resource import Allocation, ResourceClaim, Result
from gpuslice.api.share import ALL_COMPUTE, share_of
from gpuslice.plugin.claims.capacity import in_words, require_room
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice, our_results
from gpuslice.plugin.devices.inventory import Offer
from gpuslice.plugin.errors import NO_ROOM, NODE_TROUBLE, NOT_RESIZABLE, GrantRefused, NotYet

_FIXED = {
    "whole": "is a whole GPU that runs without the shim, so nothing could hold it to another size: "
    "create the claim again with the size you want, or with a computeLimit",
    "mig": "is a MIG instance, whose size is fixed: claim another profile",
    "admin": "is held by admin access, which has no share: claim a slice",
}


def require_on_node(claim: ResourceClaim, node_name: str) -> None:
    if claim.status.allocation is None:
        raise BadInput("it is not allocated any more: if its pod does not start soon, create the pod again")
    for result in our_results(claim):
        if result.pool != node_name:
            raise BadInput(
                f"its device {result.device} is on node {result.pool}, and the pod is on {node_name}: "
                "if the pod does not start soon, create it again"
            )


def resolve(claim: ResourceClaim, offers: Mapping[str, Offer]) -> PreparedClaim:
    """Ties each device's name to a UUID, and each share to its size as allocated. `offers` are by name."""
    meta, allocation = claim.metadata, claim.status.allocation or Allocation()
    devices = []
    for position, result in enumerate(our_results(claim)):
        if result.device not in offers:
            raise NotYet(f"the node has no device {result.device} now: check its GPUs with nvidia-smi")
        # Runtimes cache CDI devices by name, so a claim that is allocated anew must get new names.
        digits = zlib.crc32(f"{position} {result.device} {result.share_id}".encode())
        devices.append(
            _prepared_device(f"{meta.uid}-{digits:08x}", allocation, result, offers[result.device])
        )
    return PreparedClaim(uid=meta.uid, namespace=meta.namespace, name=meta.name, devices=tuple(devices))


def _prepared_device(device_id: str, allocation: Allocation, result: Result, offer: Offer) -> PreparedDevice:
    share = share_of(allocation, result, offer.memory)
    if not result.admin_access and min(share.memory, share.compute) <= 0:
        raise BadInput(f"its share of {result.device} has no memory or no compute: create the claim again")
    if offer.mig and not (share.whole or result.admin_access):
        raise BadInput(f"it has a share of {result.device}, but a MIG instance can only be held whole")
    receipt = receipt_in(allocation)
    bare = share.whole and share.limit is None and not (receipt and receipt.shim)
    return PreparedDevice(
        id=device_id,
        kind="admin" if result.admin_access else "mig" if offer.mig else "whole" if bare else "slice",
        request=result.request,
        name=result.device,
        share_id=result.share_id,
        uuid=offer.uuid,
        memory=share.memory,
        compute=share.compute,
        limit=share.limit,
    )


def in_force(claim: ResourceClaim, offers: Mapping[str, Offer]) -> PreparedClaim:
    """Returns the claim with the last sizes, and any suspension, that the node has said it applied."""
    return _with_grants(claim, offers, lambda status: status.in_force)


def at_start(
    claim: ResourceClaim, others: Collection[PreparedClaim], offers: Mapping[str, Offer]
) -> PreparedClaim:
    """Returns what a claim is prepared with, or raises as `require_room` does.

    That includes a grant yet to be answered, if it fits. Programs size themselves by the memory that they
    find, so they must not start with the old amount. A claim that is suspended starts so, because its room
    may be lent.
    """
    with suppress(NotYet, BadInput):
        granted = _with_grants(
            claim, offers, lambda each: each.grant.figures if each.pending else each.in_force
        )
        require_room(granted, others, offers)
        return granted
    prepared = in_force(claim, offers)
    require_room(prepared, others, offers)
    return prepared


def _with_grants(
    claim: ResourceClaim, offers: Mapping[str, Offer], pick: Callable[[GrantStatus], SliceSize]
) -> PreparedClaim:
    prepared = resolve(claim, offers)
    for device, _, status in grant_statuses(prepared, claim):
        if status.grant.generation:
            for size in (status.in_force, pick(status)):
                with suppress(GrantRefused):  # It is answered once the claim is prepared.
                    require_under_class_limit(claim, device, size)
                    prepared = prepared.with_device(resized(device, size, offers))
        if (suspension := status.suspended) and device.kind == "slice":
            prepared = replace(prepared, phase=Phase.SUSPENDED, cause=suspension.cause)
    return prepared


def grant_statuses(
    prepared: PreparedClaim, claim: ResourceClaim
) -> Iterator[tuple[PreparedDevice, Result, GrantStatus]]:
    """Yields each device that has an entry in `claim`, which must be the one that `prepared` matches."""
    for device, result in zip(prepared.devices, our_results(claim), strict=True):
        if status := grant_status_of(claim, result):
            yield device, result, status


def resized(device: PreparedDevice, size: SliceSize, offers: Mapping[str, Offer]) -> PreparedDevice:
    """Returns the device at a new size, or raises `GrantRefused`.

    Its kind never changes: a running container cannot gain the shim, or lose it.
    """
    offer, name = offers.get(device.name), device.name
    if offer is None or offer.uuid != device.uuid:
        message = f"the node has no device {name} now: check its GPUs with nvidia-smi"
        raise GrantRefused(NODE_TROUBLE, message, retryable=True)
    whole = size.memory >= offer.memory
    new = replace(
        device, memory=size.memory, compute=ALL_COMPUTE if whole else size.compute, limit=size.limit
    )
    if device.kind != "slice" and new != device:
        raise GrantRefused(NOT_RESIZABLE, f"{name} {_FIXED[device.kind]}")
    if new.memory > offer.memory:
        raise GrantRefused(NO_ROOM, f"{name} has only {in_words(offer.memory, ALL_COMPUTE)}: ask for less")
    if not whole and new.compute > (new.limit or ALL_COMPUTE):
        raise GrantRefused(
            NOT_RESIZABLE,
            f"compute {new.compute} is above the limit of {new.limit}: lower the first or raise the second",
        )
    return new


def require_under_class_limit(claim: ResourceClaim, device: PreparedDevice, size: SliceSize) -> None:
    """Raises `GrantRefused` for a limit above the DeviceClass's.

    The class's limit is read from the allocation, which unlike a grant cannot be changed.
    """
    config = (claim.status.allocation or Allocation()).devices.config
    most = limits_by_source(config, device.request).get("FromClass", ALL_COMPUTE)
    if (limit := size.limit or ALL_COMPUTE) > most:
        raise GrantRefused(
            NOT_RESIZABLE,
            f"a limit of {limit} is above its class's computeLimit of {most}: ask for that at most",
        )


def larger(old: PreparedDevice, new: PreparedDevice) -> PreparedDevice:
    """Returns the room to record while the agent may have either size."""
    limit = max(old.limit, new.limit) if old.limit and new.limit else None
    return replace(
        old, memory=max(old.memory, new.memory), compute=max(old.compute, new.compute), limit=limit
    )
