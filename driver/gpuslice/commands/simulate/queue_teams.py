"""Gives each team of a replay a GPUQueue, and orders the teams as the controller does."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Metadata
from gpuslice.api.queue import GPUQueue, QueueSpec
from gpuslice.cel.errors import suggestion
from gpuslice.commands.simulate.queue_trace import TraceJob, team_name
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.quota.past import Past
from gpuslice.scheduling.quota.tree import QueueTree
from gpuslice.scheduling.quota.usage import UsageTracker
from gpuslice.scheduling.workload import QueueUsage

MOST_TEAMS, _MOST_WEIGHT = 1000, 1_000_000
_LONGEST_STEP = 1e10  # seconds. A longer one would leave the calendar, and no past outlasts this one.


class Teams:
    """Follows what each team holds. No team has a guarantee, and none is evicted for another's share."""

    def __init__(self, weights: Mapping[str, int], half_life: float) -> None:
        self.usage = UsageTracker()
        self.usage.set_tree(
            QueueTree(
                GPUQueue(metadata=Metadata(name=name), spec=QueueSpec(weight=weight))
                for name, weight in weights.items()
            )
        )
        self.contested = dict.fromkeys(weights, 0.0)
        """The GPU seconds that each has held while every team had a job, running or waiting."""
        self.waiting = Counter[str]()
        self._held = Counter[str]()
        self._half_life = half_life
        self._now: float | None = None

    def hold(self, team: str, gpus: int) -> None:
        """Notes that a team takes GPUs or, with a negative number, gives them back."""
        self._held[team] += gpus
        self.usage.add(QueueUsage(team, {"": gpus * UNIT}))

    def advance(self, now: float) -> None:
        """Counts the time since the last call. Call it before anything changes at this time."""
        seconds, self._now = 0 if self._now is None else now - self._now, now
        if all(self._held[team] or self.waiting[team] for team in self.contested):
            for team, gpus in self._held.items():
                self.contested[team] += gpus * seconds
        if seconds and self._half_life:
            held = {team: {"": gpus * UNIT} for team, gpus in self._held.items() if gpus}
            past, step = Past(0, self.usage.past.queues), min(seconds, _LONGEST_STEP)
            self.usage.set_past(past.advanced(step, self.usage.tree, held, +self.waiting, self._half_life))


def read_weights(options: Sequence[str]) -> dict[str, int]:
    """Reads each `--team`, which is a name and may have a weight."""
    weights = {}
    for text in options:
        name, given, weight = (part.strip() for part in text.partition("="))
        name, weight = team_name(name), weight if given else "1"
        if not (name and weight.isascii() and weight.isdigit() and 1 <= float(weight) <= _MOST_WEIGHT):
            raise BadInput(
                f"--team is {text[:80]!r}: give a name and a whole weight from 1 to {_MOST_WEIGHT:,}, "
                "such as vision=2"
            )
        if name in weights:
            raise BadInput(f"--team names {name[:80]} twice: leave one out")
        weights[name] = int(float(weight))
    return weights


def weights_in(jobs: Sequence[TraceJob], stated: Mapping[str, int]) -> dict[str, int]:
    """Returns the weight of every team that has a job. One that is not stated has 1, as a GPUQueue would."""
    teams = dict.fromkeys(job.team for job in jobs)
    if missing := next((name for name in stated if name not in teams), None):
        fix = suggestion(missing, teams) or ": name a team from the trace's column team"
        raise BadInput(f"--team names {missing[:80]}, which has no job{fix}")
    if len(teams) > MOST_TEAMS:
        raise BadInput(f"the trace has {len(teams):,} teams: merge some, to leave at most {MOST_TEAMS:,}")
    return {name: stated.get(name, 1) for name in sorted(teams)}


def dealt_to(jobs: Sequence[TraceJob], teams: Sequence[str]) -> list[TraceJob]:
    """Returns the jobs with their users dealt out to the teams in turn."""
    team_of = {user: teams[n % len(teams)] for n, user in enumerate(sorted({job.user for job in jobs}))}
    return [msgspec.structs.replace(job, team=team_of[job.user]) for job in jobs]
