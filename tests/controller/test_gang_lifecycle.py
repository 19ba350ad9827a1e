"""Gangs that lose members, and Deployments that are gangs."""

import pytest

from gpuslice.api.pod_options import gang_of
from gpuslice.scheduling.reasons import Reason
from tests.controller.offline import Evicted, Offline


def gang(count=3, *, owner=None, config=None, **options):
    """Returns a world in which `g-0` and so on run."""
    world = Offline(**config or {})
    options = {"gang_size": 3} | ({} if owner else {"gang": "g"}) | options
    for n in range(count):
        world.add(f"g-{n}", f"a{n}", owner=owner, **options)
    world.sync()
    return world


def broken(*names, despite_budgets=False):
    return [Evicted(name, Reason.GANG_BROKEN, despite_budgets) for name in names]


@pytest.mark.parametrize("owner", [None, "Job"])
def test_a_gang_whose_member_is_not_replaced_is_warned_and_then_evicted(owner):
    world = gang(owner=owner)
    world.end("g-2")
    assert (world.wait(140), world.events) == ([], [])
    assert world.wait(155) == []
    assert [each[:2] for each in world.events] == [(f"g-{n}", Reason.EVICTION_PENDING) for n in (0, 1)]
    assert "gpuslice.dev/gang-min-size=2" in world.events[0][2]
    assert world.wait(10) == broken("g-0", "g-1")


def test_a_budget_keeps_a_broken_gang_only_until_the_deadline_whoever_leads():
    world = gang()
    world.end("g-2")
    assert world.wait(200) == []
    world.fail_over()
    assert world.wait(200) == broken("g-0", "g-1")
    world.fail_over()
    assert world.wait(190) == broken("g-0", "g-1")
    assert set(broken("g-0", "g-1", despite_budgets=True)) <= set(world.wait(25))


def test_a_gang_whose_member_is_replaced_in_time_runs_on():
    world = gang()
    world.end("g-2")
    world.wait(290)
    world.add("g-3", "a2", gang="g", gang_size=3)
    assert world.wait(900) == []


def test_a_budget_keeps_a_gang_whose_successor_finds_no_room_only_until_the_deadline():
    world = gang(owner="Job")
    world.end("g-2")
    world.add("g-3", owner="Job", gang_size=3)
    assert world.wait(295) == []
    assert {each[1:] for each in world.wait(295)} == {(Reason.GANG_TIMED_OUT, False)}
    assert (Reason.GANG_TIMED_OUT, True) in {each[1:] for each in world.wait(25)}


def test_the_wait_for_a_successor_begins_when_the_member_has_shut_down():
    world = gang(owner="Job")
    world.delete("g-2", grace=1000)
    assert world.wait(900) == []
    world.end("g-2")
    assert world.wait(280) == []
    assert world.wait(30) == broken("g-0", "g-1")


def test_a_member_that_exits_cleanly_because_it_was_deleted_is_lost_all_the_same():
    world = gang()
    world.delete("g-2")
    world.end("g-2", succeeded=True)
    world.sync()
    world.clean_up("g-2")
    assert world.wait(310) == broken("g-0", "g-1")


@pytest.mark.parametrize("failover", [False, True])
def test_a_gang_runs_on_without_a_member_that_succeeded_and_was_removed(failover):
    world = gang()
    world.end("g-2", succeeded=True)
    world.clean_up("g-2")
    world.sync()
    if failover:
        world.fail_over()
    assert world.wait(900) == []


def test_once_a_member_has_succeeded_the_last_is_left_to_finish_though_another_fails():
    world = gang()
    world.end("g-2", succeeded=True)
    world.sync()
    world.clean_up("g-2")
    world.end("g-1")
    assert world.wait(900) == []


@pytest.mark.parametrize("options", [{"gang_size": 2}, {"gang_min_size": 2}])
def test_an_elastic_gang_runs_on_until_it_is_below_its_least_size(options):
    world = gang(**options)
    world.end("g-2")
    assert world.wait(900) == []
    world.end("g-1")
    assert world.wait(290) == []
    assert world.wait(20) == broken("g-0")


def test_an_elastic_gang_starts_whole_but_takes_successors_singly_and_outlasts_their_wait():
    world = gang(0)
    world.add("first", gang="other", gang_size=2, gang_min_size=1)
    assert world.queued() == []

    world = gang(gang_min_size=1)
    world.end("g-2")
    world.end("g-1")
    world.add("g-3", gang="g", gang_size=3)
    assert world.queued() == [["g-3"]]
    assert world.wait(900) == []


def elastic_members(world):
    world.sync()
    gangs = world.cache.workloads.elastic_gangs.values()
    return [[pod.metadata.name for pod in each.pods] for gang in gangs for each in gang.elastic]


