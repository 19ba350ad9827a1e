"""Holds what claims are checked against: classes, slices, allocated claims, nodes and namespaces."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.api.core import Namespace, Node
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object
from gpuslice.api.queue import GPUQueue
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceSlice
from gpuslice.cel.library.overloads import OLDEST_KUBERNETES
from gpuslice.cel.selector import DeviceView, view
from gpuslice.commands.check.manifests import Manifest
from gpuslice.scheduling.cluster.cluster import Cluster


@dataclass
class Inventory:
    """A set of objects, in which one replaces an earlier one of its kind and name, as applying it would."""

    minor: int = OLDEST_KUBERNETES
    """The minor version of the Kubernetes whose rules apply."""
    cluster: Cluster = field(default_factory=Cluster)
    namespaces: dict[str, Namespace] = field(default_factory=dict)
    slices: dict[str, ResourceSlice] = field(default_factory=dict)
    queues: dict[str, GPUQueue] = field(default_factory=dict)

    def add(self, item: Object) -> None:
        """Adds an object. Raises `BadInput` for a malformed quantity."""
        match item:
            case DeviceClass():
                self.cluster.set_class(item)
            case ResourceSlice():
                self.cluster.set_slice(item)
                self.slices[item.metadata.name] = item
            case ResourceClaim():
                # Files need not give a uid, and copies of one dump share theirs.
                uid = f"{item.metadata.namespace or 'default'}/{item.metadata.name}"
                self.cluster.set_claim(replace(item, metadata=replace(item.metadata, uid=uid)))
            case Node():
                self.cluster.nodes.set_node(item)
            case Namespace():
                self.namespaces[item.metadata.name] = item
            case GPUQueue():
                self.queues[item.key] = item

    def add_manifests(self, manifests: Iterable[Manifest]) -> None:
        """Adds the manifests. Raises `BadInput` for an unreadable one that any verdict might depend on."""
        for count, manifest in enumerate(manifests):
            item = manifest.typed
            try:
                if item is not None:
                    name = item.metadata.name or f"{manifest.name}#{count}"
                    self.add(replace(item, metadata=replace(item.metadata, name=name)))
                elif not is_checked(manifest):
                    raise BadInput(manifest.problem)
            except BadInput as error:
                raise BadInput(f"{manifest.origin}: {manifest}: {error}") from None

    def devices(self) -> dict[str, DeviceView]:
        """Returns the devices of each pool's latest generation, by `driver/pool/device`."""
        specs = [each.spec for each in self.slices.values()]
        latest: dict[tuple[str, str], int] = {}
        for spec in specs:
            pool = spec.driver, spec.pool.name
            latest[pool] = max(latest.get(pool, spec.pool.generation), spec.pool.generation)
        return {
            f"{spec.driver}/{spec.pool.name}/{device.name}": view(spec.driver, device)
            for spec in specs
            if spec.pool.generation == latest[spec.driver, spec.pool.name]
            for device in spec.devices
        }


def is_checked(manifest: Manifest) -> bool:
    """Returns whether a manifest gets a verdict, as classes, templates, slices and unallocated claims do."""
    if manifest.kind == "ResourceClaim":
        status = manifest.plain.get("status")
        return not (isinstance(status, dict) and "allocation" in status)
    return manifest.is_workload or manifest.kind in ("DeviceClass", "ResourceClaimTemplate")
