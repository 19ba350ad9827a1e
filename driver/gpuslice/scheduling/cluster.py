"""Everything that a placement is decided from."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.meta import NodeSelector, NodeSelectorTerm
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceSlice
from gpuslice.api.share import as_resized
from gpuslice.scheduling.allowance import Allowances
from gpuslice.scheduling.devices import Devices
from gpuslice.scheduling.labels import Mask, equalities
from gpuslice.scheduling.mix import Mix
from gpuslice.scheduling.needs import read_needs
from gpuslice.scheduling.nodes import Nodes
from gpuslice.scheduling.outcomes import Refusal


class Cluster:
    """The books of nodes, devices, classes and claims.

    Objects may arrive in any order and any number of times. Each `set_` and `remove_` says whether it
    changed anything that a decision reads, so that a waiting pod need not be judged again for nothing.
    """

    def __init__(self, drivers: Collection[str] | None = None) -> None:
        """`drivers` are those whose devices we allocate. None is all."""
        self._drivers = drivers
        self.nodes = Nodes()
        self._nowhere = self.nodes.row("")  # stands in where devices are known, but no node is
        self.devices = Devices(self.nodes)
        self.classes: dict[str, DeviceClass] = {}
        self.mix = Mix()
        self.allowances = Allowances(self.classes)

    def set_slice(self, resource_slice: ResourceSlice) -> bool:
        """Raises `BadInput`, and changes nothing, for a malformed quantity: only a file can hold one.

        A field that we do not know rules out only a pool that we allocate. Of any other we only estimate
        whether it has room, and kube-scheduler, which knows the field, decides.
        """
        if resource_slice.unknown_fields and not self._allocates(resource_slice.spec.driver):
            resource_slice = replace(resource_slice, unknown_fields=())
        return self.devices.set_slice(resource_slice)

    def _allocates(self, driver: str) -> bool:
        return self._drivers is None or driver in self._drivers

    def remove_slice(self, name: str) -> bool:
        """What claims hold of its devices stays held, in case they come back."""
        return self.devices.remove_slice(name)

    def set_class(self, device_class: DeviceClass) -> bool:
        old = self.classes.get(device_class.metadata.name)
        self.classes[device_class.metadata.name] = device_class
        return old != device_class

    def remove_class(self, name: str) -> bool:
        return self.classes.pop(name, None) is not None

    def set_claim(self, claim: ResourceClaim) -> bool:
        """The claim, known by its uid, now holds its allocation, as resized: nothing, if it has none."""
        allocation = as_resized(claim).status.allocation
        return self.devices.hold(claim.metadata.uid, allocation.devices.results if allocation else ())

    def remove_claim(self, uid: str) -> bool:
        return self.devices.hold(uid, ())

    def overbooked(self) -> list[frozenset[str]]:
        """For each device or shared counter that is promised more than it has, the uids of its holders."""
        return self.devices.overbooked()

    def known_nodes(self) -> Mask:
        """The rows of every node that a Node or a slice names."""
        rows = self.nodes.present().copy()
        rows[list(self.devices.on_node)] = True
        if not rows.any() and self.devices.attached:
            rows[self._nowhere] = True
        return rows

    def observe(self, pod: Pod | None, claims: Sequence[ResourceClaim]) -> None:
        """Teaches the default policy one arrival, whether or not it will fit. Call it once for each pod.

        It reads classes and slices, so after a restart call it once those are in, for running pods too.
        What it spends on selectors counts against the `place` that follows for the same pod.
        """
        among = self.devices.live
        if pod and (selector := _required_nodes(pod)):
            among = among & np.append(self.nodes.matching(selector), True)[self.devices.row]
        spending = self.allowances.spending(pod, claims, len(self.devices.entries), last=False)
        with suppress(Refusal), spending as allowance:  # `place` will say what is wrong
            self.mix.observe(pod, read_needs(claims, self.classes, allowance), self.devices, among, allowance)


def _required_nodes(pod: Pod) -> NodeSelector | None:
    """Many pods choose their GPU model by a node label, and that makes it scarce just the same."""
    required = pod.spec.affinity.node_affinity.required
    if not pod.spec.node_selector:
        return required
    labels = tuple(equalities(pod.spec.node_selector))
    terms = required.node_selector_terms if required else (NodeSelectorTerm(),)
    return NodeSelector(
        node_selector_terms=tuple(
            replace(term, match_expressions=term.match_expressions + labels) for term in terms
        )
    )
