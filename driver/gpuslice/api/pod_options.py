"""Reads what a pod's labels and annotations say of its queue, its gang and its run time."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from gpuslice.api import names
from gpuslice.api.core import Pod, SucceededPod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object, pod_option
from gpuslice.api.operators import operator_of
from gpuslice.api.times import parse_duration
from gpuslice.api.topology import TOPOLOGY_KEYS
from gpuslice.api.validation import is_dns_subdomain


class GangApi(Enum):
    """The project whose labels, annotations or fields name a gang."""

    GPUSLICE = "gpuslice"
    KUBERNETES = "Kubernetes"
    KUEUE = "Kueue"
    VOLCANO = "Volcano"
    SCHEDULER_PLUGINS = "scheduler-plugins"


# In order of precedence. The chart's webhook matches pods by these keys, gang-size and rank-weights.
GANG_KEYS = {
    names.GANG: GangApi.GPUSLICE,
    "kueue.x-k8s.io/pod-group-name": GangApi.KUEUE,
    "scheduling.volcano.sh/group-name": GangApi.VOLCANO,
    "scheduling.k8s.io/group-name": GangApi.VOLCANO,
    "scheduling.x-k8s.io/pod-group": GangApi.SCHEDULER_PLUGINS,
}
_KUEUE_SIZE = "kueue.x-k8s.io/pod-group-total-count"
_KUEUE_FAST_ADMISSION = "kueue.x-k8s.io/pod-group-fast-admission"
NO_GANG = "false"
"""The value of `gpuslice.dev/gang` that keeps a pod out of any gang, whatever else it says."""
_LONGEST_GANG_NAME = 253
_KEYS = (
    *GANG_KEYS,
    *(_KUEUE_SIZE, names.GANG_SCOPE, names.FIRST_RANK, names.GANG_SIZE, names.GANG_MIN_SIZE),
    *(names.QUEUE, names.PREEMPTIBLE, names.MOVABLE, names.RUNTIME, names.FLOPS),
    *(names.RANK_WEIGHTS, names.TOTAL_COMPUTE, names.TOTAL_CPU),
    *TOPOLOGY_KEYS,
)


class GangId(NamedTuple):
    """Identifies a gang, which never spans namespaces.

    `owner` tells one run of a workload from another of the same name, as far as its pods show that.
    It is part of a stored format.
    """

    namespace: str
    name: str
    dialect: GangApi = GangApi.GPUSLICE
    owner: str = ""

    def __str__(self) -> str:
        return f"gang {self.namespace}/{self.name[:253]}"


@dataclass(frozen=True, slots=True)
class PodOptions:
    queue: str = ""
    preemptible: bool = True
    gang: GangId | None = None
    gang_size: int | None = None
    """The gang's size, or None if there is no gang or its PodGroup has the size."""
    gang_min_size: int | None = None
    """How many members a gang that has started needs to keep running, or None if it needs them all."""
    runtime: float | None = None
    flops: float | None = None
    required_level: str = ""
    """A node label of which its gang's PodGroup requires one value. `api.topology` reads the annotations."""


def gang_of(pod: Object) -> GangId | None:
    """Returns the gang that the pod names, or else its workload's if it has a size, or else its PodGroup."""
    if pod_option(pod, names.GANG) == NO_GANG:
        return None
    for key, dialect in GANG_KEYS.items():
        if (name := pod_option(pod, key)) and not (dialect is GangApi.KUEUE and _is_only_counted(pod)):
            return GangId(pod.metadata.namespace, name, dialect)
    if _has_size(pod):
        own = replica_gang(pod) if pod_option(pod, names.GANG_SCOPE) == "replica" else None
        if gang := own or workload_gang(pod):
            return gang
    # kube-scheduler itself holds a PodGroup's other pods until these are let through.
    if isinstance(pod, Pod | SucceededPod) and pod.spec.resource_claims:
        name = pod.spec.scheduling_group.pod_group_name
        return GangId(pod.metadata.namespace, name, GangApi.KUBERNETES) if name else None
    return None


def workload_gang(pod: Object) -> GangId | None:
    """Returns the gang that is named after the pod's workload, whether or not the pod is in it."""
    run = operator_of(pod).run(pod)
    return GangId(pod.metadata.namespace, run.name, owner=run.uid) if run else None


def replica_gang(pod: Object) -> GangId | None:
    """Returns the gang that is named after the pod's Job in a JobSet, or its multi-host replica in Ray."""
    run = operator_of(pod).replica(pod)
    return GangId(pod.metadata.namespace, run.name, owner=run.uid) if run else None


