"""The sharing benchmark's rows about programs whose launches are many and short, or block.

A launch-bound program keeps a core busy, so in those rows the systems run one after another.
"""

from collections.abc import Sequence

from benchmarks.report import Report
from benchmarks.sharing_rig import OURS, SYSTEMS, UNGATED, Plan, Steps, System, Tenant, rigs, run
from benchmarks.sharing_shares import POINTS, compare

SECONDS = 5
# Like eager decoding: a kernel of 5 us every 30 us, and a wait after each 200 of them.
SPARSE = Steps(0.005, work=1, pace=0.03)
FLAT_OUT = Steps(0.005, work=100)


def _shares(tenants: Sequence[Tenant], plan: Plan) -> dict[System, dict[str, float]]:
    shares = {}
    for system in (OURS, UNGATED):
        with rigs([system], tenants) as built:
            shares[system] = run(built, plan, SECONDS)[system].shares(since=0.5)
    return shares


def _of(name: str, shares: dict[System, dict[str, float]]) -> dict[System, float]:
    return {system: got[name] for system, got in shares.items()}


def launch_bound(report: Report) -> None:
    for name, steps in (("every 30 us", SPARSE), ("as fast as it can", FLAT_OUT)):
        alone = _of("a", _shares([Tenant("a", 20)], {"a": steps}))
        rate = 100 * alone[OURS] / alone[UNGATED]
        measure = f"Kernels of 5 us, launched {name}, alone ({rate:.1f}% of the bare rate): % of the GPU"
        compare(report, measure, alone, "95% of the bare rate", rate >= 95)
        if steps is SPARSE:
            demand = alone[UNGATED]

    for limit in (10, 25):
        got, due = _of("a", _shares([Tenant("a", limit, limit)], {"a": SPARSE})), min(limit, demand)
        measure = f"Every 30 us, under a limit of {limit}: % of the GPU"
        compare(report, measure, got, f"{due:.1f} ± {POINTS}", abs(got[OURS] - due) <= POINTS)

    for compute in (25, 75):
        shares = _shares([Tenant("a", compute), Tenant("b", 100 - compute)], {"a": SPARSE, "b": Steps(1)})
        rates = {system: 100 * got / demand for system, got in _of("a", shares).items()}
        measure = f"Every 30 us, guarantee {compute}, beside busy training: % of its rate alone"
        compare(report, measure, rates, f"{compute - POINTS} at least", rates[OURS] >= compute - POINTS)
        training, least = _of("b", shares), 100 - compute - POINTS
        compare(
            report, "  the training's % of the GPU", training, f"{least} at least", training[OURS] >= least
        )

    for compute in (25, 75):
        shares = _shares([Tenant("a", compute), Tenant("b", 100 - compute)], {"a": FLAT_OUT, "b": Steps(1)})
        errors = {
            system: max(abs(got["a"] - compute), abs(got["b"] - 100 + compute))
            for system, got in shares.items()
        }
        got = f"{shares[OURS]['a']:.1f}/{shares[OURS]['b']:.1f}"
        measure = (
            f"Guarantees {compute}/{100 - compute}, kernels of 5 us/1 ms (got {got}): worst error, points"
        )
        compare(report, measure, errors, f"{POINTS} at most", errors[OURS] <= POINTS)


def blocking(report: Report) -> None:
    """Under CUDA_LAUNCH_BLOCKING=1."""
    kernels = (1, 10)
    tenants = [Tenant(f"t{gpu}", 20, limit=20, gpu=gpu, blocking=True) for gpu in range(len(kernels))]
    tenants += [Tenant("small", 25, gpu=2, blocking=True), Tenant("large", 75, gpu=2)]
    plan = {f"t{gpu}": Steps(kernel) for gpu, kernel in enumerate(kernels)}
    with rigs(SYSTEMS, tenants) as built:
        outcomes = run(built, plan | {"small": Steps(10), "large": Steps(1)}, 10)
        for gpu, kernel in enumerate(kernels):
            shares = {system: outcome.shares(gpu)[f"t{gpu}"] for system, outcome in outcomes.items()}
            measure = f"Blocking launches of {kernel} ms, limit 20, alone: % of the GPU"
            compare(report, measure, shares, f"20 ± {POINTS}", abs(shares[OURS] - 20) <= POINTS)
        shares = {system: outcome.shares(2)["small"] for system, outcome in outcomes.items()}
    measure = "Blocking launches of 10 ms, guarantee 25 beside 75: % of the GPU"
    compare(report, measure, shares, f"25 ± {POINTS}", abs(shares[OURS] - 25) <= POINTS)
