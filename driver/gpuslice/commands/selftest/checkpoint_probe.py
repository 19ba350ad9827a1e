"""Keeps state on a GPU through the driver API, or checkpoints another process.

It follows the protocol of `probe`.
"""

import ctypes
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p

from gpuslice.commands.selftest.probe import Result, serve
from gpuslice.selftest import cuda
from gpuslice.selftest.notebook import Notebook
from gpuslice.selftest.workload import report

# Calls that the shim has no hook for, since they neither allocate nor launch. The last is found by `dlsym`,
# and the others by `cuGetProcAddress`.
UNHOOKED: dict[str, Callable[[c_void_p], object]] = {
    "cuMemGetAddressRange": lambda address: cuda.handle("cuMemGetAddressRange", byref(c_size_t()), address),
    "cuCtxGetLimit": lambda _: cuda.call("cuCtxGetLimit", byref(c_size_t()), 0),
    "cuCtxGetDevice": lambda _: ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(byref(c_int())),
}


def state(size: str, fill: str) -> Callable[..., Result]:
    """Measures how long the `first` call takes, by default a copy, and then checks the data."""
    gpu = cuda.Gpu()
    notebook, address = Notebook(gpu, int(size), int(fill)), gpu.allocate(8)
    notebook.burst(0)  # The first launch loads the kernel.

    def measure(first: str = "") -> Result:
        began = time.monotonic()
        if first:
            UNHOOKED[first](address)
        returned = time.monotonic() - began
        waited, intact = notebook.burst(0)
        return {"waited": returned if first else waited, "intact": intact}

    return measure


def long_kernel(seconds: str) -> Callable[..., Result]:
    """Says `launched` once a kernel is queued, and then waits for it in the driver if it is told to."""
    gpu = cuda.Gpu()

    def measure(waits: str = "") -> Result:
        gpu.synchronize()
        gpu.spin(float(seconds))
        report("launched")
        if waits:
            gpu.synchronize()
        return {}

    return measure


def caller() -> Callable[..., Result]:
    """Makes one checkpoint call for each line, and gives its code, its time and the state after it."""
    cuda.call("cuInit", 0)  # A restore needs this or persistence mode, which we leave as it is.
    driver = ctypes.CDLL("libcuda.so.1")

    def measure(step: str, pid: str, timeout_ms: str = "0") -> Result:
        arguments = (ctypes.c_uint64 * 8)(int(timeout_ms))
        began, after = time.monotonic(), c_int(-1)
        code = getattr(driver, f"cuCheckpointProcess{step}")(int(pid), arguments)
        seconds = time.monotonic() - began
        driver.cuCheckpointProcessGetState(int(pid), byref(after))
        error = str(cuda.CudaError(f"cuCheckpointProcess{step}", code)) if code else ""
        return {"code": code, "error": error, "seconds": seconds, "state": after.value}

    return measure


if __name__ == "__main__":
    serve({"state": state, "long_kernel": long_kernel, "caller": caller})
