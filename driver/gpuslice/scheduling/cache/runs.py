"""Turns changes to admitted workloads into what the queue needs to know of their runs."""

from dataclasses import replace

from gpuslice.api.times import parse_instant
from gpuslice.scheduling.cache.index import WorkloadIndex
from gpuslice.scheduling.cache.run_limits import limited
from gpuslice.scheduling.decision import RunChange
from gpuslice.scheduling.prediction.features import features_of, hardware_of
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import AdmittedWorkload, Workload


class RunReports:
    """Remembers each workload with GPUs as it was when it had most."""

    def __init__(self, costs: CostModel, usage: UsageTracker) -> None:
        self._costs, self._usage = costs, usage
        self._largest: dict[str, Workload] = {}

    def follow(self, key: str, new: AdmittedWorkload | None, completed: bool) -> RunChange | None:
        """Returns what the queue is to be told of a workload that has come, changed or gone."""
        if new and new.running.pods and (key in self._largest or (new.charged.usage and new.gone_by is None)):
            return RunChange(key, self._as_running(new), new.started)
        return RunChange(key, None, completed=completed) if self._largest.pop(key, None) else None

    def again(self, workloads: WorkloadIndex, queue: str) -> list[RunChange]:
        """Describes a queue's workloads again, after a change of its `maxRunTime`."""
        running = [workloads.whole(e) for e in workloads.by_queue.get(queue, ()) if e.key in self._largest]
        return [RunChange(each.key, self._as_running(each), each.started) for each in running]

    def _as_running(self, admitted: AdmittedWorkload) -> Workload:
        """Describes it for the predictor, which learns of a gang at its largest though members end singly."""
        running, queue, largest = admitted.running, admitted.charged.queue, self._largest.get(admitted.key)
        if largest is None or running.gpus > largest.gpus:
            costs = self._costs.costs(claim.status.allocation for claim in running.claims)
            stamps = filter(None, (pod.metadata.creation_timestamp for pod in admitted.pods))
            largest = self._largest[admitted.key] = Workload(
                key=admitted.key,
                created=min(map(parse_instant, stamps), default=admitted.started),
                gpus=running.gpus,
                queue=queue,
                priority=admitted.priority,
                features=features_of(admitted.pods),
                hardware=hardware_of(costs, len({node for _, node in running.pods})),
            )
        features = limited(largest.features, self._usage.tree.max_run_times.get(queue))
        same = (running.gpus, queue) == (largest.gpus, largest.queue) and features is largest.features
        return largest if same else replace(largest, gpus=running.gpus, queue=queue, features=features)
