"""Lays out nodes, GPUs and slices as lines of styled text. No I/O."""

import re
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from gpuslice.api.health import State, describe_state
from gpuslice.api.quantity import GIB
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.api.times import parse_instant
from gpuslice.commands.diagnosis.suspension import SuspensionState
from gpuslice.commands.diagnosis.words import format_age, pluralize
from gpuslice.commands.top import bars
from gpuslice.commands.top.bars import FAINT, Span
from gpuslice.commands.top.snapshot import (
    HEALTHY,
    UNKNOWN,
    Amount,
    Gpu,
    Node,
    Slice,
    Suspended,
    suspended_among,
)

Line = list[Span]
Detail = Literal["node", "gpu", "slice"]

IDLE_SECONDS = 1800
_NARROWEST, _WIDEST = 80, 140
_SUSPENDED = "blue"
_NOISE_IN_PRODUCT = re.compile(r"^(NVIDIA|Tesla) |.* (?=MIG )|-(SXM[0-9]?|PCIE)\b| HBM[0-9]e?\b")


@dataclass(frozen=True)
class Layout:
    """Lays out lines for a screen's width. A slice unused for `idle_after` seconds is marked idle."""

    columns: int
    detail: Detail = "slice"
    idle_after: float = IDLE_SECONDS
    of: str = ""
    """What was asked for, such as job/train, if not whole namespaces."""
    clock: Callable[[], float] = time.time

    @property
    def width(self) -> int:
        return min(max(self.columns, _NARROWEST), _WIDEST)

    @property
    def _bar(self) -> int:
        return 10 + (self.width - _NARROWEST) // 3

    @property
    def _figures(self) -> int:
        return len("1128/1128Gi" if self.detail == "node" else "141/141Gi")

    @property
    def _label(self) -> int:
        remark = len("limit 80%" if self.detail == "slice" else "99 suspended")
        return self.width - 2 * (self._bar + self._figures) - remark - len("  " * 3 + " ")

    def heading(self, nodes: Sequence[Node], namespace: str) -> list[Line]:
        gpus = [gpu for node in nodes for gpu in node.gpus]
        slices = [each for gpu in gpus for each in gpu.slices]
        others = sum(gpu.other_slices for gpu in gpus)
        counts = (
            f"{pluralize(len(nodes), 'node')}, {pluralize(len(gpus), 'GPU')}, "
            f"{pluralize(len(slices), 'slice')}"
        )
        counts += f" of {self.of}" * bool(self.of) + f" in {namespace}" * bool(namespace)
        counts += f" and {others} more{' (-A)' * (not self.of)}" * bool(others)
        title: Line = [(counts, "bold")]
        problems = Counter(words for node in nodes for words in problems_of(node))
        problems["idle"] = sum(map(self._is_idle, slices))
        title += [(f"  {count} {words}", _colour(words)) for words, count in problems.items() if count]
        columns = f"{'':{self._label + 2}}{'MEMORY':{self._bar + self._figures + 3}}TIME"
        return [title, *self._totals(gpus), *_savings(suspended_on(gpus)), [], [(columns, FAINT)]]

    def body(self, node: Node) -> list[Line]:
        problems = Counter(problems_of(node))
        if self.detail == "node":
            problems["idle"] = sum(self._is_idle(each) for gpu in node.gpus for each in gpu.slices)
            remarks = [
                (w if w.endswith("down") else f"{n} {w}", _colour(w)) for w, n in problems.items() if n
            ]
            if suspended := suspended_on(node.gpus).slices:
                remarks.append((f"{suspended} suspended", _SUSPENDED))
            free = sum(map(is_free, node.gpus))
            remark = remarks[0] if remarks else (f"{free} free" if free else "", FAINT)
            return [self._row([(node.name, "bold")], *sums_of(node.gpus), remark)]
        down = [(f"  {words}", "red") for words in problems if words.endswith("down")]
        lines: list[Line] = [[*_fitted([(node.name, "bold")], min(len(node.name), 64)), *down]]
        for _, alike in groupby(node.gpus, lambda gpu: gpu.product if is_free(gpu) else id(gpu)):
            lines += self._gpus(list(alike))
        return lines

    def footer(self, missing: Sequence[str]) -> list[Line]:
        meanings = ("used", "guaranteed", "borrowed", "free   Figures are used/guaranteed.")
        marks = (bars.USED, bars.UNUSED, bars.BORROWED, bars.FREE)
        legend = [
            part for mark, text in zip(marks, meanings, strict=True) for part in (mark, (f" {text}  ", FAINT))
        ]
        notes = (part for each in missing for part in textwrap.wrap(each, self.width, subsequent_indent="  "))
        return [[], legend, *([(each, "yellow")] for each in notes)]

    def _totals(self, gpus: Sequence[Gpu]) -> list[Line]:
        def in_words(amount: Amount, scale: int, unit: str) -> str:
            figures = (bars.number(each, scale) for each in (amount.used, amount.guaranteed, amount.limit))
            return "  {} used, {} guaranteed, of {} ".format(*figures) + unit

        memory, time = sums_of(gpus)
        rows = (
            ("memory  ", memory, in_words(memory, GIB, "GiB")),
            ("time    ", time, in_words(time, ALL_COMPUTE, "GPUs")),
        )
        room = self.width - max(52, *(len(name + words) for name, _, words in rows))
        return [[(name, ""), *bars.bar(each, each.limit, room), (words, "")] for name, each, words in rows]

    def _gpus(self, alike: Sequence[Gpu]) -> Iterator[Line]:
        """Yields the lines for one GPU, or one line for several that are free."""
        gpu = alike[0]
        name = gpu.name if len(alike) == 1 else f"{gpu.name}..{alike[-1].name.removeprefix('gpu-')}"
        label = [(f"  {name} ", ""), (short_product(gpu.product), FAINT)]
        if is_free(gpu):
            remark = ("free" if len(alike) == 1 else f"{len(alike)} free", FAINT)
            yield self._row(label, gpu.memory, gpu.compute, remark, figures=False)
            return
        out = gpu.state not in (HEALTHY, UNKNOWN)
        remark = (describe_state(gpu.state) if out else "", _colour(gpu.state))
        if gpu.suspended.slices and not out and self.detail == "gpu":
            remark = (f"{gpu.suspended.slices} suspended", _SUSPENDED)
        yield self._row(label, gpu.memory, gpu.compute, remark)
        if self.detail != "slice":
            return
        if out:
            for part in textwrap.wrap(gpu.message, self.width - 4, max_lines=3):
                yield [(f"    {part}", _colour(gpu.state))]
        start = 0
        for number, each in enumerate(running_first(gpu.slices), 1):
            branch = "└" if number == len(gpu.slices) and not gpu.other_slices else "├"
            label = [(f"  {branch} ", FAINT), (_name(each), "")]
            if each.suspension and each.is_suspended:
                yield self._suspended(label, each, each.suspension)
                continue
            yield self._row(label, each.memory, each.compute, self._remark(each), within=(gpu, start))
            start += each.memory.guaranteed or 0
        if gpu.other_slices:
            whose = "other pods" if self.of else "other namespaces"
            yield [(f"  └ {pluralize(gpu.other_slices, 'slice')} of {whose}", FAINT)]

    def _row(
        self,
        label: Line,
        memory: Amount,
        time: Amount,
        remark: Span,
        *,
        within: tuple[Gpu, int] | None = None,
        figures: bool = True,
    ) -> Line:
        """Returns one line.

        A slice has its GPU's scale, and its memory starts where the last slice's ends.
        """
        if within:
            memory_bar = bars.bar(memory, within[0].memory.limit, self._bar, start=within[1])
            time_bar = bars.bar(time, ALL_COMPUTE, self._bar, start=0)
        else:
            memory_bar, time_bar = (bars.bar(each, each.limit, self._bar) for each in (memory, time))
        in_bytes, in_percent = (bars.memory_figures(memory), bars.time_figures(time)) if figures else ("", "")
        return [
            *_fitted(label, self._label),
            ("  ", ""),
            *memory_bar,
            (f" {in_bytes:>{self._figures}}  ", ""),
            *time_bar,
            (f" {in_percent:>{self._figures - 1}}  ", ""),
            remark,
        ]

    def _suspended(self, label: Line, of: Slice, state: SuspensionState) -> Line:
        """Returns a line with no bars, since the slice has nothing on the GPU."""
        size = f"{bars.number(of.memory.guaranteed, GIB)}Gi"
        words = f"  suspended {format_age(self.clock() - parse_instant(state.since))} ({state.cause}), {size}"
        waits = ", waits" * (state.waiting_since is not None)
        return [*_fitted(label, self._label), (words, _SUSPENDED), (waits, "yellow")]

    def _remark(self, of: Slice) -> Span:
        if of.suspension:
            return "resuming" if of.suspension.phase == "resuming" else "suspend…", _SUSPENDED
        if of.in_lent_room:
            return "lent room", "yellow"
        if self._is_idle(of):
            return f"idle {format_age(of.idle_seconds or 0)}", _colour("idle")
        return f"limit {of.compute.limit}%" if of.compute.limit != ALL_COMPUTE else "", FAINT

    def _is_idle(self, of: Slice) -> bool:
        return bool(of.idle_seconds) and (of.idle_seconds or 0) >= self.idle_after


