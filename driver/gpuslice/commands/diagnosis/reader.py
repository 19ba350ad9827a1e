"""Reads what the user may see of a cluster. Each list is fetched once, however many checks need it."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

from gpuslice.api.chart import DEFAULT_NAMESPACE
from gpuslice.api.errors import GpusliceError
from gpuslice.api.meta import Object
from gpuslice.kube.client import Body, Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.kinds import Kind

T = TypeVar("T", bound=Object)
S = TypeVar("S")


class Forbidden(GpusliceError):
    pass


class ClusterReader:
    """Reads objects from the API server, and raises `Forbidden` for those that the user may not see."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.not_served: set[Kind[Object]] = set()
        """The kinds that were listed as empty because the cluster does not have them."""
        self._lists: dict[tuple[object, ...], dict[str, Any] | Forbidden] = {}

    async def list_all(
        self, kind: Kind[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> dict[str, T]:
        """Returns the objects by key, from the first call's list. A kind that is not served has none."""
        key = kind, namespace, fields, labels
        if key not in self._lists:
            try:
                with needs_permission(f"list {kind.plural}{_within(namespace)}"):
                    listing = await self.client.list(kind, namespace, fields=fields, labels=labels)
                self._lists[key] = {each.key: each for each in listing.items}
            except NotFound:
                self._lists[key] = {}
                self.not_served.add(kind)
            except Forbidden as denied:
                self._lists[key] = denied
        if isinstance(found := self._lists[key], Forbidden):
            raise found.with_traceback(None)
        return found

    async def get(self, kind: Kind[T], name: str, namespace: str = "") -> T | None:
        """Returns the object as it is now, or None if it does not exist."""
        with needs_permission(f"get {kind.plural}{_within(namespace)}"), suppress(NotFound):
            return await self.client.get(kind, name, namespace)
        return None

    async def get_chart_object(self, kind: Kind[T], name: str) -> T | None:
        """Returns one of the chart's objects, from whichever namespace the chart was installed in."""
        try:
            found = await self.list_all(kind, fields=f"metadata.name={name}")
        except Forbidden:
            if default := await self.get(kind, name, DEFAULT_NAMESPACE):
                return default
            raise
        # Anyone can create an object of the same name in a namespace of their own.
        return min(
            found.values(),
            key=lambda each: (each.metadata.namespace != DEFAULT_NAMESPACE, each.metadata.creation_timestamp),
            default=None,
        )

    async def dry_run_create(self, kind: Kind[T], body: Body, namespace: str) -> bytes:
        """Returns what the API server would store after all its admission steps, and stores nothing."""
        typed = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        try:
            return await self.client.request("POST", kind.path(namespace), typed, query={"dryRun": "All"})
        except ApiError as error:
            if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            cause = str(error).partition(": ")[2]
            raise Forbidden(f"a dry run in namespace {namespace} was refused ({cause})") from None


@contextmanager
def needs_permission(action: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise Forbidden(f"you may not {action}") from None


async def if_allowed(reading: Awaitable[S]) -> S | None:
    with suppress(Forbidden):
        return await reading
    return None


def _within(namespace: str) -> str:
    return f" in namespace {namespace}" if namespace else " across the cluster"
