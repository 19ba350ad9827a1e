"""Works out what a request takes from a device, and a pod from a node, as Kubernetes does.

Amounts of a device's capacity are whole billionths, the finest a quantity can be, so that sums are exact and
quick.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from gpuslice.api.core import Container, ContainerStatus, Pod, Resources
from gpuslice.api.meta import Taint
from gpuslice.api.names import COMPUTE, DRIVER
from gpuslice.api.quantity import Quantity, format_quantity, milli, parse_quantity
from gpuslice.api.resource import Capacity

Amounts = tuple[tuple[str, int], ...]

UNIT = 10**9


def billionths(value: Fraction) -> int:
    return value.numerator * UNIT // value.denominator


@lru_cache(maxsize=4096)
def parse_amount(quantity: Quantity) -> int:
    return billionths(parse_quantity(quantity))


@lru_cache(maxsize=4096)
def format_amount(number: int) -> str:
    return format_quantity(Fraction(number, UNIT))


@dataclass(frozen=True, slots=True)
class DeviceCapacity:
    """Describes one capacity of a device, with its request policy."""

    name: str
    total: int
    default: int
    valid_values: tuple[int, ...] = ()
    minimum: int = 0
    maximum: int | None = None
    step: int = 0

    def rounded(self, asked: int) -> int | None:
        """Returns the smallest valid amount that is no less than `asked`, if there is one."""
        if self.valid_values:
            return min((value for value in self.valid_values if value >= asked), default=None)
        given = max(asked, self.minimum)
        if self.step:
            given += (self.minimum - given) % self.step
        return given if self.maximum is None or given <= self.maximum else None


def read_capacity(name: str, capacity: Capacity) -> DeviceCapacity:
    total, policy = parse_amount(capacity.value), capacity.request_policy
    if policy is None:
        return DeviceCapacity(name, total, default=total)
    default = total if policy.default is None else parse_amount(policy.default)
    bounds = policy.valid_range
    if bounds is None:
        return DeviceCapacity(
            name, total, default, valid_values=tuple(map(parse_amount, policy.valid_values))
        )
    maximum = None if bounds.max is None else parse_amount(bounds.max)
    return DeviceCapacity(
        name,
        total,
        default,
        minimum=parse_amount(bounds.min or 0),
        maximum=maximum,
        step=parse_amount(bounds.step or 0),
    )


@dataclass(frozen=True, slots=True, eq=False)
class DeviceKind:
    """Describes devices that answer every capacity request and toleration alike, such as a GPU model.

    The cache keeps one object for each kind, so kinds compare by identity, and a request is worked out once
    for each.
    """

    number: int
    driver: str
    shared: bool
    capacities: tuple[DeviceCapacity, ...]
    taints: tuple[Taint, ...]

    @property
    def is_gpu(self) -> bool:
        return self.driver == DRIVER

    def total(self, name: str) -> int:
        return next((capacity.total for capacity in self.capacities if capacity.name == name), 0)


@lru_cache(maxsize=8192)
def consumption(kind: DeviceKind, asked: Amounts) -> Amounts | None:
    """Returns what one share takes of every capacity, or None if even an idle device could not give it.

    A device that cannot be shared is taken whole, so there the request only filters, and the result is empty.
    """
    wanted = dict(asked)
    taken = []
    for capacity in kind.capacities:
        given = capacity.rounded(wanted.pop(capacity.name)) if capacity.name in wanted else capacity.default
        if given is None or given > capacity.total:
            return None
        taken.append((capacity.name, given))
    if wanted:
        return None
    return tuple(taken) if kind.shared else ()


@lru_cache(maxsize=8192)
def gpu_fractions(kind: DeviceKind, amounts: Amounts) -> tuple[float, float]:
    """Returns amounts as fractions of a GPU's memory and compute, for scoring. Other devices count as 0."""
    if not kind.is_gpu:
        return 0.0, 0.0
    given = dict(amounts)
    memory, compute = (
        given[name] / total if name in given and (total := kind.total(name)) else 1.0
        for name in (MEMORY, COMPUTE)
    )
    return memory, compute


