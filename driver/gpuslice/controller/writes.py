"""Makes the leader's guarded writes. Each shows its outcome to the informers before it returns or raises."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuslice.api.allocations import is_usable_on, reserved_pods
from gpuslice.api.core import NodeAffinity, Pod
from gpuslice.api.meta import NodeSelector
from gpuslice.api.names import CLAIM_FINALIZER, EXPECTED_START, GATE, PLACE_IN_LINE
from gpuslice.api.ranks import cpu_resources, main_container
from gpuslice.api.resource import Allocation, Consumer, DeviceStatus, ResourceClaim, only_node
from gpuslice.api.stuck_pods import was_deleted_before_its_claim
from gpuslice.api.waiting import WAITING
from gpuslice.backoff import Backoff
from gpuslice.controller.informers import Informers
from gpuslice.controller.process.term import manager_of
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.kinds import CLAIMS, PODS

T = TypeVar("T")

_MAX_ATTEMPTS = 3
_MAX_CONCURRENT = 16
_BACKOFF = Backoff(initial=0.2, maximum=2.0)
UNALLOCATED = {"allocation": None, "reservedFor": None, "devices": None}


class Writer:
    """Writes to claims and pods. `Conflict` or `NotFound` means that the decision should be made afresh."""

    def __init__(self, client: Client, informers: Informers, term: str) -> None:
        self._client = client
        self._informers = informers
        self._manager = manager_of(term)

    async def allocate(self, claim: ResourceClaim, allocation: Allocation, pod: Pod) -> ResourceClaim:
        """Allocates and reserves in one write: Kubernetes frees only a claim that was once reserved."""
        meta = claim.metadata
        consumer = Consumer(resource="pods", name=pod.metadata.name, uid=pod.metadata.uid)
        if any(result.binding_conditions for result in allocation.devices.results):
            # kube-scheduler times its wait for them from this.
            allocation = replace(allocation, allocation_timestamp=timestamp())
        attempts_left = _MAX_ATTEMPTS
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

    async def deallocate(self, *claims: ResourceClaim, despite: Pod | None = None) -> None:
        """Clears allocations, unless a pod has been bound to use one. The claims must be assumed meanwhile.

        This races the bind, and the node may prepare the claim in between. So the devices stay in the cache
        until we have looked again afterwards, and a pod that was bound meanwhile gets the same ones back.
        `despite` is a pod that was known to be bound, and that cannot start for want of another claim.
        """
        for claim in claims:
            allocation, bound = claim.status.allocation, await self._bound_user(claim, despite)
            latest = self._informers.claims.objects.get(claim.key)
            is_latest = latest and latest.metadata.resource_version == claim.metadata.resource_version
            if bound or not is_latest or allocation is None:
                raise Conflict(f"ResourceClaim {claim.key} changed before it could be deallocated")
            cleared = await self._clear(claim)
            if pod := await self._bound_user(claim, despite):
                await self.allocate(cleared, allocation, pod)

    async def write_devices(
        self, claim: ResourceClaim, statuses: Callable[[ResourceClaim], list[DeviceStatus]]
    ) -> None:
        """Writes grants. The node writes to the same list, so `statuses` is asked again if that changes."""
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                await self._write_status(claim, {"devices": statuses(claim)})
                return
            except (Conflict, Unavailable):
                claim = await self._refresh(claim)
                if not attempts_left:
                    raise

    async def resize_cpu(self, pod: Pod, millicores: int) -> None:
        meta, container = pod.metadata, pod.spec.containers[main_container(pod)]
        containers = [{"name": container.name, "resources": cpu_resources(container, millicores)}]
        change = {"metadata": {"uid": meta.uid}, "spec": {"containers": containers}}
        self._informers.pods.observe(
            await self._client.patch(
                PODS, meta.name, change, meta.namespace, subresource="resize", style="strategic-merge"
            )
        )

    async def annotate(self, pod: Pod, annotations: dict[str, str]) -> None:
        meta = pod.metadata
        change = {"metadata": {"uid": meta.uid, "annotations": annotations}}
        self._informers.pods.observe(await self._client.patch(PODS, meta.name, change, meta.namespace))

    async def ungate(self, pod: Pod, *, pin_to: str = "") -> None:
        """Removes our gate. A pin cannot be undone, so it is only for a gang's member with no claim."""
        meta, change = pod.metadata, without_gate(pod)
        if pin_to:
            change["spec"]["affinity"] = {"nodeAffinity": NodeAffinity(required=_pinned(pod, pin_to))}
        patch = partial(self._client.patch, PODS, meta.name, change, meta.namespace, style="strategic-merge")
        self._informers.pods.observe(await _retry(patch, _MAX_ATTEMPTS))

    async def _bound_user(self, claim: ResourceClaim, despite: Pod | None) -> Pod | None:
        """Asks the API server for a bound pod that uses the claim, since the informers may lag."""
        for consumer in reserved_pods(claim, self._informers.users(claim)):
            with suppress(NotFound):
                pod = await _retry(partial(self._client.get, PODS, consumer.name, claim.metadata.namespace))
                known = despite is not None and progress_of(pod) == progress_of(despite)
                live = pod.metadata.uid == consumer.uid and not (
                    pod.finished or was_deleted_before_its_claim(pod)
                )
                if live and not known and pod.spec.node_name and is_usable_on(claim, pod.spec.node_name):
                    return pod
        return None

    async def _clear(self, claim: ResourceClaim) -> ResourceClaim:
        try:
            return await self._write_status(claim, UNALLOCATED)
        except (Conflict, Unavailable):
            fresh = await self._refresh(claim)
            if fresh.status.allocation:
                raise
            return fresh

    async def _write_status(self, claim: ResourceClaim, status: dict[str, Any]) -> ResourceClaim:
        meta = claim.metadata
        change = {"metadata": {"resourceVersion": meta.resource_version}, "status": status}
        written = await self._client.patch(
            CLAIMS, meta.name, change, meta.namespace, subresource="status", manager=self._manager
        )
        self._informers.claims.observe(written)
        return written

    async def _refresh(self, claim: ResourceClaim) -> ResourceClaim:
        """Reads the claim, however long an outage lasts: its devices stay assumed until we know."""
        fresh = await _retry(partial(self._client.get, CLAIMS, claim.metadata.name, claim.metadata.namespace))
        self._informers.claims.observe(fresh)
        if fresh.metadata.uid != claim.metadata.uid:
            raise NotFound(f"ResourceClaim {claim.key} was replaced")
        return fresh


