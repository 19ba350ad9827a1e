"""Which calls meet the gate, and that nothing waits at it for ever. The benchmark measures shares."""

import select
import time

import pytest

from tests.shim.machine import PUPPET, Puppet, eventually, running

STALL = 0.5  # After so many seconds, a launch goes whatever is queued.

VOCABULARY = """
spin, stream, memory_block = kernel(), make("cuStreamCreate", 1), alloc(MIB)
def config(): return buffer("7IQ", *SHAPE, stream)
def old_style(ns):
    do("cuFuncSetBlockShape", spin, 1, 1, 1), do("cuParamSetSize", spin, 8)
    do("cuParamSetv", spin, 0, byref(c_uint64(ns)), 8)
    return spin
def on_devices(ns):
    global values
    values = parameters(ns)
    return buffer("Q7IQQ", spin, *SHAPE, stream, ctypes.addressof(values))
def graph(ns): return captured(lambda s: launch(spin, ns / 1e6, s))
None
"""

LAUNCHES = {
    "cuLaunchKernel": "spin, *SHAPE, stream, parameters(ns), None",
    "cuLaunchKernel_ptsz": "spin, *SHAPE, 0, parameters(ns), None",
    "cuLaunchKernelEx": "config(), spin, parameters(ns), None",
    "cuLaunchKernelEx_ptsz": "config(), spin, parameters(ns), None",
    "cuLaunchCooperativeKernel": "spin, *SHAPE, 0, parameters(ns)",
    "cuLaunchCooperativeKernel_ptsz": "spin, *SHAPE, 0, parameters(ns)",
    "cuLaunchCooperativeKernelMultiDevice": "on_devices(ns), 1, 0",
    "cuLaunch": "old_style(ns)",
    "cuLaunchGrid": "old_style(ns), 1, 1",
    "cuLaunchGridAsync": "old_style(ns), 1, 1, stream",
    "cuGraphLaunch": "graph(ns), stream",
    "cuGraphLaunch_ptsz": "graph(ns), 0",
}
FILLS = {
    "cuMemsetD8_v2": "memory_block, 0, 64",
    "cuMemsetD32Async_ptsz": "memory_block, 0, 64, 0",
    "cuMemcpyDtoDAsync_v2": "memory_block, memory_block + 64, 64, stream",
    "cuMemcpy": "memory_block, memory_block + 64, 64",
    "cuMemcpyAsync_ptsz": "memory_block, memory_block + 64, 64, 0",
}
# Each is given its destination as `to`. The mock lacks some, which the gate does not know beforehand.
COPIES = {
    "cuMemcpyAsync": "to, memory_block, 64, stream",
    "cuMemcpy2DAsync_v2": 'buffer("16xi12xQ32xi12xQ16xQQ", 2, memory_block, 4, to, 8, 8), stream',
    "cuMemcpy3D_v2": 'buffer("32xi12xQ64xi12xQ32xQQQ", 4, memory_block, 4, to, 4, 4, 4)',
    "cuMemcpyBatchAsync_v2": '*(buffer("Q", n) for n in (to, memory_block, 64)), 1, 0, 0, 0, stream',
    "cuMemcpy3DBatchAsync_v2": '1, buffer("iQ24xiQ24xQQQ", 1, memory_block, 1, to, 4, 4, 4), 0, stream',
}


def is_held(program):
    return not select.select([program.process.stdout], [], [], 0.15)[0]


def indebted(machine, launch="launch(spin, 200)"):
    """A program whose gate is shut for many seconds: 200 ms of work against a limit of 1."""
    name = machine.add(compute=1, limit=1)
    program = machine.puppet(name)
    program(VOCABULARY)
    program(f"ns = 200_000_000\n{launch}")  # It does not synchronise, so the shim must see the end itself.
    eventually(lambda: machine.use(name).busy_ns > 150e6)
    return name, program


@pytest.mark.parametrize("symbol", LAUNCHES)
def test_a_launch_is_charged_and_then_held_until_the_limit_allows(machine, symbol):
    launch = f'do("{symbol}", {LAUNCHES[symbol]})'
    name, program = indebted(machine, launch)
    program('ns = 1000\ndo("cuCtxSynchronize")')
    program.send(launch)
    assert is_held(program)
    machine.add(id=name, compute=1)
    program.receive()


@pytest.mark.parametrize("symbol", FILLS)
def test_fills_and_copies_on_the_device_are_held_too(machine, symbol):
    _, program = indebted(machine)
    program.send(f'do("{symbol}", {FILLS[symbol]})')
    assert is_held(program)


