"""Copies and stream memory operations: they hold up their stream, and leave the GPU to others."""

import ctypes

import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import MIB
from gpuslice.gpu import mock
from gpuslice.gpu.mock_spec import Costs
from tests.mock.bindings import (
    FOREVER,
    NOT_READY,
    Flag,
    busy_ms,
    code,
    elapsed,
    in_thread,
    kernel,
    mapped,
    mark,
    near,
    new_stream,
    ok,
    own_process,
    spin,
    start,
    start_hog,
)

TEN_MS = 250_000_000  # bytes, at 25 GB/s
POINTER = cu.CUpointer_attribute


def timed(*queues):
    """When each stream ends, in milliseconds from a common start. Each function fills one stream."""
    kernel("spin")
    streams = [new_stream() for _ in queues]
    flag = Flag().hold(streams[0])
    first, ends = mark(streams[0]), []
    for stream, queue in zip(streams, queues, strict=True):
        ok(cu.cuStreamWaitEvent(stream, first, 0))
        queue(stream)
        ends.append(mark(stream))
    flag.set()
    return [elapsed(first, end) for end in ends]


@own_process
def test_host_copies_share_one_engine_each_way_and_run_beside_kernels(state):
    start()
    host, device = ok(cu.cuMemAllocHost(TEN_MS)), ok(cu.cuMemAlloc(TEN_MS))

    def up(stream):
        ok(cu.cuMemcpyHtoDAsync(device, host, TEN_MS, stream))

    def down_and_compute(stream):
        ok(cu.cuMemcpyDtoHAsync(host, device, TEN_MS, stream))
        ok(spin(1, stream))

    ends = timed(up, up, down_and_compute, lambda stream: ok(spin(4, stream)))
    assert ends == [near(10), near(20), near(11), near(4)]
    assert busy_ms(state) == near(5)


@own_process
def test_a_copy_and_the_event_after_it_need_no_turn_on_the_gpu(state):
    mock.create(state, "A100", costs=Costs(turn=FOREVER * 10**6))
    start_hog(state)
    start()
    host, device = ok(cu.cuMemAllocHost(TEN_MS)), ok(cu.cuMemAlloc(TEN_MS))
    assert timed(lambda stream: ok(cu.cuMemcpyAsync(device, host, TEN_MS, stream))) == [near(10)]


@pytest.mark.parametrize("call", ["peer", "device", "unified", "virtual"])
@own_process
def test_a_copy_between_gpus_takes_a_copy_engine_and_one_within_a_gpu_is_a_kernel(state, call):
    other = start(1)
    far = mapped(256 * MIB, 1) if call == "virtual" else ok(cu.cuMemAlloc(TEN_MS))
    own = start(0)
    here = ok(cu.cuMemAlloc(TEN_MS))
    ordinal = POINTER.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    assert [ok(cu.cuPointerGetAttribute(ordinal, pointer)) for pointer in (here, far)] == [0, 1]

    def copy(to, context, stream):
        if call == "peer":
            return cu.cuMemcpyPeerAsync(to, context, here, own, TEN_MS, stream)
        return (cu.cuMemcpyDtoDAsync if call == "device" else cu.cuMemcpyAsync)(to, here, TEN_MS, stream)

    assert timed(lambda stream: ok(copy(far, other, stream))) == [near(10)]
    assert busy_ms(state) == 0
    assert timed(lambda stream: ok(copy(here, own, stream))) == [near(0.5)]
    assert busy_ms(state) == near(0.5)


@pytest.mark.parametrize(
    ("to", "source", "size", "synchronous", "blocks"),
    [
        ("device", "pinned", MIB, True, True),
        ("device", "pinned", MIB, False, False),
        ("pinned", "device", MIB, False, False),
        ("device", "pageable", MIB, False, True),
        ("device", "pageable", 1024, False, False),
        ("pageable", "device", 1024, False, True),
        ("device", "device", MIB, True, False),
    ],
)
@own_process
def test_which_copies_block_their_caller(state, to, source, size, synchronous, blocks):
    start()
    pageable = ctypes.create_string_buffer(size)
    memory = {
        "device": ok(cu.cuMemAlloc(size)),
        "pinned": ok(cu.cuMemAllocHost(size)),
        "pageable": ctypes.addressof(pageable),
    }
    arguments = memory[to], memory[source], size
    ok(spin(100 if blocks else FOREVER))
    ok(cu.cuMemcpy(*arguments) if synchronous else cu.cuMemcpyAsync(*arguments, 0))
    assert code(cu.cuStreamQuery(0)) == (0 if blocks else NOT_READY)


@own_process
def test_a_large_copy_moves_what_was_written_and_also_what_was_not(state):
    start()
    size = 64 * MIB
    host, device, blank = ok(cu.cuMemAllocHost(size)), ok(cu.cuMemAlloc(size)), ok(cu.cuMemAlloc(size))
    last = ctypes.c_uint8.from_address(host + size - 1)
    last.value = 7
    ok(cu.cuMemcpyHtoD(device, host, size))
    ok(cu.cuMemcpyDtoH(host + 1, blank, size - 1))
    assert last.value == 0
    ok(cu.cuMemcpyDtoH(host, device, size))
    assert last.value == 7


@pytest.mark.parametrize(
    ("bits", "comparison", "operand", "failing", "passing"),
    [
        (32, 0, 2**32 - 1, 2**32 - 2, 1),  # "at least" is cyclic
        (64, 0, 2**40, 2**39, 2**41),
        (32, 1, 5, 6, 5),
        (64, 2, 2**40, 2**39, 2**40 + 1),
        (32, 3, 2**32 - 2, 1, 2),
    ],
)
@own_process
def test_a_stream_waits_for_a_value_that_another_writes(state, bits, comparison, operand, failing, passing):
    start()
    wait, write = (getattr(cu, f"cuStream{verb}Value{bits}") for verb in ("Wait", "Write"))
    word, waiter, writer = ok(cu.cuMemAlloc(8)), new_stream(), new_stream()
    ok(write(waiter, word, failing, 0))
    ok(cu.cuStreamSynchronize(waiter))
    kernel("spin")
    ok(wait(waiter, word, operand, comparison))
    released, first = mark(waiter), mark(writer)
    ok(spin(50, writer))
    ok(write(writer, word, passing, 0))
    assert elapsed(first, released) >= 50
    assert busy_ms(state) == near(50)
    assert code(wait(waiter, int(word) + 1, 0, 0)) == code(write(waiter, 4096, 0, 0)) == 1


@own_process
def test_a_batch_of_memory_operations_runs_in_order(state):
    start()
    awaited, written = Flag(), Flag()
    wait, write = cu.CUstreamBatchMemOpParams(), cu.CUstreamBatchMemOpParams()
    wait.operation, write.operation = map(cu.CUstreamBatchMemOpType, (1, 2))
    wait.waitValue.address, wait.waitValue.value = awaited.address, 1
    write.writeValue.address, write.writeValue.value = written.address, 9
    ok(cu.cuStreamBatchMemOp(0, 2, [wait, write], 0))
    synchronised = in_thread(cu.cuCtxSynchronize)
    with pytest.raises(TimeoutError):
        synchronised.result(0.05)
    assert written.word.value == 0
    awaited.set()
    ok(synchronised.result())
    assert written.word.value == 9
