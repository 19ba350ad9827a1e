"""Strings. Positions count code points."""

import re
import string

from gpuslice.cel.budget import weight
from gpuslice.cel.errors import Failure
from gpuslice.cel.library.overloads import declare, function, linear
from gpuslice.cel.values import Value, kind_of

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
_QUOTED = str.maketrans(
    {raw: f"\\{code}" for raw, code in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)}
)
# Python also counts the four ASCII separators as space, and Unicode does not.
_SPACE = "".join(re.findall(r"[^\S\x1c-\x1f]", "".join(map(chr, range(0x3001)))))


def _within(text: str, position: int) -> int:
    if not 0 <= position <= len(text):
        raise Failure(
            f"index {position} is outside a string of {len(text)} characters: test its size() first"
        )
    return position


def _search_cost(text: str, part: str, *_: Value) -> int:
    return weight(text) * (1 + len(part) // 100)


@function(".indexOf", "string, string -> int; string, string, int -> int", cost=_search_cost)
def _index_of(text: str, part: str, start: int = 0) -> int:
    if not part:
        return start
    return text.find(part, _within(text, start) if start < 0 else start)


@function(".lastIndexOf", "string, string -> int; string, string, int -> int", cost=_search_cost)
def _last_index_of(text: str, part: str, start: int | None = None) -> int:
    if start is None:
        return text.rfind(part)
    if not part:
        return start
    return text.rfind(part, 0, _within(text, start) + len(part)) if start < len(text) else -1


@function(".substring", "string, int -> string; string, int, int -> string")
def _substring(text: str, start: int, end: int | None = None) -> str:
    if end is not None and start > end:
        raise Failure(f"substring starts at {start}, after its end at {end}")
    return text[_within(text, start) : None if end is None else _within(text, end)]


def _replace_cost(text: str, old: str, new: str, _: int = -1) -> int:
    return _search_cost(text, old) + (len(text) // max(len(old), 1) + 1) * len(new) // 10


@function(
    ".split",
    "string, string -> list(string); string, string, int -> list(string)",
    cost=lambda text, *_: len(text),
)
def _split(text: str, separator: str, most: int = -1) -> tuple[str, ...]:
    if most == 0:
        return ()
    if separator:
        return tuple(text.split(separator, max(most - 1, -1)))
    return (*text[: most - 1], text[most - 1 :]) if 0 < most < len(text) else tuple(text)


def _join_cost(parts: tuple[Value, ...], separator: str = "") -> int:
    return weight(parts) + len(parts) * len(separator) // 10


@function(".join", "list(string) -> string; list(string), string -> string", cost=_join_cost)
def _join(parts: tuple[Value, ...], separator: str = "") -> str:
    for part in parts:
        if type(part) is not str:
            raise Failure(f"join met a {kind_of(part)}: convert each item with string()")
    return separator.join(parts)


declare(".contains", "string, string -> bool", str.__contains__, cost=_search_cost)
declare(".startsWith", "string, string -> bool", str.startswith, cost=lambda _, part: len(part) // 100)
declare(".endsWith", "string, string -> bool", str.endswith, cost=lambda _, part: len(part) // 100)
declare(".charAt", "string, int -> string", lambda text, at: text[_within(text, at) : at + 1], cost=None)
declare(".lowerAscii", "string -> string", lambda text: text.translate(_LOWER))
declare(".upperAscii", "string -> string", lambda text: text.translate(_UPPER))
declare(".trim", "string -> string", lambda text: text.strip(_SPACE))
declare(
    ".replace",
    "string, string, string -> string; string, string, string, int -> string",
    str.replace,
    cost=_replace_cost,
)


@function("strings.quote", "string -> string", cost=lambda text: 2 * linear(text))
def quote(text: str) -> str:
    return f'"{text.translate(_QUOTED)}"'