@pytest.mark.parametrize("symbol", COPIES)
def test_a_copy_that_may_go_anywhere_is_held_only_if_it_stays_on_the_device(machine, symbol):
    _, program = indebted(machine)
    copy = f'call_hook("{symbol}", {COPIES[symbol]})'
    program(f'to = make("cuMemAllocHost_v2", 64)\n{copy}')  # Had it been held, the debt would be paid.
    program.send(f"to = memory_block + 64\n{copy}")
    assert is_held(program)


def test_a_capture_is_neither_held_nor_charged(machine):
    _, program = indebted(machine)
    program("captured(lambda s: [launch(spin, 1000, s) for _ in range(1000)])")
    assert machine.busy(program) < 0.25


def test_a_capture_survives_other_work_being_followed(machine):
    program = machine.puppet(machine.add())
    program(VOCABULARY)
    program("""
        def record(capturing):
            launch(spin, 1, capturing)
            launch(kernel(), 30, stream)
            time.sleep(0.05)  # The shim's thread polls meanwhile.
            launch(spin, 1, capturing)
        launch(spin, 30)
        do("cuGraphLaunch", captured(record), stream)
        do("cuCtxSynchronize")
    """)
    assert machine.busy(program) >= 0.03


def test_a_program_that_never_waits_cannot_queue_far_ahead(machine):
    machine.add()
    program = machine.puppet(machine.add())
    program("spin = kernel()\nfor _ in range(40): launch(spin, 10)\nNone")
    assert machine.busy(program) > 0.4 - 0.1


@pytest.mark.parametrize(
    "warm_up",
    [
        "launch(spin, 0)",
        'for _ in range(999): do("cuLaunchKernel", spin, 9999, *SHAPE[1:], 0, parameters(0), None)',
        "for _ in range(999): launch(spin, 0.02)",
    ],
    ids=["once", "on another grid", "on the same grid"],
)
def test_a_kernel_that_was_quick_in_a_warm_up_cannot_queue_far_ahead(machine, warm_up):
    machine.add()
    program = machine.puppet(machine.add())
    program(f'spin = kernel()\n{warm_up}\ndo("cuCtxSynchronize")')
    program("for _ in range(20): launch(spin, 20)\nNone")
    assert machine.busy(program) > 0.2


def test_streams_share_one_bound_on_the_queue(machine):
    """Each may always have one launch. With a bound of its own, each would have three."""
    machine.add()
    program = machine.puppet(machine.add())
    queued = program("""
        spin, streams = kernel(), [make("cuStreamCreate", 1) for _ in range(6)]
        for _ in range(20): launch(spin, 6), do("cuCtxSynchronize")
        events = []
        for stream in streams * 3:
            launch(spin, 6, stream)
            events.append(make("cuEventCreate", 2))
            do("cuEventRecord", events[-1], stream)
        sum(call("cuEventQuery", event) != 0 for event in events)
    """)
    assert queued <= 12


def test_a_slice_with_no_neighbour_and_no_limit_queues_as_it_likes(machine):
    program = machine.puppet(machine.add())
    program("spin = kernel()\nfor _ in range(300): launch(spin, 100)\nNone")
    assert machine.busy(program) < 15


def test_quick_launches_can_be_queued_behind_a_kernel_that_waits_for_them(machine):
    """As XLA times its candidates. Had one been held, the wait would have ended in a stall."""
    machine.add()
    program = machine.puppet(machine.add())
    took = program("""
        meet, spin, flag = kernel("meet"), kernel(), ctypes.c_uint32()
        launch(meet, 0, 0, ctypes.addressof(flag), 2)
        began = time.monotonic()
        for _ in range(3): launch(spin, 0.02)
        time.monotonic() - began
    """)
    assert took < STALL


def test_a_launch_that_blocks_is_charged_and_held(machine):
    name = machine.add(compute=1, limit=1)
    program = Puppet(machine.start(PUPPET, machine.environment(name) | {"CUDA_LAUNCH_BLOCKING": "1"}))
    program("start()\nspin = kernel()\nlaunch(spin, 600)")
    eventually(lambda: machine.use(name).busy_ns > 550e6, seconds=5)
    program.send("launch(spin, 1)")
    assert is_held(program)


