"""Regular expressions: RE2, as in Kubernetes, so that no pattern takes exponential time."""

from functools import lru_cache
from typing import Any

import re2

from gpuslice.cel.errors import Failure, shown
from gpuslice.cel.library.overloads import declare, function
from gpuslice.cel.values import Value

# Their second argument is a pattern, which Kubernetes compiles with the expression if it is a literal.
PATTERN_FUNCTIONS = frozenset({"matches", ".matches", ".find", ".findAll"})

_MAX_LENGTH = 10 * 1024
_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.never_capture = True
_OPTIONS.max_mem = 1 << 20
# A pattern that does not compile may have been built up to `max_mem` before RE2 gave up.
_FAILURE_COST = 100_000


@lru_cache(maxsize=64)
def _attempt(pattern: str) -> Any:
    if "\\C" in pattern.replace("\\\\", ""):
        return "\\C is not an escape in Go"
    try:
        return re2.compile(pattern.encode(errors="replace"), _OPTIONS)
    except re2.error as error:
        (cause,) = error.args
        return (cause.decode(errors="replace") if isinstance(cause, bytes) else cause)[:100]


def compile_pattern(pattern: str) -> Any:
    compiled = _attempt(pattern) if len(pattern) <= _MAX_LENGTH else "it is too long"
    if isinstance(compiled, str):
        raise Failure(f"{shown(pattern)} is not a regular expression ({compiled}): write it in RE2's syntax")
    return compiled


def pattern_cost(pattern: str) -> int:
    try:
        return int(compile_pattern(pattern).programsize)
    except Failure:
        return _FAILURE_COST


def _search_cost(text: str, pattern: str, *_: Value) -> int:
    return 10 + pattern_cost(pattern) * (1 + len(text) // 100)


def _matches(text: str, pattern: str) -> bool:
    return compile_pattern(pattern).search(text.encode(errors="replace")) is not None


@function(
    ".findAll",
    "string, string -> list(string); string, string, int -> list(string)",
    cost=lambda text, pattern, *_: (10 + len(text) // 100) * len(text) + _search_cost(text, pattern),
)
def _find_all(text: str, pattern: str, most: int = -1) -> tuple[str, ...]:
    """As in Go, an empty match right after another match does not count."""
    compiled, data = compile_pattern(pattern), text.encode(errors="replace")
    found: list[str] = []
    position, last_end = 0, -1
    while position <= len(data) and len(found) != most and (match := compiled.search(data, position)):
        start, position = match.span()
        if position != last_end:
            found.append(match.group().decode(errors="replace"))
        last_end = position
        if start == position:
            position += len(data[start : start + 4].decode(errors="ignore")[:1].encode()) or 1
    return tuple(found)


declare("matches", "string, string -> bool", _matches, cost=_search_cost)
declare(".matches", "string, string -> bool", _matches, cost=_search_cost)
declare(
    ".find",
    "string, string -> string",
    lambda text, pattern: "".join(_find_all(text, pattern, 1)),
    cost=_search_cost,
)
