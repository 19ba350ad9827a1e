"""Resumes the slices for which a CUDA call waits, and has their room cleared first if need be."""

from gpuslice.api.suspension import Cause, SuspensionReason
from gpuslice.controller.informers import Work
from gpuslice.controller.resize.grants import GrantWriter
from gpuslice.controller.suspension.claims import WatchedClaims
from gpuslice.controller.suspension.evictions import SliceEvictions
from gpuslice.kube.clock import Clock
from gpuslice.scheduling.cluster.devices import DeviceId
from gpuslice.scheduling.reasons import Reason, Status
from gpuslice.scheduling.suspension.quota import QuotaHold
from gpuslice.scheduling.suspension.wake import Wake, plan_wakes, waiting_around

_SAY_WHY_AFTER = 2.0  # Most waits are shorter, and a node resumes a slice by itself only after much longer.
_RECHECK_SECONDS = 60.0  # Only for what time alone changes. All else has the wake decided at once.
_REPEAT_SECONDS = 20.0  # A third of the silence after which a node resumes a slice whose room is free.
_PAUSE_FOR = 10  # times as long as it took to decide on the wakes that any change could help
_TOLD = {
    Cause.TURN: "suspended, so that another slice has its turn. Its next CUDA call waits for its own",
    Cause.DISPLACED: "suspended: it ran in the room of a slice that resumes. It goes on when there is room",
}
_DISPLACED = Status(Reason.DISPLACED, "evicted: it ran in the room of a suspended slice, which resumes")
_TOO_LONG = Status(
    Reason.SUSPENDED_TOO_LONG, "evicted: it waited to resume for longer than its queue's reclaim.evictAfter"
)


class Waker:
    """Decides on the wakes of one GPU at a time, ahead of all other work."""

    def __init__(
        self, grants: GrantWriter, claims: WatchedClaims, evictions: SliceEvictions, clock: Clock
    ) -> None:
        self._grants, self._claims, self._evictions, self._clock = grants, claims, evictions, clock
        self._cache, self._work = grants.cache, grants.inbox.work
        self._quotas: dict[str, QuotaHold] = {}  # By the claim's key.
        self._on_any_change: dict[DeviceId, None] = {}
        self._after_cycle: dict[DeviceId, None] = {}
        self._retry_at = 0.0

    def room_changed(self) -> None:
        """Has the wakes that wait for quota decided again, too seldom to crowd out other work."""
        if self._on_any_change:
            self._work.add_at(self._retry_at, Work.RETRY_WAKES)

    def retry(self) -> None:
        devices, self._on_any_change = self._on_any_change, {}
        for device in devices:
            self._work.add(Work.WAKE, device)

    def forget(self, key: str) -> None:
        """Drops what is kept for a claim that no longer waits."""
        if self._quotas.pop(key, None):
            self.room_changed()

    def take_deferred(self) -> list[DeviceId]:
        """Returns the GPUs that are to be reviewed at the end of a cycle."""
        devices, self._after_cycle = self._after_cycle, {}
        return list(devices)

    def review(self, device: DeviceId, *, after_cycle: bool = False) -> None:
        cache, now = self._cache, self._clock.now()
        devices, waiting = waiting_around(cache, device, now)
        for each in devices:
            self._work.forget(Work.WAKE, each)
            self._on_any_change.pop(each, None)
        if waiting and not self._grants.queue.has_completed_a_cycle:  # Until then, no reservation is known.
            self._after_cycle[device] = None
            return
        for one in waiting:
            self._quotas.pop(one.claim.key, None)
        self._quotas = {key: each for key, each in self._quotas.items() if key in cache.slices.waiting}
        wakes = plan_wakes(cache, waiting, self._quotas, now)
        for wake in wakes:
            if wake.quota:
                self._quotas[wake.claim.key] = wake.quota
            if wake.reason:
                self._wait(wake, wake.reason, device)
            elif wake.has_right or after_cycle:
                self._resume(wake)
            else:
                self._after_cycle[device] = None
                self._work.add(Work.CYCLE)
        if any(each.waits_on_others for each in wakes):
            self._on_any_change[device] = None
            self._retry_at = max(self._retry_at, now) + _PAUSE_FOR * (self._clock.now() - now)

    def _resume(self, wake: Wake) -> None:
        if (draft := self._claims.read(wake.claim.key)) and draft.is_settled:
            self._claims.write(draft.resumed("it has its room, and may resume", self._clock.now()))

    def _wait(self, wake: Wake, reason: SuspensionReason, device: DeviceId) -> None:
        now, queue = self._clock.now(), wake.workload.charged.queue
        self._work.add_at(min(wake.retry_at, now + _RECHECK_SECONDS), Work.WAKE, device)
        for victim in wake.victims:
            if victim.cause and (draft := self._claims.read(victim.claims[0].key)) and draft.is_settled:
                self._claims.write(draft.suspended(victim.cause, _TOLD[victim.cause], now))
        for claim in wake.to_be_evicted:
            self._claims.watch(claim.key, now + 2 * _RECHECK_SECONDS)
        if evicted := [each.workload for each in wake.victims if not each.cause]:
            self._evictions.evict(evicted, _DISPLACED, queue, wake.since)
        if wake.expired_at is not None:
            self._evictions.evict([wake.workload], _TOO_LONG, queue, wake.expired_at)
        if reason is SuspensionReason.WAITING_FOR_ROOM and now < wake.since + _SAY_WHY_AFTER:
            self._work.add_at(min(wake.since, now) + _SAY_WHY_AFTER, Work.WAKE, device)
        else:
            self._say_why(wake, reason, device)

    def _say_why(self, wake: Wake, reason: SuspensionReason, device: DeviceId) -> None:
        """Writes the cause of a wait. A limit's figures change with every pod, and are written once.

        While the room is free but is not yet the slice's to have, that is repeated for its node to see.
        """
        if (draft := self._claims.read(wake.claim.key)) is None or draft.status.pending:
            return
        said, notes, now = draft.status.wake_delay, self._claims.notes[wake.claim.key], self._clock.now()
        is_said = said and said.reason == reason and (said.message == wake.message or wake.waits_on_others)
        repeats = wake.has_right and wake.finds_room_free and reason is SuspensionReason.WAITING_FOR_ROOM
        if not is_said or (repeats and now >= notes.repeat_at):
            notes.repeat_at = now + _REPEAT_SECONDS
            self._claims.write(draft.saying(reason, wake.message))
        if repeats:
            self._work.add_at(notes.repeat_at, Work.WAKE, device)
        if is_said:
            return
        about = Cause.TURN if wake.is_in_turn else (reason, wake.since)
        message = f"ResourceClaim {wake.claim.key} is suspended, and waits: {wake.message}"
        self._claims.tell(wake.claim, Reason.RESUME_WAITS, message, about=about)
