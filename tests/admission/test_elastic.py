"""Members beyond a gang's minimum: when they run, and when they go."""

import pytest

from gpuslice.api.pod_options import GangId
from gpuslice.scheduling.config import ORDERINGS
from gpuslice.scheduling.gang.elastic import minimum_of
from gpuslice.scheduling.reasons import Reason
from tests.admission.elastic import ElasticWorld
from tests.admission.replicas import submit_replica
from tests.admission.world import machine, queue

HEAD = {"gpus": 0, "labels": {"ray.io/node-type": "head"}}
LAUNCHER = {"labels": {"training.kubeflow.org/job-role": "launcher"}}


def borrowing(size=2, replicas=4, config=None, **options):
    """Returns a world in which `red-g` has all four GPUs, and `blue` is guaranteed them."""
    world = ElasticWorld([machine("a", 4)], queue("red"), queue("blue", guarantee=4), **config or {})
    world.gang("red-g", size, replicas, **options)
    return world


def one_gpu_a_node(*queues, count=4):
    return ElasticWorld([machine(f"n{number}", 1, model=f"M{number}") for number in range(count)], *queues)


def model_of(world, name):
    return f"M{world.jobs[name].placed[0][1][1:]}"


def test_a_gang_starts_with_its_minimum_and_grows_as_room_comes_free():
    world = ElasticWorld([machine("a", 4)])
    world.fill("blue", 2)
    world.gang("red-g", 2, 4)
    assert world.members("red-g") == [0, 1]
    assert "beyond the minimum of gang red/red-g, which runs without it" in world.why("red-g2").message
    world.end("blue-0")
    assert world.members("red-g") == [0, 1, 2]


def test_members_are_reclaimed_one_at_a_time_from_the_highest_and_then_the_gang_goes_whole():
    world = borrowing()
    for number, going in enumerate((["red-g3"], ["red-g2"], ["red-g0", "red-g1"])):
        world.submit(f"blue-{number}")
        assert world.victims_go() == going
        assert f"blue-{number}" in world.running()
    assert world.told["red-g3"] is Reason.GANG_SHRUNK
    assert world.messages["red-g3"].endswith(
        "is guaranteed them. Its gang has its minimum without it, and runs on"
    )
    assert world.told["red-g0"] is Reason.RECLAIMED


def test_a_gang_that_must_go_takes_its_elastic_members_with_it_as_one_victim():
    world = borrowing()
    world.submit("blue-0", 3)
    assert len(world.cache.workloads.terminating) == 1
    assert world.told == {f"red-g{index}": Reason.RECLAIMED for index in range(4)}


def test_a_lower_min_size_lets_a_gang_shrink_below_its_size_and_its_successors_wait_their_turn():
    world = borrowing(4, min_size=1)
    world.submit("blue-0", 3)
    world.victims_go()
    assert world.members("red-g") == [0]
    assert [(each.elastic, each.bypass) for each in world.queue.pending()] == [(True, None)] * 3
    world.submit("red-job", 3)
    world.end("blue-0")
    assert world.running() == {"red-g0", "red-job"}


def test_a_higher_min_size_keeps_pods_beyond_the_size_in_the_gang():
    world = borrowing(2, min_size=4)
    world.submit("blue-0")
    assert len(world.evicted) == 4


def test_any_worker_goes_alone_if_its_gpu_is_the_one_that_is_needed_but_rank_0_does_not():
    world = one_gpu_a_node(queue("red"), queue("blue", guarantee=4))
    world.gang("red-g", 3, 4)
    world.submit("blue-0", model=model_of(world, "red-g1"))
    assert (world.victims_go(), world.told["red-g1"]) == (["red-g1"], Reason.GANG_SHRUNK)
    assert "blue-0" in world.running()
    world.end("blue-0")
    world.submit("blue-1", model=model_of(world, "red-g0"))
    assert len(world.victims_go()) == 4


def test_a_covered_worker_goes_in_place_of_the_borrowed_one_and_not_its_whole_gang():
    world = one_gpu_a_node(queue("red", guarantee=3), queue("blue", guarantee=1))
    world.gang("red-g", 3, 4)
    world.submit("blue-0", model=model_of(world, "red-g1"))
    assert world.evicted == ["red-g1"]


