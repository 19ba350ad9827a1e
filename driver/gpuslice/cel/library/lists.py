"""Lists, and lists taken as sets."""

from collections.abc import Callable, Iterable
from functools import cmp_to_key, partial
from itertools import pairwise

from gpuslice.cel.budget import weight
from gpuslice.cel.errors import Failure
from gpuslice.cel.library.operators import ORDERED, contains
from gpuslice.cel.library.overloads import declare, for_each, function, linear
from gpuslice.cel.values import Duration, Optional, Uint, Value, compare, equal, kind_of, to_int, to_uint

Items = tuple[Value, ...]

_ADDERS: dict[type, Callable[[Value, Value], Value]] = {
    int: lambda total, item: to_int(total + item),
    Uint: lambda total, item: to_uint(total + item),
    float: lambda total, item: total + item,
    Duration: lambda total, item: Duration(to_int(total.nanos + item.nanos)),
}


def _sum(zero: Value, items: Items) -> Value:
    total = items[0] if items else zero
    if type(total) not in _ADDERS or any(type(item) is not type(total) for item in items):
        raise Failure("sum needs numbers of one type, or durations: convert the items first")
    for item in items[1:]:
        total = _ADDERS[type(total)](total, item)
    return total


def _orderable(items: Items) -> Items:
    if odd := set(map(kind_of, items)).difference(ORDERED.split()):
        raise Failure(f"values of type {min(odd)} have no order here: compare them with compareTo")
    return items


def _compare_or_tie(left: Value, right: Value) -> int:
    """Kubernetes' list functions take a string and a number, say, as equal."""
    try:
        return compare(left, right)
    except Failure:
        return 0


def _extreme(choose: Callable[..., Value], items: Items) -> Value:
    if not items:
        raise Failure(f"{choose.__name__} of an empty list: test its size() first")
    return choose(_orderable(items), key=cmp_to_key(_compare_or_tie))


def _is_sorted(items: Items) -> bool:
    return all(_compare_or_tie(*two) <= 0 for two in pairwise(_orderable(items)))


def _position(items: Items, item: Value, positions: Iterable[int]) -> int:
    return next((at for at in positions if equal(items[at], item)), -1)


def _includes_all(items: Items, wanted: Items) -> bool:
    return all(contains(item, items) for item in wanted)


def _pairs_cost(one: Items, other: Items) -> int:
    return weight(one) * len(other) + weight(other) * len(one)


def sorting_cost(keys: Items) -> int:
    return weight(keys) * len(keys).bit_length()


def sort_by(items: Items, keys: Items) -> Items:
    if len(set(map(kind_of, keys))) > 1:
        raise Failure("a list can be sorted only by values of one type")
    by_value = cmp_to_key(compare)
    return tuple(
        item for item, _ in sorted(zip(items, keys, strict=True), key=lambda pair: by_value(pair[1]))
    )


for _zero in (0, Uint(0), 0.0, Duration(0)):
    declare(".sum", for_each(kind_of(_zero), "list(#) -> #"), partial(_sum, _zero))
declare(".min", for_each(ORDERED, "list(#) -> #"), partial(_extreme, min))
declare(".max", for_each(ORDERED, "list(#) -> #"), partial(_extreme, max))
declare(".isSorted", for_each(ORDERED, "list(#) -> bool"), _is_sorted)
declare(".indexOf", "list(A), A -> int", lambda items, item: _position(items, item, range(len(items))))
declare(
    ".lastIndexOf", "list(A), A -> int", lambda items, item: _position(items, item, range(len(items))[::-1])
)
declare(".first", "list(A) -> optional_type(A)", lambda items: Optional(items[:1]), cost=None)
declare(".last", "list(A) -> optional_type(A)", lambda items: Optional(items[-1:]), cost=None)

_TWO_LISTS = "list(A), list(A) -> bool"
declare("sets.contains", _TWO_LISTS, _includes_all, cost=_pairs_cost)
declare(
    "sets.equivalent", _TWO_LISTS, lambda a, b: _includes_all(a, b) and _includes_all(b, a), cost=_pairs_cost
)
declare("sets.intersects", _TWO_LISTS, lambda a, b: any(contains(item, b) for item in a), cost=_pairs_cost)

declare(
    ".sort",
    for_each(ORDERED, "list(#) -> list(#)"),
    lambda items: sort_by(items, items),
    cost=sorting_cost,
    since=35,
)
declare(".reverse", "list(A) -> list(A)", lambda items: items[::-1], cost=len, since=35)
declare(
    "lists.range", "int -> list(int)", lambda end: tuple(range(end)), cost=lambda end: max(end, 0), since=35
)


@function(".slice", "list(A), int, int -> list(A)", cost=lambda items, *_: len(items), since=35)
def _slice(items: Items, start: int, end: int) -> Items:
    if not 0 <= start <= end <= len(items):
        raise Failure(f"slice({start}, {end}) is outside a list of {len(items)}, or runs backward")
    return items[start:end]


@function(".flatten", "list(list(A)) -> list(A); list(dyn), int -> list(dyn)", since=35)
def _flatten(items: Items, depth: int = 1) -> Items:
    if depth < 0:
        raise Failure("flatten needs a depth of 0 or more")
    flat: list[Value] = []
    for item in items:
        flat += _flatten(item, depth - 1) if depth and type(item) is tuple else (item,)
    return tuple(flat)


@function(".distinct", "list(A) -> list(A)", cost=lambda items: weight(items) * len(items), since=35)
def _distinct(items: Items) -> Items:
    return tuple(item for at, item in enumerate(items) if not contains(item, items[:at]))


@function(".includes", "dyn, dyn -> bool", cost=linear, since=36)
def _includes(whole: Value, item: Value) -> bool:
    return contains(item, whole) if type(whole) is tuple else equal(whole, item)
