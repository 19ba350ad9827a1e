"""Makes one request of several claims, and waits for all their results at once."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from gpuslice.api.resizing import Resize
from gpuslice.api.resource import ResourceClaim
from gpuslice.commands.resize.claims import request_resize, resize_progress
from gpuslice.commands.resize.progress import DELETED, UNANSWERED, Progress, State, wait_for_result
from gpuslice.kube.client import Client
from gpuslice.kube.errors import NotFound
from gpuslice.kube.kinds import CLAIMS


@dataclass
class Request:
    claim: ResourceClaim
    asked: str
    withdrawn: list[str]
    """The parts of an earlier request, still waiting, that this one has cancelled."""
    progress: Progress


async def request_all(client: Client, claims: Iterable[ResourceClaim], wanted: Resize) -> list[Request]:
    return await request_each(claims, str(wanted), lambda claim: request_resize(client, claim, wanted))


async def request_each(
    claims: Iterable[ResourceClaim],
    wanted: str,
    write: Callable[[ResourceClaim], Awaitable[tuple[str, list[str]]]],
) -> list[Request]:
    """A claim that has gone meanwhile, with its pod, does not keep the others from being asked."""
    requests = []
    for claim in claims:
        try:
            requests.append(Request(claim, *await write(claim), Progress(State.REQUESTED)))
        except NotFound:
            requests.append(Request(claim, wanted, [], DELETED))
    return requests


async def wait_for_all(
    client: Client,
    requests: Sequence[Request],
    timeout: float,
    on_wait: Callable[[Request], None],
    progress_of: Callable[[str, str, Collection[ResourceClaim]], Progress] = resize_progress,
) -> None:
    """Updates the progress of these requests, of one namespace, until none waits or the time is up."""
    for request in requests:
        if request.progress.state is State.REQUESTED:
            request.progress = UNANSWERED

    def read_progress(claims: Collection[ResourceClaim]) -> Progress:
        by_uid = {claim.metadata.uid: [claim] for claim in claims}
        for each in requests:
            if each.progress.state is State.WAITING:
                uid = each.claim.metadata.uid
                each.progress = progress_of(uid, each.asked, by_uid.get(uid, ()))
        waiting = [each for each in requests if each.progress.state is State.WAITING]
        for each in waiting:
            on_wait(each)
        return UNANSWERED if waiting else Progress(State.APPLIED)

    meta = requests[0].claim.metadata
    fields = f"metadata.name={meta.name}" if len(requests) == 1 else ""
    await wait_for_result(
        client, CLAIMS, meta.namespace, read_progress, timeout, lambda _: None, fields=fields
    )
