"""`gpuslice inject`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.api.errors import BadInput

app = typer.Typer()


@app.command("inject")
def inject(
    gpu: Annotated[str, typer.Argument(metavar="GPU", help="Such as gpu-0 or, for an Xid, gpu-0-mig-1-0.")],
    fault: Annotated[
        str,
        typer.Argument(
            metavar="FAULT",
            help="xid=NUMBER, ecc, ecc-corrected, lost, hang, exclusive, prohibited or recover.",
        ),
    ],
    mock_state: Annotated[
        Path,
        typer.Option(metavar="DIR", envvar="GPUSLICE_MOCK_STATE", help="The folder of the mock GPUs."),
    ] = Path("/run/gpuslice-mock"),
) -> None:
    """Make a mock GPU of this machine ill, or well again. In a cluster, run it in the agent's container."""
    from gpuslice.gpu import mock_faults

    name = re.fullmatch(r"gpu-([0-9]{1,4})(?:-mig-([0-9]{1,2})-0)?", gpu)
    if name is None:
        raise BadInput(f"{gpu[:80]!r} is not the name of a card: write one such as gpu-0")
    mock_faults.inject(mock_state, int(name[1]), fault, int(name[2]) if name[2] else None)
