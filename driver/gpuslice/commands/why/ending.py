"""Explains why a pod is terminating, has ended, or is gone."""

from collections.abc import Sequence

from gpuslice.api.names import GANG_MIN_SIZE, MOVABLE, PREEMPTIBLE, RUNTIME
from gpuslice.api.times import parse_instant
from gpuslice.commands.diagnosis.objects import Event
from gpuslice.commands.diagnosis.words import format_age
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.facts import PodFacts
from gpuslice.scheduling.reasons import Reason

_RECREATED = "A Job or a Deployment makes a new pod by itself."
_EVICTIONS: dict[str, tuple[str, str]] = {
    Reason.RECLAIMED: (
        "it was evicted, because the GPUs that it borrowed were reclaimed",
        f"{_RECREATED} A guarantee covers its queue's highest priorities first, so give what matters a "
        f'higher PriorityClass. To run only within the guarantee, set {PREEMPTIBLE}: "false".',
    ),
    Reason.FAIR_SHARING: (
        "it was evicted, because its queue borrowed more than its share while another waited",
        f"{_RECREATED} An admin can raise the queue's weight or guarantee.",
    ),
    Reason.BACKFILL_OVERRUN: (
        "it was evicted, because it was let ahead of another workload and did not end in time",
        f"{_RECREATED} Declare its run time with {RUNTIME}, so that it starts only where it can finish.",
    ),
    Reason.MAX_RUN_TIME: (
        "it was ended, because it had run for its queue's maxRunTime",
        "A Job counts that as a failure, and retries up to its backoffLimit, so save checkpoints. An admin "
        "can raise the queue's maxRunTime.",
    ),
    Reason.IDLE_EVICTED: (
        "it was evicted, because it left its GPU idle for longer than its queue allows",
        f"{_RECREATED} An admin can lengthen the queue's idle.after, or have it suspend such pods instead.",
    ),
    Reason.DISPLACED: (
        "it was evicted, because it ran in the room of a suspended slice that woke, and could not be "
        "suspended itself",
        f'{_RECREATED} To stay out of such room, set {PREEMPTIBLE}: "false".',
    ),
    Reason.SUSPENDED_TOO_LONG: (
        "it was evicted, because it was suspended and its room did not come back in time",
        f"{_RECREATED} An admin can lengthen the queue's reclaim.evictAfter.",
    ),
    Reason.GANG_SHRUNK: (
        "it was evicted, because it was beyond its gang's minimum and another workload needed its room",
        f"Its successor joins the gang when there is room. If the gang needs it, raise {GANG_MIN_SIZE}.",
    ),
    Reason.MOVED: (
        "it was evicted to run elsewhere, so that another workload fits",
        f'Its successor has a place reserved. To stay where it is, a pod can set {MOVABLE}: "false".',
    ),
    Reason.PREEMPTED: (
        "it was preempted by a workload of higher priority",
        f"{_RECREATED} To avoid preemption, give it a higher PriorityClass.",
    ),
    Reason.GANG_TIMED_OUT: (
        "it was evicted, because its gang stayed only partly bound",
        f"{_RECREATED} If it happens again, run `gpuslice why` on the other members.",
    ),
    Reason.GANG_BROKEN: (
        "it was evicted, because its gang lost a member that was not replaced",
        f"See why that member ended. If the gang can run with fewer, say how few in {GANG_MIN_SIZE}.",
    ),
    Reason.GPU_FAILED: ("it was evicted, because its GPU was lost or needs a reset", _RECREATED),
    Reason.EVICTED: ("it was evicted, because it was bound where it could not have its slice", _RECREATED),
    "Evicted": ("it was evicted by its node", _RECREATED),
}
_OVERDUE_SECONDS = 30


def explain_ending(facts: PodFacts) -> Answer | None:
    pod = facts.pod
    if not (pod.finished or pod.metadata.deletion_timestamp):
        return None
    state = State.ENDED if pod.finished else State.ENDING
    if pod.status.phase == "Succeeded":
        return Answer(state=state, ok=True, reason="Succeeded", summary="it has finished, and holds no GPU")
    due = pod.metadata.deletion_timestamp
    if not pod.finished and due and (late := facts.now - parse_instant(due)) > _OVERDUE_SECONDS:
        finalizers = ", ".join(pod.metadata.finalizers)
        return Answer(
            state=state,
            reason="StuckTerminating",
            summary=f"it should have terminated {format_age(late)} ago",
            message=f"It has the finalizers {finalizers}." if finalizers else "",
            fix="Kubelet removes a pod only after the node's plugin has unprepared its claims. "
            "Have an admin run `gpuslice doctor`.",
        )
    if evicted := eviction_in(facts.events, state):
        return evicted
    if (disruption := pod.condition("DisruptionTarget")).status == "True" or pod.status.reason == "Evicted":
        summary, fix = _EVICTIONS.get(disruption.reason, ("it was evicted", _RECREATED))
        message = disruption.message or pod.status.message
        return Answer(state=state, reason="Evicted", summary=summary, message=message, fix=fix)
    if pod.finished:
        message, fix = pod.status.message or pod.container_problem, f"See `kubectl logs {pod.metadata.name}`."
        return Answer(state=state, reason="Failed", summary="it has failed", message=message, fix=fix)
    summary = "it has been deleted, and keeps any GPU until it has terminated"
    return Answer(state=state, ok=True, reason="Terminating", summary=summary)


def eviction_in(events: Sequence[Event], state: State) -> Answer | None:
    if event := next((each for each in reversed(events) if each.reason in _EVICTIONS), None):
        summary, fix = _EVICTIONS[event.reason]
        return Answer(state=state, reason=event.reason, summary=summary, message=event.message, fix=fix)
    return None
