"""The mock NVML, through NVIDIA's own nvidia-ml-py."""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB
from gpuslice.gpu import mock, mock_record
from gpuslice.gpu.mock_spec import DRIVER_VERSION, PROFILES, Costs
from tests.mock.bindings import FOREVER, busy_ms, forked, near, ok, own_process, spin, start, until

A100 = PROFILES["A100"]


def handles():
    nvml.nvmlInit()
    return [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]


def running(handle):
    return {
        process.pid: process.usedGpuMemory for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    }


@own_process
def test_it_describes_each_card_as_its_profile_does(state):
    gpus = mock.create(state, "T4,L4,A100,9xH100")
    for gpu, handle in zip(gpus, handles(), strict=True):
        assert nvml.nvmlDeviceGetUUID(handle) == gpu.uuid
        assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)) == gpu.index
        assert nvml.nvmlDeviceGetName(handle) == gpu.profile.product_name
        assert nvml.nvmlDeviceGetCudaComputeCapability(handle) == gpu.profile.compute_capability
        assert nvml.nvmlDeviceGetArchitecture(handle) == getattr(
            nvml, f"NVML_DEVICE_ARCH_{gpu.profile.architecture.upper()}"
        )
        assert nvml.nvmlDeviceGetPciInfo(handle).busId.lower() == f"0000{gpu.pci_address}"
        assert list(nvml.nvmlDeviceGetMemoryAffinity(handle, 1, 0)) == [1 << gpu.numa_node]
    assert nvml.nvmlSystemGetDriverVersion() == DRIVER_VERSION


