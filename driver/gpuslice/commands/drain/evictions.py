"""Evicts a pod from a drained GPU, so that its Job, if it has one, counts no failure."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.jobs import job_of
from gpuslice.api.pod_options import GangId, gang_of, read_pod_options
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.job_tracking import JobTracking
from gpuslice.kube.kinds import POD_GROUPS, PODS
from gpuslice.scheduling.gang.elastic import Minimum, Surplus, minimum_of

_DRAINED = "Drained"


async def with_peers(client: Client, pod: Pod, drained: Sequence[Pod] = ()) -> list[Pod]:
    """Returns the pods that go with this one. The rest of a Job's gang would crash, and so fail the Job.

    None does if the gang has its minimum without this pod and the others that are being `drained`.
    """
    if not (job_of(pod) and (gang := gang_of(pod))):
        return [pod]
    listed = (await client.list(PODS, gang.namespace)).items
    live = (each for each in listed if not (each.finished or each.metadata.deletion_timestamp))
    members = [each for each in live if each.spec.node_name and gang_of(each) == gang]
    keys = {each.key for each in (pod, *drained)}
    if minimum := await _minimum(client, gang, members):
        surplus = Surplus(members, minimum, lambda each: bool(each.claim_keys))
        if surplus.can_spare([each for each in members if each.key in keys]):
            return [pod]
    return [pod, *(each for each in members if each.key != pod.key)]


async def _minimum(client: Client, gang: GangId, members: Sequence[Pod]) -> Minimum | None:
    """Returns None if the members' options are invalid, or their PodGroup is missing or may not be read."""
    try:
        options = list(map(read_pod_options, members))
    except BadInput:
        return None
    sizes = [each.gang_size for each in options if each.gang_size]
    for kind in () if sizes else POD_GROUPS.get(gang.dialect, ()):
        try:
            sizes.append((await client.get(kind, gang.name, gang.namespace)).spec.size)
        except ApiError as error:
            if isinstance(error, Unavailable):
                raise
    min_size = min(filter(None, (each.gang_min_size for each in options)), default=None)
    return minimum_of(max(1, *sizes), min_size) if sizes else None


async def evict_together(
    client: Client, pods: Sequence[Pod], evicted: Callable[[Pod], None], note: Callable[[str], None]
) -> None:
    """Evicts the pods, and calls `evicted` for each. Raises `Unavailable` while a budget forbids that."""

    async def evict(pod: Pod, *, dry_run: bool = False) -> None:
        with suppress(NotFound, Conflict):  # It has gone already.
            await client.evict(
                pod.metadata.name, pod.metadata.namespace, uid=pod.metadata.uid, dry_run=dry_run
            )
            if not dry_run:
                evicted(pod)

    async def release(pod: Pod) -> bool:
        try:
            await tracking.release(pod, _DRAINED)
        except NotFound:
            return False
        except Unavailable:
            raise
        except ApiError as error:
            note(f"the Job of pod {pod.key} may count its eviction as a failure: {error}")
        return True

    tracking, of_jobs = JobTracking(client), list(filter(job_of, pods))
    for pod in pods if of_jobs else ():
        await evict(pod, dry_run=True)
    try:
        for pod in [each for each in pods if not job_of(each) or await release(each)]:
            await evict(pod)
    except ApiError:
        with suppress(ApiError):  # The controller does what this cannot, or is interrupted in.
            for pod in of_jobs:
                await tracking.restore(pod)
        raise
