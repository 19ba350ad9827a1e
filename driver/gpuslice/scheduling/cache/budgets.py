"""Keeps the PodDisruptionBudgets, so that a decision can foresee which evictions would be refused."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from gpuslice.api.core import Pod
from gpuslice.api.policy import PodDisruptionBudget
from gpuslice.scheduling.cluster.labels import requirements, selects


class DisruptionBudgets:
    """Holds what the watch has shown. The API server has the last word, when a pod is evicted."""

    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, PodDisruptionBudget]] = {}

    def set(self, budget: PodDisruptionBudget) -> bool:
        """Adds or replaces a budget, and returns whether evictions that it refused may now be allowed."""
        budgets = self._by_namespace.setdefault(budget.metadata.namespace, {})
        old, budgets[budget.key] = budgets.get(budget.key), budget
        return old is not None and (
            old.spec != budget.spec or old.status.disruptions_allowed < budget.status.disruptions_allowed
        )

    def remove(self, budget: PodDisruptionBudget) -> None:
        budgets = self._by_namespace.get(budget.metadata.namespace, {})
        budgets.pop(budget.key, None)
        if not budgets:
            self._by_namespace.pop(budget.metadata.namespace, None)

    def covers(self, pod: Pod) -> bool:
        return any(covers(each, pod) for each in self._in_namespace_of(pod))

    def refusing(self, pods: Iterable[Pod]) -> PodDisruptionBudget | None:
        """Returns a budget that does not allow all these pods to be evicted together."""
        return next((budget for budget, _ in overspent(pods, self._in_namespace_of)), None)

    def _in_namespace_of(self, pod: Pod) -> Iterable[PodDisruptionBudget]:
        return self._by_namespace.get(pod.metadata.namespace, {}).values()


def covers(budget: PodDisruptionBudget, pod: Pod) -> bool:
    same_namespace = budget.metadata.namespace == pod.metadata.namespace
    return same_namespace and selects(requirements(budget.spec.selector), pod.metadata.labels)


def overspent(
    pods: Iterable[Pod],
    budgets_for: Callable[[Pod], Iterable[PodDisruptionBudget]],
    spent: Counter[str] | None = None,
) -> Iterator[tuple[PodDisruptionBudget, int]]:
    """Counts the pods against their budgets, and yields a budget and its count whenever that is too high.

    `spent` holds the counts so far by the budget's key, and is added to.
    """
    spent = Counter() if spent is None else spent
    for pod in pods:
        for budget in budgets_for(pod):
            if covers(budget, pod):
                spent[budget.key] += 1
                if spent[budget.key] > budget.status.disruptions_allowed:
                    yield budget, spent[budget.key]
