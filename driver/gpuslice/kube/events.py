"""Writes Kubernetes events in the background, at a limited rate.

An event is only ever created. Counting repeats by patching would need the right to alter anyone's events.
"""

import asyncio
import logging
import math
import time
from typing import Any, NoReturn

from gpuslice.api.meta import Object
from gpuslice.kube.backlog import Backlog, Event, Subject
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError, Conflict, Unavailable
from gpuslice.kube.kinds import EVENTS, Kind
from gpuslice.kube.waiting import at_most

log = logging.getLogger(__name__)

_PER_SECOND = 50
_LONGEST_MESSAGE = 1024


class Recorder:
    """Records events without making its caller wait.

    A `reason` must be a constant, because it is also a metric's label.
    """

    def __init__(self, client: Client, component: str, host: str = "") -> None:
        self.backlog = Backlog()
        self.refused = 0
        self._client = client
        self._source = {"component": component, "host": host}
        self._added = asyncio.Event()
        self._writing = asyncio.Lock()

    def warn(self, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        self._record("Warning", kind, subject, reason, message)

    def inform(self, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        self._record("Normal", kind, subject, reason, message)

    async def run(self) -> NoReturn:
        while True:
            if event := self.backlog.take(time.monotonic()):
                async with self._writing:
                    if not await self._write(event):
                        self.backlog.put_back(event, time.monotonic())
                await asyncio.sleep(1 / _PER_SECOND)
                continue
            self._added.clear()
            wait = self.backlog.next_due() - time.monotonic()
            await at_most(wait, self._added)

    async def flush(self) -> None:
        """Tries to write each waiting event once, with no pauses, for a command that is about to end."""
        while event := self.backlog.take(math.inf):
            await self._write(event)
        async with self._writing:  # `run` may have taken one.
            pass

    async def _write(self, event: Event) -> bool:
        """Writes an event, and returns False if that failed and is worth trying again."""
        try:
            await self._client.create(EVENTS, self._manifest(event), event.subject.namespace or "default")
        except Conflict:
            pass  # It was written before, and the reply was lost.
        except Unavailable:
            return False
        except ApiError as error:
            self.refused += 1
            # A namespace that is being deleted refuses one for each of its pods.
            level = logging.DEBUG if "being terminated" in str(error) else logging.WARNING
            log.log(level, "dropped the event %r: %s", event.message, error)
        return True

    def _record(self, severity: str, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        meta, stamp = subject.metadata, timestamp()
        about = Subject(kind.api_version, kind.name, meta.namespace, meta.name, meta.uid)
        # A path from the file system may hold what JSON cannot.
        text = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        self.backlog.add(Event(about, severity, reason, text, stamp, stamp), time.monotonic())
        self._added.set()

    def _manifest(self, event: Event) -> dict[str, Any]:
        """Returns the Event object. Names sort in the order of the events, and a retry has the same name."""
        subject = event.subject
        when = "".join(filter(str.isdigit, event.last))
        return {
            "metadata": {
                "name": f"{subject.name[:200].rstrip('.-')}.{when}{event.fingerprint & 0xFFFFFF:06x}"
            },
            "involvedObject": {
                "apiVersion": subject.api_version,
                "kind": subject.kind,
                "namespace": subject.namespace,
                "name": subject.name,
                "uid": subject.uid,
            },
            "type": event.severity,
            "reason": event.reason,
            "message": event.message,
            "source": self._source,
            "firstTimestamp": event.first,
            "lastTimestamp": event.last,
            "count": event.count,
        }
