"""Runs the controller's own cycle on a simulated clock, and plays the rest of the cluster."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from benchmarks.churn_trace import Arrival
from gpuslice.api.core import Pod, PodClaim, PodStatus
from gpuslice.api.meta import Metadata, OwnerReference
from gpuslice.api.names import MOVABLE
from gpuslice.api.resource import ClaimStatus, ResourceClaim
from gpuslice.api.times import format_instant
from gpuslice.commands.simulate.pack_objects import (
    claim_objects,
    empty_cluster,
    node_object,
    pod_object,
    slice_object,
)
from gpuslice.commands.simulate.pack_trace import TraceNode
from gpuslice.controller.informers import Inbox
from gpuslice.controller.scheduler import Scheduler
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.decision import Preempt
from gpuslice.scheduling.outcomes import Placed
from gpuslice.scheduling.placement.place import observe
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import Reason
from gpuslice.scheduling.workload import Member, Workload

_EPOCH = 1e9
_TICK = 1.0  # A timer of the controller's ends no sooner than this.


@dataclass(eq=False)
class Life:
    """Follows a pod of the trace through its moves. Times are seconds since the run began."""

    arrival: Arrival
    number: int
    started: float | None = None
    ends: float = math.inf
    moves: list[float] = field(default_factory=list)
    evictions: list[float] = field(default_factory=list)
    """The evictions that were not moves."""
    down: float = 0
    """The time from its evictions to its successors' starts."""


@dataclass(eq=False)
class _Incarnation:
    life: Life
    pod: Pod
    claims: Sequence[ResourceClaim]
    created: float
    evicted: bool = False


