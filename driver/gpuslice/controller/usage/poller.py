"""Asks the plugins what their slices have used, and other replicas what they saw, at their own addresses."""

import asyncio
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import TypeVar

import aiohttp
import msgspec

from gpuslice.accounting.ledger import NodeReading
from gpuslice.accounting.sightings import Sighting, Sightings
from gpuslice.accounting.steps import Steps
from gpuslice.api import health, usage
from gpuslice.api.core import Pod
from gpuslice.api.usage import NodeUsage, Usage, slice_id_of
from gpuslice.controller.usage import witness
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.kube.connections import pool

T = TypeVar("T")

_AT_ONCE = 24
_SECONDS_EACH = 2
_SECONDS_IN_ALL = 15
_MAX_ANSWER_BYTES = 1 << 20
_MAX_SIGHTINGS_BYTES = 1024 * witness.MAX_SIGHTINGS
_CONTROLLER_LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "controller"}


class Readings:
    def __init__(self) -> None:
        self.totals: dict[str, NodeReading] = {}
        self.present: dict[str, dict[int, Usage]] = {}
        """What each slice uses now, by its node and its id. So a node can speak only for its own."""


class Poller:
    def __init__(self, pods: Mapping[str, Pod], namespace: str, port: int, now: Callable[[], int]) -> None:
        self.unanswered = 0
        """How many nodes' plugins gave no answer in the last round."""
        self._pods, self._namespace, self._port, self._now = pods, namespace, port, now
        self._asked: dict[str, tuple[bool, int]] = {}  # By node: whether it was silent, and when.
        self._replicas: list[str] = []

    async def poll(self, only: Collection[str] | None = None) -> Readings:
        """Returns what came in time. Nodes that were silent last time go last, and so delay no others."""
        addresses, readings = await in_turns(self._addresses(only)), Readings()
        self._asked = {node: self._asked.get(node, (False, 0)) for node in addresses}
        due = deque(sorted(addresses, key=self._asked.__getitem__))

        async def ask(session: aiohttp.ClientSession) -> None:
            while due:
                node = due.popleft()
                self._asked[node] = True, self._now()
                for address in addresses[node]:  # In an upgrade there are two, and only one answers.
                    if (
                        answer := await self._fetch(
                            session, address, usage.PATH, NodeUsage, _MAX_ANSWER_BYTES
                        )
                    ) is not None:
                        self._asked[node] = False, self._now()
                        readings.totals[node] = NodeReading(
                            self._now(), {e.slice_id: e for e in answer.totals}
                        )
                        readings.present[node] = {
                            slice_id_of(e.claim_uid, e.request, e.device, e.share_id): e.use
                            for e in answer.slices
                        }
                        break

        if due:
            with suppress(TimeoutError):
                async with pool() as session, asyncio.timeout(_SECONDS_IN_ALL), asyncio.TaskGroup() as tasks:
                    for _ in range(min(_AT_ONCE, len(due))):
                        tasks.create_task(ask(session))
        self.unanswered = len(addresses) - len(readings.totals)
        return readings

    async def ask_replicas(self) -> list[list[Sighting] | None]:
        """Returns, by our clock, the sightings of each replica that the last `poll` found, if it answers."""

        async def ask(address: str) -> list[Sighting] | None:
            async with pool() as session:
                answer = await self._fetch(session, address, witness.PATH, Sightings, _MAX_SIGHTINGS_BYTES)
                if answer is None:
                    return None
                ahead = answer.now - self._now()
                return [msgspec.structs.replace(each, at=each.at - ahead) for each in answer.seen]

        return await asyncio.gather(*map(ask, self._replicas))

    def _addresses(self, only: Collection[str] | None) -> Steps[dict[str, list[str]]]:
        found, self._replicas = defaultdict[str, list[str]](list), []
        for pod in list(self._pods.values()):
            meta = pod.metadata
            if meta.namespace == self._namespace and (address := _address_of(pod)):
                if health.is_plugin(pod, self._namespace) and (only is None or pod.spec.node_name in only):
                    found[pod.spec.node_name].append(address)
                elif _CONTROLLER_LABELS.items() <= meta.labels.items() and meta.name != socket.gethostname():
                    self._replicas.append(address)
            yield
        return found

    async def _fetch(
        self, session: aiohttp.ClientSession, address: str, path: str, shape: type[T], max_bytes: int
    ) -> T | None:
        url, body = f"http://{address}:{self._port}{path}", bytearray()
        try:
            async with (
                asyncio.timeout(_SECONDS_EACH),
                session.get(url, headers={"Connection": "close"}, allow_redirects=False) as reply,
            ):
                async for chunk in reply.content.iter_any():
                    body += chunk
                    if len(body) > max_bytes:
                        return None
            return msgspec.json.decode(body, type=shape)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None


def _address_of(pod: Pod) -> str | None:
    try:
        address = ip_address(pod.status.pod_ip)
    except ValueError:  # It has none yet.
        return None
    return f"[{address}]" if address.version == 6 else str(address)
