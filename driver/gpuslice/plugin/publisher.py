"""Keeps the node's ResourceSlice true. Publishing once is not enough: kubelet deletes it as it starts."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.api.names import DRIVER
from gpuslice.api.resource import Device, ResourceSlice, SliceSpec
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import NODES, SLICES
from gpuslice.plugin import slices
from gpuslice.plugin.node import ThisNode

log = logging.getLogger(__name__)

_FIRST_WAIT = 0.1
# Also how soon we notice that a feature gate has been turned on.
_LONGEST_WAIT = 60.0


class Publisher:
    def __init__(self, client: Client, node: ThisNode) -> None:
        self._client = client
        self._node = node
        self._stale = asyncio.Event()
        self._slices = Informer(
            client,
            SLICES,
            lambda old, new: self.wake(),
            fields=f"spec.nodeName={node.name},spec.driver={DRIVER}",
        )
        # The devices that we last sent, and what the API server made of them.
        self._last_write: tuple[tuple[Device, ...], tuple[Device, ...]] | None = None

    def wake(self) -> None:
        self._stale.set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._slices.run())
            await self._slices.synced.wait()
            retry = _FIRST_WAIT
            while True:
                self._stale.clear()
                try:
                    await self._publish()
                    wait, retry = _LONGEST_WAIT, _FIRST_WAIT
                except ApiError as error:
                    if isinstance(error, Conflict | NotFound | Unavailable):
                        log.info("will publish again: %s", error)
                    else:
                        self._node.warn("PublishFailed", f"gpuslice cannot publish this node's GPUs: {error}")
                    wait, retry = retry, min(retry * 2, _LONGEST_WAIT)
                await asyncio.sleep(_FIRST_WAIT)  # If something else rewrites the slice, we fight it slowly.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stale.wait(), wait)

    async def _publish(self) -> None:
        if self._node.gpus is None:
            return
        wanted = slices.resource_slice(self._node.name, self._node.gpus)
        stored = self._slices.objects.get(wanted.key)
        for other in list(self._slices.objects.values()):
            if other is not stored or not wanted.spec.devices:
                with suppress(NotFound):
                    await self._client.delete(SLICES, other.key, uid=other.metadata.uid)
        if not wanted.spec.devices or (stored and _same(stored.spec, wanted.spec)):
            return
        reply = await self._write(stored, wanted)
        self._slices.saw(reply)
        self._last_write = (wanted.spec.devices, reply.spec.devices)
        if _shared(reply.spec) < _shared(wanted.spec):
            self._node.warn(
                "FeatureGateOff",
                "the API server dropped allowMultipleAllocations from this node's ResourceSlice, so its GPUs "
                "can only be claimed whole: turn on the feature gate DRAConsumableCapacity in "
                "kube-apiserver, kube-scheduler, kube-controller-manager and kubelet",
            )

    async def _write(self, stored: ResourceSlice | None, wanted: ResourceSlice) -> ResourceSlice:
        generation = 1
        if stored:
            # Sending again what the server has trimmed before changes nothing, and so is no new generation.
            repeat = self._last_write == (wanted.spec.devices, stored.spec.devices)
            generation = stored.spec.pool.generation + (0 if repeat else 1)
        # With the Node as its owner, the slice does not outlive it.
        node = await self._client.get(NODES, self._node.name)
        owner = {
            "apiVersion": "v1",
            "kind": "Node",
            "name": node.key,
            "uid": node.metadata.uid,
            "controller": True,
        }
        metadata = {"name": wanted.key, "ownerReferences": [owner]}
        spec = replace(wanted.spec, pool=replace(wanted.spec.pool, generation=generation))
        if stored is None:
            log.info("publishing ResourceSlice %s", wanted.key)
            return await self._client.create(SLICES, {"metadata": metadata, "spec": spec})
        metadata["resourceVersion"] = stored.metadata.resource_version
        return await self._client.replace(SLICES, wanted.key, {"metadata": metadata, "spec": spec})


def _same(stored: SliceSpec, wanted: SliceSpec) -> bool:
    return (stored.devices, stored.pool.resource_slice_count) == (wanted.devices, 1)


def _shared(spec: SliceSpec) -> int:
    return sum(device.allow_multiple_allocations for device in spec.devices)
