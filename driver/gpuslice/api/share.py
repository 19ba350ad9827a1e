"""How much of a device an allocation holds. Placement and the node's recheck both ask here."""

from fractions import Fraction

from gpuslice.api.config import compute_limit
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Struct
from gpuslice.api.names import COMPUTE, MEMORY
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import Allocation, Result

ALL_COMPUTE = 100


def held_capacity(result: Result) -> dict[str, Fraction] | None:
    """What a result of any driver takes from its device, by capacity; None if it takes the whole device."""
    if result.admin_access:
        return {}
    if not result.share_id:
        return None
    return {name: parse_quantity(amount) for name, amount in result.consumed_capacity.items()}


class Share(Struct, frozen=True, kw_only=True):
    """A slice of one of our GPUs, as the node holds it to."""

    memory: int
    compute: int
    limit: int | None
    whole: bool


def share_of(allocation: Allocation, result: Result, gpu_memory: int) -> Share:
    """The slice that a result of ours stands for, on a GPU that has `gpu_memory` bytes for sale.

    A slice with all the memory has no neighbours, so it counts as all the compute too. Admin access
    holds nothing. Raises `BadInput` for a bad SliceConfig, or a limit below the guarantee.
    """
    limit = compute_limit(allocation.devices.config, result.request)
    if result.admin_access:
        return Share(memory=0, compute=0, limit=None, whole=False)
    held = held_capacity(result) or {}
    memory, compute = int(held.get(MEMORY, gpu_memory)), int(held.get(COMPUTE, 1))
    if limit is not None and limit < compute:
        raise BadInput(
            f"request {result.request!r} is guaranteed compute {compute}, above its computeLimit of {limit}: "
            "lower the first or raise the second, in the claim or its class"
        )
    whole = memory >= gpu_memory
    return Share(
        memory=memory, compute=max(compute, ALL_COMPUTE) if whole else compute, limit=limit, whole=whole
    )
