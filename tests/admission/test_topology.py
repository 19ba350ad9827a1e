"""A gang that requires a topology level, in the real cycle."""

import pytest

from gpuslice.scheduling.outcomes import InvalidReason
from gpuslice.scheduling.reasons import Reason
from tests.admission.moving import MovingWorld
from tests.admission.world import World, queue
from tests.scheduling.builders import gpus, node, resource_slice

IN_A_RACK = {"required-topology": "rack"}


def machine(name, rack=None, count=1):
    labels = {"rack": rack or name[0], "host": name}
    return node(name, labels=labels), resource_slice(gpus(count, productName="NVIDIA A100"), name)


def racks(names, *queues, **config):
    """Each node has one GPU, and its name begins with its rack."""
    return World(map(machine, names.split()), *queues, topology_labels=("rack",), **config)


def occupy(world, namespace, names, **options):
    for name in names.split():
        world.submit(f"{namespace}-{name}", nodeSelector={"host": name}, **options)


def racks_of(world, name):
    return {host[0] for _, host, _ in world.jobs[name].placed}


def test_an_owner_reclaims_one_whole_rack_though_fewer_evictions_would_free_enough_gpus():
    world = racks(
        "a1 a2 a3 b1 b2 c1 c2 c3", queue("red", guarantee=3), queue("blue"), queue("own", guarantee=1)
    )
    occupy(world, "own", "a1")
    occupy(world, "blue", "a2 c1 c2")
    world.submit("red-gang", pods=3, labels=IN_A_RACK)
    assert sorted(world.victims_go()) == ["blue-c1", "blue-c2"]
    assert racks_of(world, "red-gang") == {"c"}


def test_nobody_is_preempted_if_no_rack_could_be_cleared():
    world = racks("a1 a2 b1 b2", queue("red"))
    occupy(world, "red", "a1 b1", priority=9)
    occupy(world, "red", "a2 b2")
    world.submit("red-gang", pods=2, labels=IN_A_RACK, priority=5)
    assert not world.evicted
    world.end("red-gang")
    world.submit("red-anywhere", pods=2, priority=5)
    assert sorted(world.evicted) == ["red-a2", "red-b2"]


def test_a_pod_is_moved_out_of_a_rack_that_would_then_hold_the_gang():
    world = MovingWorld([machine(name) for name in ("a1", "a2", "b1", "c1")], topology_labels=("rack",))
    for name in ("a1", "b1", "c1"):
        world.replica(f"red-{name}", 0.3, on=name, labels={"movable": "true"})
    world.submit("blue-gang", pods=2, labels=IN_A_RACK)
    assert world.moved == ["red-a1.0"]
    world.victims_go()
    assert racks_of(world, "blue-gang") == {"a"}


def test_the_rack_that_is_free_first_is_reserved_and_gives_the_expected_start():
    world = racks("a1 a2 b1 b2 c1", queue("red"))
    occupy(world, "red", "a1", labels={"runtime": "3h"})
    occupy(world, "red", "b1", labels={"runtime": "1h"})
    world.submit("red-gang", pods=2, labels=IN_A_RACK | {"runtime": "9h"})
    world.submit("red-second", pods=2, labels=IN_A_RACK | {"runtime": "9h"})
    starts = {name: world.estimates()[world.jobs[name].key].start for name in ("red-gang", "red-second")}
    assert starts == {"red-gang": pytest.approx(world.now + 3600, abs=600), "red-second": None}

    world.end("red-second")
    for number in range(3):
        world.submit(f"red-small{number}", labels={"runtime": "9h"})
    assert world.why("red-small2").reason is Reason.BEHIND_OTHERS
    world.end("red-b1")
    assert racks_of(world, "red-gang") == {"b"}


@pytest.mark.parametrize(("ordering", "before"), [("backfill", "red-100"), ("balanced", "red-180")])
def test_a_stream_of_small_jobs_cannot_starve_it(ordering, before):
    world = racks("a1 a2 b1 b2", queue("red"), ordering=ordering)
    for minute in range(0, 240, 10):
        if minute == 60:
            world.submit("red-gang", pods=2, labels=IN_A_RACK | {"runtime": "1h"})
        world.submit(f"red-{minute}", labels={"runtime": "40m"})
        world.wait(600)
        world.end(*(name for name in world.running() if world.now - world.jobs[name].since >= 2400))
    assert world.started.index("red-gang") < world.started.index(before)


def test_a_gang_that_no_rack_could_hold_delays_nobody_and_starts_once_nodes_are_relabelled():
    world = racks("a1 a2 b1 c1", queue("red"), ordering="fifo")
    world.submit("red-gang", pods=3, labels=IN_A_RACK)
    world.submit("red-other", nodeSelector={"host": "c1"})
    assert (world.why("red-gang").reason, world.running()) == (InvalidReason.NO_DOMAIN, {"red-other"})
    world.add_machines(machine("b1", rack="a"))
    assert "red-gang" in world.running()


def test_its_failure_does_not_stand_for_a_gang_that_differs_only_in_topology():
    world = racks("a1 b1", queue("red"))
    world.submit("red-near", pods=2, labels=IN_A_RACK)
    world.submit("red-far", pods=2)
    assert world.running() == {"red-far"}
