"""Defines what a plugin reports of present use, and what the controller passes on to each namespace.

Writer and reader may be of different releases, so add fields only with defaults. Memory is in bytes, and
compute in percent of the last few seconds. A figure that is not known is None.
"""

import hashlib
from typing import Annotated

import msgspec

from gpuslice.api.meta import Object, Struct
from gpuslice.api.queue import BudgetStatus, ModelQuota, Standing

PORT = 9400  # The chart's, for metrics too.
PATH = "/use"
NAME = "gpuslice"
"""The name of the one GPUUsage in a namespace."""

_Amount = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]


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


class SliceTotals(msgspec.Struct, array_like=True, gc=False):
    """What a slice has used since it was prepared. Times are in milliseconds.

    The totals only grow, and outlast the slice, so a reader that misses a report loses nothing.
    """

    slice_id: int
    measured: _Amount = 0
    """The time for which its use was known."""
    used: _Amount = 0
    """The time for which it kept its device busy."""
    peak_memory: _Amount = 0
    recent_memory: _Amount = 0
    """The most that it has used in the last minute or two, as is `recent_compute`."""
    recent_compute: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0
    age: _Amount = 0
    """The time since it was last read, or since it was unprepared if it has `ended`."""
    ended: bool = False
    refusals: _Amount = 0
    """How often a process was refused memory, and did not recover."""
    wanted_memory: _Amount = 0
    """The size that would have avoided the last of those."""


def slice_id_of(claim_uid: str, request: str, device: str, share_id: str) -> int:
    """Returns the number by which the plugin and the controller both know a slice."""
    digest = hashlib.blake2b(f"{claim_uid} {request} {device} {share_id}".encode(), digest_size=7).digest()
    return int.from_bytes(digest) >> 3  # Any reader of JSON keeps 53 bits exact.


class NodeUsage(Struct, frozen=True, kw_only=True):
    agent_answers: bool = True
    gpus: dict[str, Usage]
    """The usage of each GPU, by device name."""
    slices: tuple[SliceUsage, ...] = ()
    totals: tuple[SliceTotals, ...] = ()


class Price(Struct, frozen=True, kw_only=True):
    model: str
    """A model as a GPUQueue names it. Empty stands for all others."""
    per_gpu_hour: float


class Policies(Struct, frozen=True, kw_only=True, omit_defaults=False):
    """A queue's `idle` and `reclaim` policies, its own or inherited. A time that does not apply is None."""

    idle_action: str = ""
    idle_after_seconds: float | None = None
    oversubscription: float = 1
    turn_seconds: float | None = None
    reclaim_action: str = "evict"
    evict_after_seconds: float | None = None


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
    standing: Standing | None = None
    budget: BudgetStatus | None = None
    max_run_time: str = ""
    policies: Policies | None = None
    suspended: int = 0
    """How many of its claims are suspended."""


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
    prices: tuple[Price, ...] = ()


class GPUUsage(Object, frozen=True, kw_only=True):
    """Tells a namespace's users of their own queues and slices, and of nobody else's."""

    status: NamespaceUsage = NamespaceUsage()


class UsageRecord(Object, frozen=True, kw_only=True):
    """A GPUUsageRecord or a ClusterGPUUsageRecord. `gpuslice.accounting` reads and writes its data."""

    data: dict[str, str] = msgspec.field(default_factory=dict)
