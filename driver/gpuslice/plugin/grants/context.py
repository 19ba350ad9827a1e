"""Holds what the watchers of all claims share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import Counter, Histogram, Metric

from gpuslice.api.core import Pod
from gpuslice.api.suspension import AppliedReason, Obstacle
from gpuslice.kube.client import Client
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.errors import NO_ROOM, NODE_TROUBLE

UNATTENDED = "ResumedByNode"
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Tally:
    """Counts suspensions or resumes by their result, and times those that succeed."""

    def __init__(self, verb: str, *results: str) -> None:
        self.results = Counter(
            f"gpuslice_{verb}_results_total", f"Attempts to {verb} a claim.", ["result"], registry=None
        )
        self.durations = Histogram(
            f"gpuslice_{verb}_duration_seconds",
            f"How long the node took to {verb} a claim, when that succeeded.",
            buckets=_SECONDS,
            registry=None,
        )
        for result in results:  # Prometheus sees no increase in a series that begins at 1.
            self.results.labels(result)

    def collect(self) -> list[Metric]:
        return [*self.results.collect(), *self.durations.collect()]


@dataclass(kw_only=True)
class Context:
    client: Client
    node: ThisNode
    state: DeviceState
    pods: Mapping[str, Pod]
    agent: Path
    patience: float
    """The seconds for which a grant that meets passing trouble is retried."""
    use_interval: float
    """The seconds between writes that nothing waits for."""
    wake_after: float
    """The seconds for which a call waits for the controller, before the node resumes its claim itself."""
    stopping: bool = False
    """Whether the plugin is stopping. It then leaves new suspensions to the next one, if there is one."""
    watched: set[tuple[str, ...]] = field(default_factory=set)
    """The slices of each claim whose activity is reported. The agent looks for obstacles only in those."""
    suspends: Tally = field(
        default_factory=lambda: Tally(
            "suspend", AppliedReason.SUSPENDED, AppliedReason.NOT_IDLE, NODE_TROUBLE, *Obstacle
        )
    )
    resumes: Tally = field(
        default_factory=lambda: Tally("resume", AppliedReason.RESUMED, UNATTENDED, NO_ROOM)
    )
