"""Works out from a gang's annotations which of its members must, or would like to, share a domain.

These sets nest: the gang, then a pod set, then each layer of its slices. Nothing is remembered, since the
members that run show which domains were chosen.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.names import GANG_SIZE, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from gpuslice.api.owners import deployment_of, is_rolling_out
from gpuslice.api.pod_options import gang_of
from gpuslice.api.topology import (
    SET_GROUP,
    SET_PREFERRED,
    SET_REQUIRED,
    SLICE_REQUIRED,
    PodSetTopology,
    PodTopology,
    first_index,
    job_index,
    position_of,
    read_topology,
)
from gpuslice.cel.errors import shown
from gpuslice.scheduling.cluster.domains import Domains
from gpuslice.scheduling.cluster.labels import Indices
from gpuslice.scheduling.outcomes import InvalidReason, InvalidRequest

_SETTING = "controller.gangs.topologyLabel"


class UnitId(NamedTuple):
    group: int
    number: int
    """The place in that group."""


@dataclass(slots=True, eq=False)
class Colocation:
    """Holds members that are to share one domain of a level."""

    subject: str
    """What to call them in a message."""
    depth: int
    required: bool
    is_slice: bool = False
    units: list[UnitId] = field(default_factory=list)
    """The units to place that are in none of its parts."""
    parts: list[list["Colocation"]] = field(default_factory=list)
    """The colocations within it, in batches of interchangeable ones."""
    counts: Counter[int] = field(default_factory=Counter)
    """All its units to place, by group."""
    pinned: list[int] = field(default_factory=list)
    """The rows of those of them that have no choice of node."""
    running: list[int] = field(default_factory=list)
    """The rows of its members that were placed earlier."""

    def batches(self) -> Iterator[list["Colocation"]]:
        """Yields the batches within it, inner ones first, looking into only the first of each."""
        for batch in self.parts:
            yield from batch[0].batches()
            yield batch


@dataclass(frozen=True, slots=True)
class Participant:
    """Describes a member of the gang, whether it is to be placed or was placed earlier."""

    pod: Pod
    has_gpus: bool
    unit: UnitId | None
    """The unit that it is in, or None if it was placed earlier."""
    row: int | None
    """The row of its node, if it has one or no other will do."""


@dataclass(frozen=True, slots=True)
class GangTopology:
    """Holds what a gang asks of the topology."""

    domains: Domains
    root: Colocation = field(default_factory=lambda: Colocation("", 0, True))
    """The whole gang in the whole cluster. It has no parts if the gang names no level."""
    unconstrained: bool = False
    ignored: str = ""
    """A warning about a preference that cannot be followed."""

    @property
    def levels(self) -> list[Indices]:
        """Returns the levels, as the nodes' domains, of which the gang is to span as few as it can."""
        return [] if self.unconstrained else self.domains.levels

    @property
    def requires(self) -> bool:
        return any(batch[0].required for batch in self.root.batches())

    @property
    def prefers(self) -> bool:
        return any(not batch[0].required for batch in self.root.batches())


class _Step(NamedTuple):
    """Identifies a colocation among those within its parent."""

    subject: str
    depth: int
    required: bool
    pod_set: PodSetTopology | None = None
    slice: int | None = None


def read_colocations(domains: Domains, everyone: Sequence[Participant], required: str = "") -> GangTopology:
    """Returns what the gang asks, or raises `InvalidRequest`. The members to place must come first.

    `required` is a level that the gang's PodGroup requires.
    """
    asked = [_read(each) for each in everyone]
    first = everyone[0].pod
    if len(everyone) == 1 and not gang_of(first):
        asked = [_outside_a_gang(first, asked[0])]
    # A Deployment's new revision may ask for something else than the old one did.
    current = [
        (each.pod, own)
        for each, own in zip(everyone, asked, strict=True)
        if each.unit or not is_rolling_out([first, each.pod])
    ]
    whole = _gang_steps(domains, current, required)
    paths = [
        list(whole) if each.has_gpus or own.levels or required else []
        for each, own in zip(everyone, asked, strict=True)
    ]
    _check_groups(current)
    pod_sets: defaultdict[PodSetTopology, list[int]] = defaultdict(list)
    for number, own in enumerate(asked):
        if own.pod_set:
            pod_sets[own.pod_set].append(number)
    ignored = ""
    for pod_set, numbers in pod_sets.items():
        members = [everyone[number] for number in numbers]
        if not any(each.unit for each in members):
            continue
        if pod_set.preferred and pod_set.preferred not in domains.labels:
            ignored = (
                f"{_unknown_level(domains, SET_PREFERRED, pod_set.preferred)}. It was placed without that"
            )
        steps = _pod_set_steps(domains, pod_set, members, everyone)
        for number, more in zip(numbers, steps, strict=True):
            paths[number] += more
    unconstrained = not whole and all(own.unconstrained for _, own in current)
    return GangTopology(domains, _tree(everyone, paths), unconstrained, ignored)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(InvalidReason.BAD_TOPOLOGY, message)


