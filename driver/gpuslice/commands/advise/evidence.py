"""Sums a workload's periods into the figures by which slices of one size are judged. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.accounting.pages import DAY, HOUR, MIB, Figures
from gpuslice.commands.advise.facts import Period, Workload
from gpuslice.commands.advise.rows import Size


@dataclass(frozen=True)
class Evidence:
    """Memory is in bytes, compute in percent of a GPU, and time in milliseconds."""

    measured: int
    """For how long it was measured. Replicas that run side by side add nothing to this."""
    measured_at_size: int
    """The part of that in which it had at least its present size, since a smaller slice hides its needs."""
    is_mostly_measured: bool
    peak_memory: int
    """The most that any one slice used, as is `peak_compute`."""
    peak_compute: int
    busiest_hour: float
    """No slice can have used more compute than this, on average over an hour."""
    mean_compute: float
    """The mean over its slices, in the last day of its history."""
    wanted_memory: int
    """The most that it has wanted and the GPU could have given."""
    refusals: int
    """The refusals in the last day of its history that its present size would not have avoided."""
    lacked_memory: int
    """The size that would have avoided those."""


def evidence_of(workload: Workload, size: Size) -> Evidence:
    periods, slices = workload.periods, max(1, len(workload.running))
    since = max(periods[-1].start + HOUR - DAY if periods else 0, workload.renewed_at)
    latest = [each for each in periods if each.start + each.length > since]
    total, recent = _sum(periods), _sum(latest)
    refused = _sum([each for each in latest if each.figures.wanted_memory * MIB > size.memory_bytes])
    wanted = (each.figures.wanted_memory * MIB for each in periods)
    measured = [each for each in periods if each.figures.measured_time]
    return Evidence(
        measured=_duration(measured, slices),
        measured_at_size=_duration(_at_size(measured, size), slices),
        is_mostly_measured=0 < total.held <= 2 * total.measured,
        peak_memory=max([total.peak_memory * MIB, *(each.in_use for each in workload.running)]),
        peak_compute=total.peak_compute,
        busiest_hour=max(
            (100 * e.figures.used / min(e.figures.measured_time, HOUR) for e in measured), default=0
        ),
        mean_compute=min(100, 100 * recent.used / (recent.measured_time or 1)),
        wanted_memory=max((each for each in wanted if each <= (workload.device_memory or each)), default=0),
        refusals=refused.memory_refusals,
        lacked_memory=refused.wanted_memory * MIB,
    )


def _sum(periods: Sequence[Period]) -> Figures:
    total = Figures()
    for each in periods:
        total.add(each.figures)
    return total


def _at_size(periods: Sequence[Period], size: Size) -> list[Period]:
    """Leaves out the periods with a smaller slice, and the one after each, in which it grew."""
    smaller = [
        each.figures.slice_memory < size.memory_bytes // MIB or each.figures.slice_compute < size.compute
        for each in periods
    ]
    return [each for n, each in enumerate(periods) if not any(smaller[max(0, n - 1) : n + 1])]


def _duration(periods: Sequence[Period], slices: int) -> int:
    """Returns the time that passed. The first and last periods are partial, so they count for one slice."""
    ends = (0, len(periods) - 1)
    return sum(
        min(each.length, each.figures.measured_time // (slices if n in ends else 1))
        for n, each in enumerate(periods)
    )
