"""Loads NVML from wherever the driver is installed, and turns its errors into ours."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pynvml

from gpuslice.api.errors import GpusliceError
from gpuslice.gpu.roots import resolve

_LIBRARY = "libnvidia-ml.so.1"
_MULTIARCH = f"lib/{platform.machine()}-linux-gnu"
_DIRECTORIES = ("usr/lib64", f"usr/{_MULTIARCH}", "lib64", _MULTIARCH, "usr/lib")

# A thread may set this, to hear of each answer to `optional` or `incidental`: most of what a card is asked.
on_answer: ContextVar[Callable[[], None]] = ContextVar("on_answer", default=lambda: None)


class NvmlError(GpusliceError):
    """The driver is absent, not ready or failing. Trying again later may help."""


def load(driver_root: Path) -> None:
    """Makes this process use the NVML under `driver_root`. Unless called, the loader's own search decides.

    It works because `pynvml` asks for the library by its SONAME, and gets the one already loaded.
    """
    library = find(driver_root)
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise NvmlError(f"cannot load {library}: {error}") from error


def find(driver_root: Path, name: str = _LIBRARY) -> Path:
    for directory in _DIRECTORIES:
        library = resolve(driver_root, f"{directory}/{name}")
        if library.is_file():
            return library
    raise NvmlError(
        f"there is no {name} under the driver root: install NVIDIA's driver, or set the driver root "
        "to / for a host install, /run/nvidia/driver for the GPU Operator, /home/kubernetes/bin/nvidia on GKE"
    )


@contextmanager
def opened() -> Iterator[None]:
    """Holds NVML open, and raises its errors as `NvmlError`.

    Uses nest, and only the outermost is slow: a caller that polls should hold one throughout.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NvmlError(
            f"NVML does not start ({error}): check that NVIDIA's driver is loaded, and nvidia-smi works"
        ) from error
    try:
        yield
    except pynvml.NVMLError as error:
        raise NvmlError(f"an NVML query failed ({error}): check the GPUs with nvidia-smi") from error
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """Returns the query's answer, or None where this GPU or this driver has no such thing."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_NOT_FOUND,
            pynvml.NVML_ERROR_INVALID_ARGUMENT,
        ):
            return None
        raise
    finally:
        on_answer.get()()


def incidental(query: Callable[..., Any], *arguments: object) -> Any:
    """Asks for what a GPU can serve without: any error gives None, unless the GPU is out of order."""
    try:
        return optional(query, *arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None
