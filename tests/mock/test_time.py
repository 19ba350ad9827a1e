"""How the mock spends time. Expected figures are the GPU's own timestamps, so a busy machine changes none."""

import ctypes
import itertools
import mmap
import os
import resource
import signal
import threading
import time

import pytest
from cuda.bindings import driver as cu

from gpuslice.gpu import mock, mock_record
from gpuslice.gpu.mock_spec import Costs
from tests.mock.bindings import (
    FOREVER,
    NOT_READY,
    Barrier,
    busy_ms,
    code,
    elapsed,
    forked,
    kernel,
    mark,
    meet,
    near,
    new_stream,
    ok,
    own_process,
    spin,
    spin_arguments,
    start,
    start_hog,
    until,
)


@own_process
def test_a_launch_returns_at_once_and_ends_when_its_time_is_up(state):
    start()
    before = time.monotonic()
    ok(spin(30))
    ok(cu.cuStreamSynchronize(0))
    assert time.monotonic() - before >= 0.03
    assert busy_ms(state) == near(30)
    ok(spin(FOREVER))
    assert code(cu.cuStreamQuery(0)) == code(cu.cuEventQuery(mark())) == NOT_READY


@own_process
def test_waiting_does_not_spin(state):
    start()
    ok(spin(300))
    before = time.process_time()
    ok(cu.cuCtxSynchronize())
    assert time.process_time() - before < 0.06


@own_process
def test_a_full_queue_blocks_the_launch(state):
    start()
    barrier = Barrier(0)
    launched = []

    def flood():
        start()
        launched.extend(ok(spin(0.01)) for _ in range(3000))

    thread = threading.Thread(target=flood)
    thread.start()
    until(lambda: len(launched) > 900)
    thread.join(0.1)
    assert len(launched) < 1024
    barrier.open()
    thread.join()
    ok(cu.cuCtxSynchronize())
    assert busy_ms(state) == near(30)


@pytest.mark.parametrize("switch_cost", [0, 0.0005])
@own_process
def test_contexts_alternate_every_2_ms_in_mid_kernel_and_pay_for_each_switch(state, switch_cost):
    mock.create(state, "A100", costs=Costs(switch=round(switch_cost * 1e9)))
    for tag in "abc":
        start_hog(state, tag)
    since = time.monotonic()
    time.sleep(0.05)
    turns = [turn for turn in mock_record.read(state).turns[:-1] if turn.start > since]
    assert len(turns) > 10
    for turn, following, third in zip(turns, turns[1:], turns[2:], strict=False):
        assert 1000 * (turn.end - turn.start) == near(2)
        assert 1000 * (following.start - turn.end) == near(1000 * switch_cost)
        assert {turn.client.tag, following.client.tag, third.client.tag} == set("abc")


@own_process
def test_the_time_between_events_includes_other_contexts_turns(state):
    start_hog(state)
    start()
    barrier = Barrier(0)
    ok(spin(21))
    last = mark()
    barrier.open()
    assert 41 - 0.01 <= elapsed(barrier.opened, last) <= 43 + 0.01


@own_process
def test_a_context_that_runs_dry_gives_up_its_turn(state):
    start_hog(state)
    start()
    for _ in range(10):
        ok(spin(0.3))
        ok(cu.cuCtxSynchronize())
    turns = mock_record.read(state).turns
    assert sum(turn.client.pid == os.getpid() for turn in turns) == 10
    assert all(1000 * (b.start - a.end) == near(0) for a, b in itertools.pairwise(turns))


@own_process
def test_a_killed_clients_queue_goes_away(state):
    pid = start_hog(state)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    died = time.monotonic()
    start()
    ok(spin(10))
    ok(cu.cuCtxSynchronize())
    record = mock_record.read(state)
    assert record.busy(died, record.until, pid=pid) == 0
    assert [client.alive for client in record.clients] == [False, True]


@own_process
def test_clients_killed_in_mid_call_leave_a_working_gpu(state):
    def hammer():
        start()
        while True:
            ok(spin(0.001))
            cu.cuStreamQuery(0)

    for _ in range(8):
        pids = [forked(hammer) for _ in range(3)]
        until(lambda: sum(client.alive for client in mock_record.read(state).clients) == 3)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    start()
    barrier = Barrier(0)
    ok(spin(5))
    last = mark()
    barrier.open()
    assert elapsed(barrier.opened, last) == near(5)


