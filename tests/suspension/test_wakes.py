"""How a suspended slice gets its room and its quota back."""

import pytest

from gpuslice.kube import kinds

IDLE = {"after": "10m", "action": "suspend"}
TURNS = IDLE | {"oversubscription": 3, "turn": "5m"}


def lend(rig, quarters=4, **spec):
    """Leaves `lab-1` suspended, and the rest of its GPU with `lab-0`."""
    rig.queue("lab", idle=IDLE, guarantee=1)
    rig.queue("batch", **spec)
    rig.start("lab-1", quarters=quarters)
    if quarters < 4:
        rig.start("lab-0", quarters=4 - quarters, busy=True)
    rig.wait(610)
    assert rig.suspended() == {"lab-1": "Idle"}


def test_a_borrower_is_suspended_for_the_owner_and_goes_on_when_the_room_returns(rig):
    lend(rig)
    rig.start("batch-1", quarters=4, busy=True)
    rig.call("lab-1")
    assert (rig.running(), rig.suspended()) == ({"lab-1"}, {"batch-1": "Displaced"})
    rig.start("batch-2", quarters=4, busy=True)
    rig.wait(610)
    assert (rig.running(), rig.evicted) == ({"batch-1"}, []), "ahead of new work"
    assert rig.reasons("batch-1") == ["SliceSuspended", "ResumeWaiting", "SliceResumed"]


def test_a_borrower_is_watched_only_while_it_borrows(rig):
    lend(rig)
    rig.start("batch-1", busy=True)
    assert rig.status("batch-1").grant.activity and rig.status("batch-1").grant.borrows
    rig.end("lab-1")
    rig.settle()
    assert rig.status("batch-1").grant.watch_idle is None and not rig.status("batch-1").grant.borrows


def test_a_borrower_that_cannot_be_suspended_is_evicted_and_no_one_else_gets_the_room(rig):
    lend(rig)
    rig.start("batch-1", quarters=2, obstacle="ManagedMemory", grace=3600)
    rig.call("lab-1")
    rig.start("batch-2")
    assert (rig.evicted, rig.reasons("batch-1")) == (["batch-1"], ["Displaced"])
    rig.wait(290)
    assert rig.said("lab-1").startswith("WaitingForRoom") and rig.running() == {"batch-1"}
    rig.wait(10)
    assert rig.running() == {"lab-1"}, "its grace period is cut"


def test_a_borrower_whose_node_refuses_to_suspend_it_is_evicted(rig):
    lend(rig)
    rig.start("batch-1")
    rig.programs["batch-1"].refuses = "PodMemoryLimit"
    rig.call("lab-1")
    assert rig.evicted == ["batch-1"]


def test_a_borrower_whose_node_is_too_slow_to_suspend_it_is_evicted(rig):
    lend(rig)
    rig.start("batch-1")
    rig.node.delay = iter([9999, 0]).__next__
    rig.call("lab-1")
    rig.wait(290)
    assert not rig.evicted
    rig.wait(60)
    assert (rig.evicted, rig.running()) == (["batch-1"], {"lab-1"})


def test_the_fewest_borrowers_go_and_none_is_evicted_where_suspending_will_do(rig):
    rig.queue("lab", idle=IDLE)
    rig.queue("batch")
    rig.start("lab-1", "lab-2", quarters=2)
    rig.wait(610)
    rig.start("batch-large", quarters=2)
    rig.start("batch-small")
    rig.start("batch-stuck", obstacle="MIG")
    rig.call("lab-1")
    assert (rig.running(), rig.evicted) == ({"lab-1", "batch-small", "batch-stuck"}, [])


def test_borrowers_are_evicted_as_far_as_their_node_lacks_the_memory_to_suspend_them(new_rig):
    rig = new_rig(memory="120Gi")
    lend(rig)
    rig.start("batch-1", "batch-2", "batch-3")
    rig.call("lab-1")
    rig.wait(40)
    assert (rig.running(), len(rig.evicted), len(rig.suspended())) == ({"lab-1"}, 1, 2)


def test_a_disruption_budget_delays_a_wake_only_until_the_deadline(rig):
    lend(rig)
    rig.start("batch-1", obstacle="MIG")
    rig.api.guarded.add("batch-1")
    rig.call("lab-1")
    rig.wait(150)
    rig.fail_over()
    rig.wait(140)
    assert not rig.evicted and "PodDisruptionBudget" in rig.said("lab-1")
    rig.wait(55)
    assert rig.running() == {"lab-1"}


def test_a_gang_that_is_in_the_way_is_evicted_whole(new_rig):
    rig = new_rig(2)
    lend(rig)
    rig.start("batch-1", "batch-2", quarters=4, obstacle="MultiProcessNCCL", gang="g", gang_size=2)
    rig.wait(2)
    rig.call("lab-1")
    assert sorted(rig.evicted) == ["batch-1", "batch-2"]


