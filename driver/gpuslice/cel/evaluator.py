"""Compiles a checked tree to Python closures, and notes which parts of the device they read.

Every node outside a loop is paid for once before the run, and a loop's nodes once a turn, so the closures
count nothing themselves except the calls whose cost depends on their arguments.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpuslice.cel import tree
from gpuslice.cel.budget import Budget
from gpuslice.cel.checker import Checked
from gpuslice.cel.device import DOMAINS, NAMED, OWN_DOMAIN, DeviceView, Path, reading_cost
from gpuslice.cel.errors import Failure, Rejected
from gpuslice.cel.folds import FOLDS, decide, not_bool, optional_contents
from gpuslice.cel.library.amounts import Semver
from gpuslice.cel.library.conversions import CONVERSIONS, TYPE_NAMES, type_named
from gpuslice.cel.library.formatting import check_clauses
from gpuslice.cel.library.operators import look_up, try_look_up
from gpuslice.cel.library.overloads import Overload, misuse
from gpuslice.cel.library.patterns import PATTERN_FUNCTIONS, compile_pattern, pattern_cost
from gpuslice.cel.tree import Node
from gpuslice.cel.typesystem import DYN, Type
from gpuslice.cel.values import NONE, Optional, Value, entries, kind_of, to_key

_DRIVER = ("driver",)
_UNSET = object()


class Frame(Budget):
    """The state of one evaluation."""

    __slots__ = ("device", "variables")

    def __init__(self, steps: int, device: DeviceView) -> None:
        self.left, self.device = steps, device
        self.variables: dict[object, Value] = {}


Run = Callable[[Frame], Value]
# A variable is a closure that gives its value, or another name for a part of the device.
_Scope = dict[str, Run | Path]


@dataclass(frozen=True, slots=True)
class Program:
    run: Run
    steps: int
    """To be paid before each run."""
    reads: tuple[Path, ...]
    """Two devices of one driver that agree in these get the same result."""
    compares: tuple[tuple[Path, Value], ...]
    """The parts of the device that `==`, `!=` or `in` set against a literal, with that literal."""
    texts: dict[Path, frozenset[str]]
    """The attributes that it does nothing with but set them against literal strings, with those strings."""


@dataclass(frozen=True, slots=True)
class _Constant:
    value: Value

    def __call__(self, _: Frame) -> Value:
        return self.value


def build(checked: Checked, budget: Budget) -> Program:
    """Raises `Rejected` for a literal that can never work, such as a bad pattern."""
    compiler = _Compiler(checked, budget)
    run = compiler.visit(checked.root, {"device": ()})
    texts = {
        path: frozenset(text for test in tests for text in test)
        for path, tests in compiler.text_tests.items()
        if len(tests) == compiler.reads[path]
    }
    return Program(run, compiler.steps, tuple(compiler.reads), tuple(compiler.compares), texts)


def _text(node: Node) -> str | None:
    return node.value if isinstance(node, tree.Literal) and type(node.value) is str else None


def _is_constant(node: Node) -> bool:
    while isinstance(node, tree.Call) and node.name in CONVERSIONS:
        (node,) = node.arguments
    return isinstance(node, tree.Literal)


def _path(node: Node, scope: _Scope, longest: int = 3) -> Path | None:
    """The part of the device that a node stands for, if it reaches that by fixed names alone."""
    if isinstance(node, tree.Name):
        alias = scope.get(node.name)
        return alias if isinstance(alias, tuple) and len(alias) <= longest else None
    if isinstance(node, tree.Select | tree.Index) and not node.optional and longest:
        key = node.field if isinstance(node, tree.Select) else _text(node.key)
        base = _path(node.operand, scope, longest - 1)
        if base and len(base) == 1 and isinstance(node, tree.Index) and _path(node.key, scope, 1) == _DRIVER:
            key = OWN_DOMAIN
        if base is not None and key is not None and (not base or base[0] in NAMED):
            return (*base, key)
    return None


def _entry_path(domain: Node, name: str | None, scope: _Scope) -> Path | None:
    base = _path(domain, scope)
    return (*base, name) if base and len(base) == 2 and name is not None else None


def _comparisons(node: tree.Call, scope: _Scope) -> Iterator[tuple[Path, Value]]:
    if node.name in ("==", "!=", "in"):
        left, right = node.arguments
        for other in (
            tree.children(right) if node.name == "in" and isinstance(right, tree.Collection) else (right,)
        ):
            for part, literal in ((left, other), (other, left)):
                if (path := _path(part, scope)) and isinstance(literal, tree.Literal):
                    yield path, literal.value


def _text_tests(node: tree.Call, scope: _Scope) -> Iterator[tuple[Path, list[str]]]:
    """The attribute, if any, that the call tests for being one of some literal strings."""
    sides: list[tuple[Node, Sequence[Node]]] = []
    match node:
        case tree.Call(name="==" | "!=", arguments=(left, right)):
            sides = [(left, [right]), (right, [left])]
        case tree.Call(name="in", arguments=(left, tree.Collection(is_map=False) as whole)):
            sides = [(left, [entry.value for entry in whole.entries])]
    for part, others in sides:
        path, texts = _path(part, scope), [text for each in others if (text := _text(each)) is not None]
        if path and len(path) == 3 and path[0] == "attributes" and len(texts) == len(others):
            yield path, texts


def _apply(overload: Overload, values: list[Value], budget: Budget) -> Value:
    if overload.cost is not None:
        budget.spend(overload.cost(*values))
    return overload.run(*values)


def _dispatcher(name: str, overloads: tuple[Overload, ...]) -> Callable[[list[Value]], Overload]:
    """Chooses among the overloads by the arguments' types, which an attribute shows only when it is read."""
    chosen: dict[tuple[type, ...], Overload | None] = {}

    def choose(values: list[Value]) -> Overload:
        classes = tuple(map(type, values))
        if classes not in chosen:
            types = tuple(Type(kind_of(value)) for value in values)
            chosen[classes] = next((each for each in overloads if each.may_take(types)), None)
        overload = chosen[classes]
        if overload is None:
            raise Failure(misuse(name, tuple(map(kind_of, values))))
        return overload

    return choose


