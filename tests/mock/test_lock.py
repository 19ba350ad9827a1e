"""A call that waits inside the driver keeps its context's lock, and the context's other threads block."""

import ctypes
import os
from concurrent import futures

import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import MIB
from tests.mock.bindings import (
    Flag,
    in_thread,
    kernel,
    mapped,
    mark,
    new_stream,
    ok,
    own_process,
    spin,
    start,
    until,
)


def waiting_calls():
    """Calls that wait for the legacy stream, ready to be made."""
    memory, virtual, pinned = ok(cu.cuMemAlloc(MIB)), mapped(2 * MIB), ok(cu.cuMemAllocHost(MIB))
    pageable = ctypes.create_string_buffer(MIB)
    library = ok(cu.cuLibraryLoadData(b"any image\0", None, None, 0, None, None, 0))
    return {
        "full queue": lambda: [spin(0.001) for _ in range(1100)][-1],
        "blocking launch": lambda: spin(1),
        "free": lambda: cu.cuMemFree(memory),
        "unmap": lambda: cu.cuMemUnmap(virtual, 2 * MIB),
        "module": lambda: cu.cuModuleLoadData(b"any image\0"),
        "library": lambda: cu.cuLibraryGetModule(library),
        "stack": lambda: cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 2048),
        "pageable copy": lambda: cu.cuMemcpyDtoH(pageable, memory, MIB),
        "pinned copy": lambda: cu.cuMemcpyDtoH(pinned, memory, MIB),
        "stream": lambda: cu.cuStreamSynchronize(0),
        "event": lambda: cu.cuEventSynchronize(mark()),
        "context": cu.cuCtxSynchronize,
    }


def quick_calls(ordinal):
    """Calls that never wait by themselves, on the current context."""
    stream, pool = new_stream(), ok(cu.cuDeviceGetDefaultMemPool(ordinal))
    event = mark(stream)
    kernel("spin")
    ok(cu.cuCtxSynchronize())
    return [
        lambda: cu.cuEventQuery(event),
        lambda: cu.cuStreamQuery(stream),
        lambda: cu.cuEventRecord(ok(cu.cuEventCreate(0)), stream),
        lambda: spin(0.001, stream),
        lambda: cu.cuMemAllocAsync(MIB, stream),
        lambda: cu.cuMemPoolTrimTo(pool, 0),
        lambda: cu.cuMemPoolGetAttribute(pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT),
    ]


def all_done(calls, seconds):
    return not futures.wait(calls, seconds).not_done


@pytest.mark.parametrize(
    "name", ["full queue", "blocking launch", "free", "unmap", "module", "library", "stack", "pageable copy"]
)
@own_process
def test_a_waiting_call_blocks_its_contexts_other_threads_and_no_other_context(state, name):
    os.environ["CUDA_LAUNCH_BLOCKING"] = str(int(name == "blocking launch"))
    elsewhere = start(1)
    others = quick_calls(1)
    start(0)
    waits, calls = waiting_calls()[name], quick_calls(0)
    flag = Flag().hold()
    waiter = in_thread(waits)
    until(lambda: not all_done([in_thread(calls[0])], 0.2))
    blocked = [in_thread(call) for call in calls]
    ok(cu.cuCtxSetCurrent(elsewhere))
    for call in others:
        ok(call())
    assert not futures.wait([waiter, *blocked], 0.1, futures.FIRST_COMPLETED).done
    flag.set()
    ok(waiter.result())
    assert {int(call.result()[0]) for call in blocked} <= {0, 600}


@pytest.mark.parametrize("name", ["stream", "event", "context", "pinned copy"])
@own_process
def test_synchronising_holds_no_lock(state, name):
    start()
    waits, calls = waiting_calls()[name], quick_calls(0)
    flag = Flag().hold()
    waiter = in_thread(waits)
    assert not all_done([waiter], 0.1)
    for call in calls:
        ok(call())
    flag.set()
    ok(waiter.result())
