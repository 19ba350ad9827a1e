"""Turns events and the plugins' readings into figures for each hour.

Everything before `through` has been counted, and nothing after it. So a ledger that is restored from any
checkpoint, and given the events since, counts each moment exactly once.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuslice.accounting.borrowing import Borrowed, BorrowedTime
from gpuslice.accounting.events import Event, Evicted, Held, Released, Terms, Waited
from gpuslice.accounting.pages import HOUR, MIB, Figures, Rows, Series, row
from gpuslice.accounting.retention import floor
from gpuslice.accounting.steps import Steps
from gpuslice.api.usage import SliceTotals
from gpuslice.scheduling.cluster.resources import UNIT

LATE_HOURS = 3
"""A reading that comes late still counts for this many earlier hours. What is older stays unknown."""

_AWAIT_LAST_READING = 15 * 60_000
_JITTER = 5000
_MOST_EARLIER_SERIES = 8
_COUNTED_AFRESH = 60_000  # A plugin that is killed loses less of its totals than this.


class NodeReading(Struct, frozen=True, gc=False):
    at: int
    slices: Mapping[int, SliceTotals]


class Account(Struct, array_like=True, gc=False):
    """Holds what is known of one slice. It is stored in the checkpoint: add fields only with defaults."""

    terms: Terms
    read_at: int
    """The time up to which readings have been counted."""
    released: int | None = None
    unread: int = 0
    """What it has held since `read_at`."""
    measured: int = 0
    """The part of the plugin's total that has been counted, as is `used`."""
    used: int = 0
    peak_memory: int = 0
    refusals: int = 0
    suspended: int = 0
    """For how long it has been suspended since `read_at`."""
    earlier: tuple[tuple[Series, int], ...] = ()
    """Whose it was since `read_at`, and until when, so that its use goes to the rows that held it."""


class Ledger:
    def __init__(self, through: int) -> None:
        self.through = through
        self.accounts: dict[int, tuple[Series, Account]] = {}
        """By the slice's id. A slice that has been released stays until its last reading has come."""

    def next_stop(self, now: int) -> int:
        """Returns how far one call of `advance` may go."""
        return max(self.through, min(now, floor(self.through, HOUR) + HOUR))

    def advance(
        self, until: int, events: Sequence[Event], readings: Mapping[str, NodeReading], borrowed: Borrowed
    ) -> Steps[dict[int, Rows]]:
        """Counts the time before `until`, and returns the new figures by the start of their hour.

        Events outside that time are ignored, so the same ones may be given again. `readings` are by node.
        """
        count = _Count(self.through, until, borrowed)
        for series, account in self.accounts.values():
            if account.released is None:
                count.queue(series).change(series.model, account.terms.gpus, self.through)
            yield
        waits: dict[str, Waited] = {}
        for event in sorted(events, key=lambda event: event.at):
            if isinstance(event, Waited):
                waits[event.pod_uid] = event
            elif self.through <= event.at < until:
                self._apply(event, count)
            yield
        for wait in waits.values():
            if (waited := min(wait.at, until) - max(wait.since, self.through)) > 0:
                count.row(wait.series).waited += waited
            yield
        gone = []
        for slice_id, (series, account) in self.accounts.items():
            count.hold(slice_id, series, account, until)
            reading = readings.get(account.terms.node)
            totals = reading.slices.get(slice_id) if reading else None
            if reading and totals:
                count.measure(series, account, totals, reading.at - totals.age)
            if account.released is not None and (
                (reading and reading.at > account.released and (totals is None or totals.ended))
                or until > account.released + _AWAIT_LAST_READING
            ):
                gone.append(slice_id)
            yield
        for slice_id in gone:
            del self.accounts[slice_id]
        self.through = until
        return {hour: rows for hour, rows in count.hours.items() if rows}

    def _apply(self, event: Held | Released | Evicted, count: "_Count") -> None:
        if isinstance(event, Evicted):
            count.row(event.series).evictions += 1
            return
        account = None
        if known := self.accounts.get(event.slice_id):
            series, account = known
            if account.released is None:
                count.hold(event.slice_id, series, account, event.at)
                count.queue(series).change(series.model, -account.terms.gpus, event.at)
                account.released = event.at
            if isinstance(event, Held) and event.series != series:
                account.earlier = (*account.earlier[: _MOST_EARLIER_SERIES - 1], (series, event.at))
        if isinstance(event, Held):
            account = account or Account(event.terms, event.at)
            account.terms, account.released = event.terms, None
            self.accounts[event.slice_id] = event.series, account
            count.begin(event)


