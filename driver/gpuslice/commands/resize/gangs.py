"""Finds a gang's ranks, requests their rebalancing, and reads the result."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import pod_option
from gpuslice.api.names import RANK_WEIGHTS, REBALANCE
from gpuslice.api.pod_options import GangId, gang_of
from gpuslice.api.resizing import Rebalance, read_rebalance, read_rebalance_result, read_weights
from gpuslice.commands.resize.progress import UNANSWERED, Progress, State
from gpuslice.kube.client import Client
from gpuslice.kube.errors import NotFound
from gpuslice.kube.kinds import PODS


async def request_rebalance(
    client: Client, namespace: str, name: str, weights: tuple[float, ...] | None
) -> tuple[GangId, Rebalance]:
    """Writes the request on every rank.

    With no weights, the ranks are to follow their GPU time. Raises `BadInput` before anything is written.
    """
    pods = (await client.list(PODS, namespace)).items
    gang = _gang_named(pods, namespace, name)
    ranks = _ranks(pods, gang)
    if not ranks:
        raise BadInput(f"{gang} has no {RANK_WEIGHTS}: add it to its pod template, and start it again")
    for pod in ranks if weights else ():
        count = len(read_weights(pod_option(pod, RANK_WEIGHTS), f"{RANK_WEIGHTS} of pod {pod.key}"))
        if weights and count != len(weights):
            raise BadInput(f"{gang} has {count} ranks, and --weights has {len(weights)}: give one for each")
    # An answer can outlast its request, and must not be taken for this one's.
    members = [pod for pod in pods if gang_of(pod) == gang]
    texts = [pod.metadata.annotations.get(REBALANCE, "") for pod in members]
    asked = Rebalance(weights, 1 + _highest([*texts, *(read_rebalance_result(pod).asked for pod in members)]))
    for pod in ranks:
        change = {"metadata": {"uid": pod.metadata.uid, "annotations": {REBALANCE: str(asked)}}}
        with suppress(NotFound):
            await client.patch(PODS, pod.metadata.name, change, namespace)
    return gang, asked


def rebalance_progress(gang: GangId, asked: Rebalance, pods: Collection[Pod]) -> Progress:
    ranks = _ranks(pods, gang)
    for answer in map(read_rebalance_result, ranks):
        if answer.result and answer.asked == str(asked):
            shares = {"compute": answer.compute, "cpu": answer.cpu}
            details = {name: list(each) for name, each in shares.items() if each}
            return Progress(State(answer.result), "", answer.message, details)
    if not ranks:
        return Progress(State.REFUSED, "Ended", "the gang has ended")
    if _highest(pod.metadata.annotations.get(REBALANCE, "") for pod in ranks) > asked.number:
        return Progress(State.REFUSED, "Replaced", "someone has rebalanced the gang since")
    return UNANSWERED


def _gang_named(pods: Iterable[Pod], namespace: str, name: str) -> GangId:
    live = {gang for pod in pods if _is_live(pod) and (gang := gang_of(pod))}
    found = [gang for gang in live if gang.name == name]
    if len(found) > 1:
        raise BadInput(f"several gangs in {namespace} are named {name}: set {REBALANCE} on the pods of one")
    if not found:
        others = ", ".join(sorted({gang.name for gang in live})[:10])
        fix = f"it has {others}" if others else "check the name, and -n"
        raise BadInput(f"namespace {namespace} has no running gang {name[:253]}: {fix}")
    return found[0]


def _ranks(pods: Iterable[Pod], gang: GangId) -> list[Pod]:
    return [pod for pod in pods if _is_live(pod) and pod_option(pod, RANK_WEIGHTS) and gang_of(pod) == gang]


def _is_live(pod: Pod) -> bool:
    return not (pod.finished or pod.metadata.deletion_timestamp)


def _highest(requests: Iterable[str]) -> int:
    numbers = [0]
    for text in set(requests):
        with suppress(BadInput):
            numbers.append(read_rebalance(text).number)
    return max(numbers)
