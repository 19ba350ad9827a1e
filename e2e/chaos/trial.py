"""Teams with their users, and a checker that watches what becomes of their pods."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from e2e.chaos import jobs
from e2e.chaos.api import CLAIMS, EVENTS, JOBS, PODS, SLICES, Api, path
from e2e.chaos.checker.findings import Findings, Kind
from e2e.chaos.checker.shares import Quota, capacities
from e2e.chaos.checker.watch import Event, Watch
from e2e.chaos.checker.whole import SLACK, Checker
from e2e.chaos.evidence import Evidence
from e2e.chaos.users import Users, until

_MOST_EXPLAINED = 5


class Trial:
    def __init__(
        self,
        api: Api,
        slices: list[dict],
        patience: float,
        evidence: Evidence,
        hear: Callable[[Event], None] = lambda _: None,
        kinds: Collection[Kind] = tuple(Kind),
    ) -> None:
        """The teams' quotas grow with the number of GPUs in `slices`. Only `kinds` of violation count."""
        self._api, self._evidence = api, evidence
        suffix, capacity = secrets.token_hex(3), capacities(slices)
        namespaces = {team: f"chaos-{team}-{suffix}" for team in jobs.QUEUES}
        scale = len(capacity) / sum(quota.guarantee for quota in jobs.QUEUES.values())
        self._quotas = {namespaces[t]: Quota(*(scale * e for e in quota)) for t, quota in jobs.QUEUES.items()}
        findings = Findings(lambda violation: self.report(f"VIOLATION: {violation}"), kinds)
        self._policies = {namespaces[team]: policy for team, policy in jobs.POLICIES.items()}
        delay, epoch = sum(jobs.RECLAIM.values()), time.time() - time.monotonic()
        self.checker = Checker(findings, capacity, self._quotas, patience, delay, self._policies, epoch)
        self.users = Users(api, namespaces, patience, self.checker.pods.dismiss, self.report)

        def heard(event: Event) -> None:
            self.users.hear(event)
            evidence.record(event)
            hear(event)

        # A kind that seldom changes would hold up the ordering of the others' events.
        apart = (PODS, CLAIMS), (JOBS,), (SLICES,)
        self._watches = [Watch(api, each, heard, self.checker.see) for each in apart]
        self.watch = self._watches[0]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.TaskGroup]:
        for watch in self._watches:
            await watch.start()
        async with asyncio.TaskGroup() as tasks, self.users.teams(self._quotas, self._policies):
            following = [tasks.create_task(watch.run()) for watch in self._watches]
            following.append(tasks.create_task(self.users.sweep()))
            yield tasks
            for task in following:
                task.cancel()

    async def contest(self, seed: int, number: int) -> None:
        await self.users.contest(jobs.contest(seed, number), self.checker.deadline + SLACK)

    async def finish(self) -> None:
        """Has the checker judge, once every pod has gone."""
        await until(lambda: self.watch.flush(older_than=time.monotonic() - 1))
        events = (await self._api.insist("GET", path(EVENTS), query={"fieldSelector": "type=Warning"}))[
            "items"
        ]
        self._evidence.keep_warnings(events)
        self.checker.evictions.read_events(events)
        self.checker.evictions.read_log(self._evidence.controllers_logs())
        self.checker.finish(time.monotonic())

    def explanation(self) -> str:
        """Empty unless there is a violation."""
        return "\n\n".join(map(self._evidence.explain, self.checker.findings.violations[:_MOST_EXPLAINED]))

    def report(self, text: str) -> None:
        self._evidence.say(text, always=True)
