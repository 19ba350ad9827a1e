"""Finds what is valid in a class or a claim, but unlikely to be meant. It is cheap enough for a webhook."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction

from gpuslice.api.errors import BadInput
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY, NUMA_NODE, PCI_BUS_ID, PCIE_ROOT
from gpuslice.api.quantity import GIB, MIB, Quantity, parse_quantity
from gpuslice.api.resource import ClassSpec, Config, DeviceClaim, ExactRequest, Selector
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.cel.device import OWN_DOMAIN, DeviceView, Path, likely_meant, spell
from gpuslice.cel.errors import Failure, closest, shown
from gpuslice.cel.selector import SelectorError, compile_selector
from gpuslice.cel.values import Value, kind_of

_OUR_ATTRIBUTES = {
    "string": ("type", "uuid", "productName", "architecture", "profile"),
    "int": ("index", "numaNode", "nvlinkGroup"),
    "semver": ("computeCapability", "driverVersion", "cudaVersion"),
}
_STANDARD = {PCIE_ROOT: "string", PCI_BUS_ID: "string", NUMA_NODE: "int"}
_MOST_VALUES = 100


class KnownAttributes:
    """The attributes and capacities that exist: this driver's own, and those of the devices given."""

    def __init__(self, devices: Iterable[DeviceView] = ()) -> None:
        self.kinds: dict[Path, set[str]] = {
            ("attributes", DRIVER, name): {kind} for kind, names in _OUR_ATTRIBUTES.items() for name in names
        }
        self.kinds |= {("attributes", *name.split("/")): {kind} for name, kind in _STANDARD.items()}
        self.kinds |= {("capacity", DRIVER, name): {"quantity"} for name in (MEMORY, COMPUTE)}
        self.capacities = {MEMORY, COMPUTE}
        self.texts: dict[Path, set[str]] = {("driver",): {DRIVER}}
        for device in devices:
            self.capacities.update(device.device.capacity)
            self.texts["driver",].add(device.driver)
            for path in device.paths():
                with suppress(Failure):
                    self._learn(path, device.read(path))

    def _learn(self, path: Path, value: Value) -> None:
        self.kinds.setdefault(path, set()).add(kind_of(value))
        if isinstance(value, str) and len(texts := self.texts.setdefault(path, set())) < _MOST_VALUES:
            texts.add(value)


def class_mistakes(spec: ClassSpec, known: KnownAttributes) -> list[str]:
    return [*_selector_mistakes(spec.selectors, known), *_config_mistakes(spec.config)]


def claim_mistakes(claim: DeviceClaim, known: KnownAttributes) -> list[str]:
    """Returns the likely mistakes in a claim. It never raises: what is invalid is refused elsewhere."""
    mistakes = [] if claim.requests else ["it has no requests, so it gets no device: check the indentation"]
    for name, request in (option for each in claim.requests for option in each.alternatives):
        found = (*_capacity_mistakes(request, known), *_selector_mistakes(request.selectors, known))
        mistakes += (f"request {name}: {mistake}" for mistake in found)
    for constraint in claim.constraints:
        attribute = constraint.match_attribute or constraint.distinct_attribute
        path = ("attributes", *attribute.split("/", 1))
        if len(path) == 3 and path not in known.kinds:
            near = likely_meant(path, [each for each in known.kinds if each[0] == "attributes"])
            fix = f"did you mean {near[1]}/{near[2]}?" if near else "name one that the devices have"
            mistakes.append(f"no device has {shown(attribute)}, so none meets the constraint on it: {fix}")
    return list(dict.fromkeys((*mistakes, *_config_mistakes(claim.config))))


def _capacity_mistakes(request: ExactRequest, known: KnownAttributes) -> Iterator[str]:
    asked = request.capacity.requests
    for name, written in asked.items():
        if name not in known.capacities:
            near = closest(name.rpartition("/")[2], known.capacities) or (
                MEMORY if "mem" in name.lower() else None
            )
            fix = f"did you mean {near}?" if near else f"a GPU has {MEMORY} and {COMPUTE}"
            yield f"no device has a capacity named {shown(name)}: {fix}"
        with suppress(BadInput):
            mistake = {MEMORY: memory_mistake, COMPUTE: _compute_mistake}.get(name)
            if mistake and (found := mistake(written, parse_quantity(written))):
                yield found
    if COMPUTE in asked and MEMORY not in asked:
        yield (
            f"it asks for {COMPUTE} but not {MEMORY}, so it takes all the memory, and so the whole GPU: "
            f"add {MEMORY}, such as 10Gi"
        )


