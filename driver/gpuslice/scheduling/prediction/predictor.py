"""Predicts a workload's run time from its tenant's history, its FLOP count and its declared run time.

Each of these sources gives weighted guesses, and is weighted by how accurate it has been for that tenant. A
running workload keeps only the guesses that it has not outlived. An overrun counts against its sources at
once, since the workloads that mislead most are the last to end.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice

from gpuslice.scheduling.prediction.features import computed_seconds
from gpuslice.scheduling.prediction.history import (
    SERIES_LENGTH,
    Guess,
    History,
    TenantHistory,
    add_to_histogram,
    bias_by_histogram,
    series_name,
)
from gpuslice.scheduling.workload import Features, Hardware, Workload

OVERRUN_FACTOR = 1.25
"""A workload has overrun once it has taken this many times its predicted or declared run time."""

_MIN_SECONDS, _MAX_SECONDS = 0.1, 1e9
_INITIAL_GUESS = math.log(600)  # Used until any workload has ended.
_ALL, _DECLARED, _FLOPS = "all", "word", "flops"  # The stored names of series.
_DECAY = 0.7
_RECENCY = [_DECAY**age for age in range(2 * SERIES_LENGTH)]
_BROADER_WEIGHT = 1.0  # The weight of all broader series together, relative to a series' latest value.
_MIDPOINT_PULL = 0.75
_LEARNING_RATE = 0.3
_MAX_OVERRUNS, _MAX_OVERRUNS_SCANNED = 4, 64
_MAX_CACHED = 20_000
_NO_HISTORY = TenantHistory()

# Each prior lists factors on a source's prediction, and their weights, for while its accuracy is unknown.
_BROAD_PRIOR = ((1 / 30, 0.15), (1 / 5, 0.2), (1, 0.3), (5, 0.2), (30, 0.15))
_FLOPS_PRIOR = ((0.6, 0.2), (1, 0.4), (1.6, 0.2), (4, 0.2))
_DECLARED_PRIOR = ((0.5, 0.2), (1, 0.55), (OVERRUN_FACTOR, 0.25))
_OVERRUN_PRIOR = ((1.3, 0.25), (2, 0.45), (3.5, 0.15), (8, 0.15))

_LOG_2 = math.log(2)
_LOW_QUANTILE, _HIGH_QUANTILE = 0.1, 0.9
_CLUSTER_WIDTH = 1.7 * _LOG_2


@dataclass(frozen=True, slots=True)
class Estimate:
    """Holds a predicted run time, in seconds from start to end. It is infinite for a service."""

    low: float
    likely: float
    high: float
    mean: float
    """The average over many such workloads. It is far above `likely` if a few of them are very long."""


_FOREVER = Estimate(math.inf, math.inf, math.inf, math.inf)


class Predictor:
    """Estimates run times, and learns from the workloads that overrun or end."""

    def __init__(self) -> None:
        self.revision = 0
        """A counter that grows whenever `dump()` would differ."""
        self._history = History()
        # By tenant, then running workload, then series.
        self._overruns: dict[str, dict[str, dict[str, float]]] = {}
        self._cache: dict[str, dict[tuple[Features, Hardware], tuple[list[Guess], Estimate]]] = {}
        self._cached = 0
        self._typical = _INITIAL_GUESS
        self._changed: set[str] | None = set()  # The tenants whose estimates changed, or None for all.

    def dump(self) -> bytes:
        """Returns the history as versioned JSON, which is always under 900 KiB."""
        return self._history.dump()

    @classmethod
    def load(cls, data: bytes) -> "Predictor":
        """Restores a predictor from `dump()`. Raises `BadInput` for corrupt data, or a later version."""
        predictor = cls()
        predictor._history = History.load(data)
        predictor._update_typical()
        return predictor

    def estimate(self, workload: Workload, ran: float = 0) -> Estimate:
        """Returns the workload's whole run time, given that it has run for `ran` seconds and not ended."""
        features = workload.features
        if features.endless and features.deadline is None:
            return _FOREVER
        known = self._cache.setdefault(features.namespace, {})
        if (found := known.get((features, workload.hardware))) is None:
            found = known[features, workload.hardware] = self._guess(features, workload.hardware)
            self._cached += 1
            if self._cached > _MAX_CACHED:
                self._cache, self._cached = {}, 0
        if ran <= 0:
            return found[1]
        passed = _log(ran)
        # A workload may outlive its deadline, which a Job counts from another moment than its pods do.
        cap = _log(features.deadline) if features.deadline and ran < features.deadline else math.inf
        left = [guess for guess in found[0] if guess[0] > passed]
        return _summarise(
            left + [(min(log, cap), weight) for log, weight in _spread(passed, _OVERRUN_PRIOR, 0.05)]
        )

    def record_overrun(self, workload: Workload, ran: float) -> None:
        """Records, in memory only, that a workload still runs later than was predicted or declared."""
        overruns = self._overruns.setdefault(workload.features.namespace, {})
        overruns.pop(workload.key, None)
        overruns[workload.key] = _lower_bounds(workload, ran)
        self._invalidate(workload.features.namespace)

    def forget(self, workload: Workload) -> None:
        """Drops the overrun of a workload that no longer runs."""
        namespace = workload.features.namespace
        if self._overruns.get(namespace, {}).pop(workload.key, None) is not None:
            self._invalidate(namespace)
            if not self._overruns[namespace]:
                del self._overruns[namespace]

    def learn(self, workload: Workload, ran: float, completed: bool = True) -> None:
        """Adds a run that has ended to its tenant's history.

        A run that did not complete shows only that it needed longer, so it counts only if it had overrun.
        """
        features = workload.features
        self.forget(workload)
        if features.endless:
            return
        values = _observed(features, workload.hardware, ran)
        if not completed:
            if ran <= min(self.estimate(workload).likely, OVERRUN_FACTOR * (features.declared or math.inf)):
                return
            values = {name: value for name, value in values.items() if name in _lower_bounds(workload, ran)}
        accuracy = (self._history.of(features.namespace) or _NO_HISTORY).accuracy
        if features.declared or features.flops:
            accuracy = self._updated_accuracy(workload, ran, values)
        tenant = self._history.add(features.namespace, values)
        tenant.accuracy, tenant.histogram = accuracy, add_to_histogram(tenant.histogram, _log(ran))
        self._invalidate(features.namespace)
        self.revision += 1
        if self.revision < 64 or not self.revision % 64:
            self._update_typical()

    def take_changed(self, namespaces: Collection[str]) -> list[str]:
        """Returns which of these tenants' estimates may have changed since the last call."""
        changed, self._changed = self._changed, set()
        return list(namespaces) if changed is None else sorted(name for name in changed if name in namespaces)

    def _invalidate(self, namespace: str) -> None:
        self._cached -= len(self._cache.pop(namespace, ()))
        if self._changed is not None:
            self._changed.add(namespace)

    def _updated_accuracy(
        self, workload: Workload, ran: float, values: dict[str, float]
    ) -> tuple[float, float, float]:
        """Returns each source's accuracy with this run counted.

        A declared run time counts as accurate only if the run also did not overrun it.
        """
        tenant = self._history.of(workload.features.namespace) or _NO_HISTORY
        past, computed, declared = tenant.accuracy
        if guesses := self._lookup(workload.features.namespace, _similar_series(workload.features))[0]:
            past = _moving_average(past, abs(_mode(guesses) - _log(ran)) <= _LOG_2)
        if _FLOPS in values:
            ratios, unassigned = self._lookup(
                workload.features.namespace, _calibration_series(workload.features, workload.hardware)
            )
            error = values[_FLOPS] - _mode([*ratios, (0, unassigned)])
            computed = _moving_average(computed, abs(error) <= _LOG_2)
        if _DECLARED in values:
            declared = _moving_average(declared, -_LOG_2 <= values[_DECLARED] <= math.log(OVERRUN_FACTOR))
        return past, computed, declared

    def _update_typical(self) -> None:
        """Updates the guess for a tenant with no history. Each tenant counts once, however many its runs."""
        if by_tenant := self._history.across_tenants(_ALL):
            typical = statistics.median_high(statistics.median_high(values) for values in by_tenant)
            if abs(typical - self._typical) > _LOG_2 / 2:
                self._typical, self._cache, self._changed = typical, {}, None

    def _guess(self, features: Features, hardware: Hardware) -> tuple[list[Guess], Estimate]:
        """Returns guesses whose weights add up to 1, and the estimate that sums them up.

        The histogram affects only `likely`, since a rare long workload must still count in the mean.
        """
        namespace, deadline = features.namespace, features.deadline
        if features.endless and deadline is not None:
            return [(_log(deadline), 1.0)], Estimate(deadline, deadline, deadline, deadline)
        tenant = self._history.of(namespace) or _NO_HISTORY
        past, computed, declared = tenant.accuracy
        similar = _similar_series(features)
        observed, unassigned = self._lookup(namespace, similar)
        if not observed:
            usual = self._typical if deadline is None or features.is_queues_deadline else _log(deadline / 2)
            observed = _spread(usual, _BROAD_PRIOR, 1)
            past /= 10
        else:
            observed += _spread(observed[0][0], _BROAD_PRIOR, unassigned / 2)
            past = past if similar[0] in tenant.series else past / 2
        sources = [(observed, past)]
        if features.flops:
            ratios, unassigned = self._lookup(namespace, _calibration_series(features, hardware))
            predicted = _log(computed_seconds(features.flops, hardware))
            sources.append((_scaled(predicted, ratios + _spread(0, _FLOPS_PRIOR, unassigned)), computed))
        if features.declared:
            ratios, unassigned = self._lookup(namespace, (_DECLARED,))
            predicted = _log(features.declared)
            sources.append((_scaled(predicted, ratios + _spread(0, _DECLARED_PRIOR, unassigned)), declared))
        cap = _log(_MAX_SECONDS if deadline is None else deadline)
        guesses = _blend(sources, cap)
        if len(sources) > 1:
            return guesses, _summarise(guesses)
        return guesses, _summarise(
            guesses, min(_mode(bias_by_histogram(guesses, tenant.histogram), _MIDPOINT_PULL), cap)
        )

    def _lookup(self, namespace: str, names: Iterable[str]) -> tuple[list[Guess], float]:
        """Returns guesses from these series, given narrowest first, and the weight that is left over."""
        series = (self._history.of(namespace) or _NO_HISTORY).series
        overruns = self._overruns.get(namespace, {}).values()
        guesses: list[Guess] = []
        left = 1.0
        for name in names:
            latest = series.get(name, [])[::-1]
            over = []
            for values in islice(reversed(overruns), _MAX_OVERRUNS_SCANNED):
                if name in values:
                    over.append(values[name])
                    if len(over) == _MAX_OVERRUNS:
                        break
            if latest or over:
                weights = _RECENCY[: len(latest)] + [1.0 if name == _DECLARED else 0.4] * len(over)
                unit = left / (sum(weights) + _BROADER_WEIGHT)
                guesses += zip(latest + over, [unit * weight for weight in weights], strict=True)
                left = unit * _BROADER_WEIGHT
        return guesses, left


