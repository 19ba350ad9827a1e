"""The node's checkpoint, files and agent stay in step through crashes, reboots and outages."""

import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import grpc
import pytest
from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.kube import kinds
from tests.plugin.machine import share
from tests.shim.machine import refused

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def agent_has_only(machine, claim):
    return [use.slice for use in machine.uses()] == [use.slice for use in machine.uses(claim)] != []


def test_a_restarted_plugin_remembers_what_is_taken(machine):
    claim = machine.claim(share("gpu-0", "70Gi"))
    devices = machine.prepare(claim)
    machine.restart_plugin()
    assert "other claims still hold memory 70Gi" in machine.refusal(machine.claim(share("gpu-0", "70Gi")))
    assert machine.prepare(claim) == devices


@pytest.mark.parametrize("verb", ["Prepare", "Unprepare"])
def test_dying_at_any_step_is_mended_by_kubelets_next_call(machine, verb):
    for step in itertools.count(1):
        claim = machine.claim(share("gpu-0", "70Gi"))
        if verb == "Unprepare":
            machine.prepare(claim)
        (machine.settings.directory / "fuse").write_text(str(step))
        try:
            machine.call(verb, claim)
            break
        except grpc.RpcError:
            assert claim.metadata.uid in machine.booked() or machine.traces(claim) == [], (
                "made, but not booked"
            )
        machine.restart_plugin()
        if verb == "Prepare":
            assert machine.mounts(*machine.prepare(claim)) and machine.enforced(claim) == [(71680, 1, None)]
        machine.unprepare(claim)
        assert machine.traces(claim) == []
    assert step > 3


def test_what_was_half_prepared_when_it_died_in_mid_write_is_swept_if_kubelet_never_calls_again(machine):
    running, claims = machine.claim(share("gpu-0", "1Gi")), []
    machine.prepare(running)
    for sync, sweep_interval in ((1, 3600), (3, 0.05)):  # Of the checkpoint's draft, and of the spec's.
        claims.append(claim := machine.claim(share("gpu-0", "70Gi")))
        (machine.settings.directory / "fuse").write_text(str(-sync))
        with pytest.raises(grpc.RpcError):
            machine.call("Prepare", claim)
        assert not machine.spec_path(claim).exists() and bool(machine.traces(claim)) == (sync == 3)
        machine.delete(claim)
        machine.restart_plugin(sweep_interval=sweep_interval, sweep_grace=0.1)
    machine.wait_for(lambda: not any(map(machine.traces, claims)), "the sweep")
    assert machine.booked() == {running.metadata.uid}
    machine.restart_plugin()


def test_preparing_again_puts_back_a_missing_spec(machine):
    machine.restart_plugin(interval=3600)
    claim = machine.claim(share("gpu-0", "1Gi"))
    machine.prepare(claim)
    shutil.rmtree(machine.settings.cdi_directory)
    assert machine.mounts(*machine.prepare(claim))
    machine.restart_plugin()


def test_after_a_reboot_running_pods_get_their_files_back_and_others_are_forgotten(machine):
    kept, gone = machine.claim(share("gpu-0", "1Gi")), machine.claim(share("gpu-1", "70Gi"))
    machine.pod(kept)
    devices = machine.prepare(kept)
    machine.prepare(gone)
    machine.processes.stop("plugin")
    machine.delete(gone)
    machine.processes.stop("agent")
    shutil.rmtree(machine.settings.cdi_directory)
    machine.boot()
    machine.start_agent()
    machine.start_plugin()
    machine.wait_for(lambda: machine.spec_path(kept).exists() and not machine.traces(gone), "the rebuild")
    assert machine.mounts(*devices) and machine.prepare(kept) == devices
    assert [use.slice.gpu for use in machine.uses()] == [machine.gpus[0].uuid], "gpu-0 is another card now"


