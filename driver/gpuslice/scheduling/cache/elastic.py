"""Divides an admitted gang into its minimum and its elastic members, each a workload of its own.

An elastic member can be evicted alone. The minimum cannot: the whole gang goes with it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from gpuslice.api.core import Pod
from gpuslice.api.pod_options import GangId, gang_of
from gpuslice.scheduling.cache.parts import parts_of
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.elastic import Minimum, Surplus
from gpuslice.scheduling.quota.cost import UNKNOWN_PRODUCT, CostModel, charged_allocation, less_suspended
from gpuslice.scheduling.quota.usage import plus
from gpuslice.scheduling.workload import AdmittedWorkload, Usage

UnusedKey = Callable[[str], str]
"""Returns a key for a workload with this part, and the same one for as long as no other has it."""


@dataclass(frozen=True, slots=True)
class ElasticGang:
    """Holds a gang that has members beyond its minimum. All of it has the gang's priority and start."""

    whole: AdmittedWorkload
    minimum: AdmittedWorkload
    """The members that it keeps. This has the gang's key."""
    elastic: Sequence[AdmittedWorkload]
    """The other members, the first to go first."""
    surplus: Surplus
    member_of: Callable[[Sequence[Pod]], AdmittedWorkload]

    def spares_any_of(self, workload: AdmittedWorkload) -> bool:
        uids = {pod.metadata.uid for pod in workload.pods}
        return any(pod.metadata.uid in uids for each in self.elastic for pod in each.pods)

    def workers(self) -> list[AdmittedWorkload]:
        """Returns the elastic members, and then the workers that could go if one of those stayed instead."""
        kept = {pod.metadata.uid for pod in self.minimum.pods}
        others = (pods for pods in self.surplus.workers() if pods[0].metadata.uid in kept)
        return [*self.elastic, *map(self.member_of, others)]


class ElasticGangs:
    """Knows each gang's minimum. A gang whose minimum it has not been told stays whole."""

    def __init__(self, costs: CostModel, unused_key: UnusedKey) -> None:
        self.minimums: dict[GangId, Minimum] = {}
        self._costs, self._unused_key = costs, unused_key

    def divide(self, whole: AdmittedWorkload, before: ElasticGang | None) -> ElasticGang | None:
        """Returns the workload's parts, if it is a gang with elastic members. Unchanged ones are reused."""
        if len(whole.running.pods) < 2 or (minimum := self._minimum_for(whole)) is None:
            return None
        if len(whole.running.pods) <= minimum.members:
            return None
        surplus = Surplus(whole.pods, minimum, _has_gpus_in(whole))
        member_of = _Members(whole, self._costs, self._unused_key, before.elastic if before else ()).of
        elastic = list(map(member_of, surplus.elastic()))
        if not elastic or any(UNKNOWN_PRODUCT in each.charged.in_full for each in elastic):
            return None
        return ElasticGang(whole, _without(self._costs, whole, elastic), elastic, surplus, member_of)

    def needed_of(self, whole: AdmittedWorkload, pods: Sequence[Pod]) -> list[Pod]:
        """Returns those of these pods that would not be elastic if they joined the gang in this order."""
        if (minimum := self._minimum_for(whole)) is None:
            return list(pods)
        uids, has_gpus = {pod.metadata.uid for pod in pods}, _has_gpus_in(whole)
        everyone = [*(pod for pod in whole.pods if pod.metadata.uid not in uids), *pods]
        surplus = Surplus(
            everyone, minimum, lambda pod: bool(pod.claim_keys) if pod.metadata.uid in uids else has_gpus(pod)
        )
        spare = {pod.metadata.uid for (pod,) in surplus.first_spared([pod] for pod in reversed(pods))}
        return [pod for pod in pods if pod.metadata.uid not in spare]

    def _minimum_for(self, whole: AdmittedWorkload) -> Minimum | None:
        """Returns None for what is protected or on its way out, or is tied to another gang or queue."""
        charged = whole.charged
        if not (self.minimums and charged.preemptible) or whole.gone_by is not None or whole.suspending:
            return None
        if whole.others or whole.is_daemon or charged.in_transit or UNKNOWN_PRODUCT in charged.in_full:
            return None
        gangs = set(map(gang_of, whole.pods))
        return self.minimums.get(gang) if len(gangs) == 1 and (gang := gangs.pop()) else None


class _Members:
    """Makes workloads of some of a gang's pods."""

    def __init__(
        self,
        whole: AdmittedWorkload,
        costs: CostModel,
        unused_key: UnusedKey,
        earlier: Iterable[AdmittedWorkload],
    ) -> None:
        self._whole, self._costs, self._unused_key = whole, costs, unused_key
        self._placed = {each[0].metadata.uid: each for each in whole.running.pods}
        self._claims = {each.key: each for each in whole.running.claims}
        self._charged = set(whole.charged.claims)
        self._made = {each.key: each for each in earlier if _terms(each) == _terms(whole)}

    def of(self, pods: Sequence[Pod]) -> AdmittedWorkload:
        placed = tuple(self._placed[uid] for uid in sorted(pod.metadata.uid for pod in pods))
        keys = sorted({key for pod in pods for key in pod.claim_keys if key in self._claims})
        running = RunningWorkload("", placed, tuple(self._claims[key] for key in keys), 0)
        running.key = self._unused_key(min(parts_of(running)))
        running.key += "'" * (running.key == self._whole.key)
        made = self._made.get(running.key)
        if made and (made.running.pods, made.running.claims) == (running.pods, running.claims):
            return made
        own = [each for each in running.claims if each.metadata.uid in self._charged]
        usage = self._costs.usage(map(charged_allocation, own))
        made = _part_of(self._costs, self._whole, running, usage, self._charged)
        made = self._made[running.key] = replace(made, elastic_in=self._whole.key)
        return made


def _without(
    costs: CostModel, whole: AdmittedWorkload, members: Collection[AdmittedWorkload]
) -> AdmittedWorkload:
    gone, usage = {part for each in members for part in parts_of(each.running)}, whole.charged.in_full
    for each in members:
        usage = plus(usage, each.charged.in_full, -1)
    pods = tuple(each for each in whole.running.pods if each[0].metadata.uid not in gone)
    claims = tuple(each for each in whole.running.claims if each.key not in gone)
    usage = {product: amount for product, amount in usage.items() if amount}
    return _part_of(
        costs, whole, RunningWorkload(whole.key, pods, claims, 0), usage, set(whole.charged.claims)
    )


def _part_of(
    costs: CostModel, whole: AdmittedWorkload, running: RunningWorkload, usage: Usage, among: Collection[str]
) -> AdmittedWorkload:
    own = [each for each in running.claims if each.metadata.uid in among]
    uids = tuple(sorted(each.metadata.uid for each in own))
    charged = less_suspended(costs, replace(whole.charged, usage=usage, suspended=None, claims=uids), own)
    running.gpus = sum(charged.usage.values()) / UNIT
    return replace(whole, running=running, charged=charged)


def _terms(workload: AdmittedWorkload) -> tuple[object, ...]:
    charged, key = workload.charged, workload.elastic_in or workload.key
    return key, charged.queue, charged.requested_queue, workload.priority, workload.started


def _has_gpus_in(whole: AdmittedWorkload) -> Callable[[Pod], bool]:
    uids = set(whole.charged.claims)
    keys = {claim.key for claim in whole.running.claims if claim.metadata.uid in uids}
    return lambda pod: not keys.isdisjoint(pod.claim_keys)
