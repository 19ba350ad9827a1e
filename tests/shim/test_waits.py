"""Time that a kernel spends behind a copy or a wait is not GPU time."""

import pytest

from tests.shim.machine import eventually
from tests.shim.test_time import indebted, is_held

VOCABULARY = """
spin, stream, other = kernel(), make("cuStreamCreate", 0), make("cuStreamCreate", 1)
device, host = alloc(GIB), make("cuMemAllocHost_v2", GIB)
usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
def sleep_in(stream): do("cuLaunchHostFunc", stream, usleep, 600_000)
def after_sleep_in_other():
    sleep_in(other)
    do("cuEventRecord", event := make("cuEventCreate", 2), other)
    return event
def set_later():
    import threading
    threading.Timer(0.6, ctypes.memset, (host, 1, 1)).start()
    return host
None
"""
WAITS = {
    "host function": "sleep_in(stream)",
    "host function in the legacy stream": "sleep_in(0)",
    "event": 'do("cuStreamWaitEvent", stream, after_sleep_in_other(), 0)',
    "value": 'do("cuStreamWaitValue32_v2", stream, set_later(), 1, 0)',
    "copies to the device": '[do("cuMemcpyHtoDAsync_v2", device, host, GIB, stream) for _ in range(14)]',
    "copies to anywhere": '[do("cuMemcpyAsync", host, device, GIB, stream) for _ in range(14)]',
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_the_kernels_on_either_side_of_a_wait_are_charged_and_the_wait_is_not(machine, wait):
    name = machine.add()
    program = machine.puppet(name)
    program(VOCABULARY)
    program(f'launch(spin, 50, stream)\n{wait}\nlaunch(spin, 100, stream)\ndo("cuCtxSynchronize")')
    eventually(lambda: machine.use(name).busy_ns > 100e6)
    assert machine.use(name).busy_ns < 450e6  # With the wait it would be 750 ms.


def test_a_kernel_behind_a_wait_is_charged_though_nobody_could_look_while_it_ran(machine):
    name = machine.add()
    program = machine.puppet(name)
    program(VOCABULARY)
    program("""
        do("cuMemcpyHtoDAsync_v2", device, host, GIB, stream)
        launch(spin, 500, stream)
        do("cuMemFree_v2", device)
    """)
    eventually(lambda: machine.use(name).busy_ns > 450e6, seconds=5)


def test_a_synchronous_copy_is_not_charged_as_part_of_the_kernel_before_it(machine):
    name = machine.add()
    program = machine.puppet(name)
    program("""
        import mmap
        spin, device, pageable = kernel(), alloc(GIB // 4), mmap.mmap(-1, GIB // 4)
        host = ctypes.addressof(ctypes.c_char.from_buffer(pageable))
        began = time.monotonic()
        for _ in range(20): launch(spin, 2), do("cuMemcpyHtoD_v2", device, host, GIB // 4)
        None
    """)
    eventually(lambda: machine.use(name).busy_ns > 35e6)
    assert machine.use(name).busy_ns < 200e6  # The copies alone take longer.


@pytest.mark.parametrize(
    "copy",
    [
        '"cuMemcpyDtoDAsync_v2", to, memory_block, 64, stream',
        '"cuMemcpyAsync", to, memory_block, 64, stream',
        '"cuMemcpyPeerAsync", to, to_context, memory_block, context, 64, stream',
    ],
    ids=lambda copy: copy.split('"')[1],
)
def test_a_copy_is_held_within_a_gpu_and_not_to_a_peer(machine, copy):
    _, program = indebted(machine)
    program('to_context = start(1)\nto = alloc(MIB)\ndo("cuCtxSetCurrent", context)')
    program(f"do({copy})")  # Had it been held, the debt would be paid.
    program.send(f"to, to_context = memory_block + 64, context\ndo({copy})")
    assert is_held(program)
