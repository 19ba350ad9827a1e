"""Turns a part of a card, such as a quarter, into the amounts of memory that a claim must name."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.names import DRIVER, GPU_MEMORY, MEMORY
from gpuslice.api.quantity import MIB, whole
from gpuslice.api.queue import is_model
from gpuslice.api.resource import Attribute, ResourceSlice
from gpuslice.manifests.conversion.gpu_request import MOST_MEMORY, MOST_SIZES, GpuRequest

GIVE_THE_SIZE = f"give the GPUs' memory with --gpu-memory, or with the namespace annotation {GPU_MEMORY}"

# Cards whose memory differs by less, as an A100's and an H100's does, count as one size.
_ALIKE = Fraction(105, 100)


@dataclass(frozen=True, slots=True, order=True)
class Card:
    product: str
    """Its product name, or "" if only its size is known."""
    memory: int
    """The bytes that can be claimed."""


def cards_in(resource_slice: ResourceSlice) -> frozenset[Card]:
    """Returns the kinds of GPU that can be sliced there, which leaves out MIG instances and other drivers."""
    cards = set()
    for device in resource_slice.spec.devices if resource_slice.spec.driver == DRIVER else ():
        if device.allow_multiple_allocations and MEMORY in device.capacity:
            product = device.attributes.get("productName", Attribute()).string or ""
            with suppress(BadInput):  # A slice from a file has not been through the API server.
                cards.add(Card(product, whole(device.capacity[MEMORY].value)))
    return frozenset(each for each in cards if MIB <= each.memory <= MOST_MEMORY * MIB)


def part_of_card(request: GpuRequest, part: Fraction, cards: Iterable[Card]) -> GpuRequest | None:
    """Returns the request with that part of whichever card it gets, or None if none that it takes is known.

    Amounts are rounded down, and alike cards count as the smallest of them, so parts that add up to one
    fit on one card. The border between two sizes is halfway, since a new driver may reserve a little more.
    """
    sizes = sorted({each.memory // MIB for each in cards if _takes(request, each.product)})
    if not sizes:
        return None
    gaps = [(low, high) for low, high in pairwise(sizes) if high > low * _ALIKE]
    widest = sorted(gaps, key=lambda gap: Fraction(*gap))[: MOST_SIZES - 1]
    larger = tuple(((low + high) // 2, max(1, int(high * part))) for low, high in sorted(widest))
    return replace(request, memory=max(1, int(sizes[0] * part)), on_larger_cards=larger)


def _takes(request: GpuRequest, product: str) -> bool:
    if not product:
        return True
    wanted = not request.models or any(is_model(each, product) for each in request.models)
    return wanted and not any(is_model(each, product) for each in request.not_models)
