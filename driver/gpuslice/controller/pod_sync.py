"""Sorts out one pod: it is none of ours, lacks something, has its devices already, or may be queued.

Each pod is looked at afresh from what the cluster shows. So what a crash or a failed write has left behind
is just another state to start from.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpuslice.api.allocations import holds_ours, is_pod_group, is_reserved, is_usable_on
from gpuslice.api.core import Pod, PodClaim
from gpuslice.api.errors import BadInput
from gpuslice.api.gates import is_gated, is_held_by_others
from gpuslice.api.names import CONVERTED, DRIVER, MANAGED, RANK_WEIGHTS, TOTAL_COMPUTE
from gpuslice.api.owners import is_replaced
from gpuslice.api.ownership import Owner, owner_of_claim, owners_by_class
from gpuslice.api.pod_options import GangApi, GangId, gang_of, has_gang_options, read_pod_options
from gpuslice.api.ranks import Ranks, cpu_limit_warning, cpu_request, read_ranks
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.stuck_pods import was_deleted_before_its_claim
from gpuslice.controller.binder import Binder, WriteFinished
from gpuslice.controller.evictor import Evictor
from gpuslice.controller.informers import Informers
from gpuslice.controller.node_health import NodeHealth
from gpuslice.controller.pods import PendingPods, PodState
from gpuslice.controller.resize.rebalance import Rebalancer
from gpuslice.kube.clock import Clock
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.placement.place import observe
from gpuslice.scheduling.queue.estimates import Position
from gpuslice.scheduling.ranks.split import cpu_portions, with_compute
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.workload import Member

_PREDECESSOR_RUNS = Status(
    Reason.BEHIND_OTHERS,
    "it replaces an evicted pod, and its Job's podReplacementPolicy waits for that to end.",
)
_PREDECESSOR_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class PodClaims:
    """Separates the claims that the controller allocates from other drivers'."""

    ours: tuple[ResourceClaim, ...]
    foreign: tuple[ResourceClaim, ...]


