"""Measures a GPU through the driver API, as `python -m gpuslice.commands.selftest.probe NAME ARG...`.

A probe sets itself up, says `ready`, and waits for a line before it measures, so that several can start
together. Each line brings one `result`, and its words are the measurement's arguments. The probe stays until
its input closes, so that its memory can be seen from outside.
"""

import faulthandler
import itertools
import signal
import struct
import sys
import time
from collections.abc import Callable, Mapping
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from gpuslice.selftest import cuda
from gpuslice.selftest.workload import report

CHUNK = 64 << 20
SHOW_STACKS = signal.SIGUSR1  # On it a probe prints where its threads are, and ends.
# What `torch_probe.state` can do first. It is here so that a caller need not import PyTorch.
RUNTIME_CALLS = (
    "cudaGetDevice",
    "cudaDeviceSynchronize",
    "cudaStreamQuery",
    "cudaMemGetInfo",
    "cudaPointerGetAttributes",
    "cudaMalloc",
    "cudaGraphLaunch",
    "threading.Thread",
)

Result = dict[str, Any]
# Given its arguments, a probe sets up and returns what measures.
Probe = Callable[..., Callable[..., Result]]


def fill(allocate: Callable[[], bool], most: int) -> Result:
    """Takes chunks until one is refused, or it has `most` bytes."""
    granted = 0
    while granted < most and allocate():
        granted += CHUNK
    return {"granted": granted}


def repeat(step: Callable[[], object], seconds: float) -> Result:
    """Returns the steps a second, and the 99th percentile of their time. Each waits for its own work."""
    times = [time.monotonic()]
    while times[-1] < times[0] + seconds:
        step()
        times.append(time.monotonic())
    lengths = sorted(after - before for before, after in itertools.pairwise(times))
    return {"rate": len(lengths) / (times[-1] - times[0]), "p99": lengths[len(lengths) * 99 // 100]}


def serve(probes: Mapping[str, Probe]) -> None:
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS, chain=True)
    name, *arguments = sys.argv[1:]
    measure = probes[name](*arguments)
    report("ready")
    for line in sys.stdin:
        report("result", **measure(*line.split()))


def _pitched() -> None:
    cuda.handle("cuMemAllocPitch", byref(c_size_t()), c_size_t(8000), c_size_t(CHUNK // 8192), 4)


def _virtual() -> None:
    pinned_on_device_0 = struct.pack("=4i16x", 1, 0, 1, 0)
    cuda.handle("cuMemCreate", c_size_t(CHUNK), pinned_on_device_0, c_uint64(0))


def _array() -> None:
    floats = struct.pack("=2Q2I", 4096, CHUNK // 4096 // 4, 0x20, 1)
    cuda.handle("cuArrayCreate", floats)


def _graph() -> None:
    stream, graph = cuda.handle("cuStreamCreate", 1), c_void_p()
    cuda.call("cuStreamBeginCapture", stream, 0)
    cuda.handle("cuMemAllocAsync", c_size_t(CHUNK), stream)
    cuda.call("cuStreamEndCapture", stream, byref(graph))
    cuda.call("cuGraphLaunch", cuda.handle("cuGraphInstantiateWithFlags", graph, c_uint64(0)), stream)
    cuda.call("cuStreamSynchronize", stream)


ALLOCATORS: dict[str, Callable[[], object]] = {
    "plain": lambda: cuda.handle("cuMemAlloc", c_size_t(CHUNK)),
    "pitched": _pitched,
    "managed": lambda: cuda.handle("cuMemAllocManaged", c_size_t(CHUNK), 1),
    "stream-ordered": lambda: cuda.handle("cuMemAllocAsync", c_size_t(CHUNK), None),
    "virtual": _virtual,
    "array": _array,
    "graph": _graph,
}


def sizes() -> Callable[[], Result]:
    import pynvml

    gpu = cuda.Gpu()
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
    return lambda: {"cuda": gpu.memory()[1], "nvml": pynvml.nvmlDeviceGetMemoryInfo(device).total}


def memory(allocator: str, most: str) -> Callable[[], Result]:
    gpu = cuda.Gpu()

    def allocate() -> bool:
        try:
            ALLOCATORS[allocator]()
        except cuda.CudaError as error:
            if error.code != cuda.OUT_OF_MEMORY:
                raise
            return False
        return True

    return lambda: {"offered": gpu.memory()[0]} | fill(allocate, int(most))


def steps(kernels: str, kernel_ms: str, seconds: str) -> Callable[[], Result]:
    gpu = cuda.Gpu()

    def step() -> None:
        for _ in range(int(kernels)):
            gpu.spin(float(kernel_ms) / 1000)
        gpu.synchronize()

    gpu.spin(0)  # the first launch loads the kernel
    gpu.synchronize()
    return lambda: repeat(step, float(seconds))


if __name__ == "__main__":
    serve({"sizes": sizes, "memory": memory, "steps": steps})
