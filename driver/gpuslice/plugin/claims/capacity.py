"""Checks that a GPU has room for a claim to start or resume, or for a slice to grow. No I/O.

This is the last check against overbooking: the API server stores any allocation that has the right shape.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from gpuslice.agent.control import Phase
from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import format_quantity
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice
from gpuslice.plugin.devices.inventory import Offer
from gpuslice.plugin.errors import NO_ROOM, NODE_TROUBLE, GrantRefused, NoRoomYet


def require_room(new: PreparedClaim, prepared: Iterable[PreparedClaim], offers: Mapping[str, Offer]) -> None:
    """Raises `NotYet` if `new` would overbook a device, and `BadInput` if it would do so even alone.

    A claim that is suspended need only fit alone.
    """
    others = [claim for claim in prepared if claim.uid != new.uid and not new.suspended]
    for name in sorted({device.name for device in new.devices if device.memory}):
        offer = offers[name]
        capacity = in_words(offer.memory, ALL_COMPUTE)
        memory, compute = held_on([replace(new, phase=Phase.RUNNING)], offer.uuid)
        needs = f"it needs {in_words(memory, compute)} of {name}"
        if memory > offer.memory or compute > ALL_COMPUTE:
            raise BadInput(f"{needs}, which has only {capacity}: ask for less")
        taken_memory, taken_compute = held_on(others, offer.uuid)
        if memory + taken_memory > offer.memory or compute + taken_compute > ALL_COMPUTE:
            # The others go unnamed: this reaches the pod's owner, who may not see their namespaces.
            raise NoRoomYet(
                f"{needs}, which has {capacity}, but other claims still hold "
                f"{in_words(taken_memory, taken_compute)}: the pod starts once enough of them have ended"
            )


def require_room_to_grow(
    old: PreparedDevice, new: PreparedDevice, claims: Iterable[PreparedClaim], offer: Offer
) -> None:
    """Raises `GrantRefused` unless the GPU has room for `old`, which is in `claims`, to become `new`."""
    memory, compute = held_on(claims, old.uuid)
    memory, compute = memory - old.memory, compute - old.compute
    if (new.memory > old.memory and memory + new.memory > offer.memory) or (
        new.compute > old.compute and compute + new.compute > ALL_COMPUTE
    ):
        raise GrantRefused(
            NO_ROOM,
            f"it needs {in_words(new.memory, new.compute)} of {old.name}, which has "
            f"{in_words(offer.memory, ALL_COMPUTE)}, but other slices still hold "
            f"{in_words(memory, compute)}: ask again once enough of them have ended",
            retryable=True,
        )


def require_room_to_resume(
    prepared: PreparedClaim, claims: Collection[PreparedClaim], offers: Mapping[str, Offer]
) -> None:
    """Raises `GrantRefused` unless a suspended claim's room is free on each of its GPUs."""
    by_uuid = {offer.uuid: offer for offer in offers.values()}
    for device in (each for each in prepared.devices if each.memory):
        if (offer := by_uuid.get(device.uuid)) is None:
            message = f"the node has no device {device.name} now: check its GPUs with nvidia-smi"
            raise GrantRefused(NODE_TROUBLE, message, retryable=True)
        memory, compute = held_on([replace(prepared, phase=Phase.RESUMING)], device.uuid)
        taken_memory, taken_compute = held_on(claims, device.uuid)
        if memory + taken_memory > offer.memory or compute + taken_compute > ALL_COMPUTE:
            raise GrantRefused(
                NO_ROOM,
                f"it needs {in_words(memory, compute)} of {offer.name}, but other claims still hold "
                f"{in_words(taken_memory, taken_compute)}: it resumes once enough of them have gone",
                retryable=True,
            )


def held_on(claims: Iterable[PreparedClaim], uuid: str) -> tuple[int, int]:
    """Returns the memory and the compute that the claims hold of one device. A suspended one holds none."""
    devices = [each for claim in claims if not claim.suspended for each in claim.devices if each.uuid == uuid]
    return sum(device.memory for device in devices), sum(device.compute for device in devices)


def in_words(memory: int, compute: int) -> str:
    return f"memory {format_quantity(memory)} and compute {compute}"
