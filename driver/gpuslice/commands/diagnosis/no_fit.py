"""Works out why a pod fits nowhere, from the counts of the nodes and devices that were rejected."""

from collections.abc import Sequence
from enum import StrEnum

from gpuslice.api.waiting import RejectionCount
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.outcomes import NoFitReason
from gpuslice.scheduling.reasons import Reason


class NoFitCause(StrEnum):
    ROOM = "NoRoom"
    DOMAIN = NoFitReason.TOPOLOGY.value
    QUOTA = Reason.OVER_QUOTA.value
    SERVICE = "GpuOutOfService"
    COMBINATION = "NoNodeHasEnough"
    SIZE = "TooLarge"
    MATCH = "NoMatchingDevice"
    NODE = "NoNodeFits"
    GPUS = "NoGpuNodes"


# A device is counted under the first test that it fails. So the nearest miss is the one that got furthest.
_NEAREST_FIRST = (
    (NoFitCause.DOMAIN, (NoFitReason.TOPOLOGY,)),
    (
        NoFitCause.ROOM,
        (NoFitReason.NO_ROOM, NoFitReason.IN_USE, NoFitReason.NO_COUNTERS, NoFitReason.SIBLING),
    ),
    (NoFitCause.QUOTA, (NoFitReason.BARRED,)),
    (NoFitCause.SERVICE, (NoFitReason.TAINTED, NoFitReason.UNUSABLE_POOL)),
)
_NODE_OUT_OF_SERVICE = (NodeReason.PLUGIN_DOWN.name, NodeReason.NO_GPU_IN_SERVICE.name)
# How `placement.diagnosis` says that some devices passed every test.
_TOO_FEW = ("usable, but it needs", "some devices would do")

_WORDS: dict[str, str] = {
    NoFitReason.SELECTOR: "rejected by a selector",
    NoFitReason.OTHER_DRIVER: "of another driver",
    NoFitReason.UNUSABLE_POOL: "in an unusable pool",
    NoFitReason.CAPACITY_NOT_OFFERED: "too small",
    NoFitReason.TAINTED: "out of service",
    NoFitReason.BARRED: "over its queue's quota",
    NoFitReason.IN_USE: "in use",
    NoFitReason.NO_ROOM: "too full",
    NoFitReason.NO_COUNTERS: "overlapping a partition in use",
    NoFitReason.SIBLING: "given to its gang",
    NoFitReason.ELSEWHERE: "away from its claim's devices",
    NoFitReason.AVOIDED: "skipped after a failure",
    **{each.name: each.value for each in NodeReason},
    NodeReason.INSUFFICIENT.name: "short of CPU, memory or the like",
    NodeReason.VOLUME_UNUSABLE.name: "waiting for a volume",
    NodeReason.VOLUME_ELSEWHERE.name: "out of reach of a volume",
}


def no_fit_cause(counts: Sequence[RejectionCount], message: str) -> str:
    if not counts:
        return Reason.NO_FIT
    reasons = {each.reason for each in counts} - {NoFitReason.DEVICES}
    for cause, shortages in _NEAREST_FIRST:
        if not reasons.isdisjoint(shortages):
            return cause
    if any(words in message for words in _TOO_FEW):
        return NoFitCause.COMBINATION
    if not reasons.isdisjoint(_NODE_OUT_OF_SERVICE) and NoFitReason.SELECTOR not in reasons:
        return NoFitCause.SERVICE
    if NoFitReason.CAPACITY_NOT_OFFERED in reasons:
        return NoFitCause.SIZE
    if NoFitReason.SELECTOR in reasons:
        return NoFitCause.MATCH
    return NoFitCause.NODE if reasons else NoFitCause.GPUS


def describe_rejection(count: RejectionCount) -> str:
    """Returns the words that follow the number, as in "2 too small"."""
    return _WORDS.get(count.reason, count.reason)
