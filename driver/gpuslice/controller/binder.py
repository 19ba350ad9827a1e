"""Writes decisions in the background. A pod or gang gets every allocation and only then loses its gates."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prometheus_client import Histogram

from gpuslice.api.core import Pod
from gpuslice.api.gates import is_gated
from gpuslice.api.resource import Allocation, ResourceClaim
from gpuslice.api.waiting import WAITING
from gpuslice.controller.informers import Inbox, Informers
from gpuslice.controller.pods import PendingPods, PodState
from gpuslice.controller.status.nominations import Nominator
from gpuslice.controller.writes import Writer, each_of, is_outdated
from gpuslice.kube.clock import Clock
from gpuslice.kube.errors import ApiError, Conflict, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.reasons import INTERNAL_ERROR, Reason, Status
from gpuslice.scheduling.workload import Bypass, Workload

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 32
# If kube-scheduler saw the gate go before the allocation came, it would end the pod's nomination.
_CLAIM_WATCH_LAG = 0.1
_WAIT_BUCKETS = (2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 48 * 3600)


@dataclass(slots=True)
class WriteFinished:
    """Says that a background write has ended, and that the informers show its outcome."""

    pods: Sequence[PodState] = ()
    claims: Sequence[ResourceClaim] = ()
    """The claims that were assumed for it."""
    error: Exception | None = None
    ungated: list[tuple[PodState, Pod, str]] = field(default_factory=list)
    """The pods that kube-scheduler now has, each as it was before, and with the node where it is expected."""
    undone: bool = False


class _Binding(NamedTuple):
    state: PodState
    placed: Placed
    pinned: bool
    allocations: list[tuple[ResourceClaim, Allocation]]


class Binder:
    """Starts writes for what the cache has assumed. Their pods are out of the queue until each has ended.

    They are then looked at afresh from what the cluster shows, so a failed write needs no undo log.
    """

    def __init__(
        self,
        writer: Writer,
        informers: Informers,
        cache: Cache,
        pods: PendingPods,
        nominator: Nominator,
        inbox: Inbox,
        events: Recorder,
        tasks: asyncio.TaskGroup,
        clock: Clock,
    ) -> None:
        self.slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self.waits = Histogram(
            "gpuslice_queue_wait_duration_seconds",
            "The time from the creation of a pod or a gang to its being given GPUs.",
            ["queue"],
            buckets=_WAIT_BUCKETS,
            registry=None,
        )
        self.waited_in: set[str] = set()
        """The queues that have a series in `waits`."""
        self._writer, self._informers, self._cache, self._pods = writer, informers, cache, pods
        self._nominator = nominator
        self._inbox, self._events, self._tasks, self._clock = inbox, events, tasks, clock

    def bind(self, workload: Workload, placements: Sequence[Placed]) -> None:
        """Allocates and ungates all members or none. The cache must have assumed the workload."""
        states, bindings = self._pods.of(workload.pods), []
        self._pods.admitted(workload)
        self._nominator.admitted(workload)
        for state, member, placed in zip(states, workload.members, placements, strict=True):
            found = ((claim, placed.allocations.get(claim.metadata.uid)) for claim in member.claims)
            allocations = [(claim, allocation) for claim, allocation in found if allocation]
            bindings.append(_Binding(state, placed, not member.claims, allocations))
        finished = WriteFinished(states, [claim for each in bindings for claim, _ in each.allocations])
        self.start(finished, partial(self._bind, bindings, finished))
        for claim in finished.claims:
            self._pods.wake_users(claim)
        # A workload counts once: not again for a pod that joins it, or that is sent to another node.
        if workload.bypass is not Bypass.NEEDS_NO_GPU and not any(m.excluded_nodes for m in workload.members):
            self.count_wait(workload.queue, max(self._clock.now() - workload.created, 0))

    def count_wait(self, queue: str, seconds: float) -> None:
        if queue not in self.waited_in:  # Where nobody reads the metrics, only this drops old series.
            self.forget_deleted_queues()
            self.waited_in.add(queue)
        self.waits.labels(queue_label(queue)).observe(seconds)

    def forget_deleted_queues(self) -> None:
        for queue in self.waited_in.difference(self._cache.usage.tree.own):
            self.waits.remove(queue_label(queue))
            self.waited_in.remove(queue)

    def ungate(self, state: PodState) -> None:
        """Leaves a pod that needs nothing of ours to kube-scheduler."""
        self._pods.clear_status(state)
        if is_gated(state.pod):
            self.start(WriteFinished([state]), partial(self._writer.ungate, state.pod))

    def annotate(self, pod: Pod, annotations: dict[str, str]) -> None:
        """Writes annotations in the background. A failure is only logged, so the caller must ask again."""
        self.start(WriteFinished(), partial(self._writer.annotate, pod, annotations))

    def deallocate(
        self, states: Sequence[PodState], claims: Sequence[ResourceClaim], despite: Pod | None = None
    ) -> None:
        """Clears allocations, whose devices stay in the cache until the outcome is known.

        It does nothing if one of the claims is being written. The end of that write wakes the claim's pods.
        """
        if not any(map(self._cache.is_assumed, claims)):
            for claim in claims:
                self._cache.assume_claim(claim)
                self._pods.wake_users(claim)
            self.start(
                WriteFinished(states, claims), partial(self._writer.deallocate, *claims, despite=despite)
            )

    def start(self, finished: WriteFinished, write: Callable[[], Awaitable[None]]) -> None:
        """Runs `write` in the background, and then posts `finished`."""

        async def run() -> None:
            try:
                async with self.slots:
                    await write()
            except Exception as error:
                finished.error = error
            self._inbox.post(finished)

        for state in finished.pods:
            state.writing = True
            self._pods.set_member(state, None)
        self._tasks.create_task(run())

    def finish(self, finished: WriteFinished) -> None:
        """Confirms what a write has done in the cache, or undoes it, and has its pods looked at again."""
        for state, pod, node in finished.ungated:
            state.binding.begin(pod, node, self._clock.now())
        for state in finished.pods:
            state.writing, state.failures = False, state.failures if finished.error else 0
            self._pods.wake(state.pod)
            if finished.undone:
                self._cache.forget_pod(state.pod)
        with ExitStack() as stack:  # Whatever one claim raises, none may stay assumed.
            for claim in finished.claims:
                self._pods.wake_users(claim)
                stack.callback(
                    self._cache.confirm_claim, claim, self._informers.claims.objects.get(claim.key)
                )
        if error := finished.error:
            subject = f"pod {finished.pods[0].pod.key}" if finished.pods else _name(finished.claims)
            status: Status | None = INTERNAL_ERROR
            if isinstance(error, ApiError):
                log.info("%s: %s", subject, error)
                status = None if is_outdated(error) else Status(Reason.WRITE_REFUSED, str(error))
            else:
                log.error("could not write the decision on %s", subject, exc_info=error)
            if finished.pods:
                self._pods.back_off(finished.pods, status)

    async def _bind(self, bindings: Sequence[_Binding], finished: WriteFinished) -> None:
        written: list[tuple[Pod, ResourceClaim]] = []
        is_past_return = False  # A gate is off, or may be. The rest is finished when next looked at.

        async def allocate(each: tuple[Pod, ResourceClaim, Allocation]) -> None:
            pod, claim, allocation = each
            written.append((pod, await self._writer.allocate(claim, allocation, pod)))

        async def ungate(binding: _Binding) -> None:
            nonlocal is_past_return
            pod, node = self._informers.latest(binding.state.pod) or binding.state.pod, binding.placed.node
            if is_gated(pod) or WAITING in pod.metadata.annotations:
                try:
                    await self._writer.ungate(pod, pin_to=node if binding.pinned and is_gated(pod) else "")
                except Unavailable:
                    is_past_return = True
                    raise
            is_past_return = True
            if not pod.spec.node_name:
                finished.ungated.append((binding.state, pod, node))
            log.info("pod %s goes to %s", pod.key, node)
            for warning in binding.placed.warnings:
                self._events.warn(PODS, pod, warning.reason, warning.message)

        async def deallocate(each: tuple[Pod, ResourceClaim]) -> None:
            with suppress(ApiError):  # What is left is found when the pod is next looked at.
                await self._writer.deallocate(each[1], despite=self._informers.latest(each[0]) or each[0])

        try:
            await self._nominator.flush()  # kube-scheduler must see the same room kept as the decision did.
            await each_of([(b.state.pod, *each) for b in bindings for each in b.allocations], allocate)
            if any(self._nominator.holds_room_for(each.state.pod) for each in bindings):
                await asyncio.sleep(_CLAIM_WATCH_LAG)
            for pod in (each.state.pod for each in bindings):
                if (latest := self._informers.latest(pod)) is None or latest.metadata.deletion_timestamp:
                    raise Conflict(f"pod {pod.key} was deleted while it was being allocated")
            for pinned in (True, False):  # A pin is the likelier to be refused.
                await each_of([each for each in bindings if each.pinned == pinned], ungate)
        except ApiError:
            if not is_past_return:
                finished.undone = True
                await each_of(written, deallocate)
            raise


def queue_label(queue: str) -> str:
    """Returns a queue's name in metrics. Prometheus drops an empty label, and no GPUQueue has this name."""
    return queue or "(none)"


def _name(claims: Sequence[ResourceClaim]) -> str:
    return f"ResourceClaim {claims[0].key}" if claims else "a pod"
