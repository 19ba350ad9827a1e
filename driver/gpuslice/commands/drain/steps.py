"""Annotates the Node, waits for its plugin to act, and only then evicts, so that no pod comes back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from gpuslice.api import health
from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.health import State
from gpuslice.api.names import DRIVER
from gpuslice.commands.drain import physical_gpus
from gpuslice.commands.drain.evictions import evict_together, with_peers
from gpuslice.commands.drain.outcome import GpuState, Outcome
from gpuslice.commands.drain.physical_gpus import PhysicalGpu
from gpuslice.kube.client import Client
from gpuslice.kube.errors import Conflict, NotFound, Unavailable
from gpuslice.kube.kinds import CLAIMS, NODES, PODS, SLICES
from gpuslice.scheduling.cluster.suspension import state_of

_ATTEMPTS = 5
_NODE_SECONDS, _PODS_SECONDS = 0.2, 1.0
_IN_SERVICE = "in service"


@dataclass(frozen=True)
class DrainRequest:
    node: str
    gpus: tuple[str, ...]
    undo: bool
    evict: bool
    force: bool
    dry_run: bool


async def run_drain(
    client: Client, request: DrainRequest, timeout: float, note: Callable[[str], None]
) -> Outcome:
    """Drains the GPUs, or undoes that.

    Bad input, and pods that nothing would recreate, are refused before anything is changed.
    """
    drain = _Drain(client, request, note)
    await drain.check_pods()
    await drain.annotate()
    if request.dry_run:
        return await drain.dry_run_outcome()
    try:
        async with asyncio.timeout(timeout):
            await drain.wait_for_plugin()
            await drain.evict_pods()
    except TimeoutError:
        return drain.outcome(timed_out=True)
    return drain.outcome()


@dataclass
class _Drain:
    client: Client
    request: DrainRequest
    note: Callable[[str], None]
    all_gpus: list[PhysicalGpu] = field(default_factory=list)
    chosen: list[PhysicalGpu] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    evicted: dict[str, str] = field(default_factory=dict)  # Keys, by uid.
    blocked: set[str] = field(default_factory=set)
    suspended: set[str] = field(default_factory=set)  # Claims, by key.

    async def check_pods(self) -> None:
        await self._read_gpus()
        await self._read_pods()
        bare = [pod.key for pod in self.pods if pod.metadata.owner is None]
        if bare and self.request.evict and not self.request.force:
            raise GpusliceError(
                f"nothing would create these pods again, so nothing is drained: {', '.join(bare)}; "
                "add --force to evict them, or leave out --evict"
            )

    async def annotate(self) -> None:
        request = self.request
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                node = await self.client.get(NODES, request.node)
            except NotFound:
                raise BadInput(f"there is no node {request.node}: see `kubectl get nodes`") from None
            old = health.drained(node)
            physical_gpus.require_known(
                request.node, request.gpus, self.all_gpus, [*old, health.ALL] if request.undo else ()
            )
            new = (physical_gpus.without_drained if request.undo else physical_gpus.with_drained)(
                old, request.gpus, self.all_gpus
            )
            change = {
                "resourceVersion": node.metadata.resource_version,
                "annotations": {health.DRAIN: ",".join(new) or None},
            }
            try:
                if new != old and not request.dry_run:
                    await self.client.patch(NODES, request.node, {"metadata": change})
                return
            except Conflict:
                if not attempts_left:
                    raise

    async def wait_for_plugin(self) -> None:
        waited = 0
        while not self._applied():
            if (waited := waited + 1) == round(5 / _NODE_SECONDS):
                self.note(f"waiting for the gpuslice plugin on {self.request.node}")
            await asyncio.sleep(_NODE_SECONDS)
            await self._read_gpus()

    async def evict_pods(self) -> None:
        await self._read_pods()
        while due := [pod for pod in self.pods if self._may_evict(pod)]:
            for pod in due:
                await self._evict(pod, due)
            await asyncio.sleep(_PODS_SECONDS)
            await self._read_pods()

    async def dry_run_outcome(self) -> Outcome:
        due = list(filter(self._may_evict, self.pods))
        groups = [await with_peers(self.client, pod, due) for pod in due]
        state = _IN_SERVICE if self.request.undo else State.DRAINED
        return Outcome(
            node=self.request.node,
            result="dry-run",
            gpus=[GpuState(gpu.name, gpu.uuid, state) for gpu in self.chosen],
            evicted=list(dict.fromkeys(pod.key for group in groups for pod in group)),
            remaining=[pod.key for pod in self.pods if not self._may_evict(pod)],
            suspended=[
                pod.key for pod in self.pods if pod.claim_keys & self.suspended and not self._may_evict(pod)
            ],
        )

    def outcome(self, *, timed_out: bool = False) -> Outcome:
        message = ""
        if timed_out and not self._applied():
            message = (
                f"the plugin on {self.request.node} has not acted yet, and will when it can: see `gpuslice "
                f"doctor`"
            )
        elif timed_out:
            message = (
                "timed out waiting for pods to terminate. The GPUs stay drained: run this again to continue"
            )
        return Outcome(
            node=self.request.node,
            result="timeout" if timed_out else "done",
            gpus=[_state(gpu) for gpu in self.chosen],
            evicted=list(self.evicted.values()),
            remaining=[pod.key for pod in self.pods],
            suspended=[pod.key for pod in self.pods if pod.claim_keys & self.suspended],
            message=message,
        )

    def _applied(self) -> bool:
        if self.request.undo:
            return not any(gpu.outage and gpu.outage.state == State.DRAINED for gpu in self.chosen)
        return all(gpu.outage for gpu in self.chosen)

    def _may_evict(self, pod: Pod) -> bool:
        owner = pod.metadata.owner
        return self.request.evict and (
            owner.kind not in ("DaemonSet", "Node") if owner else self.request.force
        )

    async def _evict(self, pod: Pod, due: list[Pod]) -> None:
        def evicted(each: Pod) -> None:
            self.evicted[each.metadata.uid] = each.key

        meta = pod.metadata
        try:
            if not meta.deletion_timestamp and meta.uid not in self.evicted:
                pods = await with_peers(self.client, pod, due)
                await evict_together(self.client, pods, evicted, self.note)
        except Unavailable as error:
            if meta.uid not in self.blocked:
                self.blocked.add(meta.uid)
                self.note(f"pod {pod.key} cannot be evicted yet, and will be tried again: {error}")

    async def _read_gpus(self) -> None:
        fields = f"spec.nodeName={self.request.node},spec.driver={DRIVER}"
        # While kubelet restarts there is no slice, and we keep to what we knew.
        self.all_gpus = (
            physical_gpus.physical_gpus_in((await self.client.list(SLICES, fields=fields)).items)
            or self.all_gpus
        )
        names = {gpu.name for gpu in self.chosen}
        self.chosen = [gpu for gpu in self.all_gpus if gpu.name in names or gpu.among(self.request.gpus)]

    async def _read_pods(self) -> None:
        node, names = self.request.node, {gpu.name for gpu in self.chosen}
        if self.request.undo or not names:
            return
        pods = (await self.client.list(PODS, fields=f"spec.nodeName={node}")).items
        pods, on_them = [pod for pod in pods if not pod.finished], set()
        suspended = set[str]()
        for key in {key for pod in pods for key in _claim_keys(pod)}:
            namespace, _, name = key.partition("/")
            with suppress(NotFound):
                claim = await self.client.get(CLAIMS, name, namespace)
                allocation = claim.status.allocation
                if state_of(claim).suspension:
                    suspended.add(key)
                for result in allocation.devices.results if allocation else ():
                    if (result.driver, result.pool) == (DRIVER, node) and physical_gpus.physical_gpu_of(
                        result.device
                    ) in names:
                        on_them.add(key)
        self.pods = [pod for pod in pods if _claim_keys(pod) & on_them]
        self.suspended = suspended & on_them


def _claim_keys(pod: Pod) -> set[str]:
    extended = pod.status.extended_resource_claim_status
    return pod.claim_keys | (
        {f"{pod.metadata.namespace}/{extended.resource_claim_name}"} if extended else set()
    )


def _state(gpu: PhysicalGpu) -> GpuState:
    if gpu.outage is None:
        return GpuState(gpu.name, gpu.uuid, _IN_SERVICE)
    state = gpu.outage.state
    return GpuState(gpu.name, gpu.uuid, state, "" if state == State.DRAINED else gpu.outage.message)
