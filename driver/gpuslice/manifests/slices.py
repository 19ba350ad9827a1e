"""Reads the annotations with which a pod asks for a slice with no template, and gives the pod its claim.

A pod that seems to ask, but whose request cannot be read, is refused: it would otherwise start with no GPU.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from gpuslice.api import names
from gpuslice.api.core import Pod, PodClaim
from gpuslice.api.errors import BadInput
from gpuslice.api.names import (
    DRIVER,
    SLICE_CLASS,
    SLICE_COMPUTE,
    SLICE_COMPUTE_LIMIT,
    SLICE_CONTAINER,
    SLICE_MEMORY,
)
from gpuslice.api.ownership import Owner, owner_of_claim
from gpuslice.api.quantity import MIB, parse_quantity, up_to_mib, whole
from gpuslice.api.resource import ClaimSpec, DeviceClaim, DeviceClass, ExactRequest, Request
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.api.validation import is_dns_subdomain
from gpuslice.cel.errors import closest, shown, suggestion
from gpuslice.manifests.conversion.cards import Card, part_of_card
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import SECTIONS, mapping
from gpuslice.manifests.conversion.gpu_request import MOST_MEMORY, GpuRequest, template_name
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES
from gpuslice.manifests.conversion.pods import asks_for_gpus
from gpuslice.manifests.conversion.record import OWNER
from gpuslice.manifests.mistakes import memory_mistake, quantity_hint
from gpuslice.manifests.warnings import missing_class

# The chart has these keys, the name of the entry and the pattern too.
KEYS = (SLICE_MEMORY, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT, SLICE_CLASS, SLICE_CONTAINER)
ENTRY = "gpuslice"
"""The name of the slice in the pod's `resourceClaims`."""
LIKE_OURS = re.compile(r"(?i)^gpu[-_.]?sl[a-z]*([.][a-z0-9]+)*[/.]")

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# Platforms put this taint on GPU nodes, and tolerate it only for pods that ask for the resource of that name.
_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
_LISTS = ("initContainers", "containers")
_OTHER_KEYS = {
    value for value in vars(names).values() if isinstance(value, str) and value.startswith(f"{DRIVER}/")
} - {*KEYS, names.GPU_MEMORY}
_SYNONYMS = {
    **dict.fromkeys(("mem", "gpu", "gpus", "gpumem", "vram", "size", "slice", "fraction"), SLICE_MEMORY),
    **dict.fromkeys(("cores", "gpucores", "share"), SLICE_COMPUTE),
    "limit": SLICE_COMPUTE_LIMIT,
}
_MOST_KEYS = 32
_PERCENTAGE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,6})?) ?%")


@dataclass(frozen=True, slots=True)
class AskedSlice:
    """A pod's request, in which `part` of a GPU's memory may stand for an amount."""

    request: GpuRequest
    part: Fraction | None
    containers: tuple[str, ...]
    warnings: tuple[str, ...]

    def sized(self, cards: Collection[Card]) -> GpuRequest:
        """Returns the request with amounts. Raises `Unconvertible` if those depend on GPUs not yet there."""
        request = self.request if self.part is None else part_of_card(self.request, self.part, cards)
        if request is None:
            raise Unconvertible(
                f"{SLICE_MEMORY} is a percentage, and the cluster has no GPU to take it of: write an amount, "
                "such as 10Gi"
            )
        return request


