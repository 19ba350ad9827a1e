"""Defines the command `gpuslice selftest`."""

from typing import Annotated

import typer

from gpuslice.api.errors import BadInput, GpusliceError

app = typer.Typer()

_COLOURS = {"pass": "green", "fail": "red", "skip": "yellow", "info": None}


@app.command("selftest")
def selftest(
    gpu: Annotated[
        str | None,
        typer.Option(metavar="INDEX|UUID", help="The GPU to test.", show_default="the first idle one"),
    ] = None,
    mock: Annotated[str | None, typer.Option(metavar="SPEC", help="Use mock GPUs, such as 1xA100.")] = None,
    seconds: Annotated[float, typer.Option(help="Measure each rate for this many seconds.")] = 5,
    skip_managed: Annotated[
        bool, typer.Option("--skip-managed", help="Skip the check that allocates managed memory.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Check that slices are enforced on this machine's GPU. It needs neither a cluster nor root."""
    import signal
    import sys

    if sys.platform != "linux":
        raise BadInput("the selftest runs only on Linux")
    if not 0.5 <= seconds <= 600:
        raise BadInput(f"--seconds is {seconds:g}: give from 0.5 to 600")

    import msgspec

    from gpuslice.commands.selftest import checks
    from gpuslice.commands.selftest.rig import driver
    from gpuslice.gpu.discovery import discover

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that our agent ends too.
    results = []
    with driver(mock, "try `gpuslice selftest --mock 1xA100`") as environment:
        chosen = checks.choose(discover(), gpu)
        for check in checks.run(chosen, environment, seconds, mock is not None, not skip_managed):
            results.append(check)
            verdict = typer.style(check.result.upper(), fg=_COLOURS[check.result])
            typer.echo(f"{verdict}  {check.name}: {check.message}", err=as_json)
    if as_json:
        typer.echo(msgspec.json.encode(results).decode())
    if failed := [check.name for check in results if check.result is checks.Verdict.FAIL]:
        what = "suspension" if all(name.startswith(checks.SUSPENSION) for name in failed) else "slices"
        raise GpusliceError(f"{len(failed)} of the checks failed, so do not rely on {what} on this GPU yet")
