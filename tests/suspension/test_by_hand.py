"""The annotation that suspends and resumes, and how suspension shares a grant with resizing."""

import pytest

from gpuslice.api.grant import GRANTED
from gpuslice.kube import kinds


@pytest.fixture
def rig(new_rig):
    rig = new_rig(2)
    rig.queue("lab")
    rig.start("lab-1")
    return rig


@pytest.mark.parametrize("on", [kinds.CLAIMS, kinds.PODS], ids=["claim", "pod"])
def test_a_request_is_acted_on_once_and_a_new_number_asks_again(rig, on):
    rig.ask("lab-1", "true", on)
    assert rig.suspended() == {"lab-1": "Requested"}
    rig.call("lab-1")
    rig.fail_over()
    rig.wait(60)
    assert rig.running() == {"lab-1"}
    rig.ask("lab-1", "true #2", on)
    assert (rig.running(), rig.status("lab-1").grant.suspend_asked) == (set(), "true #2")


@pytest.mark.parametrize("release", ["false", "true", None])
def test_a_held_slice_keeps_its_calls_waiting_until_the_hold_ends(rig, release):
    rig.node.resumes_by_itself = True
    rig.ask("lab-1", "hold")
    rig.call("lab-1")
    rig.wait(7200)
    assert rig.suspended() == {"lab-1": "Held"} and rig.said("lab-1").startswith("Held")
    assert rig.reasons("lab-1") == ["SliceSuspended", "ResumeWaiting"]
    rig.ask("lab-1", release)
    assert rig.running() == {"lab-1"} and rig.status("lab-1").wake_delay is None


def test_a_slice_that_is_resumed_by_hand_has_the_whole_of_after_again(rig):
    rig.queue("lab", idle={"after": "40m", "action": "suspend"})
    rig.wait(3000)
    rig.ask("lab-1", "false")
    rig.wait(2390)
    assert rig.running() == {"lab-1"}
    rig.wait(20)
    assert rig.suspended() == {"lab-1": "Idle"}


def test_a_malformed_request_is_refused_with_the_fix(rig):
    rig.ask("lab-1", "yes please")
    assert rig.said("lab-1").startswith("Refused: ResourceClaim lab/lab-1")
    assert "write true, hold or false" in rig.said("lab-1") and rig.running() == {"lab-1"}


def test_a_request_for_a_slice_that_cannot_be_suspended_is_refused_for_good(rig):
    rig.programs["lab-1"].obstacle = "SharedHandles"
    rig.ask("lab-1", "true")
    assert rig.said("lab-1") == "Refused: it cannot be suspended (SharedHandles): avoid that"
    rig.programs["lab-1"].obstacle = ""
    rig.wait(60)
    assert rig.running() == {"lab-1"}


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_a_request_waits_for_the_first_report_of_the_node(rig, is_withdrawn):
    rig.node.is_down = True
    rig.ask("lab-1", "true")
    assert rig.said("lab-1").startswith("WaitingForNode") and rig.status("lab-1").grant.generation == 0
    if is_withdrawn:
        rig.ask("lab-1", None)
    rig.fail_over()
    rig.node.is_down = False
    rig.wait(1)
    assert bool(rig.running()) == is_withdrawn


def test_all_the_slices_of_a_claim_go_and_return_together(rig):
    rig.start("lab-2", count=2, quarters=3)
    rig.ask("lab-2", "true")
    assert len(rig.claim("lab-2").status.devices) == 2 and rig.running() == {"lab-1"}
    rig.call("lab-2")
    assert rig.running() == {"lab-1", "lab-2"}


def test_a_resize_and_a_suspension_that_are_asked_together_both_take_effect(rig):
    rig.node.delay = lambda: 5
    rig.ask("lab-1", "true")
    rig.resize("lab-1", "compute=40")
    rig.wait(20)
    assert (rig.suspended(), rig.status("lab-1").in_force.compute) == ({"lab-1": "Requested"}, 40)
    rig.resize("lab-1", "compute=50")
    rig.call("lab-1")
    rig.wait(20)
    status = rig.status("lab-1")
    assert (rig.running(), status.in_force.compute, status.grant.before.compute) == ({"lab-1"}, 50, 50)


def test_a_resize_does_not_repeat_a_suspension_that_the_node_refused(rig):
    rig.programs["lab-1"].refuses = "PodMemoryLimit"
    rig.ask("lab-1", "true")
    assert rig.reasons("lab-1") == ["SuspendRefused"]
    rig.resize("lab-1", "compute=40")
    assert (rig.status("lab-1").grant.suspension, rig.running()) == (None, {"lab-1"})


def test_a_resize_that_waits_goes_on_waiting_through_a_suspension(rig):
    rig.queue("lab", limit=0.5)
    rig.resize("lab-1", "compute=80")
    rig.ask("lab-1", "true")
    rig.call("lab-1")
    assert rig.status("lab-1").condition(GRANTED).reason == "OverQuota"
    rig.queue("lab")
    rig.wait(1)
    assert rig.status("lab-1").in_force.compute == 80
