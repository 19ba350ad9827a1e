"""Records the amounts that the webhook took out of a pod or a claim, which a ResourceQuota may still name."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from gpuslice.api.meta import Object
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ClaimSpec
from gpuslice.scheduling.placement.requests import MAX_DEVICES

REPLACED = f"{DRIVER}/replaced"
DEVICES_OF_CLASS = ".deviceclass.resource.k8s.io/devices"


class _Replaced(msgspec.Struct, frozen=True):
    version: Literal[1]
    amounts: Annotated[dict[str, Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=64)]


def write_replaced(amounts: Mapping[str, int]) -> str:
    return msgspec.json.encode(_Replaced(1, dict(amounts)), order="deterministic").decode()


def read_replaced(item: Object) -> Counter[str]:
    """Returns the amounts by resource, or none if the annotation is absent or damaged."""
    try:
        return Counter(msgspec.json.decode(item.metadata.annotations[REPLACED], type=_Replaced).amounts)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return Counter()


def devices_by_class(spec: ClaimSpec) -> Counter[str]:
    """Returns what Kubernetes charges a claim: for each class, the most devices that it could get."""
    total: Counter[str] = Counter()
    for request in spec.devices.requests:
        most: Counter[str] = Counter()
        for _, option in request.alternatives:
            count = MAX_DEVICES if option.allocation_mode == "All" else option.count or 1
            most |= Counter({option.device_class_name + DEVICES_OF_CLASS: count})
        total += most
    return total
