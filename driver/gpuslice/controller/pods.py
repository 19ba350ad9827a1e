"""Keeps the pods that have yet to start, and puts those that are ready in the queue as workloads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from gpuslice.api.allocations import is_reserved
from gpuslice.api.core import Pod
from gpuslice.api.gates import is_gated
from gpuslice.api.pod_options import GangId, gang_of, same_pod_options
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.times import parse_instant
from gpuslice.backoff import Backoff
from gpuslice.controller.bind_tracker import BindTracker
from gpuslice.controller.informers import Informers, Work
from gpuslice.controller.resource_quotas.tracker import ResourceQuotaTracker
from gpuslice.controller.status.pods import PodStatusWriter
from gpuslice.kube.clock import Clock
from gpuslice.kube.workqueue import DelayingQueue
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.queue.estimates import Position
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import Code, Status
from gpuslice.scheduling.workload import Member, Workload

_BACKOFF = Backoff(initial=0.2, maximum=30.0)
_TICKS = 1_000_000


@dataclass(slots=True, eq=False)
class PodState:
    """Holds what the leader remembers of a pod until it runs."""

    pod: Pod
    created: float
    """When it was created. Pods of the same second are in the order in which we saw them."""
    member: Member | None = None
    """The pod as a workload's member, while it is ready to be placed."""
    binding: BindTracker = field(default_factory=BindTracker)
    observed: bool = False
    """Whether placement has counted it in the demand that it expects."""
    reported: bool = False
    writing: bool = False
    failures: int = 0
    retry_at: float = 0.0


