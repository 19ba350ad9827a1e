"""Reads what advice rests on. It needs no more than the role `view` in the namespace."""

from gpuslice.accounting.pages import DAY, OTHER
from gpuslice.accounting.retention import KEPT, floor
from gpuslice.accounting.subjects import workload_of
from gpuslice.api.errors import BadInput
from gpuslice.commands.advise.facts import Facts, workloads_of
from gpuslice.commands.diagnosis.pod_templates import CRON_JOBS, PODS
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.targets.arguments import Target
from gpuslice.commands.targets.discovery import discover
from gpuslice.commands.targets.ownership import find_owned
from gpuslice.commands.usage import history
from gpuslice.kube.client import Client
from gpuslice.kube.kinds import CLAIMS, TEMPLATES
from gpuslice.kube.usage_kinds import USAGES


async def gather(client: Client, namespace: str, since: int, now: int) -> Facts:
    """Reads one namespace or, if that is empty, all. Times are in milliseconds."""
    hours_from = max(since, floor(now - KEPT["hour"], DAY) + DAY)
    histories = [await history.read(client, namespace, hours_from, now, now, hourly=True)]
    if since < hours_from:
        histories.append(await history.read(client, namespace, since, hours_from, now))
    pages = [page for each in histories for page in each.pages]
    notes = list(dict.fromkeys(note for each in histories for note in each.notes))
    reader = ClusterReader(client)
    pods = await if_allowed(reader.list_all(PODS, namespace))
    claims = await if_allowed(reader.list_all(CLAIMS, namespace))
    if pods is None or claims is None:
        notes.append(
            "you may not list the pods and claims, so this rests on recorded sizes, and knows neither "
            "what still runs nor which programs fill their memory: give -n and a namespace of your own"
        )
        return Facts(namespace, now, pages, None, notes=notes)
    usages = await if_allowed(reader.list_all(USAGES, namespace)) or {}
    return Facts(
        namespace,
        now,
        pages,
        list(pods.values()),
        list(claims.values()),
        [held for each in usages.values() for held in each.status.slices],
        await if_allowed(reader.list_all(TEMPLATES, namespace)) or {},
        await if_allowed(reader.list_all(CRON_JOBS, namespace)) or {},
        notes,
    )


async def workloads_named(client: Client, facts: Facts, target: Target) -> set[tuple[str, str]]:
    """Returns the namespaces and names of the workloads that a user means, even if they have ended.

    Raises `BadInput` if there is none, or if the target is only a part of one.
    """
    known = {(each.namespace, each.name) for each in workloads_of(facts) if each.name != OTHER}
    kind = "pod" if target.is_pod else "claim" if target.is_claim else target.kind
    named = {each for each in known if each[1].partition("/")[2] == target.name}
    if not kind and len(choices := sorted({name for _, name in named})) > 1:
        raise BadInput(f"several workloads are named {target.name}: write {' or '.join(choices)}")
    if found := {each for each in named if kind in ("", each[1].partition("/")[0])}:
        return found
    if target.is_owner and kind != "gang":
        kinds = await discover(client)
        full = f"{kinds.named(kind).kind.name.lower()}/{target.name}"
        if found := {each for each in named if each[1] == full}:
            return found
        owned = await find_owned(ClusterReader(client), kinds, facts.namespace, target)
        uids = {pod.metadata.uid for pod in owned.pods}
        found = known & {(pod.metadata.namespace, workload_of(pod)) for pod in owned.pods}
        others = (pod for pod in facts.pods or () if pod.metadata.uid not in uids and not pod.finished)
        if shared := found & {(pod.metadata.namespace, workload_of(pod)) for pod in others}:
            raise BadInput(f"the use of {full} is recorded under {min(shared)[1]}: name that")
        if found:
            return found
    for pod in facts.pods or ():
        key = pod.metadata.namespace, workload_of(pod)
        if kind in ("", "pod") and pod.metadata.name == target.name and key in known:
            raise BadInput(f"the use of pod {target.name} is recorded under {key[1]}: name that")
    typed, where = f"{kind}/{target.name}".lstrip("/"), facts.namespace and f" in namespace {facts.namespace}"
    raise BadInput(
        f"{typed} has held no GPU{where} in this time: `gpuslice usage --by workload` lists those that have"
    )
