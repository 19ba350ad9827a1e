"""Holds everything that a decision reads: what the watches show, plus decisions still being written.

One task changes the cache. It collects what each change means for the queue in `CacheChanges`, and calls no
one back. Nothing here outlives a leader's term.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.meta import pod_option
from gpuslice.api.names import QUEUE
from gpuslice.api.pod_options import GangId
from gpuslice.api.policy import PodDisruptionBudget
from gpuslice.api.queue import GPUQueue
from gpuslice.api.receipt import receipt_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.roles import role_of
from gpuslice.api.share import as_resized
from gpuslice.scheduling.cache.borrowers import BorrowerAffinity
from gpuslice.scheduling.cache.budgets import DisruptionBudgets
from gpuslice.scheduling.cache.describing import WorkloadDescriber
from gpuslice.scheduling.cache.eviction_order import EvictionOrder
from gpuslice.scheduling.cache.evictions import EvictionLog
from gpuslice.scheduling.cache.movable import MovableWorkloads
from gpuslice.scheduling.cache.moves import Moves
from gpuslice.scheduling.cache.replacements import Replacements
from gpuslice.scheduling.cache.replicas import Replicas
from gpuslice.scheduling.cache.reservations import Reservations
from gpuslice.scheduling.cache.runs import RunReports
from gpuslice.scheduling.cache.slices.ledger import SliceLedger
from gpuslice.scheduling.cache.slices.rights import RoomRights
from gpuslice.scheduling.cache.unmovable import UnmovableSlices
from gpuslice.scheduling.cache.workloads import AdmittedWorkloads, Regrouping, WorkloadChange, name_of
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.decision import (
    CacheChanges,
    Preempt,
    Reservation,
    ReservationKind,
)
from gpuslice.scheduling.gang.groups import GangInfo, GangMember, GangRequest
from gpuslice.scheduling.gang.membership import ScheduledMember
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.preemption.plan import Plan
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.quota.past import Past
from gpuslice.scheduling.quota.tree import QueueTree
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.reasons import ClusterEvent, Code, Reason, Status
from gpuslice.scheduling.workload import (
    AdmittedWorkload,
    Bypass,
    QueueUsage,
    Workload,
)


class Cache:
    """Holds the nodes and devices, the admitted workloads, each queue's usage, and the reserved room."""

    def __init__(self, config: SchedulerConfig, cluster: Cluster | None = None) -> None:
        self.config = config
        self.cluster = cluster or Cluster(config.drivers)
        self.costs = CostModel(self.cluster)
        self.usage = UsageTracker()
        self.workloads = AdmittedWorkloads(self.costs, self.usage, config.exit_timeout)
        self.reservations = Reservations(self.workloads, self.usage)
        self.replacements = Replacements(self.workloads, self.reservations, self.costs)
        self.borrowers = BorrowerAffinity(self.cluster.devices)
        self.eviction_order = EvictionOrder(self.workloads, self.usage)
        self.evictions = EvictionLog(self.workloads, self.cluster.nodes)
        self.unmovable = UnmovableSlices(self.cluster.devices, self.costs, self.usage, config)
        self.replicas = Replicas(self.costs)
        self.budgets = DisruptionBudgets()
        self.movable = MovableWorkloads(config, self.budgets)
        self.moves = Moves(self.reservations)
        self.slices = SliceLedger(self.cluster, self.costs, self.usage, self.workloads, self.reservations)
        self.rights = RoomRights(
            self.slices, self.cluster.devices, self.workloads, self.usage, self.eviction_order
        )
        self.describe = WorkloadDescriber(
            self.costs, self.usage, self.reservations, self.replacements, self.moves
        ).describe
        self.quick_checks: dict[Hashable, GangInfo] = {}
        """A place to keep what `lacks_room` has read of each hash, emptied when the inventory changes."""
        self._assumed_nodes: dict[str, str] = {}  # By the pod's uid.
        self._assumed_claims: set[str] = set()
        self._runs = RunReports(self.costs, self.usage)
        self._changes = CacheChanges()

    # What the watches show.

    def set_pod(self, pod: Pod, *, existed: bool = False) -> None:
        if pod.spec.node_name:
            self._assumed_nodes.pop(pod.metadata.uid, None)
            self.evictions.pod_left(pod.metadata.uid, bound=True)
            self.moves.read_request(pod)
        if node := self.node_of(pod):
            changed = self.cluster.nodes.set_pod(pod, node)
            self.workloads.set_pod(pod, node, resized=changed)
            if changed:
                self.notify(ClusterEvent.POD_ADDED)
                if existed:  # It may have moved, shrunk or been relabelled.
                    self.notify(ClusterEvent.POD_REMOVED)

    def remove_pod(self, pod: Pod, *, completed: bool = False) -> None:
        self.evictions.pod_left(pod.metadata.uid, bound=False)
        self.moves.forget_request(pod)
        self._remove_pod(pod, completed)

    def _remove_pod(self, pod: Pod, completed: bool = False) -> None:
        self._assumed_nodes.pop(pod.metadata.uid, None)
        self.workloads.remove_pod(pod.metadata.uid, completed=completed)
        if self.cluster.nodes.remove_pod(pod.metadata.uid):
            self.notify(ClusterEvent.POD_REMOVED)

    def set_claim(self, claim: ResourceClaim) -> bool:
        """Counts an allocated claim, and returns whether it now holds something else."""
        self.workloads.set_claim(as_resized(claim))
        return self.slices.set_claim(claim, assumed=self.is_assumed(claim))

    def remove_claim(self, claim: ResourceClaim) -> None:
        self.workloads.remove_claim(claim)
        self.slices.remove_claim(claim)
        self.notify(ClusterEvent.DEVICE_FREED)

    def set_queues(self, queues: Iterable[GPUQueue]) -> None:
        old, new = self.usage.tree, QueueTree(queues)
        self.usage.set_tree(new)
        self._changes.policies |= new.policies_changed_since(old)
        for queue in {queue for queue, _ in old.max_run_times.items() ^ new.max_run_times.items()}:
            self._changes.run_limits.add(queue)
            self._changes.runs += self._runs.again(self.workloads, queue)
        self.unmovable.quotas_changed(self.workloads.by_key.values())
        self.workloads.quotas_changed()
        self.eviction_order.quotas_changed()
        self.rights.quotas_changed()
        self.notify(ClusterEvent.INVENTORY_CHANGED)

    def set_past(self, past: Past) -> None:
        if self.usage.set_past(past):
            self.notify(ClusterEvent.DEVICE_FREED)

    def set_budget(self, budget: PodDisruptionBudget) -> None:
        if self.budgets.set(budget):
            self.notify(ClusterEvent.BUDGET_LOOSENED)

    def remove_budget(self, budget: PodDisruptionBudget) -> None:
        self.budgets.remove(budget)
        self.notify(ClusterEvent.BUDGET_LOOSENED)

    def notify(self, event: ClusterEvent) -> None:
        """Records an event. Whoever changes the inventory in `cluster` must call this."""
        self._changes.events |= event
        if ClusterEvent.INVENTORY_CHANGED in event:
            self.costs.forget_estimates()
            self.quick_checks.clear()
            self.movable.inventory_changed()
            self.slices.forget_gpus()
            self.workloads.reprice()

    # Decisions, which count at once and are written afterwards.

    def assume(self, workload: Workload, placements: Sequence[Placed]) -> None:
        """Counts a workload as running, until its pods are bound or forgotten and its claims confirmed.

        The `refresh` that follows must be given the workload's key.
        """
        self.release(workload.key)
        if workload.bypass is Bypass.MOVED and self.moves.arrived(workload, placements[0]):
            self.notify(ClusterEvent.DEVICE_FREED)
        self.evictions.admitted(workload, (placed.node for placed in placements))
        for member, placed in zip(workload.members, placements, strict=True):
            self.assume_pod(member.pod, placed.node)
            for claim in member.claims:
                if allocation := placed.allocations.get(claim.metadata.uid):
                    status = msgspec.structs.replace(claim.status, allocation=allocation)
                    self.assume_claim(msgspec.structs.replace(claim, status=status))

    def assume_pod(self, pod: Pod, node: str) -> None:
        if not pod.spec.node_name:
            self._assumed_nodes[pod.metadata.uid] = node
        self.set_pod(pod)

    def forget_pod(self, pod: Pod) -> None:
        """Stops counting a pod that was assumed. A pod that is bound stays."""
        if pod.metadata.uid in self._assumed_nodes:
            self._remove_pod(pod)

    def assume_claim(self, claim: ResourceClaim) -> None:
        """Counts the claim as it is given, whatever the watch says, until `confirm_claim`."""
        self._assumed_claims.add(claim.metadata.uid)
        self.set_claim(claim)

    def confirm_claim(self, claim: ResourceClaim, latest: ResourceClaim | None) -> None:
        """Goes back to the `latest` claim of that name, which by now must include the write's outcome."""
        self._assumed_claims.remove(claim.metadata.uid)
        if not (latest and latest.metadata.uid == claim.metadata.uid and latest.status.allocation):
            self.remove_claim(claim)
        elif self.set_claim(latest):
            self.notify(ClusterEvent.DEVICE_FREED)

    def nominate(self, workload: Workload, decision: Preempt, now: float) -> None:
        """Keeps the room for the workload, and counts its victims as terminating."""
        if workload.key not in self.reservations and self.reservations.contested_by(workload):
            self.notify(ClusterEvent.DEVICE_FREED)  # It may have taken their room, so they must look again.
        self.reservations.nominate(workload.key, decision.reservation)
        if decision.victims and (plan := decision.reservation.plan):
            self.evictions.record(workload, plan, (each.key for each in decision.victims), now)
        self.moves.begin(workload.key, decision.places, now)
        self._mark_evicting(decision.victims, now, decision.max_grace_period)
        self.slices.ask(decision.suspensions, now)

    def eviction_failed(
        self, key: str, staying: Sequence[AdmittedWorkload], causes: Mapping[str, str], now: float
    ) -> None:
        """Counts these victims as staying, and has the workload tried again. `causes` say why some stay."""
        message = "it has a right to room that others hold, but they cannot be evicted yet: "
        self._mark_evicting(staying, None)
        self.moves.cancel(key, staying, now)
        self.reservations.eviction_failed(key, causes, message + next(iter(causes.values())), now)
        for workload in filter(None, (each.workload for each in self.reservations.of(key))):
            self.evictions.eviction_failed(workload, (each.key for each in staying))
        self.notify(ClusterEvent.DEVICE_FREED)

    def drop_nomination(self, workload: Workload, status: Status) -> None:
        """Releases what was nominated for a workload that now waits for another reason.

        If a victim has overstayed, the workload still goes first, so as to have that room when it is free.
        """
        if status.code is Code.NO_ROOM and self.evictions.awaits_victims(workload):
            if self.reservations.of(workload.key):
                self.notify(ClusterEvent.DEVICE_FREED)
            self.reservations.nominate(workload.key, None)
            return
        self.reserve(workload.key, ())
        if status.code is not Code.INADMISSIBLE and status.reason is not Reason.EVICTION_BLOCKED:
            self.release(workload.key)

    def release(self, key: str) -> None:
        """Drops all that is kept for a pending workload."""
        self.reservations.blocked.pop(key, None)
        self.reserve(key, ())

    def reserve(self, owner: str | GangId, reservations: Sequence[Reservation]) -> None:
        """Makes these reservations all that the owner has."""
        if self.reservations.replace(owner, reservations):
            self.notify(ClusterEvent.DEVICE_FREED)

    # Catching up.

    def refresh(self, now: float, *, new_key: str = "", max_steps: float = math.inf) -> bool:
        """Works in the changes noted so far, and returns False if it stopped early with more to do.

        A workload that has just been assumed keeps its key as `new_key`.
        Nothing may be decided unless it has returned True since the last change.
        """
        if self.moves.expire(now):
            self.notify(ClusterEvent.DEVICE_FREED)
        self.slices.expire(now)
        while (max_steps := max_steps - 1) >= 0:
            if (namespaces := self.usage.check_namespace()) is not None:
                self._changes.namespaces.update(namespaces)
                for namespace in namespaces:
                    self.workloads.move(namespace)
            elif (step := self.workloads.step(now, new_key)) is not None:
                self._follow(step, now)
            else:
                return True
        return False

    def take_changes(self) -> CacheChanges:
        changes, self._changes = self._changes, CacheChanges()
        changes.errors += self.workloads.errors
        self.workloads.errors.clear()
        self.slices.report(changes)
        return changes

    # Questions.

    def node_of(self, pod: Pod) -> str | None:
        """Returns the node on which the pod is bound or assumed."""
        return pod.spec.node_name or self._assumed_nodes.get(pod.metadata.uid)

    def is_assumed(self, claim: ResourceClaim) -> bool:
        return claim.metadata.uid in self._assumed_claims

    def queue_charged(self, pod: Pod, claims: Sequence[ResourceClaim]) -> str:
        """Returns the queue that a pod counts against, even if the pod has gone."""
        if receipt := next(filter(None, map(receipt_of, claims)), None):
            return self.usage.queue_or_default(pod.metadata.namespace, receipt.queue)
        if admitted := self.workloads.of_pod(pod):
            return admitted.charged.queue
        return self.usage.queue_or_default(pod.metadata.namespace, pod_option(pod, QUEUE))

    def describe_again(self, workload: Workload) -> Workload:
        return self.describe(workload.key, workload.members, workload.scheduled, resumes=workload.resumes)

    def replacement_for(self, gang: GangId, lost: ScheduledMember) -> Reservation | None:
        """Returns what keeps a lost member's room for its successor, unless we have had it evicted."""
        if self.workloads.is_evicting(lost.pod):
            return None
        allocations = {c.metadata.uid: c.status.allocation for c in lost.claims if c.status.allocation}
        request = GangRequest(
            (GangMember(lost.pod, lost.claims),), self.config.placement, self.config.drivers
        )
        plan = Plan(request, (Placed(node=lost.node, allocations=allocations),), ())
        charged = QueueUsage(
            self.queue_charged(lost.pod, lost.claims), self.costs.usage(allocations.values())
        )
        return Reservation(
            gang,
            ReservationKind.REPLACEMENT,
            plan,
            charged=charged,
            replaces=lost.claims,
            role=role_of(lost.pod),
        )

    def _mark_evicting(
        self, victims: Sequence[AdmittedWorkload], now: float | None, max_grace_period: float | None = None
    ) -> None:
        for pod in (pod for victim in victims for pod in victim.pods):
            self.workloads.mark_evicting(pod, now, max_grace_period)

    def _follow(self, step: Regrouping, now: float) -> None:
        whole = partial(self._follow_whole, now=now)
        for changes, follow in ((step.indexed, self._follow_workload), (step.wholes, whole)):
            for change in changes:
                either = change.new or change.old
                assert either is not None
                try:
                    follow(change, either)
                except Exception as error:
                    self._changes.errors.append((name_of(either.running), error))

    def _follow_workload(self, change: WorkloadChange, either: AdmittedWorkload) -> None:
        old, new, _ = change
        for each in filter(None, (old, new)):
            self.eviction_order.workload_changed(each)
            self.rights.workload_changed(each)
        self.slices.workload_changed(old, new)
        states = [self.slices.state(claim.key) for claim in either.running.claims]
        is_running = not any(each.suspension or each.suspending for each in states)
        if self.movable.update(either.key, new, is_running=is_running) and old:
            self.notify(ClusterEvent.DEVICE_FREED)  # It has just been marked movable.
        if old and (gang := self.workloads.elastic_gangs.get(either.key)) and gang.spares_any_of(old):
            self.notify(ClusterEvent.DEVICE_FREED)  # A member that had to stay can now be evicted.
        borrows = self.usage.borrows(either.charged.queue)
        if either.running.claims or (old and old.running.claims):
            self.borrowers.update(either.key, new, borrows)
            self.unmovable.update(either.key, new if all(each.keeps_right for each in states) else None)
            self.replicas.update(either.key, new)
        would_borrow = borrows or either.charged.queue in self.workloads.suspended
        if would_borrow and new and new.charged.usage != (old and old.charged.usage):
            self.notify(ClusterEvent.QUOTA_BORROWED)

    def _follow_whole(self, change: WorkloadChange, either: AdmittedWorkload, now: float) -> None:
        old, new, completed = change
        if either.running.claims or (old and old.running.claims):
            self._changes.charges.append((old, new))
        if run := self._runs.follow(either.key, new, completed, now):
            self._changes.runs.append(run)