def in_display_order(nodes: Sequence[Node]) -> list[Node]:
    """Sorts nodes with problems first, then those with slices.

    Use plays no part, so that lines do not jump about.
    """

    def rank(node: Node) -> tuple[bool, bool]:
        is_fine = node.plugin != "down" and all(gpu.state in (HEALTHY, UNKNOWN) for gpu in node.gpus)
        return is_fine, not any(gpu.slices for gpu in node.gpus)

    return sorted(nodes, key=rank)


def with_own_totals(node: Node) -> Node:
    """Gives each GPU of which nothing else is known the sums of its listed slices, in place of `?`."""

    def summed(gpu: Gpu) -> Gpu:
        if gpu.memory.guaranteed is not None or gpu.memory.used is not None or not gpu.slices:
            return gpu
        return with_slices_summed(gpu)

    return replace(node, gpus=tuple(map(summed, node.gpus)))


def with_slices_summed(gpu: Gpu) -> Gpu:
    running = [each for each in gpu.slices if not each.is_suspended]
    nothing = [Amount(guaranteed=0, used=0)]
    memory = replace(bars.total([each.memory for each in running] or nothing), limit=gpu.memory.limit)
    compute = replace(bars.total([each.compute for each in running] or nothing), limit=gpu.compute.limit)
    return replace(
        gpu, memory=memory, compute=compute, suspended=suspended_among(gpu.slices, gpu.memory.limit)
    )


