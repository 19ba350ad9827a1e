"""How long jobs wait under each ordering policy, and how well their run times are predicted.

The traces are SenseTime's Venus (Hu et al., SC 2021) and Microsoft's ITP (ElasticFlow, ASPLOS 2023).
docs/benchmarks.md says where to get them.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

from rich.console import Console
from rich.progress import track

from benchmarks import queueing_gang, queueing_starvation, queueing_teams, queueing_topology
from benchmarks.queueing_fixed import fixed_classes
from benchmarks.queueing_prediction import accuracy
from benchmarks.report import Report
from gpuslice.api.errors import BadInput
from gpuslice.commands.simulate.queue import replay
from gpuslice.commands.simulate.queue_synthetic import Workload, synthetic_jobs
from gpuslice.commands.simulate.queue_trace import TraceJob, jittered, read_jobs
from gpuslice.scheduling.config import BACKFILL, DEFAULT_ORDERING, FIFO, MULTI_QUEUE

GPUS_PER_NODE = 8
FIXED = "fixed classes"
FIFO_HOURS = 30.6


@dataclass(frozen=True)
class Case:
    """`source` is a file among the traces, or a synthetic workload."""

    source: str | Workload
    nodes: int
    policies: tuple[str, ...] = (FIFO, DEFAULT_ORDERING)


_ALL = (FIFO, DEFAULT_ORDERING, BACKFILL, MULTI_QUEUE, FIXED)
# Venus has the nodes at which FIFO waits 31 h, and each ITP cluster those that its mean demand fills to 90%.
CASES = {
    "venus": Case("venus.csv", 111, _ALL),
    "itp03": Case("itp/cluster03.csv", 20),
    "itp04": Case("itp/cluster04.csv", 69),
    "itp07": Case("itp/cluster07.csv", 36),
    "built-in": Case(Workload(), 32),
    "erratic": Case(Workload(scatter=1.5), 32),
    "four-nodes": Case(Workload(), 4),
    "large-jobs": Case(Workload(sizes=(1, 2, 8, 8, 16, 24, 32, 64, 128)), 32, _ALL),
}


@dataclass(frozen=True)
class Run:
    mean: float
    longest: float
    utilisation: float
    evictions: float
    lost: float
    """The GPU hours of the evicted runs."""
    lost_percent: float
    seconds: float
    predicted: dict[str, tuple[float, float]]
    """By when it was asked: our accuracy, and the simple rule's."""


def jobs_of(case: Case, folder: Path) -> list[TraceJob]:
    gpus = case.nodes * GPUS_PER_NODE
    if isinstance(case.source, Workload):
        return synthetic_jobs(gpus, case.source)
    return read_jobs(folder / case.source, gpus)


def run(folder: Path, name: str, policy: str, seed: int) -> Run:
    started, case = time.perf_counter(), CASES[name]
    jobs = jittered(jobs_of(case, folder), seed)
    if policy == FIXED:
        schedule = fixed_classes(jobs, case.nodes, GPUS_PER_NODE)
    else:
        schedule = replay(jobs, case.nodes, GPUS_PER_NODE, policy)
    seconds, predicted = time.perf_counter() - started, {}
    if (name, policy) == ("venus", DEFAULT_ORDERING):
        predicted = {
            "starts": accuracy(schedule, schedule.predicted, schedule.starts),
            "comes": accuracy(schedule, schedule.foreseen, schedule.submits),
        }
    hours = schedule.waits / 3600
    lost, needed = schedule.lost_gpu_hours, float((schedule.sizes * schedule.durations).sum()) / 3600
    figures = float(hours.mean()), float(hours.max()), 100 * schedule.utilisation
    return Run(*figures, len(schedule.lost), lost, 100 * lost / needed, seconds, predicted)


def averaged(runs: list[Run]) -> Run:
    """But its time is the slowest's."""
    predicted = {
        when: (mean(each.predicted[when][0] for each in runs), mean(each.predicted[when][1] for each in runs))
        for when in runs[0].predicted
    }
    names = "mean", "longest", "utilisation", "evictions", "lost", "lost_percent"
    figures = (mean(getattr(each, name) for each in runs) for name in names)
    return Run(*figures, max(each.seconds for each in runs), predicted)


def evictions(run: Run) -> str:
    return f"{run.evictions:.0f} lose {run.lost:,.0f} GPU hours, {run.lost_percent:.2f}%"


