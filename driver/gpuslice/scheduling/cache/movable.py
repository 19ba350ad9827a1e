"""Knows which running pods may be moved, so that a cluster with none pays nothing for consolidation."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpuslice.api import names
from gpuslice.api.core import Pod, PodStatus
from gpuslice.api.meta import pod_option
from gpuslice.api.owners import deployment_of, is_movable, is_replaced
from gpuslice.api.pod_options import PodOptions, has_gang_options
from gpuslice.api.receipt import receipt_of
from gpuslice.api.resource import ClaimStatus, ResourceClaim
from gpuslice.scheduling.cache.budgets import DisruptionBudgets
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.gang.groups import GangInfo
from gpuslice.scheduling.workload import AdmittedWorkload, Member

# With these, a pod asks the cluster autoscaler and Karpenter not to move it.
_OPT_OUTS = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_SUCCESSOR = "successor of "

# Searches may take a tenth of the time, after a burst of a fifth of a second.
_PAUSE_FOR, _BURST_SECONDS = 10, 2.0
_TURN_SECONDS, _LAST_TURN_SECONDS = 0.5, 300.0


def is_marked(pod: Pod) -> bool:
    return pod_option(pod, names.MOVABLE) == "true"


def obstacle(pod: Pod, claims: Sequence[ResourceClaim], config: SchedulerConfig) -> str | None:
    """Returns why a pod with these allocated claims is never moved and what would change that, or None."""
    mark = f'label it {names.MOVABLE}: "true"'
    if not is_replaced(pod):
        return "nothing would create it again elsewhere: run it in a Deployment, or delete it"
    if has_gang_options(pod):
        return "it belongs to a gang"
    if not is_movable(pod):
        stated = pod_option(pod, names.MOVABLE)
        return (
            f"it has {names.MOVABLE}: {stated[:20]!r}" if stated else f"it is no Deployment's replica: {mark}"
        )
    if any(each.resource_claim_name for each in pod.spec.resource_claims):
        return "its successor would get the same claim: give it a ResourceClaimTemplate"
    if not all((receipt := receipt_of(claim)) and receipt.any_node for claim in claims):
        return "it was created with nodeName, has another driver's claim, or was placed by an older release"
    if any(names.RESIZE in each.metadata.annotations for each in (pod, *claims)):
        return "its slice was resized, and its successor's would not be"
    longest = config.max_grace_period
    if longest is not None and pod.spec.termination_grace_period_seconds > longest:
        return f"its grace period is over {longest:g} s, and a move cuts none short: shorten it"
    if is_marked(pod):
        return None
    if pod_option(pod, names.PREEMPTIBLE) == "false":
        return f'it has {names.PREEMPTIBLE}: "false": {mark} as well'
    if key := next((k for k, value in _OPT_OUTS.items() if pod.metadata.annotations.get(k) == value), None):
        return f"it has the annotation {key}: {mark} as well"
    return None


@dataclass(frozen=True, slots=True, eq=False)
class Movable:
    """Describes a running pod that may be moved, if there is a place for it and its budget allows."""

    admitted: AdmittedWorkload
    shape: bytes
    """A digest that is equal for pods whose successors fit in the same places."""
    was_moved: bool
    """Whether it is itself the successor of a pod that was moved."""

    @property
    def pod(self) -> Pod:
        return self.admitted.running.pods[0][0]

    @property
    def node(self) -> str:
        return self.admitted.running.pods[0][1]

    def successor(self) -> Member:
        """Returns what its owner is expected to create in its place."""
        pod, charged = self.pod, self.admitted.charged
        claims = (
            replace(
                each,
                metadata=replace(each.metadata, uid=_SUCCESSOR + each.metadata.uid, annotations={}),
                status=ClaimStatus(),
            )
            for each in self.admitted.running.claims
        )
        new = replace(
            pod,
            metadata=replace(pod.metadata, uid=_SUCCESSOR + pod.metadata.uid, annotations={}),
            spec=replace(pod.spec, node_name=""),
            status=PodStatus(),
        )
        options = PodOptions(charged.requested_queue, charged.preemptible)
        return Member(new, tuple(claims), options=options, queue=charged.queue)


def predecessor_uid(successor: Pod) -> str:
    """Returns the uid of the pod for which `Movable.successor` made this one."""
    return successor.metadata.uid.removeprefix(_SUCCESSOR)


class MovableWorkloads:
    """Indexes the movable pods, and limits the time that is spent on searching among them."""

    def __init__(self, config: SchedulerConfig, budgets: DisruptionBudgets) -> None:
        self.by_key: dict[str, Movable] = {}
        self.by_shape: dict[bytes, dict[str, Movable]] = {}
        self.demands: dict[bytes, GangInfo | None] = {}
        """A place to keep what has been read of each shape, emptied when the inventory changes."""
        self.rooms: dict[bytes, tuple[bool, Mask]] = {}
        """A place to keep where each shape might fit, emptied when any workload changes."""
        self._config, self._budgets = config, budgets
        self._replicas: dict[str, dict[str, AdmittedWorkload]] = {}  # By Deployment, movable or not.
        self._deployments: dict[str, str] = {}
        self.paused_until = self._last_turn = -math.inf

    def update(self, key: str, workload: AdmittedWorkload | None, *, is_running: bool = True) -> bool:
        """Follows a change to an admitted workload, and returns whether that has made it movable.

        It is not running if any of its slices is suspended, or about to be.
        """
        self.rooms.clear()
        before = self._remove(key)
        running = workload.running if workload and workload.gone_by is None else None
        if not (workload and running and len(running.pods) == 1 and workload.charged.usage):
            return False
        pod, claims = running.pods[0][0], running.claims
        if deployment := deployment_of(pod):
            self._replicas.setdefault(deployment, {})[key] = workload
            self._deployments[key] = deployment
        if not is_running:  # A move would lose the state that it keeps in host memory.
            return False
        if workload.others or not is_movable(pod) or obstacle(pod, claims, self._config):
            return False
        was_moved = any(receipt.moved for receipt in map(receipt_of, claims) if receipt)
        found = self.by_key[key] = Movable(workload, _shape(pod, claims), was_moved)
        self.by_shape.setdefault(found.shape, {})[key] = found
        return not before

    def inventory_changed(self) -> None:
        self.demands.clear()
        self.rooms.clear()

    def refusal(
        self, moved: Sequence[Movable], leaving: Collection[Pod] = (), *, keeps_one: bool = True
    ) -> str | None:
        """Returns why these pods may not be moved together, if a budget or a Deployment cannot spare them.

        The budgets have yet to count the pods that are `leaving`. Without `keeps_one`, a Deployment can
        spare its last ready replica.
        """
        pods = [each.pod for each in moved]
        namespaces = {pod.metadata.namespace for pod in pods}
        if budget := self._budgets.refusing(
            [*pods, *(p for p in leaving if p.metadata.namespace in namespaces)]
        ):
            return f"PodDisruptionBudget {budget.key} does not allow it now"
        ready = [pod for pod in pods if keeps_one and _is_ready(pod)]
        counts = Counter(map(deployment_of, ready))
        for pod in ready:
            if (deployment := deployment_of(pod)) and not (is_marked(pod) or self._budgets.covers(pod)):
                others = (each for each in self._replicas_of(deployment) if _is_ready(each))
                if not any(number == counts[deployment] for number, _ in enumerate(others)):
                    return (
                        f"Deployment {deployment} would have no ready replica: add one, "
                        f'or label its pods {names.MOVABLE}: "true"'
                    )
        return None

    def is_starting(self, movable: Movable) -> bool:
        """Returns whether the pod or another replica may soon be ready, which no event tells."""
        pod = movable.pod
        return pod.status.phase != "Running" or not all(map(_is_ready, self._replicas_of(deployment_of(pod))))

    def turn(self, now: float) -> float:
        """Returns when a search may be made. Those that must wait get different times."""
        if self.paused_until <= now:
            return now
        after = max(self._last_turn, self.paused_until) + _TURN_SECONDS
        self._last_turn = min(after, max(self.paused_until, now + _LAST_TURN_SECONDS))
        return self._last_turn

    def searched(self, now: float, seconds: float) -> None:
        """Pauses searching after one that is estimated to have taken so long."""
        self.paused_until = max(self.paused_until, now - _BURST_SECONDS) + _PAUSE_FOR * seconds

    def _replicas_of(self, deployment: str | None) -> Iterator[Pod]:
        return (each.running.pods[0][0] for each in self._replicas.get(deployment or "", {}).values())

    def _remove(self, key: str) -> bool:
        if deployment := self._deployments.pop(key, None):
            del self._replicas[deployment][key]
            if not self._replicas[deployment]:
                del self._replicas[deployment]
        if old := self.by_key.pop(key, None):
            del self.by_shape[old.shape][key]
            if not self.by_shape[old.shape]:
                del self.by_shape[old.shape]
                self.demands.pop(old.shape, None)
        return old is not None


def _is_ready(pod: Pod) -> bool:
    return any(each.type == "Ready" and each.status == "True" for each in pod.status.conditions)


def _shape(pod: Pod, claims: Sequence[ResourceClaim]) -> bytes:
    spec = pod.spec
    volumes = [each for each in spec.volumes if each.persistent_volume_claim or each.ephemeral]
    parts = (
        [(each.resources, each.ports) for each in spec.init_containers + spec.containers],
        (spec.resources, spec.overhead, spec.node_selector, spec.affinity.node_affinity, spec.tolerations),
        (pod.key, volumes) if volumes else None,
        [claim.spec for claim in claims],
    )
    return hashlib.blake2b(msgspec.json.encode(parts, order="deterministic"), digest_size=16).digest()
