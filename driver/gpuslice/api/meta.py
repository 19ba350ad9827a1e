"""Defines what all Kubernetes objects have in common.

The structs hold only the fields we read, which is what keeps watches cheap. So never write one back
whole: send a patch. Their maps are plain dicts, for speed; treat them as frozen too.
"""

import re

import msgspec
from msgspec import field

from gpuslice.api.names import RELEASED

_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Struct(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel", gc=False):
    """Is the base of all parts of objects. Subclasses repeat `frozen` and `kw_only`, for type checkers."""


class OwnerReference(Struct, frozen=True, kw_only=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Struct, frozen=True, kw_only=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def owner(self) -> OwnerReference | None:
        """Returns the owner that controls the object, or the Job that did until gpuslice released the pod."""
        owner = next((each for each in self.owner_references if each.controller), None)
        if owner and owner.kind == "Namespace" and RELEASED in self.annotations:
            jobs = (each for each in self.owner_references if each.kind == "Job")
            return next((msgspec.structs.replace(each, controller=True) for each in jobs), owner)
        return owner


class Object(Struct, frozen=True, kw_only=True):
    metadata: Metadata = Metadata()

    @property
    def key(self) -> str:
        """Returns `namespace/name`, or the name alone for an object that has no namespace."""
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name


class Condition(Struct, frozen=True, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None
    observed_generation: int = 0


class Requirement(Struct, frozen=True, kw_only=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(Struct, frozen=True, kw_only=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()


class NodeSelectorTerm(Struct, frozen=True, kw_only=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Struct, frozen=True, kw_only=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class Taint(Struct, frozen=True, kw_only=True):
    """Describes a taint on a node or on a device."""

    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


class Toleration(Struct, frozen=True, kw_only=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):
            if not (_is_int64(taint.value) and _is_int64(self.value)):
                return False
            value, bound = int(taint.value), int(self.value)
            return value > bound if self.operator == "Gt" else value < bound
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


def _is_int64(text: str) -> bool:
    """Reads a number more strictly than a label selector does: no plus sign, and no leading zero."""
    return bool(_DECIMAL.fullmatch(text)) and -(1 << 63) <= int(text) < 1 << 63


def pod_option(pod: Object, key: str) -> str:
    """Returns the pod's label with this key, or else its annotation, or else ""."""
    return pod.metadata.labels.get(key) or pod.metadata.annotations.get(key, "")
