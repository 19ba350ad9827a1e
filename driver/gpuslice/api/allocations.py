"""Answers questions about a claim's allocation."""

from collections.abc import Collection, Iterable
from itertools import filterfalse

from gpuslice.api.core import Pod
from gpuslice.api.resource import Consumer, ResourceClaim


def holds_ours(claim: ResourceClaim, drivers: Collection[str]) -> bool:
    allocation = claim.status.allocation
    return allocation is not None and any(result.driver in drivers for result in allocation.devices.results)


def is_usable_on(claim: ResourceClaim, node: str) -> bool:
    allocation = claim.status.allocation
    return allocation is not None and allocation.node_name in (None, node)


def is_pod_group(consumer: Consumer) -> bool:
    """Returns whether a reservation is for Kubernetes' own PodGroup, whose pods then have none of theirs."""
    return (consumer.api_group, consumer.resource) == ("scheduling.k8s.io", "podgroups")


def reserved_pods(claim: ResourceClaim, users: Iterable[Pod]) -> tuple[Consumer, ...]:
    """Returns the claim's reservations, with a PodGroup's replaced by one for each of its `users`."""
    groups = {each.name for each in claim.status.reserved_for if is_pod_group(each)}
    members = (
        Consumer(resource="pods", name=pod.metadata.name, uid=pod.metadata.uid)
        for pod in (users if groups else ())
        if pod.spec.scheduling_group.pod_group_name in groups and claim.key in pod.claim_keys
    )
    return tuple(dict.fromkeys((*filterfalse(is_pod_group, claim.status.reserved_for), *members)))


def is_reserved(claim: ResourceClaim, pod: Pod) -> bool:
    return any(consumer.uid == pod.metadata.uid for consumer in claim.status.reserved_for)
