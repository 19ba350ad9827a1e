"""A node's agent suspends and resumes real processes on the mock GPU, and loses none of their state."""

import asyncio
import signal
import socket
import time

import pytest

from gpuslice.agent import control, wire
from gpuslice.agent.control import AgentRefused, Phase, Slice
from gpuslice.api.suspension import Obstacle
from tests.agent.suspending import (
    READ,
    activity,
    children,
    fault,
    fill,
    intact,
    node,
    reaches,
    resume,
    set_copy_rate,
    suspend,
    watch,
)
from tests.shim.machine import CONTEXT, GIB, GPUS, MIB, eventually

pytestmark = pytest.mark.slow

ALL = GPUS[0].profile.memory - GPUS[0].profile.reserved


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with node(
        tmp_path_factory.mktemp("node"), "--mock-host-memory=200Gi", "--checkpoint-patience=4"
    ) as machine:
        set_copy_rate(machine, 0)
        assert watch(machine, (machine.add(),)).obstacle == ""
        machine.clear()
        yield machine


@pytest.fixture
def machine(shared_node):
    yield shared_node
    shared_node.clear()
    assert list(shared_node.directory.glob("records/*.suspension")) == []


def test_a_suspended_slice_gives_back_its_memory_and_its_next_call_waits_for_the_resume(machine):
    name = machine.add(4 * GIB)
    first, second = (fill(machine.puppet(name), GIB) for _ in range(2))
    found = suspend(machine, name)
    assert (found.phase, found.host_memory, found.waiting_for) == (Phase.SUSPENDED, 2 * (GIB + CONTEXT), None)
    assert machine.held(first) == machine.held(second) == machine.use(name).memory == 0

    before = machine.status().changes
    first.send(READ)
    (use,) = asyncio.run(control.next_status(machine.directory, before)).slices
    assert use.activity.waiting_for is not None or eventually(lambda: activity(machine, name).waiting_for)
    assert activity(machine, name).phase is Phase.SUSPENDED
    resume(machine, name)
    assert first.receive(60) and intact(second)
    assert machine.use(name).memory == 2 * (GIB + CONTEXT) and machine.status().findings == ()
    assert list(machine.directory.glob("records/*.suspension")) == []


def test_a_process_with_slices_of_two_gpus_gives_back_both(machine):
    names = machine.add(), machine.add(gpu=1)
    program = fill(machine.puppet(*names), GIB)
    program('start(1)\nalloc(GIB)\ndo("cuCtxSetCurrent", context)')
    assert watch(machine, names[:1], names[1:]).obstacle == Obstacle.OTHER_CLAIM
    assert suspend(machine, names[0]).obstacle == Obstacle.OTHER_CLAIM
    assert suspend(machine, *names).phase is Phase.SUSPENDED
    assert machine.held(program, 0) == machine.held(program, 1) == 0
    resume(machine, *names)
    assert intact(program) and machine.held(program, 1) == GIB + CONTEXT


