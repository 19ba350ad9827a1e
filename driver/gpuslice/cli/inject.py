"""Defines the command `gpuslice inject`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.api.errors import BadInput

app = typer.Typer()


@app.command("inject")
def inject(
    gpu: Annotated[
        str,
        typer.Argument(
            metavar="GPU",
            help="The GPU, such as gpu-0. An Xid may also name a MIG instance, such as gpu-0-mig-1-0.",
        ),
    ],
    fault: Annotated[
        str,
        typer.Argument(
            metavar="FAULT",
            help=(
                "The fault: xid=NUMBER, ecc, ecc-corrected, lost, hang, exclusive or prohibited; or for "
                "suspension, call-hang, checkpoint-hang, checkpoint-fail, checkpoint-break, restore-hang, "
                "restore-fail, restore-corrupt, slow-init or full-image. Give recover to clear it."
            ),
        ),
    ],
    mock_state: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            envvar="GPUSLICE_MOCK_STATE",
            help="The directory that holds the state of the mock GPUs.",
        ),
    ] = Path("/run/gpuslice-mock"),
) -> None:
    """Inject a fault into a mock GPU of this machine, or clear it.

    In a cluster, run this in the agent's container.
    """
    from gpuslice.gpu import mock_faults

    name = re.fullmatch(r"gpu-([0-9]{1,4})(?:-mig-([0-9]{1,2})-0)?", gpu)
    if name is None:
        raise BadInput(f"{gpu[:80]!r} is not the name of a GPU: write one such as gpu-0")
    mock_faults.inject(mock_state, int(name[1]), fault, int(name[2]) if name[2] else None)
