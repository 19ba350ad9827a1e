"""Defines the commands `gpuslice suspend` and `gpuslice resume`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import claim_requests, completion, options, progress_report, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.api.suspension import Action
    from gpuslice.commands.resize.progress import Progress
    from gpuslice.commands.resize.requests import Request

app = typer.Typer()

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="POD | CLAIM | KIND/NAME | PID",
        help="The pod or claim, or what owns the pods, such as job/train or deploy/web. With --state-dir, "
        "a process of `gpuslice run`.",
        autocompletion=completion.targets,
        show_default=False,
    ),
]
Wait = Annotated[
    bool, typer.Option("--wait/--no-wait", help="Wait for the outcome, or only make the request.")
]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="Wait this long.")]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Ask the standalone agent with this --state-dir, and no cluster."),
]

_DONE = {
    "true": "is suspended, until its next CUDA call",
    "hold": "is suspended, until `gpuslice resume`",
    "false": "is running",
}


@app.command("suspend")
def suspend(
    names: Names = None,
    hold: Annotated[
        bool, typer.Option("--hold", help="Keep it suspended until `gpuslice resume`. Its CUDA calls wait.")
    ] = False,
    selector: claim_requests.Selector = "",
    wait: Wait = True,
    timeout: Timeout = progress_report.TIMEOUT,
    state_dir: StateDir = None,
    namespace: options.Namespace = None,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Move running pods' GPU state to host memory, so that others can use their room.

    The pods keep running, and lose nothing. A slice wakes at its next CUDA call, unless you give --hold.
    Exits with 1 if a slice cannot be suspended, wakes again at once, or takes too long. A timeout does not
    cancel the request.
    """
    word = "hold" if hold else "true"
    _ask(word, names, selector, wait, timeout, state_dir, as_json, (kubeconfig, context, namespace))


@app.command("resume")
def resume(
    names: Names = None,
    selector: claim_requests.Selector = "",
    wait: Wait = True,
    timeout: Timeout = progress_report.TIMEOUT,
    state_dir: StateDir = None,
    namespace: options.Namespace = None,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Bring suspended slices back to their GPUs now.

    Whatever runs in their room is suspended or evicted first. Exits with 1 if that takes too long. A timeout
    does not cancel the request.
    """
    _ask("false", names, selector, wait, timeout, state_dir, as_json, (kubeconfig, context, namespace))


def _ask(
    word: str,
    names: list[str] | None,
    selector: str,
    wait: bool,
    timeout: str,
    state_dir: Path | None,
    as_json: bool,
    cluster: tuple[Path | None, str | None, str | None],
) -> None:
    from gpuslice.api.suspension import Action

    action, seconds = Action(word), options.seconds("--timeout", timeout)
    if state_dir is not None:
        if selector or any(cluster):
            raise BadInput("--state-dir needs no cluster: leave out -l, -n, --kubeconfig and --context")
        _ask_agent(action, state_dir, names or [], seconds if wait else None, as_json)
        return
    targets = claim_requests.targets_of(names, selector)

    async def run() -> tuple[list["Request"], list[str]]:
        from gpuslice.commands.resize.requests import wait_for_all
        from gpuslice.commands.resize.selection import select_claims
        from gpuslice.commands.suspend import claims

        async with options.connect_to_cluster(*cluster) as (client, where):
            selection = await select_claims(client, where, targets, selector, is_resize=False)
            claims.leave_out_unallocated(selection)
            requests = await claims.request_all(client, selection.claims.values(), action)
            if wait:
                report_wait = claim_requests.wait_reporter()
                await wait_for_all(client, requests, seconds, report_wait, claims.suspension_progress)
            return requests, selection.notes

    requests, notes = run_async(run())
    is_one = len(targets) == len(requests) == 1 and not targets[0].is_owner
    claim_requests.finish(requests, notes, partial(_lines, action), as_json=as_json, as_list=not is_one)


def _ask_agent(
    action: "Action", state_dir: Path, words: list[str], seconds: float | None, as_json: bool
) -> None:
    from gpuslice.commands.suspend.standalone import ask_agent, read_pid

    pid = read_pid(words)
    subject = f"the slice of process {pid}"
    report_wait = partial(progress_report.wait_reporter(), subject)
    progress = run_async(ask_agent(state_dir, pid, action, seconds, report_wait))
    if as_json:
        terminal.say_json({"pid": pid} | progress_report.as_json({"asked": action}, progress))
    else:
        progress_report.say_result(subject, progress, _lines(action, subject, progress, True))
    if progress_report.has_failed(progress):
        raise typer.Exit(1)


def _lines(action: "Action", subject: str, progress: "Progress", is_one: bool) -> Iterator[str]:
    if progress.state == "requested":
        yield f"{subject}: asked to {'resume' if action == 'false' else 'suspend'}"
    else:
        yield f"{subject} {_DONE[action]}"
