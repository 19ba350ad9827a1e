"""Evicts workloads that are idle, are in a waking slice's way, or have waited too long to resume."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.controller.evictor import Evictor
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.actions.candidates import is_too_slow
from gpuslice.scheduling.actions.preempt import told_if_elastic
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import Preempt, Reservation, ReservationKind
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.workload import AdmittedWorkload, Workload


@dataclass(frozen=True)
class SliceEvictions:
    """Evicts as a reclaim does, so that a gang goes whole and no Job counts a failure."""

    cache: Cache
    evictor: Evictor
    clock: Clock

    def evict(
        self, victims: Sequence[AdmittedWorkload], status: Status, queue: str, since: float | None = None
    ) -> bool:
        """Counts the victims as terminating, and evicts them in the background for the sake of `queue`.

        Their disruption budgets count until the usual deadline has passed `since` then, or else for ever.
        Returns whether any eviction was begun.
        """
        config, now = self.cache.config, self.clock.now()
        deadline = None if since is None or config.budget_deadline is None else since + config.budget_deadline
        is_overdue, is_awaited = deadline is not None and deadline <= now, status.reason is Reason.DISPLACED
        grace, admitted = config.max_grace_period if is_awaited else None, self.cache.workloads
        refused = self.cache.reservations.refused(now)
        victims = [
            each
            for each in admitted.evicted_with(victims)
            if each.key not in refused
            if not any(map(admitted.is_evicting, each.pods))
            or (is_awaited and is_too_slow(self.cache, each, now))
            # The evictor tells the pods that a budget protects that another waits for their room.
            if is_awaited or is_overdue or not self.cache.budgets.refusing(each.pods)
        ]
        for pod in (pod for each in victims for pod in each.pods):
            admitted.mark_evicting(pod, now, grace)
        cause = Workload(
            key=f"the suspension of slices in GPUQueue {queue}", created=now, gpus=0, queue=queue
        )
        decision = Preempt(
            status,
            victims,
            Reservation(cause.key, ReservationKind.NOMINATED),
            {each.key: told_if_elastic(each, status) for each in victims},
            despite_budgets=is_overdue,
            max_grace_period=grace,
            deadline=deadline,
        )
        self.evictor.preempt(cause, decision)
        return bool(victims)
