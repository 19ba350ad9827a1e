"""Finds where a workload can start at once: within its queue's quota, and outside reserved room.

Limits may be on single models, so what a workload is charged depends on where it lands. It is therefore held
to its quota twice: before placement, by excluding the products that would break it, and again afterwards.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import msgspec

from gpuslice.api.core import Container, Pod, Resources
from gpuslice.api.names import PREEMPTIBLE
from gpuslice.api.owners import is_rolling_out
from gpuslice.api.topology import HOSTNAME
from gpuslice.scheduling.actions.nominated import beside_its_victims, kept_by_kube_scheduler
from gpuslice.scheduling.actions.steering import preferences
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.cluster.labels import Mask
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.cluster.transaction import RunningWorkload
from gpuslice.scheduling.gang.groups import GangMember, GangRequest
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.outcomes import Invalid, NoFit, Placed
from gpuslice.scheduling.placement.device_filters import PlacementHints
from gpuslice.scheduling.preemption.forecast import fits_when_empty
from gpuslice.scheduling.preemption.plan import Plan, fully_reserved_gpus, reserving, restrict_to_nodes
from gpuslice.scheduling.quota.cost import least_usage
from gpuslice.scheduling.quota.tree import in_gpus
from gpuslice.scheduling.reasons import ROOM_FREED, ClusterEvent, Code, Reason, Status, status_of
from gpuslice.scheduling.workload import Usage, Workload

Placements = tuple[Placed, ...]
QuotaTest = Callable[[Usage], bool]

_CLASS_AS_RESOURCE = "deviceclass.resource.kubernetes.io/"
_TRIES = 4  # The last try reserves all of every plan.
_WAIT_FOR_QUOTA = "wait for its workloads to end, or have the limit raised"
_NO_SURGE = (
    "its Deployment's old replicas hold that quota, and with a maxSurge they may be waiting for this one. "
    "Set maxSurge: 0 and maxUnavailable: 1 in the Deployment's rollingUpdate, or have the limit raised"
)
_NOMINATED = Status(
    Reason.BEHIND_OTHERS,
    "the only room for it is reserved for a workload that has had others evicted, "
    "or for a gang's lost member.",
    Code.NO_ROOM,
    ROOM_FREED,
)
_RESERVED = Status(
    Reason.BEHIND_OTHERS,
    "the only room for it is reserved for a workload ahead, and it is not expected to end in time.",
    Code.RESERVED,
    ROOM_FREED,
)


class WorkloadFit:
    """Answers the questions that one decision asks about one workload, and changes nothing.

    `kept` is the room that the cache keeps for others, which every answer leaves whole. No answer uses the
    `barred` GPUs.
    """

    def __init__(
        self, cache: Cache, workload: Workload, kept: Sequence[Plan], barred: Mask | None = None
    ) -> None:
        self.cache, self.workload, self._barred = cache, workload, barred
        self.kept = [*kept, *kept_by_kube_scheduler(cache, workload, kept)]
        self.estimates = cache.costs.estimates(workload)
        self._usage = cache.usage
        self._reserved_gpus: Mask | None = None
        self._to_be_replaced = {} if workload.preemptible else cache.replicas.to_be_replaced(workload)
        self._waking = cache.rights.waiting_ahead_of(workload, cache.reservations)
        self._with_foreign = any(
            not claim.status.allocation for each in workload.members for claim in each.foreign_claims
        )

    def place(self, reserved: Sequence[Plan] = ()) -> Placements | Status:
        """Returns where the workload can start now, or why it cannot."""
        outcome = self._within_quota()
        for plans, status in ((self.kept, _NOMINATED), ([*self.kept, *reserved], _RESERVED)):
            if not isinstance(outcome, Status):
                outcome = self.outside(plans, outcome) or status
        if isinstance(outcome, Status) and outcome.code is Code.RESERVED:
            return replace(outcome, blocked_by=reserved)
        return outcome

    def outside(self, plans: Sequence[Plan], hoped: Placements) -> Placements | None:
        """Returns the `hoped` placements, or else any others that leave these plans whole.

        Reserving a plan costs by its size. So it is reserved only on the nodes that the workload would use.
        """
        cluster = self.cache.cluster
        planned = _nodes(placed for plan in plans for placed in plan.placements)
        if not (met := _nodes(hoped) & planned):
            return hoped
        self._reserved_gpus = fully_reserved_gpus(cluster, plans, self.workload.unallocated)
        try:
            for tries_left in reversed(range(_TRIES)):
                nodes = met if tries_left else planned
                with reserving(cluster, [self._part_on(plan, nodes) for plan in plans]):
                    outcome = self._within_quota()
                if isinstance(outcome, Status):
                    break
                if _nodes(outcome) & planned <= nodes:
                    return outcome
                met |= _nodes(outcome)
            return None
        finally:
            self._reserved_gpus = None

    def _part_on(self, plan: Plan, nodes: Collection[str]) -> Plan:
        part = restrict_to_nodes(plan, nodes)
        return beside_its_victims(part, self.workload) if part.waits_for and plan in self.kept else part

    def could_ever_start(self) -> bool:
        """Returns whether it would fit, and be within its queue's limits, if all that runs came to an end."""
        cache, products = self.cache, {cost.product for each in set(self.estimates) for cost in each}
        supply = {product: UNIT * int(cache.costs.devices_of([product]).sum()) for product in products}
        within = self._usage.could_ever_have(self.workload.queue, self.least_usage(), supply)
        return within and fits_when_empty(cache.cluster, self.request().displacing(), cache.workloads.on_node)

    def request(self, excluded: Collection[str] = (), usage: Usage | None = None) -> GangRequest:
        """Returns what to ask of placement. The expected `usage` steers it to or from borrowed work."""
        cache, workload = self.cache, self.workload
        excludes_any = excluded or self._barred is not None or self._reserved_gpus is not None
        levels, required = cache.config.topology_labels, workload.required_level
        return GangRequest(
            _gang_members(cache.cluster, workload, with_foreign=self._with_foreign),
            cache.config.placement,
            None if self._with_foreign else cache.config.drivers,
            # A PodGroup may name any label, which then is the only level.
            levels if required in ("", HOSTNAME, *levels) else (required,),
            self._scheduled(),
            PlacementHints(
                self._excluding(excluded) if excludes_any else None, preferences(cache, workload, usage)
            ),
            required,
            workload.members[0].followers,
            tuple(GangMember(each.pod, each.claims) for each in workload.members[0].expected),
            self._displaceable(),
        )

    def check_foreign_claims(self) -> None:
        """Finds out whether other drivers' claims can be evaluated, which `place` does by itself."""
        if self._with_foreign:
            self._try((), {})

    def least_usage(self) -> Usage:
        return least_usage(self.estimates) or {}

    def usage_of(self, placements: Placements) -> Usage:
        return self.cache.costs.usage(each for placed in placements for each in placed.allocations.values())

    def cheapest(self, passes: QuotaTest, excluded: Collection[str] = ()) -> tuple[set[str], Usage] | None:
        """Returns the products to exclude so that the cheapest of the rest pass, and the usage on those."""
        smallest: dict[str, int] = {}
        for cost in (cost for each in set(self.estimates) for cost in each):
            smallest[cost.product] = min(cost.gpus, smallest.get(cost.product, cost.gpus))
        off = {product for product, gpus in smallest.items() if not passes({product: gpus})}.union(excluded)
        while (usage := least_usage(self.estimates, off)) is not None:
            if passes(usage):
                return off, usage
            if not usage:
                break
            off.add(product_to_blame(usage, passes))
        return None

    def one_model_instead(self, usage: Usage) -> list[set[str]]:
        """Returns the products to exclude for each way to give a gang one model, if it would have more.

        The slowest member sets a gang's pace. The model of which the gang would have had most comes first.
        """
        if len(self.workload.members) + len(self.workload.scheduled) < 2:
            return []
        claims = (claim for each in self._scheduled() for claim in each.claims)
        held = set(self.cache.costs.usage(claim.status.allocation for claim in claims))
        if len(held.union(usage)) < 2 or len(held) > 1:
            return []
        products = [{cost.product for cost in each} for each in set(self.estimates)]
        common = set.intersection(*products, *filter(None, [held])) if products else set()
        every = set().union(*products)
        return [every - {each} for each in sorted(common, key=lambda each: (-usage.get(each, 0), each))]

    def is_allowed(self, usage: Usage) -> bool:
        return self._over_quota(usage) is None

    def could_be_allowed(self, usage: Usage) -> bool:
        """Returns whether the quota would allow this if enough of the queue's workloads were evicted."""
        status = self._over_quota(usage)
        return status is None or status.code is Code.NO_QUOTA

    def is_guaranteed(self, usage: Usage) -> bool:
        return self.could_be_allowed(usage) and self._usage.covers(self.workload.queue, usage)

    def _over_quota(self, usage: Usage) -> Status | None:
        queue = self.workload.queue
        excesses = list(self._usage.excesses(queue, usage))
        if hopeless := next(
            (each for each in excesses if each.asked > each.limit and not each.renewed), None
        ):
            message = (
                f"{hopeless}, which is more than it could ever have: ask for less, or have the limit raised"
            )
            return Status(Reason.OVER_QUOTA, message, retry_on=ClusterEvent.INVENTORY_CHANGED)
        # The new replica of a rollout may go beyond the guarantee, and can be reclaimed while it does.
        if not (
            self.workload.preemptible or self._usage.covers_protected(queue, usage, self._to_be_replaced)
        ):
            guarantee = in_gpus(self._usage.tree.own[queue].guarantee)
            whose = f"GPUQueue {queue} has" if queue else "no GPUQueue selects its namespace, so it has"
            return Status(
                Reason.OVER_QUOTA,
                f'with {PREEMPTIBLE}: "false" it runs only within a guarantee. It needs '
                f"{in_gpus(sum(usage.values())):g} GPUs, and {whose} {guarantee:g} for all such workloads "
                "together: wait for others to end, remove that label, or have the guarantee raised",
            )
        if budgets := [each for each in excesses if each.renewed]:
            last = max(budgets, key=lambda each: (each.asked > each.limit, each.renewed))
            # Within the guarantee, its turn comes when the queue's other workloads end.
            takes_turns = last.asked <= last.limit and last.used <= last.quota.guarantee
            return Status(
                Reason.OVER_BUDGET,
                f"{last}: wait, or have the budget raised",
                Code.NO_QUOTA if last.asked <= last.limit else Code.INADMISSIBLE,
                expected_start=None if takes_turns else last.renewed,
            )
        if excesses:
            fix = _NO_SURGE if self.cache.replicas.is_rolling_out(self.workload) else _WAIT_FOR_QUOTA
            return Status(Reason.OVER_QUOTA, f"{excesses[0]}: {fix}", Code.NO_QUOTA)
        if self._waking and (excess := self._usage.excess_beside(queue, usage, self._waking)):
            return Status(Reason.OVER_QUOTA, f"{excess}, but suspended slices that wait to resume go first")
        return None

    def _within_quota(self) -> Placements | Status:
        outcome = self._on_any_models()
        if isinstance(outcome, Status):
            return outcome
        usage = self.usage_of(outcome)
        passes = self.is_guaranteed if self.is_guaranteed(usage) else self.is_allowed
        for excluded in self.one_model_instead(usage):
            if self.cheapest(passes, excluded) and not isinstance(alike := self._without(excluded), Status):
                return alike
        return outcome

    def _on_any_models(self) -> Placements | Status:
        """Tries the queue's own guarantee first, where that is for some models only."""
        quota = self._usage.tree.own[self.workload.queue]
        if quota.by_model:
            guaranteed = self.cheapest(lambda usage: self.is_allowed(usage) and self.is_guaranteed(usage))
            if guaranteed and not isinstance(outcome := self._without(guaranteed[0]), Status):
                return outcome
        outcome = self._without(set())
        limits_models = any(model for each in quota.lineage() for model in each.limits)
        if isinstance(outcome, Status) and limits_models and len(self.workload.members) > 1:
            return self._across_models() or outcome
        return outcome

    def _without(self, excluded: set[str]) -> Placements | Status:
        refused = self.least_usage()
        while found := self.cheapest(self.is_allowed, excluded):
            excluded, usage = found
            outcome = self._try(excluded, usage)
            if not isinstance(outcome, tuple):
                return status_of(outcome)
            if self.is_allowed(refused := self.usage_of(outcome)):
                return outcome
            if (product := product_to_blame(refused, self.is_allowed)) in excluded:
                break
            excluded.add(product)
        status = self._over_quota(refused)
        assert status is not None
        return status

    def _across_models(self) -> Placements | None:
        """Places a gang that needs some GPUs of a model, but may not have as many as it would be given."""
        cluster, request = self.cache.cluster, self.request()
        excluded, limited = self._excluding(()), set[str]()
        while isinstance(
            outcome := place_gang(cluster, replace(request, hints=PlacementHints(excluded))), tuple
        ):
            if self.is_allowed(usage := self.usage_of(outcome)):
                return self._only_ours(outcome)
            if (product := product_to_blame(usage, self.is_allowed)) in limited:
                break
            limited.add(product)
            excluded, so_far = excluded | self.cache.costs.devices_of([product]), 0
            for placed in outcome:
                own = self.usage_of((placed,)).get(product, 0)
                if own and self.is_allowed({product: so_far + own}):
                    so_far += own
                    results = (r for each in placed.allocations.values() for r in each.devices.results)
                    entries = (cluster.devices.entry((r.driver, r.pool, r.device)) for r in results)
                    excluded[[entry.index for entry in entries if entry]] = False
        return None

    def _try(self, excluded: Collection[str], usage: Usage) -> Placements | NoFit | Invalid:
        """Tries other drivers' claims along with ours, and then leaves them out.

        If we cannot evaluate them, kube-scheduler will.
        """
        if self._with_foreign:
            trial = place_gang(self.cache.cluster, self.request(excluded, usage))
            if isinstance(trial, NoFit):
                return trial
            if isinstance(trial, tuple) and (ours := self._only_ours(trial)):
                return ours
            self._with_foreign = False
        return place_gang(self.cache.cluster, self.request(excluded, usage))

    def _only_ours(self, placements: Placements) -> Placements | None:
        uids, kept = {claim.metadata.uid for claim in self.workload.unallocated}, []
        for placed in placements:
            ours = {uid: allocation for uid, allocation in placed.allocations.items() if uid in uids}
            results = (result for each in ours.values() for result in each.devices.results)
            if any(result.driver not in self.cache.config.drivers for result in results):
                return None
            kept.append(msgspec.structs.replace(placed, allocations=ours))
        return tuple(kept)

    def _excluding(self, products: Collection[str]) -> Mask:
        devices = self.cache.costs.devices_of(products)
        for more in (self._reserved_gpus, self._barred):
            devices = devices if more is None else devices | more
        return devices

    def _displaceable(self) -> set[str]:
        if not self.workload.is_returning_head:
            return set()
        own = filter(None, map(self.cache.workloads.of_pod, self.workload.scheduled))
        leaving = (each for each in own if each.gone_by is not None)
        return {each.key for each in (*leaving, *self.cache.eviction_order.own_workers_for(self.workload))}

    def _scheduled(self) -> tuple[RunningWorkload, ...]:
        """Leaves out the claims of another revision, whose GPUs a rollout need neither avoid nor match."""
        pods, own = self.workload.scheduled, self.workload.members[0].pod
        uids = {pod.metadata.uid for pod in pods}
        keys = {key for pod in pods if not is_rolling_out([own, pod]) for key in pod.claim_keys}
        return tuple(
            replace(
                admitted.running,
                pods=tuple(each for each in admitted.running.pods if each[0].metadata.uid in uids),
                claims=tuple(claim for claim in admitted.running.claims if claim.key in keys),
            )
            for admitted in dict.fromkeys(filter(None, map(self.cache.workloads.of_pod, pods)))
        )


