"""Holds what is known of the node that we run on, and tells its admin what is wrong."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Protocol

from gpuslice.api.errors import GpusliceError
from gpuslice.api.health import Cause, Outage, State
from gpuslice.api.meta import Metadata, Object
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.resource import Result
from gpuslice.gpu.activity import Activity
from gpuslice.gpu.backend import Backend
from gpuslice.gpu.discovery import Gpu, MigInstance
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import NODES
from gpuslice.plugin.devices import cdi, inventory
from gpuslice.plugin.errors import NODE_TROUBLE, GrantRefused, NotYet

log = logging.getLogger(__name__)

# By UUID. A whole card has None.
Devices = Mapping[str, MigInstance | None]
# Outages that often end within the time that kubelet gives a call.
_PASSING = (Cause.UNRESPONSIVE, Cause.DRIVER_FILES)


class Driver(Protocol):
    """Finds the files that a container needs from NVIDIA's driver, or from the mock."""

    backend: Backend

    def driver_files(self, devices: Devices) -> cdi.DriverFiles:
        """Returns the devices' files, or raises `NotYet` unless all are known and exist. It blocks."""

    def faults(self, devices: Devices) -> dict[str, str]:
        """Returns by UUID what `driver_files` would raise for each device it cannot serve. It blocks."""

    def forget(self) -> None:
        """Drops what it has learnt of the driver, which may be about to change."""


class ThisNode:
    """Holds the node's GPUs as `HealthMonitor` last saw them.

    A GPU that is out of service is still among `gpus` and `offers`.
    """

    def __init__(self, name: str, driver: Driver, events: Recorder) -> None:
        self.name = name
        self.driver = driver
        self.events = events
        # None until we know: a restart must not withdraw the GPUs while we are still looking.
        self.gpus: tuple[Gpu, ...] | None = None
        self.offers: dict[str, inventory.Offer] = {}
        # By the card's UUID. Until `health_known`, they are only those that the last plugin saved.
        self.outages: dict[str, Outage] = {}
        self.health_known = False
        # The UUIDs of the cards that answer NVML: none while we have let go of it.
        self.answering: set[str] = set()
        self.activity: dict[str, Activity] = {}
        # By the device's UUID, if NVML shows it idle: since when, in seconds since the epoch.
        self.idle_since: dict[str, float] = {}
        # The UUIDs of the devices that `preflight` has checked at some time since the node started.
        self.checked: set[str] = set()
        # How often the driver has come back, which may have left the prepared claims' CDI specs out of date.
        self.driver_returns = 0
        # Set it to have the GPUs looked for at once.
        self.rescan = asyncio.Event()

    @property
    def unchecked(self) -> bool:
        """Says whether a new device is about to be checked, and so must not be offered yet."""
        new = (offer for offer in self.offers.values() if offer.uuid not in self.checked)
        return any(offer.gpu.uuid in self.answering for offer in new)

    def note_activity(self, activity: dict[str, Activity]) -> None:
        """Takes NVML's sample. A device is idle while it runs no kernel and its memory stays the same."""
        now, before, self.activity = time.time(), self.activity, activity
        self.idle_since = {
            uuid: self.idle_since.get(uuid, now)
            for uuid, each in activity.items()
            if each.utilisation == 0 and each == before.get(uuid)
        }

    def devices(self, uuids: Iterable[str]) -> Devices:
        instances = {offer.uuid: offer.mig for offer in self.offers.values()}
        return {uuid: instances.get(uuid) for uuid in uuids}

    def outage_of(self, offer: inventory.Offer) -> Outage | None:
        """Returns the outage of a device's card, unless that concerns only other MIG instances."""
        outage = self.outages.get(offer.gpu.uuid)
        return outage if outage and offer.name in outage.devices else None

    def warn(self, reason: NodeEvent, message: str) -> None:
        """Warns in the log, and in an event on the Node."""
        log.warning("%s", message)
        self.events.warn(NODES, self._subject(), reason, message)

    def inform(self, reason: NodeEvent, message: str) -> None:
        log.info("%s", message)
        self.events.inform(NODES, self._subject(), reason, message)

    def require_in_service(self, results: Iterable[Result]) -> None:
        """Raises unless a new claim may start on these devices: `NotYet` if that may soon change."""
        if not self.health_known:
            raise NotYet("the plugin has yet to read its Node: if this lasts, see its log")
        for result in results:
            for outage in self.outages.values():
                if outage.blocks(result):
                    kind = NotYet if outage.reason in _PASSING else GpusliceError
                    raise kind(f"{outage}. The pod starts when it is back in service")
            offer = self.offers.get(result.device)
            if offer is None or offer.gpu.uuid not in self.answering:
                self.rescan.set()
                if offer:
                    raise NotYet(f"{result.device} has yet to answer NVML: if this lasts, run nvidia-smi")

    def require_healthy(self, uuids: Iterable[str]) -> None:
        """Raises `GrantRefused` for an unhealthy GPU, on which a checkpoint or a restore may lose the state.

        A GPU that is only drained or withheld goes on serving the claims that it has.
        """
        for outage in filter(None, map(self.outages.get, uuids)):
            if outage.state == State.SICK:
                raise GrantRefused(NODE_TROUBLE, str(outage), retryable=True)

    def _subject(self) -> Object:
        # Like kubelet, we give a node's name as its UID, which is what `kubectl describe node` looks for.
        return Object(metadata=Metadata(name=self.name, uid=self.name))
