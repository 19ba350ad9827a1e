"""Works out the `Activity` of a claim's slices, and how soon a change in it is worth a write. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from gpuslice.agent.control import Phase, SliceActivity
from gpuslice.api.grant import Grant
from gpuslice.api.suspension import Activity, Obstacle
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice

# The agent gives ages, so two readings of one instant differ a little.
JITTER_SECONDS = 2
# An older reading shows no slice to be idle: shims go on working while the agent is away.
_FRESH_SECONDS = 15
_MEMORY_STEP = 64 << 20

_FIXED = {
    "whole": (
        Obstacle.NO_SHIM,
        "is a whole GPU that runs without the shim: create the pod again in a queue that suspends pods",
    ),
    "mig": (
        Obstacle.MIG,
        "is a MIG instance, which NVIDIA's driver cannot checkpoint: claim a slice instead",
    ),
    "admin": (Obstacle.NO_SHIM, "is held by admin access, which has no share to give back"),
}


@dataclass(frozen=True, slots=True)
class Reading:
    """What the agent said of its slices, by id, at `at` seconds since the epoch."""

    at: float = 0
    slices: Mapping[str, SliceActivity] = field(default_factory=dict)

    def of(self, prepared: PreparedClaim) -> list[SliceActivity]:
        return [self.slices[each] for each in prepared.slice_ids if each in self.slices]


class Urgency(Enum):
    NOW = auto()  # A call waits for it, or the room depends on it.
    SOON = auto()  # The controller decides by it.
    LATER = auto()


def is_wanted(grant: Grant) -> bool:
    """Says whether to keep a grant's activity current. `GrantStatus.suspended` always depends on it."""
    suspended = grant.activity is not None and grant.activity.suspended
    return grant.watch_idle is not None or suspended or bool(grant.suspension or grant.suspension_before)


def last_call(
    prepared: PreparedClaim, reading: Reading, idle_devices: Mapping[str, float], now: float
) -> float | None:
    """Returns since when none of the claim's devices has been used, or None if that is not known.

    `idle_devices` is NVML's answer by UUID, for devices that run without the shim.
    """
    times: list[float] = []
    for device in _held(prepared):
        if device.kind != "slice" and device.uuid in idle_devices:
            times.append(idle_devices[device.uuid])
        elif device.kind == "slice" and device.id in reading.slices and now - reading.at < _FRESH_SECONDS:
            times.append(reading.at - reading.slices[device.id].idle_for)
        else:
            return None
    return max(prepared.running_since, *times)


def waiting_since(prepared: PreparedClaim, reading: Reading) -> float | None:
    waits = [each.waiting_for for each in reading.of(prepared) if each.waiting_for is not None]
    return round(reading.at - max(waits), 3) if waits and prepared.phase is not Phase.RUNNING else None


def obstacle(prepared: PreparedClaim, reading: Reading) -> tuple[str, str]:
    """Returns what keeps the claim from being suspended, if anything, and the words for its owner."""
    for device in _held(prepared):
        if device.kind != "slice":
            found, words = _FIXED[device.kind]
            return found, f"{device.name} {words}"
    said = sorted(reading.of(prepared), key=lambda each: (not each.obstacle, not each.message))
    return (said[0].obstacle, said[0].message) if said else ("", "")


def activity_of(
    prepared: PreparedClaim, device: PreparedDevice, reading: Reading, idle_since: float | None, grant: Grant
) -> Activity | None:
    """Returns a device's activity, or None until the agent has examined each of the claim's slices.

    A claim is suspended whole, so all but `host_memory` is the same for each of its devices. Times that
    differ only by jitter stay as the grant has them.
    """
    old = grant.activity
    if len(reading.of(prepared)) < len(prepared.slice_ids):
        return old and replace(old, suspended=prepared.suspended, idle_since=None)
    examined = not any(each.pending for each in reading.of(prepared))
    if old is None and not (examined or prepared.suspended):
        return None
    old = old or Activity(running_since=int(reading.at))
    idle, waiting = None if idle_since is None else int(idle_since), waiting_since(prepared, reading)
    found, message = obstacle(prepared, reading) if examined else (old.obstacle, old.message)
    return Activity(
        generation=old.generation,
        suspended=prepared.suspended,
        running_since=prepared.running_since or old.running_since,
        idle_since=old.idle_since if _are_close(idle, old.idle_since) else idle,
        waiting_since=old.waiting_since if _are_close(waiting, old.waiting_since) else waiting,
        host_memory=reading.slices.get(device.id, SliceActivity()).host_memory,
        obstacle=found,
        message=message,
    )


def urgency(old: Activity | None, new: Activity) -> Urgency | None:
    """Returns how soon `new` must replace `old`, or None if they do not differ in substance."""
    if old is None or old.suspended != new.suspended or old.waiting_since != new.waiting_since:
        return Urgency.NOW
    if replace(old, host_memory=new.host_memory, message=new.message) != new:
        return Urgency.SOON
    if bool(old.message) != bool(new.message):
        return Urgency.SOON
    # A message is left alone while only its figures drift.
    resized = abs(new.host_memory - old.host_memory) > max(_MEMORY_STEP, old.host_memory // 20)
    return Urgency.LATER if resized or _words(old.message) != _words(new.message) else None


def _words(message: str) -> list[str]:
    return [word for word in message.split() if word.isalpha()]


def _held(prepared: PreparedClaim) -> list[PreparedDevice]:
    """Returns the devices that count: admin access beside a slice neither uses room nor hinders anything."""
    return [each for each in prepared.devices if each.kind != "admin"] or list(prepared.devices)


def _are_close(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and abs(one - other) <= JITTER_SECONDS
