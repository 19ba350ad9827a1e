"""Validates a class or a claim from a file as the API server would.

`placement.requests` has the rules that an allocation cannot do without; these are the rest.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import msgspec

from gpuslice.api import meta, resource
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Toleration
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import (
    ClaimSpec,
    Config,
    DeviceClass,
    ExactRequest,
    ResourceClaim,
    ResourceClaimTemplate,
    Selector,
)
from gpuslice.api.validation import is_dns_label, is_dns_subdomain, is_label_key, is_label_value
from gpuslice.cel.admission import check_admission
from gpuslice.cel.errors import shown, suggestion
from gpuslice.commands.check.manifests import Manifest
from gpuslice.manifests.mistakes import quantity_hint

_MOST_ENTRIES = 32
_MOST_TOLERATIONS = 16
_MOST_PARAMETER_BYTES = 10 * 1024
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_LOWER_CASE = "use lower-case letters, digits and hyphens"
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "uid"),
    *(
        "resourceVersion",
        "generation",
        "creationTimestamp",
        "deletionTimestamp",
        "deletionGracePeriodSeconds",
    ),
    *("managedFields", "selfLink"),
)


def validation_error(manifest: Manifest, minor: int) -> str | None:
    """Returns the first cause for which Kubernetes 1.`minor` would refuse a class, a claim or a template."""
    return manifest.problem or next(_causes(manifest, minor), None)


def _causes(manifest: Manifest, minor: int) -> Iterator[str]:
    typed, plain = manifest.typed, manifest.plain
    assert isinstance(typed, DeviceClass | ResourceClaim | ResourceClaimTemplate)
    for given, known in ((plain, _TOP_FIELDS), (plain.get("metadata", {}), _METADATA_FIELDS)):
        for key in given:
            if key not in known:
                yield f"it has no field {shown(key)}{suggestion(key, known) or ': check its indentation'}"
    for path in typed.unknown_fields:
        yield f"it has no field {path[:200]}{_misplaced(path)}"
    yield from _metadata(manifest, typed.metadata)
    if isinstance(typed, DeviceClass):
        yield from _selectors(typed.spec.selectors, minor)
        yield from _configs(typed.spec.config)
        if any(each.requests for each in typed.spec.config):
            yield "a class's config cannot name requests: drop them"
    elif isinstance(typed, ResourceClaim):
        yield from _claim(typed.spec, plain.get("spec", {}), minor)
    else:
        yield from _claim(typed.spec.spec, plain.get("spec", {}).get("spec", {}), minor)


def _misplaced(path: str) -> str:
    parent, _, name = path.rpartition(".")
    if path == "spec.devices":
        return ": a template holds a claim's spec, so write spec.spec.devices"
    if re.search(r"requests\[\d+\]$", parent) and name in _field_names(ExactRequest):
        return ": put it under `exactly`"
    structs = [each for module in (resource, meta) for each in vars(module).values() if _is_struct(each)]
    known = {field for struct in structs for field in _field_names(struct)}
    if name in known:
        return ": check its indentation"
    return suggestion(name, known) or ": remove it, or upgrade gpuslice if a newer Kubernetes has it"


def _is_struct(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, meta.Struct)


@cache
def _field_names(struct: type[meta.Struct]) -> tuple[str, ...]:
    return tuple(field.encode_name for field in msgspec.structs.fields(struct))


def _metadata(manifest: Manifest, metadata: meta.Metadata) -> Iterator[str]:
    if not manifest.name:
        yield "it has no name: give it a metadata.name"
    if not is_dns_subdomain(metadata.name or f"{manifest.name}a"):
        yield f"its name is not valid: {_LOWER_CASE}, with dots between parts"
    if manifest.namespace and not is_dns_label(manifest.namespace):
        yield f"its namespace is not valid: {_LOWER_CASE}"
    for key in (*metadata.labels, *map(str.lower, metadata.annotations)):
        if not is_label_key(key) or not is_label_value(metadata.labels.get(key, "")):
            yield f"its label or annotation {shown(key)} is not valid: use up to 63 of a-z A-Z 0-9 - _ ."


def _claim(spec: ClaimSpec, plain: dict[str, Any], minor: int) -> Iterator[str]:
    devices = spec.devices
    for request, written in zip(devices.requests, plain.get("devices", {}).get("requests", ()), strict=True):
        for name in (request.name, *(option.name for option in request.first_available)):
            if not is_dns_label(name):
                yield f"the request name {shown(name)} is not valid: {_LOWER_CASE}"
        if "name" in written.get("exactly", ()):
            yield f"request {request.name}: `exactly` has no name: drop it"
        forms = [written["exactly"]] if request.exactly else written.get("firstAvailable", ())
        for (name, option), form in zip(request.alternatives, forms, strict=True):
            if option.allocation_mode == "All" and form.get("count"):
                yield f"request {name} has a count and allocationMode All: drop one of them"
            if not request.exactly and "adminAccess" in form:
                yield f"request {name}: an entry of firstAvailable has no adminAccess: drop it"
            yield from (f"request {name}: {cause}" for cause in _request(option, minor))
    for constraint in devices.constraints:
        domain, slash, name = (constraint.match_attribute or constraint.distinct_attribute).rpartition("/")
        if slash and not (_is_driver(domain) and _IDENTIFIER.fullmatch(name)):
            yield (
                f"a constraint names {shown(f'{domain}/{name}')}, which is not an attribute: write "
                f"domain/name"
            )
    for scope in (
        *(each.requests for each in devices.constraints),
        *(each.requests for each in devices.config),
    ):
        if len(set(scope)) < len(scope):
            yield "a constraint or a config names one request twice: name it once"
    yield from _configs(devices.config)


def _request(request: ExactRequest, minor: int) -> Iterator[str]:
    if not is_dns_subdomain(request.device_class_name):
        yield f"deviceClassName {shown(request.device_class_name)} is not valid: {_LOWER_CASE}"
    yield from _selectors(request.selectors, minor)
    for name, amount in request.capacity.requests.items():
        try:
            parse_quantity(amount)
        except BadInput as error:
            yield f"{name[:80]}: {quantity_hint(str(amount)) or error}"
    if len(request.tolerations) > _MOST_TOLERATIONS and minor > 34:  # 1.34 does not enforce its limit.
        yield f"it has over {_MOST_TOLERATIONS} tolerations: drop some"
    yield from filter(None, map(_toleration, request.tolerations))


def _toleration(toleration: Toleration) -> str | None:
    if toleration.operator not in ("", "Equal", "Exists"):
        return f"a toleration has the operator {shown(toleration.operator)}: write Equal or Exists"
    if toleration.effect not in ("", "NoSchedule", "NoExecute"):
        return f"a toleration has the effect {shown(toleration.effect)}: write NoSchedule or NoExecute"
    if toleration.operator == "Exists" and toleration.value:
        return "a toleration has a value and the operator Exists: drop one of them"
    if (toleration.key and not is_label_key(toleration.key)) or not is_label_value(toleration.value):
        return f"the toleration of {shown(toleration.key)} is not valid: write its key and value as a label's"
    return None


def _selectors(selectors: tuple[Selector, ...], minor: int) -> Iterator[str]:
    if len(selectors) > _MOST_ENTRIES:
        yield f"it has over {_MOST_ENTRIES} selectors: join some with &&"
    for selector in selectors:
        if selector.cel is None:
            yield "a selector is empty: give it a cel.expression"
            continue
        try:
            check_admission(selector.cel.expression, minor)
        except BadInput as error:
            yield str(error)


def _configs(configs: Iterable[Config]) -> Iterator[str]:
    for count, config in enumerate(configs, 1):
        if count > _MOST_ENTRIES:
            yield f"it has over {_MOST_ENTRIES} configs: merge some"
        elif config.source:
            yield "only an allocation's config has a source: drop it"
        elif config.opaque is None or not isinstance(config.opaque.parameters, dict):
            yield "a config needs opaque.driver and opaque.parameters, which is a mapping"
        elif not _is_driver(config.opaque.driver):
            yield f"a config is for the driver {shown(config.opaque.driver)}: write a driver's DNS name"
        elif len(json.dumps(config.opaque.parameters, separators=(",", ":"))) > _MOST_PARAMETER_BYTES:
            yield f"a config's parameters are over {_MOST_PARAMETER_BYTES} bytes: shorten them"


def _is_driver(name: str) -> bool:
    return len(name) <= 63 and is_dns_subdomain(name.lower())
