"""Past use and budgets are summed from the accounting's figures, and stored with them."""

import asyncio

import pytest

from gpuslice.kube.usage_kinds import CLUSTER_RECORDS
from tests.usage.rig import HOUR

# A checkpoint of version 1, in which `team` has a past of 2.5 GPUs, and has held 3 GPU hours in its week.
SAMPLE = (
    "H4sIAAAAAAAAA6tWKkstKs7Mz1OyMtRRKskoyi9NzwCyLQwQQEcpMTk5vzSvpFjJKjpWR6mgKDM5Fcou"
    "LE0tBbGrlUpSE3OBYkZ6pjogbGgANELPQMfYzABMA3FsbS0AQkslJm8AAAA="
)


def test_a_budgets_figure_is_that_of_the_report_through_an_outage_and_a_failover(rig):
    rig.guarantee(1)
    rig.start("whole")
    rig.start("half", "a1", compute=50)
    rig.run(600, every=300)
    rig.api.fault = lambda method, path: "refused"
    rig.run(600, every=300)
    rig.api.fault = lambda method, path: None
    rig.pass_time(2 * HOUR - 1200)
    rig.fail_over()
    rig.round()
    past = rig.accountant.past_use.past.of("team")
    assert past.spent("month") == pytest.approx(rig.rows("queue")["team"].held_gpu_hours) == 3
    assert past.borrowed == pytest.approx(0.5 * (1 - 0.5 ** (2 / 168)))


def test_a_new_leader_has_the_past_of_version_1_before_its_first_cycle(rig):
    rig.guarantee(1)
    rig.api.objects[CLUSTER_RECORDS.path(name="current")]["data"]["checkpoint"] = SAMPLE
    asyncio.run(rig.accountant.load_past())
    usage = rig.cache.usage
    assert (usage.tree.whole["team"].past, usage.past.of("team").spent("week")) == (2_500_000_000, 3)
