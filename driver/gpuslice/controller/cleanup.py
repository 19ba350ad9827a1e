"""Cleans up after a controller that has been removed or turned off. The chart runs it as a hook.

It runs after Helm has deleted the chart's objects, not before: until then the webhook gates new pods. Each
step depends only on what the cluster shows, so it can be run again at any point. Only `stop_nodes` runs
before, so that suspended pods are resumed while the plugins can still say how that went.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from gpuslice.api.allocations import holds_ours, is_pod_group, reserved_pods
from gpuslice.api.chart import CONTROLLER, DAEMON_SET
from gpuslice.api.core import Pod
from gpuslice.api.errors import GpusliceError
from gpuslice.api.gates import is_gated
from gpuslice.api.grant import GrantStatus, device_statuses, grant_status_of
from gpuslice.api.meta import Metadata, Object, Struct
from gpuslice.api.names import CONVERTED, DRIVER
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.controller.webhook.certificate import WEBHOOKS
from gpuslice.controller.writes import UNALLOCATED, each_of, without_gate
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import CLAIMS, DAEMON_SETS, PODS, SLICES, TEMPLATES, Kind
from gpuslice.kube.lease import LEASES

T = TypeVar("T", bound=Object)

STRANDED = (
    "Without the plugin, a new process in them cannot use its GPU, and they hang in Terminating. "
    "Install gpuslice again, or delete them with --force."
)
LEFT_SUSPENDED = (
    "Their nodes could not resume them, as when other pods have their room. They keep their state, but their "
    "CUDA calls wait until you install gpuslice again."
)

_CHART_SELECTOR = "app.kubernetes.io/name=gpuslice"
# Longer than the webhook's timeout: a pod that it gated just before it went may not be stored yet.
_QUIET_SECONDS = 4.0
_EVENT_FLUSH_SECONDS = 20
_NODES_SECONDS = 150  # Longer than the grace period of the nodes' pods.


class _Subject(Struct, frozen=True, kw_only=True):
    namespace: str = ""


class _RoleBinding(Object, frozen=True, kw_only=True):
    subjects: tuple[_Subject, ...] = ()


_ADMISSION = WEBHOOKS.api_version
_ROLE_BINDINGS = Kind(
    "rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings", _RoleBinding
)
_DEPLOYMENTS = Kind("apps/v1", "Deployment", "deployments", Object)
_ADMISSION_KINDS: tuple[Kind[Object], ...] = (
    WEBHOOKS,
    Kind(_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", Object),
    Kind(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", Object),
)


@dataclass
class Outcome:
    """Lists what a cleanup did, or would do. Pods and claims are written `namespace/name`."""

    deleted: list[str] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)
    released: list[str] = field(default_factory=list)
    live: dict[str, list[str]] = field(default_factory=dict)
    """The pods that use each claim which is left with no plugin to serve it."""
    suspended: list[str] = field(default_factory=list)
    """The pods whose claims are suspended."""
    removed: bool = False
    """Whether the nodes' plugins have gone too. If not, each resumes its claims as they find room."""
    failures: list[str] = field(default_factory=list)


async def preview(client: Client) -> Outcome:
    """Returns what would become of pods and claims if gpuslice were removed now."""
    gated, claims = await _gated(client), await _allocated(client)
    unused = _unused(claims, gated)
    freed = {claim.key for claim in unused}
    live = _holders([claim for claim in claims if claim.key not in freed])
    return Outcome(
        freed=sorted(freed), released=[pod.key for pod in gated], live=live, suspended=_suspended_pods(claims)
    )


async def stop_nodes(client: Client, namespace: str) -> Outcome:
    """Deletes the nodes' DaemonSet if any claim is suspended, and waits for its pods to end.

    A plugin whose DaemonSet is being deleted first resumes every claim that has room.
    """
    if any(_is_suspended(each) or _is_changing(each) for each in await _allocated(client)):
        with suppress(NotFound, TimeoutError):
            path = DAEMON_SETS.path(namespace, DAEMON_SET)
            await client.request("DELETE", path, {"propagationPolicy": "Foreground"})
            async with asyncio.timeout(_NODES_SECONDS):
                while await client.get(DAEMON_SETS, DAEMON_SET, namespace):
                    await asyncio.sleep(0.5)
    return Outcome(suspended=_suspended_pods(await _allocated(client)), removed=True)


