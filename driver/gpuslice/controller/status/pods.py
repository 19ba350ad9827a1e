"""Tells a pending pod's owner why it waits and for how long, in an event, a condition and annotations.

A pod that fits nowhere is marked `Unschedulable` with its gate still on. That is what the cluster
autoscaler looks for, and kube-scheduler would say nothing of a gated pod.
"""

import asyncio
import logging
import re
from collections import OrderedDict
from typing import Any, NamedTuple, NoReturn

from gpuslice.api.core import Pod
from gpuslice.api.names import EXPECTED_START, PLACE_IN_LINE
from gpuslice.api.times import format_instant
from gpuslice.api.waiting import MESSAGE_PREFIX, WAITING, scheduled_condition, write_waiting
from gpuslice.controller.informers import Informers
from gpuslice.kube.client import Client
from gpuslice.kube.clock import Clock
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpuslice.kube.events import Recorder
from gpuslice.kube.kinds import PODS
from gpuslice.scheduling.queue.estimates import Position
from gpuslice.scheduling.reasons import Reason, Status

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 2048
_COUNT = re.compile("[0-9]+")
# Objects applied together reach our watches in any order, so a reason is reported only if it lasts.
_DEBOUNCE_SECONDS = 1.0
# Every start moves all pending pods. A move is reported if it exceeds this part of the position, or the wait.
_MIN_RELATIVE_MOVE = 0.2
_MIN_MOVE_SECONDS = 30
_MOVE_INTERVAL_SECONDS = 0.1
# On a busy cluster, what is short changes all the time. After a few messages, new ones are rate limited.
_REWORDING_BURST, _REWORDING_INTERVAL_SECONDS = 4, 60.0
_NEEDS_MORE_NODES = (Reason.NO_FIT, Reason.ONLY_LENT_ROOM, Reason.OVERSUBSCRIBED)


class _Report(NamedTuple):
    uid: str
    status: Status
    place: int | None
    start: float | None


class PodStatusWriter:
    """Writes to one pod at a time, so that reporting never crowds out allocating."""

    def __init__(self, client: Client, informers: Informers, events: Recorder, clock: Clock) -> None:
        self._client, self._informers, self._events, self._clock = client, informers, events, clock
        self._reports: dict[str, _Report] = {}
        self._due: OrderedDict[str, float] = OrderedDict()
        self._moved: dict[str, None] = {}
        self._rewordings: dict[str, tuple[int, float]] = {}  # The count and last time of `NoFit` messages.
        self._has_work = asyncio.Event()

    def set(self, pod: Pod, status: Status, position: Position | None = None) -> None:
        """Queues a write of the status, unless its message differs from the last one only in its counts."""
        key, old = pod.key, self._reports.get(pod.key)
        new = _Report(pod.metadata.uid, status, *(position or (None, None)))
        if (
            old is None
            or key in self._due
            or (_differs(old.status, status) and self._may_reword(key, old.status, status))
        ):
            self._due.setdefault(key, self._clock.now() + _DEBOUNCE_SECONDS)
        elif _has_moved(old, new, self._clock.now()):
            self._moved[key] = None
        else:
            return
        self._reports[key] = new
        self._has_work.set()

    def reason_of(self, key: str) -> str | None:
        """Returns why the pod waits, as far as that has been worked out."""
        return self._reports[key].status.reason if key in self._reports else None

    def forget(self, pod: Pod) -> None:
        for table in (self._reports, self._due, self._moved, self._rewordings):
            table.pop(pod.key, None)

    async def run(self) -> NoReturn:
        """Writes new reasons first. Moves in the queue are written in what time is left, with no event."""
        while True:
            await self._has_work.wait()
            try:
                await self._step()
            except Exception:  # Exiting would not help: the next leader would meet the same pod.
                log.exception("could not report why a pod waits")

    async def _step(self) -> None:
        key, due = next(iter(self._due.items()), ("", None))
        if due is not None and due <= self._clock.now():
            del self._due[key]
            await self._write(key, with_event=True)
        elif self._moved:
            await self._write(next(iter(self._moved)), with_event=False)
            await asyncio.sleep(_MOVE_INTERVAL_SECONDS)
        elif due is not None:
            await asyncio.sleep(due - self._clock.now())
        else:
            self._has_work.clear()

    def _may_reword(self, key: str, old: Status, new: Status) -> bool:
        if old.reason == new.reason == Reason.NO_FIT:
            (count, last), now = self._rewordings.get(key, (0, 0.0)), self._clock.now()
            if count >= _REWORDING_BURST and now < last + _REWORDING_INTERVAL_SECONDS:
                return False
            self._rewordings[key] = count + 1, now
        return True

    async def _write(self, key: str, *, with_event: bool) -> None:
        self._moved.pop(key, None)
        pod, (uid, status, place, start) = self._informers.pods.objects.get(key), self._reports[key]
        if pod is None or pod.metadata.uid != uid:
            return
        if with_event:
            self._events.warn(PODS, pod, status.reason, status.message)
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable" if status.reason in _NEEDS_MORE_NODES else "SchedulingGated",
            "message": MESSAGE_PREFIX + status.message[:_MAX_MESSAGE_LENGTH],
        }
        annotations = {
            PLACE_IN_LINE: None if place is None else str(place),
            EXPECTED_START: None if start is None else format_instant(start),
            WAITING: write_waiting(
                pod, status.reason, status.message[:_MAX_MESSAGE_LENGTH], status.rejections
            ),
        }
        meta, current = pod.metadata, scheduled_condition(pod)
        up_to_date = all(meta.annotations.get(name) == value for name, value in annotations.items())
        change: dict[str, Any] = {
            "metadata": {"resourceVersion": meta.resource_version, "annotations": annotations}
        }
        # Once the gate is off, the condition is kube-scheduler's.
        if pod.spec.scheduling_gates and not (
            up_to_date and current and current.message == condition["message"]
        ):
            change["status"] = {"conditions": [condition]}
        elif up_to_date:
            return
        try:
            await self._client.patch(
                PODS, meta.name, change, meta.namespace, subresource="status", style="strategic-merge"
            )
        except (Conflict, Unavailable):
            if key in self._reports:
                self._moved[key] = None
        except NotFound:
            pass
        except ApiError as error:
            log.warning("pod %s: %s", key, error)


def _differs(old: Status, new: Status) -> bool:
    if old.reason != new.reason or old.message == new.message:
        return old.reason != new.reason
    return new.exact or _COUNT.sub("", old.message) != _COUNT.sub("", new.message)


def _has_moved(old: _Report, new: _Report, now: float) -> bool:
    if (old.place is None, old.start is None) != (new.place is None, new.start is None):
        return True
    if old.place and new.place and abs(old.place - new.place) > _MIN_RELATIVE_MOVE * new.place:
        return True
    if old.start is None or new.start is None:
        return False
    return abs(old.start - new.start) > max(_MIN_RELATIVE_MOVE * (new.start - now), _MIN_MOVE_SECONDS)
