"""Injects faults into a mock GPU, and clears them. Only NVML and the checkpoint calls notice them."""

import fcntl
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.gpu import mock

# Each is a bit of one word, in this order.
_CHECKPOINT_FAULTS = (
    "call-hang",
    "checkpoint-hang",
    "checkpoint-fail",
    "checkpoint-break",
    "restore-hang",
    "restore-fail",
    "restore-corrupt",
    "slow-init",
    "full-image",
)
FAULTS = (
    f"xid=NUMBER, ecc, ecc-corrected, lost, hang, exclusive, prohibited, {', '.join(_CHECKPOINT_FAULTS)} "
    "or recover"
)

# `struct faults` in native/mock/device.h: these counters, a ring of events, the compute mode, the GPU
# instance of each event, and the faults of the checkpoint calls.
_AT = mock.FILE_SIZE - 4096
_COUNTERS = struct.Struct("=6I")
_EVENT = struct.Struct("=2I")
_WORD = struct.Struct("=I")
_KEPT_EVENTS = 64
_MODE_AT = _AT + _COUNTERS.size + _KEPT_EVENTS * _EVENT.size
_INSTANCES_AT = _MODE_AT + _WORD.size
_CHECKPOINT_AT = _INSTANCES_AT + _KEPT_EVENTS * _WORD.size
_COMPUTE_MODES = {"recover": 0, "prohibited": 2, "exclusive": 3}
_CORRECTED_ECC, _UNCORRECTED_ECC, _XID = 1, 2, 8
_RESET = 1
# After these the driver asks for a reset. Any other Xid is an event and no more.
_LASTING_XIDS = {48, 62, 64, 74, 79, 95, 119, 120}


@dataclass
class _Counters:
    lost: int
    hung: int
    recovery_action: int
    corrected: int
    uncorrected: int
    events: int


def inject(state: Path, index: int, fault: str, gpu_instance: int | None = None) -> None:
    """Gives a GPU one of `FAULTS`. Faults add up, and last until `recover`, which is like a reset.

    An Xid can be put down to one `gpu_instance` of a card in MIG mode.
    """
    path = state / f"gpu-{index}"
    if gpu_instance is not None:
        if not fault.startswith("xid="):
            raise BadInput(f"only an Xid can be a MIG instance's own: give {fault[:80]!r} to {path.name}")
        if not (state / f"{path.name}-mig-{gpu_instance - 1}").exists():
            raise BadInput(f"{path.name} has no GPU instance {gpu_instance}: see its node's ResourceSlice")
    try:
        with path.open("r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != mock.FILE_SIZE:
                raise BadInput(f"{path} is not a mock GPU: give the folder of the agent's mock GPUs")
            fcntl.flock(file, fcntl.LOCK_EX)
            counters = _Counters(*_COUNTERS.unpack(os.pread(file.fileno(), _COUNTERS.size, _AT)))
            if event := _apply(fault, counters):
                slot = counters.events % _KEPT_EVENTS
                os.pwrite(file.fileno(), _EVENT.pack(*event), _AT + _COUNTERS.size + slot * _EVENT.size)
                os.pwrite(file.fileno(), _WORD.pack(gpu_instance or 0), _INSTANCES_AT + slot * _WORD.size)
                counters.events += 1
            if fault in _COMPUTE_MODES:
                os.pwrite(file.fileno(), _WORD.pack(_COMPUTE_MODES[fault]), _MODE_AT)
            if fault in _CHECKPOINT_FAULTS or fault == "recover":
                (bits,) = _WORD.unpack(os.pread(file.fileno(), _WORD.size, _CHECKPOINT_AT))
                bits = 0 if fault == "recover" else bits | 1 << _CHECKPOINT_FAULTS.index(fault)
                os.pwrite(file.fileno(), _WORD.pack(bits), _CHECKPOINT_AT)
            os.pwrite(file.fileno(), _COUNTERS.pack(*vars(counters).values()), _AT)
    except (FileNotFoundError, NotADirectoryError):
        there = ", ".join(sorted(each.name for each in state.glob("gpu-*") if "-mig-" not in each.name))
        fix = f"choose from {there}" if there else "run this in the agent's container, or give --mock-state"
        raise BadInput(f"{state} holds no mock {path.name}: {fix}") from None
    except OSError as error:
        raise GpusliceError(f"cannot write to {path}: {error.strerror}") from error


def _apply(fault: str, counters: _Counters) -> tuple[int, int] | None:
    """Changes the counters for a fault, and returns the event that goes with it, if any."""
    if xid := re.fullmatch(r"xid=([0-9]{1,4})", fault):
        if int(xid[1]) in _LASTING_XIDS:
            counters.recovery_action = _RESET
        return _XID, int(xid[1])
    match fault:
        case "ecc":
            counters.uncorrected += 1
            counters.recovery_action = _RESET
            return _UNCORRECTED_ECC, 0
        case "ecc-corrected":
            counters.corrected += 1
            return _CORRECTED_ECC, 0
        case "lost":
            counters.lost = 1
        case "hang":
            counters.hung = 1
        case "recover":
            counters.lost = counters.hung = counters.recovery_action = 0
            counters.corrected = counters.uncorrected = 0
        case _ if fault not in (*_COMPUTE_MODES, *_CHECKPOINT_FAULTS):
            raise BadInput(f"{fault[:80]!r} is not a fault: write {FAULTS}")
    return None
