"""Joins what a new leader finds in the cluster to what the last one recorded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.accounting.checkpoint import Journal
from gpuslice.accounting.events import Event, Held, Released
from gpuslice.accounting.ledger import Ledger, NodeReading
from gpuslice.accounting.sightings import Sighting, size_after
from gpuslice.accounting.steps import Steps

# A claim is released within seconds of its end on the node. Longer was an outage, and not its owner's doing.
_RELEASED_WITHIN = 60_000


def resumed(
    ledger: Ledger, journal: Journal, since: Sequence[Event], sighted: Mapping[int, Sighting]
) -> Steps[tuple[list[Event], list[Held]]]:
    """Returns the events for a restored ledger, and the slices that ended while no leader was looking.

    The events `since` this leader began start with a `Held` for every slice that it found. `sighted`
    has the last change to each slice that it saw while it stood by.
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
    undated = dict(sighted)
    for event in since:
        before, at = None, event.at
        if isinstance(event, Held):
            before, last = held.pop(event.slice_id, None), undated.pop(event.slice_id, None)
            if last and size_after(last) == size_after(event):
                at = last.at  # A list tells the time only roughly.
        if before is None or replace(before, at=event.at) != event:
            events.append(replace(event, at=max(at, seen)))
        yield
    return events, list(held.values())


def released_unseen(
    missing: Iterable[Held],
    readings: Mapping[str, NodeReading],
    sighted: Mapping[int, Sighting],
    seen: int,
    now: int,
) -> Iterator[Released]:
    """Ends each slice when it was seen to go, or its node says that it ended, or a leader last saw it."""
    for held in missing:
        reading, last = readings.get(held.terms.node), sighted.get(held.slice_id)
        gone = last.at if isinstance(last, Released) else None
        end = gone or seen
        if reading and (totals := reading.slices.get(held.slice_id)):
            on_node = min(now, reading.at - totals.age)
            end = gone if gone and gone < on_node + _RELEASED_WITHIN else on_node
        yield Released(max(end, seen, held.at), held.slice_id)
