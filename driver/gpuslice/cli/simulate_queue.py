"""Defines the command `gpuslice simulate queue`."""

from collections.abc import Mapping
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import options, terminal
from gpuslice.cli.replays import (
    check_outputs,
    csv_input,
    policy_option,
    print_table,
    progress_bar,
    read_policies,
)
from gpuslice.commands.diagnosis.words import pluralize
from gpuslice.scheduling.config import DEFAULT_ORDERING, HALF_LIFE, ORDERINGS, SMALL_JOB_GPUS

if TYPE_CHECKING:
    from gpuslice.commands.simulate.queue import Schedule
    from gpuslice.commands.simulate.queue_teams import Teams

app = typer.Typer()

_SYNTHETIC_NODES = 32
_MOST_NODES = 100_000
_MOST_GPUS_PER_NODE = 128
_EVICTIONS = ("evictions", "lost_gpu_hours")  # The table has no room for them.


class TimeFormat(StrEnum):
    SECONDS = "seconds"
    DAYS = "days"
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


@app.command("queue")
def simulate_queue(
    jobs: Annotated[
        Path | None,
        csv_input(
            "Read the trace from this file, which has the columns job_id, submit_time, duration, gpu_num "
            "and optionally user, cpu_num and team."
        ),
    ] = None,
    time_format: Annotated[
        TimeFormat | None,
        typer.Option(
            help="Say what submit_time holds, if the file leaves that open: seconds, a spreadsheet's day "
            "numbers, or dates with day, month and year in this order.",
            show_default=False,
        ),
    ] = None,
    node_count: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=(
                f"The number of nodes. It is required with --jobs, and is otherwise {_SYNTHETIC_NODES} by "
                f"default."
            ),
        ),
    ] = None,
    gpus_per_node: Annotated[int, typer.Option(metavar="N", help="The number of GPUs in every node.")] = 8,
    policy: Annotated[list[str] | None, policy_option(ORDERINGS, DEFAULT_ORDERING)] = None,
    small_job_gpus: Annotated[
        int, typer.Option(metavar="N", help="Under multi-queue, a job of up to this many GPUs is small.")
    ] = SMALL_JOB_GPUS,
    team: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=WEIGHT]",
            help="Give each team in the column team a queue, and this one this weight. Repeat it for each "
            "team whose weight is not 1.",
            show_default=False,
        ),
    ] = None,
    half_life: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="A team's past use counts half after this long. 0s ignores it."
        ),
    ] = f"{HALF_LIFE / 86_400:g}d",
    seed: Annotated[
        int | None,
        typer.Option(
            help="Delay each job by 0 to 59 seconds, at random from this seed.", show_default="no delay"
        ),
    ] = None,
    starts: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="Write each job's start to this file, with the columns job_id, start_time and nodes.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot waits and utilisation in this .png, .svg or .pdf file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Replay a trace through the controller's queue, and show how long its jobs wait under each policy."""
    import json

    from gpuslice.commands.simulate import figures, queue_plot
    from gpuslice.commands.simulate.queue import replay, write_starts
    from gpuslice.commands.simulate.queue_synthetic import Workload, synthetic_jobs
    from gpuslice.commands.simulate.queue_teams import Teams, dealt_to, read_weights, weights_in
    from gpuslice.commands.simulate.queue_trace import jittered, read_jobs

    policies = read_policies(policy or [DEFAULT_ORDERING], ORDERINGS)
    if jobs and node_count is None:
        raise BadInput("--jobs needs the size of the cluster: give --node-count")
    nodes = _SYNTHETIC_NODES if node_count is None else node_count
    _check_range("--node-count", nodes, 1, _MOST_NODES)
    _check_range("--gpus-per-node", gpus_per_node, 1, _MOST_GPUS_PER_NODE)
    _check_range("--small-job-gpus", small_job_gpus, 0, _MOST_NODES * _MOST_GPUS_PER_NODE)
    weights, seconds = read_weights(team or ()), options.seconds("--half-life", half_life)
    if starts and len(policies) > 1:
        raise BadInput("--starts holds one run: give one --policy")
    check_outputs([starts, plot], [jobs])
    if plot:
        figures.check_can_plot(plot)

    gpus = nodes * gpus_per_node
    if jobs:
        trace = read_jobs(jobs, gpus, time_format, terminal.note, teams=bool(weights))
    else:
        trace = synthetic_jobs(gpus, Workload())
        trace = dealt_to(trace, list(weights)) if weights else trace
    weights = weights and weights_in(trace, weights)
    teams = {name: Teams(weights, seconds) for name in policies if weights}
    if seed is not None:
        trace = jittered(trace, seed)
    schedules = {}
    for name in policies:
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task(f"{name:11}", total=len(trace)))
            schedules[name] = replay(
                trace,
                nodes,
                gpus_per_node,
                name,
                small=small_job_gpus,
                teams=teams.get(name),
                progress=advance,
            )

    if starts:
        write_starts(schedules[policies[0]], starts)
    if plot:
        queue_plot.plot(schedules, plot)
    rows = _figures(schedules, gpus_per_node)
    by_team = [row for name, each in teams.items() for row in _team_figures(name, schedules[name], each)]
    if as_json:
        report = {"nodes": nodes, "gpus": gpus, "jobs": len(trace), "policies": rows}
        typer.echo(json.dumps(report | ({"teams": by_team} if by_team else {}), indent=2))
    else:
        adjective = "" if jobs else " synthetic"
        cluster = f"{pluralize(nodes, 'node')} of {pluralize(gpus_per_node, 'GPU')}"
        typer.echo(f"{len(trace):,}{adjective} jobs ran on {cluster}.")
        print_table(
            (
                "Mean wait",
                "p99",
                "Longest",
                f"{gpus_per_node}+ GPUs",
                "Utilisation",
                "Within 2x",
            ),
            ([_cell(*each) for each in row.items() if each[0] not in _EVICTIONS] for row in rows),
        )
        for row in rows:
            if row["evictions"]:
                typer.echo(
                    f"Evictions under {row['policy']}: {row['evictions']:,}, "
                    f"which lost {row['lost_gpu_hours']:,.1f} GPU hours."
                )
        if by_team:
            typer.echo("\nGPU hours and shares are of the time when every team had a job.")
            print_table(
                ("Team", "Weight", "Due", "Share", "GPU hours", "Mean wait"),
                ([_cell(*each) for each in row.items()] for row in by_team),
            )


