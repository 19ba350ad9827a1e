"""Explains why a pod has no devices yet, from the controller's reason or by running its placement code."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuslice.api.chart import FENCE
from gpuslice.api.gates import is_gated
from gpuslice.api.names import CONVERTED, DRIVER, GATE
from gpuslice.api.times import parse_instant
from gpuslice.cel.errors import closest
from gpuslice.commands.check.lent_room import IN_LENT_ROOM, place_in_lent_room
from gpuslice.commands.diagnosis.controller_state import ControllerState
from gpuslice.commands.diagnosis.no_fit import NoFitCause
from gpuslice.commands.diagnosis.waiting_status import WaitingStatus, waiting_status_of
from gpuslice.commands.diagnosis.words import format_age, join_names
from gpuslice.commands.why import typos
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.facts import PodFacts
from gpuslice.commands.why.messages import MISSING_ATTRIBUTE, RECREATE_CLAIM, TYPO, waiting_answer
from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.outcomes import InvalidReason, NoFit, Placed
from gpuslice.scheduling.placement.place import place
from gpuslice.scheduling.reasons import Reason, counts_of

_DID_YOU_MEAN = "did you mean"
_USUAL_SECONDS = 30
_OUTAGES_NAMED = 3


def explain_unallocated(facts: PodFacts) -> Answer:
    """Returns the first cause that applies, starting with those that the pod's owner can fix."""
    return (
        next(_missing(facts), None)
        or _gated_by_others(facts)
        or _without_controller(facts)
        or _from_status(facts)
        or _undecided(facts)
    )


def _missing(facts: PodFacts) -> Iterator[Answer]:
    def missing(reason: str, kind: str, key: str, others: Mapping[str, object], then: str) -> Answer:
        namespace, _, name = key.rpartition("/")
        answer = waiting_answer(reason, f"{kind} {key} does not exist.")
        near = closest(name, (its[2] for each in others if (its := each.rpartition("/"))[0] == namespace))
        return replace(answer, fix=f"Did you mean {near}? {then}") if near else answer

    again = "If so, correct the pod and create it again. If not, create what is missing."
    for entry in facts.pod.spec.resource_claims:
        name, template = facts.claim_name(entry), facts.key(entry.resource_claim_template_name)
        if name is None and facts.templates is not None and template not in facts.templates:
            if CONVERTED in facts.pod.metadata.labels:  # The controller creates this template.
                event = facts.last_event(Reason.TEMPLATE_NOT_MADE)
                yield _without_controller(facts) or waiting_answer(
                    Reason.TEMPLATE_NOT_MADE, event.message if event else ""
                )
            yield missing(Reason.MISSING_TEMPLATE, "ResourceClaimTemplate", template, facts.templates, again)
        elif name is None and (event := facts.last_event("FailedResourceClaimCreation")):
            if "not found" not in event.message:  # The template has come since.
                yield Answer(
                    state=State.WAITING,
                    reason="ClaimNotCreated",
                    summary="Kubernetes could not create its claim from the template",
                    message=event.message,
                    fix="Correct the template, or free the ResourceQuota. Kubernetes keeps trying.",
                )
        elif name and facts.claims is not None and facts.key(name) not in facts.claims:
            yield missing(Reason.MISSING_CLAIM, "ResourceClaim", facts.key(name), facts.claims, again)
    for claim in (each for each in facts.own_claims if not each.status.allocation):
        for _, option in (each for request in claim.spec.devices.requests for each in request.alternatives):
            if facts.classes is not None and option.device_class_name not in facts.classes:
                yield missing(
                    Reason.MISSING_CLASS,
                    "DeviceClass",
                    option.device_class_name,
                    facts.classes,
                    RECREATE_CLAIM,
                )


def _gated_by_others(facts: PodFacts) -> Answer | None:
    if not (gates := [each.name for each in facts.pod.spec.scheduling_gates if each.name != GATE]):
        return None
    by_kueue = any(gate.startswith("kueue.x-k8s.io/") for gate in gates)
    return Answer(
        state=State.WAITING,
        reason="HeldByAnotherGate",
        summary="it has another controller's scheduling gate",
        message=f"It gets no GPU until {join_names(gates)} is removed.",
        fix="Kueue removes it on admission: see `kubectl describe workloads`."
        if by_kueue
        else "Check the controller that set that gate, or remove it from spec.schedulingGates.",
        notes=_forecast(facts),
    )


