"""Turns changes to admitted workloads into what the queue needs to know of their runs."""

from dataclasses import replace

from gpuslice.api.times import parse_instant
from gpuslice.scheduling.cache.index import WorkloadIndex
from gpuslice.scheduling.cache.run_limits import limited
from gpuslice.scheduling.decision import RunChange
from gpuslice.scheduling.prediction.features import features_of, hardware_of
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import AdmittedWorkload, Features, Workload


class RunReports:
    """Remembers each workload with GPUs as it was when it had most."""

    def __init__(self, costs: CostModel, usage: UsageTracker) -> None:
        self._costs, self._usage = costs, usage
        self._largest: dict[str, Workload] = {}
        self._suspended_since: dict[str, float] = {}
        self._suspended_for: dict[str, float] = {}

    def follow(self, key: str, new: AdmittedWorkload | None, completed: bool, now: float) -> RunChange | None:
        """Returns what the queue is to be told of a workload that has come, changed or gone."""
        if (
            new
            and new.running.pods
            and (key in self._largest or (new.charged.in_full and new.gone_by is None))
        ):
            if new.charged.suspended:
                self._suspended_since.setdefault(key, now)
            elif (since := self._suspended_since.pop(key, None)) is not None:
                self._suspended_for[key] = self._suspended_for.get(key, 0) + now - since
            return self._report(new)
        self._suspended_since.pop(key, None)
        self._suspended_for.pop(key, None)
        return RunChange(key, None, completed=completed) if self._largest.pop(key, None) else None

    def again(self, workloads: WorkloadIndex, queue: str) -> list[RunChange]:
        """Describes a queue's workloads again, after a change of its `maxRunTime`."""
        running = [workloads.whole(e) for e in workloads.by_queue.get(queue, ()) if e.key in self._largest]
        return list(map(self._report, running))

    def _report(self, admitted: AdmittedWorkload) -> RunChange:
        """Leaves the time that it was suspended out of its run. Meanwhile only a deadline ends it."""
        workload, key = self._as_running(admitted), admitted.key
        if not admitted.charged.suspended:
            return RunChange(key, workload, admitted.started + self._suspended_for.get(key, 0))
        features = Features(workload.features.namespace, deadline=workload.features.deadline, endless=True)
        return RunChange(key, replace(workload, features=features), admitted.started)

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