def _check_range(option: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise BadInput(f"{option} is {value}: give a number from {least} to {most:,}")


def _figures(schedules: Mapping[str, "Schedule"], gpus_per_node: int) -> list[dict[str, Any]]:
    import numpy as np

    from gpuslice.commands.simulate.queue import within_twice

    rows = []
    for policy, schedule in schedules.items():
        waits, large = schedule.waits, schedule.waits[schedule.sizes >= gpus_per_node]
        figures = {
            "mean_wait_seconds": waits.mean(),
            "p99_wait_seconds": np.percentile(waits, 99),
            "longest_wait_seconds": waits.max(),
            "whole_node_mean_wait_seconds": large.mean() if large.size else None,
            "utilisation_percent": 100 * schedule.utilisation,
            "predicted_within_2x_percent": 100 * within_twice(schedule.predicted, schedule.durations),
        }
        rounded = {name: None if each is None else round(float(each), 2) for name, each in figures.items()}
        lost = {"evictions": len(schedule.lost), "lost_gpu_hours": round(schedule.lost_gpu_hours, 2)}
        rows.append({"policy": policy, **rounded, **lost})
    return rows


def _team_figures(policy: str, schedule: "Schedule", teams: "Teams") -> list[dict[str, Any]]:
    import numpy as np

    names, specs = np.array([job.team for job in schedule.jobs], object), teams.usage.tree.specs
    total, weights = sum(teams.contested.values()), sum(spec.weight for spec in specs.values())
    return [
        {
            "policy": policy,
            "team": name,
            "weight": spec.weight,
            "due_percent": round(100 * spec.weight / weights, 2),
            "share_percent": round(100 * teams.contested[name] / total, 2) if total else None,
            "gpu_hours": round(teams.contested[name] / 3600, 2),
            "mean_wait_seconds": round(float(schedule.waits[names == name].mean()), 2),
        }
        for name, spec in specs.items()
    ]


def _cell(name: str, value: object) -> object:
    if not isinstance(value, float):
        return value
    if name.endswith("percent"):
        return f"{value:.1f}%"
    if name == "gpu_hours":
        return f"{value:,.0f}"
    unit, seconds = ("h", 3600) if value >= 3600 else ("min", 60) if value >= 60 else ("s", 1)
    return f"{value / seconds:,.1f} {unit}"
