"""Defines the command `gpuslice agent`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import daemon_options, options
from gpuslice.cli import share_options as share
from gpuslice.cli.interrupts import run_async

app = typer.Typer()


@app.command("agent")
def agent(
    state_dir: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The directory for the agent's sockets and its records of slices."),
    ],
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Give slices to `gpuslice run`, without Kubernetes.")
    ] = False,
    oversubscription: Annotated[
        float,
        typer.Option(
            metavar="RATIO",
            help="With --standalone, the most that a GPU's slices may add up to, in times its memory.",
        ),
    ] = 2.0,
    turn: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="With --standalone, how long a busy command keeps a GPU that another waits for.",
        ),
    ] = "5m",
    mock: Annotated[str | None, typer.Option(metavar="SPEC", help="Use mock GPUs, such as 2xA100.")] = None,
    mock_state: Annotated[Path | None, typer.Option(hidden=True)] = None,
    mock_seed: Annotated[str, typer.Option(hidden=True)] = "",
    mock_host_memory: Annotated[str, typer.Option(hidden=True)] = "1Ti",
    checkpoint_patience: Annotated[float, typer.Option(hidden=True)] = 10.0,
    driver_root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The root under which NVIDIA's driver is installed, if it is not /."
        ),
    ] = None,
    max_quota: share.MaxQuota = share.MAX_QUOTA,
    min_quota: share.MinQuota = share.MIN_QUOTA,
    update_rate: share.UpdateRate = share.UPDATE_RATE,
    window_size: share.WindowSize = share.WINDOW_SIZE,
    probe: Annotated[
        bool,
        typer.Option("--probe", help="Start no agent, but exit with 0 if the one in --state-dir answers."),
    ] = False,
    take_over: Annotated[bool, typer.Option("--take-over", hidden=True)] = False,
    policy: Annotated[str, typer.Option(hidden=True)] = "adaptive",
    changes: share.Changes = "all",
    log_format: daemon_options.LogFormat = daemon_options.Format.TEXT,
    log_level: daemon_options.LogLevel = daemon_options.Level.INFO,
) -> None:
    """Enforce the memory and the share of time of each slice on this machine's GPUs."""
    import sys

    if sys.platform != "linux":
        raise BadInput("the agent runs only on Linux: here, try `gpuslice simulate share`")
    if probe:
        from gpuslice.agent.control import status

        run_async(status(state_dir))
        return

    if not 1 <= oversubscription <= 100:
        raise BadInput(f"--oversubscription is {oversubscription:g}: give a ratio from 1 to 100, such as 2")
    if (turn_seconds := options.seconds("--turn", turn)) < 1:
        raise BadInput(f"--turn is {turn}: give at least 1s")

    from gpuslice.agent.server import serve
    from gpuslice.agent.standalone import Settings
    from gpuslice.agent.suspension import checkpointer, suspender
    from gpuslice.api.quantity import whole
    from gpuslice.cli.daemon import collecting_garbage, run_daemon
    from gpuslice.sharing.policies import changes_named, policy_named
    from gpuslice.sharing.policy import settings_in_ms

    make_policy = policy_named(policy)
    settings = settings_in_ms(max_quota, min_quota, update_rate, window_size, changes_named(changes))
    state_dir = state_dir.resolve()
    variables = {} if mock is None else _start_mock(mock, mock_state or state_dir / "mock", mock_seed)
    root = driver_root if mock is None else None
    suspension = suspender.Settings(
        cuda=checkpointer.Cuda(root, variables),
        patience=checkpoint_patience,
        simulated_host_memory=None if mock is None else whole(mock_host_memory),
    )
    work = serve(
        state_dir,
        lambda now: make_policy(settings, now),
        driver_root=root,
        admits=Settings(variables, oversubscription, turn_seconds) if standalone else None,
        suspension=suspension,
        take_over=take_over,
    )
    run_daemon(collecting_garbage(work), log_format, log_level)


def _start_mock(spec: str, state: Path, seed: str) -> dict[str, str]:
    """Returns the variables with which a command finds the same GPUs."""
    from gpuslice.gpu import mock

    mock.create(state, spec, seed=seed)
    mock.activate(state)
    return mock.environment(state, {})
