"""Counts the GPUs that each queue ties up with slices which can be neither moved nor reclaimed.

A slice of a fifth of a GPU is charged a fifth, but keeps that whole GPU from everyone else's whole-GPU work.
So guarantees that add up to the cluster's size are possible only while such slices stay together. A
whole GPU counts as a slice too, since it may be of a model that is guaranteed to others. So does a suspended
slice, for as long as it keeps its right.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuslice.api.core import Pod
from gpuslice.api.names import DRIVER
from gpuslice.scheduling.cache.movable import obstacle
from gpuslice.scheduling.cluster.columns import UNKNOWN
from gpuslice.scheduling.cluster.devices import DeviceId, Devices, shares_of
from gpuslice.scheduling.cluster.labels import Mask, Numbers
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.quota.tree import Quota
from gpuslice.scheduling.quota.usage import UsageTracker, of_model, plus
from gpuslice.scheduling.workload import AdmittedWorkload, Usage

_LOAD, _HOLDERS = "guaranteed load", "unmovable slices"  # The keys of device columns.
_LOAD_UNIT = 1000  # billionths, so that a load fits in a column

K = TypeVar("K")
_Holder = tuple[str, bool]  # a queue, and whether its guarantee covers the slice


class _Share(NamedTuple):
    device: DeviceId
    product: str
    gpus: int
    unmovable: bool


class _Entry(NamedTuple):
    queue: str
    usage: Usage
    shares: tuple[_Share, ...]


@dataclass(slots=True)
class _QueueSlices:
    """Holds a queue's workloads, oldest first, and the sums of those unmovable slices that are covered."""

    covered: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    borrowed: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    covered_usage: Usage = field(default_factory=dict)
    borrowed_usage: Usage = field(default_factory=dict)
    slices: Counter[tuple[DeviceId, str]] = field(default_factory=Counter)
    slice_usage: Counter[str] = field(default_factory=Counter)
    gpus: Counter[str] = field(default_factory=Counter)
    """The GPUs that the slices are on, by product, in billionths."""


