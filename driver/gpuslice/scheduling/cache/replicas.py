"""Knows which GPUs the replicas of each Deployment are on, and what its revisions hold during a rollout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuslice.api.core import Pod
from gpuslice.api.names import DRIVER
from gpuslice.api.owners import deployment_of, revision_of
from gpuslice.scheduling.cluster.devices import DeviceId, shares_of
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.workload import AdmittedWorkload, Usage, Workload

_Deployment = tuple[str, str]  # a queue, and a Deployment's namespace and name


@dataclass(frozen=True, slots=True, eq=False)
class _Replica:
    deployment: _Deployment
    revision: str
    gpus: frozenset[DeviceId]
    protected: Usage


@dataclass(slots=True)
class _Revision:
    replicas: dict[_Replica, None] = field(default_factory=dict)
    gpus: Counter[DeviceId] = field(default_factory=Counter)
    protected: Usage = field(default_factory=dict)


class Replicas:
    """Indexes the replicas that have GPUs and are not terminating. Anyone can name such an owner."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._replicas: dict[str, list[_Replica]] = {}
        self._revisions: dict[_Deployment, dict[str, _Revision]] = {}
        self._rolling: set[_Deployment] = set()

    def update(self, key: str, workload: AdmittedWorkload | None) -> None:
        for old in self._replicas.pop(key, ()):
            self._count(old, -1)
        if workload and workload.gone_by is None and (replicas := list(self._replicas_of(workload))):
            self._replicas[key] = replicas
            for new in replicas:
                self._count(new, 1)

    def gpus_under_all(self, workload: Workload) -> list[DeviceId]:
        """Returns the GPUs whose loss would stop every running replica of this workload's revision."""
        own = self._revisions_of(workload).get(revision_of(workload.members[0].pod))
        if own is None:
            return []
        return [device for device in next(iter(own.replicas)).gpus if own.gpus[device] == len(own.replicas)]

    def is_rolling_out(self, workload: Workload) -> bool:
        """Returns whether other revisions of the workload's Deployment hold GPUs in its queue."""
        return bool(self._revisions_of(workload).keys() - {revision_of(workload.members[0].pod)})

    def to_be_replaced(self, workload: Workload) -> Usage:
        """Returns the protected usage that will have left the queue when its rollouts are over.

        It is nothing unless the workload is part of one. Every other Deployment is taken to keep its largest
        revision, so that one rollout which is stuck holds up no other.
        """
        pod, leaving = workload.members[0].pod, dict[str, int]()
        for name, revision in self._revisions_of(workload).items():
            if name != revision_of(pod):
                leaving = plus(leaving, revision.protected)
        if not any(leaving.values()):
            return {}
        for other in self._rolling - {_deployment(workload.queue, pod)}:
            if other[0] == workload.queue:
                held = [each.protected for each in self._revisions[other].values()]
                for usage in sorted(held, key=lambda each: sum(each.values()))[:-1]:
                    leaving = plus(leaving, usage)
        return leaving

    def _replicas_of(self, workload: AdmittedWorkload) -> Iterator[_Replica]:
        """Yields each pod apart, since a gang may span revisions. A shared claim counts for the first."""
        charged, claims = workload.charged, None
        for pod, _ in workload.running.pods if charged.in_full else ():
            if deployment := _deployment(charged.queue, pod):
                if claims is None:
                    uids = set(charged.claims)
                    claims = {each.key: each for each in workload.running.claims if each.metadata.uid in uids}
                own = (claims.pop(key) for key in pod.claim_keys if key in claims)
                allocations = [each.status.allocation for each in own if each.status.allocation]
                shares = (share for each in allocations for share in shares_of(each.devices.results))
                if gpus := frozenset(device for device, _ in shares if device[0] == DRIVER):
                    protected = {} if charged.preemptible else self._costs.usage(allocations)
                    yield _Replica(deployment, revision_of(pod), gpus, protected)

    def _revisions_of(self, workload: Workload) -> dict[str, _Revision]:
        deployment = _deployment(workload.queue, workload.members[0].pod) if self._revisions else None
        return self._revisions.get(deployment, {}) if deployment else {}

    def _count(self, replica: _Replica, times: int) -> None:
        revisions = self._revisions.setdefault(replica.deployment, {})
        revision = revisions.setdefault(replica.revision, _Revision())
        if times > 0:
            revision.replicas[replica] = None
        else:
            del revision.replicas[replica]
        revision.protected = plus(revision.protected, replica.protected, times)
        for device in replica.gpus:
            revision.gpus[device] += times
            if not revision.gpus[device]:
                del revision.gpus[device]
        if not revision.replicas:
            del revisions[replica.revision]
        if not revisions:
            del self._revisions[replica.deployment]
        (self._rolling.add if len(revisions) > 1 else self._rolling.discard)(replica.deployment)


def _deployment(queue: str, pod: Pod) -> _Deployment | None:
    name = deployment_of(pod)
    return (queue, name) if name else None
