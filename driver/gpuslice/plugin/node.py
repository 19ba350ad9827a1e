"""The node that we run on: its GPUs as last seen, and a way to tell its admin what is wrong."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn, Protocol

from gpuslice.api.meta import Metadata, Object
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.nvml import NvmlError
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import NODES
from gpuslice.plugin import cdi, slices

log = logging.getLogger(__name__)

_FIRST_WAIT = 0.1
_LONGEST_WAIT = 30.0
_SETTLING_SECONDS = 3.0


class Driver(Protocol):
    """NVIDIA's driver, or the mock. Both methods block."""

    def discover(self) -> tuple[Gpu, ...]: ...

    def driver_files(self, uuids: Collection[str]) -> cdi.DriverFiles: ...


class ThisNode:
    def __init__(self, name: str, driver: Driver, events: Recorder) -> None:
        self.name = name
        self.driver = driver
        self.events = events
        # None until we know: a restart must not withdraw the GPUs while we are still looking.
        self.gpus: tuple[Gpu, ...] | None = None
        self.offers: dict[str, slices.Offer] = {}
        # Set it to have the GPUs looked for at once.
        self.doubt = asyncio.Event()

    def warn(self, reason: str, message: str) -> None:
        """In the log, and in an event on the Node."""
        log.warning("%s", message)
        # Like kubelet, we give a node's name as its UID, which is what `kubectl describe node` looks for.
        self.events.warn(NODES, Object(metadata=Metadata(name=self.name, uid=self.name)), reason, message)

    async def watch_gpus(self, on_change: Callable[[], None]) -> NoReturn:
        """Looks again and again, since a driver may be installed, or MIG set up, after we have started."""
        wait, said = _FIRST_WAIT, ""
        while True:
            self.doubt.clear()
            try:
                gpus, trouble = await asyncio.to_thread(self.driver.discover), "NVML shows none"
            except NvmlError as error:
                gpus, trouble = (), str(error)
            if gpus != self.gpus and (gpus or wait > _SETTLING_SECONDS):
                self.gpus, self.offers = gpus, {offer.name: offer for offer in slices.offers(gpus)}
                log.info("devices: %s", ", ".join(self.offers) or "none")
                on_change()
            if gpus:
                wait, said = _FIRST_WAIT, ""
            elif wait > _SETTLING_SECONDS and trouble != said:
                self.warn("NoGpus", f"gpuslice offers no GPUs on this node: {trouble}")
                said = trouble
            with suppress(TimeoutError):
                await asyncio.wait_for(self.doubt.wait(), _LONGEST_WAIT if gpus else wait)
            wait = min(wait * 2, _LONGEST_WAIT)
