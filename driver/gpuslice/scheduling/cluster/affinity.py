"""Evaluates the filters that depend on other pods: host ports, pod (anti-)affinity and topology spread."""

from collections.abc import Hashable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuslice.api.core import Pod, PodAffinity, SpreadConstraint
from gpuslice.api.meta import Struct
from gpuslice.api.topology import HOSTNAME
from gpuslice.scheduling.cluster.labels import (
    Column,
    LabelIndex,
    Labels,
    Mask,
    Requirements,
    equalities,
    grown,
    requirements,
    selects,
)
from gpuslice.scheduling.cluster.node_table import NodeTable
from gpuslice.scheduling.cluster.resources import host_ports

K = TypeVar("K", bound=Hashable)
J = TypeVar("J", bound=Hashable)

_Label = tuple[str, str]


class _AffinityTerm(Struct, frozen=True, kw_only=True):
    """Describes a pod affinity term with its defaults filled in, hashable so that replicas share one."""

    topology_key: str
    pods: Requirements | None
    namespaces: tuple[str, ...]
    namespace_selector: Requirements | None

    @property
    def index_labels(self) -> tuple[_Label | None, ...]:
        """Returns labels of which every selected pod has one. None stands for any pod."""
        for requirement in self.pods or ():
            if requirement.operator == "In":
                return tuple({(requirement.key, value) for value in requirement.values})
        return (None,)


class PlacedPod(Struct, frozen=True, kw_only=True):
    """Holds the facts about a pod on a node that other pods' filters read."""

    row: int
    namespace: str
    labels: Labels
    terminating: bool
    ports: tuple[tuple[str, int, str], ...]
    anti_affinity: tuple[_AffinityTerm, ...]
    reserved: bool = False
    """Whether this is only a reservation for the pod.

    A reservation keeps other pods away, but satisfies no affinity, because kube-scheduler cannot see it.
    """


def placed_pod(pod: Pod, row: int) -> PlacedPod:
    return PlacedPod(
        row=row,
        namespace=pod.metadata.namespace,
        labels=pod.metadata.labels,
        terminating=pod.metadata.deletion_timestamp is not None,
        ports=tuple(sorted(host_ports(pod))),
        anti_affinity=_terms(pod, pod.spec.affinity.pod_anti_affinity),
    )


def _terms(pod: Pod, affinity: PodAffinity) -> tuple[_AffinityTerm, ...]:
    return tuple(
        _AffinityTerm(
            topology_key=term.topology_key,
            pods=requirements(term.label_selector),
            namespaces=term.namespaces or (() if term.namespace_selector else (pod.metadata.namespace,)),
            namespace_selector=requirements(term.namespace_selector),
        )
        for term in affinity.required
    )


def _count(counters: dict[K, dict[J, int]], key: K, item: J, change: int) -> bool:
    """Changes one count, and returns whether `key` came or went. No zero or empty count is kept."""
    was_there = key in counters
    counts = counters.setdefault(key, {})
    counts[item] = counts.get(item, 0) + change
    if not counts[item]:
        del counts[item]
        if not counts:
            del counters[key]
    return was_there != (key in counters)