def test_a_displaced_slice_is_evicted_only_if_a_call_has_waited_for_evict_after(rig):
    lend(rig, reclaim={"evictAfter": "20m"})
    rig.start("batch-1", busy=True)
    rig.start("batch-2")
    rig.call("lab-1", busy=True)
    rig.wait(600)
    rig.fail_over()
    rig.wait(590)
    assert not rig.evicted and "its pod is evicted" in rig.said("batch-1")
    rig.wait(7200)
    assert (rig.evicted, rig.reasons("batch-1")[-1]) == (["batch-1"], "SuspendedTooLong")
    assert rig.suspended() == {"batch-2": "Displaced"}


def test_a_hold_gives_a_displaced_slice_no_right_to_the_room(rig):
    rig.queue("batch", reclaim={"action": "suspend"})
    rig.queue("lab", guarantee=1)
    rig.start("batch-1", quarters=4, busy=True)
    rig.start("lab-1", quarters=4, busy=True)
    rig.wait(5)
    assert (rig.suspended(), rig.evicted) == ({"batch-1": "Reclaimed"}, [])
    rig.ask("batch-1", "hold")
    rig.ask("batch-1", "false")
    rig.wait(60)
    assert rig.running() == {"lab-1"}
    rig.end("lab-1")
    rig.wait(1)
    assert rig.running() == {"batch-1"}


def test_a_right_that_a_guarantee_has_taken_stays_lost_even_if_the_node_refuses_the_new_cause(rig):
    rig.queue("batch", idle=IDLE)
    rig.queue("lab", guarantee=1)
    rig.start("batch-1", quarters=4)
    rig.wait(610)
    rig.programs["batch-1"].refuses = "NodeTrouble"
    rig.start("lab-1", quarters=4, busy=True)
    rig.call("batch-1")
    rig.wait(60)
    assert (rig.running(), rig.status("batch-1").suspended.cause) == ({"lab-1"}, "Reclaimed")
    assert not rig.told("batch-1", "SuspendRefused")


def test_a_reclaimed_slice_that_resumes_in_lent_room_only_borrows_it(rig):
    rig.queue("batch", reclaim={"action": "suspend"})
    rig.queue("lab", guarantee=1, idle=IDLE)
    rig.start("batch-1", quarters=4, busy=True)
    rig.start("lab-1", quarters=4)
    rig.wait(620)
    assert rig.running() == {"batch-1"}
    rig.call("lab-1")
    assert (rig.running(), rig.evicted) == ({"lab-1"}, [])


def test_a_node_that_resumes_a_slice_by_itself_gets_a_grant_to_match(rig):
    lend(rig)
    rig.node.resumes_by_itself = True
    rig.programs["lab-1"].call(rig.now, busy=True)
    rig.now += 10
    rig.node.step()
    rig.fail_over()
    rig.start("batch-1")
    status = rig.status("lab-1")
    assert (status.grant.suspension, status.grant.suspension_before, status.pending) == (None, None, False)
    assert rig.running() == {"lab-1"} and "by its node" in rig.told("lab-1")[-1].message


def test_a_resume_that_the_node_refuses_is_tried_again_after_a_pause(rig):
    lend(rig)
    rig.node.refuses_resume = iter([True] * 3 + [False]).__next__
    rig.call("lab-1")
    rig.wait(10)
    assert rig.programs["lab-1"].waits == [pytest.approx(1 + 2 + 4, abs=0.1)]


def test_a_slice_resumes_on_a_gpu_that_is_no_longer_offered(rig):
    lend(rig)
    rig.api.remove(kinds.SLICES, next(key for kind, key in rig.api.objects if kind is kinds.SLICES))
    rig.call("lab-1")
    assert rig.running() == {"lab-1"}


def oversubscribe(rig, count, quarters=2, **options):
    """Leaves the last that fit the GPU running and idle, and the others suspended."""
    rig.queue("lab", idle=TURNS, **options)
    for number in range(1, count + 1):
        rig.start(f"lab-{number}", quarters=quarters)
        rig.wait(10)
    assert all(each.started for each in rig.programs.values())


def test_the_longest_idle_peer_gives_way_at_once(rig):
    oversubscribe(rig, 3)
    rig.call("lab-2")
    rig.wait(10)
    rig.call("lab-1")
    assert (rig.running(), rig.suspended()) == ({"lab-1", "lab-2"}, {"lab-3": "TakingTurns"})


def test_busy_peers_take_whole_turns_in_order_and_are_told_only_of_the_first(rig):
    oversubscribe(rig, 3, quarters=4)
    rig.call("lab-3", "lab-2", "lab-1", busy=True)
    order = []
    for _ in range(7):
        order += rig.running()
        rig.wait(300)
    assert order == ["lab-3", "lab-2", "lab-1"] * 2 + ["lab-3"]
    assert min(rig.programs["lab-2"].runs[1:]) > 299 and not rig.evicted
    assert sorted(rig.reasons("lab-2")) == ["ResumeWaiting", "SliceResumed", "SliceSuspended"]


