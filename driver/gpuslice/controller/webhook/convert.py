"""Gives claims to the pods that ask for GPUs without them, and converts claims on NVIDIA's DRA classes.

Whoever can reach the webhook's port can send it a review, and a later admission check may refuse the pod. So
this changes only the pod. `TemplateReconciler` creates the templates, for the pods that came to exist.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuslice.api.core import Namespace, Pod, PodClaim
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.names import CONVERTED, GPU_MEMORY
from gpuslice.api.resource import ResourceClaim
from gpuslice.controller.webhook.gate import GateInjector
from gpuslice.manifests.conversion.cards import Card
from gpuslice.manifests.conversion.extended_resources import mapping, read_gpu_memory
from gpuslice.manifests.conversion.gpu_request import GpuRequest
from gpuslice.manifests.conversion.pods import Options, convert_pod
from gpuslice.manifests.conversion.record import OWNER, read_record, write_record
from gpuslice.manifests.nvidia_classes import convert_nvidia_claim
from gpuslice.manifests.replaced import REPLACED, devices_by_class, read_replaced, write_replaced
from gpuslice.manifests.slices import AskedSlice, class_warning, read_slice, with_slice
from gpuslice.scheduling.cluster.resources import effective_requests

Rewritten = tuple[dict[str, Any], list[str]]
"""An object as it is to be stored, and warnings for whoever sent it."""


@dataclass(frozen=True)
class Converter:
    """Rewrites pods and claims. Each method raises `BadInput` for one that must be refused."""

    namespaces: Mapping[str, Namespace]
    """The namespaces that have opted in."""
    cards: Collection[Card]
    injector: GateInjector

    def convert(self, pod: dict[str, Any], namespace: str) -> Rewritten:
        """Turns a pod's requests for GPUs, in the forms that other stacks take, into claims."""
        known, gpu_memory, warnings = self.namespaces.get(namespace), 0, []
        if known and (written := known.metadata.annotations.get(GPU_MEMORY)):
            try:
                gpu_memory = read_gpu_memory(written)
            except BadInput as error:
                warnings.append(f"namespace {namespace}'s annotation {GPU_MEMORY} is ignored: {error}")
        converted = convert_pod(pod, OWNER, Options(gpu_memory=gpu_memory, cards=self.cards))
        if converted is None:
            return pod, []
        made = _recorded(converted.pod, converted.requests.values(), converted.enlarged)
        if replaced := _requests(pod) - _requests(made):
            made = _marked(made, {REPLACED: write_replaced(replaced | read_replaced(convert(pod, Pod)))})
        return made, [*warnings, *converted.notes]

    def add_slice(self, pod: dict[str, Any], namespace: str) -> Rewritten:
        """Gives a pod the slice that its annotations ask for."""
        asked, warnings = self.read_slice(pod, namespace)
        if asked is None:
            return pod, []
        request = asked.sized(self.cards)
        made = with_slice(pod, request, asked.containers)
        # The API server may ask again about the same pod, and passes on every answer's warnings.
        return _recorded(made, [request]), warnings if made != pod else []

    def read_slice(self, pod: dict[str, Any], namespace: str) -> tuple[AskedSlice | None, list[str]]:
        def may_be_gpu(entry: dict[str, Any]) -> bool:
            template = str(entry.get("resourceClaimTemplateName"))
            return self.injector.may_be_ours(
                PodClaim(name="", resource_claim_template_name=template), namespace
            )

        if (asked := read_slice(pod, may_be_gpu)) is None:
            return None, []
        of_class = class_warning(asked, self.injector.classes, self.injector.drivers)
        return asked, [*asked.warnings, *filter(None, [of_class])]

    def convert_claim(self, claim: dict[str, Any], *, opted_in: bool) -> Rewritten:
        """Moves a claim from NVIDIA's classes to gpuslice's. Its template stays as it was written."""
        spec, classes, drivers = mapping(claim, "spec"), self.injector.classes, self.injector.drivers
        converted = convert_nvidia_claim(spec, classes, drivers, opted_in=opted_in)
        if converted is None or converted.spec == spec:
            return claim, list(converted.notes if converted else ())
        made = claim | {"spec": converted.spec}
        before, after = (devices_by_class(convert(each, ResourceClaim).spec) for each in (claim, made))
        return _marked(made, {REPLACED: write_replaced(before - after)}), list(converted.notes)


def _recorded(
    pod: dict[str, Any], requests: Iterable[GpuRequest], enlarged: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the pod with its record, which keeps the templates that it names from an earlier conversion."""
    earlier: Iterable[GpuRequest] = ()
    with suppress(BadInput, msgspec.ValidationError):
        earlier = read_record(convert(pod, Pod)).values()
    record = write_record(dict.fromkeys((*earlier, *requests)), enlarged)
    return _marked(pod, {CONVERTED: record}, {CONVERTED: "true"})


def _marked(
    item: dict[str, Any], annotations: dict[str, str], labels: dict[str, str] | None = None
) -> dict[str, Any]:
    metadata = mapping(item, "metadata")
    additions = {"annotations": annotations, "labels": labels}
    more = {key: mapping(metadata, key) | added for key, added in additions.items() if added}
    return item | {"metadata": metadata | more}


def _requests(pod: dict[str, Any]) -> Counter[str]:
    """Returns a pod's requests as a ResourceQuota counts them. The API server has copied limits to them."""
    try:
        return Counter(effective_requests(convert(pod, Pod)))
    except msgspec.ValidationError:  # This is a template, which the API server has not checked.
        return Counter()
