"""The sharing benchmark's rows about a job of two ranks, one of which is late for a collective."""

import math
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.report import Report
from benchmarks.sharing_rig import OURS, UNGATED, Outcome, Steps, Tenant, rigs, run
from benchmarks.sharing_shares import POINTS, compare

SETTLING, BEFORE, DELAY, AFTER = 5.0, 8.0, 0.5, 4.0  # seconds
NEARLY = 0.9  # A job is back at its rate when it has this much of it.


@dataclass(frozen=True)
class Case:
    compute: int
    limit: int | None  # Without one, each rank has a busy neighbour with the rest of its GPU.
    work: float = 10  # ms before each collective of 1 ms.
    collective: str = "ncclMeet"

    def __str__(self) -> str:
        share = f"limit {self.limit}" if self.limit else f"share {self.compute} beside busy neighbours"
        name = "" if self.collective == "ncclMeet" else ", collective not named as NCCL's"
        return f"{share}, steps of {self.work:g} ms{name}"

    @property
    def tenants(self) -> list[Tenant]:
        ranks = [
            Tenant(f"rank{gpu}", self.compute, self.limit, gpu, "job", self.collective) for gpu in (0, 1)
        ]
        return ranks + [Tenant(f"busy{gpu}", 100 - self.compute, gpu=gpu) for gpu in (0, 1) if not self.limit]

    @property
    def step(self) -> Steps:
        return Steps(min(1, self.work), self.work, meet=1)

    def plan(self, late: list[Steps]) -> dict[str, Steps | list[Steps]]:
        plan = {tenant.name: Steps(2) for tenant in self.tenants}
        return plan | {"rank0": self.step, "rank1": late}


CASES = (
    Case(25, 25, work=0.1),
    Case(25, 25),
    Case(10, 10),
    Case(25, 25, collective="meet"),
    Case(15, None, work=0.1),
    Case(15, None),
    Case(5, None),
    Case(40, None),
)


def late_rank(report: Report) -> None:
    for case in CASES:
        late = [replace(case.step, until=BEFORE), replace(case.step, at=BEFORE + DELAY)]
        with rigs([OURS, UNGATED], case.tenants) as built:
            outcomes = run(built, case.plan(late), BEFORE + DELAY + AFTER)
            recoveries = {system: _recovery(outcome) for system, outcome in outcomes.items()}
            shares = {
                system: _largest_share(outcome, SETTLING, BEFORE) for system, outcome in outcomes.items()
            }
            rate = _rate(outcomes[OURS]) * (case.work + 1) / 10
            after = _largest_share(outcomes[OURS], BEFORE + 3 * DELAY, None)
        measure = f"A rank is late by {DELAY:g} s, {case}: back at its rate after, s"
        met = recoveries[OURS] <= 2 * DELAY
        compare(report, measure, recoveries, f"{2 * DELAY:g} at most", met, "{:.2f}".format)
        measure = f"  its share before (and {after:.1f} after), at {rate:.0f}% of its rate alone: % of a GPU"
        met = max(shares[OURS], after) <= case.compute + POINTS
        compare(report, measure, shares, f"{case.compute + POINTS} at most", met)


def always_late(report: Report) -> None:
    """The punctual rank would spin nearly all the time. The first two waits are deferred, and left out."""
    case, seconds, skipped = Case(25, 25), 14, 4
    with rigs([OURS, UNGATED], case.tenants) as built:
        outcomes = run(built, case.plan([replace(case.step, gap=300)]), seconds)
        shares = {system: _largest_share(outcome, skipped, None) for system, outcome in outcomes.items()}
        steps = {system: len(outcome.steps("rank0")) for system, outcome in outcomes.items()}
    pace = f"{100 * steps[OURS] / steps[UNGATED]:.0f}% of the steps of no gating"
    measure = f"A rank is late by 0.3 s at every step, limit 25 ({pace}): the other's % of a GPU"
    compare(report, measure, shares, f"{25 + POINTS} at most", shares[OURS] <= 25 + POINTS)


def _largest_share(outcome: Outcome, since: float, until: float | None) -> float:
    return max(outcome.shares(gpu, since, until)[f"rank{gpu}"] for gpu in (0, 1))


def _ends(outcome: Outcome) -> np.ndarray:
    return outcome.steps("rank1")[:, 1] - outcome.start


def _rate(outcome: Outcome) -> float:
    """Steps a second before the delay, once the first token and the overdraft are spent."""
    ends = _ends(outcome)
    ends = ends[(ends > SETTLING) & (ends < BEFORE)]
    return float((len(ends) - 1) / (ends[-1] - ends[0]))


def _recovery(outcome: Outcome) -> float:
    """Seconds from the late rank's arrival to the first step from which the job keeps its rate.

    Rates are taken over a second's worth of steps. They vary, so the lowest before the delay is the standard.
    """
    ends, count = _ends(outcome), max(round(_rate(outcome)), 2)
    before, after = ends[(ends > SETTLING) & (ends < BEFORE)], ends[ends > BEFORE + DELAY]
    longest = (before[count:] - before[:-count]).max()
    slow = np.flatnonzero(NEARLY * (after[count:] - after[:-count]) > longest)
    first = slow[-1] + 1 if len(slow) else 0
    return float(after[first] - BEFORE - DELAY) if first + count < len(after) else math.inf
