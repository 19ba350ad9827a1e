"""Explains a pod that has its devices: it is being bound, is being prepared, or runs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.api import health
from gpuslice.api.errors import BadInput
from gpuslice.api.grant import GRANTED, grant_status_of
from gpuslice.api.names import DRIVER, MEMORY
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.quantity import whole
from gpuslice.api.resource import Allocation, Device, ResourceClaim, Result
from gpuslice.api.share import resized, share_of
from gpuslice.commands.diagnosis.outages import Outage
from gpuslice.commands.diagnosis.own_usage import charged_device
from gpuslice.commands.diagnosis.suspension import is_in_lent_room, obstacle_of, suspension_state
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.why.answer import AllocatedDevice, Answer, State
from gpuslice.commands.why.facts import PodFacts
from gpuslice.commands.why.suspension import with_suspension
from gpuslice.commands.why.typos import unused_claims
from gpuslice.scheduling.outcomes import WarningReason

_UNKNOWN_MEMORY = 1 << 60
# The events about a running pod that its owner should know of.
_NOTEWORTHY_EVENTS = (
    NodeEvent.SHIM_BYPASSED,
    NodeEvent.SLICE_EXCEEDED,
    NodeEvent.UNGATED_USE,
    NodeEvent.UNCLAIMED_USE,
    WarningReason.SLICES_SHARE_GPU,
    WarningReason.LIMIT_CLAMPED,
)


def explain_allocated(facts: PodFacts) -> Answer:
    devices = tuple(_allocated_devices(facts))
    answer = _running(facts, devices) if facts.pod.spec.node_name else _unbound(facts)
    notes = [event.message for reason in _NOTEWORTHY_EVENTS if (event := facts.last_event(reason))]
    notes += _unapplied_resizes(facts)
    if facts.claims is None:
        notes.append(
            f"you may not list resourceclaims in {facts.pod.metadata.namespace}, which name its GPUs"
        )
    return with_suspension(replace(answer, devices=devices, notes=(*answer.notes, *notes)), facts)


def _unbound(facts: PodFacts) -> Answer:
    scheduler, scheduled = facts.pod.spec.scheduler_name, facts.pod.condition("PodScheduled")
    return Answer(
        state=State.WAITING,
        reason="NotBound",
        summary=f"it has its devices, but {scheduler} has not bound it",
        message=""
        if scheduled.reason == "SchedulingGated" or scheduled.message.startswith("gpuslice")
        else scheduled.message,
        fix="Run this again in a moment. If kube-scheduler refuses the node, gpuslice tries another."
        if scheduler == "default-scheduler"
        else f"Check that a scheduler named {scheduler} runs, or leave schedulerName out.",
    )


def _running(facts: PodFacts, devices: tuple[AllocatedDevice, ...]) -> Answer:
    pod, node = facts.pod, facts.pod.spec.node_name
    state = State.STARTING if pod.status.phase == "Pending" else State.RUNNING
    held = {each.device for each in devices}
    outages = [
        each
        for each in facts.outages
        if each.node == node and (not each.gpu or held & each.gpu.devices.keys())
    ]
    notes = tuple(map(str, outages))

    def problem(reason: str, summary: str, message: str, fix: str) -> Answer:
        return Answer(state=state, reason=reason, summary=summary, message=message, fix=fix, notes=notes)

    # Kubelet prepares the claims before it makes the pod's sandbox.
    unprepared = state is State.STARTING and pod.condition("PodReadyToStartContainers").status != "True"
    if (
        unprepared
        and not pod.container_problem
        and (event := facts.last_event("FailedPrepareDynamicResources"))
    ):
        fix = f"Kubelet keeps trying. If it lasts, have an admin look at the plugin's log on {node}."
        return problem("PrepareFailed", f"node {node} cannot prepare its GPUs", event.message, fix)
    if fault := _gpu_fault(facts, outages):
        fix = "If its work has failed or hangs, delete the pod, and its replacement gets another GPU."
        return replace(problem("GpuSick", "its GPU is unhealthy", fault, fix), notes=())
    if pod.container_problem:
        fix = f"See `kubectl describe pod {pod.metadata.name}`, and its logs."
        return problem(
            "ContainerFailing", "it has its devices, but a container does not run", pod.container_problem, fix
        )
    if unused := unused_claims(pod):
        fix = (
            f"Add `resources: {{claims: [{{name: {unused[0]}}}]}}` to a container, and create the pod again."
        )
        message = f"No container names {join_names(unused)} in its resources.claims."
        return problem("ClaimUnused", "it holds a claim that none of its containers can see", message, fix)
    if state is State.STARTING:
        warnings = [
            each for each in facts.events if each.type == "Warning" and each.source.component == "kubelet"
        ]
        message = f"{warnings[-1].reason}: {warnings[-1].message}" if warnings and unprepared else ""
        fix = "Run this again in a moment. If it lasts, have an admin run `gpuslice doctor`."
        return problem("Starting", f"it has its devices, and node {node} is starting it", message, fix)
    summary = f"it runs on {node}" + f", with {pluralize(len(devices), 'device')}" * bool(devices)
    return Answer(state=state, ok=True, reason="Running", summary=summary, notes=notes)


def _gpu_fault(facts: PodFacts, outages: Sequence[Outage]) -> str:
    """Returns the fault of the pod's GPU, or "".

    A user who may not read ResourceSlices has only the pod's events to go by.
    """
    if facts.slices is None:
        event = facts.last_event(NodeEvent.SICK, NodeEvent.IN_SERVICE)
        return event.message if event and event.reason == NodeEvent.SICK else ""
    return next((str(each) for each in outages if each.gpu and each.gpu.state == health.State.SICK), "")


def _unapplied_resizes(facts: PodFacts) -> Iterator[str]:
    for claim in facts.own_claims:
        for result in claim.status.allocation.devices.results if claim.status.allocation else ():
            grant_status = grant_status_of(claim, result)
            if grant_status is None:
                continue
            grant = grant_status.grant
            of_resize = grant.suspension == grant.suspension_before and grant.figures != grant.before
            for condition in (grant_status.condition(GRANTED), grant_status.answer if of_resize else None):
                if condition and condition.status == "False":
                    yield f"its last resize has not been applied ({condition.reason}): {condition.message}"


def _allocated_devices(facts: PodFacts) -> Iterator[AllocatedDevice]:
    slices = (each.spec for each in (facts.slices or {}).values() if each.spec.driver == DRIVER)
    node = facts.pod.spec.node_name
    offered = {
        (spec.pool.name, device.name): device
        for spec in slices
        if not node or spec.node_name == node
        for device in spec.devices
    }
    for claim in facts.own_claims:
        if allocation := claim.status.allocation:
            for result in allocation.devices.results:
                yield _allocated_device(claim, allocation, result, offered.get((result.pool, result.device)))


def _allocated_device(
    claim: ResourceClaim, allocation: Allocation, result: Result, device: Device | None
) -> AllocatedDevice:
    allocated = AllocatedDevice(claim=claim.metadata.name, request=result.request, device=result.device)
    if result.driver != DRIVER:
        return replace(allocated, product=result.driver)
    product = device and device.attributes.get("productName")
    charged = charged_device(claim, result)
    grant_status = grant_status_of(claim, result)
    allocated = replace(
        allocated,
        product=(product and product.string) or (charged.product if charged else ""),
        suspension=suspension_state(grant_status),
        obstacle=obstacle_of(grant_status),
        in_lent_room=is_in_lent_room(grant_status),
    )
    if not (device or charged or result.share_id):
        return allocated
    size = grant_status.in_force if grant_status and grant_status.grant.generation else None
    memory = charged.memory if charged and charged.memory else _UNKNOWN_MEMORY
    if device and MEMORY in device.capacity:
        memory = whole(device.capacity[MEMORY].value)
    with suppress(BadInput):  # The node says so, when it refuses to prepare it.
        share = share_of(allocation, resized(result, size) if size else result, memory)
        # A claim that names no memory has a whole GPU, which shows even to one who cannot see the GPU's size.
        asked = dict(each for request in claim.spec.devices.requests for each in request.alternatives)
        is_whole = (
            not size and result.request in asked and MEMORY not in asked[result.request].capacity.requests
        )
        return replace(
            allocated,
            memory=share.memory,
            compute=100 if is_whole and share.memory else share.compute,
            limit=size.limit if size else share.limit,
        )
    return allocated
