"""Defines why a workload waits or is evicted, and which changes in the cluster could end its wait."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, Flag, StrEnum, auto

from gpuslice.api.waiting import RejectionCount
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.outcomes import Invalid, InvalidReason, NoFit, NoFitReason
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.workload import Workload


class Reason(StrEnum):
    """Lists the reasons of the controller's events, on which users may alert. `outcomes` has placement's."""

    # A workload is pending in the queue.
    NO_FIT = "NoFit"
    OVER_QUOTA = "OverQuota"
    OVER_BUDGET = "OverBudget"
    BEHIND_OTHERS = "WaitingInLine"
    MAKING_ROOM = "MakingRoom"
    EVICTION_BLOCKED = "EvictionBlocked"
    EVICTED_IN_VAIN = "EvictionDidNotHelp"
    ONLY_LENT_ROOM = "OnlyLentRoom"
    OVERSUBSCRIBED = "OversubscriptionLimit"
    WAITING_FOR_TURN = "WaitingForTurn"
    # A pod cannot enter the queue yet.
    MISSING_TEMPLATE = "MissingClaimTemplate"
    TEMPLATE_NOT_MADE = "TemplateNotMade"
    MISSING_CLAIM = "MissingClaim"
    MISSING_CLASS = "MissingDeviceClass"
    MIXED_DRIVERS = "MixedDrivers"
    INVALID_LABEL = "InvalidLabel"
    INVALID_QUEUE = "InvalidQueue"
    OVER_RESOURCE_QUOTA = "OverResourceQuota"
    MISSING_POD_GROUP = "MissingPodGroup"
    GANG_INCOMPLETE = "GangIncomplete"
    OUT_OF_SERVICE = "GpuOutOfService"
    # A decision did not hold.
    WRITE_REFUSED = "AllocationRefused"
    DEALLOCATED = "AllocationTakenBack"
    INTERNAL_ERROR = "InternalError"
    # A pod was evicted.
    RECLAIMED = "Reclaimed"
    PREEMPTED = "Preempted"
    FAIR_SHARING = "FairSharing"
    BACKFILL_OVERRUN = "BackfillOverrun"
    MAX_RUN_TIME = "MaxRunTimeExceeded"
    GANG_SHRUNK = "GangShrunk"
    MOVED = "Moved"
    IDLE_EVICTED = "EvictedIdle"
    DISPLACED = "Displaced"
    SUSPENDED_TOO_LONG = "SuspendedTooLong"
    GPU_FAILED = "EvictedFromFailedGPU"
    GANG_BROKEN = "GangLostMember"
    GANG_TIMED_OUT = "GangTimedOut"
    EVICTED = "EvictedWithoutGPU"
    # A pod will be ended unless someone acts.
    EVICTION_PENDING = "EvictionPending"
    MAX_RUN_TIME_NEAR = "MaxRunTimeNear"
    JOB_DEADLINE = "JobDeadlineNear"
    # A slice is idle, or is suspended or resumed.
    IDLE = "GpuIdle"
    SUSPENDED = "SliceSuspended"
    RESUMED = "SliceResumed"
    SUSPEND_REFUSED = "SuspendRefused"
    RESUME_WAITS = "ResumeWaiting"
    # A GPUQueue has spent its budget, or has it again.
    BUDGET_SPENT = "BudgetSpent"
    BUDGET_RENEWED = "BudgetRenewed"
    # A pod gets more than it asked for.
    ENLARGED = "ConvertedToWholeGPU"
    # A rank or a running slice was asked to change.
    RANK_CPU_LIMIT = "RankHasCPULimit"
    RANK_CPU_UNSET = "RankCPUNotSet"
    MOVE_REFUSED = "MoveRefused"
    RESIZE_WAITS = "ResizeWaiting"
    RESIZE_REFUSED = "ResizeRefused"
    REBALANCED = "Rebalanced"
    REBALANCE_REFUSED = "RebalanceRefused"


class GrantReason(StrEnum):
    """Lists the reasons of a slice's condition `Granted` when it is false. With the first two it waits."""

    NO_ROOM = "NoRoom"
    OVER_QUOTA = "OverQuota"
    REFUSED = "Refused"


class Code(Enum):
    """Tells the queue how a workload that cannot start bears on the workloads behind it."""

    NO_ROOM = auto()
    """The workload would fit if running workloads ended."""
    RESERVED = auto()
    """The workload fits only in room that is reserved for one ahead of it."""
    NO_QUOTA = auto()
    """The workload would be within its queue's limit if running workloads of that queue ended."""
    INADMISSIBLE = auto()
    """The workload delays no other: its position cannot help it, or room is already being made for it."""


class ClusterEvent(Flag):
    """Lists the changes in the cluster that might let a pending workload start."""

    INVENTORY_CHANGED = auto()
    """A node, ResourceSlice, class, volume, namespace or GPUQueue has changed."""
    DEVICE_FREED = auto()
    POD_REMOVED = auto()
    POD_ADDED = auto()
    QUOTA_BORROWED = auto()
    BUDGET_LOOSENED = auto()
    ACTIVITY_CHANGED = auto()
    """A running slice has fallen idle or become busy, or can now be suspended or no longer."""


