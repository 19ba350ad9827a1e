"""Defines what passes between the queue, `schedule` and the cache in one cycle."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.roles import Role
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.reasons import ClusterEvent, Code, Status
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage, Workload


class ReservationKind(Enum):
    BACKFILL = auto()
    """The reservation lasts one cycle. A workload that is expected to end in time may use it meanwhile."""
    NOMINATED = auto()
    """Others are evicted for its workload. Only a higher priority in the same queue may take it."""
    REPLACEMENT = auto()
    """A gang has lost a member there. Only that member's successor may use it."""
    MOVED = auto()
    """A pod is being moved there. Only its successor may use it, and `expected_start` is when that ends."""


@dataclass(frozen=True, slots=True, eq=False)
class Reservation:
    """Keeps room, or a queue's quota, for a workload that cannot start yet."""

    owner: Hashable
    """A workload's key or, for a replacement, the gang."""
    kind: ReservationKind
    plan: Plan | None = None
    """The nodes and devices. A reservation of quota has none."""
    expected_start: float = math.inf
    workload: Workload | None = None
    """The owner, unless that is a gang which has lost a member."""
    charged: QueueUsage | None = None
    """What counts against the owner's queue meanwhile, as if the owner were running."""
    replaces: tuple[ResourceClaim, ...] = ()
    """The claims that had the room. Until they are freed, they count in place of `charged`."""
    evict_at: float = math.inf
    """When its victims are to be evicted, if they cannot be yet."""
    role: Role = Role.WORKER
    """What the lost member was to its gang."""


def plans_of(reservations: Sequence[Reservation]) -> list[Plan]:
    return [each.plan for each in reservations if each.plan]


@dataclass(slots=True, eq=False)
class Attempt:
    """Tells `schedule` what the queue allows a workload, and what it remembers of earlier attempts."""

    workload: Workload
    now: float
    expected_end: Callable[[str], float]
    """Looks up a running workload by its key. Infinity means that it is not expected to end."""
    reservations: Sequence[Reservation] = ()
    """The room of workloads ahead of it, which it is not expected to give back in time."""
    preferred_free: Sequence[Reservation] = ()
    """Other queues' reservations in the last cycle, which it keeps clear of if it has the choice."""
    all_reservations: Callable[[], Sequence[Reservation]] = tuple
    """Returns every backfill reservation. A pod that is moved for it must keep clear of them."""
    may_reserve_on: Collection[Code] = ()
    """The failures after which it may reserve room."""
    overrunning: Collection[str] = ()
    """The keys of running workloads that were backfilled ahead of it, and may now be evicted for it."""
    passed_by: Collection[str] = ()
    """If there are any, the attempt only asks whether it would have room were these workloads to leave."""

    known: Status | None = None
    """A failure to repeat: an equal workload's that still stands or, if there is no time to try, the last."""
    doubtful: Status | None = None
    """A failure from before some room was freed, which stands if a quick check finds too little free."""
    could_ever_start: bool | None = None
    last_plan: Plan | None = None
    """The room that it last reserved."""
    may_search: bool = True
    """Whether to search again for room to reserve, or else to keep the `last_plan`."""

    @property
    def searches(self) -> int:
        """Returns how many searches of the cluster the decision may take: one to fit, and one to reserve."""
        return (not self.known or self.known.blocked_by is not None) + bool(
            self.may_search and self.may_reserve_on
        )


@dataclass(frozen=True, slots=True)
class Admit:
    """Decides that the workload starts now, with one placement for each member."""

    placements: Sequence[Placed]


class Suspend(NamedTuple):
    """Decides that a claim is suspended for a pending workload. If it is already, only the cause changes."""

    claim: ResourceClaim
    cause: Cause
    message: str
    """What its pods are told. It names no workload of another namespace."""


@dataclass(frozen=True, slots=True)
class Preempt:
    """Decides that room is kept for the workload, and who must still be evicted or suspended for it."""

    status: Status
    victims: Sequence[AdmittedWorkload]
    reservation: Reservation
    reasons: Mapping[str, Status]
    """What each victim is told, by its key."""
    despite_budgets: bool = False
    max_grace_period: float | None = None
    """The victims' longest grace period. A victim that is terminating already has its own cut to this."""
    deadline: float | None = None
    """When disruption budgets will stop counting, if they refuse these evictions."""
    places: Sequence[Reservation] = ()
    """What is kept for the successors of the victims that are moved."""
    suspensions: Sequence[Suspend] = ()
    """The claims that make way without an eviction. If one's node refuses, a later decision evicts it."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Decides that the workload stays pending."""

    status: Status
    loses_nomination: bool = False
    """Whether it loses any room for which others were evicted."""


@dataclass(frozen=True, slots=True)
class Reserve:
    """Decides that the workload stays pending, and that those behind it must not delay it."""

    status: Status
    reservation: Reservation
    loses_nomination: bool = False


Decision = Admit | Preempt | Reserve | Wait


class RunChange(NamedTuple):
    """Says that a workload with GPUs runs as described or, with no `workload`, that it has ended."""

    key: str
    workload: Workload | None
    started: float = 0
    completed: bool = False
    """Whether its last pod ended by itself, and was not evicted or deleted."""


@dataclass(slots=True)
class CacheChanges:
    """Collects what has changed in the cache, for the queue and the controller to act on."""

    events: ClusterEvent = field(default=ClusterEvent(0))
    runs: list[RunChange] = field(default_factory=list)
    charges: list[tuple[AdmittedWorkload | None, AdmittedWorkload | None]] = field(default_factory=list)
    """Each admitted workload with claims that has come, changed or gone, as it was and as it is."""
    namespaces: set[str] = field(default_factory=set)
    """The namespaces that may now use other queues than before."""
    run_limits: set[str] = field(default_factory=set)
    """The queues whose `maxRunTime` has changed."""
    policies: set[str] = field(default_factory=set)
    """The queues whose `idle` or `reclaim` policy has changed."""
    gpus: set[DeviceId] = field(default_factory=set)
    """The GPUs with a suspended slice on which any slice has come, changed or gone."""
    errors: list[tuple[str, Exception]] = field(default_factory=list)
    """The bugs that single workloads have provoked, each with the name of a pod or a claim."""
