"""Describes a queue's `idle` and `reclaim` policies as they are in force, for the people who use it."""

from gpuslice.api.usage import Policies
from gpuslice.scheduling.quota.tree import QueueTree


def policies_of(tree: QueueTree, queue: str) -> Policies | None:
    """Returns None if the queue leaves idle slices alone and evicts its borrowers, as it does by default."""
    if not tree.watches(queue):
        return None
    idle, reclaim = tree.idle.get(queue), tree.reclaim_of(queue)
    return Policies(
        idle_action=idle.action if idle else "",
        idle_after_seconds=idle.after if idle else None,
        oversubscription=tree.oversubscription(queue),
        turn_seconds=idle.turn if idle and idle.oversubscription > 1 else None,
        reclaim_action="suspend" if reclaim.suspends else "evict",
        evict_after_seconds=reclaim.evict_after if reclaim.suspends else None,
    )
