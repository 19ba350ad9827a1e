"""Lists each kind of object with its path in the API, and the struct that it is read into."""

from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote

from gpuslice.api import core, policy, queue, resource
from gpuslice.api.meta import Object
from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.api.pod_options import GangApi

T_co = TypeVar("T_co", bound=Object, covariant=True)


@dataclass(frozen=True)
class Kind(Generic[T_co]):
    api_version: str
    name: str
    plural: str
    struct: type[T_co]

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        parts = (*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource)
        return root + self.api_version + "".join(f"/{quote(part, safe='')}" for part in parts if part)


_DRA = "resource.k8s.io/v1"
_STORAGE = "storage.k8s.io/v1"

PODS = Kind("v1", "Pod", "pods", core.Pod)
NODES = Kind("v1", "Node", "nodes", core.Node)
NAMESPACES = Kind("v1", "Namespace", "namespaces", core.Namespace)
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps", core.ConfigMap)
VOLUMES = Kind("v1", "PersistentVolume", "persistentvolumes", core.PersistentVolume)
VOLUME_CLAIMS = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", core.PersistentVolumeClaim)
STORAGE_CLASSES = Kind(_STORAGE, "StorageClass", "storageclasses", core.StorageClass)
CSI_DRIVERS = Kind(_STORAGE, "CSIDriver", "csidrivers", core.CsiDriver)
CSI_NODES = Kind(_STORAGE, "CSINode", "csinodes", core.CsiNode)
CSI_CAPACITIES = Kind(_STORAGE, "CSIStorageCapacity", "csistoragecapacities", core.CsiStorageCapacity)
STORAGE: tuple[Kind[Object], ...] = (
    VOLUMES,
    VOLUME_CLAIMS,
    STORAGE_CLASSES,
    CSI_DRIVERS,
    CSI_NODES,
    CSI_CAPACITIES,
)
RESOURCE_QUOTAS = Kind("v1", "ResourceQuota", "resourcequotas", policy.ResourceQuota)
BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", policy.PodDisruptionBudget)
QUEUES = Kind(CONFIG_API_VERSION, "GPUQueue", "gpuqueues", queue.GPUQueue)
POD_GROUPS = {
    api: tuple(Kind(version, "PodGroup", "podgroups", policy.PodGroup) for version in versions)
    for api, versions in {
        GangApi.KUBERNETES: ["scheduling.k8s.io/v1beta1", "scheduling.k8s.io/v1alpha2"],
        GangApi.VOLCANO: ["scheduling.volcano.sh/v1beta1"],
        GangApi.SCHEDULER_PLUGINS: ["scheduling.x-k8s.io/v1alpha1"],
    }.items()
}
DAEMON_SETS = Kind("apps/v1", "DaemonSet", "daemonsets", Object)
EVENTS = Kind("v1", "Event", "events", Object)
CLASSES = Kind(_DRA, "DeviceClass", "deviceclasses", resource.DeviceClass)
SLICES = Kind(_DRA, "ResourceSlice", "resourceslices", resource.ResourceSlice)
CLAIMS = Kind(_DRA, "ResourceClaim", "resourceclaims", resource.ResourceClaim)
TEMPLATES = Kind(_DRA, "ResourceClaimTemplate", "resourceclaimtemplates", resource.ResourceClaimTemplate)
# A cluster serves one of these, or none, according to its version and feature gates.
TAINT_RULES = tuple(
    Kind(f"resource.k8s.io/{version}", "DeviceTaintRule", "devicetaintrules", resource.DeviceTaintRule)
    for version in ("v1", "v1beta2", "v1alpha3")
)
