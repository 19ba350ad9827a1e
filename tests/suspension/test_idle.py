"""What a queue's `idle` policy does to the slices that make no CUDA call."""

import pytest

from gpuslice.api.times import format_instant
from gpuslice.kube import kinds

SUSPEND = {"after": "40m", "action": "suspend"}
EVICT = {"after": "40m", "action": "evict"}


def test_with_no_policy_nothing_is_written_or_remembered(rig):
    rig.queue("lab")
    rig.start("lab-1")
    rig.wait(7200)
    assert not rig.claim("lab-1").status.devices
    assert not (rig.events or rig.leader.suspender.claims.notes)


def test_a_slice_is_watched_for_as_long_as_its_queue_has_a_policy(rig):
    rig.queue("lab")
    rig.start("lab-1", busy=True)
    rig.queue("lab", idle=SUSPEND)
    assert rig.status("lab-1").grant.activity
    writes = rig.api.writes
    rig.wait(7200)
    assert (rig.api.writes, rig.events) == (writes, []), "a slice that never sleeps costs nothing"
    rig.queue("lab")
    assert (rig.status("lab-1").grant.watch_idle, rig.status("lab-1").grant.activity) == (None, None)
    assert not rig.leader.suspender.claims.notes


def test_warn_tells_the_pod_once_for_each_idle_period_and_does_no_more(rig):
    rig.queue("lab", idle={"after": "40m"})
    rig.start("lab-1")
    rig.wait(2390)
    assert not rig.events
    rig.wait(20)
    rig.fail_over()
    rig.wait(7200)
    assert rig.reasons("lab-1") == ["GpuIdle"]
    rig.call("lab-1")
    rig.wait(2410)
    assert (rig.reasons("lab-1"), rig.running()) == (["GpuIdle"] * 2, {"lab-1"})


def test_an_idle_slice_is_warned_then_suspended_at_the_time_given_and_its_next_call_resumes_it(rig):
    rig.queue("lab", idle=SUSPEND)
    began = rig.now
    rig.start("lab-1")
    rig.wait(3000)
    warning, done = rig.told("lab-1")
    assert (warning.at - began, done.at - began, done.reason) == (1800, 2400, "SliceSuspended")
    assert warning.is_warning and f"will be suspended at {format_instant(done.at)}" in warning.message
    assert rig.suspended() == {"lab-1": "Idle"}
    writes = rig.api.writes
    rig.call("lab-1")
    assert (rig.running(), rig.reasons("lab-1")[-1]) == ({"lab-1"}, "SliceResumed")
    assert rig.programs["lab-1"].waits[0] < 0.01 and rig.api.writes == writes + 1, "no timer, and one write"


@pytest.mark.parametrize("policy", [SUSPEND, EVICT], ids=["suspend", "evict"])
def test_a_call_after_the_warning_voids_it(rig, policy):
    rig.queue("lab", idle=policy)
    rig.start("lab-1")
    rig.wait(2390)
    rig.call("lab-1")
    rig.wait(1700)
    assert (rig.reasons("lab-1"), rig.status("lab-1").grant.warning) == (["GpuIdle"], None)


@pytest.mark.parametrize("before", [None, {"after": "1m"}, SUSPEND | {"after": "10h"}])
def test_a_policy_that_is_newly_set_gives_its_whole_notice(rig, before):
    rig.queue("lab", idle=before)
    rig.start("lab-1")
    rig.wait(8 * 3600)
    rig.queue("lab", idle=EVICT)
    rig.wait(590)
    assert not rig.evicted and "will be evicted" in rig.told("lab-1")[-1].message
    rig.wait(20)
    assert (rig.evicted, rig.reasons("lab-1")[-1]) == (["lab-1"], "EvictedIdle")


def test_a_longer_after_puts_off_what_was_announced(rig):
    rig.queue("lab", idle=EVICT)
    rig.start("lab-1")
    rig.wait(2300)
    rig.queue("lab", idle=EVICT | {"after": "50m"})
    rig.wait(690)
    assert not rig.evicted
    rig.wait(400)
    assert rig.reasons("lab-1") == ["GpuIdle", "GpuIdle", "EvictedIdle"]


def test_a_new_leader_repeats_a_warning_before_it_acts_and_does_not_begin_again(rig):
    rig.queue("lab", idle=EVICT)
    rig.start("lab-1")
    rig.wait(1900)
    rig.now += 3600
    rig.fail_over()
    rig.wait(59)
    assert rig.reasons("lab-1") == ["GpuIdle"] * 2
    rig.wait(2)
    assert rig.evicted == ["lab-1"]


