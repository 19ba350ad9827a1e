"""Facts about every device that are dear to work out, such as a selector's verdict: found once, then kept."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

UNKNOWN = 0

_KEPT = 256  # 160 KB each at 40,000 devices


@dataclass(slots=True)
class _Column:
    numbers: NDArray[np.int32]
    codes: dict[Hashable, int] = field(default_factory=dict)


class Columns:
    """Arrays with a number for each device, filled in as decisions ask. The longest unused goes first."""

    def __init__(self) -> None:
        self._columns: OrderedDict[Hashable, _Column] = OrderedDict()
        self._size = 0

    def numbers(self, key: Hashable) -> NDArray[np.int32]:
        """For the caller to fill in. A new device's number is `UNKNOWN`."""
        return self._column(key).numbers

    def codes(
        self, key: Hashable, wanted: NDArray[np.bool_], find: Callable[[int], Hashable]
    ) -> NDArray[np.int32]:
        """Good wherever `wanted` is true: equal where `find` gives equal values, and negative for None."""
        column = self._column(key)
        if len(column.codes) > 2 * self._size:  # most are of devices that have gone
            column.codes.clear()
            column.numbers[:] = UNKNOWN
        for index in (wanted & (column.numbers == UNKNOWN)).nonzero()[0].tolist():
            value = find(index)
            fresh = 2 * len(column.codes) + (2 if type(value) is str else 1)
            column.numbers[index] = -1 if value is None else column.codes.setdefault(value, fresh)
        return column.numbers

    def code(self, key: Hashable, value: Hashable) -> int:
        """`UNKNOWN` if no device has been found to have the value."""
        return self._column(key).codes.get(value, UNKNOWN)

    @staticmethod
    def is_text(codes: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Strings have the even codes."""
        even: NDArray[np.bool_] = codes & 1 == 0
        return even

    def forget(self, index: int) -> None:
        for column in self._columns.values():
            column.numbers[index] = UNKNOWN

    def grow(self, more: int) -> None:
        self._size += more
        for column in self._columns.values():
            column.numbers = np.pad(column.numbers, (0, more), constant_values=UNKNOWN)

    def _column(self, key: Hashable) -> _Column:
        if key not in self._columns:
            self._columns[key] = _Column(np.full(self._size, UNKNOWN, np.int32))
            if len(self._columns) > _KEPT:
                self._columns.popitem(last=False)
        self._columns.move_to_end(key)
        return self._columns[key]
