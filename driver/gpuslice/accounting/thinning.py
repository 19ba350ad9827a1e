"""Makes a page smaller by merging rows, which loses names and never changes a total.

The names of the smallest workloads go first, then their labels, and the smallest namespaces only if a page
would not fit otherwise. The rows that are given are not changed.
"""

from collections import Counter, defaultdict

from gpuslice.accounting.pages import OTHER, Rows, Series, row
from gpuslice.accounting.steps import Steps

# How many sets of labels a namespace's merged rows keep: the first of these that leaves few enough rows.
_LABEL_SETS = (64, 16, 6)
_MAX_MERGED_ROWS = 4000
_KEYS_TRIED = 16


def with_fewer_workloads(rows: Rows, named: int) -> Steps[Rows]:
    """Names only this many of the largest workloads, in at most twice as many rows.

    A workload counts for less with each row that it needs, so one whose labels churn displaces no other.
    """
    if len(rows) <= named:
        return rows
    weights, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for series, figures in rows.items():
        if series.workload != OTHER:
            weights[series.namespace, series.workload] += figures.held + figures.saved + figures.waited
            counts[series.namespace, series.workload] += 1
        yield
    largest, room = set[tuple[str, str]](), 2 * named
    for name in sorted(weights, key=lambda name: weights[name] // counts[name], reverse=True):
        if len(largest) < named and counts[name] <= room:
            largest.add(name)
            room -= counts[name]
        yield
    kept: Rows = {}
    merged: defaultdict[str, Rows] = defaultdict(dict)
    for series, figures in rows.items():
        if (series.namespace, series.workload) in largest:
            kept[series] = figures
        else:
            other = Series(series.queue, series.namespace, OTHER, series.model, series.labels)
            row(merged[series.namespace], other).add(figures)
        yield
    for sets in _LABEL_SETS:
        for namespace, own in merged.items():
            merged[namespace] = yield from _with_fewer_labels(own, sets)
        if sum(map(len, merged.values())) <= _MAX_MERGED_ROWS:
            break
    for own in merged.values():
        kept |= own
    return kept


def smaller(rows: Rows) -> Steps[Rows]:
    """Returns fewer rows, giving up as little as it can. Repeated, it ends in a single row."""
    names = {(series.namespace, series.workload) for series in rows if series.workload != OTHER}
    if names and len(fewer := (yield from with_fewer_workloads(rows, len(names) * 2 // 3))) < len(rows):
        return fewer
    plain: Rows = {}
    for series, figures in rows.items():
        row(plain, Series(series.queue, series.namespace, OTHER, series.model, OTHER)).add(figures)
        yield
    if len(plain) < len(rows):
        return plain
    ranked = sorted(plain, key=lambda series: plain[series].held, reverse=True)
    for keeps_queue in (True, False):
        fewer = {}
        for place, series in enumerate(ranked):
            other = Series(series.queue if keeps_queue else OTHER, OTHER, OTHER, series.model, OTHER)
            row(fewer, series if place < len(ranked) // 2 else other).add(plain[series])
            yield
        if len(fewer) < len(rows):
            return fewer
    fewer = {}
    for figures in plain.values():
        row(fewer, Series(OTHER, OTHER, OTHER, OTHER, OTHER)).add(figures)
    return fewer


def _with_fewer_labels(rows: Rows, most: int) -> Steps[Rows]:
    """Keeps the label keys that cover most with fewest values, such as a team's, and drops a run's id."""
    if len({series.labels for series in rows}) <= most:
        return rows
    parsed: dict[str, dict[str, str]] = {}
    coverage, values = Counter[str](), defaultdict[str, set[str]](set)
    for series, figures in rows.items():
        pairs = {each.partition("=")[0]: each for each in series.labels.split(",") if "=" in each}
        parsed[series.labels] = pairs
        for key, pair in pairs.items():
            coverage[key] += figures.held + figures.saved + figures.waited
            values[key].add(pair)
        yield
    few = [key for key, _ in coverage.most_common() if len(values[key]) <= most][:_KEYS_TRIED]
    chosen: list[str] = []
    common = max(coverage.values(), default=0) // 4  # A key that few pods have must not use up the room.
    for key in sorted(few, key=lambda key: (coverage[key] < common, len(values[key]))):
        sets = set()
        for pairs in parsed.values():
            sets.add(tuple(map(pairs.get, (*chosen, key))))
            yield
        if len(sets) <= most:
            chosen.append(key)
    fewer: Rows = {}
    for series, figures in rows.items():
        kept = [pair for key, pair in parsed[series.labels].items() if key in chosen]
        labels = series.labels if ",".join(kept) == series.labels else ",".join([*kept, OTHER])
        row(fewer, Series(series.queue, series.namespace, OTHER, series.model, labels)).add(figures)
        yield
    return fewer
