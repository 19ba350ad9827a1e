"""Carries out the decisions to evict, in the background, and tells both sides when a budget delays one."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

from gpuslice.api.core import Pod
from gpuslice.api.jobs import is_released, job_of
from gpuslice.api.names import RELEASED
from gpuslice.api.pod_options import gang_of
from gpuslice.api.times import format_instant, parse_instant
from gpuslice.controller.evictor.ending import Eviction, PodEnder
from gpuslice.controller.evictor.refusals import Refusal, Refusals, dry_run, name_budgets
from gpuslice.controller.informers import Inbox, Informers
from gpuslice.controller.status.evictions import EvictionCounts
from gpuslice.controller.status.nominations import Nominator
from gpuslice.controller.writes import each_of, progress_of
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound
from gpuslice.kube.events import Recorder
from gpuslice.kube.job_tracking import JobTracking
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.cache.budgets import covers
from gpuslice.scheduling.decision import Preempt
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.workload import AdmittedWorkload, Workload

log = logging.getLogger(__name__)

_RESUME_SECONDS = 3
_RESUMED = "evicted: the controller had begun this eviction, and was interrupted"


class EvictionFailed(NamedTuple):
    """Says that these victims of a pending workload stay. `causes` has those that could not be evicted."""

    key: str
    staying: Sequence[AdmittedWorkload]
    causes: Mapping[str, str]


class Evictor:
    """Evicts pods. No eviction counts as a failure of a Job, and each pod gets an event that says why."""

    def __init__(
        self,
        client: Client,
        informers: Informers,
        inbox: Inbox,
        events: Recorder,
        tasks: asyncio.TaskGroup,
        nominator: Nominator,
        counts: EvictionCounts,
    ) -> None:
        self._client, self._informers, self._inbox = client, informers, inbox
        self._events, self._tasks, self._nominator = events, tasks, nominator
        self._ender = PodEnder(client, informers, events, counts)

    def preempt(self, workload: Workload, decision: Preempt) -> None:
        """Evicts all the victims in the background or, if one cannot be evicted, none."""
        if decision.victims:
            self._tasks.create_task(self._preempt(workload, decision))

    def evict(self, pods: Sequence[Pod], status: Status, *, despite_budgets: bool = False) -> None:
        """Evicts pods in the background, as far as their disruption budgets allow or else despite them.

        Give all of a gang's members in one call, or else those that crash meanwhile count against their Job.
        """

        async def evict(group: Sequence[Pod]) -> None:
            try:
                await self._evict(group, Eviction(status, despite_budgets))
            except ApiError as error:
                log.warning("pod %s was not %s: %s", group[0].key, status.message, error)

        for group in _by_gang(pods):
            self._tasks.create_task(evict(group))

    async def evict_unstarted(self, pod: Pod, message: str) -> None:
        """Evicts a bound pod that cannot start. Raises `Conflict` if it has moved on since it was read."""
        meta = pod.metadata
        if progress_of(await self._client.get(PODS, meta.name, meta.namespace)) != progress_of(pod):
            raise Conflict(f"pod {pod.key} has moved on")
        await self._evict([pod], Eviction(Status(Reason.EVICTED, message)))

    async def run(self) -> NoReturn:
        """Deals with the pods that were released from their Jobs by a leader or a command that then died."""
        seen: set[str] = set()
        while True:
            released = dict(self._informers.released.running)
            for group in _by_gang(pod for uid, pod in released.items() if uid in seen):
                try:
                    await self._resume(group)
                except ApiError as error:
                    log.warning(
                        "pod %s was released from its Job, and was not evicted: %s", group[0].key, error
                    )
            seen = set(released)
            await asyncio.sleep(_RESUME_SECONDS)

    async def _resume(self, pods: Sequence[Pod]) -> None:
        """Finishes an eviction of the controller's, since part of a gang may have gone, or undoes another."""
        if self._ender.lock(pods[0]).locked():
            return
        current = []
        for pod in pods:
            with suppress(NotFound):
                current.append(await self._client.get(PODS, pod.metadata.name, pod.metadata.namespace))
        if not (pods := [pod for pod in current if is_released(pod) and not pod.metadata.deletion_timestamp]):
            return
        if (reason := pods[0].metadata.annotations[RELEASED]) in list(Reason):
            await self._ender.end(pods, Eviction(Status(Reason(reason), _RESUMED)))
        else:
            async with self._ender.lock(pods[0]):
                await each_of(pods, JobTracking(self._client, self._informers.pods.observe).restore)

    async def _evict(self, pods: Sequence[Pod], eviction: Eviction) -> None:
        if any(map(job_of, pods)):  # A Job is not to be disturbed for an eviction that will be refused.
            await each_of(pods, partial(dry_run, self._client, despite_budgets=eviction.despite_budgets))
        await self._ender.end(pods, eviction)

    async def _preempt(self, workload: Workload, decision: Preempt) -> None:
        await self._nominator.flush()  # kube-scheduler must know whose room this is before it comes free.
        staying, asking = list(decision.victims), Refusals(self._client, self._informers.latest)
        try:
            refusals = await asking.foresee({e.key: _live(e) for e in staying}, decision.despite_budgets)
        except ApiError as error:
            refusals = dict.fromkeys((each.key for each in staying), asking.explain(error, ()))
        while staying and not refusals:
            try:
                await self._end_victim(staying[0], workload, decision)
                del staying[0]
            except ApiError as error:
                refusals = {staying[0].key: asking.explain(error, _live(staying[0]))}
        if refusals:
            first = next(iter(refusals.values()))
            log.info("%s cannot have its room yet: %s", workload, first.error or first.cause)
            self._warn_victims(workload, staying, refusals.values(), decision.deadline)
            causes = {key: _with_deadline(each, decision.deadline) for key, each in refusals.items()}
            self._inbox.post(EvictionFailed(workload.key, staying, causes))

    async def _end_victim(self, victim: AdmittedWorkload, workload: Workload, decision: Preempt) -> None:
        longest = decision.max_grace_period
        eviction = Eviction(decision.reasons[victim.key], decision.despite_budgets, longest)
        for pod in (pods := _live(victim)):  # An event may not name another tenant's workload.
            log.info("evicting pod %s (%s) for %s", pod.key, eviction.status.reason, workload)
        await self._ender.end(pods, eviction)
        if longest is not None:
            slow = (pod for pod in victim.pods if _ends_after(pod, time.time() + longest))
            await each_of(slow, partial(self._ender.hasten, status=eviction.status, longest=longest))

    def _warn_victims(
        self,
        workload: Workload,
        victims: Sequence[AdmittedWorkload],
        refusals: Iterable[Refusal],
        deadline: float | None,
    ) -> None:
        """Tells the pods that a refusing budget protects who waits for them, and for how long."""
        budgets = {budget.key: budget for each in refusals for budget in each.budgets}.values()
        then = "when the budget allows" if deadline is None else f"at {format_instant(deadline)}"
        for pods in map(_live, victims):
            if own := [budget for budget in budgets if any(covers(budget, pod) for pod in pods)]:
                message = (
                    f"a workload of GPUQueue {workload.queue} waits for its room, and its eviction is "
                    f"delayed by {name_budgets(own)}. Unless other room is found, it will be deleted {then}"
                )
                for pod in pods:
                    self._events.warn(PODS, pod, Reason.EVICTION_PENDING, message)


def _live(victim: AdmittedWorkload) -> list[Pod]:
    return [pod for pod in victim.pods if not pod.metadata.deletion_timestamp]


def _ends_after(pod: Pod, when: float) -> bool:
    return (due := pod.metadata.deletion_timestamp) is not None and parse_instant(due) > when


def _by_gang(pods: Iterable[Pod]) -> Iterable[list[Pod]]:
    groups: defaultdict[Hashable, list[Pod]] = defaultdict(list)
    for pod in pods:
        groups[gang_of(pod) or pod.key].append(pod)
    return groups.values()


def _with_deadline(refusal: Refusal, deadline: float | None) -> str:
    if deadline is None or not refusal.budgets:
        return refusal.cause
    return f"{refusal.cause}. They will be deleted at {format_instant(deadline)}"
