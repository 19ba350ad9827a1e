"""The controller's real cycle, cache and queue, with a clock that a test moves and no API server."""

import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.pod_options import read_pod_options
from gpuslice.api.policy import PodDisruptionBudget
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.queue import GPUQueue
from gpuslice.api.times import format_instant
from gpuslice.controller.informers import Inbox
from gpuslice.controller.scheduler import Scheduler
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.quota.past import Past
from gpuslice.scheduling.reasons import ClusterEvent
from gpuslice.scheduling.saved_state import PendingState, restore_pending, save_pending
from gpuslice.scheduling.schedule import explain
from gpuslice.scheduling.workload import Member
from tests.scheduling.builders import allocated, ask, claim, cluster_of, gpus, node, resource_slice, where


def queue(name, **spec):
    """For the namespace of the same name, unless others are given."""
    return convert({"metadata": {"name": name}, "spec": {"namespaces": [name], **spec}}, GPUQueue)


def machine(name, count, model="A100", cpu="64"):
    return node(name, cpu=cpu), resource_slice(gpus(count, productName=f"NVIDIA {model}"), name)


def options_of(pod):
    """A test may name a gang and leave out its size, which only the controller's `GangTracker` reads."""
    if "gpuslice.dev/gang" in (labels := pod.metadata.labels):
        pod = replace(pod, metadata=replace(pod.metadata, labels={"gpuslice.dev/gang-size": "1"} | labels))
    return read_pod_options(pod)


@dataclass
class Job:
    name: str
    namespace: str
    members: list
    options: dict
    key: str = ""
    placed: list = field(default_factory=list)
    """Each member's pod, node and claims, while it holds them."""
    since: float | None = None

    @property
    def results(self):
        return [
            r for _, _, claims in self.placed for c in claims for r in c.status.allocation.devices.results
        ]

    @property
    def gpus(self):
        """Worked out afresh, from the allocations alone."""
        parts = (
            (parse_quantity(each["memory"]) / parse_quantity("80Gi"), parse_quantity(each["compute"]) / 100)
            for each in (result.consumed_capacity for result in self.results)
        )
        return sum(map(max, parts), Fraction(0))


