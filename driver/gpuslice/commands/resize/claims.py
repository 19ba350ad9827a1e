"""Finds the claim that a user means, requests its resize, and reads the result."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.grant import GRANTED, GrantStatus, SliceSize, grant_status_of
from gpuslice.api.meta import Object
from gpuslice.api.names import DRIVER, RESIZE
from gpuslice.api.resizing import Resize, read_resize
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.commands.resize.progress import UNANSWERED, Progress, State
from gpuslice.commands.targets.arguments import Target
from gpuslice.kube.client import Client
from gpuslice.kube.errors import Conflict, NotFound
from gpuslice.kube.kinds import CLAIMS, PODS, Kind

T = TypeVar("T", bound=Object)

DELETED = Progress(State.REFUSED, "Deleted", "the claim has been deleted")

_ATTEMPTS = 10


async def find_claim(client: Client, namespace: str, target: Target) -> tuple[ResourceClaim, Pod | None]:
    """Returns the claim that NAME, pod/NAME or claim/NAME stands for, and that pod.

    Raises `BadInput` unless that is exactly one claim of gpuslice.
    """
    word, name = target
    if target.is_node:
        raise BadInput(
            f"{word}/{name} cannot be resized: name a pod, a claim, or what owns pods, as in job/NAME"
        )
    pod = None if target.is_claim else await _get(client, PODS, name, namespace)
    claim = None if target.is_pod else await _get(client, CLAIMS, name, namespace)
    if pod:
        found = await _gpu_claims(client, pod)
        if claim and [each.key for each in found] != [claim.key]:
            raise BadInput(f"{name} is both a pod and a claim: write pod/{name} or claim/{name}")
        if len(found) > 1:
            choices = " or ".join(f"claim/{each.metadata.name}" for each in found)
            raise BadInput(f"pod {pod.key} has several claims: name one, as {choices}")
        if not found and pod.spec.resource_claims and not pod.spec.node_name:
            raise GpusliceError(f"pod {pod.key} has no claim yet: see its events, and try again")
        if not found:
            raise BadInput(f"pod {pod.key} holds no GPU from {DRIVER}: name one that does")
        return found[0], pod
    if claim is None:
        raise BadInput(
            f"namespace {namespace} has no {word or 'pod or claim'} {name}: check the name, and -n"
        )
    if not may_be_ours(claim):
        raise BadInput(f"claim {claim.key} holds no GPU from {DRIVER}: name one that does")
    return claim, None


async def request_resize(client: Client, claim: ResourceClaim, wanted: Resize) -> tuple[str, list[str]]:
    """Writes the request, and returns it as written, with the parts of an earlier one that it cancels."""
    meta = claim.metadata
    for _ in range(_ATTEMPTS):
        grant_statuses = [each for result in _ours(claim) if (each := grant_status_of(claim, result))]
        earlier = _read(claim.metadata.annotations.get(RESIZE, ""))
        attempts = (earlier.attempt, *(_read(each.grant.asked).attempt for each in grant_statuses))
        text = str(replace(wanted, attempt=max(attempts) + 1))
        change = {"resourceVersion": claim.metadata.resource_version, "annotations": {RESIZE: text}}
        try:
            await client.patch(CLAIMS, meta.name, {"metadata": change}, meta.namespace)
        except Conflict:
            claim = await client.get(CLAIMS, meta.name, meta.namespace)
            if claim.metadata.uid != meta.uid:
                break
        else:
            return text, _withdrawn(claim, wanted)
    raise GpusliceError(f"claim {claim.key} changed while it was being resized: try again")


def resize_progress(uid: str, asked: str, claims: Collection[ResourceClaim]) -> Progress:
    """Returns the request's progress: a refusal of any slice, or else what any slice still waits for."""
    claim = next((each for each in claims if each.metadata.uid == uid), None)
    if claim is None:
        return DELETED
    if claim.metadata.annotations.get(RESIZE) != asked:
        return Progress(State.REFUSED, "Replaced", f"someone has changed the claim's {RESIZE} since")
    if not claim.status.allocation:
        return Progress(State.WAITING, "Unallocated", "the claim is not allocated yet")
    grant_statuses = [(result, grant_status_of(claim, result)) for result in _ours(claim)]
    if not grant_statuses:
        return Progress(State.REFUSED, "Refused", f"the claim holds no GPU from {DRIVER}")
    order = (State.REFUSED, State.WAITING, State.APPLIED)
    worst = min(
        (_of_slice(asked, *each) for each in grant_statuses), key=lambda each: order.index(each.state)
    )
    slices = [
        {
            "request": result.request,
            "node": result.pool,
            "device": result.device,
            "memory": grant_status.in_force.memory,
            "compute": grant_status.in_force.compute,
            "limit": grant_status.in_force.limit,
        }
        for result, grant_status in grant_statuses
        if grant_status
    ]
    return replace(worst, details={"slices": slices})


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


async def _gpu_claims(client: Client, pod: Pod) -> list[ResourceClaim]:
    names = sorted(key.partition("/")[2] for key in pod.claim_keys)
    claims = [await _get(client, CLAIMS, name, pod.metadata.namespace) for name in names]
    return [claim for claim in claims if claim and may_be_ours(claim)]


async def _get(client: Client, kind: Kind[T], name: str, namespace: str) -> T | None:
    with suppress(NotFound):
        return await client.get(kind, name, namespace)
    return None


def may_be_ours(claim: ResourceClaim) -> bool:
    return claim.status.allocation is None or bool(_ours(claim))


def _ours(claim: ResourceClaim) -> list[Result]:
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    return [result for result in results if result.driver == DRIVER and not result.admin_access]


def _read(text: str) -> Resize:
    with suppress(BadInput):
        return read_resize(text)
    return Resize()
