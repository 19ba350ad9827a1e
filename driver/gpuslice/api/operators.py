"""Lists the operators whose pods gpuslice can group and rank. To add one, add a row to `OPERATORS`.

Everything is read from the pod alone, so that the webhook, the controller and the commands agree, and need
no rights to the operators' own kinds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.meta import Object, pod_option
from gpuslice.api.names import GANG_SCOPE, GANG_SIZE
from gpuslice.api.owners import deployment_of

_LWS = "leaderworkerset.sigs.k8s.io/"
_JOBSET = "jobset.sigs.k8s.io/"
_KUBEFLOW = "training.kubeflow.org/"
_RAY = "ray.io/"
_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_POD_INDEX = "apps.kubernetes.io/pod-index"
JOB_INDEX = f"{_JOBSET}job-index"


class Run(NamedTuple):
    """Identifies one run of a workload. `uid` tells it from other runs of that name, if its pods show any."""

    name: str
    uid: str = ""


class Start(Enum):
    """Says whether an operator makes the rest of a gang only after some pod has started."""

    WITH_THE_REST = auto()
    FIRST = auto()
    """The pod shows that the operator waits for it."""
    FIRST_IF_ALONE = auto()
    """The operator has a setting for that, which the pod does not show. Only the others' absence does."""


@dataclass(frozen=True)
class Labels:
    """Lists the labels by which an operator tells its pods apart. They count on any pod that has them."""

    role: tuple[str, ...] = ()
    """Those whose value may name a role, such as master or launcher."""
    template: tuple[str, ...] = ()
    """Those that name the template which the pod was made from."""
    index: tuple[str, ...] = ()
    """Those that number a template's pods: the pod's own number, after that of its Job or replica if any."""
    leader: str = ""
    """One that is 0 on the leader."""
    inseparable: str = ""
    """One whose value is shared by pods that the operator ends if it loses any of them."""
    meets_at_index_0: bool = True
    """Whether the other pods may depend on the one with that index."""


def number(pod: Object, *keys: str) -> int | None:
    """Returns the value of the first key that holds a whole number."""
    texts = (pod_option(pod, key) for key in keys)
    return next((int(text) for text in texts if text.isascii() and text.isdigit() and len(text) < 10), None)


def _kind(pod: Object) -> str:
    return owner.kind if (owner := pod.metadata.owner) else ""


def _owner(pod: Object) -> Run | None:
    return Run(owner.name, owner.uid) if (owner := pod.metadata.owner) else None


def _own_index(pod: Pod, count: int) -> int | None:
    # Kubeflow's is first, since a replica of one of its jobs may be a Job's or a StatefulSet's pod as well.
    return number(pod, f"{_KUBEFLOW}replica-index", _COMPLETION_INDEX, _POD_INDEX)


@dataclass(frozen=True, kw_only=True)
class Operator:
    """Says how one operator marks its pods, and in what order it makes them."""

    name: str
    made: Callable[[Object], object]
    """Whether it made this pod."""
    labels: Labels = field(default_factory=Labels)
    run: Callable[[Object], Run | None] = _owner
    """The run whose pods form a gang."""
    replica: Callable[[Object], Run | None] = lambda pod: None
    """The part of that run which is a gang by itself, if it alone has enough pods."""
    index: Callable[[Pod, int], int | None] = _own_index
    """The pod's place among those of its template, given how many ranks there are from the first of them."""
    first_rank: Callable[[Pod], int] = lambda pod: 0
    start: Callable[[Pod], Start] = lambda pod: Start.WITH_THE_REST
    most_late: int | None = None
    """How many pods it may be holding back until the first have started, if there is a limit."""
    is_replaced_whole: bool = False
    """Whether a new first pod means that all older members are about to be deleted."""
    scales_down: bool = False
    """Whether it replaces every pod that it still wants, so that one with no successor is no loss."""
    advice: str = ""
    """What it needs in order to make all of a gang's `{size}` pods."""


def _lws_group(pod: Object) -> Run | None:
    """Returns the group at its revision. A size beyond a group's can only mean the leaders' StatefulSet."""
    if (number(pod, GANG_SIZE) or 0) > 1 == number(pod, f"{_LWS}size"):
        return _owner(pod)
    name, group, key, revision = (
        pod_option(pod, _LWS + each)
        for each in ("name", "group-index", "group-key", "template-revision-hash")
    )
    return Run(f"{name}-{group}" if group else name, f"{key}/{revision}")


