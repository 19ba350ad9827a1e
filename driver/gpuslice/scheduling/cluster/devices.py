"""Caches the devices that ResourceSlices publish, and the shares of them that claims are allocated.

Each device has a `DeviceEntry`, which is exact and authoritative, and an index into some arrays, with which a
decision filters and scores every device at once. Allocations are kept apart from slices, so either may come
first, and a slice that vanishes for a while frees nothing.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpuslice.api.meta import Taint
from gpuslice.api.resource import Attribute, Device, ResourceSlice, Result
from gpuslice.api.share import held_capacity
from gpuslice.cel.selector import DeviceView, view
from gpuslice.scheduling.cluster.columns import DeviceColumns, NodeGpuSums
from gpuslice.scheduling.cluster.nodes import Nodes
from gpuslice.scheduling.cluster.pools import (
    CounterId,
    NodeScope,
    Pool,
    PoolId,
    assemble_pool,
    check_quantities,
    counters_consumed,
    node_scope_of,
)
from gpuslice.scheduling.cluster.resources import (
    Amounts,
    DeviceKind,
    billionths,
    gpu_fractions,
    read_capacity,
)

DeviceId = tuple[str, str, str]  # driver, pool, device
DeviceShare = tuple[DeviceId, Amounts | None]  # None is the whole device

_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")


@dataclass(slots=True, eq=False)
class DeviceEntry:
    """Describes a published device.

    `taken` means allocated whole, and `free` is what a shared device has left.
    """

    id: DeviceId
    index: int
    device: Device
    kind: DeviceKind
    node_scope: NodeScope
    view: DeviceView
    counters: tuple[tuple[CounterId, int], ...]
    order: tuple[str, int] = ("", 0)
    in_use: bool = False
    taken: bool = False
    free: dict[str, int] = field(default_factory=dict)
    left: float = 0

    @property
    def pool(self) -> PoolId:
        return self.id[:2]

    def attribute(self, name: str) -> Attribute | None:
        """Returns an attribute by its fully qualified name.

        An attribute that is published without a domain is in its driver's.
        """
        domain, _, short = name.partition("/")
        attributes = self.device.attributes
        return attributes.get(name) or (attributes.get(short) if domain == self.id[0] else None)


class Devices:
    """Holds every device, also in arrays by `DeviceEntry.index`. Their spare places are not `live`."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._slices: dict[PoolId, dict[str, ResourceSlice]] = {}
        self._pool_of_slice: dict[str, PoolId] = {}
        self._pool_entries: dict[PoolId, dict[str, DeviceEntry]] = {}
        self._kinds: dict[object, DeviceKind] = {}
        self._shares: dict[str, tuple[DeviceShare, ...]] = {}
        self._consumers: dict[DeviceId, list[tuple[str, Amounts | None]]] = {}
        self._spare: list[int] = []

        self.pools: dict[PoolId, Pool] = {}
        self.invalid_pools: dict[PoolId, Pool] = {}
        self.counters_left: dict[PoolId, dict[CounterId, int]] = {}
        self.kinds: list[DeviceKind] = []
        self.entries: dict[int, DeviceEntry] = {}
        self.on_node: dict[int, list[DeviceEntry]] = {}
        self.attached: dict[NodeScope, list[DeviceEntry]] = {}  # devices that are not local to one node
        self.by_node = NodeGpuSums()
        self.columns = DeviceColumns()

        self.live: NDArray[np.bool_] = np.zeros(0, bool)
        self.pool_valid: NDArray[np.bool_] = np.zeros(0, bool)  # its pool has no problem
        self.taken: NDArray[np.bool_] = np.zeros(0, bool)
        self.counters_exhausted: NDArray[np.bool_] = np.zeros(
            0, bool
        )  # others have used up its shared counters
        self.row: NDArray[np.intp] = np.zeros(0, np.intp)  # its node's; -1 if it has none of its own
        self.kind: NDArray[np.intp] = np.zeros(0, np.intp)
        self.free: dict[str, NDArray[np.float64]] = {}
        # For scoring: the parts of a GPU's memory and compute that are left. Zero for other devices.
        self.memory_left: NDArray[np.float64] = np.zeros(0)
        self.compute_left: NDArray[np.float64] = np.zeros(0)

    def entry(self, device: DeviceId) -> DeviceEntry | None:
        return self._pool_entries.get(device[:2], {}).get(device[2])

    def set_slice(self, resource_slice: ResourceSlice) -> bool:
        name, spec = resource_slice.metadata.name, resource_slice.spec
        pool = (spec.driver, spec.pool.name)
        old = self._slices.get(pool, {}).get(name)
        if old and (old.spec, old.unknown_fields) == (spec, resource_slice.unknown_fields):
            return False
        check_quantities(resource_slice)
        if old is None:
            self.remove_slice(name)  # it may have been in another pool
        self._pool_of_slice[name] = pool
        self._slices.setdefault(pool, {})[name] = resource_slice
        self._rebuild(pool)
        return True

    def remove_slice(self, name: str) -> bool:
        pool = self._pool_of_slice.pop(name, None)
        if pool is None:
            return False
        del self._slices[pool][name]
        self._rebuild(pool)
        return True

    def set_allocation(self, uid: str, results: Iterable[Result]) -> bool:
        """Makes these results the claim's whole allocation, and returns whether that is a change."""
        new = tuple(shares_of(results))
        if new == self.claim_shares(uid):
            return False
        self.set_shares({uid: new})
        return True

    def claim_shares(self, uid: str) -> tuple[DeviceShare, ...]:
        return self._shares.get(uid, ())

    def set_shares(self, changes: Mapping[str, tuple[DeviceShare, ...]]) -> None:
        """Replaces the shares of many claims, by uid. Each device, node and pool is updated once."""
        touched: dict[DeviceId, list[tuple[str, Amounts | None]]] = {}
        for uid, new in changes.items():
            for device, _ in self._shares.pop(uid, ()):
                touched.setdefault(device, [])
            for device, amounts in new:
                touched.setdefault(device, []).append((uid, amounts))
            if new:
                self._shares[uid] = new
        rows = set()
        for device, added in touched.items():
            if (
                consumers := [each for each in self._consumers.pop(device, ()) if each[0] not in changes]
                + added
            ):
                self._consumers[device] = consumers
            if entry := self.entry(device):
                self._update_free(entry)
                rows.add(int(self.row[entry.index]))
        for row in rows - {-1}:
            self._sum_node(row)
        for pool in {device[:2] for device in touched} & self.counters_left.keys():
            self._update_counters(pool)

    def overcommitted(self, ignored: Container[str] = ()) -> list[frozenset[str]]:
        groups = [
            frozenset(uid for uid, _ in consumers if uid not in ignored)
            for device, consumers in self._consumers.items()
            if self._exceeded(device, consumers) and self._exceeded(device, consumers, ignored)
        ]
        for pool, left in self.counters_left.items():
            groups += [
                frozenset(
                    uid
                    for entry in self._pool_entries[pool].values()
                    if counter in dict(entry.counters)
                    for uid, _ in self._consumers.get(entry.id, ())
                )
                for counter, number in left.items()
                if number < 0
            ]
        return list(dict.fromkeys(groups))

    def _exceeded(
        self, device: DeviceId, consumers: list[tuple[str, Amounts | None]], ignored: Container[str] = ()
    ) -> bool:
        entry = self.entry(device)
        free = entry.free if entry else {}
        if ignored:
            given_back = [each for uid, amounts in consumers if uid in ignored for each in amounts or ()]
            free = {name: left + sum(n for of, n in given_back if of == name) for name, left in free.items()}
            consumers = [each for each in consumers if each[0] not in ignored]
        is_exclusive = (entry and not entry.kind.shared) or any(amounts is None for _, amounts in consumers)
        return (len(consumers) > 1 and is_exclusive) or min(free.values(), default=0) < 0

    def _rebuild(self, pool_id: PoolId) -> None:
        """Brings a pool's entries into line with its slices. An unchanged device keeps its entry."""
        old = self._pool_entries.pop(pool_id, {})
        for table in (self.pools, self.invalid_pools, self.counters_left):
            table.pop(pool_id, None)
        if self._slices[pool_id]:
            pool = self.pools[pool_id] = assemble_pool(self._slices[pool_id].values())
            self._pool_entries[pool_id] = self._add_pool_entries(pool_id, pool, old)
            if pool.problem:
                self.invalid_pools[pool_id] = pool
            elif pool.counters:
                self._update_counters(pool_id)
        else:
            del self._slices[pool_id]
        for entry in old.values():
            self._drop(entry)

    def _add_pool_entries(
        self, pool_id: PoolId, pool: Pool, old: dict[str, DeviceEntry]
    ) -> dict[str, DeviceEntry]:
        """Returns the pool's entries by name, and removes from `old` those that it keeps."""
        entries: dict[str, DeviceEntry] = {}
        for each in pool.slices:
            for position, device in enumerate(each.spec.devices):
                if device.name in entries:
                    continue
                node_scope, kept = node_scope_of(each.spec, device), old.get(device.name)
                if kept and (kept.device, kept.node_scope) == (device, node_scope):
                    entry = old.pop(device.name)
                    entry.device, entry.view = device, view(pool_id[0], device)  # lets the old slice go
                else:
                    entry = self._add((*pool_id, device.name), device, node_scope)
                entry.order = (each.metadata.name, position)
                self.pool_valid[entry.index], self.counters_exhausted[entry.index] = not pool.problem, False
                entries[device.name] = entry
        return entries

    def _add(self, device_id: DeviceId, device: Device, node_scope: NodeScope) -> DeviceEntry:
        if not self._spare:
            self._grow()
        index, driver = self._spare.pop(), device_id[0]
        kind = self._kind(driver, device)
        entry = DeviceEntry(
            device_id, index, device, kind, node_scope, view(driver, device), counters_consumed(device)
        )
        self.entries[index] = entry
        row = self._nodes.row(node_scope.node_name) if node_scope.node_name else -1
        self.live[index], self.row[index], self.kind[index] = True, row, kind.number
        (self.on_node.setdefault(row, []) if row >= 0 else self.attached.setdefault(node_scope, [])).append(
            entry
        )
        for column in self.free.values():
            column[index] = 0
        self.columns.forget(index)
        self._update_free(entry)
        if row >= 0:
            self._sum_node(row)
        return entry

    def _drop(self, entry: DeviceEntry) -> None:
        index = entry.index
        if entry.node_scope.node_name:
            row = int(self.row[index])
            self.on_node[row].remove(entry)
            self._sum_node(row)
            if not self.on_node[row]:
                del self.on_node[row]
                self._nodes.release(entry.node_scope.node_name)
        else:
            self.attached[entry.node_scope].remove(entry)
            if not self.attached[entry.node_scope]:
                del self.attached[entry.node_scope]
        del self.entries[index]
        self.live[index], self.row[index] = False, -1
        self.memory_left[index] = self.compute_left[index] = 0
        self._spare.append(index)

    def _grow(self) -> None:
        size = len(self.live)
        more = max(16, size // 8)
        for name in (
            "live",
            "pool_valid",
            "taken",
            "counters_exhausted",
            "row",
            "kind",
            "memory_left",
            "compute_left",
        ):
            setattr(self, name, np.pad(getattr(self, name), (0, more)))
        self.row[size:] = -1
        self.free = {name: np.pad(column, (0, more)) for name, column in self.free.items()}
        self.columns.grow(more)
        self._spare = list(reversed(range(size, size + more)))

    def _kind(self, driver: str, device: Device) -> DeviceKind:
        capacities = tuple(read_capacity(name, device.capacity[name]) for name in sorted(device.capacity))
        taints = tuple(
            Taint(key=taint.key, value=taint.value, effect=taint.effect)
            for taint in device.taints
            if taint.effect in _BLOCKING_EFFECTS
        )
        fields = (driver, device.allow_multiple_allocations, capacities, taints)
        key = (fields, device.attributes.get("productName"))  # two models of one size are scarce apart
        if key not in self._kinds:
            self.kinds.append(DeviceKind(len(self.kinds), *fields))
            self._kinds[key] = self.kinds[-1]
            for capacity in capacities if device.allow_multiple_allocations else ():
                self.free.setdefault(capacity.name, np.zeros(len(self.live)))
        return self._kinds[key]

    def _update_free(self, entry: DeviceEntry) -> None:
        """Works out what a device has left from the shares that are allocated on it."""
        kind, index = entry.kind, entry.index
        consumers = self._consumers.get(entry.id, ())
        entry.in_use = bool(consumers)
        entry.taken = any(amounts is None or not kind.shared for _, amounts in consumers)
        entry.free = {capacity.name: capacity.total for capacity in kind.capacities if kind.shared}
        for _, amounts in consumers:
            for name, number in amounts or ():
                if name in entry.free:
                    entry.free[name] -= number
        self.taken[index] = entry.taken
        for name, number in entry.free.items():
            self.free[name][index] = number
        left = gpu_fractions(kind, tuple(entry.free.items()))
        self.memory_left[index], self.compute_left[index] = (0, 0) if entry.taken or min(left) <= 0 else left
        entry.left = 0 if entry.taken else max(0, min(left))

    def _sum_node(self, row: int) -> None:
        self.by_node.set(
            row, ((each.left, each.kind.number) for each in self.on_node[row] if each.kind.is_gpu)
        )

    def _update_counters(self, pool: PoolId) -> None:
        """Works out what a pool's counters have left. A device that many share consumes them once."""
        left = self.counters_left[pool] = dict(self.pools[pool].counters)
        entries = self._pool_entries[pool].values()
        for entry in entries:
            for counter, number in entry.counters if entry.in_use else ():
                left[counter] -= number
        for entry in entries:
            short = any(number > left[counter] for counter, number in entry.counters)
            self.counters_exhausted[entry.index] = short and not entry.in_use


def shares_of(results: Iterable[Result]) -> Iterator[DeviceShare]:
    """Yields the device and the amounts that each result takes. Admin access takes nothing."""
    for result in results:
        if not result.admin_access:
            held = held_capacity(result)
            amounts = None if held is None else tuple((name, billionths(held[name])) for name in sorted(held))
            yield (result.driver, result.pool, result.device), _interned(amounts)


@lru_cache(maxsize=4096)
def _interned(amounts: Amounts | None) -> Amounts | None:
    """Returns one copy of equal amounts, since thousands of claims take the same."""
    return amounts
