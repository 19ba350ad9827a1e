"""Defines the command `gpuslice advise`."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import completion, options, progress_report, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.advise.rows import Advice, Report
    from gpuslice.commands.resize.requests import Request

app = typer.Typer()

_HEADING = ("WORKLOAD", "SLICES", "HAS", "PEAK MEMORY", "MEAN TIME", "ADVICE", "FREES", "HISTORY")


@app.command("advise")
def advise(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KIND/NAME",
            help="Advise only on this workload, such as job/train or deploy/web.",
            autocompletion=completion.targets,
        ),
    ] = None,
    since: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="Go by the use since this long ago, or since a time like 2026-03-01."
        ),
    ] = "7d",
    min_history: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="Give no advice on a workload that was measured for less than this."
        ),
    ] = "1h",
    apply: Annotated[
        bool, typer.Option("--apply", help="Resize the running slices as advised, and wait for the results.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="With --apply, wait this long.")
    ] = progress_report.TIMEOUT,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """List the workloads whose slices are far from what they use, with the size to ask for.

    It also lists those that keep being refused memory. Nothing is changed without --apply, which exits with 1
    if a resize is refused or times out. Pods that are made later get the size in their template.
    """
    from gpuslice.commands.advise import applying, gathering, judging
    from gpuslice.commands.targets.arguments import read_targets
    from gpuslice.commands.usage import history

    now = int(time.time() * 1000)
    start = history.instant_of("--since", since, now)
    least, patience = options.seconds("--min-history", min_history), options.seconds("--timeout", timeout)
    if start >= now:
        raise BadInput("--since must be in the past: write a duration such as 7d")
    if least * 1000 > now - history.span_of(start, now, now)[0]:
        raise BadInput(f"--since {since} covers less than --min-history {min_history}: lower the second")
    targets = read_targets(names) if names else []

    async def run() -> tuple["Report", dict[int, list["Request"]], str]:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            facts = await gathering.gather(client, where, start, now)
            only = {key for each in targets for key in await gathering.workloads_named(client, facts, each)}
            report = judging.advise(facts, min_history=least, only=only or None)
            if report.rows and not as_json:
                _say(report, where)
            if not apply:
                return report, {}, where
            report_wait = progress_report.wait_reporter()
            outcomes = await applying.apply(
                client, report, patience, lambda each: report_wait(f"claim {each.claim.key}", each.progress)
            )
            return report, outcomes, where

    report, outcomes, where = run_async(run())
    if as_json:
        _say_json(report, outcomes if apply else None)
    elif outcomes:
        terminal.say()
        for index, requests in outcomes.items():
            for each in requests:
                subject = f"claim {each.claim.metadata.name} of {_name(report.rows[index], where)}"
                progress_report.say_result(
                    subject, each.progress, [f"{subject} now has {report.rows[index].advised}"]
                )
    for note in (*report.notes, _summary(report, where, applied=apply)):
        terminal.note(note)
    if any(progress_report.has_failed(each.progress) for requests in outcomes.values() for each in requests):
        raise typer.Exit(1)


def _name(row: "Advice", namespace: str) -> str:
    return row.workload if namespace else f"{row.namespace}/{row.workload}"


def _say(report: "Report", namespace: str) -> None:
    terminal.say_table(_HEADING, ([_name(row, namespace), *_cells(row)] for row in report.rows))
    for row in report.rows:
        terminal.say()
        terminal.say(terminal.Styled(_name(row, namespace), bold=True), f" ({row.size}, on {row.model})")
        for text in (" ".join(row.reasons), *row.steps):
            terminal.say_beside("", text, 2)


def _cells(row: "Advice") -> list[str]:
    from gpuslice.commands.advise.sizing import in_gib
    from gpuslice.commands.diagnosis.words import format_age

    return [
        str(row.slices),
        str(row.size),
        in_gib(row.peak_memory_bytes),
        f"{row.mean_compute:.0f}%",
        f"{row.action} to {row.advised}" if row.advised else row.action,
        f"{row.freed_gpus:.2f}" if row.slices else "-",
        format_age(row.measured_seconds),
    ]


def _say_json(report: "Report", outcomes: Mapping[int, Sequence["Request"]] | None) -> None:
    import msgspec

    rows = msgspec.to_builtins(report.rows)
    for index, row in enumerate(rows):
        if outcomes is not None:
            row["resizes"] = [
                progress_report.as_json(
                    {"claim": each.claim.metadata.name, "asked": each.asked}, each.progress
                )
                for each in outcomes.get(index, ())
            ]
    terminal.say_json(rows)


def _summary(report: "Report", namespace: str, *, applied: bool) -> str:
    if not report.rows:
        return f"there is nothing to change in {f'namespace {namespace}' if namespace else 'any namespace'}"
    freed = report.freed_gpus
    total = f"this advice {'frees' if freed >= 0 else 'takes'} {abs(freed):.2f} GPUs, as quota charges them"
    if applied:
        left = len(report.rows) - len(report.changes)
        return f"{total}; --apply left {left} of the {len(report.rows)} rows to you" if left else total
    return f"{total}; --apply resizes the running slices that can be" if report.changes else total
