"""Events for `kubectl describe`, written in the background and without flooding."""

import asyncio
import logging
import time
from collections import OrderedDict
from typing import Any, NoReturn

from gpuslice.api.meta import Object
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError, Unavailable
from gpuslice.kube.kinds import EVENTS, Kind

log = logging.getLogger(__name__)

_QUIET_SECONDS = 600
_REMEMBERED = 20_000
_BACKLOG = 10_000
_PER_SECOND = 50
_LONGEST_MESSAGE = 1024


class Recorder:
    """Writes the same words on the same object once in ten minutes. Drops events rather than wait."""

    def __init__(self, client: Client, component: str, host: str = "") -> None:
        self._client = client
        self._source = {"component": component, "host": host}
        self._said: OrderedDict[int, float] = OrderedDict()
        self._backlog: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_BACKLOG)

    def warn(self, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        self._record("Warning", kind, subject, reason, message)

    def inform(self, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        self._record("Normal", kind, subject, reason, message)

    async def run(self) -> NoReturn:
        while True:
            event = await self._backlog.get()
            while not await self._write(event):
                await asyncio.sleep(1)
            await asyncio.sleep(1 / _PER_SECOND)

    async def _write(self, event: dict[str, Any]) -> bool:
        """False if it is worth trying again."""
        try:
            await self._client.create(EVENTS, event, event["involvedObject"]["namespace"] or "default")
        except Unavailable:
            return False
        except ApiError as error:
            log.warning("dropped the event %r: %s", event["message"], error)
        return True

    def _record(self, severity: str, kind: Kind[Object], subject: Object, reason: str, message: str) -> None:
        meta, now = subject.metadata, time.monotonic()
        words = hash((subject.key, meta.uid, reason, message))
        if self._backlog.full() or now < self._said.get(words, now):
            return
        self._said[words] = now + _QUIET_SECONDS
        self._said.move_to_end(words)
        if len(self._said) > _REMEMBERED:
            self._said.popitem(last=False)
        stamp = timestamp()
        self._backlog.put_nowait(
            {
                "metadata": {"name": f"{meta.name[:200].rstrip('.-')}.{time.time_ns():x}"},
                "involvedObject": {
                    "apiVersion": kind.api_version,
                    "kind": kind.name,
                    "namespace": meta.namespace,
                    "name": meta.name,
                    "uid": meta.uid,
                },
                "type": severity,
                "reason": reason,
                "message": message[:_LONGEST_MESSAGE],
                "source": self._source,
                "firstTimestamp": stamp,
                "lastTimestamp": stamp,
                "count": 1,
            }
        )
