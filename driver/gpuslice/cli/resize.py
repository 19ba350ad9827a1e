"""Defines the command `gpuslice resize`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import claim_requests, completion, options, progress_report, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.api.resizing import Resize
    from gpuslice.commands.resize.progress import Progress
    from gpuslice.commands.resize.requests import Request

app = typer.Typer()


@app.command("resize")
def resize(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="POD | CLAIM | KIND/NAME",
            help="The pod or claim to resize, or what owns the pods, such as job/train or deploy/web.",
            autocompletion=completion.targets,
            show_default=False,
        ),
    ] = None,
    selector: claim_requests.Selector = "",
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The new GPU memory, such as 12Gi.")
    ] = None,
    compute: Annotated[
        int | None, typer.Option(min=1, max=100, metavar="PERCENT", help="The new guarantee of GPU time.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100,
            metavar="PERCENT",
            help="The new limit on GPU time, including idle time that is borrowed.",
        ),
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the resize is applied or refused.")
    ] = False,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help=f"Wait this long. It implies --wait. The default is {progress_report.TIMEOUT}.",
        ),
    ] = None,
    namespace: options.Namespace = None,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Change the GPU slices of running pods.

    What is not given stays as it is. The request replaces any earlier one that is still waiting. With --wait,
    exits with 1 on a refusal or a timeout. A timeout does not cancel the request. Pods that are made later
    get the size in their template.
    """
    wanted = _wanted(memory, compute, limit)
    seconds = options.seconds("--timeout", progress_report.TIMEOUT if timeout is None else timeout)

    targets = claim_requests.targets_of(names, selector)

    async def run() -> tuple[list["Request"], list[str]]:
        from gpuslice.commands.resize.requests import request_all, wait_for_all
        from gpuslice.commands.resize.selection import select_claims

        async with options.connect_to_cluster(kubeconfig, context, namespace) as (client, where):
            selection = await select_claims(client, where, targets, selector)
            requests = await request_all(client, selection.claims.values(), wanted)
            for withdrawn, alike in claim_requests.grouped(
                requests, lambda each: ", ".join(each.withdrawn)
            ).items():
                if withdrawn:
                    subject = claim_requests.subject_of(alike)
                    terminal.note(f"{subject} no longer waits for {withdrawn}: give that too to keep it")
            if wait or timeout:
                await wait_for_all(client, requests, seconds, claim_requests.wait_reporter())
            return requests, selection.notes

    requests, notes = run_async(run())
    is_one = len(targets) == 1 and not targets[0].is_owner
    claim_requests.finish(requests, notes, partial(_lines, wanted), as_json=as_json, as_list=not is_one)


def _wanted(memory: str | None, compute: int | None, limit: int | None) -> "Resize":
    from gpuslice.api.quantity import MIB, whole
    from gpuslice.api.resizing import Resize, read_resize

    if memory is None and compute is None and limit is None:
        raise BadInput("there is nothing to change: give --memory, --compute or --limit")
    if compute and limit and limit < compute:
        raise BadInput(f"--limit {limit} is below --compute {compute}: raise the first or lower the second")
    if memory is not None and whole(memory) < MIB:
        raise BadInput(f"--memory is {memory}, which is less than 1Mi: write a size such as 12Gi")
    return Resize(read_resize(f"memory={memory}").memory if memory else None, compute, limit)


def _lines(wanted: "Resize", subject: str, progress: "Progress", is_one: bool) -> Iterator[str]:
    from gpuslice.api.quantity import format_quantity

    if "slices" not in progress.details:
        yield f"{subject}: asked for {wanted}"
    for each in progress.details.get("slices", ()):
        limit = f"limit {each['limit']}" if each["limit"] else "no limit"
        yield (
            f"{subject} has memory {format_quantity(each['memory'])}, compute {each['compute']} and {limit}"
            + f" on {each['node']}/{each['device']}" * is_one
        )
