"""Defines the three outcomes of a placement: `Placed`, `NoFit` and `Invalid`."""

from enum import StrEnum

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Struct
from gpuslice.api.resource import Allocation


class WarningReason(StrEnum):
    """Says why an allocation is worse than the claim hoped for. Each value is an event's reason."""

    SLICES_SHARE_GPU = "SlicesShareGPU"
    LIMIT_CLAMPED = "ComputeLimitClamped"
    TOPOLOGY_IGNORED = "TopologyIgnored"


class NoFitReason(StrEnum):
    """Says why devices were rejected or, in the last four, nodes. `NodeReason` has more for nodes."""

    SELECTOR = "Selector"
    OTHER_DRIVER = "OtherDriver"
    UNUSABLE_POOL = "UnusablePool"
    CAPACITY_NOT_OFFERED = "CapacityNotOffered"
    TAINTED = "DeviceTainted"
    BARRED = "DeviceBarred"
    IN_USE = "DeviceInUse"
    NO_ROOM = "NoRoom"
    NO_COUNTERS = "SharedCountersUsed"
    SIBLING = "GivenToItsGang"
    ELSEWHERE = "TiedToAnotherNode"
    AVOIDED = "NodeAvoided"
    DEVICES = "NoDevicesFit"
    TOPOLOGY = "NoDomainHasRoom"


class InvalidReason(StrEnum):
    """Says why a claim cannot be evaluated. Each value is an event's reason."""

    BAD_CLAIM = "InvalidClaim"
    BAD_GANG = "InvalidGang"
    BAD_TOPOLOGY = "InvalidTopology"
    NO_DOMAIN = "NoDomainLargeEnough"
    BAD_CONFIG = "InvalidSliceConfig"
    BAD_SELECTOR = "InvalidSelector"
    TOO_COSTLY = "SelectorsTooCostly"
    UNKNOWN_FIELD = "UnknownField"
    UNKNOWN_CLASS = "UnknownDeviceClass"
    UNKNOWN_POLICY = "UnknownPlacementPolicy"
    OTHER_DRIVER = "DriverNotManaged"
    UNUSABLE_POOL = "UnusablePool"
    TOO_HARD = "SearchBudgetSpent"


class PlacementWarning(Struct, frozen=True, kw_only=True):
    reason: WarningReason
    message: str


class Placed(Struct, frozen=True, kw_only=True):
    """Holds a node for a pod, and an allocation for each of its claims that had none, by the claim's uid.

    The allocations lack only `allocationTimestamp`, which devices with binding conditions need and which
    takes a clock. `node` is empty if no node is known at all and the devices need none.
    """

    node: str
    allocations: dict[str, Allocation]
    warnings: tuple[PlacementWarning, ...] = ()


class Rejection(Struct, frozen=True, kw_only=True):
    """Holds the number of nodes, or of devices for one request, that were rejected for one reason."""

    reason: str
    nodes: int = 0
    devices: int = 0
    request: str = ""
    detail: str = ""


class NoFit(Struct, frozen=True, kw_only=True):
    """Says that no node has room for a valid request now.

    Each node, and each device within a request, is counted under the first reason that rejects it.
    """

    reasons: tuple[Rejection, ...]
    message: str


class Invalid(Struct, frozen=True, kw_only=True):
    """Says that a request is wrong. A change of class or slice may help; free room will not."""

    reason: InvalidReason
    message: str


class InvalidRequest(BadInput):
    """Carries the reason and message of an `Invalid` up to `place`, which returns it."""

    def __init__(self, reason: InvalidReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
