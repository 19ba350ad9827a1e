"""Reads other projects' custom resources, which a cluster may not have."""

from contextlib import suppress
from typing import TypeVar

import msgspec

from gpuslice.api.meta import Object, Struct
from gpuslice.commands.diagnosis.objects import Named
from gpuslice.commands.diagnosis.reader import ClusterReader, needs_permission
from gpuslice.kube.errors import NotFound
from gpuslice.kube.kinds import Kind

T = TypeVar("T", bound=Object)


class _ResourceList(Struct, frozen=True, kw_only=True):
    resources: tuple[Named, ...] = ()


async def is_served(reader: ClusterReader, kind: Kind[Object]) -> bool:
    """Returns whether the cluster has this kind.

    It asks the API's discovery, which every user may read. A list would be forbidden to most users even
    where the kind does not exist.
    """
    with needs_permission("read the API's discovery"), suppress(NotFound):
        reply = await reader.client.request("GET", f"/apis/{kind.api_version}")
        return Named(name=kind.plural) in msgspec.json.decode(reply, type=_ResourceList).resources
    return False


async def list_if_served(reader: ClusterReader, kind: Kind[T]) -> list[T]:
    return list((await reader.list_all(kind)).values()) if await is_served(reader, kind) else []
