"""Tells from a pod alone what would become of it if it were evicted."""

import math
from collections.abc import Iterable

from gpuslice.api.core import Pod
from gpuslice.api.meta import Object, pod_option
from gpuslice.api.names import MOVABLE

_TEMPLATE_HASH = "pod-template-hash"


def revision_of(pod: Object) -> str:
    """Returns the label that tells one revision of a Deployment from the next, or nothing."""
    return pod.metadata.labels.get(_TEMPLATE_HASH, "")


def deployment_of(pod: Object) -> str | None:
    """Returns the namespace and name of the pod's Deployment, which its ReplicaSet's name begins with."""
    owner, suffix = pod.metadata.owner, f"-{revision_of(pod)}"
    if owner and owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return f"{pod.metadata.namespace}/{owner.name.removesuffix(suffix)}"
    return None


def is_rolling_out(pods: Iterable[Object]) -> bool:
    """Returns whether any two of these pods are of different revisions of one Deployment."""
    revisions = {(name, revision_of(pod)) for pod in pods if (name := deployment_of(pod))}
    return len(revisions) > len(dict(revisions))


def is_replaced(pod: Pod) -> bool:
    """Returns whether the pod has an owner that would make another, which may then run on any node."""
    return pod.metadata.owner is not None and pod.metadata.owner.kind not in ("DaemonSet", "Node")


def grace_period(pod: Pod, at_most: float | None) -> int:
    """Returns the seconds that the pod gets in which to end."""
    own = pod.spec.termination_grace_period_seconds
    return own if at_most is None else min(own, math.ceil(at_most))


def is_movable(pod: Pod) -> bool:
    """Returns whether the pod may be evicted only so that its successor runs elsewhere."""
    stated = pod_option(pod, MOVABLE)
    return is_replaced(pod) and (stated == "true" if stated else deployment_of(pod) is not None)
