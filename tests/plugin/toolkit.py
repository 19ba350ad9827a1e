"""Stands in for `nvidia-ctk cdi generate`, which needs a real driver: the same flags and shape of spec.

It has the toolkit's awkward ways too. It passes over what is missing with only a warning, writes device
numbers and its own roots into the spec, dates its log, and crashes in libnvidia-sandboxutils.

`devices.json` beside it gives each UUID its files under /dev. A device file holds its major number.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("words", nargs=2, choices=["cdi", "generate"])
parser.add_argument("--mode", choices=["nvml"])
parser.add_argument("--format", choices=["json"], required=True)
parser.add_argument("--device-name-strategy", choices=["uuid"], required=True)
for flag in ("--driver-root", "--dev-root", "--nvidia-cdi-hook-path", "--output"):
    parser.add_argument(flag, type=Path, required=True)
parser.add_argument("--device-id", action="append")
parser.add_argument("--feature-flag", action="append", default=[])
flags = parser.parse_args()
here, dev = Path(__file__).parent, flags.dev_root / "dev"
devices = json.loads((here / "devices.json").read_text())
uuids = flags.device_id or list(devices)


def log(level, message):
    print(f'time="{time.time_ns()}" level={level} msg="{message}"', file=sys.stderr, flush=True)
    if level == "error":
        sys.exit(1)


def crash():
    print(f"free(): invalid pointer\nSIGABRT: abort\nrip 0x{time.time_ns():x}", file=sys.stderr, flush=True)
    os._exit(2)


def nodes(*names):
    for name in names:
        if (dev / name).exists():
            numbers = {"major": int((dev / name).read_text() or 195), "minor": 1}
            yield {"path": f"/dev/{name}", "hostPath": str(dev / name), "permissions": "rwm", **numbers}
        else:
            log("warning", f"Could not locate /dev/{name}")


def hook(*args):
    path = str(flags.nvidia_cdi_hook_path)
    return {"hookName": "createContainer", "path": path, "args": ["nvidia-cdi-hook", *args]}


def edits(names):
    link = hook("create-symlinks", "--link", f"../card1::{dev}/dri/by-path/pci-0000:1a:00.0-card")
    return {"deviceNodes": list(nodes(*names)), "additionalGids": [44], "hooks": [link]}


with (here / "runs").open("a") as runs:
    runs.write(".")
log("info", "Using the driver root")
if not flags.driver_root.is_dir():
    log("error", "failed to initialize NVML")
if "disable-nvsandboxutils" not in flags.feature_flag or (here / "crash").exists():
    crash()
if any(uuid not in devices or (here / f"{uuid}-lost").exists() for uuid in uuids):
    log("error", "error getting device handle")
if (here / "gate").exists():
    (here / "gate").read_text()

mounts = [
    {
        "hostPath": str(path),
        "containerPath": f"/{path.relative_to(flags.driver_root)}",
        "options": ["ro", "rbind"],
    }
    for path in flags.driver_root.glob("usr/lib64/libcuda.so.*")
]
listed = {uuid: devices[uuid] for uuid in uuids}
listed["all"] = [name for names in listed.values() for name in names]
spec = {
    "cdiVersion": "0.7.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": uuid, "containerEdits": edits(names)} for uuid, names in listed.items()],
    "containerEdits": {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": list(nodes("nvidiactl", "nvidia-uvm")),
        "mounts": mounts,
        "hooks": [hook("create-symlinks", "--link", "libcuda.so.1::/usr/lib64/libcuda.so")],
    },
}
flags.output.write_text(json.dumps(spec))