@lru_cache(maxsize=256)
def _similar_series(features: Features) -> tuple[str, ...]:
    """Returns the names of the series that hold similar workloads, the most similar first."""
    stem, image, shape = features.stem, features.image, features.shape
    similar = [series_name(stem, image, shape)]
    if stem:
        similar.append(series_name(stem))
    if stem or image:
        similar.append(series_name("", image if stem else "", shape))
    return (*similar, _ALL)


def _calibration_series(features: Features, hardware: Hardware) -> tuple[str, ...]:
    return series_name(
        _FLOPS, features.stem, hardware.model, "spread" if hardware.spans_nodes else ""
    ), _FLOPS


def _observed(features: Features, hardware: Hardware, ran: float) -> dict[str, float]:
    """Returns the value that a run of this length adds to each series."""
    values = dict.fromkeys(_similar_series(features), _log(ran))
    if features.flops:
        ratio = _log(ran) - _log(computed_seconds(features.flops, hardware))
        values |= dict.fromkeys(_calibration_series(features, hardware), ratio)
    if features.declared:
        values[_DECLARED] = _log(ran) - _log(features.declared)
    return values


def _lower_bounds(workload: Workload, ran: float) -> dict[str, float]:
    """Returns the values for a run that has not ended, which is taken to be half done.

    Such a run says nothing about a source whose prediction it has not outlived.
    """
    features = workload.features
    values = _observed(features, workload.hardware, 2 * ran)
    if features.declared and ran <= OVERRUN_FACTOR * features.declared:
        del values[_DECLARED]
    if features.flops and values[_FLOPS] <= _LOG_2:
        for name in _calibration_series(features, workload.hardware):
            del values[name]
    return values


