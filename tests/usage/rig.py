"""A real leader's accounting, with a clock that the test moves, and the API server and plugins in memory.

tests/controller/test_usage.py makes the same requests of a real API server.
"""

import asyncio
import itertools
import json
import re
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from gpuslice.accounting.ledger import NodeReading
from gpuslice.api.core import Namespace
from gpuslice.api.decode import convert
from gpuslice.api.grant import APPLIED, Grant, GrantStatus, SliceSize, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.queue import GPUQueue
from gpuslice.api.receipt import Receipt, receipt_in, with_receipt
from gpuslice.api.suspension import Activity, Cause, Suspension
from gpuslice.api.times import format_instant
from gpuslice.api.usage import slice_id_of
from gpuslice.commands.usage import history, report
from gpuslice.controller.leader import Leader
from gpuslice.controller.usage import archive
from gpuslice.controller.usage.accountant import UsageConfig
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.controller.usage.poller import Readings
from gpuslice.controller.usage.witness import Witness
from gpuslice.kube.client import Listing
from gpuslice.kube.errors import ApiError, NotFound, Unavailable
from gpuslice.plugin.usage_totals import Totals
from gpuslice.scheduling.prediction.predictor import Predictor
from tests.controller.offline import Offline

GIB = 1 << 30
HOUR, DAY = 3600, 86_400
ETCD_LIMIT = 3 << 19


class Api:
    """`fault(method, path)` may return "refused", or "lost" for a write that is made and gets no reply."""

    def __init__(self):
        self.objects, self.writes, self.fault = {}, [], lambda method, path: None

    async def request(self, method, path, body=None, **_):
        if (fault := self.fault(method, path)) == "refused":
            raise Unavailable("refused")
        body = json.loads(msgspec.json.encode(body))
        if method == "POST":
            path = f"{path}/{body['metadata']['name']}"
            assert path not in self.objects and None not in body["metadata"]["labels"].values()
            body["metadata"]["namespace"] = path.partition("/namespaces/")[2].partition("/")[0]
        elif path not in self.objects:
            raise NotFound(path, 404)
        if method == "DELETE":
            del self.objects[path]
        else:
            self.objects[path] = _merged(self.objects.get(path, {}), body)
            assert len(json.dumps(self.objects[path])) < ETCD_LIMIT
        self.writes.append(path)
        if fault == "lost":
            raise Unavailable("no reply")

    async def get(self, kind, name, namespace=""):
        if (path := kind.path(namespace, name)) not in self.objects:
            raise NotFound(path, 404)
        return convert(self.objects[path], kind.struct)

    async def list(self, kind, namespace="", *, labels="", fields=""):
        found = (
            each
            for path, each in self.objects.items()
            if f"/{kind.plural}/" in path
            and namespace in ("", each["metadata"]["namespace"])
            and all(_matches(term, each["metadata"]["labels"]) for term in labels.split(",") if term)
        )
        return Listing([convert(each, kind.struct) for each in found], "1")

    async def delete(self, kind, name, namespace=""):
        await self.request("DELETE", kind.path(namespace, name))

    def names(self, plural="clustergpuusagerecords"):
        return sorted(path.rpartition("/")[2] for path in self.objects if f"/{plural}/" in path)

    def for_a_team(self):
        async def get(kind, name, namespace=""):
            if not namespace:
                raise ApiError("forbidden", 403)
            return await self.get(kind, name, namespace)

        return SimpleNamespace(get=get, list=self.list)


def _merged(old, patch):
    merged = dict(old)
    for key, value in patch.items():
        merged[key] = _merged(old.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not None}


def _matches(term, labels):
    key, operator, value = re.split("([<>=])", term)
    if key not in labels or operator == "=":
        return labels.get(key) == value
    return int(labels[key]) < int(value) if operator == "<" else int(labels[key]) > int(value)


