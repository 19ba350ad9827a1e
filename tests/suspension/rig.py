"""A whole leader on a clock that the test moves, with an API server, kubelets and nodes that are played."""

import asyncio
import itertools
import logging
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import msgspec

from gpuslice.api.decode import convert
from gpuslice.api.grant import SUSPENSION_GRANTED
from gpuslice.api.names import GATE, RESIZE, SUSPEND
from gpuslice.api.times import format_instant
from gpuslice.controller.leader import Leader
from gpuslice.kube import kinds
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.plugin.devices import inventory
from gpuslice.sandbox.hollow import as_discovered
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.resize import slices_of
from tests.controller import manifests
from tests.suspension.node import Node, Program

START = 1_800_000_000.0


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        new[key] = merged(new.get(key), value)
    return {key: value for key, value in new.items() if value is not None}


class Api:
    """Stores objects, shows each change to the leader's watches, and answers its client's calls."""

    def __init__(self, rig):
        self.objects, self.writes, self.guarded = {}, 0, set()
        self.fails = lambda: None
        """Says whether the leader's next write to a claim is lost "before" or "after" it is made."""
        self._rig, self._versions = rig, itertools.count(1)

    def put(self, kind, plain):
        version = next(self._versions)
        plain = merged(msgspec.json.decode(msgspec.json.encode(plain)), {})
        plain["metadata"]["resourceVersion"] = str(version)
        made = convert(plain, kind.struct)
        self.objects[kind, made.key] = plain, made
        self.show(kind, made.key, made, version)
        return made

    def change(self, kind, key, patch):
        return self.put(kind, merged(self.objects[kind, key][0], patch))

    def remove(self, kind, key):
        del self.objects[kind, key]
        self.show(kind, key, None, next(self._versions))

    def show(self, kind, key, made, version):
        informer = next(each for each in self._rig.leader.informers._all if each._kind is kind)
        informer.update(key, made, version)

    def read(self, kind, key):
        return self.objects.get((kind, key), (None, None))[1]

    async def get(self, kind, name, namespace=""):
        if found := self.read(kind, f"{namespace}/{name}"):
            return found
        raise NotFound(name)

    async def list(self, kind, namespace=""):
        return SimpleNamespace(items=[])

    async def patch(self, kind, name, patch, namespace="", **_):
        old, patch = await self.get(kind, name, namespace), msgspec.json.decode(msgspec.json.encode(patch))
        version, failure = old.metadata.resource_version, kind is kinds.CLAIMS and self.fails()
        if patch.get("metadata", {}).get("resourceVersion", version) != version:
            raise Conflict(name)
        if failure == "before":
            raise Unavailable(name)
        if "schedulingGates" in patch.get("spec", {}):
            patch["spec"]["schedulingGates"] = None
        self.writes += kind is kinds.CLAIMS
        made = self.change(kind, old.key, patch)
        if failure:
            raise Unavailable(name)
        return made

    async def evict(self, name, namespace, *, uid, dry_run=False, grace_seconds=None):
        if name in self.guarded:
            raise ApiError(f"{name}: it would violate the pod's disruption budget")
        if not dry_run:
            await self.delete(kinds.PODS, name, namespace, uid=uid, grace_seconds=grace_seconds)

    async def delete(self, kind, name, namespace, *, uid, grace_seconds=None):
        pod = await self.get(kind, name, namespace)
        end = self._rig.now + (grace_seconds or pod.spec.termination_grace_period_seconds)
        self._rig.programs[name].ends_at = end
        self._rig.evicted.append(name)
        self.change(kind, pod.key, {"metadata": {"deletionTimestamp": format_instant(end)}})


@dataclass
class Event:
    at: float
    pod: str
    reason: str
    message: str = field(repr=False)
    is_warning: bool = False


