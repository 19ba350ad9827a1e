"""Keeps `ThisNode` true: which GPUs there are, and which are out of service. Decides when to hold NVML."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import NoReturn

import msgspec

from gpuslice.agent import nvml_pause
from gpuslice.api import health
from gpuslice.api.core import Pod
from gpuslice.api.health import Cause
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.times import format_instant
from gpuslice.backoff import Backoff
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.samples import MonitorConfig, Report, Sample
from gpuslice.kube.client import Client
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import SLICES, Kind
from gpuslice.kube.waiting import at_most
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.devices import inventory
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.health import nvml_process, record, withholding
from gpuslice.plugin.health.events import OutageEvents
from gpuslice.plugin.health.policy import OutagePolicy, names_of
from gpuslice.plugin.health.preflight import HostChecks, Preflight
from gpuslice.plugin.health.tracker import HealthFault, HealthTracker
from gpuslice.plugin.health.withholding import OwnNode

log = logging.getLogger(__name__)

_OWN_NODE = Kind("v1", "Node", "nodes", OwnNode)
_RESTART = Backoff(0.25, 15.0)  # Before NVML is started again.
# The driver, or the agent's mock GPUs, may come a moment after us.
_SETTLING_SECONDS = 3.0
# Only a fresh NVML finds a card that has come back on the bus.
_FRESH_START_SECONDS = 60.0
_AWAKE_SECONDS = 60.0


class HealthSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the health check's settings, with times in seconds.

    `patience` and half an `interval` are most of what a hung GPU takes to leave service.
    """

    recovery: float = 10.0
    ignored_xids: frozenset[int] = frozenset()
    interval: float = 1.0
    patience: float = 3.5


class HealthPaths(msgspec.Struct, frozen=True, kw_only=True):
    file: Path
    agent: Path
    boot_id: str


