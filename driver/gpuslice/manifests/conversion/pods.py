"""Turns one pod, or pod template, into one that claims its GPUs. Its argument is never modified."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.names import DRIVER
from gpuslice.cel.errors import shown
from gpuslice.manifests.conversion import extended_resources, fractions, schedulers
from gpuslice.manifests.conversion.cards import Card
from gpuslice.manifests.conversion.extended_resources import SECTIONS, Reading, is_converted, mapping
from gpuslice.manifests.conversion.gpu_request import GpuRequest, template_name

MOST_CLAIMS = 32


@dataclass(frozen=True, slots=True)
class Options:
    device_class: str = DRIVER
    gpu_memory: int = 0
    """The bytes of which a percentage of memory is taken. It outranks `cards`."""
    cards: Iterable[Card] = ()
    """The cluster's kinds of GPU. They are read only for a percentage or a fraction, and for each anew."""


@dataclass(frozen=True, slots=True)
class Converted:
    pod: dict[str, Any]
    requests: dict[str, GpuRequest]
    """The pod's GPU requests, by the name of the template that must exist for each."""
    notes: tuple[str, ...]
    enlarged: tuple[str, ...] = ()
    """Those of the notes which say that less than a GPU became a whole one."""


@dataclass(eq=False, slots=True)
class _Claim:
    request: GpuRequest
    since: int
    """The position of the first container that keeps it for itself."""
    name: str = ""


def asks_for_gpus(pod: dict[str, Any]) -> bool:
    """Returns whether the pod has a resource or an annotation that is converted. It never raises."""
    lists = (mapping(pod, "spec").get(key) for key in ("initContainers", "containers"))
    return bool(fractions.asked_in(mapping(pod.get("metadata"), "annotations"))) or any(
        is_converted(name) and amount not in (None, 0, "0")
        for containers in lists
        if isinstance(containers, list)
        for container in containers
        for section in SECTIONS
        for name, amount in mapping(mapping(container, "resources"), section).items()
    )


