"""The worst-case cost by which the API server judges an expression, before it has seen any device.

It knows the size of an attribute reached by dots and brackets, but loses track through most functions, and
takes an unknown size as the largest possible. So it refuses some plain expressions as "too complex", which
is worth hearing before they are applied. Where our figure differs from its own, ours is the lower.
"""

from dataclasses import dataclass, replace

from gpuslice.cel import tree
from gpuslice.cel.checker import Checked
from gpuslice.cel.library.overloads import Overload
from gpuslice.cel.tree import Node

MAX_COST = 1_000_000

_UNKNOWN = 1 << 64
_SCALARS = ("bool", "int", "uint", "double", "duration", "timestamp")
_TEXTS = ("string", "bytes")
_CHEAP_TO_EQUATE = ("quantity", "semver", "ip", "cidr", "format", "url")
_READS_FIRST_ARGUMENT = (
    *("quantity", "isQuantity", "semver", "isSemver", "ip", "isIP", "ip.isCanonical", "cidr", "isCIDR"),
    *(".format", ".indexOf", ".lastIndexOf"),
)
_KEEPS_SIZE = (".lowerAscii", ".upperAscii", ".substring", ".trim", "url")
_WALKS_LIST = (".isSorted", ".sum", ".min", ".max", ".indexOf", ".lastIndexOf")


@dataclass(frozen=True, slots=True)
class _Bound:
    """The most that a node can cost, and the most that is known of its value."""

    cost: int = 0
    size: int = _UNKNOWN
    path: tuple[str, ...] | None = None
    entry: tuple[int, int] | None = None
    """The sizes of a collection's keys and of its values."""


def too_costly(checked: Checked) -> tuple[Node, bool] | None:
    """The innermost node that is over the limit, if any is, and whether an unknown size is to blame."""
    estimator = _Estimator(checked)
    total = estimator.visit(checked.root, {"device": _Bound(path=())}).cost
    return next(reversed(estimator.over)) if total > MAX_COST else None


