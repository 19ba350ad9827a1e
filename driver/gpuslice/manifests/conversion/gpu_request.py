"""Describes the GPUs that a container asks for, and builds the ResourceClaimTemplate for them.

The controller makes templates from requests that a tenant can forge. So every field is bounded, and no text
in one can break out of a selector's quotes.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpuslice.api.meta import Struct
from gpuslice.api.names import COMPUTE, CONFIG_API_VERSION, DRIVER, MEMORY
from gpuslice.api.quantity import MIB, format_quantity
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.scheduling.placement.requests import MAX_DEVICES

MIG_CLASS = "mig"
MOST_MEMORY = 4 << 20
MOST_WORDS = 32
MOST_SIZES = 8
"""As many as a request may have alternatives."""
WORD = r"[A-Za-z0-9][A-Za-z0-9 _-]{0,63}"
PROFILE = r"(?:[0-9]c\.)?[0-9]{1,2}g\.[0-9]{1,4}gb(?:[+-][a-z.]{0,9}[a-z])?"

_ATTRIBUTES = f'device.attributes["{DRIVER}"]'
_CARD_MEMORY = f'device.capacity["{DRIVER}"].{MEMORY}'
_LONGEST_OWNER = 200
_LABEL = "[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"

_Mib = Annotated[int, Meta(ge=1, le=MOST_MEMORY)]
_Percent = Annotated[int, Meta(ge=0, le=ALL_COMPUTE)]
_Words = Annotated[tuple[Annotated[str, Meta(pattern=rf"^{WORD}\Z")], ...], Meta(max_length=MOST_WORDS)]


class GpuRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request for `count` identical devices, in which zero means not given. This is a stored format."""

    count: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 1
    memory: Annotated[int, Meta(ge=0, le=MOST_MEMORY)] = 0
    """The memory of each device, in MiB."""
    on_larger_cards: Annotated[tuple[tuple[_Mib, _Mib], ...], Meta(max_length=MOST_SIZES - 1)] = ()
    """Pairs of a card's memory, in rising order, and what replaces `memory` on cards with at least that."""
    compute: _Percent = 0
    limit: _Percent = 0
    profile: Annotated[str, Meta(pattern=rf"^(?:{PROFILE})?\Z")] = ""
    models: _Words = ()
    not_models: _Words = ()
    whole_words: bool = False
    """Whether the model L4 leaves out an L40S. Otherwise a model is any part of a product's name."""
    uuids: _Words = ()
    not_uuids: _Words = ()
    one_numa_node: bool = False
    device_class: Annotated[str, Meta(max_length=253, pattern=rf"^(?:{_LABEL}(?:\.{_LABEL})*)?\Z")] = ""
    """The class, if it is not the one that the template's maker would choose."""


def template_name(owner: str, request: GpuRequest, device_class: str = DRIVER) -> str:
    """Returns a name that follows from all of a template's content, as in `train-gpu-4gi-30`.

    A template cannot be edited, so other content needs another name.
    """
    parts = [
        re.sub(r"[^a-z0-9]+", "-", owner[:_LONGEST_OWNER].lower()).strip("-"),
        f"{request.count}x" * (request.count > 1) + ("mig" if request.profile else "gpu"),
        re.sub(r"[.+]", "-", request.profile),
        request.memory and format_quantity(request.memory * MIB).lower(),
        request.compute,
        request.limit and f"max{request.limit}",
    ]
    rest = [
        request.models,
        request.not_models,
        request.uuids,
        request.not_uuids,
        request.one_numa_node,
        "-" in request.profile,
    ]
    if request.on_larger_cards or request.whole_words:
        rest += [request.on_larger_cards, request.whole_words]
    device_class = request.device_class or device_class
    if any(rest) or device_class != DRIVER:
        parts.append(hashlib.sha256(json.dumps([*rest, device_class]).encode()).hexdigest()[:8])
    return "-".join(str(part) for part in parts if part)


def template(metadata: dict[str, Any], request: GpuRequest, device_class: str = DRIVER) -> dict[str, Any]:
    device_class = request.device_class or (MIG_CLASS if request.profile else device_class)
    ways = list(_ways(request, device_class))
    one: dict[str, Any] = {"exactly": ways[0]}
    if len(ways) > 1:
        one = {"firstAvailable": [{"name": f"size-{at}"} | way for at, way in enumerate(ways)]}

    devices: dict[str, Any] = {"requests": [{"name": "gpu"} | one]}
    constraints = [{"matchAttribute": f"{DRIVER}/numaNode"}] if request.one_numa_node else []
    if request.count > 1 and request.memory:
        # Kubernetes 1.34 cannot take a count of slices. Two slices of one GPU would look like one device.
        devices["requests"] = [{"name": f"gpu-{index}"} | one for index in range(request.count)]
        constraints.append({"distinctAttribute": f"{DRIVER}/uuid"})
    elif request.count > 1:
        ways[0]["count"] = request.count
    if constraints:
        devices["constraints"] = constraints
    if request.limit:
        parameters = {"apiVersion": CONFIG_API_VERSION, "kind": "SliceConfig", "computeLimit": request.limit}
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata,
        "spec": {"spec": {"devices": devices}},
    }


def _ways(request: GpuRequest, device_class: str) -> Iterator[dict[str, Any]]:
    """Yields what to ask of one device, for each size of card. No card meets two of them."""
    sizes = [(0, request.memory), *(request.on_larger_cards if request.memory else ())]
    for (least, memory), (beyond, _) in pairwise([*sizes, (0, 0)]):
        bounds = [
            f'{_CARD_MEMORY}.compareTo(quantity("{size}Mi")) {test} 0'
            for size, test in ((least, ">="), (beyond, "<"))
            if size
        ]
        way: dict[str, Any] = {"deviceClassName": device_class}
        if selectors := [{"cel": {"expression": each}} for each in (*_expressions(request), *bounds)]:
            way["selectors"] = selectors
        if memory:
            compute = {COMPUTE: str(request.compute)} if request.compute else {}
            way["capacity"] = {"requests": {MEMORY: format_quantity(memory * MIB)} | compute}
        yield way


def _expressions(request: GpuRequest) -> Iterator[str]:
    if request.profile:
        yield f'{_ATTRIBUTES}.profile == "{request.profile}"'
    for models, verdict in ((request.models, ""), (request.not_models, " == false")):
        if models:
            names = "|".join(models)
            pattern = rf'r"(?i)\b({names})\b"' if request.whole_words else f'"(?i){names}"'
            yield f"{_ATTRIBUTES}.productName.matches({pattern}){verdict}"
    for uuids, form in ((request.uuids, "{}"), (request.not_uuids, "({}) == false")):
        if uuids:
            yield form.format(f"{_ATTRIBUTES}.uuid in {msgspec.json.encode(uuids).decode()}")
