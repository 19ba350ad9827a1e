"""Watches one prepared claim for grants, and writes the node's answers and reports into it.

Claims cannot be selected by node, so each has a watch of its own, by name.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.api.grant import APPLIED, BusyTime, is_entry_of
from gpuslice.api.meta import Condition, Struct
from gpuslice.api.resource import DeviceStatus, ResourceClaim, Result
from gpuslice.api.suspension import Activity
from gpuslice.backoff import Backoff
from gpuslice.kube.errors import ApiError, Conflict, NotFound
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import CLAIMS
from gpuslice.kube.waiting import at_most
from gpuslice.plugin.claims import config
from gpuslice.plugin.claims.prepared import PreparedClaim
from gpuslice.plugin.grants import activity
from gpuslice.plugin.grants.activity import Reading, Urgency
from gpuslice.plugin.grants.answers import Answers, Entry, changes_suspension
from gpuslice.plugin.grants.context import Context
from gpuslice.plugin.grants.suspension import Suspender

log = logging.getLogger(__name__)

_MS = 1_000_000
_RETRY = Backoff(0.1, 0.5)
_AFTER_API_ERROR = 2.0
# For the prepare that has just recorded the claim: a pod waits for that, and a new watch costs as much again.
_HEAD_START = 0.1
# The least time from one write of a claim's activity to the next, in units of `use_interval`.
_PAUSES = {Urgency.NOW: 0, Urgency.SOON: 1, Urgency.LATER: 5}


class ClaimWatcher:
    """Answers the grants of one claim, and reports its busy time and its activity if asked to."""

    def __init__(self, context: Context, prepared: PreparedClaim) -> None:
        self._context, self._key, self._ids = context, prepared.key, prepared.slice_ids
        self._changed = asyncio.Event()
        self._watch = Informer(
            context.client,
            CLAIMS,
            lambda old, new: self._changed.set(),
            namespace=prepared.namespace,
            fields=f"metadata.name={prepared.name}",
        )
        self._suspender = Suspender(context, prepared, self._changed.set)
        self._answers = Answers(context, self._suspender)
        self._clock = asyncio.get_running_loop().time
        self._next_use, self._next_look, self._reported_at = 0.0, 0.0, -math.inf
        self._is_reported = False

    @property
    def is_truthful(self) -> bool:
        """Says whether the claim's status shows rightly whether it is suspended."""
        said = (each.grant.activity for each in self._suspender.statuses)
        return all(each.suspended == self._suspender.prepared.suspended for each in said if each)

    def notice(self, reading: Reading | None = None, watched: Collection[tuple[str, ...]] = ()) -> None:
        """Takes in the agent's report on `watched` or, without one, that the room or the time has changed."""
        suspender = self._suspender
        # A report that was asked for before the claim was watched shows none of its obstacles.
        examined = self._ids in watched or not self._is_reported
        suspender.notice(reading if reading and examined else suspender.reading)
        if self._is_reported or suspender.prepared.phase is not control.Phase.RUNNING:
            self._changed.set()

    def close(self) -> None:
        self._set_reported(False)

    def _set_reported(self, reported: bool) -> None:
        if reported and not self._is_reported:
            self._suspender.reading, self._next_look = Reading(), 0
        self._is_reported = reported
        if reported and self._ids:
            self._context.watched.add(self._ids)
        else:
            self._context.watched.discard(self._ids)

    async def run(self) -> None:
        await asyncio.sleep(_HEAD_START)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            tasks.create_task(self._suspender.run())
            failures = 0
            while True:
                self._changed.clear()
                try:
                    settled, pause = await self._sync()
                except ApiError as error:
                    log.warning("cannot answer for claim %s yet: %s", self._key, error)
                    settled, pause = True, _AFTER_API_ERROR
                failures = 0 if settled else failures + 1
                await at_most(pause if settled else _RETRY.delay(failures), self._changed)

    async def _sync(self) -> tuple[bool, float]:
        """Brings the node and the claim's status into line.

        Returns whether the node has what the claim says, and the seconds until a report is next due.
        """
        claim, prepared = self._watch.objects.get(self._key), self._suspender.prepared
        if claim is None or prepared.uid not in self._context.state.claims or not prepared.matches(claim):
            self._suspender.statuses = ()
            self._set_reported(False)
            return True, math.inf
        found = list(config.grant_statuses(prepared, claim))
        entries = [(device, status) for device, _, status in found]
        self._suspender.statuses = [status for _, status in entries]
        self._set_reported(any(activity.is_wanted(status.grant) for _, status in entries))
        settled = await self._answers.sync(claim, entries)

        measured = {device.id for device, status in entries if status.grant.measure}
        use_is_due = bool(measured) and self._clock() >= self._next_use
        uses = await _busy_times(self._context.agent) if use_is_due else {}
        activities, next_report = await self._activities(entries) if self._is_reported else ({}, math.inf)
        stored = claim.status.devices
        for device, result, status in found:
            use = uses.get(device.id) if device.id in measured else None
            data = {"use": use, "activity": activities.get(device.id)}
            stored = tuple(
                _amended(each, result, self._answers.to((device, status)), data) for each in stored
            )
        if stored != claim.status.devices and not await self._write(claim, stored):
            return False, math.inf
        if use_is_due:
            self._next_use = self._clock() + self._context.use_interval
        if activities:
            self._reported_at = self._clock()
        return settled, min(next_report, self._next_use if measured else math.inf) - self._clock()

    async def _activities(self, entries: Sequence[Entry]) -> tuple[dict[str, Activity], float]:
        """Returns by device the activities to write now, all or none, and when to come back."""
        suspender, answers = self._suspender, self._answers
        if self._clock() >= self._next_look:
            with suppress(control.AgentUnavailable, control.AgentRefused):
                await suspender.look()
        prepared, now = suspender.prepared, time.time()
        last_call = activity.last_call(prepared, suspender.reading, self._context.node.idle_since, now)
        self._next_look, due, found = math.inf, math.inf, {}
        for entry in (each for each in entries if activity.is_wanted(each[1].grant)):
            device, grant, idle_since = entry[0], entry[1].grant, None
            if last_call is not None and grant.watch_idle is not None:
                # Only a reading that is late enough shows idleness: a call may have come after it.
                seen_at = suspender.reading.at if prepared.slice_ids else now
                if seen_at - last_call >= grant.watch_idle:
                    idle_since = last_call
                else:
                    remains = max(last_call + grant.watch_idle - now, _RETRY.maximum)
                    self._next_look = min(self._next_look, self._clock() + remains)
            if (new := activity.activity_of(prepared, device, suspender.reading, idle_since, grant)) is None:
                continue
            undecided = entry[1].pending and not answers.to(entry)
            message = suspender.delay or new.message
            found[device.id] = new = replace(new, generation=grant.generation - undecided, message=message)
            due = min(due, self._due(entry, new))
        if any(self._is_being_suspended(each) for each in entries):
            return {}, math.inf  # What the controller saw stays, for `NotIdle` is judged by it.
        return (found, self._next_look) if due <= self._clock() else ({}, min(due, self._next_look))

    def _is_being_suspended(self, entry: Entry) -> bool:
        status, seen = entry[1], entry[1].grant.activity
        undecided = status.pending and not self._answers.to(entry)
        return undecided and status.grant.suspension is not None and not (seen and seen.suspended)

    def _due(self, entry: Entry, new: Activity) -> float:
        """Returns when a device's new activity is to be written."""
        status, interval = entry[1], self._context.use_interval
        if self._answers.to(entry):
            return 0
        if (urgency := activity.urgency(status.grant.activity, new)) is None:
            return math.inf
        due = self._reported_at + _PAUSES[urgency] * interval
        if status.pending and changes_suspension(status.grant):  # Unless it is slow, the answer will do.
            return max(due, self._clock() + interval - self._answers.pending_for(entry))
        return due

    async def _write(self, claim: ResourceClaim, entries: tuple[DeviceStatus, ...]) -> bool:
        """Writes the claim's device statuses, or returns False if the claim has changed since."""
        meta, client = claim.metadata, self._context.client
        change = {"metadata": {"resourceVersion": meta.resource_version}, "status": {"devices": entries}}
        with suppress(NotFound):
            try:
                self._watch.observe(
                    await client.patch(CLAIMS, meta.name, change, meta.namespace, subresource="status")
                )
            except Conflict:
                self._watch.observe(await client.get(CLAIMS, meta.name, meta.namespace))
                return False
        return True


async def _busy_times(agent: Path) -> dict[str, BusyTime]:
    """Returns the busy time of each slice under the shim, by id, or nothing while the agent is away."""
    try:
        slices = (await control.status(agent)).slices
    except (control.AgentUnavailable, control.AgentRefused):
        return {}
    now = time.monotonic_ns() // _MS
    return {use.slice.id: BusyTime(at=now, busy=use.busy_ns // _MS) for use in slices if use.slice.shim}


def _amended(
    entry: DeviceStatus, result: Result, answer: Condition | None, data: Mapping[str, Struct | None]
) -> DeviceStatus:
    """Returns the entry with the answer and the data that is given, if it is that of `result`.

    All else stays as stored: a later controller may add fields, and the admission policy gpuslice-fence
    forbids losing them.
    """
    if not is_entry_of(entry, result):
        return entry
    if answer:
        others = (each for each in entry.conditions or () if each.type != APPLIED)
        entry = replace(entry, conditions=(*others, answer))
    given = {name: msgspec.to_builtins(value) for name, value in data.items() if value is not None}
    return replace(entry, data=entry.data | given) if given else entry
