"""CEL's static types, and the unification that decides whether one can stand for another."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuslice.cel.budget import Budget


class Type(NamedTuple):
    """A name of one capital letter, perhaps with a number, is a type variable."""

    name: str
    parameters: tuple["Type", ...] = ()

    def __str__(self) -> str:
        if self.parameters:
            return f"{self.name}({', '.join(map(str, self.parameters))})"
        return "dyn" if self.is_variable else self.name

    @property
    def is_variable(self) -> bool:
        return self.name[0].isupper()

    @property
    def is_dynamic(self) -> bool:
        """`any` is the type of an attribute: as open as `dyn`, but a selector may return it."""
        return self.name in ("dyn", "any")


BOOL, INT, DYN, ANY = Type("bool"), Type("int"), Type("dyn"), Type("any")
_NEVER_NULL = frozenset({"bool", "int", "uint", "double", "string", "bytes", "list", "map", "type"})


def list_of(item: Type) -> Type:
    return Type("list", (item,))


def map_of(key: Type, value: Type) -> Type:
    return Type("map", (key, value))


def optional_of(value: Type) -> Type:
    return Type("optional_type", (value,))


def read_types(text: str) -> tuple[Type, ...]:
    """The types in a text such as `list(A), int`."""

    def read(words: Iterator[str]) -> tuple[Type, ...]:
        types: list[Type] = []
        for word in words:
            if word == ")":
                break
            types.append(Type(types.pop().name, read(words)) if word == "(" else Type(word))
        return tuple(types)

    return read(iter(re.findall(r"\w+|[()]", text)))


class Unifier:
    """What is known of the type variables so far. It pays its way, as types too can be made to explode."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._bound: dict[str, Type] = {}
        self._made = 0

    def fresh(self) -> Type:
        self._made += 1
        return Type(f"V{self._made}")

    def instantiate(self, types: tuple[Type, ...]) -> tuple[Type, ...]:
        """A signature, with variables of its own."""
        self._made += 1

        def rename(each: Type) -> Type:
            name = f"{each.name}{self._made}" if each.is_variable else each.name
            return Type(name, tuple(map(rename, each.parameters)))

        return tuple(map(rename, types))

    def resolve(self, given: Type, unknown: Type | None = None) -> Type:
        """With bound variables replaced, and the others too if `unknown` is given."""
        self._budget.spend(1)
        while given.name in self._bound:
            given = self._bound[given.name]
        if given.is_variable:
            return unknown or given
        return Type(given.name, tuple([self.resolve(each, unknown) for each in given.parameters]))

    def assign(self, given: tuple[Type, ...], wanted: tuple[Type, ...]) -> bool:
        """Whether each given type can stand for the wanted one. Binds variables only if all can."""
        undo: list[tuple[str, Type | None]] = []
        if len(given) == len(wanted) and all(
            self._unify(*pair, undo) for pair in zip(given, wanted, strict=True)
        ):
            return True
        for name, before in reversed(undo):
            if before is None:
                del self._bound[name]
            else:
                self._bound[name] = before
        return False

    def _unify(self, one: Type, other: Type, undo: list[tuple[str, Type | None]]) -> bool:
        self._budget.spend(1)
        if one.is_variable and not other.is_variable:
            one, other = other, one
        if other.is_variable:
            before = self._bound.get(other.name)
            if one in (other, before):
                return True
            if before is not None and not self._unify(one, before, undo):
                return False
            after = one if before is None else wider(one, before)
            if not self._mentions(after, other):
                undo.append((other.name, before))
                self._bound[other.name] = after
                return True
            return before is not None or self.resolve(one) == other
        if one.is_dynamic or other.is_dynamic:
            return True
        if "null_type" in (one.name, other.name):
            return one.name not in _NEVER_NULL and other.name not in _NEVER_NULL
        return one.name == other.name and (
            one.name == "type"
            or all(self._unify(*pair, undo) for pair in zip(one.parameters, other.parameters, strict=True))
        )

    def _mentions(self, whole: Type, variable: Type) -> bool:
        self._budget.spend(1)
        if whole.name in self._bound and whole != variable:
            return self._mentions(self._bound[whole.name], variable)
        return whole == variable or any(self._mentions(each, variable) for each in whole.parameters)


def wider(one: Type, other: Type) -> Type:
    """Of two types that unify, the one that says less."""

    def covers(wide: Type, narrow: Type) -> bool:
        if wide.is_dynamic or wide.is_variable:
            return True
        return wide.name == narrow.name and all(map(covers, wide.parameters, narrow.parameters))

    return one if covers(one, other) else other
