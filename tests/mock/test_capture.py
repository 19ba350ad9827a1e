"""Stream capture and graphs: the mock must fail as hardware does, or a careless shim would pass."""

import ctypes

import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB
from gpuslice.gpu import mock_record
from tests.mock.bindings import (
    code,
    free_memory,
    in_thread,
    kernel,
    mark,
    new_stream,
    ok,
    own_process,
    spin,
    start,
)

GLOBAL, THREAD_LOCAL, RELAXED = map(cu.CUstreamCaptureMode, range(3))
INVALIDATED = 901


def capturing(mode=GLOBAL, blocking=False):
    stream = new_stream(blocking)
    ok(cu.cuStreamBeginCapture(stream, mode))
    return stream


def replay(graph, times=1, flags=0):
    executable = ok(cu.cuGraphInstantiate(graph, flags))
    for _ in range(times):
        ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuCtxSynchronize())
    return executable


def busy_ms(state):
    return round(1000 * sum(turn.end - turn.start for turn in mock_record.read(state).turns), 2)


@own_process
def test_captured_launches_run_only_when_the_graph_is_launched(state):
    start()
    stream = capturing()
    for _ in range(2000):
        ok(spin(0.002, stream))
    graph = ok(cu.cuStreamEndCapture(stream))
    assert (busy_ms(state), ok(cu.cuGraphGetNodes(graph))[1]) == (0, 2000)
    replay(graph, times=3)
    assert busy_ms(state) == 12


@own_process
def test_a_graph_can_be_built_by_hand_and_nested(state):
    start()
    nanoseconds = ctypes.c_uint64(3_000_000)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = kernel("spin"), ctypes.addressof(arguments)
    node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimX = node.blockDimY = node.blockDimZ = 1
    child, parent = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    ok(cu.cuGraphAddKernelNode(child, None, 0, node))
    first = ok(cu.cuGraphAddChildGraphNode(parent, None, 0, child))
    ok(cu.cuGraphAddChildGraphNode(parent, [first], 1, child))
    ok(cu.cuGraphDestroy(child))
    replay(parent)
    assert busy_ms(state) == 6


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@own_process
def test_synchronising_the_context_from_any_thread_ruins_a_capture(state, mode):
    start()
    stream = capturing(mode)
    assert in_thread(lambda: code(cu.cuCtxSynchronize())).result() == 900
    assert code(spin(1, stream)) == code(cu.cuStreamEndCapture(stream)) == INVALIDATED
    ok(spin(1, stream))


@pytest.mark.parametrize(
    ("mode", "same_thread", "callers_mode", "allowed"),
    [
        (GLOBAL, True, GLOBAL, False),
        (GLOBAL, False, GLOBAL, False),
        (GLOBAL, False, THREAD_LOCAL, True),
        (GLOBAL, False, RELAXED, True),
        (GLOBAL, True, RELAXED, True),
        (THREAD_LOCAL, True, GLOBAL, False),
        (THREAD_LOCAL, False, GLOBAL, True),
        (RELAXED, True, GLOBAL, True),
    ],
)
@own_process
def test_who_may_allocate_or_query_during_a_capture(state, mode, same_thread, callers_mode, allowed):
    start()
    event, outside, pool = ok(cu.cuEventCreate(0)), new_stream(), ok(cu.cuDeviceGetDefaultMemPool(0))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    for unsafe in (
        lambda: cu.cuEventQuery(event),
        lambda: cu.cuMemAlloc(1),
        lambda: cu.cuMemAllocAsync(1, outside),
        lambda: cu.cuMemPoolGetAttribute(pool, threshold),
        lambda: cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(0)),
        lambda: cu.cuMemPoolTrimTo(pool, 0),
    ):

        def call(unsafe=unsafe):
            ok(cu.cuThreadExchangeStreamCaptureMode(callers_mode))
            return code(unsafe())

        stream = capturing(mode)
        assert (call() if same_thread else in_thread(call).result()) == (0 if allowed else 900)
        assert code(cu.cuStreamEndCapture(stream)) == (0 if allowed else INVALIDATED)


