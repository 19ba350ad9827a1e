"""Tells whether pending pods complete a workload that has already waited for their GPUs, or add to it."""

from collections.abc import Iterable

from gpuslice.api.receipt import Receipt, receipt_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.scheduling.cache.reservations import Reservations
from gpuslice.scheduling.cache.workloads import AdmittedWorkloads
from gpuslice.scheduling.quota.cost import CostModel
from gpuslice.scheduling.workload import AdmittedWorkload, Workload


class Replacements:
    """Answers from the admitted pods and their claims' receipts, and so remembers nothing itself."""

    def __init__(self, workloads: AdmittedWorkloads, reservations: Reservations, costs: CostModel) -> None:
        self._workloads, self._reservations, self._costs = workloads, reservations, costs

    def is_replacement(self, workload: Workload, gpus: int) -> bool:
        """Returns whether the admitted workload that this one joins has already waited for so many more GPUs.

        Labels cannot say that: anyone could start a gang of one, and then call it a gang of a hundred.
        """
        if not workload.resumes or (joined := self.joined(workload)) is None:
            return False
        if not any(map(receipt_of, joined.running.claims)):  # kube-scheduler or an early release started it.
            return True
        receipt = self.earlier_decision(workload)
        lost = {claim.key: claim for each in self._reservations.of(workload.gang) for claim in each.replaces}
        # A lost member may have come to have more than it was given, by resizing or rebalancing.
        lost_gpus = self._gpus(claim for claim in lost.values() if not self._stays(claim))
        return gpus <= max(self._unused(receipt) if receipt else 0, lost_gpus)

    def is_elastic(self, workload: Workload) -> bool:
        """Returns whether a pending workload is one more worker for a gang that has its minimum."""
        gang, first = workload.gang, workload.members[0]
        if gang is None or len(workload.members) > 1 or not (workload.preemptible and first.claims):
            return False
        has_own_claims = not any(claim.status.allocation for claim in first.all_claims)
        return has_own_claims and not self._workloads.needed_of(gang, [first.pod])

    def earlier_decision(self, workload: Workload) -> Receipt | None:
        """Returns the receipt of the decision that this workload completes: the one with most GPUs unused."""
        claims = joined.running.claims if (joined := self.joined(workload)) else ()
        receipts = {each.decision_id: each for each in map(receipt_of, claims) if each and each.decision_id}
        return max(receipts.values(), key=self._unused, default=None)

    def joined(self, workload: Workload) -> AdmittedWorkload | None:
        """Returns the admitted workload with GPUs whose gang, or one of whose claims, this one shares."""
        gang, admitted = workload.gang, self._workloads
        found = (gang and admitted.of_gang(gang), *map(admitted.of_claim, workload.claims))
        return next((each for each in found if each and each.charged.in_full), None)

    def _unused(self, receipt: Receipt) -> int:
        claims = self._workloads.claims_of_decision(receipt.decision_id)
        return receipt.nano_gpus - self._gpus(filter(self._stays, claims))

    def _gpus(self, claims: Iterable[ResourceClaim]) -> int:
        return sum(self._costs.usage(claim.status.allocation for claim in claims).values())

    def _stays(self, claim: ResourceClaim) -> bool:
        admitted = self._workloads.of_claim(claim)
        return admitted is not None and admitted.gone_by is None
