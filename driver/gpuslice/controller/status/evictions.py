"""Counts the pods that the controller evicts, for its metrics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpuslice.api.core import Pod
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.quota.tree import UNQUEUED
from gpuslice.scheduling.reasons import Reason

_REASONS = (
    Reason.RECLAIMED,
    Reason.PREEMPTED,
    Reason.FAIR_SHARING,
    Reason.BACKFILL_OVERRUN,
    Reason.MAX_RUN_TIME,
    Reason.GANG_SHRUNK,
    Reason.MOVED,
    Reason.IDLE_EVICTED,
    Reason.DISPLACED,
    Reason.SUSPENDED_TOO_LONG,
    Reason.GPU_FAILED,
    Reason.GANG_BROKEN,
    Reason.GANG_TIMED_OUT,
    Reason.EVICTED,
)


class EvictionCounts:
    """Counts evicted pods by their queue and the reason, and forgets the queues that have gone."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._counts: dict[str, Counter[str]] = {}

    @contextmanager
    def evicting(self, pod: Pod, reason: str) -> Iterator[None]:
        """Counts the pod if the block succeeds. Its queue is read first, as it may be gone by then."""
        queue = self._cache.queue_charged(pod, ())
        yield
        queues = self._cache.usage.tree.own
        self._counts = {name: counts for name, counts in self._counts.items() if name in queues}
        self._counts.setdefault(queue if queue in queues else UNQUEUED, Counter())[reason] += 1

    def series(self) -> Iterator[tuple[str, str, int]]:
        """Yields every queue with every reason: Prometheus sees no increase in a series that begins at 1."""
        for queue in self._cache.usage.tree.own:
            counts = self._counts.get(queue, Counter())
            for reason in dict.fromkeys((*_REASONS, *counts)):
                yield queue, str(reason), counts[reason]
