"""Which faults a seed brings, and how each is brought about."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count, product

from e2e.chaos import harm
from e2e.chaos.api import LEASES, Api, path
from e2e.chaos.census import (
    AGENT,
    API_SERVER,
    CONTROLLER,
    HELPER,
    HUB,
    KUBELET,
    NODE,
    OURS,
    PLUGIN,
    Census,
    Process,
)
from gpuslice.api.errors import GpusliceError
from gpuslice.sandbox import chart
from gpuslice.sandbox.control_plane import SERVICE_ADDRESS

KILL, PAUSE, CUT, SICKEN = "kill", "pause", "cut off", "sicken"
GPU = "GPU"
EVERY_FAULT = (
    *product((KILL, PAUSE, CUT), (CONTROLLER, PLUGIN, AGENT, KUBELET, API_SERVER)),
    (SICKEN, GPU),
    (KILL, HELPER),
)
_ILLNESSES = ("xid=79", "ecc", "lost", "hang")
_PATIENCE = 180
_LONGER_THAN_THE_LEASE = 16


@dataclass(frozen=True)
class Fault:
    harm: str
    program: str
    node: str
    """The API server has none, and of the controllers it is the leader that is hit."""
    delay: float
    """From the start of its burst."""
    seconds: float
    one_way: bool = False
    """Cut off, it can still send: its requests take effect, and it hears no reply."""
    gpu: int = 0
    illness: str = ""

    def __str__(self) -> str:
        parts = (
            f"{self.harm} {self.program}",
            self.illness and f"{self.gpu} ({self.illness})",
            self.node and f"on {self.node}",
            self.harm != KILL and f"for {self.seconds:.1f} s",
            self.one_way and "one way",
        )
        return " ".join(filter(None, parts))


def draw(seed: int, faults: int, nodes: Sequence[str], spare_from: int) -> list[list[Fault]]:
    """Bursts of faults that overlap. They are dealt from decks, each of which has every fault once.

    After `spare_from` faults our own programs are no longer killed, so that their memory can be followed.
    """
    dice = random.Random(f"faults {seed}")
    dealt: list[Fault] = []
    while len(dealt) < faults:
        for kind, program in dice.sample(EVERY_FAULT, len(EVERY_FAULT)):
            if not (len(dealt) >= spare_from and kind == KILL and program in OURS):
                dealt.append(_fault(dice, kind, program, nodes))
    del dealt[faults:]
    bursts = []
    while dealt:
        bursts.append(dealt[: dice.randint(6, 14)])
        del dealt[: len(bursts[-1])]
    return bursts


def _fault(dice: random.Random, kind: str, program: str, nodes: Sequence[str]) -> Fault:
    node = "" if program in (CONTROLLER, API_SERVER) else dice.choice(nodes)
    delay, seconds = dice.uniform(0, 6), dice.uniform(1, 6)
    if kind == SICKEN:
        return Fault(
            kind, program, node, delay, seconds + 5, False, dice.randrange(4), dice.choice(_ILLNESSES)
        )
    if program == CONTROLLER and dice.random() < 0.4:
        seconds = _LONGER_THAN_THE_LEASE
    return Fault(
        kind, program, node, delay, seconds, kind == CUT and program != AGENT and dice.random() < 0.5
    )


class Saboteur:
    def __init__(self, census: Census, api: Api, say: Callable[[str], None]) -> None:
        self._census, self._api, self._say = census, api, say
        self._busy: dict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._priorities = count(100)
        self.done: list[Fault] = []

    async def strike(self, burst: Sequence[Fault]) -> None:
        """Returns when all of them are undone, and what was killed runs again."""
        async with asyncio.TaskGroup() as tasks:
            for fault in burst:
                tasks.create_task(self._inflict(fault))

    async def _inflict(self, fault: Fault) -> None:
        await asyncio.sleep(fault.delay)
        async with self._busy[fault.program, fault.node]:
            while True:
                victim = await self._victim(fault)
                with suppress(ProcessLookupError, FileNotFoundError):  # It ended by itself just now.
                    self._say(f"{fault} (pid {victim.pid})")
                    await self._hurt(victim, fault)
                    self.done.append(fault)
                    return

    async def _hurt(self, victim: Process, fault: Fault) -> None:
        if fault.harm == KILL:
            harm.kill(victim)
            if fault.program != HELPER:  # The agent starts another only when it needs one.
                await self._running(victim.program, victim.node, lambda each: each != victim)
        elif fault.harm == CUT and fault.program == AGENT:
            await harm.hang_up(victim, fault.seconds)
        else:
            with ExitStack() as undo:
                if fault.harm == PAUSE:
                    undo.enter_context(harm.paused(victim))
                elif fault.harm == SICKEN:
                    undo.enter_context(harm.sick(victim, fault.gpu, fault.illness))
                else:
                    self._cut_off(victim, fault.one_way, undo)
                await asyncio.sleep(fault.seconds)

    def _cut_off(self, victim: Process, one_way: bool, undo: ExitStack) -> None:
        """The API server from all nodes and their pods; any other from the API server."""

        def drop(router: Process, **packets: str | int) -> None:
            undo.enter_context(harm.dropping(router, priority=next(self._priorities), **packets))

        (hub,) = self._census.find(HUB)
        if victim.program == API_SERVER:
            addresses = {"10.200.0.0": 16, "10.244.0.0": 16}
        else:
            addresses = {victim.address(): 32}
        for address, length in addresses.items():
            drop(hub, dst=address, dst_len=length)
            for node in () if one_way else self._census.find(NODE, victim.node):
                drop(node, src=address, src_len=length, dst=SERVICE_ADDRESS, dst_len=32)

    async def _victim(self, fault: Fault) -> Process:
        if fault.program != CONTROLLER:
            return await self._running(NODE if fault.program == GPU else fault.program, fault.node)
        lease = await self._api.insist("GET", path(LEASES, chart.NAMESPACE, chart.CONTROLLER))
        holder = lease["spec"].get("holderIdentity", "")
        return await self._running(CONTROLLER, "", lambda each: not holder or each.host_name() in holder)

    async def _running(
        self, program: str, node: str, fits: Callable[[Process], bool] = lambda _: True
    ) -> Process:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                while True:
                    with suppress(OSError, StopIteration):
                        return next(filter(fits, self._census.find(program, node)))
                    await asyncio.sleep(0.5)
        raise GpusliceError(f"no {program} has run {node and f'on {node} '}for {_PATIENCE} s")
