"""Records in a claim's allocation the terms on which it was admitted.

A pod's labels and annotations can be edited while it runs. An allocation cannot, and only the controller
writes one, so every later leader charges by the receipt. It is addressed to a driver that does not exist,
which nodes skip.
"""

import msgspec
from msgspec.structs import replace

from gpuslice.api.meta import Struct
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import Allocation, Config, Opaque, ResourceClaim

_ADDRESS = f"receipt.{DRIVER}"
# Whatever a claim's owner writes has the other source, "FromClaim".
_SOURCE = "FromClass"


class ChargedDevice(Struct, frozen=True, array_like=True):
    """The facts by which a device is charged.

    They are stored because a GPU that is out of service is in no ResourceSlice.
    """

    device: str
    product: str
    nano_gpus: int
    """The device's part of a physical GPU, in billionths."""
    memory: int
    """The device's memory, in bytes."""


class Receipt(Struct, frozen=True, kw_only=True):
    """The queue and the charge of an admitted claim.

    This is a stored format: add fields only with defaults.
    """

    version: int
    queue: str = ""
    """The queue that was asked for. Empty means the namespace's default, whichever that comes to be."""
    preemptible: bool = True
    decision_id: str = msgspec.field(default="", name="turn")
    """The name of the decision, if it allocated several claims. A lost member's replacement inherits it."""
    nano_gpus: int = 0
    """The total charge of that decision, in billionths of a GPU."""
    devices: tuple[ChargedDevice, ...] = msgspec.field(default=(), name="cards")
    any_node: bool = False
    """Whether the pod has an owner and was created with no `nodeName`, which a bound pod no longer shows."""
    moved: bool = False
    """Whether the pod is the successor of one that was moved."""
    shim: bool = False
    """Whether even a whole GPU runs under the shim, so that its queue can see it idle and suspend it."""


VERSION = 1


def with_receipt(allocation: Allocation, receipt: Receipt) -> Allocation:
    entry = Config(source=_SOURCE, opaque=Opaque(driver=_ADDRESS, parameters=msgspec.to_builtins(receipt)))
    devices = allocation.devices
    return replace(allocation, devices=replace(devices, config=(*devices.config, entry)))


def receipt_of(claim: ResourceClaim) -> Receipt | None:
    """Returns the claim's receipt.

    It has none if it is unallocated, or was allocated by kube-scheduler or by a release that wrote none.
    """
    return receipt_in(claim.status.allocation) if claim.status.allocation else None


def receipt_in(allocation: Allocation) -> Receipt | None:
    for entry in reversed(allocation.devices.config):
        if entry.source == _SOURCE and entry.opaque and entry.opaque.driver == _ADDRESS:
            try:
                return msgspec.convert(entry.opaque.parameters, Receipt)
            except msgspec.ValidationError:
                return None
    return None
