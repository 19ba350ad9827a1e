"""Finds the pods that the user asks about, and explains each."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.gates import is_gated
from gpuslice.commands.diagnosis.no_fit import NoFitCause
from gpuslice.commands.diagnosis.objects import EVENTS, PODS, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.targets.arguments import Target
from gpuslice.commands.targets.discovery import discover
from gpuslice.commands.targets.ownership import Owned, find_owned
from gpuslice.commands.targets.pods import no_such_pod, pod_named
from gpuslice.commands.why.alike import group_alike
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.ending import eviction_in
from gpuslice.commands.why.explain import explain, plugin_resources
from gpuslice.commands.why.facts import FactCollector
from gpuslice.commands.why.fragmentation import with_pods_in_the_way
from gpuslice.commands.why.job_deadline import with_job_deadline
from gpuslice.commands.why.no_pods import explain_owner, latest_job
from gpuslice.commands.why.suspension import pods_with_waiting_calls
from gpuslice.kube.kinds import CLAIMS

# Each search for the pods that are in the way reads the whole cluster again.
_SEARCHES = 3


async def explain_targets(reader: ClusterReader, namespace: str, targets: Sequence[Target]) -> list[Answer]:
    """Explains each pod that is named, or that belongs to what is named."""
    if other := next((each for each in targets if each.is_claim or each.is_node), None):
        raise BadInput(
            f"{other.kind}/{other.name} has no pods of its own: name a pod, or what owns pods, as in job/NAME"
        )
    kinds = await discover(reader.client) if any(each.is_owner for each in targets) else None
    answers = []
    for target in targets:
        if kinds and target.is_owner:
            answers += await explain_owned(reader, await find_owned(reader, kinds, namespace, target))
        else:
            answers.append(await explain_pod(reader, namespace, target.name))
    return answers


async def explain_owned(reader: ClusterReader, owned: Owned) -> list[Answer]:
    """Returns an answer for each pod that matters now, after the owner's if the pods do not tell all."""
    namespace = owned.root.metadata.namespace
    warnings = await if_allowed(reader.list_all(EVENTS, namespace, fields="type=Warning")) or {}
    own = explain_owner(owned, sorted(warnings.values(), key=lambda each: each.order))
    collector, pods = (
        FactCollector(reader, namespace),
        {pod.metadata.name: pod for pod in _telling(owned, own)},
    )
    answers = {name: await _explain(reader, collector, pod) for name, pod in pods.items()}
    crowded = (group for group in group_alike(answers.values()) if group[0].reason == NoFitCause.ROOM)
    for first, *others in islice(crowded, _SEARCHES):
        found = answers[first.pod] = await with_pods_in_the_way(reader, pods[first.pod], first)
        for each in others:
            answers[each.pod] = replace(each, summary=found.summary, fix=found.fix, notes=found.notes)
    return [
        replace(each, namespace=namespace, owner=owned.root.reference, notes=(*each.notes, *owned.notes))
        for each in (*filter(None, [own]), *answers.values())
    ]


async def explain_pod(reader: ClusterReader, namespace: str, name: str) -> Answer:
    """Explains one pod, which is looked for in every namespace if `namespace` is empty.

    Raises `BadInput` if there is no trace of it.
    """
    pod = await pod_named(reader, namespace, name)
    collector = FactCollector(reader, pod.metadata.namespace if pod else namespace, name)
    if pod:
        return await with_pods_in_the_way(reader, pod, await _explain(reader, collector, pod))
    events = max((await collector.events()).values(), key=lambda its: its[-1].order, default=[])
    if evicted := eviction_in(events, State.ENDED):
        return replace(evicted, namespace=events[-1].metadata.namespace, pod=name)
    raise BadInput(await no_such_pod(reader, namespace, name, was=bool(events)))


async def explain_waiting_pods(reader: ClusterReader, namespace: str) -> list[Answer]:
    """Explains every pending pod that asks for a GPU or has gpuslice's scheduling gate, and then every pod
    with a CUDA call that waits for its slice.
    """
    pods = await reader.list_all(PODS, namespace, fields="status.phase=Pending")
    collector = FactCollector(reader, namespace)
    wanted = [
        pod for pod in pods.values() if pod.spec.resource_claims or is_gated(pod) or plugin_resources(pod)
    ]
    claims = await if_allowed(reader.list_all(CLAIMS, namespace)) or {}
    for where, name in pods_with_waiting_calls(claims.values()):
        if (pod := await if_allowed(reader.get(PODS, name, where))) and pod.key not in pods:
            wanted.append(pod)
    return [await _explain(reader, collector, pod) for pod in wanted]


def _telling(owned: Owned, own: Answer | None) -> list[Pod]:
    """Returns the pods that have not ended and, if there are only failed ones to go by, those."""
    job = latest_job(owned) if owned.root.kind == "CronJob" else None
    shows_failures = not owned.live_pods and own is not None and not own.ok
    return [
        pod
        for pod in owned.pods
        if not pod.finished
        or (
            shows_failures
            and pod.status.phase == "Failed"
            and (job is None or any(each.uid == job.metadata.uid for each in pod.metadata.owner_references))
        )
    ]


async def _explain(reader: ClusterReader, collector: FactCollector, pod: Pod) -> Answer:
    facts = await collector.collect(pod)
    return await with_job_deadline(reader, pod, explain(facts), facts.now)
