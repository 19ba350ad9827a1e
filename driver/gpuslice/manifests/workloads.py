"""Finds the pod templates in a workload of any kind, and the slice annotations that reach none of them."""

from collections.abc import Iterator
from typing import Any

from gpuslice.api.names import SLICE_MEMORY
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.slices import misspelt_keys, slice_options

_BUILT_IN = ("v1", "apps/v1", "batch/v1")
_DEEPEST = 12


def is_built_in(workload: dict[str, Any]) -> bool:
    """Returns whether its pods are made from its template as it stands. An operator may change its own."""
    return workload.get("apiVersion") in _BUILT_IN


def pod_templates(workload: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Returns each pod template with its path, such as `spec.template`. A pod is its own, with no path."""
    return [(path, each) for path, each in _parts(workload, "", 0) if _is_pod(each)]


def misplaced_slice(workload: dict[str, Any]) -> str | None:
    """Returns a message if the workload's own metadata ask for a slice, and none of its pods does."""
    templates = pod_templates(workload)
    if not templates or any(slice_options(each) for _, each in templates):
        return None
    for path, part in _parts(workload, "", 0):
        if not _is_pod(part) and (slice_options(part) or any(misspelt_keys(part))):
            key = next(iter(slice_options(part)), SLICE_MEMORY)
            return (
                f"{key} in {path}{'.' * bool(path)}metadata does not reach its pods, so they get no GPU: "
                f"put it in {templates[0][0]}.metadata.annotations"
            )
    return None


def _is_pod(value: dict[str, Any]) -> bool:
    return isinstance(mapping(value, "spec").get("containers"), list)


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the mappings down to the pod templates, and nothing within those."""
    if depth > _DEEPEST:
        return
    if isinstance(value, list):
        for at, item in enumerate(value):
            yield from _parts(item, f"{path}[{at}]", depth + 1)
    elif isinstance(value, dict):
        yield path, value
        for key in () if _is_pod(value) else (each for each in value if each not in ("metadata", "status")):
            yield from _parts(value[key], f"{path}{'.' * bool(path)}{key[:63]}", depth + 1)
