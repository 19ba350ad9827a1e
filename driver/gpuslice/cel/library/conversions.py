"""`int()`, `string()` and their kin, which follow Go's rules for reading and writing numbers."""

import math
import re
from contextlib import suppress
from decimal import Decimal

from gpuslice.cel.errors import Failure, shown
from gpuslice.cel.library.overloads import declare, for_each, function
from gpuslice.cel.values import INT_MAX, INT_MIN, TypeValue, Uint, Value, kind_of, to_int, to_uint

# The names that stand for types in an expression, and the static type that each stands for.
TYPE_NAMES = {
    **{name: name for name in ("bool", "int", "uint", "double", "string", "bytes", "null_type", "type")},
    "list": "list(dyn)",
    "map": "map(dyn, dyn)",
    "optional_type": "optional_type(dyn)",
    "google.protobuf.Duration": "duration",
    "google.protobuf.Timestamp": "timestamp",
    "net.IP": "ip",
    "net.CIDR": "cidr",
}
# Kubernetes runs these at once on a literal, so that a bad one is refused with the expression.
CONVERSIONS = frozenset({"bool", "int", "uint", "double", "string", "bytes", "duration", "timestamp", "dyn"})

_DOUBLE = re.compile(
    r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|(inf(?:inity)?))|(nan)", re.I
)
_HEX_DOUBLE = re.compile(r"[+-]?0x[0-9a-f.]+p[+-]?[0-9]+", re.I)
_BOOLS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


def type_named(name: str) -> TypeValue:
    return TypeValue(TYPE_NAMES[name].partition("(")[0])


def _digits(text: str, signs: str) -> int:
    form = re.fullmatch(f"({signs})0*([0-9]{{1,20}})", text)
    if form is None:
        raise Failure(f"{shown(text)} is not a whole number of 64 bits")
    return int(form[1] + form[2])


@function("int", "double -> int")
def _truncate(number: float) -> int:
    if not float(INT_MIN) < number < float(INT_MAX):
        raise Failure(f"integer overflow: {number} does not fit in an int")
    return int(number)


@function("uint", "double -> uint")
def _truncate_unsigned(number: float) -> Uint:
    if not 0 <= number < 2.0**64:
        raise Failure(f"unsigned integer overflow: {number} does not fit in a uint")
    return Uint(number)


@function("double", "string -> double")
def _read_double(text: str) -> float:
    form = _DOUBLE.fullmatch(text) if text.isascii() else None
    if form and (form[1] or form[2] or math.isfinite(float(text))):
        return float(text)
    if _HEX_DOUBLE.fullmatch(text):
        with suppress(ValueError, OverflowError):
            return float.fromhex(text)
    raise Failure(f"{shown(text)} is not a number that a double can hold")


@function("string", "double -> string")
def write_double(number: float) -> str:
    """The shortest digits that read back the same, with an exponent from a million up."""
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    exact = Decimal(repr(number)).normalize()
    if -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    return f"{exact.scaleb(-exact.adjusted()):f}e{exact.adjusted():+03d}"


@function("string", "bytes -> string")
def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Failure("those bytes are not UTF-8, so they make no string") from None


@function("bool", "string -> bool")
def _read_bool(text: str) -> bool:
    if text not in _BOOLS:
        raise Failure(f'{shown(text)} is not a bool: it must be "true" or "false"')
    return _BOOLS[text]


def _itself(value: Value) -> Value:
    return value


for _name in ("bool", "string", "bytes", "duration", "timestamp"):
    declare(_name, f"{_name} -> {_name}", _itself, cost=None)
declare("int", "int -> int; uint -> int", to_int)
declare("int", "string -> int", lambda text: to_int(_digits(text, "[+-]?")))
declare("uint", "uint -> uint; int -> uint", to_uint)
declare("uint", "string -> uint", lambda text: to_uint(_digits(text, "")))
declare("double", for_each("double int uint", "# -> double"), float)
declare("string", "int -> string; uint -> string", lambda number: str(int(number)))
declare("string", "bool -> string", lambda truth: "true" if truth else "false")
declare("bytes", "string -> bytes", lambda text: text.encode(errors="replace"))
declare("dyn", "A -> dyn", _itself, cost=None)
declare("type", "A -> type(A)", lambda value: TypeValue(kind_of(value)), cost=None)
