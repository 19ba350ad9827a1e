"""Sums what each slice has used, for the controller's accounting. No I/O, and the clock is passed in.

The totals are saved, so they use the system's time. This is a stored format: add fields only with defaults.
"""

from collections.abc import Collection
from typing import Literal

import msgspec
from msgspec import Struct, field

from gpuslice.api.usage import SliceTotals
from gpuslice.plugin.usage_history import FRESH_SECONDS

# A slice that has ended is remembered, since no leader may be there to ask.
MAX_ENDED = 1000
ENDED_SECONDS = 86_400
_PEAK_SECONDS = 60


class Meter(Struct, rename="camel"):
    """Holds one slice's totals, in seconds."""

    read_at: float
    measured: float = 0
    used: float = 0
    agent_total: float | None = None
    peak_memory: int = 0
    peaks: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The most memory and compute in each of the last two minutes that have a reading."""
    ended: bool = False
    refusals: int = 0
    agent_refusals: int = 0
    wanted_memory: int = 0

    def note_refusals(self, now: float, count: int, wanted: int, agent_uptime: float) -> None:
        """Takes the agent's count, which begins again when the agent does. Call it before `read_total`."""
        goes_on = count >= self.agent_refusals and agent_uptime >= now - self.read_at
        if gained := count - self.agent_refusals if goes_on else count:
            self.refusals, self.wanted_memory = self.refusals + gained, wanted
        self.agent_refusals = count

    def read_total(self, now: float, total: float, agent_uptime: float) -> None:
        """Takes the agent's count, which covers the time for which the plugin was away, but not the agent."""
        elapsed = self._elapsed(now)
        if self.agent_total is not None and agent_uptime >= elapsed and total >= self.agent_total:
            self.measured += elapsed
            self.used += total - self.agent_total
        else:
            known = min(elapsed, agent_uptime)
            self.measured += known
            self.used += min(total, known)
        self.agent_total = total

    def read_percent(self, now: float, busy: int | None) -> None:
        """Takes a sample, which stands for the time since the last one unless that was long ago."""
        if (elapsed := self._elapsed(now)) <= FRESH_SECONDS and busy is not None:
            self.measured += elapsed
            self.used += elapsed * busy / 100

    def note_peaks(self, memory: int, compute: float | None) -> None:
        minute = int(self.read_at // _PEAK_SECONDS)
        before = self.peaks.get(minute, (0, 0))
        self.peaks = {each: peak for each, peak in self.peaks.items() if each == minute - 1}
        self.peaks[minute] = max(before[0], memory), max(before[1], round(compute or 0))
        self.peak_memory = max(self.peak_memory, memory)

    def _elapsed(self, now: float) -> float:
        elapsed, self.read_at = max(0, now - self.read_at), now
        return elapsed


class Totals(Struct):
    version: Literal[1] = 1
    meters: dict[int, Meter] = field(default_factory=dict)

    @staticmethod
    def load(data: bytes) -> "Totals":
        return msgspec.json.decode(data, type=Totals)

    def dump(self) -> bytes:
        return msgspec.json.encode(self)

    def of(self, slice_id: int, now: float) -> Meter:
        if (meter := self.meters.get(slice_id)) is None:
            meter = self.meters[slice_id] = Meter(now)
        elif meter.ended:  # Its claim has been prepared again.
            meter.ended, meter.read_at, meter.agent_total, meter.agent_refusals = False, now, None, 0
        return meter

    def keep_up(self, prepared: Collection[int], now: float) -> None:
        """Ends the slices that are no longer prepared, and forgets those that ended longest ago."""
        for slice_id in prepared:
            self.of(slice_id, now)
        ended = {slice_id: meter for slice_id, meter in self.meters.items() if slice_id not in prepared}
        for meter in (each for each in ended.values() if not each.ended):
            meter.ended, meter.read_at = True, now
        for place, slice_id in enumerate(sorted(ended, key=lambda each: -ended[each].read_at)):
            if place >= MAX_ENDED or now - ended[slice_id].read_at > ENDED_SECONDS:
                del self.meters[slice_id]

    def report(self, now: float) -> tuple[SliceTotals, ...]:
        return tuple(
            SliceTotals(
                slice_id,
                measured=round(meter.measured * 1000),
                used=round(meter.used * 1000),
                peak_memory=meter.peak_memory,
                recent_memory=max((memory for memory, _ in meter.peaks.values()), default=0),
                recent_compute=max((compute for _, compute in meter.peaks.values()), default=0),
                age=max(0, round((now - meter.read_at) * 1000)),
                ended=meter.ended,
                refusals=meter.refusals,
                wanted_memory=meter.wanted_memory,
            )
            for slice_id, meter in self.meters.items()
        )
