"""The sharing benchmark's rows about what each of the three changes to KubeShare's policy does by itself.

"none" is our policy without any of them, so it still has what keeps the promise: short tokens, early release
and debt. Each change is measured on the workload that it is meant for, and on those of the other two.
"""

import numpy as np

from benchmarks.report import Report
from benchmarks.sharing_rig import KUBESHARE, OURS, Outcome, Steps, System, Tenant, rigs, run
from benchmarks.sharing_shares import compare

VARIANTS = (
    System("none", ("--changes", "none")),
    *(System(f"only {name}", ("--changes", name)) for name in ("start", "steady", "immediate")),
    KUBESHARE,
    OURS,
)
SECONDS = 15  # longer than the window


def changes(report: Report) -> None:
    # Every 0.4 s a burst of 70 ms, except that every fifth is an odd one of 1 ms.
    bursts = [Steps(1, work=1 if i % 5 == 4 else 70, at=0.5 + 0.4 * i, until=0) for i in range(36)]
    tenants = [Tenant("bursty", 30), Tenant("busy", 70), Tenant("limited", 50, limit=50, gpu=1)]
    with rigs(VARIANTS, tenants) as built:
        outcomes = run(built, {"bursty": bursts, "busy": Steps(1), "limited": Steps(1)}, SECONDS)
        times = {system: _burst_times(outcome, bursts) for system, outcome in outcomes.items()}
        waits = {system: _longest_wait(outcome) for system, outcome in outcomes.items()}
        shares = {system: outcome.shares(1)["limited"] for system, outcome in outcomes.items()}
    whole = "{:.0f}".format
    first = {system: each[0] for system, each in times.items()}
    after_odd = {system: each[10::5].mean() for system, each in times.items()}
    compare(report, "Start at MAX_QUOTA: a first 70 ms burst, guarantee 30 beside 70: ms", first, show=whole)
    compare(report, "Steady quota: such a burst after an odd one of 1 ms, mean: ms", after_odd, show=whole)
    compare(report, "Immediate selection: longest wait under limit 50, alone: ms", waits, show=whole)
    compare(report, f"  its share over {SECONDS} s: %", shares)


def _burst_times(outcome: Outcome, bursts: list[Steps]) -> np.ndarray:
    return 1000 * (outcome.ends("bursty", len(bursts)) - outcome.start - [burst.at for burst in bursts])


def _longest_wait(outcome: Outcome) -> float:
    turns = list(outcome.rig.record(1).between(outcome.start, outcome.end))
    ends, starts = (
        [outcome.start, *(turn.end for turn in turns)],
        [*(turn.start for turn in turns), outcome.end],
    )
    return 1000 * float(np.max(np.subtract(starts, ends)))
