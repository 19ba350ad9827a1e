"""Answers the annotation `gpuslice.dev/suspend`, once for each text that it has."""

from gpuslice.api.errors import BadInput
from gpuslice.api.grant import current_request
from gpuslice.api.names import SUSPEND
from gpuslice.api.suspension import Action, Cause, Obstacle, SuspensionReason, read_request
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.suspension.draft import Draft

_AS_ASKED = {
    Cause.REQUESTED: f"suspended as {SUSPEND} asks. Its next CUDA call resumes it",
    Cause.HELD: f"suspended as {SUSPEND} asks. Its CUDA calls wait until gpuslice resume is run",
}
NO_HOST_MEMORY = "its node has too little memory that no pod requests to hold its GPU state"


def answer_request(cache: Cache, draft: Draft, seen: tuple[str, str], now: float) -> Draft:
    """Returns the draft with the answer to the claim's annotation or its pod's. It must be settled."""
    last, is_waiting = draft.grant, draft.said.reason == SuspensionReason.WAITING_FOR_NODE
    asked, is_fresh = current_request(seen, last.suspend_seen, last.suspend_asked)
    if is_fresh or (asked and is_waiting and draft.activity):
        return _answer(cache, draft.having(suspend_asked=asked, suspend_seen=seen), asked, now)
    draft = draft.having(suspend_seen=seen)
    if asked:
        return draft
    if is_waiting:
        return draft.saying(SuspensionReason.REFUSED, "the request was withdrawn")
    if draft.suspension and draft.suspension.cause is Cause.HELD and last.resume_asked_at is None:
        return draft.suspended(Cause.REQUESTED, "no longer held. Its next CUDA call resumes it", now)
    return draft


def _answer(cache: Cache, draft: Draft, asked: str, now: float) -> Draft:
    try:
        action = read_request(asked).action
    except BadInput as error:
        return draft.saying(SuspensionReason.REFUSED, f"ResourceClaim {draft.claim.key}: {error}")
    if action is Action.RESUME:
        if draft.suspension is None:
            return draft.saying(SuspensionReason.GRANTED, "it is not suspended")
        waiting = draft.having(resume_asked_at=draft.grant.resume_asked_at or now)
        return waiting.saying(SuspensionReason.WAITING_FOR_ROOM, "it resumes as soon as its room is free")
    cause, draft = (
        Cause.HELD if action is Action.HOLD else Cause.REQUESTED,
        draft.having(resume_asked_at=None),
    )
    if draft.suspension:
        if (cause is Cause.HELD) == (draft.suspension.cause is Cause.HELD):
            return draft.saying(SuspensionReason.GRANTED, "it is suspended already")
    elif (activity := draft.activity) is None:
        message = f"node {draft.slices[0].result.pool} has yet to say whether it can be suspended"
        return draft.saying(SuspensionReason.WAITING_FOR_NODE, message)
    elif activity.obstacle not in (
        "",
        Obstacle.FAILED,
    ):  # After a failure, its owner may have it tried again.
        return draft.saying(SuspensionReason.REFUSED, cannot_suspend(activity.obstacle, activity.message))
    elif not cache.slices.has_host_memory_for([draft.claim]):
        return draft.saying(SuspensionReason.REFUSED, cannot_suspend(Obstacle.NODE_MEMORY, NO_HOST_MEMORY))
    return draft.suspended(cause, _AS_ASKED[cause], now)


def cannot_suspend(obstacle: str, message: str) -> str:
    return f"it cannot be suspended ({obstacle}){': ' if message else ''}{message}"
