"""Lists all that the user may see, keeps it current, and says what is missing."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from gpuslice.api import health, usage
from gpuslice.api.core import Pod
from gpuslice.api.errors import GpusliceError
from gpuslice.api.names import DRIVER
from gpuslice.api.resource import ResourceClaim, ResourceSlice
from gpuslice.commands.diagnosis.reader import Forbidden
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.top.published_use import PublishedUse
from gpuslice.commands.top.selection import Selection, read_selection
from gpuslice.commands.top.snapshot import Node, Plugin, held_results, in_natural_order, snapshot_of
from gpuslice.commands.top.usage_poller import UsagePoller
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, NotFound
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import CLAIMS, PODS, SLICES, Kind

_ASK_AN_ADMIN = "an admin can add you to the chart's `viewers`"
# Besides those on the screen, in each round of a live view.
_OTHERS_EACH_ROUND = 32


class ClusterWatch:
    """Watches the nodes and their slices. A user with rights only in `namespace` sees only its slices."""

    def __init__(self, client: Client, own_namespace: str, namespace: str) -> None:
        self.namespace, self.selection = namespace, Selection()
        self._client, self._own_namespace = client, own_namespace
        self._selected: set[str] | None = None
        """The keys of the claims of the selection's targets, if it has any."""
        self._selection_notes: list[str] = []
        self._selection_is_stale = False
        self._published = PublishedUse(client, namespace, self._changed)
        self._informers: list[Informer[Any]] = []
        self._sees_gpus = self._sees_all_claims = self._sees_claims = self._sees_plugins = False
        # Each by node, and then by key.
        self._slices: defaultdict[str, dict[str, ResourceSlice]] = defaultdict(dict)
        self._claims: defaultdict[str, dict[str, ResourceClaim]] = defaultdict(dict)
        self._pods: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        self._snapshots: dict[str, Node] = {}
        self._poller = UsagePoller(client, self._changed)

    async def open(self, words: Sequence[str] = ()) -> None:
        """Lists everything once, and selects what `words` name.

        Raises `GpusliceError` if there is nothing that the user may see, or no such thing.
        """
        try:
            self._sees_gpus = await self._list(SLICES, self._slice_changed, fields=f"spec.driver={DRIVER}")
        except NotFound:
            raise GpusliceError(
                "the cluster does not serve resource.k8s.io/v1: gpuslice needs Kubernetes 1.34 or later"
            ) from None
        self._sees_claims = self._sees_all_claims = await self._list(CLAIMS, self._claim_changed)
        if self.namespace and not self._sees_claims:
            self._sees_claims = await self._list(CLAIMS, self._claim_changed, namespace=self.namespace)
        if not (self._sees_gpus or self._sees_claims):
            raise Forbidden(
                "you may list neither ResourceSlices nor ResourceClaims: give -n and a namespace of your "
                f"own, or {_ASK_AN_ADMIN}"
            )
        self._sees_plugins = await self._list(
            PODS, self._pod_changed, namespace=self._own_namespace, labels=health.PLUGIN_SELECTOR
        )
        self.selection = await read_selection(self._client, words, self._names())
        await self._select()

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())

    async def measure(self, in_view: Collection[str] | None = None) -> None:
        """Polls every plugin or, given `in_view`, those of these nodes and the few polled longest ago."""
        if self._selection_is_stale:
            try:
                await self._select()
            except GpusliceError:  # It has been deleted, or the API server is away. Either may come back.
                self._selection_is_stale = True
        pods = {name: pod for name in self._names() if (pod := self._plugin_pod(name))}
        if in_view is not None:
            others = self._poller.stalest_first(pods.keys() - set(in_view))[:_OTHERS_EACH_ROUND]
            pods = {name: pods[name] for name in (*in_view, *others) if name in pods}
        await self._poller.poll(pods)
        if not self._may_poll:
            await self._published.refresh()

    def nodes(self) -> list[Node]:
        for name in (names := self._names()):
            if name not in self._snapshots:
                self._snapshots[name] = snapshot_of(
                    name,
                    self._slices[name].values(),
                    self._claims[name].values(),
                    self._poller.usage_by_node.get(name),
                    plugin=self._plugin_state(name),
                    namespace=self.namespace,
                    all_claims=self._sees_all_claims,
                    only=self._selected,
                    published=self._published.by_node.get(name, ()),
                )
        return [self._snapshots[name] for name in names]

    def claim(self, node: str, key: str) -> ResourceClaim:
        """Returns the claim of a slice that `nodes` has just listed."""
        return self._claims[node][key]

    def missing(self) -> Iterator[str]:
        """Yields a sentence, with a fix, for each thing that cannot be shown."""
        names = self._names()
        yield from self._selection_notes
        if self.selection.targets and not names:
            first = "/".join(self.selection.targets[0])
            yield f"{self.selection} holds no GPU now: `gpuslice why {first}` says why"
        if not (self._sees_gpus or self._sees_all_claims):
            yield (
                f"these are the figures of {self.namespace} alone: you may not list ResourceSlices, or other "
                f"namespaces' claims; {_ASK_AN_ADMIN}"
            )
        elif not self._sees_gpus:
            yield f"GPUs' sizes and health are missing: you may not list ResourceSlices; {_ASK_AN_ADMIN}"
        elif not self._sees_all_claims:
            whose = "other namespaces' slices" if self._sees_claims else "slices"
            yield f"{whose} are missing: you may not list their ResourceClaims; give -n, or {_ASK_AN_ADMIN}"
        if not self._may_poll:
            if self._published.forbidden:
                cause = f"you may not ask the plugins in {self._own_namespace}"
                yield f"usage is missing: {cause}; {_ASK_AN_ADMIN}"
            elif names:
                yield from self._published.missing()
            return
        if not (names or self.selection.targets):
            yield "no node offers GPUs through gpuslice: run `gpuslice doctor`"
        if absent := [name for name in names if not self._plugin_pod(name)]:
            fix = "run `gpuslice doctor`" if any(self._pods.values()) else "check --gpuslice-namespace"
            yield (
                f"usage is missing on {join_names(absent)}: no plugin runs there in {self._own_namespace}; "
                f"{fix}"
            )
        if unresponsive := [name for name in names if name in self._poller.unresponsive]:
            yield (
                f"usage is missing on {join_names(unresponsive)}: the plugin does not answer; check the "
                f"chart's metrics.enabled, and that the API server may reach pods on port {usage.PORT}"
            )

    @property
    def _may_poll(self) -> bool:
        return self._sees_plugins and not self._poller.forbidden

    async def _select(self) -> None:
        self._selection_is_stale = False
        if self.selection.targets:
            self._selected, self._selection_notes = await self.selection.claim_keys(
                self._client, self.namespace
            )
            self._snapshots.clear()

    def _names(self) -> list[str]:
        known = {name for table in (self._slices, self._claims) for name, found in table.items() if found}
        if self._selected is not None:
            known = {name for name in known if not self._selected.isdisjoint(self._claims[name])}
        patterns = self.selection.patterns or ["*"]
        wanted = (name for name in known if any(fnmatchcase(name, each) for each in patterns))
        return sorted(wanted, key=in_natural_order)

    def _plugin_pod(self, node: str) -> Pod | None:
        """Returns the node's running plugin pod, preferring a ready one.

        A pod that is not ready may still answer, and during an upgrade there are two.
        """
        running = [pod for pod in self._pods[node].values() if pod.status.phase == "Running"]
        return max(running, key=lambda pod: health.is_ready_plugin(pod, self._own_namespace), default=None)

    def _plugin_state(self, node: str) -> Plugin:
        pod = self._plugin_pod(node)
        if pod and health.is_ready_plugin(pod, self._own_namespace):
            return "ready"
        expected = self._pods[node] or any(map(health.needs_ready_pod, self._slices[node].values()))
        return "down" if expected and self._sees_plugins else "unknown"

    async def _list(self, kind: Kind[Any], on_change: Any, **where: Any) -> bool:
        """Lists a kind and prepares its informer. Returns False if the user may not list it."""
        try:
            found = await self._client.list(kind, **where)
        except ApiError as error:
            if error.status != 403:
                raise
            return False
        informer = Informer(self._client, kind, on_change, **where)
        for item in found.items:
            informer.observe(item)
        self._informers.append(informer)
        return True

    def _slice_changed(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if old:
            del self._slices[old.spec.pool.name][old.key]
            self._changed(old.spec.pool.name)
        if new:
            self._slices[new.spec.pool.name][new.key] = new
            self._changed(new.spec.pool.name)

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old:
            for result in held_results(old):
                self._claims[result.pool].pop(old.key, None)
                self._changed(result.pool)
        if new:
            if self.namespace in ("", new.metadata.namespace) and not (
                old and old.status.reserved_for == new.status.reserved_for
            ):
                self._selection_is_stale = True
            for result in held_results(new):
                self._claims[result.pool][new.key] = new
                self._changed(result.pool)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            del self._pods[old.spec.node_name][old.key]
        if new:
            self._pods[new.spec.node_name][new.key] = new
        for node in {pod.spec.node_name for pod in (old, new) if pod}:
            if not self._plugin_pod(node):
                self._poller.forget(node)
            self._changed(node)

    def _changed(self, node: str) -> None:
        self._snapshots.pop(node, None)
