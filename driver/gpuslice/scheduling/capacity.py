"""What a capacity request comes to on a kind of device: Kubernetes' defaults and rounding.

Amounts are whole billionths, the finest a quantity can be, so that the books are exact and quick.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from gpuslice.api.meta import Taint
from gpuslice.api.names import COMPUTE, DRIVER, MEMORY
from gpuslice.api.quantity import Quantity, format_quantity, parse_quantity
from gpuslice.api.resource import Capacity

Amounts = tuple[tuple[str, int], ...]

UNIT = 10**9


def billionths(value: Fraction) -> int:
    return value.numerator * UNIT // value.denominator


@lru_cache(maxsize=4096)
def amount(quantity: Quantity) -> int:
    return billionths(parse_quantity(quantity))


@lru_cache(maxsize=4096)
def spelled(number: int) -> str:
    return format_quantity(Fraction(number, UNIT))


@dataclass(frozen=True, slots=True)
class Supply:
    """One capacity of a device, with its request policy."""

    name: str
    total: int
    default: int
    choices: tuple[int, ...] = ()
    least: int = 0
    most: int | None = None
    step: int = 0

    def rounded(self, asked: int) -> int | None:
        """The smallest valid amount that is no less than `asked`, if there is one."""
        if self.choices:
            return min((choice for choice in self.choices if choice >= asked), default=None)
        given = max(asked, self.least)
        if self.step:
            given += (self.least - given) % self.step
        return given if self.most is None or given <= self.most else None


def read_supply(name: str, capacity: Capacity) -> Supply:
    total, policy = amount(capacity.value), capacity.request_policy
    if policy is None:
        return Supply(name, total, default=total)
    default = total if policy.default is None else amount(policy.default)
    bounds = policy.valid_range
    if bounds is None:
        return Supply(name, total, default, choices=tuple(map(amount, policy.valid_values)))
    most = None if bounds.max is None else amount(bounds.max)
    return Supply(
        name, total, default, least=amount(bounds.min or 0), most=most, step=amount(bounds.step or 0)
    )


@dataclass(frozen=True, slots=True, eq=False)
class Kind:
    """What devices have in common that answer every capacity request and toleration alike: a GPU model.

    The books keep one of each, so kinds compare by identity, and a request is worked out once for each.
    """

    number: int
    driver: str
    shared: bool
    supplies: tuple[Supply, ...]
    taints: tuple[Taint, ...]

    @property
    def is_gpu(self) -> bool:
        return self.driver == DRIVER

    def total(self, name: str) -> int:
        return next((supply.total for supply in self.supplies if supply.name == name), 0)


@lru_cache(maxsize=8192)
def consumption(kind: Kind, asked: Amounts) -> Amounts | None:
    """What one share takes of every capacity; None if even an idle device of this kind could not give it.

    A device that cannot be shared is taken whole, so there the request only filters, and this is empty.
    """
    wanted = dict(asked)
    taken = []
    for supply in kind.supplies:
        given = supply.rounded(wanted.pop(supply.name)) if supply.name in wanted else supply.default
        if given is None or given > supply.total:
            return None
        taken.append((supply.name, given))
    if wanted:
        return None
    return tuple(taken) if kind.shared else ()


@lru_cache(maxsize=8192)
def gpu_fractions(kind: Kind, amounts: Amounts) -> tuple[float, float]:
    """Amounts as parts of a GPU's memory and of its compute, for scoring. Other devices count as nothing."""
    if not kind.is_gpu:
        return 0.0, 0.0
    given = dict(amounts)
    memory, compute = (
        given[name] / total if name in given and (total := kind.total(name)) else 1.0
        for name in (MEMORY, COMPUTE)
    )
    return memory, compute
