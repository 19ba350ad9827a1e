"""Records what a slice's processes wanted of its memory: the peaks between two readings, and the refusals."""

from typing import NamedTuple

PEAK_SECONDS = 10
RECOVERY_SECONDS = 2
_MOST_BYTES = 1 << 48  # A process may ask for any number.


class _Refusal(NamedTuple):
    at: float
    size: int
    wanted: int


class Demand:
    """Counts only the refusals from which a process did not recover.

    A caching allocator frees its cache and asks again, and a library that probes asks for a little less. So a
    refusal is forgotten if the process is soon granted at least half of what it was last refused.
    """

    def __init__(self) -> None:
        self.refusals = 0
        self.wanted = 0
        """The size of slice that would have avoided the last refusal that was counted."""
        self._open: dict[int, _Refusal] = {}
        self._peaks: dict[int, int] = {}

    def note_used(self, now: float, used: int) -> None:
        period = int(now // PEAK_SECONDS)
        if period not in self._peaks:
            self._peaks = {each: peak for each, peak in self._peaks.items() if each == period - 1}
        self._peaks[period] = max(self._peaks.get(period, 0), used)

    def peak(self, now: float, used: int) -> int:
        """Returns the most that was in use at any instant, over at least the last `PEAK_SECONDS`."""
        self.note_used(now, used)
        return max(self._peaks.values())

    def refused(self, now: float, holder: int, size: int, used: int) -> None:
        self.settle(now)
        first = self._open[holder].at if holder in self._open else now
        self._open[holder] = _Refusal(first, size, min(used + size, _MOST_BYTES))

    def granted(self, now: float, holder: int, size: int) -> None:
        if holder in self._open:
            self.settle(now)
            if (refusal := self._open.get(holder)) and 2 * size >= refusal.size:
                del self._open[holder]

    def ended(self, holder: int) -> None:
        if refusal := self._open.pop(holder, None):
            self.refusals, self.wanted = self.refusals + 1, refusal.wanted

    def settle(self, now: float) -> None:
        """Counts the refusals whose time for recovery is over."""
        for holder in [holder for holder, each in self._open.items() if now - each.at >= RECOVERY_SECONDS]:
            self.ended(holder)