def _blend(sources: list[tuple[list[Guess], float]], cap: float) -> list[Guess]:
    """Merges the sources' guesses. A source that is accurate twice as often weighs eight times as much."""
    source_weights = [(accuracy + 0.01) ** 3 for _, accuracy in sources]
    blended: list[Guess] = []
    for (guesses, _), source_weight in zip(sources, source_weights, strict=True):
        unit = source_weight / sum(source_weights) / sum([weight for _, weight in guesses])
        blended += [(log if log < cap else cap, weight * unit) for log, weight in guesses]
    return blended


def _spread(middle: float, factors: Iterable[tuple[float, float]], weight: float) -> list[Guess]:
    return [(middle + math.log(factor), share * weight) for factor, share in factors]


def _scaled(predicted: float, ratios: list[Guess]) -> list[Guess]:
    return [(predicted + ratio, weight) for ratio, weight in ratios]


def _moving_average(average: float, accurate: bool) -> float:
    return round(average + _LEARNING_RATE * (accurate - average), 3)


def _log(seconds: float) -> float:
    return math.log(min(max(seconds, _MIN_SECONDS), _MAX_SECONDS))


def _summarise(guesses: list[Guess], likely: float | None = None) -> Estimate:
    """Returns the estimate for these guesses. `likely`, a logarithm, replaces their mode if it is given."""
    logs, weights = zip(*sorted(guesses), strict=True)
    below = list(accumulate(weights))
    low, high = (logs[bisect_left(below, part * below[-1])] for part in (_LOW_QUANTILE, _HIGH_QUANTILE))
    likely = _mode(guesses) if likely is None else likely
    mean = sum([math.exp(log) * weight for log, weight in guesses]) / below[-1]
    return Estimate(math.exp(min(low, likely)), math.exp(likely), math.exp(max(high, likely)), mean)


def _mode(guesses: list[Guess], midpoint_pull: float = 0) -> float:
    """Returns the centre of the heaviest cluster of guesses.

    An average would fall between the runs that crash and the runs that complete, where no run lies. A
    `midpoint_pull` of up to 1 moves the result to the middle of the cluster's span, from where the whole
    cluster is within a factor of two.
    """
    guesses = sorted(guesses)
    heaviest, cluster, first, within = -1.0, guesses, 0, 0.0
    for last, (log, weight) in enumerate(guesses, 1):
        within += weight
        while log - guesses[first][0] > _CLUSTER_WIDTH:
            within -= guesses[first][1]
            first += 1
        if within > heaviest:
            heaviest, cluster = within, guesses[first:last]
    centre = sum([log * weight for log, weight in cluster]) / heaviest
    return centre + midpoint_pull * ((cluster[0][0] + cluster[-1][0]) / 2 - centre)