def add_default(report: Report, name: str, ours: Run, fifo: Run) -> None:
    """Synthetic workloads are held to the ITP traces' targets."""
    venus = name == "venus"
    target, met = ("3.2 h", ours.mean <= 3.2) if venus else ("below fifo's", ours.mean < fifo.mean)
    report.add(f"{name}: mean wait", f"{ours.mean:.2f} h", f"fifo {fifo.mean:.2f} h", target, met)
    times = ours.longest / fifo.longest
    figure = f"{ours.longest:.0f} h, {times:.2f} times"
    report.add(f"{name}: longest wait", figure, f"fifo {fifo.longest:.0f} h", "1.5 times", times <= 1.5)
    goal = ("fifo's", ours.utilisation >= fifo.utilisation) if venus else ()
    report.add(f"{name}: utilisation", f"{ours.utilisation:.1f}%", f"fifo {fifo.utilisation:.1f}%", *goal)
    report.add(f"{name}: evictions", evictions(ours))


def add_others(report: Report, name: str, runs: dict[str, Run]) -> None:
    fifo = runs[FIFO]

    def waits(policy: str) -> str:
        return f"{runs[policy].mean:.2f} h, {fifo.mean / runs[policy].mean:.1f} times less"

    def use(policy: str) -> str:
        return f"{runs[policy].utilisation:.1f}%, {runs[policy].utilisation / fifo.utilisation - 1:+.1%}"

    def longest(policy: str) -> str:
        return f"{runs[policy].longest:.0f} h"

    for measure, figure, published in (
        ("mean wait", waits, "published: 5.6 times"),
        ("longest wait", longest, ""),
        ("utilisation", use, "published: +20%"),
    ):
        report.add(
            f"{name}, {MULTI_QUEUE}: {measure}", figure(MULTI_QUEUE), f"{FIXED} {figure(FIXED)}", published
        )
        report.add(f"{name}, {BACKFILL}: {measure}", figure(BACKFILL))
    for policy in (MULTI_QUEUE, BACKFILL):
        report.add(f"{name}, {policy}: evictions", evictions(runs[policy]))


def add_venus(report: Report, ours: Run, fifo: Run) -> None:
    close = abs(fifo.mean / FIFO_HOURS - 1) <= 0.05
    report.add(f"venus, {FIFO}: mean wait", f"{fifo.mean:.2f} h", f"{FIFO_HOURS} h", "within 5%", close)
    for when, (right, simple) in ours.predicted.items():
        goal = ("58%", right >= 58) if when == "starts" else ()  # where the simple rule gives its known 55%
        measure = f"venus: predicted within 2 times, as a job {when}"
        report.add(measure, f"{right:.2f}%", f"simple rule {simple:.2f}%", *goal)
    report.add(
        "venus: slowest run", f"{ours.seconds:.1f} s", f"fifo {fifo.seconds:.1f} s", "45 s", ours.seconds < 45
    )


def add_waits(report: Report, folder: Path, names: list[str], seeds: int, jobs: int) -> None:
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        started = {
            (name, policy): [pool.submit(run, folder, name, policy, seed) for seed in range(seeds)]
            for name in names
            for policy in CASES[name].policies
        }
        finished = {
            key: averaged([future.result() for future in futures])
            for key, futures in track(started.items(), "Queueing", console=Console(stderr=True))
        }
    for name in names:
        runs = {policy: finished[name, policy] for policy in CASES[name].policies}
        add_default(report, name, runs[DEFAULT_ORDERING], runs[FIFO])
        if name == "venus":
            add_venus(report, runs[DEFAULT_ORDERING], runs[FIFO])
        if MULTI_QUEUE in runs:
            add_others(report, name, runs)
    report.note(
        f"The policy is {DEFAULT_ORDERING} unless named. Means of {seeds} jittered runs, {jobs} at a time."
    )


def main() -> int:
    parts = [*CASES, "starvation", "gang", "topology", "teams"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, metavar="DIR", help="holds venus.csv and the folder itp")
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, metavar="PART", help=" ".join(parts)
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be 1 or more")

    report, folder = Report("Queueing"), options.traces or Path()
    asked = [name for name in CASES if name in options.only]
    names = [name for name in asked if options.traces or isinstance(CASES[name].source, Workload)]
    try:
        for name in names:
            jobs_of(CASES[name], folder)
    except BadInput as error:
        parser.error(f"{error}. docs/benchmarks.md says how to lay out the traces")
    if names:
        add_waits(report, folder, names, options.seeds, options.jobs)
    if "starvation" in options.only:
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            queueing_starvation.measure(report, pool)
    if "gang" in options.only:
        queueing_gang.measure(report)
    if "topology" in options.only:
        queueing_topology.measure(report)
    if "teams" in options.only:
        queueing_teams.measure(report)
    if names != asked:
        report.note("The Venus and ITP traces were NOT run: give TRACES=DIR.")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
