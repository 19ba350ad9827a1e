"""Keeps the models of GPU that the cluster has, of which a percentage of memory is taken.

Every replica needs them. So it reads only a few fields of each ResourceSlice, and keeps equal devices once.
"""

from collections import Counter

from gpuslice.api.meta import Object, Struct
from gpuslice.api.names import DRIVER
from gpuslice.api.quantity import MIB, whole
from gpuslice.api.resource import Attribute
from gpuslice.api.resource import Counter as Amount
from gpuslice.kube.client import Client
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import SLICES, Kind
from gpuslice.manifests.conversion.cards import Card
from gpuslice.manifests.conversion.gpu_request import MOST_MEMORY


class _ModelName(Struct, frozen=True, kw_only=True):
    product_name: Attribute = Attribute()


class _ModelSize(Struct, frozen=True, kw_only=True):
    memory: Amount = Amount(value=0)


class _ModelDevice(Struct, frozen=True, kw_only=True):
    attributes: _ModelName = _ModelName()
    capacity: _ModelSize = _ModelSize()
    allow_multiple_allocations: bool = False


class _ModelSpec(Struct, frozen=True, kw_only=True):
    devices: frozenset[_ModelDevice] | None = None


class _ModelSlice(Object, frozen=True, kw_only=True):
    spec: _ModelSpec = _ModelSpec()


_SLICES = Kind(SLICES.api_version, SLICES.name, SLICES.plural, _ModelSlice)


class GpuModels:
    """Counts, for each model that can be sliced, the ResourceSlices that have it."""

    def __init__(self, client: Client) -> None:
        self.known: Counter[Card] = Counter()
        self.informer = Informer(client, _SLICES, self._on_slice, fields=f"spec.driver={DRIVER}")

    def _on_slice(self, old: _ModelSlice | None, new: _ModelSlice | None) -> None:
        self.known += _models_in(new)
        self.known -= _models_in(old)


def _models_in(resource_slice: _ModelSlice | None) -> Counter[Card]:
    return Counter(
        Card(each.attributes.product_name.string or "", memory)
        for each in (resource_slice and resource_slice.spec.devices) or ()
        if each.allow_multiple_allocations
        and MIB <= (memory := whole(each.capacity.memory.value)) <= MOST_MEMORY * MIB
    )
