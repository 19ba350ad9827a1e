"""Gives `kubectl apply` the warnings of `gpuslice check`.

They are optional, so they are skipped under load.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NoReturn

import msgspec

from gpuslice.api.core import Namespace
from gpuslice.api.decode import convert, decode, decode_json
from gpuslice.api.names import CONVERT
from gpuslice.api.ownership import Owner, owner_of_claim
from gpuslice.api.resource import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from gpuslice.cel.selector import DeviceView, view
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import SLICES
from gpuslice.kube.waiting import at_most
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.nvidia_claims import ConvertedSpec
from gpuslice.manifests.mistakes import KnownAttributes
from gpuslice.manifests.nvidia_classes import convert_nvidia_claim, is_offered, nvidia_classes_in
from gpuslice.manifests.warnings import claim_warnings, class_warnings

log = logging.getLogger(__name__)

_MAX_SPEC_BYTES = 16 << 10
_MAX_WAIT_SECONDS = 1.0
_FRESH_SECONDS = 30
# Checks may take a tenth of the CPU time, and the listing of devices a hundredth of the time.
_CHECK_COST_FACTOR, _BURST_SECONDS = 10, 1.0
_LIST_COST_FACTOR = 100


class _WithSpec(msgspec.Struct):
    spec: msgspec.Raw = msgspec.Raw()


class ClaimChecker:
    """Checks claims, claim templates and classes for likely mistakes.

    It lists the devices only when a check needs them: a watch would keep a second copy of every
    ResourceSlice.
    """

    def __init__(
        self,
        client: Client,
        classes: Mapping[str, DeviceClass],
        drivers: Collection[str],
        namespaces: Mapping[str, Namespace],
    ) -> None:
        self._client, self._classes, self._drivers, self._namespaces = client, classes, drivers, namespaces
        self._known = KnownAttributes()
        self._needed, self._fresh = asyncio.Event(), asyncio.Event()
        self._budget_restored_at = 0.0

    async def run(self) -> NoReturn:
        while True:
            await self._needed.wait()
            start = time.monotonic()
            try:
                self._known = KnownAttributes(_one_per_model((await self._client.list(SLICES)).items))
            except ApiError as error:
                log.warning("warnings about claims are based on the devices last listed: %s", error)
            self._fresh.set()
            await asyncio.sleep(max(_FRESH_SECONDS, (time.monotonic() - start) * _LIST_COST_FACTOR))
            self._fresh.clear()
            self._needed.clear()

    async def warnings_for(self, kind: str, raw: msgspec.Raw, namespace: str) -> list[str]:
        """Returns the warnings for an object that has not been validated yet.

        A malformed object gets none, since the API server says what is wrong with it.
        """
        self._needed.set()
        await at_most(_MAX_WAIT_SECONDS, self._fresh)
        now, start = time.monotonic(), time.thread_time()
        if self._budget_restored_at > now + _BURST_SECONDS * _CHECK_COST_FACTOR:
            return []
        try:
            is_small = len(decode_json(raw, _WithSpec).spec) <= _MAX_SPEC_BYTES
            return self._check(kind, raw, namespace) if is_small else []
        except msgspec.ValidationError:
            return []
        finally:
            self._budget_restored_at = (
                max(self._budget_restored_at, now) + (time.thread_time() - start) * _CHECK_COST_FACTOR
            )

    def _check(self, kind: str, raw: msgspec.Raw, namespace: str) -> list[str]:
        if kind == "DeviceClass":
            item = decode(raw, DeviceClass)
            return [f"{kind} {item.key}: {each}" for each in class_warnings(item, self._known)]
        if kind == "ResourceClaim":
            claim = decode(raw, ResourceClaim)
        else:
            template = decode(raw, ResourceClaimTemplate)
            claim = ResourceClaim(metadata=template.metadata, spec=template.spec.spec)
        found: list[str] = []
        if kind != "ResourceClaim" and nvidia_classes_in(claim.spec):  # A claim has been converted by now.
            try:
                converted = self._as_converted(claim, namespace)
            except Unconvertible as error:
                return [f"{kind} {claim.metadata.name}: its claims will be refused: {error}"]
            if converted:
                claim, found = (
                    convert(
                        {"metadata": {"name": claim.metadata.name}, "spec": converted.spec}, ResourceClaim
                    ),
                    list(converted.notes),
                )
        owner = owner_of_claim(claim.spec, self._classes.get, self._drivers)
        if owner is not Owner.SOMEONE_ELSE or not claim.spec.devices.requests:
            found += claim_warnings(claim, self._classes, self._known)
        return [f"{kind} {claim.metadata.name}: {each}" for each in found]

    def _as_converted(self, claim: ResourceClaim, namespace: str) -> ConvertedSpec | None:
        known = self._namespaces.get(namespace)
        label = known.metadata.labels.get(CONVERT) if known else None
        if not is_offered(label, self._classes):
            return None
        spec = msgspec.json.decode(msgspec.json.encode(claim.spec))
        return convert_nvidia_claim(spec, self._classes, self._drivers, opted_in=label == "true")


def _one_per_model(slices: Iterable[ResourceSlice]) -> Iterator[DeviceView]:
    """Yields one device of each model, since thousands of devices show no more attributes than those."""
    seen = set()
    for spec in (each.spec for each in slices):
        for device in spec.devices:
            names = (device.attributes.get(name) for name in ("productName", "profile"))
            if (model := (spec.driver, *device.attributes, *device.capacity, *names)) not in seen:
                seen.add(model)
                yield view(spec.driver, device)
