"""Asks the API server which kinds it serves, and finds one by any of the names that kubectl takes."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuslice.api.decode import decode_json
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Object, Struct
from gpuslice.cel.errors import closest
from gpuslice.commands.targets.owner import Owner
from gpuslice.kube.client import Client
from gpuslice.kube.kinds import Kind

# With this, one reply has every group's kinds.
_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class _ResponseKind(Struct, frozen=True, kw_only=True):
    kind: str = ""


class _Resource(Struct, frozen=True, kw_only=True):
    resource: str
    response_kind: _ResponseKind | None = None
    scope: str = ""
    singular_resource: str = ""
    short_names: tuple[str, ...] = ()
    verbs: tuple[str, ...] | None = None


class _Version(Struct, frozen=True, kw_only=True):
    version: str
    resources: tuple[_Resource, ...] = ()


class _Group(Object, frozen=True, kw_only=True):
    versions: tuple[_Version, ...] = ()


class _Groups(Struct, frozen=True, kw_only=True):
    items: tuple[_Group, ...]


@dataclass(frozen=True)
class ServedKind:
    kind: Kind[Owner]
    group: str
    version: str
    namespaced: bool
    names: tuple[str, ...]
    short_names: tuple[str, ...]


class ServedKinds:
    """Holds the kinds in the server's order of preference, which puts Kubernetes' own first."""

    def __init__(self, kinds: Sequence[ServedKind]) -> None:
        self._kinds = kinds
        self.namespaced = list({(e.group, e.kind.name): e for e in kinds[::-1] if e.namespaced}.values())[
            ::-1
        ]
        """Each namespaced kind once, in its preferred version."""

    def find(self, word: str) -> ServedKind | None:
        """Finds `job`, `jobs`, `deploy`, `job.batch` or `jobs.v1.batch`. A group may be cut short."""
        name, _, group = word.partition(".")
        named = [each for each in self._kinds if name in each.names]
        named += [each for each in self._kinds if name in each.short_names]
        exact = (each for each in named if group in ("", each.group, f"{each.version}.{each.group}"))
        return next(exact, None) or next((each for each in named if each.group.startswith(group)), None)

    def named(self, word: str) -> ServedKind:
        if found := self.find(word):
            return found
        near = closest(word, {name for each in self.namespaced for name in (*each.names, *each.short_names)})
        fix = (
            f"did you mean {near}?"
            if near
            else "`kubectl api-resources` lists those that it has. To name several pods, put `pods` first"
        )
        raise BadInput(f"the cluster has no kind {word[:80]!r}: {fix}")


async def discover(client: Client) -> ServedKinds:
    replies = await asyncio.gather(
        *(client.request("GET", at, accept=_AGGREGATED) for at in ("/api", "/apis"))
    )
    groups = (group for reply in replies for group in decode_json(reply, _Groups).items)
    return ServedKinds([kind for group in groups for kind in _kinds_of(group)])


def _kinds_of(group: _Group) -> Iterator[ServedKind]:
    for version in group.versions:
        api_version = f"{group.metadata.name}/{version.version}".removeprefix("/")
        for each in version.resources:
            if each.response_kind and "list" in (each.verbs or ()):
                yield ServedKind(
                    Kind(api_version, each.response_kind.kind, each.resource, Owner),
                    group.metadata.name,
                    version.version,
                    each.scope == "Namespaced",
                    (each.resource, each.singular_resource, each.response_kind.kind.lower()),
                    each.short_names,
                )
