"""Tests the queue's order and reservations, on the real cache of nodes and GPUs."""

import pytest
from msgspec.structs import replace

from gpuslice.api.meta import OwnerReference
from gpuslice.api.times import format_instant
from gpuslice.scheduling.actions import fit, reserve
from gpuslice.scheduling.config import DEFAULT_ORDERING, ORDERINGS
from gpuslice.scheduling.reasons import Reason
from tests.admission.world import World, machine, queue
from tests.scheduling.builders import pod


def lasting(seconds):
    return {"labels": {"runtime": str(seconds)}, "activeDeadlineSeconds": seconds}


def test_a_workload_backfills_only_if_it_ends_first_or_leaves_the_reservation_whole():
    world = World([machine("a", 4), machine("b", 2)])
    world.submit("one-0", 3, **lasting(1000))
    world.submit("two-large", 4)
    world.fill("three", 3, **lasting(100_000))
    assert world.running() == {"one-0", "three-0", "three-1"}
    assert world.why("three-2").reason == Reason.BEHIND_OTHERS
    world.submit("four-short", **lasting(10))
    assert "four-short" in world.running()
    world.end("four-short", "one-0")
    assert "two-large" in world.running()


def test_fifo_lets_no_one_pass():
    world = World([machine("a", 4)], ordering="fifo")
    world.submit("one-0", 3)
    world.submit("two-large", 4)
    world.submit("three-short", **lasting(1))
    assert world.running() == {"one-0"}
    assert world.why("three-short").reason == Reason.BEHIND_OTHERS
    places = world.estimates()
    assert [places[world.jobs[name].key][0] for name in ("two-large", "three-short")] == [1, 2]


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_workload_that_could_never_fit_reserves_nothing(ordering):
    world = World([machine("a", 4)], ordering=ordering)
    world.submit("one-0")
    world.submit("two-vast", pods=5)
    world.fill("three", 3)
    assert len(world.running()) == 4


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_blocked_queue_does_not_keep_others_from_gpus_that_it_cannot_use(ordering):
    world = World([machine("a", 2), machine("b", 2, "L4")], queue("red"), queue("blue"), ordering=ordering)
    world.submit("red-0", 2, model="A100")
    world.submit("red-1", 2, model="A100")
    world.fill("blue", 2)
    assert world.running() == {"red-0", "blue-0", "blue-1"}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_borrowers_reservation_does_not_keep_a_queue_from_its_guarantee(ordering):
    world = World([machine("a", 4)], queue("red", guarantee=2), queue("blue", guarantee=2), ordering=ordering)
    world.submit("blue-0", **lasting(1000))
    world.submit("red-large", 4)
    world.submit("blue-owed", **lasting(100_000))
    world.submit("blue-beyond", **lasting(100_000))
    assert world.running() == {"blue-0", "blue-owed"}


def test_a_workload_that_needs_what_a_daemon_uses_is_one_that_could_never_fit():
    world = World([machine("a", 4, cpu="8")], ordering="fifo")
    daemon = pod(cpu="1")
    owners = (OwnerReference(kind="DaemonSet", controller=True),)
    daemon = replace(daemon, metadata=replace(daemon.metadata, owner_references=owners))
    world.cluster.nodes.set_pod(daemon, "a")
    world.cache.workloads.set_pod(daemon, "a")
    world.submit("red-hungry", cpu=8, priority=9)
    world.submit("red-modest", cpu=7)
    assert (world.running(), world.evicted) == ({"red-modest"}, [])


def test_a_nominated_reservation_is_used_though_another_workload_has_since_got_ahead():
    world = World([machine("a", 2)], queue("red", guarantee=1), ordering="fifo")
    world.fill("stray", 2)
    world.submit("red-small")
    world.submit("red-urgent", 2, priority=9, preemptionPolicy="Never")
    world.victims_go()
    assert "red-small" in world.running()


def test_a_run_time_is_learnt_for_the_whole_gang_though_its_members_end_one_by_one():
    world = World([machine("a", 4)])
    world.submit("red-train", pods=4)
    (whole,) = world.cache._runs._largest.values()
    world.wait(50_000)
    for member, _, _ in world.jobs["red-train"].placed[:3]:
        world.cache.workloads.remove_pod(member.metadata.uid, completed=True)
        world.run()
    world.end("red-train")
    assert world.predictor.estimate(whole).likely == pytest.approx(50_000, rel=0.1)


@pytest.mark.parametrize("ordering", ["balanced", "backfill", "multi-queue"])
@pytest.mark.parametrize("others", [3, 4, 12])
def test_a_large_workload_is_not_starved_however_many_waiting_queues_go_before_its_own(ordering, others):
    names = [f"team{number}" for number in range(others)]
    machines = machine("a", 4), machine("b", 1, "L4")
    world = World(machines, *map(queue, ["busy", "holder", *names]), ordering=ordering)
    world.submit("holder-0", model="L4", **lasting(10**6))
    for number in range(4):
        world.wait(100)
        world.submit(f"busy-{number}", model="A100", **lasting(400))
    for name in names[:4]:
        world.submit(f"{name}-older", model="L4")
    world.wait(1)
    world.submit("busy-large", 4, model="A100")
    world.wait(1)
    for name in names[4:]:
        world.submit(f"{name}-later", model="L4")
    for number in range(4, 24):
        world.wait(97)
        world.submit(f"busy-{number}", model="A100", **lasting(400))
        world.end(min(world.running() - {"holder-0"}, key=lambda name: int(name.split("-")[1])))
        if "busy-large" in world.running():
            break
    assert world.running() == {"holder-0", "busy-large"}


