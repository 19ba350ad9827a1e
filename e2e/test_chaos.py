"""A short chaos run. `benchmarks/chaos.py` is the long one."""

import pytest

from e2e.chaos.checker.evictions import Result
from e2e.chaos.faults import EVERY_FAULT
from e2e.chaos.run import Script, run
from gpuslice.sandbox.state import State


@pytest.mark.timeout(900)
def test_nothing_is_overbooked_leaked_stuck_or_killed_whatever_fails(request, cluster, tmp_path):
    if request.config.getoption("--existing-cluster"):
        pytest.skip("faults are made in the sandbox's own processes and networks, and in no other cluster's")
    sandbox = State(cluster.kubeconfig.parent)
    # This seed pauses the leader for longer than its Lease, so that it wakes to find itself deposed.
    # Pods live for seconds, and a busy checker sees their claims late. The tolerance still catches time that
    # is lost or counted twice, and the benchmark holds the account to 1%.
    count = len(EVERY_FAULT)
    script = Script(seed=22, pods=50, faults=count, spare_from=count, users=20, tolerance=0.04)

    outcome = run(sandbox, script, tmp_path)

    assert not outcome.checker.findings.violations, f"logs are in {tmp_path}\n{outcome.explanation}"
    assert {(fault.harm, fault.program) for fault in outcome.faults} == set(EVERY_FAULT)
    assert len({pod for pod, _ in outcome.checker.nodes.uses}) > script.pods / 3
    # In the contest alone, the owners need five borrowers' GPUs, and an urgent pod needs one more.
    bought, suspensions = (
        outcome.checker.evictions.results[Result.BOUGHT_A_START],
        outcome.checker.suspensions,
    )
    assert bought >= 5
    assert bought + suspensions.causes["Reclaimed"] >= 6
    # Two witnesses rest again and again, one is held by hand during the faults, and both run after them.
    assert suspensions.causes["Idle"] >= 1
    assert suspensions.causes["Held"] >= 1
    assert suspensions.wakes >= 2
