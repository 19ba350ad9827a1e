"""An expression, parsed and with its macros recognised. Nodes are hashed by identity."""

from dataclasses import dataclass

from gpuslice.cel.values import Value


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    at: int
    """Its offset in the expression, for messages."""


@dataclass(frozen=True, slots=True, eq=False)
class Literal(Node):
    value: Value


@dataclass(frozen=True, slots=True, eq=False)
class Name(Node):
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Select(Node):
    """`operand.field`, or `operand.?field`."""

    operand: Node
    field: str
    optional: bool


@dataclass(frozen=True, slots=True, eq=False)
class Index(Node):
    """`operand[key]`, or `operand[?key]`."""

    operand: Node
    key: Node
    optional: bool


@dataclass(frozen=True, slots=True, eq=False)
class Has(Node):
    operand: Node
    field: str


@dataclass(frozen=True, slots=True, eq=False)
class Call(Node):
    """A function or an operator. A method's name starts with a dot, and its receiver comes first."""

    name: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Logic(Node):
    """A whole chain of `||` or of `&&`, named by the value that decides it: True or False."""

    decisive: bool
    operands: tuple[Node, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Choice(Node):
    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """Of a list, which has no key, or of a map. An optional one is left out when it has no value."""

    key: Node | None
    value: Node
    optional: bool


@dataclass(frozen=True, slots=True, eq=False)
class Collection(Node):
    is_map: bool
    entries: tuple[Entry, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Loop(Node):
    """A comprehension: `source.macro(variables..., [condition,] body)`."""

    macro: str
    source: Node
    variables: tuple[str, ...]
    condition: Node | None
    body: Node


@dataclass(frozen=True, slots=True, eq=False)
class Bind(Node):
    """`cel.bind(variable, source, body)`, `source.optMap(variable, body)` or `optFlatMap`."""

    macro: str
    variable: str
    source: Node
    body: Node


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Select() | Has():
            return (node.operand,)
        case Index():
            return node.operand, node.key
        case Call():
            return node.arguments
        case Logic():
            return node.operands
        case Choice():
            return node.condition, node.then, node.otherwise
        case Collection():
            return tuple(part for entry in node.entries for part in (entry.key, entry.value) if part)
        case Loop():
            return tuple(part for part in (node.source, node.condition, node.body) if part)
        case Bind():
            return node.source, node.body
    return ()


def dotted(node: Node) -> str | None:
    """The text of a name such as `google.protobuf.Duration`, if that is all the node is."""
    parts = []
    while isinstance(node, Select) and not node.optional:
        parts.append(node.field)
        node = node.operand
    return ".".join((node.name, *reversed(parts))) if isinstance(node, Name) else None
