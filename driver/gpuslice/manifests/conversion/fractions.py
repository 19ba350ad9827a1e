"""Reads the pod annotations by which KAI Scheduler and Run:ai ask for part of a GPU."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import MIB, parse_quantity
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.cel.errors import shown
from gpuslice.manifests.conversion.cards import GIVE_THE_SIZE, Card, part_of_card
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import Reading, environment, narrowed
from gpuslice.manifests.conversion.gpu_request import MOST_MEMORY, GpuRequest
from gpuslice.scheduling.placement.requests import MAX_DEVICES

# The chart's webhook.yaml has the same pattern.
ANNOTATION = re.compile(
    r"(gpu-fraction|gpu-memory|nvidia[.]com/container[.].+[.]gpu-memory[.](request|limit))"
)
"""The annotations that ask for a GPU. The others here only say more about it."""

_FRACTION, _MEMORY = "gpu-fraction", "gpu-memory"
_DEVICES, _CONTAINER = ("gpu-fraction-num-devices", "gpu-memory-num-devices"), "gpu-fraction-container-name"
_REQUEST, _LIMIT, _PART_LIMIT = "gpu-memory.request", "gpu-memory.limit", "gpu-memory.portion.limit"
_COMPUTE, _MODE = "gpu-compute.request", "gpu-compute.mode"
_OF_CONTAINER = re.compile(r"(?:nvidia\.com|kai\.scheduler)/container\.([^.]+)\.(gpu-(?:memory|compute)\..+)")
# Before version 3, Run:ai took a limit from the container's environment.
_LIMIT_VARIABLES = ("RUNAI_GPU_MEMORY_LIMIT", "RUNAI_GPU_PORTION_LIMIT")

_Setting = tuple[str, str]  # Its name and its value, as they were written.
_Size = int | Fraction  # MiB, or a part of the card.


def asked_in(annotations: Mapping[str, Any]) -> list[str]:
    """Returns the names of the annotations that ask for a GPU."""
    return [
        name
        for name, value in annotations.items()
        if ANNOTATION.fullmatch(name) and value not in (None, "", 0, "0", "0.0")
    ]


def is_read(annotation: str) -> bool:
    return annotation in (_FRACTION, _MEMORY, *_DEVICES, _CONTAINER) or bool(
        _OF_CONTAINER.fullmatch(annotation)
    )


def read_fractions(
    annotations: Mapping[str, Any], containers: Sequence[dict[str, Any]], first: int, cards: Iterable[Card]
) -> dict[int, Reading]:
    """Returns the requests by each container's position. `first` is that of the first regular container.

    Raises `Unconvertible`, even for nonsense: these names have no prefix, so they may be someone else's.
    """
    asked = asked_in(annotations)
    if not asked:
        return {}
    positions = {str(each.get("name")): at for at, each in enumerate(containers)}
    settings: dict[int, dict[str, _Setting]] = {}

    def position(container: str, annotation: str) -> int:
        if container not in positions:
            raise Unconvertible(
                f"the annotation {annotation[:120]} names the container {shown(container)}, which the pod "
                "lacks: correct the name"
            )
        return positions[container]

    for name, value in annotations.items():
        if found := _OF_CONTAINER.fullmatch(name):
            if found[2] not in (_REQUEST, _LIMIT, _PART_LIMIT, _COMPUTE, _MODE):
                raise Unconvertible(f"the annotation {name[:120]} is unknown: correct it, or remove it")
            settings.setdefault(position(found[1], name), {})[found[2]] = name, str(value)
    if of_pod := {name: (name, str(annotations[name])) for name in (_FRACTION, _MEMORY) if name in asked}:
        if annotations.get(_CONTAINER):
            at = position(str(annotations[_CONTAINER]), _CONTAINER)
        else:
            at = next(iter(settings), first)
        if at >= len(containers):
            raise Unconvertible(f"it has the annotation {asked[0][:120]}, but no container: add one")
        settings.setdefault(at, {}).update(of_pod)
    counts = [(name, str(annotations[name])) for name in _DEVICES if annotations.get(name)]
    count = _whole_number(counts[0], MAX_DEVICES, "devices") if counts else 1
    request = narrowed(GpuRequest(count=count), annotations)
    return {at: _read(its, containers[at], request, cards) for at, its in sorted(settings.items())}


def _read(
    settings: dict[str, _Setting], container: dict[str, Any], request: GpuRequest, cards: Iterable[Card]
) -> Reading:
    if _FRACTION in settings and _MEMORY in settings:
        raise Unconvertible(f"it has both the annotations {_FRACTION} and {_MEMORY}: remove one")
    given = [key for key in (_LIMIT, _PART_LIMIT, _REQUEST, _MEMORY, _FRACTION) if key in settings]
    sizes = {settings[key]: _size(key, settings[key]) for key in given}
    if not sizes:
        name, _ = next(iter(settings.values()))
        raise Unconvertible(
            f"the annotation {name[:120]} is for a container with no GPU memory: give it some"
        )
    variables = environment(container)
    limits = [(name, variables[name]) for name in _LIMIT_VARIABLES if variables.get(name)]
    if limits and given[0] not in (_LIMIT, _PART_LIMIT):
        is_part = 0 < _number(limits[0]) <= 1
        sizes = {limits[0]: _size(_PART_LIMIT if is_part else _LIMIT, limits[0])} | sizes

    # A slice cannot borrow memory, and the program may count on its limit.
    (name, written), size = next(iter(sizes.items()))
    notes, enlarged = [], []
    if settings.get(_MODE, ("", ""))[1] == "sm-sharing":
        notes.append(f"{_MODE}: sm-sharing has no equivalent, since slices take turns on a GPU")
    if isinstance(size, Fraction) and size == 1:
        enlarged.append(f"{name[:120]} is all of the memory, so it gets a whole GPU")
        return Reading((request,), (*enlarged, *notes), tuple(enlarged))
    if len(set(sizes.values())) > 1:
        notes.append(f"a slice's memory is fixed, so it holds all of {name[:120]}: {written}")
    if part := settings.get(_COMPUTE) or settings.get(_FRACTION):
        request = replace(request, compute=int(_size(_FRACTION, part) * ALL_COMPUTE))
    sized = (
        part_of_card(request, size, cards) if isinstance(size, Fraction) else replace(request, memory=size)
    )
    if sized is None:
        raise Unconvertible(f"{name[:120]}: {written} is part of a card of unknown size: {GIVE_THE_SIZE}")
    return Reading((sized,), tuple(notes))


def _size(key: str, setting: _Setting) -> _Size:
    if key == _MEMORY:
        return _whole_number(setting, MOST_MEMORY, "MiB, such as 4096 for 4Gi,")
    number = _number(setting)
    if key in (_FRACTION, _PART_LIMIT):
        if not 0 < number <= 1:
            raise _nonsense(setting, "a part of one GPU, such as 0.25")
        return number
    if not MIB <= number <= MOST_MEMORY * MIB:
        raise _nonsense(setting, "an amount of memory, such as 4Gi")
    return -(-number // MIB)


def _whole_number(setting: _Setting, most: int, unit: str) -> int:
    number = _number(setting)
    if not (setting[1].strip().isdecimal() and 0 < number <= most):
        raise _nonsense(setting, f"a whole number of {unit} up to {most}")
    return int(number)


def _number(setting: _Setting) -> Fraction:
    """Returns the value, or zero if it is no number."""
    try:
        return parse_quantity(setting[1].strip())
    except BadInput:
        return Fraction(0)


def _nonsense(setting: _Setting, wanted: str) -> Unconvertible:
    return Unconvertible(f"{setting[0][:120]} is {shown(setting[1])}: write {wanted}")
