"""Evaluates label selectors, over one object or over thousands at once."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuslice.api.meta import LabelSelector, Requirement

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
Numbers = NDArray[np.float64]
Requirements = tuple[Requirement, ...]
Labels = Mapping[str, str]
V = TypeVar("V", bound=Hashable)
N = TypeVar("N", bound=np.generic)

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_INDEXED_KEYS = 128


def equalities(labels: Labels) -> Requirements:
    return tuple(Requirement(key=key, operator="In", values=(value,)) for key, value in labels.items())


def requirements(selector: LabelSelector | None) -> Requirements | None:
    """Returns a selector in hashable form. None selects nothing, and an empty tuple selects everything."""
    return None if selector is None else equalities(selector.match_labels) + selector.match_expressions


def selects(selector: Requirements | None, labels: Labels) -> bool:
    return selector is not None and all(_satisfies(each, labels.get(each.key)) for each in selector)


def _satisfies(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator, requirement.values:
        case "In", values:
            return value in values
        case "NotIn", values:
            return value not in values
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case ("Gt" | "Lt") as operator, (bound,) if value and all(map(_INTEGER.fullmatch, (value, bound))):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False


def grown(array: NDArray[N], length: int) -> NDArray[N]:
    """Returns the array itself if it is that long, or else a copy with zeros and room to spare."""
    if length <= len(array):
        return array
    return np.concatenate((array, np.zeros(max(length, 16), array.dtype)))


class Column(Generic[V]):
    """Stores one value or None for each row, as small integers that numpy can compare and count."""

    def __init__(self, values: Iterable[V | None] = ()) -> None:
        self._fill(values)

    def _fill(self, values: Iterable[V | None]) -> None:
        self._code_of: dict[V | None, int] = {None: 0}
        self._codes = np.array([self._code(value) for value in values], np.intp)
        self._length = len(self._codes)

    def _code(self, value: V | None) -> int:
        return self._code_of.setdefault(value, len(self._code_of))

    @property
    def codes(self) -> NDArray[np.intp]:
        """Returns each row's code. Equal values have equal codes, all below `distinct`, and None has 0."""
        return self._codes[: self._length]

    @property
    def distinct(self) -> int:
        return len(self._code_of)

    def set(self, row: int, value: V | None) -> None:
        if self.distinct > 2 * self._length + 16:  # Forget the values that no row has any more.
            known = list(self._code_of)
            self._fill([known[code] for code in self.codes])
        self._length = max(self._length, row + 1)
        self._codes = grown(self._codes, self._length)
        self._codes[row] = self._code(value)

    def among(self, values: Iterable[V]) -> Mask:
        wanted = np.zeros(self.distinct, np.bool_)
        wanted[[self._code_of[value] for value in values if value in self._code_of]] = True
        return wanted[self.codes]

    def where(self, test: Callable[[V | None], bool]) -> Mask:
        """Returns the rows whose values pass `test`, which is called once for each distinct value."""
        return np.fromiter(map(test, self._code_of), np.bool_, self.distinct)[self.codes]


def satisfying(column: Column[str], requirement: Requirement) -> Mask:
    match requirement.operator:
        case "In":
            return column.among(requirement.values)
        case "NotIn":
            return ~column.among(requirement.values)
        case "Exists":
            return column.codes > 0
        case "DoesNotExist":
            return ~(column.codes > 0)
    return column.where(lambda value: _satisfies(requirement, value))


class LabelIndex:
    """Indexes the labels of many objects by row. A key gets its column when a selector first names it."""

    def __init__(self) -> None:
        self._labels: list[Labels] = []
        self._columns: dict[str, Column[str]] = {}

    def set(self, row: int, labels: Labels) -> None:
        """Sets the labels of an existing row, or of the next one."""
        self._labels[row : row + 1] = [labels]
        for key, column in self._columns.items():
            column.set(row, labels.get(key))

    def of(self, row: int) -> Labels:
        return self._labels[row]

    def column(self, key: str) -> Column[str]:
        column = self._columns.pop(key, None) or Column(labels.get(key) for labels in self._labels)
        self._columns[key] = column
        if len(self._columns) > _INDEXED_KEYS:
            del self._columns[next(iter(self._columns))]
        return column

    def rows_by_value(self, key: str) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, labels in enumerate(self._labels):
            if key in labels:
                rows.setdefault(labels[key], []).append(row)
        return rows

    def select(self, selector: Requirements | None) -> Mask:
        mask = np.full(len(self._labels), selector is not None)
        for requirement in selector or ():
            mask &= satisfying(self.column(requirement.key), requirement)
            if not mask.any():
                break
        return mask