def test_a_program_is_charged_while_a_call_that_waits_keeps_the_watcher_from_the_driver(machine):
    name = machine.add()
    program = machine.puppet(name)
    program('block = alloc(MIB)\nlaunch(kernel(), 800)\ndo("cuMemFree_v2", block)')
    eventually(lambda: machine.use(name).busy_ns > 750e6, seconds=5)


def test_short_kernels_are_charged_without_the_gaps_between_them(machine):
    name = machine.add()
    program = machine.puppet(name)
    program("""
        spin, values = kernel(), parameters(5000)
        for _ in range(10_000):
            due = time.monotonic() + 50e-6
            do("cuLaunchKernel", spin, *SHAPE, 0, values, None)
            while time.monotonic() < due: pass
        do("cuCtxSynchronize")
    """)
    eventually(lambda: machine.use(name).busy_ns > 35e6)
    assert machine.use(name).busy_ns < 250e6  # The kernels took 50 ms, and the loop 500 at least.


@pytest.mark.parametrize("stream", ["0", "2", "stream"], ids=["legacy", "per thread", "its own"])
@pytest.mark.parametrize("then", ["None", 'do("cuCtxSynchronize")'], ids=["left alone", "waited for"])
def test_a_short_kernel_that_turns_long_is_charged_though_no_event_follows_it(machine, stream, then):
    name = machine.add()
    program = machine.puppet(name)
    program(VOCABULARY)
    program(
        f'for _ in range(50): launch(spin, 0.005, {stream}), do("cuCtxSynchronize"), time.sleep(0.001)\nNone'
    )
    program(f"launch(spin, 300, {stream})\n{then}")
    eventually(lambda: machine.use(name).busy_ns > 250e6, seconds=5)


def test_a_stream_may_be_captured_or_destroyed_straight_after_short_kernels(machine):
    name = machine.add()
    program = machine.puppet(name)
    program("""
        spin, graph = kernel(), c_uint64()
        for _ in range(100):
            stream = make("cuStreamCreate", 0)
            for where in (0, stream, stream): launch(spin, 0.05, where)
            do("cuStreamBeginCapture_v2", stream, 0)
            launch(spin, 1, stream), time.sleep(0.001)
            do("cuStreamEndCapture", stream, byref(graph))
            launch(spin, 0.05, stream), do("cuStreamDestroy_v2", stream)
        do("cuCtxSynchronize")
    """)
    assert machine.busy(program) == pytest.approx(0.02, abs=0.006)
    eventually(lambda: machine.use(name).busy_ns > 10e6)


def test_an_idle_program_is_not_charged(machine):
    name = machine.add()
    program = machine.puppet(name)
    program('launch(kernel(), 10)\ndo("cuCtxSynchronize")\ntime.sleep(0.1)')
    charged = machine.use(name).busy_ns
    time.sleep(0.1)
    assert machine.use(name).busy_ns == charged > 9e6


def test_a_limit_is_for_all_of_a_slices_processes_together(machine):
    name, _ = indebted(machine)
    other = machine.puppet(name)
    other.send("launch(kernel(), 1)")
    assert is_held(other)


def test_a_second_slice_of_the_gpu_serves_when_the_first_is_spent(machine):
    names = [machine.add(compute=1, limit=1) for _ in range(2)]
    program = machine.puppet(*names)
    program('for _ in range(2): launch(kernel(), 150), do("cuCtxSynchronize"), time.sleep(0.05)\nNone')
    assert all(machine.use(name).busy_ns > 100e6 for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["adaptive", "kubeshare"])
def test_a_busy_neighbour_never_shuts_a_slice_out(tmp_path, policy):
    with running(tmp_path, "--policy", policy, "--window-size", "500") as machine:
        greedy, modest = (machine.puppet(machine.add(compute=compute)) for compute in (90, 10))
        greedy.send("busy(600)")
        eventually(lambda: machine.busy(greedy) > 0.05)
        modest('spin = kernel()\nfor _ in range(50): launch(spin, 2)\ndo("cuCtxSynchronize")')
        assert machine.busy(modest) == pytest.approx(0.1)


def test_the_larger_guarantee_gets_the_larger_share(machine):
    """Left to itself the GPU would halve its time."""
    small, large = (machine.puppet(machine.add(compute=compute)) for compute in (10, 90))
    large.send("busy(600, 20)")
    eventually(lambda: machine.busy(large) > 0)
    since = time.monotonic()
    small.send("busy(600, 20)")
    eventually(lambda: machine.busy(large, since) > 1.2)
    assert 0 < machine.busy(small, since) < machine.busy(large, since) / 2
