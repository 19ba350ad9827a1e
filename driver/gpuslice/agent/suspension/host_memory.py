"""Reads how much more host memory a process may have. The driver puts its image there, or it is killed."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gpuslice.agent.processes import Process, identify
from gpuslice.agent.suspension.obstacles import Refusal
from gpuslice.api.quantity import MIB
from gpuslice.api.suspension import Obstacle

# Left for the program, whose threads go on while it is suspended, and for everything else on the node.
POD_MARGIN = 64 * MIB
NODE_MARGIN = 512 * MIB

_NO_LIMIT = 1 << 60
_FIGURE = re.compile(r"^(\w+):? +(\d+)", re.MULTILINE)


class HostMemory:
    """Checks images against every cgroup's limit, and against the node's available memory.

    Mock GPUs hold far more than their machine could. With `simulated`, that is the node's size in place of
    the machine's, and the limits that the agent itself is under do not count either.
    """

    def __init__(self, simulated: int | None = None, proc: Path = Path("/proc")) -> None:
        self._simulated = simulated
        self._proc = proc
        self._agent = identify(os.getpid()) or Process(os.getpid(), 0)
        self._known: dict[Process, tuple[Path, ...]] = {}

    def shortage(
        self, images: Mapping[Process, int], in_flight: Mapping[Process, int], stored: int
    ) -> Refusal | None:
        """Returns what keeps `images` from fitting beside those `in_flight`, if anything does. It blocks.

        `stored` is the size of the images that are complete, which the kernel's own figures include.
        """
        if not (wanted := sum(images.values())):
            return None
        both = {**in_flight, **images}
        cgroups = {process: self._cgroups(process) for process in both}
        agents = self._cgroups(self._agent) or ()
        for process in images:
            if (own := cgroups[process]) is None and process.alive:
                return Refusal(
                    Obstacle.POD_MEMORY,
                    f"the agent cannot read the memory limit of process {process.pid}: let it see the "
                    "machine's /sys/fs/cgroup",
                )
            for cgroup in own or ():
                need = sum(size for other, size in both.items() if cgroup in (cgroups[other] or ()))
                if self._simulated is not None and cgroup in agents:
                    continue
                if (lacking := need + POD_MARGIN - _room_in(cgroup)) > 0:
                    if _is_pods(cgroup):
                        return _node_shortage(wanted, lacking)
                    return Refusal(
                        Obstacle.POD_MEMORY,
                        f"its {wanted // MIB} MiB of GPU state would not fit under its memory limit: raise "
                        f"that limit by at least {-(-lacking // MIB)} MiB",
                    )
        lacking = sum(both.values()) + NODE_MARGIN - self.available(stored)
        return _node_shortage(wanted, lacking) if lacking > 0 else None

    def own_room(self) -> int:
        """Returns how much more the limits that the agent is under allow it and its children. It blocks."""
        cgroups = self._cgroups(self._agent) if self._simulated is None else None
        return min(map(_room_in, cgroups or ()), default=_NO_LIMIT)

    def available(self, stored: int) -> int:
        if self._simulated is not None:
            return self._simulated - stored
        return _figures(self._proc / "meminfo")["MemAvailable"] * 1024

    def _cgroups(self, process: Process) -> tuple[Path, ...] | None:
        """Remembers what it finds while the process lives. It replaces the dict, which other threads read."""
        if (found := self._known.get(process)) is None and (found := self._find_cgroups(process)) is not None:
            self._known = {each: own for each, own in self._known.items() if each.alive} | {process: found}
        return found

    def _find_cgroups(self, process: Process) -> tuple[Path, ...] | None:
        """Returns a process's memory cgroup and those above it, or None if they are out of our sight.

        A container's own /sys/fs/cgroup shows only itself, so the first process's view is tried first.
        """
        with suppress(OSError):
            lines = (self._proc / f"{process.pid}/cgroup").read_text(errors="replace").splitlines()
            paths = {name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")}
            if (path := paths.get("memory") or paths.get("")) is None:
                return ()
            for viewer in (1, "self", process.pid):
                with suppress(OSError):
                    for top, shown in _mounts(self._proc / str(viewer), v1="memory" in paths):
                        for found in _candidates(top, shown, PurePosixPath(path)):
                            if str(process.pid) in (found / "cgroup.procs").read_text().split():
                                return tuple(up for up in (found, *found.parents) if up.is_relative_to(top))
        return None


def _is_pods(cgroup: Path) -> bool:
    """Says whether this is kubelet's cgroup of all pods, whose limit is the node's allocatable memory."""
    return cgroup.name.removesuffix(".slice").endswith("kubepods")


def _node_shortage(wanted: int, lacking: int) -> Refusal:
    return Refusal(
        Obstacle.NODE_MEMORY,
        f"its {wanted // MIB} MiB of GPU state would not fit in the machine's available memory: free at "
        f"least {-(-lacking // MIB)} MiB there",
    )


def _mounts(viewer: Path, v1: bool) -> Iterator[tuple[Path, PurePosixPath]]:
    """Yields where the memory hierarchy is mounted for a process, and which cgroup is at the top there."""
    for line in (viewer / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split()[0], source.split()[-1].split(",")
        if (kind == "cgroup" and "memory" in options) if v1 else kind == "cgroup2":
            shown, point = mount.split()[3:5]
            yield viewer / "root" / point.lstrip("/"), PurePosixPath(shown)


def _candidates(top: Path, shown: PurePosixPath, path: PurePosixPath) -> list[Path]:
    """Returns the directories that may be the cgroup `path`, in a mount whose top is the cgroup `shown`.

    The kernel gives both from our own cgroup namespace, with `..` for each level whose name it hides.
    """
    hidden = shown.parts.count("..") - path.parts.count("..")
    if hidden > 0 and set(shown.parts[1:]) == {".."}:
        below = [part for part in path.parts[1:] if part != ".."]
        return [found for level in top.glob("*/" * hidden) if (found := level.joinpath(*below)).is_dir()]
    return [top / path.relative_to(shown)] if not hidden and path.is_relative_to(shown) else []


def _room_in(cgroup: Path) -> int:
    """Returns a cgroup's limit, less what it holds that the kernel cannot drop to make room."""
    v1 = (cgroup / "memory.limit_in_bytes").exists()
    limits = ("limit_in_bytes",) if v1 else ("max", "high")
    try:
        texts = [(cgroup / f"memory.{name}").read_text().strip() for name in limits]
        if (limit := min((int(text) for text in texts if text != "max"), default=_NO_LIMIT)) >= _NO_LIMIT:
            return _NO_LIMIT
        used = int((cgroup / ("memory.usage_in_bytes" if v1 else "memory.current")).read_text())
        stat = _figures(cgroup / "memory.stat")
    except OSError:  # It is the root, or has no memory controller, or has gone with its process.
        return _NO_LIMIT
    names = ("total_active_file", "total_inactive_file", "total_mapped_file")
    active, inactive, mapped = (
        stat.get(name, 0) for name in (names if v1 else ("active_file", "inactive_file", "file_mapped"))
    )
    return limit - used + max(active + inactive - mapped, 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(figure) for name, figure in _FIGURE.findall(path.read_text())}
