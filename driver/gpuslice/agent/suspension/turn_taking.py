"""Suspends and resumes a standalone agent's commands, which no controller does for it."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.agent import processes
from gpuslice.agent.control import Phase, Slice
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.suspension.suspender import Ids, Suspender
from gpuslice.agent.tenant import Tenant
from gpuslice.api.errors import GpusliceError
from gpuslice.sharing import turns
from gpuslice.sharing.turns import Amounts, Command, Place

log = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 1.0  # For a process that has died, or an obstacle that has gone.
_GRACE_SECONDS = 30.0
_LAST_WAKES_SECONDS = 60.0
_PLACES = {
    Phase.RUNNING: Place.ON_GPU,
    Phase.SUSPENDING: Place.LEAVING,
    Phase.SUSPENDED: Place.AWAY,
    Phase.RESUMING: Place.ARRIVING,
}


def size_of(slices: Sequence[Slice]) -> Amounts:
    size = Amounts()
    for one in slices:
        size.update({(one.gpu, "memory"): one.memory, (one.gpu, "compute"): one.compute})
    return size


class TurnTaking:
    def __init__(self, node: Node, driver: Driver, suspender: Suspender, turn: float) -> None:
        self._node, self._driver, self._suspender, self._turn = node, driver, suspender, turn
        self._waited_a_turn: set[str] = set()
        self._told_to_end: dict[str, float] = {}
        self._stopping = False

    def capacity(self) -> Amounts:
        gpus = self._driver.gpus
        return Amounts(
            {(gpu.uuid, "memory"): gpu.memory for gpu in gpus} | {(gpu.uuid, "compute"): 100 for gpu in gpus}
        )

    def leases(self) -> dict[str, list[Tenant]]:
        """Returns each command's slices, under the id of the first, and the oldest command first."""
        by_owner: dict[object, list[Tenant]] = {}
        for tenant in sorted(
            self._node.tenants.values(), key=lambda each: (each.record.admitted, each.slice.id)
        ):
            owner = tenant.record.owner
            by_owner.setdefault((owner, tenant.record.admitted) if owner else tenant, []).append(tenant)
        return {tenants[0].slice.id: tenants for tenants in by_owner.values()}

    def commands(self) -> list[Command]:
        now = time.monotonic()
        return [self._command(name, tenants, now) for name, tenants in self.leases().items()]

    def ask_to_resume(self, ids: Ids) -> None:
        """Has slices wait for their room as if they had made a call, even if they were held."""
        self._suspender.resume(tuple(name for name in ids if self._suspender.phase(name) is Phase.SUSPENDING))
        for claim in self._suspender.claims_of(ids):
            if claim.phase is Phase.SUSPENDED:
                self._suspender.release(claim)
        self.step()

    async def run(self) -> None:
        while True:
            changed = self._node.changed
            again_at = self.step()
            if self._suspender.watches:
                await self._suspender.examine()
                again_at = min(again_at, time.monotonic() + _LOOK_EVERY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(again_at if self._suspender.watches else None):
                    await changed.wait()

    def step(self) -> float:
        """Begins whatever is due, and returns when more will be."""
        leases, commands, capacity, now = self.leases(), self.commands(), self.capacity(), time.monotonic()
        ids = {name: tuple(tenant.slice.id for tenant in tenants) for name, tenants in leases.items()}
        movable = turns.movable(commands, capacity)
        self._suspender.watch(tuple(ids[each.name] for each in movable if leases[each.name][0].record.owner))
        plan = turns.decide(commands, capacity, now, self._turn)
        self._waited_a_turn &= leases.keys()
        self._told_to_end = {name: at for name, at in self._told_to_end.items() if name in leases}
        for command in commands:
            name = command.name
            try:
                if command.place is Place.AWAY and not command.was_suspended:
                    for tenant in leases[name]:
                        self._node.add(replace(tenant.record, was_suspended=True))
                if name in plan.suspend and not self._stopping:
                    self._suspender.suspend(ids[name], plan.suspend[name])
            except (OSError, GpusliceError) as error:
                log.error("cannot suspend %s: %s", _describe(leases[name]), error)
            if name in plan.resume:
                self._waited_a_turn.discard(name)
                if now - (command.waiting_since or now) >= self._turn:
                    self._waited_a_turn.add(name)
                self._suspender.resume(ids[name])
            if name in plan.end and not self._stopping:
                self._end(name, leases[name], now)
            if name in plan.behind:
                self._explain(leases[name], [leases[other] for other in plan.behind[name]])
        return plan.again_at

    async def wake_what_fits(self) -> None:
        """Resumes the commands for which there is room, since none can be while no agent runs."""
        self._stopping = True
        self._suspender.resume(
            tuple(name for name, claim in self._suspender.claims.items() if claim.phase is Phase.SUSPENDING)
        )
        free = self.capacity()
        free.subtract(turns.total(each for each in self.commands() if each.place is not Place.AWAY))
        for command in self.commands():
            if command.place is Place.AWAY and turns.fits(command, free):
                free.subtract(command.size)
                self._suspender.resume(tuple(tenant.slice.id for tenant in self.leases()[command.name]))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WAKES_SECONDS):
                    while any(claim.phase is Phase.RESUMING for claim in self._suspender.claims.values()):
                        await self._node.changed.wait()
        finally:
            for name, tenants in self.leases().items():
                if self._suspender.phase(name) is not Phase.RUNNING:
                    log.warning(
                        "%s stays suspended, and its CUDA calls wait, until an agent is started in %s again",
                        *(_describe(tenants), self._node.store.root),
                    )

    def _command(self, name: str, tenants: list[Tenant], now: float) -> Command:
        record, activities = tenants[0].record, [self._suspender.activity(tenant, now) for tenant in tenants]
        # The slices of a command that starts suspended resume one by one.
        first = next((each for each in activities if each.phase is not Phase.RUNNING), activities[0])
        held = any(claim.intent.held for claim in self._suspender.claims_of([name]))
        waits = [each.waiting_for for each in activities if each.waiting_for is not None]
        may_wake = bool(record.owner or self._suspender.claims_of([name])) and not held and not self._stopping
        return Command(
            name=name,
            size=size_of([tenant.slice for tenant in tenants]),
            place=_PLACES[first.phase],
            since=now - first.in_phase_for,
            active_at=now - min(each.idle_for for each in activities),
            waiting_since=now - max(waits) if waits and may_wake else None,
            suspend_after=record.suspend_after,
            was_suspended=record.was_suspended,
            waited_a_turn=name in self._waited_a_turn,
            suspendable=bool(record.owner) and not any(each.obstacle for each in activities),
            preemptible=record.preemptible,
        )

    def _end(self, name: str, tenants: list[Tenant], now: float) -> None:
        owner = tenants[0].record.owner
        assert owner
        if name not in self._told_to_end:
            log.warning(
                "%s is ended: it is preemptible, cannot be suspended, and is in another's room",
                _describe(tenants),
            )
            self._told_to_end[name], number = now, signal.SIGTERM
        elif now > self._told_to_end[name] + _GRACE_SECONDS:
            number = signal.SIGKILL
        else:
            return
        for pid in processes.descendants(owner):
            with suppress(OSError):
                os.kill(pid, number)

    def _explain(self, waiter: list[Tenant], others: list[list[Tenant]]) -> None:
        obstacles = [(other, self._suspender.activity(other[0]).message) for other in others]
        stuck = [
            (other, why)
            for other, why in obstacles
            if why and self._suspender.phase(other[0].slice.id) is Phase.RUNNING
        ]
        message = (
            f"it waits for its turn, after {', '.join(map(_describe, others)) or 'those that waited first'}"
        )
        if stuck:
            message = (
                f"it waits for {_describe(stuck[0][0])} to end, as that cannot be suspended: {stuck[0][1]}"
            )
        for claim in self._suspender.claims_of([waiter[0].slice.id]):
            if stuck and claim.message != message:
                log.warning("%s cannot resume: %s", _describe(waiter), message)
            claim.message = message


def _describe(tenants: list[Tenant]) -> str:
    owner = tenants[0].record.owner
    return f"command {owner.pid}" if owner else f"slice {tenants[0].slice.id}"
