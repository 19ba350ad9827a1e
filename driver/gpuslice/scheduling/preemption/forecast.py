"""Forecasts what would be free if some workloads left, and finds the room that is free soonest."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from operator import attrgetter

import numpy as np

from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Indices, Mask, Numbers
from gpuslice.scheduling.cluster.resources import PODS, Amounts
from gpuslice.scheduling.cluster.transaction import RunningWorkload, Transaction
from gpuslice.scheduling.gang.attempt import PlacementAttempt
from gpuslice.scheduling.gang.capacity import WHOLE, FreeCapacity, free_when_empty
from gpuslice.scheduling.gang.groups import GangInfo, GangRequest, UnitGroup
from gpuslice.scheduling.gang.place import best_attempt
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.outcomes import InvalidRequest
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.preemption.domains import required_domains
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.preemption.reprieve import candidate_lists, other_workloads, own_uids, reprieve

WorkloadsByNode = Mapping[str, Collection[RunningWorkload]]

_DOMAINS_BY_FORECAST = 4  # choices of domains that are tried before the slower search on the cache itself


class Forecast:
    """Holds what some workloads take, in arrays, which is far cheaper than removing them from the cache.

    It reflects the cache as it was when the forecast was made. Workloads are known by their indices in the
    list.
    """

    def __init__(
        self, gang: GangInfo, workloads: Sequence[RunningWorkload], excluded: Mask | None = None
    ) -> None:
        self._devices = devices = gang.cluster.devices
        self.now = gang.free_capacity(excluded)
        sizes: dict[Amounts | None, int] = {None: 0}
        shares: list[int] = []
        pods: list[int] = []
        cached_pod, names = gang.cluster.nodes.pod, gang.resources
        for number, workload in enumerate(workloads):
            for pod, _ in workload.pods:
                if info := cached_pod(pod.metadata.uid):
                    pods += number, info.placed.row, *[info.requests.get(name, 0) for name in names]
            for claim in workload.claims:
                for device, amounts in devices.claim_shares(claim.metadata.uid):
                    if entry := devices.entry(device):
                        size = sizes.setdefault(amounts, len(sizes)) if entry.kind.shared else 0
                        shares += number, entry.index, size
        self._share_owner, self._device, size_of = np.array(shares, np.intp).reshape(-1, 3).T
        table = [
            [*(dict(amounts or ()).get(name, 0) for name in devices.free), WHOLE * (amounts is None)]
            for amounts in sizes
        ]
        self._amounts = np.array(table, np.float64)[size_of].T
        by_pod = np.array(pods, np.intp).reshape(-1, 2 + len(names)).T
        self._pod_owner, self._row, self._requests = by_pod[0], by_pod[1], by_pod[2:]

    def free_capacity(self, gone: Mask) -> FreeCapacity:
        """Returns what would be free on every node if the workloads in `gone` left."""
        now, shares, pods = self.now, gone[self._share_owner], gone[self._pod_owner]
        freed = [np.bincount(self._device, each * shares, len(now.kinds)) for each in self._amounts]
        resources = {
            name: free + np.bincount(self._row, each * pods, len(free))
            for (name, free), each in zip(now.resources.items(), self._requests, strict=True)
        }
        return replace(now, free=now.free + freed, resources=resources)

    def on(self, rows: Mask) -> Indices:
        """Returns the workloads that take something on these nodes, or a device that is on none."""
        reached = np.append(rows, True)[self._devices.row[self._device]]
        return np.union1d(self._pod_owner[rows[self._row]], self._share_owner[reached])

    @cached_property
    def presence(self) -> tuple[Indices, Indices]:
        """Returns each pair of a node's row and a workload that takes something there, in order."""
        rows = np.concatenate([self._row, self._devices.row[self._device]])
        numbers = np.concatenate([self._pod_owner, self._share_owner])
        size = int(numbers.max(initial=0)) + 1
        row, number = np.divmod(np.unique((rows * size + numbers)[rows >= 0]), size)
        return row, number

    def node(self, row: int) -> "NodeForecast":
        shares, pods = (self._devices.row[self._device] == row).nonzero()[0], (self._row == row).nonzero()[0]
        rows, numbers = self.presence
        numbers = numbers[rows.searchsorted(row) : rows.searchsorted(row, "right")]
        devices = np.array(sorted(entry.index for entry in self._devices.on_node.get(row, ())), np.intp)
        held = np.zeros((len(numbers), len(devices), len(self._amounts)))
        where = numbers.searchsorted(self._share_owner[shares]), devices.searchsorted(self._device[shares])
        np.add.at(held, where, self._amounts.T[shares])
        requests = np.zeros((len(numbers), len(self._requests)))
        np.add.at(requests, numbers.searchsorted(self._pod_owner[pods]), self._requests.T[pods])
        now = self.now
        resources = {name: free[row : row + 1] for name, free in now.resources.items()}
        here = FreeCapacity(
            devices, now.kinds[devices], now.free[:, None, devices], resources, _sum_over_devices
        )
        return NodeForecast(here, numbers, held.transpose(2, 0, 1).copy(), requests.T)


