"""A sandbox's API server, as plain JSON. gpuslice's own client is among the things being tested."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

PODS, CLAIMS, TEMPLATES, SLICES = "pods", "resourceclaims", "resourceclaimtemplates", "resourceslices"
NAMESPACES, EVENTS, LEASES, QUEUES = "namespaces", "events", "leases", "gpuqueues"
JOBS, DEPLOYMENTS, REPLICA_SETS, BUDGETS = "jobs", "deployments", "replicasets", "poddisruptionbudgets"
NODES, PRIORITIES, VOLUME_CLAIMS = "nodes", "priorityclasses", "persistentvolumeclaims"
USAGE_RECORDS = "clustergpuusagerecords"
_GROUPS = dict.fromkeys((CLAIMS, TEMPLATES, SLICES), "/apis/resource.k8s.io/v1") | {
    LEASES: "/apis/coordination.k8s.io/v1",
    QUEUES: "/apis/gpuslice.dev/v1alpha1",
    USAGE_RECORDS: "/apis/gpuslice.dev/v1alpha1",
    JOBS: "/apis/batch/v1",
    DEPLOYMENTS: "/apis/apps/v1",
    REPLICA_SETS: "/apis/apps/v1",
    BUDGETS: "/apis/policy/v1",
    PRIORITIES: "/apis/scheduling.k8s.io/v1",
}
_PATIENCE = 180


class Unreachable(Exception):
    """Worth trying again."""


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


def path(resource: str, namespace: str = "", name: str = "") -> str:
    parts = _GROUPS.get(resource, "/api/v1"), namespace and f"namespaces/{namespace}", resource, name
    return "/".join(filter(None, parts))


class Api:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def insist(
        self,
        method: str,
        where: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        accept: tuple[int, ...] = (),
    ) -> dict:
        """Repeats a request until it is answered. A status in `accept` gives an empty answer."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                async with self._send(method, where, body, query) as response:
                    return await response.json()
            except Refused as error:
                if error.status in accept:
                    return {}
                raise
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.5)

    async def lines(self, where: str, query: Mapping[str, str]) -> AsyncIterator[bytes]:
        async with self._send("GET", where, None, query) as response:
            async for line in response.content:
                if line.endswith(b"\n"):  # The server may die halfway through one.
                    yield line

    @asynccontextmanager
    async def _send(
        self, method: str, where: str, body: object, query: Mapping[str, str] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        try:
            async with self._session.request(
                method, where, json=body, params=query, headers=headers
            ) as reply:
                if not reply.ok:
                    text = await reply.text()
                    # A server that is starting forbids what its admission plugins cannot judge yet.
                    if reply.status == 429 or reply.status >= 500 or "not yet ready" in text:
                        raise Unreachable(text)
                    raise Refused(reply.status, text)
                yield reply
        except aiohttp.ClientError as error:
            raise Unreachable(repr(error)) from error
