"""Sums a history as `usage` does, once in all and once for each hour or day. No I/O."""

from collections import defaultdict

import msgspec

from gpuslice.accounting.pages import DAY, HOUR, OTHER, Page
from gpuslice.accounting.retention import finest, floor
from gpuslice.commands.usage.history import History
from gpuslice.commands.usage.report import Row, report

ROWS_LISTED = 200
_CHARTED, _MOST_IDLE = 7, 8


class Bar(msgspec.Struct, frozen=True):
    start: int
    held: list[float]
    """The hours of each name in `Charts.charted`, and last those of all the others."""
    total: Row


class Charts(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Times are in milliseconds."""

    namespace: str
    by: str
    since: int
    until: int
    hourly: bool
    priced: bool
    total: Row
    rows: list[Row]
    all_rows: int
    charted: list[str]
    bars: list[Bar]
    most_idle: list[Row]
    """The workloads that left the most hours idle."""
    notes: list[str]


def has_hours(instant: int, now: int) -> bool:
    return finest(instant, now) == HOUR


def rows_of(page: Page, workload: str) -> Page:
    return page.with_rows({key: figures for key, figures in page.rows().items() if key.workload == workload})


def charts_of(history: History, by: str, namespace: str, *, hourly: bool) -> Charts:
    whole, step = report(history.pages, by, namespace, history.prices), HOUR if hourly else DAY
    charted = [row.name for row in whole.rows[:_CHARTED] if row.held_gpu_hours]
    pages = defaultdict[int, list[Page]](list)
    for page in history.pages:
        pages[floor(page.start, step)].append(page)

    def bar(start: int) -> Bar:
        part = report(pages[start], by, namespace, history.prices)
        held = {row.name: row.held_gpu_hours for row in part.rows}
        named = [held.pop(name, 0) for name in charted]
        return Bar(start, [*named, sum(held.values())], part.total)

    workloads = whole if by == "workload" else report(history.pages, "workload", namespace, history.prices)
    idle = (row for row in workloads.rows if row.idle_gpu_hours and not row.name.endswith(OTHER))
    # The controller's clock may be ahead of ours.
    end = max(history.until, max(pages, default=0) + 1)
    return Charts(
        namespace=namespace,
        by=by,
        since=history.since,
        until=history.until,
        hourly=hourly,
        priced=bool(history.prices),
        total=whole.total,
        rows=whole.rows[:ROWS_LISTED],
        all_rows=len(whole.rows),
        charted=charted,
        bars=[bar(start) for start in range(floor(history.since, step), end, step)],
        most_idle=sorted(idle, key=lambda row: -(row.idle_gpu_hours or 0))[:_MOST_IDLE],
        notes=[*whole.notes, *history.notes],
    )
