"""Finds what pods, and the templates of pods, ask of gpuslice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from gpuslice.api.core import Pod, PodClaim
from gpuslice.api.names import DRIVER
from gpuslice.api.ownership import Owner, owner_of_claim
from gpuslice.api.resource import (
    ClaimSpec,
    DeviceClaim,
    DeviceClass,
    ExactRequest,
    Request,
    ResourceClaim,
    ResourceClaimTemplate,
)
from gpuslice.commands.diagnosis import objects
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.kube.kinds import CLAIMS, CLASSES, TEMPLATES
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES


def our_classes(classes: Mapping[str, DeviceClass]) -> list[DeviceClass]:
    def is_ours(name: str) -> bool:
        return _is_ours(Request(name="any", exactly=ExactRequest(device_class_name=name)), classes)

    return [each for name, each in classes.items() if is_ours(name)]


@dataclass(frozen=True, slots=True)
class GpuRequests:
    classes: Mapping[str, DeviceClass]
    claims: Mapping[str, ResourceClaim]
    templates: Mapping[str, ResourceClaimTemplate]

    @classmethod
    async def read(cls, reader: ClusterReader) -> Self:
        return cls(
            await reader.list_all(CLASSES), await reader.list_all(CLAIMS), await reader.list_all(TEMPLATES)
        )

    def of_pod(self, pod: Pod) -> list[Request]:
        return [request for _, request in self.by_entry(pod, pod.metadata.namespace)]

    def by_entry(self, pod: Pod, namespace: str) -> Iterator[tuple[PodClaim, Request]]:
        """Yields each request for gpuslice's devices, with its entry in the pod's `resourceClaims`.

        A claim that has been made outranks its template, which may since have been replaced.
        """
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        for entry in pod.spec.resource_claims:
            claim = self.claims.get(f"{namespace}/{entry.resource_claim_name or made.get(entry.name)}")
            template = self.templates.get(f"{namespace}/{entry.resource_claim_template_name}")
            spec = claim.spec if claim else template.spec.spec if template else ClaimSpec()
            yield from ((entry, each) for each in spec.devices.requests if _is_ours(each, self.classes))


async def unbound_pods(reader: ClusterReader) -> list[objects.Pod]:
    """Returns the pods with claims, of any driver, that wait for a node."""
    pending = await reader.list_all(objects.PODS, fields="status.phase=Pending")
    return [
        pod
        for pod in pending.values()
        if pod.spec.resource_claims and not pod.spec.node_name and not pod.metadata.deletion_timestamp
    ]


async def unschedulable_pods(reader: ClusterReader) -> list[objects.Pod]:
    """Returns the pods with claims for which an autoscaler would think of adding a node."""
    pods = await unbound_pods(reader)
    return [pod for pod in pods if pod.condition("PodScheduled").reason == "Unschedulable"]


def _is_ours(request: Request, classes: Mapping[str, DeviceClass]) -> bool:
    """Counts a class of NVIDIA's that does not exist as ours, because only conversion can serve it."""
    named = (option.device_class_name for _, option in request.alternatives)
    if any(name in NVIDIA_CLASSES and name not in classes for name in named):
        return True
    spec = ClaimSpec(devices=DeviceClaim(requests=(request,)))
    return owner_of_claim(spec, classes.get, [DRIVER]) in (Owner.US, Owner.BOTH)
