"""New pods of a queue whose slices take turns on a GPU."""

from collections import Counter

import pytest

from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.slices.gpu import Role, Tenancy, roles_of
from gpuslice.scheduling.reasons import Reason
from tests.admission.suspending import IDLE, PROTECTED, SuspendingWorld
from tests.admission.world import machine, queue


def lab(ratio, *queues, gpus=1, **spec):
    own = queue("lab", idle=IDLE | {"oversubscription": ratio}, **spec)
    return SuspendingWorld([machine("a", gpus)], own, *queues)


@pytest.mark.parametrize(
    ("slices", "roles"),
    [
        pytest.param("a6 a6 b4", "OBO", id="a later slice that fits owns its room"),
        pytest.param("A5 A5 A5 A5 A5", "OOPPB", id="peers up to the ratio"),
        pytest.param("b5 A5 A5 A5", "OOPB", id="the ratio applies to the room that others do not own"),
        pytest.param("A5 B5 A6", "OOB", id="a peer must fit the room of its own queue"),
        pytest.param("A4 A8 b3 b2", "OPBO", id="the largest peer keeps room from later slices"),
        pytest.param("a5 a5 A5", "OOB", id="no turns are taken with slices that cannot be suspended"),
    ],
)
def test_roles_go_by_age(slices, roles):
    """A capital letter stands for a queue with the ratio 2, and the number for tenths of the GPU."""
    tenancies = [Tenancy({"memory": int(e[1:])}, e[0].lower(), 1 + e[0].isupper()) for e in slices.split()]
    assert "".join(each.name[0] for each in roles_of({"memory": 10}, tenancies)) == roles


@pytest.mark.parametrize("spec", [{}, {"guarantee": 2, "limit": 2}, {"limit": 1.8}])
def test_eighteen_notebooks_that_come_at_once_are_all_served_on_two_gpus_that_hold_six(spec):
    world = lab(2.7, gpus=2, **spec)
    world.fill("lab", 19, 0.3, run=False)
    world.run()
    assert len(world.running()) == 6
    for started in (12, 18):
        world.report(*world.resident(), idle=True)
        assert set(world.suspending().values()) == {Cause.TURN}
        world.answer()
        assert len(world.running()) == started and len(world.resident()) == 6
    world.report(*world.resident(), idle=True)
    assert set(Counter(map(world.gpu_of, world.running())).values()) == {9}
    assert {world.role(each) for each in world.running()} == {Role.OWNER, Role.PEER}
    assert not (world.evicted or world.suspending())
    assert world.why("lab-18").reason is (Reason.OVER_QUOTA if "limit" in spec else Reason.OVERSUBSCRIBED)


def test_the_longest_idle_peer_is_suspended_for_a_new_pod_and_only_that_one():
    world = lab(2)
    world.fill("lab", 3, 0.3)
    world.report("lab-0")
    world.report("lab-2", idle=True)
    world.report("lab-1", idle=True)
    world.submit("lab-new", 0.3)
    world.wait(100)
    assert world.suspending() == {"lab-2": Cause.TURN} and world.why("lab-new").reason is Reason.MAKING_ROOM
    world.fail_over()
    world.answer()
    assert world.resident() == {"lab-0", "lab-1", "lab-new"} and not world.suspending()


def test_if_all_are_busy_the_one_that_has_run_longest_gives_way_after_its_turn():
    world = lab(2)
    world.fill("lab", 2, 0.5)
    world.report("lab-0")
    world.report("lab-1")
    world.submit("lab-new", 0.5)
    world.wait(280)
    assert world.why("lab-new").reason is Reason.WAITING_FOR_TURN and not world.suspending()
    world.wait(30)
    assert world.suspending() == {"lab-0": Cause.TURN}
    world.answer(busy=True)
    assert world.resident() == {"lab-1", "lab-new"}


def test_a_busy_peer_that_was_suspended_for_a_new_pod_does_not_have_the_room_first():
    world = lab(2)
    world.submit("lab-1")
    world.report("lab-1")
    world.wait(400)
    world.submit("lab-new")
    world.answer(busy=True)
    assert world.resident() == {"lab-new"}


