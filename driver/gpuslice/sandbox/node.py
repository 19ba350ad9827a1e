"""Runs a real node, as process 1 of new namespaces that keeps containerd and kubelet running.

It shares the host's root file system, with its own /run, /var/lib, /var/log and /sys laid over it. All of
its mounts, links and processes go when it does.
"""

import ctypes
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuslice.sandbox import cgroups, network, node_files
from gpuslice.sandbox.node_files import CONTAINERD_SOCKET, INSIDE
from gpuslice.sandbox.processes import Processes
from gpuslice.sandbox.state import Plan, State

_NEW_CGROUP, _NEW_NETWORK = 0x02000000, 0x40000000
# kubelet writes these machine-wide settings unless it reads its own values there, so it is shown copies.
_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def command(state: State, number: int) -> list[str]:
    namespaces = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
    return [*namespaces, sys.executable, "-m", __name__, str(state.directory), str(number)]


def _boot(state: State, number: int) -> NoReturn:
    if os.getpid() != 1:
        sys.exit("A node rearranges its mounts, so it runs only in the namespaces that `command` makes.")
    plan = state.read()
    name = plan.node_names[number - 1]
    socket.sethostname(name)
    _join_network(number)
    groups = {parent.hierarchy: cgroups.join(parent, plan.cgroup(name)) for parent in plan.cgroup_parents}
    _libc("unshare", _NEW_CGROUP)
    if "" in groups:
        cgroups.delegate_controllers(groups[""])
    _mount_all(state, plan, name, groups)

    folders = [INSIDE / "kubernetes", INSIDE / "runtime/bin", INSIDE / "containerd"]
    env = {"PATH": ":".join([*map(str, folders), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])}
    os.environ["PATH"] = env["PATH"]
    env |= {name: os.environ[name] for name in ("GOGC", "GOMAXPROCS") if name in os.environ}
    with Processes(Path("/var/log")) as services:
        services.start("containerd", ["containerd", f"--config={INSIDE}/config/containerd.toml"], env=env)
        services.wait_for(CONTAINERD_SOCKET.exists, "containerd")
        load = ["ctr", "--namespace=k8s.io", "images", "import", f"{INSIDE}/image.tar"]
        subprocess.run(load, env=env, check=True)
        services.start("kubelet", node_files.kubelet_command(name, number), env=env)
        while True:
            time.sleep(1)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:  # Orphans are ours to bury.
                    pass
            for service in services.revive():
                print(f"{service} ended, and was started again", flush=True)


def _join_network(number: int) -> None:
    with Path("/proc/self/ns/net").open() as hub:
        _libc("unshare", _NEW_NETWORK)
        with Path("/proc/self/ns/net").open() as own:
            _libc("setns", hub.fileno(), _NEW_NETWORK)
            network.wire_hub_end(number, own.fileno())
            _libc("setns", own.fileno(), _NEW_NETWORK)
    network.wire_node_end(number)


def _mount_all(state: State, plan: Plan, name: str, groups: dict[str, Path]) -> None:
    """Lays the node's mounts over the host's.

    All sources are gathered before any is put in place, since a mount may cover the originals.
    """
    folder = state.node(name)
    run = folder / "run"
    _mount("tmpfs", run, "-t", "tmpfs", "-o", "mode=755")
    (run / "cdi").mkdir()
    inside = run / INSIDE.name
    shown = {**plan.programs, "config": str(folder / "config"), "image.tar": str(state.image)}
    for part, source in shown.items():
        _mount(source, inside / part, "--bind", "-o", "ro")
    for part in ("lib", "log"):
        (folder / part).mkdir(exist_ok=True)
        _mount(folder / part, inside / part, "--bind")
    if _file_system(folder) == "overlayfs":  # As in a container. Overlays cannot be kept on one.
        _mount("tmpfs", inside / "lib", "-t", "tmpfs", "-o", "mode=755")

    if "" not in groups:
        _mount("tmpfs", inside / "cgroup", "-t", "tmpfs", "-o", "mode=755")
    for hierarchy, path in groups.items():
        _mount(path, inside / "cgroup" / hierarchy, "--bind")
        for controller in hierarchy.split(",") if "," in hierarchy else ():
            (inside / "cgroup" / controller).symlink_to(hierarchy)
    for setting, value in _SETTINGS.items():
        if (real := Path("/proc/sys", setting)).exists():
            (inside / real.name).write_text(f"{value}\n")
            _mount(inside / real.name, real, "--bind")
    if plan.node_memory:
        real, total = Path("/proc/meminfo"), f"MemTotal: {plan.node_memory >> 10} kB"
        (inside / real.name).write_text(re.sub("MemTotal:.*", total, real.read_text()))
        _mount(inside / real.name, real, "--bind")

    _mount(run, Path("/run"), "--move")
    subprocess.run(["umount", "--no-mtab", "--lazy", "/sys"], check=True)
    _mount("sysfs", Path("/sys"), "-t", "sysfs", "-o", "ro")
    _mount(INSIDE / "cgroup", cgroups.ROOT, "--move")
    for part in ("lib", "log"):
        _mount(INSIDE / part, Path("/var", part), "--move")
    if (resolver := Path("/etc/resolv.conf")).exists():  # Out of reach, so a pull would fail only slowly.
        _mount("/dev/null", resolver, "--bind")
    subprocess.run(["mount", "--no-mtab", "--make-rshared", "/"], check=True)


def _mount(source: str | Path, target: Path, *options: str) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch() if Path(source).is_file() else target.mkdir()
    subprocess.run(["mount", "--no-mtab", *options, source, target], check=True)


def _file_system(path: Path) -> str:
    return subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True).strip()


def _libc(function: str, *arguments: int) -> None:
    """Calls a function of libc that Python's `os` has only from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    _boot(State(Path(sys.argv[1])), int(sys.argv[2]))
