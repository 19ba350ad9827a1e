"""Defines the stored history: a page for each hour or day, with a row of figures for each series.

This is a stored format. Add fields only at the end and with defaults, which needs no new version.
"""

import base64
import gzip
import zlib
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from gpuslice.accounting.steps import Steps
from gpuslice.api.errors import GpusliceError

VERSION = 1
HOUR, DAY = 3_600_000, 86_400_000
MIB = 1 << 20
OTHER = "(other)"
"""Stands for the workloads, labels or namespaces that a page had no room to name."""

_MAX_UNPACKED_BYTES = 64 << 20

T = TypeVar("T", bound="Stored")


class Unreadable(GpusliceError):
    """Stored usage is damaged, or was written by a later release."""


class Stored(Struct, kw_only=True, rename="camel"):
    version: int = VERSION


class Series(Struct, frozen=True, array_like=True, gc=False):
    """Says whose figures a row holds."""

    queue: str
    namespace: str
    workload: str
    model: str
    """The GPU's product name. It is empty for a pod that has no GPU yet."""
    labels: str = ""
    """The pods' labels, as `key=value` joined by commas. `OTHER` comes last if some were left out."""


class Figures(Struct, array_like=True, gc=False):
    """Holds a row's sums, which are in GPU milliseconds unless stated, and then its peaks."""

    held: int = 0
    borrowed: int = 0
    measured: int = 0
    """The part of `held` during which use was measured. The rest is unknown."""
    used: int = 0
    idle: int = 0
    """The part of `measured` that was not used. A slice that uses more than it holds offsets no other."""
    waited: int = 0
    """Milliseconds, summed over pods."""
    evictions: int = 0
    measured_time: int = 0
    """Milliseconds, summed over slices that were not suspended: how much history the peaks rest on."""
    peak_memory: int = 0
    """The most that one slice used, in MiB."""
    peak_compute: int = 0
    """The most that one slice used over ten seconds, in percent of its device."""
    slice_memory: int = 0
    """The largest slice's memory, in MiB."""
    slice_compute: int = 0
    """The largest guarantee of a slice, in percent."""
    wanted_memory: int = 0
    """The size that would have avoided the refusals, in MiB."""
    memory_refusals: int = 0
    """A sum: how often a process was refused memory, and did not recover."""
    saved: int = 0
    """A sum: what suspended slices would have held. It is no part of `held`."""

    def add(self, more: "Figures") -> None:
        self.held += more.held
        self.borrowed += more.borrowed
        self.measured += more.measured
        self.used += more.used
        self.idle += more.idle
        self.saved += more.saved
        self.waited += more.waited
        self.evictions += more.evictions
        self.measured_time += more.measured_time
        if more.peak_memory > self.peak_memory:  # A report does this for every row, and `max` is slower.
            self.peak_memory = more.peak_memory
        if more.peak_compute > self.peak_compute:
            self.peak_compute = more.peak_compute
        if more.slice_memory > self.slice_memory:
            self.slice_memory = more.slice_memory
        if more.slice_compute > self.slice_compute:
            self.slice_compute = more.slice_compute
        if more.memory_refusals:
            self.memory_refusals += more.memory_refusals
            self.wanted_memory = max(self.wanted_memory, more.wanted_memory)


Rows = dict[Series, Figures]
Period = Literal["hour", "day"]
LENGTH: dict[Period, int] = {"hour": HOUR, "day": DAY}


class Page(Stored, kw_only=True):
    """Holds the figures of one hour or day, or an addition to them."""

    period: Period
    start: int
    through: int
    """When the ledger gave these figures up. A stored page includes every addition up to that time."""
    series: list[Series] = field(default_factory=list)
    figures: list[Figures] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.series) != len(self.figures):
            raise ValueError("a page must have figures for each series")

    def rows(self) -> Rows:
        return dict(zip(self.series, self.figures, strict=True))

    def with_rows(self, rows: Rows) -> "Page":
        return msgspec.structs.replace(self, series=list(rows), figures=list(rows.values()))


def row(rows: Rows, series: Series) -> Figures:
    """Returns the figures of a series, adding its row if need be."""
    if (figures := rows.get(series)) is None:
        figures = rows[series] = Figures()
    return figures


def add_rows(rows: Rows, more: Rows) -> Steps[None]:
    for series, figures in more.items():
        row(rows, series).add(figures)
        yield


def by_namespace(page: Page) -> Steps[dict[str, Page]]:
    found: dict[str, Page] = {}
    for series, figures in zip(page.series, page.figures, strict=True):
        if (own := found.get(series.namespace)) is None:
            own = found[series.namespace] = page.with_rows({})
        own.series.append(series)
        own.figures.append(figures)
        yield
    return found


def pack(stored: Stored) -> str:
    """Returns JSON, compressed by gzip and encoded in base64. Equal input gives equal text."""
    return base64.b64encode(gzip.compress(msgspec.json.encode(stored), 6, mtime=0)).decode()


def unpack(text: str, shape: type[T]) -> T:
    try:
        data = zlib.decompressobj(wbits=31).decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)
        found = msgspec.json.decode(data, type=shape)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise Unreadable(f"it is damaged, or from a later release ({error})") from None
    if found.version > VERSION:
        raise Unreadable(f"it is of version {found.version}, from a later release")
    return found