class HealthMonitor:
    def __init__(
        self,
        client: Client,
        node: ThisNode,
        state: DeviceState,
        pods: Informer[Pod],
        paths: HealthPaths,
        settings: HealthSettings,
        host: HostChecks,
        on_change: Callable[[], None],
    ) -> None:
        self._node, self._state, self._pods = node, state, pods
        self._paths, self._settings, self._on_change = paths, settings, on_change
        self._changed = asyncio.Event()
        self._nodes = Informer(client, _OWN_NODE, self._wake, fields=f"metadata.name={node.name}")
        theirs = f"spec.nodeName={node.name},spec.driver={withholding.NVIDIA_DRA_DRIVER}"
        self._their_slices = Informer(client, SLICES, self._wake, fields=theirs)
        self._device_plugin = withholding.DevicePlugin()
        self._preflight = Preflight(node, host, settings.interval)

        self._saved = record.load(paths.file, paths.boot_id)
        self._tracker = HealthTracker(self._saved.devices, settings.recovery, settings.ignored_xids)
        self._policy = OutagePolicy(self._saved.outages, settings.recovery)
        self._events = OutageEvents(node, self._policy.outages)
        self._awaiting_driver = any(each.reason == Cause.DRIVER_UPGRADE for each in self._saved.outages)
        self._troubled_since: float | None = None
        self._awake_until = 0.0
        self._checked: set[str] = set()
        self._warned: dict[str, str] = {}

    async def run(self) -> None:
        if self._tracker.devices:
            self._set_gpus(self._tracker.gpus)
        self._preflight.recall(self._saved.outages)
        self._node.outages = self._policy.outages  # No slice may resume on a GPU that was unhealthy just now.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._preflight.watch_driver(self._handle_check))
            tasks.create_task(self._preflight.watch_host(self._runtime))
            for work in (
                self._nodes.run,
                self._their_slices.run,
                self._keep_sampling,
                self._keep_deciding,
                self._keep_saving,
            ):
                tasks.create_task(work())

    def _wake(self, old: object = None, new: object = None) -> None:
        self._changed.set()

    # NVML.

    async def _keep_sampling(self) -> NoReturn:
        failures = 0
        while True:
            if self._wants_nvml():
                failures = 0 if await self._hold_nvml() else failures + 1
                await at_most(_RESTART.delay(1 + failures), self._node.rescan)
            else:
                self._pause()
            await asyncio.sleep(self._settings.interval / 4)

    async def _hold_nvml(self) -> bool:
        """Follows NVML until it is not wanted, or a fresh one is. Returns whether it worked."""
        node, settings, started, worked = self._node, self._settings, time.monotonic(), False
        config = MonitorConfig(node.driver.backend, settings.interval, settings.patience)
        self._tell_agent(let_go=False)
        async with aclosing(nvml_process.reports(config, node.rescan)) as reports:
            async for report in reports:
                if not self._wants_nvml():
                    self._pause()  # At once, or a claim could be prepared on what we no longer know.
                    break
                self._handle_report(report)
                if report.complete and not worked:
                    log.info("NVML answers for %d GPUs", len(node.answering))
                worked |= report.complete
                if time.monotonic() > started + _FRESH_START_SECONDS and self._misses_a_card(report):
                    break
        return worked

    def _pause(self) -> None:
        self._node.answering = set()
        self._node.note_activity({})
        self._tracker.pause()
        self._preflight.lose_driver()

    def _misses_a_card(self, report: Report) -> bool:
        """Says whether a fresh NVML might find a missing card.

        The answer is no while a card hangs, since that may hang the next NVML as it starts.
        """
        seen = report.samples or ()
        missing = len(self._node.answering) < max(len(seen), len(self._tracker.devices), 1)
        return report.complete and missing and not any(each.hung for each in seen)

    def _wants_nvml(self) -> bool:
        """Says whether to hold NVML: not in a driver upgrade, nor on a drained node until a claim comes."""
        node, now = self._node, time.monotonic()
        if not self._nodes.synced.is_set():
            return not nvml_pause.is_requested(self._paths.agent)
        own = self._own_node()
        if node.rescan.is_set():
            self._awake_until = now + _AWAKE_SECONDS
        if withholding.upgrade(own):
            return False
        if not node.gpus or self._state.claims or self._awaiting_driver or now < self._awake_until:
            return True
        if self._preflight.pending:
            return True
        drained = health.drained(own)
        return not own.spec.unschedulable and any(names_of(gpu).isdisjoint(drained) for gpu in node.gpus)

    def _handle_report(self, report: Report) -> None:
        node, now, seen = self._node, time.monotonic(), report.samples
        # With no earlier knowledge, half a list would pass for the whole.
        if seen and (node.gpus or report.complete):
            self._tracker.observe(seen, now)
            well = [
                (each.gpu, each.readings) for each in seen if each.gpu and each.readings and not each.hung
            ]
            node.answering = {gpu.uuid for gpu, _ in well} | (set() if report.complete else node.answering)
            node.note_activity({uuid: use for _, readings in well for uuid, use in readings.activity.items()})
            self._warn_of_unidentified(seen)
        elif report.trouble or seen == ():
            node.answering = set()
            node.note_activity({})
            self._preflight.lose_driver()
            if not self._awaiting_driver:
                self._tracker.lose_driver(report.trouble or "NVML shows no GPUs: check the driver", now)
        else:
            return
        if self._tracker.devices:
            self._set_gpus(self._tracker.gpus)
        self._preflight.observe(seen or ())
        self._awaiting_driver &= self._preflight.pending or not node.answering
        self._warn_of_no_gpus("" if seen and node.gpus else report.trouble or "NVML describes none", now)
        self._update_outages()

    def _handle_check(self) -> None:
        """Takes in a check of the driver's files.

        A device that passes its first check changes no outage, but can now be published.
        """
        self._update_outages()
        if self._node.checked != self._checked:
            self._checked = set(self._node.checked)
            self._on_change()

    def _warn_of_unidentified(self, seen: Iterable[Sample]) -> None:
        """Warns of a card that has failed since the node started, and so has no UUID for an outage."""
        known = {gpu.index for gpu in self._tracker.gpus}
        for each in seen:
            if not (each.gpu or each.pending or each.index in known):
                what = f"NVML cannot describe its GPU {each.index} ({each.error or 'a call hangs'})"
                self._warn_once(NodeEvent.UNUSABLE, f"{what}, which is not offered: check it with nvidia-smi")
                return

    def _warn_of_no_gpus(self, trouble: str, now: float) -> None:
        if not trouble or self._awaiting_driver:
            self._troubled_since, self._warned[NodeEvent.NO_GPUS] = None, ""
        elif self._troubled_since is None:
            self._troubled_since = now
        elif now > self._troubled_since + _SETTLING_SECONDS * self._settings.interval:
            self._set_gpus(self._tracker.gpus)
            self._warn_once(NodeEvent.NO_GPUS, f"gpuslice offers no GPUs on this node: {trouble}")

    def _set_gpus(self, gpus: tuple[Gpu, ...]) -> None:
        node = self._node
        if gpus != node.gpus:
            node.gpus, node.offers = gpus, {offer.name: offer for offer in inventory.offers(gpus)}
            log.info("devices: %s", ", ".join(node.offers) or "none")
            self._on_change()

    def _tell_agent(self, *, let_go: bool) -> None:
        try:
            if nvml_pause.is_requested(self._paths.agent) != let_go:
                nvml_pause.request(self._paths.agent, let_go)
                log.info("letting go of NVML" if let_go else "taking up NVML again")
        except OSError as error:
            log.error("cannot tell the agent whether to hold NVML: %s", error)

    # The cluster.

    async def _keep_deciding(self) -> NoReturn:
        for informer in (self._nodes, self._their_slices, self._pods):
            await informer.synced.wait()
        await self._preflight.check_host(self._runtime())
        self._node.health_known = True
        self._on_change()
        while True:
            self._changed.clear()
            self._update_outages()
            self._tell_agent(let_go=not self._wants_nvml())
            await at_most(self._settings.interval, self._changed)

    def _update_outages(self) -> None:
        node, own = self._node, self._own_node()
        if not node.health_known:
            return
        upgrade = withholding.upgrade(own)
        self._awaiting_driver |= upgrade is not None
        if upgrade and not node.gpus:
            self._warn_once(NodeEvent.WITHHELD, f"gpuslice has not looked for GPUs: {upgrade.message}")
        device_plugin = self._device_plugin.claim(own, self._pods.objects.values())

        def withheld(gpu: Gpu) -> HealthFault | None:
            rival = device_plugin or withholding.other_driver(gpu, self._their_slices.objects.values())
            return upgrade or rival or (withholding.AWAITING_DRIVER if self._awaiting_driver else None)

        drained, timestamp = health.drained(own), format_instant(time.time())
        devices, now = self._tracker.devices, time.monotonic()
        self._policy.decide(devices, withheld, drained, now, timestamp, self._preflight.fault)
        if self._policy.outages != node.outages:
            node.outages = self._policy.outages
            self._on_change()
        self._events.announce(self._pods.objects.values(), self._state.claims.values())
        if node.gpus and (unknown := set(drained).difference(*map(names_of, node.gpus))):
            message = f"{health.DRAIN} names {min(unknown)[:80]!r}, which is no GPU of this node"
            self._warn_once(
                NodeEvent.UNKNOWN_GPU, f"{message}: write names such as gpu-0, UUIDs, or {health.ALL}"
            )

    def _own_node(self) -> OwnNode:
        return self._nodes.objects.get(self._node.name, OwnNode())

    def _runtime(self) -> str:
        return self._own_node().status.node_info.container_runtime_version

    def _warn_once(self, reason: NodeEvent, message: str) -> None:
        if self._warned.get(reason) != message:
            self._warned[reason] = message
            self._node.warn(reason, message)

    # The disk, which must hold up nothing else.

    async def _keep_saving(self) -> NoReturn:
        paths, said = self._paths, ""
        while True:
            devices, outages = self._tracker.devices.values(), self._policy.outages.values()
            current = record.HealthRecord(devices=tuple(devices), outages=tuple(outages))
            try:
                if current != self._saved:
                    await asyncio.to_thread(record.save, paths.file, paths.boot_id, current)
                    self._saved, said = current, ""
            except OSError as error:
                if str(error) != said:
                    log.error("cannot save the GPUs' health: %s", said := str(error))
            await asyncio.sleep(self._settings.interval / 4)
