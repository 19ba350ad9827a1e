"""The node's part in suspension, with the real agent and shim, and the test in the controller's place."""

import shutil
import time
from contextlib import ExitStack

import pytest

from gpuslice.api.errors import GpusliceError
from gpuslice.api.health import DRAIN
from gpuslice.api.names import ENABLED
from gpuslice.api.quantity import GIB
from gpuslice.api.receipt import VERSION, Receipt, with_receipt
from gpuslice.api.resource import Allocation
from gpuslice.api.suspension import Cause
from gpuslice.kube import kinds
from tests.plugin.grants.steps import (
    READ,
    activity,
    ask,
    at_agent,
    delay_wake,
    holding_data,
    recorded,
    resume,
    suspend,
    watched,
)
from tests.plugin.machine import share
from tests.plugin.outages import QUICK, ail, change_node, event, out_of_service

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def borrower(machine, memory="60Gi", device="gpu-0"):
    machine.prepare(claim := machine.claim(share(device, memory)))
    return claim


def waits_for_room(machine, claim):
    """Grants a resume, and says whether it is still unanswered after longer than a refusal takes."""
    ask(machine, claim, None)
    due = time.monotonic() + 5 * machine.settings.patience
    machine.wait_for(lambda: machine.standing(claim).answer or time.monotonic() > due, "a refusal or none")
    status = machine.standing(claim)
    return status.pending and activity(machine, claim, lambda each: "still hold" in each.message)


def test_an_idle_slice_lends_its_room_and_a_call_gets_it_back_once_the_borrower_has_ended(machine):
    claim, rival = watched(machine, share("gpu-0", "60Gi"), idle=0.3), machine.claim(share("gpu-0", "60Gi"))
    with holding_data(machine, claim) as program:
        seen = activity(machine, claim, lambda each: each.idle_since and each.host_memory > 256 << 20)
        assert not seen.obstacle and "still hold memory 60Gi" in machine.refusal(rival)
        assert suspend(machine, claim, Cause.IDLE) == "Suspended"
        assert machine.standing(claim).suspended and recorded(machine, claim) == "suspended"
        machine.prepare(rival)

        program.send(READ)
        assert activity(machine, claim, lambda each: each.waiting_since).suspended
        pod = machine.pod(rival)
        assert resume(machine, claim) == "NoRoom", "a pod that is not ending is the controller's to move"
        assert machine.standing(claim).suspended

        machine.api.delete(kinds.PODS, pod.metadata.name, machine.namespace, grace_seconds=3600)
        machine.wait_for(lambda: waits_for_room(machine, claim), "the node to see that the pod is ending")
        assert machine.resize(rival, "50Gi") == "Resized" and at_agent(machine, claim) == "suspended"
        machine.unprepare(rival)
        assert program.receive(60) == "kept" and machine.answer(claim).reason == "Resumed"
        grant = machine.standing(claim).grant
        after = grant.activity
        assert (after.suspended, after.waiting_since, after.generation) == (False, None, grant.generation)
        assert "still hold memory 60Gi" in machine.refusal(rival)


def test_a_slice_that_is_busy_or_cannot_be_checkpointed_keeps_its_room(machine):
    claim = watched(machine, share("gpu-0", "60Gi"))
    with holding_data(machine, claim) as program:
        assert suspend(machine, claim, Cause.IDLE) == "NotIdle"
        program('make("cuMemAllocManaged", MIB, 1)')
        assert suspend(machine, claim) == "ManagedMemory"
        status = machine.standing(claim)
        assert not status.suspended and status.grant.activity.obstacle == "ManagedMemory"
        assert recorded(machine, claim) == "running" and program(READ) == "kept"