def test_two_members_go_for_an_owner_though_only_one_is_borrowed_if_the_gang_would_go_otherwise():
    world = ElasticWorld([machine("a", 4)], queue("red", guarantee=3), queue("blue", guarantee=2))
    world.gang("red-g", 2, 4)
    world.submit("blue-0", 2)
    assert sorted(world.evicted) == ["red-g2", "red-g3"]


@pytest.mark.parametrize(
    ("options", "elastic"),
    [
        ({"size": 3, "replicas": 5, "special": {0: HEAD}}, [4, 3]),
        ({"size": 1, "replicas": 5, "special": {0: HEAD}}, [4, 3, 2, 1]),
        ({"size": 3, "replicas": 4, "special": {3: LAUNCHER}}, []),
        ({"size": 4, "replicas": 5, "special": {4: {"gpus": 0}}}, []),
        ({"size": 3, "replicas": 5, "min_size": 3, "special": {4: {"gpus": 0}}}, [3, 2]),
        ({"size": 2, "replicas": 4, "special": {3: HEAD | {"gpus": 1}}}, [2, 1]),
        ({"size": 4, "replicas": 4, "min_size": 1, "labels": {"rank-weights": "1,1,1,1"}}, []),
    ],
    ids=[
        "a head counts",
        "a head may be all that stays",
        "a launcher that was left out of the size makes no worker elastic",
        "nor does any other member without a GPU",
        "min-size counts every member",
        "a head stays though it is the newest",
        "ranks with weights stay",
    ],
)
def test_which_members_are_elastic(options, elastic):
    world = borrowing(**options)
    assert len(world.members("red-g")) == options["replicas"]
    assert world.elastic() == [f"red-g{index}" for index in elastic]


def test_a_protected_gang_is_never_shrunk_and_grows_only_within_its_guarantee():
    world = ElasticWorld([machine("a", 4)], queue("red", guarantee=3))
    world.gang("red-g", 1, 4, labels={"preemptible": "false"})
    world.submit("red-urgent", 2, priority=9)
    assert (world.members("red-g"), world.evicted) == ([0, 1, 2], [])


def test_a_rollouts_surge_pod_makes_no_replica_elastic():
    world = ElasticWorld([machine("a", 6)])
    world.cache.workloads.set_minimum(GangId("red", "red-api"), minimum_of(2, None))
    labels = {"labels": {"gang": "red-api", "gang-size": "2"}}
    for name, revision in (("old0", "v1"), ("old1", "v1"), ("new0", "v2"), ("new1", "v2")):
        submit_replica(world, f"red-{name}", 1, revision=revision, **labels)
        assert world.elastic() == []
    submit_replica(world, "red-new2", 1, revision="v2", **labels)
    assert world.elastic() == ["red-new2"]


@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("queues", [[], [queue("red", limit=4)]], ids=["for room", "for quota"])
def test_a_gangs_growth_makes_way_for_an_equal_workload_of_its_queue_and_comes_back_after_it(
    ordering, queues
):
    world = ElasticWorld([machine("a", 4 + 4 * len(queues))], *queues, ordering=ordering)
    world.gang("red-g", 2, 4)
    world.submit("red-job")
    assert world.victims_go() == ["red-g3"]
    assert world.messages["red-g3"].startswith("evicted to make room for pod red/red-job-")
    assert "priority" not in world.messages["red-g3"]
    world.wait(3600)
    assert world.running() == {"red-g0", "red-g1", "red-g2", "red-job"}
    world.end("red-job")
    assert (world.members("red-g"), world.evicted) == ([0, 1, 2, 3], ["red-g3"])


@pytest.mark.parametrize(("guarantee", "evicted"), [(3, ["red-g3"]), (2, [])])
def test_a_lower_priority_shrinks_a_gang_only_to_run_within_the_guarantee(guarantee, evicted):
    world = ElasticWorld([machine("a", 4)], queue("red", guarantee=guarantee))
    world.gang("red-g", 2, 4, priority=9)
    world.submit("red-job")
    world.victims_go()
    world.wait(3600)
    assert world.evicted == evicted


