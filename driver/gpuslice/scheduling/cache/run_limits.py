"""Works out when a queue's `maxRunTime` ends each of its pods."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.names import MAX_RUN_TIME_NEAR
from gpuslice.api.pod_options import gang_of
from gpuslice.api.times import parse_instant
from gpuslice.scheduling.quota.tree import RunLimit
from gpuslice.scheduling.workload import AdmittedWorkload, Features

_NOTICE, _LONGEST_NOTICE = 0.1, 3600


class NearItsEnd(NamedTuple):
    """Describes a pod, or the members of a gang, which are to be ended together."""

    pods: list[Pod]
    unwarned: list[Pod]
    end: float
    cause: str


def limited(features: Features, limit: RunLimit | None) -> Features:
    """Makes the limit a workload's deadline, on which predictions and backfill then rely."""
    if limit is None or (features.deadline is not None and features.deadline <= limit.seconds):
        return features
    return replace(features, deadline=limit.seconds, is_queues_deadline=features.deadline is None)


def near_their_end(
    workload: AdmittedWorkload, limit: RunLimit, now: float, latest: Callable[[Pod], Pod | None]
) -> list[NearItsEnd]:
    """Returns the workload's pods that are to be warned by now. `latest` leaves out those that are leaving.

    A gang's time runs from its oldest member's start. None ends until it has had its notice, which is a tenth
    of the limit and at most an hour, even if the limit has just been lowered.
    """
    notice = min(_NOTICE * limit.seconds, _LONGEST_NOTICE)
    if now < workload.started + limit.seconds - notice:
        return []
    cause, groups = f"GPUQueue {limit.queue} has a maxRunTime of {limit.text}", []
    together = defaultdict[Hashable, list[Pod]](list)
    for pod in filter(None, map(latest, workload.pods)):
        together[gang_of(pod) or pod.key].append(pod)
    for pods in together.values():
        starts = [parse_instant(pod.status.start_time) for pod in pods if pod.status.start_time]
        if starts and now >= (due := max(min(starts), workload.started) + limit.seconds) - notice:
            warned = [_warned_at(pod, cause) for pod in pods]
            end = max(due, min(filter(None, warned), default=now) + notice)
            groups.append(
                NearItsEnd(pods, [p for p, at in zip(pods, warned, strict=True) if not at], end, cause)
            )
    return groups


def _warned_at(pod: Pod, cause: str) -> float | None:
    for each in pod.status.conditions:
        if (each.type, each.status, each.message) == (MAX_RUN_TIME_NEAR, "True", cause):
            return parse_instant(each.last_transition_time) if each.last_transition_time else None
    return None
