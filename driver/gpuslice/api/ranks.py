"""Reads a pod's rank, the weights of its gang's ranks, and the totals that are divided among them."""

import re
from dataclasses import dataclass
from functools import lru_cache

from gpuslice.api.core import Container, Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import pod_option
from gpuslice.api.names import FIRST_RANK, RANK_WEIGHTS, TOTAL_COMPUTE, TOTAL_CPU
from gpuslice.api.operators import operator_of
from gpuslice.api.quantity import milli
from gpuslice.api.resizing import read_weights

_MOST_MILLICORES = 10**9
_weights = lru_cache(maxsize=64)(read_weights)


@dataclass(frozen=True, slots=True)
class Ranks:
    rank: int
    weights: tuple[float, ...]
    compute: int | None
    """The total compute of all ranks, in percent of one GPU."""
    cpu: int | None
    """The total CPU of all ranks, in millicores."""


def read_ranks(pod: Pod) -> Ranks | None:
    """Returns what the pod says of its ranks, or None if it is not a rank. Raises `BadInput`."""
    text, compute, cpu = (pod_option(pod, key) for key in (RANK_WEIGHTS, TOTAL_COMPUTE, TOTAL_CPU))
    if not (text or compute or cpu):
        return None
    if not text or not (compute or cpu):
        raise BadInput(f"{RANK_WEIGHTS} goes with {TOTAL_COMPUTE} or {TOTAL_CPU}: add what is missing")
    weights = _weights(text, RANK_WEIGHTS)
    rank = _rank(pod, len(weights))
    if rank >= len(weights):
        raise BadInput(
            f"it is rank {rank}, but {RANK_WEIGHTS} has {len(weights)} weights: give one for each rank"
        )
    count = len(weights)
    if compute and not (re.fullmatch("[0-9]{1,9}", compute) and int(compute) >= count):
        raise BadInput(
            f"{TOTAL_COMPUTE} is {compute[:20]!r}: write the ranks' sum in whole percent of a GPU, "
            f"{count} or more: 200 is two GPUs' worth"
        )
    if cpu and not count <= milli(cpu) <= _MOST_MILLICORES:
        raise BadInput(f"{TOTAL_CPU} is {cpu[:20]!r}: write the ranks' sum in cores, such as 8 or 2500m")
    return Ranks(rank, weights, int(compute) if compute else None, milli(cpu) if cpu else None)


def main_container(pod: Pod) -> int:
    """Returns the index of the container that gets the rank's CPU, which is kubectl's default container."""
    name = pod.metadata.annotations.get("kubectl.kubernetes.io/default-container")
    return next((index for index, each in enumerate(pod.spec.containers) if each.name == name), 0)


def cpu_request(pod: Pod) -> int:
    return milli(pod.spec.containers[main_container(pod)].resources.requests.get("cpu", 0))


def cpu_resources(container: Container, millicores: int) -> dict[str, dict[str, str]]:
    """Returns the resources to patch for this CPU request.

    Kubernetes would refuse a limit below the request, so such a limit is raised.
    """
    amount, limit = {"cpu": f"{millicores}m"}, (container.resources.limits or {}).get("cpu")
    return {"requests": amount} | ({"limits": amount} if limit and milli(limit) < millicores else {})


def cpu_limit_warning(pod: Pod) -> str | None:
    if not any("cpu" in (each.resources.limits or {}) for each in pod.spec.containers):
        return None
    return (
        "this rank has a CPU limit. Whenever it is throttled, all the other ranks wait for it at the next "
        "barrier, while the cores that they left lie idle. Remove the limit: its request is its guarantee"
    )


def _rank(pod: Pod, count: int) -> int:
    operator, stated = operator_of(pod), pod_option(pod, FIRST_RANK)
    if stated and not re.fullmatch("[0-9]{1,9}", stated):
        raise BadInput(f"{FIRST_RANK} is {stated[:20]!r}: write a whole number, 0 or more")
    first = int(stated) if stated else operator.first_rank(pod)
    index = operator.index(pod, count - first)
    if index is None and not stated:
        raise BadInput(
            f"it has {RANK_WEIGHTS} but no rank: run it in an Indexed Job, a StatefulSet or another workload "
            f"that numbers its pods, or give its rank in {FIRST_RANK}"
        )
    return first + (index or 0)