class Rig(Offline):
    """It starts at 08:00. `busy` says what percent of its GPU's time a pod uses, if its node measures it."""

    def __init__(self, monkeypatch, prices=()):
        monkeypatch.setattr(archive, "_PAUSE_SECONDS", 0)
        monkeypatch.setattr(archive, "_RETRY_SECONDS", (0, 0))
        self.api, self.busy, self.memory, self.silent = Api(), {}, {}, set()
        self._prices, self._running, self._totals = prices, {}, {"a": Totals(), "b": Totals()}
        self._used = {}
        self.own, self.other = Witness(lambda: self.now), Witness(lambda: self.now)
        self.other_answers = True
        super().__init__()
        self.began = self.now
        self._put("namespaces", self._namespace())
        self.round()

    def _namespace(self):
        return convert(
            {"metadata": {"name": "team", "creationTimestamp": format_instant(self.now)}}, Namespace
        )

    def _lead(self):
        clock = SimpleNamespace(now=lambda: self.now, cpu=lambda: 0)
        usage = UsageConfig(prices=self._prices)
        self.leader = Leader(
            self.api, "term/1", "system", self._config, Predictor(), clock, usage, self.own.seen
        )
        self.cache, self.informers = self.leader.cache, self.leader.informers
        self.accountant = self.leader.accountant
        self.leader.suspender.do = lambda work, key: None  # A test writes the grants.
        self.accountant._poller.poll, self.accountant._poller.ask_replicas = self._poll, self._ask_replicas

    def fail_over(self):
        namespaces = list(self.informers.namespaces.objects.values())
        super().fail_over()
        for each in namespaces:
            self._put("namespaces", each)

    async def _poll(self, only=None):
        readings, at = Readings(), int(self.now * 1000)
        for node in self._totals.keys() - self.silent:
            totals = self._totals[node].report(self.now)
            readings.totals[node] = NodeReading(at, {each.slice_id: each for each in totals})
        return readings

    async def _ask_replicas(self):
        return [list(self.other.seen) if self.other_answers else None]

    def claim(self, name):
        """Returns a running pod's claim, with the receipt that the controller would have written."""
        claim = self.informers.claims.objects[f"team/{name}"]
        receipt = Receipt(
            version=1, queue="team", devices=self.cache.costs.charged_devices(claim.status.allocation)
        )
        allocation = claim.status.allocation
        allocation = allocation if receipt_in(allocation) else with_receipt(allocation, receipt)
        return replace(claim, status=replace(claim.status, allocation=allocation))

    def granted(self, name, compute, *, suspended=False, before=None, refused=False):
        """Returns a slice's claim as it is once the node has answered a grant."""
        claim, size = self.claim(name), SliceSize(memory=GIB, compute=compute)
        suspension = Suspension(cause=Cause.IDLE, since=int(self.now)) if suspended else None
        grant = Grant(
            generation=1,
            figures=size,
            before=replace(size, compute=before or compute),
            suspension=suspension,
            activity=Activity(suspended=suspended and not refused),
        )
        applied = Condition(
            type=APPLIED,
            status=str(not refused),
            observed_generation=1,
            last_transition_time=format_instant(self.now),
        )
        change = claim.status.allocation.devices.results[0], GrantStatus(grant=grant, conditions=(applied,))
        return replace(claim, status=replace(claim.status, devices=tuple(device_statuses(claim, [change]))))

    def show(self, claim):
        self._put("claims", claim)
        self.sync()

    def guarantee(self, gpus):
        spec = {"namespaces": ["team"], "guarantee": gpus}
        self._put("queues", convert({"metadata": {"name": "team"}, "spec": spec}, GPUQueue))
        self.sync()

    def start(self, name, on="a0", *, compute=None, labels=None, **options):
        """Starts a pod on a whole GPU, or on a slice with this much `compute`. It takes no time."""
        share = {"shareID": name, "consumedCapacity": {"memory": "1Gi", "compute": str(compute)}}
        self.add(name, on, result=share if compute else None, **options)
        self.now -= 1
        pod = self.informers.pods.objects[f"team/{name}"]
        metadata = replace(pod.metadata, labels=pod.metadata.labels | (labels or {}))
        status = replace(pod.status, start_time=format_instant(self.now) if on else None)
        self._put("pods", replace(pod, metadata=metadata, status=status))
        if on and not options.get("claim"):
            self._running[name] = (
                on[0],
                slice_id_of(f"claim-{name}", "gpu", f"gpu-{on[1]}", name * bool(compute)),
            )
        self.sync()
        self._measure(0)

    def stop(self, name):
        self.end(name)
        self._running.pop(name, None)
        self.sync()
        self._measure(0)

    def pass_time(self, seconds):
        """The nodes go on measuring, and the leader does nothing."""
        self.now += seconds
        self._measure(seconds)

    def _measure(self, seconds):
        for node, totals in self._totals.items():
            totals.keep_up({slice_id for on, slice_id in self._running.values() if on == node}, self.now)
        for name, (node, slice_id) in self._running.items():
            if name in self.busy:
                self._used[name] = self._used.get(name, 0) + seconds * self.busy[name] / 100
                meter = self._totals[node].of(slice_id, self.now)
                meter.read_total(self.now, self._used[name], agent_uptime=1e9)
                meter.note_peaks(self.memory.get(name, 0), self.busy[name])

    def round(self, *, archive=True):
        async def work():
            await self.accountant.round()
            if archive:
                await self.accountant.archive()

        self.sync()
        self.accountant._feed.listing = False
        asyncio.run(work())

    def run(self, seconds, every=30):
        for step in itertools.chain([every] * (seconds // every), filter(None, [seconds % every])):
            self.pass_time(step)
            self.round()

    def write_journal(self):
        asyncio.run(self.accountant.save_journal())

    def tidy(self):
        asyncio.run(self.accountant._archive.tidy(int(self.now * 1000)))

    def publish_to_the_team(self):
        publisher = self.accountant.publisher

        async def write():
            await publisher._write("team", (await in_turns(publisher._standings()))["team"])

        asyncio.run(write())

    def history(self, since=None, until=None, *, as_team=False):
        span = (int(1000 * each) for each in (since or self.began, until or self.now, self.now))
        return asyncio.run(history.read(self.api.for_a_team() if as_team else self.api, "team", *span))

    def rows(self, by="workload", **options):
        found = self.history(**options)
        return {row.name: row for row in report.report(found.pages, by, "team", found.prices).rows}

    def seconds(self, figure="held", by="workload", **options):
        """Returns one figure of each row, in GPU seconds."""
        hours = {name: getattr(row, f"{figure}_gpu_hours") for name, row in self.rows(by, **options).items()}
        return {name: None if each is None else round(each * HOUR, 2) for name, each in hours.items()}
