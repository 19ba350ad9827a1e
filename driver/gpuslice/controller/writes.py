"""The leader's writes. Each is guarded, and leaves its outcome in the view before it returns or raises."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.names import CLAIM_FINALIZER, GATE
from gpuslice.api.resource import Allocation, Consumer, ResourceClaim
from gpuslice.controller.view import View
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.kinds import CLAIMS, PODS

T = TypeVar("T")

_ATTEMPTS = 3


class Writer:
    """`Conflict` or `NotFound` means that the decision was based on old news, and should be made afresh."""

    def __init__(self, client: Client, view: View, term: str) -> None:
        self._client = client
        self._view = view
        self._manager = f"gpuslice/{term}"  # The fence compares this with the Lease.

    async def allocate(self, claim: ResourceClaim, allocation: Allocation, pod: Pod) -> ResourceClaim:
        """Allocates and reserves in one write: Kubernetes frees only a claim that was once reserved."""
        meta = claim.metadata
        consumer = Consumer(resource="pods", name=pod.metadata.name, uid=pod.metadata.uid)
        if any(result.binding_conditions for result in allocation.devices.results):
            # kube-scheduler times its wait for them from this.
            allocation = replace(allocation, allocation_timestamp=timestamp())
        attempts_left = _ATTEMPTS
        while True:
            try:
                if CLAIM_FINALIZER not in claim.metadata.finalizers:  # A status write cannot add it.
                    change = {
                        "resourceVersion": claim.metadata.resource_version,
                        "finalizers": [CLAIM_FINALIZER],
                    }
                    claim = await self._client.patch(
                        CLAIMS, meta.name, {"metadata": change}, meta.namespace, style="strategic-merge"
                    )
                return await self._write_status(claim, {"allocation": allocation, "reservedFor": [consumer]})
            except (Conflict, Unavailable) as error:
                # If the reply was lost, the write may have been made.
                claim = await self._refresh(claim)
                if _shares(claim.status.allocation) == _shares(allocation):
                    return claim
                if claim.status.allocation or claim.metadata.deletion_timestamp:
                    raise Conflict(
                        f"ResourceClaim {claim.key} changed while it was being allocated"
                    ) from error
                attempts_left -= 1
                if not attempts_left:
                    raise

    async def take_back(self, *claims: ResourceClaim) -> None:
        """Clears allocations, unless a pod that one is reserved for has moved on from what the view says.

        This races the bind. Looking once more, just before, leaves a gap of one request.
        """
        for claim in claims:
            for consumer in claim.status.reserved_for:
                with suppress(NotFound):
                    await self._confirm(f"{claim.metadata.namespace}/{consumer.name}")
            try:
                await self._write_status(claim, {"allocation": None, "reservedFor": None, "devices": None})
            except (Conflict, Unavailable):
                await self._refresh(claim)
                raise

    async def lift_gate(self, pod: Pod) -> None:
        meta = pod.metadata
        change = {
            "metadata": {"uid": meta.uid},
            "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]},
        }
        patch = partial(self._client.patch, PODS, meta.name, change, meta.namespace, style="strategic-merge")
        self._view.pods.saw(await _persist(patch, _ATTEMPTS))

    async def evict(self, pod: Pod) -> None:
        await self._confirm(pod.key)
        await self._client.evict(pod.metadata.name, pod.metadata.namespace, uid=pod.metadata.uid)

    async def _confirm(self, pod_key: str) -> None:
        namespace, _, name = pod_key.partition("/")
        believed = self._view.pods.objects.get(pod_key)
        pod = await self._client.get(PODS, name, namespace)
        if _progress(pod) != _progress(believed) and (believed is not None or not pod.finished):
            raise Conflict(f"pod {pod_key} has moved on")

    async def _write_status(self, claim: ResourceClaim, status: dict[str, Any]) -> ResourceClaim:
        meta = claim.metadata
        change = {"metadata": {"resourceVersion": meta.resource_version}, "status": status}
        written = await self._client.patch(
            CLAIMS, meta.name, change, meta.namespace, subresource="status", manager=self._manager
        )
        self._view.claims.saw(written)
        return written

    async def _refresh(self, claim: ResourceClaim) -> ResourceClaim:
        """Outlasts an outage, since until we know a write's outcome its devices must stay booked."""
        fresh = await _persist(
            partial(self._client.get, CLAIMS, claim.metadata.name, claim.metadata.namespace)
        )
        self._view.claims.saw(fresh)
        if fresh.metadata.uid != claim.metadata.uid:
            raise NotFound(f"ResourceClaim {claim.key} was replaced")
        return fresh


def is_old_news(error: ApiError) -> bool:
    return isinstance(error, Conflict | NotFound)


async def _persist(request: Callable[[], Awaitable[T]], attempts: int | None = None) -> T:
    attempt = 1
    while True:
        try:
            return await request()
        except Unavailable:
            if attempt == attempts:
                raise
        await asyncio.sleep(min(0.2 * attempt, 2))
        attempt += 1


def _shares(allocation: Allocation | None) -> list[tuple[str, ...]] | None:
    """What identifies an allocation, however the API server has respelt it."""
    if allocation is None:
        return None
    return [(r.request, r.driver, r.pool, r.device, r.share_id) for r in allocation.devices.results]


def _progress(pod: Pod | None) -> tuple[str, str, str] | None:
    return None if pod is None else (pod.metadata.uid, pod.spec.node_name, pod.status.phase)
