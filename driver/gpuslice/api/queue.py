"""Defines GPUQueue, gpuslice's only custom resource. The chart has its schema."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import Literal

import msgspec

from gpuslice.api.meta import Condition, LabelSelector, Object, Struct

Period = Literal["week", "month"]


class ModelQuota(Struct, frozen=True, kw_only=True):
    name: str
    guarantee: float = 0
    limit: float | None = None


class Budget(Struct, frozen=True, kw_only=True):
    gpu_hours: float
    period: Period


class IdlePolicy(Struct, frozen=True, kw_only=True):
    after: str
    action: Literal["warn", "suspend", "evict"] = "warn"
    oversubscription: float = 1
    """The most memory that the queue's slices may have on a GPU, suspended or not, for the GPU's own."""
    turn: str = ""
    """How long a busy slice runs on an oversubscribed GPU before one that waits may take its room."""


class ReclaimPolicy(Struct, frozen=True, kw_only=True):
    action: Literal["evict", "suspend"] = "evict"
    evict_after: str = ""
    """How long a suspended borrower may wait for its room before it is evicted."""


class QueueSpec(Struct, frozen=True, kw_only=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    guarantee: float = 0
    limit: float | None = None
    models: tuple[ModelQuota, ...] = ()
    weight: int = 1
    parent: str = ""
    min_run_time: str = ""
    max_run_time: str = ""
    budget: Budget | None = None
    idle: IdlePolicy | None = None
    reclaim: ReclaimPolicy | None = None


class TurnReason(StrEnum):
    """Lists the reasons for which a queue has its turn, or has none."""

    BELOW_GUARANTEE = "BelowGuarantee"
    PASSED_OVER = "PassedOver"
    LEAST_USE = "LeastUse"
    BEHIND = "BehindOthers"
    OVER_BUDGET = "OverBudget"
    AT_LIMIT = "AtLimit"
    NOTHING_WAITS = "NothingWaits"


class Standing(Struct, frozen=True, kw_only=True, omit_defaults=False):
    """Says where a queue stands among those that want idle GPUs."""

    past_borrowed: float = 0
    """The decayed average of the GPUs that it has borrowed."""
    score: float = 0
    """What it borrows now plus that average, for its weight. Among siblings, the least goes first."""
    turn: int | None = None
    """Its place among the queues that wait, from 1."""
    reason: str = ""


class BudgetStatus(Struct, frozen=True, kw_only=True, omit_defaults=False):
    gpu_hours: float = 0
    period: str = ""
    spent_gpu_hours: float = 0
    renews: str = ""
    exhausted: bool = False


class PastUse(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Holds one queue's past. This is a stored format: add fields only at the end and with defaults."""

    borrowed: float = 0
    """The decayed average of the GPUs that it borrowed, together with the queues below it."""
    own_borrowed: float = 0
    """For a parent, the same of its own workloads alone."""
    week: float = 0
    """The GPU seconds that it and the queues below it have held in this week."""
    month: float = 0
    passed_over: float = 0
    """How long its own workloads have waited while it borrowed nothing. At 1, it goes first."""

    def spent(self, period: Period) -> float:
        """Returns the GPU hours held in the present period."""
        return (self.week if period == "week" else self.month) / 3600


class QueueStatus(Struct, frozen=True, kw_only=True):
    used: float | None = None
    borrowed: float | None = None
    waiting: int | None = None
    standing: Standing | None = None
    budget: BudgetStatus | None = None
    conditions: tuple[Condition, ...] = ()


class GPUQueue(Object, frozen=True, kw_only=True):
    spec: QueueSpec = QueueSpec()
    status: QueueStatus = QueueStatus()


@lru_cache(maxsize=4096)
def is_model(model: str, product: str) -> bool:
    """Returns whether the product is of this model: `L4` matches "NVIDIA L4", but not "NVIDIA L40S".

    The empty name matches every product.
    """
    return not model or bool(re.search(rf"(?<![^\W_]){re.escape(model)}(?![^\W_])", product, re.IGNORECASE))