@dataclass(frozen=True)
class PodSyncer:
    """Brings a pending pod into the queue, or else does what it needs first."""

    informers: Informers
    cache: Cache
    pods: PendingPods
    binder: Binder
    evictor: Evictor
    health: NodeHealth
    rebalancer: Rebalancer
    events: Recorder
    clock: Clock

    def sync_pod(self, state: PodState) -> None:
        self.pods.set_member(state, self._as_member(state))

    def claims_of(self, pod: Pod) -> PodClaims | Status | None:
        return claims_of(pod, self.informers, self.cache.config.drivers)

    def keep_waiting(
        self, states: Sequence[PodState], status: Status, position: Position | None = None
    ) -> None:
        """Tells these pods why they wait, and takes back whatever they hold that they cannot use."""
        for state in states:
            self.cache.forget_pod(state.pod)
        for state in states:
            pod, binding = state.pod, state.binding
            holds_any = any(map(self.cache.workloads.claim, pod.claim_keys))
            if holds_any and (unused := self._unused_claims(pod, self.claims_of(pod), once_bound=False)):
                self.binder.deallocate([state], unused, despite=pod)
            elif pod.spec.node_name and binding.begun:
                where = f"it was bound to {pod.spec.node_name}, away from its allocation"
                self._evict(state, f"evicted: {where}. {status.message}")
            elif binding.excluded:
                message = f"{status.message} Last time, {binding.last_failure}"
                self.pods.report(state, replace(status, message=message), position)
                self.pods.wake(pod, binding.retry_excluded_later(self.clock.now()))
            else:
                self.pods.report(state, status, position)

    def _as_member(self, state: PodState) -> Member | None:
        pod = state.pod
        # 1. Whose claims are they?
        claims = self.claims_of(pod)
        if not isinstance(claims, PodClaims):
            self._wait_for_claims(state, claims)
            return None
        if not claims.ours and not (is_gated(pod) and has_gang_options(pod)):
            self.binder.ungate(state)
            return None
        # 2. A pod that someone else holds back holds no GPU, and a claim gets one decision at a time.
        if is_held_by_others(pod) or any(map(self.cache.is_assumed, claims.ours)):
            return None
        # 3. Is an earlier decision still good? If not, undo it first.
        if self.health.unhealthy_since and self._reschedule_from_failed_device(state, claims):
            return None
        if self._has_its_devices(state, claims) or self._give_up_on_node(state, claims):
            return None
        if self.informers.released.delays(pod):
            self.keep_waiting([state], _PREDECESSOR_RUNS)
            self.pods.wake(pod, self.clock.now() + _PREDECESSOR_SECONDS)
            return None
        # 4. In which queue does it wait, and with whom?
        return self._read_member(state, claims)

    def _wait_for_claims(self, state: PodState, status: Status | None) -> None:
        pod = state.pod
        self.cache.forget_pod(pod)
        state.binding.node = None
        # Of a pod that kube-scheduler has, and that may be none of ours, it can say what is missing itself.
        if status and (is_gated(pod) or pod.spec.node_name or status.reason == Reason.MIXED_DRIVERS):
            self.pods.report(state, status)

    def _reschedule_from_failed_device(self, state: PodState, claims: PodClaims) -> bool:
        """Returns whether the pod is dealt with. It is woken when its claim is freed, or its GPU is back."""
        pod, failed = state.pod, next(filter(None, map(self.health.failed_device, claims.ours)), None)
        if failed is None:
            return False
        if not pod.spec.node_name:
            state.binding.node = None
            message = f"{failed.message}. It goes elsewhere once no running pod holds that claim"
            self.keep_waiting([state], Status(Reason.OUT_OF_SERVICE, message))
            return True
        # A bound pod cannot move, and the node may have prepared its claim. Only its owner can try again.
        if not is_replaced(pod) or any(map(_has_started, self.informers.users(failed.claim))):
            return False
        if (evict_at := max(failed.since, state.created) + failed.grace) > self.clock.now():
            self.pods.wake(pod, evict_at)
            return False
        self._evict(state, f"evicted before it started: {failed.message}")
        return True

    def _has_its_devices(self, state: PodState, claims: PodClaims) -> bool:
        """Returns whether the pod's devices are where it is bound, or where it may yet be bound."""
        pod, now = state.pod, self.clock.now()
        node = pod.spec.node_name or state.binding.node
        if not node or not all(is_usable_on(claim, node) for claim in claims.ours):
            return False
        if pod.spec.node_name:
            self.pods.clear_status(state)
            return True
        refused_at = state.binding.refused_at(pod, now)
        if refused_at is None or not self._unused_claims(pod, claims, once_bound=True):
            return True
        self.pods.wake(pod, refused_at)
        return refused_at > now

    def _give_up_on_node(self, state: PodState, claims: PodClaims) -> bool:
        """Leaves a node that kube-scheduler refused, and returns True until the pod may be placed again."""
        pod, binding, now = state.pod, state.binding, self.clock.now()
        if node := pod.spec.node_name:
            # It may have been an earlier leader that placed it elsewhere.
            binding.begun |= any(is_reserved(c, pod) and not is_usable_on(c, node) for c in claims.ours)
            return False
        if not binding.begun:
            return False
        if binding.node:
            self.cache.forget_pod(pod)
            self.events.warn(PODS, pod, Reason.DEALLOCATED, binding.fail(pod, now))
            if unused := self._unused_claims(pod, claims, once_bound=True):
                self.binder.deallocate([state], unused)
                return True
        if until := binding.backing_off_until(pod, now):
            self.pods.wake(pod, until)
        return until is not None

    def _read_member(self, state: PodState, claims: PodClaims) -> Member | None:
        pod, ours, reason = state.pod, claims.ours, Reason.INVALID_LABEL
        try:
            options = read_pod_options(pod)
            if ranks := read_ranks(pod):
                ours = self._as_rank(pod, ours, ranks, options.gang_size)
            reason = Reason.INVALID_QUEUE
            queue = self.cache.usage.queue_of(pod.metadata.namespace, options.queue)
        except BadInput as error:
            if not ours and (gang := gang_of(pod)) and gang.dialect is not GangApi.GPUSLICE:
                self.binder.ungate(state)  # It has no GPU, and its labels are for someone else to check.
            else:
                self.keep_waiting([state], Status(reason, f"pod {pod.key}: {error}", exact=True))
            return None
        if ours and not state.observed:
            state.observed = True
            observe(self.cache.cluster, pod, ours)
        if name := pod.spec.scheduling_group.pod_group_name:
            group = self.informers.pod_group(GangId(pod.metadata.namespace, name, GangApi.KUBERNETES))
            options = replace(options, required_level=group.spec.required_level if group else "")
        may_move = state.binding.excluded and not pod.spec.node_name
        excluded = frozenset(state.binding.excluded_nodes(self.clock.now()) if may_move else ())
        return Member(pod, ours, claims.foreign, state.created, excluded, options, queue)

    def _as_rank(
        self, pod: Pod, claims: tuple[ResourceClaim, ...], ranks: Ranks, size: int | None
    ) -> tuple[ResourceClaim, ...]:
        """Returns the pod's claim, asking for its part of the gang's compute. Raises `BadInput`."""
        if size is not None and (count := len(ranks.weights)) > size:
            raise BadInput(f"{RANK_WEIGHTS} has {count} weights for a gang of {size}: give one for each rank")
        if warning := cpu_limit_warning(pod):
            self.events.warn(PODS, pod, Reason.RANK_CPU_LIMIT, warning)
        due = None if ranks.cpu is None else cpu_portions(ranks.cpu, ranks.weights)[ranks.rank]
        if due is not None and cpu_request(pod) != due:
            message = (
                f"its CPU request is not the rank's {due}m, which only the webhook can set: create it again"
            )
            self.events.warn(PODS, pod, Reason.RANK_CPU_UNSET, message)
        if ranks.compute is None:
            return claims
        if any(len(self.informers.users(claim)) > 1 for claim in claims):
            raise BadInput(f"with {TOTAL_COMPUTE}, a rank needs a claim of its own: name a template")
        return with_compute(claims, self.rebalancer.compute_for(pod, ranks))

    def _unused_claims(
        self, pod: Pod, claims: PodClaims | Status | None, *, once_bound: bool
    ) -> list[ResourceClaim]:
        """Returns the pod's allocated claims on which no other pod relies.

        Another pod relies on one as soon as it is assumed beside it or, with `once_bound`, only once bound.
        """

        def relies_on(other: Pod, claim: ResourceClaim) -> bool:
            node = other.spec.node_name if once_bound else self.cache.node_of(other)
            may_use = other.key != pod.key and not was_deleted_before_its_claim(other)
            return may_use and bool(node and is_usable_on(claim, node))

        return [
            claim
            for claim in (claims.ours if isinstance(claims, PodClaims) else ())
            if claim.status.allocation
            and all(each.resource == "pods" or is_pod_group(each) for each in claim.status.reserved_for)
            and not any(relies_on(other, claim) for other in self.informers.users(claim))
        ]

    def _evict(self, state: PodState, message: str) -> None:
        self.binder.start(WriteFinished([state]), partial(self.evictor.evict_unstarted, state.pod, message))