class NodeForecast:
    """Holds the forecast for one node: what each of its `workloads` takes there."""

    def __init__(self, now: FreeCapacity, workloads: Indices, held: Numbers, requests: Numbers) -> None:
        self.now, self.workloads = now, workloads
        self.held = held
        """The amounts of devices, by capacity, workload and device."""
        self.requests = requests
        """The pods' requests, by resource and workload."""

    def free_capacity(self, cases: Mask) -> FreeCapacity:
        """Returns what would be free in each case, which says which of the workloads have left."""
        now, gone = self.now, cases.astype(np.float64)
        freed = zip(now.resources.items(), self.requests @ gone.T, strict=True)
        resources = {name: free + more for (name, free), more in freed}
        return FreeCapacity(now.devices, now.kinds, now.free + gone @ self.held, resources, _sum_over_devices)


def _sum_over_devices(numbers: Numbers) -> Numbers:
    sums: Numbers = numbers @ np.ones(numbers.shape[-1])
    return sums


def plan_earliest_start(
    cluster: Cluster, request: GangRequest, on_node: WorkloadsByNode, end: Callable[[str], float]
) -> Plan | None:
    """Plans the room that will be free first, withholding least of what is free now.

    `end` gives a workload's expected end by its key; one that is infinite is never waited for. The plan is a
    bound on the wait, not a promise of these nodes, so it does not look for the fewest nor the nearest.
    """
    with suppress(InvalidRequest), Transaction(cluster) as transaction:
        gang = read_gang(cluster, request)
        transaction.clear(gang.movable, ())
        if not gang.might_fit(_when_empty(gang)):
            return None
        end, workloads = cache(end), _workloads_on(on_node, _names(gang, _relevant_nodes(gang)))
        with_claims = [each for each in workloads if each.claims]
        # A pod without a claim frees no device, and a cluster may have thousands. So find first when the
        # devices will be free, and look only at the pods on those nodes. That nearly always settles it.
        if len(with_claims) < len(workloads) and not gang.inter_pod:
            if (found := _devices_free_at(gang, with_claims, end)) is None:
                return None
            time, rows = found
            nearby = {*with_claims, *_workloads_on(on_node, _names(gang, rows))}
            due = [each for each in _in_order_of_end(gang, nearby, end) if end(each.key) <= time]
            if plan := _plan_when_gone(gang, Forecast(gang, due), due, np.ones(len(due), bool)):
                return plan
        for among in candidate_lists(gang, _in_order_of_end(gang, workloads, end)):
            if plan := _earliest_plan(gang, among, np.array([end(each.key) for each in among], np.float64)):
                return plan
    return None


def _in_order_of_end(
    gang: GangInfo, workloads: Iterable[RunningWorkload], end: Callable[[str], float]
) -> list[RunningWorkload]:
    """Returns the workloads that the gang may wait for, by end and then by key."""
    ending = [each for each in workloads if end(each.key) < math.inf]
    return sorted(other_workloads(gang.request, ending), key=lambda each: (end(each.key), each.key))


def _devices_free_at(
    gang: GangInfo, workloads: Iterable[RunningWorkload], end: Callable[[str], float]
) -> tuple[float, Mask] | None:
    """Returns the first time at which there might be devices for the gang, and the nodes that have them."""
    ending = _in_order_of_end(gang, workloads, end)
    forecast, ends = Forecast(gang, ending), np.array([end(each.key) for each in ending], np.float64)

    def free_at(time: float) -> FreeCapacity:
        return forecast.free_capacity(ends <= time).devices_only()

    if not (times := _times_with_room(gang, ends, free_at)):
        return None
    free = free_at(times[0])
    return times[0], np.logical_or.reduce([group.room(free) > 0 for group in gang.groups])


def _times_with_room(gang: GangInfo, ends: Numbers, free_at: Callable[[float], FreeCapacity]) -> list[float]:
    """Returns the `ends` at which the gang might fit, in order. Minus infinity stands for now."""
    times: list[float] = np.unique(np.append(ends, -math.inf)).tolist()
    return times[bisect_left(times, True, key=lambda time: gang.might_fit(free_at(time))) :]


