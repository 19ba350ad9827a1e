"""Defines what an admin sets for the whole cluster. The command line imports it, so it must stay light."""

from dataclasses import dataclass

from gpuslice.api.names import DRIVER
from gpuslice.scheduling.placement.policies import DEFAULT_POLICY

FIFO = "fifo"
MULTI_QUEUE = "multi-queue"
BACKFILL = "backfill"
DEFAULT_ORDERING = "balanced"
ORDERINGS = (DEFAULT_ORDERING, FIFO, MULTI_QUEUE, BACKFILL)

SMALL_JOB_GPUS = 2
"""The most GPUs that a workload may ask for and still be small to `multi-queue`."""

HALF_LIFE = 7 * 86_400


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """Holds the controller's settings. Times are in seconds."""

    placement: str = DEFAULT_POLICY
    drivers: frozenset[str] = frozenset([DRIVER])
    """The DRA drivers whose claims the controller allocates: ours, and any that the chart lists."""
    ordering: str = DEFAULT_ORDERING
    small_job_gpus: float = SMALL_JOB_GPUS
    topology_labels: tuple[str, ...] = ()
    """The node labels of the topology levels, the widest first."""
    gang_timeout: float = 300
    min_run_time: float = 60
    budget_deadline: float | None = 300
    """How long a PodDisruptionBudget may delay an eviction. None means for ever."""
    max_grace_period: float | None = 300
    """The longest grace period of a borrower that is evicted for another queue. None means its own."""
    fair_sharing: bool = True
    """Whether a borrower is evicted for a queue that borrows less for its weight."""
    half_life: float = HALF_LIFE
    """The time after which what a queue has borrowed counts half. With 0, only the present counts."""
    consolidation: bool = True
    """Whether movable pods are moved for a workload that would then fit."""
    exit_timeout: float = 30
    """How long after its grace period a terminating pod is still expected to go."""
