"""Kernels that wait for peers on other GPUs."""

import pytest

from tests.shim.machine import eventually

MEETING = """
contexts, meets = zip(*((start(device), kernel("meet")) for device in (0, 1)))
counters = (ctypes.c_uint32 * 64)()
def arrive(device, number):
    do("cuCtxSetCurrent", contexts[device])
    launch(meets[device], 2, 0, ctypes.addressof(counters) + 4 * number, 2)
def finish():
    for context in contexts:
        do("cuCtxSetCurrent", context), do("cuCtxSynchronize")
    return sum(counters)
"""


@pytest.mark.parametrize(("collective", "is_load"), [("ncclMeet", False), ("meet", True)])
def test_waiting_for_a_peer_is_no_load_if_the_kernels_name_shows_it(machine, collective, is_load):
    name = machine.add()
    program = machine.puppet(name)
    program(f"""
        counter = ctypes.c_uint32()
        spin, meet = kernel(), kernel({collective!r})
        launch(spin, 20)
        launch(meet, 1, 0, ctypes.addressof(counter), 2)
    """)
    eventually(lambda: machine.busy(program) > 0.3)
    eventually(lambda: machine.use(name).busy_ns > (200e6 if is_load else 15e6))
    assert is_load or machine.use(name).busy_ns < 200e6


def test_one_thread_that_queues_all_of_one_gpus_half_first_does_not_deadlock(machine):
    program = machine.puppet(machine.add(gpu=0), machine.add(gpu=1), started=False)
    assert program(MEETING + "[arrive(device, n) for device in (0, 1) for n in range(8)]\nfinish()") == 16


def test_jobs_that_span_gpus_finish_whatever_their_shares_and_limits(machine):
    jobs = [
        machine.puppet(*(machine.add(gpu=gpu, **share) for gpu, share in enumerate(shares)), started=False)
        for shares in (
            ({"compute": 80}, {"compute": 20, "limit": 40}),
            ({"compute": 20, "limit": 30}, {"compute": 80}),
        )
    ]
    for job, order in zip(jobs, ((0, 1), (1, 0)), strict=True):
        job.send(MEETING + f"[arrive(device, n) for n in range(40) for device in {order}]\nfinish()")
    assert [job.receive() for job in jobs] == [80, 80]


RANK = """
import mmap
shared = mmap.mmap(os.open({path!r}, os.O_RDWR), 4096)
counters = ctypes.addressof(ctypes.c_char.from_buffer(shared))
start({gpu})
meet, steps = {meet}, iter(range(1024))
def step():
    launch(meet, 1, 0, counters + 4 * next(steps), 2)
    do("cuCtxSynchronize")
None
"""
COLLECTIVES = {
    "named": 'kernel("ncclMeet")',
    "in a library": 'make("cuLibraryGetKernel", make("cuLibraryLoadData", b"any", *[0] * 6), b"ncclMeet")',
    "unnamed": 'kernel("meet")',
}


@pytest.mark.parametrize("meet", COLLECTIVES.values(), ids=COLLECTIVES)
def test_a_rank_that_has_spun_for_a_late_peer_does_not_make_that_peer_spin_for_longer(
    machine, tmp_path, meet
):
    """Paid for at once, the first wait would make the second one of 4 s, and the third of 16."""
    (tmp_path / "counters").write_bytes(bytes(4096))
    early, late = ranks = [machine.puppet(machine.add(gpu=gpu, limit=20), started=False) for gpu in (0, 1)]
    for gpu, rank in enumerate(ranks):
        rank(RANK.format(path=str(tmp_path / "counters"), gpu=gpu, meet=meet))
    early.send("[step() for _ in range(12)]")
    late("[step() for _ in range(6)]")
    eventually(lambda: machine.busy(early) > 1)
    late("[step() for _ in range(6)]")
    early.receive()
    assert machine.busy(late, gpu=1) < 1


@pytest.mark.slow
def test_a_rank_and_a_busy_process_in_one_limited_slice_both_go_on(machine):
    """Were the other process to spend the rank's overdraft, each collective would wait for seconds."""
    name = machine.add(limit=30)
    rank, other = machine.puppet(name), machine.puppet(name)
    other.send("busy(600)")
    eventually(lambda: machine.busy(other) > 0.2)
    rank.send("""
        meet, counter = kernel("ncclMeet"), ctypes.c_uint32()
        for _ in range(40): launch(meet, 1, 0, ctypes.addressof(counter), 0), do("cuCtxSynchronize")
        None
    """)
    rank.receive(seconds=40)
    assert machine.busy(rank) > 0.039 and machine.busy(other) > 0.21


def test_a_call_that_waits_on_one_gpu_keeps_no_thread_from_another(machine):
    """One thread holds the first GPU's context until the other has launched its half of the collective."""
    program = machine.puppet(machine.add(gpu=0), machine.add(gpu=1), started=False)
    program.send(
        MEETING
        + """
import threading
def virtual(device):
    handle = make("cuMemCreate", 2 * MIB, buffer("iiii", 1, 0, 1, device), 0)
    base = make("cuMemAddressReserve", 2 * MIB, 0, 0, 0)
    do("cuMemMap", base, 2 * MIB, 0, handle, 0)
    return base
def first():
    arrive(0, 0), do("cuMemUnmap", base, 2 * MIB)
do("cuCtxSetCurrent", contexts[0]), make("cuMemAllocAsync", MIB, 0)
base = virtual(0)
thread = threading.Thread(target=first)
thread.start()
while not counters[0]: time.sleep(0.001)
time.sleep(0.1)  # For it to reach the driver, and the watcher to block behind it.
do("cuCtxSetCurrent", contexts[1])
virtual(1), make("cuMemAllocAsync", MIB, 0), do("cuCtxSynchronize"), memory()
arrive(1, 0), thread.join()
finish()"""
    )
    assert program.receive(seconds=30) == 2
