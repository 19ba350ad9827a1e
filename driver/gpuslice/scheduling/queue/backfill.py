"""Goes through the pending workloads in one cycle, and decides who may use reserved room meanwhile."""

import heapq
import math
from collections.abc import Callable, Collection, Container, Hashable

from gpuslice.scheduling.decision import Reservation, ReservationKind
from gpuslice.scheduling.prediction.run_times import RunTimes
from gpuslice.scheduling.queue.lending import Lending, OverrunPenalties, may_never_start, owner_of
from gpuslice.scheduling.queue.ordering import OrderingPolicy
from gpuslice.scheduling.queue.pending import Batches, QueueEntry
from gpuslice.scheduling.queue.turns import passes_for_good
from gpuslice.scheduling.reasons import Code
from gpuslice.scheduling.workload import Workload

SortKey = tuple[float, float, tuple[float, int], QueueEntry]
Lane = tuple[str, int]

# Finding a reservation is costly, and every later attempt pays for it. So many lanes may reserve by their
# order, and as many more by their wait. Or else a queue whose small workloads keep it last never would.
_MAX_LANES = 4
_MAX_IN_A_QUEUE = 3
_AFTER_ALL_PRIORITIES = 2**33
_LACKS_ROOM = (Code.NO_ROOM, Code.RESERVED)


def sort_key(entry: QueueEntry, policy: OrderingPolicy) -> SortKey:
    """Returns a key that sorts the workloads of one lane. Elastic members come last."""
    workload = entry.workload
    turn = -math.inf if workload.bypass else _AFTER_ALL_PRIORITIES * workload.elastic - workload.priority
    return turn, policy.rank(entry), entry.arrival, entry