class UnmovableSlices:
    """Keeps the counts up to date, and does nothing while no queue has a guarantee.

    It takes a guarantee to cover the work that it heard of first. That only guides placement: it never
    decides who may be evicted.
    """

    def __init__(
        self, devices: Devices, costs: CostModel, usage: UsageTracker, config: SchedulerConfig
    ) -> None:
        self._devices, self._costs, self._usage, self._config = devices, costs, usage, config
        self.guaranteed: dict[str, int] = {}
        """The sum of all guarantees for each model that one names. The empty name is for all of them."""
        self._whole_gpus = 0
        self._entries: dict[str, _Entry] = {}
        self._queues: dict[str, _QueueSlices] = {}
        self._overhead: defaultdict[str, dict[str, int]] = defaultdict(dict)  # By model, and then by queue.
        self._load: Counter[DeviceId] = Counter()
        self._holders: dict[DeviceId, Counter[_Holder]] = {}
        self._combinations: Counter[frozenset[_Holder]] = Counter()

    def is_unmovable(self, pods: Iterable[Pod], *, preemptible: bool) -> bool:
        stays = (obstacle(pod, (), self._config) for pod in pods)
        return not (self._config.consolidation and preemptible) or any(stays)

    def update(self, key: str, workload: AdmittedWorkload | None) -> None:
        if not self.guaranteed:
            return
        old, new = self._entries.pop(key, None), self._entry(workload) if workload else None
        covered = False
        if old:
            own = self._queues[old.queue]
            self._count(old, covered := key in own.covered, -1)
            if not (new and new.queue == old.queue):  # Otherwise it keeps its place.
                del (own.covered if covered else own.borrowed)[key]
                covered = False
        if new:
            own = self._queues.setdefault(new.queue, _QueueSlices())
            self._entries[key] = (own.covered if covered else own.borrowed)[key] = new
            self._count(new, covered, 1)
        for queue in {each.queue for each in (old, new) if each}:
            self._recount(queue)

    def quotas_changed(self, running: Collection[AdmittedWorkload]) -> None:
        """Follows the new guarantees. It reads all that runs only when the first guarantee appears."""
        tree, was_counting = self._usage.tree, bool(self.guaranteed)
        for key in [] if tree.has_guarantees else list(self._entries):
            self.update(key, None)
        self._overhead.clear()
        self._whole_gpus = sum(quota.guarantee // UNIT for quota in tree.own.values())
        sums = Counter({"": sum(quota.guarantee for quota in tree.own.values())})
        for quota in tree.own.values():
            sums.update(quota.by_model)
        self.guaranteed = +sums
        for queue in list(self._queues):
            self._recount(queue)
        if self.guaranteed and not was_counting:
            for workload in sorted(running, key=lambda each: each.started):
                self.update(workload.key, workload)

    def others_have_whole_gpus(self, queue: str) -> bool:
        """Returns whether any other queue is guaranteed a GPU or more."""
        return self._whole_gpus > self._usage.tree.own[queue].guarantee // UNIT

    def needed_by_others(self, queue: str, model: str) -> int:
        """Returns the GPUs that other queues need to have their guarantees, as their slices now lie."""
        overhead, own = self._overhead[model], _guarantee(self._usage.tree.own[queue], model)
        return self.guaranteed[model] - own + sum(overhead.values()) - overhead.get(queue, 0)

    def needed_by(self, queue: str, model: str, more_gpus: int = 0, more_usage: int = 0) -> int:
        """Returns the GPUs under a queue's unmovable slices, plus the rest of its guarantee in whole ones.

        Room that is left beside the slices is not counted on, since others' work may be there.
        """
        guarantee = _guarantee(self._usage.tree.own[queue], model)
        gpus, usage = self.held_by(queue, model)
        gpus, usage = gpus + more_gpus, usage + more_usage
        if not gpus:
            return guarantee
        of_parents = 0 if model else max(0, usage - guarantee)  # Their guarantees are counted already.
        return gpus + UNIT * math.ceil(max(0, guarantee - usage) / UNIT) - of_parents

    def held_by(self, queue: str, model: str = "") -> tuple[int, int]:
        """Returns the GPUs that a queue's covered, unmovable slices are on, and what those are charged."""
        own = self._queues.get(queue)
        return (of_model(own.gpus, model), of_model(own.slice_usage, model)) if own else (0, 0)

    def queues_under(self, quota: Quota) -> set[str]:
        """Returns those queues at or below this quota that have GPUs."""
        own = self._usage.tree.own
        return {name for name in self._queues if name in own and quota in own[name].lineage()}

    def gpus_of(self, queues: Collection[str], *, covered: Collection[bool] = (True, False)) -> Mask:
        """Returns the GPUs on which these queues have unmovable slices."""
        columns, codes = self._devices.columns, self._holder_codes()
        wanted = {(queue, each) for queue in queues for each in covered}
        found = [columns.code(_HOLDERS, each) for each in self._combinations if not wanted.isdisjoint(each)]
        return np.isin(codes, found) & self._devices.live

    def tied_up(self) -> Mask:
        """Returns the GPUs that have any queue's covered, unmovable slices."""
        columns, codes = self._devices.columns, self._holder_codes()
        found = [columns.code(_HOLDERS, each) for each in self._combinations if any(c for _, c in each)]
        return np.isin(codes, found) & self._devices.live

    def room_without_borrowers(self) -> Numbers:
        """Returns the part of each GPU that no guarantee's work holds."""
        devices = self._devices
        column = devices.columns.numbers(_LOAD)
        for index in (devices.live & (column == UNKNOWN)).nonzero()[0].tolist():
            column[index] = 1 + self._load[devices.entries[index].id] // _LOAD_UNIT
        return 1 - (column - 1) * (_LOAD_UNIT / UNIT)

    def _holder_codes(self) -> NDArray[np.int32]:
        entries = self._devices.entries
        return self._devices.columns.codes(
            _HOLDERS, self._devices.live, lambda at: frozenset(self._holders.get(entries[at].id, ())) or None
        )

    def _entry(self, workload: AdmittedWorkload) -> _Entry | None:
        charged, shares = workload.charged, []
        if workload.gone_by is not None or not charged.in_full:
            return None
        unmovable = self.is_unmovable(workload.pods, preemptible=charged.preemptible)
        for allocation in filter(None, (claim.status.allocation for claim in workload.running.claims)):
            ours = (each for each in shares_of(allocation.devices.results) if each[0][0] == DRIVER)
            for (device, amounts), cost in zip(ours, self._costs.costs([allocation]), strict=True):
                is_mig = amounts is None and cost.gpus < UNIT
                shares.append(_Share(device, cost.product, cost.gpus, unmovable and not is_mig))
        return _Entry(charged.queue, charged.in_full, tuple(shares))

    def _recount(self, queue: str) -> None:
        """Moves the line between covered and borrowed work to where the guarantee now puts it."""
        own, quota = self._queues[queue], self._usage.tree.own.get(queue)
        while own.covered and not self._covers(quota, own, {}):
            key, entry = own.covered.popitem()
            own.borrowed[key] = entry
            own.borrowed.move_to_end(key, last=False)
            self._count(entry, True, -1)
            self._count(entry, False, 1)
        while own.borrowed and self._covers(quota, own, next(iter(own.borrowed.values())).usage):
            key, entry = own.borrowed.popitem(last=False)
            own.covered[key] = entry
            self._count(entry, False, -1)
            self._count(entry, True, 1)
        for model in self.guaranteed:
            self._overhead[model].pop(queue, None)
            if quota and own.slices:
                self._overhead[model][queue] = self.needed_by(queue, model) - _guarantee(quota, model)
        if not (own.covered or own.borrowed):
            del self._queues[queue]

    def _covers(self, quota: Quota | None, own: _QueueSlices, more: Usage) -> bool:
        if quota is None:
            return False
        above = quota.parent.lineage() if quota.parent else ()
        return not quota.borrowed(plus(own.covered_usage, more)) or any(
            not each.borrowed(plus(plus(self._usage.used[each], own.borrowed_usage, -1), more))
            for each in above
        )

    def _count(self, entry: _Entry, covered: bool, times: int) -> None:
        own, devices = self._queues[entry.queue], self._devices
        if covered:
            own.covered_usage = plus(own.covered_usage, entry.usage, times)
        else:
            own.borrowed_usage = plus(own.borrowed_usage, entry.usage, times)
        for device, product, gpus, unmovable in entry.shares:
            if covered:
                _add(self._load, device, gpus * times)
            if unmovable:
                self._count_holder(device, (entry.queue, covered), times)
            if covered and unmovable:
                _add(own.slice_usage, product, gpus * times)
                was_there = (gpu := (device, product)) in own.slices
                _add(own.slices, gpu, times)
                _add(own.gpus, product, UNIT * ((gpu in own.slices) - was_there))
            if published := devices.entry(device):
                for key in (_LOAD, _HOLDERS):
                    devices.columns.numbers(key)[published.index] = UNKNOWN

    def _count_holder(self, device: DeviceId, holder: _Holder, times: int) -> None:
        holders = self._holders.pop(device, None) or Counter()
        if holders:
            _add(self._combinations, frozenset(holders), -1)
        _add(holders, holder, times)
        if holders:
            _add(self._combinations, frozenset(holders), 1)
            self._holders[device] = holders


def _guarantee(quota: Quota, model: str) -> int:
    return quota.by_model.get(model, 0) if model else quota.guarantee


def _add(counter: Counter[K], key: K, amount: int) -> None:
    """Adds to a count, and forgets it when it comes to nothing."""
    counter[key] += amount
    if not counter[key]:
        del counter[key]