def test_only_a_whole_gpu_whose_receipt_says_so_can_be_suspended_and_a_bare_one_is_seen_idle(machine):
    devices = machine.slices()[0].spec.devices
    everything = str(devices[0].capacity["memory"].value)
    instance = watched(machine, share(next(each.name for each in devices if "mig" in each.name)), idle=0.1)
    bare = watched(machine, share("gpu-1", everything), idle=0.1)
    (receipt,) = with_receipt(Allocation(), Receipt(version=VERSION, shim=True)).devices.config
    whole = watched(machine, share("gpu-0", everything), config=[receipt])
    assert [suspend(machine, each) for each in (instance, bare, whole)] == ["MIG", "NoShim", "Suspended"]
    assert activity(machine, bare, lambda each: each.idle_since).obstacle == "NoShim"
    assert activity(machine, instance, lambda each: each.obstacle == "MIG").idle_since is None
    assert "/etc/ld.so.preload" in machine.mounts(*machine.prepare(whole))


def test_a_claims_slices_resume_together_or_not_at_all(machine):
    claim = watched(machine, share("gpu-0", "60Gi", request="a"), share("gpu-1", "60Gi", request="b"))
    assert suspend(machine, claim) == "Suspended" and machine.standing(claim, 1).suspended
    machine.pod(rival := borrower(machine, device="gpu-1"))
    assert resume(machine, claim) == machine.answer(claim, 1).reason == "NoRoom"
    assert at_agent(machine, claim) == "suspended"
    machine.unprepare(rival)
    assert resume(machine, claim) == "Resumed" and at_agent(machine, claim) == "running"


def test_a_suspended_claim_takes_no_room_when_it_is_resized_joined_or_prepared_again(machine):
    claim = watched(machine, share("gpu-0", "30Gi"))
    with holding_data(machine, claim):
        assert suspend(machine, claim) == "Suspended"
        rival = borrower(machine)
        assert [machine.resize(claim, each) for each in ("300Mi", "70Gi")] == ["MemoryInUse", "Resized"]
        assert suspend(machine, claim, Cause.HELD) == "Suspended"
        machine.prepare(claim)
    machine.unprepare(claim)
    assert not machine.traces(claim)
    machine.prepare(claim)
    assert recorded(machine, claim) == at_agent(machine, claim) == "suspended"

    with machine.program(claim, wait=False) as program:
        activity(machine, claim, lambda each: each.waiting_since)
        machine.unprepare(rival)
        assert resume(machine, claim) == "Resumed"
        program.receive(60)
        assert program("memory()[1]") == 70 * GIB


@pytest.mark.long
@pytest.mark.parametrize("cause", [Cause.REQUESTED, None])
def test_dying_at_any_step_never_frees_room_that_is_in_use_and_the_next_plugin_answers(machine, cause):
    claim = watched(machine, share("gpu-0", "60Gi"))
    with holding_data(machine, claim) as program:
        for step in (1, 2):
            assert suspend(machine, claim, None if cause else Cause.REQUESTED) != "NodeTrouble"
            (machine.settings.directory / "fuse").write_text(str(step))
            ask(machine, claim, cause)
            with pytest.raises(GpusliceError, match="plugin"):
                machine.answer(claim)
            assert recorded(machine, claim) != "suspended" and not machine.standing(claim).suspended
            machine.restart_plugin()
            assert machine.answer(claim).status == "True"
            assert (
                recorded(machine, claim) == at_agent(machine, claim) == ("suspended" if cause else "running")
            )
            assert bool(machine.standing(claim).suspended) == bool(cause)
        resume(machine, claim)
        assert program(READ) == "kept"


