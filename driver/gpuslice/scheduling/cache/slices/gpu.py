"""Says who owns the room on one GPU, and who only borrows it. Nothing is stored for that: age decides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.cluster.suspension import ClaimState
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.workload import AdmittedWorkload

Capacities = Mapping[str, int]
"""Amounts of a GPU in billionths, by the name of the capacity."""


class Role(Enum):
    OWNER = auto()
    """The slice fits on the GPU beside all the slices that have a better right."""
    PEER = auto()
    """The slice takes turns in the room that its queue's other slices own, within the queue's ratio."""
    BORROWER = auto()
    """The slice runs only while others are suspended, and gives the room back when they resume."""
    NO_RIGHT = auto()
    """The slice was displaced or reclaimed, and waits until its room is free."""


class Tenancy(NamedTuple):
    """Holds what a slice's role depends on."""

    amounts: Capacities
    queue: str = ""
    ratio: float = 1
    """The queue's `idle.oversubscription`, or 1 if it is protected or cannot be suspended."""
    keeps_right: bool = True


def roles_of(total: Capacities, slices: Iterable[Tenancy]) -> Iterator[Role]:
    """Yields the role of each slice of a GPU. Give the protected ones first, and then the oldest.

    A ratio applies to the room that a queue's slices can take turns in, which is what no other slice owns.
    """
    left = total
    owned: dict[str, Capacities] = {}
    used: dict[str, Capacities] = {}
    for amounts, queue, ratio, keeps_right in slices:
        own = owned.get(queue, {}) if ratio > 1 else {}
        room, together = plus(own, left), plus(used.get(queue, {}), amounts)
        if not keeps_right:
            yield Role.NO_RIGHT
            continue
        if fits(amounts, left):
            role, more = Role.OWNER, amounts
        elif own and fits(amounts, room) and all(n <= ratio * room[name] for name, n in together.items()):
            # The queue must own room enough for its largest slice.
            role, more = Role.PEER, {name: max(n - own.get(name, 0), 0) for name, n in amounts.items()}
        else:
            yield Role.BORROWER
            continue
        left = plus(left, more, -1)
        if ratio > 1:
            owned[queue], used[queue] = plus(own, more), together
        yield role


def fits(amounts: Capacities, room: Capacities) -> bool:
    return all(number <= room.get(name, 0) for name, number in amounts.items())


def sum_of(amounts: Iterable[Capacities]) -> Capacities:
    total: Capacities = {}
    for each in amounts:
        total = plus(total, each)
    return total


@dataclass(frozen=True, slots=True, eq=False)
class SliceOnGpu:
    """Describes all that one claim has of one GPU."""

    claim: ResourceClaim
    workload: AdmittedWorkload
    state: ClaimState
    since: float
    """When it was admitted, or last resumed without a right."""
    tenancy: Tenancy
    role: Role = Role.OWNER

    @property
    def amounts(self) -> Capacities:
        return self.tenancy.amounts

    @property
    def queue(self) -> str:
        return self.tenancy.queue

    @property
    def protected(self) -> bool:
        return not self.workload.charged.preemptible

    @property
    def resident(self) -> bool:
        """Returns whether it may hold memory on the GPU, as it does while it is suspending or resuming."""
        return self.state.suspension is None

    @property
    def takes_turns(self) -> bool:
        return self.tenancy.ratio > 1 and self.role in (Role.OWNER, Role.PEER)

    def takes_turns_with(self, other: "SliceOnGpu") -> bool:
        return self.takes_turns and other.takes_turns and self.queue == other.queue

    def yields_at(self, turn: float) -> float:
        """Returns from when it gives way to a peer: since it fell idle, or else when it has had its turn."""
        activity = self.state.activity
        if activity and activity.idle_since is not None:
            return activity.idle_since
        return max(activity.running_since if activity else 0, self.since) + turn


@dataclass(frozen=True, slots=True)
class Gpu:
    """Lists a GPU's slices, the one with the best right first."""

    id: DeviceId
    total: Capacities
    free: Capacities
    """What the resident slices leave."""
    slices: Sequence[SliceOnGpu]

    def peers(self, queue: str, now: float) -> list[SliceOnGpu]:
        """Returns the queue's running slices that take turns and can be suspended, now or later."""
        return [
            each
            for each in self.slices
            if each.queue == queue and each.takes_turns and each.resident and each.workload.gone_by is None
            if each.state.can_suspend(now) and not each.state.suspending
            if not (each.state.activity and each.state.activity.suspended)  # Its turn has yet to begin.
        ]

    def next_to_yield(self, queue: str, now: float, turn: float) -> list[SliceOnGpu]:
        """Returns the `peers` that give way now: the longest idle first, and then the longest running."""
        due = (each for each in self.peers(queue, now) if is_idle(each) or each.yields_at(turn) <= now)
        return sorted(due, key=lambda each: (not is_idle(each), each.yields_at(turn)))


def is_idle(one: SliceOnGpu) -> bool:
    return one.state.activity is not None and one.state.activity.idle_since is not None
