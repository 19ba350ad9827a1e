"""Suspends and resumes the node's slices when it is asked to, and says which are idle and could be."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice.agent.control import AgentRefused, Phase, SliceActivity
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.processes import Process
from gpuslice.agent.store import Record
from gpuslice.agent.suspension import claim as claims
from gpuslice.agent.suspension import obstacles
from gpuslice.agent.suspension.checkpointer import Checkpointer, Cuda
from gpuslice.agent.suspension.claim import Claim, Intent
from gpuslice.agent.suspension.host_memory import HostMemory
from gpuslice.agent.suspension.obstacles import Refusal
from gpuslice.agent.suspension.room import Room
from gpuslice.agent.suspension.round_trip import RoundTrip
from gpuslice.agent.suspension.steps import Steps
from gpuslice.agent.tenant import Tenant
from gpuslice.api.suspension import Obstacle

_EXAMINE_EVERY_SECONDS = 1.0
# For how long a refusal is reported. After a failure it is longer, and doubles with each one in a row.
_REFUSED_SECONDS = 5.0
_FAILED_SECONDS = 60.0
_LONGEST_FAILED_SECONDS = 3600.0
_HELPER_UNUSED_SECONDS = 600.0

Ids = tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    cuda: Cuda = field(default_factory=Cuda)
    patience: float = 10.0  # The seconds for which a process or the driver may keep a step waiting.
    simulated_host_memory: int | None = None


class _Refused(NamedTuple):
    refusal: Refusal
    until: float
    seconds: float
    lost: Process | None  # It stands for as long as this lives, too.

    def stands(self, now: float) -> bool:
        return now < self.until or bool(self.lost and self.lost.alive)


class Suspender:
    def __init__(self, node: Node, driver: Driver, settings: Settings, tasks: asyncio.TaskGroup) -> None:
        """Takes up what an earlier agent left, before any process can have joined."""
        self.claims: dict[str, Claim] = {}  # By slice.
        self._node, self._driver, self._tasks = node, driver, tasks
        self._checkpointer = Checkpointer(settings.cuda, node.store.root, tasks, settings.patience)
        room = Room(node, driver)
        self._host_memory = memory = HostMemory(settings.simulated_host_memory)
        self.round_trip = RoundTrip(node, driver, room, memory, self._checkpointer, settings.cuda, tasks)
        self._steps = Steps(
            node,
            driver,
            self._checkpointer,
            room,
            self.round_trip,
            self._host_memory,
            self.claims,
            self._refuse,
        )
        self.watches: tuple[Ids, ...] = ()
        self._found: dict[str, Refusal] = {}
        self._examined_at = 0.0
        self._refused: dict[str, _Refused] = {}
        node.after_removal = self._forget
        for claim in list(claims.load(node.store)):
            if not claim.intent.ids:
                node.store.save_suspension(claim.key, None)
            self.claims |= dict.fromkeys(claim.intent.ids, claim)
            self._steps.hold(claim, claim.phase is not Phase.RUNNING)
            self._work_on(claim, verify=True)

    def add(self, record: Record, suspended: bool = False) -> None:
        """Adds or resizes a slice, which keeps room for its image. A new one may start suspended."""
        name, new = record.slice.id, record.slice.id not in self._node.tenants
        if name in self.claims and not new:
            self._drop_the_dead(claim := self.claims[name])
            if record.slice.memory < min(claim.size_in(name), self._node.tenants[name].slice.memory):
                raise AgentRefused(
                    f"slice {name} has {claim.size_in(name)} bytes to restore, so it cannot shrink to "
                    f"{record.slice.memory}: resume it, and free some first"
                )
        if born := new and suspended and name not in self.claims:
            intent = Intent(ids=(name,), phase=Phase.SUSPENDED, since=time.monotonic())
            claims.save(self._node.store, name, intent)
            self.claims[name] = Claim(name, intent)
        try:
            self._node.add(record)
        except (AgentRefused, OSError):
            if born:
                self._forget(name)
            raise
        if new and self.phase(name) is not Phase.RUNNING:
            self._node.tenants[name].holds.set(suspended=True)
        self._node.notify()

    def suspend(self, ids: Ids, if_idle_for: float = 0, hold: bool = False) -> None:
        ids = self._known(ids)
        earlier = {self.claims[name] for name in ids if name in self.claims}
        if len(earlier) > 1:  # Slices that started suspended have a record each.
            earlier = {each for each in earlier if each.intent.images or each.busy}
        if len(earlier) > 1 or any(set(each.intent.ids) - set(ids) for each in earlier):
            raise AgentRefused(f"slice {ids[0]} is being suspended with other slices: resume those first")
        whole = all(self.phase(name) is Phase.SUSPENDED for name in ids)
        claim = earlier.pop() if earlier else Claim(ids[0], Intent(ids=ids, phase=Phase.RUNNING))
        merged = {self.claims[name].key for name in ids if name in self.claims} - {claim.key}
        phase = Phase.SUSPENDED if whole else Phase.SUSPENDING
        self._steps.note(claim, needed=True, ids=ids, phase=phase, held=hold)
        for key in merged:
            self._node.store.save_suspension(key, None)
        self.claims |= dict.fromkeys(ids, claim)
        claim.if_idle_for, claim.asked_at = if_idle_for, None
        for name in self._refused.keys() & ids:
            self._refused[name] = self._refused[name]._replace(until=0)
        self._work_on(claim)

    def resume(self, ids: Ids) -> None:
        for claim in self.claims_of(ids):
            if claim.phase in (Phase.SUSPENDING, Phase.SUSPENDED):
                self._steps.note(claim, phase=Phase.RESUMING, held=False)
                self._work_on(claim)

    def release(self, claim: Claim) -> None:
        """Has a suspended claim count as waiting from now on, and no longer as held."""
        claim.asked_at = claim.asked_at or time.monotonic()
        self._steps.note(claim, held=False)

    def claims_of(self, ids: Iterable[str]) -> set[Claim]:
        return {self.claims[name] for name in ids if name in self.claims}

    def watch(self, watched: tuple[Ids, ...]) -> None:
        """Names the slices of each claim that may be suspended. No others are examined."""
        if watched != self.watches:
            self.watches, self._examined_at = watched, 0

    async def examine(self) -> None:
        """Looks for obstacles in the watched claims, unless that was done a moment ago."""
        if time.monotonic() - self._examined_at < _EXAMINE_EVERY_SECONDS:
            return
        found: dict[str, Refusal] = {}
        watched = self.watches
        for ids in watched:
            tenants = self._steps.tenants(ids)
            if not tenants or self.phase(tenants[0].slice.id) is not Phase.RUNNING:
                continue
            if not (refusal := obstacles.in_processes(self._node, self._driver.audits, tenants)):
                self.round_trip.start()
                images: Counter[Process] = Counter()
                for tenant in tenants:
                    images.update(tenant.held_by_process())
                refusal = await self._steps.shortage(images)
            if refusal:
                found |= dict.fromkeys(ids, refusal)
        if watched == self.watches:
            before, self._found, self._examined_at = self._found, found, time.monotonic()
            if before.keys() != found.keys():
                self._node.notify()

    def host_memory_available(self) -> int:
        in_flight, stored = self._steps.host_memory_taken()
        return self._host_memory.available(stored) - sum(in_flight.values())

    def phase(self, slice_id: str) -> Phase:
        return self.claims[slice_id].phase if slice_id in self.claims else Phase.RUNNING

    def activity(self, tenant: Tenant, now: float | None = None) -> SliceActivity:
        name, now = tenant.slice.id, now or time.monotonic()
        audit = self._driver.audits.get(tenant.slice.gpu)
        # Only NVML sees the work of a bare GPU, which is therefore idle only for as long as NVML has said so.
        known_until = now if tenant.slice.shim else audit.compared_at if audit else 0
        idle_for = max(known_until - tenant.holds.active_at, 0)
        if (claim := self.claims.get(name)) and claim.phase is not Phase.RUNNING:
            since = min(filter(None, (tenant.holds.waiting_since, claim.asked_at)), default=None)
            return SliceActivity(
                phase=claim.phase,
                in_phase_for=max(now - claim.intent.since, 0),
                idle_for=idle_for,
                waiting_for=None if since is None else max(now - since, 0),
                host_memory=claim.size_in(name) if claim.intent.copied else tenant.ledger.used,
                message=claim.message,
            )
        refused = self._refused.get(name)
        if refused and refused.refusal.obstacle is Obstacle.DRIVER and not self.round_trip.refusal:
            refused = None
        refusal = refused.refusal if refused and refused.stands(now) else self._found.get(name)
        untried = not refusal and any(name in ids for ids in self.watches)
        obstacle, message = refusal or (untried and self.round_trip.refusal) or ("", "")
        return SliceActivity(
            in_phase_for=now - tenant.holds.running_since,
            idle_for=idle_for,
            host_memory=tenant.ledger.used,
            obstacle=obstacle,
            message=message,
            pending=obstacle == Obstacle.DRIVER and self.round_trip.pending,
        )

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_EXAMINE_EVERY_SECONDS)
            for claim in set(self.claims.values()):
                self._drop_the_dead(claim)
            if not self.claims:
                self._checkpointer.stop_if_unused_for(_HELPER_UNUSED_SECONDS)
            elif any(claim.intent.images for claim in self.claims.values()):
                self._checkpointer.start()  # A wake must not have to wait for cuInit.

    def _known(self, ids: Ids) -> Ids:
        for name in ids or ("",):
            if name not in self._node.tenants:
                raise AgentRefused(f"the agent has no slice {name!r}: add it first")
        return tuple(dict.fromkeys(ids))

    def _work_on(self, claim: Claim, verify: bool = False) -> None:
        if not claim.busy:
            claim.busy = True
            self._tasks.create_task(self._work(claim, verify))

    async def _work(self, claim: Claim, verify: bool) -> None:
        """Takes a claim to where it was last asked to be. No other task calls the driver for it."""
        if verify and claim.phase is Phase.SUSPENDED:
            await self._steps.verify(claim)
        while claim.intent.ids and claim.phase is not Phase.SUSPENDED:
            if claim.phase is Phase.SUSPENDING:
                await self._steps.suspend(claim)
            elif claim.phase is Phase.RESUMING:
                await self._steps.resume(claim)
            elif claim.intent.images:
                await self._steps.keep_unlocking(claim)
            else:
                for name in claim.intent.ids:
                    del self.claims[name]
                break
        claim.busy = False
        if claim.phase is Phase.SUSPENDED:
            for name in claim.intent.ids:
                self._refused.pop(name, None)
                self._found.pop(name, None)

    def _refuse(self, ids: Sequence[str], refusal: Refusal, lost: Process | None) -> None:
        now = time.monotonic()
        for name in ids:
            before, seconds = self._refused.get(name), _REFUSED_SECONDS
            if before and before.stands(now):
                continue  # That a process was lost matters more than why it was being brought back.
            if refusal.obstacle is Obstacle.FAILED:
                seconds = min(
                    max(2 * before.seconds if before else 0, _FAILED_SECONDS), _LONGEST_FAILED_SECONDS
                )
            self._refused[name] = _Refused(refusal, now + seconds, seconds, lost)

    def _drop_the_dead(self, claim: Claim) -> None:
        alive = tuple(image for image in claim.intent.images if image.process.alive)
        if claim.phase is Phase.SUSPENDED and alive != claim.intent.images:
            self._steps.note(claim, images=alive)

    def _forget(self, slice_id: str) -> None:
        if claim := self.claims.pop(slice_id, None):
            self._steps.note(claim, ids=tuple(name for name in claim.intent.ids if name != slice_id))
        self._found.pop(slice_id, None)
        self._refused.pop(slice_id, None)
        self._node.notify()