@pytest.mark.parametrize("reboot", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_rebuilt_checkpoint_has_both_the_suspended_claim_and_its_borrower(machine, reboot):
    claim = watched(machine, share("gpu-0", "60Gi"), name="a-owner")
    assert suspend(machine, claim) == "Suspended"
    machine.pod(claim, rival := borrower(machine))
    machine.processes.stop("plugin")
    machine.settings.checkpoint.unlink()
    if reboot:
        machine.processes.stop("agent")
        shutil.rmtree(machine.settings.cdi_directory)
        machine.boot()
        machine.start_agent()
    machine.start_plugin()
    machine.wait_until_ready()
    machine.prepare(claim)
    assert (recorded(machine, claim), recorded(machine, rival)) == ("suspended", "running")
    assert at_agent(machine, claim) == "suspended" and resume(machine, claim) == "NoRoom"


def test_without_a_controller_a_call_resumes_only_a_slice_that_has_the_right_and_the_room(machine):
    causes = {"held": Cause.HELD, "reclaimed": Cause.RECLAIMED, "told": Cause.IDLE, "free": Cause.TURN}
    machine.restart_plugin(wake_after=0.2)
    claims = {name: watched(machine, share("gpu-0", "2Gi"), idle=0) for name in causes}
    claims["crowded"] = watched(machine, share("gpu-1", "60Gi"))
    for name, claim in claims.items():
        assert suspend(machine, claim, causes.get(name, Cause.REQUESTED)) == "Suspended"
    delay_wake(machine, claims["told"], "OverQuota")
    rival, last = borrower(machine, device="gpu-1"), claims.pop("free")
    with ExitStack() as stack:
        programs = {name: stack.enter_context(machine.program(c, wait=False)) for name, c in claims.items()}
        for claim in claims.values():
            activity(machine, claim, lambda each: each.waiting_since)
        with machine.program(last):
            activity(machine, last, lambda each: not each.suspended)
        assert {at_agent(machine, each) for each in claims.values()} == {"suspended"}
        assert resume(machine, last) == "Resumed"

        with machine.without_api_server(wake_after=0.2):
            machine.unprepare(rival)
            programs["crowded"].receive(60)
            assert at_agent(machine, claims["held"]) == at_agent(machine, claims["reclaimed"]) == "suspended"
        activity(machine, claims["crowded"], lambda each: not each.suspended)


@pytest.mark.long
def test_a_slice_resumes_on_a_drained_gpu_but_not_on_an_unhealthy_one(machine):
    machine.restart_plugin(health=QUICK)
    claim = watched(machine, share("gpu-0", "2Gi"))
    with holding_data(machine, claim) as program:
        assert suspend(machine, claim) == "Suspended"
        ail(machine, gpu0="ecc")
        out_of_service(machine, gpu0="UncorrectableECC")
        ask(machine, claim, None)
        activity(machine, claim, lambda each: "gpu-0 is unhealthy" in each.message)
        assert at_agent(machine, claim) == "suspended"
        change_node(machine, metadata={"annotations": {DRAIN: "gpu-0"}})
        ail(machine, gpu0="recover")
        assert machine.answer(claim).reason == "Resumed" and program(READ) == "kept"
    change_node(machine, metadata={"annotations": {DRAIN: None}})
    machine.restart_plugin()


def test_a_plugin_that_stops_resumes_slices_only_if_it_is_leaving_and_names_those_without_room(machine):
    fits, crowded = watched(machine, share("gpu-0", "60Gi")), watched(machine, share("gpu-1", "60Gi"))
    with holding_data(machine, fits) as program:
        assert suspend(machine, fits, Cause.HELD) == suspend(machine, crowded) == "Suspended"
        borrower(machine, device="gpu-1")
        pod = machine.pod(crowded)
        machine.stop_in_good_order("plugin")
        assert at_agent(machine, fits) == "suspended"

        machine.start_plugin(namespace="no-such-daemon-set")
        assert suspend(machine, crowded, Cause.HELD) == "Suspended"
        machine.stop_in_good_order("plugin")
        assert program(READ) == "kept" and not machine.standing(fits).suspended
    assert machine.standing(crowded).suspended
    machine.start_plugin()
    assert "could not resume this pod" in event(machine, pod.metadata.name, "LeftSuspended")


@pytest.mark.long
def test_a_node_that_is_disabled_by_its_label_resumes_its_slices(machine):
    claim = watched(machine, share("gpu-0", "60Gi"))
    assert suspend(machine, claim) == "Suspended"
    change_node(machine, metadata={"labels": {ENABLED: "false"}})
    machine.stop_in_good_order("plugin")
    assert at_agent(machine, claim) == "running" and not machine.slices()
    change_node(machine, metadata={"labels": {ENABLED: None}})
    machine.start_plugin()
    machine.wait_until_ready()
