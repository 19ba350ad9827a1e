"""Reads what slices and GPUs use, at a steady pace. A scrape sees the last readings, and causes none.

The agent measures slices. What runs without the shim has its device to itself, so NVML's figure is its own.
"""

import asyncio
import logging
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from gpuslice import files
from gpuslice.agent import control
from gpuslice.api.usage import NodeUsage, SliceUsage, Usage, slice_id_of
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.usage_history import UsageHistory
from gpuslice.plugin.usage_totals import Totals

log = logging.getLogger(__name__)

_SAVE_SECONDS = 10


class UsageReader:
    def __init__(self, node: ThisNode, state: DeviceState, agent: Path, totals_file: Path) -> None:
        self.agent_answers: bool | None = None
        self.slices: dict[str, UsageHistory] = {}
        """By the prepared device's id."""
        self.gpus: dict[str, UsageHistory] = {}
        """By the device's UUID."""
        self.reported: dict[str, control.SliceUse] = {}
        """The agent's last report of each slice that has the shim."""
        self._node = node
        self._state = state
        self._agent = agent
        self._totals_file = totals_file
        self._totals = Totals()

    def held(self) -> list[tuple[PreparedClaim, PreparedDevice]]:
        claims = self._state.claims.values()
        return [(claim, each) for claim in claims for each in claim.devices if each.kind != "admin"]

    async def run(self, interval: float) -> None:
        self._load_totals()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_agent(interval))
                tasks.create_task(self._follow_nvml(interval))
                tasks.create_task(self._keep_totals_saved())
        finally:
            self._save_totals(self._totals.dump())

    def report(self) -> bytes:
        """Returns the JSON that `gpuslice top` and the controller read."""
        now = time.monotonic()
        slices = tuple(
            SliceUsage(
                claim_uid=claim.uid,
                request=each.request,
                device=each.name,
                share_id=each.share_id,
                use=use_of(self.slices.get(each.id), now),
            )
            for claim, each in self.held()
        )
        gpus = {name: use_of(self.gpus.get(offer.uuid), now) for name, offer in self._node.offers.items()}
        totals = self._totals.report(time.time())
        return msgspec.json.encode(
            NodeUsage(agent_answers=self.agent_answers is not False, gpus=gpus, slices=slices, totals=totals)
        )

    async def _follow_agent(self, interval: float) -> NoReturn:
        while True:
            try:
                status, self.agent_answers = await control.status(self._agent), True
            except (control.AgentUnavailable, control.AgentRefused):  # The reconciler logs these.
                status, self.agent_answers = control.Status(), False
            self._keep_up(now := time.monotonic())
            self.reported = {use.slice.id: use for use in status.slices if use.slice.shim}
            for use in self.reported.values():
                if history := self.slices.get(use.slice.id):
                    history.read_total(now, use.memory, use.charged_ns / 1e9)
            for claim, each in self.held():
                if counted := self.reported.get(each.id):
                    meter = self._totals.of(_id_of(claim, each), time.time())
                    meter.note_refusals(time.time(), counted.refusals, counted.wanted_memory, status.uptime)
                    meter.read_total(time.time(), counted.charged_ns / 1e9, status.uptime)
                    peak = max(counted.memory, counted.peak_memory)
                    meter.note_peaks(peak, use_of(self.slices[each.id], now).compute)
            await asyncio.sleep(interval)

    async def _follow_nvml(self, interval: float) -> NoReturn:
        """Reads NVML's measurements in a task of their own, since a whole GPU does without the agent."""
        while True:
            self._keep_up(now := time.monotonic())
            bare = [(self.slices[each.id], each.uuid) for _, each in self.held() if each.kind != "slice"]
            for history, uuid in (*bare, *((history, uuid) for uuid, history in self.gpus.items())):
                if activity := self._node.activity.get(uuid):
                    history.read_percent(now, activity.memory_used, activity.utilisation)
            for claim, each in self.held():
                if each.kind != "slice" and (activity := self._node.activity.get(each.uuid)):
                    meter = self._totals.of(_id_of(claim, each), time.time())
                    meter.read_percent(time.time(), activity.utilisation)
                    meter.note_peaks(activity.memory_used, use_of(self.slices[each.id], now).compute)
            await asyncio.sleep(interval)

    def _keep_up(self, now: float) -> None:
        self.slices = {each.id: self.slices.get(each.id) or UsageHistory(now) for _, each in self.held()}
        self.gpus = {
            each.uuid: self.gpus.get(each.uuid) or UsageHistory(now) for each in self._node.offers.values()
        }
        if self._state.complete:
            self._totals.keep_up({_id_of(*each) for each in self.held()}, time.time())

    def _load_totals(self) -> None:
        try:
            self._totals = Totals.load(self._totals_file.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError) as error:
            log.warning("slices' use is counted afresh, since %s is unreadable: %s", self._totals_file, error)

    async def _keep_totals_saved(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            await asyncio.to_thread(self._save_totals, self._totals.dump())

    def _save_totals(self, data: bytes) -> None:
        try:
            files.ensure(self._totals_file, data, mode=0o600)
        except OSError as error:
            log.debug("cannot save %s: %s", self._totals_file, error)  # A full disk is reported elsewhere.


def _id_of(claim: PreparedClaim, device: PreparedDevice) -> int:
    return slice_id_of(claim.uid, device.request, device.name, device.share_id)


def use_of(history: UsageHistory | None, now: float) -> Usage:
    return history.use(now) if history else Usage()
