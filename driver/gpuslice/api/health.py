"""Records in the API which GPUs are out of service, and why.

A withdrawn GPU is in no ResourceSlice's devices, so the ResourceSlice's annotation describes it. The
ResourceSlice itself stays, even with no device left.
"""

from collections.abc import Iterable
from enum import StrEnum

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.meta import Object, Struct, Taint
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceSlice, Result

# On a Node, as an annotation: GPUs by name or UUID, with commas between, or `all`.
DRAIN = f"{DRIVER}/drain"
ALL = "all"
# On a ResourceSlice, as annotations that the plugin writes.
OUT_OF_SERVICE = f"{DRIVER}/out-of-service"
NEEDS_READY_POD = f"{DRIVER}/needs-ready-pod"

# While this is true, NVIDIA's container runtime gives GPUs to containers that have no claim. The GPU Operator
# sets it from the variable.
ENVVAR_SETTING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
ENVVAR_VARIABLE = ENVVAR_SETTING.upper().replace("-", "_")

_PLUGIN_LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "node"}
PLUGIN_SELECTOR = ",".join(f"{key}={value}" for key, value in _PLUGIN_LABELS.items())


class State(StrEnum):
    SICK = "sick"
    DRAINED = "drained"
    WITHHELD = "withheld"


def describe_state(state: str) -> str:
    """Returns the word for a state in a message. JSON, metrics and taints spell "unhealthy" as `sick`."""
    return "unhealthy" if state == State.SICK else state


class Cause(StrEnum):
    """The values of an outage's `reason`."""

    XID = "Xid"
    ECC = "UncorrectableECC"
    NEEDS_RESET = "NeedsReset"
    LOST = "Lost"
    UNRESPONSIVE = "Unresponsive"
    NO_DRIVER = "NoDriver"
    DRAINED = "Drained"
    DEVICE_PLUGIN = "DevicePlugin"
    OTHER_DRIVER = "OtherDRADriver"
    DRIVER_UPGRADE = "DriverUpgrade"
    DRIVER_FILES = "DriverFilesMissing"
    COMPUTE_MODE = "ComputeMode"
    SELINUX = "SELinuxLabelFailed"
    EXPOSED = "RuntimeExposesGPUs"


# For these the node itself cannot prepare or enforce a slice, and an admin must put it right.
NODE_FAULTS = frozenset({Cause.DRIVER_FILES, Cause.COMPUTE_MODE, Cause.SELINUX, Cause.EXPOSED})


class Outage(Struct, frozen=True, kw_only=True):
    """One physical GPU that is out of service.

    `state` and `reason` are plain text, since a later release may have more of them.
    """

    gpu: str
    uuid: str
    product_name: str = ""
    # Bytes of memory, by device name: the GPU itself, or those of its MIG instances that are out.
    devices: dict[str, int]
    state: str
    reason: str
    # Follows "gpu-0 is unhealthy: ", and ends with the fix.
    message: str
    since: str
    # Whether it has stayed lost, or in need of a reset, for so long that its pods should run elsewhere.
    failed: bool = False

    def __str__(self) -> str:
        return f"{self.gpu} is {describe_state(self.state)}: {self.message}"

    @property
    def taint(self) -> Taint | None:
        """Returns the device taint, or None for a withheld GPU, which no toleration may unlock."""
        if self.state == State.WITHHELD:
            return None
        key = f"{DRIVER}/{self.state}"
        return Taint(key=key, value=self.reason, effect="NoSchedule", time_added=self.since)

    def blocks(self, result: Result) -> bool:
        """Returns whether this outage keeps an allocation on its node from starting."""
        if result.driver != DRIVER or result.device not in self.devices:
            return False
        taint = self.taint
        return taint is None or not any(each.tolerates(taint) for each in result.tolerations)


class _Report(Struct, frozen=True, kw_only=True):
    version: int
    gpus: tuple[Outage, ...]


def annotation(outages: Iterable[Outage]) -> dict[str, str]:
    report = _Report(version=1, gpus=tuple(outages))
    return {OUT_OF_SERVICE: msgspec.json.encode(report).decode()} if report.gpus else {}


def outages(resource_slice: ResourceSlice) -> tuple[Outage, ...]:
    """Returns a ResourceSlice's outages, or none if its annotation cannot be read.

    Taints and withdrawal do their work without the annotation.
    """
    text = resource_slice.metadata.annotations.get(OUT_OF_SERVICE)
    if text is None or resource_slice.spec.driver != DRIVER:
        return ()
    try:
        report = msgspec.json.decode(text, type=_Report)
    except (msgspec.DecodeError, RecursionError):
        return ()
    return report.gpus if report.version == 1 else ()


def drained(node: Object) -> list[str]:
    """Returns the GPUs that the Node's drain annotation names."""
    return list(dict.fromkeys(node.metadata.annotations.get(DRAIN, "").replace(",", " ").split()))


def needs_ready_pod(resource_slice: ResourceSlice) -> bool:
    """Returns whether the slice's node takes new work only while a pod there `is_ready_plugin`."""
    marked = resource_slice.metadata.annotations.get(NEEDS_READY_POD) == "true"
    return marked and resource_slice.spec.driver == DRIVER


def is_plugin(pod: Pod, namespace: str) -> bool:
    """Returns whether this is a plugin pod in gpuslice's `namespace`, where tenants make no pods."""
    return pod.metadata.namespace == namespace and _PLUGIN_LABELS.items() <= pod.metadata.labels.items()


def is_ready_plugin(pod: Pod, namespace: str) -> bool:
    return (
        is_plugin(pod, namespace)
        and not pod.metadata.deletion_timestamp
        and any(each.type == "Ready" and each.status == "True" for each in pod.status.conditions)
    )
