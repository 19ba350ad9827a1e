"""Reclaim that suspends its victims, and guarantees against slices that are suspended already."""

import pytest

from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.slices.gpu import Role
from gpuslice.scheduling.reasons import Reason
from tests.admission.suspending import IDLE, PROTECTED, SUSPENDS, SuspendingWorld
from tests.admission.world import machine, queue


def borrowed(count=1, *, cpu=0, web=None, **config):
    """All the GPUs are guaranteed to `web`, and `batch` borrows them."""
    queues = queue("web", guarantee=count, **(web or {})), queue("batch", reclaim=SUSPENDS), queue("plain")
    world = SuspendingWorld([machine("a", count, cpu="8")], *queues, **config)
    world.fill("batch", count, cpu=cpu)
    world.report(*world.running())
    return world


def test_a_borrower_is_suspended_instead_of_evicted_and_no_more_than_are_needed():
    world = borrowed(3)
    world.submit("web-1")
    world.wait(200)
    assert list(world.suspending().values()) == [Cause.RECLAIMED]
    assert world.why("web-1").reason is Reason.MAKING_ROOM
    world.answer(busy=True)
    assert len(world.suspended()) == 1 and "web-1" in world.resident()
    assert world.charged() == {"web": 1, "batch": 2} and not (world.evicted or world.suspending())


def test_a_queue_whose_borrower_is_being_suspended_keeps_its_guarantee():
    queues = queue("web", guarantee=2), queue("batch", guarantee=1, reclaim=SUSPENDS)
    world = SuspendingWorld([machine("a", 2)], *queues)
    world.fill("batch", 2)
    world.report(*world.running())
    world.fill("web", 2)
    assert world.suspending() == {"batch-1": Cause.RECLAIMED} and not world.evicted


@pytest.mark.parametrize("activity", [{"obstacle": "MultiProcessNCCL"}, {"host_memory": 600 << 30}])
def test_a_borrower_is_evicted_if_it_has_an_obstacle_or_its_node_lacks_the_memory(activity):
    world = borrowed()
    world.report("batch-0", **activity)
    world.submit("web-1")
    assert world.evicted == ["batch-0"] and not world.suspending()


@pytest.mark.parametrize("needs", [{"cpu": "6"}, {"memory": "500Gi"}])
def test_a_borrower_is_evicted_if_the_owner_would_not_fit_beside_its_pod_and_its_state(needs):
    world = borrowed(cpu=6)
    world.report("batch-0", host_memory=60 << 30)
    world.submit("web-1", containers=[{"name": "main", "resources": {"requests": needs}}])
    assert world.victims_go() == ["batch-0"] and world.running() == {"web-1"}


def test_only_as_many_are_evicted_as_hold_the_cpu():
    world = borrowed(2, cpu=3)
    world.submit("web-1", 2, cpu=4)
    assert len(world.evicted) == len(world.suspending()) == 1
    world.victims_go()
    world.answer()
    assert world.resident() == {"web-1"}


def test_a_borrower_that_loses_no_work_goes_before_a_younger_one_that_would():
    world = borrowed(2)
    world.end("batch-1")
    world.wait(3600)
    world.submit("plain-1")
    world.submit("web-1")
    assert world.suspending() == {"batch-0": Cause.RECLAIMED} and not world.evicted


def test_preemption_within_a_queue_still_evicts():
    world = borrowed()
    world.submit("batch-urgent", priority=5)
    assert world.evicted == ["batch-0"]


def test_a_gang_is_suspended_whole_and_evicted_whole_if_one_member_is_refused():
    world = borrowed(2)
    world.end("batch-0", "batch-1")
    world.submit("batch-gang", pods=2)
    world.report("batch-gang")
    world.submit("web-1")
    assert all(each.suspending for each in world.states("batch-gang"))
    world._answer(world._keys("batch-gang")[0], "CheckpointFailed", False)
    world.run()
    assert world.evicted == ["batch-gang"]


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_borrower_that_its_node_refuses_to_suspend_is_evicted(new_leader):
    world = borrowed()
    world.submit("web-1")
    world._answer(*world._keys("batch-0"), "NodeTrouble", False)
    world.fail_over() if new_leader else world.run()
    assert world.evicted == ["batch-0"]


@pytest.mark.parametrize(("writes", "new_leader"), [(True, False), (True, True), (False, False)])
def test_a_borrower_is_evicted_if_its_suspension_has_no_answer_in_five_minutes(writes, new_leader):
    world = borrowed()
    world.writes_grants = writes
    world.submit("web-1")
    world.wait(280)
    if new_leader:
        world.fail_over()
    assert not world.evicted
    world.wait(21)
    assert world.evicted == ["batch-0"]


@pytest.mark.parametrize("writes", [True, False])
def test_a_new_leader_finishes_a_reclaim_with_no_second_victim(writes):
    world = borrowed(2)
    world.writes_grants = writes
    world.submit("web-1")
    world.writes_grants = True
    world.fail_over()
    world.answer(busy=True)
    world.fail_over()
    assert len(world.suspended()) == 1 and "web-1" in world.resident() and not world.evicted


def reclaimed(**options):
    world = borrowed(**options)
    world.submit("web-1")
    world.answer(busy=True)
    assert world.resident() == {"web-1"} and world.role("batch-0") is Role.NO_RIGHT
    return world


def test_a_reclaimed_slice_that_waits_has_its_room_back_before_new_borrowers():
    world = reclaimed()
    world.submit("plain-1")
    world.submit("batch-1")
    world.end("web-1")
    assert not world.resident()


