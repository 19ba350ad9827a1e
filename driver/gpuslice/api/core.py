"""Defines the fields of pods, nodes and volumes that decide where a pod can run."""

from msgspec import field

from gpuslice.api.meta import (
    Condition,
    LabelSelector,
    NodeSelector,
    NodeSelectorTerm,
    Object,
    Struct,
    Taint,
    Toleration,
)
from gpuslice.api.quantity import Quantity


class Resources(Struct, frozen=True, kw_only=True):
    requests: dict[str, Quantity] = field(default_factory=dict)
    limits: dict[str, Quantity] | None = None


class Port(Struct, frozen=True, kw_only=True):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Struct, frozen=True, kw_only=True):
    name: str = ""
    image: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class PreferredNodeTerm(Struct, frozen=True, kw_only=True):
    weight: int
    preference: NodeSelectorTerm


class NodeAffinity(Struct, frozen=True, kw_only=True):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredNodeTerm, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class PodAffinityTerm(Struct, frozen=True, kw_only=True):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class TermNamespaces(Struct, frozen=True, kw_only=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: Struct | None = None


class PreferredPodTerm(Struct, frozen=True, kw_only=True):
    """Holds only what a ResourceQuota's scope reads of a preference, which placement ignores."""

    pod_affinity_term: TermNamespaces = TermNamespaces()


class PodAffinity(Struct, frozen=True, kw_only=True):
    required: tuple[PodAffinityTerm, ...] = field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[PreferredPodTerm, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )


class Affinity(Struct, frozen=True, kw_only=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class SpreadConstraint(Struct, frozen=True, kw_only=True):
    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class VolumeClaimReference(Struct, frozen=True, kw_only=True):
    claim_name: str


class Volume(Struct, frozen=True, kw_only=True):
    name: str
    persistent_volume_claim: VolumeClaimReference | None = None
    ephemeral: Struct | None = None


class Gate(Struct, frozen=True, kw_only=True):
    name: str


class PodClaim(Struct, frozen=True, kw_only=True):
    """Describes an entry of `spec.resourceClaims`, or of `status.resourceClaimStatuses`."""

    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class SchedulingGroup(Struct, frozen=True, kw_only=True):
    """Names Kubernetes' own PodGroup, if the pod is in one."""

    pod_group_name: str = ""


class PodSpec(Struct, frozen=True, kw_only=True):
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = "PreemptLowerPriority"
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: dict[str, Quantity] = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    scheduling_gates: tuple[Gate, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_group: SchedulingGroup = SchedulingGroup()


class ContainerStatus(Struct, frozen=True, kw_only=True):
    """Says what a container holds now, which differs from its spec during an in-place resize."""

    name: str = ""
    resources: Resources | None = None
    allocated_resources: dict[str, Quantity] = field(default_factory=dict)


class ExtendedClaim(Struct, frozen=True, kw_only=True):
    """Names the claim that kube-scheduler makes for a pod's extended resources."""

    resource_claim_name: str = ""


class PodStatus(Struct, frozen=True, kw_only=True):
    phase: str = "Pending"
    start_time: str | None = None
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    nominated_node_name: str = ""
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedClaim | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True, kw_only=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def claim_keys(self) -> set[str]:
        """Returns the keys of the claims that the pod names, and of those made for it so far."""
        entries = self.spec.resource_claims + self.status.resource_claim_statuses
        names = (entry.resource_claim_name for entry in entries)
        return {f"{self.metadata.namespace}/{name}" for name in names if name}


class SucceededPodSpec(Struct, frozen=True, kw_only=True):
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_group: SchedulingGroup = SchedulingGroup()


class SucceededPod(Object, frozen=True, kw_only=True):
    """Holds only what names the pod's gang, since a cluster may keep very many pods that have ended."""

    spec: SucceededPodSpec = SucceededPodSpec()


class NodeSpec(Struct, frozen=True, kw_only=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Struct, frozen=True, kw_only=True):
    allocatable: dict[str, Quantity] = field(default_factory=dict)


class Node(Object, frozen=True, kw_only=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Namespace(Object, frozen=True, kw_only=True):
    pass


class ConfigMap(Object, frozen=True, kw_only=True):
    data: dict[str, str] = field(default_factory=dict)


class VolumeClaimSpec(Struct, frozen=True, kw_only=True):
    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str | None = None
    resources: Resources = Resources()
    selector: LabelSelector | None = None


class VolumeStatus(Struct, frozen=True, kw_only=True):
    """Describes the status of a PersistentVolume, or of its claim."""

    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True, kw_only=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: VolumeStatus = VolumeStatus()


class VolumeNodeAffinity(Struct, frozen=True, kw_only=True):
    required: NodeSelector | None = None


class ClaimReference(Struct, frozen=True, kw_only=True):
    namespace: str = ""
    name: str = ""


class CsiSource(Struct, frozen=True, kw_only=True):
    driver: str = ""


class VolumeSpec(Struct, frozen=True, kw_only=True):
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()
    storage_class_name: str = ""
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str | None = None
    capacity: dict[str, Quantity] = field(default_factory=dict)
    claim_ref: ClaimReference | None = None
    csi: CsiSource = CsiSource()


class PersistentVolume(Object, frozen=True, kw_only=True):
    spec: VolumeSpec = VolumeSpec()
    status: VolumeStatus = VolumeStatus()


class TopologyValues(Struct, frozen=True, kw_only=True):
    key: str
    values: tuple[str, ...] = ()


class TopologyTerm(Struct, frozen=True, kw_only=True):
    match_label_expressions: tuple[TopologyValues, ...] = ()


class StorageClass(Object, frozen=True, kw_only=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class CsiDriverSpec(Struct, frozen=True, kw_only=True):
    attach_required: bool = True
    storage_capacity: bool = False


class CsiDriver(Object, frozen=True, kw_only=True):
    spec: CsiDriverSpec = CsiDriverSpec()


class VolumeLimit(Struct, frozen=True, kw_only=True):
    count: int | None = None


class CsiNodeDriver(Struct, frozen=True, kw_only=True):
    name: str
    allocatable: VolumeLimit = VolumeLimit()


class CsiNodeSpec(Struct, frozen=True, kw_only=True):
    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(Object, frozen=True, kw_only=True):
    spec: CsiNodeSpec = CsiNodeSpec()


class CsiStorageCapacity(Object, frozen=True, kw_only=True):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None
