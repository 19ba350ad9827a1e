"""Reads from a workload's pods and GPUs what its run time is predicted from."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.owners import is_replaced
from gpuslice.api.pod_options import PodOptions, read_pod_options
from gpuslice.scheduling.cluster.resources import CPU, UNIT, effective_requests
from gpuslice.scheduling.quota.cost import Cost
from gpuslice.scheduling.workload import Features, Hardware

_SERVICES = ("ReplicaSet", "ReplicationController", "DaemonSet")
_RUNS_NOTEBOOKS = "StatefulSet"
_MAX_GPUS_IN_A_NODE = 8

# Kubernetes makes its suffixes of consonants and digits. A word with a few digits, like resnet50, is a name.
_VARIES = re.compile(
    r"\d+|[bcdfghjklmnpqrstvwxz24-9]{5}|[bcdfghjklmnpqrstvwxz24-9]{8,10}|(?=.*\d)[0-9a-f]{6,}"
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# Peak dense FP16 tensor TFLOP/s. The first row whose words are all in the product name counts.
_PEAK_TERAFLOPS = (
    ("GB200", 2500),
    ("B200", 2250),
    ("GH200", 989),
    ("H200 NVL", 835),
    ("H200", 989),
    ("H100 NVL", 835),
    ("H100 PCIE", 756),
    ("H100", 989),
    ("H800 PCIE", 756),
    ("H800", 989),
    ("H20", 148),
    ("L40S", 362),
    ("L40", 181),
    ("L20", 119),
    ("L4", 121),
    ("A100", 312),
    ("A800", 312),
    ("A40", 150),
    ("A30", 165),
    ("A10G", 70),
    ("A10", 125),
    ("A6000", 155),
    ("6000 ADA", 364),
    ("4090", 165),
    ("3090", 71),
    ("V100S", 130),
    ("V100 PCIE", 112),
    ("V100", 125),
    ("T4", 65),
    ("P100", 19),
)
_DEFAULT_TERAFLOPS = 312
_UTILISATION = 0.4  # The part of the peak that well-tuned training reaches.
_MULTI_NODE_EFFICIENCY = 0.8
_MIN_COMPUTE = 0.01


def features_of(pods: Sequence[Pod]) -> Features:
    """Returns the same features before and after the start. A gang goes by its first member with a claim."""
    pod = min(pods, key=lambda pod: (not pod.spec.resource_claims, pod.metadata.name))
    meta, options = pod.metadata, PodOptions()
    with suppress(BadInput):  # They were valid when it started, and may have been edited since.
        options = read_pod_options(pod)
    asked = [
        each.resource_claim_template_name or each.resource_claim_name for each in pod.spec.resource_claims
    ]
    name = meta.owner.name if meta.owner else options.gang.name if options.gang else meta.name
    claims, cpu = sum(len(each.spec.resource_claims) for each in pods), effective_requests(pod).get(CPU, 0)
    return Features(
        namespace=meta.namespace,
        stem=stem_of(name[:253]),
        image=pod.spec.containers[0].image[:253] if pod.spec.containers else "",
        shape=f"{len(pods)}/{claims}/{cpu}/{stem_of(asked[0]) if asked else ''}",
        declared=options.runtime,
        deadline=pod.spec.active_deadline_seconds,
        flops=options.flops,
        endless=bool(meta.owner and meta.owner.kind in _SERVICES),
        restartable=options.preemptible and all(map(_is_batch_work, pods)),
    )


def is_service(pod: Pod) -> bool:
    """Returns whether the pod's owner keeps one running, however this one ends."""
    return pod.metadata.owner is not None and pod.metadata.owner.kind in (*_SERVICES, _RUNS_NOTEBOOKS)


def _is_batch_work(pod: Pod) -> bool:
    return is_replaced(pod) and not is_service(pod)


def hardware_of(costs: Sequence[Cost], nodes: int | None = None) -> Hardware:
    """Describes the GPUs of these costs. Without a count of `nodes`, it guesses whether they span several."""
    products = {cost.product for cost in costs}
    compute = sum(cost.compute for cost in costs) / UNIT
    spans_nodes = compute > _MAX_GPUS_IN_A_NODE if nodes is None else nodes > 1
    return Hardware(products.pop() if len(products) == 1 else "", compute, spans_nodes)


def stem_of(name: str) -> str:
    """Returns the part of a name that recurs in each run: all but counters, dates, hashes and suffixes."""
    first, *rest = re.split(r"[-._]", _UUID.sub("0", name))
    return "-".join([first, *(part for part in rest if part and not _VARIES.fullmatch(part))])


def computed_seconds(flops: float, hardware: Hardware) -> float:
    """Returns how long this many floating-point operations should take, before any calibration."""
    speed = _teraflops(hardware.model) * 1e12 * _UTILISATION * max(hardware.compute, _MIN_COMPUTE)
    return flops / (speed * _MULTI_NODE_EFFICIENCY if hardware.spans_nodes else speed)


@lru_cache(maxsize=256)
def _teraflops(model: str) -> int:
    words = set(re.split(r"[^A-Z0-9]+", model.upper()))
    return next(
        (speed for name, speed in _PEAK_TERAFLOPS if words.issuperset(name.split())), _DEFAULT_TERAFLOPS
    )
