"""Writes a request in a claim's annotation, and reads how far the claim's slices have followed it."""

from collections.abc import Callable
from dataclasses import replace

from gpuslice.api.errors import GpusliceError
from gpuslice.api.grant import GrantStatus, grant_status_of
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim, Result
from gpuslice.commands.resize.progress import DELETED, Progress, State
from gpuslice.commands.top.snapshot import held_results
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict
from gpuslice.kube.kinds import CLAIMS

_ATTEMPTS = 10
_WORST_FIRST = (State.REFUSED, State.WAITING, State.APPLIED)


def may_be_ours(claim: ResourceClaim) -> bool:
    return claim.status.allocation is None or bool(held_results(claim))


def grant_statuses(claim: ResourceClaim) -> list[GrantStatus]:
    return [each for result in held_results(claim) if (each := grant_status_of(claim, result))]


async def annotate(
    client: Client, claim: ResourceClaim, key: str, text_for: Callable[[ResourceClaim], str]
) -> tuple[str, ResourceClaim]:
    """Returns the text that was written, and the claim as it was just before."""
    meta = claim.metadata
    for _ in range(_ATTEMPTS):
        text = text_for(claim)
        change = {"resourceVersion": claim.metadata.resource_version, "annotations": {key: text}}
        try:
            await client.patch(CLAIMS, meta.name, {"metadata": change}, meta.namespace)
        except Conflict:
            claim = await client.get(CLAIMS, meta.name, meta.namespace)
            if claim.metadata.uid != meta.uid:
                break
        except ApiError as error:
            if "cannot patch resource" not in str(error):  # An admission policy gives a cause of its own.
                raise
            raise GpusliceError(
                f"you may not change claim {claim.key}: ask for the role `edit` in namespace {meta.namespace}"
            ) from None
        else:
            return text, claim
    raise GpusliceError(f"claim {claim.key} changed while the request was being written: try again")


def claim_progress(
    claim: ResourceClaim | None,
    key: str,
    asked: str,
    of_slice: Callable[[Result, GrantStatus | None], Progress],
) -> Progress:
    """Returns a refusal of any slice, or else what any slice still waits for, with the sizes in force."""
    if claim is None:
        return DELETED
    if claim.metadata.annotations.get(key) != asked:
        return Progress(State.REFUSED, "Replaced", f"someone has changed the claim's {key} since")
    if not claim.status.allocation:
        return Progress(State.WAITING, "Unallocated", "the claim is not allocated yet")
    statuses = [(result, grant_status_of(claim, result)) for result in held_results(claim)]
    if not statuses:
        return Progress(State.REFUSED, "Refused", f"the claim holds no GPU from {DRIVER}")
    worst = min((of_slice(*each) for each in statuses), key=lambda each: _WORST_FIRST.index(each.state))
    slices = [
        {
            "request": result.request,
            "node": result.pool,
            "device": result.device,
            "memory": status.in_force.memory,
            "compute": status.in_force.compute,
            "limit": status.in_force.limit,
        }
        for result, status in statuses
        if status
    ]
    return replace(worst, details={**worst.details, "slices": slices})
