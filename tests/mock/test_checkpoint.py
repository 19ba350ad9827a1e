"""The checkpoint calls, made through NVIDIA's bindings on another process and on oneself."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import GIB, MIB
from gpuslice.gpu import mock, mock_faults
from gpuslice.gpu.mock_spec import Costs
from tests.mock.bindings import (
    A100,
    NOT_READY,
    Flag,
    code,
    forked,
    in_thread,
    mark,
    ok,
    own_process,
    properties,
    spin,
    start,
    until,
)

RUNNING, LOCKED, CHECKPOINTED, FAILED, CHECKPOINTING, RESTORING = range(6)
OUT_OF_MEMORY, NOT_INITIALIZED, OPERATING_SYSTEM, ILLEGAL_STATE, NOT_SUPPORTED = 2, 3, 304, 401, 801
STEPS = ("Lock", "Checkpoint", "Restore", "Unlock")
INSTANT = Costs(checkpoint_latency=0, checkpoint_rate=10**15, restore_rate=10**15)


@pytest.fixture
def state(tmp_path):
    mock.create(tmp_path / "mock", "A100", costs=INSTANT)
    return tmp_path / "mock"


class Notebook:
    def __init__(self, state, size="1Gi", *options, prefix=()):
        command = [*prefix, sys.executable, "-m", "gpuslice.selftest.workload", "notebook", size, "--input"]
        self.process = subprocess.Popen(
            [*command, *options],
            env=mock.environment(state),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert [self.event(), self.event()] == ["device", "ready"]
        self.pid = self.process.pid

    def event(self):
        return json.loads(self.process.stdout.readline())["event"]

    def burst(self):
        self.process.stdin.write(b"\n")
        assert self.event() == "starting"
        return self.event()


def call(step, pid, arguments=None):
    return code(getattr(cu, f"cuCheckpointProcess{step}")(pid, arguments))


def do(pid, *steps):
    assert [call(step, pid) for step in steps] == [0] * len(steps)


def state_of(pid):
    found = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuCheckpointProcessGetState(pid, ctypes.byref(found)) == 0
    return found.value


def card():
    """The bytes in use and the pids, as NVML shows them."""
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    pids = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    return nvml.nvmlDeviceGetMemoryInfo(gpu).used - A100.reserved, pids


@own_process
def test_a_round_trip_frees_the_card_meanwhile_and_keeps_the_data(state):
    notebook = Notebook(state, "20Gi")
    ok(cu.cuInit(0))
    before, resident = card(), psutil.Process(notebook.pid).memory_info().rss
    assert before[0] > 20 * GIB + A100.context_cost
    do(notebook.pid, "Lock", "Checkpoint")
    assert card() == (0, [])
    assert psutil.Process(notebook.pid).memory_info().rss - resident == pytest.approx(64 * MIB, rel=0.05)
    do(notebook.pid, "Restore", "Unlock")
    assert card() == before
    assert psutil.Process(notebook.pid).memory_info().rss - resident < 4 * MIB
    assert notebook.burst() == "burst"


@own_process
def test_a_process_in_another_pid_namespace_is_named_by_the_callers_pid(state):
    prefix = ("unshare", "--user", "--map-root-user", "--pid", "--fork")
    notebook = Notebook(state, prefix=prefix)
    (inside,) = psutil.Process(notebook.pid).children()
    ok(cu.cuInit(0))
    do(inside.pid, *STEPS)
    thread = ok(cu.cuCheckpointProcessGetRestoreThreadId(inside.pid))
    assert Path(f"/proc/{inside.pid}/task/{thread}/comm").read_text() == "cuda-restore\n"
    assert notebook.burst() == "burst"


@own_process
def test_each_step_needs_the_state_before_it(state):
    start()
    for before, right in zip((RUNNING, LOCKED, CHECKPOINTED, LOCKED), STEPS, strict=True):
        allowed = {"Checkpoint", "Unlock"} if before == LOCKED else {right}
        assert {call(step, os.getpid()) for step in set(STEPS) - allowed} == {ILLEGAL_STATE}
        assert state_of(os.getpid()) == before
        do(os.getpid(), right)
    assert state_of(os.getpid()) == RUNNING


@own_process
def test_a_target_must_be_alive_and_have_called_cuinit_and_so_must_whoever_restores(state):
    notebook = Notebook(state)
    assert call("Lock", os.getppid()) == NOT_INITIALIZED
    do(notebook.pid, "Lock", "Checkpoint")
    assert call("Restore", notebook.pid) == NOT_INITIALIZED
    notebook.process.terminate()
    assert notebook.process.wait() == 0
    assert call("Unlock", notebook.pid) == OPERATING_SYSTEM


@own_process
def test_every_call_blocks_until_the_unlock(state):
    start()
    calls = (cu.cuMemGetInfo, cu.cuCtxGetCurrent, cu.cuDeviceGetCount, lambda: cu.cuInit(0))
    pools = [ThreadPoolExecutor(1) for _ in calls]
    context = ok(cu.cuCtxGetCurrent())
    wait([pool.submit(cu.cuCtxSetCurrent, context) for pool in pools])
    do(os.getpid(), "Lock")
    blocked = [pool.submit(each) for pool, each in zip(pools, calls, strict=True)]
    do(os.getpid(), "Checkpoint", "Restore")
    assert not wait(blocked, timeout=0.1).done
    do(os.getpid(), "Unlock")
    assert [code(each.result()) for each in blocked] == [0] * len(calls)


@own_process
def test_a_lock_waits_for_queued_work_and_a_timeout_leaves_the_process_running(state):
    start()
    ok(spin(0))
    flag = Flag().hold()
    ok(spin(20))
    ended = mark()
    arguments = cu.CUcheckpointLockArgs()
    arguments.timeoutMs = 20
    assert call("Lock", os.getpid(), arguments) == NOT_READY
    assert (state_of(os.getpid()), code(cu.cuEventQuery(ended))) == (RUNNING, NOT_READY)
    flag.set()
    do(os.getpid(), "Lock", "Unlock")
    ok(cu.cuEventQuery(ended))


@pytest.mark.parametrize(("rate", "step"), [("checkpoint_rate", "Checkpoint"), ("restore_rate", "Restore")])
@own_process
def test_a_copy_lasts_at_least_as_long_as_its_rate_says(state, rate, step):
    mock.create(state, "A100", costs=Costs(**{"checkpoint_rate": 0, "restore_rate": 0, rate: 10 * GIB}))
    start()
    ok(cu.cuMemAlloc(2 * GIB))
    do(os.getpid(), *STEPS[: STEPS.index(step)])
    began = time.monotonic()
    do(os.getpid(), step)
    assert time.monotonic() - began > 0.2


@own_process
def test_a_restore_that_runs_out_of_memory_can_never_be_retried(state):
    notebook = Notebook(state, "50Gi")
    do(notebook.pid, "Lock", "Checkpoint")
    start()
    in_the_way = ok(cu.cuMemAlloc(50 * GIB))
    assert call("Restore", notebook.pid) == OUT_OF_MEMORY
    ok(cu.cuMemFree(in_the_way))
    assert [call("Restore", notebook.pid) for _ in range(2)] == [OPERATING_SYSTEM] * 2
    assert (state_of(notebook.pid), call("Unlock", notebook.pid)) == (CHECKPOINTED, ILLEGAL_STATE)


def manage():
    ok(cu.cuMemAllocManaged(MIB, 1))


def export_by_ipc():
    ok(cu.cuIpcGetMemHandle(ok(cu.cuMemAlloc(MIB))))


def export_by_descriptor():
    wanted = properties(cu.CUmemAllocationProp)
    wanted.requestedHandleTypes = kind = cu.CUmemAllocationHandleType(1)
    ok(cu.cuMemExportToShareableHandle(ok(cu.cuMemCreate(2 * MIB, wanted, 0)), kind, 0))


@pytest.mark.parametrize("share", [manage, export_by_ipc, export_by_descriptor])
@own_process
def test_a_checkpoint_of_managed_or_shared_memory_breaks_the_process(state, share):
    start()
    share()
    do(os.getpid(), "Lock")
    assert call("Checkpoint", os.getpid()) == NOT_SUPPORTED
    assert (state_of(os.getpid()), call("Unlock", os.getpid())) == (FAILED, ILLEGAL_STATE)


@own_process
def test_a_process_on_a_mig_instance_cannot_be_checkpointed(state):
    mock.create(state, "A100:3g.40gb")
    start()
    do(os.getpid(), "Lock")
    assert call("Checkpoint", os.getpid()) == NOT_SUPPORTED


@own_process
def test_a_driver_before_570_offers_no_checkpoints(state):
    mock.create(state, "A100@565")
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    for version in (12070, 12080):
        driver.cuGetProcAddress(b"cuCheckpointProcessLock", ctypes.byref(address), version, ctypes.c_uint64())
        assert not address
    assert driver.cuCheckpointProcessLock(os.getpid(), None) == NOT_SUPPORTED
    nvml.nvmlInit()
    assert nvml.nvmlSystemGetDriverVersion().startswith("565.")
    with pytest.raises(BadInput, match="end with @565 or @570"):
        mock.create(state, "A100@1")


@pytest.mark.parametrize(
    ("step", "during", "after"), [("Checkpoint", CHECKPOINTING, CHECKPOINTED), ("Restore", RESTORING, LOCKED)]
)
@own_process
def test_a_copy_goes_on_when_its_caller_is_killed(state, step, during, after):
    notebook = Notebook(state)
    do(notebook.pid, *STEPS[: STEPS.index(step)])
    mock_faults.inject(state, 0, f"{step.lower()}-hang")
    caller = forked(lambda: (cu.cuInit(0), do(notebook.pid, step)))
    until(lambda: state_of(notebook.pid) == during and card()[1] == [notebook.pid])
    os.kill(caller, signal.SIGKILL)
    os.waitpid(caller, 0)
    assert (call("Unlock", notebook.pid), state_of(notebook.pid)) == (ILLEGAL_STATE, during)
    mock_faults.inject(state, 0, "recover")
    until(lambda: state_of(notebook.pid) == after)


@own_process
def test_a_call_returns_when_its_target_dies(state):
    notebook = Notebook(state)
    start()
    do(notebook.pid, "Lock")
    mock_faults.inject(state, 0, "checkpoint-hang")
    result = in_thread(lambda: call("Checkpoint", notebook.pid))
    until(lambda: state_of(notebook.pid) == CHECKPOINTING)
    notebook.process.kill()
    assert result.result() == OPERATING_SYSTEM


@pytest.mark.parametrize(
    ("fault", "step", "after"),
    [
        ("checkpoint-fail", "Checkpoint", LOCKED),
        ("checkpoint-break", "Checkpoint", FAILED),
        ("restore-fail", "Restore", CHECKPOINTED),
    ],
)
@own_process
def test_a_fault_fails_its_step(state, fault, step, after):
    start()
    mock_faults.inject(state, 0, fault)
    do(os.getpid(), *STEPS[: STEPS.index(step)])
    assert call(step, os.getpid()) != 0
    assert state_of(os.getpid()) == after


@own_process
def test_a_hung_call_does_nothing_until_the_gpu_recovers(state):
    start()
    mock_faults.inject(state, 0, "call-hang")
    result = in_thread(lambda: call("Lock", os.getpid()))
    assert not wait([result], timeout=0.1).done
    ok(cu.cuMemGetInfo())
    mock_faults.inject(state, 0, "recover")
    assert result.result() == 0


@own_process
def test_the_notebook_notices_a_restore_that_corrupts_its_data(state):
    notebook = Notebook(state)
    ok(cu.cuInit(0))
    mock_faults.inject(state, 0, "restore-corrupt")
    do(notebook.pid, *STEPS)
    assert (notebook.burst(), notebook.process.wait()) == ("corrupted", 1)


@own_process
def test_a_full_image_is_as_large_as_the_memory_that_it_stands_for(state):
    mock.create(state, "T4", costs=INSTANT)
    start()
    mock_faults.inject(state, 0, "full-image")
    before = psutil.Process().memory_info().rss
    do(os.getpid(), "Lock", "Checkpoint")
    assert psutil.Process().memory_info().rss - before >= 100 * MIB


@pytest.mark.long
@own_process
def test_a_slow_cuinit_takes_seconds(state):
    mock_faults.inject(state, 0, "slow-init")
    began = time.monotonic()
    ok(cu.cuInit(0))
    assert time.monotonic() - began > 2


@own_process
def test_the_notebook_works_on_a_signal_and_ends_on_sigterm_while_its_call_waits(state):
    notebook = Notebook(state)
    notebook.process.send_signal(signal.SIGUSR1)
    assert [notebook.event(), notebook.event()] == ["starting", "burst"]
    do(notebook.pid, "Lock")
    notebook.process.send_signal(signal.SIGUSR1)
    assert notebook.event() == "starting"
    notebook.process.terminate()
    assert notebook.process.wait() == 0


@own_process
def test_the_notebook_works_on_a_schedule_for_so_many_bursts(state):
    notebook = Notebook(state, "1Mi", "--every", "0.01", "--bursts", "2")
    assert [json.loads(line)["event"] for line in notebook.process.stdout] == ["starting", "burst"] * 2
    assert notebook.process.wait() == 0
