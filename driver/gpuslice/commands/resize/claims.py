"""Requests a claim's resize, and reads the result."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuslice.api.errors import BadInput
from gpuslice.api.grant import GRANTED, GrantStatus, SliceSize
from gpuslice.api.names import RESIZE
from gpuslice.api.resizing import Resize, read_resize
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.commands.resize.annotations import annotate, claim_progress, grant_statuses
from gpuslice.commands.resize.progress import UNANSWERED, Progress, State
from gpuslice.kube.client import Client


async def request_resize(client: Client, claim: ResourceClaim, wanted: Resize) -> tuple[str, list[str]]:
    """Writes the request, and returns it as written, with the parts of an earlier one that it cancels."""

    def text_for(claim: ResourceClaim) -> str:
        answered = (each.grant.asked for each in grant_statuses(claim))
        earlier = map(_read, (claim.metadata.annotations.get(RESIZE, ""), *answered))
        return str(replace(wanted, attempt=max(each.attempt for each in earlier) + 1))

    text, before = await annotate(client, claim, RESIZE, text_for)
    return text, _withdrawn(before, wanted)


def resize_progress(uid: str, asked: str, claims: Collection[ResourceClaim]) -> Progress:
    """Returns the request's progress: a refusal of any slice, or else what any slice still waits for."""
    claim = next((each for each in claims if each.metadata.uid == uid), None)
    return claim_progress(claim, RESIZE, asked, partial(_of_slice, asked))


def _of_slice(asked: str, result: Result, grant_status: GrantStatus | None) -> Progress:
    granted = grant_status.condition(GRANTED) if grant_status and grant_status.grant.asked == asked else None
    if grant_status is None or granted is None:
        return UNANSWERED
    if granted.status != "True":
        state = State.REFUSED if granted.reason == "Refused" else State.WAITING
        return Progress(state, granted.reason, granted.message)
    if grant_status.pending:
        return Progress(
            State.WAITING, "Granted", f"it is granted, and node {result.pool} has not applied it yet"
        )
    # If nothing needed changing, a refusal found there belongs to an earlier request.
    answer = grant_status.answer
    if answer and answer.status != "True" and not _satisfies(grant_status.in_force, _read(asked)):
        return Progress(State.REFUSED, answer.reason, answer.message)
    return Progress(State.APPLIED)


def _satisfies(size: SliceSize, wanted: Resize) -> bool:
    return (
        wanted.memory in (None, size.memory)
        and wanted.compute in (None, size.compute)
        and wanted.limit in (None, size.limit or ALL_COMPUTE)
    )


def _withdrawn(claim: ResourceClaim, wanted: Resize) -> list[str]:
    """Returns the parts of a request that is still waiting which `wanted` does not mention."""
    text = claim.metadata.annotations.get(RESIZE, "")
    now, earlier = resize_progress(claim.metadata.uid, text, [claim]), _read(text)
    if now.state is not State.WAITING or now.reason == "Granted":
        return []
    return [
        str(Resize(**{name: getattr(earlier, name)}))
        for name in ("memory", "compute", "limit")
        if getattr(earlier, name) and not getattr(wanted, name)
    ]


def _read(text: str) -> Resize:
    with suppress(BadInput):
        return read_resize(text)
    return Resize()
