"""Finds the claims that `resize` is to change, and says what becomes of the pods that come later."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.names import CONVERTED, DRIVER, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT, SLICE_MEMORY
from gpuslice.api.resource import ResourceClaim
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names, pluralize
from gpuslice.commands.resize.claims import find_claim, may_be_ours
from gpuslice.commands.targets.arguments import Target
from gpuslice.commands.targets.discovery import discover
from gpuslice.commands.targets.ownership import Owned, find_owned
from gpuslice.kube.client import Client
from gpuslice.kube.kinds import CLAIMS

_ANNOTATIONS = (SLICE_MEMORY, SLICE_COMPUTE, SLICE_COMPUTE_LIMIT)


@dataclass
class Selection:
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


async def select_claims(client: Client, namespace: str, targets: Sequence[Target]) -> Selection:
    """Raises `BadInput` if any target is unclear, so that either all are resized or none."""
    selection, reader = Selection(), ClusterReader(client)
    kinds = await discover(client) if any(each.is_owner for each in targets) else None
    for target in targets:
        if kinds and target.is_owner:
            owned = await find_owned(reader, kinds, namespace, target)
            _add_owned(selection, owned, await reader.list_all(CLAIMS, namespace))
        else:
            claim, pod = await find_claim(client, namespace, target)
            selection.claims[claim.key] = claim
            if pod and pod.metadata.owner:
                selection.notes.append(f"a pod that replaces {pod.metadata.name} {_later_size(pod, claim)}")
    return selection


def _add_owned(selection: Selection, owned: Owned, claims: Mapping[str, ResourceClaim]) -> None:
    root, pods = owned.root, owned.live_pods
    entries = [(pod, name, claims.get(key)) for pod in pods for name, key in _claim_keys(pod)]
    # A claim that is not allocated may be anyone's, but another pod's claim of the same name tells.
    foreign = {name for _, name, claim in entries if claim and not may_be_ours(claim)}
    foreign -= {
        name for _, name, claim in entries if claim and claim.status.allocation and may_be_ours(claim)
    }
    ours: dict[str, tuple[Pod, ResourceClaim]] = {}
    for pod, name, claim in entries:
        if claim is None or name in foreign or not may_be_ours(claim):
            continue
        if (other := ours.setdefault(pod.key, (pod, claim))[1]) is not claim:
            raise BadInput(
                f"the pods of {root} have several claims each: name those to resize, as "
                f"claim/{other.metadata.name} or claim/{claim.metadata.name}"
            )
    early = {
        pod.metadata.name for pod, name, claim in entries if not (claim or name in foreign or pod.key in ours)
    }
    if not ours:
        if pods and not early:
            raise BadInput(f"the pods of {root} hold no GPU from {DRIVER}: name what does")
        raise GpusliceError(f"{root} has no pod with a claim now: `gpuslice why {root.reference}` says why")
    selection.claims |= {claim.key: claim for _, claim in ours.values()}
    selection.notes += owned.notes
    if early:
        selection.notes.append(
            f"left out {pluralize(len(early), 'pod')} with no claim yet: {join_names(early)}"
        )
    fates = dict.fromkeys(_later_size(pod, claim) for pod, claim in ours.values())
    selection.notes += (f"a pod that {root} makes later {fate}" for fate in fates)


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