def test_an_owner_takes_an_elastic_member_before_a_later_job_that_the_guarantee_covers():
    world = ElasticWorld([machine("a", 4)], queue("red", guarantee=3), queue("blue", guarantee=1))
    world.gang("red-g", 2, 3, priority=9)
    world.submit("red-job")
    world.submit("blue-0")
    assert world.evicted == ["red-g2"]


def test_a_higher_priority_takes_an_elastic_member_before_a_whole_job_that_is_newer():
    world = ElasticWorld([machine("a", 4)])
    world.gang("red-g", 2, 3)
    world.wait(3600)
    world.submit("red-job")
    world.submit("red-urgent", priority=9)
    assert world.evicted == ["red-g2"]


def test_growth_preempts_only_elastic_members_of_a_lower_priority():
    world = ElasticWorld([machine("a", 4)])
    world.submit("red-job")
    world.gang("red-low", 1, 2)
    world.gang("red-high", 1, 4, priority=9)
    world.victims_go()
    world.wait(3600)
    assert (world.evicted, world.members("red-high")) == (["red-low1"], [0, 1])


def test_growth_reclaims_its_queues_guarantee():
    world = ElasticWorld([machine("a", 4)], queue("red", guarantee=3), queue("blue"))
    world.fill("blue", 3)
    world.gang("red-g", 1, 4)
    world.victims_go(and_come_back=True)
    assert world.use() == {"red": 3, "blue": 1}


def test_a_workload_takes_over_the_room_that_was_being_reclaimed_for_its_queues_growth():
    world = ElasticWorld([machine("a", 2)], queue("red", guarantee=2), queue("blue"))
    world.submit("blue-0")
    world.gang("red-g", 1, 2)
    world.submit("red-job")
    world.victims_go()
    assert (world.running(), world.evicted) == ({"red-g0", "red-job"}, ["blue-0"])


def test_two_queues_gangs_share_by_weight_but_growth_ends_no_whole_job():
    world = ElasticWorld([machine("a", 6)], queue("red"), queue("blue", weight=2))
    world.gang("red-g", 1, 6)
    world.gang("blue-g", 1, 6)
    while world.victims_go():
        pass
    assert world.use() == {"red": 2, "blue": 4}

    world = ElasticWorld([machine("a", 6)], queue("red"), queue("blue", weight=2))
    world.fill("red", 5)
    world.gang("blue-g", 1, 6)
    assert not world.evicted


@pytest.mark.parametrize(
    ("team", "priority", "waits"), [("blue", 0, True), ("red", 0, True), ("red", 9, False)]
)
def test_the_minimum_run_time_counts_from_the_gangs_start(team, priority, waits):
    world = borrowing(replicas=3, config={"min_run_time": 60})
    world.wait(50)
    world.gangs["red-g"].replicas = 4
    world.run()
    world.submit(f"{team}-job", priority=priority)
    assert world.evicted == ([] if waits else ["red-g3"])
    world.wait(11)
    assert world.evicted == ["red-g3"]


def test_a_budget_that_refuses_one_member_costs_another_and_never_the_gang():
    world = borrowing()
    world.guarded = {"red-g3"}
    world.submit("blue-0")
    assert world.evicted == ["red-g2"]

    world = borrowing()
    world.guarded = {"red-g1", "red-g2", "red-g3"}
    world.submit("blue-0")
    for _ in range(32):
        world.wait(10)
    assert len(world.evicted) == 1


def test_a_budget_is_asked_about_all_of_a_gang_that_would_go_whole():
    world = ElasticWorld(
        [machine("a", 4), machine("b", 4)], queue("red"), queue("green"), queue("blue", guarantee=4)
    )
    world.submit("green-0", 4)
    world.wait(3600)
    world.gang("red-g", 2, 4)
    world.set_budget("red", 3)
    world.submit("blue-0", 4)
    assert world.evicted == ["green-0"]
    assert not world.cache.reservations.refused(world.now)


