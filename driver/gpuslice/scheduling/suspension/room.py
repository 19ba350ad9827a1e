"""Works out what must leave a waking slice's GPUs before it fits on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import Cause
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.slices.gpu import Role, SliceOnGpu
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.cluster.suspension import ClaimState
from gpuslice.scheduling.suspension.victims import Clearing, Lack, VictimFinder, WakeVictim, is_ending
from gpuslice.scheduling.workload import AdmittedWorkload

BEHIND_PEERS = Clearing(ready_at=math.inf, is_in_turn=True)
"""A wake's turn comes only after that of peers which are still waiting for theirs."""


@dataclass(frozen=True, slots=True, eq=False)
class Waking:
    """Describes a suspended claim that waits to resume."""

    claim: ResourceClaim
    workload: AdmittedWorkload
    state: ClaimState
    since: float
    role: Role
    """The weakest that it has on any of its GPUs."""
    is_protected: bool
    slices: Mapping[DeviceId, SliceOnGpu]
    need: Lack

    @classmethod
    def of(cls, cache: Cache, key: str) -> Self:
        found = [
            (d, e)
            for d in cache.slices.gpus_of(key)
            for e in cache.slices.gpu(d).slices
            if e.claim.key == key
        ]
        first, role = found[0][1], max((each.role for _, each in found), key=list(Role).index)
        need = sum((_on(device, each.amounts) for device, each in found), Lack())
        since = first.state.waiting_since or 0
        return cls(first.claim, first.workload, first.state, since, role, first.protected, dict(found), need)

    def takes_turns_with(self, other: "Waking") -> bool:
        theirs = other.slices
        return any(d in theirs and each.takes_turns_with(theirs[d]) for d, each in self.slices.items())


class RoomHold(NamedTuple):
    """Keeps the room of a wake that has been decided on, from those behind it."""

    waking: Waking
    clearing: Clearing


def make_room(finder: VictimFinder, waking: Waking, ahead: Sequence[RoomHold]) -> Clearing | None:
    """Returns how the claim gets its room behind the wakes `ahead`, or None if it cannot."""
    cache, now = finder.cache, finder.now
    free, held = Lack(), dict[str, Lack]()
    residents = [(d, each) for d in waking.slices for each in cache.slices.gpu(d).slices if each.resident]
    for device, each in residents:
        held.setdefault(each.claim.key, Lack()).update(_on(device, each.amounts))
    for device in waking.slices:
        free.update(_on(device, cache.slices.gpu(device).free))
        if waking.role is not Role.OWNER:
            free.subtract(_on(device, cache.slices.nominated_on(device)))
        elif (peer := waking.slices[device]).takes_turns:  # It may have been suspended for a new pod.
            free.subtract(_on(device, cache.slices.nominated_on(device, queue=peer.queue)))
    binding = [each for each in ahead if _binds(each, waking, now)]
    going = {claim.key for each in binding for victim in each.clearing.victims for claim in victim.claims}
    going |= {each.claim.key for _, each in residents if finder.is_leaving(each.workload, each.claim)}
    eventually = free.copy()
    for hold in binding:
        eventually.subtract(hold.waking.need)
        # Owners fit their GPU together, so one that finds its room free delays no other for long.
        if hold.clearing.is_free or waking.role is not Role.OWNER or hold.waking.takes_turns_with(waking):
            free.subtract(hold.waking.need)
    for key in going & held.keys():
        eventually.update(held[key])
    lack = _lack(waking.need, eventually)
    if not (lack or _lack(waking.need, free)):
        return Clearing(is_free=True)

    def candidates(finder: VictimFinder) -> Iterator[WakeVictim | None]:
        for device, each in residents:
            if each.claim.key not in going and not is_ending(cache, each.workload, now):
                yield _as_victim(finder, waking, device, each)

    victims = finder.fewest(lack, candidates, lambda claim: held.get(claim.key, Lack())) if lack else []
    if victims is None:
        return BEHIND_PEERS if any(each.waking.takes_turns_with(waking) for each in binding) else None
    own = Clearing.of(victims)
    return replace(
        own,
        ready_at=max([own.ready_at, *(each.clearing.ready_at for each in binding)]),
        is_in_turn=own.is_in_turn if victims else any(each.takes_turns for each in waking.slices.values()),
    )


def _binds(hold: RoomHold, waking: Waking, now: float) -> bool:
    """Returns whether an earlier wake goes first. One that waits for its turn holds up only its own queue."""
    if hold.waking.slices.keys().isdisjoint(waking.slices):
        return False
    if hold.clearing.ready_at <= now or hold.waking.takes_turns_with(waking):
        return True
    return waking.role is not Role.OWNER and not (waking.role is Role.PEER and hold.clearing.is_in_turn)


def _as_victim(
    finder: VictimFinder, waking: Waking, device: DeviceId, other: SliceOnGpu
) -> WakeVictim | None:
    """Returns how a running slice could give way to the waking one, if that has a better right."""
    own, cache = waking.slices[device], finder.cache
    if other.protected or own.role is Role.NO_RIGHT:
        return None
    rule = cache.usage.tree.idle.get(other.queue)
    if rule and (own.takes_turns_with(other) or own.role is other.role is Role.PEER):
        return finder.in_turn(other.workload, other.claim, rule)
    order = cache.slices.gpu(device).slices
    is_ahead = other.role is Role.PEER or _index(order, other) < _index(order, own)
    if other.role is Role.OWNER or (own.role is Role.BORROWER and is_ahead):
        return None
    cause = Cause.TURN if other.role is Role.PEER else Cause.DISPLACED
    return finder.at_once(other.workload, other.claim, cause, sparing=waking.claim)


def _index(order: Sequence[SliceOnGpu], one: SliceOnGpu) -> int:
    return next(number for number, each in enumerate(order) if each.claim.key == one.claim.key)


def _lack(need: Lack, free: Lack) -> Lack:
    return +Lack({key: amount - free[key] for key, amount in need.items()})


def _on(device: DeviceId, amounts: Mapping[str, int]) -> Lack:
    return Lack({(device, name): amount for name, amount in amounts.items()})
