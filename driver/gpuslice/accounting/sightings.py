"""Dates changes by what other replicas saw, since a leader that is paused or cut off learns of them late.

No replica can see a change before it is stored, so the earliest sighting is the nearest to the truth.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.accounting.charges import priced_slices
from gpuslice.accounting.events import Event, Held, Released, Terms
from gpuslice.accounting.ledger import Ledger
from gpuslice.accounting.pages import Series
from gpuslice.accounting.steps import Steps
from gpuslice.api.receipt import receipt_of
from gpuslice.api.resource import ResourceClaim
from gpuslice.api.share import as_resized
from gpuslice.scheduling.quota.cost import CostModel

Sighting = Held | Released
"""A `Held` names the queue that was asked for, and the claim in place of a workload."""

AWAITED_FOR = 20_000
"""How long counting waits for the leader to see what another replica has seen."""


class Sightings(Struct):
    """Is a replica's answer. The leader may be of another release: add fields only with defaults."""

    now: int
    seen: list[Sighting]


def sightings_of(
    old: ResourceClaim | None, new: ResourceClaim | None, at: int, costs: CostModel
) -> Iterator[Sighting]:
    """Yields what a change to a claim means for its charge. Devices are known from its receipt alone."""
    before, after = (
        {each.slice_id: each for each in priced_slices(as_resized(claim), costs)} if claim else {}
        for claim in (old, new)
    )
    yield from (Released(at, slice_id) for slice_id in before.keys() - after.keys())
    if new and (receipt := receipt_of(new)):
        for slice_id, each in after.items():
            if slice_id not in before or before[slice_id].terms != each.terms:
                series = Series(
                    receipt.queue, new.metadata.namespace, f"claim/{new.metadata.name}", each.product
                )
                yield Held(at, slice_id, series, each.terms)


def corrected(
    ledger: Ledger,
    events: list[Event],
    seen: Sequence[Sighting],
    now: int,
    queue_of: Callable[[str, str], str],
) -> Steps[int]:
    """Moves `events` back to when one replica saw them, and adds slices that no leader has recorded.

    Returns the time up to which they are complete, which is before any change that the leader has yet to see.
    """
    theirs, ours = defaultdict[int, list[Sighting]](list), defaultdict[int, list[tuple[int, Sighting]]](list)
    for sighting in seen:
        if sighting.at >= ledger.through - AWAITED_FOR:
            theirs[sighting.slice_id].append(sighting)
        yield
    for index, event in enumerate(events[:]):
        if isinstance(event, Held | Released) and event.slice_id in theirs:
            ours[event.slice_id].append((index, event))
        yield
    complete, added = now, list[Sighting]()
    for slice_id, left in theirs.items():
        series, account = ledger.accounts.get(slice_id, (None, None))
        size, earliest = (
            _size(account.terms) if account and account.released is None else None,
            ledger.through,
        )
        for index, event in (each for each in ours[slice_id] if each[1].at >= ledger.through):
            # An event that leaves the size as it was is for a new label or queue, which no replica sees.
            sizes = list(map(size_after, left))
            if size != (size := size_after(event)) and size in sizes:
                skipped, (sighting, *left) = left[: sizes.index(size)], left[sizes.index(size) :]
                events[index] = event = replace(event, at=max(earliest, min(event.at, sighting.at)))
                if series := event.series if isinstance(event, Held) else series:  # A list skips what passed.
                    passed = (e for e in skipped if earliest < e.at < event.at)
                    added += (replace(e, series=series) if isinstance(e, Held) else e for e in passed)
            earliest = event.at
        left = [each for each in left if each.at >= earliest]
        if left and size_after(left[-1]) != size and left[-1].at > now - AWAITED_FOR:
            complete = min(complete, left[0].at)
        elif left and isinstance(left[-1], Released) and not (account or ours[slice_id]):
            added += (_in_queue(each, queue_of) for each in left)
        yield
    if added:
        events[:] = sorted([*events, *added], key=lambda event: event.at)
    return complete


def size_after(event: Sighting) -> tuple[int, int, bool] | None:
    """Returns what every replica agrees on. The charge of a rank also depends on other ranks."""
    return _size(event.terms) if isinstance(event, Held) else None


def _size(terms: Terms) -> tuple[int, int, bool]:
    return terms.memory, terms.compute, bool(terms.saved)


def _in_queue(event: Sighting, queue_of: Callable[[str, str], str]) -> Sighting:
    if isinstance(event, Released):
        return event
    return replace(
        event, series=replace(event.series, queue=queue_of(event.series.namespace, event.series.queue))
    )