async def each_of(items: Iterable[T], write: Callable[[T], Awaitable[None]]) -> None:
    """Writes several items at a time. After an error it begins no more, and raises it when all have ended."""
    left, errors = deque(items), list[ApiError]()

    async def work() -> None:
        try:
            while left and not errors:
                await write(left.popleft())
        except ApiError as error:
            errors.append(error)

    if len(left) > 1:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(len(left), _MAX_CONCURRENT)):
                tasks.create_task(work())
    await work()
    if errors:
        raise errors[0]


def without_gate(pod: Pod) -> dict[str, Any]:
    """Returns a strategic merge patch that removes our gate, and leaves others' gates."""
    metadata = {
        "uid": pod.metadata.uid,
        "annotations": dict.fromkeys((PLACE_IN_LINE, EXPECTED_START, WAITING)),
    }
    return {"metadata": metadata, "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}}


def is_outdated(error: ApiError) -> bool:
    return isinstance(error, Conflict | NotFound)


async def _retry(request: Callable[[], Awaitable[T]], attempts: int | None = None) -> T:
    attempt = 1
    while True:
        try:
            return await request()
        except ApiError as error:
            # An API server that has just started forbids everything, until it has read the roles.
            transient = isinstance(error, Unavailable) or (attempts is None and error.status in (401, 403))
            if not transient or attempt == attempts:
                raise
        await asyncio.sleep(_BACKOFF.delay(attempt))
        attempt += 1


def _pinned(pod: Pod, node: str) -> NodeSelector:
    """Narrows the pod's node affinity term by term, which is all that a gated pod allows."""
    pin, required = only_node(node), pod.spec.affinity.node_affinity.required
    if required is None or not required.node_selector_terms:
        return pin
    fields = pin.node_selector_terms[0].match_fields
    terms = (replace(term, match_fields=term.match_fields + fields) for term in required.node_selector_terms)
    return NodeSelector(node_selector_terms=tuple(terms))


def _shares(allocation: Allocation | None) -> list[tuple[str, ...]] | None:
    """Returns what identifies an allocation, however the API server has respelt it."""
    if allocation is None:
        return None
    return [(r.request, r.driver, r.pool, r.device, r.share_id) for r in allocation.devices.results]


def progress_of(pod: Pod) -> tuple[str, str, str]:
    """Returns the pod's uid, node and phase, which show whether it has been replaced, bound or started."""
    return pod.metadata.uid, pod.spec.node_name, pod.status.phase
