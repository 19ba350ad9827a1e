"""What one decision may spend on compiling and running selectors, over all its claims and all devices.

Kubernetes bounds one selector on one device. Here other tenants' pods wait while a decision runs, so the sum
is bounded too. It is counted in CEL's steps, not in time, so that a slow machine refuses nothing more.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.resource import DeviceClass, ResourceClaim
from gpuslice.cel.budget import MAX_STEPS, Budget
from gpuslice.cel.selector import Selector, compile_selector
from gpuslice.scheduling.outcomes import Fault, Refusal

# Beyond `MAX_STEPS`, so that a large cluster can still run a pattern on every GPU's uuid.
STEPS_PER_DEVICE = 25

_REFUSALS_KEPT = 1024


class Overdrawn(Refusal):
    def __init__(self, limit: int) -> None:
        super().__init__(
            Fault.TOO_COSTLY,
            f"its selectors cost over {limit:,} steps, summed over all requests and devices: "
            "use fewer of them, fewer loops, and `in` for a list of values",
        )


class Allowance(Budget):
    def __init__(self, devices: int = 0) -> None:
        self.limit = MAX_STEPS + STEPS_PER_DEVICE * devices
        super().__init__(self.limit)
        self._compiled: dict[str, Selector] = {}

    def compile(self, expression: str) -> Selector:
        """Paid for once in a decision, whether or not an earlier one compiled it. Raises `SelectorError`."""
        if expression not in self._compiled:
            self._compiled[expression] = compile_selector(expression)
            self.spend(self._compiled[expression].compiling_steps)
        return self._compiled[expression]

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise Overdrawn(self.limit)


class Allowances:
    """Hands one to each decision, and refuses at no cost whatever has overdrawn one before."""

    def __init__(self, classes: Mapping[str, DeviceClass]) -> None:
        self._classes = classes
        self._begun: tuple[str, Allowance] | None = None
        self._refused: OrderedDict[bytes, str] = OrderedDict()

    @contextmanager
    def spending(
        self, pod: Pod | None, claims: Sequence[ResourceClaim], devices: int, *, last: bool
    ) -> Iterator[Allowance]:
        """Raises `Refusal`. Unless this is the `last` part of a decision, the next gets what is left."""
        begun, self._begun = self._begun, None
        uid = pod.metadata.uid if pod else ""
        cause = self._refused.get(self._likeness(pod, claims)) if self._refused else None
        if cause is None:
            allowance = begun[1] if last and begun and begun[0] == uid else Allowance(devices)
            self._begun = None if last else (uid, allowance)
            try:
                yield allowance
                return
            except Overdrawn as overdrawn:
                cause = self._refused[self._likeness(pod, claims)] = str(overdrawn)
                if len(self._refused) > _REFUSALS_KEPT:
                    self._refused.popitem(last=False)
        names = ", ".join(claim.key for claim in claims[:5])
        raise Refusal(Fault.TOO_COSTLY, f"claim {names}: {cause}")

    def _likeness(self, pod: Pod | None, claims: Sequence[ResourceClaim]) -> bytes:
        """Equal for the pods of one Deployment. Fewer nodes or another class make a new question."""
        requests = [request for claim in claims for request in claim.spec.devices.requests]
        names = {option.device_class_name for request in requests for _, option in request.alternatives}
        parts = (
            [claim.metadata.namespace for claim in claims],
            requests,
            [self._classes[name].spec.selectors for name in sorted(names) if name in self._classes],
            pod and (pod.spec.node_selector, pod.spec.affinity.node_affinity.required),
        )
        return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).digest()
