"""Converts the pods, pod templates and claims in a document of any kind, and notes what it must leave."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpuslice.api.errors import BadInput
from gpuslice.cel.errors import shown
from gpuslice.commands.check.documents import MAX_DEPTH, too_deep
from gpuslice.commands.convert import dependents
from gpuslice.commands.convert.claims import CLAIM_KINDS, convert_claim, convert_class
from gpuslice.commands.convert.leftovers import leftovers
from gpuslice.commands.convert.paths import Path, edited, spell
from gpuslice.manifests.conversion import fractions, schedulers
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import amounts_of, mapping
from gpuslice.manifests.conversion.gpu_request import template
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_DRIVER, classes_for
from gpuslice.manifests.conversion.pods import Options, asks_for_gpus, containers_of, convert_pod

_BUILT_IN = ("v1", "apps/v1", "batch/v1")
_RAY_GROUPS = ("headGroupSpec", "workerGroupSpecs")
_MOST_LEFT = 20


@dataclass(slots=True)
class Finding:
    """The result of converting one object that asks for GPUs."""

    origin: str
    kind: str
    name: str
    namespace: str
    templates: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """The places that still ask in an old way, each with the reason."""

    def __str__(self) -> str:
        subject = f"{self.kind} {self.namespace}{'/' * bool(self.namespace)}{self.name}".strip()
        return f"{self.origin}: {subject}" if subject else self.origin

    def warn(self, notes: Iterable[str]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *notes]))


@dataclass(frozen=True, slots=True)
class Moved:
    """The classes and claims that move from NVIDIA's DRA driver, which matters to objects that name them."""

    classes: Mapping[str, str]
    claims: frozenset[str]

    @classmethod
    def among(cls, documents: Iterable[Any], options: Options) -> "Moved":
        objects = [each for data in documents for each in objects_among(data, {})]
        classes, claims = classes_for(options.device_class), set()
        for item in (each for each in objects if each.get("kind") == "DeviceClass"):
            with suppress(Unconvertible):
                if convert_class(item):
                    classes[_name(item)] = _name(item)
        for item in (each for each in objects if each.get("kind") in CLAIM_KINDS):
            with suppress(Unconvertible):
                if convert_claim(item, classes):
                    claims.add(_name(item))
        return cls(classes, frozenset(claims))