@own_process
def test_it_fails_as_nvml_does(state):
    first, _ = handles()
    with pytest.raises(nvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceGetHandleByIndex(2)
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetHandleByUUID("GPU-other")
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetFanSpeed(first)
    nvml.nvmlShutdown()
    with pytest.raises(nvml.NVMLError_Uninitialized):
        nvml.nvmlDeviceGetName(first)
    mock.activate(state / "nothing")
    with pytest.raises(nvml.NVMLError_DriverNotLoaded):
        nvml.nvmlInit()


@own_process
def test_memory_and_processes_follow_cuda(state):
    first, second = handles()
    start()
    ok(cu.cuMemAlloc(GIB))
    used = GIB + A100.context_cost
    old, new = nvml.nvmlDeviceGetMemoryInfo(first), nvml.nvmlDeviceGetMemoryInfo(first, nvml.nvmlMemory_v2)
    assert (old.total, old.used, old.free) == (A100.memory, used + A100.reserved, A100.usable - used)
    assert (new.total, new.reserved, new.used, new.free) == (A100.memory, A100.reserved, used, old.free)
    assert (running(first), running(second)) == ({os.getpid(): used}, {})
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert running(first) == {}


@own_process
def test_managed_memory_fills_the_card_but_is_no_processs_and_gives_way(state):
    first, _ = handles()
    start()
    managed = ok(cu.cuMemAllocManaged(GIB, 1))
    assert nvml.nvmlDeviceGetMemoryInfo(first).free == A100.usable - A100.context_cost - GIB
    assert running(first) == {os.getpid(): A100.context_cost}
    ok(cu.cuMemFree(managed))
    assert nvml.nvmlDeviceGetMemoryInfo(first).free == A100.usable - A100.context_cost
    ok(cu.cuMemAllocManaged(100 * GIB, 1))
    assert ok(cu.cuMemGetInfo())[0] == 0
    ok(cu.cuMemAlloc(70 * GIB))


@own_process
def test_utilisation_is_the_busy_part_of_the_last_second(state):
    first, second = handles()
    start()
    ok(spin(3_600_000))
    time.sleep(0.2)
    before = time.monotonic() - mock_record.read(state).turns[0].start
    device = nvml.nvmlDeviceGetUtilizationRates(first).gpu
    after = time.monotonic() - mock_record.read(state).turns[0].start
    assert min(100 * before - 1, 100) <= device <= 100 * after + 1
    assert nvml.nvmlDeviceGetUtilizationRates(second).gpu == 0
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetProcessUtilization(second, 0)


def samples(handle, last_seen=0):
    try:
        return nvml.nvmlDeviceGetProcessUtilization(handle, last_seen)
    except nvml.NVMLError_NotFound:
        return []


def outside_cuda(verb, ms):
    assert getattr(ctypes.CDLL("libcuda.so.1"), f"gpusliceMock{verb}")(ctypes.c_uint64(ms * 10**6)) == 0


@own_process
def test_a_processs_utilisation_comes_late_in_samples_of_a_fixed_period(state):
    first, _ = handles()
    start()
    ok(spin(FOREVER))
    while len(seen := samples(first)) < 4:
        assert all(sample.timeStamp / 1e6 <= time.time() - A100.costs.sample_delay / 1e9 for sample in seen)
    assert {b.timeStamp - a.timeStamp for a, b in itertools.pairwise(seen)} == {166_667}
    assert {(sample.pid, sample.smUtil) for sample in seen[1:]} == {(os.getpid(), 100)}
    assert samples(first, seen[1].timeStamp)[0].timeStamp == seen[2].timeStamp


@own_process
def test_use_that_rounds_to_no_percent_gives_no_sample(state):
    first, _ = handles()
    forked(lambda: (outside_cuda("Decode", FOREVER), signal.pause()))
    start()
    ok(spin(0.5))
    ok(cu.cuCtxSynchronize())
    ended = time.time()
    until(lambda: samples(first, round((ended + 0.2) * 1e6)))
    assert os.getpid() not in {sample.pid for sample in samples(first)}


@own_process
def test_listing_processes_is_slow(state):
    mock.create(state, "A100", costs=Costs(process_query=100_000_000))
    (handle,) = handles()
    before = time.monotonic()
    assert running(handle) == {}
    assert time.monotonic() - before >= 0.1


@own_process
def test_drawing_takes_gpu_time_and_is_listed_as_graphics(state):
    first, _ = handles()
    outside_cuda("Draw", 50)
    until(lambda: busy_ms(state) == near(50))
    until(lambda: sum(sample.smUtil for sample in samples(first)) >= 29)
    assert [process.pid for process in nvml.nvmlDeviceGetGraphicsRunningProcesses(first)] == [os.getpid()]
    assert running(first) == {}
    start()
    (drawing,) = nvml.nvmlDeviceGetGraphicsRunningProcesses(first)
    assert running(first) == {os.getpid(): drawing.usedGpuMemory}


@pytest.mark.parametrize(("verb", "expected"), [("Encode", (0, 100, 0)), ("Decode", (0, 0, 100))])
@own_process
def test_video_shows_only_in_its_own_figures_and_ends_with_its_process(state, verb, expected):
    first, _ = handles()
    pid = forked(lambda: (outside_cuda(verb, FOREVER), signal.pause()))
    until(lambda: (pid, *expected) in {(s.pid, s.smUtil, s.encUtil, s.decUtil) for s in samples(first)})
    engine = getattr(nvml, f"nvmlDeviceGet{verb}rUtilization")
    assert (engine(first)[0] > 0, busy_ms(state)) == (True, 0)
    os.kill(pid, signal.SIGKILL)
    until(lambda: engine(first)[0] == 0)


@own_process
def test_nvlinks_lead_to_a_bridged_neighbour_or_to_a_switch(state):
    mock.create(state, "3xA100,H100,T4")
    first, second, odd, hopper, t4 = handles()
    assert nvml.nvmlDeviceGetNvLinkRemotePciInfo(first, 11).busId == nvml.nvmlDeviceGetPciInfo(second).busId
    assert [nvml.nvmlDeviceGetNvLinkState(handle, 0) for handle in (second, odd, hopper)] == [1, 0, 1]
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(hopper, 17) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetNvLinkState(t4, 0)
    levels = [nvml.nvmlDeviceGetTopologyCommonAncestor(first, other) for other in (second, odd, t4)]
    assert levels == [nvml.NVML_TOPOLOGY_HOSTBRIDGE, nvml.NVML_TOPOLOGY_NODE, nvml.NVML_TOPOLOGY_SYSTEM]


@own_process
def test_mig_instances_have_memory_of_their_own(state):
    instances = mock.create(state, "A100:3g.40gb+1g.10gb,A100")[0].instances
    card, whole = handles()
    assert (nvml.nvmlDeviceGetMigMode(card), nvml.nvmlDeviceGetMigMode(whole)) == ([1, 1], [0, 0])
    large, small = (nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index) for index in (0, 1))
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, 2)
    assert nvml.nvmlDeviceGetUUID(small) == instances[1].uuid
    assert nvml.nvmlDeviceGetAttributes(large).gpuInstanceSliceCount == 3
    os.environ["CUDA_VISIBLE_DEVICES"] = instances[1].uuid
    start()
    assert cu.cuMemAlloc(10 * GIB)[0] == 2
    assert (running(large), list(running(small))) == ({}, [os.getpid()])
    (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(card)
    assert process.gpuInstanceId == nvml.nvmlDeviceGetGpuInstanceId(small)


@pytest.mark.skipif(
    subprocess.run(["unshare", "-rpf", "true"], capture_output=True).returncode != 0,
    reason="needs user and pid namespaces",
)
@own_process
def test_clients_that_are_each_pid_1_are_told_apart_and_shown_with_our_pids(state):
    command = ["unshare", "-rpf", "--kill-child", sys.executable, "-m", "gpuslice.selftest.workload"]
    first, _ = handles()
    containers = [
        subprocess.Popen([*command, "allocate", size, "--hold", "60"], env=mock.environment(state), stdout=-1)
        for size in ("1Gi", "2Gi")
    ]
    try:
        for container in containers:
            assert any(json.loads(line)["event"] == "holding" for line in container.stdout)
        pids = [int(subprocess.check_output(["pgrep", "-P", str(container.pid)])) for container in containers]
        assert running(first) == {pids[0]: GIB + A100.context_cost, pids[1]: 2 * GIB + A100.context_cost}
    finally:
        for container in containers:
            container.kill()