def test_idle_time_runs_from_the_last_call_and_a_slice_that_has_called_since_is_left_running(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    eventually(lambda: activity(machine, name).idle_for > 0.5)
    before = time.monotonic()
    assert intact(program)
    assert activity(machine, name).idle_for <= time.monotonic() - before + 0.1
    found = suspend(machine, name, if_idle_for=600)
    assert (found.phase, found.obstacle) == (Phase.RUNNING, "")
    assert intact(program)


def test_a_busy_slice_is_suspended_between_its_kernels_and_goes_on(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    program.send("busy(2)")
    eventually(lambda: machine.busy(program) > 0.05)
    assert suspend(machine, name).phase is Phase.SUSPENDED
    resume(machine, name)
    program.receive(60)
    assert intact(program)


@pytest.mark.parametrize("how", ["suspended while empty", "added suspended", "its process died"])
def test_a_new_process_of_a_suspended_slice_waits_and_takes_no_memory(machine, how):
    if how == "added suspended":
        wanted = Slice(id=(name := "born"), gpu=GPUS[0].uuid, memory=GIB, compute=1)
        asyncio.run(control.add_slice(machine.directory, wanted, suspended=True))
    else:
        name = machine.add()
        earlier = machine.puppet(name) if how == "its process died" else None
        suspend(machine, name)
        if earlier:
            earlier.kill()
    eventually(lambda: activity(machine, name).host_memory == 0)
    program = machine.puppet(name, started=False)
    program.send("start()\nalloc(MIB)")
    eventually(lambda: activity(machine, name).waiting_for)
    assert machine.held(program) == 0 and activity(machine, name).phase is Phase.SUSPENDED
    resume(machine, name)
    assert program.receive(60)


def test_a_suspended_process_may_become_another_program(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    suspend(machine, name)
    program("print('{\"value\": 0}', flush=True)\nos.execv(sys.executable, sys.orig_argv)")
    program.send("start()")
    eventually(lambda: activity(machine, name).waiting_for)
    resume(machine, name)
    assert program.receive(60)


def test_an_earlier_releases_shim_is_an_obstacle_and_gets_no_memory_in_a_suspended_slice(machine):
    name = machine.add()
    suspend(machine, name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:

        def answer(kind, size):
            link.send(wire.pack(kind, 1, size, size))
            return link.recv(wire.SIZE)[2]

        with control.socket_address(machine.directory / "slices" / name, "agent.sock") as address:
            link.connect(address)
        assert answer(wire.Kind.JOIN, 0) == wire.Answer.GRANTED
        assert answer(wire.Kind.ASK, MIB) == wire.Answer.LATER
        assert activity(machine, name).waiting_for is not None
        resume(machine, name)
        reaches(machine, name, Phase.RUNNING)
        assert answer(wire.Kind.ASK, MIB) == wire.Answer.GRANTED
        assert suspend(machine, name).obstacle == Obstacle.NO_SHIM


def test_a_restore_waits_until_the_room_is_seen_to_be_free(machine):
    name = machine.add(40 * GIB)
    program = fill(machine.puppet(name), 39 * GIB)
    suspend(machine, name)
    squatter = fill(machine.puppet(), 60 * GIB)
    resume(machine, name)
    assert str(squatter.pid) in eventually(lambda: activity(machine, name).message)
    assert activity(machine, name).phase is Phase.RESUMING
    squatter.kill()
    assert intact(program)


def test_of_two_restores_that_fit_only_one_at_a_time_the_second_waits(machine):
    programs = {}
    for name in machine.add(50 * GIB), machine.add(50 * GIB):
        programs[name] = fill(machine.puppet(name), 49 * GIB)
        suspend(machine, name)

    async def both():
        await asyncio.gather(*(control.resume(machine.directory, (name,)) for name in programs))

    asyncio.run(both())
    (winner,) = eventually(lambda: [n for n in programs if activity(machine, n).phase is Phase.RUNNING])
    assert intact(programs[winner])
    programs.pop(winner).kill()
    assert intact(*programs.values())


def test_a_neighbour_that_could_take_the_room_waits_for_the_restore_and_one_that_could_not_goes_on(machine):
    name, other = machine.add(40 * GIB), machine.add(2 * GIB)
    program, neighbour = fill(machine.puppet(name), 39 * GIB), fill(machine.puppet(other), MIB)
    for size, waits in (2 * GIB, False), (60 * GIB, True):
        suspend(machine, name)
        machine.add(size, id=other)
        with fault(machine, "restore-hang"):
            resume(machine, name)
            eventually(lambda: machine.held(program))
            neighbour.send("alloc(MIB)")
            if waits:
                with pytest.raises(AssertionError, match="has not answered"):
                    neighbour.receive(0.3)
            else:
                neighbour.receive(60)
        assert intact(program)
    neighbour.receive(60)


def test_a_suspended_slice_can_be_resized_but_not_below_its_image(machine):
    name = machine.add(4 * GIB)
    program = fill(machine.puppet(name), 2 * GIB)
    suspend(machine, name)
    with pytest.raises(AgentRefused, match="cannot shrink"):
        machine.add(2 * GIB, id=name)
    machine.add(3 * GIB, id=name)
    resume(machine, name)
    assert intact(program) and program("memory()[1]") == 3 * GIB


@pytest.mark.parametrize(
    ("code", "obstacle"),
    [
        ('make("cuMemAllocManaged", MIB, 1)', Obstacle.MANAGED_MEMORY),
        ('do("cuIpcGetMemHandle", ctypes.create_string_buffer(64), data)', Obstacle.SHARED_HANDLES),
    ],
)
def test_what_the_driver_cannot_checkpoint_is_left_running(machine, code, obstacle):
    name = machine.add()
    program = fill(machine.puppet(name), 2 * MIB)
    program(code)
    eventually(lambda: watch(machine, (name,)).obstacle == obstacle)
    found = suspend(machine, name)
    assert (found.phase, found.obstacle) == (Phase.RUNNING, obstacle) and str(program.pid) in found.message
    assert intact(program)


def test_a_bare_gpu_cannot_be_suspended_and_is_idle_only_while_nvml_shows_no_work(machine):
    name = machine.add(ALL, shim=False)
    program = machine.puppet()
    assert suspend(machine, name).obstacle == Obstacle.NO_SHIM
    eventually(lambda: activity(machine, name).idle_for > 0.9)
    program.send("busy(600)")
    eventually(lambda: activity(machine, name).idle_for < 0.1)


def test_images_that_are_being_written_count_against_the_nodes_memory(machine):
    def large(gpu):
        name = machine.add(75 * GIB, gpu=gpu)
        program = machine.puppet(name, started=False)
        program(f"start({gpu})\nalloc(70 * GIB)")
        return name

    suspend(machine, large(0))
    second, third = large(0), large(1)
    with fault(machine, "checkpoint-hang"):
        asyncio.run(control.suspend(machine.directory, (second,)))
        eventually(
            lambda: b'"copied":true' in (machine.directory / f"records/{second}.suspension").read_bytes()
        )
        found = suspend(machine, third)
    assert (found.phase, found.obstacle) == (Phase.RUNNING, Obstacle.NODE_MEMORY)
    reaches(machine, second, Phase.SUSPENDED)


def test_if_one_process_cannot_be_checkpointed_all_run_on(machine):
    names = machine.add(), machine.add(gpu=1)
    failing, other = fill(machine.puppet(names[0]), MIB), machine.puppet(names[1], started=False)
    other("start(1)")
    fill(other, MIB)
    with fault(machine, "checkpoint-fail"):
        found = suspend(machine, *names)
    assert (found.phase, found.obstacle) == (Phase.RUNNING, Obstacle.FAILED) and "999" in found.message
    assert intact(failing) and intact(other)


def test_a_stopped_process_is_left_as_it_is(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    program.stop()
    assert "stopped" in suspend(machine, name).message
    program.process.send_signal(signal.SIGCONT)
    assert intact(program)


def test_a_resume_during_the_checkpoint_brings_the_slice_back(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    with fault(machine, "checkpoint-hang"):
        asyncio.run(control.suspend(machine.directory, (name,)))
        eventually(
            lambda: b'"copied":true' in (machine.directory / f"records/{name}.suspension").read_bytes()
        )
        resume(machine, name)
    assert intact(program) and reaches(machine, name, Phase.RUNNING).obstacle == ""


def test_a_process_that_the_driver_loses_is_named_and_its_slice_is_usable_again(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    suspend(machine, name)
    with fault(machine, "restore-fail"):
        resume(machine, name)
        assert f"lost process {program.pid}" in reaches(machine, name, Phase.RUNNING).message
    assert intact(fill(machine.puppet(name), MIB))


def test_a_helper_that_hangs_is_killed_and_the_slice_still_resumes(machine):
    name = machine.add()
    program = fill(machine.puppet(name), MIB)
    suspend(machine, name)
    (helper,) = children(machine, "helper.py")
    with fault(machine, "call-hang"):
        resume(machine, name)
        eventually(lambda: helper not in children(machine, "helper.py"))
    assert intact(program)


def test_the_round_trip_runs_once_and_only_when_a_slice_is_watched(tmp_path):
    with node(tmp_path) as machine:
        name = machine.add()
        machine.puppet(name)
        assert children(machine, ".py") == [] and not (tmp_path / "records/round-trip").exists()
        assert watch(machine, (name,)).obstacle == ""
        machine.kill_agent()
        machine.start_agent()
        assert watch(machine, (name,)).obstacle == "" and children(machine, ".py") == []


@pytest.mark.parametrize(
    ("spec", "broken", "cause"),
    [("2xA100", "restore-corrupt", "came back changed"), ("2xA100@565", "recover", "570 or later")],
)
def test_a_driver_that_fails_the_round_trip_is_given_no_tenant(tmp_path, spec, broken, cause):
    with node(tmp_path, spec=spec) as machine, fault(machine, broken):
        name = machine.add()
        program = fill(machine.puppet(name), MIB)
        for found in watch(machine, (name,)), suspend(machine, name):
            assert (found.phase, found.obstacle) == (Phase.RUNNING, Obstacle.DRIVER)
            assert cause in found.message
        assert intact(program)


def test_the_round_trip_gives_way_to_the_slice_whose_unused_memory_it_has(tmp_path):
    with node(tmp_path) as machine:
        name = machine.add(ALL)
        machine.add(ALL, gpu=1, shim=False)
        program = machine.puppet(name)
        with fault(machine, "checkpoint-hang"):
            asyncio.run(control.next_status(machine.directory, None, ((name,),)))
            eventually(lambda: children(machine, "helper.py"))
            uptime = machine.status().uptime
            eventually(lambda: machine.status().uptime > uptime + 2.5)  # Two audits.
            assert machine.status().findings == ()
            program(f"data = alloc({ALL - CONTEXT})")
        eventually(lambda: "waits for 1024 MiB" in watch(machine, (name,)).message)
        program('do("cuMemFree_v2", data)')
        eventually(lambda: watch(machine, (name,)).obstacle == "")
