"""`"%s has %d".format([a, b])`, in the early form that Kubernetes keeps to."""

import math
import re

from gpuslice.cel.budget import weight
from gpuslice.cel.errors import Failure
from gpuslice.cel.library.conversions import decode, write_double
from gpuslice.cel.library.overloads import function
from gpuslice.cel.library.strings import quote
from gpuslice.cel.library.times import write_duration, write_timestamp
from gpuslice.cel.values import Value, entries, kind_of

_CLAUSE = re.compile(r"%%|%(?:\.([0-9]{1,4}))?(.?)", re.DOTALL)
_INTEGERS = ("int", "uint")
_PLAIN = ("null_type", "bool", "double", "string", "bytes", "duration", "timestamp", "type", *_INTEGERS)
_TAKES = {
    "s": (*_PLAIN, "list", "map"),
    "d": _INTEGERS,
    "f": ("double", "string"),
    "e": ("double", "string"),
    "b": (*_INTEGERS, "bool"),
    "o": _INTEGERS,
    "x": (*_INTEGERS, "string", "bytes"),
    "X": (*_INTEGERS, "string", "bytes"),
}
_SUPERSCRIPT = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")


def check_clauses(template: str, kinds: list[str | None], *, exact: bool) -> None:
    """Fails unless the clauses suit arguments of these kinds, where None is a kind not yet known."""
    verbs = [clause[2] for clause in _CLAUSE.finditer(template) if clause[0] != "%%"]
    if len(verbs) > len(kinds) or (exact and len(verbs) < len(kinds)):
        raise Failure(f"format has {len(verbs)} clauses for {len(kinds)} arguments: give one for each")
    for verb, kind in zip(verbs, kinds, strict=False):
        if verb not in _TAKES:
            raise Failure(f"format has no clause %{verb}: use one of %{', %'.join(_TAKES)}")
        if kind is not None and kind not in _TAKES[verb]:
            raise Failure(f"format's %{verb} does not take a {kind}: convert it, or choose another clause")


def _cost(template: str, arguments: tuple[Value, ...]) -> int:
    # A double may take 400 characters, and as many more as its clause asks for.
    return len(template) + 40 * weight(arguments) + 1000 * template.count("%.")


@function(".format", "string, list(dyn) -> string", cost=_cost)
def _format(template: str, arguments: tuple[Value, ...]) -> str:
    check_clauses(template, list(map(kind_of, arguments)), exact=False)
    rest = iter(arguments)
    return _CLAUSE.sub(
        lambda clause: "%" if clause[0] == "%%" else _clause(clause[2], int(clause[1] or 6), next(rest)),
        template,
    )


def _clause(verb: str, precision: int, value: Value) -> str:
    if verb == "s":
        return _text(value)
    if verb in "fe":
        return _decimal(verb, precision, value)
    if isinstance(value, int):
        return format(int(value), verb)
    digits: str = (value if isinstance(value, bytes) else value.encode(errors="replace")).hex()
    return digits.upper() if verb == "X" else digits


def _decimal(verb: str, precision: int, value: float | str) -> str:
    if isinstance(value, str) and value not in ("NaN", "Infinity", "-Infinity"):
        raise Failure(f"format's %{verb} does not take a string: convert it with double()")
    number = float(value)
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "∞" if number > 0 else "-∞"
    if verb == "f":
        return f"{number:,.{precision}f}"
    mantissa, _, exponent = f"{number:e}".partition("e")
    # Kubernetes takes this clause's precision as a width.
    return f"{mantissa}\u00d710{exponent.lstrip('+').translate(_SUPERSCRIPT)}".rjust(precision)


def _text(value: Value) -> str:
    match kind_of(value):
        case "list":
            return f"[{', '.join(map(_item, value))}]"
        case "map":
            pairs = sorted((_item(key), _item(item)) for key, item in entries(value))
            return f"{{{', '.join(f'{key}:{item}' for key, item in pairs)}}}"
        case "null_type":
            return "null"
        case "bool":
            return "true" if value else "false"
        case "int" | "uint" | "string":
            return f"{value}"
        case "double":
            return write_double(value)
        case "bytes":
            return decode(value)
        case "duration":
            return write_duration(value)
        case "timestamp":
            return write_timestamp(value)
        case "type":
            return str(value.name)
    raise Failure(f"format's %s does not take a {kind_of(value)}")


def _item(value: Value) -> str:
    """Inside a list or a map, values are written as literals."""
    match kind_of(value):
        case "string":
            return quote(value)
        case "bytes":
            return f"b{quote(decode(value))}"
        case "double":
            return f"{value:f}" if math.isfinite(value) else quote(write_double(value))
        case ("duration" | "timestamp") as kind:
            return f"{kind}({quote(_text(value))})"
    return _text(value)
