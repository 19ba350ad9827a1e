"""Finds where the size of a workload's later pods is written, and what it says by now. No I/O."""

from collections.abc import Mapping
from contextlib import suppress

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.names import COMPUTE, CONVERTED, MEMORY, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT, SLICE_MEMORY
from gpuslice.api.quantity import Quantity, format_quantity, up_to_mib, whole
from gpuslice.api.resource import ResourceClaim, ResourceClaimTemplate
from gpuslice.commands.advise.rows import Size

Templates = Mapping[str, ResourceClaimTemplate]


def asked_by(pod: Pod, namespace: str, templates: Templates) -> Size | None:
    """Returns the slice that a new pod like this would get, if it plainly asks for one size."""
    annotations, entries = pod.metadata.annotations, pod.spec.resource_claims
    if SLICE_MEMORY in annotations:
        return _size(annotations[SLICE_MEMORY], annotations.get(SLICE_COMPUTE, 1))
    name = entries[0].resource_claim_template_name if len(entries) == 1 else ""
    template = templates.get(f"{namespace}/{name}")
    requests = template.spec.spec.devices.requests if template else ()
    asked = requests[0].exactly.capacity.requests if len(requests) == 1 and requests[0].exactly else {}
    return _size(asked[MEMORY], asked.get(COMPUTE, 1)) if MEMORY in asked else None


def step_for_later(
    pod: Pod | None, claim: ResourceClaim | None, size: Size, advised: Size, templates: Templates
) -> str:
    """Says what to edit so that later pods get the advised size."""
    values = {SLICE_MEMORY: format_quantity(advised.memory_bytes), SLICE_COMPUTE: str(advised.compute)}
    what = f"memory {values[SLICE_MEMORY]} and compute {advised.compute}"
    if advised.whole:
        what = "a whole GPU"
    elif advised.limit != size.limit:
        values[SLICE_COMPUTE_LIMIT] = str(advised.limit)
        what += f" with computeLimit {advised.limit}"
    if pod is None:
        return f"Ask for {what} when it next runs."
    asked = asked_by(pod, pod.metadata.namespace, templates)
    if asked and advised.limit == size.limit and asked == Size(advised.memory_bytes, advised.compute):
        return "Later pods get that size already."
    if SLICE_MEMORY in pod.metadata.annotations:
        pairs = ", ".join(f'{key}: "{value}"' for key, value in values.items())
        return f"For later pods, set these annotations in the pod template: {pairs}."
    if CONVERTED in pod.metadata.labels:
        return f"For later pods, ask for {what} in place of the pod template's GPU request."
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        own = claim and claim.metadata.name in (entry.resource_claim_name, made.get(entry.name))
        if own or len(pod.spec.resource_claims) == 1:
            if name := entry.resource_claim_template_name:
                return f"For later pods, ask for {what} in place of ResourceClaimTemplate {name}."
            return f"Ask for {what} in ResourceClaim {entry.resource_claim_name} when you next create it."
    return f"For later pods, ask for {what} in their claims."


def _size(memory: Quantity, compute: Quantity) -> Size | None:
    with suppress(BadInput):
        if whole(memory) > 0 and 0 < whole(compute) <= 100:
            return Size(up_to_mib(whole(memory)), whole(compute))
    return None