def _read(member: Participant) -> PodTopology:
    try:
        return read_topology(member.pod)
    except BadInput as error:
        if member.unit is None:  # An edit of a running pod must not hold up the others.
            return PodTopology()
        raise _invalid(f"pod {member.pod.key}: {error}") from None


def _outside_a_gang(pod: Pod, own: PodTopology) -> PodTopology:
    """Refuses a level that is meant for several pods, since pods placed one by one cannot keep it."""
    # To Kueue, a bare pod or a Deployment's replica is a workload of its own, which is in one domain anyway.
    has_peers = pod.metadata.owner is not None and not deployment_of(pod)
    if own.required or own.preferred or (own.is_binding and has_peers):
        raise _invalid(
            f"pod {pod.key} names a topology level, but is in no gang: add {GANG_SIZE} to its template, "
            "so that its pods are placed together"
        )
    return PodTopology()


def _unknown_level(domains: Domains, key: str, label: str) -> str:
    return (
        f"{key} is {shown(label)}, which is not a topology level: name one of "
        f"{', '.join(domains.labels[1:])}, or have an admin add it to {_SETTING} in gpuslice's chart"
    )


def _depth(domains: Domains, key: str, label: str) -> int:
    if label not in domains.labels:
        raise _invalid(_unknown_level(domains, key, label))
    return domains.labels.index(label)


def _gang_steps(domains: Domains, asked: Sequence[tuple[Pod, PodTopology]], required: str) -> list[_Step]:
    steps = [_Step("its gang", domains.labels.index(required), True)] if required else []
    for key, stated in (
        (REQUIRED_TOPOLOGY, {own.required: pod for pod, own in asked if own.required}),
        (PREFERRED_TOPOLOGY, {own.preferred: pod for pod, own in asked if own.preferred}),
    ):
        if len(stated) > 1:
            one, other = (f"{shown(label)} on pod {stated[label].key}" for label in sorted(stated)[:2])
            raise _invalid(f"its gang has {key} {one}, but {other}: give them all the same")
        steps += [_Step("its gang", _depth(domains, key, each), key == REQUIRED_TOPOLOGY) for each in stated]
    return steps


def _check_groups(asked: Iterable[tuple[Pod, PodTopology]]) -> None:
    seen: dict[str, tuple[Pod, PodSetTopology]] = {}
    for pod, own in asked:
        if own.pod_set and own.pod_set.is_group:
            other, known = seen.setdefault(own.pod_set.name, (pod, own.pod_set))
            if known != own.pod_set:
                raise _invalid(
                    f"pods {other.key} and {pod.key} have the same {SET_GROUP}, but ask for different "
                    f"levels: give them the same {SET_REQUIRED} or {SET_PREFERRED}"
                )


