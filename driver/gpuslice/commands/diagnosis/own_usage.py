"""Reads what the controller tells a namespace of its own queues and slices, in its GPUUsage and its claims.

That is all that a team can see of these without rights across the cluster.
"""

from gpuslice.api.receipt import ChargedDevice, receipt_of
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.api.times import parse_instant
from gpuslice.api.usage import NAME, NamespaceUsage, QueueSummary
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.kube.usage_kinds import USAGES

# The controller renews it at least once a minute. The rest allows for our clock.
_CURRENT_SECONDS = 180


async def read_usages(reader: ClusterReader, namespace: str) -> dict[str, NamespaceUsage]:
    """Returns them by namespace, for one namespace or for all. Raises `Forbidden`."""
    found = await reader.list_all(USAGES, namespace, fields=f"metadata.name={NAME}")
    return {each.metadata.namespace: each.status for each in found.values()}


def is_current(usage: NamespaceUsage, now: float) -> bool:
    """Returns whether the use of its slices is recent enough to be shown as present use."""
    return bool(usage.updated) and now - parse_instant(usage.updated) < _CURRENT_SECONDS


def queue_among(usage: NamespaceUsage, asked: str) -> QueueSummary | None:
    """Returns the queue of a pod that asks for this one, or for none. None if it may not use that queue."""
    # Where there is no GPUQueue at all, the controller overlooks what a pod asks for.
    return next((each for each in usage.queues if asked in ("", each.name) or not each.name), None)


def charged_device(claim: ResourceClaim, result: Result) -> ChargedDevice | None:
    """Returns the model and size of a claim's device, for one who may not read its ResourceSlice."""
    receipt = receipt_of(claim)
    return next((each for each in receipt.devices if each.device == result.device), None) if receipt else None
