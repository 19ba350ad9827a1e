"""Reads slices' use as the controller publishes it, for a user who may not ask the plugins."""

import math
import time
from collections.abc import Callable, Iterator

from gpuslice.api.usage import HeldSlice, NamespaceUsage
from gpuslice.commands.diagnosis.own_usage import is_current, read_usages
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError

# The controller writes less often than this.
_INTERVAL_SECONDS = 5


class PublishedUse:
    def __init__(self, client: Client, namespace: str, on_change: Callable[[str], None]) -> None:
        self.by_node: dict[str, list[HeldSlice]] = {}
        self.forbidden = False
        self._client, self._namespace, self._on_change = client, namespace, on_change
        self._usages: list[NamespaceUsage] = []
        self._read_at = -math.inf

    async def refresh(self) -> None:
        """Keeps the last figures through an outage, but only until they are too old to show."""
        if self.forbidden or time.monotonic() < self._read_at + _INTERVAL_SECONDS:
            return
        self._read_at = time.monotonic()
        try:
            self._usages = list((await read_usages(ClusterReader(self._client), self._namespace)).values())
        except Forbidden:
            self.forbidden = True
        except ApiError:
            pass
        before, self.by_node = self.by_node, {}
        for usage in self._usages:
            for each in usage.slices if is_current(usage, time.time()) else ():
                self.by_node.setdefault(each.node, []).append(each)
        for node in before.keys() | self.by_node.keys():
            self._on_change(node)

    def missing(self) -> Iterator[str]:
        if not self.by_node:
            yield (
                "usage is missing: the controller has published none of late; if that lasts over a minute, "
                "ask an admin to run `gpuslice doctor`"
            )
        elif omitted := sum(each.omitted_slices for each in self._usages):
            yield f"usage is missing for {omitted} slices: there are more than the controller publishes"
