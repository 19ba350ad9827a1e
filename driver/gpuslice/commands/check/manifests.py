"""Finds the DRA objects, and the pods with slice annotations, among a user's documents."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpuslice.api.core import Namespace, Node
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuslice.cel.errors import closest, shown
from gpuslice.commands.check.documents import MAX_DEPTH, Document, Octal, too_deep
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.slices import AskedSlice, read_slice
from gpuslice.manifests.workloads import misplaced_slice, pod_templates

_GROUP = "resource.k8s.io"
_VERSIONS = (f"{_GROUP}/v1", f"{_GROUP}/v1beta2")  # The two have one shape.
_DRA_KINDS = {
    kind.__name__: kind for kind in (DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice)
}
_CORE_KINDS: dict[str, type[Object]] = {"Node": Node, "Namespace": Namespace}
_TYPE_ERROR = re.compile(r"Expected `(?P<wanted>.*)`, got `(?P<given>\w+)` - at `\$\.(?P<path>.*)`")
_TYPE_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a fraction",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "empty",
}


@dataclass(frozen=True, slots=True)
class Manifest:
    kind: str
    name: str
    namespace: str
    """The namespace, or "" if the file gives none."""
    origin: str
    plain: dict[str, Any]
    typed: Object | None
    problem: str = ""
    """Why `typed` is None."""
    warnings: tuple[str, ...] = ()
    is_workload: bool = False
    """Whether it stands for a pod or a pod template that asks for a slice, which is then `asked`."""
    asked: AskedSlice | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}{'/' * bool(self.namespace)}{self.name}"


def read_manifests(documents: Iterable[Document]) -> list[Manifest]:
    """Returns the manifests of the kinds that matter.

    Raises `BadInput` for a document that is not a Kubernetes object, since it may be a mistyped claim.
    """
    manifests = []
    for document in documents:
        for item in objects_in(document.data, document.origin):
            if kind := _struct(item, document.origin):
                manifests.append(_manifest(item, kind, document.origin))
            else:
                manifests += _slices(item, document.origin)
    return manifests


def _slices(workload: dict[str, Any], origin: str) -> Iterator[Manifest]:
    """Yields a manifest for each of a workload's pod templates that asks for a slice, or seems to."""
    meta = mapping(workload, "metadata")
    name, namespace = (
        str(meta.get("name") or meta.get("generateName") or ""),
        str(meta.get("namespace") or ""),
    )
    blank = Manifest(workload["kind"], name, namespace, origin, {}, None, is_workload=True)
    if misplaced := misplaced_slice(workload):
        yield replace(blank, problem=misplaced)
    templates = pod_templates(workload)
    for path, pod in templates:
        one = replace(blank, origin=f"{origin}, {path}") if templates[1:] else blank
        try:
            if asked := read_slice(pod):
                yield replace(one, asked=asked, warnings=asked.warnings)
        except BadInput as error:
            yield replace(one, problem=str(error))


def objects_in(
    data: Any, origin: str, implied: dict[str, Any] | None = None, depth: int = 0
) -> Iterator[dict[str, Any]]:
    """Yields the objects in a document, and opens lists.

    The items of a `ResourceSliceList` from the API do not repeat their kind.
    """
    if depth > MAX_DEPTH:
        raise too_deep(origin)
    if isinstance(data, dict):
        data = (implied or {}) | data
        kind = data.get("kind")
        if not isinstance(kind, str) or not kind:
            raise BadInput(f"{origin}: an object has no kind: give it an apiVersion and a kind")
        if not (kind.endswith("List") and "items" in data):
            yield data
            return
        implied = {"kind": kind.removesuffix("List"), "apiVersion": data.get("apiVersion")}
        data = data["items"] or []
    if not isinstance(data, list):
        raise BadInput(f"{origin}: {shown(data)} is not a Kubernetes object: give manifests, in YAML or JSON")
    for item in data:
        yield from objects_in(item, origin, implied, depth + 1)


def _struct(item: dict[str, Any], origin: str) -> type[Object] | None:
    kind, version = item["kind"], str(item.get("apiVersion"))
    if kind in _DRA_KINDS:
        return _DRA_KINDS[kind]
    if version in _VERSIONS and not kind.startswith("DeviceTaintRule"):
        near = closest(kind, _DRA_KINDS)
        if near or not (kind.isascii() and kind.isalnum()):  # Any other may be a later Kubernetes'.
            fix = f"did you mean {near}?" if near else f"write one of {', '.join(_DRA_KINDS)}"
            raise BadInput(f"{origin}: {_GROUP} has no kind {shown(kind)}: {fix}")
    return _CORE_KINDS.get(kind) if version == "v1" else None


def _manifest(item: dict[str, Any], kind: type[Object], origin: str) -> Manifest:
    warnings: list[str] = []
    plain = _tidy(item, (), origin, warnings)
    meta = plain.get("metadata") if isinstance(plain.get("metadata"), dict) else {}
    name = str(meta.get("name") or meta.get("generateName") or "")
    namespace = str(meta.get("namespace", "")) if kind in (ResourceClaim, ResourceClaimTemplate) else ""
    typed, problem = None, ""
    if item["kind"] in _DRA_KINDS and plain.get("apiVersion") not in _VERSIONS:
        problem = f"its apiVersion is {shown(plain.get('apiVersion'))}: write it for {_VERSIONS[0]}"
    else:
        try:
            typed = convert(plain, kind)
        except msgspec.ValidationError as error:
            problem = _wrong_type(str(error))
    return Manifest(item["kind"], name, namespace, origin, plain, typed, problem, tuple(warnings))


def _tidy(data: Any, path: tuple[str, ...], origin: str, warnings: list[str]) -> Any:
    """Returns the data without its null fields, which Kubernetes takes as absent."""
    if len(path) > MAX_DEPTH:
        raise too_deep(origin)
    if isinstance(data, dict):
        return {
            key: _tidy(value, (*path, key), origin, warnings)
            for key, value in data.items()
            if value is not None
        }
    if isinstance(data, list):
        return [_tidy(item, (*path, ""), origin, warnings) for item in data]
    if isinstance(data, Octal):
        if abs(data) > 7:
            warnings.append(
                f"{path[-1]}: 0{data:o} is octal to YAML, so it means {data:d}: drop the leading 0"
            )
        return int(data)
    return data


def _wrong_type(message: str) -> str:
    error = _TYPE_ERROR.fullmatch(message)
    if error is None:
        return message.replace("Object missing required field", "it lacks").replace(" - at `$.", " in `")
    wanted = [each for each in error["wanted"].split(" | ") if each != "null"]
    words = " or ".join(_TYPE_WORDS.get(each, each) for each in wanted)
    cause = f"{error['path']} is {_TYPE_WORDS.get(error['given'], error['given'])}"
    if "str" in wanted and error["given"] in ("bool", "int", "float"):
        return f"{cause} to YAML, where text is needed: put it in quotes"
    quoted = error["given"] == "str" and wanted[0] in ("int", "bool")
    return f"{cause}: write {words}{', without quotes' if quoted else ''}"
