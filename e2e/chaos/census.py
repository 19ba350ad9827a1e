"""Finds a sandbox's processes. Only descendants of its supervisor count, so no other can be hit."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuslice.api.errors import GpusliceError

CONTROLLER, PLUGIN, AGENT, KUBELET, API_SERVER = "controller", "plugin", "agent", "kubelet", "kube-apiserver"
OURS = (CONTROLLER, PLUGIN, AGENT)
HELPER = "checkpoint helper"
HUB, NODE = "gpuslice.sandbox.hub", "gpuslice.sandbox.node"
_SUPERVISOR = "gpuslice.sandbox.supervisor"


@dataclass(frozen=True)
class Process:
    program: str
    node: str
    """Empty for the control plane."""
    pid: int
    born: str
    """With the pid, which can be used again, this names it for good."""

    @property
    def folder(self) -> Path:
        return Path("/proc", str(self.pid))

    @property
    def alive(self) -> bool:
        fields = _status(self.pid)
        return bool(fields) and fields[0] != "Z" and fields[19] == self.born

    def resident(self) -> int:
        """Bytes of memory that are its own: mapped files are the kernel's to drop."""
        found = re.search(r"RssAnon:\s*([0-9]+) kB", (self.folder / "status").read_text())
        return int(found[1]) << 10 if found else 0

    def address(self) -> str:
        """Its pod's or, if it has no network of its own, its node's."""
        routes = (self.folder / "net/fib_trie").read_text()
        return min(re.findall(r"(10\.[0-9.]+)\n\s+/32 host LOCAL", routes))

    def host_name(self) -> str:
        found = re.search(r"(?:^|\0)HOSTNAME=([^\0]*)", (self.folder / "environ").read_text())
        return found[1] if found else ""


class Census:
    def __init__(self, sandbox: Path) -> None:
        supervisors = [pid for pid in _pids() if _arguments(pid)[1:4] == ["-m", _SUPERVISOR, str(sandbox)]]
        if len(supervisors) != 1:
            raise GpusliceError(f"no sandbox is running in {sandbox}")
        self._supervisor = Process(_SUPERVISOR, "", supervisors[0], _status(supervisors[0])[19])

    def take(self) -> list[Process]:
        if not self._supervisor.alive:
            raise GpusliceError("the sandbox has ended")
        children = defaultdict(list)
        for pid in _pids():
            if fields := _status(pid):
                children[int(fields[1])].append((pid, fields[19]))

        def below(parent: int, node: str, within: str) -> Iterator[Process]:
            for pid, born in children[parent]:
                arguments = _arguments(pid)
                program = _program(arguments)
                here = f"node-{arguments[4]}" if program == NODE else node
                if program and program != within:  # A child looks like its parent until it has started.
                    yield Process(program, here, pid, born)
                yield from below(pid, here, program)

        return list(below(self._supervisor.pid, "", ""))

    def find(self, program: str, node: str = "") -> list[Process]:
        return [each for each in self.take() if each.program == program and node in ("", each.node)]


def _program(arguments: list[str]) -> str:
    match [arguments[0].rpartition("/")[2], *arguments[1:]]:
        case [name, *_] if name in (KUBELET, API_SERVER):
            return name
        case [_, "-m", module, *_] if module in (HUB, NODE):
            return module
        case [_, "-IS", script, *_] if script.endswith("/suspension/helper.py"):
            return HELPER
        case [_, "/usr/local/bin/gpuslice", command, *flags] if command in OURS and "--probe" not in flags:
            return command
    return ""


def _pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()]


def _arguments(pid: int) -> list[str]:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
    return [""]


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return []
