"""Runs every check. A check that cannot be made reports that, and does not stop the others."""

from collections.abc import AsyncIterator, Callable

import msgspec
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden
from gpuslice.commands.doctor import (
    admission,
    autoscalers,
    gpu_nodes,
    gpu_operator,
    installation,
    kubernetes,
    kueue,
    queues,
    stuck_pods,
    suspension,
    workloads,
)
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.kube.errors import ApiError

Check = Callable[[ClusterReader, str], AsyncIterator[Finding]]
"""A check takes a namespace for dry runs, and yields at least one finding."""

CHECKS: dict[str, Check] = {
    "version": kubernetes.version,
    "feature-gates": kubernetes.feature_gates,
    "known-bugs": kubernetes.known_bugs,
    "cdi": gpu_nodes.cdi,
    "runtime-classes": gpu_nodes.runtime_classes,
    "plugin": gpu_nodes.plugin,
    "gpus": gpu_nodes.gpus,
    "other-drivers": gpu_nodes.other_drivers,
    "stuck-pods": stuck_pods.stuck_pods,
    "controller": installation.controller,
    "webhook": admission.webhook,
    "certificate": admission.certificate,
    "fence": admission.fence,
    "classes": installation.classes,
    "queues": queues.queues,
    "suspension": suspension.suspension,
    "gpu-operator": gpu_operator.gpu_operator,
    "kueue": kueue.kueue,
    "autoscaler": autoscalers.autoscaler,
    "karpenter": autoscalers.karpenter,
    "taints": workloads.taints,
    "trainer": workloads.trainer,
    "rank-cpu": workloads.rank_cpu,
}


async def run_checks(reader: ClusterReader, namespace: str) -> AsyncIterator[Finding]:
    """Yields the findings of every check. Raises `ApiError` if the cluster cannot be reached at all."""
    await kubernetes.server_version(reader)
    for name, check in CHECKS.items():
        try:
            async for finding in check(reader, namespace):
                yield replace(finding, check=name)
        except Forbidden as denied:
            fix = "Run it as a cluster admin. For a dry run, -n chooses another namespace."
            yield Finding(Result.UNCHECKED, str(denied), fix, check=name)
        except BadInput as error:
            yield Finding(Result.UNCHECKED, str(error), "Correct it, and run this again.", check=name)
        except (ApiError, msgspec.DecodeError) as error:
            yield Finding(Result.UNCHECKED, str(error), "Run it again.", check=name)
