"""Admits a workload where it fits, or else has others evicted, suspended or moved for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.actions.consolidate import consolidate
from gpuslice.scheduling.actions.fit import Placements, WorkloadFit
from gpuslice.scheduling.actions.precedence import binding_on_reclaim, outranked_nominations, outranks
from gpuslice.scheduling.actions.preempt import preempt
from gpuslice.scheduling.actions.steering import CONFINED, confinements, only_reclaims, still_held
from gpuslice.scheduling.actions.suspend import suspend_instead
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.transaction import lending
from gpuslice.scheduling.decision import Admit, Attempt, Preempt, Reservation, Wait, plans_of
from gpuslice.scheduling.quota.cost import with_receipts
from gpuslice.scheduling.reasons import ClusterEvent, Code, Reason, Status
from gpuslice.scheduling.workload import Bypass

Opened = Sequence[ResourceClaim]
"""The suspended claims whose room counts as free for one try."""


@dataclass(frozen=True)
class Placer:
    """Makes the tries of one attempt, each of which leaves the `binding` reservations whole."""

    cache: Cache
    attempt: Attempt
    binding: Sequence[Reservation]

    def keep_together(self, find_opened: Callable[[], Opened] = tuple) -> Admit | Preempt | None:
        """Places unmovable slices where they leave most GPUs whole, if room is free or can be reclaimed."""
        cache, workload = self.cache, self.attempt.workload
        for barred in confinements(cache, workload):
            if (opened := find_opened()) and isinstance(firm := self.fit(barred=barred), Admit):
                return firm
            confined = replace(self, attempt=replace(self.attempt, could_ever_start=True))
            decision = confined.fit_or_preempt(opened, barred)
            if isinstance(decision, Admit):
                return decision
            if isinstance(decision, Preempt) and only_reclaims(cache, workload, decision.reservation):
                message = f"{decision.status.message.rstrip('.')}. {CONFINED}"
                return replace(decision, status=replace(decision.status, message=message))
            if held := still_held(cache, workload, self.attempt.now):
                return held
        return None

    def fit(self, opened: Opened = (), barred: Mask | None = None) -> Admit | Status:
        """Admits the workload if it has room now, and disturbs no one."""
        cache, workload = self.cache, self.attempt.workload
        outranked = outranked_nominations(cache, workload)
        with lending(cache.cluster, opened):
            for owners in ((), outranked) if outranked else ((),):
                with cache.reservations.except_own(workload, *owners) as kept:
                    if isinstance(outcome := self._admit(WorkloadFit(cache, workload, kept, barred)), Admit):
                        break
        return outcome

    def fit_or_preempt(
        self, opened: Opened = (), barred: Mask | None = None, *, may_move: bool = True
    ) -> Admit | Preempt | Wait:
        cache, attempt, workload = self.cache, self.attempt, self.attempt.workload
        if outranked := outranked_nominations(cache, workload):  # It takes their room only if it needs to.
            with cache.reservations.except_own(workload) as kept, lending(cache.cluster, opened):
                if isinstance(outcome := self._admit(WorkloadFit(cache, workload, kept, barred)), Admit):
                    return outcome
        with cache.reservations.except_own(workload, *outranked) as kept:
            fit = WorkloadFit(cache, workload, kept, barred)
            with lending(cache.cluster, opened):
                if isinstance(outcome := self._admit(fit), Admit):
                    return outcome
                if outcome.code is Code.INADMISSIBLE:
                    return Wait(outcome, loses_nomination=True)
                possible = attempt.could_ever_start
                if possible is None or ClusterEvent.POD_ADDED in outcome.retry_on:
                    possible = fit.could_ever_start()
                status = replace(outcome, could_ever_start=possible)
                if not possible:
                    hopeless = replace(status, code=Code.INADMISSIBLE, blocked_by=None)
                    return Wait(hopeless, loses_nomination=True)
                spared = plans_of(binding_on_reclaim(cache, workload, self.binding))
                found = preempt(fit, status, spared, attempt, entitled=bool(outranked) or barred is not None)
            decision = suspend_instead(fit, found, attempt.now)
            if barred is not None or not may_move:  # Nothing is moved only to keep slices together.
                return decision
            # No room is open here, so that no pod is moved into any.
            moved = consolidate(fit, decision, plans_of(self.binding), self._kept_for_others(), attempt.now)
            return decision if moved is decision else suspend_instead(fit, moved, attempt.now)

    def _kept_for_others(self) -> Iterator[Reservation]:
        workload = self.attempt.workload
        for each in self.attempt.all_reservations():
            if each.owner != workload.key and not outranks(self.cache, workload, each):
                yield each

    def _admit(self, fit: WorkloadFit) -> Admit | Status:
        cache, workload, binding = self.cache, fit.workload, self.binding
        found: Placements | Status = _claim_being_freed(fit, self.attempt.now) or fit.place(plans_of(binding))
        if isinstance(found, Status):
            return found
        owners = {each.owner for each in binding}
        if preferred_free := [each for each in self.attempt.preferred_free if each.owner not in owners]:
            found = fit.outside([*fit.kept, *plans_of([*binding, *preferred_free])], found) or found
        continues = (
            cache.replacements.earlier_decision(workload) if workload.bypass is Bypass.REPLACEMENT else None
        )
        return Admit(with_receipts(cache.costs, cache.usage.tree, workload, found, continues))


def _claim_being_freed(fit: WorkloadFit, now: float) -> Status | None:
    """Stops a successor from joining its evicted pod's claim, which would then never be freed."""
    admitted = fit.cache.workloads
    for holder in filter(None, map(admitted.of_claim, fit.workload.claims)):
        if holder.gone_by and holder.gone_by > now:
            awaited = any(each.key == holder.key for plan in fit.kept for each in plan.waits_for)
            if awaited or any(map(admitted.is_evicting, holder.pods)):
                message = "its claim is being freed for another workload, and it is queued once that is done."
                return Status(Reason.BEHIND_OTHERS, message, retry_at=holder.gone_by)
    return None