def convert_document(data: Any, origin: str, options: Options, moved: Moved) -> tuple[Any, list[Finding]]:
    """Returns the converted document and its findings, and leaves `data` as it was. Raises `BadInput`."""
    if not isinstance(data, dict | list):
        raise BadInput(f"{origin}: {shown(data)} is not a Kubernetes object: give manifests, in YAML or JSON")
    findings: list[Finding] = []

    def convert(item: Any, implied: dict[str, Any], depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(origin)
        if isinstance(item, list):
            return [convert(each, implied, depth + 1) for each in item]
        if not isinstance(item, dict):
            return item
        typed = implied | item
        if of_items := _implied(typed):
            return item | {"items": convert(item["items"], of_items, depth + 1)}
        namespace = str(mapping(item, "metadata").get("namespace") or "")
        finding = Finding(origin, str(typed.get("kind") or ""), _name(item), namespace)
        converted = _Conversion(typed, finding, options, moved).run(item)
        findings.extend([finding] if converted != item or finding.left or finding.warnings else [])
        return converted

    return convert(data, {}, 0), findings


def _implied(item: dict[str, Any]) -> dict[str, Any]:
    """Returns what the items of a list need not repeat, or nothing if this is no list."""
    kind = str(item.get("kind") or "")
    is_list = kind.endswith("List") and "items" in item
    return {"kind": kind.removesuffix("List"), "apiVersion": item.get("apiVersion")} if is_list else {}


def objects_among(data: Any, implied: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yields the objects in a document, whether or not they have a kind, as a chart's values do not."""
    if isinstance(data, list) and depth <= MAX_DEPTH:
        for each in data:
            yield from objects_among(each, implied, depth + 1)
    elif isinstance(data, dict) and depth <= MAX_DEPTH:
        of_items = _implied(implied | data)
        yield from objects_among(data["items"], of_items, depth + 1) if of_items else [implied | data]


def _name(item: dict[str, Any]) -> str:
    metadata = mapping(item, "metadata")
    return str(metadata.get("name") or metadata.get("generateName") or "")


@dataclass(slots=True)
class _Conversion:
    """Converts one object. `typed` is that object, with the kind and version that its list implies."""

    typed: dict[str, Any]
    finding: Finding
    options: Options
    moved: Moved
    _refused: list[Path] = field(default_factory=list)
    _has_moved: bool = False

    def run(self, item: dict[str, Any]) -> dict[str, Any]:
        finding = self.finding
        result = edited(item, self._convert, finding.origin)
        if self._has_moved:
            result = edited(result, self._follow, finding.origin)
            if (self.typed.get("apiVersion"), finding.kind) == ("batch/v1", "Job"):
                result, notes = dependents.with_kai_gang(result)
                finding.warn(notes)
            if str(self.typed.get("apiVersion")).startswith("batch.volcano.sh/"):
                finding.warn(
                    schedulers.scheduler_notes({"schedulerName": "volcano"} | mapping(result, "spec"))
                )
            finding.warn(schedulers.mark_notes(result.get("metadata"), self.options.device_class))
        if finding.templates and self.typed.get("apiVersion") not in _BUILT_IN:
            finding.warn(["its CRD must allow resourceClaims: try it with kubectl apply --dry-run=server"])
        finding.left += leftovers(self.typed | result, finding.kind, self._refused) if result else ()
        if (more := len(finding.left) - _MOST_LEFT) > 1:
            finding.left[_MOST_LEFT:] = [f"{more} more places ask for GPUs"]
        return dict(result)

    def _convert(self, value: dict[str, Any], path: Path) -> dict[str, Any]:
        if any(path[: len(each)] == each for each in self._refused[-1:]):
            return value
        # Claims may also stand inside another object, such as a template of manifests.
        typed = value if path else self.typed
        is_ray = any(key in _RAY_GROUPS for key in path[-2:]) and self._is_pod(value.get("template"), path)
        try:
            if typed.get("kind") in (*CLAIM_KINDS, "DeviceClass"):
                return self._convert_dra(value, typed)
            if is_ray:
                pod = self._convert(value["template"], (*path, "template"))
                if pod != value["template"]:
                    return dependents.with_ray_gpu_count(value["template"], value | {"template": pod})
            elif self._is_pod(value, path):
                return self._convert_pod(value)
        except Unconvertible as error:
            self._refused.append(path)
            self.finding.left.append(f"{_asked(value)} stays{f' in {spell(path)}' * bool(path)}: {error}")
        except BadInput as error:
            if is_ray:
                raise
            raise BadInput(f"{self.finding}: {f'{spell(path)}: ' * bool(path)}{error}") from None
        return value

    def _convert_dra(self, value: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
        is_class = typed["kind"] == "DeviceClass"
        converted = convert_class(typed) if is_class else convert_claim(typed, self.moved.classes)
        if converted is None:
            return value
        changes, notes = converted
        self.finding.warn(notes)
        return value | changes

    def _convert_pod(self, pod: dict[str, Any]) -> dict[str, Any]:
        finding = self.finding
        if asks_for_gpus(pod):
            dependents.check_convertible(self.typed, finding.kind, pod)
        # Volcano may hold the other pods of a custom resource until this one is scheduled too.
        is_custom = self.typed.get("apiVersion") not in _BUILT_IN
        keep_volcano = is_custom or schedulers.uses_volcano(self.typed.get("metadata"))
        converted = convert_pod(pod, finding.name or finding.kind, self.options, keep_volcano=keep_volcano)
        if converted is None:
            self._has_moved |= any(each in self.moved.claims for each in _claims_named(pod))
            return pod
        schedulers.check_admissible(self.typed.get("metadata"), converted.requests.values())
        where = {"namespace": finding.namespace} if finding.namespace else {}
        for name, request in converted.requests.items():
            finding.templates[name] = template({"name": name} | where, request, self.options.device_class)
        tolerating, notes = dependents.with_toleration(pod, converted.pod)
        finding.warn((*converted.notes, *notes))
        self._has_moved = True
        return tolerating

    def _follow(self, value: dict[str, Any], path: Path) -> dict[str, Any]:
        """Takes the object's other pods from the old scheduler too, where they would wait for their gang."""
        if path in self._refused:
            return value
        if self._is_pod(value, path):
            value, notes = schedulers.without_scheduler(value)
            self.finding.warn(
                (*notes, *schedulers.mark_notes(value.get("metadata"), self.options.device_class))
            )
        elif "containers" not in value and isinstance(value.get("schedulerName"), str):
            self.finding.warn(schedulers.scheduler_notes(value))
        return value

    def _is_pod(self, value: Any, path: Path) -> bool:
        """Returns whether this is a pod or a pod template. A patch may have only init containers."""
        # A custom resource's own `spec.containers` need not stand in a PodSpec, which alone has claims.
        if not self.finding.kind or not (path or self.finding.kind == "Pod"):
            return False
        spec = mapping(value, "spec")
        return any(isinstance(spec.get(key), list) for key in ("containers", "initContainers"))


def _claims_named(pod: dict[str, Any]) -> Iterator[str]:
    entries = mapping(pod, "spec").get("resourceClaims")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict):
            yield str(entry.get("resourceClaimTemplateName") or entry.get("resourceClaimName"))


def _asked(value: dict[str, Any]) -> str:
    """Returns the name by which a pod, a claim or a class asks for GPUs."""
    names = fractions.asked_in(mapping(value.get("metadata"), "annotations"))
    with suppress(BadInput):
        names[:0] = (
            name for each in containers_of(value) for name, count in amounts_of(each).items() if count
        )
    is_pod = bool(mapping(value, "spec").keys() & {"containers", "initContainers"})
    return names[0][:120] if names else "its GPU request" if is_pod else NVIDIA_DRIVER
