"""Suspends and resumes one claim.

Each step starts from the state that the driver reports, so an agent that has restarted just begins again.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpuslice.agent.control import Phase
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.processes import Process
from gpuslice.agent.suspension import claim as claims
from gpuslice.agent.suspension import obstacles
from gpuslice.agent.suspension.checkpointer import (
    NO_ANSWER,
    Checkpointer,
    State,
    Step,
)
from gpuslice.agent.suspension.claim import Claim, Image
from gpuslice.agent.suspension.host_memory import HostMemory
from gpuslice.agent.suspension.obstacles import Refusal
from gpuslice.agent.suspension.room import NoRoom, Room
from gpuslice.agent.suspension.round_trip import RoundTrip
from gpuslice.agent.tenant import Tenant
from gpuslice.api.suspension import Obstacle
from gpuslice.gpu.usage import process_memory

log = logging.getLogger(__name__)

_FREED_WITHIN_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 0.2  # Between two looks for room.
_RETRY_SECONDS = 1.0


class _Stop(Exception):
    """The suspension is not to go on. With no refusal, that is because it is no longer wanted."""

    def __init__(self, refusal: Refusal | None = None) -> None:
        self.refusal = refusal


@dataclass
class Steps:
    node: Node
    driver: Driver
    checkpointer: Checkpointer
    room: Room
    round_trip: RoundTrip
    host_memory: HostMemory
    claims: Mapping[str, Claim]  # By slice.
    refuse: Callable[[Sequence[str], Refusal, Process | None], None]

    def __post_init__(self) -> None:
        self._reserving = asyncio.Lock()

    def tenants(self, ids: Sequence[str]) -> list[Tenant]:
        return [self.node.tenants[name] for name in ids if name in self.node.tenants]

    def note(self, claim: Claim, *, needed: bool = False, **changes: Any) -> None:
        """Stores a change of intent. It raises only if that is `needed`, so a full disk stops no resume."""
        if changes.get("phase", claim.phase) is not claim.phase:
            changes["since"], claim.message = time.monotonic(), ""
        intent = replace(claim.intent, **changes)
        try:
            if claim.intent.ids:  # Or else it has been removed, and its file's name may be another's.
                claims.save(self.node.store, claim.key, intent)
        except OSError as error:
            if needed:
                raise
            log.error("cannot store that slice %s is %s: %s", claim.key, intent.phase, error)
        claim.intent = intent
        self.node.notify()

    def hold(self, claim: Claim, wanted: bool) -> None:
        for tenant in self.tenants(claim.intent.ids):
            tenant.holds.set(suspended=wanted)

    async def shortage(self, images: Mapping[Process, int], but: Claim | None = None) -> Refusal | None:
        in_flight, stored = self.host_memory_taken(but)
        return await asyncio.to_thread(self.host_memory.shortage, images, in_flight, stored)

    def host_memory_taken(self, but: Claim | None = None) -> tuple[dict[Process, int], int]:
        """Returns the images that are being written, and the size of those that are complete."""
        others = set(self.claims.values()) - {but}
        in_flight = {process: size for claim in others for process, size in claim.in_flight.items()}
        complete = (claim for claim in others if claim.intent.copied and not claim.in_flight)
        return in_flight, sum(image.size for claim in complete for image in claim.intent.images)

    async def suspend(self, claim: Claim) -> None:
        """Leaves the claim suspended, or running, or in whatever other phase has been asked for since."""
        try:
            await self._hold_calls(claim)
            await self._lock(claim)
            await self._checkpoint(claim)
            _go_on(claim)
        except _Stop as stop:
            if claim.phase is Phase.SUSPENDING:
                if stop.refusal:
                    log.warning("slice %s is not suspended: %s", claim.key, stop.refusal.message)
                await self.resume(claim, stop.refusal)
        else:
            self.note(claim, phase=Phase.SUSPENDED)
            log.info("slice %s is suspended", claim.key)
        finally:
            claim.in_flight = {}

    async def resume(self, claim: Claim, refusal: Refusal | None = None) -> None:
        """Leaves the claim running, however long that takes, unless another phase is asked for meanwhile."""
        phase, pause = claim.phase, 0.002
        while claim.intent.copied and claim.intent.ids:
            try:
                if await self._restore(claim):
                    break
                await asyncio.sleep(_RETRY_SECONDS)
            except NoRoom as lack:
                claim.message = str(lack)
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            if claim.phase is not phase:
                return
        locked = await self._unlock(claim)
        if claim.phase is phase:
            self.hold(claim, False)
            if claim.intent.copied or phase is Phase.RESUMING:
                for tenant in self.tenants(claim.intent.ids):
                    tenant.holds.note_resumed()
                log.info("slice %s is resumed", claim.key)
            if refusal:
                self.refuse(claim.intent.ids, refusal, None)
            self.note(claim, phase=Phase.RUNNING, images=locked, copied=False, held=False)

    async def keep_unlocking(self, claim: Claim) -> None:
        await asyncio.sleep(_RETRY_SECONDS)
        if claim.phase is Phase.RUNNING:
            self.note(claim, images=await self._unlock(claim))

    async def verify(self, claim: Claim) -> None:
        """Resumes a claim that an earlier agent had begun to resume, and could not store so."""
        booked = (tenant.held_by_process() for tenant in self.tenants(claim.intent.ids))
        holders = {process for each in booked for process, held in each.items() if held}
        found = await asyncio.gather(*map(self.checkpointer.state, holders))
        if claim.phase is Phase.SUSPENDED and any(
            each.state in (State.RUNNING, State.LOCKED, State.RESTORING) for each in found
        ):
            self.note(claim, phase=Phase.RESUMING)

    async def _hold_calls(self, claim: Claim) -> None:
        if not claim.intent.images:
            await self.round_trip.finish()
            _go_on(claim, self.round_trip.refusal)
            self._check(claim)
        self.hold(claim, True)
        give_up = time.monotonic() + self.checkpointer.patience
        while not all(map(_holds_calls, self.tenants(claim.intent.ids))):
            if time.monotonic() > give_up:
                message = "a process did not stop making CUDA calls in time: continue it, if it is stopped"
                raise _Stop(Refusal(Obstacle.FAILED, message))
            await asyncio.sleep(0.002)
            _go_on(claim)
        self._check(claim)

    def _check(self, claim: Claim) -> None:
        tenants = self.tenants(claim.intent.ids)
        _go_on(claim, obstacles.in_processes(self.node, self.driver.audits, tenants))
        if claim.if_idle_for and not claim.intent.copied:
            since = time.monotonic() - claim.if_idle_for
            if any(each.holds.active_at > since or each.holds.waiting_since for each in tenants):
                raise _Stop

    async def _lock(self, claim: Claim) -> None:
        images = await self._measure(claim)
        states = await asyncio.gather(*(self.checkpointer.state(image.process) for image in images))
        # A process that has only asked NVML about its slice is unknown to CUDA.
        found = {
            image.process: (image, outcome.state)
            for image, outcome in zip(images, states, strict=True)
            if outcome.state is not State.GONE and (image.size or outcome.state is not State.NO_CUDA)
        }
        wanted = {each.process: each.size for each, state in found.values() if state <= State.LOCKED}
        async with self._reserving:
            _go_on(claim, await self.shortage(wanted, but=claim))
            claim.in_flight = wanted
        self._store(claim, images=tuple(image for image, _ in found.values()))
        await self._take_all(claim, Step.LOCK, (State.LOCKED, State.CHECKPOINTED))
        self._check(claim)  # A call that was under way has ended only now.

    async def _checkpoint(self, claim: Claim) -> None:
        if not claim.intent.images:
            return
        locked = {image.process for image in claim.intent.images}
        images = tuple(image for image in await self._measure(claim) if image.process in locked)
        self._store(claim, images=images, copied=True)
        await self._take_all(claim, Step.CHECKPOINT, (State.CHECKPOINTED,))
        gpus = {tenant.slice.gpu for tenant in self.tenants(claim.intent.ids)}
        await self.driver.until_freed(gpus, {process.pid for process in locked}, _FREED_WITHIN_SECONDS)

    async def _measure(self, claim: Claim) -> list[Image]:
        """Returns what each process holds, by NVML or by the ledger, or held before an earlier attempt."""
        gpus = {tenant.slice.gpu for tenant in self.tenants(claim.intent.ids)}
        readings = await self.driver.read(gpus, process_memory)
        tenants = self.tenants(claim.intent.ids)
        _go_on(claim, obstacles.on_gpus(tenants, self.node, readings))
        sizes = {image.process: Counter(image.memory) for image in claim.intent.images}
        for gpu in gpus:
            booked: dict[Process, Counter[str]] = {}
            for tenant in (each for each in tenants if each.slice.gpu == gpu):
                for process, held in tenant.held_by_process().items():
                    booked.setdefault(process, Counter())[tenant.slice.id] = held
            for process, parts in booked.items():
                parts[next(iter(parts))] += max(readings.get(gpu, {}).get(process.pid, 0) - parts.total(), 0)
                sizes[process] = sizes.get(process, Counter()) | parts
        return [Image(process, dict(parts)) for process, parts in sizes.items()]

    def _store(self, claim: Claim, **changes: Any) -> None:
        try:
            self.note(claim, needed=True, **changes)
        except OSError as error:
            message = f"the agent cannot write in {self.node.store.root} ({error.strerror}): make room there"
            raise _Stop(Refusal(Obstacle.FAILED, message)) from None

    async def _take_all(self, claim: Claim, step: Step, good: tuple[State, ...]) -> None:
        images = claim.intent.images
        outcomes = await asyncio.gather(*(self.checkpointer.take(step, i.process, i.size) for i in images))
        for image, outcome in zip(images, outcomes, strict=True):
            if outcome.state not in (*good, State.GONE):
                call = f"the driver's {step.value[0]} of process {image.process.pid}"
                raise _Stop(Refusal(Obstacle.FAILED, f"{call} failed ({outcome}): it will be tried again"))

    async def _restore(self, claim: Claim) -> bool:
        """Returns whether no process is left checkpointed, or raises `NoRoom`."""
        images = claim.intent.images
        found = await asyncio.gather(*(self.checkpointer.state(image.process) for image in images))
        settled = (State.RUNNING, State.LOCKED, State.GONE, State.NO_CUDA)
        away = {
            image.process: image
            for image, each in zip(images, found, strict=True)
            if each.state not in settled
        }
        tenants = self.tenants(claim.intent.ids)
        need: Counter[str] = Counter()
        for image, each in zip(images, found, strict=True):
            if image.process in away and each.state is not State.FAILED:
                for tenant in tenants:
                    need[tenant.slice.gpu] += image.memory.get(tenant.slice.id, 0)
        if any(
            each.state in (State.CHECKPOINTING, State.RESTORING) or each.code == NO_ANSWER for each in found
        ):
            raise NoRoom("the driver has not yet answered, or ended a copy: check the GPU with nvidia-smi")
        await self.round_trip.make_way(need)
        async with self.room.reserved(+need, [process.pid for process in away], tenants):
            outcomes = await asyncio.gather(
                *(
                    self.checkpointer.take(Step.RESTORE, process, image.size)
                    for process, image in away.items()
                )
            )
        complete = True
        for process, outcome in zip(away, outcomes, strict=True):
            failure = f"the driver's Restore of process {process.pid} failed ({outcome})"
            if outcome.is_lost:
                lost = Refusal(
                    Obstacle.FAILED, f"the driver has lost process {process.pid}'s GPU state: restart it"
                )
                log.error("slice %s: %s: %s", claim.key, failure, lost.message)
                self.refuse(claim.intent.ids, lost, process)
                self.note(
                    claim, images=tuple(each for each in claim.intent.images if each.process != process)
                )
            elif outcome.state not in settled:
                claim.message, complete = f"{failure}, and is being tried again", False
        return complete

    async def _unlock(self, claim: Claim) -> tuple[Image, ...]:
        """Returns the processes that may still be locked."""
        images = claim.intent.images
        done = await asyncio.gather(*(self.checkpointer.unlock(image.process) for image in images))
        return tuple(image for image, unlocked in zip(images, done, strict=True) if not unlocked)


def _go_on(claim: Claim, refusal: Refusal | None = None) -> None:
    if claim.phase is not Phase.SUSPENDING or not claim.intent.ids:
        raise _Stop
    if refusal:
        raise _Stop(refusal)


def _holds_calls(tenant: Tenant) -> bool:
    """Says whether every process holds its calls. After a restart, each must first have joined again."""
    tenant.refresh()
    return tenant.holds.acknowledged and all(client.link for client in tenant.clients)
