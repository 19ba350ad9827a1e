"""Reads what a container asks of NVIDIA's device plugin, HAMi or Volcano, with their meaning."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.names import PLACEMENT
from gpuslice.api.quantity import GIB, MIB, parse_quantity, whole
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.cel.errors import shown
from gpuslice.manifests.conversion.cards import GIVE_THE_SIZE, Card, part_of_card
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.gpu_request import (
    MIG_CLASS,
    MOST_MEMORY,
    MOST_WORDS,
    PROFILE,
    WORD,
    GpuRequest,
)
from gpuslice.scheduling.placement.requests import MAX_DEVICES

# The chart's webhook.yaml has the same pattern.
RESOURCE = re.compile(
    r"(nvidia[.]com/(gpu|gpu[.]shared|gpumem|gpumem-percentage|gpucores|mig-.+)"
    r"|volcano[.]sh/(vgpu-(number|memory|memory-percentage|cores)|gpu-(number|memory)))"
)
GPU = "nvidia.com/gpu"
PRIORITY = "nvidia.com/priority"
SECTIONS = ("limits", "requests")


class _Family(NamedTuple):
    """The names under which one project asks for the same four things."""

    number: str
    memory: str
    percentage: str = ""
    cores: str = ""


_HAMI = _Family(GPU, "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores")
_VOLCANO = _Family(*(f"volcano.sh/vgpu-{end}" for end in ("number", "memory", "memory-percentage", "cores")))
_FAMILIES = (_HAMI, _VOLCANO, _Family("volcano.sh/gpu-number", "volcano.sh/gpu-memory"))
_SHARED = "nvidia.com/gpu.shared"
_MIG = "nvidia.com/mig-"
_LISTS = {
    "nvidia.com/use-gputype": "models",
    "nvidia.com/nouse-gputype": "not_models",
    "nvidia.com/use-gpuuuid": "uuids",
    "nvidia.com/nouse-gpuuuid": "not_uuids",
}
_NUMA_BIND = "nvidia.com/numa-bind"
ANNOTATIONS = (*_LISTS, _NUMA_BIND)
"""The annotations of HAMi that become part of the claim."""

_BY_CLASS = f"claim from a class that has the annotation {PLACEMENT}"
_NO_MODES = f"gpuslice neither makes MIG instances nor uses MPS, but {_MIG}PROFILE gets one"
_WITHOUT_EQUIVALENT = {
    "hami.io/gpu-scheduler-policy": _BY_CLASS,
    "hami.io/node-scheduler-policy": _BY_CLASS,
    "hami.io/device-scoring-weights": _BY_CLASS,
    "nvidia.com/vgpu-mode": _NO_MODES,
    "volcano.sh/vgpu-mode": _NO_MODES,
}


@dataclass(frozen=True, slots=True)
class Reading:
    requests: tuple[GpuRequest, ...]
    notes: tuple[str, ...]
    """Where the requests differ from what was written."""
    enlarged: tuple[str, ...] = ()
    """Those of the notes which say that less than a GPU became a whole one."""


def is_converted(resource: str) -> bool:
    return RESOURCE.fullmatch(resource) is not None


def mapping(parent: Any, key: str) -> dict[str, Any]:
    """Returns the mapping under `key`, or an empty one, since a file may hold anything."""
    found = parent.get(key) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}


def read_container(container: Any, annotations: Mapping[str, Any], cards: Iterable[Card]) -> Reading | None:
    """Returns the container's GPU requests, or None if it has none or only zeros.

    `cards` is read only for a percentage. Raises `BadInput` for what the API server or HAMi would refuse, or
    no GPU could meet.
    """
    amounts = amounts_of(container)
    if not any(amounts.values()):
        return None
    _check_spelling(container["resources"])
    notes: list[str] = []
    enlarged: list[str] = []
    requests = [
        _mig(name, count, notes) for name, count in amounts.items() if name.startswith(_MIG) and count
    ]
    family = _family(amounts)
    if count := _count(amounts, family):
        whole_gpus = narrowed(GpuRequest(count=count), annotations)
        request = _sized(whole_gpus, family, amounts, cards, notes, enlarged)
        requests.insert(0, _limited(request, amounts.get(family.cores, 0), environment(container), notes))
    if any(PRIORITY in mapping(container["resources"], section) for section in SECTIONS):
        notes.append(f"{PRIORITY} has no equivalent, and is dropped: compute guarantees time instead")
    return Reading(tuple(requests), (*enlarged, *notes), tuple(enlarged))


def device_count(container: Any) -> int:
    """Returns how many GPUs and MIG instances the container asks for. Raises `BadInput`."""
    amounts = amounts_of(container)
    return _count(amounts, _family(amounts)) + sum(n for name, n in amounts.items() if name.startswith(_MIG))


def read_gpu_memory(written: str) -> int:
    """Returns a GPU's memory in bytes. Raises `BadInput` if that is not a plausible size."""
    size = whole(written)
    if not GIB <= size <= MOST_MEMORY * MIB:
        raise BadInput(f"{shown(written)} is not a GPU's memory: write one from 1Gi to 4Ti, such as 79Gi")
    return size


