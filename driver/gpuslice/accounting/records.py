"""Says which record holds which page, and how records are found. This is part of the stored format."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import field

from gpuslice.accounting.pages import DAY, LENGTH, Period, Stored
from gpuslice.accounting.retention import KEPT, floor
from gpuslice.api.names import DRIVER
from gpuslice.api.queue import PastUse
from gpuslice.api.usage import Price

CURRENT, JOURNAL = "current", "journal"
"""The ClusterGPUUsageRecords that hold the checkpoint with the latest pages, and the events since."""

# Labels. Those that are times hold seconds since 1970, which a selector can compare.
HOLDS = f"{DRIVER}/holds"
START, END, EXPIRES, DETAILED_UNTIL = (f"{DRIVER}/{e}" for e in ("start", "end", "expires", "detailed-until"))

MAX_BYTES = 1_000_000
"""The most data in one record. By default, etcd takes objects of up to 1.5 MiB."""

# Thousands of namespaces would otherwise have hundreds of records each.
_PAGES_IN_A_NAMESPACES_RECORD: dict[Period, int] = {"hour": 24, "day": 16}
_FORMATS: dict[Period, str] = {"hour": "%Y-%m-%d-%H", "day": "%Y-%m-%d"}


class Checkpoint(Stored, kw_only=True):
    """Says how far the ledger has counted. It is written last, and so makes its other parts count."""

    through: int
    accounts: list[str] = field(default_factory=list)
    """The names of the records that hold the ledger's accounts as they were at `through`."""
    prices: tuple[Price, ...] = ()
    queues: Mapping[str, PastUse] = field(default_factory=dict)
    """Each queue's past at `through`, for fair sharing and budgets."""


class Location(NamedTuple):
    record: str
    key: str
    labels: dict[str, str | None]
    max_bytes: int


def location_of(period: Period, start: int, *, in_namespace: bool) -> Location:
    pages = _PAGES_IN_A_NAMESPACES_RECORD[period] if in_namespace else 1
    first = floor(start, pages * LENGTH[period])
    end = first + pages * LENGTH[period]
    times = {START: first, END: end, EXPIRES: floor(end - 1, DAY) + DAY + KEPT[period]}
    labels: dict[str, str | None] = {HOLDS: period, **{key: str(at // 1000) for key, at in times.items()}}
    return Location(f"{period}-{_date(period, first)}", _date(period, start), labels, MAX_BYTES // pages)


def selector_for(period: Period, since: int, until: int) -> str:
    """Returns the label selector of the records that hold pages of this time."""
    return f"{HOLDS}={period},{START}<{until // 1000},{END}>{since // 1000}"


def _date(period: Period, instant: int) -> str:
    return datetime.fromtimestamp(instant // 1000, UTC).strftime(_FORMATS[period])