def _without_controller(facts: PodFacts) -> Answer | None:
    pod, controller, status = facts.pod, facts.controller, waiting_status_of(facts.pod)
    claims, scheduler_message = facts.own_claims, pod.condition("PodScheduled").message
    if claims and all(map(facts.is_foreign, claims)) and not (status or is_gated(pod)):
        return _by_scheduler(facts, "OtherDriver", "its claims are for another driver's devices")
    if controller is ControllerState.OFF and is_gated(pod):
        return Answer(
            state=State.WAITING,
            reason="ControllerOff",
            summary=(
                "it has gpuslice's scheduling gate, and the controller that would remove it is turned off or "
                "uninstalled"
            ),
            fix=f"Create the pod again, or remove {GATE} from spec.schedulingGates.",
        )
    # If only the webhook is unreachable, pods get no scheduling gate, but the leader still reports on them.
    stuck = is_gated(pod) or (not status and (FENCE in scheduler_message or bool(pod.spec.node_name)))
    if controller is ControllerState.DOWN or (controller is ControllerState.NOT_ANSWERING and stuck):
        return Answer(
            state=State.WAITING,
            reason="ControllerDown",
            summary="the gpuslice controller is not running",
            message="No replica holds its Lease."
            if controller is ControllerState.DOWN
            else "No replica answered a dry run.",
            fix="Ask an admin to run `gpuslice doctor`. The pod can start when the controller is back.",
            notes=(f"the controller last reported: {status.message}",) if status else _forecast(facts),
        )
    if controller is ControllerState.OFF or (controller is ControllerState.NOT_ANSWERING and not status):
        state = "turned off" if controller is ControllerState.OFF else "turned off, it seems"
        summary = f"kube-scheduler has found it no devices, and the gpuslice controller is {state}"
        return _by_scheduler(facts, "ControllerOff", summary)
    return None


def _by_scheduler(facts: PodFacts, reason: str, summary: str) -> Answer:
    scheduler_message = facts.pod.condition("PodScheduled").message
    if reason == "ControllerOff" and isinstance(placement := _try_placement(facts), WaitingStatus):
        answer = _explained(facts, placement)
        return replace(
            answer,
            notes=(*answer.notes, f"the controller is off, and kube-scheduler says: {scheduler_message}"),
        )
    fix = "Follow kube-scheduler's message. `gpuslice check` tries a claim against the cluster's devices."
    return Answer(state=State.WAITING, reason=reason, summary=summary, message=scheduler_message, fix=fix)


def _from_status(facts: PodFacts) -> Answer | None:
    status = waiting_status_of(facts.pod)
    return _explained(facts, status) if status else None


def _explained(facts: PodFacts, status: WaitingStatus) -> Answer:
    reason = status.exact_reason
    if (
        reason == InvalidReason.BAD_SELECTOR
        and "it has no device." in status.message
        and _DID_YOU_MEAN not in status.message
    ):
        reason = MISSING_ATTRIBUTE
    elif reason == NoFitCause.GPUS and facts.outages:
        reason = NoFitCause.SERVICE
    answer = replace(
        waiting_answer(reason, status.message),
        turned_down=status.turned_down,
        place_in_line=status.place,
        expected_start=status.start,
    )
    if reason == NoFitCause.MATCH and sum(bool(each.nodes) for each in status.turned_down) > 1:
        answer = replace(answer, summary=f"{answer.summary}, on the nodes that would take the pod")
    if {each.reason for each in status.turned_down} == {NodeReason.VOLUME_UNUSABLE.name}:
        fix = "Follow the message. The pod starts by itself once the volume can be used."
        answer = replace(answer, summary="one of its volumes cannot be used yet", fix=fix)
    if status.reason == Reason.NO_FIT:
        answer = replace(answer, notes=tuple(_about_devices(facts, reason)))
    return _as_typo(facts, answer) or answer


