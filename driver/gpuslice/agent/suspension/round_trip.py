"""Tries a checkpoint and a restore on the node's own driver, before any tenant's process is trusted to it.

It runs only once a slice may be suspended, and a pass is remembered until the driver or the boot changes.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress

from gpuslice.agent import processes
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.suspension.checkpointer import NOT_SUPPORTED, Checkpointer, Cuda, Step, end
from gpuslice.agent.suspension.claim import boot
from gpuslice.agent.suspension.host_memory import HostMemory
from gpuslice.agent.suspension.obstacles import Refusal
from gpuslice.agent.suspension.room import Room
from gpuslice.agent.tenant import Tenant
from gpuslice.api.quantity import MIB
from gpuslice.api.suspension import Obstacle
from gpuslice.gpu import nvml
from gpuslice.gpu.usage import memory_of

log = logging.getLogger(__name__)

OLDEST_DRIVER = 570
ROOM = 1024 * MIB  # For a context and a little data.
_HOST_ROOM = ROOM + 512 * MIB  # For the image of that, and for two processes that load libcuda.
_LONGEST_SECONDS = 90.0
_AGAIN_WITHOUT_ROOM_SECONDS = 2.0
_AGAIN_AFTER_FAILURE_SECONDS = 600.0
_FREED_WITHIN_SECONDS = 2.0


class RoundTrip:
    def __init__(
        self,
        node: Node,
        driver: Driver,
        room: Room,
        host_memory: HostMemory,
        checkpointer: Checkpointer,
        cuda: Cuda,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._node, self._driver, self._room, self._host_memory = node, driver, room, host_memory
        self._checkpointer, self._cuda, self._tasks = checkpointer, cuda, tasks
        self._passed = node.store.round_trip()
        self._cause = "the driver has yet to pass a trial of suspension"
        self._again_at = 0.0
        self._task: asyncio.Task[None] | None = None
        self._trial: asyncio.Task[str] | None = None
        self._gpu: str | None = None

    @property
    def refusal(self) -> Refusal | None:
        return None if self._passed == self._stamp() else Refusal(Obstacle.DRIVER, self._cause)

    @property
    def pending(self) -> bool:
        return self._task is not None

    def start(self) -> None:
        """Starts the round trip, unless it has passed, is under way, or was tried a short while ago."""
        if self.refusal and not self._task and time.monotonic() >= self._again_at:
            self._task = self._tasks.create_task(self._run())

    async def finish(self, seconds: float | None = None) -> None:
        self.start()
        if self._task:
            await asyncio.wait([self._task], timeout=seconds)

    async def make_way(self, gpus: Collection[str]) -> None:
        """Returns once the round trip holds nothing on these GPUs. It is tried again later."""
        if self._task and self._trial and self._gpu in gpus:
            if not self._trial.cancelling():
                self._trial.cancel()
            await asyncio.wait([self._task])

    def _stamp(self) -> str:
        return " ".join((boot(), *sorted({gpu.driver_version for gpu in self._driver.gpus}), "passed"))

    async def _run(self) -> None:
        pause = _AGAIN_WITHOUT_ROOM_SECONDS
        try:
            if (failure := await self._try_somewhere()) == "":
                self._passed = self._stamp()
                log.info("the driver has passed a round trip, so slices can be suspended")
                with suppress(OSError):
                    self._node.store.save_round_trip(self._passed)
            elif failure:
                self._cause, pause = failure, _AGAIN_AFTER_FAILURE_SECONDS
                log.warning("no slice can be suspended: %s", failure)
        finally:
            self._again_at = time.monotonic() + pause
            self._task = None
            self._node.notify()

    async def _try_somewhere(self) -> str | None:
        """Returns why it failed, or nothing if it passed, or None if it could not be tried."""
        if (lacking := _HOST_ROOM - await asyncio.to_thread(self._host_memory.own_room)) > 0:
            return (  # The kernel would kill the agent, and then each one that takes its place.
                "the driver's trial of suspension would not fit under the agent's own memory limit: raise "
                f"that by at least {-(-lacking // MIB)} MiB"
            )
        give_up = time.monotonic() + _AGAIN_WITHOUT_ROOM_SECONDS
        while not self._driver.gpus and time.monotonic() < give_up:  # The agent has only just started.
            await asyncio.sleep(0.05)
        for gpu in self._driver.gpus:
            if int(gpu.driver_version.partition(".")[0]) < OLDEST_DRIVER:
                return f"driver {gpu.driver_version} cannot checkpoint: install {OLDEST_DRIVER} or later"
        readings = await self._driver.read(self._driver.audits, memory_of)
        places = [
            (gpu.uuid, lenders)
            for gpu in self._driver.gpus
            if gpu.uuid in readings and readings[gpu.uuid].free >= ROOM
            if (lenders := self._lenders(gpu.uuid, gpu.memory)) is not None
        ]
        if not places:
            self._cause = f"the driver's trial of suspension waits for {ROOM // MIB} MiB unused on any GPU"
            return None
        self._gpu, lenders = min(places, key=lambda place: len(place[1]))
        with ExitStack() as loans:
            for lender in lenders:
                lender.holds.set(lent=True)
                loans.callback(lender.holds.set, lent=False)
            self._trial = trial = self._tasks.create_task(self._try_on(self._gpu))
            trial.add_done_callback(lambda _: self._node.notify())
            while not trial.done():
                if any(lender.holds.deferred for lender in lenders) and not trial.cancelling():
                    trial.cancel()
                await self._node.changed.wait()
            if pid := self._driver.own_pid:
                await self._driver.until_freed([self._gpu], {pid}, _FREED_WITHIN_SECONDS)
                self._driver.own_pid = None
        self._trial = None
        return None if trial.cancelled() else trial.result()

    def _lenders(self, gpu: str, size: int) -> list[Tenant] | None:
        """Returns the slices whose unused memory would be needed on a GPU, or None if it has no room.

        Memory that belongs to nobody needs none. A lender that asks for more memory ends the round trip.
        """
        tenants = self._node.on(gpu)
        if self._room.is_restoring(gpu) or not all(tenant.slice.shim for tenant in tenants):
            return None
        if size - sum(tenant.slice.memory for tenant in tenants) >= ROOM:
            return []
        roomy = [each for each in tenants if each.ledger.free >= 2 * ROOM and not each.holds.suspended]
        return [min(roomy, key=lambda tenant: tenant.holds.active_at)] if roomy else None

    async def _try_on(self, gpu: str) -> str:
        subject = None
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                subject = await self._cuda.start("subject.py", CUDA_VISIBLE_DEVICES=gpu)
                self._driver.own_pid = subject.pid
                failure = await self._steps(subject)
        except (OSError, nvml.NvmlError) as error:
            failure = str(error) or "it did not end in time"
        finally:
            await end(subject)
        return failure and f"the driver failed a trial of suspension ({failure}): try a later driver"

    async def _steps(self, subject: asyncio.subprocess.Process) -> str:
        assert subject.stdin and subject.stdout
        said = (await subject.stdout.readline()).decode(errors="replace").strip()
        if said != "ready" or not (process := processes.identify(subject.pid)):
            return said or "the process did not start"
        for step in Step:
            name, _, after = step.value
            if (outcome := await self._checkpointer.take(step, process)).state is not after:
                return f"{name}: {'it has no such call' if outcome.code == NOT_SUPPORTED else outcome}"
        subject.stdin.write(b"\n")
        said = (await subject.stdout.readline()).decode(errors="replace").strip()
        return "" if said == "same" else said or "the process died"
