"""Defines what a plugin reports of present use, and what the controller passes on to each namespace.

Writer and reader may be of different releases, so add fields only with defaults. Memory is in bytes, and compute in
percent of the last few seconds. A figure that is not known is None.
"""

from msgspec import field

from gpuslice.api.meta import Object, Struct
from gpuslice.api.queue import ModelQuota

PORT = 9400  # The chart's, for metrics too.
PATH = "/use"
NAME = "gpuslice"
"""The name of the one GPUUsage in a namespace."""


class Usage(Struct, frozen=True, kw_only=True):
    memory: int | None = None
    compute: float | None = None
    idle_seconds: float | None = None


class SliceUsage(Struct, frozen=True, kw_only=True):
    claim_uid: str
    request: str
    device: str
    share_id: str = ""
    use: Usage = Usage()


class NodeUsage(Struct, frozen=True, kw_only=True):
    agent_answers: bool = True
    gpus: dict[str, Usage]
    """The usage of each GPU, by device name."""
    slices: tuple[SliceUsage, ...] = ()


class QueueSummary(Struct, frozen=True, kw_only=True):
    """A queue as it is in force, in GPUs. The figures are the whole queue's, as in its own status."""

    name: str = ""
    """Empty for work in no queue, whose figures are those of this namespace alone."""
    parent: str = ""
    guarantee: float = 0
    limit: float | None = None
    weight: int = 1
    models: tuple[ModelQuota, ...] = ()
    used: float = 0
    borrowed: float = 0
    waiting: int = 0
    problem: str = ""


class HeldSlice(SliceUsage, frozen=True, kw_only=True):
    """A slice, with what a user who may not read ResourceSlices cannot otherwise know of its device."""

    node: str = ""
    product: str = ""
    device_memory: int | None = None


class NamespaceUsage(Struct, frozen=True, kw_only=True):
    updated: str = ""
    """When this was true. It is renewed while the namespace has slices, and otherwise only with a change."""
    queues: tuple[QueueSummary, ...] = ()
    """The queues that the namespace may use, its default first."""
    gpus: float = 0
    """What the namespace's slices are charged."""
    slices: tuple[HeldSlice, ...] = ()
    omitted_slices: int = 0
    recent: tuple[str, ...] = ()
    """The pages of its history that its GPUUsageRecords may not have yet."""
    prices: dict[str, float] = field(default_factory=dict)


class GPUUsage(Object, frozen=True, kw_only=True):
    """Tells a namespace's users of their own queues and slices, and of nobody else's."""

    status: NamespaceUsage = NamespaceUsage()
