"""Wakes under the limit of a parent queue, whose other children have used the quota meanwhile."""

import pytest

from tests.suspension.test_wakes import IDLE, TURNS


def family(rig, lab=None, batch=None, limit=1):
    rig.queue("team", limit=limit, guarantee=limit)
    rig.queue("lab", parent="team", idle=IDLE, **lab or {})
    rig.queue("batch", parent="team", **batch or {})


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("lab", [{}, {"guarantee": 1}])
def test_a_sibling_queue_gives_back_the_quota_that_it_borrowed(new_rig, gpus, lab):
    family(rig := new_rig(gpus), lab)
    rig.start("lab-1", quarters=4)
    rig.wait(610)
    rig.start("batch-1", quarters=4, busy=True)
    assert rig.running() == {"batch-1"}
    rig.call("lab-1")
    assert (rig.running(), rig.suspended()) == ({"lab-1"}, {"batch-1": "Displaced"})
    rig.end("lab-1")
    rig.wait(200)
    assert rig.running() == {"batch-1"} and rig.status("batch-1").grant.watch_idle is None


def test_a_sibling_queue_keeps_what_its_guarantee_covers(new_rig):
    family(rig := new_rig(2), batch={"guarantee": 0.5})
    rig.start("lab-1", quarters=3)
    rig.wait(610)
    rig.start("batch-1", "batch-2", "batch-3", "batch-4", busy=True)
    rig.call("lab-1")
    rig.wait(60)
    assert (rig.suspended(), rig.evicted) == ({"lab-1": "Idle"}, [])
    assert rig.said("lab-1").startswith("OverQuota")


def test_a_guarantee_has_its_quota_back_from_a_borrower_of_any_age(new_rig):
    family(rig := new_rig(2), {"guarantee": 0.5})
    rig.queue("web", parent="team", guarantee=0.5)
    rig.start("batch-1", quarters=2, busy=True)
    rig.start("lab-1", quarters=2)
    rig.wait(610)
    rig.start("web-1", quarters=2, busy=True)
    rig.call("lab-1")
    assert (rig.running(), rig.suspended()) == ({"lab-1", "web-1"}, {"batch-1": "Displaced"})


def test_a_node_leaves_a_wake_in_free_room_to_a_controller_that_is_still_deciding_it(rig):
    rig.queue("lab", idle=TURNS, limit=0.25)
    rig.start("lab-1")
    rig.wait(610)
    rig.start("lab-2", busy=True)
    rig.node.resumes_by_itself = True
    rig.call("lab-1")
    rig.wait(310)
    assert (rig.programs["lab-1"].waits, rig.node.self_resumes) == ([pytest.approx(300, abs=2)], 0)
    assert len(rig.told("lab-1", "ResumeWaiting")) == 1