class Rig:
    """Stands in for the scheduler's event handlers, guard, binder and evictor.

    A pod runs as soon as it is placed. One that is evicted is replaced at once, and holds its room for the
    whole of its grace period. A moved pod's successor runs for the time that was left.
    """

    def __init__(self, nodes: Sequence[TraceNode], config: SchedulerConfig) -> None:
        cluster = empty_cluster()
        for node in nodes:
            cluster.nodes.set_node(node_object(node))
            cluster.set_slice(slice_object(node))
        self.time = 0.0
        self.allocated: list[tuple[float, int]] = []
        """Each change in the thousandths of GPUs that pods have, not counting pods that are terminating."""
        self._cache, self._queue = Cache(config, cluster), Queue(config.ordering, Predictor())
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial, self._pods, self._inbox = itertools.count(), dict[str, _Incarnation](), Inbox()
        this: Any = self
        idle: Any = SimpleNamespace(
            waiting=(),
            report_next=lambda: False,
            resume_borrowers=lambda: None,
            suspend_victims=lambda _: None,
        )
        self._scheduler = Scheduler(
            self._cache, self._queue, self._inbox, this, this, this, this, idle, idle, idle, this
        )

    def run(self, arrivals: Sequence[Arrival]) -> list[Life]:
        """Plays the stream up to its last arrival."""
        lives = [Life(each, number) for number, each in enumerate(arrivals)]
        for life in lives:
            self._at(life.arrival.time, partial(self._create, life))
        while True:
            timer = max(self._inbox.work.next_time() - _EPOCH, self.time + _TICK)
            self.time = min(self._events[0][0], timer) if self._events else timer
            if self.time > arrivals[-1].time:
                return lives
            while self._events and self._events[0][0] <= self.time:
                heapq.heappop(self._events)[2]()
            while self._inbox.work.pop(self.now()):
                self._queue.due = True
            self._catch_up()
            while self._queue.due:
                for _ in self._scheduler.cycle().__await__():
                    raise AssertionError("nothing here has to wait")

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._serial), action))

    def _create(self, life: Life) -> None:
        kind, uid = life.arrival.kind, str(next(self._serial))
        # Run times are predicted from the namespace and the owner's name, which tell only its class and size.
        namespace = "services" if kind.movable else "batch"
        name = f"gpu{kind.pod.demand}cpu{kind.pod.cpu_milli}-{life.number}"
        owner = OwnerReference(kind="Job", name=name, uid=name, controller=True)
        metadata = Metadata(name=uid, namespace=namespace, uid=uid, owner_references=(owner,))
        claims = tuple(
            replace(
                each, metadata=Metadata(name=each.metadata.uid, namespace=namespace, uid=each.metadata.uid)
            )
            for each in claim_objects(kind.pod, uid)
        )
        made = [(f"gpu{index}", each.metadata.name) for index, each in enumerate(claims)]
        entries = tuple(PodClaim(name=entry, resource_claim_template_name="gpu") for entry, _ in made)
        statuses = tuple(PodClaim(name=entry, resource_claim_name=claim) for entry, claim in made)
        pod = Pod(
            metadata=replace(metadata, labels={MOVABLE: "true"} if kind.movable else {}),
            spec=replace(pod_object(kind.pod, uid).spec, resource_claims=entries),
            status=PodStatus(resource_claim_statuses=statuses),
        )
        self._pods[uid] = _Incarnation(life, pod, claims, self.time)
        observe(self._cache.cluster, pod, claims)
        self._queue.add(self._cache.describe(f"pod {uid}", [Member(pod, claims, created=self.now())]))

    def _end(self, uid: str) -> None:
        if gone := self._pods.pop(uid, None):
            self._cache.remove_pod(gone.pod, completed=not gone.evicted)
            for claim in gone.claims:
                self._cache.remove_claim(claim)
            if not gone.evicted:
                self.allocated.append((self.time, -gone.life.arrival.kind.pod.demand))

    def _catch_up(self) -> None:
        self._cache.refresh(self.now())
        self.publish()

    # What the scheduler calls.

    def now(self) -> float:
        return _EPOCH + self.time

    async def sync(self) -> None:
        self._catch_up()

    def publish(self) -> None:
        changes = self._cache.take_changes()
        self._queue.follow(changes, self.now())
        for _, error in changes.errors:
            raise error

    def throttled_until(self, pods: Sequence[Pod]) -> None:
        return None

    def deciding(self, *_: object) -> AbstractContextManager[None]:
        return nullcontext()

    def bind(self, workload: Workload, placements: Sequence[Placed]) -> None:
        (placed,), uid = placements, workload.pods[0].metadata.uid
        this, life = self._pods[uid], self._pods[uid].life
        this.claims = [
            replace(each, status=ClaimStatus(allocation=placed.allocations[each.metadata.uid]))
            for each in this.claims
        ]
        for claim in this.claims:
            self._cache.confirm_claim(claim, claim)
        spec, status = (
            replace(this.pod.spec, node_name=placed.node),
            replace(this.pod.status, phase="Running"),
        )
        this.pod = replace(this.pod, spec=spec, status=status)
        self._cache.set_pod(this.pod, existed=True)
        if life.started is None:
            life.started, life.ends = self.time, self.time + life.arrival.kind.seconds
        else:
            life.down += self.time - this.created
            life.ends += self.time - this.created
        self.allocated.append((self.time, life.arrival.kind.pod.demand))
        self._at(life.ends, partial(self._end, uid))

    def preempt(self, workload: Workload, decision: Preempt) -> None:
        for victim in decision.victims:
            this = self._pods[victim.pods[0].metadata.uid]
            if this.evicted:
                continue
            gone = self.time + this.pod.spec.termination_grace_period_seconds
            metadata = replace(this.pod.metadata, deletion_timestamp=format_instant(_EPOCH + gone))
            this.pod, this.evicted = replace(this.pod, metadata=metadata), True
            self._cache.set_pod(this.pod, existed=True)
            self.allocated.append((self.time, -this.life.arrival.kind.pod.demand))
            if decision.reasons[victim.key].reason is Reason.MOVED:
                this.life.moves.append(self.time)
            else:
                this.life.evictions.append(self.time)
                this.life.started = None  # It runs again from the beginning, and has waited until then.
            self._at(gone, partial(self._end, metadata.uid))
            self._at(self.time, partial(self._create, this.life))
