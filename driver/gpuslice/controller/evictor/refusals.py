"""Finds out which evictions the API server would refuse, before any is made."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuslice.api.core import Pod
from gpuslice.api.policy import PodDisruptionBudget
from gpuslice.controller.writes import each_of
from gpuslice.kube.client import Client
from gpuslice.kube.errors import ApiError, Conflict, NotFound
from gpuslice.kube.kinds import BUDGETS
from gpuslice.scheduling.cache.budgets import covers, overspent

_ABOUT_A_BUDGET = re.compile("disruption ?budget", re.IGNORECASE)


class Refusal(NamedTuple):
    """Says why a victim cannot be evicted. `cause` names no pod, since another tenant is told it."""

    cause: str
    budgets: Sequence[PodDisruptionBudget] = ()
    error: ApiError | None = None


class Refusals:
    """Asks about the victims of one decision. Each victim is a key with its pods."""

    def __init__(self, client: Client, latest: Callable[[Pod], Pod | None]) -> None:
        self._client, self._latest = client, latest
        self._budgets: dict[str, list[PodDisruptionBudget]] = {}

    async def foresee(
        self, victims: Mapping[str, Sequence[Pod]], despite_budgets: bool
    ) -> dict[str, Refusal]:
        refusals = {} if despite_budgets else await self._over_budget(victims)

        async def ask(pair: tuple[str, Pod]) -> None:
            key, pod = pair
            try:
                if key not in refusals:
                    await dry_run(self._client, pod, despite_budgets)
            except ApiError as error:
                refusals[key] = self.explain(error, [pod])

        await each_of([(key, pod) for key, pods in victims.items() for pod in pods], ask)
        return refusals

    def explain(self, error: ApiError, pods: Sequence[Pod]) -> Refusal:
        """Returns the refusal that an error stands for, which came from evicting one of these pods."""
        if not is_about_a_budget(error):
            answer = f"answered with status {error.status}" if error.status else "did not answer"
            return Refusal(f"the API server {answer}, and the controller's log says more", error=error)
        listed = (each for namespace in self._budgets.values() for each in namespace)
        budgets = [each for each in listed if any(covers(each, pod) for pod in pods)]
        if any(sum(covers(each, pod) for each in budgets) > 1 for pod in pods):
            cause = f"{name_budgets(budgets)} select the same pod, so Kubernetes refuses to evict it"
        else:
            cause = f"{name_budgets(budgets[:1]) or 'a PodDisruptionBudget'} allows no eviction now"
        return Refusal(cause, budgets, error)

    async def _over_budget(self, victims: Mapping[str, Sequence[Pod]]) -> dict[str, Refusal]:
        """Sums the victims against each budget. A dry run asks about one pod, so it cannot see that."""
        spent: Counter[str] = Counter()
        refusals = {}
        for key, pods in victims.items():
            if not pods:
                continue
            if (namespace := pods[0].metadata.namespace) not in self._budgets:
                self._budgets[namespace] = (await self._client.list(BUDGETS, namespace)).items
            ready, with_these = filter(self._is_ready, pods), spent.copy()
            for budget, wanted in overspent(ready, lambda e: self._budgets[e.metadata.namespace], with_these):
                allowed = budget.status.disruptions_allowed
                cause = f"{name_budgets([budget])} allows {allowed} evictions, not {wanted}"
                refusals[key] = Refusal(cause, [budget])
            if key not in refusals:
                spent = with_these
        return refusals

    def _is_ready(self, pod: Pod) -> bool:
        pod = self._latest(pod) or pod
        return any(each.type == "Ready" and each.status == "True" for each in pod.status.conditions)


async def dry_run(client: Client, pod: Pod, despite_budgets: bool) -> None:
    """Raises the error that the pod's eviction would, unless that comes from a budget that does not count."""
    meta = pod.metadata
    try:
        with suppress(NotFound, Conflict):
            await client.evict(meta.name, meta.namespace, uid=meta.uid, dry_run=True)
    except ApiError as error:
        if not (despite_budgets and is_about_a_budget(error)):
            raise


def is_about_a_budget(error: ApiError) -> bool:
    """Goes by the message, because a budget's refusal has status 429, 403 or, for two budgets, 500."""
    return bool(_ABOUT_A_BUDGET.search(str(error).partition(": ")[2]))


def name_budgets(budgets: Sequence[PodDisruptionBudget]) -> str:
    return " and ".join(f"PodDisruptionBudget {each.key}" for each in budgets[:2])