def _has_started(pod: Pod) -> bool:
    """Returns whether the pod's sandbox is up. Its phase is still Pending while init containers run."""
    begun = any(c.type == "PodReadyToStartContainers" and c.status == "True" for c in pod.status.conditions)
    return begun or pod.status.phase != "Pending"


def claims_of(pod: Pod, informers: Informers, drivers: Collection[str]) -> PodClaims | Status | None:
    """Returns the claims, or what the pod's owner must fix, or None if the claims are just not made yet."""
    ours: dict[str, ResourceClaim] = {}
    foreign: dict[str, ResourceClaim] = {}
    for entry in pod.spec.resource_claims:
        name = _claim_name(pod, entry)
        if name is None:
            return _missing_template(pod, entry, informers)
        if not name:
            continue
        key = f"{pod.metadata.namespace}/{name}"
        claim = informers.claims.objects.get(key)
        if claim is None:
            return Status(
                Reason.MISSING_CLAIM, f"ResourceClaim {key} does not exist: create it, or fix the pod"
            )
        owner = _owner(claim, informers, drivers)
        if owner is Owner.SOMEONE_ELSE:
            foreign[key] = claim
        elif owner is not Owner.US:
            return _unclear(claim, owner, informers, drivers)
        elif claim.metadata.deletion_timestamp:
            message = f"ResourceClaim {key} is being deleted: create it again once it has gone"
            return Status(Reason.MISSING_CLAIM, message)
        else:
            ours[key] = claim
    return PodClaims(tuple(ours.values()), tuple(foreign.values()))


def _claim_name(pod: Pod, entry: PodClaim) -> str | None:
    """Returns None until Kubernetes has made the claim from its template, and nothing if none is needed."""
    if entry.resource_claim_name:
        return entry.resource_claim_name
    made = pod.status.resource_claim_statuses
    return next((status.resource_claim_name for status in made if status.name == entry.name), None)


def _missing_template(pod: Pod, entry: PodClaim, informers: Informers) -> Status | None:
    key = f"{pod.metadata.namespace}/{entry.resource_claim_template_name}"
    # The leader makes a converted pod's template a moment after the pod, and says so if it cannot.
    ours = CONVERTED in pod.metadata.labels and entry.resource_claim_template_name.startswith("gpuslice-")
    if ours or key in informers.templates.objects:
        return None
    message = f"ResourceClaimTemplate {key} does not exist: create it, or fix the pod"
    return Status(Reason.MISSING_TEMPLATE, message)


def _owner(claim: ResourceClaim, informers: Informers, drivers: Collection[str]) -> Owner:
    if claim.status.allocation:  # Its classes may have changed or gone since.
        return Owner.US if holds_ours(claim, drivers) else Owner.SOMEONE_ELSE
    return owner_of_claim(claim.spec, informers.classes.objects.get, drivers)


def _unclear(claim: ResourceClaim, owner: Owner, informers: Informers, drivers: Collection[str]) -> Status:
    owners = owners_by_class(claim.spec, informers.classes.objects.get, drivers)
    if owner is Owner.UNKNOWN:
        name = next(name for name, its in owners.items() if its is Owner.UNKNOWN)
        return Status(
            Reason.MISSING_CLASS,
            f"ResourceClaim {claim.key} asks for DeviceClass {name}, which does not exist: "
            "create it, or name one that `kubectl get deviceclasses` lists",
        )
    name = next(name for name, its in owners.items() if its is not Owner.US)
    return Status(
        Reason.MIXED_DRIVERS,
        f"ResourceClaim {claim.key} mixes {DRIVER} devices with DeviceClass {name}, which kube-scheduler "
        "allocates: give that request a claim of its own, or have an admin list its driver in the chart's "
        f"controller.otherDrivers (and label the class {MANAGED}=true, if it does not name the driver)",
    )
