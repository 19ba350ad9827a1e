"""Defines the workload, which is a pod or a gang, while it is pending and once it is admitted."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.owners import deployment_of, is_movable, revision_of
from gpuslice.api.pod_options import GangId, PodOptions
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.roles import Role, role_of
from gpuslice.api.topology import requires_topology, topology_key
from gpuslice.scheduling.cluster.transaction import RunningWorkload

Usage = Mapping[str, int]
"""GPUs by product name, in whole billionths so that sums are exact."""

_GROWTH_KEEPS_ROOM_SECONDS = 3600


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """Describes one pod that is ready to be placed."""

    pod: Pod
    claims: tuple[ResourceClaim, ...]
    foreign_claims: tuple[ResourceClaim, ...] = ()
    """Other drivers' claims. kube-scheduler allocates them, but the node must have room for them."""
    created: float = 0
    excluded_nodes: Collection[str] = ()
    options: PodOptions = field(default_factory=PodOptions)
    queue: str = ""
    """The GPUQueue that its namespace and its options select."""
    followers: int = 0
    """How many more members are to join its gang's domain later."""
    expected: tuple["Member", ...] = ()
    """What those were like when the gang last ran, if they found no room in its domain then."""

    @property
    def all_claims(self) -> tuple[ResourceClaim, ...]:
        return self.claims + self.foreign_claims


@dataclass(frozen=True, slots=True)
class Features:
    """Holds what a run time is predicted from. The tenant controls all of it but `namespace`."""

    namespace: str = ""
    """The tenant. In a trace it is the user."""
    stem: str = ""
    """The owner's name, or the pod's own, without the parts that differ from run to run."""
    image: str = ""
    shape: str = ""
    """A text that is equal for workloads which ask for the same GPUs and CPUs."""
    declared: float | None = None
    deadline: float | None = None
    """The seconds after which Kubernetes, or its queue's `maxRunTime`, ends the workload."""
    is_queues_deadline: bool = False
    """Whether only its queue sets that, which then is no hint of how long it needs."""
    flops: float | None = None
    endless: bool = False
    """Whether it is a service, which is started again whenever it ends."""
    restartable: bool = False
    """Whether it may be evicted for a workload that it has passed, since its owner would run it again."""


@dataclass(frozen=True, slots=True)
class Hardware:
    """Describes the GPUs that a workload runs on or, while it is pending, is likely to run on."""

    model: str = ""
    """The product name, or empty if it is unknown."""
    compute: float = 1.0
    """The guaranteed time of all its slices together, in GPUs."""
    spans_nodes: bool = False


class Bypass(Enum):
    """Lists the reasons for which a workload goes before all others, whatever its priority."""

    NEEDS_NO_GPU = auto()
    """The workload's claims are all allocated already, or it has none."""
    REPLACEMENT = auto()
    """The pods complete a workload that has already waited in the queue for these GPUs."""
    MOVED = auto()
    """The pod replaces one that was moved, and has a place reserved."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Workload:
    """Describes pods that are admitted together or not at all. `Cache.describe` makes one from its members.

    The key names it in the queue, and then names the `AdmittedWorkload` until that ends. The queue reads
    only the fields above `members`, so the queue simulator gives no others.
    """

    key: str
    created: float
    gpus: float
    hash: Hashable = None
    """While one workload cannot start, none with its hash can. Workloads of two queues never share one."""
    queue: str = ""
    priority: int = 0
    features: Features = Features()
    hardware: Hardware = Hardware()
    bypass: Bypass | None = None
    elastic: bool = False
    """Whether it is a member that its gang runs without. It takes only room that nothing else asks for."""

    members: tuple[Member, ...] = ()
    requested_queue: str = ""
    """The queue as the pods asked for it, which is empty for the namespace's default."""
    preemptible: bool = True
    least_usage: Usage | None = None
    """What it would be charged on the cheapest GPUs. None means that no GPU in the cluster suits it."""
    scheduled: tuple[Pod, ...] = ()
    """The members of its gang that have their nodes already."""
    resumes: bool = False
    """Whether it completes a workload that has begun to run."""

    @property
    def gang(self) -> GangId | None:
        return self.members[0].options.gang

    @property
    def namespace(self) -> str:
        return self.members[0].pod.metadata.namespace

    @property
    def pods(self) -> list[Pod]:
        return [each.pod for each in self.members]

    @property
    def claims(self) -> list[ResourceClaim]:
        """Returns the claims that the controller allocates. One that several members name comes once."""
        return list({claim.key: claim for each in self.members for claim in each.claims}.values())

    @property
    def unallocated(self) -> list[ResourceClaim]:
        return [claim for claim in self.claims if not claim.status.allocation]

    @property
    def is_returning_head(self) -> bool:
        """Returns whether it replaces what no worker can, so that its gang's elastic members make way."""
        return self.resumes and any(role_of(each.pod) is not Role.WORKER for each in self.members)

    @property
    def required_level(self) -> str:
        """Returns the node label of which its gang's PodGroup requires one value, if any."""
        return self.members[0].options.required_level

    @property
    def requires_topology(self) -> bool:
        """Returns whether free GPUs are of use to it only within some domain."""
        if not (self.members and self.gang):
            return False
        return bool(self.required_level) or any(map(requires_topology, (*self.pods, *self.scheduled)))

    @property
    def may_preempt(self) -> bool:
        return all(each.pod.spec.preemption_policy != "Never" for each in self.members)

    @property
    def may_shrink_from(self) -> float:
        """Returns from when its queue's elastic members give way to it, even if it may not preempt."""
        if self.may_preempt:
            return -math.inf
        return math.inf if self.elastic else self.created + _GROWTH_KEEPS_ROOM_SECONDS

    def __str__(self) -> str:
        return str(self.gang or f"pod {self.members[0].pod.key}") if self.members else self.key


