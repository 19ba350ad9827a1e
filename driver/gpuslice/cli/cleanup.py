"""Defines the command `gpuslice cleanup`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.chart import DEFAULT_NAMESPACE
from gpuslice.cli import options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.controller.cleanup import Outcome

app = typer.Typer()

_MOST_NAMED = 20


@app.command("cleanup")
def cleanup(
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help=(
                "Change nothing, but list the pods that could not terminate once gpuslice is removed. Exits "
                "with 1 if there are any."
            ),
        ),
    ] = False,
    namespace: Annotated[
        str,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The namespace in which the chart was installed."
        ),
    ] = DEFAULT_NAMESPACE,
    stop_nodes: Annotated[bool, typer.Option("--stop-nodes", hidden=True)] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Release waiting pods and delete leftovers, after gpuslice is removed or its controller turned off."""

    from gpuslice.controller import cleanup as steps

    async def work() -> "Outcome":
        async with options.connect_to_cluster(kubeconfig, context, namespace) as (client, where):
            if dry_run:
                return await steps.preview(client)
            return await (steps.stop_nodes if stop_nodes else steps.clean_up)(client, where)

    outcome = run_async(work())
    if as_json:
        terminal.say_json(asdict(outcome))
    else:
        for line in (*(() if stop_nodes else _lines(outcome, dry_run)), *_of_suspended(outcome, dry_run)):
            terminal.say(line)
    for failure in outcome.failures[:_MOST_NAMED]:
        terminal.note(failure)
    if outcome.failures:
        terminal.note(
            f"changes refused: {len(outcome.failures)}. Fix the cause, and run `gpuslice cleanup` again"
        )
    if outcome.failures or (dry_run and outcome.live):
        raise typer.Exit(1)


def _lines(outcome: "Outcome", dry_run: bool) -> Iterator[str]:
    from gpuslice.controller.cleanup import STRANDED

    if dry_run:
        yield f"Waiting pods that a removal would release: {len(outcome.released)}."
    else:
        yield (
            f"Pods released: {len(outcome.released)}. Unused allocations freed: {len(outcome.freed)}. "
            f"Objects deleted: {len(outcome.deleted)}."
        )
    pods = sorted({pod for holders in outcome.live.values() for pod in holders})
    if pods:
        yield "WARNING: these pods hold gpuslice claims:"
        yield from _named(pods)
        yield "Delete them before `helm uninstall`." if dry_run else STRANDED
    elif dry_run:
        yield "No pod holds a gpuslice claim."


def _of_suspended(outcome: "Outcome", dry_run: bool) -> Iterator[str]:
    from gpuslice.controller.cleanup import LEFT_SUSPENDED

    if outcome.suspended:
        yield "WARNING: these pods are suspended:"
        yield from _named(outcome.suspended)
        if dry_run:
            yield "A removal resumes only those that have room. Run `gpuslice resume` for each first."
        else:
            yield LEFT_SUSPENDED if outcome.removed else "Each resumes as soon as its GPU has room for it."


def _named(pods: list[str]) -> Iterator[str]:
    yield from (f"  {pod}" for pod in pods[:_MOST_NAMED])
    if len(pods) > _MOST_NAMED:
        yield f"  and {len(pods) - _MOST_NAMED} more, which `gpuslice cleanup --dry-run --json` lists"