def _lws_start(pod: Pod) -> Start:
    if number(pod, f"{_LWS}worker-index") != 0:
        return Start.WITH_THE_REST
    return Start.FIRST if pod_option(pod, f"{_LWS}exclusive-topology") else Start.FIRST_IF_ALONE


def _jobset_attempt(pod: Object) -> Run:
    name, uid, attempt = (
        pod_option(pod, _JOBSET + each) for each in ("jobset-name", "jobset-uid", "restart-attempt")
    )
    return Run(name, f"{uid}/{attempt}")


def _jobset_index(pod: Pod, count: int) -> int | None:
    """Counts through the Jobs of one replicatedJob, which all have the same number of pods."""
    own, job = number(pod, _COMPLETION_INDEX), number(pod, JOB_INDEX) or 0
    jobs = number(pod, f"{_JOBSET}replicatedjob-replicas") or 1
    if pod_option(pod, GANG_SCOPE) == "replica" or count % jobs:
        return own
    if own is None:  # A Job without indexes has a rank only if it is one pod.
        return job if count == jobs else None
    return job * (count // jobs) + own if own < count // jobs else own


def _jobset_start(pod: Pod) -> Start:
    """Under exclusive topology a Job's first pod leads. Otherwise a later replicatedJob may depend on it."""
    is_exclusive = pod_option(pod, f"alpha.{_JOBSET}exclusive-topology")
    has_own_nodes = f"alpha.{_JOBSET}node-selector" in pod.metadata.annotations
    if is_exclusive and not has_own_nodes and number(pod, _COMPLETION_INDEX) == 0:
        return Start.FIRST
    job, jobs, place, places = (
        number(pod, _JOBSET + each) or 0
        for each in ("job-index", "replicatedjob-replicas", "job-global-index", "global-replicas")
    )
    return Start.FIRST_IF_ALONE if place - job + jobs < places else Start.WITH_THE_REST


def _ray_replica(pod: Object) -> Run | None:
    name, cluster = pod_option(pod, f"{_RAY}worker-group-replica-name"), _owner(pod)
    return Run(name, cluster.uid) if name and cluster else None


def _is_ray_head(pod: Pod) -> bool:
    return pod_option(pod, f"{_RAY}node-type") == "head"


def _ray_index(pod: Pod, count: int) -> int | None:
    keys = f"{_RAY}replica-host-index", f"{_RAY}worker-group-replica-index"
    return 0 if _is_ray_head(pod) else number(pod, *keys)


def _ray_start(pod: Pod) -> Start:
    """The autoscaler runs in the head's pod, so the workers that it adds come only after that."""
    autoscales = _is_ray_head(pod) and any(each.name == "autoscaler" for each in pod.spec.containers)
    return Start.FIRST_IF_ALONE if autoscales else Start.WITH_THE_REST


def _is_kubeflow_worker(pod: Pod) -> bool:
    return pod_option(pod, f"{_KUBEFLOW}replica-type").lower() == "worker"


def _pytorch_first_rank(pod: Pod) -> int:
    """With a master, each worker waits for it in an init container. Without, worker 0 takes its role."""
    waits = any(each.name == "init-pytorch" for each in pod.spec.init_containers)
    follows = (
        number(pod, f"{_KUBEFLOW}replica-index") == 0 and pod_option(pod, f"{_KUBEFLOW}job-role") != "master"
    )
    return int(_is_kubeflow_worker(pod) and (waits or follows))


def _kubeflow_job(pod: Object) -> Run:
    return Run(pod_option(pod, f"{_KUBEFLOW}job-name"))


def _deployment(pod: Object) -> Run:
    """Returns the Deployment with all its revisions. A pod does not know that object's uid."""
    return Run((deployment_of(pod) or "").partition("/")[2], "Deployment")


_ON_EVERY_TEMPLATE = f"needs {{size}} pods in all, and {GANG_SIZE} on each of their templates."
_KUBEFLOW_ROLES = f"{_KUBEFLOW}replica-type", f"{_KUBEFLOW}job-role"
_KUBEFLOW_LABELS = Labels(_KUBEFLOW_ROLES, _KUBEFLOW_ROLES, (f"{_KUBEFLOW}replica-index",))

# The first row that made a pod counts, so an operator comes before the kinds that it is built on.
OPERATORS = (
    Operator(
        name="LeaderWorkerSet",
        made=lambda pod: f"{_LWS}name" in pod.metadata.labels,
        labels=Labels(index=(f"{_LWS}worker-index",), leader=f"{_LWS}worker-index"),
        run=_lws_group,
        index=lambda pod, count: number(pod, f"{_LWS}worker-index", _POD_INDEX),
        start=_lws_start,
        is_replaced_whole=True,
        advice=f"A LeaderWorkerSet needs a size of {{size}}, and {GANG_SIZE} on both of its templates.",
    ),
    Operator(
        name="JobSet",
        made=lambda pod: f"{_JOBSET}jobset-name" in pod.metadata.labels,
        labels=Labels(
            role=(f"{_JOBSET}replicatedjob-name",),
            template=(f"{_JOBSET}replicatedjob-name",),
            index=(JOB_INDEX, _COMPLETION_INDEX),
        ),
        run=_jobset_attempt,
        replica=lambda pod: None if number(pod, f"{_JOBSET}global-replicas") == 1 else _owner(pod),
        index=_jobset_index,
        start=_jobset_start,
        advice=f"A JobSet {_ON_EVERY_TEMPLATE} A Job with dependsOn is made only after those that it names.",
    ),
    Operator(
        name="RayCluster",
        made=lambda pod: _kind(pod) == "RayCluster",
        labels=Labels(
            role=(f"{_RAY}node-type",),
            template=(f"{_RAY}group",),
            index=(f"{_RAY}worker-group-replica-index", f"{_RAY}replica-host-index"),
            inseparable=f"{_RAY}worker-group-replica-name",
            meets_at_index_0=False,
        ),
        replica=_ray_replica,
        index=_ray_index,
        start=_ray_start,
        scales_down=True,
        advice=f"A RayCluster {_ON_EVERY_TEMPLATE} Count the head and each group's minReplicas times "
        "numOfHosts, but no worker that the autoscaler adds, and not a RayJob's submitter.",
    ),
    Operator(
        name="PyTorchJob",
        made=lambda pod: _kind(pod) == "PyTorchJob",
        labels=_KUBEFLOW_LABELS,
        first_rank=_pytorch_first_rank,
        advice=f"A PyTorchJob {_ON_EVERY_TEMPLATE}",
    ),
    Operator(
        name="XGBoostJob",
        made=lambda pod: _kind(pod) == "XGBoostJob",
        labels=_KUBEFLOW_LABELS,
        first_rank=lambda pod: int(_is_kubeflow_worker(pod)),
        advice=f"An XGBoostJob {_ON_EVERY_TEMPLATE}",
    ),
    Operator(
        name="TFJob, JAXJob and PaddleJob",
        made=lambda pod: _kind(pod) in ("TFJob", "JAXJob", "PaddleJob"),
        labels=_KUBEFLOW_LABELS,
        advice=f"A Kubeflow job {_ON_EVERY_TEMPLATE}",
    ),
    # Its launcher is a Job's pod, which has only this label in common with the workers.
    Operator(
        name="MPIJob",
        made=lambda pod: f"{_KUBEFLOW}job-name" in pod.metadata.labels,
        labels=_KUBEFLOW_LABELS,
        run=_kubeflow_job,
        start=lambda pod: (
            Start.FIRST_IF_ALONE
            if pod_option(pod, f"{_KUBEFLOW}job-role") == "worker"
            else Start.WITH_THE_REST
        ),
        most_late=1,
        advice=f"An MPIJob {_ON_EVERY_TEMPLATE}",
    ),
    Operator(
        name="Volcano's Job",
        made=lambda pod: _kind(pod) == "Job" and "volcano.sh/task-spec" in pod.metadata.labels,
        labels=Labels(("volcano.sh/task-spec",), ("volcano.sh/task-spec",), ("volcano.sh/task-index",)),
    ),
    Operator(
        name="StatefulSet",
        made=lambda pod: _kind(pod) == "StatefulSet",
        labels=Labels(index=(_POD_INDEX,)),
        advice="A StatefulSet needs {size} replicas and podManagementPolicy: Parallel. Under OrderedReady, "
        "the default, it makes each pod only once the one before is Ready, so its gang can never start.",
    ),
    Operator(
        name="Deployment",
        made=deployment_of,
        run=_deployment,
        scales_down=True,
        advice="A Deployment needs {size} replicas.",
    ),
    Operator(
        name="ReplicaSet",
        made=lambda pod: _kind(pod) in ("ReplicaSet", "ReplicationController"),
        scales_down=True,
    ),
    Operator(
        name="Job",
        made=lambda pod: _kind(pod) == "Job",
        labels=Labels(index=(_COMPLETION_INDEX,)),
        advice="A Job needs a parallelism of {size}.",
    ),
)
_ANY_OTHER = Operator(name="", made=lambda pod: True)


def operator_of(pod: Object) -> Operator:
    return next((each for each in OPERATORS if each.made(pod)), _ANY_OTHER)
