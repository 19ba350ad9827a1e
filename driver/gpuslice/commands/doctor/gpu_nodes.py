"""Checks the GPU nodes: their container runtime, their plugin, their GPUs, and any other GPU driver."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator

from gpuslice.api import health
from gpuslice.api.chart import DAEMON_SET
from gpuslice.api.names import DRIVER
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.quantity import parse_quantity
from gpuslice.api.resource import ResourceSlice
from gpuslice.commands.diagnosis.objects import (
    DAEMON_SETS,
    EVENTS,
    NODES,
    RUNTIME_CLASSES,
    Event,
    Node,
    Pod,
    RuntimeClass,
)
from gpuslice.commands.diagnosis.outages import outages_of, plugin_pods
from gpuslice.commands.diagnosis.reader import ClusterReader, if_allowed
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.versions import parse_version
from gpuslice.kube.kinds import SLICES

_DEVICE_PLUGIN_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*|volcano\.sh/vgpu-number|aliyun\.com/gpu-mem")
NVIDIA_DRA_DRIVER = "gpu.nvidia.com"
_ONE_OWNER = "Give each node one GPU driver: see docs/guides/migrating.md."
# For these, the ResourceSlices show the current state, which an event does not.
_SHOWN_BY_SLICES = (NodeEvent.NO_GPUS, NodeEvent.SICK, NodeEvent.DRAINED, NodeEvent.WITHHELD)


def about_nodes(result: Result, cause: str, fix: str, nodes: Collection[str]) -> Finding:
    return Finding(result, f"on {join_names(nodes)}: {cause}", fix, tuple(sorted(nodes)))


async def our_slices(reader: ClusterReader) -> list[ResourceSlice]:
    return [each for each in (await reader.list_all(SLICES)).values() if each.spec.driver == DRIVER]


async def our_nodes(reader: ClusterReader) -> dict[str, Node]:
    """Returns the nodes that have a ResourceSlice of gpuslice, or a pod of its plugin."""
    names = {each.spec.node_name for each in await our_slices(reader)}
    names.update(pod.spec.node_name for pod in await if_allowed(plugin_pods(reader)) or ())
    return {name: node for name, node in (await reader.list_all(NODES)).items() if name in names}


async def nodes_with_gpus(reader: ClusterReader) -> dict[str, Node]:
    """Returns the nodes on which the plugin has found GPUs, whether or not they are in service."""
    slices = await our_slices(reader)
    names = {each.spec.node_name for each in slices if each.spec.devices or health.outages(each)}
    return {name: node for name, node in (await reader.list_all(NODES)).items() if name in names}


def has_device_plugin(node: Node) -> bool:
    return any(_device_plugin_resources(node))


def _device_plugin_resources(node: Node) -> Iterator[str]:
    for resource, amount in node.status.allocatable.items():
        if _DEVICE_PLUGIN_RESOURCE.fullmatch(resource) and parse_quantity(amount) > 0:
            yield resource


async def cdi(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    by_runtime = defaultdict[str, list[str]](list)
    for name, node in (await our_nodes(reader)).items():
        by_runtime[node.status.node_info.container_runtime_version].append(name)
    for runtime, nodes in by_runtime.items():
        yield about_nodes(*assess_runtime(runtime), nodes)
    if not by_runtime:
        yield Finding(Result.NOTE, "there is no GPU node whose container runtime could be checked")


def assess_runtime(runtime: str) -> tuple[Result, str, str]:
    """Returns a result, a cause and a fix from the runtime's version, as the API hides its settings."""
    name, number = runtime.partition("://")[0], parse_version(runtime.partition("://")[2])
    subject = runtime.replace("://", " ")
    symptom = "Without CDI a pod starts, but sees no GPU."
    if number is None or name not in ("containerd", "cri-o"):
        cause = (
            f"it is not known whether {subject} has CDI" if runtime else "no container runtime is reported"
        )
        return Result.WARNING, cause, f"Use containerd 2 or CRI-O, or turn CDI on. {symptom}"
    if number < ((1, 7, 0) if name == "containerd" else (1, 28, 0)):
        return Result.FAILED, f"{subject} cannot take CDI devices from kubelet", "Upgrade the runtime."
    if name == "containerd" and number < (2, 0, 0):
        fix = f"Check that `containerd config dump` has enable_cdi = true. {symptom}"
        return (
            Result.WARNING,
            f"{subject} has CDI off by default, and the API does not show its settings",
            fix,
        )
    return Result.OK, f"{subject} has CDI on by default", ""