def _earliest_plan(gang: GangInfo, workloads: Sequence[RunningWorkload], ends: Numbers) -> Plan | None:
    """Plans the room that is free first, given workloads in the order of their `ends`.

    The forecast gives a time before which there is no room. Nearly always there is room just then. Raises
    `InvalidRequest`.
    """
    forecast = Forecast(gang, workloads)
    if not (times := _times_with_room(gang, ends, lambda time: forecast.free_capacity(ends <= time))):
        return None
    plan = _plan_when_gone(gang, forecast, workloads, ends <= times[0])
    return plan or _search_later_times(gang, forecast, workloads, ends, times)


def _plan_when_gone(
    gang: GangInfo, forecast: Forecast, workloads: Sequence[RunningWorkload], due: Mask
) -> Plan | None:
    """Plans room for when the `due` workloads have left, on the nodes that the forecast names.

    Only the workloads on those nodes need be removed from the cache to try it.
    """
    if not gang.might_fit(then := forecast.free_capacity(due)):
        return None
    devices, excluded = gang.cluster.devices, gang.request.hints.excluded
    for narrowed in islice(required_domains(gang, forecast.now, then), _DOMAINS_BY_FORECAST):
        rows, gpus = _least_withheld(narrowed, forecast.now, then)
        others = np.array([kind.is_gpu for kind in devices.kinds], bool)[devices.kind] & ~gpus
        gone = [workloads[number] for number in forecast.on(rows).tolist() if due[number]]
        with Transaction(gang.cluster) as transaction:
            transaction.remove(gone)
            hints = PlacementHints(others if excluded is None else others | excluded)
            if not (attempt := best_attempt(narrowed, hints, rows)).unplaced:
                return _plan(attempt, transaction, gone)
    return None


def _plan(attempt: PlacementAttempt, transaction: Transaction, gone: Sequence[RunningWorkload]) -> Plan:
    waits_for = reprieve(attempt, transaction, gone[::-1])
    return Plan(attempt.gang.request, attempt.placements(), tuple(reversed(waits_for)))


def _search_later_times(
    gang: GangInfo,
    forecast: Forecast,
    workloads: Sequence[RunningWorkload],
    ends: Numbers,
    times: list[float],
) -> Plan | None:
    """Tries ever later times on the cache itself, and then bisects."""
    rows = np.logical_or.reduce([group.rows | gang.inter_pod for group in gang.groups])
    numbers = forecast.on(rows)
    relevant = [workloads[number] for number in numbers.tolist()]
    with Transaction(gang.cluster) as transaction:
        away = 0

        def attempt_at(step: int) -> PlacementAttempt:
            nonlocal away
            before, away = away, int(ends[numbers].searchsorted(times[step], "right"))
            transaction.remove(relevant[before:away])
            transaction.restore(relevant[away:before])
            freed = (forecast.free_capacity(ends <= times[step]).free > forecast.now.free).sum(axis=0) > 0
            return best_attempt(gang, replace(gang.request.hints, preferred=freed))

        low = high = 0
        while attempt_at(high).unplaced:
            if high == len(times) - 1:
                return None
            low, high = high + 1, min(2 * high + 1, len(times) - 1)
        attempt = attempt_at(
            bisect_left(range(high), True, low, key=lambda step: not attempt_at(step).unplaced)
        )
        return _plan(attempt, transaction, relevant[:away])


def _least_withheld(gang: GangInfo, now: FreeCapacity, then: FreeCapacity) -> tuple[Mask, Mask]:
    """Returns nodes and GPUs that will hold the gang, and of which it would need least that is free now."""
    rows, devices = np.zeros_like(gang.used_nodes), np.zeros_like(gang.gang_gpus)
    order = sorted(gang.groups, key=lambda group: (not group.pinned, -group.demand.gpu_count))
    for group in order:
        room = np.minimum(group.room(then, apart=True), len(group.units))
        chosen, gpus = _cheapest_places(gang, group, room.astype(np.intp), now, then)
        rows[chosen], devices[gpus] = True, True
        if group is not order[-1]:
            counts, requests = np.bincount(chosen, minlength=len(rows)), group.demand.requests
            left = {name: free - counts * requests.get(name, 0) for name, free in then.resources.items()}
            then = replace(then, free=np.where(devices, -np.inf, then.free), resources=left)
    return rows, devices