@own_process
def test_a_lock_whose_holder_is_dead_is_taken_over(state):
    with (state / "gpu-0").open("r+b") as file:
        file.seek(352)  # the lock word follows the facts
        file.write((12345).to_bytes(4, "little"))
    start()
    ok(spin(1))
    ok(cu.cuCtxSynchronize())
    assert busy_ms(state) == near(1)


@own_process
def test_streams_of_one_context_run_side_by_side(state):
    start()
    one, two = new_stream(), new_stream()
    barrier = Barrier(one, two)
    ok(spin(10, one))
    ok(spin(7, two))
    ends = mark(one), mark(two)
    barrier.open()
    assert [elapsed(barrier.opened, end) for end in ends] == [near(10), near(7)]
    assert busy_ms(state) == near(10)


@pytest.mark.parametrize(("blocking", "expected"), [(True, 15), (False, 10)])
@own_process
def test_the_legacy_stream_takes_turns_with_blocking_streams_only(state, blocking, expected):
    start()
    stream = new_stream(blocking)
    barrier = Barrier(stream, 0)
    ok(spin(5, stream))
    ok(spin(5, 0))
    ok(spin(5, stream))
    last = mark(stream)
    barrier.open()
    assert elapsed(barrier.opened, last) == near(expected)


@own_process
def test_each_thread_has_its_own_per_thread_stream(state):
    os.environ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"
    start()
    ok(spin(FOREVER))
    seen = []
    thread = threading.Thread(target=lambda: (start(), seen.append(code(cu.cuStreamQuery(0)))))
    thread.start()
    thread.join()
    assert seen == [0]
    assert [code(cu.cuStreamQuery(handle)) for handle in (0, 1, 2)] == [NOT_READY] * 3


@own_process
def test_a_stream_can_wait_for_an_event_of_another_gpu(state):
    start(0)
    ok(spin(20))
    event = mark()
    start(1)
    ok(cu.cuStreamWaitEvent(0, event, 0))
    ok(spin(1))
    ok(cu.cuCtxSynchronize())
    assert mock_record.read(state, 1).turns[0].start >= mock_record.read(state, 0).turns[-1].end


@own_process
def test_an_event_keeps_its_time_when_the_queue_has_come_round(state):
    start()
    barrier = Barrier(0)
    ok(spin(3))
    last = mark()
    barrier.open()
    for _ in range(2500):
        ok(spin(0.001))
    ok(cu.cuCtxSynchronize())
    assert elapsed(barrier.opened, last) == near(3)


@own_process
def test_a_host_function_holds_up_its_stream_and_may_not_call_cuda(state):
    start()
    seen = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def function(_):
        seen.extend([time.monotonic(), code(cu.cuCtxSynchronize())])
        time.sleep(0.02)

    ok(spin(5))
    ok(cu.cuLaunchHostFunc(0, cu.CUhostFn(ctypes.cast(function, ctypes.c_void_p).value), 0))
    ok(spin(5))
    ok(cu.cuCtxSynchronize())
    first, second = mock_record.read(state).turns
    assert first.end <= seen[0] <= second.start - 0.02
    assert seen[1] == 800


@own_process
def test_a_kernel_spins_on_its_gpu_until_its_peer_on_another_has_begun(state):
    counter = ctypes.c_uint32.from_buffer(mmap.mmap(-1, 4))

    def late_rank():
        start(1)
        until(lambda: counter.value)
        ok(spin(30))
        ok(meet(2, ctypes.addressof(counter), 2))
        ok(cu.cuCtxSynchronize())

    pid = forked(late_rank)
    start(0)
    ok(meet(2, ctypes.addressof(counter), 2))
    ok(cu.cuCtxSynchronize())
    assert os.waitpid(pid, 0)[1] == 0
    waiting, working = mock_record.read(state, 0).turns
    assert waiting.waiting
    assert waiting.end >= mock_record.read(state, 1).turns[0].start + 0.03
    assert 1000 * (working.end - working.start) == near(2)


@own_process
def test_every_kind_of_launch_takes_its_time(state):
    start()
    function, stream = kernel("spin"), new_stream(blocking=True)
    config = cu.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream = stream
    ok(cu.cuLaunchKernelEx(config, function, spin_arguments(1), 0))
    ok(cu.cuLaunchCooperativeKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, spin_arguments(2)))
    nanoseconds = ctypes.c_uint64(4_000_000)
    ok(cu.cuParamSetv(function, 0, ctypes.addressof(nanoseconds), 8))
    ok(cu.cuLaunch(function))
    ok(cu.cuLaunchGrid(function, 2, 2))
    ok(cu.cuLaunchGridAsync(function, 2, 2, stream))
    size = ctypes.c_size_t(8)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(nanoseconds), 2, ctypes.addressof(size), 0)
    ok(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, 0, ctypes.addressof(extra)))
    ok(cu.cuCtxSynchronize())
    assert busy_ms(state) == near(19)


