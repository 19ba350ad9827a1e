"""Checks that NVIDIA's GPU Operator can work on the nodes whose GPUs gpuslice offers."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator

from gpuslice.api.meta import Object, Struct
from gpuslice.api.resource import ResourceSlice
from gpuslice.commands.diagnosis.objects import Node
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.doctor.custom_resources import list_if_served
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.gpu_nodes import (
    NVIDIA_DRA_DRIVER,
    about_nodes,
    has_device_plugin,
    nodes_with_gpus,
)
from gpuslice.commands.doctor.versions import TOOLKIT, parse_version
from gpuslice.kube.kinds import SLICES, Kind

_VALIDATOR = "nvidia.com/gpu.deploy.operator-validator"


class _Component(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    version: str = ""


class _PolicySpec(Struct, frozen=True, kw_only=True):
    device_plugin: _Component = _Component()
    toolkit: _Component = _Component()


class ClusterPolicy(Object, frozen=True, kw_only=True):
    spec: _PolicySpec = _PolicySpec()


_POLICIES = Kind("nvidia.com/v1", "ClusterPolicy", "clusterpolicies", ClusterPolicy)
_GPU_CLUSTERS = Kind("nvidia.com/v1alpha1", "GPUCluster", "gpuclusters", Object)


async def gpu_operator(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    policies, clusters = await list_if_served(reader, _POLICIES), await list_if_served(reader, _GPU_CLUSTERS)
    if not (policies or clusters):
        yield Finding(Result.OK, "NVIDIA's GPU Operator manages no node")
        return
    nodes = await nodes_with_gpus(reader)
    findings = [
        *(finding for policy in policies for finding in assess_policy(policy, nodes.values())),
        *assess_gpu_clusters(clusters, nodes, (await reader.list_all(SLICES)).values()),
    ]
    for finding in findings or [Finding(Result.OK, "the GPU Operator leaves gpuslice's GPUs to it")]:
        yield finding


def assess_policy(policy: ClusterPolicy, nodes: Iterable[Node]) -> Iterator[Finding]:
    validated = [node for node in nodes if node.metadata.labels.get(_VALIDATOR) == "true"]
    moved = [node.key for node in validated if not has_device_plugin(node)]
    if moved and policy.spec.device_plugin.enabled:
        yield about_nodes(
            Result.WARNING,
            f"ClusterPolicy {policy.key} has the device plugin on, so the Operator's validator waits for "
            "nvidia.com/gpu when it next starts there, and fails. That blocks driver upgrades",
            "Once the last node has moved, set the Operator's devicePlugin.enabled=false. Until then, put "
            "off driver upgrades.",
            moved,
        )
    toolkit = policy.spec.toolkit
    version = None if ":" in toolkit.version else parse_version(toolkit.version)  # It may be a digest.
    if toolkit.enabled and version and version[:2] > TOOLKIT[:2]:
        yield Finding(
            Result.NOTE,
            f"ClusterPolicy {policy.key} has NVIDIA's container toolkit {toolkit.version}, but gpuslice's "
            f"image has v{'.'.join(map(str, TOOLKIT))} by default, so its pods may lack newer driver files",
            "If a program misses one, build the image with that version in the argument TOOLKIT.",
        )


def assess_gpu_clusters(
    clusters: Collection[Object], ours: Collection[str], slices: Iterable[ResourceSlice]
) -> Iterator[Finding]:
    theirs = {each.spec.node_name for each in slices if each.spec.driver == NVIDIA_DRA_DRIVER}
    if clusters and (shared := theirs.intersection(ours)):
        yield about_nodes(
            Result.FAILED,
            f"GPUCluster {join_names([each.key for each in clusters])} always runs NVIDIA's DRA driver, "
            "whatever devicePlugin.enabled says, so gpuslice withholds the GPUs",
            "Install the GPU Operator with a ClusterPolicy instead: see docs/guides/install.md.",
            shared,
        )
