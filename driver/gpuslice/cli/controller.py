"""`gpuslice controller`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.api.names import DRIVER
from gpuslice.scheduling.policies import DEFAULT_POLICY, POLICIES

app = typer.Typer()


@app.command("controller", rich_help_panel="Run by the chart")
def controller(
    namespace: Annotated[str, typer.Option(help="Where the chart is installed.")] = "gpuslice-system",
    placement: Annotated[str, typer.Option(help=f"One of {', '.join(POLICIES)}.")] = DEFAULT_POLICY,
    other_driver: Annotated[
        list[str] | None, typer.Option(help="Also allocate this DRA driver's claims. May be repeated.")
    ] = None,
    kubeconfig: Annotated[Path | None, typer.Option(help="Default: the pod's service account.")] = None,
    webhook_port: Annotated[int, typer.Option(min=1, max=65535, help="For the webhook and probes.")] = 9443,
    # For the rootless sandbox, whose API server is on the same machine.
    webhook_url: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Gate pods that claim a GPU, allocate their claims, and let them go."""
    from gpuslice.cli.daemon import run_daemon
    from gpuslice.controller.choice import Settings
    from gpuslice.controller.replica import Endpoint, run

    if placement not in POLICIES:
        raise BadInput(f"there is no placement policy {placement!r}: choose one of {', '.join(POLICIES)}")
    settings = Settings(placement, frozenset([DRIVER, *(other_driver or ())]))
    run_daemon(run(kubeconfig, namespace, Endpoint(webhook_port, webhook_url), settings))