class Rig(logging.Handler):
    """A pod and its claim have one name, which begins with their namespace and queue: `lab-1` is in `lab`.

    Each GPU has room for four slices of the default size.
    """

    def __init__(self, gpus=1, *, memory="1Ti", **config):
        super().__init__(logging.ERROR)
        self.now, self.programs, self.events, self.evicted = START, {}, [], []
        self._config, self._tasks, self._errors = SchedulerConfig(**{"min_run_time": 0, **config}), [], []
        self._loop, self.api, self.node = asyncio.new_event_loop(), Api(self), Node(self)
        logging.getLogger("gpuslice").addHandler(self)
        self._lead()
        ours = manifests.device_class("gpuslice.dev", 'device.driver == "gpuslice.dev"')
        self.api.put(kinds.CLASSES, ours)
        status = {"allocatable": {"cpu": "999", "memory": memory, "pods": "999"}}
        self.api.put(kinds.NODES, {"metadata": {"name": "a"}, "status": status})
        devices = inventory.resource_slice("a", as_discovered(f"{gpus}xA100", "a"))
        self.api.put(kinds.SLICES, msgspec.to_builtins(devices))

    def emit(self, record):
        self._errors.append(self.format(record))

    def stop(self):
        logging.getLogger("gpuslice").removeHandler(self)
        self._end_tasks()
        self._loop.close()

    def _end_tasks(self):
        for task in self._tasks:
            task.cancel()
        self._loop.run_until_complete(asyncio.sleep(0))
        self._tasks.clear()

    def _lead(self):
        clock = SimpleNamespace(now=lambda: self.now, cpu=lambda: 0)
        self.leader = leader = Leader(self.api, "term/1", "system", self._config, Predictor(), clock)
        leader._tasks.create_task = lambda work: self._tasks.append(self._loop.create_task(work))
        leader.events._record = lambda severity, kind, on, *what: self.events.append(
            Event(self.now, on.metadata.name, *what, severity == "Warning")
        )
        self.cache = leader.cache

    def fail_over(self):
        """A new leader, who has only the cluster's objects. The last one's unfinished writes are lost."""
        self._end_tasks()
        self._lead()
        for (kind, key), (_, made) in self.api.objects.items():
            self.api.show(kind, key, made, int(made.metadata.resource_version))

    # What an admin, a user or a program does.

    def queue(self, name, **spec):
        self.api.put(kinds.NAMESPACES, {"metadata": {"name": name}})
        self.api.put(kinds.QUEUES, {"metadata": {"name": name}, "spec": {"namespaces": [name], **spec}})
        self.settle()

    def start(self, *names, quarters=1, count=None, busy=False, obstacle="", grace=30, **options):
        for name in names:
            where = {
                "namespace": name.split("-")[0],
                "uid": name,
                "creationTimestamp": format_instant(self.now),
            }
            request = manifests.request(count=count, memory=f"{19 * quarters}Gi", compute=25 * quarters)
            spec = {"schedulingGates": [{"name": GATE}], "terminationGracePeriodSeconds": grace}
            pod = manifests.labelled(manifests.pod(name, claims=[name], **spec), **options)
            self.programs[name] = Program(name, quarters, busy=busy, obstacle=obstacle)
            claim = merged(manifests.claim(name, request), {"metadata": where | {"uid": f"claim-{name}"}})
            self.api.put(kinds.CLAIMS, claim)
            self.api.put(kinds.PODS, merged(pod, {"metadata": where, "status": {"phase": "Pending"}}))
            self.wait(1)

    def delete(self, name, grace=30):
        """Deletes a pod as its owner would. It ends after the grace period."""
        self.programs[name].ends_at = end = self.now + grace
        change = {"metadata": {"deletionTimestamp": format_instant(end)}}
        self.api.change(kinds.PODS, self.programs[name].key, change)
        self.settle()

    def end(self, *names):
        for name in names:
            self.api.remove(kinds.PODS, self.programs[name].key)
            self.api.remove(kinds.CLAIMS, self.programs.pop(name).key)

    def call(self, *names, busy=False):
        """Each makes a CUDA call and, if `busy`, goes on making them."""
        for name in names:
            self.programs[name].call(self.now, busy)
            self.now += 0.001
        self.settle()

    def rest(self, *names):
        for name in names:
            self.programs[name].rest(self.now)

    def ask(self, name, text, on=kinds.CLAIMS, annotation=SUSPEND):
        self.api.change(on, self.programs[name].key, {"metadata": {"annotations": {annotation: text}}})
        self.settle()

    def resize(self, name, text):
        self.ask(name, text, annotation=RESIZE)

    # Time.

    def settle(self, steps=math.inf):
        """Lets the leader and the node answer each other, with no time passing."""
        for step in range(200):
            if step >= steps:
                return
            self._loop.run_until_complete(self.leader.scheduler.run_until_idle())
            was_writing = bool(self._tasks)
            if step + 0.5 < steps:
                while self._tasks:
                    self._loop.run_until_complete(self._tasks.pop(0))
            assert not self._errors, self._errors[0]
            if not (self.node.step() or was_writing or self.leader.inbox.events):
                return
        raise AssertionError("the leader and the node never come to rest")

    def wait(self, seconds):
        end = self.now + seconds
        self.settle()
        while self.now < end:
            due = min(self.leader.inbox.work.next_time(), self.node.next_time())
            self.now = min(end, max(due, self.now + 0.01))
            self.settle()

    # What can be seen.

    def claim(self, name):
        return self.api.read(kinds.CLAIMS, self.programs[name].key)

    def status(self, name):
        return slices_of(self.claim(name))[0].status

    def said(self, name):
        condition = self.status(name).condition(SUSPENSION_GRANTED)
        return condition and f"{condition.reason}: {condition.message}"

    def running(self):
        return {name for name, each in self.programs.items() if each.started and not each.suspended}

    def suspended(self):
        """Returns the cause of each suspension that the node has carried out."""
        return {name: each.suspended for name, each in self.programs.items() if each.suspended}

    def told(self, name, *reasons):
        return [each for each in self.events if each.pod == name and (not reasons or each.reason in reasons)]

    def reasons(self, name):
        return [each.reason for each in self.told(name)]
