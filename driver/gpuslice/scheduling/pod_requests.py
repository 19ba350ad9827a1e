"""What a pod takes from its node, as kube-scheduler counts it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from gpuslice.api.core import Container, ContainerStatus, Pod
from gpuslice.api.quantity import Quantity, milli

CPU, MEMORY, PODS = "cpu", "memory", "pods"

# Amounts are cut off here, far above any machine's, so that sums of them fit in 64 bits.
_HUGE = 1 << 52

_Amounts = dict[str, int]
_thousandths = lru_cache(maxsize=4096)(milli)


def effective_requests(pod: Pod) -> dict[str, int]:
    """By resource, leaving out zeros: CPU in thousandths, all others in whole units.

    That is the pod's peak, over its init containers in turn and then its main ones, with the sidecars
    started so far. Pod-level requests replace the containers', and overhead comes on top.
    """
    spec, status = pod.spec, pod.status
    statuses = {each.name: each for each in status.container_statuses + status.init_container_statuses}
    refused = any(
        each.type == "PodResizePending" and each.reason == "Infeasible" for each in status.conditions
    )
    sidecars: _Amounts = {}
    starting: _Amounts = {}
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars = _sum((sidecars, _held(container, statuses.get(container.name), refused)))
        else:
            starting = _max((starting, _sum((sidecars, _read(container.resources.requests)))))
    running = _sum((sidecars, *(_held(each, statuses.get(each.name), refused) for each in spec.containers)))
    total = _sum((_max((starting, running)) | _read(spec.resources.requests), _read(spec.overhead)))
    return _in_units(total, _HUGE)


def offered(allocatable: Mapping[str, Quantity]) -> dict[str, int]:
    """A node's allocatable resources, in the units of `effective_requests`."""
    return _in_units(_read(allocatable), _HUGE - 1)


def host_ports(pod: Pod) -> frozenset[tuple[str, int, str]]:
    """Protocol, port and address, which is empty for all addresses. Init containers that end hold none."""
    sidecars = tuple(each for each in pod.spec.init_containers if each.restart_policy == "Always")
    return frozenset(
        (port.protocol or "TCP", port.host_port, "" if port.host_ip == "0.0.0.0" else port.host_ip)
        for container in pod.spec.containers + sidecars
        for port in container.ports
        if port.host_port > 0
    )


def _held(container: Container, status: ContainerStatus | None, resize_refused: bool) -> _Amounts:
    """While a resize is under way a container holds the larger of its old and new requests."""
    wanted = _read(container.resources.requests)
    if status is None or status.resources is None:
        return wanted
    granted = _max((_read(status.resources.requests), _read(status.allocated_resources)))
    return granted if resize_refused else _max((wanted, granted))


def _read(quantities: Mapping[str, Quantity]) -> _Amounts:
    return {name: _thousandths(quantity) for name, quantity in quantities.items()}


def _in_units(amounts: _Amounts, ceiling: int) -> dict[str, int]:
    return {
        name: min(amount if name == CPU else -(-amount // 1000), ceiling)
        for name, amount in amounts.items()
        if amount > 0
    }


def _sum(parts: Iterable[_Amounts]) -> _Amounts:
    total: _Amounts = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def _max(parts: Iterable[_Amounts]) -> _Amounts:
    peak: _Amounts = {}
    for part in parts:
        for name, amount in part.items():
            peak[name] = max(peak.get(name, 0), amount)
    return peak
