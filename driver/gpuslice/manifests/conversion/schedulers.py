"""Deals with what tied a converted pod to another scheduler: its name, its queues and its gangs."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuslice.api.names import GANG_SIZE, QUEUE
from gpuslice.manifests.conversion.cards import GIVE_THE_SIZE
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.gpu_request import GpuRequest

KAI_GANG = "kai.scheduler/batch-min-member"

_HAMI, _VOLCANO, _KAI = "hami-scheduler", "volcano", ("kai-scheduler", "runai-scheduler")
_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_QUEUES = (
    *("kai.scheduler/queue", "runai/queue", "scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"),
    *("yunikorn.apache.org/queue", "quota.scheduling.koordinator.sh/name"),
)
# Kueue's, Volcano's and scheduler-plugins' groups are not here, because gpuslice reads them.
_GANGS = (
    *(KAI_GANG, "kai.scheduler/min-member", "pod-group-name", "yunikorn.apache.org/task-groups"),
    *("gang.scheduling.koordinator.sh/name", "pod-group.scheduling.sigs.k8s.io/name"),
)
_OF_VOLCANO = ("volcano.sh/queue-name", "volcano.sh/job-name", "scheduling.volcano.sh/", "scheduling.k8s.io/")
# The pods of these owners are all alike, unless an operator above them says otherwise.
_ONE_TEMPLATE = ("ReplicaSet", "StatefulSet", "DaemonSet", "Job")
_OF_OPERATORS = ("jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/")


def without_scheduler(pod: dict[str, Any], *, by_volcano: bool = False) -> tuple[dict[str, Any], list[str]]:
    """Returns the pod without a scheduler that it named to get its GPU, and a note on any other that stays.

    `by_volcano` is whether it asked for Volcano's resources. Volcano stays if the pod uses it for more. An
    operator's pod keeps KAI, which would otherwise hold the members that have no GPU, waiting for this one.
    """
    spec = mapping(pod, "spec")
    name = spec.get("schedulerName")
    alone = not _is_of_operator(pod)
    only_for_gpus = by_volcano and not uses_volcano(pod.get("metadata"))
    if not (name == _HAMI or (alone and (name in _KAI or (name == _VOLCANO and only_for_gpus)))):
        return pod, list(scheduler_notes(spec))
    note = f"schedulerName: {name} is dropped, since kube-scheduler binds the pod"
    if name in _KAI:
        note += f". Its queues and gangs no longer apply, so give pods that must start together {GANG_SIZE}"
    return pod | {"spec": {key: value for key, value in spec.items() if key != "schedulerName"}}, [note]


def uses_volcano(metadata: Any) -> bool:
    """Returns whether the object is in a queue or a group of Volcano's."""
    return any(each.startswith(_OF_VOLCANO) for each in _marks(metadata))


def scheduler_notes(spec: dict[str, Any]) -> Iterator[str]:
    if (name := spec.get("schedulerName")) and name != "default-scheduler":
        yield (
            f"schedulerName: {str(name)[:80]} stays, so the pod holds its GPU while it waits for that "
            "scheduler, which must run and support DRA: otherwise remove the name"
        )


def mark_notes(metadata: Any, device_class: str) -> Iterator[str]:
    """Yields a note on each label or annotation, of a pod or its owner, whose meaning conversion changes."""
    marks = _marks(metadata)
    if _KUEUE_QUEUE in marks:
        yield (
            f"it has {_KUEUE_QUEUE}, and Kueue admits a claim only if its deviceClassMappings list the class "
            f"{device_class}. It then counts a slice as a whole device"
        )
    for name in (each for each in _QUEUES if each in marks and QUEUE not in marks):
        yield f"gpuslice does not read {name}: have a GPUQueue select the namespace, or label the pod {QUEUE}"
    for name in (each for each in _GANGS if each in marks and GANG_SIZE not in marks):
        yield f"gpuslice does not read {name}: to start the pods together, label them {GANG_SIZE}"


def check_admissible(metadata: Any, requests: Iterable[GpuRequest]) -> None:
    """Raises `Unconvertible` if the object is in a queue of Kueue, which would never admit these requests."""
    if _KUEUE_QUEUE in _marks(metadata) and any(each.on_larger_cards for each in requests):
        raise Unconvertible(
            "a part of cards of several sizes needs firstAvailable, which Kueue refuses: choose a model with "
            f"the annotation nvidia.com/use-gputype, or {GIVE_THE_SIZE}"
        )


def _marks(metadata: Any) -> dict[str, Any]:
    return mapping(metadata, "annotations") | mapping(metadata, "labels")


def _is_of_operator(pod: dict[str, Any]) -> bool:
    owners = mapping(pod, "metadata").get("ownerReferences")
    kinds = (
        [each.get("kind") for each in owners if isinstance(each, dict)] if isinstance(owners, list) else []
    )
    marks = _marks(pod.get("metadata"))
    return any(each not in _ONE_TEMPLATE for each in kinds) or any(
        each.startswith(_OF_OPERATORS) for each in marks
    )
