"""A change of leader, or an API server that fails, neither loses held time nor counts it twice."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from gpuslice.accounting.pages import pack
from gpuslice.accounting.records import Checkpoint
from gpuslice.controller.usage import store
from gpuslice.kube.errors import ApiError
from gpuslice.kube.usage_kinds import CLUSTER_RECORDS
from tests.usage.rig import DAY, HOUR


def test_a_pod_that_lived_for_seconds_since_the_checkpoint_outlasts_the_leader(rig):
    rig.busy["brief"] = 50
    rig.pass_time(1)
    rig.start("brief")
    rig.pass_time(4)
    rig.stop("brief")
    rig.write_journal()
    rig.fail_over()
    rig.run(20)
    assert (rig.seconds(), rig.seconds("used")) == ({"pod/brief": 4}, {"pod/brief": 2})


def test_a_pod_that_ends_with_no_leader_is_charged_until_its_node_says_that_it_ended(rig):
    rig.start("known")
    rig.start("on-a-dead-node", "b0")
    rig.run(30)
    rig.pass_time(500)
    rig.stop("known")
    rig.stop("on-a-dead-node")
    rig.silent.add("b")
    rig.pass_time(500)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/known": 530, "pod/on-a-dead-node": 30}


def test_a_pod_that_the_last_leader_never_recorded_is_charged_from_its_start(rig):
    rig.pass_time(10)
    rig.start("p")
    rig.pass_time(100)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/p": 100}


def test_days_with_no_leader_are_counted_hour_by_hour_with_what_the_nodes_measured(rig):
    rig.busy["p"] = 25
    rig.start("p")
    rig.run(30)
    rig.pass_time(2 * DAY - 30)
    rig.fail_over()
    rig.round()
    assert (rig.seconds(), rig.seconds("used")) == ({"pod/p": 2 * DAY}, {"pod/p": DAY / 2})
    assert rig.seconds("used", since=rig.began + 7 * HOUR, until=rig.began + 8 * HOUR) == {"pod/p": HOUR / 4}


def test_a_leader_whose_clock_is_behind_counts_nothing_twice(rig):
    rig.start("p")
    rig.run(60)
    rig.now -= 40
    rig.fail_over()
    rig.round()
    rig.run(50, every=10)
    assert rig.seconds() == {"pod/p": 70}


def test_a_later_releases_checkpoint_is_left_alone_and_teams_still_see_their_slices(rig, caplog):
    rig.start("p")
    rig.run(30)
    current = rig.api.objects[CLUSTER_RECORDS.path(name="current")]["data"]
    current["checkpoint"] = later = pack(Checkpoint(version=2, through=0))
    rig.fail_over()
    rig.run(60)
    rig.publish_to_the_team()
    assert current["checkpoint"] == later and "delete ClusterGPUUsageRecord current" in caplog.text
    assert rig.api.names("gpuusages") == ["gpuslice"]
    del rig.api.objects[CLUSTER_RECORDS.path(name="current")]
    rig.run(60)
    assert rig.seconds() == {"pod/p": 30}


@pytest.mark.parametrize("seed", range(3))
def test_whatever_write_fails_and_whenever_the_leader_changes_the_sums_are_exact(rig, seed, monkeypatch):
    monkeypatch.setattr(store, "_ACCOUNTS_IN_A_RECORD", 2)
    dice, running, held = random.Random(seed), {}, Counter()
    faults = lambda method, path: dice.choice([None] * 5 + ["refused", "lost"])  # noqa: E731
    for step in range(80):
        seconds = dice.choice([1, 7, 30, 900, 2500])
        held.update({f"pod/{name}": seconds for name in running})
        rig.pass_time(seconds)
        if free := {f"{node}{gpu}" for node in "ab" for gpu in range(4)} - set(running.values()):
            running[name := f"p{step}"], rig.busy[name] = dice.choice(sorted(free)), 50
            rig.start(name, running[name])
        while dice.random() < 0.45 and running:
            rig.stop(name := dice.choice(sorted(running)))
            del running[name]
        rig.api.fault = faults
        with suppress(ApiError):
            rig.round(archive=dice.random() < 0.7)
        rig.api.fault = lambda method, path: None
        if dice.random() < 0.3:
            rig.write_journal()
            rig.fail_over()
            rig.round(archive=False)
    rig.round()
    assert rig.seconds() == held
    assert rig.seconds("used") == pytest.approx({name: each / 2 for name, each in held.items()}, abs=0.02)
    assert len([name for name in rig.api.names() if name.startswith("accounts")]) <= 2 * 5
