"""Joins what a new leader finds in the cluster to what the last one recorded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.accounting.checkpoint import Journal
from gpuslice.accounting.events import Event, Held, Released
from gpuslice.accounting.ledger import Ledger, NodeReading
from gpuslice.accounting.steps import Steps


def resumed(
    ledger: Ledger, journal: Journal, since: Sequence[Event]
) -> Steps[tuple[list[Event], list[Held]]]:
    """Returns the events for a restored ledger, and the slices that ended while no leader was looking.

    The events `since` this leader began start with a `Held` for every slice that it found.
    """
    seen, held = max(ledger.through, journal.at), dict[int, Held]()
    for slice_id, (series, account) in ledger.accounts.items():
        if account.released is None:
            held[slice_id] = Held(ledger.through, slice_id, series, account.terms)
        yield
    events = [each for each in journal.events if each.at >= ledger.through]
    for event in events:
        if isinstance(event, Held):
            held[event.slice_id] = event
        elif isinstance(event, Released):
            held.pop(event.slice_id, None)
        seen = max(seen, event.at)
        yield
    for event in since:
        before = held.pop(event.slice_id, None) if isinstance(event, Held) else None
        if before is None or replace(before, at=event.at) != event:
            events.append(replace(event, at=max(event.at, seen)))
        yield
    return events, list(held.values())


def released_unseen(
    missing: Iterable[Held], readings: Mapping[str, NodeReading], seen: int, now: int
) -> Iterator[Released]:
    """Ends each slice when its node says that it ended, or else when a leader last saw it."""
    for held in missing:
        reading, end = readings.get(held.terms.node), seen
        if reading and (totals := reading.slices.get(held.slice_id)):
            end = min(now, reading.at - totals.age)
        yield Released(max(end, seen, held.at), held.slice_id)