def annotation_notes(annotations: Mapping[str, Any]) -> Iterator[str]:
    for name, fix in _WITHOUT_EQUIVALENT.items():
        if name in annotations:
            yield f"the annotation {name} has no equivalent: {fix}"


def amounts_of(container: Any) -> dict[str, int]:
    """Returns what the container asks of each resource that is converted. Raises `BadInput`."""
    resources = mapping(container, "resources")
    amounts: dict[str, int] = {}
    for section in SECTIONS:
        for name, written in mapping(resources, section).items():
            if is_converted(name) and written is not None:
                amount = _amount(name, written)
                if amounts.setdefault(name, amount) != amount:
                    raise BadInput(
                        f"it requests {amount} of {name[:80]} with a limit of {amounts[name]}: "
                        "make them equal, or give only the limit"
                    )
    return amounts


def _amount(name: str, written: Any) -> int:
    most, unit = MAX_DEVICES, "devices"
    if any(name == each.memory for each in _FAMILIES):
        most, unit = MOST_MEMORY, "MiB, such as 4096 for 4Gi,"
    elif any(name in (each.percentage, each.cores) for each in _FAMILIES):
        most, unit = 100, "percent"
    try:
        amount = parse_quantity(str(written))
    except BadInput:
        amount = None
    if amount is None or amount.denominator > 1 or not 0 <= amount <= most:
        raise BadInput(f"{name[:80]} is {shown(written)}: write a whole number of {unit} up to {most}")
    return int(amount)


def _mig(name: str, count: int, notes: list[str]) -> GpuRequest:
    # A resource's name cannot hold the + of a profile such as 1g.10gb+me.
    profile = name.removeprefix(_MIG).removesuffix(".shared").replace("gb.", "gb+", 1)
    if not re.fullmatch(PROFILE, profile):
        raise BadInput(f"{shown(name)} names no MIG profile: write one such as {_MIG}1g.10gb")
    if name.endswith(".shared"):
        notes.append(f"{name} has no equivalent, so it gets an instance to itself")
    notes.append(f"{name} needs the DeviceClass {MIG_CLASS}: have an admin apply deviceclasses/mig.yaml")
    return GpuRequest(count=count, profile=profile)


def _check_spelling(resources: dict[str, Any]) -> None:
    """Refuses a slip such as `gpumen`, which would give a whole GPU to a pod that can never start."""
    for name in (name for section in SECTIONS for name in islice(mapping(resources, section), MOST_WORDS)):
        domain, _, word = name[:100].lower().partition("/")
        known = [each for family in _FAMILIES for each in family if each.startswith(f"{domain}/")]
        words = [each.partition("/")[2] for each in known]
        if not is_converted(name) and (near := difflib.get_close_matches(word, words, n=1, cutoff=0.8)):
            raise Unconvertible(f"no node offers {name[:80]}: did you mean {domain}/{near[0]}?")


def _family(amounts: dict[str, int]) -> _Family:
    used = {family: name for family in _FAMILIES for name in family if amounts.get(name)}
    if len(used) > 1:
        raise Unconvertible(f"it asks for both {' and '.join(used.values())}: keep one project's resources")
    return next(iter(used), _HAMI)


