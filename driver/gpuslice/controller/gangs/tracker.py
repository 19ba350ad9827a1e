"""Counts the members of each gang, and reviews a gang whenever one of them changes."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpuslice.api.allocations import is_usable_on
from gpuslice.api.core import Pod
from gpuslice.api.meta import Object
from gpuslice.api.names import GANG, GANG_SCOPE, RELEASED
from gpuslice.api.operators import Start
from gpuslice.api.pod_options import NO_GANG, GangId, gang_of, same_pod_options, workload_gang
from gpuslice.api.times import parse_instant
from gpuslice.api.topology import has_topology, requires_topology
from gpuslice.controller.binder import Binder
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.failures.lost_members import Losses, LossReviewer, LostMember
from gpuslice.controller.gangs.messages import (
    MAX_EXTRAS_QUEUED,
    behind_earlier_group,
    behind_other_members,
    incomplete,
)
from gpuslice.controller.gangs.sizes import size_of, stated_minimum
from gpuslice.controller.gangs.stages import (
    first_stage,
    has_earlier_group,
    in_gangs_of_their_own,
    is_between_stages,
)
from gpuslice.controller.gangs.timeouts import Timeouts
from gpuslice.controller.gangs.tracked import TrackedGang, is_not_ours
from gpuslice.controller.informers import Informers, Work
from gpuslice.controller.pod_sync import PodClaims, PodSyncer
from gpuslice.controller.pods import PendingPods
from gpuslice.controller.status.resource_quotas import blocking_resource_quota
from gpuslice.kube.clock import Clock
from gpuslice.kube.workqueue import DelayingQueue
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.gang.membership import (
    GangStatus,
    ScheduledMember,
    gang_status,
)
from gpuslice.scheduling.reasons import INTERNAL_ERROR, Reason, Status
from gpuslice.scheduling.workload import Member

log = logging.getLogger(__name__)

# Members come in a stream, so they are told who is missing once it has paused, or has gone on this long.
_QUIET, _MAX_SILENCE = 1.0, 10.0
# How long a group in another scheduler's terms gets to show a GPU, or its kind of PodGroup to be installed,
# and how long an operator gets to make the rest of a gang before it seems to await the first pods.
_GRACE = 10.0
# Between two attempts to annotate a member.
_RETRY = 10.0
# A review goes through all the members. So while a large gang's pods are being created or bound, which
# changes nothing in the queue, it is reviewed at intervals and not for each of them.
_LARGE, _PAUSE_PER_MEMBER = 64, 0.001


class GangTracker:
    """Counts each changed member in its gang, and then reviews the gang once for all of them."""

    def __init__(
        self,
        informers: Informers,
        cache: Cache,
        pods: PendingPods,
        binder: Binder,
        evictor: Evictor,
        syncer: PodSyncer,
        work: DelayingQueue[Work],
        clock: Clock,
    ) -> None:
        self._informers, self._cache, self._pods, self._binder = informers, cache, pods, binder
        self._syncer, self._work, self._clock = syncer, work, clock
        self._losses = LossReviewer(informers, cache, syncer.health, evictor, syncer.events, work)
        self._gangs: dict[GangId, TrackedGang] = {}
        self._gang_of: dict[str, TrackedGang] = {}
        self._succeeded: defaultdict[GangId, dict[str, Object]] = defaultdict(dict)
        self._timeouts = Timeouts(cache.config, pods, evictor, work)

    def pod_succeeded(self, old: Object | None, new: Object | None) -> None:
        for pod in (old, new):
            # An evicted member may exit with 0, and its Job runs it again all the same.
            if pod and RELEASED not in pod.metadata.annotations and (gang := gang_of(pod)):
                self._succeeded[gang][pod.key] = pod
                if pod is old or pod.metadata.deletion_timestamp:  # It may exit cleanly on being deleted.
                    del self._succeeded[gang][pod.key]
                elif old is None and gang in self._gangs:
                    self._gangs[gang].losses.is_finishing = True
                if not self._succeeded[gang]:
                    del self._succeeded[gang]
                self._work.add(Work.GANG, gang)

    def pod_group_changed(self, name: GangId) -> None:
        if gang := self._gangs.get(name):
            for pod in gang.members.values():  # Each takes its required level from the PodGroup.
                self._pods.wake(pod)
            self._work.add(Work.GANG, name)

    def resource_quota_changed(self, namespace: str) -> None:
        for gang in self._gangs.values():
            if gang.id.namespace == namespace and len(gang.scheduled) < len(gang.members):
                self._work.add(Work.GANG, gang.id)

    def keep_room(self, name: GangId, lost: ScheduledMember, until: float) -> None:
        """Expects a successor for a lost member until then, if the gang turns out to lack one."""
        if name not in self._gangs:  # An earlier release may have saved it under the pod's direct owner.
            name = workload_gang(lost.pod) or name
        if gang := self._gangs.get(name):
            reservation = self._cache.replacement_for(name, lost)
            gang.losses.members[lost.pod.metadata.uid] = LostMember(lost, reservation, until)
            self._work.add(Work.GANG, name)

    def kept_rooms(self) -> Iterator[tuple[GangId, ScheduledMember, float]]:
        """Yields the losses for the next leader, but not a finishing gang's, which it might then end."""
        for gang in (each for each in self._gangs.values() if not each.losses.is_finishing):
            yield from ((gang.id, each.member, each.until) for each in gang.losses.members.values())

    def count_member(self, key: str) -> None:
        try:
            self._count_member(key, self._clock.now())
        except Exception:  # A bug that one gang provokes must not stop all the others.
            log.exception("could not count pod %s in its gang", key)
            self._back_off([key])

    def review(self, name: GangId) -> None:
        self._work.forget(Work.GANG, name)
        self._timeouts.expire(name, self._clock.now())
        if gang := self._gangs.get(name):
            try:
                self._review(gang, self._clock.now())
            except Exception:
                log.exception("could not review %s", name)
                self._back_off([each.pod.key for each in self._ready(gang)])
                self._set_queued(gang, {})

    def _back_off(self, keys: Iterable[str]) -> None:
        if states := [state for key in keys if (state := self._pods.states.get(key))]:
            self._pods.back_off(states, INTERNAL_ERROR)

    def _count_member(self, key: str, now: float) -> None:
        pod = self._informers.pods.objects.get(key)
        name = gang_of(pod) if pod and not pod.metadata.deletion_timestamp else None
        scheduled = self._as_scheduled(pod) if pod and name else None
        lost = before = old = None
        if gang := self._gang_of.pop(key, None):
            before, old = gang.remove(key), gang.scheduled.pop(key, None)
            is_same = pod and not pod.metadata.deletion_timestamp and pod.metadata.uid == before.metadata.uid
            if old and not (is_same and (scheduled or name != gang.id)):  # To be relabelled is no loss.
                lost = gang.id, old
            if not is_same or name != gang.id:
                before = None
                gang.annotated_at.pop(key, None)
                self._work.add(Work.GANG, gang.id)
            gang.changed_at = now
        if pod and name:
            gang = self._gang_of[key] = self._gangs.setdefault(name, TrackedGang(name, now, Losses(name)))
            gang.add(pod)
            gang.changed_at, gang.joined_at = now, gang.joined_at if before else now
            if scheduled:
                gang.scheduled[key] = scheduled
                gang.losses.members.pop(pod.metadata.uid, None)
            stays_placed = old and scheduled and before and same_pod_options(before, pod)
            is_short = not (gang.queued or gang.scheduled) and len(gang.members) < gang.sizes.get(key, 0)
            if len(gang.members) > _LARGE and (stays_placed or is_short):
                self._work.add_at(now + _PAUSE_PER_MEMBER * len(gang.members), Work.GANG, name)
            else:
                self._work.add(Work.GANG, name)
        if lost:  # This comes last, so that the members are counted right even if it fails.
            self.keep_room(*lost, now + self._cache.config.gang_timeout)

    def _as_scheduled(self, pod: Pod) -> ScheduledMember | None:
        """Returns the member if it has all it needs on its node, and we no longer hold it back."""
        node, state = self._cache.node_of(pod), self._pods.states.get(pod.key)
        if not node or not (pod.spec.node_name or state is None or state.writing or state.binding.node):
            return None
        if not isinstance(named := self._syncer.claims_of(pod), PodClaims):
            return ScheduledMember(pod, node, ()) if pod.status.phase != "Pending" else None
        claims = [claim for each in named.ours if (claim := self._cache.workloads.claim(each.key))]
        has_all = len(claims) == len(named.ours) and all(is_usable_on(claim, node) for claim in claims)
        return ScheduledMember(pod, node, tuple(claims)) if has_all else None

    def _ready(self, gang: TrackedGang) -> list[Member]:
        states = (self._pods.states.get(key) for key in gang.members if key not in gang.scheduled)
        return [state.member for state in states if state and state.member]

    def _review(self, gang: TrackedGang, now: float) -> None:
        if self._hand_over(gang, now):
            self._set_queued(gang, {})
            return
        ready = self._ready(gang)
        size = self._size(gang, ready, now)
        scheduled, succeeded = [e.pod for e in gang.scheduled.values()], self._succeeded.get(gang.id, {})
        min_size = min(gang.min_sizes.values(), default=None)
        count = gang_status(
            size if isinstance(size, int) else 0,
            scheduled,
            ready,
            succeeded.values(),
            min_size,
            is_one_run=bool(gang.id.owner),
        )
        is_whole = isinstance(size, int) and not count.lacking
        gang.was_whole = bool(scheduled) and (gang.was_whole or is_whole)
        gang.losses.is_finishing = bool(scheduled) and (gang.losses.is_finishing or count.succeeded > 0)
        self._losses.forget(gang.losses, count if gang.has_gpus else None, now)
        returning = gang.losses.returning_heads(ready, now)
        self._cache.workloads.set_minimum(gang.id, stated_minimum(gang, size, returning, self._informers))
        self._losses.keep_rooms(gang.losses, now)
        self._losses.end_if_broken(
            gang.losses, count, gang.members.values(), now, needs_head=min_size is None
        )
        self._timeouts.review(gang, count, now, partial(self._waited, gang, now=now))
        problem = incomplete(gang, count) if isinstance(size, int) else size
        if is_not_ours(gang, ready) and (problem is None or self._waited(gang, gang.since + _GRACE, now)):
            self._let_go(gang, ready)
        elif has_earlier_group(gang, ready):
            self._set_queued(gang, {})
            self._report(gang, count, behind_earlier_group(gang), now)
        elif problem:
            first = self._due_first(gang, count, now)
            self._start_first(gang, count, first)
            self._report(gang, count, problem, now, but=first)
        elif gang.replicas and not (gang.queued or gang.scheduled or self._has_paused(gang, now)):
            pass  # The first pods of several Jobs may add up to a size that is meant for each of them.
        else:
            gang.unreported_since = None
            self._enqueue(gang, count, returning)
        if not gang.members:
            del self._gangs[gang.id]
            self._work.forget(Work.GANG, gang.id)
            self._timeouts.expire(gang.id, now)

    def _with_rest(self, gang: TrackedGang, count: GangStatus, batch: Sequence[Member]) -> Sequence[Member]:
        """Notes on the first member what the queue and placement must know of the rest of the gang.

        Its domain should have room for those to come. A later stage has the first one's place in the queue.
        """
        first = noted = batch[0]
        if first.options.required_level or any(has_topology(each.pod) for each in batch):
            followers = max(len(gang.members) - len(gang.scheduled), count.lacking) - len(batch)
            expected = self._timeouts.last_rest(gang.id) if followers and not gang.scheduled else ()
            if (first.followers, first.expected) != (followers, expected):
                noted = replace(noted, followers=followers, expected=expected)
        if is_between_stages(gang):
            stamps = filter(None, (pod.metadata.creation_timestamp for pod in count.scheduled))
            if (created := min(map(parse_instant, stamps), default=math.inf)) < first.created:
                noted = replace(noted, created=created)
        self._pods.states[first.pod.key].member = noted
        return [noted, *batch[1:]]

    def _enqueue(self, gang: TrackedGang, count: GangStatus, returning: Sequence[Pod]) -> None:
        batches = count.batches()
        if count.together and batches:
            batches = [self._with_rest(gang, count, batches[0])]
        # Volcano makes a group of one of any Deployment, whose replicas may well share a GPU.
        has_level = any(each.options.required_level for each in count.ready)
        stays_together = count.size > 1 or has_level or any(map(requires_topology, count.scheduled))
        scheduled = count.scheduled if stays_together else ()
        most = MAX_EXTRAS_QUEUED if scheduled else len(batches)
        queued = {gang.id if count.together else b[0].pod.key: b for b in batches[:most]}
        self._set_queued(
            gang, queued, scheduled, lost=bool(count.lacking) and gang.has_gpus, returning=returning
        )
        keys = {each.pod.key for batch in queued.values() for each in batch}
        if extras := self._pods.of([each.pod for each in count.ready if each.pod.key not in keys]):
            self._syncer.keep_waiting(extras, behind_other_members(gang, count))

    def _hand_over(self, gang: TrackedGang, now: float) -> bool:
        """Annotates the members that belong in another gang or in none, and returns whether there are any.

        One pod cannot show that, and all that reads its gang later has only the pod to go by.
        """
        group = None if gang.sizes else self._informers.pod_group(gang.id)
        if group and not group.spec.is_gang:
            pods, annotation = list(gang.members.values()), {GANG: NO_GANG}
        else:
            pods, annotation = in_gangs_of_their_own(gang, self._gangs), {GANG_SCOPE: "replica"}
        for pod in pods:
            if now >= gang.annotated_at.get(pod.key, -math.inf) + _RETRY:
                gang.annotated_at[pod.key] = now
                self._binder.annotate(pod, annotation)
        if pods:
            self._waited(gang, now + _RETRY, now)
        return bool(pods)

    def _size(self, gang: TrackedGang, ready: Sequence[Member], now: float) -> int | Status:
        size = size_of(gang, ready, self._informers)
        if isinstance(size, Status) and size.reason == Reason.MISSING_POD_GROUP:
            is_installed = any(each.served for each in self._informers.pod_groups[gang.id.dialect])
            return size if is_installed or not self._waited(gang, gang.since + _GRACE, now) else 1
        return size

    def _due_first(self, gang: TrackedGang, count: GangStatus, now: float) -> Sequence[Member]:
        """Returns the members to start without the rest, because their operator waits for them."""
        members, start = first_stage(gang, count)
        if start is Start.FIRST_IF_ALONE and (
            not self._waited(gang, gang.joined_at + _GRACE, now)
            or blocking_resource_quota(self._informers, [each.pod for each in members], ())
        ):
            return ()
        return members

    def _start_first(self, gang: TrackedGang, count: GangStatus, first: Sequence[Member]) -> None:
        if any(
            each.claims or requires_topology(each.pod) for each in first
        ):  # The rest will have to join it.
            self._set_queued(gang, {gang.id: self._with_rest(gang, count, first)}, count.scheduled)
        else:
            self._let_go(gang, first)

    def _let_go(self, gang: TrackedGang, members: Sequence[Member]) -> None:
        self._set_queued(gang, {})
        for state in self._pods.of([each.pod for each in members]):
            self._binder.ungate(state)

    def _report(
        self, gang: TrackedGang, count: GangStatus, status: Status, now: float, but: Sequence[Member] = ()
    ) -> None:
        gang.unreported_since = gang.unreported_since or now
        if not self._waited(gang, min(gang.changed_at + _QUIET, gang.unreported_since + _MAX_SILENCE), now):
            return
        gang.unreported_since = None
        waiting = [pod for key, pod in gang.members.items() if key in self._pods.states]
        without_claims = [pod for pod in waiting if self._syncer.claims_of(pod) is None]
        if status.reason == Reason.GANG_INCOMPLETE:
            like = list(gang.members.values()) if gang.absent(count) else []
            if cause := blocking_resource_quota(self._informers, like, without_claims):
                status = Status(status.reason, f"{status.message} {cause}", exact=True)
        told = set(count.ready).difference(but)
        states = self._pods.of([*(each.pod for each in count.ready if each in told), *without_claims])
        self._syncer.keep_waiting([state for state in states if not state.writing], status)

    def _set_queued(
        self,
        gang: TrackedGang,
        batches: Mapping[str | GangId, Sequence[Member]],
        scheduled: Sequence[Pod] = (),
        *,
        lost: bool = False,
        returning: Sequence[Pod] = (),
    ) -> None:
        for who in gang.queued - batches.keys():
            state = self._pods.states.get(who) if isinstance(who, str) else None
            if (
                not (state and state.member) or state.member.options.gang == gang.id
            ):  # Else it is queued anew.
                self._pods.dequeue(who)
        for who, members in batches.items():
            self._pods.enqueue(who, members, scheduled, lost=lost or members[0].pod in returning)
        gang.queued = set(batches)

    def _has_paused(self, gang: TrackedGang, now: float) -> bool:
        return self._waited(gang, min(gang.joined_at + _QUIET, gang.since + _MAX_SILENCE), now)

    def _waited(self, gang: TrackedGang, until: float, now: float) -> bool:
        """Returns whether the time has come. If it has not, the gang is reviewed again then."""
        if now < until:
            self._work.add_at(until, Work.GANG, gang.id)
        return now >= until