def _tenth(size: int) -> int:
    return -(-size // 10)


def _size_at(path: tuple[str, ...] | None) -> int:
    """What the API allows a device to hold. In a path, `*` is any value of a map and `?` any key."""
    match path:
        case () | ("allowMultipleAllocations",) | ("capacity", "*", "*"):
            return 0
        case ("driver",) | ("attributes" | "capacity", "?"):
            return 63
        case ("attributes" | "capacity", *rest) if rest in ([], ["*"], ["*", "?"]):
            return 32
        case ("attributes", "*", _):
            return 64
    return _UNKNOWN


def _step(bound: _Bound, part: str, size: int = _UNKNOWN) -> _Bound:
    path = None if bound.path is None else (*bound.path, part)
    return _Bound(bound.cost, min(size, _size_at(path)), path)


def _union(one: _Bound, other: _Bound) -> tuple[int, int] | None:
    return (
        one.entry and other.entry and (max(one.entry[0], other.entry[0]), max(one.entry[1], other.entry[1]))
    )


class _Estimator:
    def __init__(self, checked: Checked) -> None:
        self._checked = checked
        self.over: list[tuple[Node, bool]] = []

    def visit(self, node: Node, scope: dict[str, _Bound]) -> _Bound:
        already = len(self.over)
        bound = self._bound(node, scope)
        if bound.cost > MAX_COST and len(self.over) == already:
            self.over.append((node, bound.cost > _UNKNOWN // 100))
        kind = self._checked.types[node]
        while kind.name == "optional_type":
            (kind,) = kind.parameters
        return replace(bound, size=min(bound.size, 1)) if kind.name in _SCALARS else bound

    def _bound(self, node: Node, scope: dict[str, _Bound]) -> _Bound:
        match node:
            case tree.Literal():
                return _Bound(size=len(node.value) if isinstance(node.value, str | bytes) else 1)
            case tree.Name() | tree.Select() if self._checked.types[node].name == "type" and tree.dotted(
                node
            ):
                return _Bound(1)
            case tree.Name():
                known = scope[node.name]
                return replace(known, cost=1, size=min(known.size, _size_at(known.path)))
            case tree.Loop():
                return self._loop(node, scope)
            case tree.Bind():
                source = self.visit(node.source, scope)
                body = self.visit(
                    node.body, scope | {node.variable: source if node.macro == "bind" else _Bound()}
                )
                kept = body if node.macro == "bind" else _Bound()
                return _Bound(10 + source.cost + body.cost, kept.size, entry=kept.entry)
        parts = [self.visit(child, scope) for child in tree.children(node)]
        cost = sum(part.cost for part in parts)
        match node:
            case tree.Select(optional=False):
                typed = not self._checked.types[node.operand].is_dynamic
                return replace(_step(parts[0], node.field), cost=cost + typed)
            case tree.Index(optional=False) if self._checked.types[node.operand].name != "optional_type":
                return replace(_step(parts[0], "*", (parts[0].entry or (0, _UNKNOWN))[1]), cost=cost + 1)
            case tree.Select() | tree.Index():
                return _Bound(cost + 1)
            case tree.Choice():
                condition, then, otherwise = parts
                cost = condition.cost + max(then.cost, otherwise.cost)
                return _Bound(cost, max(then.size, otherwise.size), entry=_union(then, otherwise))
            case tree.Collection():
                sizes = [part.size for part in parts]
                keys, values = (sizes[::2], sizes[1::2]) if node.is_map else ([1], sizes)
                entry = max(keys, default=0), max(values, default=0)
                return _Bound(cost + (30 if node.is_map else 10), len(node.entries), entry=entry)
            case tree.Call(name="dyn"):
                return replace(parts[0], cost=cost + 1, path=None)
            case tree.Call():
                each = [self._call(node, overload, parts) for overload in self._checked.overloads[node]]
                size = max((size for _, size in each if size is not None), default=_UNKNOWN)
                joined = _union(*parts) if node.name == "+" else None
                return _Bound(cost + max(own for own, _ in each), size, entry=joined)
        return _Bound(cost)

    def _loop(self, node: tree.Loop, scope: dict[str, _Bound]) -> _Bound:
        source = self.visit(node.source, scope)
        key_size, value_size = source.entry or (_UNKNOWN, _UNKNOWN)
        key, value = _step(source, "?", key_size), _step(source, "*", value_size)
        kind = self._checked.types[node.source].name
        only = (
            key if kind == "map" or source.path else value if kind == "list" else min(key, value, key=_size)
        )
        variables = (key, value) if len(node.variables) == 2 else (only,)
        scope = scope | dict(zip(node.variables, variables, strict=True))
        condition = self.visit(node.condition, scope).cost if node.condition else 0
        body = self.visit(node.body, scope)
        upkeep = {"all": 3, "exists": 4, "filter": 12, "map": 12, "transformList": 12}.get(node.macro, 2)
        cost = source.cost + 1 + source.size * (upkeep + condition + body.cost)
        items = {"filter": only, "map": body, "transformList": body}.get(node.macro)
        return _Bound(cost, source.size, entry=(1, items.size) if items else None)

    def _call(self, node: tree.Call, overload: Overload, parts: list[_Bound]) -> tuple[int, int | None]:
        """The cost of one overload, its arguments aside, and the size of its result where that is known."""
        name = node.name
        first, second, third = [*(part.size for part in parts), 0, 0, 0][:3]
        kinds = [each.name for each in overload.parameters]
        given = [self._checked.types[each] for each in node.arguments]
        if name in _WALKS_LIST and given[0].name == "list":
            return first * (_tenth(_UNKNOWN) if given[0].parameters[0].name in _TEXTS else 1), None
        if name in _READS_FIRST_ARGUMENT or name in _KEEPS_SIZE:
            return _tenth(first), first if name in _KEEPS_SIZE else None
        match name, kinds:
            case "==", _ if given[0] == given[1] and given[0].name in _CHEAP_TO_EQUATE:
                return 1, None
            case ("==" | "!=", _) | ("<" | "<=" | ">" | ">=", ["string" | "bytes", _]):
                return _tenth(min(first, second)), None
            case "+", [("string" | "bytes" | "list") as kind, _]:
                return 1 if kind == "list" else _tenth(first + second), first + second
            case "in", [_, "list"]:
                return second, None
            case ("string", ["bytes"]) | ("bytes", ["string"]) | ("strings.quote", _):
                return _tenth(first), first
            case ".startsWith" | ".endsWith" | ".validate" | ".containsIP" | ".containsCIDR", [_, "string"]:
                return _tenth(second), None
            case ".contains", _:
                return _tenth(first) * _tenth(second), None
            case ".matches" | ".find" | ".findAll", _:
                return _tenth(first + 1) * -(-second // 4), None if name == ".matches" else first
            case ".replace", _:
                return _tenth(2 * first), _UNKNOWN if first and third >= _UNKNOWN else first
            case ".split", _:
                most = node.arguments[-1]
                limited = isinstance(most, tree.Literal) and type(most.value) is int and most.value >= 0
                return _tenth(2 * first), most.value if isinstance(most, tree.Literal) and limited else first
            case ".join", _:
                size = max(first - 1, 0) * second + (first * _UNKNOWN if given[0].name == "list" else 0)
                return _tenth(size), size
            case "sets.contains" | "sets.equivalent" | "sets.intersects", _:
                return first * second, None
        return 1, None


def _size(bound: _Bound) -> int:
    return bound.size