def slice_options(item: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what an object's metadata say of a slice. As with a pod's other options, a label wins."""
    metadata = mapping(item, "metadata")
    written = mapping(metadata, "annotations") | mapping(metadata, "labels")
    return {key: written[key] for key in KEYS if key in written}


def read_slice(
    pod: dict[str, Any], may_be_gpu: Callable[[dict[str, Any]], bool] = lambda entry: True
) -> AskedSlice | None:
    """Returns the slice that a pod or a pod template asks for, if any. Raises `BadInput`.

    `may_be_gpu` says whether another entry of its `resourceClaims` may be for a GPU.
    """
    if mistake := next(misspelt_keys(pod), None) or next(_keys_as_resources(pod), None):
        raise BadInput(mistake)
    if not (options := slice_options(pod)):
        return None
    for key, value in options.items():
        if not isinstance(value, str | None):
            raise BadInput(f"{key} is {shown(value)}, where text is needed: put it in quotes")
    text = {key: (options.get(key) or "").strip() for key in KEYS}
    memory, part = _memory(text[SLICE_MEMORY])
    compute, limit = (_percent(key, text[key]) for key in (SLICE_COMPUTE, SLICE_COMPUTE_LIMIT))
    if 0 < limit < compute:
        raise BadInput(f"{SLICE_COMPUTE} of {compute} is above {SLICE_COMPUTE_LIMIT} of {limit}: lower it")
    if text[SLICE_CLASS] in NVIDIA_CLASSES or not is_dns_subdomain(text[SLICE_CLASS] or DRIVER):
        raise BadInput(f"{SLICE_CLASS} is {shown(text[SLICE_CLASS])}: name a DeviceClass of gpuslice's")
    if asks_for_gpus(pod):
        raise BadInput(
            f"it has {SLICE_MEMORY}, and also asks for a GPU in another way, such as nvidia.com/gpu: remove "
            "that, or set it to 0"
        )
    device_class = "" if text[SLICE_CLASS] == DRIVER else text[SLICE_CLASS]
    request = GpuRequest(
        memory=memory, compute=compute if memory or part else 0, limit=limit, device_class=device_class
    )
    containers, guessed = _users(pod, text[SLICE_CONTAINER])
    return AskedSlice(request, part, containers, (*guessed, *_warnings(pod, containers, may_be_gpu)))


def class_warning(
    asked: AskedSlice, classes: Mapping[str, DeviceClass], drivers: Collection[str]
) -> str | None:
    """Returns a warning if the slice's class does not exist. Raises `BadInput` if it is another driver's."""
    name = asked.request.device_class or DRIVER
    request = Request(name="gpu", exactly=ExactRequest(device_class_name=name))
    owner = owner_of_claim(ClaimSpec(devices=DeviceClaim(requests=(request,))), classes.get, drivers)
    if owner is Owner.SOMEONE_ELSE:
        raise BadInput(f"{SLICE_CLASS} is {name}, which is another driver's class: name one of gpuslice's")
    return missing_class(name, classes) if owner is Owner.UNKNOWN else None


def with_slice(pod: dict[str, Any], request: GpuRequest, containers: Collection[str]) -> dict[str, Any]:
    """Returns the pod with the claim, in place of any that it has from an earlier call or as a copy."""
    spec = dict(mapping(pod, "spec"))
    entry = {"name": ENTRY, "resourceClaimTemplateName": template_name(OWNER, request)}
    spec["resourceClaims"] = _with_entry(_listed(spec, "resourceClaims"), entry)
    for key in (each for each in _LISTS if each in spec):
        spec[key] = [
            _with_claim(each, {"name": ENTRY} if each.get("name") in containers else None)
            for each in _listed(spec, key)
        ]
    tolerations = _listed(spec, "tolerations")
    if all(each.get("key") != _TOLERATION["key"] for each in tolerations):
        spec["tolerations"] = [*tolerations, _TOLERATION]
    return pod | {"spec": spec}


def is_slice_of(pod: Pod, template: str, request: GpuRequest) -> bool:
    """Returns whether the pod names the template as its slice, and annotations could have asked for it."""
    plain = replace(request, memory=0, compute=0, limit=0, device_class="", on_larger_cards=())
    entry = PodClaim(name=ENTRY, resource_claim_template_name=template)
    return plain == GpuRequest() and entry in pod.spec.resource_claims


def misspelt_keys(item: Mapping[str, Any]) -> Iterator[str]:
    """Yields a message for each label or annotation that is nearly one of a slice's."""
    metadata = mapping(item, "metadata")
    keys = (*mapping(metadata, "annotations"), *mapping(metadata, "labels"))
    by_name = {each.partition("/")[2]: each for each in (*KEYS, *_OTHER_KEYS)}
    unknown = [key for key in keys if LIKE_OURS.match(key) and key not in KEYS and key not in _OTHER_KEYS]
    for key in unknown[:_MOST_KEYS]:
        name = re.split("[/.]", key)[-1]
        meant = _SYNONYMS.get(name.lower()) or by_name.get(closest(name, by_name) or "")
        if meant in KEYS:
            yield f"{shown(key)} means nothing on a pod: did you mean {meant}?"


def _keys_as_resources(pod: dict[str, Any]) -> Iterator[str]:
    for container in _containers(pod):
        for section in SECTIONS:
            for name in filter(LIKE_OURS.match, mapping(mapping(container, "resources"), section)):
                yield f"{shown(name)} is not a resource: give the pod the annotation {SLICE_MEMORY}"


def _memory(text: str) -> tuple[int, Fraction | None]:
    """Returns MiB, or a part of a GPU. With neither, it is all of one."""
    if not text:
        raise BadInput(f"it has no {SLICE_MEMORY}: add one such as 10Gi, or 100% for a whole GPU")
    if percentage := _PERCENTAGE.fullmatch(text):
        if not 0 < (part := Fraction(percentage[1]) / 100) <= 1:
            raise BadInput(f"{SLICE_MEMORY} is {text}: write a percentage above 0, up to 100")
        return 0, part if part < 1 else None
    try:
        amount = parse_quantity(text)
    except BadInput as error:
        raise BadInput(f"{SLICE_MEMORY}: {quantity_hint(text) or error}") from None
    if 0 < amount < 1 and text[-1].isdigit():
        raise BadInput(f"{SLICE_MEMORY} is {shown(text)}: did you mean {float(amount) * 100:g}%?")
    if mistake := memory_mistake(text, amount):
        raise BadInput(f"{DRIVER}/{mistake}")
    if not MIB <= amount <= MOST_MEMORY * MIB:
        raise BadInput(f"{SLICE_MEMORY} is {shown(text)}: write an amount from 1Mi to 4Ti, such as 10Gi")
    return up_to_mib(whole(text)) // MIB, None


def _percent(key: str, text: str) -> int:
    number = text.removesuffix("%").strip()
    if not text or (re.fullmatch("[0-9]{1,3}", number) and 1 <= int(number) <= ALL_COMPUTE):
        return int(number or 0)
    fix = f"write a whole percentage of one GPU's time, from 1 to {ALL_COMPUTE}"
    with suppress(BadInput):
        if number == text and Fraction(1, 100) <= (part := parse_quantity(text)) < 1:
            fix = f"it is a percentage, so did you mean {round(part * ALL_COMPUTE)}?"
    raise BadInput(f"{key} is {shown(text)}: {fix}")


def _users(pod: dict[str, Any], text: str) -> tuple[tuple[str, ...], list[str]]:
    """Returns the names of the containers that share the slice, and a warning if that is a guess."""
    spec, metadata = mapping(pod, "spec"), mapping(pod, "metadata")
    taken = next((each for each in _listed(spec, "resourceClaims") if each.get("name") == ENTRY), None)
    if taken and not str(taken.get("resourceClaimTemplateName")).startswith(f"{OWNER}-"):
        raise BadInput(f"its resourceClaims has an entry named {ENTRY}, as its slice's will be: rename it")
    every = [str(each.get("name")) for each in _containers(pod)]
    if named := tuple(filter(None, (each.strip() for each in text.split(",", len(every))))):
        if unknown := next((each for each in named if each not in every), None):
            fix = suggestion(unknown, every) or f": write one of {', '.join(every)[:200]}"
            raise BadInput(f"{SLICE_CONTAINER} names {shown(unknown)}, which is not a container of it{fix}")
        return named, []
    if kept := tuple(str(each.get("name")) for each in _containers(pod) if ENTRY in _claim_names(each)):
        return kept, []
    main = [str(each.get("name")) for each in _listed(spec, "containers")]
    if (default := mapping(metadata, "annotations").get(_DEFAULT_CONTAINER)) in main:
        return (default,), []
    own = [name for name in main if _was_sent(metadata, name)] or main
    fix = f"to choose another, or several, set {SLICE_CONTAINER}"
    return tuple(own[:1]), [f"only its first container, {own[0]}, gets the slice: {fix}"] if own[1:] else []


def _was_sent(metadata: dict[str, Any], container: str) -> bool:
    """Returns whether the pod's creator sent the container. A sidecar that a webhook adds has no manager."""
    return any(
        f'k:{{"name":"{container}"}}' in mapping(mapping(mapping(each, "fieldsV1"), "f:spec"), "f:containers")
        for each in _listed(metadata, "managedFields")
    )


def _warnings(
    pod: dict[str, Any], users: Collection[str], may_be_gpu: Callable[[dict[str, Any]], bool]
) -> Iterator[str]:
    metadata, entries = mapping(pod, "metadata"), _listed(mapping(pod, "spec"), "resourceClaims")
    others = [each.get("name") for each in entries if each.get("name") != ENTRY and may_be_gpu(each)]
    for container in (each for each in _containers(pod) if each.get("name") in users):
        if other := next((name for name in _claim_names(container) if name in others), None):
            yield (
                f"container {container.get('name')} gets the slice as well as its claim {shown(other)}: if "
                "that is for a GPU too, keep only one of them"
            )
    written = mapping(metadata, "annotations") | mapping(metadata, "labels")
    if written.get(SLICE_COMPUTE) and written.get(names.TOTAL_COMPUTE):
        yield f"{SLICE_COMPUTE} has no effect, since a rank gets its part of {names.TOTAL_COMPUTE}: remove it"


def _listed(parent: Any, key: str) -> list[dict[str, Any]]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _containers(pod: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for key in _LISTS for each in _listed(pod.get("spec"), key)]


def _claim_names(container: dict[str, Any]) -> list[Any]:
    return [each.get("name") for each in _listed(container.get("resources"), "claims")]


def _with_entry(entries: list[dict[str, Any]], entry: dict[str, Any] | None) -> list[dict[str, Any]]:
    if entry in entries:
        return entries
    return [each for each in entries if each.get("name") != ENTRY] + ([entry] if entry else [])


def _with_claim(container: dict[str, Any], claim: dict[str, Any] | None) -> dict[str, Any]:
    resources = mapping(container, "resources")
    claims = _with_entry(before := _listed(resources, "claims"), claim)
    return container if claims == before else container | {"resources": resources | {"claims": claims}}
