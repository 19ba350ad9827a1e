"""CEL's values, and its rules for comparing them.

bool, int, double, string, bytes and null are Python's own. A list is a tuple and a map is a dict. Python
takes True for 1 and CEL does not, so types are told apart by `type()`, and bool keys are stored as `BoolKey`.
"""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Any, ClassVar, Self

import msgspec

from gpuslice.cel.errors import Failure

Value = Any

INT_MIN, INT_MAX, UINT_MAX = -(1 << 63), (1 << 63) - 1, (1 << 64) - 1


class Uint(int):
    __slots__ = ()


class BoolKey(Enum):
    FALSE = False
    TRUE = True


class Domains(dict[str, dict[str, Value]]):
    """`device.attributes` or `device.capacity`, in which an unknown domain reads as an empty map."""

    def __missing__(self, domain: str) -> dict[str, Value]:
        return {}


class Opaque(msgspec.Struct, frozen=True):
    """A value of one of the libraries' types."""

    kind: ClassVar[str]
    # Kubernetes' own types make `==` fail when the other side is of another type.
    strict: ClassVar[bool] = True

    def equals(self, other: Self) -> bool:
        return self == other


class Optional(Opaque, frozen=True):
    kind, strict = "optional_type", False
    contents: tuple[Value, ...] = ()

    def equals(self, other: Self) -> bool:
        return equal(self.contents, other.contents)


class TypeValue(Opaque, frozen=True):
    kind, strict = "type", False
    name: str


class Duration(Opaque, frozen=True, order=True):
    kind, strict = "duration", False
    nanos: int


class Timestamp(Opaque, frozen=True, order=True):
    kind, strict = "timestamp", False
    nanos: int


NONE = Optional()

_KINDS: dict[type, str] = {
    bool: "bool",
    int: "int",
    Uint: "uint",
    float: "double",
    str: "string",
    bytes: "bytes",
    type(None): "null_type",
    tuple: "list",
    dict: "map",
    Domains: "map",
}
_NUMBERS = frozenset({int, Uint, float})
_ORDERED = frozenset({bool, str, bytes, Duration, Timestamp})


def kind_of(value: Value) -> str:
    return _KINDS.get(type(value)) or str(value.kind)


def to_int(number: int) -> int:
    if not INT_MIN <= number <= INT_MAX:
        raise Failure("integer overflow: an int has 64 bits")
    return int(number)


def to_uint(number: int) -> Uint:
    if not 0 <= number <= UINT_MAX:
        raise Failure("unsigned integer overflow: a uint has 64 bits and no sign")
    return Uint(number)


def to_key(value: Value) -> Value:
    if type(value) is bool:
        return BoolKey(value)
    if type(value) is not str and type(value) not in _NUMBERS:
        raise Failure(f"a {kind_of(value)} cannot be a map's key")
    return value


def entries(collection: Value) -> Iterator[tuple[Value, Value]]:
    """A list's indices and items, or a map's keys and values."""
    if type(collection) is tuple:
        return enumerate(collection)
    if not isinstance(collection, dict):
        raise Failure(f"a {kind_of(collection)} cannot be iterated over: only a list or a map can")
    return ((key.value if type(key) is BoolKey else key, value) for key, value in collection.items())


def equal(left: Value, right: Value) -> bool:
    """Numbers are compared by value; otherwise, values of different types are unequal."""
    kind, other = type(left), type(right)
    if kind is str or kind is bool:
        return kind is other and left == right
    if kind in _NUMBERS:
        return other in _NUMBERS and (
            float(left) == float(right) if float in (kind, other) else left == right
        )
    if isinstance(left, dict):
        return (
            isinstance(right, dict)
            and left.keys() == right.keys()
            and all(equal(value, right[key]) for key, value in left.items())
        )
    if kind is not other:
        return False
    if kind is tuple:
        return len(left) == len(right) and all(map(equal, left, right))
    return left.equals(right) if isinstance(left, Opaque) else bool(left == right)


def compare(left: Value, right: Value) -> int:
    """-1, 0 or 1."""
    kind, other = type(left), type(right)
    if kind in _NUMBERS and other in _NUMBERS:
        if float in (kind, other):
            left, right = float(left), float(right)
            if math.isnan(left) or math.isnan(right):
                raise Failure("NaN cannot be ordered")
    elif kind is not other or kind not in _ORDERED:
        raise Failure(f"a {kind_of(left)} and a {kind_of(right)} cannot be ordered")
    return int(left > right) - int(left < right)
