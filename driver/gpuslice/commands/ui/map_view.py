"""Filters the nodes of `top`, and cuts one page from them. No I/O.

The browser gets only that page in full, and a few figures for each other node, so it stays quick however
many slices there are.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.commands.top.layout import (
    IDLE_SECONDS,
    in_display_order,
    is_free,
    problems_of,
    running_first,
    short_product,
    sums_of,
    suspended_on,
    with_own_totals,
    with_slices_summed,
)
from gpuslice.commands.top.snapshot import HEALTHY, UNKNOWN, Amount, Gpu, Node, Slice, Suspended

NODES_ON_A_PAGE = 12


class Filter(msgspec.Struct, frozen=True):
    search: str = ""
    """Words that must each be part of a name, of a model or of a GPU's uuid."""
    queue: str = ""
    """A queue, which stands also for those below it."""
    node: str = ""
    show: Literal["", "problems", "idle", "suspended", "free"] = ""
    page: int = 1


class ShownSlice(Slice, frozen=True, kw_only=True):
    queue: str
    idle: bool


class Cell(msgspec.Struct, frozen=True, array_like=True):
    name: str
    guaranteed: int
    """The percentage of the node's memory or of its time, whichever is more."""
    problem: bool


class Map(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Everything but `queues` and `all_nodes` is of what passes the filter."""

    nodes: list[Node]
    page: int
    pages: int
    cells: list[Cell]
    all_nodes: int
    gpus: int
    free_gpus: int | None
    """None if the user may not see every claim."""
    slices: int
    idle_slices: int
    suspended: Suspended
    memory: Amount
    compute: Amount
    problems: dict[str, int]
    queues: list[str]
    notes: list[str]


def read_filter(query: Mapping[str, str]) -> Filter:
    try:
        return msgspec.convert(dict(query), Filter, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"the address has a filter that the map lacks ({error}): leave it out") from None


def map_of(
    nodes: Sequence[Node],
    wanted: Filter,
    queue_of: Callable[[str, Slice], str],
    parents: Mapping[str, str],
    notes: list[str],
) -> Map:
    """Returns the map. `queue_of` takes a node's name, and `parents` has each queue's parent."""
    words, queues = wanted.search.lower().split(), _with_those_below(wanted.queue, parents)
    state = _SLICE_STATES.get(wanted.show)
    is_by_slice = bool(words or wanted.queue or state)

    def narrowed(node: Node, gpu: Gpu) -> Gpu | None:
        if wanted.show == "free" and (_is_down(node) or not is_free(gpu)):
            return None
        if wanted.show == "problems" and gpu.state in (HEALTHY, UNKNOWN) and not _is_down(node):
            return None
        own = f"{node.name} {gpu.name} {gpu.product} {gpu.uuid}".lower()
        rest = [word for word in words if word not in own]
        if not (rest or wanted.queue or state):
            return gpu
        kept = tuple(
            each
            for each in gpu.slices
            if (state is None or state(each))
            and all(word in _names_of(each) for word in rest)
            and (not wanted.queue or queue_of(node.name, each) in queues)
        )
        others = gpu.other_slices + len(gpu.slices) - len(kept)
        return replace(gpu, slices=kept, other_slices=others) if kept else None

    def in_full(node: Node, gpu: Gpu) -> Gpu:
        slices = tuple(
            ShownSlice(**msgspec.structs.asdict(each), queue=queue_of(node.name, each), idle=_is_idle(each))
            for each in running_first(gpu.slices)
        )
        return replace(gpu, product=short_product(gpu.product), slices=slices)

    passing = in_display_order(
        [
            replace(node, gpus=gpus)
            for node in map(with_own_totals, nodes)
            if wanted.node in ("", node.name)
            and (gpus := tuple(filter(None, (narrowed(node, gpu) for gpu in node.gpus))))
        ]
    )
    pages = max(1, -(-len(passing) // NODES_ON_A_PAGE))
    page = min(max(wanted.page, 1), pages)
    shown = passing[(page - 1) * NODES_ON_A_PAGE : page * NODES_ON_A_PAGE]
    all_gpus = [gpu for node in passing for gpu in node.gpus]
    counted = list(map(_as_listed, all_gpus)) if is_by_slice else all_gpus
    memory, compute = sums_of(counted)
    sees_all = all(gpu.memory.guaranteed is not None for node in nodes for gpu in node.gpus)
    return Map(
        nodes=[replace(node, gpus=tuple(in_full(node, gpu) for gpu in node.gpus)) for node in shown],
        page=page,
        pages=pages,
        cells=list(map(_cell, passing)),
        all_nodes=len(nodes),
        gpus=len(all_gpus),
        free_gpus=sum(is_free(gpu) for node in passing if not _is_down(node) for gpu in node.gpus)
        if sees_all
        else None,
        slices=sum(len(gpu.slices) for gpu in all_gpus),
        idle_slices=sum(_is_idle(each) for gpu in all_gpus for each in gpu.slices),
        suspended=suspended_on(counted),
        memory=memory,
        compute=compute,
        problems=dict(Counter(words for node in passing for words in problems_of(node))),
        queues=sorted(parents),
        notes=notes,
    )


def _with_those_below(queue: str, parents: Mapping[str, str]) -> set[str]:
    found = {queue}
    while queue and (below := {name for name, parent in parents.items() if parent in found} - found):
        found |= below
    return found


def _as_listed(gpu: Gpu) -> Gpu:
    """Returns the GPU with the figures of its listed slices alone, so that a queue's totals are its own."""
    return with_slices_summed(gpu) if gpu.slices and gpu.other_slices else gpu


def _names_of(held: Slice) -> str:
    return " ".join(f"{held.namespace}/{name}" for name in (held.claim, *held.pods))


def _is_idle(held: Slice) -> bool:
    return (held.idle_seconds or 0) >= IDLE_SECONDS


_SLICE_STATES: dict[str, Callable[[Slice], bool]] = {
    "idle": _is_idle,
    "suspended": attrgetter("is_suspended"),
}


def _is_down(node: Node) -> bool:
    return "down" in (node.plugin, node.agent)


def _cell(node: Node) -> Cell:
    parts = [(each.guaranteed or 0) / each.limit for each in sums_of(node.gpus) if each.limit]
    return Cell(node.name, round(100 * max(parts, default=0)), any(problems_of(node)))