def containers_of(pod: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the containers in the order of starting. Raises `BadInput`."""
    spec = mapping(pod, "spec")
    return [*_entries(spec, "initContainers"), *_entries(spec, "containers")]


def convert_pod(
    pod: dict[str, Any], owner: str, options: Options, *, keep_volcano: bool = False
) -> Converted | None:
    """Returns the converted pod, or None if there is nothing to convert.

    Templates are named after `owner`. Raises `BadInput`, which is `Unconvertible` if the pod may be right
    for the stack that it was written for. `keep_volcano` says that the pod's owner needs that scheduler.
    """
    annotations, containers = mapping(pod.get("metadata"), "annotations"), containers_of(pod)
    cards = (Card("", options.gpu_memory),) if options.gpu_memory else options.cards
    ignored = [name for name in annotations if is_converted(name)]
    if readings := _read(containers, annotations, cards):
        ignored += fractions.asked_in(annotations)
    else:
        first = len(_entries(mapping(pod, "spec"), "initContainers"))
        readings = fractions.read_fractions(annotations, containers, first, cards)
    if not readings:
        return None

    notes, enlarged = list[str](), list[str]()
    for at, reading in readings.items():
        notes += (f"{_named(containers[at])}: {note}" for note in reading.notes)
        enlarged += (f"{_named(containers[at])}: {note}" for note in reading.enlarged)
    requests = {at: reading.requests for at, reading in readings.items()}
    every = [each for its in requests.values() for each in its]
    whole = any(not (each.memory or each.profile) for each in every)
    dropped = list(_ignored_notes(annotations, ignored, whole))
    enlarged += dropped if whole else ()
    schedulers.check_admissible(pod.get("metadata"), every)

    by_volcano = any(name.startswith("volcano.sh/") for each in containers for name in _resource_names(each))
    plain, left_scheduler = schedulers.without_scheduler(pod, by_volcano=by_volcano and not keep_volcano)
    plain = _with_containers(
        _without_annotations(plain),
        [_without_resources(each) if at in readings else each for at, each in enumerate(containers)],
    )
    claiming = with_claims(plain, requests, owner, options.device_class)
    notes += (*dropped, *claiming.notes, *left_scheduler)
    notes += schedulers.mark_notes(pod.get("metadata"), options.device_class)
    notes += extended_resources.annotation_notes(annotations)
    return Converted(claiming.pod, claiming.requests, tuple(notes), tuple(enlarged))


def with_claims(
    pod: dict[str, Any], requests: Mapping[int, Sequence[GpuRequest]], owner: str, device_class: str = DRIVER
) -> Converted:
    """Returns the pod with claims for these requests, which are by position in `containers_of`.

    Nothing else changes, and a claim that the container already has is not added again. Raises `BadInput`.
    """
    spec, containers = mapping(pod, "spec"), containers_of(pod)
    init_containers, notes = _entries(spec, "initContainers"), []
    _check_number(sum(map(len, requests.values())))
    run_once = {
        at
        for at, each in enumerate(init_containers)
        if at in requests and each.get("restartPolicy") != "Always"
    }
    held = {
        at: [_Claim(request, at) for request in its] for at, its in requests.items() if at not in run_once
    }
    claims = [claim for its in held.values() for claim in its]
    for at in sorted(run_once, key=lambda at: -max((each.memory for each in requests[at]), default=0)):
        before = len(claims)
        held[at] = [
            claim for request in requests[at] for claim in _reuse(request, at, claims, len(containers))
        ]
        if 0 < before < len(claims):
            notes.append(
                f"{_named(containers[at])} needs more than the containers after it, "
                "and the pod holds that for as long as it runs"
            )
        _check_number(len(claims))

    entries, templates = _entries(spec, "resourceClaims"), {}
    taken = {str(each.get("name")) for each in entries}
    for at, its in held.items():
        for claim in (each for each in its if not each.name):
            templates[name := template_name(owner, claim.request, device_class)] = claim.request
            claim.name = _name(name, containers[at], entries, taken, {each.name for each in claims})
        containers[at] = _claiming(containers[at], [each.name for each in its])

    pod = _with_containers(pod, containers)
    if entries:
        pod["spec"]["resourceClaims"] = entries
    return Converted(pod, templates, tuple(notes))


def _with_containers(pod: dict[str, Any], containers: list[dict[str, Any]]) -> dict[str, Any]:
    spec = mapping(pod, "spec")
    first = len(_entries(spec, "initContainers"))
    lists = {"containers": containers[first:], "initContainers": containers[:first]}
    return pod | {"spec": spec | {key: its for key, its in lists.items() if its}}


def _entries(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = parent.get(key) or []
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise BadInput(f"its {key} is not a list of mappings: begin each entry with `- name:`")
    return list(found)


def _read(
    containers: list[dict[str, Any]], annotations: dict[str, Any], cards: Iterable[Card]
) -> dict[int, Reading]:
    """Returns what the containers' resources ask for, by each one's position."""
    readings: dict[int, Reading] = {}
    for at, container in enumerate(containers):
        try:
            reading = extended_resources.read_container(container, annotations, cards)
        except BadInput as error:
            raise type(error)(f"{_named(container)}: {error}") from None
        if reading:
            readings[at] = reading
            _check_number(sum(len(each.requests) or 1 for each in readings.values()))
    return readings


def _ignored_notes(annotations: dict[str, Any], names: list[str], whole: bool) -> Iterator[str]:
    """Yields a note on each annotation that looks like an amount, but was none to the old stack either."""
    for name in names[:MOST_CLAIMS]:
        fix = "write it under limits" if is_converted(name) else "ask by it or by resources, not by both"
        effect = "sets nothing, so the pod gets a whole GPU" if whole else "sets nothing"
        yield f"the annotation {name[:120]}: {shown(annotations[name])} is dropped. It {effect}: {fix}"


def _named(container: dict[str, Any]) -> str:
    return f"container {shown(container.get('name'))}"


def _check_number(claims: int) -> None:
    if claims > MOST_CLAIMS:
        raise BadInput(f"its containers need over {MOST_CLAIMS} claims: split the pod")


def _reuse(request: GpuRequest, at: int, claims: list[_Claim], never: int) -> list[_Claim]:
    """Returns the claims for an init container, which reuses the devices of containers that start later.

    The device plugin does the same. What those do not cover is added to `claims`, where other init containers
    find it.
    """
    free = [each for each in claims if each.since > at and each.request.profile == request.profile]
    free.sort(key=lambda each: (each.request != request, not each.request.memory, each.request.count))
    large = [each for each in free if _has_room(each.request, request)]
    if enough := [each for each in large if each.request.count >= request.count]:
        return enough[:1]
    # Only whole devices add up: slices of two claims may lie on one GPU.
    chosen, lacking = [], request.count
    for claim in reversed(large):
        if lacking > 0 and not claim.request.memory:
            chosen.append(claim)
            lacking -= claim.request.count
    if lacking > 0:
        claims.append(_Claim(replace(request, count=lacking), never))
        chosen.append(claims[-1])
    return chosen


def _has_room(held: GpuRequest, wanted: GpuRequest) -> bool:
    """Returns whether a device of `held` has the memory for one of `wanted`, whatever the card."""
    if not held.memory or (held.memory, held.on_larger_cards) == (wanted.memory, wanted.on_larger_cards):
        return True
    return 0 < max([wanted.memory, *(memory for _, memory in wanted.on_larger_cards)]) <= held.memory


def _name(
    template: str, container: dict[str, Any], entries: list[dict[str, Any]], taken: set[str], used: set[str]
) -> str:
    """Returns the name of the pod's entry for a claim, and adds the entry unless the container has it.

    The container has it when the old manifest is applied again over what was converted.
    """
    listed = [each.get("name") for each in _entries(mapping(container, "resources"), "claims")]
    for entry in entries:
        name = str(entry.get("name"))
        if entry.get("resourceClaimTemplateName") == template and name in listed and name not in used:
            return name
    name = next(
        each for number in count(1) if (each := f"gpu-{number}" if number > 1 else "gpu") not in taken
    )
    taken.add(name)
    entries.append({"name": name, "resourceClaimTemplateName": template})
    return name


def _resource_names(container: dict[str, Any]) -> list[str]:
    resources = mapping(container, "resources")
    return [name for section in SECTIONS for name in mapping(resources, section) if is_converted(name)]


def _without_resources(container: dict[str, Any]) -> dict[str, Any]:
    resources, gone = (
        mapping(container, "resources"),
        {*_resource_names(container), extended_resources.PRIORITY},
    )
    for section in SECTIONS:
        resources = _less(resources, section, [name for name in mapping(resources, section) if name in gone])
    return container | {"resources": resources}


def _claiming(container: dict[str, Any], names: list[str]) -> dict[str, Any]:
    resources = dict(mapping(container, "resources"))
    listed = _entries(resources, "claims")
    if added := [{"name": name} for name in names if all(each.get("name") != name for each in listed)]:
        resources["claims"] = listed + added
    return container | {"resources": resources}


def _without_annotations(pod: dict[str, Any]) -> dict[str, Any]:
    """Returns the pod without the old annotations, which would look as if editing them did something."""
    metadata = mapping(pod, "metadata")
    gone = [
        name
        for name in mapping(metadata, "annotations")
        if name in extended_resources.ANNOTATIONS or is_converted(name) or fractions.is_read(name)
    ]
    if not gone:
        return pod
    kept = _less(metadata, "annotations", gone)
    return pod | {"metadata": kept} if kept else _less(pod, "metadata", ["annotations"])


def _less(parent: dict[str, Any], key: str, gone: list[str]) -> dict[str, Any]:
    """Returns `parent` without those entries under `key`, and without `key` if nothing is left there."""
    if not gone:
        return parent
    kept = {name: value for name, value in parent[key].items() if name not in gone}
    return parent | {key: kept} if kept else {name: value for name, value in parent.items() if name != key}
