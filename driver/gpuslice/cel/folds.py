"""How `&&`, `||` and each comprehension combine their parts' results, errors included."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from gpuslice.cel.budget import Budget
from gpuslice.cel.errors import Failure, shown
from gpuslice.cel.library.lists import sort_by, sorting_cost
from gpuslice.cel.values import Optional, Value, entries, kind_of, to_key

B = TypeVar("B", bound=Budget)

# Raising an error, and wording it, takes as long as several other steps.
_ABSORBING_COST = 10


def not_bool(value: Value) -> Failure:
    return Failure(f"a condition gives a {kind_of(value)}, not a bool: compare it with something")


def optional_contents(value: Value) -> tuple[Value, ...]:
    if type(value) is not Optional:
        raise Failure(f"a {kind_of(value)} is not an optional: read the attribute with .? instead of a dot")
    return value.contents


def decide(decisive: bool, operands: Iterable[Callable[[B], Value]], frame: B) -> bool:
    """`||` if `decisive` is True, `&&` if False. An operand that decides outweighs any error."""
    failure = None
    for operand in operands:
        try:
            value = operand(frame)
        except Failure as error:
            frame.spend(_ABSORBING_COST)
            failure = failure or error
            continue
        if type(value) is bool and value == decisive:
            return value
        if type(value) is not bool:
            failure = failure or not_bool(value)
    if failure is not None:
        raise failure
    return not decisive


def _filter(turns: Iterator[Value], body: Callable[[B], Value], frame: B) -> tuple[Value, ...]:
    kept = []
    for item in turns:
        truth = body(frame)
        if type(truth) is not bool:
            raise not_bool(truth)
        if truth:
            kept.append(item)
    return tuple(kept)


def _map(turns: Iterator[Value], body: Callable[[B], Value], frame: B) -> tuple[Value, ...]:
    return tuple([body(frame) for _ in turns])


def _merge(turns: Iterator[Value], body: Callable[[B], Value], frame: B) -> dict[Value, Value]:
    merged = {}
    for _ in turns:
        part = body(frame)
        if not isinstance(part, dict):
            raise Failure(f"transformMapEntry needs a map from each turn, not a {kind_of(part)}")
        frame.spend(len(part))
        for key, value in entries(part):
            if to_key(key) in merged:
                raise Failure(f"transformMapEntry gives the key {shown(key)} twice")
            merged[to_key(key)] = value
    return merged


def _sort(turns: Iterator[Value], body: Callable[[B], Value], frame: B) -> tuple[Value, ...]:
    pairs = [(item, body(frame)) for item in turns]
    keys = tuple(key for _, key in pairs)
    frame.spend(sorting_cost(keys))
    return sort_by(tuple(item for item, _ in pairs), keys)


# Each is given the turns, which set the loop's variables and yield the first; then the body and the frame.
FOLDS: dict[str, Callable[[Iterator[Value], Callable[[Any], Value], Any], Value]] = {
    "all": lambda turns, body, frame: decide(False, (body for _ in turns), frame),
    "exists": lambda turns, body, frame: decide(True, (body for _ in turns), frame),
    "existsOne": lambda turns, body, frame: len(_filter(turns, body, frame)) == 1,
    "filter": _filter,
    "map": _map,
    "transformList": _map,
    "transformMap": lambda turns, body, frame: {to_key(key): body(frame) for key in turns},
    "transformMapEntry": _merge,
    "sortBy": _sort,
}