def _pod_set_steps(
    domains: Domains, pod_set: PodSetTopology, members: Sequence[Participant], everyone: Sequence[Participant]
) -> list[list[_Step]]:
    """Returns the colocations of each member of a pod set, the outermost first."""
    subject = f"pod set {shown(pod_set.name)} of its gang" if pod_set.name else "its gang's pod set"
    outer = []
    if pod_set.required:
        outer.append(_Step(subject, _depth(domains, SET_REQUIRED, pod_set.required), True, pod_set))
    elif pod_set.preferred and pod_set.preferred in domains.labels:
        outer.append(_Step(subject, domains.labels.index(pod_set.preferred), False, pod_set))
    if not pod_set.layers:
        return [outer] * len(members)
    layers = [(_depth(domains, SLICE_REQUIRED, each.topology), each.size) for each in pod_set.layers]
    ranks = _ranks_by_index(members, everyone) or _ranks_by_place(domains, members, layers)
    return [
        outer
        + [
            _Step(subject, depth, True, pod_set, rank // size if size else job_index(each.pod) or 0)
            for depth, size in layers
        ]
        for each, rank in zip(members, ranks, strict=True)
    ]


def _ranks_by_index(members: Sequence[Participant], everyone: Sequence[Participant]) -> list[int] | None:
    """Returns each member's place in its pod set, from 0, if they all have an index."""
    positions = [position for each in members if (position := position_of(each.pod))]
    if len(positions) < len(members):
        return None
    if (first := first_index(members[0].pod)) is None:
        # A leader of another template may have taken index 0, as in a LeaderWorkerSet.
        first = int((0, 0) not in positions and any(position_of(each.pod) == (0, 0) for each in everyone))
        first *= job_index(members[0].pod) is None and not any(job for job, _ in positions)
    width = max(index for _, index in positions) + 1
    return [job * width + index - first for job, index in positions]


def _ranks_by_place(
    domains: Domains, members: Sequence[Participant], layers: Sequence[tuple[int, int | None]]
) -> list[int]:
    """Numbers pods that have no index, so that new ones first fill the gaps in the slices that run."""
    places = {
        number: [int(domains.of_node[depth][each.row]) for depth, _ in layers]
        for number, each in enumerate(members)
        if each.unit is None and each.row is not None
    }
    ranks, rank, last = dict[int, int](), 0, None
    for number in sorted(places, key=places.__getitem__):
        for (_, size), before, now in zip(layers, last or places[number], places[number], strict=True):
            rank += -rank % (size or 1) * (before != now)
        ranks[number], rank, last = rank, rank + 1, places[number]
    taken = set(ranks.values())
    free = (rank for rank in count() if rank not in taken)
    return [ranks[number] if number in ranks else next(free) for number in range(len(members))]


def _tree(everyone: Sequence[Participant], paths: Sequence[list[_Step]]) -> Colocation:
    of_unit: dict[UnitId, tuple[Participant, list[_Step]]] = {}
    for each, path in zip(everyone, paths, strict=True):
        if each.unit:
            other, known = of_unit.setdefault(each.unit, (each, path))
            if any(one != two for one, two in zip(known, path, strict=False)):
                raise _invalid(
                    f"pods {other.pod.key} and {each.pod.key} share a claim, but are in different pod sets "
                    "or slices: give them the same topology annotations, or a claim each"
                )
            if len(path) > len(known):
                of_unit[each.unit] = each, path
    root = Colocation("", 0, True)
    inner: defaultdict[Colocation, dict[_Step, Colocation]] = defaultdict(dict)
    for unit, (each, path) in of_unit.items():
        chain = [root]
        for step in path:
            if step not in (known_parts := inner[chain[-1]]):
                known_parts[step] = Colocation(
                    step.subject, step.depth, step.required, step.slice is not None
                )
            chain.append(known_parts[step])
        chain[-1].units.append(unit)
        for colocation in chain:
            colocation.counts[unit.group] += 1
            colocation.pinned += [] if each.row is None else [each.row]
    for each, path in zip(everyone, paths, strict=True):
        at = root
        for step in path if each.unit is None else ():
            if each.row is None or step not in inner[at]:
                break
            at = inner[at][step]
            at.running.append(each.row)
    _sort_into_batches(root, inner)
    return root


def _sort_into_batches(colocation: Colocation, inner: dict[Colocation, dict[_Step, Colocation]]) -> Hashable:
    """Fills in `parts`, least choice first, and returns a key that is equal for equivalent colocations."""
    alike: defaultdict[Hashable, list[Colocation]] = defaultdict(list)
    for _, part in sorted(inner.get(colocation, {}).items(), key=lambda each: each[0].slice or 0):
        alike[_sort_into_batches(part, inner)].append(part)
    colocation.parts = sorted(alike.values(), key=lambda batch: _least_choice_first(batch[0]))
    if colocation.pinned or colocation.running or not colocation.required:
        return colocation
    parts = frozenset((key, len(batch)) for key, batch in alike.items())
    return colocation.depth, colocation.is_slice, frozenset(colocation.counts.items()), parts


def _least_choice_first(each: Colocation) -> tuple[bool, bool, int, int]:
    return not each.required, not (each.pinned or each.running), -each.counts.total(), -each.depth