class AffinityIndex:
    """Indexes the pods on nodes, each in a slot. Every filter returns a mask of the nodes that pass."""

    def __init__(self, table: NodeTable) -> None:
        self.namespaces: dict[str, Labels] = {}
        self._table = table
        self._labels = LabelIndex()
        self._namespace: Column[str] = Column()  # None in a vacant slot, which no term therefore selects.
        self._rows = np.zeros(0, np.intp)
        self._counts_for_spread = np.zeros(0, np.bool_)
        self._scheduled = np.zeros(0, np.bool_)
        self._vacant: list[int] = []
        self._ports: dict[tuple[str, int], dict[tuple[str, int], int]] = {}
        self._anti_affinity_rows: dict[_AffinityTerm, dict[int, int]] = {}
        self._anti_affinity_terms: dict[_Label | None, dict[_AffinityTerm, int]] = {}

    def add(self, pod: PlacedPod) -> int:
        slot = self._vacant.pop() if self._vacant else len(self._namespace.codes)
        self._labels.set(slot, pod.labels)
        self._namespace.set(slot, pod.namespace)
        self._rows, self._counts_for_spread = (
            grown(self._rows, slot + 1),
            grown(self._counts_for_spread, slot + 1),
        )
        self._rows[slot], self._counts_for_spread[slot] = pod.row, not (pod.terminating or pod.reserved)
        self._scheduled = grown(self._scheduled, slot + 1)
        self._scheduled[slot] = not pod.reserved
        self._update_counts(pod, 1)
        return slot

    def remove(self, slot: int, pod: PlacedPod) -> None:
        self._labels.set(slot, {})
        self._namespace.set(slot, None)
        self._vacant.append(slot)
        self._update_counts(pod, -1)

    def _update_counts(self, pod: PlacedPod, change: int) -> None:
        for protocol, port, address in pod.ports:
            _count(self._ports, (protocol, port), (address, pod.row), change)
        for term in pod.anti_affinity:
            if _count(self._anti_affinity_rows, term, pod.row, change):
                for label in term.index_labels:
                    _count(self._anti_affinity_terms, label, term, change)

    def ports_free(self, pod: Pod) -> Mask:
        return ~self._table.at(
            row
            for protocol, port, wanted in host_ports(pod)
            for address, row in self._ports.get((protocol, port), ())
            if address == wanted or not address or not wanted
        )

    def affinity(self, pod: Pod) -> Mask:
        """Returns the nodes that satisfy the pod's required affinity to other pods.

        Only pods that satisfy every term count. The first pod of a group that selects itself may start
        anywhere.
        """
        terms = _terms(pod, pod.spec.affinity.pod_affinity)
        near, labelled = self._table.present(), self._table.present()
        if not terms:
            return near
        matching = np.logical_and.reduce([self._selected(term) for term in terms])
        pod_rows = self._rows_of(matching & self._scheduled[: len(matching)])
        first = all(self._selects(term, pod) for term in terms)
        for term in terms:
            same_domain = self._same_domain(pod_rows, term.topology_key)
            near &= same_domain
            labelled &= self._table.labels.column(term.topology_key).codes > 0
            first = first and not same_domain.any()
        return labelled if first else near

    def has_affinity_to(self, pod: Pod, other: Pod) -> bool:
        terms = _terms(pod, pod.spec.affinity.pod_affinity)
        return bool(terms) and all(self._selects(term, other) for term in terms)

    def repels_on_node(self, pod: Pod, other: Pod) -> bool:
        terms = _terms(pod, pod.spec.affinity.pod_anti_affinity)
        return any(term.topology_key == HOSTNAME and self._selects(term, other) for term in terms)

    def anti_affinity(self, pod: Pod) -> Mask:
        mask = self._table.present()
        for term in _terms(pod, pod.spec.affinity.pod_anti_affinity):
            mask &= ~self._same_domain(self._rows_of(self._selected(term)), term.topology_key)
        return mask

    def anti_affinity_against(self, pod: Pod) -> frozenset[_AffinityTerm]:
        """Returns the anti-affinity terms of placed pods that select this pod."""
        index_labels = (None, *pod.metadata.labels.items())
        terms = (term for label in index_labels for term in self._anti_affinity_terms.get(label, ()))
        return frozenset(term for term in terms if self._selects(term, pod))

    def existing_anti_affinity(self, pod: Pod) -> Mask:
        """Returns the nodes from which no placed pod's anti-affinity excludes this pod."""
        pod_rows: dict[str, list[int]] = {}
        for term in self.anti_affinity_against(pod):
            pod_rows.setdefault(term.topology_key, []).extend(self._anti_affinity_rows[term])
        mask = self._table.present()
        for topology_key, rows in pod_rows.items():
            mask &= ~self._same_domain(np.array(rows), topology_key)
        return mask

    def spread(self, pod: Pod, selected: Mask, tolerated: Mask) -> Iterator[Mask]:
        """Yields a mask for each hard spread constraint, given the nodes the pod selects and tolerates."""
        hard = [
            each
            for each in pod.spec.topology_spread_constraints
            if each.when_unsatisfiable == "DoNotSchedule"
        ]
        labelled = self._table.present()
        for constraint in hard:
            labelled &= self._table.labels.column(constraint.topology_key).codes > 0
        for constraint in hard:
            counted = labelled.copy()
            if constraint.node_affinity_policy == "Honor":
                counted &= selected
            if constraint.node_taints_policy == "Honor":
                counted &= tolerated
            yield self._within_skew(pod, constraint, counted)

    def _within_skew(self, pod: Pod, constraint: SpreadConstraint, counted: Mask) -> Mask:
        labels = pod.metadata.labels
        selector = requirements(constraint.label_selector)
        if selector is not None:
            selector += equalities({key: labels[key] for key in constraint.match_label_keys if key in labels})
        # kube-scheduler counts no pods for an empty selector, though it lets the new pod match it.
        peers = self._labels.select(selector or None) & self._namespace.among((pod.metadata.namespace,))
        pod_rows = self._rows_of(peers & self._counts_for_spread[: len(peers)])
        domains = self._table.labels.column(constraint.topology_key)
        pods = np.bincount(domains.codes[pod_rows[counted[pod_rows]]], minlength=domains.distinct)
        eligible = np.flatnonzero(np.bincount(domains.codes[counted]))
        fewest = int(pods[eligible].min()) if len(eligible) >= max(constraint.min_domains, 1) else 0
        allowed: Mask = pods + selects(selector, labels) - fewest <= constraint.max_skew
        allowed[0] = False
        return allowed[domains.codes]

    def _selects(self, term: _AffinityTerm, pod: Pod) -> bool:
        return self._covers(term, pod.metadata.namespace) and selects(term.pods, pod.metadata.labels)

    def _covers(self, term: _AffinityTerm, namespace: str | None) -> bool:
        return namespace is not None and (
            namespace in term.namespaces
            or selects(term.namespace_selector, self.namespaces.get(namespace, {}))
        )

    def _selected(self, term: _AffinityTerm) -> Mask:
        if term.namespace_selector is None:
            covered = self._namespace.among(term.namespaces)
        else:
            covered = self._namespace.where(lambda namespace: self._covers(term, namespace))
        return covered & self._labels.select(term.pods)

    def _rows_of(self, slots: Mask) -> NDArray[np.intp]:
        """Returns the node row of the pod in each of these slots."""
        return self._rows[: len(slots)][slots]

    def _same_domain(self, rows: NDArray[np.intp], topology_key: str) -> Mask:
        """Returns the nodes that share their value of a label with one of `rows`."""
        domains = self._table.labels.column(topology_key)
        occupied = np.zeros(domains.distinct, np.bool_)
        occupied[domains.codes[rows]] = True
        occupied[0] = False
        return occupied[domains.codes]
