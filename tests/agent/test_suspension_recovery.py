"""The agent or its helper is killed at each step. The slice ends running or suspended, with its state."""

import asyncio
import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from gpuslice.agent import control
from gpuslice.agent.control import Phase
from tests.agent.suspending import (
    READ,
    activity,
    fill,
    intact,
    node,
    reaches,
    resume,
    suspend,
)
from tests.shim.machine import GIB, MIB, eventually

pytestmark = pytest.mark.slow

# Runs the agent with a trap: at the call named in a file, it or its helper is killed.
TRAP = """
import asyncio, os, runpy, signal, sys
from pathlib import Path
from gpuslice.agent.suspension.checkpointer import Checkpointer

trap, call = Path(sys.argv[3], "trap"), Checkpointer._call

async def trapped(self, name, *arguments):
    victim, when, wanted = trap.read_text().split() if trap.exists() else ("", "", "")
    if name != wanted:
        return await call(self, name, *arguments)
    trap.unlink()
    helper = await self._ready()
    def kill():
        os.kill(os.getpid() if victim == "agent" else helper.process.pid, signal.SIGKILL)
    if when == "before":
        kill()
    elif when == "during":
        asyncio.get_running_loop().call_later(0.02, kill)
    try:
        return await call(self, name, *arguments)
    finally:
        if when == "after":
            kill()

Checkpointer._call = trapped
runpy.run_module("gpuslice", run_name="__main__")
"""
STEPS = [
    "before GetState",
    "before Lock",
    "after Lock",
    "before Checkpoint",
    "during Checkpoint",
    "after Checkpoint",
    "before Restore",
    "during Restore",
    "after Restore",
    "before Unlock",
    "after Unlock",
]
# Each restart of the agent takes half a second of CPU time.
QUICK = ("after Lock", "during Checkpoint", "during Restore")


@pytest.fixture(scope="module")
def trapped_node(tmp_path_factory):
    with node(tmp_path_factory.mktemp("node"), program=("-c", TRAP)) as machine:
        suspend(machine, machine.add())  # The round trip.
        machine.clear()
        yield machine


@pytest.fixture
def machine(trapped_node):
    yield trapped_node
    trapped_node.clear()


@pytest.mark.parametrize(
    ("victim", "step"),
    [
        *(("helper", step) for step in STEPS),
        *(pytest.param("agent", step, marks=() if step in QUICK else pytest.mark.long) for step in STEPS),
    ],
)
def test_a_kill_at_any_step_loses_nothing(machine, victim, step):
    name = machine.add(4 * GIB)
    programs = [fill(machine.puppet(name), size) for size in (MIB, GIB)]
    trap = machine.directory / "trap"
    trap.write_text(f"{victim} {step}")

    def ask_until(call, phase):
        """Asks once, as the plugin does: the next agent must carry on by itself."""
        with suppress(control.AgentUnavailable):
            asyncio.run(call(machine.directory, (name,)))

        def reached():
            try:
                return activity(machine, name).phase is phase
            except control.AgentUnavailable:
                assert machine.agent.wait() == -signal.SIGKILL and victim == "agent"
                machine.start_agent()

        eventually(reached)

    ask_until(control.suspend, Phase.SUSPENDED)
    assert list(map(machine.held, programs)) == [0, 0]
    programs[0].send(READ)
    ask_until(control.resume, Phase.RUNNING)
    assert not trap.exists()
    assert programs[0].receive(60) and intact(programs[1])
    eventually(lambda: not list(machine.directory.glob("records/*.suspension")))


def test_a_call_that_came_while_no_agent_ran_is_seen_by_the_next(machine):
    name = machine.add()
    program, dying = fill(machine.puppet(name), MIB), machine.puppet(name)
    before = suspend(machine, name).host_memory
    machine.kill_agent()
    program.send(READ)
    dying.kill()
    machine.start_agent()
    eventually(lambda: activity(machine, name).waiting_for)
    eventually(lambda: 0 < activity(machine, name).host_memory < before)
    assert activity(machine, name).phase is Phase.SUSPENDED and machine.held(program) == 0
    resume(machine, name)
    assert program.receive(60)


def test_a_slice_whose_record_is_damaged_or_out_of_date_is_resumed(machine):
    names = machine.add(), machine.add()
    programs = [fill(machine.puppet(name), MIB) for name in names]
    damaged, stale = (machine.directory / f"records/{name}.suspension" for name in names)
    for name in names:
        suspend(machine, name)
    before = stale.read_bytes()
    resume(machine, names[1])
    reaches(machine, names[1], Phase.RUNNING)
    machine.kill_agent()
    damaged.write_bytes(b'{"format":1,"id\xff')
    stale.write_bytes(before)
    machine.start_agent()
    for name, program in zip(names, programs, strict=True):
        assert reaches(machine, name, Phase.RUNNING) and intact(program)


@pytest.mark.long
def test_an_agent_that_takes_over_during_a_copy_completes_the_suspension(tmp_path):
    with node(tmp_path, "--take-over") as machine:
        name = machine.add(20 * GIB)
        program, old = fill(machine.puppet(name), 19 * GIB), machine.agent
        asyncio.run(control.suspend(tmp_path, (name,)))
        eventually(lambda: b'"copied":true' in (tmp_path / f"records/{name}.suspension").read_bytes())
        machine.start_agent()
        old.terminate()
        assert old.wait() == 0
        eventually(machine.answers)
        reaches(machine, name, Phase.SUSPENDED)
        resume(machine, name)
        assert intact(program)


def test_a_record_of_the_first_format_from_before_a_reboot_leaves_its_slice_suspended(tmp_path):
    shutil.copytree(Path(__file__).with_name("records-v1"), tmp_path / "records")
    sample = Path(__file__).with_name("suspension-1.json")
    shutil.copy(sample, tmp_path / "records/claim.suspension")
    gone = json.loads(sample.read_text()) | {"ids": ["gone"]}
    (tmp_path / "records/gone.suspension").write_text(json.dumps(gone))
    with node(tmp_path) as machine:
        found = activity(machine, "claim")
        assert (found.phase, found.host_memory) == (Phase.SUSPENDED, 0)
        resume(machine, "claim")
        reaches(machine, "claim", Phase.RUNNING)
        assert list(tmp_path.glob("records/*.suspension")) == []


def test_a_suspended_slice_whose_removal_is_cut_short_does_not_come_back_as_running(tmp_path):
    """Its room may have been lent."""
    with node(tmp_path) as machine:
        name = machine.add()
        suspend(machine, name)
        folder = tmp_path / "slices" / name
        folder.symlink_to(folder.rename(tmp_path / "moved"))  # The agent does not delete through a link.
        with pytest.raises(control.AgentRefused):
            asyncio.run(control.remove_slice(tmp_path, name))
        machine.kill_agent()
        machine.start_agent()
        assert activity(machine, name).phase is Phase.SUSPENDED
        folder.unlink()
        asyncio.run(control.remove_slice(tmp_path, name))
        assert list(tmp_path.glob(f"records/{name}.*")) == []
