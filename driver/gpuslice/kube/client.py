"""Provides one small client for every kind. Bodies are plain dicts, which may have our structs inside.

Replies are decoded straight into `api` structs, at a thirtieth of the cost of the official models.
"""

import asyncio
import copy
import logging
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import aiohttp
import msgspec

from gpuslice.api.decode import decode, decode_json
from gpuslice.api.errors import GpusliceError
from gpuslice.api.meta import Object
from gpuslice.kube.connections import pool
from gpuslice.kube.credentials import Credentials, load_credentials
from gpuslice.kube.errors import ApiError, Conflict, NotFound, Unavailable, error_from
from gpuslice.kube.impersonation import Impersonation
from gpuslice.kube.kinds import PODS, Kind

T = TypeVar("T", bound=Object)
S = TypeVar("S")
Body = Mapping[str, Any]

log = logging.getLogger(__name__)

_PAGE = 500
_ATTEMPTS = 4
_TOKEN_SECONDS = 20
_LONGEST_RETRY_AFTER = 15
_WATCH_SECONDS = 120
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)


class Listing(NamedTuple, Generic[T]):
    items: list[T]
    version: str


class Change(NamedTuple, Generic[T]):
    """One event of a watch: ADDED, MODIFIED, DELETED or BOOKMARK. A bookmark has a version and no object."""

    type: str
    version: str
    object: T | None


