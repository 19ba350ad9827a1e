"""Builds the patches that give a new pod the scheduling gate, and give a rank its CPU request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gpuslice.api.core import Pod, PodClaim
from gpuslice.api.errors import BadInput
from gpuslice.api.gates import is_gated
from gpuslice.api.names import GATE
from gpuslice.api.ownership import Owner, owner_of_claim
from gpuslice.api.pod_options import has_gang_options
from gpuslice.api.ranks import cpu_resources, main_container, read_ranks
from gpuslice.api.resource import DeviceClass, ResourceClaimTemplate
from gpuslice.manifests.nvidia_classes import nvidia_classes_in
from gpuslice.scheduling.ranks.split import cpu_portions


@dataclass(frozen=True)
class GateInjector:
    """Adds the scheduling gate to the pods that may need gpuslice's devices.

    Its informers may lag. That is safe: the leader removes a needless gate, and the admission policy
    `gpuslice-fence` covers a missing one.
    """

    classes: Mapping[str, DeviceClass]
    templates: Mapping[str, ResourceClaimTemplate]
    drivers: Collection[str]
    converting: Collection[str] = ()
    """The namespaces in which claims on NVIDIA's classes become ours."""

    def patch_for(self, pod: Pod, namespace: str) -> list[dict[str, Any]]:
        """Returns the JSON patch that gates a pod: empty if it is gated, is bound, or needs no gate."""
        if pod.spec.node_name or is_gated(pod):
            return []
        claims = pod.spec.resource_claims
        if not (has_gang_options(pod) or any(self.may_be_ours(claim, namespace) for claim in claims)):
            return []
        if pod.spec.scheduling_gates:
            return [{"op": "add", "path": "/spec/schedulingGates/-", "value": {"name": GATE}}]
        return [{"op": "add", "path": "/spec/schedulingGates", "value": [{"name": GATE}]}]

    def may_be_ours(self, claim: PodClaim, namespace: str) -> bool:
        template = self.templates.get(f"{namespace}/{claim.resource_claim_template_name}")
        if template is None or (namespace in self.converting and nvidia_classes_in(template.spec.spec)):
            return True
        return owner_of_claim(template.spec.spec, self.classes.get, self.drivers) is not Owner.SOMEONE_ELSE


def cpu_patch(pod: Pod) -> list[dict[str, Any]]:
    """Returns the JSON patch that gives a rank its CPU request. The leader reports invalid rank options."""
    try:
        ranks = read_ranks(pod)
    except BadInput:
        return []
    if ranks is None or ranks.cpu is None or not pod.spec.containers:
        return []
    container = pod.spec.containers[index := main_container(pod)]
    now = {"requests": container.resources.requests, "limits": container.resources.limits or {}}
    return [
        {"op": "add", "path": f"/spec/containers/{index}/resources/{kind}", "value": now[kind] | amount}
        for kind, amount in cpu_resources(
            container, cpu_portions(ranks.cpu, ranks.weights)[ranks.rank]
        ).items()
    ]