@own_process
def test_bad_launches_are_refused(state):
    context = start()
    function, stream = kernel("spin"), new_stream()
    ok(cu.cuStreamDestroy(stream))
    assert code(spin(1, stream)) == 400
    assert code(cu.cuLaunchKernel(function, 0, 1, 1, 1, 1, 1, 0, 0, spin_arguments(1), 0)) == 1
    assert code(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)) == 1
    assert int(ok(cu.cuCtxPopCurrent())) == int(context)
    assert code(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, spin_arguments(1), 0)) == 201
    assert busy_ms(state) == 0


@own_process
def test_shares_are_cut_to_the_interval_and_never_guessed(state):
    start_hog(state, "a")
    start_hog(state, "b")
    since = time.monotonic()
    time.sleep(0.05)
    record = mock_record.read(state)
    shares = record.shares(since + 0.005, since + 0.045)
    assert dict(shares) == {"a": near(50), "b": near(50)}
    with pytest.raises(ValueError, match="covers"):
        record.shares(since, record.until + 1)


@pytest.mark.parametrize("cost", ["launch", "event_record", "query"])
@own_process
def test_a_call_keeps_its_thread_busy_for_its_cost(state, cost):
    mock.create(state, "A100", costs=Costs(**{cost: 50_000_000}))
    start()
    event = mark()
    kernel("spin")
    call = {"launch": lambda: spin(1), "event_record": mark, "query": lambda: cu.cuEventQuery(event)}[cost]
    before, switches = time.monotonic(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    call()
    assert time.monotonic() - before >= 0.05
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw == switches


@own_process
def test_an_event_takes_gpu_time_that_is_nobodys(state):
    start()
    barrier = Barrier(0)
    for _ in range(200):
        ok(spin(0.005))
        last = mark()
    barrier.open()
    assert elapsed(barrier.opened, last) == near(1.2)
    record = mock_record.read(state)
    began = next(turn.start for turn in record.turns if not turn.waiting)
    assert 1000 * record.busy(began, record.until, pid=os.getpid()) == near(1)


@pytest.mark.parametrize(("events", "expected"), [(False, 0.8), (True, 1.1)])
@own_process
def test_programmatic_launches_overlap_unless_an_event_lies_between(state, events, expected):
    start()
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = [attribute], 1
    barrier = Barrier(0)
    for _ in range(100):
        ok(cu.cuLaunchKernelEx(config, kernel("spin"), spin_arguments(0.01), 0))
        if events:
            mark()
    last = mark()
    barrier.open()
    assert elapsed(barrier.opened, last) == near(expected)


@own_process
def test_with_cuda_launch_blocking_a_launch_returns_when_its_work_has_ended(state):
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    start()
    stream = new_stream()
    ok(spin(200, stream))
    assert busy_ms(state) == near(200)
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))
    ok(spin(200, stream))
    ok(cu.cuGraphLaunch(ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0)), stream))
    assert busy_ms(state) == near(400)


@own_process
def test_a_stream_callback_is_given_its_stream_and_cannot_be_captured(state):
    start()
    stream, seen = new_stream(), []
    add_callback = ctypes.CDLL("libcuda.so.1").cuStreamAddCallback

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def callback(*arguments):
        seen.extend([*arguments, busy_ms(state)])

    arguments = ctypes.c_void_p(int(stream)), callback, ctypes.c_void_p(7), 0
    ok(spin(20, stream))
    assert add_callback(*arguments) == 0
    ok(cu.cuStreamSynchronize(stream))
    assert seen == [int(stream), 0, 7, near(20)]
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))
    assert add_callback(*arguments) == 900


@own_process
def test_a_streams_priority_is_kept_within_the_contexts_range(state):
    start()
    least, greatest = ok(cu.cuCtxGetStreamPriorityRange())
    streams = [ok(cu.cuStreamCreateWithPriority(0, priority)) for priority in (7, -1, -99)]
    assert [ok(cu.cuStreamGetPriority(stream)) for stream in streams] == [least, -1, greatest]