def test_growth_uses_reserved_room_and_gives_it_back_as_soon_as_its_owner_can_start():
    world = ElasticWorld([machine("a", 5)])
    world.gang("red-g", 1, 1)
    world.submit("red-job", 2, labels={"runtime": "1h"})
    world.submit("red-large", 4)
    world.gangs["red-g"].replicas = 3
    world.run()
    assert world.members("red-g") == [0, 1, 2]
    world.wait(60)
    assert world.estimates()[world.jobs["red-large"].key].start == pytest.approx(world.now + 3540, abs=1800)
    world.submit("red-later", labels={"runtime": "100h"})
    assert not world.evicted, "those members' room is reserved for the workload ahead"
    world.end("red-job")
    assert sorted(world.victims_go()) == ["red-g1", "red-g2"]
    assert world.running() == {"red-g0", "red-large"}


@pytest.mark.parametrize(
    "owner", [{"name": "blue-large"}, {"name": "red-large", "preemptionPolicy": "Never"}]
)
def test_growth_keeps_out_of_room_that_is_reserved_for_a_workload_that_could_not_evict_it(owner):
    world = ElasticWorld([machine("a", 5)], queue("red"), queue("blue"), fair_sharing=False)
    world.gang("red-g", 1, 1, labels={"runtime": "100h"})
    world.submit("red-job", 2, labels={"runtime": "1h"})
    world.submit(gpus=4, **owner)
    world.gangs["red-g"].replicas = 3
    world.run()
    assert world.members("red-g") == [0]


def test_growth_gives_way_after_an_hour_to_a_workload_that_preempts_no_one_else():
    world = ElasticWorld([machine("a", 4)], queue("red"))
    world.submit("red-low", priority=-1, labels={"runtime": "100h"})
    world.gang("red-g", 1, 3, labels={"runtime": "100h"})
    world.submit("red-large", 3, priority=1, preemptionPolicy="Never")
    world.submit("red-patient", 2, priority=2, preemptionPolicy="Never")
    world.wait(3500)
    assert not world.evicted
    world.wait(101)
    assert sorted(world.victims_go()) == ["red-g1", "red-g2"]
    assert world.running() == {"red-low", "red-g0", "red-patient"}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_member_that_waits_reserves_nothing_and_holds_up_no_one(ordering):
    world = ElasticWorld([machine("a", 8)], ordering=ordering)
    world.submit("red-job", 1, labels={"runtime": "1h"})
    world.gang("red-wide", 1, 2, gpus=4, priority=9)
    assert not world.queue.reservations()
    world.submit("red-later", labels={"runtime": "100h"})
    world.gang("red-narrow", 1, 2)
    assert world.jobs.keys() - world.running() == {"red-wide1"}


def test_a_running_gang_shrinks_as_soon_as_its_minimum_is_lowered():
    world = ElasticWorld([machine("a", 4)])
    world.gang("red-g", 4, 4)
    world.submit("red-job")
    world.gangs["red-g"].min_size = 3
    world.run()
    assert world.evicted == ["red-g3"]


def test_an_elastic_member_takes_the_place_of_one_that_is_lost():
    world = borrowing(3)
    world.gangs["red-g"].special = {1: {"model": "none"}}
    world.end("red-g1")
    assert (world.members("red-g"), world.elastic()) == ([0, 2, 3], [])


def test_a_gang_is_one_run_under_one_key_however_it_grows_and_shrinks():
    world = borrowing(1)
    (key,) = world.cache.workloads.elastic_gangs
    world.submit("blue-0", 3)
    world.victims_go()
    world.end("blue-0")
    assert [(run.workload.key, run.workload.gpus) for run in world.queue._run_times] == [(key, 4)]


def test_a_member_that_joins_leaves_the_other_elastic_members_as_they_are():
    world = borrowing(replicas=3)
    before = world.cache.workloads.of_pod(pod := world.jobs["red-g2"].placed[0][0])
    world.gangs["red-g"].replicas = 4
    world.run()
    assert world.cache.workloads.of_pod(pod) is before


def test_a_gang_follows_its_namespace_to_another_queue_with_all_its_members():
    world = borrowing()
    world.set_queues(queue("new", namespaces=["red"]))
    assert (world.charged(), world.elastic()) == ({"new": 4}, ["red-g3", "red-g2"])
