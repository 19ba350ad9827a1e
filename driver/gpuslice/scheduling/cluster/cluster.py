"""Holds everything that a placement is decided from."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuslice.api.names import DRIVER
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceSlice
from gpuslice.api.share import as_resized
from gpuslice.scheduling.cluster.demand import DemandProfile
from gpuslice.scheduling.cluster.devices import Devices
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.nodes import Nodes
from gpuslice.scheduling.cluster.selectors import SelectorBudgets
from gpuslice.scheduling.cluster.suspension import ClaimState, state_of


class Cluster:
    """Caches the cluster's nodes, pods, devices, classes and allocations.

    Objects may arrive in any order and any number of times. Each `set_` and `remove_` returns whether it
    changed anything that a decision reads, so that a pending pod is not tried again for nothing.
    """

    def __init__(self, drivers: Collection[str] | None = None) -> None:
        """Starts empty. `drivers` are the drivers whose devices gpuslice allocates, or None for all."""
        self._drivers = drivers
        self.nodes = Nodes()
        self._no_node = self.nodes.row("")  # stands in where devices are known, but no node is
        self.devices = Devices(self.nodes)
        self.classes: dict[str, DeviceClass] = {}
        self.suspended: dict[str, ClaimState] = {}
        """The states of the suspended claims, by uid."""
        self.demand = DemandProfile()
        self.selector_budgets = SelectorBudgets(self.classes)

    def set_slice(self, resource_slice: ResourceSlice) -> bool:
        """Adds or updates a ResourceSlice.

        An unknown field rules out only a pool that gpuslice allocates. For any other pool we only estimate
        whether it has room, and kube-scheduler, which knows the field, decides.

        Raises `BadInput`, and changes nothing, for a malformed quantity: only a file can hold one.
        """
        if resource_slice.unknown_fields and not self._allocates(resource_slice.spec.driver):
            resource_slice = replace(resource_slice, unknown_fields=())
        return self.devices.set_slice(resource_slice)

    def _allocates(self, driver: str) -> bool:
        return self._drivers is None or driver in self._drivers

    def remove_slice(self, name: str) -> bool:
        """Removes a ResourceSlice. Its devices stay allocated, in case they come back."""
        return self.devices.remove_slice(name)

    def set_class(self, device_class: DeviceClass) -> bool:
        old = self.classes.get(device_class.metadata.name)
        self.classes[device_class.metadata.name] = device_class
        return old != device_class

    def remove_class(self, name: str) -> bool:
        return self.classes.pop(name, None) is not None

    def set_claim(self, claim: ResourceClaim, state: ClaimState | None = None) -> bool:
        """Records the claim's allocation, as resized, under its uid. An unallocated claim takes nothing.

        A suspended claim takes its GPUs for as long as it is booked. The `state` is its own, unless given.
        """
        allocation, uid, state = (
            as_resized(claim).status.allocation,
            claim.metadata.uid,
            state or state_of(claim),
        )
        results = allocation.devices.results if allocation else ()
        self.suspended.pop(uid, None)
        if state.suspension:
            self.suspended[uid] = state
        return self.devices.set_allocation(uid, (e for e in results if state.is_booked or e.driver != DRIVER))

    def remove_claim(self, uid: str) -> bool:
        self.suspended.pop(uid, None)
        return self.devices.set_allocation(uid, ())

    def overcommitted(self) -> list[frozenset[str]]:
        """Returns the uids of the claims on each device or shared counter that is overcommitted.

        Suspended claims do not count, since their room may be lent.
        """
        return self.devices.overcommitted(self.suspended)

    def known_nodes(self) -> Mask:
        """Returns the rows of every node that a Node or a slice names."""
        rows = self.nodes.present().copy()
        rows[list(self.devices.on_node)] = True
        if not rows.any() and self.devices.attached:
            rows[self._no_node] = True
        return rows
