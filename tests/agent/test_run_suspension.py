"""`gpuslice run --suspend-after`, and the commands that are admitted to the room."""

import asyncio
import signal

import pytest

from gpuslice.agent import control
from gpuslice.agent.control import AgentRefused, Phase
from tests.agent.suspending import READ, activity, fill, intact, reaches, resume, set_copy_rate, suspend
from tests.agent.test_run import finish, started
from tests.shim.machine import GIB, PUPPET, Puppet, eventually, running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running(tmp_path_factory.mktemp("agent"), "--turn=2s") as machine:
        set_copy_rate(machine, 0)
        yield machine


@pytest.fixture
def machine(shared):
    yield shared
    shared.clear()


def run(machine, *flags):
    """Starts a command that has the whole of a GPU and uses most of it. Returns it and its slice."""
    program = fill(started(machine, "--gpu", "0", *flags), 70 * GIB)
    (name,) = asyncio.run(control.slices_of(machine.directory, program.pid))
    return program, name


def test_an_idle_commands_room_is_lent_and_taken_back_and_neither_loses_anything(machine, capfd):
    owner, name = run(machine, "--suspend-after", "1s")
    reaches(machine, name, Phase.SUSPENDED)
    assert "--no-borrow is given" in finish(machine, "--gpu", "0", "--no-borrow", "--", "true").stderr
    borrower, lent = run(machine)
    assert "borrows another's room" in capfd.readouterr().err
    assert intact(owner) and activity(machine, lent).phase is Phase.SUSPENDED
    reaches(machine, name, Phase.SUSPENDED)
    assert "--oversubscription of 2" in finish(machine, "--gpu", "0", "--memory=1Gi", "--", "true").stderr
    assert intact(borrower)


def test_busy_commands_take_turns(machine):
    first, _ = run(machine, "--suspend-after", "10m")
    first.send("busy(600, ms=20)")
    second = Puppet(machine.start(machine.run_command("--gpu", "0", "--suspend-after", "10m", "--", *PUPPET)))
    second.send("start()\nalloc(70 * GIB)\nbusy(600, ms=20)")
    for program in second, first:
        eventually(lambda program=program: machine.held(program) > 70 * GIB)


@pytest.mark.parametrize("preemptible", [False, True])
def test_a_borrower_that_cannot_be_suspended_is_ended_only_if_it_is_preemptible(machine, preemptible):
    owner, name = run(machine, "--suspend-after", "1s")
    reaches(machine, name, Phase.SUSPENDED)
    borrower, _ = run(machine, *["--preemptible"] * preemptible)
    borrower('managed = make("cuMemAllocManaged", MIB, 1)')
    owner.send(READ)
    if preemptible:
        assert borrower.process.wait(60) == -signal.SIGTERM
    else:
        eventually(lambda: f"{borrower.pid} has managed memory" in activity(machine, name).message)
        borrower('do("cuMemFree_v2", managed)')
    assert owner.receive(60)


def test_a_held_command_resumes_only_when_it_is_asked_to(machine):
    program, name = run(machine)
    assert suspend(machine, name, hold=True).phase is Phase.SUSPENDED
    program.send(READ)
    eventually(lambda: (activity(machine, name).waiting_for or 0) > 0.3)
    assert activity(machine, name).phase is Phase.SUSPENDED
    resume(machine, name)
    assert program.receive(60)
    with pytest.raises(AgentRefused, match="has no slice here"):
        asyncio.run(control.slices_of(machine.directory, machine.agent.pid))


@pytest.mark.long
def test_an_agent_that_is_stopped_resumes_what_fits_and_names_the_rest(tmp_path, capfd):
    with running(tmp_path) as machine:
        set_copy_rate(machine, 0)
        programs = []
        for _ in range(2):
            program, name = run(machine, "--suspend-after", "1s")
            reaches(machine, name, Phase.SUSPENDED)
            programs.append(program)
        machine.agent.terminate()
        assert machine.agent.wait() == 0 and intact(programs[0])
        assert f"command {programs[1].pid} stays suspended" in capfd.readouterr().err
        machine.start_agent()
        assert intact(programs[1])