def test_room_is_kept_only_for_the_members_that_a_gang_needs_and_only_those_start_together():
    world = gang(4, gang_size=4, gang_min_size=2)
    name, options = gang_of(world.informers.pods.objects["team/g-0"]), {"gang": "g", "gang_size": 4}
    for lost in ("g-3", "g-2"):
        world.end(lost)
        world.add(f"next-{lost}", **options)
    world.sync()
    world.fail_over()
    assert not world.cache.reservations.of(name)
    assert [(each.elastic, each.bypass) for each in world.leader.queue.pending()] == [(True, None)] * 2

    world.end("g-1")
    assert world.queued() == [["next-g-3"]]
    assert [len(world.cache.reservations.of(name)), world.leader.queue.pending()[0].elastic] == [1, False]
    assert "has 2 members again" in world.told("next-g-2")


def test_a_waiting_member_stops_being_elastic_when_the_minimum_is_raised():
    world = gang(gang_size=2)
    world.add("g-3", gang="g", gang_size=2)
    assert (elastic_members(world), world.leader.queue.pending()[0].elastic) == ([["g-2"]], True)
    world.add("g-4", gang="g", gang_size=2, gang_min_size=9)
    assert elastic_members(world) == []
    assert not any(each.elastic for each in world.leader.queue.pending())


def test_members_that_share_a_claim_are_elastic_together_or_not_at_all():
    world = gang(2, gang_size=2)
    world.add("g-2", "a2", gang="g", gang_size=2)
    world.add("g-3", "a2", claim="g-2", gang="g", gang_size=2)
    assert elastic_members(world) == [["g-2", "g-3"]]
    world.end("g-0")
    assert elastic_members(world) == [["g-1"]]


def test_a_gang_whose_size_cannot_be_read_is_not_shrunk_and_one_that_has_gone_is_forgotten():
    assert elastic_members(gang(gang_size=1, runtime="soon")) == []
    world = gang(gang_size=1)
    assert elastic_members(world) == [["g-2"], ["g-1"]]
    for n in range(3):
        world.end(f"g-{n}")
    assert (elastic_members(world), world.cache.workloads._gangs.minimums) == ([], {})


@pytest.mark.parametrize("owner", ["ReplicaSet", "StatefulSet"])
def test_a_gang_that_its_owner_scales_down_runs_on(owner):
    world = gang(owner=owner)
    world.delete("g-2")
    world.end("g-2")
    assert world.wait(900) == []


def test_a_stateful_set_that_cannot_replace_a_member_on_a_dead_node_gives_up_its_gpus():
    world = gang(2, owner="StatefulSet")
    world.add("g-2", "b0", owner="StatefulSet", gang_size=3)
    world.set_node("b", dead=True)
    world.sync()
    world.delete("g-2")
    assert world.wait(310) == broken("g-0", "g-1")


def replica(world, name, revision, on=None, **options):
    world.add(name, on, owner="ReplicaSet", revision=revision, **{"gang_size": 3} | options)


def test_a_deployments_first_start_is_all_or_nothing_and_its_message_speaks_of_replicas():
    world = gang(0)
    replica(world, "one", "v1")
    replica(world, "two", "v1")
    assert world.queued() == []
    assert "gang team/app lacks 1 of its 3 members. A Deployment needs 3 replicas." in world.told("one")
    replica(world, "three", "v1")
    assert world.queued() == [["one", "three", "two"]]


@pytest.mark.parametrize("options", [{}, {"gang_size": 2}, {"gang_size": 4}])
def test_a_surge_pod_is_queued_alone_even_if_it_changes_the_size(options):
    world = gang(owner="ReplicaSet")
    replica(world, "new", "v2", **options)
    assert world.queued() == [["new"]]


def test_a_new_revision_has_its_own_queue_and_terms():
    world = gang(owner="ReplicaSet")
    replica(world, "new", "v2", queue="other", preemptible="false")
    world.sync()
    (workload,) = world.leader.queue.pending()
    assert (workload.queue, workload.preemptible) == ("other", False)


def test_a_revision_that_cannot_start_neither_ends_the_old_one_nor_delays_its_successors():
    world = gang(owner="ReplicaSet")
    world.end("g-2")
    replica(world, "new", "v2")
    assert world.wait(900) == []
    world.end("g-1")
    replica(world, "old", "v1")
    assert world.queued() == [["new"], ["old"]]


@pytest.mark.parametrize(
    ("old", "new", "starts"),
    [(1, 1, ["new-0", "old-0"]), (2, 1, ["old-0", "old-1"]), (2, 2, ["new-0", "new-1"])],
)
def test_a_gang_that_waits_in_mid_rollout_starts_whole_and_in_one_revision_if_it_can(old, new, starts):
    world = gang(0)
    for name, count in (("old", old), ("new", new)):
        for n in range(count):
            replica(world, f"{name}-{n}", name, gang_size=2)
    assert world.queued() == [starts]
    if (old, new) == (2, 1):
        assert "maxSurge" in world.told("new-0")
