"""Exports a replica's metrics. Only the leader has those of queues, so sums count nothing twice."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from prometheus_client import Metric

from gpuslice.api.suspension import Cause
from gpuslice.controller.binder import Binder, queue_label
from gpuslice.controller.leader import Leader
from gpuslice.controller.usage.witness import PATH, Witness
from gpuslice.controller.webhook.certificate import Certificate
from gpuslice.kube.client import Client
from gpuslice.metrics import endpoint
from gpuslice.metrics.daemon import of_events
from gpuslice.metrics.families import counter, gauge
from gpuslice.scheduling.quota.tree import UNQUEUED, in_gpus
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.resize import slices_of

_COMPONENT = "controller"
_RESIZE_ANSWERS = ("granted", "waiting", "refused")
_IDLE_ACTIONS = ("warn", "suspend", "evict")
_UNDECIDED = "Undecided"


class ReplicaMetrics:
    def __init__(self, certificate: Certificate) -> None:
        self._certificate = certificate
        self._leader: Leader | None = None
        self._terms = 0

    async def serve(self, client: Client, address: endpoint.Address, witness: Witness) -> None:
        pages = {PATH: witness.report}
        await endpoint.serve(
            address, _COMPONENT, client, self.collect, json_pages=pages, rendered=self._of_usage
        )

    def _of_usage(self) -> bytes:
        return self._leader.accountant.counters.text if self._leader else b""

    @contextmanager
    def leading(self, leader: Leader) -> Iterator[None]:
        self._leader, self._terms = leader, self._terms + 1
        try:
            yield
        finally:
            self._leader = None

    def collect(self) -> Iterator[Metric]:
        leader = self._leader
        allocating = leader is not None and leader.scheduler.caught_up.is_set()
        yield gauge(
            "gpuslice_controller_leader",
            "1 if this replica holds the Lease and has caught up with the cluster.",
            [({}, allocating)],
        )
        yield counter(
            "gpuslice_controller_terms_total", "Times that this replica took the Lease.", [({}, self._terms)]
        )
        yield gauge(
            "gpuslice_webhook_certificate_expiry_timestamp_seconds",
            "When the certificate that this replica serves ends.",
            [({}, self._certificate.expires)],
        )
        if leader and allocating:
            usage = leader.cache.usage
            yield from _of_cluster(leader)
            yield from _of_queues(usage)
            yield from _of_waiting(leader)
            yield from leader.guard.durations.collect()
            yield from _of_waits(leader.binder, usage.tree.own)
            yield from _of_changes(leader)
            yield from _of_suspension(leader)
            yield from of_events(_COMPONENT, leader.events)


def _of_cluster(leader: Leader) -> Iterator[Metric]:
    yield gauge(
        "gpuslice_cluster_gpus", "The GPUs that nodes offer.", [({}, leader.cache.costs.total_gpus())]
    )
    yield gauge(
        "gpuslice_plugin_down",
        "1 for a node that gets nothing new because its plugin is not ready.",
        (({"node": node}, 1) for node in leader.health.down),
    )


def _of_queues(usage: UsageTracker) -> Iterator[Metric]:
    """Yields each queue's figures. A parent's include its children's, as in its status."""
    tree = usage.tree
    quotas = [
        ({"queue": queue_label(name), "parent": quota.parent.name if quota.parent else ""}, quota)
        for name, quota in {UNQUEUED: tree.own[UNQUEUED], **tree.whole}.items()
    ]
    yield gauge(
        "gpuslice_queue_guaranteed_gpus",
        "The queue's guarantee.",
        ((labels, in_gpus(each.guarantee)) for labels, each in quotas),
    )
    yield gauge(
        "gpuslice_queue_limit_gpus",
        "Its limit, if it has one.",
        ((labels, in_gpus(each.limits[""])) for labels, each in quotas if "" in each.limits),
    )
    yield gauge(
        "gpuslice_queue_used_gpus",
        "What its workloads are charged.",
        ((labels, in_gpus(sum(usage.used[each].values()))) for labels, each in quotas),
    )
    yield gauge(
        "gpuslice_queue_borrowed_gpus",
        "The part of that which its guarantee does not cover.",
        ((labels, in_gpus(each.borrowed(usage.used[each]))) for labels, each in quotas),
    )
    yield gauge(
        "gpuslice_queue_past_borrowed_gpus",
        "The decayed average of what it has borrowed.",
        ((labels, in_gpus(each.past)) for labels, each in quotas),
    )
    budgets = [(labels, each.name, each.budget) for labels, each in quotas if each.budget]
    yield gauge(
        "gpuslice_queue_budget_gpu_seconds",
        "Its budget for a week or a month, if it has one.",
        ((labels, budget.gpu_hours * 3600) for labels, _, budget in budgets),
    )
    yield gauge(
        "gpuslice_queue_budget_spent_gpu_seconds",
        "What it has held in that period.",
        ((labels, round(usage.past.of(name).spent(each.period) * 3600)) for labels, name, each in budgets),
    )
    yield gauge(
        "gpuslice_queue_valid",
        "0 if the queue is not in force as written.",
        ((labels, each.name not in tree.problems) for labels, each in quotas),
    )


