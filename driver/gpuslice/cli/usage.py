"""Defines the command `gpuslice usage`."""

import gc
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import compress
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.accounting.pages import Page
    from gpuslice.commands.usage.history import History
    from gpuslice.commands.usage.report import Report, Row

app = typer.Typer()

_HEADING = ("HELD", "BORROWED", "USED", "IDLE", "UNKNOWN", "PEAK MEMORY", "WAITED", "EVICTIONS")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Saves a fifth of a large report's time. It makes a million objects, and no cycles."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@app.command("usage")
@_without_collecting()
def usage(
    since: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="Begin this long ago, such as 7d, or at a time like 2026-03-01 or 2026-03-01T09:00+01:00. "
            "A time with no zone is in UTC.",
        ),
    ] = "7d",
    until: Annotated[
        str, typer.Option(metavar="TIME", help="End just before this time, which is written as for --since.")
    ] = "now",
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT", help="Give a row to each queue, namespace, workload, model or label:KEY."
        ),
    ] = "queue",
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print only CSV on standard output.")] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show the GPU hours that were held, borrowed, used, left idle and saved by suspension, and their cost.

    Held time is what quota charges. It is unknown, and not idle, while its use was not measured. The figures
    are those of one namespace, or of all namespaces with -A.
    """

    import msgspec

    from gpuslice.commands.usage import history, report, spreadsheet

    if as_json and as_csv:
        raise BadInput("--json and --csv cannot be combined: leave one out")
    report.check_grouping(by)
    now = int(time.time() * 1000)
    span = history.instant_of("--since", since, now), history.instant_of("--until", until, now), now
    history.span_of(*span)  # A mistake shows before any connection is made.

    async def ask() -> tuple["History", Iterator["Page"], str]:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            return *await history.fetch(client, where, *span), where

    found, pages, where = run_async(ask())
    summed = report.report(pages, by, where, found.prices)
    if as_json:  # `json` would indent in Python, several times more slowly.
        typer.echo(msgspec.json.format(json.dumps(msgspec.to_builtins(summed.rows)), indent=2))
    elif as_csv:
        typer.echo(spreadsheet.as_csv(summed.rows), nl=False)
    elif summed.rows:
        _say(summed, by, priced=bool(found.prices))
    for text in (_coverage(found, where, empty=not summed.rows), *summed.notes, *found.notes):
        terminal.note(text)


def _coverage(found: "History", namespace: str, *, empty: bool) -> str:
    since, until = (datetime.fromtimestamp(each // 1000, UTC) for each in (found.since, found.until))
    span = f"from {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC"
    whose = f"namespace {namespace}" if namespace else "all namespaces"
    if empty:
        return f"nothing is recorded for {whose} {span}" + (": -A covers all namespaces" if namespace else "")
    return f"GPU hours of {whose} {span}"


def _say(report: "Report", by: str, *, priced: bool) -> None:
    rows = [*report.rows, report.total] if len(report.rows) > 1 else report.rows
    saved = bool(report.total.saved_gpu_hours)
    heading = (by.removeprefix("label:").upper(), *_HEADING, "COST", "SAVED", "SAVED COST")
    shown = (True, *(True for _ in _HEADING), priced, saved, priced and saved)
    terminal.say_table(list(compress(heading, shown)), (list(compress(_cells(row), shown)) for row in rows))


def _cells(row: "Row") -> list[str]:
    from gpuslice.commands.diagnosis.words import format_age

    def figure(number: float | None) -> str:
        return (
            "-" if number is None else "<0.01" if 0 < number < 0.005 else f"{number:.2f}" if number else "0"
        )

    hours = row.held_gpu_hours, row.borrowed_gpu_hours, row.used_gpu_hours, row.idle_gpu_hours
    return [
        row.name,
        *map(figure, (*hours, row.unknown_gpu_hours)),
        "-" if row.peak_memory_bytes is None else f"{row.peak_memory_bytes / (1 << 30):.1f}Gi",
        "-" if row.waited_seconds is None else format_age(row.waited_seconds),
        str(row.evictions),
        *map(figure, (row.cost, row.saved_gpu_hours, row.saved_cost)),
    ]
