"""Assumes grants in the cache before it writes them, so growth and a new claim never get the same room."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpuslice.api.grant import GRANTED, Grant, GrantStatus, device_statuses
from gpuslice.api.meta import Condition
from gpuslice.api.resource import DeviceStatus, ResourceClaim
from gpuslice.api.suspension import Activity
from gpuslice.controller.binder import Binder, WriteFinished
from gpuslice.controller.informers import Inbox, Informers
from gpuslice.controller.resource_quotas.tracker import ResourceQuotaTracker
from gpuslice.controller.writes import Writer, each_of
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import Conflict
from gpuslice.kube.events import Recorder
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.decision import plans_of
from gpuslice.scheduling.queue.queue import Queue
from gpuslice.scheduling.reasons import Status
from gpuslice.scheduling.resize import Slice, SliceChange, check_resize, slices_of

_LONGEST_REQUEST = 256


@dataclass(frozen=True, slots=True)
class Amendment:
    """Describes a change to one slice's grant."""

    slice: Slice
    grant: Grant
    condition: Condition | None = None

    def to(self, status: GrantStatus) -> GrantStatus:
        """Returns the status with this grant, in which what the node has written since is kept."""
        new, old = self.grant, status.grant
        use, activity = old.use if new.measure else None, None if new.watch_idle is None else old.activity
        amended = replace(status, grant=replace(new, use=use, activity=activity))
        if self.condition:
            return amended.with_condition(self.condition)
        if (new.measure or new.provisional) and not status.condition(GRANTED):
            return amended.with_condition(granted_condition("its share follows its rank"))
        return amended

    def is_outdated_by(self, latest: Grant) -> bool:
        """Returns whether the grant has changed in a way that the decision did not allow for.

        The node's own fields may change, but a new generation rests on whether the slice was suspended, and a
        suspension also on its having been idle.
        """
        old, new = self.slice.status.grant, self.grant
        if _ours(latest) != _ours(old):
            return _ours(latest) != _ours(new)  # The write may have been made, and its reply lost.
        then, now = old.activity or Activity(), latest.activity or Activity()
        is_suspension = new.suspension is not None and new.suspension_before is None
        return new.generation != old.generation and (
            then.suspended != now.suspended or (is_suspension and then.idle_since != now.idle_since)
        )

    def while_written(self) -> GrantStatus:
        """Returns the status to assume. What it gives up stays charged until the write has succeeded."""
        old = self.slice.status
        return self.to(old) if self.grant.generation > old.grant.generation else old


def granted_condition(message: str, reason: str | None = None) -> Condition:
    status = "False" if reason else "True"
    return Condition(
        type=GRANTED,
        status=status,
        reason=reason or GRANTED,
        message=message,
        last_transition_time=timestamp(),
    )


@dataclass(frozen=True)
class GrantWriter:
    """Checks and writes grants, for resizing, rebalancing and suspension."""

    writer: Writer
    informers: Informers
    cache: Cache
    queue: Queue
    inbox: Inbox
    binder: Binder
    events: Recorder
    resource_quotas: ResourceQuotaTracker

    def annotations_of(self, claim: ResourceClaim, name: str) -> tuple[str, str]:
        """Returns the claim's own annotation, and that of the first of its pods that has one."""
        users = sorted(self.informers.users(claim), key=lambda pod: pod.key)
        own, *theirs = (e.metadata.annotations.get(name, "")[:_LONGEST_REQUEST] for e in (claim, *users))
        return own, next(filter(None, theirs), "")

    def check(self, changes: Sequence[SliceChange], *, together: bool = False) -> Status | None:
        """Returns why these slices of one workload may not change. Only the scheduler's task may call it."""
        refusal = check_resize(self.cache, changes, plans_of(self.queue.reservations()), together=together)
        return refusal or self.resource_quotas.refuse_growth(changes)

    def start(self, amendments: Sequence[Amendment]) -> None:
        """Writes the amendments in the background. Only the scheduler's task may call it."""
        claims = self._assume(amendments)
        self.binder.start(WriteFinished(claims=claims), partial(self._write, claims, amendments))

    async def amend(self, decide: Callable[[], Sequence[Amendment]]) -> None:
        """Has the scheduler's task `decide` on amendments, and returns once the cache shows their outcome."""

        def assume() -> tuple[list[ResourceClaim], Sequence[Amendment]]:
            return self._assume(amendments := decide()), amendments

        claims, amendments = await self.inbox.call(assume)
        if claims:
            try:
                await self._write(claims, amendments)
            finally:
                self.inbox.post(WriteFinished(claims=claims))
            await self.inbox.call(lambda: None)

    def _assume(self, amendments: Sequence[Amendment]) -> list[ResourceClaim]:
        """Assumes the amended claims, none of which may be assumed already, and returns them."""
        for own in (groups := _by_claim(amendments).values()):
            claim = own[0].slice.claim
            statuses = device_statuses(claim, [(each.slice.result, each.while_written()) for each in own])
            self.cache.assume_claim(replace(claim, status=replace(claim.status, devices=tuple(statuses))))
            self.resource_quotas.changed(claim)
        return [own[0].slice.claim for own in groups]

    async def _write(self, claims: Sequence[ResourceClaim], amendments: Sequence[Amendment]) -> None:
        by_claim = _by_claim(amendments)

        async def write(claim: ResourceClaim) -> None:
            await self.writer.write_devices(claim, lambda latest: _statuses(latest, by_claim[claim.key]))

        await each_of(claims, write)


def _ours(grant: Grant) -> Grant:
    return replace(grant, use=None, activity=None)


def _by_claim(amendments: Sequence[Amendment]) -> dict[str, list[Amendment]]:
    found: dict[str, list[Amendment]] = {}
    for each in amendments:
        found.setdefault(each.slice.claim.key, []).append(each)
    return found


def _statuses(claim: ResourceClaim, amendments: Sequence[Amendment]) -> list[DeviceStatus]:
    """Returns the statuses to write. Raises `Conflict` if the claim has changed, other than by the node."""
    latest, changes = slices_of(claim), []
    for each in amendments:
        now = next((other for other in latest if other.result == each.slice.result), None)
        if now is None or each.is_outdated_by(now.status.grant):
            raise Conflict(f"ResourceClaim {claim.key} changed while its grant was being written")
        changes.append((now.result, each.to(now.status)))
    return device_statuses(claim, changes)
