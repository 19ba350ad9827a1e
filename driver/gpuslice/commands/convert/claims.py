"""Converts the claims, templates and classes in a manifest that were written for NVIDIA's DRA driver."""

from collections.abc import Mapping
from typing import Any

from gpuslice.api.names import DRIVER
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES, convert_claim_spec, convert_class_spec

CLAIM_KINDS = ("ResourceClaim", "ResourceClaimTemplate")

_VERSION = "resource.k8s.io/v1"
# Kubernetes 1.34 serves none of these by default.
_OLDER = tuple(f"resource.k8s.io/{each}" for each in ("v1alpha3", "v1beta1", "v1beta2"))

Changes = tuple[dict[str, Any], list[str]]
"""The fields of an object that change, and notes on them."""


def convert_claim(item: dict[str, Any], classes: Mapping[str, str]) -> Changes | None:
    """Returns the changes to a claim or a template, or None if it needs none. Raises `Unconvertible`."""
    is_template = item["kind"] == "ResourceClaimTemplate"
    outer = mapping(item, "spec")
    converted = convert_claim_spec(mapping(outer, "spec") if is_template else outer, classes)
    if converted is None:
        return None
    spec = converted.spec
    if item.get("apiVersion") in _OLDER:
        requests = [_in_version_1(each) for each in spec["devices"]["requests"]]
        spec = spec | {"devices": spec["devices"] | {"requests": requests}}
    note = (
        f"it now claims {DRIVER}'s devices, whole unless it asks for memory. A spec cannot be edited, so "
        "delete the old object first"
    )
    return _version(item) | {"spec": outer | {"spec": spec} if is_template else spec}, [
        note,
        *converted.notes,
    ]


def convert_class(item: dict[str, Any]) -> Changes | None:
    """Returns the changes to a class, or None if it needs none. Raises `Unconvertible`."""
    if str(mapping(item, "metadata").get("name")).endswith(NVIDIA_CLASSES):
        raise Unconvertible("this is one of NVIDIA's own classes, so remove it along with that driver")
    if converted := convert_class_spec(mapping(item, "spec")):
        return _version(item) | {"spec": converted.spec}, [
            f"it now selects {DRIVER}'s devices",
            *converted.notes,
        ]
    return None


def _version(item: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": _VERSION} if item.get("apiVersion") in _OLDER else {}


def _in_version_1(request: Any) -> Any:
    if not isinstance(request, dict) or "deviceClassName" not in request:
        return request
    exactly = {key: value for key, value in request.items() if key != "name"}
    return {key: value for key, value in request.items() if key == "name"} | {"exactly": exactly}
