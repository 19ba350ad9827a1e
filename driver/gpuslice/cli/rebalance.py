"""Defines the command `gpuslice rebalance`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import options, progress_report, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.resize.progress import Progress

app = typer.Typer()


@app.command("rebalance")
def rebalance(
    name: Annotated[
        str, typer.Argument(metavar="GANG", help="The gang's name. For a Job, this is the Job's name.")
    ],
    weights: Annotated[
        str | None, typer.Option(metavar="W,W,...", help="The relative load of each rank, in rank order.")
    ] = None,
    auto: Annotated[
        bool,
        typer.Option("--auto", help="From now on, set the weights from the GPU time that each rank uses."),
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Wait this long for the result.")
    ] = progress_report.TIMEOUT,
    namespace: options.Namespace = None,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Redistribute a running gang's compute and CPU among its ranks.

    Either every rank changes or none does. Exits with 1 on a refusal or a timeout. A timeout does not cancel
    the request.
    """

    from gpuslice.api.resizing import read_weights

    if auto == (weights is not None):
        raise BadInput("give either --weights, as in --weights 4,3,2,1, or --auto")
    wanted = None if weights is None else read_weights(weights, "--weights")
    seconds = options.seconds("--timeout", timeout)

    async def run() -> tuple[str, dict[str, str], "Progress"]:
        from gpuslice.commands.resize import gangs
        from gpuslice.commands.resize.progress import wait_for_result
        from gpuslice.kube.kinds import PODS

        async with options.connect_to_cluster(kubeconfig, context, namespace) as (client, where):
            gang, asked = await gangs.request_rebalance(client, where, name, wanted)
            read_progress = partial(gangs.rebalance_progress, gang, asked)
            progress = await wait_for_result(
                client,
                PODS,
                where,
                read_progress,
                seconds,
                partial(progress_report.wait_reporter(), str(gang)),
            )
            return str(gang), {"namespace": where, "gang": name, "asked": str(asked)}, progress

    subject, about, progress = run_async(run())
    if as_json:
        terminal.say_json(progress_report.as_json(about, progress))
    else:
        progress_report.say_result(subject, progress, _lines(subject, progress))
    if progress_report.has_failed(progress):
        raise typer.Exit(1)


def _lines(subject: str, progress: "Progress") -> Iterator[str]:
    yield f"{subject}: {progress.message or progress.state}"
    for name, unit in (("compute", ""), ("cpu", "m")):
        if shares := progress.details.get(name):
            yield f"{name} by rank: {', '.join(f'{share}{unit}' for share in shares)}"
