"""What an expression may cost. A step is about one operation, one list item or ten characters.

Whatever builds or walks a value pays for it first, so the budget bounds memory as well as time.
"""

from gpuslice.cel.errors import TooCostly
from gpuslice.cel.values import Opaque, Value

# Kubernetes' own limit for one evaluation, in much the same unit.
MAX_STEPS = 1_000_000


class Budget:
    __slots__ = ("left",)

    def __init__(self, steps: int) -> None:
        self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooCostly


def weight(value: Value) -> int:
    """The steps it takes to walk a value. Stops above any budget, as shared parts can make it exponential."""
    total, waiting = 0, [value]
    while waiting and total <= MAX_STEPS:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            total += len(value) // 10
        elif isinstance(value, tuple):
            total += len(value)
            waiting += value
        elif isinstance(value, dict):
            waiting += (tuple(value), tuple(value.values()))
        elif isinstance(value, Opaque):
            waiting += (getattr(value, name) for name in value.__struct_fields__)
    return total
