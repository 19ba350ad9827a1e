"""Checks for pods that will not work as their authors expect, because they have claims."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from http import HTTPStatus

from gpuslice.api import core
from gpuslice.api.meta import Struct, Taint, pod_option
from gpuslice.api.names import REBALANCE, TOTAL_CPU
from gpuslice.api.ranks import cpu_request, cpu_resources, main_container
from gpuslice.commands.diagnosis import objects
from gpuslice.commands.diagnosis.reader import ClusterReader, needs_permission
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.gpu_nodes import nodes_with_gpus
from gpuslice.commands.doctor.requests import GpuRequests, unbound_pods
from gpuslice.kube.errors import ApiError
from gpuslice.kube.kinds import Kind

_JOB_SET = "jobset.sigs.k8s.io/jobset-name"
_PROCESSES = "PET_NPROC_PER_NODE"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class _Variable(Struct, frozen=True, kw_only=True):
    name: str
    value: str = ""


class _Container(objects.Container, frozen=True, kw_only=True):
    env: tuple[_Variable, ...] = ()


class _PodSpec(objects.PodSpec, frozen=True, kw_only=True):
    containers: tuple[_Container, ...] = ()


class PodWithEnvironment(objects.Pod, frozen=True, kw_only=True):
    spec: _PodSpec = _PodSpec()


_PODS_WITH_ENVIRONMENT = Kind("v1", "Pod", "pods", PodWithEnvironment)


async def taints(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    by_node = {frozenset(_lasting_taints(node)) for node in (await nodes_with_gpus(reader)).values()}
    findings = []
    if by_node and all(by_node):
        requests = await GpuRequests.read(reader)
        pods = [pod for pod in await unbound_pods(reader) if requests.of_pod(pod)]
        findings = list(assess_tolerations(pods, by_node))
    for finding in findings or [Finding(Result.OK, "no pending pod is kept off the GPU nodes by a taint")]:
        yield finding


def _lasting_taints(node: core.Node) -> Iterator[Taint]:
    """Leaves out Kubernetes' own, which tell of a node's state, and which a pod should not tolerate."""
    for taint in node.spec.taints:
        if taint.effect != "PreferNoSchedule" and not taint.key.startswith("node.kubernetes.io/"):
            yield Taint(key=taint.key, value=taint.value, effect=taint.effect)


def assess_tolerations(pods: Iterable[core.Pod], by_node: Collection[frozenset[Taint]]) -> Iterator[Finding]:
    kept_off = defaultdict[tuple[str, ...], list[str]](list)
    for pod in pods:
        lacking = (
            tuple(sorted({t.key for t in each if not any(o.tolerates(t) for o in pod.spec.tolerations)}))
            for each in by_node
        )
        if keys := min(lacking, key=lambda keys: (len(keys), keys)):
            kept_off[keys].append(pod.key)
    for keys, names in sorted(kept_off.items()):
        yield Finding(
            Result.WARNING,
            f"every GPU node has a taint that pod {join_names(names)} does not tolerate. Platforms add such "
            "a toleration only to pods that ask for nvidia.com/gpu",
            f"Add a toleration of {join_names(keys)}, with the operator Exists.",
        )


async def trainer(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    pods = (await reader.list_all(_PODS_WITH_ENVIRONMENT, fields=_UNFINISHED, labels=_JOB_SET)).values()
    findings = list(assess_processes(pods, await GpuRequests.read(reader))) if pods else []
    for finding in findings or [Finding(Result.OK, "no TrainJob has miscounted its GPUs")]:
        yield finding


def assess_processes(pods: Iterable[PodWithEnvironment], requests: GpuRequests) -> Iterator[Finding]:
    """Compares the number of processes that Kubeflow Trainer gave torchrun with the GPUs that are claimed."""
    miscounted = defaultdict[tuple[int, int], set[str]](set)
    for pod in pods:
        asked = list(requests.by_entry(pod, pod.metadata.namespace))
        for container in pod.spec.containers:
            text = next((each.value for each in container.env if each.name == _PROCESSES), "")
            names = {each.name for each in container.resources.claims}
            its = [request.exactly for entry, request in asked if entry.name in names]
            counts = [each.count for each in its if each and each.allocation_mode == "ExactCount"]
            is_known = its and len(counts) == len(its) and text.isascii() and text.isdigit() and len(text) < 9
            if is_known and int(text) != sum(counts):
                job = f"{pod.metadata.namespace}/{pod.metadata.labels[_JOB_SET]}"
                miscounted[int(text), sum(counts)].add(job)
    for (processes, gpus), jobs in sorted(miscounted.items()):
        yield Finding(
            Result.WARNING,
            f"TrainJob {join_names(jobs)} runs torchrun with {_PROCESSES}={processes} on pods with "
            f"{pluralize(gpus, 'GPU')}. Kubeflow Trainer does not see claims, and counts CPUs instead",
            f"Set spec.trainer.numProcPerNode to {gpus}.",
        )


async def rank_cpu(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    """Tries a resize as a dry run, so that the finding goes with the first release that allows it."""
    running = (await reader.list_all(objects.PODS, fields="status.phase=Running")).values()
    ranks = [
        pod
        for pod in running
        if pod_option(pod, TOTAL_CPU) and pod.spec.containers[main_container(pod)].resources.claims
    ]
    if not ranks:
        yield Finding(Result.OK, "no running rank shares out CPU as well as GPU time")
    elif refusal := await _resize_refusal(reader, ranks[0]):
        rebalanced = [pod for pod in ranks if REBALANCE in pod.metadata.annotations]
        names = join_names([pod.key for pod in rebalanced or ranks])
        yield Finding(
            Result.WARNING if rebalanced else Result.NOTE,
            f"a rebalancing changes only the GPU time of pod {names}, because the API server refuses to "
            f"resize a container with a claim ({refusal})",
            "To change the CPU shares too, create the job again with other weights.",
        )
    else:
        yield Finding(Result.OK, f"the API server allowed a resize of pod {ranks[0].key} in a dry run")


async def _resize_refusal(reader: ClusterReader, pod: core.Pod) -> str:
    """Resizes to the present request, so that only the claim can be the cause of a refusal."""
    container, meta = pod.spec.containers[main_container(pod)], pod.metadata
    change = {"name": container.name, "resources": cpu_resources(container, cpu_request(pod))}
    try:
        with needs_permission(f"patch pods/resize in namespace {meta.namespace}, for a dry run"):
            await reader.client.request(
                "PATCH",
                objects.PODS.path(meta.namespace, meta.name, "resize"),
                {"spec": {"containers": [change]}},
                query={"dryRun": "All"},
                content_type="application/strategic-merge-patch+json",
            )
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        return str(error).rpartition(": ")[2][:200]
    return ""