async def clean_up(client: Client, namespace: str) -> Outcome:
    """Releases the gated pods and, if all of gpuslice has been removed, deletes what it left behind.

    While the nodes' DaemonSet exists, only the controller has gone, and kube-scheduler takes over.
    """
    with suppress(NotFound):  # A wrong --namespace must not make an installed chart look removed.
        for subject in (await client.get(_ROLE_BINDINGS, DAEMON_SET)).subjects[:1]:
            namespace = subject.namespace
    if await _exists(client, _DEPLOYMENTS, CONTROLLER, namespace):
        raise GpusliceError(
            f"the controller is still installed in namespace {namespace}, so nothing was changed: run "
            "`helm uninstall` first, or add --dry-run to see which pods that would strand"
        )
    removed = not await _exists(client, DAEMON_SETS, DAEMON_SET, namespace)
    cleaner = _Cleaner(client, removed)
    if removed:
        # Or else kube-scheduler would send pods to nodes that can never start them.
        await cleaner.delete(SLICES, (await client.list(SLICES, fields=f"spec.driver={DRIVER}")).items)
        for kind in _ADMISSION_KINDS:
            await cleaner.delete(kind, (await client.list(kind, labels=_CHART_SELECTOR)).items)
        await cleaner.delete(TEMPLATES, (await client.list(TEMPLATES, labels=f"{CONVERTED}=true")).items)
    cleaner.outcome.suspended = _suspended_pods(await _allocated(client))
    earlier_failures = len(cleaner.outcome.failures)
    await asyncio.gather(cleaner.release(), asyncio.sleep(_QUIET_SECONDS))
    del cleaner.outcome.failures[earlier_failures:]
    await cleaner.release()
    await cleaner.delete(LEASES, [Object(metadata=Metadata(name=CONTROLLER, namespace=namespace))])
    if removed:
        cleaner.outcome.live = _holders(claims := await _allocated(client))
        await _warn_pods(client, claims)
    return cleaner.outcome


class _Cleaner:
    """Makes the writes of a cleanup. An object that cannot be changed is recorded, and delays no other."""

    def __init__(self, client: Client, removed: bool) -> None:
        self.outcome = Outcome(removed=removed)
        self._client = client

    async def delete(self, kind: Kind[Object], objects: Sequence[Object]) -> None:
        async def delete(each: Object) -> None:
            await self._client.delete(kind, each.metadata.name, each.metadata.namespace)
            self.outcome.deleted.append(f"{kind.name} {each.key}")

        await self._each(objects, delete)

    async def release(self) -> None:
        """Deallocates unused claims, and then removes the scheduling gates.

        In this order, no pod can be bound while its allocation is being cleared.
        """
        gated, claims = await _gated(self._client), await _allocated(self._client)
        unused = _unused(claims, gated)
        await self._each(unused, self._deallocate)
        await self._each(gated, self._ungate)
        if not self.outcome.removed:
            freed = {claim.key for claim in unused}
            await self._each([each for each in claims if each.key not in freed], self._end_suspension)

    async def _end_suspension(self, claim: ResourceClaim) -> None:
        """Takes suspension out of a claim's grants, upon which its node resumes it as soon as it has room.

        Without the controller the plugin may not write to claims, so it is left nothing to report.
        """
        changes = []
        for result, status in _grants(claim):
            grant = replace(
                status.grant, suspension=None, suspension_before=None, watch_idle=None, activity=None
            )
            if grant != status.grant:
                changes.append((result, replace(status, grant=grant)))
        if changes:
            meta, devices = claim.metadata, device_statuses(claim, changes)
            change = {"metadata": {"resourceVersion": meta.resource_version}, "status": {"devices": devices}}
            await self._client.patch(CLAIMS, meta.name, change, meta.namespace, subresource="status")

    async def _deallocate(self, claim: ResourceClaim) -> None:
        meta = claim.metadata
        change = {"metadata": {"resourceVersion": meta.resource_version}, "status": UNALLOCATED}
        await self._client.patch(CLAIMS, meta.name, change, meta.namespace, subresource="status")
        self.outcome.freed.append(claim.key)

    async def _ungate(self, pod: Pod) -> None:
        meta = pod.metadata
        await self._client.patch(PODS, meta.name, without_gate(pod), meta.namespace, style="strategic-merge")
        self.outcome.released.append(pod.key)

    async def _each(self, objects: Sequence[T], write: Callable[[T], Awaitable[None]]) -> None:
        async def attempt(each: T) -> None:
            try:
                await write(each)
            except NotFound:
                pass
            except ApiError as error:
                self.outcome.failures.append(str(error))

        await each_of(objects, attempt)


