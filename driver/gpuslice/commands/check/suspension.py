"""Warns of a GPUQueue's policy that would do nothing, and of a pod that its queue could not suspend."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import pod_option
from gpuslice.api.names import MEMORY, QUEUE
from gpuslice.api.quantity import format_quantity, whole
from gpuslice.api.queue import GPUQueue, IdlePolicy, ReclaimPolicy
from gpuslice.api.resource import ClaimSpec, ResourceClaimTemplate
from gpuslice.cel.errors import shown, suggestion
from gpuslice.commands.check.documents import Document
from gpuslice.commands.check.inventory import Inventory
from gpuslice.commands.check.manifests import Manifest, objects_in
from gpuslice.commands.check.topology import pods_in
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.scheduling.quota.policies import read_idle, read_reclaim
from gpuslice.scheduling.quota.tree import QueueTree

_POLICIES: dict[str, type[msgspec.Struct]] = {"idle": IdlePolicy, "reclaim": ReclaimPolicy}
_FORMS = {
    "idle": "{after: 30m, action: suspend}, where the action is warn, suspend or evict",
    "reclaim": "{action: suspend, evictAfter: 1h}, where the action is evict or suspend",
}


def policy_warnings(documents: Iterable[Document]) -> Iterator[str]:
    for item, origin in _objects(documents):
        for mistake in _policy_mistakes(mapping(item, "spec")) if item["kind"] == "GPUQueue" else ():
            yield _warning(item, origin, mistake)


def memory_limit_warnings(
    documents: Iterable[Document], manifests: Iterable[Manifest], inventory: Inventory, namespace: str
) -> Iterator[str]:
    """Goes by the cluster's queues, if the user may list them, and by those in the files."""
    objects, queues = list(_objects(documents)), dict(inventory.queues)
    for item in (each for each, _ in objects if each["kind"] == "GPUQueue"):
        with suppress(msgspec.ValidationError):
            queue = convert(item, GPUQueue)
            queues[queue.key] = queue
    try:
        tree = QueueTree(queues.values())
    except BadInput:  # The API server will name the field.
        return
    templates = {e.name: e.typed.spec.spec for e in manifests if isinstance(e.typed, ResourceClaimTemplate)}
    for item, origin in objects if any(map(tree.suspends, tree.specs)) else ():
        where = str(mapping(item, "metadata").get("namespace") or namespace or "default")
        labels = found.metadata.labels if (found := inventory.namespaces.get(where)) else {}
        for pod in pods_in(item, templates):
            with suppress(BadInput):  # Its verdict, or the controller, says what is wrong.
                name = tree.queue_of(where, labels, pod_option(pod, QUEUE))
                if tree.suspends(name) and (mistake := _too_small(pod, templates)):
                    yield _warning(item, origin, f"GPUQueue {name} suspends slices, but {mistake}")


def _objects(documents: Iterable[Document]) -> Iterator[tuple[dict[str, Any], str]]:
    return ((item, each.origin) for each in documents for item in objects_in(each.data, each.origin))


def _warning(item: dict[str, Any], origin: str, mistake: str) -> str:
    return f"{item['kind']} {mapping(item, 'metadata').get('name', '')} ({origin}): warning: {mistake}"


def _policy_mistakes(spec: dict[str, Any]) -> Iterator[str]:
    for field, struct in _POLICIES.items():
        if spec.get(field) is None:
            continue
        known = [each.encode_name for each in msgspec.structs.fields(struct)]
        for key in (each for each in mapping(spec, field) if each not in known):
            yield f"{field} has no field {shown(key)}{suggestion(str(key), known) or ': remove it'}"
        try:
            policy = msgspec.convert(spec[field], struct)
            if isinstance(policy, ReclaimPolicy):
                read_reclaim(policy)
                if policy.evict_after and policy.action != "suspend":
                    yield "reclaim.evictAfter does nothing unless reclaim.action is suspend: set that"
            elif isinstance(policy, IdlePolicy):
                read_idle("", policy)
                if (policy.oversubscription != 1 or policy.turn) and policy.action != "suspend":
                    yield "only suspended slices can take turns: set idle.action to suspend"
        except msgspec.ValidationError as error:
            yield f"{field} is not valid ({error}): write it like {_FORMS[field]}"
        except BadInput as error:
            yield str(error)


def _too_small(pod: Pod, templates: Mapping[str, ClaimSpec]) -> str:
    """Compares the pod's slices with its most generous memory limit, so that it is never wrong to warn."""
    specs = (templates.get(each.resource_claim_template_name) for each in pod.spec.resource_claims)
    requests = (request.exactly for spec in specs if spec for request in spec.devices.requests)
    size = sum(whole(each.capacity.requests.get(MEMORY, 0)) * (each.count or 1) for each in requests if each)
    own = [(each.resources.limits or {}).get("memory") for each in pod.spec.containers]
    limits = [max(whole(each or 0) for each in own)] if own and all(own) else []
    limits += [whole(each) for each in [(pod.spec.resources.limits or {}).get("memory")] if each]
    if not limits or min(limits) > size:
        return ""
    return (
        f"its memory limit of {format_quantity(min(limits))} has no room for the GPU state of a full "
        f"slice, so it may keep its GPU: allow {format_quantity(size)} more than the program needs"
    )
