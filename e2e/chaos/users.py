"""Submits jobs, resizes, suspends and deletes them, as their owners would."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from e2e.chaos import jobs
from e2e.chaos.api import (
    BUDGETS,
    CLAIMS,
    JOBS,
    NAMESPACES,
    NODES,
    PODS,
    PRIORITIES,
    QUEUES,
    REPLICA_SETS,
    TEMPLATES,
    VOLUME_CLAIMS,
    Api,
    path,
)
from e2e.chaos.checker.pods import JOB_LABEL, is_stranded
from e2e.chaos.checker.shares import Quota, number, rest_of
from e2e.chaos.checker.watch import Event
from e2e.chaos.jobs import Fate, Job
from gpuslice.api.names import RESIZE, SUSPEND

_THERE, _NOT_THERE = (409,), (404,)
_BETWEEN_REQUESTS = 2
_QUICKLY = {"gracePeriodSeconds": 1}


async def until(condition: Callable[[], object], seconds: float | None = None, pause: float = 0.1) -> bool:
    """Whether it came true in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(pause)
    return bool(condition())


class Users:
    def __init__(
        self,
        api: Api,
        namespaces: dict[str, str],
        patience: float,
        dismissing: Callable[[Iterable[str], float], None],
        say: Callable[[str], None],
    ) -> None:
        self._api, self._namespaces, self._patience = api, namespaces, patience
        self._dismissing, self._say = dismissing, say
        self._pods: dict[str, dict | None] = {}
        self._owned: dict[str, set[str]] = defaultdict(set)
        self._ended: set[str] = set()
        self._deleted: set[str] = set()
        self._causes: dict[str, str] = {}
        self._asked = 0
        self.causes_seen: set[str] = set()
        self._urgent, self._heavy = namespaces[jobs.OWNERS], ""
        self.submitted = self.stranded = 0
        self.allowed = float("inf")
        """No job is begun once so many pods have been submitted."""

    def hear(self, event: Event) -> None:
        meta = event.object["metadata"]
        if meta.get("namespace") not in self._namespaces.values():
            return
        if event.resource == PODS:
            self._pods[meta["name"]] = None if event.deleted else event.object
            if owner := meta.get("labels", {}).get(JOB_LABEL):
                self._owned[owner].add(meta["name"])
        elif event.resource == CLAIMS:
            for each in event.object.get("status", {}).get("reservedFor", ()):
                self._causes[each["name"]] = cause = rest_of(event.object).cause
                self.causes_seen.add(cause)
        elif event.resource == JOBS:
            conditions = event.object.get("status", {}).get("conditions", ())
            if any(each["type"] in ("Complete", "Failed") for each in conditions):
                self._ended.add(meta["name"])

    @asynccontextmanager
    async def teams(self, quotas: Mapping[str, Quota], policies: Mapping[str, dict]) -> AsyncIterator[None]:
        """Both are by namespace."""
        node = (await self._api.insist("GET", path(NODES)))["items"][0]
        self._heavy = str(number(node["status"]["allocatable"]["memory"]) * 11 // 20)
        try:
            await self._create(PRIORITIES, "", {"metadata": {"name": self._urgent}, "value": 100})
            for namespace, quota in quotas.items():
                await self._create(NAMESPACES, "", {"metadata": {"name": namespace}})
                await self._create("serviceaccounts", namespace, {"metadata": {"name": "default"}})
                await self._create(QUEUES, "", jobs.queue(namespace, quota, policies.get(namespace, {})))
                await self._create(VOLUME_CLAIMS, namespace, jobs.volume_claim())
                for size in jobs.SIZES:
                    await self._create(TEMPLATES, namespace, jobs.template(size))
            yield
        finally:
            for namespace in quotas:
                for resource in (QUEUES, NAMESPACES):
                    await self._delete(path(resource, name=namespace))
            await self._delete(path(PRIORITIES, name=self._urgent))

    async def churn(self, work: Sequence[Job], at_once: int) -> None:
        waiting = iter(work)

        async def user() -> None:
            for job in waiting:
                await until(lambda: self.submitted < self.allowed)
                await self._see_through(job)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(user())

    async def contest(self, steps: Sequence[Sequence[Job]], seconds: float) -> None:
        """Each step has so many `seconds` to start. The checker will judge one that does not."""
        for step in steps:
            for job in step:
                await self.submit(job)
            due = [job for job in step if job.size and not job.lacks_volume]
            if not await until(lambda due=due: all(self._is(job, "Running") for job in due), seconds):
                self._say(f"{', '.join(job.name for job in due)} have not all started")
                break
        made = [job for earlier in steps[: steps.index(step) + 1] for job in earlier]
        self._dismissing((name for job in made for name in (job.name, *job.pod_names)), time.monotonic())
        await asyncio.gather(*map(self.delete, made))

    async def submit(self, job: Job) -> None:
        for resource, manifest in jobs.objects(job, self._urgent, self._heavy):
            await self._create(resource, self._namespaces[job.team], manifest)
        self.submitted += job.count
        await until(lambda: job.owner or all(name in self._pods for name in job.pod_names))

    async def resize(self, job: Job, request: str) -> None:
        await self._annotate(job, RESIZE, request)

    async def ask(self, job: Job, request: str) -> None:
        """Asks for its slice to be suspended or resumed."""
        self._asked += 1
        await self._annotate(job, SUSPEND, f"{request} #{self._asked}")

    async def hold(self, job: Job) -> None:
        """Has it suspended, and then resumed. A refusal is not final, since a fault may be its cause."""
        name, deadline = job.pod_names[0], time.monotonic() + self._patience
        while self._causes.get(name) != "Held" and time.monotonic() < deadline:
            await self.ask(job, "hold")
            await until(lambda: self._causes.get(name) == "Held", 10)
        await asyncio.sleep(_BETWEEN_REQUESTS)
        await self.ask(job, "false")

    async def wait_for(self, job: Job, *phases: str) -> bool:
        since = self.submitted
        while not await until(lambda: self._is(job, *phases), self._patience + 1):
            # While others come and go, it may only be waiting its turn. The checker will judge that.
            if since == (since := self.submitted):
                self._say(f"{job.name} has not become {phases[0]}, and is left as it is")
                return False
        return True

    async def delete(self, job: Job) -> None:
        namespace = self._namespaces[job.team]
        self._dismissing((job.name, *job.pod_names), time.monotonic())
        if job.owner:
            await self._delete_with_pods(namespace, job.name, job.owner, REPLICA_SETS, BUDGETS)
            self._deleted.add(job.name)
        else:
            options = {"gracePeriodSeconds": 0} if job.fate is Fate.FORCED else None
            for name in job.pod_names:
                await self._delete(path(PODS, namespace, name), options)
        if job.shares_a_claim:
            await self._delete(path(CLAIMS, namespace, job.name))
        await until(lambda: all(map(_has_left, self._pods_of(job))), self._patience + 1)

    async def sweep(self) -> NoReturn:
        """Deletes the pods, and the ReplicaSet, that a Deployment or a Job made just as it was deleted."""
        while True:
            await asyncio.sleep(1)
            for owner in list(self._deleted):
                pods = filter(None, map(self._pods.get, self._owned[owner]))
                if late := [pod["metadata"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]:
                    await self._delete_with_pods(late[0]["namespace"], owner, REPLICA_SETS)

    async def clear_up(self) -> None:
        """Waits for the last pods to go, and forces out those that kubelet never will end."""
        await until(lambda: all(map(_has_left, self._pods.values())), self._patience + 1)
        for meta in [pod["metadata"] for pod in self._pods.values() if pod and is_stranded(pod)]:
            self.stranded += 1
            await self._delete(path(PODS, meta["namespace"], meta["name"]), {"gracePeriodSeconds": 0})
            await until(lambda meta=meta: not self._pods[meta["name"]], self._patience)

    def _pods_of(self, job: Job) -> list[dict | None]:
        return [self._pods[name] for name in (self._owned[job.name] if job.owner else job.pod_names)]

    def _is(self, job: Job, *phases: str) -> bool:
        """Whether its pods are in those phases, or never will be."""
        pods = self._pods_of(job)
        if job.owner:
            staying = [pod for pod in pods if pod and "deletionTimestamp" not in pod["metadata"]]
            return (
                job.name in self._ended or sum(e["status"]["phase"] in phases for e in staying) >= job.count
            )
        if job.gang and None in pods:
            return not any(pod and pod["spec"].get("nodeName") for pod in pods)
        return all(_has_left(pod) or pod["status"]["phase"] in (*phases, "Failed") for pod in pods)

    async def _see_through(self, job: Job) -> None:
        await self.submit(job)
        if job.fate is not Fate.WITHDRAWN and not await self.wait_for(job, "Running", "Succeeded"):
            return
        for request in job.requests:
            await self.ask(job, request)
            await asyncio.sleep(_BETWEEN_REQUESTS)
        for request in job.resizes:
            await self.resize(job, request)
            await asyncio.sleep(job.seconds / len(job.resizes))
        if job.fate is Fate.FINISHES:
            if not await self.wait_for(job, "Succeeded"):
                return
        elif not job.resizes:
            await asyncio.sleep(job.seconds)
        if job.fate is Fate.WITHDRAWN or await self.wait_for(job, "Running", "Succeeded"):
            await self.delete(job)

    async def _annotate(self, job: Job, name: str, value: str) -> None:
        where = path(PODS, self._namespaces[job.team], job.pod_names[0])
        await self._api.insist(
            "PATCH", where, {"metadata": {"annotations": {name: value}}}, accept=_NOT_THERE
        )

    async def _create(self, resource: str, namespace: str, manifest: dict) -> None:
        await self._api.insist("POST", path(resource, namespace), manifest, accept=_THERE)

    async def _delete_with_pods(self, namespace: str, name: str, *resources: str) -> None:
        # Kubelet keeps to the grace period of a pod's first deletion, so that must not be its owner's.
        orphan, query = {"propagationPolicy": "Orphan"}, {"labelSelector": f"{JOB_LABEL}={name}"}
        for resource in resources:
            await self._api.insist("DELETE", path(resource, namespace), orphan, query=query)
        await self._api.insist("DELETE", path(PODS, namespace), _QUICKLY, query=query)

    async def _delete(self, where: str, options: dict | None = None) -> None:
        await self._api.insist("DELETE", where, options, accept=_NOT_THERE)


def _has_left(pod: dict | None) -> bool:
    return pod is None or is_stranded(pod)
