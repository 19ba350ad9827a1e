"""Tells from a pod's labels how much the rest of its gang depends on it."""

import re
from enum import IntEnum, auto

from gpuslice.api.meta import Object
from gpuslice.api.pod_options import pod_option

_LEADER_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_ROLE_KEYS = (
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "ray.io/node-type",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "volcano.sh/task-spec",
)
_HEADS = {"master", "chief", "head", "leader", "driver", "ps", "scheduler"}
# The most significant comes first. A LeaderWorkerSet's leader has its group's number as its pod index.
_INDEX_KEYS = (
    "training.kubeflow.org/replica-index",
    "jobset.sigs.k8s.io/job-index",
    "batch.kubernetes.io/job-completion-index",
    "apps.kubernetes.io/pod-index",
    "volcano.sh/task-index",
)


class Role(IntEnum):
    """Lists what a member can be to its gang. Only a worker can go while the others run on."""

    LAUNCHER = auto()
    """The member starts the others' processes, and may be created only once they are ready."""
    HEAD = auto()
    """The member is a head, a master or a leader, which its operator makes with the others or before them."""
    FIRST = auto()
    """The member has the index 0, where the others usually meet."""
    WORKER = auto()


def role_of(pod: Object) -> Role:
    labels = pod.metadata.labels
    stated = {labels[key].lower() for key in _ROLE_KEYS if key in labels}
    if "launcher" in stated:
        return Role.LAUNCHER
    if stated & _HEADS or labels.get(_LEADER_WORKER_INDEX) == "0":
        return Role.HEAD
    return Role.FIRST if (index := index_of(pod)) and not any(index) else Role.WORKER


def index_of(pod: Object) -> tuple[int, ...]:
    """Returns the numbers that the pod's owners have given it, which sort it among its gang's workers."""
    texts = (pod_option(pod, key) for key in (_LEADER_WORKER_INDEX, *_INDEX_KEYS))
    return tuple(int(text) for text in texts if re.fullmatch("[0-9]{1,9}", text))


def replica_name(pod: Object) -> str:
    """Returns the name of a Ray worker that spans several hosts, which KubeRay ends if it loses one."""
    return pod.metadata.labels.get("ray.io/worker-group-replica-name", "")
