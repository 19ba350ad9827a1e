"""Why a pod waits. The names are the reasons of its events, which users may filter and alert on."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    MISSING_TEMPLATE = "MissingClaimTemplate"
    MISSING_CLAIM = "MissingClaim"
    MISSING_CLASS = "MissingDeviceClass"
    MIXED_DRIVERS = "MixedDrivers"
    NO_FIT = "NoFit"
    WRITE_REFUSED = "AllocationRefused"
    TAKEN_BACK = "AllocationTakenBack"
    EVICTED = "EvictedWithoutGPU"
    BUG = "InternalError"


@dataclass(frozen=True, slots=True)
class Why:
    reason: str
    message: str
