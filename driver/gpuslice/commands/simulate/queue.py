"""Replays jobs through the controller's own queue. No one is told a job's duration until it has ended."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice.commands.simulate.queue_pool import NodePool, Taken
from gpuslice.commands.simulate.queue_teams import Teams
from gpuslice.commands.simulate.queue_trace import TraceJob
from gpuslice.commands.simulate.table import write_table
from gpuslice.scheduling.config import SMALL_JOB_GPUS
from gpuslice.scheduling.prediction.predictor import Predictor
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.workload import Features, Hardware, Workload


class LostRun(NamedTuple):
    """Describes a run that was evicted. The job, which is given by its index, started again from nothing."""

    job: int
    start: float
    end: float
    nodes: Taken


@dataclass(frozen=True)
class Schedule:
    """Records a replay. Its arrays, and `nodes`, are in the order of `jobs`.

    A job's start is that of the run which completed. So a lost run counts as waiting, and not as use.
    """

    jobs: Sequence[TraceJob]
    gpus: int
    starts: NDArray[np.float64]
    nodes: Sequence[Taken]
    predicted: NDArray[np.float64]
    """Each job's likely run time, as it was predicted when the job started."""
    foreseen: NDArray[np.float64]
    """Each job's likely run time, as it was predicted when the job was submitted."""
    lost: Sequence[LostRun] = ()

    @cached_property
    def submits(self) -> NDArray[np.float64]:
        return np.array([job.submitted for job in self.jobs], float)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.array([job.gpus for job in self.jobs], np.int64)

    @cached_property
    def durations(self) -> NDArray[np.float64]:
        return np.array([job.duration for job in self.jobs], float)

    @cached_property
    def ends(self) -> NDArray[np.float64]:
        return self.starts + self.durations

    @property
    def waits(self) -> NDArray[np.float64]:
        return self.starts - self.submits

    @property
    def lost_gpu_hours(self) -> float:
        return sum((run.end - run.start) * self.jobs[run.job].gpus for run in self.lost) / 3600

    @property
    def utilisation(self) -> float:
        """Returns the use between the first and last submissions or, if those coincide, the last end."""
        first, last = self.submits.min(), self.submits.max()
        return self.utilisation_in(first, last if last > first else self.ends.max())

    def utilisation_in(self, first: float, last: float) -> float:
        held = self.ends.clip(first, last) - self.starts.clip(first, last)
        return float((held * self.sizes).sum() / (self.gpus * (last - first))) if last > first else 0.0


def within_twice(predicted: NDArray[np.float64], durations: NDArray[np.float64]) -> float:
    """Returns the part of the predictions that were right within a factor of two."""
    return float(((predicted <= 2 * durations) & (durations <= 2 * predicted)).mean())


def workload_of(key: str, job: TraceJob, gpus_per_node: int) -> Workload:
    """Returns all that the queue is told of a job, which leaves out its duration."""
    return Workload(
        key=key,
        created=job.submitted,
        gpus=job.gpus,
        hash=(job.team, job.gpus),
        queue=job.team,
        features=Features(job.user, shape=f"{job.gpus} {job.cpus}", restartable=True),
        hardware=Hardware("", job.gpus, job.gpus > gpus_per_node),
    )


def replay(
    jobs: Sequence[TraceJob],
    nodes: int,
    gpus_per_node: int,
    policy: str,
    *,
    small: float = SMALL_JOB_GPUS,
    teams: Teams | None = None,
    progress: Callable[[int], None] = lambda jobs: None,
) -> Schedule:
    """Runs jobs that each fit the empty cluster. `progress` gets 1 at a start, and -1 at an eviction."""
    predictor, pool = Predictor(), NodePool(nodes, gpus_per_node, teams)
    queue = Queue(policy, predictor, small=small)
    starts, predicted, foreseen = np.zeros((3, len(jobs)))
    places = [Taken() for _ in jobs]
    arrivals = sorted(range(len(jobs)), key=lambda index: (jobs[index].submitted, index), reverse=True)
    ends: list[tuple[float, int]] = []
    sizes: Counter[int] = Counter()  # of the jobs that wait
    waiting = teams.waiting if teams else Counter[str]()
    lost: list[LostRun] = []
    evicted: list[str] = []
    next_cycle = math.inf
    while arrivals or sizes or (teams and ends):
        arrival = jobs[arrivals[-1]].submitted if arrivals else math.inf
        now = min(arrival, ends[0][0] if ends else math.inf, next_cycle)
        if teams:
            teams.advance(now)
        while ends and ends[0][0] <= now:
            index = heapq.heappop(ends)[1]
            pool.release(str(index))
            queue.ended(str(index), now, completed=True)
        while arrivals and jobs[arrivals[-1]].submitted <= now:
            index = arrivals.pop()
            sizes[jobs[index].gpus] += 1
            waiting[jobs[index].team] += 1
            queue.add(workload := workload_of(str(index), jobs[index], gpus_per_node))
            foreseen[index] = predictor.estimate(workload).likely
        next_cycle = queue.turns.next_check()
        if sizes and (next_cycle <= now or pool.fits(min(sizes))):  # or else no cycle could start anything
            for workload, taken in pool.cycle(queue, now, evicted.append):
                while evicted:
                    index = int(key := evicted.pop())
                    lost.append(LostRun(index, float(starts[index]), now, places[index]))
                    ends = sorted(each for each in ends if each[1] != index)
                    sizes[jobs[index].gpus] += 1
                    waiting[jobs[index].team] += 1
                    queue.add(workload_of(key, jobs[index], gpus_per_node))  # It keeps its place.
                    progress(-1)
                if taken is not None:
                    index = int(workload.key)
                    starts[index], places[index] = now, taken
                    predicted[index] = predictor.estimate(workload).likely
                    heapq.heappush(ends, (now + jobs[index].duration, index))
                    sizes -= Counter([jobs[index].gpus])
                    waiting[jobs[index].team] -= 1
                    progress(1)
            next_cycle = max(now if queue.due else queue.next_cycle(now), math.nextafter(now, math.inf))
    return Schedule(jobs, pool.gpus, starts, places, predicted, foreseen, lost)


def write_starts(schedule: Schedule, path: Path) -> None:
    rows = (
        (
            job.name,
            np.format_float_positional(start, trim="-"),
            "|".join(f"{node}:{gpus}" for node, gpus in taken.items()),
        )
        for job, start, taken in zip(schedule.jobs, schedule.starts, schedule.nodes, strict=True)
    )
    write_table(path, ("job_id", "start_time", "nodes"), rows)
