"""Defines what `why` says about a pod. This is also its JSON, which is public: add keys, but change none."""

from enum import StrEnum

import msgspec

from gpuslice.api.waiting import RejectionCount
from gpuslice.commands.diagnosis.suspension import SuspensionState


class State(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"


class AllocatedDevice(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One device of a claim, with its size after any resize. Another driver's device has no size."""

    claim: str
    request: str
    device: str
    product: str = ""
    memory: int | None = None
    compute: int | None = None
    limit: int | None = None
    memory_used: int | None = None
    compute_used: float | None = None
    suspension: SuspensionState | None = None
    obstacle: str = ""
    """Why it cannot be suspended, if its node has been asked."""
    in_lent_room: bool = False


class QueueFigures(msgspec.Struct, frozen=True):
    """The pod's queue as a whole, in GPUs."""

    name: str
    guarantee: float
    limit: float | None
    used: float
    borrowed: float


class Answer(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    namespace: str = ""
    pod: str = ""
    """Empty if the answer is about the `owner` itself."""
    owner: str = ""
    """What the user asked about, such as job/train, unless that was the pod."""
    state: State
    ok: bool = False
    reason: str
    summary: str
    message: str = ""
    fix: str = msgspec.field(default="", name="mend")
    turned_down: tuple[RejectionCount, ...] = ()
    queue: QueueFigures | None = None
    place_in_line: int | None = None
    expected_start: str | None = None
    node: str = ""
    devices: tuple[AllocatedDevice, ...] = ()
    notes: tuple[str, ...] = ()