class _Compiler:
    def __init__(self, checked: Checked, budget: Budget) -> None:
        self._checked, self._budget = checked, budget
        self.steps = 0
        self.reads: Counter[Path] = Counter()
        self.text_tests: dict[Path, list[list[str]]] = {}
        self.compares: list[tuple[Path, Value]] = []

    def visit(self, node: Node, scope: _Scope) -> Run:
        if isinstance(node, tree.Literal):
            return _Constant(node.value)
        self.steps += 1
        if (path := _path(node, scope)) is not None:
            self.reads[path] += 1
            self.steps += reading_cost(path)
            return lambda frame: frame.device.read(path)
        match node:
            case tree.Name() if callable(variable := scope.get(node.name)):
                return variable
            case tree.Name() | tree.Select() if (name := tree.dotted(node)) in TYPE_NAMES:
                return _Constant(type_named(name or ""))
            case tree.Select():
                return self._look_up(node.operand, tree.Literal(node.at, node.field), node.optional, scope)
            case tree.Index():
                return self._look_up(node.operand, node.key, node.optional, scope)
            case tree.Has():
                found = self._look_up(node.operand, tree.Literal(node.at, node.field), True, scope)
                return lambda frame: bool(found(frame).contents)
            case tree.Call(name=".or" | ".orValue"):
                return self._fallback(node, scope)
            case tree.Call():
                self.compares += _comparisons(node, scope)
                for tested, texts in _text_tests(node, scope):
                    self.text_tests.setdefault(tested, []).append(texts)
                return self._membership(node, scope) or self._call(node, scope)
            case tree.Logic():
                decisive, operands = node.decisive, [self.visit(each, scope) for each in node.operands]
                return lambda frame: decide(decisive, operands, frame)
            case tree.Choice():
                return self._choice(node, scope)
            case tree.Collection():
                return self._collection(node, scope)
            case tree.Loop():
                return self._loop(node, scope)
        assert isinstance(node, tree.Bind)
        return self._bind(node, scope) if node.macro == "bind" else self._optional_map(node, scope)

    def _look_up(self, operand: Node, key: Node, optional: bool, scope: _Scope) -> Run:
        if optional and (path := _entry_path(operand, _text(key), scope)):
            self.reads[path] += 1
            return lambda frame: Optional((frame.device.read(path),)) if frame.device.has(path) else NONE
        find, container, wanted = (
            try_look_up if optional else look_up,
            self.visit(operand, scope),
            self.visit(key, scope),
        )
        return lambda frame: find(container(frame), wanted(frame))

    def _membership(self, node: tree.Call, scope: _Scope) -> Run | None:
        """Quick forms of `in`: a name in a domain, a domain in the device, a value among literals."""
        if node.name != "in":
            return None
        item, whole = node.arguments
        if path := _entry_path(whole, _text(item), scope):
            self.reads[path] += 1
            return lambda frame: frame.device.has(path)
        if (section := _path(whole, scope, 1)) and section[0] in NAMED and (domain := _text(item)):
            domains = (DOMAINS, *section)
            self.reads[domains] += 1
            self.steps += reading_cost(domains)
            return lambda frame: domain in frame.device.read(domains)
        if not isinstance(whole, tree.Collection) or whole.is_map:
            return None
        literals = [entry.value.value for entry in whole.entries if isinstance(entry.value, tree.Literal)]
        if len(literals) < len(whole.entries) or not all(
            isinstance(each, str | int | float) for each in literals
        ):
            return None
        keys, value = frozenset(map(to_key, literals)), self.visit(item, scope)
        if not keys:
            return _Constant(False)

        def is_among(frame: Frame) -> bool:
            found = value(frame)
            if isinstance(found, Semver | bytes):  # Kubernetes cannot hash these, and fails.
                raise Failure(misuse("==", (kind_of(found), kind_of(literals[0]))))
            return isinstance(found, str | int | float) and to_key(found) in keys

        return is_among

    def _call(self, node: tree.Call, scope: _Scope) -> Run:
        arguments = [self.visit(each, scope) for each in node.arguments]
        self.steps += 1  # choosing the overload
        choose = _dispatcher(node.name, self._checked.overloads[node])
        try:
            self._check_literal_arguments(node)
            if all(map(_is_constant, node.arguments)):
                values = [each.value for each in arguments if isinstance(each, _Constant)]
                try:
                    return _Constant(_apply(choose(values), values, self._budget))
                except Failure:
                    if node.name in CONVERSIONS:
                        raise
        except Failure as failure:
            raise Rejected(str(failure), node.at) from None

        def call(frame: Frame) -> Value:
            values = [each(frame) for each in arguments]
            return _apply(choose(values), values, frame)

        return call

    def _check_literal_arguments(self, node: tree.Call) -> None:
        if node.name in PATTERN_FUNCTIONS and (pattern := _text(node.arguments[1])) is not None:
            compile_pattern(pattern)
            self._budget.spend(pattern_cost(pattern))
        match node:
            case tree.Call(name=".format", arguments=(template, tree.Collection() as given)) if _text(
                template
            ):
                types = [self._checked.types[entry.value] for entry in given.entries]
                kinds = [None if each == DYN else each.name for each in types]
                check_clauses(_text(template) or "", kinds, exact=True)

    def _fallback(self, node: tree.Call, scope: _Scope) -> Run:
        first, second = (self.visit(each, scope) for each in node.arguments)
        unwrap = node.name == ".orValue"

        def fall_back(frame: Frame) -> Value:
            found = first(frame)
            if type(found) is not Optional:
                return found
            if not found.contents:
                return second(frame)
            return found.contents[0] if unwrap else found

        return fall_back

    def _choice(self, node: tree.Choice, scope: _Scope) -> Run:
        condition, then, otherwise = [self.visit(each, scope) for each in tree.children(node)]

        def choose(frame: Frame) -> Value:
            truth = condition(frame)
            if type(truth) is not bool:
                raise not_bool(truth)
            return then(frame) if truth else otherwise(frame)

        return choose

    def _collection(self, node: tree.Collection, scope: _Scope) -> Run:
        parts = [
            (
                self.visit(each.key, scope) if each.key else _Constant(None),
                self.visit(each.value, scope),
                each.optional,
            )
            for each in node.entries
        ]
        constants = [run.value for _, run, optional in parts if isinstance(run, _Constant) and not optional]
        if len(constants) == len(parts) and not node.is_map:
            return _Constant(tuple(constants))
        self.steps += len(parts)

        def collect(frame: Frame) -> Value:
            pairs = []
            for key, value, optional in parts:
                name, found = key(frame), value(frame)
                pairs += [(name, each) for each in optional_contents(found)] if optional else [(name, found)]
            return {to_key(k): v for k, v in pairs} if node.is_map else tuple([v for _, v in pairs])

        return collect

    def _loop(self, node: tree.Loop, scope: _Scope) -> Run:
        source, before = self.visit(node.source, scope), self.steps
        slots = {name: object() for name in node.variables}
        inner = scope | {name: _variable(slot) for name, slot in slots.items()}
        condition = self.visit(node.condition, inner) if node.condition else _Constant(True)
        body, fold = self.visit(node.body, inner), FOLDS[node.macro]
        steps, self.steps = 2 + self.steps - before, before
        first, second = (*slots.values(), None)[:2]

        def turns(frame: Frame) -> Iterator[Value]:
            """Sets the variables for each turn, and gives the first one's value."""
            collection = source(frame)
            for key, value in entries(collection):
                frame.spend(steps)
                if second is None and type(collection) is tuple:
                    key = value
                frame.variables[first], frame.variables[second] = key, value
                truth = condition(frame)
                if type(truth) is not bool:
                    raise not_bool(truth)
                if truth:
                    yield key

        return lambda frame: fold(turns(frame), body, frame)

    def _bind(self, node: tree.Bind, scope: _Scope) -> Run:
        if (path := _path(node.source, scope)) is not None:
            return self.visit(node.body, scope | {node.variable: path})
        source, slot = self.visit(node.source, scope), object()

        def value(frame: Frame) -> Value:
            """Worked out when first needed, so an error in a value that is never used does no harm."""
            found = frame.variables[slot]
            if found is _UNSET:
                try:
                    found = source(frame)
                except Failure as failure:
                    found = failure
                frame.variables[slot] = found
            if isinstance(found, Failure):
                raise found.with_traceback(None)
            return found

        body = self.visit(node.body, scope | {node.variable: value})

        def bind(frame: Frame) -> Value:
            frame.variables[slot] = _UNSET
            return body(frame)

        return bind

    def _optional_map(self, node: tree.Bind, scope: _Scope) -> Run:
        source, slot = self.visit(node.source, scope), object()
        body = self.visit(node.body, scope | {node.variable: _variable(slot)})

        def apply(frame: Frame) -> Value:
            for value in optional_contents(source(frame)):
                frame.variables[slot] = value
                return Optional((body(frame),)) if node.macro == "optMap" else body(frame)
            return NONE

        return apply


def _variable(slot: object) -> Run:
    return lambda frame: frame.variables[slot]
