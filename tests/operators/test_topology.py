"""A gang that requires a level and does not come all at once, through the real cycle."""

import pytest

from tests.controller import manifests
from tests.operators import stand_ins as make
from tests.operators.played import Played

ON_ONE_NODE = {"gpuslice.dev/required-topology": "kubernetes.io/hostname"}


@pytest.fixture
def world():
    """Node a has one GPU free, which makes it the tightest, and node b has four."""
    world = Played("ab")
    for index in range(3):
        world.add(f"other-{index}", f"a{index}")
    world.create(manifests.template("whole", manifests.request()))
    return world


def members(size, *numbers):
    pods = (
        manifests.labelled(manifests.pod(f"g-{n}", "whole"), gang="g", gang_size=size, queue="team")
        for n in numbers
    )
    return [make.marked(each, None, ON_ONE_NODE) for each in pods]


def nodes(world):
    return [each["pool"] for each in world.results(*world.running())]


def test_a_gang_goes_where_its_members_beyond_the_size_fit_too(world):
    world.create(*members(1, 0, 1, 2))
    assert nodes(world) == ["b"] * 3


def test_later_members_wait_for_its_domain_under_a_new_leader_too(world):
    world.create(*members(1, 0))
    world.fail_over()
    world.create(*members(1, 1))
    assert nodes(world) == ["a"]
    assert "must stay within node a" in world.told("g-1")
    world.end("other-0")
    world.sync()
    assert nodes(world) == ["a", "a"]


@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_leader_that_starts_first_goes_where_its_workers_will_fit(world, has_gpu):
    template, lws = make.example("leaderworkerset")
    leader, worker = (make.marked(each, None, ON_ONE_NODE) for each in make.lws_group(lws, 0))
    world.create(template, leader if has_gpu else make.marked(leader, resourceClaims=[]))
    world.wait(12)
    if has_gpu:
        world.create(worker)
        assert nodes(world) == ["b", "b"]
    else:
        assert "'values': ['b']" in str(world.stored["pods"]["serve-0"]["spec"]["affinity"])
