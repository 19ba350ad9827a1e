"""A host's file system as the plugin sees it, and the stand-in for NVIDIA's toolkit."""

import json
import sys
from pathlib import Path

LIBCUDA = "usr/lib64/libcuda.so.580.65.06"
NVIDIA_RUNTIME = "/usr/bin/nvidia-container-runtime"
NVIDIA_CONFIG = "/etc/nvidia-container-runtime/config.toml"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
CLOSED = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
CRI = {1: "cri", 2: '"io.containerd.grpc.v1.cri"', 3: '"io.containerd.cri.v1.runtime"'}


def write(root, files):
    """Each has its text, or as a `Path`, where it links to."""
    for name, content in files.items():
        path = Path(f"{root}/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_text(content)


def containerd_file(version, *, default=None, imports=(), section=None, **programs):
    """`section` is the version whose name for the CRI plugin it uses."""
    table = f"plugins.{CRI[section or version]}.containerd"
    lines = [f"version = {version}" if version else "", f"imports = {json.dumps(list(imports))}"]
    lines += [f"[{table}]", f'default_runtime_name = "{default}"'] if default else []
    for name, program in programs.items():
        lines += [f"[{table}.runtimes.{name}]", 'runtime_type = "io.containerd.runc.v2"']
        lines += [f"[{table}.runtimes.{name}.options]", f'BinaryName = "{program}"']
    return "\n".join(lines) + "\n"


def install_toolkit(directory, devices):
    """`devices` has the files under /dev of each UUID."""
    script = f"#!{sys.executable}\n{Path(__file__).with_name('toolkit.py').read_text()}"
    write(directory, {"nvidia-ctk": script, "nvidia-cdi-hook": script, "devices.json": json.dumps(devices)})
    for name in ("nvidia-ctk", "nvidia-cdi-hook"):
        (directory / name).chmod(0o755)