def test_peers_that_wait_while_others_are_copied_are_told_only_of_turns_and_get_no_warning(rig):
    oversubscribe(rig, 6)
    rig.node.delay = lambda: 8
    rig.call(*rig.programs, busy=True)
    rig.wait(1000)
    waits = [each for each in rig.events if each.reason == "ResumeWaiting"]
    assert len(waits) == 6 and all("in its turn" in each.message for each in waits)
    assert not any(each.is_warning for each in rig.events)


def test_a_peer_is_not_evicted_for_waiting_its_turn_however_long_that_takes(rig):
    oversubscribe(rig, 3, quarters=4, reclaim={"evictAfter": "1m"})
    rig.call(*rig.programs, busy=True)
    rig.wait(1000)
    assert not rig.evicted and all(each.waits for each in rig.programs.values())


@pytest.mark.parametrize("quarters", [2, 4])
def test_busy_peers_do_not_keep_a_new_pod_of_their_queue_out(rig, quarters):
    oversubscribe(rig, count := 8 // quarters, quarters)
    rig.call(*rig.programs, busy=True)
    rig.wait(100)
    rig.start("lab-new", quarters=quarters, busy=True)
    rig.wait(300 * (count + 2))
    assert rig.programs["lab-new"].started and not rig.evicted
    assert min(run for each in rig.programs.values() for run in each.runs[1:]) > 298


def test_small_peers_do_not_starve_a_large_one(rig):
    rig.queue("lab", idle=TURNS)
    rig.start("lab-large", quarters=4)
    for number in range(6):
        rig.wait(10)
        rig.start(f"lab-{number}")
    rig.call(*(f"lab-{number}" for number in range(6)), busy=True)
    rig.wait(100)
    rig.call("lab-large")
    rig.wait(900)
    assert rig.programs["lab-large"].waits[0] <= 600


def test_a_borrower_goes_before_a_busy_peer_does(rig):
    rig.queue("lab", idle=TURNS)
    rig.queue("batch")
    rig.start("lab-1", "lab-2", quarters=2)
    rig.call("lab-2", busy=True)
    rig.wait(610)
    rig.start("batch-1", quarters=2, obstacle="MIG")
    rig.call("lab-1")
    rig.wait(31)
    assert rig.running() == {"lab-1", "lab-2"}


def test_a_peer_that_waits_for_its_turn_does_not_hold_up_the_owner_of_other_room(rig):
    rig.queue("web", idle=IDLE)
    rig.start("web-1")
    oversubscribe(rig, 2, quarters=3)
    rig.wait(610)
    rig.call("lab-2", "lab-1", busy=True)
    rig.call("web-1")
    assert rig.running() == {"lab-2", "web-1"}


def test_when_oversubscription_ends_the_owners_run_and_no_call_waits_for_ever(rig):
    oversubscribe(rig, 3)
    rig.queue("lab")
    rig.call("lab-1", "lab-2", "lab-3", busy=True)
    assert rig.running() == {"lab-1", "lab-2"}
    rig.wait(3700)
    assert rig.evicted == ["lab-3"]


@pytest.fixture
def full(new_rig):
    """Has `lab-1` suspended, and quota for two slices on eight's room."""
    rig = new_rig(2)
    rig.queue("lab", idle=IDLE, limit=0.5, guarantee=0.5)
    rig.start("lab-0", busy=True)
    rig.start("lab-1")
    rig.wait(610)
    return rig


def test_at_its_limit_a_queues_idle_slice_gives_way_before_its_younger_work(full):
    full.start("lab-2", busy=True)
    full.rest("lab-0")
    full.wait(500)
    full.call("lab-1")
    assert (full.running(), full.suspended()) == ({"lab-1", "lab-2"}, {"lab-0": "TakingTurns"})


def test_at_its_limit_the_work_that_a_queue_admitted_meanwhile_gives_way(full):
    full.start("lab-2", busy=True)
    full.call("lab-1")
    assert (full.running(), full.suspended()) == ({"lab-0", "lab-1"}, {"lab-2": "Displaced"})
    full.wait(5)
    assert full.said("lab-2").startswith("OverQuota")
    full.end("lab-0")
    full.wait(1)
    assert full.running() == {"lab-1", "lab-2"}


def test_a_wake_beyond_a_lowered_limit_waits_and_says_why(full):
    full.queue("lab", idle=IDLE, limit=0.25)
    full.node.resumes_by_itself = True
    full.call("lab-1")
    full.wait(7200)
    assert full.said("lab-1").startswith("OverQuota: GPUQueue lab uses 0.25 of its limit of 0.25")
    assert (full.running(), full.evicted) == ({"lab-0"}, [])
    full.queue("lab", idle=IDLE, limit=1)
    assert full.running() == {"lab-0", "lab-1"}


def test_a_suspended_borrower_does_not_displace_a_younger_peer_that_would_take_the_room_back(rig):
    rig.queue("lab", idle=TURNS)
    rig.queue("web", idle=IDLE)
    for name in ("lab-1", "web-1"):
        rig.start(name, quarters=4)
        rig.wait(610)
    rig.start("lab-2", quarters=4, busy=True)
    rig.call("web-1")
    assert rig.running() == {"lab-2"} and not rig.programs["lab-2"].runs