def _count(amounts: dict[str, int], family: _Family) -> int:
    implied = any(amounts.get(name) for name in (family.memory, family.percentage, family.cores))
    shared = amounts.get(_SHARED, 0)
    count = amounts.get(family.number, int(implied and not shared)) + shared
    if count > MAX_DEVICES:
        raise BadInput(f"it asks for {count} GPUs: a claim holds {MAX_DEVICES} at most")
    return count


def _sized(
    request: GpuRequest,
    family: _Family,
    amounts: dict[str, int],
    cards: Iterable[Card],
    notes: list[str],
    enlarged: list[str],
) -> GpuRequest:
    """Returns the request with its memory. A slice that stays a whole GPU is noted in `enlarged`."""
    memory, percentage, cores = (amounts.get(name, 0) for name in family[1:])
    if cores == ALL_COMPUTE:  # To HAMi and Volcano, that is a GPU that is not shared.
        if memory or 0 < percentage < 100:
            enlarged.append(f"{family.cores}: 100 is a whole GPU, so its memory is no longer limited")
        return request
    if memory:
        if percentage:
            notes.append(f"{family.percentage} is dropped, since {family.memory} outranks it")
        if family is not _HAMI:
            notes.append(f"{family.memory} is read as MiB: multiply it first if you set a GPU memory factor")
        return replace(request, memory=memory)
    if 0 < percentage < 100:
        if sized := part_of_card(request, Fraction(percentage, 100), cards):
            return sized
        unknown = f"{family.percentage} is part of a card of unknown size"
        if family is not _HAMI:
            raise Unconvertible(f"{unknown}: {GIVE_THE_SIZE}")
        enlarged.append(f"{unknown}, so it gets a whole GPU: {GIVE_THE_SIZE}")
    elif not percentage and (
        shared := [name for name in (family.cores, _SHARED, _VOLCANO.number) if amounts.get(name)]
    ):
        enlarged.append(f"{shared[0]} sets no memory, so it gets a whole GPU: add {family.memory}")
    return request


def _limited(request: GpuRequest, cores: int, env: dict[str, str], notes: list[str]) -> GpuRequest:
    if cores == ALL_COMPUTE:
        return request
    if env.get("CUDA_DISABLE_CONTROL", "").lower() == "true" and request.memory:
        notes.append("CUDA_DISABLE_CONTROL has no equivalent: a slice's memory is always enforced")
    # Unless it is forced to, HAMi too lets a container use a GPU that is otherwise idle.
    limit = cores if env.get("GPU_CORE_UTILIZATION_POLICY", "").lower() == "force" else 0
    return replace(request, compute=cores if request.memory else 0, limit=limit)


def environment(container: dict[str, Any]) -> dict[str, str]:
    """Returns the container's variables. One that is taken from elsewhere is empty."""
    entries = container["env"] if isinstance(container.get("env"), list) else ()
    return {str(each.get("name")): str(each.get("value") or "") for each in entries if isinstance(each, dict)}


def narrowed(request: GpuRequest, annotations: Mapping[str, Any]) -> GpuRequest:
    """Returns the request with the models, UUIDs and NUMA rule that HAMi's annotations give."""
    lists = {field: _words(name, annotations.get(name) or "") for name, field in _LISTS.items()}
    bound = str(annotations.get(_NUMA_BIND)).lower() in ("1", "t", "true")
    by_model = bool(lists["models"] or lists["not_models"])
    return replace(request, one_numa_node=bound and request.count > 1, whole_words=by_model, **lists)


def _words(name: str, written: Any) -> tuple[str, ...]:
    # HAMi's names for a model may have this prefix, which NVML's lack.
    parts = (part.strip().removeprefix("NVIDIA-") for part in str(written).split(","))
    words = tuple(dict.fromkeys(filter(None, parts)))
    if len(words) > MOST_WORDS or not all(re.fullmatch(WORD, word) for word in words):
        raise BadInput(
            f"the annotation {name} is {shown(written)}: write up to {MOST_WORDS} names with commas "
            "between them, of letters, digits, spaces and hyphens"
        )
    return words
