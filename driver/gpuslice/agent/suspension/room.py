"""Sees that a GPU has the memory free for a restore, and keeps it free until the restore has ended.

A restore that runs out of memory cannot be tried again. That the room is reserved is not enough:
its last user may not have gone yet, or a process with no claim may be there.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import ExitStack, asynccontextmanager

from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.tenant import Tenant
from gpuslice.api.quantity import MIB
from gpuslice.gpu.usage import Memory, memory_of

# What the driver may load for a process before the shim can refuse it.
_OVERDRAFT = 1024 * MIB
_PAUSE_SECONDS = 1.0  # For how long neighbours are given to acknowledge their hold.


class NoRoom(Exception):
    """The memory is not seen to be free, for the reason given."""


class Room:
    def __init__(self, node: Node, driver: Driver) -> None:
        self._node = node
        self._driver = driver
        # The restores that are under way: their pids, and what they need of each GPU.
        self._restores: list[tuple[Collection[int], Mapping[str, int]]] = []
        self._ended = 0  # How many have ended: a reading from before the last of them shows too much free.

    def is_restoring(self, gpu: str) -> bool:
        return any(gpu in need for _, need in self._restores)

    @asynccontextmanager
    async def reserved(
        self, need: Mapping[str, int], pids: Collection[int], ours: Collection[Tenant]
    ) -> AsyncIterator[None]:
        """Keeps so many bytes of each GPU for the block, or raises `NoRoom`.

        Only if a GPU's other slices could take that memory are their calls held meanwhile.
        """
        with ExitStack() as pauses:
            spare, readings = await self._spare(need, ours)
            if tight := [gpu for gpu in need if spare[gpu] < self._could_take(gpu, readings[gpu], ours)]:
                for gpu in tight:
                    pauses.enter_context(self._node.paused(gpu))
                give_up = time.monotonic() + _PAUSE_SECONDS
                while time.monotonic() < give_up and not all(
                    tenant.holds.acknowledged for gpu in tight for tenant in self._neighbours(gpu, ours)
                ):
                    await asyncio.sleep(0.001)
                await self._spare(need, ours)
            self._restores.append((pids, need))
            try:
                yield
            finally:
                self._restores.remove((pids, need))
                self._ended += 1

    async def _spare(
        self, need: Mapping[str, int], ours: Collection[Tenant]
    ) -> tuple[dict[str, int], dict[str, Memory]]:
        """Returns what each GPU would have left after all that is granted or being restored, and `need`."""
        ended = None
        while ended != self._ended:
            ended = self._ended
            readings = await self._driver.read(need, memory_of)
        spare = {}
        for gpu, size in need.items():
            if gpu not in readings:
                raise NoRoom(f"NVML does not say how much of {gpu} is free: check the GPU with nvidia-smi")
            reading = readings[gpu]
            granted = sum(
                max(tenant.ledger.used - _measured(tenant, reading), 0)
                for tenant in self._neighbours(gpu, ours)
                if not tenant.holds.suspended and _measured(tenant, reading)
            )
            coming = sum(
                max(other.get(gpu, 0) - sum(reading.by_pid.get(pid, 0) for pid in pids), 0)
                for pids, other in self._restores
            )
            spare[gpu] = reading.free - granted - coming - size
            if spare[gpu] < 0:
                holders = ", ".join(map(str, sorted(reading.by_pid, key=reading.by_pid.__getitem__)[:-9:-1]))
                raise NoRoom(
                    f"{gpu} lacks {-(spare[gpu] // MIB)} MiB of the {size // MIB} MiB that it needs: its "
                    f"memory is held by the processes {holders or 'of another pid namespace'}"
                )
        return spare, readings

    def _could_take(self, gpu: str, reading: Memory, ours: Collection[Tenant]) -> int:
        return sum(
            max(tenant.slice.memory - tenant.ledger.used, 0) + _OVERDRAFT
            for tenant in self._neighbours(gpu, ours)
            if not tenant.holds.suspended or self.is_restoring(gpu) or _measured(tenant, reading)
        )

    def _neighbours(self, gpu: str, ours: Collection[Tenant]) -> list[Tenant]:
        return [tenant for tenant in self._node.on(gpu) if tenant not in ours]


def _measured(tenant: Tenant, reading: Memory) -> int:
    return sum(reading.by_pid.get(process.pid, 0) for process in tenant.held_by_process())
