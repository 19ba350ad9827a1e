"""Groups the pods and claims that hold room into admitted workloads, and charges each to its queue.

An admitted workload is whatever must go together: a pod, the pods of a gang, and those that share a claim,
with all their claims. So a claim is charged once, however many use it. A gang's elastic members are then set
apart. A change is noted at once and worked in by `step`, so that a large gang is not counted again for each
member, and no change blocks for long.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuslice.api import names
from gpuslice.api.core import Pod
from gpuslice.api.meta import pod_option
from gpuslice.api.owners import grace_period
from gpuslice.api.pod_options import GangId, same_pod_options
from gpuslice.api.receipt import receipt_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.stuck_pods import was_deleted_before_its_claim
from gpuslice.api.times import parse_instant
from gpuslice.scheduling.cache.elastic import ElasticGangs
from gpuslice.scheduling.cache.index import WorkloadIndex
from gpuslice.scheduling.cache.parts import Stage, facts_of, parts_of, sizes_of, ties_of
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.cluster.suspension import gpu_results, state_of
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.elastic import Minimum
from gpuslice.scheduling.quota.cost import UNKNOWN_PRODUCT, CostModel, fail_safe_usage, usage_by_queue
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import AdmittedWorkload, QueueUsage


class WorkloadChange(NamedTuple):
    old: AdmittedWorkload | None
    new: AdmittedWorkload | None
    completed: bool = False
    """Whether the last of its pods to go ended by itself."""


class Regrouping(NamedTuple):
    """Lists what one change did to the workloads in the index, and to the same with each gang as one."""

    indexed: Sequence[WorkloadChange] = ()
    wholes: Sequence[WorkloadChange] = ()


class AdmittedWorkloads(WorkloadIndex):
    """Keeps the index true. A workload that provokes a bug is still counted, as far as it can be read."""

    def __init__(self, costs: CostModel, usage: UsageTracker, exit_timeout: float) -> None:
        super().__init__(usage)
        self.errors: list[tuple[str, Exception]] = []
        self._costs, self._exit_timeout = costs, exit_timeout
        self._gangs = ElasticGangs(costs, self._unused_key)
        self._pods: dict[str, tuple[Pod, str]] = {}  # By uid.
        self._claims: dict[str, ResourceClaim] = {}  # By key.
        self._tied: dict[Hashable, list[str]] = {}  # The uids of pods, by their gang or by a claim's key.
        self._by_namespace: dict[str, dict[str, None]] = {}
        self._by_decision: dict[str, set[str]] = {}  # The keys of claims, by the decision on their receipts.
        self._evicting: dict[str, float] = {}
        self._leaving: set[str] = set()  # The keys of claims that are being suspended for other work.
        self._completed: set[str] = set()
        self._stranded: set[str] = set()
        self._unpriced: set[str] = set()
        self._moving: OrderedDict[str, None] = OrderedDict()
        self._stale: OrderedDict[str, None] = OrderedDict()

    def set_pod(self, pod: Pod, node: str, *, resized: bool = False) -> None:
        """Notes a pod that is bound or assumed. `resized` says that what it takes of its node has changed."""
        uid = pod.metadata.uid
        if was_deleted_before_its_claim(pod):  # It uses no claim, and nobody is to count on its leaving.
            self.remove_pod(uid)
            return
        old = self._pods.get(uid)
        self._pods[uid] = pod, node
        if (
            old is None
            or resized
            or facts_of(*old) != facts_of(pod, node)
            or not same_pod_options(old[0], pod)
        ):
            self._retie(uid, set(self._ties(old[0]) if old else ()), set(self._ties(pod)))
        elif pod.spec.node_name != old[0].spec.node_name and self._is_in_elastic_gang(uid):
            self._stale[uid] = None  # Until it was bound, it was the first to go.
        elif (workload := self.of_pod(pod)) and len(workload.running.pods) == 1:
            workload.running.pods = (self._pods[uid],)  # Or else every pod would be in memory twice.

    def remove_pod(self, uid: str, *, completed: bool = False) -> None:
        if old := self._pods.pop(uid, None):
            self._retie(uid, set(self._ties(old[0])), set())
            if self._evicting.pop(uid, None) is None and completed:
                self._completed.add(uid)

    def set_claim(self, claim: ResourceClaim) -> None:
        """Notes a claim that is allocated or assumed."""
        old = self._claims.get(claim.key)
        self._claims[claim.key] = claim
        if (
            old is None
            or old.status.allocation != claim.status.allocation
            or sizes_of(old) != sizes_of(claim)
        ):
            self._stale[claim.key] = None
            self._index_decision(old, claim)
        elif (workload := self.of_claim(claim)) and len(workload.running.claims) == 1:
            workload.running.claims = (claim,)

    def remove_claim(self, claim: ResourceClaim) -> None:
        if (old := self._claims.get(claim.key)) and old.metadata.uid == claim.metadata.uid:
            del self._claims[claim.key]
            self._index_decision(old, None)
            self._stale[claim.key] = None

    def mark_evicting(self, pod: Pod, now: float | None, max_grace_period: float | None = None) -> None:
        """Counts a pod as terminating from `now`, ahead of its eviction. None takes that back."""
        if placed := self._pods.get(uid := pod.metadata.uid):
            before = set(self._ties(placed[0]))
            self._evicting.pop(uid, None)
            if now is not None:
                self._evicting[uid] = now + grace_period(pod, max_grace_period)
            self._retie(uid, before, set(self._ties(placed[0])))

    def set_leaving(self, claim: str, is_leaving: bool) -> None:
        """Notes a change in a claim's suspension, and whether it is now being suspended for other work."""
        (self._leaving.add if is_leaving else self._leaving.discard)(claim)
        self._stale[claim] = None

    def set_minimum(self, gang: GangId, minimum: Minimum | None) -> None:
        """Notes how many members a gang needs. None forgets that, and keeps the gang whole."""
        minimums = self._gangs.minimums
        if minimums.pop(gang, None) != minimum:
            self._stale.update(dict.fromkeys(self._tied.get((gang, Stage.STAYING), [])[:1]))
        if minimum:
            minimums[gang] = minimum

    def set_stranded(self, uids: set[str]) -> bool:
        """Sets the pods that are stuck on dead nodes, and returns whether any is new.

        Claims that only they name stay booked, since they may still be in use, but no queue is charged.
        """
        old, self._stranded = self._stranded, uids
        self._stale.update(dict.fromkeys(sorted(uid for uid in old ^ uids if uid in self._pods)))
        return not uids <= old

    def reprice(self) -> None:
        """Prices again the claims whose devices were unknown, since those may have been published."""
        for key in self._unpriced:
            self._stale.update(dict.fromkeys(claim.key for claim in self.by_key[key].running.claims))

    def move(self, namespace: str) -> None:
        """Notes that the workloads of this namespace may now belong to other queues."""
        self._moving.update(self._by_namespace.get(namespace, {}))

    def quotas_changed(self) -> None:
        for namespace in self._by_namespace:
            if not self._usage.follows(namespace):  # It was deleted before its pods.
                self.move(namespace)
        self._index_daemons_again()

    def claim(self, key: str) -> ResourceClaim | None:
        return self._claims.get(key)

    def latest(self, pod: Pod) -> Pod:
        return self._pods.get(pod.metadata.uid, (pod,))[0]

    def claims_of_decision(self, decision_id: str) -> list[ResourceClaim]:
        return [self._claims[key] for key in self._by_decision.get(decision_id, ())]

    def is_evicting(self, pod: Pod) -> bool:
        return pod.metadata.uid in self._evicting

    def of_gang(self, gang: GangId) -> AdmittedWorkload | None:
        """Returns the members that stay, elastic or not, as one workload."""
        members = self._tied.get((gang, Stage.STAYING))
        return self._whole_with(members[0]) if members else None

    def needed_of(self, gang: GangId, pods: Sequence[Pod]) -> list[Pod]:
        """Returns those of these pods that would not be elastic if they joined the gang in this order."""
        return self._gangs.needed_of(whole, pods) if pods and (whole := self.of_gang(gang)) else list(pods)

    def gone_by_if_evicted(
        self, workload: AdmittedWorkload, now: float, max_grace_period: float | None
    ) -> float:
        ends = (
            min(self._end_of(pod) or math.inf, now + grace_period(pod, max_grace_period))
            for pod in workload.pods
        )
        return max(ends, default=now) + self._exit_timeout

    def next_timeout(self, now: float, among: Iterable[str] | None = None) -> float:
        """Returns when the next terminating workload is given up on, of all or of those with these keys."""
        found = self.terminating.values() if among is None else filter(None, map(self.terminating.get, among))
        return min((each.gone_by for each in found if each.gone_by and each.gone_by > now), default=math.inf)

    def step(self, now: float, new_key: str = "") -> Regrouping | None:
        """Works in one change, or returns None if there is none. A workload that is new gets `new_key`.

        A workload keeps its key for as long as it runs.
        """
        if self._moving:
            return self._recharge(self._moving.popitem(last=False)[0])
        if not self._stale:
            self._completed.clear()
            return None
        old, groups = self._gather(next(iter(self._stale)))
        ended, new = dict(old), []
        # A gang that shrinks keeps its key, however few of its members stay.
        shrinks = any(key in self.elastic_gangs for key in old)
        groups.sort(key=lambda group: -sum(part in self._pods for part in group))
        for group in (
            sorted(groups, key=lambda group: not any(map(self._stays, group))) if shrinks else groups
        ):
            origin = min(
                filter(None, map(self._whole_with, group)),
                key=lambda each: (not each.running.pods, each.started, each.gone_by is not None),
                default=None,
            )
            before = ended.pop(origin.key, None) if origin else None
            if before:
                key = before.key
            elif new_key and not origin and new_key not in self.by_key:
                key, new_key = new_key, ""
            else:
                key = self._unused_key(min(group))
            new.append((before, self._admitted(key, group, origin, now)))
        return self._replace([*((each, None) for each in ended.values()), *new])

    def _recharge(self, key: str) -> Regrouping:
        if key not in self.by_key or self.by_key[key].elastic:
            return Regrouping()
        old = self.whole(self.by_key[key])
        new = self._charged(old, [part.charged for part in old.parts])
        if [part.charged.queue for part in new.parts] == [part.charged.queue for part in old.parts]:
            return Regrouping()
        return self._replace([(old, new)])

    def _replace(
        self, wholes: Sequence[tuple[AdmittedWorkload | None, AdmittedWorkload | None]]
    ) -> Regrouping:
        """Puts each new workload in place of the old. An elastic member that is unchanged is left alone."""
        old, new = [each for each, _ in wholes if each], [each for _, each in wholes if each]
        before = self._indexed_as(old)
        gangs = {each.key: self.elastic_gangs.pop(each.key, None) for each in old}
        for whole in old:
            self._unpriced.discard(whole.key)
            del self._by_namespace[whole.namespace][whole.key]
            if not self._by_namespace[whole.namespace]:
                del self._by_namespace[whole.namespace]
        for whole in new:
            self._by_namespace.setdefault(whole.namespace, {})[whole.key] = None
            if any(UNKNOWN_PRODUCT in part.charged.in_full for part in whole.parts):
                self._unpriced.add(whole.key)
            try:
                if gang := self._gangs.divide(whole, gangs.get(whole.key)):
                    self.elastic_gangs[whole.key] = gang
            except Exception as error:
                self.errors.append((name_of(whole.running), error))
        after = self._indexed_as(new)
        changes = [WorkloadChange(each, None) for key, each in before.items() if key not in after]
        changes += [WorkloadChange(before.get(k), e) for k, e in after.items() if e is not before.get(k)]
        for each in filter(None, (change.old for change in changes)):
            self._unindex(each)
        for each in filter(None, (change.new for change in changes)):
            self._index(each)
        return Regrouping(
            changes, [WorkloadChange(was, is_now, self._has_completed(was)) for was, is_now in wholes]
        )

    def _gather(self, start: str) -> tuple[dict[str, AdmittedWorkload], list[list[str]]]:
        """Returns the workloads that a change touches, and the groups that their pods and claims now form."""
        old: dict[str, AdmittedWorkload] = {}
        groups, due, seen = [], [start], set[Hashable]()
        while due:
            if (first := due.pop()) in seen:
                continue
            seen.add(first)
            group = [first]
            for part in group:  # It grows as it goes.
                self._stale.pop(part, None)
                if (whole := self._whole_with(part)) and whole.key not in old:
                    old[whole.key] = whole
                    due += parts_of(whole.running)
                for tie in self._ties(self._pods[part][0]) if part in self._pods else (part,):
                    found = [tie] if isinstance(tie, str) and tie in self._claims else []
                    if (None, tie) not in seen and (found or not isinstance(tie, str)):
                        seen.add((None, tie))
                        found += self._tied.get(tie, ())
                    group += (fresh := [each for each in found if each not in seen])
                    seen.update(fresh)
            if group := [part for part in group if part in self._pods or part in self._claims]:
                groups.append(group)
        return old, groups

    def _unused_key(self, part: str) -> str:
        """Takes an elastic member's key for unused, since that is made from one of its own parts."""
        key = f"with {part}"
        while key in self.by_key and not self.by_key[key].elastic:
            key += "'"
        return key

    def _admitted(
        self, key: str, group: Collection[str], before: AdmittedWorkload | None, now: float
    ) -> AdmittedWorkload:
        placed = tuple(self._pods[part] for part in group if part in self._pods)
        claims = tuple(self._claims[part] for part in group if part in self._claims)
        pods, running = [pod for pod, _ in placed], RunningWorkload(key, placed, claims, 0)
        requested = min(filter(None, (pod_option(pod, names.QUEUE) for pod in pods)), default="")
        if before and before.charged.in_full and (before.running.pods or not pods):
            requested = before.charged.requested_queue  # Editing a label must not move a charge.
        preemptible = all(pod_option(pod, names.PREEMPTIBLE) != "false" for pod in pods)
        default = QueueUsage("", {}, preemptible, requested_queue=requested)
        earlier = [part.charged for part in before.parts] if before else []
        held = [claim for claim in claims if not self._is_stranded(claim)]
        try:
            charges = usage_by_queue(self._costs, held, default, earlier)
        except Exception as error:
            self.errors.append((name_of(running), error))
            charges = fail_safe_usage(held, default, earlier)
        running.gpus = sum(amount for each in charges for amount in each.usage.values()) / UNIT
        try:
            ends = [self._end_of(pod) for pod in pods] or [now]
            starts = [parse_instant(pod.status.start_time) for pod in pods if pod.status.start_time]
        except Exception as error:
            self.errors.append((name_of(running), error))
            ends, starts = [None], []  # Nobody is to count on its leaving.
        is_same_run = before is not None and (before.charged.in_full or not charges[0].in_full)
        workload = AdmittedWorkload(
            running,
            default,
            (pods[0] if pods else claims[0]).metadata.namespace,
            max((pod.spec.priority for pod in pods), default=0),
            before.started if before and is_same_run else min([now, *starts]),
            None if None in ends else max(filter(None, ends), default=now) + self._exit_timeout,
            any((owner := pod.metadata.owner) and owner.kind in ("DaemonSet", "Node") for pod in pods),
            suspending=bool(self._leaving and self._are_leaving(claims)),
        )
        return self._charged(workload, charges)

    def _are_leaving(self, claims: Sequence[ResourceClaim]) -> bool:
        running = [each.key for each in claims if gpu_results(each) and not state_of(each).suspension]
        return bool(running) and self._leaving.issuperset(running)

    def _charged(self, workload: AdmittedWorkload, charges: Sequence[QueueUsage]) -> AdmittedWorkload:
        def part(charged: QueueUsage, *others: AdmittedWorkload) -> AdmittedWorkload:
            queue = self._usage.queue_or_default(workload.namespace, charged.requested_queue)
            is_leaving = workload.gone_by is not None or (workload.suspending and charged.preemptible)
            charged = replace(charged, queue=queue, terminating=is_leaving)
            return replace(workload, charged=charged, others=others)

        return part(charges[0], *map(part, charges[1:]))

    def _is_stranded(self, claim: ResourceClaim) -> bool:
        return claim.key in self._tied and self._stranded.issuperset(self._tied[claim.key])

    def _end_of(self, pod: Pod) -> float | None:
        deleted, evicted = pod.metadata.deletion_timestamp, self._evicting.get(pod.metadata.uid)
        return min(parse_instant(deleted), evicted or math.inf) if deleted else evicted

    def _stays(self, part: str) -> bool:
        placed = self._pods.get(part)
        return bool(placed and not (placed[0].metadata.deletion_timestamp or part in self._evicting))

    def _has_completed(self, workload: AdmittedWorkload | None) -> bool:
        return bool(workload and any(pod.metadata.uid in self._completed for pod in workload.pods))

    def _is_in_elastic_gang(self, uid: str) -> bool:
        return (whole := self._whole_with(uid)) is not None and whole.key in self.elastic_gangs

    def _index_decision(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old and (receipt := receipt_of(old)) and receipt.decision_id:
            self._by_decision[receipt.decision_id].remove(old.key)
            if not self._by_decision[receipt.decision_id]:
                del self._by_decision[receipt.decision_id]
        if new and (receipt := receipt_of(new)) and receipt.decision_id:
            self._by_decision.setdefault(receipt.decision_id, set()).add(new.key)

    def _ties(self, pod: Pod) -> Iterator[Hashable]:
        return ties_of(pod, is_evicting=self.is_evicting(pod))

    def _retie(self, uid: str, before: set[Hashable], after: set[Hashable]) -> None:
        self._stale[uid] = None
        for tie in before - after:
            self._tied[tie].remove(uid)
            if not self._tied[tie]:
                del self._tied[tie]
        for tie in after - before:
            self._tied.setdefault(tie, []).append(uid)


def name_of(running: RunningWorkload) -> str:
    """Names a workload for the log, by one of its pods or claims."""
    return f"pod {running.pods[0][0].key}" if running.pods else f"claim {running.claims[0].key}"