class World:
    """A job's name begins with its namespace: `red-1` is in `red`."""

    def __init__(self, machines, *queues, **config):
        self.now, self._serial = 1_000_000.0, itertools.count()
        self.cluster = cluster_of(*(each for pair in machines for each in pair))
        self.predictor = Predictor()
        self._config = SchedulerConfig(**{"min_run_time": 0, "ordering": "backfill", **config})
        self.jobs, self.started, self.evicted, self.forced = {}, [], [], []
        self.guarded = set()
        """Jobs that a disruption budget protects."""
        self.refusals, self.told = set(), {}
        """The jobs whose eviction was refused, and the reason that each victim was given."""
        self.throttled = set()
        """Namespaces."""
        self.between_decisions = []
        """What is to happen in the middle of a cycle: one function is called after each decision."""
        self._by_key, self._evictions, self._next_cycle = {}, [], float("inf")
        self._take_over(queues)

    def _take_over(self, queues):
        self.cache = Cache(self._config, self.cluster)
        self.queue = Queue(self._config.ordering, self.predictor)
        clock, resizer = SimpleNamespace(now=lambda: self.now), SimpleNamespace(waiting=())
        reporter = SimpleNamespace(report_next=lambda: False)
        self._scheduler = Scheduler(
            self.cache, self.queue, Inbox(), self, self, self, self, resizer, self, reporter, clock
        )
        self.set_queues(*queues)

    def set_queues(self, *queues):
        self._queues = queues
        self.cache.set_queues(queues)
        self._catch_up()

    def submit(
        self, name, gpus=1, *, pods=1, cpu=0, model=None, labels=None, run=True, resumes=False, **spec
    ):
        """Each of its pods asks for `gpus`: a count, or a fraction of one."""
        namespace, labels = name.split("-")[0], labels or {}
        if pods > 1:
            labels = {"gang": name, "gang-size": str(pods)} | labels
        options = {"gpus": gpus, "pods": pods, "cpu": cpu, "model": model, "labels": labels, **spec}
        ready = self.members_for(name, **options)
        job = self.jobs[name] = Job(name, namespace, ready, options, f"{name} #{next(self._serial)}")
        self._by_key[job.key] = job
        self.queue.add(self.cache.describe(job.key, ready, resumes=resumes))
        self.now += 0.001
        if run:
            self.run()

    def members_for(self, name, gpus=1, *, pods=1, cpu=0, model=None, labels, **spec):
        namespace, labels = name.split("-")[0], {f"gpuslice.dev/{key}": each for key, each in labels.items()}
        selectors = [where(f'productName == "NVIDIA {model}"')] if model else []
        amount = {"count": gpus} if gpus >= 1 else {"memory": "1Gi", "compute": round(100 * gpus)}
        ready = []
        for _ in range(pods):
            own = f"{name}-{next(self._serial)}"
            made = claim(ask(*selectors, **amount), name=own)
            claims = (replace(made, metadata=replace(made.metadata, namespace=namespace)),) if gpus else ()
            body = {
                "containers": [{"name": "main", "resources": {"requests": {"cpu": str(cpu)}}}],
                "resourceClaims": [{"name": "gpu", "resourceClaimName": own}] if gpus else [],
                **spec,
            }
            metadata = {"name": own, "namespace": namespace, "uid": own, "labels": labels}
            pod = convert({"metadata": metadata, "spec": body}, Pod)
            own_queue = self.cache.usage.queue_of(namespace, labels.get("gpuslice.dev/queue", ""))
            ready.append(Member(pod, claims, (), self.now, (), options_of(pod), own_queue))
        return ready

    def fill(self, namespace, count, gpus=1, **options):
        for number in range(count):
            self.submit(f"{namespace}-{number}", gpus, **options)

    def run(self):
        for _ in range(100):
            self._catch_up()
            if not self.queue.due and self._next_cycle > self.now:
                return
            self._scheduler.caught_up.clear()
            while not self._scheduler.caught_up.is_set():  # A cycle may be begun again.
                assert not list(self._scheduler.cycle().__await__()), "nothing here has to wait"
            self._next_cycle = self.queue.next_cycle(self.now)
            while self._evictions:
                self._carry_out(*self._evictions.pop())
            self.now += 1e-6
        raise AssertionError("the scheduler never comes to rest")

    def wait(self, seconds):
        self.now += seconds
        self.run()

    def live(self, seconds, step=3600):
        """Time passes, and the accounting tells the scheduler what each queue has held."""
        for _ in range(max(1, round(seconds / step))):
            usage, since = self.cache.usage, self.now
            self.now += min(step, seconds)
            held = {name: usage.used[quota] for name, quota in usage.tree.own.items()}
            waiting = {each.queue for each in self.queue.pending()}
            past = Past(usage.past.through or since, usage.past.queues)
            self.cache.set_past(past.advanced(self.now, usage.tree, held, waiting, self._config.half_life))
            self.run()

    def end(self, *names, run=True):
        """Running or waiting."""
        for name in names:
            job = self.jobs.pop(name)
            self.queue.remove(job.key)
            self.cache.release(job.key)
            for pod, _, claims in job.placed:
                self.cache.remove_pod(pod, completed=True)
                for each in claims:
                    self.cache.remove_claim(each)
            self.cache.notify(ClusterEvent.DEVICE_FREED | ClusterEvent.POD_REMOVED)
        if run:
            self.run()

    def victims_go(self, *, and_come_back=False):
        """Returns their names."""
        names = [name for name, job in self.jobs.items() if job.placed and job.key in self._terminating()]
        options = {name: self.jobs[name].options for name in names}
        self.end(*names, run=False)
        for name in names if and_come_back else ():
            self.submit(name, **options[name], run=False)
        self.run()
        return names

    def add_machines(self, *machines):
        for each, devices in machines:
            self.cluster.nodes.set_node(each)
            self.cluster.set_slice(devices)
        self.cache.notify(ClusterEvent.INVENTORY_CHANGED)
        self.run()

    def delete(self, name, grace=30):
        """Its pods begin their grace period."""
        for pod, host, _ in self.jobs[name].placed:
            metadata = replace(pod.metadata, deletion_timestamp=format_instant(self.now + grace))
            self.cache.workloads.set_pod(replace(pod, metadata=metadata), host)

    def refuse(self, name):
        """Its scheduler will not bind it. Others have their turn at its GPUs before it is queued again."""
        job = self.jobs[name]
        self.queue.remove(job.key)
        for pod, _, claims in job.placed:
            self.cache.forget_pod(pod)
            for each in claims:
                self.cache.remove_claim(each)
        job.placed, job.key = [], f"{name} #{next(self._serial)}"
        self._by_key[job.key] = job
        self.run()
        self.queue.add(self.cache.describe(job.key, job.members))
        self.run()

    def bind_plain_pod(self, name, host, cpu):
        """kube-scheduler binds a pod that has no claim."""
        spec = {"nodeName": host, "containers": [{"resources": {"requests": {"cpu": str(cpu)}}}]}
        self.cache.set_pod(convert({"metadata": {"name": name, "uid": name}, "spec": spec}, Pod))
        self.run()

    def set_budget(self, namespace, allows):
        """A PodDisruptionBudget over the whole namespace, which the controller watches."""
        body = {"spec": {"selector": {}}, "status": {"disruptionsAllowed": allows}}
        metadata = {"name": "all", "namespace": namespace}
        self.cache.set_budget(convert({"metadata": metadata, **body}, PodDisruptionBudget))
        self.run()

    def edit(self, name, *, members=None, **metadata):
        """Replaces these fields in the metadata of its pods, or of those at the indices `members`."""
        placed = self.jobs[name].placed
        for index in range(len(placed)) if members is None else members:
            pod, host, claims = placed[index]
            placed[index] = replace(pod, metadata=replace(pod.metadata, **metadata)), host, claims
            self.cache.workloads.set_pod(*placed[index][:2], resized=True)
        self.run()

    def lose(self, name, count):
        """So many of a gang's members end."""
        job = self.jobs[name]
        self.jobs["lost"] = Job("lost", job.namespace, [], {}, placed=job.placed[:count])
        del job.placed[:count]
        self.end("lost")

    def fail_over(self, namespaces=None):
        """A new leader, who has the cluster's objects and the last one's notes."""
        cache, queue, latest = self.cache, self.queue, self.cache.workloads._pods
        saved = msgspec.json.encode(save_pending(cache, queue))
        self._take_over(self._queues)
        self.cache.set_past(cache.usage.past)
        for name, labels in (namespaces or {}).items():
            self.cache.usage.set_namespace(name, labels)
        for pod, host, claims in (each for job in self.jobs.values() for each in job.placed):
            self.cache.workloads.set_pod(latest[pod.metadata.uid][0], host)
            for each in claims:
                self.cache.set_claim(each)
        self._catch_up()
        for workload in queue.pending():
            self.queue.add(self.cache.describe_again(workload))
        restore_pending(self.cache, self.queue, msgspec.json.decode(saved, type=list[PendingState]))
        self.run()

    def charged(self):
        """By queue, as the cache has it."""
        usage = self.cache.usage
        used = {name: sum(usage.used[quota].values()) for name, quota in usage.tree.whole.items()}
        return {name: Fraction(amount, UNIT) for name, amount in used.items() if amount}

    def running(self):
        return {name for name, job in self.jobs.items() if job.placed}

    def use(self):
        total = Counter()
        for job in self.jobs.values():
            total[job.namespace] += job.gpus
        return {namespace: gpus for namespace, gpus in total.items() if gpus}

    def why(self, name):
        return explain(self.cache, self.queue, self.queue.get(self.jobs[name].key), self.now, {})

    def estimates(self):
        return self.queue.positions(self.now, self.cache.costs.total_gpus())

    def _catch_up(self):
        self.cache.refresh(self.now)
        self.publish()

    def _terminating(self):
        self._catch_up()
        return self.cache.workloads.terminating

    def _job_of(self, running):
        """A new leader gives running jobs new keys."""
        uid = running.pods[0].metadata.uid
        return next(
            job for job in self.jobs.values() if any(each[0].metadata.uid == uid for each in job.placed)
        )

    def _carry_out(self, workload, decision):
        victims = decision.victims
        names = {each.key: self._job_of(each).name for each in victims}
        over_budget = self.cache.budgets.refusing(pod for each in victims for pod in each.pods)
        guarded = [key for key, name in names.items() if over_budget or name in self.guarded]
        if guarded and not decision.despite_budgets:
            self.refusals.update(map(names.get, guarded))
            self.cache.eviction_failed(workload.key, victims, dict.fromkeys(guarded, "a budget"), self.now)
        else:
            (self.forced if guarded else self.evicted).extend(names.values())
            self.told |= {name: decision.reasons[key].reason for key, name in names.items()}

    # The scheduler's event handlers, guard, binder, evictor and suspender.

    async def sync(self):
        if self._has_decided and self.between_decisions:
            self.between_decisions.pop(0)()
        self._has_decided = False
        self._catch_up()

    _has_decided = False

    def publish(self):
        changes = self.cache.take_changes()
        self.queue.follow(changes, self.now)
        assert not changes.errors

    def throttled_until(self, pods):
        return self.now + 1 if pods[0].metadata.namespace in self.throttled else None

    def deciding(self, pods, step, searches):
        self._has_decided = True
        return nullcontext()

    def bind(self, workload, placements):
        job = self._by_key[workload.key]
        for member, placed in zip(workload.members, placements, strict=True):
            claims = [allocated(each, placed) for each in member.claims]
            job.placed.append((member.pod, placed.node, claims))
            for each in claims:
                self.cache.confirm_claim(each, each)
        job.since = self.now
        self.started.append(job.name)

    def preempt(self, workload, decision):
        if decision.victims:
            self._evictions.append((workload, decision))

    def suspend_victims(self, decision):
        pass

    def resume_borrowers(self):
        pass