def test_a_busy_peer_does_not_give_way_to_a_lower_priority():
    world = lab(2)
    world.submit("lab-1", priority=5)
    world.report("lab-1")
    world.submit("lab-2")
    world.wait(600)
    assert not world.suspending()
    world.report("lab-1", idle=True)
    assert world.suspending() == {"lab-1": Cause.TURN}


def test_a_peer_that_its_node_will_not_suspend_is_not_evicted_and_the_next_gives_way():
    world = lab(2)
    world.fill("lab", 2, 0.5)
    world.report("lab-0", idle=True)
    world.report("lab-1", idle=True)
    world.submit("lab-new", 0.5)
    world.answer(refusal="NodeTrouble")
    assert world.suspending() == {"lab-1": Cause.TURN} and not world.evicted


@pytest.mark.parametrize("activity", [{"obstacle": "ManagedMemory"}, {"host_memory": 600 << 30}])
def test_no_peer_is_suspended_that_has_an_obstacle_or_whose_node_lacks_the_memory(activity):
    world = lab(2)
    world.submit("lab-1")
    world.report("lab-1", idle=True, **activity)
    world.submit("lab-2")
    assert world.running() == {"lab-1"} and not world.suspending()


def test_protected_work_neither_takes_turns_nor_gives_way():
    world = lab(4, guarantee=4, gpus=2)
    world.submit("lab-1", labels=PROTECTED)
    world.submit("lab-2")
    world.report("lab-1", idle=True)
    world.report("lab-2", idle=True)
    world.submit("lab-3", labels=PROTECTED)
    assert not world.suspending()
    world.submit("lab-4")
    assert world.suspending() == {"lab-2": Cause.TURN}


def test_new_peers_are_spread_over_the_gpus():
    world = lab(4, gpus=2)
    world.fill("lab", 4, 0.5)
    world.suspend(*world.running())
    for number in range(4, 10):
        world.submit(f"lab-{number}", 0.5)
        world.suspend(f"lab-{number}")
        counts = Counter(map(world.gpu_of, world.running())).values()
        assert max(counts) - min(counts) <= 1


def test_a_new_peer_finds_the_one_node_that_suits_it_among_many_with_idle_peers():
    machines = [machine(name, 8, cpu="1") for name in "abcde"] + [machine("z", 1)]
    world = SuspendingWorld(machines, queue("lab", idle=IDLE | {"oversubscription": 2}))
    world.fill("lab", 41, run=False)
    world.run()
    world.report(*world.running(), idle=True)
    world.submit("lab-new", cpu=8)
    assert [world.gpu_of(name)[1] for name in world.suspending()] == ["z"]


def test_beyond_the_ratio_a_pod_only_borrows_and_has_no_one_suspended():
    world = lab(2)
    for number in range(3):
        world.suspend(*world.resident())
        world.submit(f"lab-{number}")
    assert [world.role(f"lab-{n}") for n in range(3)] == [Role.OWNER, Role.PEER, Role.BORROWER]
    world.report("lab-2", idle=True)
    world.submit("lab-3")
    assert "idle.oversubscription 2" in world.why("lab-3").message and not world.suspending()


def test_a_wake_goes_before_a_new_pod_unless_that_has_waited_a_whole_turn_longer():
    for wait, expected in ((100, set()), (400, {"lab-new"})):
        world = lab(3)
        world.submit("lab-1")
        world.suspend("lab-1")
        world.submit("lab-2")
        world.submit("lab-new")
        world.wait(wait)
        world.call("lab-1")
        world.suspend("lab-2", cause=Cause.TURN)
        assert world.resident() == expected


def test_a_queue_reclaims_its_guarantee_before_it_takes_turns_but_no_more_than_that():
    world = lab(2, queue("batch"), gpus=3, guarantee=2)
    world.submit("lab-1")
    world.fill("batch", 2)
    world.suspend("lab-1")
    world.submit("lab-2")
    assert len(world.victims_go()) == 1 and world.role("lab-2") is Role.OWNER
    world.submit("lab-3")
    assert len(world.evicted) == 1 and world.role("lab-3") is Role.PEER
