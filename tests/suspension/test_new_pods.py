"""Pending pods and wakes together, on a whole leader."""

import random

from gpuslice.api.suspension import Cause
from gpuslice.scheduling.reasons import Reason

IDLE = {"after": "30m", "action": "suspend"}


def test_notebooks_that_are_active_a_tenth_of_the_time_are_all_served_and_seldom_wait(new_rig):
    rng, rig, names = random.Random(1), new_rig(2), [f"lab-{number}" for number in range(20)]
    rig.queue("lab", idle=IDLE | {"oversubscription": 2.5})
    rig.start(*names)
    rig.wait(30)
    assert all(each.started for each in rig.programs.values())
    for _ in range(15):
        rig.call(*(active := rng.sample(names, 2)), busy=True)
        assert set(active) <= rig.running()
        rig.wait(20)
        rig.rest(*active)
    assert not rig.evicted


def test_a_reclaimed_borrower_goes_on_once_when_the_owners_queue_has_no_more_work(new_rig):
    rig = new_rig()
    rig.queue("web", guarantee=1)
    rig.queue("batch", reclaim={"action": "suspend"})
    rig.start("batch-1", "batch-2", quarters=4, busy=True)
    rig.start("web-1", "web-2", quarters=4, busy=True)
    assert rig.suspended() == {"batch-1": Cause.RECLAIMED} and rig.running() == {"web-1"}
    for ending, following in (("web-1", "web-2"), ("web-2", "batch-1")):
        rig.fail_over()
        rig.wait(10)
        rig.end(ending)
        rig.wait(10)
        assert rig.running() == {following}
    assert len(rig.programs["batch-1"].runs) == 1 and not rig.evicted


def test_a_borrower_whose_node_refuses_is_evicted_for_the_owner(new_rig):
    rig = new_rig()
    rig.queue("web", guarantee=1)
    rig.queue("batch", reclaim={"action": "suspend"})
    rig.start("batch-1", quarters=4, busy=True)
    rig.programs["batch-1"].refuses = "NodeTrouble"
    rig.start("web-1", quarters=4)
    rig.wait(40)
    assert rig.evicted == ["batch-1"] and rig.running() == {"web-1"}


def test_a_suspended_slice_that_has_lost_its_right_does_not_displace_the_guarantee(new_rig):
    rig = new_rig()
    rig.queue("web", guarantee=1)
    rig.queue("lab", idle=IDLE)
    rig.start("lab-1", quarters=4)
    rig.wait(1900)
    rig.start("web-1", quarters=4, busy=True)
    rig.fail_over()
    rig.call("lab-1")
    rig.wait(600)
    assert rig.suspended() == {"lab-1": Cause.RECLAIMED} and rig.running() == {"web-1"}
    assert any("is guaranteed it" in each.message for each in rig.told("lab-1", Reason.SUSPENDED))


def test_busy_peers_do_not_keep_a_new_pod_out(new_rig):
    rig = new_rig()
    rig.queue("lab", idle=IDLE | {"oversubscription": 4, "turn": "1m"})
    for name in ("lab-1", "lab-2", "lab-3", "lab-4"):
        rig.start(name, quarters=4, busy=True)
        rig.wait(5 * 60)
        assert rig.programs[name].started
    assert not rig.evicted


def test_a_suspended_pod_is_still_near_the_end_of_its_max_run_time(new_rig):
    rig = new_rig()
    rig.queue("lab", idle=IDLE, maxRunTime="1h")
    rig.start("lab-1")
    rig.wait(3590)
    assert rig.suspended() == {"lab-1": Cause.IDLE}
    (groups,) = rig.leader.run_limits._by_workload()
    assert [pod.metadata.name for group in groups for pod in group.pods] == ["lab-1"]


def test_the_repair_of_overbooked_gpus_leaves_alone_a_borrower_that_has_yet_to_start(new_rig):
    rig = new_rig()
    rig.queue("lab", idle=IDLE)
    rig.start("lab-1", quarters=4)
    rig.wait(1900)
    rig.node._start = lambda program, slices: False
    rig.start("lab-2", quarters=4)
    allocated = rig.claim("lab-2")
    for _ in range(3):
        rig.leader.scheduler.handlers.garbage.collect()
        rig.settle()
    assert allocated.status.allocation and rig.claim("lab-2").status.allocation
    assert not rig.told("lab-2", Reason.DEALLOCATED) and not rig.cache.cluster.overcommitted()
