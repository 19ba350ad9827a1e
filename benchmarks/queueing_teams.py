"""How three teams weighted 1, 1 and 2 share a pool for a month, if each of their jobs needs all of it."""

import random
from collections.abc import Callable

from benchmarks.report import Report
from gpuslice.commands.simulate.queue import replay
from gpuslice.commands.simulate.queue_teams import Teams
from gpuslice.commands.simulate.queue_trace import TraceJob
from gpuslice.scheduling.config import DEFAULT_ORDERING, HALF_LIFE

NODES, GPUS_PER_NODE = 4, 8
WEIGHTS = {"a": 1, "b": 1, "c": 2}
SEEDS = 5
BOUND = 5
_HOUR, _MONTH = 3600, 30 * 86_400

RunTime = Callable[[random.Random, str], float]
"""Draws the hours of one team's job."""

MIXES: dict[str, RunTime] = {
    "jobs of 1 h": lambda chance, team: 1,
    "jobs of 4 h": lambda chance, team: 4,
    "jobs of 1 to 8 h": lambda chance, team: chance.uniform(1, 8),
    "jobs of 1, 6 and 3 h by team": lambda chance, team: (
        {"a": 1, "b": 6, "c": 3}[team] * chance.uniform(0.8, 1.2)
    ),
    "jobs of 12 h": lambda chance, team: 12,
}


def shares(hours: RunTime, half_life: float, seed: int) -> dict[str, float]:
    """Returns each team's percent of the month's GPU hours. Each has enough work to fill the month alone."""
    chance, jobs = random.Random(seed), list[TraceJob]()
    for team in WEIGHTS:
        asked = 0.0
        while asked < _MONTH:
            asked += (seconds := _HOUR * hours(chance, team))
            jobs.append(TraceJob(str(len(jobs)), 0, seconds, NODES * GPUS_PER_NODE, team, team=team))
    schedule = replay(jobs, NODES, GPUS_PER_NODE, DEFAULT_ORDERING, teams=Teams(WEIGHTS, half_life))
    held = schedule.ends.clip(0, _MONTH) - schedule.starts.clip(0, _MONTH)
    return {team: 100 * float(held[[job.team == team for job in jobs]].sum()) / _MONTH for team in WEIGHTS}


def error(found: dict[str, float]) -> float:
    """Returns by how many percent of its due the worst team's share is off."""
    return max(abs(found[team] * sum(WEIGHTS.values()) / weight - 100) for team, weight in WEIGHTS.items())


def _figure(found: dict[str, float]) -> str:
    return f"{' / '.join(f'{share:.1f}' for share in found.values())}%, off by {error(found):.1f}%"


def measure(report: Report) -> None:
    for name, hours in MIXES.items():
        worst = max((shares(hours, HALF_LIFE, seed) for seed in range(SEEDS)), key=error)
        beside = f"present use alone {_figure(shares(hours, 0, 0))}"
        report.add(f"teams, {name}", _figure(worst), beside, f"within {BOUND}%", error(worst) <= BOUND)
    report.note(
        f"The teams are due 25 / 25 / 50% of a month's GPU hours. The worst of {SEEDS} runs is shown."
    )
