"""Explains a running pod whose slice is idle, is suspended, or cannot be suspended. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuslice.api.grant import SUSPENSION_GRANTED, GrantStatus, grant_status_of
from gpuslice.api.names import PREEMPTIBLE
from gpuslice.api.quantity import format_quantity, up_to_mib
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Activity, AppliedReason, Cause, SuspensionReason
from gpuslice.api.times import format_instant, parse_instant
from gpuslice.commands.diagnosis.suspension import (
    SuspensionState,
    current_warning,
    refusal_to_resume,
    suspension_state,
)
from gpuslice.commands.diagnosis.words import format_age
from gpuslice.commands.top.snapshot import held_results
from gpuslice.commands.why.answer import Answer
from gpuslice.commands.why.facts import PodFacts
from gpuslice.scheduling.reasons import Reason

_BECAUSE = {
    Cause.IDLE: "it made no CUDA call for its queue's idle time",
    Cause.REQUESTED: "someone asked for that",
    Cause.HELD: "someone asked for that, with --hold",
    Cause.TURN: "it takes turns on an oversubscribed GPU with others of its queue",
    Cause.DISPLACED: "it ran in the room of a suspended slice, which has woken",
    Cause.RECLAIMED: "the GPUs that it borrowed were reclaimed",
}
_DONE = {"suspend": "suspended", "evict": "evicted"}
_USUAL_WAKE_SECONDS = 30
_IN_LENT_ROOM = (
    "it runs in the room of a suspended slice. When that wakes, this pod is suspended if it can be, and "
    f'evicted if not. A pod with {PREEMPTIBLE}: "false" is never put in such room'
)


def with_suspension(answer: Answer, facts: PodFacts) -> Answer:
    """Adds notes to any answer, and takes the place of one that says only that the pod runs."""
    statuses = [
        status
        for claim in facts.own_claims
        for result in held_results(claim)
        if (status := grant_status_of(claim, result))
    ]
    notes = [note for status in statuses for note in _notes(status, facts)]
    notes += [_IN_LENT_ROOM] * any(each.in_lent_room for each in answer.devices)
    found = [_explain(answer, each, state, facts) for each in statuses if (state := suspension_state(each))]
    if found and answer.ok:
        answer = min(found, key=lambda each: each.ok)
    else:
        notes += (each.summary for each in found)
    return replace(answer, notes=(*answer.notes, *notes))


def pods_with_waiting_calls(claims: Iterable[ResourceClaim]) -> list[tuple[str, str]]:
    """Returns the namespace and the name of each pod whose CUDA call waits for a suspended slice."""
    return sorted(
        {
            (claim.metadata.namespace, holder.name)
            for claim in claims
            for result in held_results(claim)
            if (state := suspension_state(grant_status_of(claim, result))) and state.waiting_since
            for holder in claim.status.reserved_for
            if holder.resource == "pods"
        }
    )


def _explain(answer: Answer, status: GrantStatus, state: SuspensionState, facts: PodFacts) -> Answer:
    pod, cause = facts.pod, Cause(state.cause)
    node, because = pod.spec.node_name, _BECAUSE[cause]
    resume = f"`gpuslice resume {pod.metadata.name} -n {pod.metadata.namespace}`"
    if state.phase == "suspending":
        return replace(
            answer, reason="Suspending", summary=f"its slice is being suspended, because {because}"
        )
    waited = None if state.waiting_since is None else facts.now - parse_instant(state.waiting_since)
    waits = "it is to resume" if waited is None else f"a CUDA call has waited {format_age(waited)} for it"
    if state.phase == "resuming":
        slow = (waited or 0) > _USUAL_WAKE_SECONDS
        return replace(
            answer,
            ok=not slow,
            reason="Resuming",
            summary=f"node {node} is bringing its slice back" + f", and {waits}" * (waited is not None),
            fix="The node waits until the GPU's memory is really free, and a large slice takes time to copy. "
            "If this lasts, have an admin run `gpuslice doctor`." * slow,
        )
    age = format_age(facts.now - parse_instant(state.since))
    summary = f"its slice has been suspended for {age}, because {because}"
    image = f", in {format_quantity(up_to_mib(state.host_memory))} of the pod's memory" * bool(
        state.host_memory
    )
    answer = replace(
        answer, notes=(f"its GPU state is kept{image}, and its queue is not charged", *answer.notes)
    )
    delay = status.wake_delay
    if cause is Cause.HELD:
        return replace(
            answer,
            ok=waited is None,
            reason=Reason.SUSPENDED,
            summary=summary + f", and {waits}" * (waited is not None),
            fix=f"It stays so until {resume}.",
        )
    if waited is None and delay is None:
        when = (
            "Its next CUDA call wakes it"
            if state.keeps_room
            else "A CUDA call wakes it only once its room is free"
        )
        return replace(answer, reason=Reason.SUSPENDED, summary=f"{summary}. {when}")
    said = delay or refusal_to_resume(status)
    return replace(
        answer,
        ok=False,
        reason=Reason.RESUME_WAITS,
        summary=f"{summary}, and {waits}",
        message=said.message if said else "The controller has not answered the call yet.",
        fix=_fix_for_delay(delay.reason if delay else "", state),
    )


def _fix_for_delay(reason: str, state: SuspensionState) -> str:
    if not reason:
        return "Run this again in a moment. If it lasts, have an admin run `gpuslice doctor`."
    if reason == SuspensionReason.OVER_QUOTA:
        fix = (
            "End or suspend other work of its queue, which `gpuslice queues` shows, or have its limit raised."
        )
    else:
        fix = "Wait. It goes on where it stopped."
    return fix + " Past its queue's reclaim.evictAfter, the pod is evicted." * (not state.keeps_room)


def _notes(status: GrantStatus, facts: PodFacts) -> Iterator[str]:
    if suspension_state(status):
        return
    activity, said, answer = (
        status.grant.activity or Activity(),
        status.condition(SUSPENSION_GRANTED),
        status.answer,
    )
    event, now = facts.last_event(Reason.SUSPEND_REFUSED, Reason.SUSPENDED), facts.now
    if activity.obstacle:
        yield f"it cannot be suspended ({activity.obstacle}): {activity.message}"
    elif said and said.reason == SuspensionReason.REFUSED:
        yield f"its last request to suspend or resume was refused: {said.message}"
    elif (
        status.grant.suspension
        and not status.grant.suspension_before
        and answer
        and answer.status != "True"
        and answer.reason != AppliedReason.NOT_IDLE
    ):
        yield f"its node did not suspend it ({answer.reason}): {answer.message}"
    elif activity.idle_since and event and event.reason == Reason.SUSPEND_REFUSED:
        yield event.message  # Only the controller knows of the memory that the node's other pods request.
    if warning := current_warning(status):
        idle = f"it has made no CUDA call for {format_age(now - warning.idle_since)}"
        if warning.action not in _DONE or (warning.action == "suspend" and activity.obstacle):
            yield f"{idle}, and keeps its GPU: end it if you are done with it"
        else:
            due = f"in {format_age(warning.due - now)}, at {format_instant(warning.due)}"
            when = due if warning.due > now else "at any moment"
            yield f"{idle}. Unless it makes one, it is {_DONE[warning.action]} {when}"
