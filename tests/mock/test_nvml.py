"""The mock NVML, through NVIDIA's own nvidia-ml-py."""

import json
import os
import subprocess
import sys
import time

import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB
from gpuslice.gpu import mock, mock_record
from gpuslice.gpu.mock_spec import DRIVER_VERSION, PROFILES
from tests.mock.bindings import ok, own_process, spin, start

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
def test_utilisation_is_the_busy_part_of_the_last_second(state):
    first, second = handles()
    start()
    ok(spin(3_600_000))
    time.sleep(0.2)
    before = time.monotonic() - mock_record.read(state).turns[0].start
    device = nvml.nvmlDeviceGetUtilizationRates(first).gpu
    after = time.monotonic() - mock_record.read(state).turns[0].start
    assert min(100 * before - 1, 100) <= device <= 100 * after + 1
    (sample,) = nvml.nvmlDeviceGetProcessUtilization(first, 0)
    assert (sample.pid, sample.smUtil >= device) == (os.getpid(), True)
    assert nvml.nvmlDeviceGetUtilizationRates(second).gpu == 0
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetProcessUtilization(second, 0)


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