def _as_typo(facts: PodFacts, answer: Answer) -> Answer | None:
    """Returns the answer that names a typo, if one could be the cause. Any other typo becomes a note."""
    mistakes: list[str] = []
    if answer.reason == InvalidReason.BAD_SELECTOR and _DID_YOU_MEAN in answer.message:
        where, then = "a selector", RECREATE_CLAIM
        mistakes = [answer.message[answer.message.rindex(_DID_YOU_MEAN) :]]
    elif answer.reason in (Reason.INVALID_LABEL, Reason.GANG_INCOMPLETE, Reason.MISSING_POD_GROUP):
        where, then = "a label or annotation", "Edit it on the existing pod."
        mistakes = [
            each for each in typos.misspelt_keys(facts.pod) if "gang" in each.partition(_DID_YOU_MEAN)[2]
        ]
    elif answer.reason in (NoFitCause.MATCH, NoFitCause.SIZE, NoFitCause.COMBINATION):
        where, then = "its claim", RECREATE_CLAIM
        mistakes = [
            each
            for each in typos.mistakes_in_claims(facts)
            if "no device has" in each and _DID_YOU_MEAN in each
        ]
    elif answer.reason == NoFitCause.NODE:
        where, then = "its node selector", "Correct it, and create the pod again."
        mistakes = list(typos.misspelt_node_labels(facts))
    if not mistakes:
        return None
    fix = f"{mistakes[0][0].upper()}{mistakes[0][1:]} {then}"
    return replace(answer, reason=TYPO, summary=f"there is a typo in {where}", fix=fix, notes=())


def _about_devices(facts: PodFacts, reason: str) -> Iterator[str]:
    """Yields notes on the cluster's GPUs, because those out of service are in none of the counts."""
    if reason == NoFitCause.MATCH and (
        models := facts.known_attributes.texts.get(("attributes", DRIVER, "productName"))
    ):
        yield f"the cluster's GPUs are {join_names(models)}"
    yield from map(str, facts.outages[:_OUTAGES_NAMED])
    if len(facts.outages) > _OUTAGES_NAMED:
        yield "more GPUs are out of service: `gpuslice doctor` lists them"


def _undecided(facts: PodFacts) -> Answer:
    created = facts.pod.metadata.creation_timestamp
    age = facts.now - parse_instant(created) if created else 0
    no_claim_yet = any(facts.claim_name(entry) is None for entry in facts.pod.spec.resource_claims)
    return Answer(
        state=State.WAITING,
        reason="Undecided",
        summary="Kubernetes has not created its claim yet"
        if no_claim_yet
        else "the controller has not reported on it yet",
        message=f"It was created {format_age(age)} ago.",
        fix="Run this again in a moment."
        if age < _USUAL_SECONDS
        else "That usually takes seconds. Ask an admin to run `gpuslice doctor`.",
        notes=_forecast(facts),
    )


def _forecast(facts: PodFacts) -> tuple[str, ...]:
    placement = _try_placement(facts)
    if isinstance(placement, Placed):
        return (f"its claims would fit on {placement.node} now, if quota and other pods' CPU requests allow",)
    if (
        placement
        and facts.inventory
        and (lent := place_in_lent_room(facts.inventory.cluster, facts.pod, facts.own_claims))
    ):
        return (f"its claims would fit on {lent.node} now, {IN_LENT_ROOM}",)
    return (f"it would not start now in any case: {placement.message}",) if placement else ()


def _try_placement(facts: PodFacts) -> Placed | WaitingStatus | None:
    claims = facts.own_claims
    if facts.inventory is None or not claims or len(claims) < len(facts.pod.spec.resource_claims):
        return None
    outcome = place(facts.inventory.cluster, facts.pod, claims)
    if isinstance(outcome, NoFit):
        return WaitingStatus(Reason.NO_FIT, outcome.message, counts_of(outcome))
    return outcome if isinstance(outcome, Placed) else WaitingStatus(outcome.reason, outcome.message)
