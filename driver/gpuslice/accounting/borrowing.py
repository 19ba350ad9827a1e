"""Shares out what a queue borrows among all its slices, since any of them may be the one to give it back."""

from collections.abc import Callable

from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.workload import Usage

Borrowed = Callable[[str, Usage], int]
"""Returns how much of this usage a queue's guarantee does not cover."""


class BorrowedTime:
    """Sums, for each model of one queue, the time that has passed, weighted by the part that was borrowed.

    A slice's borrowed time is its charge times the growth of that sum, so a change costs the same however
    many slices the queue has.
    """

    def __init__(self, queue: str, borrowed: Borrowed, now: int) -> None:
        self._queue, self._borrowed, self._at = queue, borrowed, now
        self._usage: dict[str, int] = {}
        self._sums: dict[str, int] = {}

    def change(self, model: str, gpus: int, now: int) -> None:
        self._catch_up(now)
        self._usage[model] = self._usage.get(model, 0) + gpus

    def until(self, model: str, now: int) -> int:
        """Returns the sum in billionths of a millisecond. `now` must never fall."""
        self._catch_up(now)
        return self._sums.get(model, 0)

    def _catch_up(self, now: int) -> None:
        elapsed, self._at = now - self._at, now
        if not elapsed or not (total := self._borrowed(self._queue, self._usage)):
            return
        # A model's part is what would no longer be borrowed without it, so a guaranteed model has none.
        parts = {
            model: total - self._borrowed(self._queue, self._usage | {model: 0}) for model in self._usage
        }
        for model, part in parts.items():
            if part:
                weighted = elapsed * UNIT * total * part // (sum(parts.values()) * self._usage[model])
                self._sums[model] = self._sums.get(model, 0) + weighted