def product_to_blame(usage: Usage, passes: QuotaTest) -> str:
    """Returns the product to exclude next, for a usage that does not pass."""
    return min(usage, key=lambda product: (passes({product: usage[product]}), -usage[product]))


def _nodes(placements: Iterable[Placed]) -> set[str]:
    return {placed.node for placed in placements}


def _gang_members(cluster: Cluster, workload: Workload, *, with_foreign: bool) -> tuple[GangMember, ...]:
    """Always includes other drivers' claims that are allocated, since they tie a pod to its node."""
    named = {each.spec.extended_resource_name for each in cluster.classes.values()}
    return tuple(
        GangMember(
            _without_dra_resources(cluster, each.pod, named),
            each.claims + tuple(c for c in each.foreign_claims if with_foreign or c.status.allocation),
            each.excluded_nodes,
        )
        for each in workload.members
    )


def _without_dra_resources(cluster: Cluster, pod: Pod, named: Collection[str | None]) -> Pod:
    """Drops requests for extended resources that no node lists, which kube-scheduler meets from a class."""
    spec, changed = pod.spec, msgspec.structs.replace
    backed = {
        name
        for container in spec.containers + spec.init_containers
        for name in container.resources.requests
        if (name in named or name.startswith(_CLASS_AS_RESOURCE)) and not cluster.nodes.total(name).any()
    }
    if not backed:
        return pod

    def without(container: Container) -> Container:
        requests = {
            name: amount for name, amount in container.resources.requests.items() if name not in backed
        }
        return changed(container, resources=Resources(requests=requests))

    main, init = (tuple(map(without, each)) for each in (spec.containers, spec.init_containers))
    return changed(pod, spec=changed(spec, containers=main, init_containers=init))
