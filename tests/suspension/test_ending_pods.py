"""Pods that are deleted while they are suspended, or while they run in another's room."""

import pytest

from gpuslice.kube import kinds
from tests.suspension.test_wakes import lend, oversubscribe


def test_a_deleted_pod_gets_its_gpu_to_save_its_work_if_the_borrower_can_be_suspended(rig):
    lend(rig)
    rig.start("batch-1", busy=True)
    rig.delete("lab-1")
    assert rig.running() == {"batch-1"}, "not unless it makes a call"
    rig.call("lab-1")
    assert rig.running() == {"lab-1"}
    rig.wait(31)
    assert (rig.running(), rig.evicted) == ({"batch-1"}, [])


def test_no_one_is_evicted_for_a_deleted_pod(rig):
    lend(rig)
    rig.start("batch-1", obstacle="MIG")
    rig.delete("lab-1")
    rig.call("lab-1")
    rig.wait(31)
    assert (rig.running(), rig.evicted) == ({"batch-1"}, [])


def test_a_deleted_peer_does_not_wait_for_a_turn_that_it_would_not_live_to_have(rig):
    oversubscribe(rig, 3, quarters=4)
    rig.call("lab-3", "lab-2", busy=True)
    rig.delete("lab-1")
    rig.call("lab-1")
    assert rig.running() == {"lab-1"}
    rig.wait(31)
    assert (rig.running(), rig.evicted) == ({"lab-2"}, [])


def test_a_long_grace_period_neither_jumps_nor_stops_the_turns(rig):
    oversubscribe(rig, 2, quarters=4)
    rig.call("lab-2", busy=True)
    rig.delete("lab-1", grace=86_400)
    rig.call("lab-1", busy=True)
    order = []
    for _ in range(3):
        order += rig.running()
        rig.wait(300)
    assert order == ["lab-2", "lab-1", "lab-2"]


@pytest.mark.parametrize("on", [kinds.CLAIMS, kinds.PODS])
def test_deleting_a_pod_ends_its_hold(rig, on):
    rig.queue("lab")
    rig.start("lab-1", busy=True)
    rig.ask("lab-1", "hold", on)
    assert rig.suspended() == {"lab-1": "Held"}
    rig.delete("lab-1")
    assert rig.running() == {"lab-1"}


def test_the_grace_period_of_a_borrower_that_is_terminating_already_is_cut(rig):
    lend(rig)
    rig.start("batch-1", busy=True)
    rig.delete("batch-1", grace=86_400)
    rig.call("lab-1")
    rig.wait(290)
    assert rig.running() == {"batch-1"}, "it may be saving its work"
    rig.wait(11)
    assert rig.running() == {"lab-1"}


def test_a_gangs_last_member_does_not_come_to_own_lent_room_by_the_gangs_age(new_rig):
    rig = new_rig(2)
    rig.queue("batch")
    rig.start("batch-1", quarters=4, busy=True, gang="g", gang_size=1)
    lend(rig)
    rig.start("batch-2", quarters=4, busy=True, gang="g", gang_size=1)
    assert rig.running() == {"batch-1", "batch-2"}
    rig.end("batch-1")
    rig.wait(1)
    rig.call("lab-1")
    assert "lab-1" in rig.running()
