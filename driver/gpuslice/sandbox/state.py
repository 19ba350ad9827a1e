"""Defines a sandbox's folder, which holds its plan and its files."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from gpuslice.api.errors import BadInput
from gpuslice.sandbox import cgroups
from gpuslice.sandbox.cluster import Cluster

ROOTS_DIRECTORY = Path("/var/lib/gpuslice-sandbox")
"""Root's sandbox lies outside root's home, so that whoever ran sudo can reach the kubeconfig."""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The description of a sandbox.

    It is written before anything is made, so that `down` can undo a sandbox that was killed at any step.
    """

    format: Literal["gpuslice-sandbox-1"]
    id: str
    kubernetes: str
    gpus: str
    nodes: int
    hollow_nodes: int
    settings: tuple[str, ...] = ()
    node_memory: int | None = None
    programs: dict[str, str] = msgspec.field(default_factory=dict)
    cgroup_parents: tuple[cgroups.Parent, ...] = ()

    @property
    def node_names(self) -> list[str]:
        return [f"node-{number}" for number in range(1, self.nodes + 1)]

    def cgroup(self, node: str) -> str:
        return f"{cgroups.PREFIX}{self.id}-{node}"

    def remove_cgroups(self) -> None:
        cgroups.remove(self.cgroup_parents, [self.cgroup(name) for name in self.node_names])


def default_directory() -> Path:
    if os.geteuid() == 0:
        return ROOTS_DIRECTORY
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpuslice" / "sandbox"


@dataclass(frozen=True)
class State:
    directory: Path

    @property
    def plan_file(self) -> Path:
        return self.directory / "sandbox.json"

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.directory / "kubeconfig", self.directory / "bin", self.private / "kubectl-cache")

    @property
    def private(self) -> Path:
        """Returns the folder of keys, logs and the nodes' disks, which is closed to other users."""
        return self.directory / "private"

    @property
    def log(self) -> Path:
        return self.private / "sandbox.log"

    @property
    def image(self) -> Path:
        return self.private / "image.tar"

    @property
    def wanted(self) -> Path:
        """Returns the file whose removal stops the sandbox."""
        return self.private / "wanted"

    @property
    def started(self) -> Path:
        """Returns the file that exists once the hub has started everything."""
        return self.private / "started"

    def node(self, name: str) -> Path:
        return self.private / name

    def read(self) -> Plan:
        try:
            return msgspec.json.decode(self.plan_file.read_bytes(), type=Plan)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise BadInput(
                f"{self.plan_file} is not a sandbox that this version knows ({error}), so the folder is left "
                "alone. Name another with --state-dir."
            ) from error

    @contextmanager
    def lock(self) -> Iterator[int | None]:
        """Yields the descriptor of the folder's lock, or None if a running sandbox holds it.

        Every process that looks after the sandbox inherits it, so it is free only when all have ended.
        """
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held = None
            else:
                held = descriptor
            yield held
        finally:
            os.close(descriptor)

    def clear(self) -> None:
        """Removes what a sandbox that has ended left, and only that. The plan goes last."""
        self.read().remove_cgroups()
        cluster = self.cluster
        for folder in (self.private, cluster.programs):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
        for file in (cluster.kubeconfig, self.plan_file):
            file.unlink(missing_ok=True)

    def erase(self) -> None:
        self.clear()
        with suppress(OSError):  # The user has put files of their own there.
            self.directory.rmdir()
