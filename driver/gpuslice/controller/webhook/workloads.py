"""Tells whoever applies a Deployment, a Job or the like what will become of its pods.

A pod's own warnings and refusal go to the controller that creates it, where few would look.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpuslice.api.errors import BadInput
from gpuslice.controller.webhook.convert import Converter
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.pods import asks_for_gpus
from gpuslice.manifests.jobs import deadline_warning, job_spec_in
from gpuslice.manifests.slices import slice_options
from gpuslice.manifests.workloads import is_built_in, misplaced_slice, pod_templates

_MOST_TEMPLATES = 32


@dataclass(frozen=True, slots=True)
class _Remark:
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class WorkloadChecker:
    """Checks the pod templates of workloads."""

    converter: Converter

    def review(self, workload: dict[str, Any], old: dict[str, Any] | None, namespace: str) -> list[str]:
        """Returns warnings, or raises `BadInput` if the slice annotations of its pods cannot work.

        An error that the `old` version had too is only a warning, so that it blocks no other change. So is
        any in a custom resource, whose operator may change the pods.
        """
        remarks = list(dict.fromkeys(self._remarks(workload, namespace)))
        errors = [each for each in remarks if each.is_error and is_built_in(workload)]
        known = set(self._remarks(old, namespace)) if old and errors else set()
        if error := next((each for each in errors if each not in known), None):
            raise BadInput(f"{_subject(workload)}: {error.text}")
        return [f"{_subject(workload)}: {each.text}" for each in remarks]

    def deadline_warnings(self, job: dict[str, Any], namespace: str) -> list[str]:
        spec = job_spec_in(job)
        if spec is None or (warning := deadline_warning(spec)) is None:
            return []
        converts, injector = namespace in self.converter.namespaces, self.converter.injector
        waits = any(
            injector.may_be_ours(each, namespace) for each in spec.template.spec.resource_claims
        ) or any(slice_options(pod) or (converts and asks_for_gpus(pod)) for _, pod in pod_templates(job))
        return [f"{_subject(job)}: {warning}"] if waits else []

    def _remarks(self, workload: dict[str, Any], namespace: str) -> Iterator[_Remark]:
        if misplaced := misplaced_slice(workload):
            yield _Remark(misplaced, is_error=True)
        for path, pod in pod_templates(workload)[:_MOST_TEMPLATES]:
            asked = None
            try:
                asked, warnings = self.converter.read_slice(pod, namespace)
                yield from (_Remark(f"{path}: {each}") for each in warnings)
                if asked:
                    asked.sized(self.converter.cards)
            except Unconvertible as error:  # The cluster may have GPUs by the time that a pod is made.
                yield _Remark(f"{path}: its pods are refused for now: {error}")
            except BadInput as error:
                yield _Remark(f"{path}: {error}", is_error=True)
            if asked is None and namespace in self.converter.namespaces:
                try:
                    yield from (
                        _Remark(f"{path}: {each}") for each in self.converter.convert(pod, namespace)[1]
                    )
                except BadInput as error:
                    yield _Remark(f"{path}: its pods will be refused, as they cannot be converted: {error}")


def _subject(workload: dict[str, Any]) -> str:
    metadata = mapping(workload, "metadata")
    return f"{workload.get('kind')} {metadata.get('name') or metadata.get('generateName') or ''}"
