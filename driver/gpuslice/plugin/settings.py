"""Holds what the plugin is told at its start, and says where its files and sockets are."""

from pathlib import Path

import msgspec

from gpuslice.agent.control import Violation
from gpuslice.api.names import DRIVER
from gpuslice.metrics.endpoint import Address
from gpuslice.plugin.health.monitor import HealthSettings
from gpuslice.plugin.host.selinux import CONTAINER_FILE


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    node_name: str
    # These three, which end up in CDI specs or with kubelet, must be the same paths here as on the host.
    kubelet_directory: Path
    cdi_directory: Path
    mock_state: Path | None = None
    kubeconfig: Path | None = None
    host_root: Path = Path("/")
    driver_root: Path = Path("/")
    evict: frozenset[Violation] = frozenset()
    # Whether to offer GPUs that the container runtime also gives to containers with no claim.
    allow_unclaimed: bool = False
    selinux_context: str = CONTAINER_FILE
    proc: Path = Path("/proc")
    # With it, the plugin has sockets of its own, and can run beside another.
    pod_uid: str = ""
    probe_port: int = 0
    metrics: Address = Address()
    join_by_label: bool = False
    # The DaemonSet's namespace, in which the plugin sees whether gpuslice is being removed.
    namespace: str = ""
    # Locked for as long as the plugin runs. The agent of its pod stops only once it is free.
    alive_file: Path | None = None
    health: HealthSettings = HealthSettings()
    # Seconds. Kubelet gives a call 45.
    patience: float = 30.0
    interval: float = 5.0
    use_interval: float = 2.0
    sweep_interval: float = 20.0
    sweep_grace: float = 60.0
    short_grace: float = 5.0
    wake_after: float = 10.0
    # The pod's grace period is longer.
    leave_within: float = 100.0

    @property
    def directory(self) -> Path:
        """Returns the plugin's directory, which is under kubelet's.

        That outlasts a reboot and, unlike /run, allows libraries to be mapped.
        """
        return self.kubelet_directory / "plugins" / DRIVER

    @property
    def agent_directory(self) -> Path:
        return self.directory / "agent"

    @property
    def checkpoint(self) -> Path:
        return self.directory / "checkpoint.json"

    @property
    def dra_socket(self) -> Path:
        """Returns the socket that the active plugin serves, which is the same in every release."""
        return self.directory / "dra.sock"

    @property
    def endpoint(self) -> Path:
        """Returns the socket that kubelet is told to call."""
        return self.directory / f"dra{self._own}.sock"

    @property
    def registration_socket(self) -> Path:
        return self.kubelet_directory / "plugins_registry" / f"{DRIVER}{self._own}-reg.sock"

    @property
    def _own(self) -> str:
        return f"-{self.pod_uid[:8]}" if self.pod_uid else ""  # A socket's whole path has only 107 bytes.
