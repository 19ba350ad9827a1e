"""The sharing benchmark's rows about who gets the GPU, and when."""

import random
from collections.abc import Callable, Mapping
from statistics import mean

import numpy as np

from benchmarks.report import Report
from benchmarks.sharing_rig import (
    KUBESHARE,
    OURS,
    SYSTEMS,
    UNGATED,
    Outcome,
    Steps,
    System,
    Tenant,
    rigs,
    run,
)

POINTS = 2
PHASES = 16


def compare(
    report: Report,
    measure: str,
    figures: Mapping[System, object],
    target: str = "",
    met: bool | None = None,
    show: Callable[..., str] = "{:.1f}".format,
) -> None:
    baselines = "; ".join(
        f"{system.name} {show(figure)}" for system, figure in figures.items() if system != OURS
    )
    report.add(measure, show(figures[OURS]), baselines, target, None if met is None else bool(met))


def guarantees(report: Report) -> None:
    for mix in (  # guarantee and kernel length in ms
        ((20, 20), (80, 0.05)),
        ((20, 0.05), (80, 20)),
        ((10, 20), (30, 0.5), (60, 5)),
        ((5, 20), (5, 0.2), (10, 10), (10, 1), (15, 20), (15, 0.5), (20, 5), (20, 2)),
    ):
        tenants = [Tenant(f"t{index}", compute) for index, (compute, _) in enumerate(mix)]
        plan = {tenant.name: Steps(kernel) for tenant, (_, kernel) in zip(tenants, mix, strict=True)}
        with rigs(SYSTEMS, tenants) as built:
            shares = {system: outcome.shares() for system, outcome in run(built, plan, 10).items()}
        errors = {
            system: max(abs(got[t.name] - t.compute) for t in tenants) for system, got in shares.items()
        }
        promised, kernels = ("/".join(f"{value:g}" for value in column) for column in zip(*mix, strict=True))
        got = "/".join(f"{shares[OURS][tenant.name]:.1f}" for tenant in tenants)
        measure = f"Guarantees {promised}, kernels of {kernels} ms (got {got}): worst error, points"
        compare(report, measure, errors, f"{POINTS} at most", errors[OURS] <= POINTS)


def limit(report: Report) -> None:
    kernels = (0.05, 1, 20)
    tenants = [Tenant(f"t{gpu}", 20, limit=50, gpu=gpu) for gpu in range(len(kernels))]
    with rigs(SYSTEMS, tenants) as built:
        outcomes = run(built, {tenant.name: Steps(kernels[tenant.gpu]) for tenant in tenants}, 10)
        for tenant in tenants:
            shares = {system: outcome.shares(tenant.gpu)[tenant.name] for system, outcome in outcomes.items()}
            measure = f"Limit 50, alone, kernels of {kernels[tenant.gpu]} ms: % of the GPU"
            compare(report, measure, shares, f"50 ± {POINTS}", abs(shares[OURS] - 50) <= POINTS)


def lending(report: Report) -> None:
    """The borrower queues a second of work without waiting. The owner rests for 5 s, then wakes 5 times."""
    wakes = [5 + 1.013 * index for index in range(5)]
    for kernel in (0.05, 20):
        plan = {
            "borrower": Steps(kernel, work=1000, log_launches=True),
            "owner": [Steps(1, work=200, at=at, until=0) for at in wakes],
        }
        with rigs(SYSTEMS, [Tenant("borrower", 20), Tenant("owner", 80)]) as built:
            outcomes = run(built, plan, 11)
            shares = {system: outcome.shares(until=5)["borrower"] for system, outcome in outcomes.items()}
            delays = {
                system: 1000 * max(_drain_time(outcome, kernel / 1000, outcome.start + at) for at in wakes)
                for system, outcome in outcomes.items()
            }
        measure = f"Guarantee 20, neighbour idle, kernels of {kernel} ms"
        compare(report, f"{measure}: % of the GPU", shares, "97 at least", shares[OURS] >= 97)
        measure = "  its queued work ends after the neighbour's first launch, worst of 5: ms"
        compare(report, measure, delays, "100 at most", delays[OURS] <= 100, "{:.0f}".format)


def _drain_time(outcome: Outcome, kernel: float, moment: float) -> float:
    """How long after `moment` the GPU had run all that the borrower had launched by then."""
    left = kernel * np.count_nonzero(outcome.launches("borrower") <= moment)
    for turn in outcome.rig.record(0).turns:
        if turn.client.tag == "borrower":
            if left <= turn.end - turn.start + 1e-6:
                return max(0, turn.start + left - moment)
            left -= turn.end - turn.start
    return outcome.end - moment