class _Count:
    """Gathers the figures of one `advance`, which lies within one hour."""

    def __init__(self, since: int, until: int, borrowed: Borrowed) -> None:
        self.hours: defaultdict[int, Rows] = defaultdict(dict)
        self._since, self._until, self._borrowed = since, until, borrowed
        self._hour = floor(since, HOUR)
        self._rows = self.hours[self._hour]
        self._queues: dict[str, BorrowedTime] = {}
        self._begun: dict[int, tuple[int, int]] = {}  # The time, and the borrowed time, of each new charge.

    def row(self, series: Series) -> Figures:
        return row(self._rows, series)

    def queue(self, series: Series) -> BorrowedTime:
        if (found := self._queues.get(series.queue)) is None:
            found = self._queues[series.queue] = BorrowedTime(series.queue, self._borrowed, self._since)
        return found

    def begin(self, event: Held) -> None:
        queue, model = self.queue(event.series), event.series.model
        queue.change(model, event.terms.gpus, event.at)
        self._begun[event.slice_id] = event.at, queue.until(model, event.at)

    def hold(self, slice_id: int, series: Series, account: Account, until: int) -> None:
        since, borrowed_before = self._begun.get(slice_id, (self._since, 0))
        if account.released is not None or until == since:
            return
        terms, figures = account.terms, self.row(series)
        held = terms.gpus * until // UNIT - terms.gpus * since // UNIT  # So no rounding adds up.
        borrowed = self.queue(series).until(series.model, until) - borrowed_before
        if terms.saved:
            figures.saved += terms.saved * until // UNIT - terms.saved * since // UNIT
            account.suspended += until - since
        account.unread += held
        figures.held += held
        figures.borrowed += _part(held, borrowed, (until - since) * UNIT)
        figures.slice_memory = max(figures.slice_memory, terms.memory)
        figures.slice_compute = max(figures.slice_compute, terms.compute)

    def measure(self, series: Series, account: Account, totals: SliceTotals, read_at: int) -> None:
        """Counts what the plugin's totals have gained, or the part of that which is not after `until`."""
        terms, held_until = account.terms, account.released or self._until
        last = min(read_at, account.released or read_at)
        stop = min(last, self._until)
        if totals.measured < account.measured - _COUNTED_AFRESH:
            account.measured = account.used = account.refusals = 0
        if stop <= account.read_at or totals.measured < account.measured:
            return
        span, length = last - account.read_at, stop - account.read_at
        gained, used = totals.measured - account.measured, max(0, totals.used - account.used)
        time = min(gained, span) * length // span
        # Clocks jitter, so a small excess is left for next time. A large one is from before we counted.
        taken = time if gained <= span + _JITTER else gained * length // span
        account.measured += taken
        account.used += _part(used, taken, gained)

        held = max(0, account.unread - terms.gpus * (held_until - stop) // UNIT)
        account.unread -= held
        suspended = max(0, account.suspended - (held_until - stop if terms.saved else 0))
        account.suspended -= suspended
        running = _part(
            time, max(0, length - suspended), length
        )  # A suspended slice shows nothing of its needs.
        measured, used = _part(held, time, length), _part(used, time, gained) * terms.device_gpus // UNIT
        for figures, part in self._rows_of(series, account, stop):
            figures.measured += _part(measured, part, length)
            figures.used += _part(used, part, length)
            figures.idle += _part(max(0, measured - used), part, length)
            figures.measured_time += _part(running, part, length)
            # A new peak of the slice's life may lie before what the plugin calls recent.
            peak = totals.peak_memory if totals.peak_memory > account.peak_memory else totals.recent_memory
            figures.peak_memory = max(figures.peak_memory, -(-peak // MIB))
            figures.peak_compute = max(figures.peak_compute, totals.recent_compute)
        if totals.refusals > account.refusals:
            figures = self.row(series)
            figures.memory_refusals += totals.refusals - account.refusals
            figures.wanted_memory = max(figures.wanted_memory, -(-totals.wanted_memory // MIB))
            account.refusals = totals.refusals
        account.read_at, account.peak_memory = stop, totals.peak_memory
        if account.earlier:
            account.earlier = tuple(each for each in account.earlier if each[1] > stop)

    def _rows_of(self, latest: Series, account: Account, stop: int) -> Iterator[tuple[Figures, int]]:
        """Yields the row of each series and hour from `read_at` to `stop`, with its part of that time."""
        since = account.read_at
        for series, left_at in (*account.earlier, (latest, stop)):
            if (until := min(left_at, stop)) > since:
                for hour in range(max(floor(since, HOUR), self._hour - LATE_HOURS * HOUR), until, HOUR):
                    yield row(self.hours[hour], series), min(until, hour + HOUR) - max(since, hour)
                since = until


def _part(amount: int, part: int, whole: int) -> int:
    return (2 * amount * part + whole) // (2 * whole) if whole else 0
