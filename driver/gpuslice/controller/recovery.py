"""What a new leader has to infer, because it was only in the last one's memory."""

from collections.abc import Collection

from gpuslice.controller.needs import Needs, needs_of
from gpuslice.controller.view import View

_PODS_TO_LEARN_FROM = 2000


def recover(view: View, drivers: Collection[str]) -> None:
    """Relearns the workload's mix, and counts pods that were placed but are not bound yet."""
    pods = [pod for pod in view.pods.objects.values() if pod.spec.resource_claims]
    pods.sort(key=lambda pod: pod.metadata.creation_timestamp or "")
    for pod in [pod for pod in pods if pod.spec.node_name][-_PODS_TO_LEARN_FROM:]:
        if isinstance(needs := needs_of(pod, view, drivers), Needs) and needs.ours:
            view.cluster.observe(pod, needs.ours)
    for pod in pods:
        if not pod.spec.node_name and isinstance(needs := needs_of(pod, view, drivers), Needs):
            for claim in needs.ours:
                node = claim.status.allocation.node_name if claim.status.allocation else None
                if node and any(consumer.uid == pod.metadata.uid for consumer in claim.status.reserved_for):
                    view.assume(pod, node)
