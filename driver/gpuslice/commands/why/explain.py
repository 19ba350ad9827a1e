"""Chooses the one answer that matters most for a pod, from the facts about it. No I/O."""

from msgspec.structs import replace

from gpuslice.api.gates import is_gated
from gpuslice.api.names import CONVERT
from gpuslice.commands.diagnosis.objects import Pod
from gpuslice.commands.diagnosis.waiting_status import waiting_status_of
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.why import typos
from gpuslice.commands.why.allocated import explain_allocated
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.ending import explain_ending
from gpuslice.commands.why.facts import PodFacts
from gpuslice.commands.why.queue_and_use import with_queue_and_use
from gpuslice.commands.why.stuck import explain_stuck, notes_on_stuck_pods
from gpuslice.commands.why.unallocated import explain_unallocated
from gpuslice.manifests.conversion.extended_resources import is_converted


def explain(facts: PodFacts) -> Answer:
    pod = facts.pod
    found = explain_stuck(facts) or explain_ending(facts) or _explain_live_pod(facts)
    mistakes = (
        *typos.misspelt_keys(pod),
        *typos.misspelt_node_labels(facts),
        *typos.mistakes_in_claims(facts),
    )
    already_said = f"{found.message} {found.fix}".lower()
    notes = (
        *found.notes,
        *notes_on_stuck_pods(facts),
        *(each for each in mistakes if each.lower().rpartition(": ")[2] not in already_said),
    )
    return replace(
        with_queue_and_use(found, facts),
        namespace=pod.metadata.namespace,
        pod=pod.metadata.name,
        node=pod.spec.node_name,
        notes=tuple(dict.fromkeys(notes)),
    )


def plugin_resources(pod: Pod) -> set[str]:
    """Returns the names of the resources that the pod asks of NVIDIA's device plugin, or of HAMi."""
    resources = (each.resources for each in pod.spec.init_containers + pod.spec.containers)
    asked = (pair for each in resources for pair in (each.requests | (each.limits or {})).items())
    return {name for name, amount in asked if is_converted(name) and str(amount) != "0"}


def _explain_live_pod(facts: PodFacts) -> Answer:
    pod = facts.pod
    if is_gated(pod) or (pod.spec.scheduling_gates and pod.spec.resource_claims):
        return explain_unallocated(facts)
    if not pod.spec.resource_claims or (plugin_resources(pod) and not pod.spec.node_name):
        return _without_claims(pod)
    if waiting_status_of(pod) is None:  # Without the right to read claims, go by the node.
        allocated = facts.is_allocated if facts.claims is not None else bool(pod.spec.node_name)
    else:  # A pod that joins an allocated claim may still have to wait.
        allocated = facts.is_allocated and bool(pod.spec.node_name)
    return (
        explain_allocated(facts) if allocated or pod.status.phase == "Running" else explain_unallocated(facts)
    )


def _without_claims(pod: Pod) -> Answer:
    node, runs = pod.spec.node_name, pod.status.phase == "Running"
    state = State.RUNNING if runs else State.STARTING if node else State.WAITING
    message = pod.container_problem if node else pod.condition("PodScheduled").message
    if asked := plugin_resources(pod):
        return Answer(
            state=state,
            ok=runs,
            reason="AsksForDevicePlugin",
            summary=f"it asks for {join_names(asked)}, which a device plugin serves and gpuslice does not",
            message=message,
            fix="To use gpuslice, rewrite its manifest with `gpuslice convert`, or have an admin label its "
            f"namespace {CONVERT}=true, and create the pod again.",
        )
    return Answer(
        state=state,
        ok=runs,
        reason="UsesNoGpu",
        summary="it has no claim, so it gets no GPU and gpuslice does not delay it",
        message=message,
        fix="If it needs a GPU, name a claim template in spec.resourceClaims, and in a container's "
        "resources.claims.",
    )
