"""Describes what a prepared claim holds on this node, and reads claims and pods for it. No I/O."""

from collections.abc import Iterable
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from gpuslice.agent.control import Phase
from gpuslice.api.core import Pod
from gpuslice.api.meta import Struct
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim, Result


class PreparedDevice(Struct, frozen=True, kw_only=True):
    """Records one result of an allocation. It is stored in the checkpoint: add fields only with defaults."""

    # Names its slice at the agent, and its CDI device: the claim's UID, a dash and eight digits.
    id: str
    # Only a "slice" runs under the shim. A whole GPU is one if it has a limit, or its queue may suspend it.
    kind: Literal["slice", "whole", "mig", "admin"]
    request: str
    name: str = field(name="device")
    share_id: str = ""
    uuid: str
    # As resized. While a resize is under way, the larger of old and new.
    memory: int
    compute: int
    limit: int | None = None

    @property
    def known_to_agent(self) -> bool:
        return self.kind in ("slice", "whole")


class PreparedClaim(Struct, frozen=True, kw_only=True):
    uid: str
    namespace: str
    name: str
    devices: tuple[PreparedDevice, ...] = field(name="holdings")
    # As the agent last said, except that `RESUMING` is recorded before the agent is asked. The claim's room
    # is free in `SUSPENDED` alone. A release that does not know the field counts that room as held.
    phase: Phase = Phase.RUNNING
    cause: str = ""  # The `Cause` of its suspension, for when the API server cannot be asked.
    running_since: int = 0  # When it was prepared or last resumed, in seconds since the epoch.

    @property
    def suspended(self) -> bool:
        return self.phase is Phase.SUSPENDED

    @property
    def slice_ids(self) -> tuple[str, ...]:
        """Returns the ids of its devices that run under the shim."""
        return tuple(each.id for each in self.devices if each.kind == "slice")

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def device(self, device_id: str) -> PreparedDevice | None:
        return next((each for each in self.devices if each.id == device_id), None)

    def with_device(self, new: PreparedDevice) -> "PreparedClaim":
        return replace(self, devices=tuple(new if each.id == new.id else each for each in self.devices))

    def matches(self, claim: ResourceClaim) -> bool:
        """Says whether `claim` is still allocated as it was. One that was freed may be allocated anew."""
        now = [(result.request, result.device, result.share_id) for result in our_results(claim)]
        then = [(device.request, device.name, device.share_id) for device in self.devices]
        return claim.metadata.uid == self.uid and now == then


def phase_of(slices: Iterable[Phase]) -> Phase:
    """Returns the phase of a claim, which is between running and suspended unless all its slices agree."""
    phases = set(slices) or {Phase.RUNNING}
    if len(phases) == 1:
        return phases.pop()
    # If some run and the rest are suspended, the claim needs its room, and the rest must follow.
    return Phase.SUSPENDING if Phase.SUSPENDING in phases else Phase.RESUMING


def our_results(claim: ResourceClaim) -> list[Result]:
    """Returns the results of our driver, since kubelet asks each driver to prepare its own devices."""
    allocation = claim.status.allocation
    return [result for result in allocation.devices.results if result.driver == DRIVER] if allocation else []


def claim_names(pod: Pod) -> set[str]:
    """Returns a pod's claims: those it names, and those made from templates or for extended resources."""
    status = pod.status
    entries = (
        *pod.spec.resource_claims,
        *status.resource_claim_statuses,
        status.extended_resource_claim_status,
    )
    return {entry.resource_claim_name for entry in entries if entry} - {""}


def claim_uid(device_id: str) -> str:
    """Returns the UID of the claim that a prepared device, or the agent's slice of the same id, is of."""
    return device_id.rpartition("-")[0]
