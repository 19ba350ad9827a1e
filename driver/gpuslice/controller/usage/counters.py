"""Keeps the figures of usage as Prometheus counters, with a bounded number of series.

They are rendered a few at a time after each round, since doing it during a scrape would block the controller.
"""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest

from gpuslice.accounting.pages import OTHER, Figures, Rows, Series
from gpuslice.accounting.steps import Steps
from gpuslice.controller.binder import queue_label
from gpuslice.metrics.endpoint import Collector
from gpuslice.metrics.families import counter

MAX_WORKLOADS = 2000
_KEPT_AFTER_THE_END = 10 * 60_000
_AT_ONCE = 100

# By the field of `Figures`: the counter's name, its meaning, and what the field is divided by.
_COUNTERS = {
    "held": ("held_gpu_seconds", "GPU time held, as quota charges it.", 1000),
    "borrowed": ("borrowed_gpu_seconds", "The part of that beyond its queue's guarantee.", 1000),
    "measured": ("measured_gpu_seconds", "The held GPU time during which use was measured.", 1000),
    "used": ("used_gpu_seconds", "GPU time in which its kernels ran.", 1000),
    "idle": ("idle_gpu_seconds", "The measured GPU time that it did not use.", 1000),
    "saved": ("saved_gpu_seconds", "GPU time that its suspended slices would have held.", 1000),
    "waited": ("waited_seconds", "The time that its pods waited for GPUs.", 1000),
    "evictions": ("evictions", "Its pods that the controller evicted.", 1),
    "memory_refusals": ("memory_refusals", "Refusals of GPU memory from which a process did not recover.", 1),
}


class UsageCounters:
    def __init__(self) -> None:
        self.text = b""
        self._totals: dict[Series, Figures] = {}
        self._active_at: dict[Series, int] = {}
        self._shown: set[Series] = set()

    def add(self, rows: Rows, now: int) -> Steps[None]:
        """Counts new figures. Past the limit, workloads share a series, and at twice it so do namespaces."""
        for each, figures in rows.items():
            series = Series(each.queue, each.namespace, each.workload, each.model)
            if series not in self._totals and len(self._totals) >= MAX_WORKLOADS:
                series = Series(each.queue, each.namespace, OTHER, each.model)
                if series not in self._totals and len(self._totals) >= 2 * MAX_WORKLOADS:
                    series = Series(each.queue, OTHER, OTHER, each.model)
            self._totals.setdefault(series, Figures()).add(figures)
            self._active_at[series] = now
            yield

    def render(self, now: int, more: Iterable[Metric] = ()) -> Steps[None]:
        """Renews `text`. A new series is 0 for one round, since Prometheus counts only what it sees grow."""
        for series in [each for each, at in self._active_at.items() if now - at > _KEPT_AFTER_THE_END]:
            del self._totals[series], self._active_at[series]
        samples = []
        for series, figures in self._totals.items():
            labels = {"queue": queue_label(series.queue), "namespace": series.namespace}
            labels |= {"workload": series.workload, "model": series.model}
            samples.append((labels, figures if series in self._shown else Figures()))
            yield
        pieces = [_text(more)]
        for field, (name, meaning, unit) in _COUNTERS.items():
            own = [each for each in samples if each[0]["model"]] if "gpu" in name else samples
            for first in range(0, max(len(own), 1), _AT_ONCE):
                some = own[first : first + _AT_ONCE]
                values = ((labels, getattr(each, field) / unit) for labels, each in some)
                text = _text([counter(f"gpuslice_usage_{name}_total", meaning, values)])
                pieces.append(text.split(b"\n", 2)[2] if first else text)  # The heading comes only once.
                yield
        self.text, self._shown = b"".join(pieces), set(self._totals)


def _text(families: Iterable[Metric]) -> bytes:
    return generate_latest(Collector(lambda: families))
