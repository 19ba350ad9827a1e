"""Describes a gang as it is asked for, and as groups of equivalent members in one cluster."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpuslice.api.core import Pod
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.cluster.nodes import PodInfo
from gpuslice.scheduling.cluster.resources import PODS
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS, FreeCapacity, UnitDemand, free_now
from gpuslice.scheduling.gang.topology.colocations import GangTopology
from gpuslice.scheduling.gang.topology.room import DomainRoom
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.placement.requests import DeviceRequest


@dataclass(frozen=True, slots=True, eq=False)
class GangMember:
    """Describes a pod to place, with its claims.

    The claims may be none, shared with other members, or allocated already, which ties the pod to a node.
    """

    pod: Pod
    claims: tuple[ResourceClaim, ...]
    excluded_nodes: Collection[str] = ()


@dataclass(frozen=True, slots=True, eq=False)
class GangRequest:
    """Holds the pods to place together, and how. A single pod is a gang of one."""

    members: tuple[GangMember, ...]
    policy: str
    drivers: Collection[str] | None
    topology: tuple[str, ...] = ()
    """The node labels of the topology levels, the widest first."""
    scheduled: tuple[RunningWorkload, ...] = ()
    """The members that were placed earlier. The new ones stay near them, and off their GPUs."""
    hints: PlacementHints = field(default_factory=PlacementHints)
    required_level: str = ""
    """A level that all members require, whatever their annotations say."""
    more_members: int = 0
    """How many more members are expected later, for which a domain had better have room too."""
    expected: tuple[GangMember, ...] = ()
    """What those members are likely to be, if that is known."""
    displaceable: Collection[str] = ()
    """The keys of those of `scheduled` that are leaving, or that may be evicted for these members."""

    def displacing(self) -> "GangRequest":
        """Returns the request with the GPUs of the `displaceable` members open to it."""
        if not self.displaceable:
            return self
        scheduled = (replace(e, claims=()) if e.key in self.displaceable else e for e in self.scheduled)
        return replace(self, scheduled=tuple(scheduled))


@dataclass(frozen=True, slots=True, eq=False)
class MemberInfo:
    """Describes a member, with its index in the request and the claims that are allocated in its name."""

    index: int
    original: GangMember
    claims: tuple[ResourceClaim, ...]
    pod_info: PodInfo
    """The member's record for the cache, on no node yet."""

    @property
    def pod(self) -> Pod:
        return self.original.pod


@dataclass(frozen=True, slots=True, eq=False)
class Unit:
    """Holds the members that must share a node: one, or all that share a new claim on a node's devices."""

    members: tuple[MemberInfo, ...]
    row: int | None
    """The unit's node, if only one will do."""


@dataclass(slots=True, eq=False)
class UnitGroup:
    """Groups equivalent units.

    The `template` stands for all: `device_requests` has those of each of its members.
    """

    units: list[Unit]
    template: Unit
    device_requests: list[list[DeviceRequest]]
    demand: UnitDemand
    rows: Mask
    inter_pod: bool
    inherited_claims: tuple[str, ...]
    """The uids of claims that another group allocates, on devices that many nodes can reach."""
    allocates_for_others: bool
    """Whether another group inherits a claim of this one's."""
    is_ranked: bool = False
    """Whether its pods have indices, in whose order the units then are."""
    follows_leader: bool = False
    """Whether the gang's first rank is alone in another group."""
    one_per_node: bool = False

    @property
    def pod(self) -> Pod:
        return self.units[0].members[0].pod

    @property
    def pinned(self) -> bool:
        return self.units[0].row is not None

    def room(self, capacity: FreeCapacity, *, apart: bool = False) -> Numbers:
        """Returns an upper bound on the units that each node has room for."""
        room: Numbers = np.minimum(self.demand.room(capacity, apart=apart), self.limit(self.units))
        return room

    def limit(self, units: Sequence[Unit]) -> Numbers:
        """Returns how many of these units each node could take, however large it were."""
        if self.pinned:
            return np.bincount([each.row or 0 for each in units], minlength=len(self.rows)).astype(float)
        return (self.rows * (1 if self.one_per_node else MAX_MEMBERS)).astype(float)


@dataclass(slots=True, eq=False)
class GangInfo:
    """Holds a request, sorted into groups against one cluster.

    It is valid until a node, slice, class or volume changes. Pods and claims may come and go.
    """

    cluster: Cluster
    request: GangRequest
    groups: list[UnitGroup]
    gang_gpus: Mask
    """The GPUs that the gang's members have already."""
    used_nodes: Mask
    """The nodes that the gang's members are on already."""
    topology: GangTopology
    resources: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.resources = sorted({PODS, *(name for each in self.groups for name in each.demand.requests)})

    @property
    def inter_pod(self) -> bool:
        return any(group.inter_pod for group in self.groups)

    @property
    def movable(self) -> list[str]:
        """Returns the uids of the members whose records in the cache, if any, a placement replaces."""
        return [each.pod.metadata.uid for each in self.request.members if not each.pod.spec.node_name]

    def free_capacity(self, excluded: Mask | None = None) -> FreeCapacity:
        return free_now(self.cluster, self.resources, self.gang_gpus if excluded is None else excluded)

    def might_fit(self, capacity: FreeCapacity) -> bool:
        """Returns False only if the gang cannot fit in this capacity, within the domains that it requires."""
        return self.might_fit_anywhere(capacity) and (
            not self.topology.requires or bool(self.domain_room(capacity).times(self.topology.root, 0).any())
        )

    def domain_room(self, capacity: FreeCapacity, rooms: Sequence[Numbers] = ()) -> DomainRoom:
        """Counts each group's room, unless `rooms` has it, and what several groups compete for."""
        supply = list(rooms) or [group.room(capacity) for group in self.groups]
        needs = np.eye(len(self.groups))
        if len(self.groups) > 1:
            rows, demands = np.any(supply, axis=0), [group.demand for group in self.groups]
            shared = (self.usable_gpus(capacity), *capacity.resources.values())
            supply += [np.where(rows, np.maximum(each, 0), 0) for each in shared]
            takes = [[d.min_gpu_count, *(d.requests.get(n, 0) for n in capacity.resources)] for d in demands]
            needs = np.hstack([needs, np.array(takes, np.float64)])
        return DomainRoom(self.topology.domains, np.array(supply), needs)

    def might_fit_anywhere(self, capacity: FreeCapacity) -> bool:
        rooms = []
        for group in self.groups:
            room = group.room(capacity)
            if room.sum() < len(group.units):
                return False
            rooms.append(room > 0)
        if len(self.groups) < 2:
            return True
        rows = np.any(rooms, axis=0)
        for name, free in capacity.resources.items():
            asked = sum(len(each.units) * each.demand.requests.get(name, 0) for each in self.groups)
            if asked > np.maximum(free, 0)[rows].sum():
                return False
        least = sum(len(each.units) * each.demand.min_gpu_count for each in self.groups)
        return bool(self.usable_gpus(capacity)[rows].sum() >= least)

    def usable_gpus(self, capacity: FreeCapacity) -> Numbers:
        """Counts, by node, the GPUs on which some member could have a share."""
        usable = np.zeros(len(capacity.kinds))
        for group in self.groups:
            if group.demand.gpus:
                np.maximum(usable, group.demand.gpus.shares(capacity, apart=True), out=usable)
        return capacity.total(usable)
