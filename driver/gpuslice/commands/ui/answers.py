"""Answers the page's questions with the user's own rights. A question is the query of an address."""

import asyncio
import time
from collections.abc import Mapping

from gpuslice import __version__
from gpuslice.accounting.pages import DAY
from gpuslice.api.errors import BadInput
from gpuslice.api.validation import is_dns_label
from gpuslice.commands.advise.gathering import gather
from gpuslice.commands.diagnosis.reader import ClusterReader, Forbidden, needs_permission
from gpuslice.commands.ui import advice_view, map_view, queue_view, usage_view, workload_view
from gpuslice.commands.ui.live_map import LiveMap
from gpuslice.commands.usage import history, report, spreadsheet
from gpuslice.kube.client import Client
from gpuslice.kube.errors import Unavailable
from gpuslice.kube.kinds import CLAIMS

Query = Mapping[str, str]

_LONGEST_BY_THE_HOUR = 3 * DAY
_ADVISED_BY = 7 * DAY
_ANSWER_SECONDS = 5


class Answers:
    """Covers `namespace`, or all if that is empty. With `widen`, it covers all if the user may see them."""

    def __init__(self, client: Client, own_namespace: str, namespace: str, *, widen: bool) -> None:
        self.live_map = LiveMap(client, own_namespace, self.namespace)
        self._client, self._namespace, self._widen = client, namespace, widen

    async def namespace(self) -> str:
        """Returns what the page covers. That is settled by the cluster's first answer, which may be late."""
        if self._widen:
            try:
                with needs_permission("list resourceclaims"):
                    await self._client.request("GET", CLAIMS.path(), query={"limit": "1"})
                self._namespace = ""
            except Forbidden:
                pass
            self._widen = False
        return self._namespace

    async def about(self) -> object:
        return {"version": __version__, "namespace": await self.namespace()}

    async def map(self, query: Query) -> map_view.Map:
        wanted = map_view.read_filter(query)
        await self._reach()
        return await self.live_map.view(wanted)

    async def queues(self, query: Query) -> queue_view.Queues:
        await self._reach()
        reader = ClusterReader(self._client)
        return await queue_view.read(reader, await self.namespace(), query.get("queue", ""))

    async def workload(self, query: Query) -> workload_view.WorkloadPage:
        namespace = _checked(query.get("namespace", ""))
        workload = workload_view.checked(query.get("workload", ""))
        await self._reach()
        return await workload_view.read(ClusterReader(self._client), namespace, workload)

    async def usage(self, query: Query) -> usage_view.Charts:
        found, by, namespace, hourly = await self._history(query)
        # At thousands of nodes this takes a second, in which the other views must still be answered.
        return await asyncio.to_thread(usage_view.charts_of, found, by, namespace, hourly=hourly)

    async def advice(self, query: Query) -> advice_view.Recommendations:
        now = int(time.time() * 1000)
        facts = await gather(self._client, await self._namespace_in(query), now - _ADVISED_BY, now)
        return await asyncio.to_thread(advice_view.recommendations_of, facts, query.get("workload", ""))

    async def csv(self, query: Query) -> str:
        found, by, namespace, _ = await self._history(query)
        return spreadsheet.as_csv(report.report(found.pages, by, namespace, found.prices).rows)

    async def _namespace_in(self, query: Query) -> str:
        asked = _checked(query["namespace"]) if query.get("namespace") else ""
        await self._reach()
        return asked or await self.namespace()

    async def _reach(self) -> None:
        """Raises `Unavailable` soon if the cluster is silent, so that old figures never pass for current.

        A watch outlasts an outage, and a list is given minutes.
        """
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._client.request("GET", "/version")
        except TimeoutError:
            raise Unavailable(f"the API server has not answered for {_ANSWER_SECONDS} s") from None

    async def _history(self, query: Query) -> tuple[history.History, str, str, bool]:
        """Returns the history, the grouping, the namespace, and whether the pages are all of one hour."""
        by, now = query.get("by") or "queue", int(time.time() * 1000)
        report.check_grouping(by)
        since = history.instant_of("since", query.get("since") or "7d", now)
        until = history.instant_of("until", query.get("until") or "now", now)
        namespace = await self._namespace_in(query)
        hourly = min(until, now) - since <= _LONGEST_BY_THE_HOUR and usage_view.has_hours(since, now)
        found = await history.read(self._client, namespace, since, until, now, hourly=hourly)
        if workload := query.get("workload"):
            found.pages = [usage_view.rows_of(page, workload) for page in found.pages]
        return found, by, namespace, hourly


def _checked(namespace: str) -> str:
    if not is_dns_label(namespace):
        raise BadInput(f"{namespace[:80]!r} cannot be the name of a namespace: correct the address")
    return namespace
