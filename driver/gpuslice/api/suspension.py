"""Names the causes and states of a slice's suspension, and reads the annotation that asks for one.

The controller decides, in a slice's grant. The node carries that out, and reports the slice's `Activity`.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Struct
from gpuslice.api.names import SUSPEND


class Cause(StrEnum):
    """Lists the causes for which a slice is suspended. They are stored in grants, so none may change."""

    IDLE = "Idle"
    """It made no CUDA call for its queue's `idle.after`."""
    REQUESTED = "Requested"
    """Its owner asked. Its next CUDA call resumes it."""
    HELD = "Held"
    """Its owner asked, and it stays suspended until they ask again."""
    TURN = "TakingTurns"
    """Another slice of its queue needed the room on an oversubscribed GPU."""
    DISPLACED = "Displaced"
    """It ran in the room of a suspended slice, which has resumed."""
    RECLAIMED = "Reclaimed"
    """It borrowed quota that another queue took back."""

    @property
    def keeps_right(self) -> bool:
        """Returns whether the slice may take its room back, or else must wait until that is free."""
        return self not in (Cause.DISPLACED, Cause.RECLAIMED)


class Suspension(Struct, frozen=True, kw_only=True):
    cause: Cause
    since: int
    """When the controller decided on it, in seconds since the epoch."""


class IdleWarning(Struct, frozen=True, kw_only=True):
    """What the pod of an idle slice has been told. The controller does nothing that it has not announced."""

    idle_since: int
    """The slice's `idle_since`. A later CUDA call voids the warning."""
    action: str
    """The queue's `idle.action`."""
    due: int
    """The earliest time of the action, in seconds since the epoch."""


class SuspensionReason(StrEnum):
    """Lists the reasons of the controller's condition `SuspensionGranted`. Only the first is true."""

    GRANTED = "Granted"
    REFUSED = "Refused"
    """The request is malformed, or the slice cannot be suspended. It is not tried again."""
    WAITING_FOR_NODE = "WaitingForNode"
    """The node has yet to say whether the slice can be suspended."""
    WAITING_FOR_ROOM = "WaitingForRoom"
    OVER_QUOTA = "OverQuota"
    HELD = "Held"


WAKE_DELAYS = (SuspensionReason.WAITING_FOR_ROOM, SuspensionReason.OVER_QUOTA, SuspensionReason.HELD)


class AppliedReason(StrEnum):
    """Lists the reasons of the node's `Applied` for a suspension. It may also refuse with an `Obstacle`."""

    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    NOT_IDLE = "NotIdle"
    """The cause was `Idle`, and the slice has made a CUDA call since."""
    NODE_TROUBLE = "NodeTrouble"


class Obstacle(StrEnum):
    """Lists the reasons for which a slice cannot be suspended."""

    MANAGED_MEMORY = "ManagedMemory"
    SHARED_HANDLES = "SharedHandles"
    NCCL = "MultiProcessNCCL"
    MIG = "MIG"
    NO_SHIM = "NoShim"
    """A process runs without the shim, or with one from before suspension."""
    OTHER_CLAIM = "OtherClaim"
    """A process also uses a slice of another claim, and the driver checkpoints whole processes."""
    POD_MEMORY = "PodMemoryLimit"
    NODE_MEMORY = "NodeMemory"
    DRIVER = "DriverUnsupported"
    """The round trip has not passed on the node's driver."""
    FAILED = "CheckpointFailed"
    """The last attempt failed or timed out, and left the slice running."""


class Activity(Struct, frozen=True, kw_only=True):
    """What the node sees of a slice. Times are seconds since the epoch, by the node's clock.

    This is a stored format: add fields only with defaults.
    """

    generation: int = 0
    """The latest grant that the node had answered when it saw this."""
    suspended: bool = False
    """Whether the slice holds nothing on its GPU."""
    running_since: int = 0
    """When it was prepared, or last resumed."""
    idle_since: int | None = None
    """When it made its last CUDA call, if that was at least the grant's `watch_idle` ago."""
    waiting_since: float | None = None
    """Since when a CUDA call has waited for it to resume."""
    host_memory: int = 0
    """The bytes of its pod's memory that hold its GPU state, or about as many as would."""
    obstacle: str = ""
    """An `Obstacle`, if it cannot be suspended. A later release's node may name others."""
    message: str = ""
    """The obstacle in words for the pod's owner, with the fix."""


class Action(StrEnum):
    SUSPEND = "true"
    HOLD = "hold"
    RESUME = "false"


@dataclass(frozen=True, slots=True)
class Request:
    """A request written as `true`, `hold` or `false`, and optionally a number such as `#7`.

    It is acted on once. A new number asks again.
    """

    action: Action
    number: int = 0

    def __str__(self) -> str:
        return f"{self.action} #{self.number}" if self.number else str(self.action)


def read_request(text: str) -> Request:
    """Parses a request to suspend or resume. Raises `BadInput`."""
    found = re.fullmatch(r"\s*(true|hold|false)\s*(?:#([0-9]{1,15})\s*)?", text[:100], re.IGNORECASE)
    if found is None or len(text) > 100:
        raise BadInput(f"{SUSPEND} is {text[:80]!r}: write true, hold or false")
    return Request(Action(found[1].lower()), int(found[2] or 0))
