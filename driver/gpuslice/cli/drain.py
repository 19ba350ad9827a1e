"""Defines the command `gpuslice drain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import completion, options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.drain.outcome import Outcome

app = typer.Typer()


@app.command("drain")
def drain(
    node: Annotated[
        str,
        typer.Argument(metavar="NODE", help="The node that has the GPUs.", autocompletion=completion.nodes),
    ],
    gpus: Annotated[
        list[str],
        typer.Argument(metavar="GPU", help="The GPUs to drain: names such as gpu-0, UUIDs, or all."),
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Put the GPUs back in service.")] = False,
    evict: Annotated[
        bool, typer.Option("--evict", help="Also evict their pods, as far as disruption budgets allow.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="With --evict, also evict pods that nothing would recreate.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")
    ] = False,
    timeout: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="Wait this long for the node to act and for pods to terminate."
        ),
    ] = "2m",
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Take GPUs of a node out of service, so that nothing new starts on them.

    Their pods keep running unless --evict is given. Exits with 1 on a timeout, which undoes nothing.
    """

    from gpuslice.api.validation import is_dns_subdomain

    node = node.removeprefix("node/")
    if not is_dns_subdomain(node):
        raise BadInput(f"{node[:80]!r} cannot be the name of a node: see `kubectl get nodes`")
    if undo and evict:
        raise BadInput("--undo evicts nothing: leave out --evict")
    if force and not evict:
        raise BadInput("--force applies only to evictions: add --evict, or leave it out")
    seconds = options.seconds("--timeout", timeout)

    async def run() -> "Outcome":
        from gpuslice.commands.drain.steps import DrainRequest, run_drain

        request = DrainRequest(node, tuple(gpus), undo=undo, evict=evict, force=force, dry_run=dry_run)
        async with options.connect_to_cluster(kubeconfig, context) as (client, _):
            return await run_drain(client, request, seconds, terminal.note)

    outcome = run_async(run())
    if as_json:
        import msgspec

        terminal.say_json(msgspec.to_builtins(outcome))
    else:
        _print_outcome(outcome)
    if outcome.result == "timeout":
        raise typer.Exit(1)


def _print_outcome(outcome: "Outcome") -> None:
    suffix = " (dry run)" if outcome.result == "dry-run" else ""
    for gpu in outcome.gpus:
        terminal.say(f"{outcome.node}/{gpu.name} {gpu.state}{gpu.message and f': {gpu.message}'}{suffix}")
    for pod in outcome.evicted:
        terminal.say(f"pod {pod} evicted{suffix}")
    for pod in outcome.remaining:
        hidden = ", though suspended: it needs this GPU and its driver to resume" * (pod in outcome.suspended)
        terminal.say(f"pod {pod} is still on it{hidden}")
    if outcome.message:
        terminal.note(outcome.message)