DAMAGE = {
    "truncated": lambda stored: stored[: len(stored) // 2],
    "empty": lambda stored: b"",
    "one bit flipped": lambda stored: stored.replace(b'"compute":40', b'"compute":41'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_checkpoint_is_set_aside_and_rebuilt_from_live_claims(machine, damage):
    running, starting, waiting = (machine.claim(share("gpu-0", "1Gi", 40)) for _ in range(3))
    machine.pod(running)
    machine.pod(starting, phase="Pending")
    machine.pod(waiting, phase="Pending")
    devices = machine.prepare(running) + machine.prepare(starting)
    before = len(machine.api.events(machine.name, "CheckpointUnreadable"))
    machine.processes.stop("plugin")
    path = machine.settings.checkpoint
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    machine.start_plugin()
    machine.wait_until_ready()
    assert machine.booked() == {running.metadata.uid, starting.metadata.uid}
    assert "other claims still hold memory 2Gi and compute 80" in machine.refusal(waiting)
    assert machine.mounts(*devices) and path.with_suffix(".unreadable").read_bytes() == damaged
    machine.wait_for(
        lambda: len(machine.api.events(machine.name, "CheckpointUnreadable")) > before, "an event"
    )


def test_a_rebuild_keeps_a_deleted_claim_whose_processes_still_run(machine):
    claim = machine.claim(share("gpu-0"))
    machine.prepare(claim)
    with machine.bare_process(0):
        machine.wait_for(lambda: machine.uses(claim)[0].pids, "the agent to see the process")
        machine.delete(claim)
        machine.processes.stop("plugin")
        machine.settings.checkpoint.unlink()
        machine.start_plugin()
        machine.wait_until_ready()
        assert "other claims still hold" in machine.refusal(machine.claim(share("gpu-0", "1Gi")))


def test_a_claim_unprepared_during_a_rebuild_is_not_brought_back(machine):
    ended, running = machine.claim(share("gpu-0", "1Gi")), machine.claim(share("gpu-0", "1Gi"))
    machine.pod(ended, running)
    machine.call("Prepare", ended, running)
    machine.processes.stop("plugin")
    machine.settings.checkpoint.unlink()
    os.kill(agent := machine.processes.pid("agent"), signal.SIGSTOP)  # The rebuild waits for it.
    try:
        machine.start_plugin()
        machine.unprepare(ended)
    finally:
        os.kill(agent, signal.SIGCONT)
    machine.wait_until_ready()
    assert machine.booked() == {running.metadata.uid}


def test_a_claim_that_vanished_is_swept_once_its_processes_have_ended(machine):
    idle, busy, replaced, live = (
        machine.claim(share(device, memory))
        for device, memory in [("gpu-0", "1Gi"), ("gpu-1", None), ("gpu-0", "1Gi"), ("gpu-0", "1Gi")]
    )
    for claim in (idle, busy, replaced, live):
        machine.prepare(claim)
    with machine.bare_process(1):
        machine.wait_for(lambda: machine.uses(busy)[0].pids, "the agent to see the process")
        machine.processes.stop("plugin")
        for claim in (idle, busy, replaced):
            machine.delete(claim)
        machine.claim(share("gpu-0", "1Gi"), name=replaced.metadata.name)
        machine.start_plugin(sweep_interval=0.05, sweep_grace=0.1)
        machine.wait_for(lambda: not machine.traces(idle) and not machine.traces(replaced), "the sweep")
        assert machine.booked() == {busy.metadata.uid, live.metadata.uid}
    machine.wait_for(lambda: not machine.traces(busy), "the sweep")
    assert machine.booked() == {live.metadata.uid}
    machine.restart_plugin()


def test_a_force_deleted_slice_makes_way_as_soon_as_its_last_process_has_ended_and_not_before(machine):
    machine.restart_plugin(patience=60, short_grace=0)
    slow, idle, whole = (
        machine.claim(r) for r in (share("gpu-0", "70Gi"), share("gpu-0", "1Gi"), share("gpu-1"))
    )
    new = machine.claim(share("gpu-0", "70Gi"))
    machine.call("Prepare", slow, whole, idle)
    with machine.program(slow) as program, machine.calling("Prepare", new) as waiting:
        for claim in (slow, whole, idle):
            machine.delete(claim)
        machine.wait_for(lambda: not machine.traces(idle), "a sweep to pass")
        assert not waiting.done() and machine.uses(new) == []
        program.kill()
        assert waiting.result().claims[new.metadata.uid].devices and machine.traces(slow) == []
    assert machine.traces(whole), "nothing would keep a late process off a whole GPU"
    machine.restart_plugin()


def test_a_claim_is_swept_after_its_pod_has_gone(machine):
    claim, witness = machine.claim(share("gpu-0", "1Gi")), machine.claim(share("gpu-0", "1Gi"))
    pod = machine.pod(claim).metadata
    reserved = {"status": {"reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}]}}
    machine.api.patch(kinds.CLAIMS, claim.metadata.name, reserved, machine.namespace, subresource="status")
    machine.restart_plugin(sweep_interval=0.05, sweep_grace=0.1)
    machine.prepare(claim)
    machine.prepare(witness)
    machine.delete(witness)
    machine.wait_for(lambda: not machine.traces(witness), "a sweep to pass")
    assert machine.traces(claim)
    machine.api.delete(kinds.PODS, pod.name, machine.namespace, grace_seconds=0)
    machine.delete(claim)
    machine.wait_for(lambda: not machine.traces(claim), "the sweep")
    machine.restart_plugin()


def test_with_the_api_server_down_known_claims_are_still_prepared_and_unprepared(machine):
    known, new = machine.claim(share("gpu-0", "1Gi")), machine.claim(share("gpu-0", "1Gi"))
    devices = machine.prepare(known)
    with machine.without_api_server():
        assert machine.prepare(known) == devices
        assert "no answer from the API server" in machine.refusal(new)
        machine.unprepare(known)
        assert machine.traces(known) == []


def test_an_agent_that_was_down_is_told_what_it_missed(machine):
    ended, whole, sliced = (
        machine.claim(r) for r in (share("gpu-0", "1Gi"), share("gpu-1"), share("gpu-0", "2Gi"))
    )
    machine.prepare(ended)
    machine.processes.stop("agent")
    machine.unprepare(ended)
    assert machine.prepare(whole), "a whole GPU does not need the agent"
    assert "no agent answers" in machine.refusal(sliced)
    assert not machine.spec_path(sliced).exists(), "a slice must never run without the shim"
    machine.start_agent()
    machine.wait_for(lambda: not machine.traces(ended) and machine.uses(whole), "the agent to be told")
    assert machine.prepare(sliced) and machine.enforced(sliced) == [(2048, 1, None)]


def test_an_agent_that_was_down_drops_an_ended_slice_before_it_is_given_the_same_room_again(machine):
    ended, successor = (machine.claim(share("gpu-0", "70Gi", 90)) for _ in range(2))
    machine.restart_plugin(interval=3600)  # The reconciler, which would also fix it, comes too late.
    try:
        machine.prepare(ended)
        machine.processes.stop("agent")
        machine.unprepare(ended)
        machine.start_agent()
        machine.prepare(successor)
        assert agent_has_only(machine, successor)
    finally:
        machine.restart_plugin()


def test_an_agent_that_lost_a_slice_or_has_a_stray_one_is_put_right(machine):
    claim, agent = machine.claim(share("gpu-0", "1Gi", 30)), machine.settings.agent_directory
    machine.prepare(claim)
    stray = control.Slice(id="stray-00000000", gpu=machine.gpus[0].uuid, memory=1 << 30, compute=1)
    machine.api.run(control.remove_slice(agent, machine.uses(claim)[0].slice.id))
    machine.api.run(control.add_slice(agent, stray))
    machine.wait_for(lambda: agent_has_only(machine, claim), "the agent to be put right")
    assert machine.enforced(claim) == [(1024, 30, None)]


def test_a_claim_that_could_not_be_checkpointed_takes_no_room(machine):
    refused, whole = machine.claim(share("gpu-0", "1Gi")), machine.claim(share("gpu-0"))
    draft = machine.settings.checkpoint.with_name(".gpuslice.draft")
    draft.mkdir()
    try:
        assert str(draft) in machine.refusal(refused)
    finally:
        draft.rmdir()
    assert machine.prepare(whole) and machine.traces(refused) == []


@pytest.fixture
def small_disk(machine):
    """Moves kubelet's directory to a file system of 8 MiB. Gives the command that enters its namespace."""
    point, settings = machine.settings.kubelet_directory.with_name("disk"), machine.settings
    point.mkdir()
    script = f"mount -t tmpfs -o size=8m disk {point} && echo mounted && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--map-root-user", "--mount", "sh", "-c", script], **pipes) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("this user may not make a mount namespace")
        enter = ("nsenter", f"--target={keeper.pid}", "--user", "--mount", "--preserve-credentials")

        def move(new_settings, *wrapper):
            machine.processes.stop("agent")
            machine.settings = new_settings
            machine.start_agent(*wrapper)
            machine.restart_plugin()
            machine.wait_until_ready()

        move(replace(settings, kubelet_directory=Path(f"/proc/{keeper.pid}/root{point}")), *enter)
        yield enter
        move(settings)


def test_on_a_full_disk_slices_stay_enforced_pods_can_end_and_both_can_restart(machine, small_disk):
    running, new = machine.claim(share("gpu-0", "2Gi")), machine.claim(share("gpu-0", "1Gi"))
    ending = machine.claim(share("gpu-0", adminAccess=True))  # Its end frees no block.
    machine.call("Prepare", running, ending)
    agent, filler = machine.settings.agent_directory, machine.settings.kubelet_directory / "filler"
    with machine.program(running) as program:
        program("alloc(GIB)")
        for shim in agent.glob("lib/*.so"):  # So the next agent has one to install, as a new release does.
            shim.unlink()
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(8 << 20))

        assert "No space left on device" in machine.refusal(new) and machine.traces(new) == []
        assert machine.resize(running, "4Gi") == "NodeTrouble"
        stray = control.Slice(id="stray", gpu=machine.gpus[0].uuid, memory=1 << 30, compute=1)
        with pytest.raises(control.AgentRefused, match="No space left on device"):
            machine.api.run(control.add_slice(agent, stray))
        assert not any(agent.rglob("*stray*"))

        machine.processes.stop("agent")
        machine.start_agent(*small_disk)
        machine.restart_plugin()
        with refused():
            program("alloc(GIB)")
        program("alloc(256 * MIB), busy(0.02)")
        machine.unprepare(ending)
        assert machine.traces(ending) == ["the checkpoint"]

        filler.unlink()
        machine.wait_for(lambda: not machine.traces(ending), "the checkpoint to catch up")
        assert machine.prepare(new) and machine.resize(running, "4Gi") == "Resized"
