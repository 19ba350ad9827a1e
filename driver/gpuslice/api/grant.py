"""Records a slice's size after a resize in `status.devices[].data`, because an allocation cannot change.

The controller writes a grant, and the node answers it in the entry's `Applied` condition. The next grant is
written only after that, so `before` is always exactly what the node had.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from gpuslice.api.meta import Condition, Struct
from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.api.resource import DeviceStatus, ResourceClaim, Result
from gpuslice.api.suspension import WAKE_DELAYS, Activity, IdleWarning, Suspension

GRANTED = "Granted"
"""The type of the controller's condition, which says whether `asked` was granted and, if not, why."""
APPLIED = "Applied"
"""The type of the node's condition.

Its `observedGeneration` is the grant's generation, and it is never changed for that generation.
"""
SUSPENSION_GRANTED = "SuspensionGranted"
"""The type of the controller's condition that answers `suspend_asked`, or says why a wake waits.

It is apart from `Granted`, since a resize and a wake may wait at once. Its reason is a `SuspensionReason`.
"""

_KIND = "SliceGrant"


class SliceSize(Struct, frozen=True, kw_only=True):
    memory: Annotated[int, msgspec.Meta(ge=1)]
    compute: Annotated[int, msgspec.Meta(ge=1, le=100)]
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None


class BusyTime(Struct, frozen=True, kw_only=True):
    """A reading of a slice's total GPU time, in milliseconds.

    Only differences mean anything, and `busy` falls when the agent restarts.
    """

    at: int
    busy: int


class Grant(Struct, frozen=True, kw_only=True):
    """The controller's permission for a slice to have a new size, or to be suspended or resumed.

    One generation changes the size or the suspension, never both.
    This is a stored format: add fields only with defaults.
    """

    generation: int = 0
    """The generation of `figures`. With 0, nothing has been granted yet, and there is nothing to answer."""
    figures: SliceSize
    before: SliceSize
    asked: str = ""
    """The annotation that the controller has last answered."""
    seen: tuple[str, str] = ("", "")
    """The claim's annotation and its pod's, as they then were. A change in either is a new request."""
    provisional: bool = False
    """Whether it is undone if another rank's grant is refused. The room that it gives up stays charged."""
    joint: bool = False
    """Whether it is undone if the grant for another of the claim's slices is refused."""
    measure: bool = False
    """Whether the node is to keep `use` current. The node writes only that field and `activity`."""
    use: BusyTime | None = None
    suspension: Suspension | None = None
    """Why the slice is to be suspended in this generation, or None if it is to run."""
    suspension_before: Suspension | None = None
    """The same of what the node had before, which stays if it refuses this generation."""
    watch_idle: float | None = None
    """If set, the node keeps `activity` current, and calls the slice idle after this many seconds."""
    activity: Activity | None = None
    suspend_asked: str = ""
    """The request to suspend or resume that the controller has last answered."""
    suspend_seen: tuple[str, str] = ("", "")
    """As `seen`, for those requests."""
    resume_asked_at: float | None = None
    """When its owner asked for it to resume, while that request waits."""
    borrows: bool = False
    """Whether its room belongs to another slice, and must be given back. This is only for people to read."""
    warning: IdleWarning | None = None
    owned_since: float | None = None
    """When it got room again after it had lost its right to any. Its age on the GPU counts from then."""