@dataclass(frozen=True, slots=True)
class QueueUsage:
    """Records what one queue is charged for one workload."""

    queue: str
    usage: Usage
    preemptible: bool = True
    """If it is not, it cannot be reclaimed, so it must lie within the guarantee."""
    terminating: bool = False
    """If it is, it counts against limits until it has gone, but is no reason to evict another."""
    requested_queue: str = ""
    claims: tuple[str, ...] = ()
    """The uids of the claims that are charged, in order."""
    in_transit: Usage | None = None
    """The part of the usage that some ranks have given up in a rebalancing, and others have yet to get."""
    suspended: Usage | None = None
    """What its suspended slices would add to the usage."""

    @property
    def in_full(self) -> Usage:
        """Returns the usage with no slice suspended."""
        return dict(Counter(self.usage) + Counter(self.suspended)) if self.suspended else self.usage


@dataclass(frozen=True, slots=True, eq=False)
class AdmittedWorkload:
    """Describes pods and claims that hold room in the cluster, and that can only be evicted together."""

    running: RunningWorkload
    charged: QueueUsage
    namespace: str
    priority: int
    started: float
    gone_by: float | None
    """If it is terminating, the time after which it is no longer expected to go."""
    is_daemon: bool = False
    """Whether it would come straight back to the same node if it were evicted."""
    others: tuple["AdmittedWorkload", ...] = ()
    """If its pods tie together claims of several queues, the same workload as each other queue sees it."""
    elastic_in: str = ""
    """If it is a member beyond its gang's minimum, and so can be evicted alone, the key of that minimum."""
    suspending: bool = False
    """Whether all its slices are being suspended for other work. Its pods stay."""

    @property
    def elastic(self) -> bool:
        return bool(self.elastic_in)

    @property
    def key(self) -> str:
        return self.running.key

    @property
    def pods(self) -> list[Pod]:
        return [pod for pod, _ in self.running.pods]

    @property
    def parts(self) -> tuple["AdmittedWorkload", ...]:
        """Returns the workload once for each queue that it is charged to."""
        return self, *self.others


def yields_to(one: Workload | AdmittedWorkload, other: Workload) -> bool:
    """Returns whether a workload's priority lets another of its queue have its room.

    An elastic member also yields to its equals, and takes room only from lesser elastic members.
    """
    if one.elastic != other.elastic:
        return one.elastic and one.priority <= other.priority
    return one.priority < other.priority


def equivalence_hash(workload: Workload, *, with_labels: bool = False) -> bytes:
    """Returns a digest that is equal for workloads which fail alike, such as the many pods of a sweep.

    The namespace and labels count if the pod's own rules read them, or `with_labels`.
    """
    digest = hashlib.blake2b(digest_size=16)
    claims = [claim for each in workload.members for claim in each.all_claims]
    tied = any(claim.status.allocation for claim in claims) and workload.key
    joins = workload.scheduled and (workload.gang, len(workload.scheduled), revision_of(workload.pods[0]))
    distinct = len({claim.key for claim in claims})
    terms = workload.queue, workload.preemptible, workload.elastic
    digest.update(msgspec.msgpack.encode((*terms, distinct, tied, joins)))
    for each in workload.members:
        spec, meta = each.pod.spec, each.pod.metadata
        volumes = tuple(volume for volume in spec.volumes if volume.persistent_volume_claim)
        affinity = spec.affinity.pod_affinity.required or spec.affinity.pod_anti_affinity.required
        topology = topology_key(each.pod)
        parts = (
            (meta.namespace, meta.labels)
            if with_labels or volumes or affinity or spec.topology_spread_constraints
            else None,
            meta.uid if any(volume.ephemeral for volume in spec.volumes) else None,
            replace(
                spec,
                containers=tuple(replace(container, name="", image="") for container in spec.containers),
                volumes=volumes,
                resource_claims=(),
                scheduling_gates=(),
                active_deadline_seconds=None,
            ),
            [(claim.spec, claim.unknown_fields) for claim in each.all_claims],
            sorted(each.excluded_nodes),
            (deployment := deployment_of(each.pod)) and (deployment, revision_of(each.pod)),
            is_movable(each.pod),
            (
                each.options.required_level,
                topology and (topology, bool(workload.gang)),
            ),
        )
        digest.update(msgspec.json.encode(parts, order="deterministic"))
    return digest.digest()
