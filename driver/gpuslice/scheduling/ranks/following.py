"""Weights that follow each rank's measured GPU time, and settle.

Ranks that meet at barriers take the same number of steps whatever their shares, so their GPU times stand in
the ratio of their loads. There is no feedback to damp, only noise and passing phases. So a change goes the
whole way at once, but only on a run of readings that agree, and only if it exceeds their noise.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from statistics import median
from typing import NamedTuple

from gpuslice.scheduling.ranks.split import split

# Seconds on a rank's own node's clock, and its GPU seconds so far.
Sample = tuple[float, float]

# A reading lasts until every rank has had `_SOME_WORK` GPU seconds, so that it covers a slow step.
_SHORTEST_READING = 1.5
_LONGEST_READING = 60.0
_SOME_WORK = 0.01
# The job is idle while no rank uses this part of its guarantee.
_IDLE = 0.1
# How many readings a change rests on.
_FEWEST = 4
_MOST = 64
# A rank is worth a change when it lacks this part of its due, and a point, and this many standard errors.
_WORTHWHILE = 0.06
_SURE = 6
# None is left with less than this part of the mean share.
_FLOOR = 0.1
# Readings before a change that has not come about is asked for again.
_PATIENCE = 15


class _Reading(NamedTuple):
    seconds: float
    uses: list[float]  # Each rank's percent of its GPU.
    silent: frozenset[int]  # Ranks that did no work in all that time.


class Follower:
    """Follows one gang. It keeps nothing that matters: a new one agrees with it after a few readings."""

    def __init__(self) -> None:
        self._begin(())

    def _begin(self, samples: Sequence[Sample]) -> None:
        self._marks = list(samples)  # Where the reading under way began.
        self._readings: deque[_Reading] = deque(maxlen=_MOST)
        self._asked: list[float] = []
        self._since_asked = _PATIENCE
        self._cut: set[int] = set()  # Ranks whose share it last lowered.

    def observe(self, samples: Sequence[Sample], shares: Sequence[int]) -> list[float] | None:
        """New weights if a change is worthwhile, given each rank's latest sample and guarantee in force.

        Call it every few seconds. Samples may repeat, clocks may differ, and counts may start afresh.
        """
        if len(samples) != len(self._marks):
            self._begin(samples)
        reading = self._read(samples)
        if reading is None or all(
            use < _IDLE * share for use, share in zip(reading.uses, shares, strict=True)
        ):
            return None
        if self._readings and self._readings[-1].silent != reading.silent:
            self._readings.clear()
        self._readings.append(reading)
        self._since_asked += 1
        if len(self._readings) < _FEWEST:
            return None

        noise = _noise(self._readings, sum(shares))
        steady = _steady_run(list(self._readings), sum(shares), noise)
        if len(steady) < _FEWEST:
            return None
        due = self._due(_mean_uses(steady), shares, reading.silent)
        errors = [_SURE * each / sqrt(len(steady)) for each in noise]
        if not _lacking(due, shares, errors) or split(sum(shares), due, most=100) == list(shares):
            return None
        if self._since_asked < _PATIENCE and not _lacking(due, self._asked, errors):
            return None
        self._asked, self._since_asked = due, 0
        self._cut |= {rank for rank, share in enumerate(shares) if due[rank] <= share - 1}
        self._cut -= {rank for rank, share in enumerate(shares) if due[rank] >= share + 1}
        return list(due)

    def _read(self, samples: Sequence[Sample]) -> _Reading | None:
        gains = [
            (now - then, had - before)
            for (then, before), (now, had) in zip(self._marks, samples, strict=True)
        ]
        if not all(span >= 0 and 0 <= work <= 1.5 * span + _SOME_WORK for span, work in gains):
            self._marks = list(samples)  # An agent has restarted, or a clock has been set.
            return None
        seconds = min((span for span, _ in gains), default=0)
        silent = frozenset(rank for rank, (_, work) in enumerate(gains) if work < _SOME_WORK)
        if seconds < (_LONGEST_READING if silent else _SHORTEST_READING):
            return None
        self._marks = list(samples)
        return _Reading(seconds, [100 * work / span for span, work in gains], silent)

    def _due(self, uses: Sequence[float], shares: Sequence[int], silent: frozenset[int]) -> list[float]:
        """Each rank's part of the total, unrounded. One whose load cannot be told keeps what it has."""
        total = sum(shares)
        due = _scaled(uses, total)
        # One whose use has followed its share down is short of time, and not of work.
        starved = {
            rank
            for rank in self._cut
            if due[rank] < shares[rank] and 0.9 <= uses[rank] / shares[rank] <= 1.15
        }
        free = [rank for rank in range(len(shares)) if rank not in silent and rank not in starved]
        floor = _FLOOR * sum(uses) / len(uses)
        # Rounded, so that equal uses tie whatever moments they were read at.
        weights = [float(f"{max(uses[rank], floor):.9g}") for rank in free]
        hundredths = split(100 * sum(shares[rank] for rank in free), weights, most=100 * 100) if free else []
        parts = dict(zip(free, hundredths, strict=True))
        return [max(parts[rank] / 100, 1) if rank in parts else share for rank, share in enumerate(shares)]


def _scaled(uses: Sequence[float], total: int) -> list[float]:
    unit = total / sum(uses)
    return [use * unit for use in uses]


def _mean_uses(readings: Sequence[_Reading]) -> list[float]:
    seconds = sum(reading.seconds for reading in readings)
    weighted = ([use * reading.seconds for use in reading.uses] for reading in readings)
    return [sum(rank) / seconds for rank in zip(*weighted, strict=True)]


def _noise(readings: Sequence[_Reading], total: int) -> list[float]:
    """One reading's standard error for each rank, in points. A median, so that a real shift is no noise."""
    ranks = zip(*(_scaled(reading.uses, total) for reading in readings), strict=True)
    return [median(abs(after - before) for before, after in pairwise(rank)) for rank in ranks]


def _steady_run(readings: list[_Reading], total: int, noise: Sequence[float]) -> list[_Reading]:
    """The latest readings, doubled in number for as long as the older half agrees with the newer."""
    count = 1
    while 2 * count <= len(readings):
        older = _scaled(_mean_uses(readings[-2 * count : -count]), total)
        newer = _scaled(_mean_uses(readings[-count:]), total)
        errors = [_SURE * each / sqrt(count) for each in noise]
        if _lacking(newer, older, errors) or _lacking(older, newer, errors):
            break
        count *= 2
    return readings[-count:]


def _lacking(due: Sequence[float], has: Sequence[float], errors: Sequence[float]) -> bool:
    return any(
        wanted - had > max(_WORTHWHILE * wanted, 1, error)
        for wanted, had, error in zip(due, has, errors, strict=True)
    )
