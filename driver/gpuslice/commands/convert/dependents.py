"""Fixes, or refuses, what in a manifest relied on the name of a GPU resource, or on another scheduler.

A namespace's conversion needs none of this: there the workload keeps the name, and only its pods lose it.
"""

import re
from typing import Any

from gpuslice.api.names import CONVERT, GANG_SIZE, SLICE_MEMORY
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.extended_resources import GPU, amounts_of, device_count, mapping
from gpuslice.manifests.conversion.pods import containers_of
from gpuslice.manifests.conversion.schedulers import KAI_GANG

_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_CLUSTER_WIDE = re.compile(r"Cluster[A-Z]\w*")
# Kubeflow Trainer starts a process for each GPU under these policies.
_COUNTING_POLICIES = ("torch", "mpi", "xgboost", "flux")


def check_convertible(item: dict[str, Any], kind: str, pod: dict[str, Any]) -> None:
    """Raises `Unconvertible` if this pod of the object would not work with claims written into it."""
    if SLICE_MEMORY in mapping(pod.get("metadata"), "annotations"):
        raise Unconvertible(f"the annotation {SLICE_MEMORY} asks for a GPU too: remove one of them")
    causes = []
    if _CLUSTER_WIDE.fullmatch(kind) and not mapping(item, "metadata").get("namespace"):
        causes.append("it is cluster-wide, but a claim's template belongs to one namespace")
    policy = mapping(item.get("spec"), "mlPolicy") if kind.endswith("TrainingRuntime") else {}
    for name in (each for each in _COUNTING_POLICIES if each in policy):
        processes = str(mapping(policy, name).get("numProcPerNode"))
        # To MPI, 1 is the default, and gives way to the number of GPUs.
        if not processes.isdecimal() or (name, processes) == ("mpi", "1"):
            causes.append("Kubeflow Trainer counts its processes from the GPU limit")
    if causes:
        raise Unconvertible(f"{', and '.join(causes)}: label the namespace of its pods {CONVERT}=true")


def with_toleration(before: dict[str, Any], pod: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Adds the toleration that GKE and others give only to pods that name the resource, or notes why not."""
    containers, spec = containers_of(before), pod["spec"]
    tolerations = spec.get("tolerations") or []
    if not isinstance(tolerations, list) or not any(amounts_of(each).get(GPU) for each in containers):
        return pod, []
    if any(isinstance(each, dict) and _tolerates(each) for each in tolerations):
        return pod, []
    if not tolerations and not any(each.get("image") for each in containers):
        # In a patch, a list of tolerations replaces that of the base.
        return pod, [f"it seems to be a patch, so see that its base tolerates the taint {GPU}"]
    return pod | {"spec": spec | {"tolerations": [*tolerations, _TOLERATION]}}, []


def _tolerates(toleration: dict[str, Any]) -> bool:
    key = toleration.get("key")
    return key == GPU or (not key and toleration.get("effect") in (None, "", "NoSchedule"))


def with_ray_gpu_count(before: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """Sets a Ray group's `num-gpus`, which KubeRay otherwise takes from the first container's limits."""
    containers = mapping(before, "spec").get("containers")
    count = device_count(containers[0]) if isinstance(containers, list) and containers else 0
    parameters = mapping(group, "rayStartParams")
    if not count or "num-gpus" in parameters:
        return group
    return group | {"rayStartParams": parameters | {"num-gpus": str(count)}}


def with_kai_gang(job: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Turns KAI's gang annotation on a Job into gpuslice's label. To both, further pods are elastic."""
    metadata, spec = mapping(job, "metadata"), mapping(job, "spec")
    template = mapping(spec, "template")
    of_pods = mapping(template, "metadata")
    written = (mapping(metadata, "annotations").get(KAI_GANG), spec.get("parallelism", 1))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", str(each)) for each in written):
        return job, []
    least, size = map(int, map(str, written))
    if isinstance(completions := spec.get("completions"), int):
        size = min(size, completions)
    if not 1 < least <= size or GANG_SIZE in mapping(of_pods, "labels") | mapping(of_pods, "annotations"):
        return job, []
    labels = {GANG_SIZE: str(least)}
    template = template | {"metadata": of_pods | {"labels": mapping(of_pods, "labels") | labels}}
    kept = {name: value for name, value in metadata["annotations"].items() if name != KAI_GANG}
    metadata = {key: value for key, value in metadata.items() if key != "annotations"}
    metadata |= {"annotations": kept} if kept else {}
    note = f"{KAI_GANG}, which gpuslice does not read, becomes {GANG_SIZE} on its pods"
    return job | {"metadata": metadata, "spec": spec | {"template": template}}, [note]
