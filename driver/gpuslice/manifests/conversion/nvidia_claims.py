"""Rewrites claims and classes for NVIDIA's DRA driver, so that they choose the same GPUs from gpuslice.

Selectors are rewritten token by token, which keeps their layout and comments, and takes linear time.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuslice.api.errors import BadInput
from gpuslice.api.names import DRIVER, MEMORY
from gpuslice.api.quantity import MIB, whole
from gpuslice.cel.errors import shown
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.gpu_request import MIG_CLASS

NVIDIA_DRIVER = "gpu.nvidia.com"
NVIDIA_CLASSES = (NVIDIA_DRIVER, "mig.nvidia.com")

_RENAMED = {"cudaComputeCapability": "computeCapability", "cudaDriverVersion": "cudaVersion"}
_SAME = (
    *("type", "uuid", "index", "productName", "architecture", "driverVersion", "profile", MEMORY),
    *("pcieRoot", "pciBusID", "numaNode"),
)
_KNOWN = {*_SAME, *_RENAMED, *_RENAMED.values(), "nvlinkGroup", "compute"}
_DEVICE_FIELDS = ("driver", "attributes", "capacity", "allowMultipleAllocations")
_SHARING_CONFIGS = ("GpuConfig", "MigDeviceConfig")

_TOKEN = re.compile(
    r"""//[^\n]*
    | (?P<field>\.\s*+\??\s*+)(?P<name>[A-Za-z_]\w*+)(?!\s*+\()
    | (?P<key>\]\s*+\[\s*+\??\s*+)?(?P<quote>"{3}|'{3}|["'])
      (?P<text>(?:\\.?|(?!(?P=quote))[^\\])*+)(?P<end>(?P=quote)|\Z)
      (?P<member>(?=\s*+in\s++device\s*+\.\s*+(?:attributes|capacity)\s*+\[))?
    """,
    re.VERBOSE | re.DOTALL,
)
_MEMORY_TEST = re.compile(
    r"""(?P<before>capacity\[["']gpu\.nvidia\.com["']\](?:\.memory|\[["']memory["']\])\s*
    \.(?P<method>compareTo|isLessThan|isGreaterThan)\(\s*quantity\(["'])(?P<amount>[\w.]{1,20})
    (?=["']\)\s*\)\s*(?P<relation>[<>=!]=?\s*0)?)""",
    re.VERBOSE,
)
_RESERVED_PERCENT = 3
"""About the most of a card that the driver keeps. NVIDIA's capacity counts that, and ours does not."""
_MOST_SELECTOR_TEXT = 64 * 1024


@dataclass(frozen=True, slots=True)
class ConvertedSpec:
    spec: dict[str, Any]
    notes: tuple[str, ...]


def classes_for(device_class: str) -> dict[str, str]:
    """Returns the class that replaces each of NVIDIA's."""
    return dict(zip(NVIDIA_CLASSES, (device_class, MIG_CLASS), strict=True))


def convert_claim_spec(spec: dict[str, Any], classes: Mapping[str, str]) -> ConvertedSpec | None:
    """Returns a claim's spec for gpuslice, or None if it needs no change. The argument is never modified.

    Only requests on the keys of `classes` are converted, and they move to its values. Raises `Unconvertible`.
    """
    devices, notes = mapping(spec, "devices"), list[str]()
    named = [str(each.get("deviceClassName")) for each in _options(devices.get("requests"))]
    if not any(each in classes for each in named):
        return None
    _check_length(_options(devices["requests"]))
    changed = devices | {"requests": [_request(each, classes, notes) for each in devices["requests"]]}
    if constraints := _listed(devices, "constraints"):
        changed["constraints"] = [_constraint(each) for each in constraints]
    changed = _without_sharing(changed, notes)
    if changed == devices:
        return None
    if others := [each for each in named if each not in classes and each not in classes.values()]:
        notes.append(
            f"it also claims from {others[0][:80]}, and a claim has one allocator: if that is another "
            "driver's class, split the claim, or list the driver in controller.otherDrivers"
        )
    return ConvertedSpec(spec | {"devices": changed}, tuple(dict.fromkeys(notes)))


def convert_class_spec(spec: dict[str, Any]) -> ConvertedSpec | None:
    """Returns the spec of a class that selects NVIDIA's driver for gpuslice, or None for any other class."""
    if not any(f"{quote}{NVIDIA_DRIVER}" in str(spec.get("selectors")) for quote in "'\""):
        return None
    if name := spec.get("extendedResourceName"):
        raise Unconvertible(
            f"its extendedResourceName {str(name)[:80]} cannot be served, since kube-scheduler would "
            "allocate it: remove that, and convert the pods or their namespaces"
        )
    _check_length([spec])
    notes: list[str] = []
    changed = _without_sharing(_with_selectors(spec, notes), notes)
    return ConvertedSpec(changed, tuple(dict.fromkeys(notes))) if changed != spec else None


def _check_length(parents: Iterable[dict[str, Any]]) -> None:
    """Bounds the work, since a webhook is called before the API server has checked any size."""
    selectors = (each for parent in parents for each in _listed(parent, "selectors"))
    if sum(len(str(mapping(each, "cel").get("expression"))) for each in selectors) > _MOST_SELECTOR_TEXT:
        raise Unconvertible(f"its selectors are longer than {_MOST_SELECTOR_TEXT >> 10} KiB: shorten them")


def _listed(parent: dict[str, Any], key: str) -> list[Any]:
    return found if isinstance(found := parent.get(key), list) else []


def _options(requests: Any) -> Iterator[dict[str, Any]]:
    """Yields whatever names a class. Before v1beta2, a request did so itself."""
    for request in requests if isinstance(requests, list) else ():
        if isinstance(request, dict):
            for each in (request, request.get("exactly"), *_listed(request, "firstAvailable")):
                if isinstance(each, dict) and each.get("deviceClassName"):
                    yield each


def _request(request: Any, classes: Mapping[str, str], notes: list[str]) -> Any:
    if not isinstance(request, dict):
        return request
    changed = dict(_option(request, classes, notes))
    if "exactly" in request:
        changed["exactly"] = _option(request["exactly"], classes, notes)
    if options := _listed(request, "firstAvailable"):
        changed["firstAvailable"] = [_option(each, classes, notes) for each in options]
    return changed


def _option(option: Any, classes: Mapping[str, str], notes: list[str]) -> Any:
    if not isinstance(option, dict) or (old := str(option.get("deviceClassName"))) not in classes:
        return option
    changed = _with_selectors(option, notes, is_mig=old == NVIDIA_CLASSES[1]) | {
        "deviceClassName": classes[old]
    }
    if classes[old] == MIG_CLASS != old:
        notes.append(f"it needs the DeviceClass {MIG_CLASS}: have an admin apply deviceclasses/mig.yaml")
    if amounts := mapping(option.get("capacity"), "requests"):
        asked = {name.removeprefix(f"{NVIDIA_DRIVER}/"): amount for name, amount in amounts.items()}
        if unknown := asked.keys() - {MEMORY, "compute"}:
            raise Unconvertible(f"gpuslice has no capacity {shown(min(unknown))}: ask for {MEMORY} instead")
        changed["capacity"] = option["capacity"] | {"requests": asked}
        if option.get("count") not in (None, 0, 1):
            notes.append("Kubernetes 1.34 cannot take a count of slices: there, write a request for each")
    return changed


def _with_selectors(parent: dict[str, Any], notes: list[str], *, is_mig: bool = False) -> dict[str, Any]:
    selectors = [
        each | {"cel": each["cel"] | {"expression": _expression(text, notes, is_mig)}}
        if isinstance(text := mapping(each, "cel").get("expression"), str)
        else each
        for each in _listed(parent, "selectors")
    ]
    return parent | {"selectors": selectors} if selectors else parent


def _expression(text: str, notes: list[str], is_mig: bool) -> str:
    names: set[str] = set()

    def rewritten(token: re.Match[str]) -> str:
        if name := token["name"]:
            names.add(name)
            return token["field"] + (name if name in _DEVICE_FIELDS else _attribute(name))
        if token["quote"] is None:
            return token[0]
        word = token["text"]
        if word == NVIDIA_DRIVER:
            word = DRIVER
        elif token["key"] or token["member"] is not None or word in _RENAMED:
            names.add(word)
            word = _attribute(word)
        return f"{token['key'] or ''}{token['quote']}{word}{token['end']}"

    result = _TOKEN.sub(rewritten, text if is_mig else _MEMORY_TEST.sub(_less_the_reserve, text))
    if MEMORY in names and result != text and not is_mig:
        notes.append(
            f"a card's {MEMORY} here leaves out the driver's reserve, so a selector's plain lower bounds are "
            f"cut by {_RESERVED_PERCENT}%: see which cards it takes with `gpuslice check`"
        )
    return result


def _less_the_reserve(test: re.Match[str]) -> str:
    """Moves the bound of a test of memory, so that a card of just that size falls on the same side of it."""
    relation = (test["relation"] or "").rstrip("0").strip() if test["method"] == "compareTo" else ""
    if relation in ("==", "!="):
        raise Unconvertible(
            f"a selector tests for exactly {test['amount']} of {MEMORY}, but here that leaves out the "
            "driver's reserve: test productName, or a range"
        )
    if test["method"] != "isLessThan" and relation not in (">=", "<"):
        return test[0]
    try:
        return f"{test['before']}{whole(test['amount']) * (100 - _RESERVED_PERCENT) // 100 // MIB}Mi"
    except BadInput:
        return test[0]  # The API server will say what is wrong with it.


def _attribute(name: str) -> str:
    if name not in _KNOWN:
        raise Unconvertible(
            f"it reads {NVIDIA_DRIVER}'s {shown(name)}, which gpuslice's devices lack: choose them by "
            "productName, architecture, profile or uuid"
        )
    return _RENAMED.get(name, name)


def _constraint(constraint: Any) -> Any:
    for key in ("matchAttribute", "distinctAttribute") if isinstance(constraint, dict) else ():
        domain, _, name = str(constraint.get(key)).partition("/")
        if domain == NVIDIA_DRIVER:
            # The MIG instances of one card share its index.
            constraint = constraint | {
                key: f"{DRIVER}/{'index' if name == 'parentUUID' else _attribute(name)}"
            }
    return constraint


def _without_sharing(parent: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Drops NVIDIA's configuration, which says how the users of one claim share its device."""
    configs = _listed(parent, "config")
    kept = [each for each in configs if mapping(each, "opaque").get("driver") != NVIDIA_DRIVER]
    for opaque in (mapping(each, "opaque") for each in configs):
        if opaque.get("driver") == NVIDIA_DRIVER:
            notes.append(_sharing_note(mapping(opaque, "parameters")))
    if len(kept) == len(configs):
        return parent
    return parent | {"config": kept} if kept else {key: it for key, it in parent.items() if key != "config"}


def _sharing_note(parameters: dict[str, Any]) -> str:
    if (kind := parameters.get("kind")) not in _SHARING_CONFIGS:
        raise Unconvertible(f"NVIDIA's configuration {shown(kind)} has no equivalent: remove it")
    if mapping(parameters, "sharing").get("strategy") == "MPS":
        return (
            f"its {kind} is dropped, so its users take turns on the device, without MPS's limits on each "
            f"process: to limit them, give each a claim that asks for {MEMORY}"
        )
    return f"its {kind} is dropped: the users of one claim always take turns on its device"