def has_gang_options(pod: Pod) -> bool:
    """Returns whether the pod has any option of a gang, even if they are incomplete and must be reported."""
    return gang_of(pod) is not None or (_has_size(pod) and pod_option(pod, names.GANG) != NO_GANG)


def _has_size(pod: Object) -> bool:
    return bool(pod_option(pod, names.GANG_SIZE) or pod_option(pod, names.RANK_WEIGHTS))


def _is_only_counted(pod: Object) -> bool:
    """Returns whether Kueue has made a group of the pods only to count them, though they come one by one."""
    one_by_one = pod_option(pod, _KUEUE_FAST_ADMISSION) == "true" or operator_of(pod).name == "StatefulSet"
    return one_by_one and not _has_size(pod)


def same_pod_options(one: Pod, other: Pod) -> bool:
    """Returns whether two versions of a pod have the same options, however else their metadata differ."""
    if (one.metadata.labels, one.metadata.annotations) == (other.metadata.labels, other.metadata.annotations):
        return True
    return gang_of(one) == gang_of(other) and all(pod_option(one, k) == pod_option(other, k) for k in _KEYS)


def read_pod_options(pod: Pod) -> PodOptions:
    """Returns the pod's options. Raises `BadInput` if one is invalid."""
    gang, preemptible = gang_of(pod), pod_option(pod, names.PREEMPTIBLE)
    if gang and len(gang.name) > _LONGEST_GANG_NAME:
        raise BadInput(f"its gang's name has over {_LONGEST_GANG_NAME} characters: shorten it")
    if preemptible not in ("", "true", "false"):
        raise BadInput(f'{names.PREEMPTIBLE} is {preemptible[:80]!r}: write "true" or "false"')
    if (scope := pod_option(pod, names.GANG_SCOPE)) not in ("", "workload", "replica"):
        raise BadInput(f'{names.GANG_SCOPE} is {scope[:80]!r}: write "workload" or "replica"')
    return PodOptions(
        queue=pod_option(pod, names.QUEUE),
        preemptible=preemptible != "false",
        gang=gang,
        gang_size=_gang_size(pod, gang) if has_gang_options(pod) else None,
        gang_min_size=_gang_min_size(pod) if gang else None,
        runtime=_runtime(pod),
        flops=_flops(pod),
    )


def _gang_size(pod: Pod, gang: GangId | None) -> int | None:
    key = _KUEUE_SIZE if gang and gang.dialect is GangApi.KUEUE else names.GANG_SIZE
    if pod_option(pod, names.GANG_SIZE):
        key = names.GANG_SIZE
    text, weights = pod_option(pod, key), pod_option(pod, names.RANK_WEIGHTS)
    if weights and not text and (gang is None or gang.dialect in (GangApi.GPUSLICE, GangApi.KUBERNETES)):
        key, text = names.RANK_WEIGHTS, str(weights.count(",") + 1)
    if not text:
        if gang and gang.dialect in (GangApi.GPUSLICE, GangApi.KUEUE):
            raise BadInput(f"{gang} has no size: add {key} to its pods")
        if gang and not is_dns_subdomain(gang.name):
            raise BadInput(f"{gang.name[:80]!r} cannot be the name of a PodGroup: correct it")
        return None
    if gang is None:
        raise BadInput(f"it has {key}, but no Job or other owner to name its gang: add {names.GANG}")
    return _count(key, text)


def _gang_min_size(pod: Pod) -> int | None:
    text = pod_option(pod, names.GANG_MIN_SIZE)
    return _count(names.GANG_MIN_SIZE, text) if text else None


def _count(key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) > 0):
        raise BadInput(f"{key} is {text[:80]!r}: write a whole number, 1 or more")
    return int(text)


def _runtime(pod: Pod) -> float | None:
    try:
        return (parse_duration(text) or None) if (text := pod_option(pod, names.RUNTIME)) else None
    except BadInput as error:
        raise BadInput(f"{names.RUNTIME}: {error}") from None


def _flops(pod: Pod) -> float | None:
    if not (text := pod_option(pod, names.FLOPS)):
        return None
    try:
        flops = float(text)
    except ValueError:
        flops = math.nan
    if not 0 < flops < math.inf:
        raise BadInput(
            f"{names.FLOPS} is {text[:80]!r}: write the workload's total operations, such as 3.5e18"
        )
    return flops
