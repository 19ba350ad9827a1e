"""Tells macros, which bind variables or look at their arguments' form, from ordinary calls."""

from gpuslice.cel import tree
from gpuslice.cel.errors import Rejected
from gpuslice.cel.library import FUNCTIONS
from gpuslice.cel.tree import Node

# For each comprehension, by its number of arguments: how many of them are variables.
_LOOPS = {
    "all": {2: 1, 3: 2},
    "exists": {2: 1, 3: 2},
    "exists_one": {2: 1, 3: 2},
    "existsOne": {3: 2},
    "filter": {2: 1},
    "map": {2: 1, 3: 1},
    "sortBy": {2: 1},
    "transformList": {3: 2, 4: 2},
    "transformMap": {3: 2, 4: 2},
    "transformMapEntry": {3: 2, 4: 2},
}
_BINDS = ("optMap", "optFlatMap")
MACROS = ("has", "cel.bind", *(f".{name}" for name in (*_LOOPS, *_BINDS)))


def call(at: int, name: str, arguments: tuple[Node, ...]) -> Node:
    match name, arguments:
        case "has", (tree.Select(optional=False) as select,):
            return tree.Has(select.at, select.operand, select.field)
        case "has", _:
            raise Rejected('has() takes a field after a dot: write has(map.name), or "name" in map', at)
    return tree.Call(at, name, arguments)


def method(at: int, receiver: Node, name: str, arguments: tuple[Node, ...]) -> Node:
    qualified = f"{receiver.name}.{name}" if isinstance(receiver, tree.Name) else ""
    if qualified == "cel.bind" and len(arguments) == 3:
        return tree.Bind(at, name, _variable(arguments[0]), arguments[1], arguments[2])
    if name in _BINDS and len(arguments) == 2:
        return tree.Bind(at, name, _variable(arguments[0]), receiver, arguments[1])
    if count := _LOOPS.get(name, {}).get(len(arguments)):
        variables = tuple(map(_variable, arguments[:count]))
        if len(set(variables)) < count:
            raise Rejected(f"{name} has two variables of one name: rename one", at)
        condition = arguments[count] if len(arguments) == count + 2 else None
        return tree.Loop(
            at, name.replace("exists_one", "existsOne"), receiver, variables, condition, arguments[-1]
        )
    if qualified in FUNCTIONS or qualified in MACROS:
        return tree.Call(receiver.at, qualified, arguments)
    return tree.Call(at, f".{name}", (receiver, *arguments))


def _variable(node: Node) -> str:
    if not isinstance(node, tree.Name):
        raise Rejected("a macro's first argument names its variable: write, say, list.all(x, x > 0)", node.at)
    return node.name
