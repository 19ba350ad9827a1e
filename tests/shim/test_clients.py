"""Public clients that know nothing of gpuslice, each in a slice under the real agent and shim."""

import subprocess
import sys

import pytest

from gpuslice.selftest.cuda import KERNELS
from tests.shim.machine import CONTEXT, GIB, GPUS, MIB, Puppet, eventually, refused

pytestmark = pytest.mark.slow

# Each program prints one line of JSON, and then keeps its memory until the test ends.
PRELUDE = """
import json, sys

GIB = 1 << 30

def refusal(allocate):
    try:
        allocate()
    except Exception as error:
        return str(error)

def answer(**value):
    print(json.dumps({"value": value}), flush=True)
    sys.stdin.read()
"""

NUMBA = """
import numpy as np
from numba import cuda

@cuda.jit
def increment(values):
    values[cuda.grid(1) % values.size] += 1

assert cuda.to_device(np.arange(4)).copy_to_host().tolist() == [0, 1, 2, 3]
values = cuda.device_array(GIB, np.uint8)
for _ in range(4000):
    increment[256, 256](values)
cuda.synchronize()
answer(
    total=cuda.current_context().get_memory_info().total,
    refusal=refusal(lambda: cuda.device_array(GIB, np.uint8)),
)
"""

CUDA_CORE = f"""
import numpy as np
from cuda.bindings import driver
from cuda.core import Device, LaunchConfig, ObjectCode, launch

device = Device()
device.set_current()
stream = device.create_stream()
values = device.allocate(GIB, stream=stream)
spin = ObjectCode.from_ptx({KERNELS.read_bytes()!r}).get_kernel("spin")
for _ in range(20):
    launch(stream, LaunchConfig(grid=1, block=1), spin, np.uint64(5_000_000))
stream.sync()
answer(total=driver.cuMemGetInfo()[2], refusal=refusal(lambda: device.allocate(GIB, stream=stream)))
"""

NVITOP = """
from nvitop import Device

(device,) = [device for device in Device.all() if device.uuid() == sys.argv[1]]
snapshot = device.as_snapshot()
answer(
    total=snapshot.memory_total,
    used=snapshot.memory_used,
    processes=[[pid, process.gpu_memory()] for pid, process in device.processes().items()],
)
"""


def client(machine, slice_id, program, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *arguments]
    return Puppet(machine.start(command, machine.environment(slice_id)))


@pytest.mark.parametrize(
    ("program", "seconds"), [(NUMBA, 0.02), (CUDA_CORE, 0.1)], ids=["numba-cuda", "cuda.core"]
)
def test_a_client_sees_its_slice_is_refused_beyond_it_and_is_charged_for_its_kernels(
    machine, program, seconds
):
    name = machine.add(memory=2 * GIB)
    process = client(machine, name, program)
    seen = process.receive()
    assert seen["total"] == 2 * GIB
    assert "CUDA_ERROR_OUT_OF_MEMORY" in seen["refusal"]
    assert CONTEXT + GIB <= machine.held(process) <= CONTEXT + GIB + 64 * MIB
    assert machine.busy(process) == pytest.approx(seconds, rel=0.01)
    eventually(lambda: machine.use(name).busy_ns > seconds * 1e9 / 4)


def test_nvitop_shows_the_slices_memory_and_its_process(machine):
    name = machine.add(memory=2 * GIB)
    tenant = machine.puppet(name)
    tenant("alloc(GIB)")
    with refused():
        tenant("alloc(GIB)")
    held = machine.held(tenant)
    seen = client(machine, name, NVITOP, GPUS[0].uuid).receive()
    assert seen == {"total": 2 * GIB, "used": held, "processes": [[tenant.pid, held]]}

    command = [sys.executable, "-m", "nvitop", "--once", "--only", "0"]
    screen = subprocess.run(
        command, env=machine.environment(name), capture_output=True, text=True, check=True
    )
    assert f"{held // MIB}MiB / 2048MiB" in screen.stdout
