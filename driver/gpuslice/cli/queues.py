"""Defines the command `gpuslice queues`."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli import completion, options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.queues import Queue, Report, Workload

app = typer.Typer()

_QUEUES = ("QUEUE", "GUARANTEE", "LIMIT", "WEIGHT", "USED", "BORROWED", "WAITING", "MODELS")
_STANDINGS = ("QUEUE", "PAST", "SCORE", "TURN", "WHY")
_LIMITS = ("QUEUE", "MAX RUN TIME", "BUDGET", "SPENT", "RENEWS")
_POLICIES = ("QUEUE", "SUSPENDED", "WHEN IDLE", "WHEN RECLAIMED")
_NO_QUEUE = "<none>"
_WORKLOADS = ("QUEUE", "PLACE", "NAMESPACE", "WORKLOAD", "PODS", "AGE", "START", "REASON")


@app.command("queues")
def queues(
    queue: Annotated[
        str,
        typer.Argument(
            metavar="QUEUE",
            help="Show only this queue and the queues below it.",
            show_default=False,
            autocompletion=completion.queues,
        ),
    ] = "",
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show the tree of queues, what each uses and borrows, whose turn it is, and the pending workloads.

    The figures are in GPUs, and cover the whole cluster. The workloads are those of one namespace, or of all
    namespaces with -A. If you may not list GPUQueues, you see the queues of your own namespace.
    """

    import msgspec

    from gpuslice.commands.diagnosis.reader import ClusterReader
    from gpuslice.commands.queues import report

    async def ask() -> tuple["Report", str]:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            return await report(ClusterReader(client), where, queue), where

    found, where = run_async(ask())
    if as_json:
        terminal.say_json(msgspec.to_builtins(found))
    else:
        _say(found, where)
    for text in found.notes:
        terminal.note(text)


def _say(report: "Report", where: str) -> None:
    from gpuslice.commands.diagnosis.words import join_names

    rows, unqueued = report.queues or [], report.unqueued
    cells = [[name, *_figures(row)] for name, row in zip(branches(rows), rows, strict=True)]
    if unqueued and (unqueued.namespaces or not rows):
        used = f"{unqueued.used:.10g}"
        cells.append([_NO_QUEUE, "0", "-", "1", used, used if rows else "-", str(unqueued.waiting), ""])
    if cells:
        columns = len(_QUEUES) - (not any(row.models for row in rows))
        terminal.say_table(_QUEUES[:columns], (each[:columns] for each in cells))
    _say_over_time(rows)
    _say_policies(rows)
    if report.waiting:
        if cells:
            terminal.say()
        terminal.say_table(_WORKLOADS, map(_workload, report.waiting))
    for row in (each for each in rows if each.problem):
        terminal.note(f"GPUQueue {row.name}: {row.problem}")
    if report.own_only:
        if report.queues == []:
            terminal.note(f"namespace {where} has no GPUQueue, and so no guarantee and no limit")
        return
    if not rows:
        terminal.note("there is no GPUQueue, so nothing is limited or reclaimed")
    elif unqueued and unqueued.namespaces:
        terminal.note(f"no GPUQueue selects {join_names(unqueued.namespaces)}, so nothing limits that work")
    pending = sum(row.waiting or 0 for row in rows if not row.depth) + (unqueued.waiting if unqueued else 0)
    if where and pending > len(report.waiting):
        terminal.note(f"more workloads are pending outside namespace {where}: -A shows them")


def _say_over_time(rows: Sequence["Queue"]) -> None:
    """Adds the tables of standings and of budgets, if they have anything to tell."""
    from gpuslice.commands.queues import why_its_turn

    if any(row.standing and (row.waiting or row.standing.past_borrowed) for row in rows):
        terminal.say()
        terminal.say_table(
            _STANDINGS,
            (
                [
                    name,
                    f"{its.past_borrowed:.10g}",
                    f"{its.score:.10g}",
                    str(its.turn or "-"),
                    why_its_turn(row),
                ]
                for name, row in zip(branches(rows), rows, strict=True)
                if (its := row.standing)
            ),
        )
    if limited := [row for row in rows if row.budget or row.max_run_time]:
        terminal.say()
        terminal.say_table(_LIMITS, ([row.name, row.max_run_time or "-", *_budget(row)] for row in limited))


def _say_policies(rows: Sequence["Queue"]) -> None:
    from gpuslice.commands.queues import describe_idle, describe_reclaim

    cells = [
        [
            row.name,
            "?" if row.suspended is None else str(row.suspended),
            describe_idle(row.policies) or "-",
            describe_reclaim(row.policies),
        ]
        for row in rows
        if row.policies or row.suspended
    ]
    if cells:
        terminal.say()
        terminal.say_table(_POLICIES, cells)


def _budget(row: "Queue") -> list[terminal.Piece]:
    if (budget := row.budget) is None:
        return ["-"] * 3
    spent = terminal.Styled(f"{budget.spent_gpu_hours:.10g}", "red" if budget.exhausted else None)
    return [f"{budget.gpu_hours:.10g} GPU hours a {budget.period}", spent, budget.renews]


def branches(rows: Sequence["Queue"]) -> Iterator[str]:
    last_child = {row.parent: row.name for row in rows}
    stems: list[str] = []
    for row in rows:
        last = last_child[row.parent] == row.name
        del stems[row.depth :]
        yield "".join(stems[1:]) + ("└─ " if last else "├─ ") * bool(row.depth) + row.name
        stems.append("   " if last else "│  ")


def _figures(row: "Queue") -> list[terminal.Piece]:
    def figure(number: float | None) -> str:
        return "-" if number is None else f"{number:.10g}"

    models = (f"{each.name} {figure(each.guarantee)}/{figure(each.limit)}" for each in row.models)
    return [
        *map(figure, (row.guarantee, row.limit, row.weight, row.used)),
        terminal.Styled(figure(row.borrowed), "yellow" if row.borrowed else None),
        figure(row.waiting),
        ", ".join(models),
    ]


def _workload(workload: "Workload") -> list[str]:
    from gpuslice.api.times import parse_instant
    from gpuslice.commands.diagnosis.words import format_age

    now = time.time()
    wait = workload.expected_start and parse_instant(workload.expected_start) - now
    return [
        "?" if workload.queue is None else workload.queue or "-",
        str(workload.place_in_line or "-"),
        workload.namespace,
        f"{'gang' if workload.gang else 'pod'}/{workload.name}",
        str(workload.pods),
        format_age(now - parse_instant(workload.created)),
        "-" if not isinstance(wait, float) else f"in {format_age(wait)}" if wait > 0 else "due",
        workload.reason,
    ]