class GrantStatus(Struct, frozen=True, kw_only=True):
    """The entry in `status.devices` for one allocated device: its grant, and the conditions on it."""

    grant: Grant
    conditions: tuple[Condition, ...] = ()

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    @property
    def answer(self) -> Condition | None:
        """Returns the node's `Applied` condition for the current generation, if it has written one."""
        applied = self.condition(APPLIED)
        return applied if applied and applied.observed_generation == self.grant.generation else None

    @property
    def pending(self) -> bool:
        return bool(self.grant.generation) and self.answer is None

    @property
    def in_force(self) -> SliceSize:
        """Returns the size that the node enforces, as far as the API shows."""
        return self.grant.figures if self.answer and self.answer.status == "True" else self.grant.before

    @property
    def suspended(self) -> Suspension | None:
        """Returns the suspension, if the slice is certain to hold nothing on its GPU and is not resuming.

        Only then is its room free, and its queue not charged. A node that gets no answer to a waiting call
        may resume a slice by itself, and its `activity` then says so.
        """
        grant = self.grant
        if not self._seen_suspended:
            return None
        if grant.suspension and grant.suspension_before:  # The cause is the controller's alone to decide.
            return grant.suspension
        return None if self.pending else self.suspension_in_force

    @property
    def suspension_in_force(self) -> Suspension | None:
        """Returns the suspension in the last grant that the node applied."""
        grant = self.grant
        return grant.suspension if self.answer and self.answer.status == "True" else grant.suspension_before

    @property
    def wake_delay(self) -> Condition | None:
        """Returns the condition by which the controller keeps the slice suspended in this generation."""
        said = self.condition(SUSPENSION_GRANTED)
        current = said is not None and said.observed_generation == self.grant.generation
        return said if said and current and said.reason in WAKE_DELAYS else None

    @property
    def _seen_suspended(self) -> bool:
        return self.grant.activity is not None and self.grant.activity.suspended

    @property
    def charged(self) -> SliceSize:
        """Returns the size to book on the GPU: the larger of old and new, until the node's is certain."""
        return larger(self.grant.before, self.grant.figures) if self.grant.provisional else self.billed

    @property
    def billed(self) -> SliceSize:
        """Returns the size that counts against the queue.

        A rank keeps its old room on the GPU, but its quota passes to the other ranks.
        """
        uncertain = self.pending or self.grant.joint
        return larger(self.grant.before, self.grant.figures) if uncertain else self.in_force

    def with_condition(self, condition: Condition) -> "GrantStatus":
        others = (each for each in self.conditions if each.type != condition.type)
        return replace(self, conditions=(*others, condition))


def current_request(seen: tuple[str, str], last_seen: tuple[str, str], last_asked: str) -> tuple[str, bool]:
    """Returns the request that a claim's annotation and its pod's make, if any, and whether it is new."""
    fresh = next((new for new, old in zip(seen, last_seen, strict=True) if new and new != old), "")
    return fresh or (last_asked if last_asked in seen else ""), bool(fresh)


def larger(one: SliceSize, other: SliceSize) -> SliceSize:
    return replace(one, memory=max(one.memory, other.memory), compute=max(one.compute, other.compute))


def grant_status_of(claim: ResourceClaim, result: Result) -> GrantStatus | None:
    """Returns the result's entry in the claim's status, or None if it has never been resized."""
    entry = next((each for each in claim.status.devices if is_entry_of(each, result)), None)
    if entry is None or not isinstance(entry.data, dict) or entry.data.get("kind") != _KIND:
        return None
    try:
        return GrantStatus(grant=msgspec.convert(entry.data, Grant), conditions=entry.conditions or ())
    except msgspec.ValidationError:
        return None


def device_statuses(
    claim: ResourceClaim, changes: Iterable[tuple[Result, GrantStatus]]
) -> list[DeviceStatus]:
    """Returns the claim's whole `status.devices` with these entries put in, as a patch replaces the list.

    Fields that a later release has put in a grant stay there.
    """
    entries = list(claim.status.devices)
    for result, status in changes:
        data: dict[str, Any] = {"apiVersion": CONFIG_API_VERSION, "kind": _KIND}
        old = next((each.data for each in entries if is_entry_of(each, result)), None)
        grant = msgspec.to_builtins(status.grant)
        if isinstance(old, dict) and old.get("kind") == _KIND:
            grant = _with_unknown(status.grant, grant, old)
        entries = [each for each in entries if not is_entry_of(each, result)]
        entries.append(
            DeviceStatus(
                driver=result.driver,
                pool=result.pool,
                device=result.device,
                share_id=result.share_id,
                conditions=status.conditions,
                data=grant | data,
            )
        )
    return entries


def _with_unknown(struct: Struct, new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Returns `new`, which encodes `struct`, plus the fields of `old` that the struct lacks, at any depth."""
    known = {each.encode_name: getattr(struct, each.name) for each in msgspec.structs.fields(struct)}
    merged = {key: value for key, value in old.items() if key not in known} | new
    for key, value in known.items():
        if isinstance(value, Struct) and isinstance(old.get(key), dict):
            merged[key] = _with_unknown(value, new[key], old[key])
    return merged


def is_entry_of(entry: DeviceStatus, result: Result) -> bool:
    return all(
        getattr(entry, name) == getattr(result, name) for name in ("driver", "pool", "device", "share_id")
    )