def test_a_reclaimed_slice_that_asks_for_nothing_keeps_no_one_out():
    world = borrowed()
    world.submit("web-1")
    world.answer()
    world.end("web-1")
    world.submit("plain-1")
    assert world.role("plain-1") is Role.OWNER


@pytest.mark.parametrize(
    ("name", "options"), [("web-2", {}), ("web-2", {"labels": PROTECTED}), ("batch-1", {"priority": 5})]
)
def test_work_that_would_take_the_room_again_starts_before_a_reclaimed_slice(name, options):
    world = reclaimed()
    world.end("web-1")
    world.submit(name, **options)
    assert world.resident() == {name} and not world.evicted


def test_a_slice_that_was_suspended_for_fair_sharing_does_not_take_the_room_back():
    world = borrowed(2)
    world.submit("plain-1")
    world.answer(busy=True)
    assert "plain-1" in world.resident() and len(world.suspended()) == 1
    world.end("plain-1")
    world.submit("plain-2")
    assert "plain-2" in world.resident() and not (world.suspending() or world.evicted)


def test_a_reclaimed_slice_that_resumes_has_its_minimum_run_time_again():
    world = borrowed(min_run_time=60)
    world.wait(60)
    world.suspend("batch-0", cause=Cause.RECLAIMED)
    world.resume("batch-0")
    world.submit("web-1")
    assert not world.suspending()
    world.wait(60)
    assert world.suspending() == {"batch-0": Cause.RECLAIMED}


def test_a_reclaimed_slice_that_resumes_in_its_owners_room_is_the_borrower_despite_its_age():
    world = reclaimed(web={"idle": IDLE})
    world.suspend("web-1")
    world.resume("batch-0")
    assert (world.role("web-1"), world.role("batch-0")) == (Role.OWNER, Role.BORROWER)


def squatted(count=2, size=1, **options):
    queues = queue("web", guarantee=1), queue("lab", guarantee=1, idle=IDLE)
    world = SuspendingWorld([machine("a", 2, cpu="8")], *queues)
    world.fill("lab", count, size, **options)
    world.suspend(*world.running())
    return world


@pytest.mark.parametrize("labels", [{}, PROTECTED])
def test_a_guarantee_takes_the_right_of_a_suspended_slice_that_would_be_borrowed_and_evicts_no_one(labels):
    world = squatted()
    world.submit("web-1", labels=labels)
    assert world.suspended() == {"lab-0": Cause.IDLE, "lab-1": Cause.RECLAIMED} and not world.evicted
    world.fail_over()
    assert world.role("web-1") is Role.OWNER
    world.submit("web-2")
    assert world.role("web-2") is Role.BORROWER and world.suspended()["lab-0"] is Cause.IDLE


def test_no_more_rights_are_taken_than_are_in_the_way():
    world = squatted(8, 0.25)
    world.submit("web-1", 0.5)
    assert sorted(world.suspended().values()).count(Cause.RECLAIMED) == 2
    assert world.role("web-1") is Role.OWNER


def test_a_guarantee_takes_a_right_and_evicts_a_running_borrower_where_it_needs_both():
    world = squatted(4, 0.5)
    world.resume("lab-0", "lab-1", "lab-2")
    world.submit("web-1", labels=PROTECTED)
    assert world.victims_go() == ["lab-2"]
    assert world.role("web-1") is Role.OWNER and world.suspended() == {"lab-3": Cause.RECLAIMED}


def test_covered_rights_go_in_place_of_borrowed_ones_but_the_queue_keeps_its_guarantee():
    queues = queue("web", guarantee=2), queue("lab", guarantee=1, idle=IDLE)
    world = SuspendingWorld([machine("a", 2)], *queues)
    for name, size in (("lab-1", 0.5), ("lab-gone", 0.5), ("lab-2", 0.5), ("lab-3", 0.5)):
        world.submit(name, size)
    world.end("lab-gone")
    world.submit("lab-4", 0.5)
    world.suspend(*world.running())
    world.submit("web-1", labels=PROTECTED)
    world.submit("web-2", labels=PROTECTED)
    assert world.resident() == {"web-1"} and not world.evicted
    assert list(world.suspended().values()).count(Cause.RECLAIMED) == 2


def test_a_guarantee_takes_a_right_as_soon_as_that_queues_new_work_leaves_it_uncovered():
    queues = queue("web", guarantee=1), queue("lab", guarantee=1, idle=IDLE)
    world = SuspendingWorld([machine("a", 1, "H100"), machine("b", 1)], *queues)
    world.submit("lab-1", model="H100")
    world.suspend("lab-1")
    world.submit("web-1", model="H100", labels=PROTECTED)
    assert not world.resident()
    world.submit("lab-2")
    assert world.resident() == {"web-1", "lab-2"}


def test_a_suspended_borrower_is_evicted_only_if_it_holds_the_cpu_that_a_guarantee_needs():
    world = squatted(cpu=4)
    world.submit("web-1", cpu=4)
    assert world.victims_go() == ["lab-1"] and world.told["lab-1"] is Reason.RECLAIMED
    assert world.role("web-1") is Role.OWNER


def test_a_higher_priority_takes_the_right_of_its_queues_suspended_slice():
    world = squatted()
    world.submit("lab-urgent", 2, priority=5)
    assert set(world.suspended().values()) == {Cause.RECLAIMED} and not world.evicted
    assert world.resident() == {"lab-urgent"}
