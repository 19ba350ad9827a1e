"""Indexes the admitted workloads, and counts each against its queue."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from gpuslice.api.core import Pod
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cache.elastic import ElasticGang
from gpuslice.scheduling.cache.parts import nodes_of, parts_of
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import AdmittedWorkload


class WorkloadIndex:
    """Holds each pod and claim in one workload. An elastic gang is here as its minimum and its members."""

    def __init__(self, usage: UsageTracker) -> None:
        self.by_key: dict[str, AdmittedWorkload] = {}
        self.by_queue: defaultdict[str, dict[AdmittedWorkload, None]] = defaultdict(dict)
        self.on_node: defaultdict[str, set[RunningWorkload]] = defaultdict(set)
        """The workloads whose room on each node could ever be had."""
        self.terminating: dict[str, AdmittedWorkload] = {}
        self.suspending: dict[str, AdmittedWorkload] = {}
        self.suspended: dict[str, dict[AdmittedWorkload, None]] = {}
        """The workloads that have a suspended slice, by queue."""
        self.priorities: Counter[int] = Counter()
        self.gpu_priorities: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """The priorities of the workloads that hold claims, by queue."""
        self.elastic_gangs: dict[str, ElasticGang] = {}
        """The gangs that have elastic members, by key."""
        self.elastic_members: Counter[str] = Counter()
        """How many of each queue's workloads are elastic."""
        self._usage = usage
        self._key_of: dict[str, str] = {}  # A workload's key, by a pod's uid or a claim's key.
        self._daemons: set[str] = set()

    def of_pod(self, pod: Pod) -> AdmittedWorkload | None:
        return self.by_key.get(self._key_of.get(pod.metadata.uid, ""))

    def of_claim(self, claim: ResourceClaim) -> AdmittedWorkload | None:
        """Returns the claim's workload, as the queue that the claim is charged to sees it."""
        found = self.by_key.get(self._key_of.get(claim.key, ""))
        return found and next((p for p in found.others if claim.metadata.uid in p.charged.claims), found)

    def claims_on(self, node: str) -> list[ResourceClaim]:
        found = {*self.on_node.get(node, ()), *(self.by_key[key].running for key in self._daemons)}
        claims = (claim for each in sorted(found, key=lambda each: each.key) for claim in each.claims)
        return [
            each for each in claims if each.status.allocation and each.status.allocation.node_name == node
        ]

    def whole(self, workload: AdmittedWorkload) -> AdmittedWorkload:
        """Returns all that goes if this workload is evicted: for a gang's minimum, that is the whole gang."""
        gang = self.elastic_gangs.get(workload.key)
        return gang.whole if gang else workload

    def evicted_with(self, victims: Collection[AdmittedWorkload]) -> list[AdmittedWorkload]:
        """Returns all that goes if these are evicted, with each pod in it once."""
        if not self.elastic_gangs:
            return list(victims)
        keys = {each.key for each in victims}
        return [self.whole(each) for each in victims if each.elastic_in not in keys]

    def _whole_with(self, part: str) -> AdmittedWorkload | None:
        """Returns the workload that has this pod or claim, and all of it if that is an elastic gang."""
        found = self.by_key.get(self._key_of.get(part, ""))
        return found and self.whole(self.by_key[found.elastic_in] if found.elastic else found)

    def _indexed_as(self, wholes: Iterable[AdmittedWorkload]) -> dict[str, AdmittedWorkload]:
        found = {}
        for whole in wholes:
            gang = self.elastic_gangs.get(whole.key)
            found.update({each.key: each for each in ((gang.minimum, *gang.elastic) if gang else (whole,))})
        return found

    def _index(self, workload: AdmittedWorkload) -> None:
        key = workload.key
        self.by_key[key] = workload
        self._key_of.update(dict.fromkeys(parts_of(workload.running), key))
        self._count(workload, 1)
        self._add_to_nodes(workload)
        for part in workload.parts:
            self.by_queue[part.charged.queue][part] = None
            if part.charged.suspended:
                self.suspended.setdefault(part.charged.queue, {})[part] = None
        if workload.suspending:
            self.suspending[key] = workload
        if workload.gone_by is not None:
            self.terminating[key] = workload
        if workload.is_daemon and workload.charged.in_full:
            self._daemons.add(key)

    def _unindex(self, workload: AdmittedWorkload) -> None:
        key = workload.key
        del self.by_key[key]
        for name in parts_of(workload.running):
            del self._key_of[name]
        self._count(workload, -1)
        self._remove_from_nodes(workload)
        for part in workload.parts:
            del self.by_queue[part.charged.queue][part]
            if not self.by_queue[part.charged.queue]:
                del self.by_queue[part.charged.queue]
                self.gpu_priorities.pop(part.charged.queue, None)
            if part.charged.suspended:
                del self.suspended[part.charged.queue][part]
                if not self.suspended[part.charged.queue]:
                    del self.suspended[part.charged.queue]
        self.terminating.pop(key, None)
        self.suspending.pop(key, None)
        self._daemons.discard(key)

    def _index_daemons_again(self) -> None:
        for key in self._daemons:
            self._remove_from_nodes(self.by_key[key])
            self._add_to_nodes(self.by_key[key])

    def _count(self, workload: AdmittedWorkload, times: int) -> None:
        counters = [self.priorities]
        for part in workload.parts:
            self._usage.add(part.charged, times)
            if workload.running.claims:
                counters.append(self.gpu_priorities[part.charged.queue])
        for counter in counters:
            counter[workload.priority] += times
            if not counter[workload.priority]:
                del counter[workload.priority]
        if workload.elastic:
            self.elastic_members[workload.charged.queue] += times
            if not self.elastic_members[workload.charged.queue]:
                del self.elastic_members[workload.charged.queue]

    def _add_to_nodes(self, workload: AdmittedWorkload) -> None:
        """Leaves a daemon out unless a guarantee may need its GPUs, since anyone can name such an owner."""
        if not workload.is_daemon or (workload.charged.in_full and self._usage.tree.has_guarantees):
            for node in nodes_of(workload.running):
                self.on_node[node].add(workload.running)

    def _remove_from_nodes(self, workload: AdmittedWorkload) -> None:
        for node in nodes_of(workload.running):
            self.on_node[node].discard(workload.running)
            if not self.on_node[node]:
                del self.on_node[node]