class PendingPods:
    """Tracks each pod that awaits its start. A workload keeps its key, and so its seniority, until then."""

    def __init__(
        self,
        informers: Informers,
        cache: Cache,
        queue: Queue,
        work: DelayingQueue[Work],
        statuses: PodStatusWriter,
        clock: Clock,
    ) -> None:
        self.states: dict[str, PodState] = {}
        self.resource_quotas = ResourceQuotaTracker(informers, cache, work, self.wake, clock)
        self._informers, self._cache, self._queue = informers, cache, queue
        self._work, self._statuses, self._clock = work, statuses, clock
        self._workload_keys: dict[str | GangId, str] = {}
        self._arrivals, self._serial = count(), count()

    def of(self, pods: Sequence[Pod]) -> list[PodState]:
        return [self.states[pod.key] for pod in pods]

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or not _awaits_start(new):
            if old is not None and (state := self.states.pop(old.key, None)):
                self._work.forget(Work.POD, old.key)
                self.clear_status(state)
                self.set_member(state, None)
        elif (state := self.states.get(new.key)) is None:
            stamp = new.metadata.creation_timestamp
            created = parse_instant(stamp) if stamp else self._clock.now()
            self.states[new.key] = PodState(new, created + next(self._arrivals) % _TICKS / _TICKS)
            self.wake(new)
        else:
            if state.binding.node or _asks(state.pod) != _asks(new) or not same_pod_options(state.pod, new):
                self.wake(new)
            state.pod = new

    # When to look at a pod again.

    def wake(self, pod: Pod, when: float | None = None) -> None:
        if pod.key in self.states:
            if when is None:
                self._work.add(Work.POD, pod.key)
            else:
                self._work.add_at(when, Work.POD, pod.key)

    def wake_users(self, claim: ResourceClaim) -> None:
        """Has the pods that name a claim looked at again, after it has come, gone or been allocated."""
        for pod in self._informers.users(claim):
            self.wake(pod)
            self.recount_gang(pod)

    def recount_gang(self, pod: Pod) -> None:
        if gang_of(pod):
            self._work.add(Work.GANG_MEMBER, pod.key)

    def take(self, key: str) -> PodState | None:
        """Returns a woken pod, unless it is backing off or being written. Either wakes it again."""
        state = self.states[key]
        if state.retry_at > self._clock.now():
            self.wake(state.pod, state.retry_at)
            return None
        return None if state.writing else state

    def back_off(self, states: Sequence[PodState], status: Status | None) -> None:
        """Takes these pods out of the queue after a failure. They come back together."""
        failures = 1 + max(state.failures for state in states)
        retry_at = self._clock.now() + _BACKOFF.delay(failures)
        for state in states:
            if self.states.get(state.pod.key) is state:
                state.failures, state.retry_at = failures, retry_at
                self.wake(state.pod)
                self.set_member(state, None)
                if status:
                    self.report(state, status)

    # What a pod is told.

    def report(self, state: PodState, status: Status, position: Position | None = None) -> None:
        state.reported = True
        self._statuses.set(state.pod, status, position)

    def clear_status(self, state: PodState) -> None:
        if state.reported:
            state.reported = False
            self._statuses.forget(state.pod)

    # In and out of the queue.

    def set_member(self, state: PodState, member: Member | None) -> None:
        """Queues a lone pod that is ready, or dequeues one that is not. A gang is queued once it is whole."""
        old, state.member, key = state.member, member, state.pod.key
        if member and not member.options.gang:
            self.enqueue(key, [member])
        elif old and not (member and old.options.gang):
            self.dequeue(key)
        if any(each and each.options.gang for each in (old, member)):
            self._work.add(Work.GANG_MEMBER, key)

    def enqueue(
        self,
        who: str | GangId,
        members: Sequence[Member],
        scheduled: Sequence[Pod] = (),
        *,
        lost: bool = False,
    ) -> None:
        """Queues a pod, by its key, or a gang. A gang that runs may be replacing `lost` members."""
        if status := self.resource_quotas.admit(who, members):
            self._leave_queue(who)
            for state in self.of([each.pod for each in members]):
                self.report(state, status)
            return
        if who not in self._workload_keys:
            self._workload_keys[who] = f"{who} #{next(self._serial)}"
        key, gang = self._workload_keys[who], members[0].options.gang
        begun = any(c.status.allocation and is_reserved(c, each.pod) for each in members for c in each.claims)
        resumes, old = lost or (begun and (gang is None or who == gang)), self._queue.get(key)
        # To add it again unchanged would have it tried again.
        if not (
            old
            and (old.members, old.resumes) == (tuple(members), resumes)
            and _same(old.scheduled, scheduled)
            and old.elastic == self._cache.replacements.is_elastic(old)
        ):
            self._queue.add(self._cache.describe(key, members, scheduled, resumes=resumes))

    def is_next(self, gang: GangId) -> bool:
        """Returns whether the gang's queued members have room reserved, or lack only quota that is in use."""
        key = self._workload_keys.get(gang, "")
        if (workload := self._queue.get(key)) is None:
            return False
        status = self._queue.last_failure(workload.hash, self._clock.now())
        if key in self._cache.reservations or (status and status.code is Code.NO_QUOTA):
            return True
        return any(each.owner == key for each in self._queue.reservations())

    def dequeue(self, who: str | GangId) -> None:
        self.resource_quotas.forget(who)
        self._leave_queue(who)

    def _leave_queue(self, who: str | GangId) -> None:
        if key := self._workload_keys.pop(who, None):
            self._queue.remove(key)
            self._cache.release(key)

    def admitted(self, workload: Workload) -> None:
        """Hands the workload's key over to the cache, so that these pods get a new one if they come back."""
        if workload.gang and self._workload_keys.get(workload.gang) == workload.key:
            del self._workload_keys[workload.gang]
        for state in self.of(workload.pods):
            self._workload_keys.pop(state.pod.key, None)
            self.clear_status(state)


def _awaits_start(pod: Pod) -> bool:
    wanted = bool(pod.spec.resource_claims) or is_gated(pod)
    return wanted and pod.status.phase == "Pending" and not pod.metadata.deletion_timestamp


def _asks(pod: Pod) -> tuple[object, ...]:
    return pod.spec, pod.metadata.labels, pod.status.resource_claim_statuses


def _same(some: Sequence[Pod], others: Sequence[Pod]) -> bool:
    return {pod.metadata.uid for pod in some} == {pod.metadata.uid for pod in others}