def work(report: Report) -> None:
    """How well a pair's gaps fit depends on when the second starts, so that is varied evenly over a step."""
    for name, first, second in (
        ("two at 60/40 ms of work/gap", (1, 60, 40), (1, 60, 40)),
        ("two at 2/2 ms", (0.5, 2, 2), (0.5, 2, 2)),
        ("two at 1/0.5 ms", (0.25, 1, 0.5), (0.25, 1, 0.5)),
        ("40/20 ms beside busy training", (1, 40, 20), (5, 100, 0)),
    ):
        done: dict[System, list[float]] = {system: [] for system in SYSTEMS}
        with rigs(SYSTEMS, [Tenant("a", 50), Tenant("b", 50)]) as built:
            for phase in range(PHASES):
                at = (phase + 0.5) / PHASES * sum(first[1:]) / 1000
                plan = {"a": Steps(*first), "b": Steps(*second, at=at)}
                for system, outcome in run(built, plan, 3).items():
                    done[system].append(sum(outcome.shares(since=0.1).values()))
        percent = {system: 100 * mean(done[system]) / mean(done[UNGATED]) for system in (OURS, KUBESHARE)}
        measure = f"Work done, {name}: % of no gating's (busy {mean(done[UNGATED]):.0f}% of the time)"
        compare(report, measure, percent, "95 at least", percent[OURS] >= 95)


def requests(seconds: float) -> list[Steps]:
    """Requests of five 1 ms kernels. They arrive 1 to 4 at once every 60 to 140 ms, whether served or not."""
    chance, at, arrivals = random.Random(3), 0.0, []
    while (at := at + chance.uniform(0.06, 0.14)) < seconds:
        arrivals += [Steps(1, work=5, at=at, until=0)] * chance.randint(1, 4)
    return arrivals


def p99(outcome: Outcome, name: str, arrivals: list[Steps]) -> float:
    """In ms, from arrival."""
    ends = outcome.ends(name, len(arrivals))
    return 1000 * float(np.percentile(ends - outcome.start - [request.at for request in arrivals], 99))


def latency(report: Report) -> None:
    arrivals = requests(20)
    for kernel in (1, 20, 200):
        tenants = [Tenant("server", 30), Tenant("trainer", 70), Tenant("alone", 30, gpu=1)]
        plan = {"server": arrivals, "trainer": Steps(kernel, work=max(100, 2 * kernel))}
        with rigs(SYSTEMS, tenants) as built:
            # The same requests, on a GPU of their own and 30 ms later, so that the two do not wake together.
            later = [Steps(1, work=5, at=request.at + 0.03, until=0) for request in arrivals]
            outcomes = run(built, plan | ({"alone": later} if kernel == 1 else {}), 20.5)
            figures = {system: p99(outcome, "server", arrivals) for system, outcome in outcomes.items()}
            alone = p99(outcomes[UNGATED], "alone", later)
        factor, base, basis = (1.5, alone, "alone") if kernel == 1 else (1.2, figures[UNGATED], "no gating")
        measure = f"p99 of {len(arrivals)} requests of 5 ms, guarantee 30, beside {kernel} ms kernels: ms"
        target = f"{factor * base:.1f} at most ({factor} x {basis})"
        compare(report, measure, figures, target, figures[OURS] <= factor * base)


def peers(report: Report) -> None:
    """Each rank has its own slice, as in its own pod, so the agent cannot know which belong together."""
    step = Steps(1, work=10, meet=1)

    def ranks(job: str, compute: int, most: int | None = None) -> list[Tenant]:
        return [Tenant(f"{job}{gpu}", compute, most, gpu, job) for gpu in (0, 1)]

    def rate(outcome: Outcome, job: str) -> float:
        return len(outcome.steps(f"{job}0")) / (outcome.end - outcome.start)

    with rigs([UNGATED], ranks("a", 50)) as built:
        alone = rate(run(built, {"a0": step, "a1": step}, 3)[UNGATED], "a")
    # The second job starts on one GPU before the other, so that each job is first on one of them.
    plan = {
        "a0": step,
        "a1": Steps(1, 10, meet=1, at=0.005),
        "b0": Steps(1, 10, meet=1, at=0.005),
        "b1": step,
    }
    with rigs(SYSTEMS, ranks("a", 50) + ranks("b", 50)) as built:
        outcomes = run(built, plan, 10)
        slower = {
            system: 100 * min(rate(got, "a"), rate(got, "b")) / alone for system, got in outcomes.items()
        }
    measure = "Two jobs across two GPUs, guaranteed 50 each: the slower one's rate, % of alone"
    compare(report, measure, slower, "40 at least", slower[OURS] >= 40)
    with rigs(SYSTEMS, ranks("a", 30, most=30) + ranks("b", 50, most=50)) as built:
        outcomes = run(built, plan, 10)
        for job, most in (("a", 30), ("b", 50)):
            shares = {
                system: max(outcome.shares(gpu)[f"{job}{gpu}"] for gpu in (0, 1))
                for system, outcome in outcomes.items()
            }
            progress = 100 * rate(outcomes[OURS], job) / alone
            measure = (
                f"  with limits of 30 and 50, the job limited to {most} (rate {progress:.0f}%): % of a GPU"
            )
            compare(report, measure, shares, f"{most + POINTS} at most", shares[OURS] <= most + POINTS)