def test_a_gang_is_evicted_only_when_all_its_members_are_idle_and_then_whole(new_rig):
    rig = new_rig(2)
    rig.queue("lab", idle=EVICT)
    rig.start("lab-1", gang="g", gang_size=2)
    rig.start("lab-2", gang="g", gang_size=2, busy=True)
    rig.wait(7200)
    assert not rig.told("lab-1", "GpuIdle") and not rig.evicted
    rig.rest("lab-2")
    rig.wait(2410)
    assert sorted(rig.evicted) == ["lab-1", "lab-2"]
    assert rig.told("lab-1", "GpuIdle") and rig.told("lab-2", "GpuIdle")


def test_a_label_does_not_spare_an_idle_pod_but_a_disruption_budget_does(rig):
    rig.queue("lab", idle=EVICT, guarantee=1)
    rig.start("lab-1", preemptible="false")
    rig.start("lab-2")
    rig.api.guarded.add("lab-2")
    rig.wait(7200)
    assert rig.evicted == ["lab-1"]
    rig.api.guarded.clear()
    rig.wait(60)
    assert rig.evicted == ["lab-1", "lab-2"]


def test_a_slice_that_is_suspended_by_hand_is_not_evicted_for_being_idle(rig):
    rig.queue("lab", idle=EVICT)
    rig.start("lab-1")
    rig.wait(2000)
    rig.ask("lab-1", "true")
    rig.wait(7200)
    assert (rig.evicted, rig.suspended()) == ([], {"lab-1": "Requested"})


def test_nothing_is_done_on_the_last_report_of_a_plugin_that_is_down(rig):
    rig.queue("lab", idle=EVICT)
    rig.start("lab-1")
    rig.wait(2000)
    rig.node.is_down, rig.leader.health.lacks_plugin = True, lambda node: rig.node.is_down
    rig.call("lab-1", busy=True)
    rig.wait(7200)
    rig.node.is_down = False
    rig.wait(7200)
    assert not rig.evicted


def test_a_slice_that_cannot_be_suspended_is_told_why_once_and_its_node_is_not_asked(rig):
    rig.queue("lab", idle=SUSPEND)
    rig.start("lab-1", obstacle="ManagedMemory")
    for _ in range(2):
        rig.wait(7200)
        rig.call("lab-1")
    (event,) = rig.told("lab-1")
    assert (event.reason, rig.status("lab-1").grant.generation) == ("SuspendRefused", 0)
    assert "(ManagedMemory): avoid that" in event.message


def test_only_as_many_slices_are_suspended_as_their_node_has_memory_for(new_rig):
    rig = new_rig(memory="40Gi")
    rig.queue("lab", idle=SUSPEND)
    rig.start("lab-1", "lab-2", "lab-3")
    rig.wait(3000)
    assert rig.running() == {"lab-3"} and "(NodeMemory)" in rig.told("lab-3")[-1].message
    rig.call("lab-1", busy=True)
    rig.wait(700)
    assert rig.running() == {"lab-1"}


def test_a_gangs_members_that_fall_idle_together_do_not_overfill_their_nodes_memory(new_rig):
    rig = new_rig(2, memory="20Gi")
    rig.queue("lab", idle=SUSPEND)
    rig.start("lab-1", "lab-2", gang="g", gang_size=2)
    rig.wait(3000)
    assert len(rig.running()) == len(rig.suspended()) == 1


def test_a_suspension_that_fails_is_tried_ever_more_seldom(rig):
    rig.queue("lab", idle={"after": "4s", "action": "suspend"})
    rig.start("lab-1")
    rig.programs["lab-1"].refuses = "CheckpointFailed"
    rig.wait(3600)
    assert rig.status("lab-1").grant.generation == 6
    assert len(rig.told("lab-1", "SuspendRefused")) == 1
    rig.programs["lab-1"].refuses = ""
    rig.wait(3600)
    assert rig.suspended() == {"lab-1": "Idle"}


def test_a_slice_stays_watched_until_it_has_resumed_when_its_policy_is_removed(rig):
    rig.queue("lab", idle=SUSPEND)
    rig.start("lab-1")
    rig.wait(3000)
    rig.api.remove(kinds.QUEUES, "lab")
    rig.wait(60)
    rig.call("lab-1")
    assert (rig.running(), rig.status("lab-1").grant.watch_idle) == ({"lab-1"}, None)


def test_a_pod_is_not_evicted_for_the_time_that_its_containers_took_to_start(rig):
    rig.queue("lab", idle={"after": "10m", "action": "evict"})
    rig.start("lab-1")
    rig.api.change(kinds.PODS, "lab/lab-1", {"status": {"phase": "Pending"}})
    rig.wait(3600)
    ready = {"type": "ContainersReady", "status": "True", "lastTransitionTime": format_instant(rig.now)}
    rig.api.change(kinds.PODS, "lab/lab-1", {"status": {"phase": "Running", "conditions": [ready]}})
    rig.wait(590)
    assert not rig.evicted
    rig.wait(20)
    assert rig.evicted == ["lab-1"]
