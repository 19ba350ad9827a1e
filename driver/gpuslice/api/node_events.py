"""Lists the reasons of the events that a plugin writes, which `why` and `doctor` read and users alert on."""

from enum import StrEnum


class NodeEvent(StrEnum):
    NO_GPUS = "NoGpus"
    UNUSABLE = "GpuUnusable"
    UNKNOWN_GPU = "UnknownGpu"
    SICK = "GpuSick"
    DRAINED = "GpuDrained"
    WITHHELD = "GpuWithheld"
    EXPOSED = "GpusExposed"
    IN_SERVICE = "GpuInService"
    REGISTRATION_FAILED = "RegistrationFailed"
    PUBLISH_FAILED = "PublishFailed"
    FEATURE_GATE_OFF = "FeatureGateOff"
    CHECKPOINT_UNREADABLE = "CheckpointUnreadable"
    LIMIT_IGNORED = "LimitIgnored"
    RESIZE_REFUSED = "ResizeRefused"
    LEFT_SUSPENDED = "LeftSuspended"
    SHIM_BYPASSED = "ShimBypassed"
    SLICE_EXCEEDED = "SliceExceeded"
    UNGATED_USE = "UngatedGpuUse"
    UNCLAIMED_USE = "UnclaimedGpuUse"
    EVICTION_BLOCKED = "EvictionBlocked"
    EVICTED = "Evicted"