async def runtime_classes(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    yield assess_runtime_classes((await reader.list_all(RUNTIME_CLASSES)).values())


def assess_runtime_classes(classes: Iterable[RuntimeClass]) -> Finding:
    """Warns of RuntimeClasses that use NVIDIA's runtime.

    The API does not show the runtime's settings. A plugin reads them, and raises an event if they are unsafe.
    """
    names = [each.key for each in classes if each.handler.startswith("nvidia")]
    if not names:
        return Finding(Result.OK, "no RuntimeClass has a handler of NVIDIA's")
    return Finding(
        Result.WARNING,
        f"with the RuntimeClass {join_names(names)}, a container of a CUDA image may get every GPU with no "
        f"claim",
        f"Check that /etc/nvidia-container-runtime/config.toml has {health.ENVVAR_SETTING} = false or, under "
        f"the GPU Operator, that toolkit.env has {health.ENVVAR_VARIABLE}=false. A node where it has not "
        f"raises the event {NodeEvent.EXPOSED}.",
    )


async def plugin(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    daemons = await reader.get_chart_object(DAEMON_SETS, DAEMON_SET)
    if daemons is None:
        yield Finding(
            Result.FAILED,
            f"there is no DaemonSet {DAEMON_SET}",
            "Install the chart: see docs/guides/install.md.",
        )
        return
    pods, where = await plugin_pods(reader), f"-n {daemons.metadata.namespace}"
    if (wanted := daemons.status.desired_number_scheduled) > len(pods):
        fix = f"Allow privileged pods in its namespace, or see `kubectl describe ds {DAEMON_SET} {where}`."
        yield Finding(Result.FAILED, f"{wanted - len(pods)} of its {wanted} pods have not been created", fix)
    elif not wanted:
        fix = (
            "Label your GPU nodes as node.nodeSelector and node.joinByLabel ask, unless they come on demand."
        )
        yield Finding(Result.WARNING, f"DaemonSet {DAEMON_SET} selects no node", fix)
    slices = await our_slices(reader)
    events = await reader.list_all(EVENTS, "default", fields="involvedObject.kind=Node,type=Warning")
    for finding in assess_plugins(pods, slices, events.values(), where):
        yield finding


def assess_plugins(
    pods: Collection[Pod], slices: Collection[ResourceSlice], events: Iterable[Event], where: str
) -> Iterator[Finding]:
    ready = {pod.spec.node_name for pod in pods if health.is_ready_plugin(pod, pod.metadata.namespace)}
    down = {pod.spec.node_name or pod.metadata.name: pod for pod in pods if pod.spec.node_name not in ready}
    latest = {
        (e.reason, e.involved_object.name): e for e in sorted(events, key=lambda e: e.order) if e.is_ours
    }
    if down:
        pod = down[min(down)]
        cause = pod.container_problem or pod.condition("PodScheduled").message or f"it is {pod.status.phase}"
        fix = f"See `kubectl describe pod {pod.metadata.name} {where}`, and its logs."
        yield about_nodes(Result.FAILED, f"the plugin is not ready ({cause})", fix, down)
    if gone := {each.node for each in outages_of(slices, pods) if each.gpu is None} - down.keys():
        fix = "Check those nodes' labels and taints against the chart's node.* values."
        yield about_nodes(Result.FAILED, "GPUs are published, but the plugin has no pod", fix, gone)
    if empty := ready - {each.spec.node_name for each in slices if each.spec.devices or health.outages(each)}:
        message = next(
            (latest[key].message for name in sorted(empty) if (key := (NodeEvent.NO_GPUS, name)) in latest),
            "",
        )
        fix = "Install NVIDIA's driver, correct node.driverRoot, or keep the plugin off nodes with no GPU."
        yield about_nodes(Result.WARNING, message or "the plugin publishes no GPU", fix, empty)
    for reason in sorted({reason for reason, _ in latest}.difference(_SHOWN_BY_SLICES)):
        its = {node: event for (each, node), event in latest.items() if each == reason}
        fix = "The message has the fix, as does docs/reference/reasons.md. It may be fixed already."
        yield about_nodes(Result.WARNING, f"a recent event {reason}: {its[min(its)].message}", fix, its)
    if ready and not down and not gone:
        yield Finding(Result.OK, f"ready on {pluralize(len(ready), 'node')}")


async def gpus(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    for finding in assess_gpus(await our_slices(reader)):
        yield finding


def assess_gpus(slices: Collection[ResourceSlice]) -> Iterator[Finding]:
    out: defaultdict[tuple[str, str], dict[tuple[str, str], str]] = defaultdict(dict)
    serving = 0
    for each in slices:
        outages = health.outages(each)
        serving += sum(not any(device.name in o.devices for o in outages) for device in each.spec.devices)
        for outage in outages:
            out[outage.state, outage.reason][each.spec.node_name, outage.gpu] = outage.message
    for (state, reason), messages in sorted(out.items()):
        yield Finding(
            Result.FAILED if state == health.State.SICK or reason in health.NODE_FAULTS else Result.WARNING,
            f"{health.describe_state(state)} ({reason}): "
            f"{join_names([f'{node}/{gpu}' for node, gpu in messages])}",
            messages[min(messages)],
            tuple(sorted({node for node, _ in messages})),
        )
    if serving:
        nodes = {each.spec.node_name for each in slices if each.spec.devices}
        yield Finding(
            Result.OK, f"{pluralize(serving, 'device')} in service, on {pluralize(len(nodes), 'node')}"
        )
    else:
        fix = "Unless GPU nodes come on demand, see the findings on the plugin."
        yield Finding(Result.WARNING, "no GPU is in service", fix)


async def other_drivers(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    findings = list(
        assess_other_drivers((await our_nodes(reader)).values(), (await reader.list_all(SLICES)).values())
    )
    for finding in findings or [Finding(Result.OK, "no other driver offers the GPUs of gpuslice's nodes")]:
        yield finding


def assess_other_drivers(nodes: Iterable[Node], slices: Collection[ResourceSlice]) -> Iterator[Finding]:
    ours = [each for each in slices if each.spec.driver == DRIVER]
    uuids = {uuid for each in ours for uuid in (*_uuids(each), *(o.uuid for o in health.outages(each)))}
    offering = {each.spec.node_name for each in ours if each.spec.devices}
    others, names = defaultdict[str, set[str]](set), set()
    for node in nodes:
        names.add(node.key)
        for resource in _device_plugin_resources(node):
            others[f"a device plugin advertises {resource}"].add(node.key)
    for each in (each for each in slices if each.spec.driver != DRIVER and each.spec.node_name in names):
        if (each.spec.driver == NVIDIA_DRA_DRIVER and each.spec.devices) or not uuids.isdisjoint(
            _uuids(each)
        ):
            others[f"the DRA driver {each.spec.driver} publishes the GPUs"].add(each.spec.node_name)
    for cause, where in sorted(others.items()):
        if both := where & offering:
            yield about_nodes(Result.FAILED, f"{cause}, and gpuslice offers them too", _ONE_OWNER, both)
        if theirs := where - offering:
            yield about_nodes(Result.WARNING, f"{cause}, so gpuslice offers none", _ONE_OWNER, theirs)


def _uuids(resource_slice: ResourceSlice) -> Iterator[str]:
    for device in resource_slice.spec.devices:
        for name, attribute in device.attributes.items():
            if name.lower().endswith("uuid") and attribute.string:
                yield attribute.string
