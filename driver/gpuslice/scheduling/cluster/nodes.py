"""Caches nodes and their pods, and predicts from them kube-scheduler's verdict on a pod.

Objects may arrive in any order. Every `set_` and `remove_` is idempotent, and returns whether it changed
anything that bears on fit, so that a pending pod is not tried again for a heartbeat.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuslice.api.core import CsiNode, Namespace, Node, Pod
from gpuslice.api.meta import NodeSelector, Struct, Taint
from gpuslice.scheduling.cluster.affinity import AffinityIndex, PlacedPod, placed_pod
from gpuslice.scheduling.cluster.domains import Domains
from gpuslice.scheduling.cluster.labels import Labels, Mask, equalities
from gpuslice.scheduling.cluster.node_table import NodeAmounts, NodeTable, set_or_remove
from gpuslice.scheduling.cluster.resources import MEMORY, PODS, effective_requests, host_ports
from gpuslice.scheduling.cluster.volumes import Volumes, attachment_limits, volume_claims

_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


class NodeReason(StrEnum):
    """Says why a node was rejected. Each value reads on from a number of nodes, as in "3 cordoned"."""

    OTHER_NODE = "not the pod's nodeName"
    CORDONED = "cordoned"
    TAINTED = "with a taint that the pod does not tolerate"
    NOT_SELECTED = "outside the pod's node selector or node affinity"
    PLUGIN_DOWN = "whose gpuslice plugin is down"
    NO_GPU_IN_SERVICE = "with no GPU in service"
    PORT_TAKEN = "with a host port taken"
    TOO_MANY_PODS = "with too many pods"
    INSUFFICIENT = "with too little"
    VOLUME_UNUSABLE = "waiting, because volume claim"
    VOLUME_ELSEWHERE = "out of reach of volume claim"
    SPREAD = "against the pod's topology spread constraints"
    AFFINITY = "against the pod's affinity to other pods"
    ANTI_AFFINITY = "against the pod's anti-affinity"
    UNWELCOME = "against another pod's anti-affinity"


@dataclass(frozen=True, slots=True)
class NodeRejection:
    """Holds the nodes that one filter rejected."""

    reason: NodeReason
    detail: str
    """The resource or the volume claim, for reasons that concern one."""
    rows: Mask

    @property
    def text(self) -> str:
        return f"{self.reason} {self.detail}".rstrip()


@dataclass(frozen=True, slots=True)
class NodeFit:
    """Holds the result of running the node filters for one pod."""

    mask: Mask
    """The rows where kube-scheduler would let the pod run, devices aside."""
    rejections: tuple[NodeRejection, ...]
    """Each Node outside the mask is in exactly one rejection, that of the first filter it fails."""


class PodInfo(Struct, frozen=True, kw_only=True):
    """Holds what the cache keeps of a pod on a node."""

    placed: PlacedPod
    requests: dict[str, int]
    volume_claims: tuple[str, ...]


def pod_info(pod: Pod, row: int) -> PodInfo:
    requests = _interned(tuple((effective_requests(pod) | {PODS: 1}).items()))
    return PodInfo(placed=placed_pod(pod, row), requests=requests, volume_claims=volume_claims(pod))


def with_more_memory(info: PodInfo, amount: int) -> PodInfo:
    requests = info.requests | {MEMORY: info.requests.get(MEMORY, 0) + amount}
    return replace(info, requests={name: number for name, number in requests.items() if number})


@lru_cache(maxsize=4096)
def _interned(requests: tuple[tuple[str, int], ...]) -> dict[str, int]:
    """Returns one dict for all the pods that request the same. It must never be changed."""
    return dict(requests)


class Nodes:
    """Holds nodes by row.

    Its arrays and masks have `len(self)` entries, and are valid until the next change.
    """

    def __init__(self) -> None:
        self._table = NodeTable()
        self._affinity = AffinityIndex(self._table)
        self.volumes = Volumes(self._table)
        self.nominees: dict[str, Pod] = {}
        """The unbound pods that kube-scheduler has nominated for a node, by uid. No filter counts them."""
        self.host_memory: dict[str, int] = {}
        """The bytes of GPU state that each pod holds on top of its requests, by uid."""
        self._pods: dict[str, tuple[PodInfo, int]] = {}
        self._pods_at: Counter[int] = Counter()
        self._pinned: set[str] = set()
        self._unavailable: dict[str, NodeReason] = {}
        self._nested: tuple[tuple[int, tuple[str, ...]], Domains] | None = None

    def __len__(self) -> int:
        return len(self._table)

    def row(self, name: str) -> int:
        """Returns the node's row, making it if need be. The row stays that node's until `release`."""
        self._pinned.add(name)
        return self._table.row(name)

    def find(self, name: str) -> int | None:
        """Returns the node's row if it has one, without making or keeping it."""
        return self._table.rows.get(name)

    def name(self, row: int) -> str:
        return self._table.names[row]

    def release(self, name: str) -> None:
        """Records that the caller keeps nothing at this row, so it can be reused once the node is gone."""
        self._pinned.discard(name)
        self._vacate_if_unused(name)

    def set_node(self, node: Node) -> bool:
        return self._table.set(self._table.row(node.metadata.name), node)

    def remove_node(self, name: str) -> bool:
        row = self.find(name)
        changed = row is not None and self._table.set(row, None)
        self._vacate_if_unused(name)
        return changed

    def set_unavailable(self, name: str, reason: NodeReason | None) -> bool:
        """Keeps pods with claims off a node, for a reason unknown to kube-scheduler. None ends that."""
        return set_or_remove(self._unavailable, name, reason)

    def set_pod(self, pod: Pod, node_name: str) -> bool:
        """Records a pod that is bound to a node, or about to be. A finished pod takes nothing."""
        uid = pod.metadata.uid
        if pod.finished:
            return self.remove_pod(uid)
        info = pod_info(pod, self._table.row(node_name))
        if uid in self.host_memory:
            info = with_more_memory(info, self.host_memory[uid])
        if uid in self._pods and self._pods[uid][0] == info:
            return False
        old = self._take_pod(uid)
        self._add_pod(uid, info)
        if old is not None:
            self._vacate_if_unused(self.name(old.placed.row))
        return True

    def set_host_memory(self, uid: str, amount: int) -> bool:
        """Counts the state of a pod's suspended slices against its node. Returns whether that has shrunk."""
        more = amount - self.host_memory.get(uid, 0)
        if not (more and (info := self.pod(uid))):
            return False
        set_or_remove(self.host_memory, uid, amount or None)
        self.swap_pod(uid, with_more_memory(info, more))
        return more < 0

    def remove_pod(self, uid: str) -> bool:
        self.host_memory.pop(uid, None)
        old = self._take_pod(uid)
        if old is not None:
            self._vacate_if_unused(self.name(old.placed.row))
        return old is not None

    def pod(self, uid: str) -> PodInfo | None:
        found = self._pods.get(uid)
        return found[0] if found else None

    def swap_pod(self, uid: str, info: PodInfo | None) -> None:
        """Replaces or removes a pod's record for a transaction. No row is freed, so that it can be undone."""
        self._take_pod(uid)
        if info is not None:
            self._add_pod(uid, info)

    def set_namespace(self, namespace: Namespace) -> bool:
        return set_or_remove(self._affinity.namespaces, namespace.metadata.name, namespace.metadata.labels)

    def remove_namespace(self, name: str) -> bool:
        return set_or_remove(self._affinity.namespaces, name, None)

    def set_csi_node(self, node: CsiNode) -> bool:
        return self._table.set_extras(node.metadata.name, attachment_limits(node))

    def remove_csi_node(self, name: str) -> bool:
        return self._table.set_extras(name, {})

    def present(self) -> Mask:
        """Returns the rows that have a Node, as opposed to a name that only a slice or a pod mentions."""
        return self._table.present()

    def total(self, resource: str) -> NodeAmounts:
        """Returns each node's allocatable amount, in the units of `effective_requests`.

        Do not write to it.
        """
        return self._table.total(resource)

    def free(self, resource: str) -> NodeAmounts:
        """Returns each node's total less its pods' requests, which is negative if it is overcommitted."""
        return self._table.free(resource)

    def matching(self, selector: NodeSelector) -> Mask:
        """Returns the rows that match a selector. A row with no Node has its name and no labels."""
        return self._table.matching(selector)

    def domains(self, key: str) -> NDArray[np.intp]:
        """Returns a number that is equal for nodes with one value of the label, and 0 for those without."""
        return self._table.labels.column(key).codes

    def nested_domains(self, labels: tuple[str, ...]) -> Domains:
        """Returns the domains of these topology levels, of which the widest is first."""
        if not self._nested or self._nested[0] != (self._table.version, labels):
            self._nested = (self._table.version, labels), Domains(self._table, labels)
        return self._nested[1]

    def labels(self, row: int) -> Labels:
        return self._table.labels.of(row)

    def repels_on_node(self, pod: Pod, other: Pod) -> bool:
        """Returns whether this pod's required anti-affinity keeps it off the other's node."""
        return self._affinity.repels_on_node(pod, other)

    def has_inter_pod_constraints(self, pod: Pod) -> bool:
        """Returns whether other pods bear on where this pod fits by more than their requests."""
        spec = pod.spec
        return bool(
            spec.affinity.pod_affinity.required
            or spec.affinity.pod_anti_affinity.required
            or any(each.when_unsatisfiable == "DoNotSchedule" for each in spec.topology_spread_constraints)
            or host_ports(pod)
            or self.volumes.is_contended(volume_claims(pod))
            or self._affinity.anti_affinity_against(pod)
        )

    def contend_for_volumes(self, pods: Sequence[Pod]) -> bool:
        """Returns whether the volumes of one of these pods may bear on where another of them fits."""
        claims = [keys for keys in map(volume_claims, pods) if keys]
        return len(claims) > 1 and self.volumes.is_contended([key for keys in claims for key in keys])

    def has_affinity_to(self, pod: Pod, other: Pod) -> bool:
        """Returns whether the other pod satisfies this pod's required affinity."""
        return self._affinity.has_affinity_to(pod, other)

    def eligible(self, pod: Pod) -> Mask:
        """Returns the nodes that could take the pod if the right pods came or went.

        A pod without inter-pod constraints needs only room there.
        """
        if self.volumes.problem(pod):
            return self._table.at(())
        if pod.spec.node_name:
            return self._table.named(pod.spec.node_name)
        mask = self.present()
        for _, _, passing in self._static_filters(pod):
            mask &= passing
        for key in volume_claims(pod):
            for _, passing in self.volumes.reach(key):
                mask &= passing
        return mask

    def preference(self, pod: Pod) -> NodeAmounts:
        """Returns, by node, the summed weights of the pod's preferred node affinity terms that it meets."""
        weights = np.zeros(len(self), np.int64)
        for term in pod.spec.affinity.node_affinity.preferred:
            weights[self._table.matching_term(term.preference)] += term.weight
        return weights

    def fit(self, pod: Pod) -> NodeFit:
        """Returns where the pod can run, ignoring any record of the pod itself.

        A pod with a `nodeName` is past the scheduler: it fits there and nowhere else, if it has its volumes.
        """
        if problem := self.volumes.problem(pod):
            return NodeFit(
                self._table.at(()), (NodeRejection(NodeReason.VOLUME_UNUSABLE, problem, self.present()),)
            )
        if pod.spec.node_name:
            there = self._table.named(pod.spec.node_name)
            others = self.present() & ~there
            return NodeFit(there, (NodeRejection(NodeReason.OTHER_NODE, "", others),) if others.any() else ())
        own = self._take_pod(pod.metadata.uid)
        try:
            mask, rejections = self.present(), []
            for reason, detail, passing in self._filters(pod):
                if (rejected := mask & ~passing).any():
                    rejections.append(NodeRejection(reason, detail, rejected))
                    mask &= passing
                    if not mask.any():
                        break
            return NodeFit(mask, tuple(rejections))
        finally:
            if own is not None:
                self._add_pod(pod.metadata.uid, own)

    def _static_filters(self, pod: Pod) -> Iterator[tuple[NodeReason, str, Mask]]:
        """Yields the filters that do not depend on other pods, each with the rows that pass it."""
        table, spec = self._table, pod.spec
        if not any(toleration.tolerates(_CORDON) for toleration in spec.tolerations):
            yield NodeReason.CORDONED, "", ~table.cordoned()
        yield NodeReason.TAINTED, "", table.tolerated(spec.tolerations)
        selected = table.labels.select(equalities(spec.node_selector))
        if spec.affinity.node_affinity.required is not None:
            selected &= table.matching(spec.affinity.node_affinity.required)
        yield NodeReason.NOT_SELECTED, "", selected
        for reason in sorted(set(self._unavailable.values())) if spec.resource_claims else ():
            names = (
                name for name, cause in self._unavailable.items() if cause is reason and name in table.rows
            )
            yield reason, "", ~table.at(table.rows[name] for name in names)

    def _filters(self, pod: Pod) -> Iterator[tuple[NodeReason, str, Mask]]:
        """Yields kube-scheduler's filters in its own order, each with the rows that pass it."""
        table, affinity, static = self._table, self._affinity, {}
        for reason, detail, passing in self._static_filters(pod):
            static[reason] = passing
            yield reason, detail, passing
        yield NodeReason.PORT_TAKEN, "", affinity.ports_free(pod)
        yield NodeReason.TOO_MANY_PODS, "", table.free(PODS) >= 1
        for resource, amount in effective_requests(pod).items():
            yield NodeReason.INSUFFICIENT, resource, table.free(resource) >= amount
        keys = volume_claims(pod)
        for detail, passing in (each for key in keys for each in self.volumes.reach(key)):
            yield NodeReason.VOLUME_ELSEWHERE, detail, passing
        for detail, passing in self.volumes.left_by_others(keys):
            yield NodeReason.VOLUME_UNUSABLE, detail, passing
        for resource, passing in self.volumes.room_to_attach(keys):
            yield NodeReason.INSUFFICIENT, resource, passing
        for passing in affinity.spread(pod, static[NodeReason.NOT_SELECTED], static[NodeReason.TAINTED]):
            yield NodeReason.SPREAD, "", passing
        yield NodeReason.AFFINITY, "", affinity.affinity(pod)
        yield NodeReason.ANTI_AFFINITY, "", affinity.anti_affinity(pod)
        yield NodeReason.UNWELCOME, "", affinity.existing_anti_affinity(pod)

    def _add_pod(self, uid: str, info: PodInfo) -> None:
        self._pods[uid] = info, self._affinity.add(info.placed)
        self._use(info, 1)

    def _take_pod(self, uid: str) -> PodInfo | None:
        if uid not in self._pods:
            return None
        info, slot = self._pods.pop(uid)
        self._affinity.remove(slot, info.placed)
        self._use(info, -1)
        return info

    def _use(self, info: PodInfo, times: int) -> None:
        self._pods_at[info.placed.row] += times
        self._table.use(info.placed.row, info.requests, times)
        self.volumes.use(info.volume_claims, info.placed.row, times)

    def _vacate_if_unused(self, name: str) -> None:
        row = self.find(name)
        if row is not None and not (name in self._pinned or self._table.has_node(row) or self._pods_at[row]):
            self._table.vacate(name)
