"""Ranks each queue's workloads by value, and so tells which its guarantee covers and which it borrows."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from gpuslice.scheduling.cache.workloads import AdmittedWorkloads
from gpuslice.scheduling.quota.usage import UsageTracker, plus
from gpuslice.scheduling.workload import AdmittedWorkload, Usage, Workload, yields_to


class Evictable(NamedTuple):
    """Lists one queue's workloads that may be evicted: the lowest priority first, and then the newest."""

    every: Sequence[AdmittedWorkload]
    """All but the elastic members."""
    elastic: Sequence[AdmittedWorkload]
    elastic_usage: Usage
    borrowed: Sequence[AdmittedWorkload]
    """The workloads with GPUs that lie beyond the guarantee, even if only in part. Elastic ones are first."""
    covered: Sequence[AdmittedWorkload]


class EvictionOrder:
    """Works a queue's ranking out when it is needed, and keeps it until the queue changes."""

    def __init__(self, workloads: AdmittedWorkloads, usage: UsageTracker) -> None:
        self._workloads, self._usage = workloads, usage
        self._known: dict[str, Evictable] = {}

    def of(self, queue: str) -> Evictable:
        if queue not in self._known:
            self._known[queue] = self._rank(queue)
        return self._known[queue]

    def would_cover(self, workload: Workload, usage: Usage) -> bool:
        """Returns whether the guarantee holds this usage, once the work that it covers later has made way."""
        return self._usage.covers(workload.queue, usage, without=self.usage_below(workload))

    def covers(self, workload: Workload, usage: Usage) -> bool:
        """Returns whether the guarantee holds this usage beside all the queue's work but elastic members."""
        return self._usage.covers(workload.queue, usage, without=self._elastic_below(workload))

    def usage_below(self, workload: Workload) -> Usage:
        """Returns the charge of the evictable work that the guarantee would cover only after this."""
        queue, priority, lower = workload.queue, workload.priority, self._elastic_below(workload)
        if min(self._workloads.gpu_priorities.get(queue, ()), default=priority) < priority:
            ranked = self.of(queue).elastic if workload.elastic else self.of(queue).every
            lower = _total(takewhile(lambda each: each.priority < priority, ranked), lower)
        return lower

    def elastic_for(self, workload: Workload, usage: Usage, now: float) -> list[AdmittedWorkload]:
        """Returns the elastic members of its queue that make way for a workload with this usage.

        Within the guarantee, every minimum comes before any elastic member. Beyond it, priorities count.
        """
        if workload.queue not in self._workloads.elastic_members or now < workload.may_shrink_from:
            return []
        own = self._workloads.of_gang(workload.gang) if workload.gang else None
        others = (each for each in self.of(workload.queue).elastic if not own or each.elastic_in != own.key)
        if not (usage and not workload.elastic and self.would_cover(workload, usage)):
            others = (each for each in others if yields_to(each, workload))
        return [*others, *self.own_workers_for(workload)]

    def own_workers_for(self, workload: Workload) -> Sequence[AdmittedWorkload]:
        """Returns the elastic members of its own gang that make way for a workload."""
        if not (workload.is_returning_head and workload.gang and workload.may_preempt):
            return ()
        own = self._workloads.of_gang(workload.gang)
        return gang.elastic if own and (gang := self._workloads.elastic_gangs.get(own.key)) else ()

    def workload_changed(self, workload: AdmittedWorkload) -> None:
        for part in workload.parts:
            self._known.pop(part.charged.queue, None)

    def quotas_changed(self) -> None:
        self._known.clear()

    def _elastic_below(self, workload: Workload) -> Usage:
        has_any = workload.queue in self._workloads.elastic_members and not workload.elastic
        return self.of(workload.queue).elastic_usage if has_any else {}

    def _rank(self, queue: str) -> Evictable:
        """Fills the guarantee with protected work, and then with the highest priority, oldest first.

        Elastic members come after all that, so that no gang's growth takes the guarantee from other work.
        `preemptible: "false"` holds only as far as the guarantee goes, since that may have been lowered.
        """
        tree, used, every = self._usage.tree, dict[str, int](), []
        quota = tree.own[queue]
        for each in sorted(self._workloads.by_queue.get(queue, ()), key=attrgetter("started")):
            if each.gone_by is not None or each.elastic or each.suspending:
                continue
            if not each.charged.preemptible:
                more = plus(used, each.charged.in_full)
                if not tree.specs or not quota.borrowed(more):
                    used = more
                    continue
            every.append(each)
        every.reverse()
        every.sort(key=attrgetter("priority"))
        gangs = self._workloads.elastic_gangs if queue in self._workloads.elastic_members else {}
        elastic = [member for each in every if (gang := gangs.get(each.key)) for member in gang.elastic]

        borrowed, covered, beyond = list[AdmittedWorkload](), list[AdmittedWorkload](), 0
        for each in reversed(elastic + every):
            if each.charged.usage:
                used = plus(used, each.charged.usage)
                before, beyond = beyond, quota.borrowed(used)
                (borrowed if beyond > before else covered).append(each)
        return Evictable(every, elastic, _total(elastic, {}), borrowed[::-1], covered[::-1])


def _total(workloads: Iterable[AdmittedWorkload], usage: Usage) -> Usage:
    for each in workloads:
        usage = plus(usage, each.charged.usage) if each.charged.usage else usage
    return usage
