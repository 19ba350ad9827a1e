"""Defines the command `gpuslice resize`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import completion, options, progress_report, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.api.resizing import Resize
    from gpuslice.commands.resize.progress import Progress
    from gpuslice.commands.resize.requests import Request

app = typer.Typer()


@app.command("resize")
def resize(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="POD | CLAIM | KIND/NAME",
            help="The pod or claim to resize, or what owns the pods, such as job/train or deploy/web.",
            autocompletion=completion.targets,
        ),
    ],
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
    from gpuslice.commands.targets.arguments import read_targets

    wanted = _wanted(memory, compute, limit)
    seconds = options.seconds("--timeout", progress_report.TIMEOUT if timeout is None else timeout)

    targets = read_targets(names)

    async def run() -> tuple[list["Request"], list[str]]:
        from gpuslice.commands.resize.requests import request_all, wait_for_all
        from gpuslice.commands.resize.selection import select_claims

        async with options.connect_to_cluster(kubeconfig, context, namespace) as (client, where):
            selection = await select_claims(client, where, targets)
            requests = await request_all(client, selection.claims.values(), wanted)
            for withdrawn, alike in _grouped(requests, lambda each: ", ".join(each.withdrawn)).items():
                if withdrawn:
                    terminal.note(
                        f"{_subject(alike)} no longer waits for {withdrawn}: give that too to keep it"
                    )
            if wait or timeout:
                report_wait = progress_report.wait_reporter()
                await wait_for_all(
                    client, requests, seconds, lambda each: report_wait(_subject([each]), each.progress)
                )
            return requests, selection.notes

    requests, notes = run_async(run())
    if as_json:
        results = [progress_report.as_json(_about(each), each.progress) for each in requests]
        terminal.say_json(results[0] if len(targets) == 1 and not targets[0].is_owner else results)
    else:
        for alike in _grouped(requests, _outcome).values():
            subject, progress = _subject(alike), alike[0].progress
            progress_report.say_result(subject, progress, _lines(subject, wanted, progress, len(alike) == 1))
    for note in notes:
        terminal.note(note)
    if any(progress_report.has_failed(each.progress) for each in requests):
        raise typer.Exit(1)


def _grouped(requests: Sequence["Request"], key: Callable[["Request"], str]) -> dict[str, list["Request"]]:
    groups: dict[str, list[Request]] = {}
    for each in requests:
        groups.setdefault(key(each), []).append(each)
    return groups


def _outcome(request: "Request") -> str:
    progress = request.progress
    sizes = [(each["memory"], each["compute"], each["limit"]) for each in progress.details.get("slices", ())]
    return f"{progress.state} {progress.reason} {sizes}"


def _subject(alike: Sequence["Request"]) -> str:
    first = f"claim {alike[0].claim.key}"
    return first if len(alike) == 1 else f"each of {len(alike)} claims ({alike[0].claim.key} and others)"


def _about(request: "Request") -> dict[str, str]:
    meta = request.claim.metadata
    return {"namespace": meta.namespace, "claim": meta.name, "asked": request.asked}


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


def _lines(subject: str, wanted: "Resize", progress: "Progress", is_one: bool) -> Iterator[str]:
    from gpuslice.api.quantity import format_quantity

    if "slices" not in progress.details:
        yield f"{subject}: asked for {wanted}"
    for each in progress.details.get("slices", ()):
        limit = f"limit {each['limit']}" if each["limit"] else "no limit"
        yield (
            f"{subject} has memory {format_quantity(each['memory'])}, compute {each['compute']} and {limit}"
            + f" on {each['node']}/{each['device']}" * is_one
        )
