"""Gathers what `why` says of one workload, under the name by which `usage` knows it."""

from collections import Counter

import msgspec

from gpuslice.accounting.subjects import workload_of
from gpuslice.api.errors import BadInput
from gpuslice.commands.diagnosis.objects import PODS, Pod
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden
from gpuslice.commands.targets.arguments import read_targets
from gpuslice.commands.targets.pods import pod_named
from gpuslice.commands.why.alike import group_alike
from gpuslice.commands.why.answer import Answer
from gpuslice.commands.why.explain import explain
from gpuslice.commands.why.facts import FactCollector
from gpuslice.commands.why.lookup import explain_targets

PODS_LISTED = 200


class Group(msgspec.Struct, frozen=True):
    """An answer, with the number of pods that it holds for."""

    answer: Answer
    pods: int


class WorkloadPage(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    recorded_as: str
    """The workload whose usage includes this one's, which for a pod may be its owner."""
    groups: list[Group] = []
    pods: list[Answer] = []
    states: dict[str, int] = {}
    absent: str = ""
    """Why nothing can be said of the present. Its usage may be recorded all the same."""


def checked(workload: str) -> str:
    kind, _, name = workload.partition("/")
    if not (kind and name):
        raise BadInput(f"{workload[:80]!r} names no workload: write KIND/NAME, as in job/train")
    return workload


async def read(reader: ClusterReader, namespace: str, workload: str) -> WorkloadPage:
    kind, _, name = workload.partition("/")
    recorded_as = workload
    try:
        if kind in ("gang", "claim"):
            answers = await _explain_members(reader, namespace, workload)
        else:
            targets = read_targets([workload])
            if targets[0].is_pod and (pod := await pod_named(reader, namespace, name)):
                recorded_as = workload_of(pod)
            answers = await explain_targets(reader, namespace, targets)
    except (BadInput, Forbidden) as error:
        # The fix that follows the cause is for one who has typed a command.
        return WorkloadPage(recorded_as=recorded_as, absent=str(error).partition(": ")[0])
    groups = group_alike(answers)
    pods = [each for group in groups for each in group if each.pod]
    return WorkloadPage(
        recorded_as=recorded_as,
        groups=[Group(group[0], len(group)) for group in groups[:PODS_LISTED]],
        pods=pods[:PODS_LISTED],
        states=dict(Counter(str(each.state) for each in pods)),
    )


async def _explain_members(reader: ClusterReader, namespace: str, workload: str) -> list[Answer]:
    """Explains the pods of a gang or of a shared claim, neither of which owns them."""

    def belongs(pod: Pod) -> bool:
        if workload.startswith("claim/"):
            return f"{namespace}/{workload.removeprefix('claim/')}" in pod.claim_keys
        return workload_of(pod) == workload

    pods = [pod for pod in (await reader.list_all(PODS, namespace)).values() if belongs(pod)]
    if not pods:
        raise BadInput(f"{workload[:260]} has no pods in namespace {namespace}")
    collector = FactCollector(reader, namespace)
    return [explain(await collector.collect(pod)) for pod in pods]
