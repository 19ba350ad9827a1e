"""Makes a pending workload of pods, with the terms and the cost that what already runs gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuslice.api.core import Pod
from gpuslice.api.owners import is_rolling_out
from gpuslice.scheduling.cache.moves import Moves
from gpuslice.scheduling.cache.replacements import Replacements
from gpuslice.scheduling.cache.reservations import Reservations
from gpuslice.scheduling.cache.run_limits import limited
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.prediction.features import features_of, hardware_of
from gpuslice.scheduling.quota.cost import CostModel, usage_of
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import Bypass, Member, Workload, equivalence_hash


@dataclass(frozen=True)
class WorkloadDescriber:
    """Reads these parts of the cache, and changes none of them."""

    costs: CostModel
    usage: UsageTracker
    reservations: Reservations
    replacements: Replacements
    moves: Moves

    def describe(
        self, key: str, members: Sequence[Member], scheduled: Sequence[Pod] = (), *, resumes: bool = False
    ) -> Workload:
        """Returns the workload that these members make. One that joins an admitted one shares its terms."""
        first = members[0]
        workload = Workload(
            key=key,
            created=min(each.created for each in members),
            gpus=0,
            queue=next((each.queue for each in members if each.options.queue), first.queue),
            priority=max(each.pod.spec.priority for each in members),
            features=features_of([each.pod for each in members]),
            members=tuple(members),
            requested_queue=next((each.options.queue for each in members if each.options.queue), "")[:253],
            preemptible=all(each.options.preemptible for each in members),
            scheduled=tuple(scheduled),
            resumes=resumes,
        )
        # A gang's new revision may be in another queue.
        joined = self.replacements.joined(workload)
        if joined and not (workload.gang and is_rolling_out([first.pod, *joined.pods])):
            terms = joined.charged
            workload = replace(
                workload,
                queue=terms.queue,
                requested_queue=terms.requested_queue,
                preemptible=terms.preemptible,
            )
        if self.replacements.is_elastic(workload):  # Once it runs, it has its gang's priority.
            priority = max(each.priority for each in (workload, joined) if each)
            workload = replace(workload, elastic=True, priority=priority)
        estimates = self.costs.estimates(workload)
        cheapest, possible = [each[0] for each in estimates], [c for each in set(estimates) for c in each]
        gpus, bypass = sum(cost.gpus for cost in cheapest), None
        if not workload.unallocated:
            bypass = Bypass.NEEDS_NO_GPU
        elif not workload.elastic and self.replacements.is_replacement(workload, gpus):
            bypass = Bypass.REPLACEMENT
        elif self.moves.places_for(workload):
            bypass = Bypass.MOVED
        return replace(
            workload,
            gpus=gpus / UNIT,
            features=limited(workload.features, self.usage.tree.max_run_times.get(workload.queue)),
            hash=key if bypass or key in self.reservations else equivalence_hash(workload),
            hardware=replace(hardware_of(cheapest), model=hardware_of(possible).model),
            bypass=bypass,
            least_usage=usage_of(cheapest) if estimates else None,
        )
