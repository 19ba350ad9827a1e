"""Decides, for the slices that wait to resume on some GPUs, which resume now and who gives way to the rest.

Each is decided afresh from the cache, so a new leader goes on from any step. A wake for which room is being
made keeps that room from the wakes behind it, and so none is starved.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuslice.api.resource import ResourceClaim
from gpuslice.api.suspension import SuspensionReason
from gpuslice.api.times import format_instant
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.slices.gpu import Role, fits
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.suspension.quota import QuotaHold, make_quota, quota_hold
from gpuslice.scheduling.suspension.room import BEHIND_PEERS, RoomHold, Waking, make_room
from gpuslice.scheduling.suspension.victims import Clearing, Loss, VictimFinder, WakeVictim, is_ending
from gpuslice.scheduling.workload import AdmittedWorkload

_LEAVING = "it resumes when the slices that are leaving its GPU have gone"
_TURN = "it resumes in its turn, when a slice of its queue is idle or has run for the queue's idle.turn"
_GUARDED = "a PodDisruptionBudget delays the eviction of the pods that run in its room"
_NO_ROOM = "its GPU is full of slices that it may not displace, and it resumes when one ends or is suspended"


@dataclass(frozen=True, slots=True)
class Wake:
    """Decides on one claim that waits to resume. With no `reason`, it resumes now."""

    claim: ResourceClaim
    workload: AdmittedWorkload
    since: float
    has_right: bool
    reason: SuspensionReason | None = None
    message: str = ""
    victims: Sequence[WakeVictim] = ()
    """The slices that are to give way now."""
    to_be_evicted: Sequence[ResourceClaim] = ()
    """The claims that are to be evicted later, unless their nodes report that they can be suspended."""
    is_in_turn: bool = False
    """Whether it waits only for its peers, as it will again and again."""
    expired_at: float | None = None
    """If it is to be evicted, since when it has waited too long."""
    quota: QuotaHold | None = None
    """The quota that later wakes must leave it."""
    waits_on_others: bool = False
    """Whether a change away from its GPUs could end its wait."""
    retry_at: float = math.inf
    finds_room_free: bool = False
    """Whether its node sees nothing in its way."""


def waiting_around(cache: Cache, device: DeviceId, now: float) -> tuple[list[DeviceId], list[Waking]]:
    """Returns the GPUs that waiting claims tie to this one, and those claims in the order of their rights."""
    devices, found = [device], dict[str, Waking]()
    for each in devices:  # It grows as it goes.
        for one in cache.slices.gpu(each).slices:
            if (key := one.claim.key) in cache.slices.waiting and key not in found:
                found[key] = Waking.of(cache, key)
                devices += [other for other in cache.slices.gpus_of(key) if other not in devices]
    by_time = sorted(
        found.values(), key=lambda e: (not is_ending(cache, e.workload, now), e.since, e.claim.key)
    )
    peers = [each for each in by_time if each.role is Role.PEER]

    def rank(waking: Waking) -> int:
        """Puts an owner behind the peers that came before it, and ahead of all others."""
        is_behind = any(each.since <= waking.since and each.takes_turns_with(waking) for each in peers)
        return list(Role).index(Role.PEER if waking.role is Role.OWNER and is_behind else waking.role)

    return devices, sorted(by_time, key=rank)


def plan_wakes(
    cache: Cache, waiting: Iterable[Waking], elsewhere: Mapping[str, QuotaHold], now: float
) -> list[Wake]:
    """Decides on claims in the order given. `elsewhere` has the quota kept for the wakes on other GPUs."""
    wakes, rooms, quotas = list[Wake](), list[RoomHold](), list[QuotaHold]()
    for waking in waiting:
        finder = VictimFinder(cache, waking.workload, waking.since, now)
        is_free = all(fits(each.amounts, cache.slices.gpu(gpu).free) for gpu, each in waking.slices.items())
        has_right = waking.role is not Role.NO_RIGHT
        wake = Wake(waking.claim, waking.workload, waking.since, has_right, finds_room_free=is_free)
        ahead = [*quotas, *(each for each in elsewhere.values() if each.since < waking.since)]
        if (room := make_room(finder, waking, rooms)) is None:
            is_kept = any(cache.slices.nominated_on(device) for device in waking.slices)
            wake = replace(wake, reason=SuspensionReason.WAITING_FOR_ROOM, waits_on_others=is_kept)
            wakes.append(_until_evicted(cache, waking, replace(wake, message=_NO_ROOM), now))
            continue
        if room is BEHIND_PEERS:  # Whether there is quota now says nothing of then.
            rooms.append(RoomHold(waking, room))
            wakes.append(_while_cleared(wake, room, "", now))
            continue
        quota, excess = make_quota(finder, waking, room, ahead)
        if quota is None:
            message = f"{excess}: it resumes when the queue's workloads end, or its limit is raised"
            wake = replace(wake, reason=SuspensionReason.OVER_QUOTA, message=message, waits_on_others=True)
            wakes.append(wake if wake.has_right else _until_evicted(cache, waking, wake, now))
            continue
        both = Clearing.together(room, quota)
        rooms.append(RoomHold(waking, both))
        if hold := quota_hold(cache, waking, both, now):
            quotas.append(hold)
        wake = replace(wake, quota=hold, waits_on_others=bool(excess))
        wakes.append(wake if both.is_free else _while_cleared(wake, both, excess, now))
    return wakes


def _while_cleared(wake: Wake, clearing: Clearing, excess: str, now: float) -> Wake:
    """Has no victim go before all can, since its room would stand unused meanwhile."""
    losses, is_ready = {each.loss for each in clearing.victims}, clearing.ready_at <= now
    is_in_turn = clearing.is_in_turn
    message = _GUARDED if Loss.GUARDED_BORROWER in losses else _TURN if is_in_turn else _LEAVING
    return replace(
        wake,
        reason=SuspensionReason.WAITING_FOR_ROOM,
        message=f"{excess}, so others of its queue are giving way to it" if excess else message,
        victims=clearing.victims if is_ready else (),
        to_be_evicted=() if is_ready else [c for e in clearing.victims if not e.cause for c in e.claims],
        is_in_turn=is_in_turn,
        retry_at=math.inf if is_ready else clearing.ready_at,
    )


def _until_evicted(cache: Cache, waking: Waking, wake: Wake, now: float) -> Wake:
    """Bounds the wait of a CUDA call for room that its slice does not own. A request by hand may wait on."""
    state, workload = waking.state, waking.workload
    has_call = state.activity is not None and state.activity.waiting_since is not None
    if waking.role is Role.OWNER or waking.is_protected or workload.gone_by is not None or not has_call:
        return wake
    since = max(waking.since, state.suspension.since if state.suspension else 0)
    end = since + cache.usage.tree.reclaim_of(workload.charged.queue).evict_after
    message = f"{wake.message}. If it has not resumed by {format_instant(end)}, its pod is evicted"
    if now < end:
        return replace(wake, message=message, retry_at=end)
    return replace(wake, message=message, expired_at=end)
