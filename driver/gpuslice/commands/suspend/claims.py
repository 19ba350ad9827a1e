"""Asks the controller to suspend or resume claims, and reads the result."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuslice.api import suspension
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.grant import SUSPENSION_GRANTED, GrantStatus
from gpuslice.api.names import SUSPEND
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.api.suspension import Action, Activity, Cause, SuspensionReason, read_request
from gpuslice.commands.diagnosis.suspension import refusal_to_resume
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.resize.annotations import annotate, claim_progress, grant_statuses
from gpuslice.commands.resize.progress import UNANSWERED, Progress, State
from gpuslice.commands.resize.requests import Request, request_each
from gpuslice.commands.resize.selection import Selection
from gpuslice.kube.client import Client

BUSY = Progress(
    State.REFUSED,
    "Busy",
    "it was suspended, but its program made a CUDA call at once, which wakes it: add --hold to make that "
    "call wait",
)
_LARGEST_NUMBER = 10**15 - 1


def leave_out_unallocated(selection: Selection) -> None:
    """Raises `GpusliceError` if no claim is left. A request on one would be acted on whenever it starts."""
    waiting = [key for key, claim in selection.claims.items() if not claim.status.allocation]
    if len(waiting) == len(selection.claims):
        subject = f"claim {waiting[0]} holds" if len(waiting) == 1 else f"{join_names(waiting)} hold"
        raise GpusliceError(f"{subject} no GPU now: `gpuslice why` says what a pending pod waits for")
    for key in waiting:
        del selection.claims[key]
    if waiting:
        selection.notes.append(
            f"left out {pluralize(len(waiting), 'claim')} with no GPU yet: {join_names(waiting)}"
        )


async def request_all(client: Client, claims: Collection[ResourceClaim], action: Action) -> list[Request]:
    def text_for(claim: ResourceClaim) -> str:
        answered = (each.grant.suspend_asked for each in grant_statuses(claim))
        highest = max(map(_number, (claim.metadata.annotations.get(SUSPEND, ""), *answered)))
        return str(suspension.Request(action, highest % _LARGEST_NUMBER + 1))

    async def write(claim: ResourceClaim) -> tuple[str, list[str]]:
        return (await annotate(client, claim, SUSPEND, text_for))[0], []

    return await request_each(claims, action, write)


def suspension_progress(uid: str, asked: str, claims: Collection[ResourceClaim]) -> Progress:
    claim = next((each for each in claims if each.metadata.uid == uid), None)
    if claim and not claim.status.allocation:
        return Progress(State.REFUSED, "Ended", "its pod has ended, and it holds no GPU now")
    return claim_progress(claim, SUSPEND, asked, partial(_of_slice, asked))


def _of_slice(asked: str, result: Result, status: GrantStatus | None) -> Progress:
    if status is None or status.grant.suspend_asked != asked:
        return UNANSWERED
    said, activity = status.condition(SUSPENSION_GRANTED), status.grant.activity or Activity()
    if said and said.reason == SuspensionReason.REFUSED:
        progress = Progress(State.REFUSED, activity.obstacle or said.reason, said.message)
    elif said and said.reason == SuspensionReason.WAITING_FOR_NODE:
        progress = Progress(State.WAITING, said.reason, said.message)
    elif read_request(asked).action is Action.RESUME:
        progress = _resuming(result.pool, status)
    else:
        progress = _suspending(result.pool, status, activity, read_request(asked).action)
    return replace(progress, details={"suspended": activity.suspended})


def _suspending(node: str, status: GrantStatus, activity: Activity, action: Action) -> Progress:
    if status.pending and status.grant.suspension:
        return Progress(State.WAITING, "Granted", f"node {node} has not finished suspending it")
    if now := status.suspended:
        wakes = activity.waiting_since is not None and now.cause.keeps_right and now.cause is not Cause.HELD
        return BUSY if wakes and action is Action.SUSPEND else Progress(State.APPLIED)
    if (answer := status.answer) and answer.status != "True":
        return Progress(State.REFUSED, answer.reason, answer.message)
    if action is Action.HOLD:
        return Progress(State.REFUSED, "Replaced", "someone has resumed it since")
    return BUSY


def _resuming(node: str, status: GrantStatus) -> Progress:
    if status.pending:
        return Progress(State.WAITING, "Granted", f"node {node} has not finished resuming it")
    if not status.suspended:
        return Progress(State.APPLIED)
    # The controller asks a node again that has refused to resume a slice.
    if cause := status.wake_delay or refusal_to_resume(status):
        return Progress(State.WAITING, cause.reason, cause.message)
    return UNANSWERED


def _number(text: str) -> int:
    with suppress(BadInput):
        return read_request(text).number
    return 0
