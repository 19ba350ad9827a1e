"""Evicts a gang that stays partly bound, so that its owner can start it again."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuslice.api.owners import is_rolling_out
from gpuslice.api.pod_options import GangApi, GangId
from gpuslice.api.topology import requires_topology
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.gangs.stages import is_between_stages
from gpuslice.controller.gangs.tracked import TrackedGang
from gpuslice.controller.informers import Work
from gpuslice.controller.pods import PendingPods
from gpuslice.kube.workqueue import DelayingQueue
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.gang.membership import GangStatus
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.workload import Member

_RETRY = 10.0
_REMEMBERED_SECONDS = 3600.0


class _Rest(NamedTuple):
    members: tuple[Member, ...]
    until: float


class Timeouts:
    """Times each partly bound gang. A new leader starts afresh, which costs at most one more timeout."""

    def __init__(
        self, config: SchedulerConfig, pods: PendingPods, evictor: Evictor, work: DelayingQueue[Work]
    ) -> None:
        self._config, self._pods, self._evictor, self._work = config, pods, evictor, work
        self._staged_timed_out_at = -math.inf
        self._spared: GangId | None = None
        self._last_rest: dict[GangId, _Rest] = {}

    def last_rest(self, name: GangId) -> tuple[Member, ...]:
        """Returns the members that found no room in their leader's domain when the gang last timed out."""
        return rest.members if (rest := self._last_rest.get(name)) else ()

    def expire(self, name: GangId, now: float) -> None:
        if rest := self._last_rest.get(name):
            if now < rest.until:
                self._work.add_at(rest.until, Work.GANG, name)
            else:
                del self._last_rest[name]

    def review(
        self, gang: TrackedGang, count: GangStatus, now: float, waited: Callable[[float], bool]
    ) -> None:
        """Evicts the gang if it has waited too long for a member that it cannot do without."""
        bound = sum(bool(each.pod.spec.node_name) for each in gang.scheduled.values())
        is_partial = 0 < bound < min(count.min_size - count.succeeded, len(gang.members))
        if not (is_partial and _has_begun(gang)) or is_rolling_out(gang.members.values()):
            gang.partial_since = None
            self._spare(gang.id, is_next=False)
            if bound >= count.size:
                self._last_rest.pop(gang.id, None)
            return
        timeout, deadline = self._config.gang_timeout, self._config.budget_deadline
        gang.partial_since = gang.partial_since or now
        due = gang.partial_since + timeout
        if not waited(max(due, gang.timed_out_at + _RETRY)):
            return
        waited(now + _RETRY)  # A disruption budget may refuse, so it is tried again.
        if gang.timed_out_at < due and is_between_stages(gang):
            # Such gangs may each hold what another lacks, so ending one may be enough for all.
            is_spared = self._spare(gang.id, is_next=self._pods.is_next(gang.id))
            if is_spared or now < self._staged_timed_out_at + timeout / 2:
                gang.partial_since = now - timeout
                return
            self._staged_timed_out_at = now
            self._remember(gang, count.ready[: count.needed], now)
        gang.timed_out_at = now
        cause = f"after {timeout:g} s only {bound} of {count.size} were bound"
        status = Status(Reason.GANG_TIMED_OUT, f"evicted with all of {gang.id}: {cause}")
        overdue = deadline is not None and now >= due + deadline
        self._evictor.evict(list(gang.members.values()), status, despite_budgets=overdue)

    def _spare(self, name: GangId, *, is_next: bool) -> bool:
        """Lets one gang wait for as long as its turn has come, or none would start in a busy cluster.

        Two might be waiting for each other.
        """
        if self._spared in (None, name):
            self._spared = name if is_next else None
        return self._spared == name

    def _remember(self, gang: TrackedGang, rest: Sequence[Member], now: float) -> None:
        if rest and any(map(requires_topology, gang.members.values())):
            self._last_rest[gang.id] = _Rest(tuple(rest), now + _REMEMBERED_SECONDS)
            self.expire(gang.id, now)


def _has_begun(gang: TrackedGang) -> bool:
    """Returns whether its bound members hold anything that the others, or other workloads, may wait for."""
    if gang.has_gpus or any(requires_topology(each.pod) for each in gang.scheduled.values()):
        return True
    has_claims = any(pod.spec.resource_claims for pod in gang.members.values())
    return gang.id.dialect is GangApi.GPUSLICE and not has_claims
