"""Defines the command `gpuslice ui`."""

from typing import Annotated

import typer

from gpuslice.api.chart import DEFAULT_NAMESPACE
from gpuslice.cli import options, terminal
from gpuslice.cli.interrupts import run_async

app = typer.Typer()


@app.command("ui")
def ui(
    port: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=65535,
            help="Listen on this port of 127.0.0.1. The default is any that is free.",
            show_default=False,
        ),
    ] = 0,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    gpuslice_namespace: options.GpusliceNamespace = DEFAULT_NAMESPACE,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Serve a read-only web page with the map of GPUs, the queues, and usage over time.

    It prints the page's address, which holds a secret, and runs until you press Ctrl-C. Without -n, the page
    covers every namespace if you may see them all, and otherwise that of your kubeconfig context.
    """

    import logging

    from gpuslice.commands.ui.answers import Answers
    from gpuslice.commands.ui.server import serve

    options.check_gpuslice_namespace(gpuslice_namespace)
    # The page tells of an outage. The watches would repeat it here every few seconds.
    logging.getLogger("gpuslice.kube.informer").setLevel(logging.ERROR)

    def announce(address: str) -> None:
        terminal.say(address)
        terminal.note("paste this address into a browser, and keep it to yourself. Ctrl-C stops the page")

    async def run() -> None:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            widen = not (namespace or all_namespaces)
            await serve(Answers(client, gpuslice_namespace, where, widen=widen), port, announce)

    run_async(run())