@own_process
def test_the_legacy_stream_is_unusable_while_a_blocking_stream_captures_but_may_be_asked_about(state):
    start()
    stream = capturing(blocking=True)
    assert code(cu.cuStreamIsCapturing(0)) == 906
    assert ok(cu.cuStreamIsCapturing(stream)) == 1
    assert code(spin(1, 0)) == 906
    assert ok(cu.cuStreamIsCapturing(stream)) == 2
    assert code(cu.cuStreamEndCapture(stream)) == INVALIDATED
    stream = capturing(blocking=False)
    ok(spin(1, 0))
    ok(cu.cuStreamEndCapture(stream))


@pytest.mark.parametrize("misuse", ["query", "synchronize", "event", "context event", "outside event"])
@own_process
def test_what_ruins_even_a_relaxed_capture(state, misuse):
    context = start()
    outside = mark()
    stream = capturing(RELAXED)
    call, expected = {
        "query": (lambda: cu.cuStreamQuery(stream), 900),
        "synchronize": (lambda: cu.cuStreamSynchronize(stream), 900),
        "event": (lambda: cu.cuEventQuery(mark(stream)), 907),
        "context event": (lambda: cu.cuCtxRecordEvent(context, outside), 900),
        "outside event": (lambda: cu.cuStreamWaitEvent(stream, outside, 0), 905),
    }[misuse]
    assert code(call()) == expected
    assert code(cu.cuStreamEndCapture(stream)) == INVALIDATED


@own_process
def test_where_a_capture_may_begin_and_end(state):
    start()
    assert code(cu.cuStreamBeginCapture(0, GLOBAL)) == 900
    assert code(cu.cuStreamEndCapture(new_stream())) == 401
    stream = capturing()
    assert code(cu.cuStreamBeginCapture(stream, GLOBAL)) == 401
    assert in_thread(lambda: code(cu.cuStreamEndCapture(stream))).result() == 908
    ok(cu.cuStreamEndCapture(stream))


@pytest.mark.parametrize("rejoined", [True, False])
@own_process
def test_a_stream_that_waits_on_a_captured_event_is_captured_and_must_rejoin(state, rejoined):
    start()
    branch, origin = new_stream(), capturing()
    ok(cu.cuStreamWaitEvent(branch, mark(origin), 0))
    ok(spin(1, branch))
    assert ok(cu.cuStreamIsCapturing(branch)) == 1
    if rejoined:
        ok(cu.cuStreamWaitEvent(origin, mark(branch), 0))
    assert code(cu.cuStreamEndCapture(origin)) == (0 if rejoined else 904)
    assert (ok(cu.cuStreamIsCapturing(branch)), busy_ms(state)) == (0, 0)


@own_process
def test_graph_memory_is_taken_at_its_peak_on_upload_and_kept_until_trimmed(state):
    start()
    empty, stream = free_memory(), capturing()
    for size in (GIB, 2 * GIB):
        ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(size, stream)), stream))
    graph = ok(cu.cuStreamEndCapture(stream))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    assert free_memory() == empty
    ok(cu.cuGraphUpload(executable, stream))
    assert empty - free_memory() == 2 * GIB
    replay(graph, times=3)
    reserved = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    assert empty - free_memory() == int(ok(cu.cuDeviceGetGraphMemAttribute(0, reserved))) == 2 * GIB
    ok(cu.cuDeviceGraphMemTrim(0))
    assert free_memory() == empty


@own_process
def test_an_allocation_that_its_graph_does_not_free_outlives_the_launch(state):
    start()
    empty, graph, node = free_memory(), ok(cu.cuGraphCreate(0)), cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    node.poolProps.allocType, node.poolProps.location.type = (
        cu.CUmemAllocationType(1),
        cu.CUmemLocationType(1),
    )
    node.bytesize = 50 * GIB
    ok(cu.cuGraphAddMemAllocNode(graph, None, 0, node))
    executable = replay(graph)
    assert code(cu.cuGraphLaunch(executable, 0)) == 1
    ok(cu.cuDeviceGraphMemTrim(0))
    assert empty - free_memory() == 50 * GIB
    ok(cu.cuMemFree(node.dptr))
    ok(cu.cuDeviceGraphMemTrim(0))
    ok(cu.cuMemAlloc(50 * GIB))
    assert code(cu.cuGraphLaunch(executable, 0)) == 2
