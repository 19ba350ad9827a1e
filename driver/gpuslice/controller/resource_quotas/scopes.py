"""Decides whether a ResourceQuota's scopes take in a pod, as Kubernetes does."""

from collections.abc import Iterator

from gpuslice.api.core import Pod, PodAffinityTerm, TermNamespaces
from gpuslice.api.policy import QuotaScope, ResourceQuota
from gpuslice.api.quantity import parse_quantity


def applies_to(quota: ResourceQuota, pod: Pod | None) -> bool:
    """Returns whether the quota counts the pod. None stands for a claim, which is in no scope."""
    spec = quota.spec
    if not (spec.scopes or spec.scope_selector):
        return True
    scopes = [QuotaScope(scope_name=name) for name in spec.scopes]
    scopes += spec.scope_selector.match_expressions if spec.scope_selector else ()
    return all(pod is not None and _is_in(scope, pod) for scope in scopes)


def _is_in(scope: QuotaScope, pod: Pod) -> bool:
    match scope.scope_name:
        case "Terminating" | "NotTerminating":
            return (pod.spec.active_deadline_seconds is not None) == (scope.scope_name == "Terminating")
        case "BestEffort" | "NotBestEffort":
            return _is_best_effort(pod) == (scope.scope_name == "BestEffort")
        case "PriorityClass":
            name = pod.spec.priority_class_name
            found = bool(name) and (scope.operator in ("Exists", "DoesNotExist") or name in scope.values)
            return found == (scope.operator in ("Exists", "In"))
        case "CrossNamespacePodAffinity":
            return any(term.namespaces or term.namespace_selector is not None for term in _terms(pod))
    return False


def _terms(pod: Pod) -> Iterator[PodAffinityTerm | TermNamespaces]:
    for affinity in (pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity):
        yield from affinity.required
        yield from (each.pod_affinity_term for each in affinity.preferred)


def _is_best_effort(pod: Pod) -> bool:
    spec = pod.spec
    return not any(
        parse_quantity(amounts.get(name, 0))
        for resources in (
            spec.resources,
            *(each.resources for each in spec.containers + spec.init_containers),
        )
        for amounts in (resources.requests, resources.limits or {})
        for name in ("cpu", "memory")
    )
