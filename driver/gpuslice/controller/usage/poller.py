"""Asks the plugins what their slices have used. It goes straight to their pods, to spare the API server."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from ipaddress import ip_address

import aiohttp
import msgspec

from gpuslice.accounting.ledger import NodeReading
from gpuslice.accounting.steps import Steps
from gpuslice.api import health, usage
from gpuslice.api.core import Pod
from gpuslice.api.usage import NodeUsage, Usage, slice_id_of
from gpuslice.controller.usage.pacing import in_turns
from gpuslice.kube.connections import pool

_AT_ONCE = 24
_SECONDS_EACH = 2
_SECONDS_IN_ALL = 15
_MAX_ANSWER_BYTES = 1 << 20


class Readings:
    def __init__(self) -> None:
        self.totals: dict[str, NodeReading] = {}
        self.present: dict[str, dict[int, Usage]] = {}
        """What each slice uses now, by its node and its id. So a node can speak only for its own."""


class PluginPoller:
    def __init__(self, pods: Mapping[str, Pod], namespace: str, port: int, now: Callable[[], int]) -> None:
        self.unanswered = 0
        """How many nodes' plugins gave no answer in the last round."""
        self._pods, self._namespace, self._port, self._now = pods, namespace, port, now
        self._asked: dict[str, tuple[bool, int]] = {}  # By node: whether it was silent, and when.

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
                    if (answer := await self._fetch(session, address)) is not None:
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

    def _addresses(self, only: Collection[str] | None) -> Steps[dict[str, list[str]]]:
        found = defaultdict[str, list[str]](list)
        for pod in list(self._pods.values()):
            if health.is_plugin(pod, self._namespace) and (only is None or pod.spec.node_name in only):
                with suppress(ValueError):  # It has no address yet.
                    address = ip_address(pod.status.pod_ip)
                    found[pod.spec.node_name].append(f"[{address}]" if address.version == 6 else str(address))
            yield
        return found

    async def _fetch(self, session: aiohttp.ClientSession, address: str) -> NodeUsage | None:
        url, body = f"http://{address}:{self._port}{usage.PATH}", bytearray()
        try:
            async with (
                asyncio.timeout(_SECONDS_EACH),
                session.get(url, headers={"Connection": "close"}, allow_redirects=False) as reply,
            ):
                async for chunk in reply.content.iter_any():
                    if len(body := body + chunk) > _MAX_ANSWER_BYTES:
                        return None
            return msgspec.json.decode(body, type=NodeUsage)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None