def test_small_workloads_do_not_starve_a_large_one_by_taking_room_as_it_is_vacated():
    world = World([machine("a", 2)], queue("red", guarantee=2), ordering=DEFAULT_ORDERING)
    world.fill("red", 2)
    world.submit("red-large", 2)
    for number in range(12):
        world.wait(3600)
        if "red-large" in world.running():
            return
        world.delete(oldest := min(world.running(), key=world.started.index))
        world.submit(f"red-{number + 2}")
        world.end(oldest)
    raise AssertionError(world.started)


def test_a_new_leader_knows_who_overran_a_reservation():
    world = World([machine("a", 2)], ordering="balanced")
    world.submit("red-long", labels={"runtime": "1h"})
    world.submit("red-large", 2, priority=1, preemptionPolicy="Never")
    world.submit("liar-0", labels={"runtime": "1m"})
    world.wait(4 * 3600)
    margins = dict(world.queue.penalties.margins)
    assert margins == {world.jobs["red-large"].key: {"liar": 8, "*": 8}}
    world.fail_over()
    assert world.queue.penalties.margins == margins


@pytest.mark.parametrize(("reserved", "fits"), [(1, False), (0.7, False), (0.5, True)])
def test_a_small_workload_avoids_a_vast_reservation_without_all_of_that_being_applied(
    monkeypatch, reserved, fits
):
    world = World([machine(f"n{n}", 2) for n in range(20)])
    world.submit("old-0", labels={"runtime": "1h"})
    world.submit("red-vast", reserved, pods=40)
    reserved_members = []

    def reserving(cluster, plans, real=fit.reserving):
        reserved_members.append(sum(len(plan.placements) for plan in plans))
        return real(cluster, plans)

    for module in (fit, reserve):
        monkeypatch.setattr(module, "reserving", reserving)
    world.submit("blue-0", 0.4, labels={"runtime": "9d"}, run=False)
    world.now -= 1  # The reservation is not yet due to be worked out again.
    world.run()
    assert ("blue-0" in world.running(), max(reserved_members)) == (fits, 2)


def test_a_workload_that_could_never_fit_is_ahead_of_no_one_in_the_queue():
    world = World([machine("a", 1)])
    for name, gpus in (("red-running", 1), ("red-hopeless", 8), ("red-next", 1)):
        world.submit(name, gpus)
    assert [place for place, _ in world.estimates().values()] == [1]


def test_a_queue_of_absurd_run_times_gives_no_start_that_cannot_be_written_as_a_date():
    world = World([machine("a", 1)])
    world.fill("red", 400, labels={"runtime": "99999d"}, run=False)
    world.submit("blue-last")
    estimates = world.estimates()
    assert estimates[world.jobs["blue-last"].key] == (400, None)
    assert all(format_instant(start) for _, start in estimates.values() if start)


def test_workloads_that_wait_for_quota_are_expected_when_their_queues_own_workloads_end():
    world = World([machine("a", 4)], queue("red", limit=1))
    for name, seconds in (("red-running", 10_000), ("red-next", 5_000), ("red-last", 100), ("blue-0", 50)):
        world.submit(name, **lasting(seconds))
    assert world.why("red-next").reason == Reason.OVER_QUOTA
    estimates = world.estimates()
    waits = [estimates[world.jobs[name].key][1] - world.now for name in ("red-next", "red-last")]
    assert sorted(waits)[0] == pytest.approx(10_000, rel=0.3)
    assert waits[0] != waits[1]


def test_a_queue_within_its_guarantee_leaves_a_borrowers_reservation_alone_if_there_is_other_room():
    world = World([machine("a", 2)], queue("red"), queue("blue", guarantee=2))
    world.submit("red-short", 0.6, **lasting(100))
    world.submit("red-long", 0.5, **lasting(100_000))
    world.submit("red-whole")
    world.submit("blue-owed", 0.4, **lasting(100_000))
    world.end("red-short")
    assert world.running() == {"red-long", "blue-owed", "red-whole"}


def test_a_workload_that_is_overdue_stays_so_under_a_new_leader():
    world = World([machine("a", 1)], ordering="balanced")
    world.submit("red-first", 0.5, **lasting(10))
    world.submit("red-whole", **lasting(100_000))
    for number in range(3):
        world.submit(f"red-passing{number}", 0.5, **lasting(1))
        world.end(*[f"red-passing{number}"] * (number < 2))
    world.submit("red-late", 0.6, **lasting(1))
    world.end("red-first", "red-passing2", run=False)
    world.fail_over()
    assert world.running() == {"red-whole"}
