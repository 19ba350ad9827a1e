"""Gives the webhook's warnings on a Job's deadline, and names the pods whose GPUs cannot be checked."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuslice.api.names import SLICE_COMPUTE, SLICE_MEMORY
from gpuslice.commands.check.documents import Document
from gpuslice.commands.check.manifests import objects_in
from gpuslice.manifests.conversion.extended_resources import is_converted, mapping
from gpuslice.manifests.conversion.pods import asks_for_gpus
from gpuslice.manifests.jobs import deadline_warning, job_spec_in
from gpuslice.manifests.slices import slice_options
from gpuslice.manifests.workloads import pod_templates


def job_warnings(documents: Iterable[Document]) -> Iterator[str]:
    for document in documents:
        for item in objects_in(document.data, document.origin):
            spec = job_spec_in(item)
            pods = [pod for _, pod in pod_templates(item)]
            waits = spec and (spec.template.spec.resource_claims or any(map(slice_options, pods)))
            name = mapping(item, "metadata").get("name", "")
            for warning in (spec and waits and deadline_warning(spec), *map(_unconverted, pods)):
                if warning:
                    yield f"{item['kind']} {name} ({document.origin}): warning: {warning}"


def _unconverted(pod: dict[str, Any]) -> str | None:
    """Returns a warning for a pod that asks for a GPU in a way that cannot be checked, or in vain."""
    if idle := next(filter(is_converted, mapping(mapping(pod, "metadata"), "annotations")), None):
        return (
            f"the annotation {idle[:80]} sets nothing: for a slice, write {SLICE_MEMORY} and {SLICE_COMPUTE}"
        )
    if asks_for_gpus(pod) and not slice_options(pod):
        return "it asks for a GPU without a claim, so it is not checked: run `gpuslice convert` first"
    return None
