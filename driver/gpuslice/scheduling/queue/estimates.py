"""Estimates each pending workload's place and its start. It counts GPUs, and looks at no node."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuslice.scheduling.decision import Reservation
from gpuslice.scheduling.prediction.run_times import RunTimes
from gpuslice.scheduling.queue.backfill import sort_key
from gpuslice.scheduling.queue.ordering import OrderingPolicy
from gpuslice.scheduling.queue.pending import QueueEntry
from gpuslice.scheduling.reasons import Code, Reason, Status

_BESIDE_SUSPENDED = (Reason.ONLY_LENT_ROOM, Reason.OVERSUBSCRIBED, Reason.WAITING_FOR_TURN)
_SLACK = 1e-6
_HORIZON = 3650 * 86_400  # A queue of absurd run times would end after the last date that can be written.


class Position(NamedTuple):
    place: int
    """The workload's place in its queue, from 1."""
    start: float | None
    """When it is expected to start, if ever."""


def estimate_positions(
    now: float,
    gpus: float,
    entries: Iterable[QueueEntry],
    run_times: RunTimes,
    policy: OrderingPolicy,
    reservations: Sequence[Reservation],
    failures: Mapping[Hashable, Status],
) -> dict[str, Position]:
    """Returns each workload's position by its key, taking queues to be served in turn, GPU for GPU.

    The `failures` are by hash. A workload that is over quota takes the place of the next of its own queue's
    to end. Suspended slices' GPUs count as free, so one that cannot have them needs a reservation.
    """
    inadmissible, over_quota = (
        {key for key, each in failures.items() if each.code is code}
        for code in (Code.INADMISSIBLE, Code.NO_QUOTA)
    )
    entries = (each for each in entries if each.workload.hash not in inadmissible)
    reserved = {each.owner: each.expected_start for each in reservations if each.expected_start >= now}
    ends = [(run_times.end_of(run.workload.key), run.workload.gpus) for run in run_times]
    free = gpus - sum(size for _, size in ends)
    ends = [end for end in ends if end[0] < math.inf]
    heapq.heapify(ends)
    ever = free + sum(size for _, size in ends)
    found: dict[str, Position] = {}
    horizon = now + _HORIZON
    own_ends: dict[str, list[float]] = {}
    for _, _, place, entry in _in_order(entries, policy):
        workload, seconds = entry.workload, entry.batch.estimate.mean
        if workload.gpus > ever + _SLACK:
            start = math.inf
        elif (failure := failures.get(workload.hash)) and failure.reason in _BESIDE_SUSPENDED:
            start = reserved.get(workload.key, math.inf)
        elif workload.hash in over_quota:
            if workload.queue not in own_ends:
                own_ends[workload.queue] = sorted(run_times.ends_in(workload.queue)) or [math.inf]
            start = own_ends[workload.queue][0]
            heapq.heapreplace(own_ends[workload.queue], start + seconds)
        else:
            while free + _SLACK < workload.gpus and ends:
                end, size = heapq.heappop(ends)
                now, free = max(now, end), free + size
            start, free = reserved.get(workload.key, now), free - workload.gpus
            if seconds < math.inf:
                heapq.heappush(ends, (start + seconds, workload.gpus))
            else:
                ever -= workload.gpus
            if workload.key not in reserved and workload.requires_topology:
                start = math.inf  # No count of GPUs tells when one domain will have room.
        found[workload.key] = Position(place, start if start < horizon else None)
    return found


def _in_order(
    entries: Iterable[QueueEntry], policy: OrderingPolicy
) -> list[tuple[float, tuple[float, int], int, QueueEntry]]:
    """Returns each entry after the GPUs ahead of it in its lane, its arrival, and its place in that lane."""
    places: defaultdict[tuple[str, int], int] = defaultdict(int)
    ahead: defaultdict[tuple[str, int], float] = defaultdict(float)
    order = []
    for *_, entry in sorted(sort_key(entry, policy) for entry in entries):
        lane = entry.workload.queue, policy.lane(entry.workload)
        places[lane] += 1
        order.append((ahead[lane], entry.arrival, places[lane], entry))
        ahead[lane] += entry.workload.gpus
    return sorted(order)