ROOM_FREED = ClusterEvent.INVENTORY_CHANGED | ClusterEvent.DEVICE_FREED | ClusterEvent.POD_REMOVED


@dataclass(frozen=True, slots=True)
class Status:
    """Says why something cannot be done now, and when it is worth trying again."""

    reason: Reason | InvalidReason | GrantReason
    message: str
    code: Code = Code.INADMISSIBLE
    retry_on: ClusterEvent = ClusterEvent.INVENTORY_CHANGED | ClusterEvent.DEVICE_FREED
    retry_at: float = math.inf
    exact: bool = False
    """Whether the numbers in the message matter, so that a change in them alone is reported."""
    rejections: tuple[RejectionCount, ...] = ()
    depends_on_labels: bool = False
    """Whether it turns on the pod's labels, through another pod's anti-affinity."""
    blocked_by: Sequence[Plan] | None = None
    """If reservations are the cause, their plans. The status holds only while these are the same."""
    could_ever_start: bool | None = None
    """Whether the workload would start if all that runs came to an end, if that was worked out."""
    expected_start: float | None = None
    """When the room that is being made for the workload will be free, or its queue's budget is renewed."""
    template: tuple[str | int, ...] = ()
    """The message of an anonymous status. A number stands for one of a workload's claims or pods."""

    def anonymous(self, workload: Workload) -> "Status":
        """Returns the status without this workload's names, since other tenants' workloads may share it."""
        numbers = {name: number for number, name in enumerate(_names(workload))}
        message = _CUT_SHORT.sub("...", self.message) if self.message.endswith("...") else self.message
        parts = tuple(numbers.get(part, part) for part in _OBJECT_KEY.split(message))
        return replace(self, message="", template=parts)

    def about(self, workload: Workload) -> "Status":
        """Returns an anonymous status with its message written out for one workload that shares it."""
        names = _names(workload)
        message = "".join(part if isinstance(part, str) else names[part] for part in self.template)
        return replace(self, message=message, template=())


INTERNAL_ERROR = Status(Reason.INTERNAL_ERROR, "the gpuslice controller failed on this pod: see its log")

_OBJECT_KEY = re.compile(r"(?<![\w-])([\w-]+/[\w.-]*\w)")
_CUT_SHORT = re.compile(r"(?<!\S)\S*\Z")  # A message that was too long may end within a name.

# The rejections that another pod's coming or going can end. A ReadWriteOncePod volume may be another pod's.
_LACK_OF_ROOM = {
    NodeReason.INSUFFICIENT.name,
    NodeReason.TOO_MANY_PODS.name,
    NodeReason.PORT_TAKEN.name,
    NodeReason.VOLUME_UNUSABLE.name,
    NodeReason.ANTI_AFFINITY.name,
    NodeReason.UNWELCOME.name,
    NoFitReason.TOPOLOGY.value,
}
_LACK_OF_OTHER_PODS = {NodeReason.AFFINITY.name, NodeReason.SPREAD.name}
_MAX_REJECTIONS = 32


def status_of(outcome: NoFit | Invalid) -> Status:
    """Returns the status for a placement that failed, with the events that could change its outcome."""
    if isinstance(outcome, Invalid):
        status = Status(outcome.reason, outcome.message)
        if outcome.reason is InvalidReason.TOO_HARD:  # With other devices free, the search may be shorter.
            return status
        return replace(status, retry_on=ClusterEvent.INVENTORY_CHANGED)
    events = ClusterEvent.INVENTORY_CHANGED | ClusterEvent.DEVICE_FREED
    reasons = {each.reason for each in outcome.reasons}
    if reasons & (_LACK_OF_ROOM | _LACK_OF_OTHER_PODS):
        events |= ClusterEvent.POD_REMOVED
    if reasons & _LACK_OF_OTHER_PODS:
        events |= ClusterEvent.POD_ADDED
    return Status(
        Reason.NO_FIT,
        outcome.message,
        Code.NO_ROOM,
        events,
        rejections=counts_of(outcome),
        depends_on_labels=NodeReason.UNWELCOME.name in reasons,
    )


def counts_of(outcome: NoFit) -> tuple[RejectionCount, ...]:
    """Returns the rejections with no name of a pod or claim, since equal workloads are told the same."""
    return tuple(
        RejectionCount(
            reason=each.reason, nodes=each.nodes, devices=each.devices, request=each.request.split("/", 2)[-1]
        )
        for each in outcome.reasons[:_MAX_REJECTIONS]
    )


def _names(workload: Workload) -> list[str]:
    """Returns as many names for any two workloads that have the same hash."""
    claims = [claim.key for each in workload.members for claim in each.all_claims]
    return [*claims, *(pod.key for pod in workload.pods)]