def _cheapest_places(
    gang: GangInfo, group: UnitGroup, room: Indices, now: FreeCapacity, then: FreeCapacity
) -> tuple[Indices, Indices]:
    """Returns a node for each unit, and their GPUs, withholding least of what is free now.

    GPUs count first, then the CPU and the rest, then compactness.
    """
    demand, devices = group.demand, gang.cluster.devices
    rows = np.repeat(np.arange(len(room)), room)
    places = np.arange(len(rows)) - (room.cumsum() - room)[rows]
    gpus, of_gpus, of_rest = np.zeros((len(rows), 0), np.intp), np.zeros(len(rows)), np.zeros(len(rows))
    if demand.gpus:
        usable = demand.gpus.shares(then, apart=True).nonzero()[0]
        usable = usable[room[devices.row[usable]] > 0]
        takes = demand.gpus.takes[:, devices.kind[usable]]
        after = then.free[:, usable]
        # The largest part of any capacity that a share needs beyond what will be given back.
        beyond = np.maximum(takes - (after - now.free[:, usable]), 0) / np.maximum(after, 1)
        withheld = beyond.max(axis=0) * (now.free[-1, usable] > 0)
        order = np.lexsort((withheld, devices.row[usable]))
        starts = devices.row[usable[order]].searchsorted(rows) + places * demand.gpu_count
        picked = order[starts[:, None] + np.arange(demand.gpu_count)]
        gpus, of_gpus = usable[picked], withheld[picked].sum(axis=1).round(5)
    for name, amount in demand.requests.items():
        freed = (then.resources[name] - now.resources[name])[rows]
        of_rest += np.clip(places + 1 - freed / amount, 0, 1)
    best = np.lexsort((-room[rows], of_rest.round(5), of_gpus))[: len(group.units)]
    return rows[best], gpus[best].ravel()


def fits_when_empty(cluster: Cluster, request: GangRequest, on_node: WorkloadsByNode) -> bool:
    """Returns whether the gang would fit if every other workload left.

    Its own pods and claims stay, and so may any pod that it has an affinity to.
    """
    with suppress(InvalidRequest), Transaction(cluster) as transaction:
        gang = read_gang(cluster, request)
        transaction.clear(gang.movable, ())
        if not gang.might_fit(capacity := _when_empty(gang)):
            return False
        own = own_uids(request)
        for rows in _nodes_to_empty(gang, capacity):
            names = _names(gang, rows)
            # Sorted, so that nothing depends on the order of a set.
            for among in candidate_lists(gang, sorted(_workloads_on(on_node, names), key=attrgetter("key"))):
                with Transaction(cluster) as emptied:
                    pods = (pod.metadata.uid for each in among for pod, node in each.pods if node in names)
                    claims = (
                        claim.metadata.uid
                        for each in among
                        for claim in each.claims
                        if claim.status.allocation and (claim.status.allocation.node_name or "") in names
                    )
                    emptied.clear((u for u in pods if u not in own), (u for u in claims if u not in own))
                    if not best_attempt(gang, within=rows).unplaced:
                        return True
    return False


def _nodes_to_empty(gang: GangInfo, emptied: FreeCapacity) -> Iterator[Mask]:
    """Yields ever more nodes that might hold the gang, and at last all that matter."""
    for narrowed in islice(required_domains(gang, gang.free_capacity(), emptied), _DOMAINS_BY_FORECAST):
        yield from (_likeliest_nodes(narrowed, emptied, times) for times in (1, 8))
    yield _relevant_nodes(gang)


def _when_empty(gang: GangInfo) -> FreeCapacity:
    return free_when_empty(gang.cluster, gang.resources, gang.gang_gpus)


def _relevant_nodes(gang: GangInfo) -> Mask:
    """Returns the nodes whose workloads could be in the gang's way."""
    everywhere = gang.inter_pod or bool(gang.cluster.devices.attached)
    rows: Mask = np.logical_or.reduce([gang.used_nodes & False, *(group.rows for group in gang.groups)])
    return rows | everywhere


def _likeliest_nodes(gang: GangInfo, emptied: FreeCapacity, times: int) -> Mask:
    """Returns, for each group, nodes with `times` the room that the gang needs, and few pods to remove."""
    rows, pods = np.zeros_like(gang.used_nodes), emptied.resources[PODS] - gang.cluster.nodes.free(PODS)
    gpu_count = sum(len(group.units) * group.demand.gpu_count for group in gang.groups)
    for group in gang.groups:
        room = group.room(emptied)
        count = max(len(group.units), gpu_count / group.demand.gpu_count if group.demand.gpu_count else 0)
        order = np.lexsort((pods, -np.minimum(room, count)))[: np.count_nonzero(room)]
        rows[order[: room[order].cumsum().searchsorted(count * times) + 1]] = True
    return rows


def _names(gang: GangInfo, rows: Mask) -> set[str]:
    """Returns the nodes' names, and the empty name, which stands for a claim that is tied to no node."""
    return {"", *map(gang.cluster.nodes.name, rows.nonzero()[0].tolist())}


def _workloads_on(on_node: WorkloadsByNode, names: Iterable[str]) -> set[RunningWorkload]:
    return set[RunningWorkload]().union(*(on_node.get(name, ()) for name in names))