class _PageMetadata(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion", default="")
    next: str = msgspec.field(name="continue", default="")


class _Page(msgspec.Struct):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None = None


class _Notice(msgspec.Struct):
    type: str
    object: msgspec.Raw


@asynccontextmanager
async def connect(
    kubeconfig: Path | str | None = None,
    context: str | None = None,
    impersonation: Impersonation | None = None,
    *,
    watch_seconds: int = _WATCH_SECONDS,
) -> AsyncIterator["Client"]:
    """Yields a client for the cluster.

    A watch is reopened after `watch_seconds`, which bounds how long a dead one goes unnoticed.
    """
    load = partial(load_credentials, kubeconfig, context, impersonation)
    credentials = await asyncio.to_thread(load)
    async with pool() as session:
        yield Client(session, credentials, load, watch_seconds)


class Client:
    """Sends requests to the API server, and raises `ApiError` for every failure.

    A 429 is retried a few times, and little else is.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        credentials: Credentials,
        reload: Callable[[], Credentials],
        watch_seconds: int,
    ) -> None:
        self.answers = Counter[tuple[str, int]]()
        """The number of requests by method and HTTP status, which is 0 where no answer came."""
        self._session = session
        self._credentials = credentials
        self._reload = reload
        self._authorization: str | None = None
        self._authorization_expires = 0.0
        self._watch_seconds = watch_seconds
        self._manager = ""
        self._may_write: Callable[[], bool] = lambda: True

    def writing_as(self, manager: str, may_write: Callable[[], bool]) -> "Client":
        """Returns a client whose writes name this field manager, and are sent only while `may_write()`."""
        twin = copy.copy(self)
        twin._manager, twin._may_write = manager, may_write
        return twin

    @asynccontextmanager
    async def apart(self) -> AsyncIterator["Client"]:
        """Yields a client with its own connections, so that after one has died it draws no other dead one."""
        twin = copy.copy(self)
        async with pool() as twin._session:
            yield twin

    async def get(self, kind: Kind[T], name: str, namespace: str = "") -> T:
        return decode(await self.request("GET", kind.path(namespace, name)), kind.struct)

    async def list(
        self, kind: Kind[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> Listing[T]:
        """Returns all objects that match now. An object that cannot be decoded is logged and left out."""
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": str(_PAGE)}
        items = []
        while True:
            page = _read(await self.request("GET", kind.path(namespace), query=query), _Page)
            items += [item for raw in page.items or () if (item := _decode_or_log(raw, kind)) is not None]
            if not page.metadata.next:
                return Listing(items, page.metadata.version)
            query["continue"] = page.metadata.next

    async def create(self, kind: Kind[T], body: Body, namespace: str = "") -> T:
        return decode(await self.request("POST", kind.path(namespace), _typed(kind, body)), kind.struct)

    async def replace(self, kind: Kind[T], name: str, body: Body, namespace: str = "") -> T:
        """Replaces an object, and so removes whatever `body` lacks. Use it only on objects wholly ours."""
        return decode(await self.request("PUT", kind.path(namespace, name), _typed(kind, body)), kind.struct)

    async def patch(
        self,
        kind: Kind[T],
        name: str,
        body: Body,
        namespace: str = "",
        *,
        subresource: str = "",
        style: Literal["merge", "strategic-merge"] = "merge",
        manager: str = "",
    ) -> T:
        """Patches an object.

        With `metadata.resourceVersion` in `body`, raises `Conflict` if the object has changed since.
        """
        reply = await self.request(
            "PATCH",
            kind.path(namespace, name, subresource),
            body,
            query={"fieldManager": manager},
            content_type=f"application/{style}-patch+json",
        )
        return decode(reply, kind.struct)

    async def delete(
        self,
        kind: Kind[T],
        name: str,
        namespace: str = "",
        *,
        uid: str = "",
        grace_seconds: int | None = None,
    ) -> None:
        options = {"preconditions": {"uid": uid or None}, "gracePeriodSeconds": grace_seconds}
        await self.request("DELETE", kind.path(namespace, name), options)

    async def evict(
        self,
        name: str,
        namespace: str,
        *,
        uid: str,
        dry_run: bool = False,
        grace_seconds: int | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Evicts a pod through the Eviction API. Raises `Unavailable` while a PodDisruptionBudget forbids it.

        It retries if no answer comes, since a caller may be halfway through a gang.
        """
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace, "labels": labels},
            "deleteOptions": {
                "preconditions": {"uid": uid},
                "dryRun": ["All"] if dry_run else None,
                "gracePeriodSeconds": grace_seconds,
            },
        }
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                await self.request("POST", PODS.path(namespace, name, "eviction"), eviction, attempts=1)
                return
            except (NotFound, Conflict):
                if attempt == 1:
                    raise
                return  # The attempt that had no answer did it.
            except Unavailable as error:
                if error.status or attempt == _ATTEMPTS:
                    raise

    async def watch(
        self, kind: Kind[T], since: str, namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> AsyncGenerator[Change[T], None]:
        """Yields the changes after version `since`, until the server ends the watch.

        Raises `Expired` if that version is too old.
        """
        path = kind.path(namespace)
        query = {
            "watch": "true",
            "resourceVersion": since,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(self._watch_seconds),
            "fieldSelector": fields,
            "labelSelector": labels,
        }
        # The server ends a healthy watch first. A proxy may keep a dead one open for ever.
        timeout = aiohttp.ClientTimeout(total=self._watch_seconds * 1.125 + 1, sock_connect=5)
        async with self._send(
            "GET", path, None, query, {"Content-Type": "application/json"}, timeout, _ATTEMPTS
        ) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    notice = _read(line, _Notice)
                    if notice.type == "ERROR":
                        raise error_from(f"watch {path}", bytes(notice.object))
                    item = None if notice.type == "BOOKMARK" else _decode_or_log(notice.object, kind)
                    version = (item or decode(notice.object, Object)).metadata.resource_version
                    yield Change("BOOKMARK" if item is None else notice.type, version, item)

    async def request(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        attempts: int = _ATTEMPTS,
    ) -> bytes:
        """Returns the reply's JSON, for the few paths and fields that no `Kind` covers."""
        data = None if body is None else msgspec.json.encode(body)
        query = dict(query or {})
        if method in ("POST", "PUT", "PATCH"):
            query["fieldManager"] = query.get("fieldManager") or self._manager
        headers = {"Content-Type": content_type, "Accept": accept}
        async with self._send(method, path, data, query, headers, _REQUEST_TIMEOUT, attempts) as response:
            return await response.read()

    @asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        data: bytes | None,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        timeout: aiohttp.ClientTimeout,
        attempts: int,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            for attempt in range(1, attempts + 1):
                credentials, identity = self._credentials, await self._identity()
                if method != "GET" and not self._may_write():
                    raise ApiError(f"did not {method} {path}: this replica no longer holds the Lease")
                async with self._session.request(
                    method,
                    credentials.server + path,
                    data=data,
                    params={key: value for key, value in query.items() if value},
                    headers=[*headers.items(), *identity.items(), *credentials.impersonation],
                    timeout=timeout,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                ) as response:
                    self.answers[method, response.status] += 1
                    if response.ok:
                        yield response
                        return
                    error = error_from(f"{method} {path}", await response.read(), response.status)
                # Callers take a 403 for one right that is missing, and carry on without it.
                if error.status == 403 and credentials.impersonation and "cannot impersonate" in str(error):
                    raise GpusliceError(
                        f"{str(error).partition(': ')[2]}: ask an admin for that right, or leave out --as "
                        "and the kubeconfig's `as`"
                    )
                if error.status == 401 and attempt == 1:  # An exec plugin's certificate may have expired.
                    self._credentials = await asyncio.to_thread(self._reload)
                    self._authorization_expires = 0.0
                elif error.status == 429 and attempt < attempts:
                    wait = response.headers.get("Retry-After", "")
                    await asyncio.sleep(min(int(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 1)
                else:
                    break
            raise error
        except (aiohttp.ClientError, TimeoutError) as cause:
            self.answers[method, 0] += 1
            why = re.sub(r" ssl:<.*?>", "", str(cause)) or "timed out"  # aiohttp names a Python object.
            raise Unavailable(
                f"no answer from the API server at {self._credentials.server} ({why}): "
                "check that the cluster is up and the kubeconfig is the right one"
            ) from cause

    async def _identity(self) -> dict[str, str]:
        now = asyncio.get_running_loop().time()
        if now >= self._authorization_expires:
            self._authorization = await asyncio.to_thread(self._credentials.authorization)
            self._authorization_expires = now + _TOKEN_SECONDS
        return {"Authorization": self._authorization} if self._authorization else {}


def _typed(kind: Kind[Object], body: Body) -> Body:
    return {"apiVersion": kind.api_version, "kind": kind.name, **body}


def _read(data: bytes, shape: type[S]) -> S:
    try:
        return decode_json(data, shape)
    except msgspec.DecodeError as error:  # A load balancer's own page, say.
        raise Unavailable(f"the reply is not an API server's: {data[:100]!r}") from error


def _decode_or_log(raw: msgspec.Raw, kind: Kind[T]) -> T | None:
    try:
        return decode(raw, kind.struct)
    except msgspec.ValidationError as error:
        log.error("ignoring %s %s, which cannot be read: %s", kind.name, decode(raw, Object).key, error)
        return None