CPU, MEMORY, PODS = "cpu", "memory", "pods"

# Amounts are cut off here, far above any machine's, so that sums of them fit in 64 bits.
_MAX_AMOUNT = 1 << 52

_Millis = dict[str, int]
_thousandths = lru_cache(maxsize=4096)(milli)


def effective_requests(pod: Pod) -> dict[str, int]:
    """Returns a pod's requests that are not zero: CPU in thousandths, all others in whole units.

    That is the pod's peak, over its init containers in turn and then its main ones, with the sidecars started
    so far. Pod-level requests replace the containers', and overhead comes on top.
    """
    spec, status = pod.spec, pod.status
    statuses = {each.name: each for each in status.container_statuses + status.init_container_statuses}
    refused = any(
        each.type == "PodResizePending" and each.reason == "Infeasible" for each in status.conditions
    )
    sidecars: _Millis = {}
    starting: _Millis = {}
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars = _sum((sidecars, _container_requests(container, statuses.get(container.name), refused)))
        else:
            starting = _max((starting, _sum((sidecars, _read(container.resources.requests)))))
    running = _sum(
        (sidecars, *(_container_requests(each, statuses.get(each.name), refused) for each in spec.containers))
    )
    total = _sum((_max((starting, running)) | _read(spec.resources.requests), _read(spec.overhead)))
    return _in_units(total, _MAX_AMOUNT)


def requests_its_memory_limit(pod: Pod) -> bool:
    """Returns whether the pod's limits keep all the memory that it can use within what it requests."""
    sidecars = tuple(each for each in pod.spec.init_containers if each.restart_policy == "Always")

    def is_fixed(resources: Resources) -> bool:
        limit = _read(resources.limits or {}).get(MEMORY, 0)
        return 0 < limit <= _read(resources.requests).get(MEMORY, 0)

    containers = pod.spec.containers + sidecars
    return is_fixed(pod.spec.resources) or all(is_fixed(each.resources) for each in containers)


def node_allocatable(allocatable: Mapping[str, Quantity]) -> dict[str, int]:
    """Returns a node's allocatable resources, in the units of `effective_requests`."""
    return _in_units(_read(allocatable), _MAX_AMOUNT - 1)


def host_ports(pod: Pod) -> frozenset[tuple[str, int, str]]:
    """Returns the protocol, port and address of each of a pod's host ports.

    The address is empty for all addresses. Init containers that end hold no port.
    """
    sidecars = tuple(each for each in pod.spec.init_containers if each.restart_policy == "Always")
    return frozenset(
        (port.protocol or "TCP", port.host_port, "" if port.host_ip == "0.0.0.0" else port.host_ip)
        for container in pod.spec.containers + sidecars
        for port in container.ports
        if port.host_port > 0
    )


def _container_requests(
    container: Container, status: ContainerStatus | None, resize_refused: bool
) -> _Millis:
    """Returns a container's requests: during a resize, the larger of the old and the new."""
    wanted = _read(container.resources.requests)
    if status is None or status.resources is None:
        return wanted
    granted = _max((_read(status.resources.requests), _read(status.allocated_resources)))
    return granted if resize_refused else _max((wanted, granted))


def _read(quantities: Mapping[str, Quantity]) -> _Millis:
    return {name: _thousandths(quantity) for name, quantity in quantities.items()}


def _in_units(amounts: _Millis, ceiling: int) -> dict[str, int]:
    return {
        name: min(amount if name == CPU else -(-amount // 1000), ceiling)
        for name, amount in amounts.items()
        if amount > 0
    }


def _sum(parts: Iterable[_Millis]) -> _Millis:
    total: _Millis = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def _max(parts: Iterable[_Millis]) -> _Millis:
    peak: _Millis = {}
    for part in parts:
        for name, amount in part.items():
            peak[name] = max(peak.get(name, 0), amount)
    return peak