def quantity_hint(amount: str) -> str | None:
    """Returns a message with the right spelling, for a quantity such as `10GB` or `50%`."""
    form = re.fullmatch(r"([0-9.]{1,20}) ?(%|[kmgt](?:ib?|b|))", amount, re.IGNORECASE)
    unit = "" if not form or form[2] == "%" else f"{form[2][0].upper()}i"
    return form and f"{amount!r} is not a quantity: write {form[1]}{unit}"


def memory_mistake(written: Quantity, amount: Fraction) -> str | None:
    text = str(written)
    if text.endswith("m"):
        return f"{MEMORY}: {text} is in thousandths of a byte: did you mean {text[:-1]}Mi?"
    if text.endswith("k") and amount.denominator == 1:  # The API server spells 16000 so.
        text = str(amount)
    if not 0 < amount < MIB or not text[-1].isdigit():
        return None
    meant = f"{text}Gi" if amount < 256 else f"{text}Mi"
    if amount >= 256 and amount * MIB % GIB == 0:
        meant += f" ({amount * MIB // GIB}Gi)"
    return f"{MEMORY}: {text} has no unit, so it is in bytes: did you mean {meant}?"


def _compute_mistake(written: Quantity, amount: Fraction) -> str | None:
    cause = f"{COMPUTE} is a whole percentage of a GPU, so {written}"
    if 0 < amount < 1:
        return f"{cause} is rounded up to 1%: did you mean {math.ceil(amount * ALL_COMPUTE)}?"
    if amount > ALL_COMPUTE:
        return f"{cause} is more than a GPU has: write up to {ALL_COMPUTE}, and a request for each GPU"
    return f"{cause} is rounded up to {math.ceil(amount)}" if amount > 0 and amount.denominator > 1 else None


def _selector_mistakes(selectors: Sequence[Selector], known: KnownAttributes) -> Iterator[str]:
    for expression in (each.cel.expression for each in selectors if each.cel):
        try:
            selector = compile_selector(expression)
        except SelectorError:
            continue
        for path in map(_as_ours, selector.reads):
            if len(path) == 3 and path not in known.kinds and (near := likely_meant(path, list(known.kinds))):
                yield f"no device has {spell(path)}: did you mean {spell(near)}?"
        for path, literal in selector.compares:
            if mistake := _comparison_mistake(_as_ours(path), literal, known):
                yield mistake


def _as_ours(path: Path) -> Path:
    return tuple(DRIVER if part == OWN_DOMAIN else part for part in path)


def _comparison_mistake(path: Path, literal: Value, known: KnownAttributes) -> str | None:
    kinds, texts = known.kinds.get(path, set()), known.texts.get(path, set())
    given = "int" if kind_of(literal) in ("uint", "double") else kind_of(literal)
    if kinds and given not in kinds:
        fix = {"semver": 'use compareTo(semver("8.0.0"))', "string": "put the value in quotes"}
        return (
            f"{spell(path)} has the type {min(kinds)}, so it never equals {shown(literal)}: "
            f"{fix.get(min(kinds), 'drop the quotes')}"
        )
    if given == "string" and literal not in texts and len(texts) < _MOST_VALUES:
        # A merely similar value is likely to be another real one, such as A100 for H100.
        for text in sorted(texts):
            if literal.lower() == text.lower() or (len(literal) > 1 and literal in text.split()):
                return f"no device has {shown(literal)} as its {path[-1]}: did you mean {shown(text)}?"
    return None


def _config_mistakes(configs: Iterable[Config]) -> Iterator[str]:
    for opaque in (each.opaque for each in configs if each.opaque and each.opaque.driver != DRIVER):
        if isinstance(opaque.parameters, dict) and opaque.parameters.get("kind") == "SliceConfig":
            yield f"a SliceConfig for the driver {shown(opaque.driver)} is ignored: write driver: {DRIVER}"
