"""The checker's parts, joined."""

from collections.abc import Mapping

from e2e.chaos.api import CLAIMS, JOBS, PODS, SLICES
from e2e.chaos.checker.claims import Claims
from e2e.chaos.checker.evictions import Evictions
from e2e.chaos.checker.findings import Findings
from e2e.chaos.checker.hours import Hours
from e2e.chaos.checker.line import Line
from e2e.chaos.checker.memory import Memory
from e2e.chaos.checker.nodes import Nodes
from e2e.chaos.checker.pods import Pods
from e2e.chaos.checker.shares import Amount, Gpu, Quota, capacities
from e2e.chaos.checker.suspensions import Suspensions
from e2e.chaos.checker.troubles import Troubles
from e2e.chaos.checker.watch import Event

SLACK = 40
"""Seconds that a busy machine may take to end one pod and bind another."""


class Checker:
    def __init__(
        self,
        findings: Findings,
        capacity: dict[Gpu, Amount],
        quotas: Mapping[str, Quota],
        patience: float,
        reclaim_seconds: float,
        policies: Mapping[str, dict],
        epoch: float,
    ) -> None:
        """It follows every claim, and the pods and Jobs of the namespaces that have `quotas`.

        `reclaim_seconds` is the longest that the settings let a borrower delay an owner. `policies` are
        the queues' `idle` and `reclaim`, by namespace. `epoch` is the wall clock's time at monotonic zero.
        """
        self.findings, self._capacity, self._namespaces = findings, capacity, set(quotas)
        self._patience = patience
        self.deadline = reclaim_seconds + SLACK
        self.troubles = Troubles()
        self.claims = Claims(
            findings, capacity, quotas, lambda name: self.pods.lives.get(name), self.troubles
        )
        self.pods: Pods = Pods(findings, patience, self.claims.is_allocated)
        self.nodes = Nodes(findings, capacity, self.claims)
        self.line = Line(findings, capacity, quotas, self.claims, self.troubles, self.deadline)
        self.suspensions = Suspensions(
            findings, capacity, quotas, policies, self.claims, self.nodes, self.troubles, epoch
        )
        self.evictions = Evictions(findings, quotas, self.troubles, self.suspensions, SLACK)
        self.memory = Memory()
        self.hours = Hours(findings, capacity, self._namespaces)
        self.saved_hours = Hours(findings, capacity, self._namespaces, saved=True)

    def see(self, event: Event) -> None:
        """Pods and claims come in the order of their revisions, and other kinds in their own."""
        ours = event.object["metadata"].get("namespace") in self._namespaces
        if event.resource in (PODS, CLAIMS):
            self.line.pass_time(self.pods.lives.values(), event.at)
        if event.resource == CLAIMS:
            self.claims.see(event)
            self.suspensions.see(event.object["metadata"]["uid"], event.at)
        elif event.resource == PODS and ours:
            self.pods.see(event)
        elif event.resource == JOBS and ours:
            self.pods.see_job(event)
        elif event.resource == SLICES:
            self._see_slice(event)

    def count_hours(self, event: Event) -> None:
        """Takes a claim's event, whose time must be when it happened."""
        self.hours.see(event)
        self.saved_hours.see(event)

    def finish(self, now: float) -> None:
        """When every pod has been deleted, and has had time to go."""
        self.pods.finish(now)
        self.evictions.finish(self.pods.lives)
        self.claims.check_at_rest(now)
        self.nodes.finish(self.suspensions.was_asked)
        self.nodes.check_calls(self.pods.lives, self._patience, now)

    def _see_slice(self, event: Event) -> None:
        """A GPU that is out of service is trouble."""
        offered = {} if event.deleted else capacities([event.object])
        for gpu, capacity in self._capacity.items():
            if gpu.node == event.object["spec"]["pool"]["name"]:
                (self.troubles.end if offered.get(gpu) == capacity else self.troubles.begin)(gpu, event.at)
