"""Finds the claims that a command is to change. For a resize, it also says what later pods will get."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeVar

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.meta import Object
from gpuslice.api.names import CONVERTED, DRIVER, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT, SLICE_MEMORY
from gpuslice.api.resource import ResourceClaim
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.resize.annotations import may_be_ours
from gpuslice.commands.targets.arguments import Target
from gpuslice.commands.targets.discovery import discover
from gpuslice.commands.targets.ownership import find_owned
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.kinds import CLAIMS, PODS, Kind

T = TypeVar("T", bound=Object)

_ANNOTATIONS = (SLICE_MEMORY, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT)


@dataclass
class Selection:
    is_resize: bool
    """A size is for one claim of each pod. Any other request is for all of a pod's claims."""
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


async def select_claims(
    client: Client, namespace: str, targets: Sequence[Target], labels: str = "", *, is_resize: bool = True
) -> Selection:
    """Selects by `targets`, or by the pods' `labels`.

    Raises `BadInput` if any target is unclear, so that either all are changed or none.
    """
    selection, reader = Selection(is_resize), ClusterReader(client)
    kinds = await discover(client) if any(each.is_owner for each in targets) else None
    for target in targets:
        if kinds and target.is_owner:
            owned = await find_owned(reader, kinds, namespace, target)
            root, claims = owned.root, await reader.list_all(CLAIMS, namespace)
            selection.notes += owned.notes
            if not (held := _add_pods(selection, str(root), owned.live_pods, claims)):
                raise GpusliceError(
                    f"{root} has no pod with a claim now: `gpuslice why {root.reference}` says why"
                )
            later = f"a pod that {root} makes later"
        else:
            found, pod = await _find_claims(client, namespace, target)
            if pod and is_resize and len(found) > 1:
                choices = " or ".join(f"claim/{each.metadata.name}" for each in found)
                raise BadInput(f"pod {pod.key} has several claims: name one, as {choices}")
            selection.claims |= {claim.key: claim for claim in found}
            held, later = (
                [(pod, found[0])] if pod and pod.metadata.owner else [],
                f"a pod that replaces {target.name}",
            )
        _add_later_sizes(selection, later, held)
    if labels:
        pods, subject = await _labelled(reader, namespace, labels), f"the selector {labels}"
        if not (held := _add_pods(selection, subject, pods, await reader.list_all(CLAIMS, namespace))):
            raise GpusliceError(f"no pod of {subject} has a claim yet: `gpuslice why` says why")
        _add_later_sizes(
            selection, "a pod that replaces one", [each for each in held if each[0].metadata.owner]
        )
    return selection


async def _find_claims(
    client: Client, namespace: str, target: Target
) -> tuple[list[ResourceClaim], Pod | None]:
    """Returns the claims of gpuslice, at least one, that NAME, pod/NAME or claim/NAME stands for."""
    word, name = target
    if target.is_node:
        raise BadInput(
            f"{word}/{name} has no slice of its own: name a pod, a claim, or what owns pods, as in job/NAME"
        )
    pod = None if target.is_claim else await _get(client, PODS, name, namespace)
    claim = None if target.is_pod else await _get(client, CLAIMS, name, namespace)
    if pod:
        names = sorted(key.partition("/")[2] for key in pod.claim_keys)
        its = [await _get(client, CLAIMS, each, namespace) for each in names]
        found = [each for each in its if each and may_be_ours(each)]
        if claim and [each.key for each in found] != [claim.key]:
            raise BadInput(f"{name} is both a pod and a claim: write pod/{name} or claim/{name}")
        if not found and pod.spec.resource_claims and not pod.spec.node_name:
            raise GpusliceError(f"pod {pod.key} has no claim yet: see its events, and try again")
        if not found:
            raise BadInput(f"pod {pod.key} holds no GPU from {DRIVER}: name one that does")
        return found, pod
    if claim is None:
        raise BadInput(
            f"namespace {namespace} has no {word or 'pod or claim'} {name}: check the name, and -n"
        )
    if not may_be_ours(claim):
        raise BadInput(f"claim {claim.key} holds no GPU from {DRIVER}: name one that does")
    return [claim], None


async def _get(client: Client, kind: Kind[T], name: str, namespace: str) -> T | None:
    with suppress(NotFound):
        return await client.get(kind, name, namespace)
    return None


async def _labelled(reader: ClusterReader, namespace: str, labels: str) -> list[Pod]:
    try:
        pods = await reader.list_all(PODS, namespace, labels=labels)
    except ApiError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        raise BadInput(f"-l {labels[:80]!r} is not a label selector: write one such as app=web") from None
    if live := [pod for pod in pods.values() if not (pod.finished or pod.metadata.deletion_timestamp)]:
        return live
    raise BadInput(f"no live pod in namespace {namespace} matches {labels[:80]}: check the labels, and -n")


def _add_pods(
    selection: Selection, subject: str, pods: Sequence[Pod], claims: Mapping[str, ResourceClaim]
) -> list[tuple[Pod, ResourceClaim]]:
    """Adds the pods' claims, and returns each with its pod."""
    entries = [(pod, name, claims.get(key)) for pod in pods for name, key in _claim_keys(pod)]
    # A claim that is not allocated may be anyone's, but another pod's claim of the same name tells.
    foreign = {name for _, name, claim in entries if claim and not may_be_ours(claim)}
    foreign -= {
        name for _, name, claim in entries if claim and claim.status.allocation and may_be_ours(claim)
    }
    held = [
        (pod, claim) for pod, name, claim in entries if claim and name not in foreign and may_be_ours(claim)
    ]
    first: dict[str, ResourceClaim] = {}
    for pod, claim in held:
        if (other := first.setdefault(pod.key, claim)) is not claim and selection.is_resize:
            raise BadInput(
                f"the pods of {subject} have several claims each: name those to resize, as "
                f"claim/{other.metadata.name} or claim/{claim.metadata.name}"
            )
    early = {
        pod.metadata.name
        for pod, name, claim in entries
        if not (claim or name in foreign or pod.key in first)
    }
    if pods and not (held or early):
        raise BadInput(f"the pods of {subject} hold no GPU from {DRIVER}: name what does")
    selection.claims |= {claim.key: claim for _, claim in held}
    if early:
        selection.notes.append(
            f"left out {pluralize(len(early), 'pod')} with no claim yet: {join_names(early)}"
        )
    return held


def _add_later_sizes(selection: Selection, subject: str, held: Sequence[tuple[Pod, ResourceClaim]]) -> None:
    if selection.is_resize:
        selection.notes += dict.fromkeys(f"{subject} {_later_size(pod, claim)}" for pod, claim in held)


def _claim_keys(pod: Pod) -> Iterator[tuple[str, str]]:
    """Yields each entry of spec.resourceClaims with its claim's key, which is no claim's until it is made."""
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        yield entry.name, f"{pod.metadata.namespace}/{entry.resource_claim_name or made.get(entry.name, '')}"


def _later_size(pod: Pod, claim: ResourceClaim) -> str:
    name = next(name for name, key in _claim_keys(pod) if key == claim.key)
    template = next(
        each for each in pod.spec.resource_claims if each.name == name
    ).resource_claim_template_name
    if not template:
        return f"names claim {claim.metadata.name} too, and so gets the new size"
    if CONVERTED not in pod.metadata.labels:
        fix = f"name another ResourceClaimTemplate than {template}"
    elif present := [key for key in _ANNOTATIONS if key in pod.metadata.annotations]:
        fix = f"edit {' or '.join(present)}"
    else:
        fix = "edit the GPU request"
    return f"gets the old size: to change that, {fix} in the pod template"