class BackfillCycle:
    """Holds one cycle's order, and what the workloads that could not start have reserved so far.

    Each lane is a heap of hashes, and each hash a heap of batches, so that a hash which has failed drops out
    in one step. The entry that `pop` returns stays first until `admitted` or `failed` is called for it.
    """

    def __init__(
        self,
        now: float,
        batches: Batches,
        policy: OrderingPolicy,
        penalties: OverrunPenalties,
        run_times: RunTimes,
        urgent: Container[str] = (),
        extra_lanes: Container[Lane] = (),
    ) -> None:
        """The lanes of the `urgent` workloads go before the other lanes of their queues.

        The `extra_lanes` may reserve however many have done so before them.
        """
        self.rooms: dict[Reservation, set[Reservation]] = {}
        """Each reservation of room, with the earlier ones whose room it may share."""
        self.quotas: dict[str, Reservation] = {}
        self._batches, self._policy, self._penalties = batches, policy, penalties
        self._now, self._run_times, self._urgent = now, run_times, urgent
        self._ends_in_time = Lending(now, penalties, run_times).allows
        self._unreserved: set[Hashable] = set()  # The hashes for which no room is ever expected to be free.
        self._last_in_lane: dict[Lane, Reservation] = {}
        self._extra_lanes = extra_lanes
        self._beyond_limit: dict[Lane, float] = {}  # When the oldest workload that lacks room was created.
        self._nested: list[Workload] = []
        self._blocked_by: dict[Hashable, list[frozenset[Reservation]]] = {}  # What each hash could not avoid.
        self._failed: set[Hashable] = set()  # The hashes that could not start whatever was reserved.
        self._queues: dict[str, dict[int, list[list[SortKey]]]] = {}
        self._lane: list[list[SortKey]] = []
        for of_hash in batches.by_hash.values():
            lanes: dict[int, list[SortKey]] = {}
            for batch in of_hash.values():
                entry = batch.entries[0]
                lanes.setdefault(policy.lane(entry.workload), []).append(sort_key(entry, policy))
            for lane, heap in lanes.items():
                heapq.heapify(heap)
                heapq.heappush(
                    self._queues.setdefault(heap[0][3].workload.queue, {}).setdefault(lane, []), heap
                )

    def pop(self, next_queue: Callable[[Collection[str]], str]) -> QueueEntry | None:
        """Returns the next entry that is worth an attempt."""
        while self._queues:
            entry = self._first(next_queue(self._queues.keys()))
            if self._batches.entries.get(entry.workload.key) is not entry:
                self._drop_entry()
            elif entry.workload.hash in self._failed or self.blocker(entry):
                self._drop_batch()
            else:
                return entry
        return None

    def to_leave_whole(self, entry: QueueEntry) -> list[Reservation]:
        """Returns the reservations that it may not use. Of two that might overlap, the earlier counts."""
        found: list[Reservation] = []
        for reservation, overlapping in self.rooms.items():
            if not self._ends_in_time(entry, reservation) and overlapping.isdisjoint(found):
                found.append(reservation)
        return found

    def may_reserve_on(self, entry: QueueEntry) -> Collection[Code]:
        """Returns the failures after which the workload may reserve room.

        The first of a lane may. So may a smaller one that could run and end before that starts, if it is
        overdue or the first has waited very long, since that may be waiting for pods that will never end.
        """
        workload = entry.workload
        if workload.elastic:
            return ()
        lane = workload.queue, self._policy.lane(workload)
        if (last := self._last_in_lane.get(lane)) is None:
            allowed = len(self._last_in_lane) < _MAX_LANES or lane in self._extra_lanes
        else:
            allowed = (
                (self._policy.is_overdue(workload) or may_never_start(owner_of(last), self._now))
                and workload.gpus < owner_of(last).gpus
                and sum(owner_of(each).queue == workload.queue for each in self.rooms) < _MAX_IN_A_QUEUE
                and self._ends_in_time(entry, last)
            )
        if self._policy.strict:  # Its own queue stops behind it, so only other queues could take its room.
            return (*_LACKS_ROOM, Code.NO_QUOTA) if allowed and len(self._queues) > 1 else ()
        return _LACKS_ROOM if allowed else ()

    def blocker(self, entry: QueueEntry) -> Reservation | None:
        """Returns a reservation that is known to keep the workload from starting, with no need to try."""
        workload = entry.workload
        quota = self.quotas.get(workload.queue)
        if quota and quota.workload is not workload and not self._ends_in_time(entry, quota):
            return quota
        if tried := self._blocked_by.get(workload.hash):
            binding = self.to_leave_whole(entry)
            for blockers in tried:
                if blockers.issubset(binding):
                    return next((r for r in binding if r in blockers and r.workload is not workload), None)
        return None

    def admitted(self, entry: QueueEntry) -> None:
        workload = entry.workload
        self._policy.admitted(workload)
        for each in (*self.rooms, self.quotas.get(workload.queue)):
            if each and each.workload is not workload and self._ends_in_time(entry, each):
                self._penalties.backfilled(workload, each)
        self._drop_entry()

    def failed(
        self,
        entry: QueueEntry,
        code: Code,
        left_whole: Collection[Reservation],
        reservation: Reservation | None,
    ) -> None:
        workload, policy = entry.workload, self._policy
        if not (reservation or left_whole) and code in _LACKS_ROOM and code in self.may_reserve_on(entry):
            self._unreserved.add(workload.hash)
        if code is Code.RESERVED and left_whole:
            self._blocked_by.setdefault(workload.hash, []).append(frozenset(left_whole))
        else:
            self._failed.add(workload.hash)
        lane = workload.queue, policy.lane(workload)
        is_beyond = lane in self._extra_lanes or (
            lane not in self._last_in_lane and len(self._last_in_lane) >= _MAX_LANES
        )
        if is_beyond and code in _LACKS_ROOM and not (workload.elastic or workload.hash in self._unreserved):
            self._beyond_limit[lane] = min(self._beyond_limit.get(lane, math.inf), workload.created)
        if reservation:
            self.rooms[reservation] = set(self.rooms).difference(left_whole)
            if lane in self._last_in_lane:
                self._nested.append(workload)
            self._last_in_lane[lane] = reservation
        if workload.elastic:  # It holds up no one, whatever the policy.
            code = Code.INADMISSIBLE
        if policy.strict and code is not Code.INADMISSIBLE:
            self._reserve_quota(workload, -math.inf)  # Nothing ends by then, so nothing passes it.
            del self._queues[workload.queue]
            return
        if code is Code.NO_QUOTA and workload.queue not in self.quotas and policy.may_reserve_quota(workload):
            self._reserve_quota(workload, self._run_times.first_end(workload.queue))
        self._drop_batch()

    def next_extra_lanes(self) -> list[Lane]:
        """Returns the lanes that have waited longest, of those that the limit on reservations has reached."""
        return heapq.nsmallest(_MAX_LANES, self._beyond_limit, key=self._beyond_limit.__getitem__)

    def first_in_line(self, is_hopeless: Callable[[Hashable], bool]) -> list[Workload]:
        """Returns the oldest workload of each queue's highest priority, among those that could ever start.

        Each may be waiting for pods that never end. So those that have reserved within it are returned too.
        """
        first: dict[str, tuple[int, tuple[float, int], Workload]] = {}
        for key, batches in self._batches.by_hash.items():
            if key not in self._unreserved and not is_hopeless(key):
                for batch in batches.values():
                    entry = batch.entries[0]
                    place = -entry.workload.priority, entry.arrival, entry.workload
                    known = first.get(entry.workload.queue)
                    if not entry.workload.elastic and (known is None or place < known):
                        first[entry.workload.queue] = place
        nested = (each for each in self._nested if each.key in self._batches.entries)
        return [*(workload for _, _, workload in first.values()), *nested]

    def _reserve_quota(self, workload: Workload, start: float) -> None:
        self.quotas[workload.queue] = Reservation(
            workload.key, ReservationKind.BACKFILL, None, start, workload
        )

    def _first(self, queue: str) -> QueueEntry:
        lanes = self._queues[queue]
        if len(lanes) == 1:
            (lane,) = lanes
        else:
            firsts = [each[0][0][3].workload for each in lanes.values()]

            def turn(lane: int) -> tuple[float, bool, bool, float, int]:
                priority, *_, entry = lanes[lane][0][0]
                return (
                    priority,
                    entry.workload.key not in self._urgent,
                    any(passes_for_good(entry.workload, each) for each in firsts),
                    -self._policy.pressure(queue, lane),
                    lane,
                )

            lane = min(lanes, key=turn)
        self._lane = lanes[lane]
        return self._lane[0][0][3]

    def _drop_entry(self) -> None:
        """Moves on to the next entry of the first batch."""
        heap = heapq.heappop(self._lane)
        entry = heapq.heappop(heap)[3]
        if following := entry.batch.after(entry):
            heapq.heappush(heap, sort_key(following, self._policy))
        self._put_back(heap, entry)

    def _drop_batch(self) -> None:
        """Drops the first batch, and those of its hash that are known to fail too."""
        heap = heapq.heappop(self._lane)
        entry = heapq.heappop(heap)[3]
        heap = (
            [] if entry.workload.hash in self._failed else [key for key in heap if not self.blocker(key[3])]
        )
        heapq.heapify(heap)
        self._put_back(heap, entry)

    def _put_back(self, heap: list[SortKey], dropped: QueueEntry) -> None:
        if heap:
            heapq.heappush(self._lane, heap)
        elif not self._lane:
            lanes = self._queues[dropped.workload.queue]
            del lanes[self._policy.lane(dropped.workload)]
            if not lanes:
                del self._queues[dropped.workload.queue]
