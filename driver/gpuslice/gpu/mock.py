"""Sets up mock GPUs, and points processes at them.

A node's mock GPUs are a directory with one file for each, which stands in for its device node. A process sees
the GPUs whose files it finds. `mock_spec` has the facts of each model, and `mock_record` says who kept a GPU
busy.
"""

import ctypes
import fcntl
import os
import struct
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import astuple

from gpuslice import files
from gpuslice.api.errors import GpusliceError
from gpuslice.gpu.mock_files import FACTS, FORMAT, library, read_head
from gpuslice.gpu.mock_spec import Costs, MigInstance, MockGpu, parse

LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
DEFAULT_STATE = Path("/run/gpuslice-mock")
STATE_VARIABLE = "GPUSLICE_MOCK_STATE"
TAG_VARIABLE = "GPUSLICE_MOCK_TAG"  # a process's name in the record; by default, its host name

FILE_SIZE = 40 << 20
# `struct checkpoint_costs` in native/mock/device.h, which are the last fields of `Costs`.
_CHECKPOINT_FIELDS = 3
_CHECKPOINT_COSTS_AT = FILE_SIZE - 2048
_NVML_ARCHITECTURES = {"Turing": 6, "Ampere": 7, "Ada": 8, "Hopper": 9}


def create(state: Path, spec: str, *, seed: str = "", costs: Costs | None = None) -> tuple[MockGpu, ...]:
    """Makes `state` hold the GPUs of `spec`, with `costs` in place of their models' own if given.

    Idempotent, and safe to call from several processes at once: a GPU that is already there keeps its
    clients and its record. All callers for one node must pass the same `seed`.
    """
    gpus = parse(spec, seed)
    wanted = {
        _file_name(gpu, instance): _facts(gpu, instance, costs or gpu.profile.costs)
        for gpu in gpus
        for instance in (None, *gpu.instances)
    }
    try:
        state.mkdir(parents=True, exist_ok=True)
        with locked(state):
            for path in state.iterdir():
                if (
                    path.name not in wanted
                    and path.match("gpu-*")
                    and read_head(path).startswith(FORMAT[:-1])
                ):
                    path.unlink()
            for name, facts in wanted.items():
                if read_head(state / name) != facts:
                    _write_device(state / name, facts)
            for gpu in gpus:
                _write_checkpoint_costs(state / _file_name(gpu, None), costs or gpu.profile.costs)
                _write_sysfs(sysfs(state), gpu)
    except OSError as error:
        raise GpusliceError(
            f"cannot keep mock GPUs in {state}: {error.strerror}; choose a directory you may write to"
        ) from error
    return gpus


def environment(state: Path, base: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns `base`, by default our own environment, changed so that a child's driver is the mock."""
    variables = dict(os.environ if base is None else base)
    search_path = filter(None, (str(library("libcuda.so.1").parent), variables.get("LD_LIBRARY_PATH")))
    return variables | {STATE_VARIABLE: str(state.absolute()), "LD_LIBRARY_PATH": ":".join(search_path)}


def activate(state: Path) -> None:
    """Makes this process's `pynvml` see the GPUs in `state`, from its next `nvmlInit` on."""
    os.environ[STATE_VARIABLE] = str(state.absolute())
    # The loader answers a later request for this name with the library that it already has.
    ctypes.CDLL(str(library("libnvidia-ml.so.1")))


def sysfs(state: Path) -> Path:
    """Returns the stand-in for /sys, where `bus/pci/devices/<address>` leads through a card's PCIe root."""
    return state / "sys"


def _file_name(gpu: MockGpu, instance: MigInstance | None) -> str:
    return f"gpu-{gpu.index}" if instance is None else f"gpu-{gpu.index}-mig-{instance.index}"


def _facts(gpu: MockGpu, instance: MigInstance | None, costs: Costs) -> bytes:
    profile = gpu.profile
    # The record is in monotonic time, so a file from before a reboot must not match.
    boot = uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return FACTS.pack(
        FORMAT,
        boot.bytes,
        uuid.UUID((instance or gpu).uuid[4:]).bytes,
        (profile.product_name + (f" MIG {instance.profile}" if instance else "")).encode(),
        gpu.driver_version.encode(),
        instance.memory if instance else profile.memory,
        0 if instance else profile.reserved,
        profile.context_cost * (instance.slices if instance else 7) // 7 >> 21 << 21,
        *astuple(costs)[:-_CHECKPOINT_FIELDS],
        gpu.cuda_version,
        gpu.index,
        *profile.compute_capability,
        _NVML_ARCHITECTURES[profile.architecture],
        profile.multiprocessors // 7 * instance.slices if instance else profile.multiprocessors,
        profile.threads_per_multiprocessor,
        gpu.bus,
        gpu.root_bus,
        gpu.numa_node,
        profile.nvlinks,
        profile.nvswitch,
        0 if gpu.nvlink_peer is None else gpu.bus + gpu.nvlink_peer - gpu.index,
        profile.mig,
        bool(gpu.instances),
        instance.index if instance else -1,
        instance.slices if instance else 0,
    )


def _write_device(path: Path, facts: bytes) -> None:
    with files.replacing(path, mode=0o666) as file:  # as NVIDIA's device nodes are
        file.write(facts)
        file.truncate(FILE_SIZE)  # sparse


def _write_checkpoint_costs(path: Path, costs: Costs) -> None:
    """Writes in place, so that a GPU which an earlier release made gains them and keeps its clients."""
    with path.open("r+b") as file:
        file.seek(_CHECKPOINT_COSTS_AT)
        file.write(struct.pack(f"={_CHECKPOINT_FIELDS}Q", *astuple(costs)[-_CHECKPOINT_FIELDS:]))


def _write_sysfs(root: Path, gpu: MockGpu) -> None:
    device = Path("devices", gpu.pcie_root, f"0000:{gpu.root_bus:02x}:01.0", gpu.pci_address)
    link = root / "bus/pci/devices" / gpu.pci_address
    if not link.is_symlink():
        (root / device).mkdir(parents=True, exist_ok=True)
        (root / device / "numa_node").write_text(f"{gpu.numa_node}\n")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("../../.." / device)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Locks the mock GPUs' directory, so that the holder never sees half of those that `create` makes."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
