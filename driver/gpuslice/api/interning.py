"""Makes decoded objects share their equal parts, which is most of what a large cluster's objects hold.

The pods of a Job repeat their containers and tolerations, their claims repeat one spec, and every GPU of a
model repeats its capacities. Sharing is safe because objects are never changed, their dicts included.
"""

from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import force_setattr

from gpuslice.api import core, resource
from gpuslice.api.meta import Condition, Metadata, Object, Struct

T = TypeVar("T")

# Tenants choose what objects hold, so the table is bounded. A part's size is the length of its JSON.
_MAX_TABLE_BYTES = 8 << 20
_MAX_PART_BYTES = 4096
_BYTES_PER_ENTRY = 200


class _Fields(NamedTuple):
    """The names of the fields of one struct that are worth interning."""

    whole: tuple[str, ...] = ()
    """Fields whose whole value many objects repeat."""
    nested: tuple[str, ...] = ()
    """Fields that hold a struct, or a tuple of structs, of which only parts are repeated."""
    maps: tuple[str, ...] = ()
    """Dicts of which only some values are repeated."""


# Only the kinds of which a cluster has thousands are listed.
_FIELDS: dict[type[Struct], _Fields] = {
    Metadata: _Fields(("namespace", "labels", "annotations", "finalizers", "owner_references")),
    Condition: _Fields(("type", "status", "last_transition_time")),
    core.Node: _Fields(("spec", "status")),
    core.Pod: _Fields(nested=("metadata", "spec", "status")),
    core.PodSpec: _Fields(
        (
            *("node_name", "scheduler_name", "preemption_policy", "priority_class_name"),
            *("containers", "init_containers"),
            *("overhead", "node_selector", "affinity", "tolerations", "resource_claims"),
        )
    ),
    core.PodStatus: _Fields(("phase", "container_statuses", "init_container_statuses"), ("conditions",)),
    resource.ResourceClaim: _Fields(("spec",), ("metadata", "status")),
    resource.ClaimStatus: _Fields(nested=("allocation",)),
    resource.Allocation: _Fields(("node_selector",), ("devices",)),
    resource.AllocatedDevices: _Fields(("config",), ("results",)),
    resource.Result: _Fields(("request", "driver", "pool", "device", "consumed_capacity")),
    resource.ResourceSlice: _Fields(nested=("spec",)),
    resource.SliceSpec: _Fields(("shared_counters",), ("devices",)),
    resource.Device: _Fields(("name", "capacity", "consumes_counters"), maps=("attributes",)),
}


class _Table:
    """Remembers recent parts by their JSON. When full it starts again, which costs one more copy of each."""

    most_bytes = _MAX_TABLE_BYTES

    def __init__(self) -> None:
        self._parts: dict[object, Any] = {}
        self._size = 0
        self._encode = msgspec.json.Encoder().encode

    def intern(self, field: object, part: T) -> T:
        """Returns an equal part that was seen in the same field before, or else `part` itself."""
        key: object
        if isinstance(part, str):
            key, size = part, len(part)
        else:
            try:
                text = self._encode(part)
            except RecursionError:  # Opaque parameters may be as deep as the decoder allows.
                return part
            key, size = (field, text), len(text)
        known: T | None = self._parts.get(key)
        if known is not None:
            return known
        if size <= _MAX_PART_BYTES:
            if self._size > self.most_bytes:
                self._parts.clear()
                self._size = 0
            self._parts[key] = part
            self._size += size + _BYTES_PER_ENTRY
        return part


_intern = _Table().intern


def limit_table(most_bytes: int) -> None:
    """Shrinks the table for a process with few objects, where it would fill with parts of those that went."""
    _Table.most_bytes = most_bytes


def intern_parts(item: Object) -> None:
    """Replaces the parts of a freshly decoded object with equal ones that other objects already hold."""
    if type(item) in _FIELDS:
        _intern_fields(item)


def _intern_fields(item: Struct) -> None:
    kind = type(item)
    whole, nested, maps = _FIELDS[kind]
    for name in whole:
        part = getattr(item, name)
        if part or type(part) is dict:  # Unlike an empty string or tuple, each empty dict takes memory.
            force_setattr(item, name, _intern((kind, name), part))
    for name in nested:
        part = getattr(item, name)
        for each in part if type(part) is tuple else () if part is None else (part,):
            _intern_fields(each)
    for name in maps:
        table = getattr(item, name)
        for key, value in table.items():
            table[key] = _intern((kind, name), value)