async def _exists(client: Client, kind: Kind[Object], name: str, namespace: str) -> bool:
    try:
        return not (await client.get(kind, name, namespace)).metadata.deletion_timestamp
    except NotFound:
        return False


async def _gated(client: Client) -> list[Pod]:
    return list(filter(is_gated, (await client.list(PODS, fields="spec.nodeName=")).items))


async def _allocated(client: Client) -> list[ResourceClaim]:
    """Returns the claims that hold our devices, as if a PodGroup's were reserved for each of its pods."""
    claims = [claim for claim in (await client.list(CLAIMS)).items if holds_ours(claim, [DRIVER])]
    users: defaultdict[str, list[Pod]] = defaultdict(list)
    for namespace in {c.metadata.namespace for c in claims if any(map(is_pod_group, c.status.reserved_for))}:
        for pod in (await client.list(PODS, namespace)).items:
            for key in () if pod.finished else pod.claim_keys:
                users[key].append(pod)
    return [
        replace(claim, status=replace(claim.status, reserved_for=reserved_pods(claim, users[claim.key])))
        for claim in claims
    ]


def _unused(claims: Sequence[ResourceClaim], gated: Sequence[Pod]) -> list[ResourceClaim]:
    """Returns the claims that no ungated pod uses, which a leader left half written."""
    waiting = {pod.metadata.uid for pod in gated}
    return [claim for claim in claims if all(each.uid in waiting for each in claim.status.reserved_for)]


def _holders(claims: Sequence[ResourceClaim]) -> dict[str, list[str]]:
    return {
        claim.key: [f"{claim.metadata.namespace}/{each.name}" for each in claim.status.reserved_for]
        for claim in claims
        if claim.status.reserved_for
    }


def _grants(claim: ResourceClaim) -> list[tuple[Result, GrantStatus]]:
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    return [(result, status) for result in results if (status := grant_status_of(claim, result))]


def _is_suspended(claim: ResourceClaim) -> bool:
    return any(each.grant.activity and each.grant.activity.suspended for _, each in _grants(claim))


def _is_changing(claim: ResourceClaim) -> bool:
    """Says whether a claim is being suspended or resumed."""
    statuses = (each for _, each in _grants(claim) if each.pending)
    return any(each.grant.suspension != each.grant.suspension_before for each in statuses)


def _suspended_pods(claims: Sequence[ResourceClaim]) -> list[str]:
    return sorted({pod for pods in _holders(list(filter(_is_suspended, claims))).values() for pod in pods})


async def _warn_pods(client: Client, claims: Sequence[ResourceClaim]) -> None:
    events = Recorder(client, "gpuslice-cleanup")
    message = f"gpuslice was removed while pods held its GPUs, and this is one. {STRANDED}"
    for claim in claims:
        for each in claim.status.reserved_for:
            pod = Object(metadata=Metadata(name=each.name, namespace=claim.metadata.namespace, uid=each.uid))
            events.warn(PODS, pod, "DriverRemoved", message)
    with suppress(TimeoutError):
        async with asyncio.timeout(_EVENT_FLUSH_SECONDS):
            await events.flush()
