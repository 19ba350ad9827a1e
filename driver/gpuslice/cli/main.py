"""Puts the commands together. Each imports what is heavy only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from gpuslice import __version__
from gpuslice.cli import (
    advise,
    agent,
    check,
    cleanup,
    completion,
    controller,
    convert,
    defrag,
    doctor,
    drain,
    group,
    inject,
    plugin,
    queues,
    rebalance,
    resize,
    run,
    sandbox,
    selftest,
    simulate_pack,
    simulate_queue,
    simulate_share,
    suspend,
    top,
    ui,
    usage,
    why,
)

# Help is plain, as kubectl's is: importing rich would double the time that it takes.
app = typer.Typer(
    cls=group.Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
simulate = typer.Typer(
    no_args_is_help=True,
    help="Simulate placement, queueing or time sharing with gpuslice's own decision code.",
)

for _command in (
    top,
    why,
    queues,
    usage,
    advise,
    ui,
    doctor,
    check,
    convert,
    resize,
    suspend,
    rebalance,
    drain,
    defrag,
    cleanup,
    selftest,
    sandbox,
    inject,
    run,
    agent,
    plugin,
    controller,
):
    app.add_typer(_command.app)
simulate.add_typer(simulate_pack.app)
simulate.add_typer(simulate_queue.app)
simulate.add_typer(simulate_share.app)
app.add_typer(simulate, name="simulate")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gpuslice {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Share GPUs between Kubernetes pods, and enforce each pod's GPU memory and share of GPU time."""


def main() -> None:
    app(prog_name=group.name_as_typed())


def complete_for_kubectl() -> None:
    completion.answer_kubectl(app)
