"""Releases a pod from its Job just before an eviction, so that the Job counts no failure and runs it again.

The Job controller counts only the pods that have its finalizer, and removes that itself when it suspends a
Job. Without it, the pod spends no backoffLimit and delays no retry, and is not taken for finished if it exits
with 0 when it is told to stop. The Job is never changed, so this holds for any Job, however old.

Two checks ignore the finalizer: a `FailJob` rule, and the sum of restarts under `OnFailure`. To escape those,
the pod's Namespace takes the Job's place as its controller. With no controller, the Job would adopt it again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from gpuslice.api.core import Pod
from gpuslice.api.jobs import Job, is_released, job_of
from gpuslice.api.names import DELAYS_SUCCESSOR, JOB_FINALIZER, RELEASED
from gpuslice.api.pod_options import gang_of
from gpuslice.kube.client import Client
from gpuslice.kube.errors import Conflict, NotFound
from gpuslice.kube.kinds import NAMESPACES, PODS, Kind

JOBS = Kind("batch/v1", "Job", "jobs", Job)

_ATTEMPTS = 4
_INDEX = "batch.kubernetes.io/job-completion-index"
_JOB_UID = "batch.kubernetes.io/controller-uid"
_SURPLUS = "Evicted"  # A reason of the controller's, which then finishes the deletion if it is interrupted.


class JobTracking:
    """Releases and restores the pods of one eviction, and reads each of their Jobs once.

    Each write is based on the pod as it is now, so a pod that has ended by itself is left to be counted.
    """

    def __init__(self, client: Client, observe: Callable[[Pod], None] = lambda pod: None) -> None:
        self._client, self._observe = client, observe
        self._jobs: dict[str, Job] = {}
        self._namespace_uids: dict[str, str] = {}
        self._reading = asyncio.Lock()

    async def release(self, pod: Pod, reason: str) -> None:
        """Releases a pod that has a Job. Raises `NotFound` if the pod has gone or ended meanwhile."""
        change: dict[str, Any] = {"$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER]}
        annotations = {RELEASED: reason}
        async with self._reading:
            if (job := await self._job(pod)) and _fails_without_finalizer(job, pod):
                change["ownerReferences"] = [
                    {"uid": job.metadata.uid, "controller": False},
                    await self._namespace_as_owner(pod.metadata.namespace),
                ]
                if _awaits_end(job, pod):
                    annotations[DELAYS_SUCCESSOR] = "true"

        def releasing(now: Pod) -> dict[str, Any] | None:
            if now.finished or now.metadata.deletion_timestamp:
                raise NotFound(f"pod {now.key} has ended")
            return change | {"annotations": annotations} if JOB_FINALIZER in now.metadata.finalizers else None

        await self._patch(pod, releasing)

    async def restore(self, pod: Pod) -> None:
        """Gives a released pod back to its Job, unless it is terminating or has gone.

        The Job would then delete the successor that it has made, whose exit code could trip a `FailJob` rule.
        So under such a rule the successor is released and deleted here.
        """
        with suppress(NotFound):
            await self._patch(pod, _restoring)
        if (job := await self._job(pod)) is None or not _has_fail_rule(job):
            return
        meta = pod.metadata
        labels = f"{_JOB_UID}={job.metadata.uid}" if _JOB_UID in meta.labels else ""
        for each in _surplus(job, pod, (await self._client.list(PODS, meta.namespace, labels=labels)).items):
            with suppress(NotFound, Conflict):
                await self.release(each, _SURPLUS)
                await self._client.delete(PODS, each.metadata.name, meta.namespace, uid=each.metadata.uid)

    async def _patch(self, pod: Pod, change_for: Callable[[Pod], dict[str, Any] | None]) -> None:
        meta = pod.metadata
        for attempts_left in reversed(range(_ATTEMPTS)):
            now = await self._client.get(PODS, meta.name, meta.namespace)
            if now.metadata.uid != meta.uid:
                raise NotFound(f"pod {pod.key} was replaced")
            try:
                if change := change_for(now):
                    body = {"metadata": change | {"resourceVersion": now.metadata.resource_version}}
                    self._observe(
                        await self._client.patch(
                            PODS, meta.name, body, meta.namespace, style="strategic-merge"
                        )
                    )
                return
            except Conflict:
                if not attempts_left:
                    raise

    async def _job(self, pod: Pod) -> Job | None:
        if (owner := job_of(pod)) is None:
            return None
        if owner.uid not in self._jobs:
            with suppress(NotFound):
                job = await self._client.get(JOBS, owner.name, pod.metadata.namespace)
                self._jobs[job.metadata.uid] = job
        return self._jobs.get(owner.uid)

    async def _namespace_as_owner(self, name: str) -> dict[str, Any]:
        if name not in self._namespace_uids:
            self._namespace_uids[name] = (await self._client.get(NAMESPACES, name)).metadata.uid
        uid = self._namespace_uids[name]
        return {"apiVersion": "v1", "kind": "Namespace", "name": name, "uid": uid, "controller": True}


class ReleasedPods:
    """Indexes the released pods that have not ended, from the changes that a watch shows."""

    def __init__(self) -> None:
        self.running: dict[str, Pod] = {}
        """By uid, the released pods that are not terminating, which they should be within a moment."""
        self._awaited = Counter[tuple[str, ...]]()

    def update(self, old: Pod | None, new: Pod | None) -> None:
        for pod, times in ((old, -1), (new, 1)):
            if pod is None or not is_released(pod):
                continue
            self.running.pop(pod.metadata.uid, None)
            if times > 0 and not pod.metadata.deletion_timestamp:
                self.running[pod.metadata.uid] = pod
            if DELAYS_SUCCESSOR in pod.metadata.annotations:
                self._awaited[place := _place_in_job(pod)] += times
                if not self._awaited[place]:
                    del self._awaited[place]

    def delays(self, pod: Pod) -> bool:
        """Returns whether the pod replaces one for whose end its Job would have waited, had it known."""
        return bool(self._awaited) and not is_released(pod) and _place_in_job(pod) in self._awaited


def _fails_without_finalizer(job: Job, pod: Pod) -> bool:
    # Only a gang's containers restart because of an eviction, when a peer goes a moment before them.
    restarts = job.spec.template.spec.restart_policy == "OnFailure" and gang_of(pod) is not None
    return restarts or _has_fail_rule(job)


def _has_fail_rule(job: Job) -> bool:
    return any(rule.action == "FailJob" for rule in job.spec.pod_failure_policy.rules)


def _surplus(job: Job, restored: Pod, pods: Iterable[Pod]) -> list[Pod]:
    """Returns the youngest pods in the restored pod's place, as many as the Job has too many."""
    spec, place = job.spec, _place_in_job(restored)
    counted = [
        each
        for each in pods
        if _place_in_job(each) == place
        and not (is_released(each) or each.finished or each.metadata.deletion_timestamp)
    ]
    left = spec.parallelism if spec.completions is None else spec.completions - job.status.succeeded
    wanted = 1 if spec.completion_mode == "Indexed" else max(1, min(spec.parallelism, left))
    uid = restored.metadata.uid
    return sorted(counted, key=lambda e: (e.metadata.uid != uid, e.metadata.creation_timestamp or ""))[
        wanted:
    ]


def _awaits_end(job: Job, pod: Pod) -> bool:
    """Returns whether one particular pod will replace this one, and must not run beside it."""
    has_successor = job.spec.completion_mode == "Indexed" or job.spec.parallelism == 1 or bool(gang_of(pod))
    return has_successor and job.spec.pod_replacement_policy == "Failed"


def _place_in_job(pod: Pod) -> tuple[str, ...]:
    meta, job = pod.metadata, job_of(pod)
    return meta.namespace, job.uid if job else "", meta.annotations.get(_INDEX, "")


def _restoring(pod: Pod) -> dict[str, Any] | None:
    meta, job = pod.metadata, job_of(pod)
    if not (job and is_released(pod)) or meta.deletion_timestamp:
        return None
    stand_ins = (each for each in meta.owner_references if each.controller and each.kind == "Namespace")
    owners = [{"$patch": "delete", "uid": each.uid} for each in stand_ins]
    return {
        "finalizers": [JOB_FINALIZER],
        "annotations": dict.fromkeys((RELEASED, DELAYS_SUCCESSOR)),
        "ownerReferences": [*owners, {"uid": job.uid, "controller": True}],
    }
