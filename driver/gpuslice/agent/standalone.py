"""Chooses the GPU for a command's slice, on a machine with no Kubernetes to do that."""

import enum
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuslice.agent import processes
from gpuslice.agent.control import Admit, AgentRefused, Lease, Slice
from gpuslice.agent.driver import Driver
from gpuslice.agent.node import Node
from gpuslice.agent.processes import MARK_VARIABLE, Process
from gpuslice.agent.store import Record
from gpuslice.agent.suspension.host_memory import NODE_MARGIN
from gpuslice.agent.suspension.suspender import Ids, Suspender
from gpuslice.agent.suspension.turn_taking import TurnTaking
from gpuslice.api.quantity import MIB
from gpuslice.gpu.discovery import Gpu
from gpuslice.sharing import turns
from gpuslice.sharing.turns import Command, Place

# For how long a command waits for the driver's round trip, which may find no room once it has started.
_ROUND_TRIP_SECONDS = 6.0


@dataclass(frozen=True)
class Settings:
    variables: Mapping[str, str]  # For every command's environment.
    oversubscription: float = 2.0
    turn: float = 300.0


class _Room(enum.IntEnum):
    """Lists the kinds of room, the best first."""

    OWN = 0
    LENT = 1
    IN_TURNS = 2
    NONE = 3


class Standalone:
    def __init__(self, node: Node, driver: Driver, suspender: Suspender, settings: Settings) -> None:
        self.turn_taking = TurnTaking(node, driver, suspender, settings.turn)
        self._node, self._driver, self._suspender, self._settings = node, driver, suspender, settings

    async def get_ready_for(self, wanted: Admit) -> None:
        """Returns when the driver's round trip, which a command may need, is in no command's way."""
        round_trip = self._suspender.round_trip
        if wanted.suspend_after or round_trip.pending:
            await round_trip.finish(_ROUND_TRIP_SECONDS)
        await round_trip.make_way(self._driver.audits)

    def admit(self, wanted: Admit, owner: Process) -> Lease:
        """Leases a slice of each GPU named, or of the fullest one that has room; all of them or none."""
        node = self._node
        node.sweep()
        self.turn_taking.step()
        gpus, room = self._choose(wanted)
        slices = tuple(
            Slice(
                id=f"run-{owner.pid}-{secrets.token_hex(8)}",  # Knowing it is what lets a process in.
                gpu=gpu.uuid,
                memory=wanted.memory or gpu.memory,
                compute=wanted.compute,
                limit=wanted.limit,
            )
            for gpu in gpus
        )
        now = time.time()
        for one in slices:
            record = Record(
                slice=one,
                owner=owner,
                admitted=now,
                suspend_after=wanted.suspend_after,
                preemptible=wanted.preemptible,
            )
            self._suspender.add(record, suspended=room is _Room.IN_TURNS)
        return Lease(
            slices=slices,
            preload=(str(node.store.install("libgpuslice")), str(node.store.install("libgpuslice-exec"))),
            environment={
                **self._settings.variables,
                "GPUSLICE_SLICES": ":".join(str(node.store.directory(one.id)) for one in slices),
                "GPUSLICE_CONFINED": "1",
                MARK_VARIABLE: str(owner.mark),
                "CUDA_VISIBLE_DEVICES": ",".join(one.gpu for one in slices),
            },
            notice=self._notice(wanted, room),
        )

    def slices_of(self, pid: int) -> Ids:
        """Returns the slices of the newest command that is this process, or one of its ancestors."""
        for tenants in reversed(self.turn_taking.leases().values()):
            owner = tenants[0].record.owner
            if owner and (owner.pid == pid or processes.descends_from(pid, owner)):
                return tuple(tenant.slice.id for tenant in tenants)
        raise AgentRefused(f"process {pid} has no slice here: give the pid of a command of `gpuslice run`")

    def _choose(self, wanted: Admit) -> tuple[list[Gpu], _Room]:
        commands, known = self.turn_taking.commands(), self._driver.gpus
        named = list(dict.fromkeys(_named(known, name) for name in wanted.gpus))
        need = sum(wanted.memory or gpu.memory for gpu in named)
        rooms = {gpu: self._room(gpu, wanted, commands, need) for gpu in named or known}
        chosen = named or [min(known, key=lambda gpu: (rooms[gpu][0], _left(gpu, commands)))]
        if (room := max(rooms[gpu][0] for gpu in chosen)) is not _Room.NONE:
            return chosen, room
        size = f"{wanted.memory // MIB} MiB" if wanted.memory else "all the memory"
        left = "; ".join(
            f"GPU {gpu.index} has {max(memory, 0) // MIB} MiB and compute {max(compute, 0)} left{why}"
            for gpu, (_, why) in rooms.items()
            for memory, compute in [_left(gpu, commands)]
        )
        raise AgentRefused(
            f"there is no room for {size} and compute {wanted.compute} ({left}): ask for less, or wait for "
            "another command to end"
        )

    def _room(self, gpu: Gpu, wanted: Admit, commands: list[Command], need: int) -> tuple[_Room, str]:
        """Returns the best kind of room that a GPU has, and why it cannot be lent if that is all it has."""
        memory = wanted.memory or gpu.memory

        def fits_beside(others: list[Command]) -> bool:
            memory_left, compute_left = _left(gpu, others)
            return memory <= memory_left and wanted.compute <= compute_left

        if fits_beside(commands):
            return _Room.OWN, ""
        # The room of a command that waits to resume is no longer there to lend.
        present = [each for each in commands if each.place is not Place.AWAY or each.waiting_since]
        staying = [each for each in present if not (each.suspend_after and each.suspendable)]
        if fits_beside(present):
            room = _Room.LENT
        elif wanted.suspend_after and fits_beside(staying):
            room = _Room.IN_TURNS
        else:
            return _Room.NONE, ""
        ratio = self._settings.oversubscription
        if not wanted.borrow:
            cause = "--no-borrow is given"
        elif gpu.memory - _left(gpu, commands)[0] + memory > ratio * gpu.memory:
            cause = f"the agent's --oversubscription of {ratio:g} is reached"
        elif refusal := self._suspender.round_trip.refusal:
            cause = refusal.message
        elif (
            not wanted.preemptible
            and max(need, memory) + NODE_MARGIN > self._suspender.host_memory_available()
        ):
            cause = "the machine has too little memory available to suspend this command"
        else:
            return room, ""
        return _Room.NONE, f", and more that is not lent because {cause}"

    def _notice(self, wanted: Admit, room: _Room) -> str:
        round_trip = self._suspender.round_trip
        if wanted.suspend_after and round_trip.refusal and not round_trip.pending:
            return f"this command will not be suspended for now: {round_trip.refusal.message}"
        if room is _Room.OWN:
            return ""
        if wanted.suspend_after:
            return "this command takes turns on its GPU, so a CUDA call may have to wait for its turn"
        otherwise = ", or ended if it cannot be" if wanted.preemptible else ""
        return f"this command borrows another's room, and is suspended when that one wakes{otherwise}"


def _named(gpus: Sequence[Gpu], name: str) -> Gpu:
    for gpu in gpus:
        if name in (str(gpu.index), gpu.uuid):
            return gpu
    known = ", ".join(str(gpu.index) for gpu in gpus)
    raise AgentRefused(f"there is no GPU {name[:80]!r} to slice: give a UUID, or one of {known}")


def _left(gpu: Gpu, commands: list[Command]) -> tuple[int, int]:
    used = turns.total(commands)
    return gpu.memory - used[gpu.uuid, "memory"], 100 - used[gpu.uuid, "compute"]
