"""Defines the command `gpuslice run`."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.cli import options
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.agent.control import Admit, Lease

app = typer.Typer()

_AGENT_TIMEOUT_SECONDS = 8


@app.command("run", context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND", help="The command to run, with its arguments, after --.", show_default=False
        ),
    ],
    state_dir: Annotated[Path, typer.Option(metavar="DIR", help="The --state-dir of the standalone agent.")],
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The slice's GPU memory, such as 2Gi.", show_default="a whole GPU"),
    ] = None,
    compute: Annotated[
        int,
        typer.Option(
            min=1, max=100, metavar="PERCENT", help="The percentage of GPU time that the slice is guaranteed."
        ),
    ] = 1,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100,
            metavar="PERCENT",
            help=(
                "The highest percentage of GPU time that the slice may use, including idle time that it "
                "borrows."
            ),
        ),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INDEX|UUID",
            help="The GPU to use. Repeat it to get the same slice on each of several GPUs.",
            show_default="the fullest that has room",
        ),
    ] = None,
    suspend_after: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help=(
                "Suspend the command once it has made no CUDA call for so long, such as 10m, and lend its "
                "room. Its next call resumes it."
            ),
            show_default="never",
        ),
    ] = None,
    no_borrow: Annotated[
        bool, typer.Option("--no-borrow", help="Fail rather than run in the room of a suspended command.")
    ] = False,
    preemptible: Annotated[
        bool,
        typer.Option(
            "--preemptible",
            help="Let the agent end the command, if it must give back room and cannot be suspended.",
        ),
    ] = False,
) -> None:
    """Run a command in a slice of a GPU, on a machine with a standalone agent."""
    from gpuslice.agent.control import Admit

    if limit is not None and limit < compute:
        raise BadInput(f"--limit {limit} is below --compute {compute}: raise the first or lower the second")
    size = None if memory is None else _bytes(memory)
    wanted = Admit(
        memory=size,
        compute=compute,
        limit=limit,
        gpus=tuple(gpu or ()),
        suspend_after=None if suspend_after is None else _idle_seconds(suspend_after),
        borrow=not no_borrow,
        preemptible=preemptible,
    )
    lease = _lease(state_dir, wanted)
    if lease.notice:
        print(f"gpuslice: {lease.notice}", file=sys.stderr, flush=True)

    _mark_descendants(lease)
    # This process becomes the command, so signals and the exit status need no passing on.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, _environment(lease))
    except (OSError, ValueError) as error:
        print(f"gpuslice: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        raise typer.Exit(126 if isinstance(error, PermissionError) else 127) from None


def _bytes(quantity: str) -> int:
    from gpuslice.api.quantity import MIB, up_to_mib, whole

    size = whole(quantity)
    if not MIB <= size <= 1 << 50:
        raise BadInput(f"--memory is {quantity}: give from 1Mi to 1Pi, with its unit, such as 512Mi or 2Gi")
    return up_to_mib(size)


def _idle_seconds(duration: str) -> float:
    if not 1 <= (seconds := options.seconds("--suspend-after", duration)) <= 365 * 86400:
        raise BadInput(f"--suspend-after is {duration}: give from 1s to a year, such as 10m")
    return seconds


def _lease(state_dir: Path, wanted: "Admit") -> "Lease":
    from gpuslice.agent.control import AgentUnavailable, admit, how_to_start

    give_up = time.monotonic() + _AGENT_TIMEOUT_SECONDS
    while True:
        try:
            return run_async(admit(state_dir, wanted))
        except AgentUnavailable as error:
            if time.monotonic() > give_up:
                raise GpusliceError(f"{error}: {how_to_start(state_dir)}") from None
            time.sleep(0.05)


def _mark_descendants(lease: "Lease") -> None:
    """Marks the command's descendants, so that the agent can find them once it has ended.

    An agent of release 0.2.0 sends no mark.
    """
    import resource

    from gpuslice.agent.processes import MARK_VARIABLE, RLIMIT_LOCKS

    if mark := lease.environment.pop(MARK_VARIABLE, None):
        try:
            resource.setrlimit(RLIMIT_LOCKS, (int(mark), resource.getrlimit(RLIMIT_LOCKS)[1]))
        except (OSError, ValueError) as error:
            print(
                f"gpuslice: cannot set RLIMIT_LOCKS ({error}), so a process that the command leaves in the "
                "background may lose the slice: have the command wait for it, or make `ulimit -Hx` unlimited",
                file=sys.stderr,
            )


def _environment(lease: "Lease") -> dict[str, str]:
    """Returns the command's environment, which keeps the user's own preloads and library path.

    native/shim/exec.c reads GPUSLICE_PRELOAD and GPUSLICE_KEEP.
    """
    ours = dict(lease.environment, GPUSLICE_PRELOAD=":".join(lease.preload))
    if "LD_LIBRARY_PATH" in ours:
        ours["LD_LIBRARY_PATH"] = _joined(ours["LD_LIBRARY_PATH"], os.environ.get("LD_LIBRARY_PATH"))
    ours["GPUSLICE_KEEP"] = _joined(*ours, "GPUSLICE_KEEP")
    theirs = os.environ.get("LD_PRELOAD", "").replace(os.environ.get("GPUSLICE_PRELOAD", ""), "").strip(":")
    return {**os.environ, **ours, "LD_PRELOAD": _joined(theirs, *lease.preload)}


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
