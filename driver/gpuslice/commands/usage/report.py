"""Sums pages into the rows of `gpuslice usage`. No I/O.

`Row` is also the command's JSON and CSV, which are public: add keys, but change none.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec

from gpuslice.accounting.pages import HOUR, MIB, OTHER, Figures, Page
from gpuslice.accounting.subjects import label_in
from gpuslice.api.errors import BadInput
from gpuslice.api.queue import is_model
from gpuslice.api.usage import Price
from gpuslice.cel.errors import suggestion

NONE = "(none)"
_GROUPINGS = ("queue", "namespace", "workload", "model")
_LABEL_KEY = re.compile(r"([a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


class Row(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """A figure that is not known is None."""

    name: str
    held_gpu_hours: float
    borrowed_gpu_hours: float
    used_gpu_hours: float | None
    idle_gpu_hours: float | None
    unknown_gpu_hours: float
    peak_memory_bytes: int | None
    waited_seconds: float | None
    evictions: int
    cost: float | None
    saved_gpu_hours: float
    saved_cost: float | None


class Report(msgspec.Struct, frozen=True):
    rows: list[Row]
    """The rows, with the most held time first."""
    total: Row
    notes: list[str]


def check_grouping(by: str) -> None:
    if by.startswith("label:"):
        if not _LABEL_KEY.fullmatch(by.removeprefix("label:")):
            raise BadInput(f"--by {by[:80]!r} names no label's key: write one such as label:team")
    elif by not in _GROUPINGS:
        fix = suggestion(by, _GROUPINGS) or f": choose {', '.join(_GROUPINGS)} or label:KEY"
        raise BadInput(f"usage cannot be grouped by {by[:80]!r}{fix}")


def report(pages: Iterable[Page], by: str, namespace: str, prices: Sequence[Price]) -> Report:
    """Sums the rows of one namespace or, if that is empty, of all."""
    by_name, parts = defaultdict[str, dict[str, Figures]](dict), defaultdict[str, list[Figures]](list)
    for (name, model), group in _grouped(pages, by, namespace).items():
        by_name[name][model] = figures = _sum(group)
        parts[model].append(figures)
    by_model = {model: _sum(each) for model, each in parts.items()}
    price_of = {model: _price_of(model, prices) for model in by_model}
    if by == "model":  # A pod that waits has no model.
        by_name.pop(NONE, None)
    rows = [_row(name, each, price_of, waits=by != "model") for name, each in by_name.items()]
    notes = []
    if prices and (
        unpriced := sorted(
            m for m, each in by_model.items() if (each.held or each.saved) and price_of[m] is None
        )
    ):
        notes.append(f"there is no price for {', '.join(unpriced)}: add one to the chart's usage.prices")
    if any(name.endswith(OTHER) for name in by_name):
        notes.append(f"{OTHER} holds what was too small to be recorded by name")
    rows.sort(key=lambda row: (-row.held_gpu_hours, row.name))
    return Report(rows, _row("total", by_model, price_of, waits=by != "model"), notes)


def _grouped(pages: Iterable[Page], by: str, namespace: str) -> dict[tuple[str, str], list[Figures]]:
    """Returns the figures by name and model. A week has 250,000, so each costs only a lookup."""
    key_of = attrgetter("namespace", "model", "labels" if by.startswith("label:") else by)
    alike = defaultdict[tuple[str, str, str], list[Figures]](list)
    for page in pages:
        for key, figures in zip(map(key_of, page.series), page.figures, strict=True):
            alike[key].append(figures)
    groups = defaultdict[tuple[str, str], list[Figures]](list)
    for (own, model, value), group in alike.items():
        if namespace in ("", own):
            name = label_in(value, by.removeprefix("label:")) if by.startswith("label:") else value
            groups[f"{own}/{name}" if by == "workload" and not namespace else name or NONE, model] += group
    return groups


def _sum(group: Sequence[Figures]) -> Figures:
    """Adds up only the figures that a `Row` shows, which takes a third of the time of `Figures.add`."""
    if len(group) == 1:
        return group[0]
    held = borrowed = measured = used = idle = waited = evictions = saved = peak = 0
    for each in group:
        held += each.held
        borrowed += each.borrowed
        measured += each.measured
        used += each.used
        idle += each.idle
        waited += each.waited
        evictions += each.evictions
        saved += each.saved
        if each.peak_memory > peak:
            peak = each.peak_memory
    return Figures(held, borrowed, measured, used, idle, waited, evictions, peak_memory=peak, saved=saved)


def _price_of(product: str, prices: Sequence[Price]) -> float | None:
    """Returns the price of the longest name that matches, so that "A100 80GB" outranks "A100"."""
    matching = [each for each in prices if is_model(each.model, product)]
    return max(matching, key=lambda each: len(each.model)).per_gpu_hour if matching else None


def _row(name: str, by_model: dict[str, Figures], price_of: dict[str, float | None], *, waits: bool) -> Row:
    total, cost, saved_cost = _sum(list(by_model.values())), 0.0, 0.0
    priced = saved_priced = any(price is not None for price in price_of.values())
    for model, figures in by_model.items():
        cost += figures.held / HOUR * (price_of[model] or 0)
        priced &= not figures.held or price_of[model] is not None
        saved_cost += figures.saved / HOUR * (price_of[model] or 0)
        saved_priced &= not figures.saved or price_of[model] is not None
    known = total.measured or not total.held
    return Row(
        name=name,
        held_gpu_hours=_hours(total.held),
        borrowed_gpu_hours=_hours(total.borrowed),
        used_gpu_hours=_hours(total.used) if known else None,
        idle_gpu_hours=_hours(total.idle) if known else None,
        unknown_gpu_hours=_hours(max(0, total.held - total.measured)),
        peak_memory_bytes=total.peak_memory * MIB if total.peak_memory or total.measured else None,
        waited_seconds=total.waited / 1000 if waits else None,
        evictions=total.evictions,
        cost=round(cost, 6) if priced else None,
        saved_gpu_hours=_hours(total.saved),
        saved_cost=round(saved_cost, 6) if saved_priced else None,
    )


def _hours(milliseconds: int) -> float:
    return round(milliseconds / HOUR, 7)