def running_first(slices: Sequence[Slice]) -> list[Slice]:
    return sorted(slices, key=lambda each: each.is_suspended)


def suspended_on(gpus: Sequence[Gpu]) -> Suspended:
    found = [gpu.suspended for gpu in gpus if gpu.suspended.slices]
    return Suspended(
        slices=sum(each.slices for each in found),
        memory=sum(each.memory for each in found),
        gpus=round(sum(each.gpus for each in found), 3),
    )


def _savings(suspended: Suspended) -> list[Line]:
    if not suspended.slices:
        return []
    figures = f"{round(suspended.gpus, 2):g} GPUs and {bars.number(suspended.memory, GIB)} GiB"
    return [
        [("saved   ", ""), (f"{figures}, by {pluralize(suspended.slices, 'suspended slice')}", _SUSPENDED)]
    ]


def short_product(product: str) -> str:
    return _NOISE_IN_PRODUCT.sub("", product)


def sums_of(gpus: Sequence[Gpu]) -> tuple[Amount, Amount]:
    return bars.total([gpu.memory for gpu in gpus]), bars.total([gpu.compute for gpu in gpus])


def problems_of(node: Node) -> Iterator[str]:
    if "down" in (node.plugin, node.agent):
        yield "agent down" if node.agent == "down" else "plugin down"
    yield from (describe_state(gpu.state) for gpu in node.gpus if gpu.state not in (HEALTHY, UNKNOWN))


def _colour(problem: str) -> str:
    return (
        "magenta" if problem == "idle" else "yellow" if problem in (State.DRAINED, State.WITHHELD) else "red"
    )


def is_free(gpu: Gpu) -> bool:
    """Returns whether a GPU is unclaimed and all but unused. The driver itself holds a few megabytes."""
    is_used = (gpu.compute.used or 0) >= 1 or (gpu.memory.used or 0) > (gpu.memory.limit or 0) / 200
    return gpu.state == HEALTHY and gpu.memory.guaranteed == 0 and not (is_used or gpu.suspended.slices)


def _name(of: Slice) -> str:
    if len(of.pods) == 1:
        return f"{of.namespace}/{of.pods[0]}"
    return f"{of.namespace}/{of.claim} ({len(of.pods)} pods)"


def _fitted(label: Line, width: int) -> Line:
    """Pads or cuts a label to the width.

    The last span is cut in the middle, because the names of a Deployment's pods differ only at the end.
    """
    *lead, (text, colour) = label
    room = max(width - sum(len(each) for each, _ in lead), 1)
    if len(text) > room:
        tail = (room - 1) // 3
        text = f"{text[: room - 1 - tail]}…{text[len(text) - tail :]}"
    return [*lead, (text.ljust(room), colour)]
