"""Follows the state of each claim that has a grant, and books or frees its room accordingly.

A suspended slice that keeps its right stays booked in the cluster's devices. So every search finds only
firm room, and lent room is used only by a step that opens it on purpose.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuslice.api.names import COMPUTE, MEMORY
from gpuslice.api.receipt import receipt_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.api.suspension import Suspension
from gpuslice.api.times import parse_instant
from gpuslice.scheduling.cache.reservations import Reservations
from gpuslice.scheduling.cache.slices.gpu import Capacities, Gpu, SliceOnGpu, Tenancy, roles_of, sum_of
from gpuslice.scheduling.cache.workloads import AdmittedWorkloads
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.devices import DeviceId, shares_of
from gpuslice.scheduling.cluster.resources import MEMORY as NODE_MEMORY
from gpuslice.scheduling.cluster.resources import UNIT, requests_its_memory_limit
from gpuslice.scheduling.cluster.suspension import (
    ANSWER_SECONDS,
    RUNNING,
    ClaimState,
    gpu_results,
    gpus_of,
    state_of,
)
from gpuslice.scheduling.decision import CacheChanges, Suspend
from gpuslice.scheduling.preemption.plan import footprint_of
from gpuslice.scheduling.quota.cost import CostModel, charged_allocation
from gpuslice.scheduling.quota.usage import UsageTracker, plus
from gpuslice.scheduling.reasons import ClusterEvent
from gpuslice.scheduling.workload import AdmittedWorkload, Usage


class SliceLedger:
    """Holds nothing, and does nothing, for a claim that has no grant. Claims are known by their keys."""

    def __init__(
        self,
        cluster: Cluster,
        costs: CostModel,
        usage: UsageTracker,
        workloads: AdmittedWorkloads,
        reservations: Reservations,
    ) -> None:
        self.suspended: dict[str, ResourceClaim] = {}
        self.waiting: dict[str, None] = {}
        """The suspended claims that wait to resume."""
        self.suspended_on: dict[DeviceId, dict[str, None]] = {}
        self.unread_gpus: set[DeviceId] = set()
        """The GPUs in `suspended_on` that have changed since `RoomRights` took them from here."""
        self.asked: dict[str, Suspend] = {}
        """The suspensions that were decided for pending workloads, until the watch shows their grants."""
        self._cluster, self._costs, self._usage = cluster, costs, usage
        self._workloads, self._reservations = workloads, reservations
        self._states: dict[str, ClaimState] = {}
        self._asked_at: dict[str, tuple[float, int]] = {}  # With the generation that the grant then had.
        self._deadlines: dict[str, float] = {}  # For the answers to suspensions.
        self._given_up: dict[str, int] = {}  # When the suspension that missed its deadline was decided.
        self._gpus: dict[DeviceId, Gpu] = {}
        self._events, self._changed_gpus = ClusterEvent(0), set[DeviceId]()

    # Changes.

    def set_claim(self, claim: ResourceClaim, *, assumed: bool = False) -> bool:
        """Books an allocated claim that the workloads have, and returns whether it holds something else."""
        if not (claim.status.devices or claim.key in self._states):
            return self._cluster.set_claim(claim, RUNNING)
        state = state_of(claim)
        if not assumed and self._is_written(claim, state):
            del self.asked[claim.key], self._asked_at[claim.key]
        self._set_state(claim, state := self._with_decisions(claim.key, state))
        return self._cluster.set_claim(claim, state)

    def remove_claim(self, claim: ResourceClaim) -> None:
        """Forgets a claim that the workloads no longer have."""
        self._cluster.remove_claim(claim.metadata.uid)
        if claim.key in self._states and not self._workloads.claim(claim.key):
            for table in (self.asked, self._asked_at, self._given_up):
                table.pop(claim.key, None)
            self._set_state(self.suspended.get(claim.key, claim), RUNNING)

    def ask(self, suspensions: Iterable[Suspend], now: float) -> None:
        """Counts these claims as suspending from now. One that is suspended has its new cause at once."""
        for each in suspensions:
            key = each.claim.key
            self.asked[key], self._asked_at[key] = each, (now, self.state(key).generation)
            self._read_again(key)

    def expire(self, now: float) -> None:
        """Gives up on the suspensions that have had no answer in time."""
        for key in [key for key, due in self._deadlines.items() if due <= now] if self._deadlines else ():
            self._given_up[key] = round(self._deadlines[key] - ANSWER_SECONDS)
            self.asked.pop(key, None)
            self._asked_at.pop(key, None)
            self._read_again(key)

    def workload_changed(self, old: AdmittedWorkload | None, new: AdmittedWorkload | None) -> None:
        if not (self._states or self._gpus or self._cluster.nodes.host_memory):
            return
        self._touch(claim for each in (old, new) if each for claim in each.running.claims)
        left = {claim.key: self.state(claim.key).host_memory for claim in new.running.claims} if new else {}
        for pod in new.pods if new else ():
            held = sum(left.pop(key, 0) for key in pod.claim_keys)
            held = 0 if held and requests_its_memory_limit(self._workloads.latest(pod)) else held
            if self._cluster.nodes.set_host_memory(pod.metadata.uid, held):
                self._events |= ClusterEvent.POD_REMOVED

    def forget_gpus(self) -> None:
        """Notes that the devices or the queues have changed."""
        self._gpus.clear()
        self.unread_gpus.update(self.suspended_on)

    def report(self, changes: CacheChanges) -> None:
        if self._events or self._changed_gpus:
            changes.events |= self._events
            changes.gpus |= self._changed_gpus
            self._events, self._changed_gpus = ClusterEvent(0), set()

    # Questions. The cache must be refreshed.

    def state(self, key: str) -> ClaimState:
        return self._states.get(key, RUNNING)

    def gpus_of(self, key: str) -> list[DeviceId]:
        return gpus_of(claim) if (claim := self._workloads.claim(key)) else []

    def gpu(self, device: DeviceId) -> Gpu:
        """Returns a GPU's slices with their roles, also if it is in no ResourceSlice just now."""
        if (gpu := self._gpus.get(device)) is None:
            gpu = self._read_gpu(device)
            if gpu.slices and all(each.since < math.inf for each in gpu.slices):
                self._gpus[device] = gpu
        return gpu

    def usage_of(self, key: str) -> Usage:
        """Returns what the claim is charged while it runs."""
        claim = self._workloads.claim(key)
        return self._costs.usage([charged_allocation(claim) if claim else None])

    def nominated_on(self, device: DeviceId, *, but: str = "", queue: str | None = None) -> Capacities:
        """Returns what is kept of a GPU for the nominated workloads of one queue, or of all."""
        owners = (key for key in self._reservations.nominated() if key != but)
        kept = (each for key in owners for each in self._reservations.of(key))
        plans = (e.plan for e in kept if e.plan and e.charged and queue in (None, e.charged.queue))
        taken = [footprint[device] for footprint in map(footprint_of, plans) if device in footprint]
        return sum_of(self._total(device) if each is None else each for each in taken)

    def has_host_memory_for(self, claims: Iterable[ResourceClaim]) -> bool:
        """Returns whether their nodes have the unrequested memory for these claims' GPU state."""
        nodes, needed = self._cluster.nodes, Counter[int | None]()
        for claim in claims:
            needed[nodes.find(gpu_results(claim)[0].pool)] += self.host_memory_needed(claim)
        return all(row is not None and n <= nodes.free(NODE_MEMORY)[row] for row, n in (+needed).items())

    def host_memory_needed(self, claim: ResourceClaim) -> int:
        """Returns how much more of its node's memory than its pods request a suspension would take."""
        state, workload = self.state(claim.key), self._workloads.of_claim(claim)
        if not state.activity or state.host_memory:
            return 0
        pods = [pod for pod in workload.pods if claim.key in pod.claim_keys] if workload else []
        requested = pods and all(requests_its_memory_limit(self._workloads.latest(pod)) for pod in pods)
        return 0 if requested else state.activity.host_memory

    def deadline(self, claims: Iterable[ResourceClaim]) -> float:
        """Returns when the first of these claims' suspensions is given up on."""
        return min((self._deadlines.get(each.key, math.inf) for each in claims), default=math.inf)

    def _read_again(self, key: str) -> None:
        if claim := self._workloads.claim(key):
            self._set_state(claim, state := self._with_decisions(key, state_of(claim)))
            self._cluster.set_claim(claim, state)

    def _is_written(self, claim: ResourceClaim, state: ClaimState) -> bool:
        """Returns whether the claim's grant has caught up with a decision, whatever its node then said."""
        if claim.key not in self.asked or state.generation <= (asked := self._asked_at[claim.key])[1]:
            return False
        if (written := state.suspension or state.suspending) is None:
            return state.failed >= int(asked[0]) - ANSWER_SECONDS
        return written.cause is self.asked[claim.key].cause or not written.cause.keeps_right

    def _with_decisions(self, key: str, state: ClaimState) -> ClaimState:
        """Returns the claim's state with what this leader knows, and the claim does not show."""
        failed = max(state.failed, self.state(key).failed, self._given_up.get(key, -math.inf))
        if state.suspending and state.suspending.since <= self._given_up.get(key, -math.inf):
            state = replace(state, suspending=None, activity=None)
        if asked := self.asked.get(key):
            decided = Suspension(cause=asked.cause, since=int(self._asked_at[key][0]))
            state = (
                replace(state, suspension=decided) if state.suspension else replace(state, suspending=decided)
            )
        return state if failed == state.failed else replace(state, failed=failed)

    def _set_state(self, claim: ResourceClaim, new: ClaimState) -> None:
        key = claim.key
        if new is not RUNNING and not self._workloads.claim(key):
            new = RUNNING
        old = self._states.pop(key, RUNNING)
        if new is not RUNNING:
            self._states[key] = new
        self._deadlines.pop(key, None)
        if awaited := new.suspending or (new.suspension if key in self.asked else None):
            self._deadlines[key] = awaited.since + ANSWER_SECONDS
        if new != old or key in self.suspended:
            self._touch([claim])
            self._index(claim, new)
            self._touch([claim])
        if _bears_on_room(old) != _bears_on_room(new):
            self._workloads.set_leaving(key, new.is_leaving)
            self._events |= ClusterEvent.DEVICE_FREED
        elif _bears_on_turns(old) != _bears_on_turns(new):
            self._events |= ClusterEvent.ACTIVITY_CHANGED

    def _index(self, claim: ResourceClaim, state: ClaimState) -> None:
        key = claim.key
        for device in gpus_of(before) if (before := self.suspended.pop(key, None)) else ():
            del self.suspended_on[device][key]
            if not self.suspended_on[device]:
                del self.suspended_on[device]
                self.unread_gpus.discard(device)
        self.waiting.pop(key, None)
        if state.suspension:
            self.suspended[key] = claim
            for device in gpus_of(claim):
                self.suspended_on.setdefault(device, {})[key] = None
            if state.waiting_since is not None:
                self.waiting[key] = None

    def _touch(self, claims: Iterable[ResourceClaim]) -> None:
        for device in (device for claim in claims for device in gpus_of(claim)):
            self._gpus.pop(device, None)
            if device in self.suspended_on:
                self._changed_gpus.add(device)
                self.unread_gpus.add(device)

    def _total(self, device: DeviceId) -> Capacities:
        if entry := self._cluster.devices.entry(device):
            return {each.name: each.total for each in entry.kind.capacities}
        for receipt in filter(None, map(receipt_of, self._workloads.claims_on(device[1]))):
            for each in receipt.devices:
                if each.device == device[2]:
                    return {MEMORY: each.memory * UNIT, COMPUTE: ALL_COMPUTE * UNIT}
        return {}

    def _read_gpu(self, device: DeviceId) -> Gpu:
        total, found = self._total(device), list[SliceOnGpu]()
        for claim in filter(
            None, (self._workloads.claim(e.key) for e in self._workloads.claims_on(device[1]))
        ):
            shares = [amounts for on, amounts in shares_of(gpu_results(claim)) if on == device]
            if shares and (workload := self._workloads.of_claim(claim)):
                amounts = sum_of(total if each is None else dict(each) for each in shares)
                found.append(self._slice(claim, workload, amounts))
        found.sort(key=lambda each: (not each.protected, each.since, each.claim.key))
        roles = roles_of(total, (each.tenancy for each in found))
        slices = [replace(each, role=role) for each, role in zip(found, roles, strict=True)]
        return Gpu(device, total, plus(total, sum_of(e.amounts for e in slices if e.resident), -1), slices)

    def _slice(self, claim: ResourceClaim, workload: AdmittedWorkload, amounts: Capacities) -> SliceOnGpu:
        state, queue = self.state(claim.key), workload.charged.queue
        has_obstacle = not state.suspension and state.activity is not None and bool(state.activity.obstacle)
        takes_turns = workload.charged.preemptible and not has_obstacle
        ratio = self._usage.tree.oversubscription(queue) if takes_turns else 1
        since = max(self._admitted_at(claim, workload), state.owned_since)
        return SliceOnGpu(claim, workload, state, since, Tenancy(amounts, queue, ratio, state.keeps_right))

    def _admitted_at(self, claim: ResourceClaim, workload: AdmittedWorkload) -> float:
        """Goes by the claim's own pods, which may have joined a gang late, and may outlast the others."""
        pods = (self._workloads.latest(pod) for pod in workload.pods if claim.key in pod.claim_keys)
        starts: Sequence[str] = [pod.status.start_time for pod in pods if pod.status.start_time]
        if len(workload.running.pods) < 2 and not workload.elastic:
            return max([workload.started, *map(parse_instant, starts)])
        return min(map(parse_instant, starts), default=math.inf)


def _bears_on_room(state: ClaimState) -> tuple[object, ...]:
    causes = (each and each.cause for each in (state.suspension, state.suspending))
    return *causes, state.waiting_since is None, state.over_quota, state.host_memory


def _bears_on_turns(state: ClaimState) -> tuple[object, ...] | None:
    activity = state.activity
    return (activity.idle_since is None, activity.obstacle, activity.suspended) if activity else None