def _of_waiting(leader: Leader) -> Iterator[Metric]:
    """Counts the pods that wait for us. One that has another's scheduling gate, or its GPUs, does not."""
    now = leader.clock.now()
    waiting: Counter[tuple[str, str]] = Counter()
    longest = dict.fromkeys(leader.cache.usage.tree.own, 0.0)
    for key, state in leader.pods.states.items():
        reason, member = leader.statuses.reason_of(key), state.member
        if reason or member:
            queue = member.queue if member else leader.cache.queue_charged(state.pod, ())
            queue = queue if queue in longest else UNQUEUED
            waiting[queue, reason or _UNDECIDED] += 1
            longest[queue] = max(longest[queue], now - state.created)
    yield gauge(
        "gpuslice_queue_waiting_pods",
        "Pods that wait, by the reason in their events.",
        (({"queue": queue_label(queue), "reason": str(why)}, n) for (queue, why), n in waiting.items()),
    )
    yield gauge(
        "gpuslice_queue_longest_wait_seconds",
        "The age of its oldest waiting pod.",
        (({"queue": queue_label(queue)}, round(seconds)) for queue, seconds in longest.items()),
    )


def _of_waits(binder: Binder, queues: Collection[str]) -> Iterator[Metric]:
    """Gives each of `queues` its series from the first, and drops those of queues that have gone."""
    binder.forget_deleted_queues()
    for queue in queues:
        binder.waits.labels(queue_label(queue))
    binder.waited_in = set(queues)
    yield from binder.waits.collect()


def _of_changes(leader: Leader) -> Iterator[Metric]:
    """Yields each series from the first: Prometheus sees no increase in one that begins at 1."""
    yield counter(
        "gpuslice_evictions_total",
        "Pods that the controller evicted, by their queue and the reason in their events.",
        (({"queue": queue_label(queue), "reason": why}, n) for queue, why, n in leader.evictions.series()),
    )
    yield counter(
        "gpuslice_resizes_total",
        "The controller's answers to requests to resize a claim.",
        (({"result": result}, leader.resizer.answers[result]) for result in _RESIZE_ANSWERS),
    )


def _of_suspension(leader: Leader) -> Iterator[Metric]:
    """Gives a queue its series if it has a policy, or a claim that is suspended."""
    cache, claims = leader.cache, leader.suspender.claims
    suspended: Counter[tuple[str, Cause]] = Counter()
    longest: Counter[str] = Counter()
    waiting = dict.fromkeys(filter(cache.usage.tree.watches, cache.usage.tree.own), 0)
    for claim in filter(None, map(cache.workloads.claim, cache.slices.suspended)):
        workload, state = cache.workloads.of_claim(claim), cache.slices.state(claim.key)
        if workload and (suspension := state.suspension):
            queue = workload.charged.queue
            suspended[queue, suspension.cause] += len(slices_of(claim))
            waiting[queue] = waiting.get(queue, 0) + (claim.key in cache.slices.waiting)
            if state.keeps_right and state.waiting_since is not None:
                longest[queue] = max(longest[queue], round(leader.clock.now() - state.waiting_since))
    yield gauge(
        "gpuslice_queue_suspended_slices",
        "Its slices that are suspended, by the cause.",
        (({"queue": queue_label(q), "cause": str(why)}, suspended[q, why]) for q in waiting for why in Cause),
    )
    yield gauge(
        "gpuslice_queue_waiting_wakes",
        "Its suspended claims that wait for room or quota to resume in.",
        (({"queue": queue_label(queue)}, count) for queue, count in waiting.items()),
    )
    yield gauge(
        "gpuslice_queue_longest_wake_wait_seconds",
        "How long the oldest of those that keep a right to their room has waited.",
        (({"queue": queue_label(queue)}, longest[queue]) for queue in waiting),
    )
    yield counter(
        "gpuslice_idle_actions_total",
        "The warnings, suspensions and evictions of idle claims that the controller has begun.",
        (({"action": action}, claims.idle_actions[action]) for action in _IDLE_ACTIONS),
    )
    yield from claims.waits.collect()
